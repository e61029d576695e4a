"""Parameters of the functions whose later calls must find them again by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast
from weakref import WeakKeyDictionary

from gpugraph.core.modes import state
from gpugraph.core.names import UniqueNameGenerator
from gpugraph.core.tensor import Parameter
from gpugraph.errors import ArgumentError
from gpugraph.fluid._parameters import creator
from gpugraph.fluid.framework import default_main_program
from gpugraph.fluid.param_attr import Attr, _as_attr

#: A parameter is kept for as long as its name is taken.
_KEPT: WeakKeyDictionary[UniqueNameGenerator, dict[str, Parameter]] = WeakKeyDictionary()


def find(attr: Attr) -> Parameter | None:
    name = None if attr is False else _as_attr(attr).name
    if state.place is None:
        found = default_main_program().global_block().vars.get(name or "")
        return found if isinstance(found, Parameter) else None
    return _KEPT.get(state.names, {}).get(name or "")


def find_or_create(function: str, shape: Sequence[int], attr: Attr, dtype: Any) -> Parameter:
    create = creator(function)
    if (parameter := find(attr)) is not None:
        return parameter
    if (parameter := create(shape, attr, dtype)) is None:
        raise ArgumentError(f"{function}: param_attr cannot be False")
    if _as_attr(attr).name and state.place is not None:
        _KEPT.setdefault(state.names, {})[parameter.name] = parameter
    return cast(Parameter, parameter)
