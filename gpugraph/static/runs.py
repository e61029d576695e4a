"""Runs a program on the values in a scope: an operator at a time, or by a plan once it recurs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpugraph.core.collector import collector_paused
from gpugraph.core.dtypes import conversion_advice
from gpugraph.core.interrupts import uninterrupted
from gpugraph.core.lod import lod_of
from gpugraph.core.places import CUDAPlace, Place
from gpugraph.core.tensor import LENT, Tensor
from gpugraph.errors import ArgumentError, DTypeError, EOFException, Error, ShapeError
from gpugraph.graph.program import on_place
from gpugraph.static.frame import Frame, Store, twin
from gpugraph.static.operator import Operator, Source
from gpugraph.static.program import Program
from gpugraph.static.replays import Replays
from gpugraph.static.schedule import Schedule
from gpugraph.static.variable import Variable

#: How many combinations of feeds and fetches a program remembers.
_RUNS_KEPT = 32


def as_feed(var: Variable, value: Any, place: Place) -> Tensor:
    """`value` on `place`, checked if `var` asks for that."""
    try:
        if isinstance(value, list | tuple | int | float | np.generic):
            value = np.array(value, var._dtype, ndmin=1)
        x = on_place(value, place)
    except Error as error:
        raise error.about(f"the feed {var.name!r}") from None
    if x._shared or x is value:
        x = twin(x)
        x._shared = x._shared and LENT  # so that it is copied to be kept, and never written
        if var.persistable:
            x._reclaim()
    if var.need_check_feed:
        if x._dtype != var._dtype:
            advice = conversion_advice(x._dtype, var._dtype)
            raise DTypeError(
                f"the feed {var.name!r} is {x._dtype}, expected {var._dtype}; {advice}"
            )
        shape, wanted = x._shape, var._shape
        if len(shape) != len(wanted) or any(n not in (m, -1) for m, n in zip(shape, wanted)):  # noqa: B905
            raise ShapeError(
                f"the feed {var.name!r} has shape {list(shape)}, expected {list(wanted)}"
            )
    return x


def interpret(
    schedule: Schedule, place: Place, scope: Store, feeds: Mapping[str, Tensor], waits: bool = False
) -> list[Any]:
    """The fetches of one run, which changes the scope only if nothing is raised.

    A device reports a fault late. If the run `waits` for each operator, it can tell which it was.
    """
    frame = Frame(schedule, place, partial(scope._read, place=place), scope)
    frame.waits = waits
    try:
        with frame.modes(), collector_paused():
            for name, value in feeds.items():
                frame.give(name, value)
            frame.run(schedule.steps)
            fetched = [frame[name] for name in schedule.fetches]
        place._backend.synchronize()
    except BaseException as error:
        frame.undo()
        is_late = isinstance(error, Error) and isinstance(place, CUDAPlace) and not waits
        if is_late and not any(op.has_effect for op in schedule.ops):
            return interpret(schedule, place, scope, feeds, waits=True)
        raise
    if schedule.writes:
        uninterrupted(frame.commit, schedule.writes)
    return fetched


class Run:
    """A program with certain feeds and fetches."""

    def __init__(
        self,
        program: Program,
        fed: Collection[str],
        fetches: Sequence[str],
        prune: bool = False,
        targets: Collection[Operator] = (),
    ) -> None:
        block = program.global_block()
        for name in fetches:
            if name not in block.vars and program._is_inner(name):
                raise ArgumentError(f"{name!r} belongs to a sub-block, and cannot be fetched")
        self._fed = [block.vars[name] for name in fed if name in block.vars]
        self.schedule = Schedule(block, [x.name for x in self._fed], fetches, prune, targets)
        # As in Paddle, a fetch may name what only the scope has.
        self._unknown = [name for name in fetches if name not in block.vars]
        self.schedule.stored.update(self._unknown)
        self._replays = Replays(self.schedule)

    @classmethod
    def of(
        cls,
        program: Program,
        fed: Collection[str],
        fetches: Sequence[str],
        prune: bool = False,
        targets: Collection[Operator] = (),
    ) -> Run:
        """The same one for as long as the program is not edited."""
        runs, key = program._derived, (cls, tuple(fed), tuple(fetches), prune, tuple(targets))
        if (run := runs.get(key)) is None:
            if len(runs) >= _RUNS_KEPT:
                runs.pop(next(iter(runs)), None)
            run = runs[key] = cls(program, fed, fetches, prune, targets)
        return run

    def feeds(self, place: Place, scope: Store, feed: Mapping[str, Any]) -> dict[str, Tensor]:
        """What is fed, and the next batch of each reader."""
        feeds = {var.name: as_feed(var, feed[var.name], place) for var in self._fed}
        block = self.schedule.block
        for op in self.schedule.sources:
            assert isinstance(op.action, Source)
            try:
                batch = op.action.take(op, place)
            except EOFException:
                # In Paddle the operators before the reader have run by now, such as step counters.
                interpret(Schedule(block, feeds, [], count=op.idx), place, scope, feeds)
                raise
            for name, value in zip(op.output_arg_names, batch, strict=True):
                feeds[name] = as_feed(block.vars[name], value, place)
        return feeds

    def __call__(self, place: Place, scope: Store, feeds: Mapping[str, Tensor]) -> list[Any]:
        for name in self._unknown:
            if scope._read(name, place) is None:
                raise ArgumentError(f"fetch_list: the program has no variable {name!r}")
        signature = tuple([(x._data.shape, x._data.dtype, lod_of(x)) for x in feeds.values()])
        fetched = self._replays.run(signature, place, scope, feeds)
        return interpret(self.schedule, place, scope, feeds) if fetched is None else fetched
