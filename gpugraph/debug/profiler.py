"""Records the time and arithmetic of operators, gradients, updates and compiled kernels.

While no profile is being taken, nothing here is on the path of an operator.
"""

from __future__ import annotations

import bisect
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpugraph.backends import work
from gpugraph.backends.base import Backend, Call, Epilogue, Window
from gpugraph.backends.formula import Formula
from gpugraph.backends.locks import fork_safe_lock
from gpugraph.core.modes import state
from gpugraph.core.places import CPUPlace, CUDAPinnedPlace, CUDAPlace, Place
from gpugraph.core.tape import Edge, Node, tick
from gpugraph.debug import Step, listeners


@dataclass
class Event:
    name: str
    kind: str  # "forward", "backward", "optimizer" or "kernel"
    place: str
    thread: int  # the system's number for it, which trace viewers can hold
    start: float  # by `time.perf_counter`
    seconds: float = 0.0
    flops: int = 0


class _Thread(threading.local):
    #: What this thread is in the middle of.
    event: Event | None = None
    in_kernel = False
    #: The latest event, and what a span must give to be merged with it.
    latest: tuple[Hashable, Event] | None = None


_thread = _Thread()


def _counted(kernel: Callable[..., Any], rule: Callable[..., int]) -> Callable[..., Any]:
    def counted(*args: Any, **options: Any) -> Any:
        event = _thread.event
        if event is None or _thread.in_kernel:
            return kernel(*args, **options)
        _thread.in_kernel = True
        try:
            out = kernel(*args, **options)
        finally:
            _thread.in_kernel = False
        event.flops += rule(args, out)
        return out

    return counted


def _counting_methods(backend: Backend) -> dict[str, Callable[..., Any]]:
    single, chained = backend.elementwise, backend.chained

    def bound(kernel: Callable[..., Any], functions: int) -> Callable[..., Any]:
        return _counted(kernel, lambda args, out: work.elementwise_flops(functions, out))

    return {
        "elementwise": lambda function, arity: bound(single(function, arity), 1),
        "chained": lambda formula: bound(chained(formula), len(formula.steps)),
        **{
            name: _counted(getattr(backend, name), partial(work.merged_flops, name))
            for name in work.RULES
            if hasattr(backend, name)
        },
    }


def _window(window: Window) -> str:
    return "{}x{}/{}".format(*window.size, max(window.stride))


def _label(call: Call) -> str:
    """Such as "conv2d 3x3/2 relu [1,64,56,56] -> [1,128,28,28]"."""
    words = [call.kernel]
    for arg in call.args:
        if isinstance(arg, Window):
            words.append(_window(arg))
        elif isinstance(arg, Formula):
            words.append(",".join(step.function for step in arg.steps))
        elif isinstance(arg, Epilogue):
            words += ["residual"] * (arg.residual is not None) + [arg.activation or ""]
    if call.kernel == "conv2d" and call.args[3] > 1:
        words.insert(2, f"groups={call.args[3]}")
    elif call.kernel == "conv2d_chain":
        words.append(",".join(_window(window) for _, window, *_ in call.args[1]))
    arrays = [x for x in (call.args[0], *call.results[:1]) if hasattr(x, "shape")]
    words.append(" -> ".join(f"[{','.join(map(str, x.shape))}]" for x in arrays))
    return " ".join(filter(None, words))


class _Span:
    """Times its body, between two waits for the device."""

    def __init__(self, events: list[Event], event: Event, place: Place, merge: Hashable) -> None:
        self.events, self.event, self.backend, self.merge = events, event, place._backend, merge

    def __enter__(self) -> Event:
        self.backend.synchronize()
        _thread.event, self.event.start = self.event, time.perf_counter()
        return self.event

    def __exit__(self, *exception: object) -> None:
        event, latest, _thread.event = self.event, _thread.latest, None
        self.backend.synchronize()
        event.seconds = time.perf_counter() - event.start
        if self.merge is not None and latest is not None and latest[0] == self.merge:
            latest[1].seconds += event.seconds
            latest[1].flops += event.flops
        else:
            self.events.append(event)
            _thread.latest = self.merge, event


class Profile:
    """The events of all threads between `start` and `stop`."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        #: For each thread's operators, the tape's times before and after it, and its type.
        self._origins: dict[int, list[tuple[int, int, str]]] = {}
        #: The places whose kernels are counted, and the bound kernels that they had before.
        self._places: dict[Place, dict[object, Any]] = {}
        self._lock = fork_safe_lock()

    def _count_on(self, place: Place) -> None:
        """Shadows the backend's methods on the instance, so that it needs no test of its own."""
        with self._lock:
            if place not in self._places and current is self:
                if not any(other._backend is place._backend for other in self._places):
                    vars(place._backend).update(_counting_methods(place._backend))
                self._places[place], place._kernels = place._kernels, {}

    def _stop_counting(self) -> None:
        with self._lock:
            for place, kernels in self._places.items():
                place._kernels = kernels
                for name in (*work.RULES, "elementwise", "chained"):
                    vars(place._backend).pop(name, None)

    def span(
        self, name: str, kind: str, place: Place | None, merge: Hashable = None
    ) -> AbstractContextManager[Event | None]:
        """Spans that follow one another with the same `merge` make one event."""
        # While `compile` plans, operators run on a place that computes nothing.
        if _thread.event or not isinstance(place, CPUPlace | CUDAPlace | CUDAPinnedPlace):
            return nullcontext()
        self._count_on(place)
        event = Event(name, kind, repr(place), threading.get_native_id(), 0)
        return _Span(self.events, event, place, merge)

    def run(self, declared: Any, formula: Step, inputs: Sequence[Any], attrs: Any) -> Any:
        before = tick()
        with self.span(declared.type, "forward", state.place) as event:
            result = formula(*inputs, **attrs)
        if event is not None and (after := tick()) > before + 1:
            self._origins.setdefault(event.thread, []).append((before, after, declared.type))
        return result

    def _origin(self, node: Node) -> tuple[str, int]:
        """The operator that made a node, and which of its calls that was."""
        own = self._origins.get(threading.get_native_id(), [])
        for calls in (own, *self._origins.values()):
            at = bisect.bisect(calls, (node.time,))
            if at and node.time < calls[at - 1][1]:
                return calls[at - 1][2], calls[at - 1][0]
        return "other", -1

    def gradients(self, carry: Step, add: Step) -> tuple[Step, Step]:
        """The two steps of one walk over the tape, timed as the gradients of operators."""
        walk, origin = tick(), ("other", -1)

        def timed(step: Step, *args: Any) -> Any:
            with self.span(f"{origin[0]}_grad", "backward", state.place, (walk, origin)):
                return step(*args)

        def timed_carry(node: Node, edge: Edge, g: Any) -> Any:
            nonlocal origin
            origin = self._origin(node)
            return timed(carry, node, edge, g)

        return timed_carry, lambda x, y: timed(add, x, y)

    def replay(self, place: Place, calls: Sequence[Call], plans: list[Callable[[], None]]) -> None:
        """Makes a compiled model's calls one by one. `plans` keeps a plan for each."""
        for index, call in enumerate(calls):
            if index == len(plans):
                plans.append(place._backend.plan([call]))
            with self.span(_label(call), "kernel", place) as event:
                plans[index]()
            if event is not None:
                event.flops = work.flops(call.kernel, call.args, call.out)


current: Profile | None = None
_NOTHING = nullcontext()


def span(name: str, kind: str) -> AbstractContextManager[object]:
    """Makes one event of its body, if a profile is being taken."""
    return _NOTHING if current is None else current.span(name, kind, state.place)


def start() -> Profile:
    """The profile that is being taken, which is a new one if there was none."""
    global current
    if current is None:
        current = Profile()
        # First is innermost, so the work of other listeners is not timed.
        listeners.insert(0, current)
    return current


def stop() -> list[Event]:
    """The events of the profile that was being taken."""
    global current
    profile, current = current, None
    if profile is None:
        return []
    listeners.remove(profile)
    profile._stop_counting()
    return profile.events
