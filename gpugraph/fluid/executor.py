"""Runs programs the way that static Paddle does: feeds by name, and weights from a scope."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from gpugraph.core.lod import lod_of
from gpugraph.core.modes import no_grad, switched
from gpugraph.core.places import CPUPlace, Place, default_place
from gpugraph.errors import ArgumentError, ArgumentTypeError, WeightsError
from gpugraph.fluid import framework
from gpugraph.fluid._scope import _SCOPED, Scope
from gpugraph.fluid.lod_tensor import LoDTensor, _checked_place, _unwrapped
from gpugraph.formats.files import printable
from gpugraph.graph.program import Program, Var, on_place

__all__ = ["Executor", "LoDTensor", "Scope", "global_scope", "scope_guard"]


_global = Scope()
_current: ContextVar[Scope] = ContextVar("scope", default=_global)


def global_scope() -> Scope:
    """The scope of the innermost `scope_guard`, or else the process's own."""
    return _current.get()


@contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Make `scope` the one that `global_scope` returns, in this thread, until the block ends."""
    if not isinstance(scope, Scope):
        raise ArgumentTypeError(f"scope_guard takes a Scope, got {type(scope).__name__}")
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)


def _fetch_names(program: Program, fetch_list: Any) -> list[str]:
    items = fetch_list if isinstance(fetch_list, list | tuple) else [fetch_list]
    names: list[str] = []
    for item in [] if fetch_list is None else items:
        if isinstance(item, list | tuple):
            names += _fetch_names(program, item)
        elif isinstance(item, Var | str):
            name = item if isinstance(item, str) else item.name
            names.append(program.global_block().var(name).name)
        else:
            raise ArgumentTypeError(
                f"fetch_list takes a program's variables or their names, got {type(item).__name__}"
            )
    return names


def _part(program: Program, fed: Iterable[str], fetches: list[str]) -> Program:
    """What computes `fetches` from the variables that are fed, without its weights."""
    given, block = list(fed), program.global_block()
    if unknown := [name for name in given if name not in program._feeds]:
        raise ArgumentError(f"the program has no input {unknown}; it takes {program.feed_names}")
    part = Program._assemble(
        block.ops,
        block.vars.values(),
        {},
        dict.fromkeys(given, ()),
        fetches,
        program._assumptions,
    )
    used = set(fetches).union(
        *(op.input_arg_names for op in part.ops), *(a.variables for a in part._assumptions)
    )
    if missing := [name for name in program._feeds if name in used and name not in given]:
        raise ArgumentError(f"feed lacks {missing}; the program takes {program.feed_names}")
    return part


class Executor:
    """Runs programs on `place`, by default the GPU if one works."""

    def __init__(self, place: Place | None = None) -> None:
        self.place = default_place() if place is None else _checked_place("Executor", place)
        #: For each program, its parts by what is fed and fetched.
        self._parts: weakref.WeakKeyDictionary[Program, dict[Any, Program]]
        self._parts = weakref.WeakKeyDictionary()

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Any = None,
        feed_var_name: str = "feed",
        fetch_var_name: str = "fetch",
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,
        return_merged: bool = True,
        use_prune: bool = False,
    ) -> list[Any]:
        """The values of `fetch_list`, which may name any of the program's variables.

        A program runs on its own weights until a function of `fluid.io` binds it to a scope.
        """
        program = framework.default_main_program() if program is None else program
        if not isinstance(program, Program):
            raise ArgumentTypeError(f"run: program must be a Program, got {type(program).__name__}")
        feed = {} if feed is None else feed
        if not isinstance(feed, Mapping):
            raise ArgumentTypeError(f"run: feed must be a dict by name, got {type(feed).__name__}")
        fetches = _fetch_names(program, fetch_list)
        parts, key = self._parts.setdefault(program, {}), (tuple(feed), tuple(fetches))
        if key not in parts:
            parts[key] = _part(program, feed, fetches)
        part, place = parts[key], self.place
        with switched(tracer=None), no_grad():
            feeds = [on_place(_unwrapped(value), place) for value in feed.values()]
            part._check_feeds([(x._shape, x._dtype) for x in feeds])
            weights = self._weights(program, part, scope or global_scope())
            results = part._run(place, feeds, weights)
        if return_numpy:
            return [result._host() for result in results]
        holders = [LoDTensor() for _ in results]
        for holder, result in zip(holders, results, strict=True):
            holder.set(result, CPUPlace())
            holder._lod = lod_of(result)
        return holders

    def _weights(self, program: Program, part: Program, scope: Scope) -> dict[str, Any]:
        if program not in _SCOPED:
            return program._weights_on(self.place)
        weights = {}
        for name in filter(part.global_block().has_var, program._weights):
            if name not in _SCOPED[program]:
                weights[name] = program._weights[name]._value_on(self.place)
            elif holder := scope._holder(name):
                weights[name] = holder._on(self.place)
            else:
                raise WeightsError(
                    f"the scope has no value for '{printable(name)}'; run the program in the scope "
                    "that its weights were loaded into"
                )
        return weights

    def close(self) -> None:
        self._parts.clear()
