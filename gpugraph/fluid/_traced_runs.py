"""How an Executor runs the program of a trace or a file, which has weights of its own."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from gpugraph.core.modes import no_grad, switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, WeightsError
from gpugraph.fluid._scope import _SCOPED, Scope
from gpugraph.fluid.lod_tensor import _unwrapped
from gpugraph.formats.files import printable
from gpugraph.graph.program import Program, on_place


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
        [block.var(name).name for name in fetches],
        program._assumptions,
    )
    used = set(fetches).union(
        *(op.input_arg_names for op in part.ops), *(a.variables for a in part._assumptions)
    )
    if missing := [name for name in program._feeds if name in used and name not in given]:
        raise ArgumentError(f"feed lacks {missing}; the program takes {program.feed_names}")
    return part


def _weights(program: Program, part: Program, place: Place, scope: Scope) -> dict[str, Any]:
    """Its own, until a function of `fluid.io` binds it to a scope."""
    if program not in _SCOPED:
        return program._weights_on(place)
    weights = {}
    for name in filter(part.global_block().has_var, program._weights):
        if holder := scope._holder(name):
            weights[name] = holder._on(place)
        else:
            raise WeightsError(
                f"the scope has no value for '{printable(name)}'; run the program in the scope "
                "that its weights were loaded into"
            )
    return weights


class TracedRuns:
    def __init__(self) -> None:
        #: For each program, its parts by what is fed and fetched.
        self._parts: weakref.WeakKeyDictionary[Program, dict[Any, Program]]
        self._parts = weakref.WeakKeyDictionary()

    def run(
        self,
        program: Program,
        place: Place,
        scope: Scope,
        feed: Mapping[str, Any],
        fetches: list[str],
    ) -> list[Tensor]:
        parts, key = self._parts.setdefault(program, {}), (tuple(feed), tuple(fetches))
        if key not in parts:
            parts[key] = _part(program, feed, fetches)
        part = parts[key]
        with switched(tracer=None), no_grad():
            feeds = [on_place(_unwrapped(value), place) for value in feed.values()]
            part._check_feeds([(x._shape, x._dtype) for x in feeds])
            return part._run(place, feeds, _weights(program, part, place, scope))
