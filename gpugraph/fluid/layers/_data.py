"""The inputs of a static graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from gpugraph.core.dtypes import VarType
from gpugraph.core.modes import state
from gpugraph.static.program import default_main_program
from gpugraph.static.raw import Unset
from gpugraph.static.variable import Variable, declared_shape

__all__ = ["data"]


class _Placeholder(Unset):
    """What `data` gives inside a guard, where it only describes a field of a loader."""

    __slots__ = ()

    def __init__(self, name: str, shape: Sequence[int], dtype: Any, lod_level: int) -> None:
        super().__init__(dtype, name, stop=True)
        why = "inside a guard, data only describes an input; make a tensor with to_variable"
        vars(self).update(sizes=shape, lod_level=lod_level, why=why)

    @property
    def shape(self) -> list[int]:
        return list(vars(self)["sizes"])


def _input(
    name: str, shape: Sequence[int], dtype: Any, lod_level: int, **settings: Any
) -> Variable:
    if state.place is not None:
        return cast(Variable, _Placeholder(name, shape, dtype, lod_level))
    block = default_main_program().global_block()
    var: Variable = block.create_var(name=name, shape=shape, dtype=dtype, lod_level=lod_level)
    vars(var).update(settings, is_data=True)
    return var


def data(
    name: str,
    shape: Sequence[int | None],
    append_batch_size: bool = True,
    dtype: Any = "float32",
    lod_level: int = 0,
    type: VarType = VarType.LOD_TENSOR,
    stop_gradient: bool = True,
) -> Variable:
    """An input that takes any feed. It gets a first axis of -1, unless it has a -1 already."""
    sizes = declared_shape(shape)
    if append_batch_size and -1 not in sizes:
        sizes = (-1, *sizes)
    return _input(name, sizes, dtype, lod_level, type=type, stop_gradient=stop_gradient)


def checked_data(
    name: str, shape: Sequence[int | None], dtype: Any = "float32", lod_level: int = 0
) -> Variable:
    """An input whose feed must have this dtype and shape, where None or -1 is any length."""
    sizes = declared_shape(shape)
    return _input(name, sizes, dtype, lod_level, stop_gradient=True, need_check_feed=True)
