"""Functions that make tensors: constants, sequences and diagonal matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import is_bfloat16, numpy_dtype, var_type
from gpugraph.core.modes import current_place, state
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import (
    Sizes,
    from_array,
    integer,
    integers,
    late_integers,
    late_number,
    number,
    stopping,
    stored,
    with_free_batch,
)
from gpugraph.fluid.initializer import Constant, Initializer
from gpugraph.fluid.param_attr import Attr, _create_parameter
from gpugraph.ops import checks, methods
from gpugraph.ops.math import diagonals, unary
from gpugraph.ops.tensor import creation, shapes
from gpugraph.static.builder import persistent
from gpugraph.static.program import current_block, default_main_program

__all__ = [
    "arange",
    "assign",
    "autoincreased_step_counter",
    "create_global_var",
    "create_parameter",
    "create_tensor",
    "diag",
    "diag_embed",
    "eye",
    "fill_constant",
    "fill_constant_batch_size_like",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "range",
    "zeros",
    "zeros_like",
]


def delivered(
    result: Tensor, out: Tensor | None, device: str | None, stop_gradient: bool
) -> Tensor:
    """Apply the options that Paddle 1.8's newest functions share. The guard decides the place."""
    if device is not None and str(device).partition(":")[0] not in ("cpu", "gpu", ""):
        raise ArgumentError(f"device is {device!r}, expected 'cpu', 'gpu' or None")
    result = stored(result, out)
    result.stop_gradient = stop_gradient
    return result


def chosen_dtype(dtype: Any, out: Tensor | None, default: Any) -> Any:
    """`out` keeps its own element type."""
    return out.dtype if out is not None else default if dtype is None else dtype


def _constant(x: Tensor) -> Tensor:
    """`x`, which stops gradients even after `assign` has put another value into it."""
    x.stop_gradient = True
    return x


def create_parameter(
    shape: Sequence[int],
    dtype: Any,
    name: str | None = None,
    attr: Attr = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter | None:
    """A parameter that belongs to no layer."""
    owner = name or state.names("create_parameter")
    settings = name if attr is None else attr
    return _create_parameter(owner, shape, settings, dtype, is_bias, default_initializer)


def assign(input: Any, output: Tensor | None = None) -> Tensor:
    """A copy of a tensor or NumPy array, put into `output` if that is given."""
    copy = from_array(input)
    if not (isinstance(input, np.ndarray) and state.place is None):  # that constant is a copy
        copy = unary.assign(copy)
    if output is not None and output._node is not None and copy.stop_gradient:
        copy.stop_gradient = False  # an input that is being optimised goes on getting gradients
    return stored(copy, output)


def fill_constant(
    shape: Sizes,
    dtype: Any,
    value: float | Tensor,
    force_cpu: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A tensor whose every element is `value`. `out` keeps its own dtype."""
    if isinstance(shape, list | tuple):  # Paddle takes `[n / 2]` here
        shape = [int(n) if isinstance(n, float) and n.is_integer() else n for n in shape]
    kind = var_type(dtype if out is None else out.dtype)
    filled = creation.fill_constant(
        shape=late_integers(shape), dtype=kind, value=late_number(value)
    )
    return _constant(stored(filled, out))


def fill_constant_batch_size_like(
    input: Tensor,
    shape: Sequence[int],
    dtype: Any,
    value: float,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    force_cpu: bool = False,
) -> Tensor:
    """`fill_constant`, with one length taken from `input`."""
    filled = creation.fill_constant_batch_size_like(
        input,
        **with_free_batch(shape, input_dim_idx, output_dim_idx),
        dtype=var_type(dtype),
        value=number(value),
    )
    return _constant(filled)


def zeros(shape: Sizes, dtype: Any, force_cpu: bool = False) -> Tensor:
    """A tensor of zeros."""
    return fill_constant(shape, dtype, 0)


def ones(shape: Sizes, dtype: Any, force_cpu: bool = False) -> Tensor:
    """A tensor of ones."""
    return fill_constant(shape, dtype, 1)


def zeros_like(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Zeros with the shape and dtype of `x`."""
    return _constant(stored(creation.fill_any_like(x, value=0), out))


def ones_like(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Ones with the shape and dtype of `x`."""
    return stored(unary.dead_end(creation.fill_any_like(x, value=1), x), out)


def create_tensor(dtype: Any, name: str | None = None, persistable: bool = False) -> Tensor:
    """A tensor that has no value until it is given as an `out` or `output`."""
    name = name or state.names("create_tensor")
    tensor: Tensor = current_block().create_var(name=name, dtype=dtype)
    tensor.persistable = persistable
    return tensor


def create_global_var(
    shape: Sequence[int],
    value: float,
    dtype: Any,
    persistable: bool = False,
    force_cpu: bool = False,
    name: str | None = None,
) -> Tensor:
    """A tensor whose every element is `value`, with a name.

    In a static graph the startup program fills it, and it lasts from run to run if `persistable`.
    """
    kind = var_type(dtype)
    if state.place is None:
        name = name or state.names("_generated_var")
        var = persistent(name, shape, kind, Constant(value), stop_gradient=True)
        var.persistable = persistable
        return var
    tensor = creation.fill_constant(shape=integers(shape), dtype=kind, value=number(value))
    tensor.persistable = persistable
    if name is not None:
        tensor.name = name
    return tensor


def autoincreased_step_counter(
    counter_name: str | None = None, begin: int = 1, step: int = 1
) -> Tensor:
    """An int64 counter that each run of a static graph advances first of all.

    In dygraph mode it is a new counter after its first step, which `increment` advances.
    """
    name, before = counter_name or "@STEP_COUNTER@", integer(begin) - 1
    if state.place is not None:
        return create_global_var([1], before + integer(step), "int64", True, name=name)
    block = default_main_program().global_block()
    if not block.has_var(name):
        counter = create_global_var([1], before, "int64", True, name=name)
        block._prepend_op("increment", {"X": counter}, {"Out": counter}, {"step": float(step)})
    return block.var(name)


def full(
    shape: Sizes,
    fill_value: float | Tensor,
    out: Tensor | None = None,
    dtype: Any = None,
    device: str | None = None,
    stop_gradient: bool = True,
    name: str | None = None,
) -> Tensor:
    """A tensor whose every element is `fill_value`, by default of float32."""
    filled = fill_constant(shape, chosen_dtype(dtype, out, "float32"), fill_value)
    return delivered(filled, out, device, stop_gradient)


def full_like(
    input: Tensor,
    fill_value: float,
    out: Tensor | None = None,
    dtype: Any = None,
    device: str | None = None,
    stop_gradient: bool = True,
    name: str | None = None,
) -> Tensor:
    """`fill_value` in the shape and, by default, the dtype of `input`."""
    kind = -1 if dtype is None else var_type(dtype)
    filled = creation.fill_any_like(input, value=number(fill_value), dtype=kind)
    return delivered(filled, out, device, stop_gradient)


def _need_tensors(*values: float | Tensor) -> bool:
    """Otherwise plain numbers stay on the host, so that a GPU need not hand them back."""
    is_recorded = state.tracer is not None or state.place is None
    return is_recorded or any(isinstance(value, Tensor) for value in values)


def _tensor_of(value: float | Tensor, dtype: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value if value.dtype == var_type(dtype) else methods.astype(value, dtype)
    return fill_constant([1], dtype, value)


def _rounded(values: Sequence[Any], dtype: Any) -> list[Any]:
    return [np.array(number(value)).astype(numpy_dtype(dtype)).item() for value in values]


def range(start: float | Tensor, end: float | Tensor, step: float | Tensor, dtype: Any) -> Tensor:
    """The numbers from `start` up to, but without, `end`."""
    if is_bfloat16(dtype):
        return methods.astype(range(start, end, step, "float32"), dtype)
    bounds = start, end, step
    if _need_tensors(*bounds) or numpy_dtype(dtype).kind == "b":
        return stopping(creation.arange(*(_tensor_of(bound, dtype) for bound in bounds)))
    first, last, stride = _rounded(bounds, dtype)
    return creation.make_range(current_place("range"), first, last, stride, numpy_dtype(dtype))


def arange(
    start: float | Tensor,
    end: float | Tensor,
    step: float | Tensor = 1,
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    """`range`, by default of float32. Bounds that are tensors give their own dtype."""
    given = (bound.dtype for bound in (start, end, step) if isinstance(bound, Tensor))
    return range(start, end, step, next(given, "float32" if dtype is None else dtype))


def linspace(start: float | Tensor, stop: float | Tensor, num: int | Tensor, dtype: Any) -> Tensor:
    """`num` evenly spaced numbers, with both ends. Ends that are tensors give their own dtype."""
    dtype = next((end.dtype for end in (start, stop) if isinstance(end, Tensor)), dtype)
    if is_bfloat16(dtype):
        wide = (_tensor_of(end, "float32") for end in (start, stop))
        return methods.astype(linspace(next(wide), next(wide), num, "float32"), dtype)
    if _need_tensors(start, stop, num) or numpy_dtype(dtype).kind != "f":
        ends = _tensor_of(start, dtype), _tensor_of(stop, dtype)
        return creation.linspace(*ends, _tensor_of(num, "int32"))
    first, last = _rounded([start, stop], dtype)
    return creation.make_linspace(
        current_place("linspace"), first, last, int(num), numpy_dtype(dtype)
    )


def eye(
    num_rows: int,
    num_columns: int | None = None,
    batch_shape: Sequence[int] | None = None,
    dtype: Any = "float32",
) -> Tensor:
    """An identity matrix, repeated over `batch_shape`."""
    size = integers([num_rows, num_rows if num_columns is None else num_columns])
    checks.sizes("eye: the size", size)
    matrix = diagonals.eye(num_rows=size[0], num_columns=size[1], dtype=var_type(dtype))
    if not (batch := [] if batch_shape is None else integers(batch_shape)):
        return stopping(matrix)
    raised = shapes.unsqueeze2(matrix, axes=[0] * len(batch))
    return shapes.expand(raised, expand_times=[*batch, 1, 1])


def diag(diagonal: Any) -> Tensor:
    """A square matrix with a tensor or NumPy vector on its diagonal. No gradient flows."""
    return stopping(diagonals.diag(from_array(diagonal)))


def diag_embed(input: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices on `dim1` and `dim2`, with the last axis on a diagonal. No gradient flows."""
    matrices = diagonals.diag_embed(from_array(input), offset=integer(offset), dim1=dim1, dim2=dim2)
    return stopping(matrices)
