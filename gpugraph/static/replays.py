"""Plans for the runs of a program that recur, with their state in place between runs."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from gpugraph.backends.locks import fork_safe_lock
from gpugraph.core.lod import Lod, lod_of, with_lod
from gpugraph.core.modes import switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, revision, wrap
from gpugraph.debug import listeners
from gpugraph.errors import Error
from gpugraph.graph.control import TensorArray
from gpugraph.graph.executable import DECLINED_IN_INFERENCE, Plan
from gpugraph.graph.homes import Home, home_of
from gpugraph.graph.passes.fusion import live
from gpugraph.graph.passes.memory import Workspace
from gpugraph.graph.recorder import RecordingPlace, UnknownValueError, Value, constant
from gpugraph.static.frame import Frame, Store
from gpugraph.static.schedule import Schedule

#: Planning takes about as long as this many runs save, so each run earns one, and a plan costs that.
_COST, _FIRST_CREDIT = 20, 60
_PLANS_KEPT, _SIGNATURES_KEPT = 16, 256


class _State(NamedTuple):
    """A persistable variable as a plan knows it. Without a home, its array is a constant."""

    name: str
    tensor: Tensor
    home: Home | None
    array: Any
    lod: Lod
    is_written: bool


class _Replay:
    def __init__(
        self,
        schedule: Schedule,
        place: Place,
        scope: Store,
        feeds: Mapping[str, Tensor],
        changing: set[str],
        workspace: Workspace,
    ) -> None:
        """`changing` names the variables that are known not to stay as they are."""
        self._place, self._changing, self._seen = place, changing, None
        self._state: dict[str, _State] = {}
        written = set(schedule.writes)
        recording = RecordingPlace(
            place._backend, () if schedule.backwards else DECLINED_IN_INFERENCE
        )

        def read(name: str) -> Tensor | None:
            if (x := scope._read(name, place)) is None:
                return None
            home = home_of(x) if name in written or name in changing or x._shared else None
            self._state[name] = _State(name, x, home, x._data, lod_of(x), name in written)
            if home is None:
                return with_lod(wrap(constant(x._data), recording), lod_of(x))
            self._state[name] = self._state[name]._replace(array=home.array)
            value = recording.given(x._shape, x._dtype)
            value.home = home.array
            return with_lod(wrap(value, recording), lod_of(x))

        frame = Frame(schedule, recording, read, scope)
        inputs = [recording.given(x._shape, x._dtype) for x in feeds.values()]
        modes = {"tracer": None, "amp": None, "capture": None, "block": None, "recording": True}
        with switched(place=recording, **modes):
            for (name, x), value in zip(feeds.items(), inputs, strict=True):
                frame.give(name, with_lod(wrap(value, recording), lod_of(x)))
            frame.run(schedule.steps)
            fetched = [frame[name] for name in schedule.fetches]
            if any(isinstance(x, TensorArray) for x in fetched):
                raise UnknownValueError("it fetches what is no tensor")
            writes = [self._write(name, frame, read) for name in schedule.writes if name in frame]
        writes = [(array, x) for array, x in writes if x.home is not array]
        outputs = [x._data for x in fetched]
        values = live(recording.recorder.values, [*outputs, *inputs, *(x for _, x in writes)])
        self._plan = Plan(values, outputs, place, writes=writes, workspace=workspace)
        self._lods = [(i, lod_of(x)) for i, x in enumerate(fetched) if lod_of(x)]
        self._writes = bool(writes)

    def _write(self, name: str, frame: Frame, read: Any) -> tuple[Any, Value]:
        if name not in self._state:
            read(name)
        x, known = frame[name], self._state.get(name)
        if known is None or isinstance(x, TensorArray) or not frame.scope._can_lend(name):
            raise UnknownValueError(f"{name} has no place to be written in")
        if (x._shape, x._dtype, lod_of(x)) != (known.array.shape, known.array.dtype, known.lod):
            raise UnknownValueError(f"{name} changes its shape")
        return known.array, x._data

    def takes(self, scope: Store) -> bool:
        """Whether the scope's values still fit. If so, they are where the plan reads them."""
        if self._seen is revision.current:
            return True
        fits = True
        for name, x, home, array, lod, is_written in self._state.values():
            if scope._read(name, self._place) is not x or lod_of(x) != lod:
                fits = False
            elif x._data is not array:
                if home is None:
                    self._changing.add(name)
                fits = fits and home is not None and home_of(x) is home
            fits = fits and (not is_written or scope._can_lend(name))
        if fits:
            for _, x, home, array, _, is_written in self._state.values():
                if home is not None and x._data is not array:
                    home.lend(x) if is_written else home.fill(x)
        return fits

    def __call__(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        fetched = self._plan.run([x._data for x in feeds.values()])
        if self._writes:
            revision.advance()
        self._seen = revision.current
        for i, lod in self._lods:
            with_lod(fetched[i], lod)
        return fetched


class Replays:
    """Decides which runs of one schedule are planned, and keeps the plans for each scope."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._credit = schedule, _FIRST_CREDIT
        self._plans: weakref.WeakKeyDictionary[Store, dict[Hashable, _Replay]]
        self._plans = weakref.WeakKeyDictionary()
        #: The signatures that have been run, and whether each may be planned.
        self._seen: dict[Hashable, bool] = {}
        self._changing: set[str] = set()
        self._workspaces: dict[Place, Workspace] = {}
        self._lock = fork_safe_lock()
        self._is_plannable = not any(
            op.action is not None and op.action.has_effect
            for outer in schedule.ops
            for op in outer.nested()
        )

    def run(
        self, signature: Hashable, place: Place, scope: Store, feeds: Mapping[str, Tensor]
    ) -> list[Tensor] | None:
        """The fetches, or None if this run is not for a plan."""
        if listeners or not self._is_plannable:
            return None
        with self._lock:
            self._credit = min(self._credit + 1, _FIRST_CREDIT)
            plans = self._plans.setdefault(scope, {})
            replay = plans.pop(signature, None)
            if replay is None or not replay.takes(scope):
                replay = self._planned(signature, place, scope, feeds)
                if replay is None or not replay.takes(scope):
                    return None
                if len(plans) >= _PLANS_KEPT:
                    del plans[next(iter(plans))]
            plans[signature] = replay
            try:
                return replay(feeds)
            except Error:
                return None  # it has changed nothing, and the operators can say where it failed

    def _planned(
        self, signature: Hashable, place: Place, scope: Store, feeds: Mapping[str, Tensor]
    ) -> _Replay | None:
        if signature not in self._seen:
            if len(self._seen) >= _SIGNATURES_KEPT:
                del self._seen[next(iter(self._seen))]
            self._seen[signature] = True
            return None
        if not self._seen[signature] or self._credit < _COST:
            return None
        self._credit -= _COST
        workspace = self._workspaces.setdefault(place, Workspace())
        try:
            return _Replay(self._schedule, place, scope, feeds, self._changing, workspace)
        except Error:
            self._seen[signature] = False
            return None
