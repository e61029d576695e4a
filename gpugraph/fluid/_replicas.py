"""Runs a program on several places, each with its share of the batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpugraph.core.interrupts import uninterrupted
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, revision, wrap
from gpugraph.errors import ArgumentError, EOFException
from gpugraph.fluid._scope import Scope
from gpugraph.fluid._shares import shares
from gpugraph.static.ends import check_names
from gpugraph.static.frame import twin
from gpugraph.static.gradient_sums import training_passes
from gpugraph.static.operator import Operator
from gpugraph.static.program import Program
from gpugraph.static.runs import Run
from gpugraph.static.stages import Stage, Stages, shared_name, update_settings

Values = dict[str, Tensor]


def _on(x: Tensor, place: Place) -> Tensor:
    """Another tensor, so that a stage can write one and leave the other."""
    if x._place is not place:
        array = place._backend.from_peer(x._place._backend, x._data)
    elif x._shared:
        array = place._backend.copy(x._data)
    else:
        return twin(x)
    return with_lod(wrap(array, place), lod_of(x))


def _are_equal(x: Tensor, y: Tensor | None) -> bool:
    if y is None or lod_of(x) != lod_of(y):
        return False
    return np.array_equal(x._host(), y._host(), equal_nan=True)


class LocalScopes:
    """What the places after the first keep: their own statistics, and on other GPUs the weights."""

    def __init__(self) -> None:
        self._scope: Scope | None = None
        self._children: dict[tuple[int, Place], Scope] = {}
        #: The variables that differ by place, each with the value that the last run left the first.
        self.differing: Values = {}
        self._copied: set[tuple[Scope, str]] = set()
        self._seen: object = None

    def follow(self, scope: Scope, first: Place) -> None:
        """A value that has been set or loaded since the last run holds for every place."""
        if scope is not self._scope:
            self._scope, self._children, self.differing = scope, {}, {}
        elif self._seen is revision.current:
            return
        self._copied.clear()
        known = self.differing.items()
        self._share([name for name, x in known if not _are_equal(x, scope._read(name, first))])

    def _share(self, names: Collection[str]) -> None:
        for name in names:
            del self.differing[name]
        for child in self._children.values() if names else ():
            child.erase(names)

    def _child(self, index: int, place: Place) -> Scope:
        if (index, place) not in self._children:
            assert self._scope is not None
            self._children[index, place] = self._scope.new_scope()
        return self._children[index, place]

    def holding(self, names: Collection[str], index: int, places: Sequence[Place]) -> Scope:
        """A scope with that place's values. Places that use the same one use the same plans."""
        scope, place, first = self._scope, places[index], places[0]
        assert scope is not None
        if not index or (place is first and self.differing.keys().isdisjoint(names)):
            return scope
        child = self._child(index, place)
        for name in () if place is first else names:
            is_own = name in self.differing and name in child._variables
            if not is_own and (child, name) not in self._copied:
                if (x := scope._read(name, first)) is not None:
                    child.var(name)
                    child._write(name, _on(x, place))
                self._copied.add((child, name))
        return child

    def keep(
        self,
        written: Collection[str],
        differing: Collection[str],
        values: Sequence[Values],
        places: Sequence[Place],
    ) -> None:
        """After a run, which has put the first place's values in the scope."""
        self._share([name for name in written if name in self.differing and name not in differing])
        for name in written:
            if name in differing and name in values[0]:
                self.differing[name] = values[0][name]
                for index in range(1, len(values)):
                    (child := self._child(index, places[index])).var(name)
                    child._write(name, values[index][name])
        if written:
            self._copied.clear()
        self._seen = revision.current


class Replicas:
    def __init__(self, program: Program, places: Sequence[Place], scopes: LocalScopes) -> None:
        self._program, self._places, self._scopes = program, places, scopes
        self._trains = bool(training_passes(program))
        #: For each run, its `update_settings`, and its stages by the variables that differ.
        self._known: WeakKeyDictionary[Run, tuple[set[str], dict[frozenset[str], Stages]]]
        self._known = WeakKeyDictionary()

    def _feeds(self, run: Run, scope: Scope, given: Sequence[Mapping[str, Any]]) -> list[Values]:
        found: list[Values] = []
        for place, feed in zip(self._places, given, strict=False):
            if feed.keys() != given[0].keys():
                raise ArgumentError(f"run: one place is fed {list(given[0])}, another {list(feed)}")
            try:
                found.append(run.feeds(place, scope, feed))
            except EOFException:
                if not found or any(op.attrs.get("drop_last") for op in run.schedule.sources):
                    raise
                break
        if self._trains and len(found) < len(self._places):
            raise ArgumentError(
                f"run: the batch has shares for {len(found)} of the {len(self._places)} places, "
                "and training needs one for each; drop the last batch, or use fewer places"
            )
        return found

    def _stages(self, run: Run, values: Sequence[Values]) -> Stages:
        if run not in self._known:
            self._known[run] = update_settings(run.schedule), {}
        settings, kept = self._known[run]
        same = {n for n in settings if all(_are_equal(values[0][n], x[n]) for x in values[1:])}
        differing = frozenset((run.schedule.fed | self._scopes.differing.keys()) - same)
        if differing not in kept:
            kept[differing] = Stages(run.schedule, differing, len(self._places))
        return kept[differing]

    def _prepared(
        self, stage: Stage, stored: Collection[str], index: int, values: Sequence[Values]
    ) -> Callable[[], list[Any]]:
        """The stage's run on one place, with all that it needs copied there."""
        place, own = self._places[index], values[index]
        feeds = {name: _on(own[name], place) for name in stage.reads if name in own}
        for name in stage.gathered:
            for other, theirs in enumerate(values):
                feeds[shared_name(name, other)] = _on(theirs.pop(name), place)
        holder = self._scopes.holding(stage.borrowed, index, self._places)
        for name in stage.borrowed:
            if name not in feeds and (x := holder._read(name, place)) is not None:
                feeds[name] = _on(x, place)
        weights = [name for name in stage.reads if name in stored and name not in feeds]
        scope = self._scopes.holding(weights, index, self._places)
        return partial(Run.of(stage.program, feeds, stage.results), place, scope, feeds)

    def run(
        self,
        feed: Any,
        fetches: Sequence[str],
        scope: Scope,
        prune: bool,
        targets: Sequence[Operator],
    ) -> list[list[Any]]:
        """For each fetch, its value on each place that had a share."""
        places, scopes = self._places, self._scopes
        given = shares(feed, len(places), self._program.global_block().vars)
        check_names(self._program, given[0])
        run = Run.of(self._program, given[0], fetches, prune, targets)
        scopes.follow(scope, places[0])
        for name in fetches:
            if name not in run.schedule.block.vars and scope._holder(name) is None:
                raise ArgumentError(f"fetch_list: the program has no variable {name!r}")
        values = self._feeds(run, scope, given)
        stages, stored = self._stages(run, values), run.schedule.stored
        for stage in stages:
            if stage.is_on_every_place:
                # Copies wait for the first GPU, so they all come before it is given work.
                ready = [self._prepared(stage, stored, i, values) for i in range(len(values))]
                for own, start in zip(values, ready, strict=True):
                    own.update(zip(stage.results, start(), strict=True))
            elif stage.program.global_block().ops or run.schedule.writes:
                results = self._prepared(stage, stored, 0, values)()
                for own in values:
                    own.update(zip(stage.results, results, strict=True))
        uninterrupted(scopes.keep, run.schedule.writes, stages.differing, values, places)
        return [
            [self._final(name, stored, i, own) for i, own in enumerate(values)] for name in fetches
        ]

    def _final(self, name: str, stored: Collection[str], index: int, own: Values) -> Any:
        if name in stored or name not in own:
            index = index if name in self._scopes.differing else 0
            scope = self._scopes.holding([name], index, self._places)
            if name not in stored or (x := scope._read(name, self._places[index])) is None:
                raise ArgumentError(f"fetch_list: the program gives no value for {name!r}")
            return x
        return own[name]
