"""Functions that hand values to Python on the way forward and back."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpugraph.backends.precision import name_of
from gpugraph.core.tensor import Tensor, to_variable
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import stored
from gpugraph.ops import callbacks, checks
from gpugraph.ops.math import unary

__all__ = ["Print", "py_func"]

Tensors = Tensor | Sequence[Tensor] | None

#: How often each line of a program has printed, by phase.
_printed: Counter[tuple[str, int, str]] = Counter()


def Print(
    input: Tensor,
    first_n: int = -1,
    message: str | None = None,
    summarize: int = 20,
    print_tensor_name: bool = True,
    print_tensor_type: bool = True,
    print_tensor_shape: bool = True,
    print_tensor_lod: bool = True,
    print_phase: str = "both",
) -> Tensor:
    """`input`, whose first `summarize` values are printed, as are those of its gradient.

    A line of the program prints its `first_n` times only. Tensors have no LoD to print.
    """
    checks.one_of("Print: print_phase", print_phase.lower(), "forward", "backward", "both")
    out, caller = unary.assign(input), sys._getframe(1)
    file, line, name = caller.f_code.co_filename, caller.f_lineno, input.name

    def show(x: Tensor, phase: str, suffix: str) -> None:
        _printed[file, line, phase] += 1
        if print_phase.lower() not in (phase, "both") or 0 < first_n < _printed[file, line, phase]:
            return
        values = x._host().ravel()[: None if summarize < 0 else summarize]
        rows = [
            (bool(message), message),
            (print_tensor_name, f"Tensor[{name}{suffix}]"),
            (print_tensor_shape, f"\tshape: {list(x._shape)}"),
            (print_tensor_type, f"\tdtype: {name_of(x._dtype)}"),
            (True, f"\tdata: {', '.join(map(str, values))}"),
        ]
        print(*(text for wanted, text in rows if wanted), sep="\n")

    show(input, "forward", "")
    callbacks.watch_gradient(out, lambda gradient: show(gradient, "backward", "@GRAD"))
    return out


def _listed(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]


def py_func(
    func: Callable[..., Any],
    x: Tensors,
    out: Tensors,
    backward_func: Callable[..., Any] | None = None,
    skip_vars_in_backward_input: Tensors = None,
) -> Tensors:
    """Put what `func` makes of the NumPy values of `x` into `out`, and return `out`.

    `backward_func` takes the values of `x` and of `out`, less those to skip, and then the gradients
    of `out`. It returns those of `x`.
    """
    inputs, outputs, skipped = map(_listed, (x, out, skip_vars_in_backward_input))
    for tensor in inputs + outputs:
        checks.tensor("py_func: each of x and out", tensor)
    if not set(map(id, skipped)) <= set(map(id, inputs + outputs)):
        raise ArgumentError("py_func: skip_vars_in_backward_input must be among x and out")
    returned = func(*(tensor.numpy() for tensor in inputs))
    results = [to_variable(np.array(value)) for value in _listed(returned)]
    if len(results) != len(outputs):
        raise ArgumentError(f"py_func: func gave {len(results)} values, expected {len(outputs)}")
    if backward_func is not None:
        pairs = zip(inputs + outputs, inputs + results, strict=True)
        saved = [value.numpy() for given, value in pairs if not any(given is s for s in skipped)]

        def backward(gradients: callbacks.Arrays) -> list[Any]:
            given = backward_func(*saved, *gradients)
            found = [None] if given is None else _listed(given)
            if len(found) != len(inputs):
                raise ArgumentError(
                    f"py_func: backward_func gave {len(found)} values, expected {len(inputs)}"
                )
            return [None if value is None else np.asarray(value) for value in found]

        callbacks.attach(inputs, results, backward)
    for result, target in zip(results, outputs, strict=True):
        stored(result, target)
    return out
