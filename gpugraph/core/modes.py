"""The modes of the calling thread: its place, and whether gradients and operators are recorded."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast, overload

from gpugraph.core.amp import Amp, for_guard
from gpugraph.core.exchange import Sharing
from gpugraph.core.names import UniqueNameGenerator
from gpugraph.core.places import Place, default_place, forced
from gpugraph.errors import ArgumentTypeError, ModeError

F = TypeVar("F", bound=Callable[..., Any])


class _State(threading.local):
    #: The guard's place; None outside dygraph mode.
    place: Place | None = None
    #: Outside dygraph mode, the static.block.Block that takes operators, if not the default one.
    block: Any = None
    #: While a static graph runs, the core.lines.Line that built the present operator.
    line: Any = None
    #: Whether the tape records.
    recording = True
    #: The graph.tracer.Tracer of a running trace, and whether it is listening.
    tracer: Any = None
    tracing = False
    #: The Translation of `dygraph_to_static`, while dygraph code builds a static graph.
    translation: Any = None
    #: The mode of mixed precision; None while it is off.
    amp: Amp | None = None
    #: The graph.capture.Capture that is recording this thread's kernels.
    capture: Any = None
    #: The core.undo.Journal of a compiled step that is running.
    journal: Any = None
    #: Whether every layer counts as being in eval, whatever its own flag says.
    inference = False
    #: Whether all layers on the call stack are training; None outside any layer.
    stack_training: bool | None = None
    #: Whether `train()` was called more recently than `eval()`.
    last_training = True
    #: Set by the `eval_mode()` of Paddle's tracer: dropout is off until the next `train()`.
    all_in_eval = False
    #: What `disable_dygraph` restores.
    before_enable: dict[str, Any] | None = None
    #: Outside guards all threads share this one, as they share the default programs.
    names = UniqueNameGenerator()


state = _State()


def _swap(changes: dict[str, Any]) -> dict[str, Any]:
    before = {name: getattr(state, name) for name in changes}
    vars(state).update(changes)
    return before


class switched:
    """Change some modes until the block ends, however it ends."""

    __slots__ = ("_before", "_changes")

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._before = _swap(self._changes)

    def __exit__(self, *error: object) -> None:
        vars(state).update(self._before)


class recording:
    """`switched(recording=on)` at a third of the cost, for what every training step does."""

    __slots__ = ("_before", "_on")

    def __init__(self, on: bool) -> None:
        self._on = on

    def __enter__(self) -> None:
        self._before, state.recording = state.recording, self._on

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        state.recording = self._before


def outside_guard(what: str) -> ModeError:
    return ModeError(
        f"{what} works only in dygraph mode: call it inside `with guard():`, or after "
        "`enable_dygraph()`, in this thread"
    )


def current_place(what: str) -> Place:
    if state.place is None:
        raise outside_guard(what)
    return state.place


def _fresh_guard(place: Place | None) -> dict[str, Any]:
    if place is None:
        place = default_place()
    elif not isinstance(place, Place):
        raise ArgumentTypeError(f"guard takes a place such as CUDAPlace(0), not {place!r}")
    stand_in = forced()
    Sharing.as_gpu = stand_in is not None and not Sharing.cpu_program
    return {
        "place": stand_in or place,
        "amp": for_guard(stand_in or place, state.amp) if state.tracer is None else None,
        "names": UniqueNameGenerator(),
        # Inherited, but restored at the end in case a suspended generator left it changed.
        "recording": state.recording,
        "last_training": True,
        "all_in_eval": False,
        "before_enable": None,
    }


class _Guard:
    """Not a generator, whose collection would end the `guard().__enter__()` of a notebook."""

    def __init__(self, place: Place | None) -> None:
        self._place = place
        self._before: list[dict[str, Any]] = []

    def __enter__(self) -> None:
        self._before.append(_swap(_fresh_guard(self._place)))

    def __exit__(self, *error: object) -> None:
        _swap(self._before.pop())

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _Guard(self._place):
                return function(*args, **kwargs)

        return cast(F, call)


def guard(place: Place | None = None) -> _Guard:
    """Run the block in dygraph mode on `place`: by default the GPU if one works, else the CPU."""
    return _Guard(place)


def enable_dygraph(place: Place | None = None) -> None:
    """Enter dygraph mode until `disable_dygraph`. Calling it again can only change the place."""
    if state.before_enable is None:
        state.before_enable = _swap(_fresh_guard(place))
    elif place is not None:
        fresh = _fresh_guard(place)
        state.place, state.amp = fresh["place"], fresh["amp"]


def disable_dygraph() -> None:
    """Undo `enable_dygraph`."""
    if state.before_enable is not None:
        _swap(state.before_enable)


def in_dygraph_mode() -> bool:
    """Whether this thread is inside a guard."""
    return state.place is not None


def _wrapped_in(function: F, **changes: Any) -> F:
    """`function`, run with the modes changed. A generator has them only while it runs."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with switched(**changes):
            return function(*args, **kwargs)

    @functools.wraps(function)
    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        resume, value = inner.send, None
        # Blocks that the generator leaves open across a yield stay with the generator.
        own = changes
        while True:
            callers = _swap(own)
            try:
                item = resume(value)
            except StopIteration as stop:
                return stop.value
            finally:
                own = _swap(callers)
            try:
                resume, value = inner.send, (yield item)
            except BaseException as error:
                resume, value = inner.throw, error

    return cast(F, generate if inspect.isgeneratorfunction(function) else call)


class _NoGrad:
    def __init__(self) -> None:
        self._before: dict[int, list[bool]] = {}

    def __enter__(self) -> None:
        self._before.setdefault(threading.get_ident(), []).append(state.recording)
        state.recording = False

    def __exit__(self, *error: object) -> None:
        state.recording = self._before[threading.get_ident()].pop()

    def __call__(self, function: F) -> F:
        return _wrapped_in(function, recording=False)


@overload
def no_grad(func: None = None) -> _NoGrad: ...
@overload
def no_grad(func: F) -> F: ...
def no_grad(func: F | None = None) -> F | _NoGrad:
    """Record no gradients: in a `with` block, a function or a generator."""
    return _NoGrad() if func is None else _NoGrad()(func)


def switch_to_static_graph(func: F) -> F:
    """Decorate a function so that it runs outside dygraph mode."""
    return _wrapped_in(func, place=None)


@contextmanager
def program_desc_tracing_guard(enable: bool) -> Iterator[None]:
    """Inside `trace`, switch the recording of operators off or back on."""
    with switched(tracing=enable):
        yield
