"""One run of a program as a plan, made by running its steps on arrays without data.

A step that reads values, or has an effect, cannot be planned. It is late, as is all that depends on
it: late steps run one by one on what the plan has computed, before the plan stores its new state.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from gpugraph.core.interrupts import uninterrupted
from gpugraph.core.lod import Lod, lod_of, with_lod
from gpugraph.core.places import CUDAPlace, Place
from gpugraph.core.tensor import LENT, Tensor, revision, wrap
from gpugraph.graph.control import TensorArray, _array
from gpugraph.graph.executable import DECLINED_IN_INFERENCE, Plan
from gpugraph.graph.homes import Home, home_of
from gpugraph.graph.passes.fusion import live
from gpugraph.graph.passes.memory import Workspace
from gpugraph.graph.recorder import RecordingPlace, UnknownValueError, Value, constant
from gpugraph.static.frame import Frame, Store
from gpugraph.static.operator import Operator
from gpugraph.static.schedule import BACKWARD, Schedule, Step

#: Makes a value of the run from the outputs of the plan.
Unpack = Callable[[Sequence[Tensor]], Any]


class _State(NamedTuple):
    """A persistable variable as a plan knows it. Without a home, its array is a constant."""

    name: str
    tensor: Tensor
    home: Home | None
    array: Any
    lod: Lod
    is_written: bool


class _Unplannable(Exception):
    def __init__(self, op: Operator) -> None:
        self.op = op


class _Recording:
    def __init__(self, schedule: Schedule, place: Place, scope: Store, changing: set[str]) -> None:
        declined = () if schedule.backwards else DECLINED_IN_INFERENCE
        self._real, self._changing, self._written = place, changing, set(schedule.writes)
        self.place = RecordingPlace(place._backend, declined)
        self.frame = Frame(schedule, self.place, self._read, scope)
        self.state: dict[str, _State] = {}
        self._stored: dict[str, Value] = {}
        self.outputs: list[Value] = []
        #: Each late step, with the values that it takes from the plan.
        self.late: list[tuple[Step, dict[str, Unpack]]] = []
        #: The variables whose latest values come from late steps.
        self.made_late: set[str] = set()

    def _read(self, name: str) -> Tensor | None:
        if (x := self.frame.scope._read(name, self._real)) is None:
            return None
        is_written = name in self._written
        if is_written or name in self._changing or x._shared:
            home, value = home_of(x), self.place.given(x._shape, x._dtype)
            value.home = array = home.array
        else:
            home, value, array = None, constant(x._data), x._data
        self.state[name], self._stored[name] = (
            _State(name, x, home, array, lod_of(x), is_written),
            value,
        )
        return with_lod(wrap(value, self.place), lod_of(x))

    def pack(self, x: Any, early: bool = False) -> Unpack:
        """Make `x` an output. An `early` one is complete before any state is stored."""
        if x is None:
            return lambda outputs: None
        value, index, lod = x._data, len(self.outputs), lod_of(x)
        if early and self._written:
            self.place.recorder.values.append(value := Value(x._shape, x._dtype, "copy", (value,)))
        self.outputs.append(value)
        if isinstance(x, TensorArray):
            items = [self.pack(item, early) for item in x.items]
            return lambda outputs: _array(outputs[index], [item(outputs) for item in items])
        return (
            (lambda outputs: with_lod(outputs[index], lod)) if lod else lambda found: found[index]
        )

    def _defer(self, step: Step, reads: Sequence[str]) -> None:
        frame, written = self.frame, [name for op in step.ops for name in op.writes()]
        if any(x.type == BACKWARD for op in step.ops for x in op.nested()):
            raise UnknownValueError("its gradients pass through a step that cannot be planned")
        # What a sub-block does not write after all keeps its value.
        wanted = (
            name for name in (*reads, *written) if name in frame and name not in self.made_late
        )
        taken = {
            name: self.pack(frame[name], early=True)
            for name in wanted
            if frame[name]._data is not self._stored.get(name)  # which the scope still has
        }
        self.late.append((step, taken))
        self.made_late.update(written)
        for name in step.frees:
            frame.pop(name, None)

    def run(self, unplannable: set[Operator]) -> None:
        for step in self.frame.schedule.steps:
            first = step.ops[0]
            reads = [
                name for op in step.ops for name in op.reads() + op.writes() * bool(op.sub_blocks)
            ]
            if first in unplannable or first.has_effect or not self.made_late.isdisjoint(reads):
                self._defer(step, reads)
                continue
            try:
                self.frame.run([step])
            except UnknownValueError:
                raise _Unplannable(first) from None
            self.made_late.difference_update(name for op in step.ops for name in op.writes())

    def writes(self) -> list[tuple[Any, Value]]:
        """Each home with its new value. The scope takes what late steps write."""
        found, frame = [], self.frame
        for name in frame.schedule.writes:
            if name in frame and name not in self.made_late:
                if name not in self.state:
                    self._read(name)
                x, known = frame[name], self.state.get(name)
                if known is None or isinstance(x, TensorArray) or not frame.scope._can_lend(name):
                    raise UnknownValueError(f"{name} has no place to be written in")
                if (x._shape, x._dtype, lod_of(x)) != (
                    known.array.shape,
                    known.array.dtype,
                    known.lod,
                ):
                    raise UnknownValueError(f"{name} changes its shape")
                if x._data is not self._stored[name]:
                    found.append((known.array, x._data))
        return found


class Replay:
    """Repeats a run on feeds of the same shapes, dtypes and LoD."""

    def __init__(
        self,
        schedule: Schedule,
        place: Place,
        scope: Store,
        feeds: Mapping[str, Tensor],
        changing: set[str],
        workspace: Workspace,
    ) -> None:
        """`changing` names the stored variables that are known not to stay as they are."""
        self._schedule, self._place, self._changing = schedule, place, changing
        unplannable: set[Operator] = set()
        while True:
            recording = _Recording(schedule, place, scope, changing)
            frame, nowhere = recording.frame, recording.place
            inputs = [nowhere.given(x._shape, x._dtype) for x in feeds.values()]
            try:
                with frame.modes():
                    for (name, x), value in zip(feeds.items(), inputs, strict=True):
                        frame.give(name, with_lod(wrap(value, nowhere), lod_of(x)))
                    recording.run(unplannable)
                    self._early = len(recording.outputs)
                    self._fetches = [
                        name if name in recording.made_late else recording.pack(frame[name])
                        for name in schedule.fetches
                    ]
                    writes = recording.writes()
                break
            except _Unplannable as error:
                unplannable.add(error.op)
        ends = [*recording.outputs, *inputs, *(x for _, x in writes)]
        values = live(nowhere.recorder.values, ends)
        self._plan = Plan(values, recording.outputs, place, writes=writes, workspace=workspace)
        self._plan.count_constants(x.array for x in recording.state.values())
        self.own_bytes, self.memory = self._plan.own_bytes, self._plan.memory
        self._state, self._late = list(recording.state.values()), recording.late
        self._late_writes = [name for name in schedule.writes if name in recording.made_late]
        self._writes = bool(writes)
        #: The revision at which all state was last in its place.
        self._seen: object = None

    def takes(self, scope: Store) -> bool:
        """Whether the scope's values still fit. If so, they are where the plan reads them."""
        if self._seen is revision.current:
            return True
        fits = True
        for name, x, home, array, lod, is_written in self._state:
            if scope._read(name, self._place) is not x or lod_of(x) != lod:
                fits = False
            elif x._data is not array:
                if home is None:
                    self._changing.add(name)
                fits = fits and home is not None and home_of(x) is home
            fits = fits and (not is_written or scope._can_lend(name))
        if fits:
            for _, x, home, array, _, is_written in self._state:
                if home is not None and x._data is not array:
                    home.lend(x) if is_written else home.fill(x)
        return fits

    def _run_late(self, frame: Frame, outputs: Sequence[Tensor]) -> None:
        frame.waits = True  # they read values anyway
        self._place._backend.synchronize()
        with frame.modes(recording=False):
            for step, taken in self._late:
                frame.update((name, unpack(outputs)) for name, unpack in taken.items())
                frame.run([step])
            for name in self._schedule.fetches:  # before the plan overwrites what they may share
                if name in frame and frame[name]._shared:
                    frame[name]._reclaim()

    def _note_run(self, start: object) -> None:
        """After the state is stored. `start` was the revision before the run."""
        is_alone = revision.current is start
        if not is_alone:
            # A Python function or another thread may have taken a copy, which is now out of date.
            for _, x, _, array, _, is_written in self._state:
                if is_written:
                    x._data, x._shared = array, LENT
        if self._writes:
            revision.advance()
        self._seen = revision.current if is_alone else None

    def __call__(self, scope: Store, feeds: Mapping[str, Tensor]) -> list[Any]:
        arrays, start = [x._data for x in feeds.values()], revision.current
        # A GPU reports a fault late, so it has to be asked before the state is stored.
        if not self._late and not (self._writes and isinstance(self._place, CUDAPlace)):
            outputs = self._plan.run(arrays)
            self._note_run(start)
            self._place._backend.synchronize()
            return [unpack(outputs) for unpack in self._fetches]  # type: ignore[operator]
        frame = Frame(self._schedule, self._place, partial(scope._read, place=self._place), scope)
        try:
            outputs = self._plan.run(arrays, (self._early, partial(self._run_late, frame)))
        except BaseException:
            frame.undo()
            raise
        self._note_run(start)
        uninterrupted(frame.commit, self._late_writes)
        return [frame[x] if isinstance(x, str) else x(outputs) for x in self._fetches]
