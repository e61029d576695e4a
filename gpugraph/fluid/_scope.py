"""Scopes, which hold values by name for the programs that are bound to them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.places import Place
from gpugraph.core.tensor import LENT, Tensor, revision, wrap
from gpugraph.fluid.lod_tensor import LoDTensor
from gpugraph.graph.program import Program

#: The traced programs that were bound to a scope, so that scopes supply their weights.
_SCOPED: weakref.WeakSet[Program] = weakref.WeakSet()


class ScopeVariable:
    def __init__(self) -> None:
        self._tensor = LoDTensor()

    def get_tensor(self) -> LoDTensor:
        return self._tensor

    def is_initialized(self) -> bool:
        return self._tensor._is_initialized()


class Scope:
    """Values by name. A name that a scope lacks is looked for in the scope that made it."""

    def __init__(self) -> None:
        self._variables: dict[str, ScopeVariable] = {}
        self._parent: Scope | None = None
        self._bound: weakref.WeakSet[Program] = weakref.WeakSet()

    def var(self, name: str) -> ScopeVariable:
        """This scope's variable of that name, made if need be."""
        if name not in self._variables:
            self._variables[name] = ScopeVariable()
            revision.advance()  # it may hide its parent's
        return self._variables[name]

    def find_var(self, name: str) -> ScopeVariable | None:
        found = self._variables.get(name)
        return self._parent.find_var(name) if found is None and self._parent else found

    def new_scope(self) -> Scope:
        child = Scope()
        child._parent = self
        return child

    def local_var_names(self) -> list[str]:
        return list(self._variables)

    def _remove_from_pool(self) -> None:
        """Python frees a scope by itself."""

    def drop_kids(self) -> None:
        """Nothing is left to do: a scope lives only as long as something refers to it."""

    def erase(self, names: Iterable[str]) -> None:
        for name in names:
            self._variables.pop(name, None)
        revision.advance()

    def _holder(self, name: str) -> LoDTensor | None:
        """The variable's tensor, if it has a value."""
        variable = self.find_var(name)
        tensor = variable and variable.get_tensor()
        return tensor if tensor and tensor._tensor is not None else None

    def _read(self, name: str, place: Place) -> Tensor | None:
        holder = self._holder(name)
        return None if holder is None else holder._own(place)

    def _write(self, name: str, value: Tensor) -> None:
        holder = (self.find_var(name) or self.var(name)).get_tensor()
        holder._lod = lod_of(value)
        if holder._followers or not holder._is_own or holder._value()._place is not value._place:
            holder._hold(wrap(value._value_on(value._place), value._place))
        elif value._shared is LENT:
            holder._value()._data, holder._value()._shared = value._data, LENT
            revision.advance()
        else:
            holder._hold(value)
        if holder._is_own:
            with_lod(holder._value(), holder._lod)

    def _can_lend(self, name: str) -> bool:
        holder = self._holder(name)
        return holder is not None and not holder._followers

    def _bind(self, program: Program) -> None:
        """Put the program's weights here, unless they are, and make it follow changes to them."""
        if program in self._bound or not program._weights:
            return
        self._bound.add(program)
        # Once scopes supply its weights, what this one already holds takes precedence.
        known = program in _SCOPED
        _SCOPED.add(program)
        for name in list(program._weights):
            held = self._holder(name) if known else None
            holder = held or self.var(name).get_tensor()
            holder._followers[program] = name
            holder._hold(held._as_tensor() if held else program._weights[name])
