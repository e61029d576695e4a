"""`compile_step`: a training step, replayed as a plan while guards show that it would repeat."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from gpugraph.backends.layout import DType
from gpugraph.backends.locks import fork_safe_lock
from gpugraph.backends.precision import name_of
from gpugraph.compiled.arguments import StandIns, form_of
from gpugraph.compiled.lines import ANY
from gpugraph.compiled.model import Compiled
from gpugraph.compiled.step_plan import StepPlan, standing
from gpugraph.compiled.step_recording import AliasError, Lessons, StepRecording, modes
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.lines import user_line
from gpugraph.core.modes import state
from gpugraph.core.places import Place
from gpugraph.core.tape import Node
from gpugraph.core.tensor import Tensor
from gpugraph.core.undo import Journal
from gpugraph.debug import listeners, profiler
from gpugraph.errors import PerformanceWarning
from gpugraph.fluid.dygraph.amp import AutomaticPrecision
from gpugraph.graph.nesting import leaves
from gpugraph.graph.passes.memory import Workspace
from gpugraph.graph.program import is_feed, on_place

#: The plans that are kept for one set of arguments, and the sets of arguments that are.
_MOST_PLANS, _MOST_SIGNATURES = 8, 64
#: Recording costs several eager steps, so it is paid for from a credit that other calls earn.
_MOST_CREDIT, _EARNED_BY_REPLAY, _EARNED_EAGERLY = 16, 1 / 2, 1 / 64
_EVERY_ATTRIBUTE = frozenset({ANY})
_ALIAS = "writes to its arguments, which it also reaches in another way"


@dataclass
class _Case:
    """What is known for one set of arguments."""

    #: The latest comes first.
    plans: list[StepPlan] = field(default_factory=list)
    #: By label, what its latest call changed, if that was recorded.
    changed: Mapping[str, str] = field(default_factory=dict)
    #: The recordings that need no credit, since arguments that come again are worth them.
    free_recordings: int = 2

    def prefer(self, known: StepPlan) -> None:
        self.plans = [known, *(x for x in self.plans if x is not known)][:_MOST_PLANS]


class CompiledStep(Compiled):
    """What `compile_step` returns. It is called like its function."""

    def __init__(self, function: Callable[..., Any], allowed: DType) -> None:
        functools.update_wrapper(self, function, updated=())
        self._source, self._allowed = function, allowed
        self._name = getattr(function, "__name__", type(function).__name__)
        self._precision = None if allowed == FLOAT32 else AutomaticPrecision(name_of(allowed))
        #: By signature. The latest comes last.
        self._cases: OrderedDict[Hashable, _Case] = OrderedDict()
        self._workspaces: dict[Place | None, Workspace] = defaultdict(Workspace)
        self._credit: float = _MOST_CREDIT
        self._lessons = Lessons()
        self._leaves: list[Node] = []
        self._is_eager = self._takes_arrays = self._has_warned = self._has_too_many_cases = False
        self._lock = fork_safe_lock()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._allowed)

    def __repr__(self) -> str:
        count = sum(x.plan is not None for case in self._cases.values() for x in case.plans)
        return f"CompiledStep({self._name}, plans={count})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if state.journal is not None or state.tracer is not None or state.place is None:
            return self._call_with_tensors((args, kwargs))
        with self._lock:
            return self._step((args, kwargs))

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        with self._precision.active() if self._precision else nullcontext():
            return self._source(*args, **kwargs)

    def _call_with_tensors(self, inputs: Any) -> Any:
        if self._takes_arrays or state.place is None or all(map(_is_ready, leaves(inputs))):
            return self._call(*inputs[0], **inputs[1])
        stand_ins = StandIns(inputs, state.place, (), _is_ready)
        results = self._call(*stand_ins.arguments[0], **stand_ins.arguments[1])
        stand_ins.write_back()
        return results

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"the compiled step {self._name} runs eagerly, since it {cause}"
            warnings.warn_explicit(message, PerformanceWarning, *user_line())

    def _step(self, inputs: Any) -> Any:
        place = state.place
        given: dict[int, tuple[int, Any]] = {}
        assert place is not None
        form = form_of(inputs if inputs[1] else inputs[0], given, _EVERY_ATTRIBUTE, True)
        feeds = [on_place(x, place) for _, x in given.values()]
        signature = form, modes(), *map(standing, feeds)
        is_checked = len(listeners) > (profiler.current is not None)  # for NaNs, kernel by kernel
        if self._is_eager or is_checked:
            return self._run_eagerly(inputs)
        if (case := self._cases.get(signature)) is not None:
            self._cases.move_to_end(signature)
            for known in case.plans:
                if known.holds():
                    if known.plan is None:
                        return self._run_eagerly(inputs)
                    if not known.written_ids.isdisjoint(given):
                        return self._run_eagerly(inputs, _ALIAS)
                    if known is not case.plans[0]:
                        case.prefer(known)
                    case.changed, self._credit = {}, self._credit + _EARNED_BY_REPLAY
                    return known.run(feeds)
        if not listeners and (case := self._case_to_record(signature)):
            return self._record(inputs, feeds, case)
        return self._run_eagerly(inputs)

    def _case_to_record(self, signature: Hashable) -> _Case | None:
        """None if a recording is unlikely to pay."""
        is_new, case = signature not in self._cases, self._cases.setdefault(signature, _Case())
        if len(self._cases) > _MOST_SIGNATURES:
            self._cases.popitem(last=False)
            self._has_too_many_cases = True
        if self._credit >= 1:
            self._credit = min(self._credit, _MOST_CREDIT) - 1
            return case
        if case.free_recordings and not is_new and not self._has_too_many_cases:
            case.free_recordings -= 1
            return case
        if case.plans:
            cause = case.plans[0].difference()
            self._warn(f"depends on {cause}, which keeps changing; pass numbers as tensors")
        elif self._has_too_many_cases:
            self._warn(
                "depends on the shape or value of an argument, which keeps changing; pad to fewer "
                "shapes, and pass numbers as tensors"
            )
        elif case.changed:
            self._warn(min(case.changed.values()))
        return None

    def _record(self, inputs: Any, feeds: list[Tensor], case: _Case) -> Any:
        recording = StepRecording(self._source, self._precision, inputs, self._lessons)
        try:
            return recording.journal.run(self._learn, recording, feeds, case)
        except AliasError:
            cause = _ALIAS
        except (AttributeError, TypeError) as error:
            if all(map(_is_ready, leaves(inputs))):
                raise
            cause = f"uses an argument as a NumPy array ({error}); pass it tensors"
            self._takes_arrays = True
        self._is_eager = True
        try:
            return self._run_eagerly(inputs, cause)
        except BaseException:
            self._is_eager = self._takes_arrays = False
            raise

    def _learn(self, recording: StepRecording, feeds: list[Tensor], case: _Case) -> Any:
        """Under the recording's journal, since the warning may be an error."""
        memory = (workspace := self._workspaces[state.place]).memory
        results, known = recording.run(self._call, feeds, workspace)
        self._leaves = recording.leaves
        if workspace.memory is not memory:  # the other plans would keep theirs alive
            for other in self._cases.values():
                other.free_recordings += len(other.plans)
                other.plans = []
        if known is not None:
            case.prefer(known)
        # A call that only makes parameters or accumulators, or fills a cache, is no cause to warn.
        again, case.changed = case.changed.keys() & recording.changed, recording.changed
        if recording.obstacle and (again or not recording.changed):
            self._warn(recording.obstacle)
        elif again:
            self._warn(recording.changed[min(again)])
        return results

    def _run_eagerly(self, inputs: Any, cause: str = "") -> Any:
        def run() -> Any:
            results = self._call_with_tensors(inputs)
            if cause:
                self._warn(cause)
            return results

        self._credit += _EARNED_EAGERLY
        journal = Journal()
        journal.keep_gradients(self._leaves)
        return journal.run(run)


def _is_ready(value: Any) -> bool:
    """Whether the function can be given this argument as it is."""
    return value._place is state.place if isinstance(value, Tensor) else not is_feed(value)
