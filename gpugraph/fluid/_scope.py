"""Scopes, which hold values by name for the programs that are bound to them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from gpugraph.fluid.lod_tensor import LoDTensor
from gpugraph.graph.program import Program

#: For each program that was bound to a scope, the names of the weights that scopes supply.
_SCOPED: weakref.WeakKeyDictionary[Program, frozenset[str]] = weakref.WeakKeyDictionary()


class ScopeVariable:
    def __init__(self) -> None:
        self._tensor = LoDTensor()

    def get_tensor(self) -> LoDTensor:
        return self._tensor


class Scope:
    """Values by name. A name that a scope lacks is looked for in the scope that made it."""

    def __init__(self) -> None:
        self._variables: dict[str, ScopeVariable] = {}
        self._parent: Scope | None = None
        self._bound: weakref.WeakSet[Program] = weakref.WeakSet()

    def var(self, name: str) -> ScopeVariable:
        """This scope's variable of that name, made if need be."""
        return self._variables.setdefault(name, ScopeVariable())

    def find_var(self, name: str) -> ScopeVariable | None:
        found = self._variables.get(name)
        return self._parent.find_var(name) if found is None and self._parent else found

    def new_scope(self) -> Scope:
        child = Scope()
        child._parent = self
        return child

    def _holder(self, name: str) -> LoDTensor | None:
        """The variable's tensor, if it has a value."""
        variable = self.find_var(name)
        tensor = variable and variable.get_tensor()
        return tensor if tensor and tensor._tensor is not None else None

    def _bind(self, program: Program, names: Iterable[str] | None = None) -> None:
        """Put the program's weights here, unless they are, and make it follow changes to them."""
        if program in self._bound:
            return
        self._bound.add(program)
        # Once scopes supply its weights, what this one already holds takes precedence.
        known = program in _SCOPED
        scoped = frozenset(program._weights if names is None else names)
        for name in _SCOPED.setdefault(program, scoped):
            held = self._holder(name) if known else None
            holder = held or self.var(name).get_tensor()
            holder._followers[program] = name
            holder._hold(held._value() if held else program._weights[name])
