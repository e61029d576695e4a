"""Recorded kernels as a plan, and a Program specialised to one place and one set of shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from gpugraph.backends.base import Array, FinalCall
from gpugraph.backends.layout import DType
from gpugraph.backends.locks import fork_safe_lock
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.lod import Lod, lod_of, with_lod
from gpugraph.core.modes import switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.debug import profiler
from gpugraph.graph.control import TensorArray
from gpugraph.graph.passes.attention import join_attention
from gpugraph.graph.passes.chains import join_chains
from gpugraph.graph.passes.collectives import hasten_collectives
from gpugraph.graph.passes.draws import draw_inside
from gpugraph.graph.passes.fusion import fuse
from gpugraph.graph.passes.gradient_sums import absorb_sums
from gpugraph.graph.passes.in_place import store_last
from gpugraph.graph.passes.layer_norms import join_layer_norms
from gpugraph.graph.passes.memory import Workspace, lay_out
from gpugraph.graph.passes.precision import narrow
from gpugraph.graph.passes.recompute import recompute
from gpugraph.graph.passes.shortcuts import absorb_shortcuts
from gpugraph.graph.passes.siblings import join_siblings
from gpugraph.graph.passes.statistics import sum_in_convolutions
from gpugraph.graph.program import Op, Program
from gpugraph.graph.recorder import (
    CONSTANT,
    HOST,
    INPUT,
    RANDOM,
    RecordingPlace,
    UnknownValueError,
    Value,
    constant,
)
from gpugraph.primitives.declare import Spec

#: In inference, the formulas of these fuse with their neighbours, which gains more.
DECLINED_IN_INFERENCE = frozenset({"batch_norm", "cross_entropy"})
#: About what the objects behind a planned call take.
_BYTES_PER_CALL = 4096
#: A backend's scratch memory for a replay grows with the arena, up to about this.
_MOST_SCRATCH = 4 << 20


def _address(x: Array) -> int:
    return int(x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr)


class Plan:
    """Recorded values, fused and laid out in one arena on a real place."""

    def __init__(
        self,
        values: Sequence[Value],
        outputs: Sequence[Value],
        place: Place,
        allowed: DType = FLOAT32,
        writes: Sequence[tuple[Array, Value]] = (),
        workspace: Workspace | None = None,
    ) -> None:
        """Each of `writes` is an array that a run overwrites, if it raises nothing, and with what.
        An input that has a home is read there, and takes no feed."""
        backend, ends = place._backend, [*outputs, *(x for _, x in writes)]
        precision = backend.precision(allowed)
        values = join_attention(values, ends, precision.factors, backend)
        values = recompute(absorb_sums(values, ends, backend), ends, backend)
        values = fuse(absorb_shortcuts(values, ends, backend), ends, backend)
        values = narrow(values, ends, precision, backend)
        values = join_chains(join_siblings(values, ends, backend), ends, backend)
        values = sum_in_convolutions(join_layer_norms(values, ends, backend), backend)
        self.draws = any(x.kernel == RANDOM for x in values)
        values = draw_inside(values, ends)
        values, final, outputs = store_last(values, outputs, writes)
        values = hasten_collectives(values)
        tables = [x for x in values if x.kernel == HOST]
        for x in tables:  # which are uploaded only when they change
            x.home = backend.empty(x.shape, x.dtype)

        workspace = workspace or Workspace()
        self.arena = lay_out(values, outputs, backend, final, workspace)
        self.memory = id(workspace.memory), cast(Array, workspace.memory).shape[0]
        constants = (x for value in values for x in value.operands if x.kernel == CONSTANT)
        #: The arrays that it reads and never writes.
        self._constants, self._counted = [x.array for x in constants], workspace.counted
        scratch = min(self.arena.size, _MOST_SCRATCH)
        self.own_bytes = _BYTES_PER_CALL * len(self.arena.calls) + scratch
        arrays = self.arena.arrays
        self._place = place
        self._inputs = [arrays[x] for x in values if x.kernel == INPUT and x.home is None]
        self._outputs = [arrays[x] for x in outputs]
        # These are found before each replay, whose arguments are fixed.
        self._from_host: list[list[Any]] = [[arrays[x], x.args[0], None] for x in tables]
        self._body = len(self.arena.calls) - sum(type(x) is FinalCall for x in self.arena.calls)
        #: For each stretch of the calls that has been run: its replay, and one for each call.
        self._replays: dict[tuple[int, int | None], Callable[[], None]] = {}
        self._profiled: dict[tuple[int, int | None], list[Callable[[], None]]] = {}
        self._lock = fork_safe_lock()
        self._turn: object = None

    def count_constants(self, shared: Iterable[Array]) -> None:
        """Add to `own_bytes` the constants that were worked out for it alone: those that are no
        views of the `shared` arrays, and that no earlier plan of its workspace reads."""
        known = set(map(_address, shared))
        for x in self._constants:
            if (address := _address(x)) not in known and address not in self._counted:
                self._counted[address] = x
                self.own_bytes += x.nbytes

    def _replay(self, start: int, end: int | None) -> None:
        key = start, end
        if profiler.current is not None:
            steps = self._profiled.setdefault(key, [])
            profiler.current.replay(self._place, self.arena.calls[start:end], steps)
            return
        if key not in self._replays:
            self._replays[key] = self._place._backend.plan(self.arena.calls[start:end])
        self._replays[key]()

    def _copies(self, arrays: Sequence[Array]) -> list[Tensor]:
        return [wrap(self._place._backend.copy(array), self._place) for array in arrays]

    def run(
        self,
        feeds: Sequence[Array],
        pause: tuple[int, Callable[[list[Tensor]], None]] | None = None,
    ) -> list[Tensor]:
        """New tensors, which the next run leaves alone.

        `pause` is a count and a function, which gets so many outputs before any write is made.
        """
        backend = self._place._backend
        with self._lock:
            self._turn = backend.take_turn(self._turn)
            for array, feed in zip(self._inputs, feeds, strict=True):
                backend.copy(feed, out=array)
            for table in self._from_host:
                array, work, earlier = table
                if (numbers := work()) != earlier:
                    backend.upload(np.array(numbers, array.dtype), array)
                    table[2] = numbers
            if pause is None:
                self._replay(0, None)
                return self._copies(self._outputs)
            count, function = pause
            self._replay(0, self._body)
            function(early := self._copies(self._outputs[:count]))
            if self._body < len(self.arena.calls):
                self._replay(self._body, None)
            return early + self._copies(self._outputs[count:])


def _split(program: Program, unplanned: set[Op]) -> tuple[Program, Program]:
    """The part that does not depend on the `unplanned` operators, and the rest, which it feeds."""
    early, late, made_late = [], [], set[str]()
    for op in program.ops:
        read = [*op.input_arg_names, *(n for a in program._bindings(op) for n in a.variables)]
        if op in unplanned or made_late.intersection(read):
            late.append(op)
            made_late.update(set(op.output_arg_names) - program._weights.keys())
        else:
            early.append(op)
    checked_late = [
        a for a in program._assumptions if made_late & ({a.use.result} if a.use else a.variables)
    ]
    checked_early = [a for a in program._assumptions if a not in checked_late]
    wanted = [name for op in late for name in op.input_arg_names] + program._fetches
    wanted += [name for assumption in checked_late for name in assumption.variables]
    passed = [n for n in dict.fromkeys(wanted) if n not in made_late and n not in program._weights]
    shared = program.list_vars(), program._weights
    return (
        Program._assemble(early, *shared, program._feeds, passed, checked_early),
        Program._assemble(late, *shared, dict.fromkeys(passed, ()), program._fetches, checked_late),
    )


class Executable(Plan):
    """An operator whose result's size depends on values cannot be planned. It runs after the
    plan, one operator at a time, along with all that depends on it."""

    def __init__(
        self,
        program: Program,
        place: Place,
        feeds: Sequence[Spec],
        allowed: DType = FLOAT32,
        lods: Sequence[Lod] = (),
        workspace: Workspace | None = None,
    ) -> None:
        program._check_feeds(feeds)
        backend = place._backend
        self._weights = program._weights_on(place)
        self._rest: Program | None = None
        weights = {name: constant(array) for name, array in self._weights.items()}
        planned, unplanned = program, set[Op]()
        while True:
            recording = RecordingPlace(backend, DECLINED_IN_INFERENCE)
            inputs = [wrap(recording.given(*feed), recording) for feed in feeds]
            for x, lod in zip(inputs, lods, strict=False):
                with_lod(x, lod)
            try:
                with switched(tracer=None):
                    fetched = planned._run(recording, inputs, weights)
            except UnknownValueError as error:
                unplanned.add(error.op)
            else:
                # A plan can use tensor arrays, but not hand one on.
                passed = zip(planned._fetches, fetched, strict=True)
                lists = {name for name, x in passed if isinstance(x, TensorArray)}
                if not lists:
                    break
                unplanned.update(
                    op
                    for op in planned.ops
                    if op.type == "create_array" or lists.intersection(op.output_arg_names)
                )
            planned, self._rest = _split(program, unplanned)
        outputs = [x._data for x in fetched]
        super().__init__(recording.recorder.values, outputs, place, allowed, (), workspace)
        self.count_constants(self._weights.values())
        self._lods = [(i, lod_of(x)) for i, x in enumerate(fetched) if lod_of(x)]

    def __call__(self, feeds: Sequence[Array]) -> list[Tensor]:
        outputs = self.run(feeds)
        for i, lod in self._lods:
            with_lod(outputs[i], lod)
        if self._rest is None:
            return outputs
        with switched(tracer=None, recording=False):
            return self._rest._run(self._place, outputs, self._weights)
