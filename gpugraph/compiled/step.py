"""`compile_step`: a training step, replayed as a plan while guards show that it would repeat."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from types import MethodType
from typing import Any

from gpugraph.backends.layout import DType
from gpugraph.backends.locks import fork_safe_lock
from gpugraph.backends.precision import name_of
from gpugraph.compiled.arguments import form_of
from gpugraph.compiled.lines import ANY
from gpugraph.compiled.model import Compiled
from gpugraph.compiled.step_plan import StepPlan, standing
from gpugraph.compiled.step_recording import StepRecording, modes
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.modes import state
from gpugraph.core.places import Place
from gpugraph.core.tape import Node
from gpugraph.core.tensor import Tensor
from gpugraph.core.undo import Journal
from gpugraph.debug import listeners, profiler
from gpugraph.errors import PerformanceWarning
from gpugraph.fluid.dygraph.amp import AutomaticPrecision
from gpugraph.graph.nesting import map_nested
from gpugraph.graph.passes.memory import Workspace
from gpugraph.graph.program import is_feed, on_place

#: The plans that are kept for one set of arguments, and the sets of arguments that are.
_MOST_PLANS, _MOST_SIGNATURES = 8, 64
#: Recording costs several eager steps, so it is paid for from a credit that other calls earn.
_MOST_CREDIT, _EARNED_BY_REPLAY, _EARNED_EAGERLY = 16, 1 / 2, 1 / 64
_EVERY_ATTRIBUTE = frozenset({ANY})


class CompiledStep(Compiled):
    """What `compile_step` returns. It is called like its function."""

    def __init__(self, function: Callable[..., Any], allowed: DType) -> None:
        functools.update_wrapper(self, function, updated=())
        self._source, self._allowed = function, allowed
        self._name = getattr(function, "__name__", type(function).__name__)
        self._precision = None if allowed == FLOAT32 else AutomaticPrecision(name_of(allowed))
        #: The latest come last, and first among those of one signature.
        self._plans: OrderedDict[Hashable, list[StepPlan]] = OrderedDict()
        self._workspaces: dict[Place | None, Workspace] = defaultdict(Workspace)
        self._credit: float = _MOST_CREDIT
        #: Tensors that the step was found to use, though no guard leads to them.
        self._hidden: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._leaves: list[Node] = []
        #: What the latest call changed, if it was recorded.
        self._changed: set[str] = set()
        self._takes_arrays = self._has_warned = False
        self._lock = fork_safe_lock()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._allowed)

    def __repr__(self) -> str:
        count = sum(x.plan is not None for plans in self._plans.values() for x in plans)
        return f"CompiledStep({self._name}, plans={count})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if state.journal is not None or state.tracer is not None or state.place is None:
            return self._call(*args, **kwargs)
        with self._lock:
            return self._step((args, kwargs))

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        with self._precision.active() if self._precision else nullcontext():
            return self._source(*args, **kwargs)

    def _warn(self, cause: str, depth: int = 4) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"the compiled step {self._name} runs eagerly, since it {cause}"
            warnings.warn(message, PerformanceWarning, stacklevel=depth)

    def _step(self, inputs: Any) -> Any:
        place = state.place
        given: dict[int, tuple[int, Any]] = {}
        assert place is not None
        form = form_of(inputs if inputs[1] else inputs[0], given, _EVERY_ATTRIBUTE, True)
        feeds = [on_place(x, place) for _, x in given.values()]
        signature = form, modes(), *map(standing, feeds)
        is_checked = len(listeners) > (profiler.current is not None)  # for NaNs, kernel by kernel
        if self._takes_arrays or is_checked:
            return self._run_eagerly(inputs)
        plans = self._plans.get(signature, [])
        for known in plans:
            if known.holds():
                if known.plan is None:
                    return self._run_eagerly(inputs)
                if known is not plans[0]:
                    self._remember(signature, known)
                self._plans.move_to_end(signature)
                self._changed, self._credit = set(), self._credit + _EARNED_BY_REPLAY
                return known.run(feeds)
        if self._credit < 1:
            cause = plans[0].difference() if plans else "the shape or value of an argument"
            self._warn(f"depends on {cause}, which keeps changing; pass numbers as tensors")
        if self._credit < 1 or listeners:
            return self._run_eagerly(inputs)
        self._credit = min(self._credit, _MOST_CREDIT) - 1
        return self._record(inputs, feeds, signature)

    def _remember(self, signature: Hashable, known: StepPlan) -> None:
        others = [x for x in self._plans.pop(signature, ()) if x is not known]
        self._plans[signature] = [known, *others[: _MOST_PLANS - 1]]
        if len(self._plans) > _MOST_SIGNATURES:
            self._plans.popitem(last=False)

    def _record(self, inputs: Any, feeds: list[Tensor], signature: Hashable) -> Any:
        has_arrays = map_nested(inputs, _as_tensor) is not inputs
        recording = StepRecording(self._source, self._precision, inputs, self._hidden)
        memory = (workspace := self._workspaces[state.place]).memory
        try:
            results, known = recording.journal.run(recording.run, self._call, feeds, workspace)
        except (AttributeError, TypeError) as error:
            if not has_arrays:
                raise
            problem = error
        else:
            self._leaves = recording.leaves
            if workspace.memory is not memory:  # the other plans would keep theirs alive
                self._plans.clear()
            if known is not None:
                self._remember(signature, known)
            # A call that only makes accumulators or fills a cache is no cause to warn.
            again, self._changed = (
                self._changed.intersection(recording.changed),
                {*recording.changed},
            )
            if recording.obstacle or again:
                self._warn(recording.obstacle or recording.changed[min(again)], 5)
            return results
        self._takes_arrays = True
        try:
            results = self._run_eagerly(inputs)
        except BaseException:
            self._takes_arrays = False
            raise
        self._warn(f"uses an argument as a NumPy array ({problem}); pass it tensors", 5)
        return results

    def _run_eagerly(self, inputs: Any) -> Any:
        self._credit += _EARNED_EAGERLY
        args, kwargs = inputs if self._takes_arrays else map_nested(inputs, _as_tensor)
        journal = Journal()
        journal.keep_gradients(self._leaves)
        return journal.run(functools.partial(self._call, *args, **kwargs))


def _as_tensor(value: Any) -> Any:
    return on_place(value, state.place) if is_feed(value) and state.place else value
