"""Turns the loose arguments of Paddle's functions into operator attributes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from gpugraph.backends.precision import HALVES, is_float
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.modes import state
from gpugraph.core.tensor import Parameter, Tensor, to_variable
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.ops import checks, methods
from gpugraph.ops.declare import OPERATORS
from gpugraph.ops.nn.dropout import dropout
from gpugraph.ops.sequence import recurrent
from gpugraph.ops.tensor import shapes
from gpugraph.static.builder import constant, known
from gpugraph.static.variable import Variable

F = TypeVar("F", bound=Callable[..., Any])
#: Integers, one-element tensors, or a tensor of integers.
Sizes = Sequence[int | Tensor] | Tensor

_ACTIVATIONS = {name: declared.call for name, declared in OPERATORS.items() if declared.activation}


def from_array(value: Any) -> Any:
    """A NumPy array as a tensor of its own; anything else as it is."""
    if not isinstance(value, np.ndarray):
        return value
    return constant(value) if state.place is None else to_variable(value, zero_copy=False)


def integer(value: Any) -> int:
    # Integers pass untouched, since one from a traced shape knows where it came from.
    if isinstance(value, int):
        return value
    if isinstance(value, Variable):
        value = known(value, "this integer").item()
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"expected an integer, got {value!r}") from None


def integers(values: Any) -> list[int]:
    """From one integer, a sequence of integers or one-element tensors, or a tensor of them."""
    if isinstance(values, Tensor):
        values = known(values, "this list") if isinstance(values, Variable) else values.numpy()
    if isinstance(values, np.ndarray):
        values = values.ravel().tolist()
    if isinstance(values, int) or not isinstance(values, Iterable):
        values = [values]
    return [integer(value) for value in values]


def number(value: Any) -> float:
    """A Python number; integers stay exact."""
    if isinstance(value, int):
        return value
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, Variable):
        return number(known(value, "this number").item())
    if isinstance(value, Tensor) and not is_float(value._dtype):
        return int(value)
    try:
        return float(value)
    except TypeError:
        raise ArgumentTypeError(f"expected a number, got {value!r}") from None


# For the attributes that an operator's `overrides` let a static graph work out as it runs.
# static/builder.py moves the variables into those slots.


def late_integer(value: Any) -> Any:
    return value if isinstance(value, Variable) else integer(value)


def late_number(value: Any) -> Any:
    return value if isinstance(value, Variable) else number(value)


def late_integers(values: Any) -> Any:
    if state.place is None:
        if isinstance(values, Variable):
            return values
        if isinstance(values, list | tuple):
            return list(map(late_integer, values))
    return integers(values)


def shape_for(x: Tensor) -> Any:
    """The shape of `x` as such an attribute."""
    if not isinstance(x, Variable) or -1 not in x.shape:
        return x.shape
    lengths = shapes.shape_of(x)
    return [lengths[axis] if n < 0 else n for axis, n in enumerate(x.shape)]


def declare_shape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Give a variable the lengths that its caller states, where only a run could tell them."""
    if isinstance(x, Variable) and len(shape) == len(x.shape):
        pairs = zip(x.shape, shape, strict=True)
        x._reshape([m if m >= 0 or isinstance(n, Tensor) else n for m, n in pairs])
    return x


def extents(name: str, value: Any, count: int) -> list[int]:
    """A length for each of two or three axes, from that many or from one number."""
    expected = f"expected one integer or {'two' if count == 2 else 'three'}"
    try:
        values = integers(value)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{name} is {value!r}, {expected}") from None
    if len(values) not in (1, count):
        raise ArgumentError(f"{name} is {value!r}, {expected}")
    return values * (count // len(values))


def with_free_batch(shape: Sequence[int], source: int, target: int) -> dict[str, Any]:
    """The attributes of a `*_batch_size_like` operator, without the example's batch size."""
    sizes = integers(shape)
    sizes[checks.axis(target, len(sizes))] = -1
    return {"shape": sizes, "input_dim_idx": source, "output_dim_idx": target}


def pair(name: str, value: Any) -> list[int]:
    """A height and a width, from both or from one number."""
    return extents(name, value, 2)


def padding(value: Any, data_format: str = "NCHW", axes: int = 2) -> dict[str, Any]:
    """The padding attributes from a number, one or two per axis, pairs, "SAME" or "VALID"."""
    if isinstance(value, str):
        return {"paddings": [0] * axes, "padding_algorithm": value.upper()}
    if isinstance(value, list | tuple):
        if len(value) == axes + 2 and isinstance(value[0], list | tuple):
            first = 1 if data_format.endswith("C") else 2
            if any(any(value[axis]) for axis in (0, -1 if first == 1 else 1)):
                names = "height and width" if axes == 2 else "depth, height and width"
                raise ArgumentError(f"padding is {value!r}, but only {names} can be padded")
            return {"paddings": integers([n for two in value[first : first + axes] for n in two])}
        if len(value) == 2 * axes:
            return {"paddings": integers(value)}
    return {"paddings": extents("padding", value, axes)}


def check_activation(act: str | None) -> None:
    if act is not None and act not in _ACTIVATIONS:
        raise ArgumentError(
            f"act is {act!r}, expected one of the activations in fluid.layers, such as 'relu', "
            "'sigmoid', 'tanh' or 'softmax'"
        )


def activate(x: Tensor, act: str | None) -> Tensor:
    if act is None:
        return x
    check_activation(act)
    out: Tensor = _ACTIVATIONS[act](x)
    return out


def in_single(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function` of 16-bit inputs by way of float32, in which its sums cannot overflow."""
    if not all(isinstance(x, Tensor) and x._dtype in HALVES for x in inputs):
        return function(*inputs)
    found = function(*(methods.astype(x, "float32") for x in inputs))
    return found if state.amp else methods.astype(found, inputs[0].dtype)


def stored(result: Tensor, target: Tensor | None) -> Tensor:
    """`result`, put into the tensor that the caller gave for it, if any.

    As in Paddle, a target that was told to stop gradients goes on stopping them.
    """
    if target is None:
        return result
    has_values = type(target) in (Tensor, Parameter)  # unlike what `create_tensor` gives
    if state.amp and has_values and result._dtype in HALVES and target._dtype == FLOAT32:
        result = methods.astype(result, "float32")
    target._become(methods.detach(result) if target._told_to_stop() else result)
    return target


def stopping(x: Tensor) -> Tensor:
    """A result that, in a static graph, stops gradients until it is told otherwise."""
    if x._is_symbolic:
        x.stop_gradient = True
    return x


def renamed(x: Tensor, name: str | None) -> Tensor:
    """For the few functions whose `name` is, in a static graph, that of the result itself."""
    if name and isinstance(x, Variable):
        if x.block.has_var(name):
            return stored(x, x.block.var(name))
        x.name = name
    return x


def named(function: F, name: str, doc: str) -> F:
    """Give a function that a factory made its public name."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    if hasattr(function, "__code__"):  # static/naming.py reads the name from the stack
        function.__code__ = function.__code__.replace(co_name=name)
    return function


def run_dropout(
    x: Tensor, p: float, is_test: bool, seed: int | None, implementation: str
) -> Tensor:
    return dropout(
        x,
        dropout_prob=number(p),
        is_test=is_test,
        fix_seed=bool(seed),
        seed=seed or 0,
        dropout_implementation=implementation,
    )


def gru_attributes(activation: str, gate_activation: str) -> dict[str, Any]:
    names = {"activation": activation, "gate_activation": gate_activation}
    for argument, name in names.items():
        checks.one_of(argument, name, *recurrent.ACTIVATIONS)
    return {argument: list(recurrent.ACTIVATIONS).index(name) for argument, name in names.items()}
