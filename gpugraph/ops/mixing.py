"""The casts around an operator: those of mixed precision, and those that bfloat16 always needs.

NumPy takes the arrays of bfloat16 for integers, so only a formula that is declared to be ready for
them ever sees one. Any other gets float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from gpugraph import primitives as P
from gpugraph.backends.base import Array
from gpugraph.backends.layout import DType
from gpugraph.backends.precision import BFLOAT16, HALVES, name_of
from gpugraph.core.dtypes import FLOAT16, FLOAT32, FLOAT64, VarType
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import DTypeError

if TYPE_CHECKING:
    from gpugraph.ops.declare import Operator

_CONVERTED = HALVES | {FLOAT32}
#: The sizes of the float16 numbers that have all their digits.
_SMALLEST, _LARGEST = 2.0**-14, 65504.0
#: For each capture, by the `id` of a value and a dtype: that value, and its cast.
_recorded: WeakKeyDictionary[Any, dict[tuple[int, DType], tuple[Array, Array]]]
_recorded = WeakKeyDictionary()


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        found += [value] if isinstance(value, Tensor) else value or ()
    return found


def _mapped(values: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(values, list | tuple):
        items = [_mapped(value, change) for value in values]
        return items if isinstance(values, list) else tuple(items)
    return change(values) if isinstance(values, Tensor) else values


def refuse_to_trace() -> None:
    if state.tracer is not None:
        raise DTypeError(
            "a Program cannot hold bfloat16; trace the model in float32, and pass "
            "dtype='bfloat16' to compile"
        )


def _rounded(x: Tensor, dtype: DType) -> Array:
    """Made once for each value of a weight, however often that is used."""
    place, array, backend = x._place, x._data, x._place._backend

    def build() -> Array:
        return P.cast(wrap(array, place), dtype)._data

    if state.capture is None:
        frozen = backend.is_frozen(array)
        return backend.derived(array, dtype, lambda: backend.freeze(build())) if frozen else build()
    known = _recorded.setdefault(state.capture, {})
    if (key := (id(array), dtype)) not in known:
        known[key] = array, build()
    return known[key][1]


def _standing_for(x: Tensor, array: Array) -> Tensor:
    """Each use has a node of its own, so that the gradients of all are summed in float32."""
    return P.with_gradients(wrap(array, x._place), [(x, partial(P.cast, dtype=x._dtype))])


def converted(x: Tensor, dtype: DType) -> Tensor:
    """`x` in `dtype` if it is float32 or has 16 bits, and otherwise `x` itself."""
    if x._dtype == dtype or x._dtype not in _CONVERTED:
        return x
    out = P.cast(x, dtype) if dtype == FLOAT32 else _standing_for(x, _rounded(x, dtype))
    return with_lod(out, lod) if (lod := lod_of(x)) else out


def without_bfloat16(x: Tensor) -> Tensor:
    return converted(x, FLOAT32) if x._dtype == BFLOAT16 else x


def factor(weight: Tensor) -> Tensor:
    """`weight` in the dtype that products take, for those that the hook does not cast for."""
    return weight if state.amp is None else converted(weight, state.amp.dtype)


def times(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """For a `recurrent` formula: a function that multiplies each step's matrix by `weight`."""
    low = factor(weight)

    def multiply(x: Tensor) -> Tensor:
        own = weight if low is weight else _standing_for(weight, low._data)
        return P.cast(P.matmul(P.cast(x, low._dtype), own), x._dtype)

    return multiply


def _holds(dtype: DType, declared: Operator, attrs: dict[str, Any]) -> bool:
    """Whether `dtype` has the range for the attributes, such as the -1e9 of a mask."""
    if dtype != FLOAT16 or declared.float32_slots or not attrs:  # a norm computes in float32
        return True
    numbers = (n for name, n in attrs.items() if declared.attributes.get(name) == "float")
    return all(not n or _SMALLEST <= abs(n) <= _LARGEST for n in numbers)


def _followed(declared: Operator, floats: Sequence[Tensor], attrs: dict[str, Any]) -> DType:
    """The 16-bit dtype of the inputs if all have it, biases and scales aside. Else float32."""
    halves = {x._dtype for x in floats} & HALVES
    if len(halves) != 1:
        return FLOAT32
    (dtype,) = halves
    rank = max(len(x._shape) for x in floats if x._dtype == dtype)
    if any(x._dtype != dtype and not (x.persistable and len(x._shape) < rank) for x in floats):
        return FLOAT32
    return dtype if _holds(dtype, declared, attrs) else FLOAT32


def run(declared: Operator, formula: Callable[..., Any], /, *inputs: Any, **attrs: Any) -> Any:
    """`formula`, under mixed precision or with a bfloat16 input."""
    refuse_to_trace()
    amp = state.amp
    how = None if amp is None else amp.precision_of(declared)
    if amp is not None and how == "follow":
        # Most calls need no cast, and are spared the search for one.
        dtypes = {x._data.dtype for x in _tensors_in(inputs)}
        alike = dtypes == {amp.dtype} and not declared.float32_slots
        if dtypes.isdisjoint(HALVES) or (alike and _holds(amp.dtype, declared, attrs)):
            return formula(*inputs, **attrs)
    kept = (*declared.float32_slots.split(), *declared.overrides)
    slots = list(zip(declared.inputs, inputs, strict=False))
    given = _tensors_in([value for slot, value in slots if slot.name not in kept])
    floats = [x for x in given if x._dtype in _CONVERTED]
    ready = declared.takes_halves or (declared.precision != "full" and not declared.recurrent)
    # What the inputs are converted to, what float32 results are, and the formula's own mode.
    inward: DType | None = FLOAT32
    outward: DType = FLOAT32
    inner = None
    if amp is None:
        if ready:
            inward = None
        elif all(x._dtype == BFLOAT16 for x in floats):
            outward = BFLOAT16
    elif how == "follow":
        inward = _followed(declared, floats, attrs)
    elif how == "low" and all(x._dtype != FLOAT64 for x in given):
        if ready:
            inward = amp.dtype
        elif declared.recurrent:
            inner = amp
        else:
            outward = amp.dtype

    def inner_form(name: str, x: Tensor) -> Tensor:
        if name in kept:
            new = converted(x, FLOAT32)
        else:
            new = x if inward is None else converted(x, inward)
        if new is not x and name in declared.updates.values():
            raise DTypeError(
                f"{name} is {name_of(x._dtype)}, expected float32, since it is updated"
            )
        return new

    arguments = [_mapped(value, partial(inner_form, slot.name)) for slot, value in slots]
    try:
        with switched(amp=inner):
            results = formula(*arguments, **attrs)
    except DTypeError as error:
        error.args = (str(error).replace("uint16", "bfloat16"),)
        raise
    asked = attrs.get("dtype", declared.defaults.get("dtype"))
    if outward == FLOAT32 or declared.own_dtype or asked == VarType.FP32:
        return results
    return _mapped(results, lambda y: y if y.persistable else converted(y, outward))


def bfloat16_attribute(attrs: dict[str, Any]) -> str | None:
    """The attribute that asks for a bfloat16 result, if there is one."""
    return next((name for name in ("dtype", "out_dtype") if attrs.get(name) == VarType.BF16), None)


def to_bfloat16(results: Any) -> Any:
    return _mapped(results, lambda y: converted(y, BFLOAT16))
