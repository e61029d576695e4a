"""Records the kernels of a function that runs on a real place, in place of running them.

The function runs once, as it would eagerly. If it does something that a plan could not repeat, what
has been recorded is computed then and there, and the rest of the function runs eagerly.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends import precision
from gpugraph.backends.base import Array, Backend
from gpugraph.backends.base import leaves as arrays_in
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import DType, Layout, Shape
from gpugraph.backends.locks import fork_safe_lock
from gpugraph.core import random, tape
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.lines import user_line
from gpugraph.core.modes import state, switched
from gpugraph.core.places import Place
from gpugraph.core.row_gradient import RowGradient
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.graph.passes.recompute import recompute
from gpugraph.graph.recorder import (
    CONSTANT,
    HOST,
    INPUT,
    RANDOM,
    RESULT,
    Recorder,
    Value,
    constant,
    substitute,
)
from gpugraph.primitives.declare import SHAPE_RULES

#: What a backend is asked, with no array being read or made.
_QUERIES = frozenset({"precision", "rescales", "is_frozen", "device", "level"})
#: Other ranks wait for a collective, and the others raise for an index that is out of range.
_WITH_EFFECTS = frozenset({"collective", "gather", "gather_joined", "scatter_add", "cross_entropy"})
#: Captures take turns, since each stands in for its place's backend.
_lock = fork_safe_lock()
#: By thread.
_running: dict[int, Capture] = {}


def _is_array_or_value(arg: Any) -> bool:
    return hasattr(arg, "dtype") and not isinstance(arg, tuple | np.generic)


_mapped = partial(substitute, is_leaf=_is_array_or_value)


def _first_then(first: Any, later: Callable[[], Any]) -> Callable[[], Any]:
    """The function has moved streams and schedules on already, for the first run of its plan."""
    pending = [first]
    return lambda: pending.pop() if pending else later()


class _ByThread:
    """Stands in for a place's backend and bound kernels. Other threads get the real ones."""

    def __init__(self, place: Place) -> None:
        self._place, self._real, self._bound = place, place._backend, place._kernels

    def _capture(self) -> Capture | None:
        capture = _running.get(threading.get_ident())
        return capture if capture and capture.place is self._place else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._capture() or self._real, name)

    def __getitem__(self, key: str) -> Any:
        return (capture.bound if (capture := self._capture()) else self._bound)[key]

    def __setitem__(self, key: str, kernel: Any) -> None:
        if capture := self._capture():
            capture.bound[key] = kernel


class Capture:
    """`state.capture` while it records. Tensors then hold Values where arrays would be."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.bound: dict[str, Any] = {}
        #: What the function did that a plan cannot repeat, with the user's line.
        self.obstacle: str | None = None
        self.is_abandoned = False
        #: What a kernel raised when the recording was computed.
        self.failure: BaseException | None = None
        #: Whether a gradient has passed through a graph from before the function.
        self.joins_graphs, self._start = False, tape.tick()
        #: By id, the arrays that were taken for constants, since nobody declared them.
        self.undeclared: dict[int, Array] = {}
        #: The inputs that the host's work cannot read at a replay, being gone by then.
        self.passing: set[Value] = set()
        #: The ids of the tensors that the host's work changes.
        self.on_host: set[int] = set()
        self._real: Backend = place._backend
        #: By id, the arrays that were made from constants. Tensors and caches hold those as usual.
        self._constants: dict[int, Value] = {}
        self._recorder = Recorder(self._real)
        self._sources: dict[Value, Callable[[], Array]] = {}
        self._arrays: dict[Value, Array] = {}
        self._undrawn, self._switches = 0, precision.switches

    @property
    def values(self) -> list[Value]:
        return self._recorder.values

    @contextmanager
    def recording(self) -> Iterator[None]:
        place, thread = self.place, threading.get_ident()
        with _lock:
            self._real = self._recorder._real = place._backend
            router, kernels, self._undrawn = _ByThread(place), place._kernels, random.mark()[-1]
            try:
                _running[thread] = self
                vars(place).update(_backend=router, _kernels=router)
                with switched(capture=self):
                    yield
                    if random.mark()[-1] != self._undrawn and not self.is_abandoned:
                        self.obstacle = self.obstacle or "draws random numbers on another place"
            finally:
                vars(place).update(_backend=self._real, _kernels=kernels)
                del _running[thread]

    def _given(self, value: Value, source: Callable[[], Array]) -> Value:
        self.values.append(value)
        self._sources[value] = source
        return value

    def input(self, array: Array, changes: bool) -> Value:
        """A Value for an array that may be another at a replay. One that `changes` is not kept."""
        source = partial(self._real.copy, array) if changes else lambda: array
        return self._given(Value(array.shape, array.dtype, INPUT), source)

    def host_numbers(
        self, work: Callable[[], Any], dtypes: Sequence[DType] = (), width: int = 0
    ) -> list[list[Value]]:
        """Call `work` now and before each replay. It gives a row of `width` numbers for each of
        `dtypes`, and these are arrays without axes that stand for them."""
        watcher, changed = sys.gettrace(), state.journal.changed
        earlier = len(changed)
        sys.settrace(None)  # what it reads needs no guard
        try:
            with switched(capture=None):
                numbers = work()
        finally:
            sys.settrace(watcher)
            if self.is_abandoned:
                state.capture = None
        self.on_host.update(islice(changed, earlier, None))
        shape, wide = (len(dtypes), width), np.result_type(FLOAT32, *dtypes)
        table = self._given(
            Value(shape, wide, HOST, (_first_then(numbers, work),)),
            lambda: self._real.from_host(np.array(numbers, wide)),
        )
        forms = {
            dtype: table if dtype == wide else self._recorder.elementwise(f"to_{dtype}", 1)(table)
            for dtype in dict.fromkeys(dtypes)
        }
        view = self._recorder.view
        return [
            [
                view(forms[dtype], Layout((), (), dtype, (i * width + k) * dtype.itemsize))
                for k in range(width)
            ]
            for i, dtype in enumerate(dtypes)
        ]

    def carrying(self, carry: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`carry`, for a walk over the tape. An older graph may be another at every call."""

        def checked(node: tape.Node, *rest: Any) -> Tensor:
            if node.time < self._start:
                self.joins_graphs = True
                self.abandon("passes a gradient to a tensor whose graph is alive")
            return carry(node, *rest)

        return checked

    # Computing without a plan

    def abandon(self, obstacle: str | None = None) -> None:
        """Give every tensor its array, and go on eagerly. With no `obstacle`, a later call may do
        better."""
        if self.is_abandoned:
            return
        if obstacle:
            self.obstacle = f"{obstacle} at {user_line()}"
        self.is_abandoned, state.capture = True, None
        own = set(self.values)
        # The garbage collector does not list what `gc.freeze()` has set aside.
        noted = (reference() for reference, *_ in state.journal.changed.values())
        tensors = {id(x): x for x in (*tensors_alive(), *noted) if x is not None}
        holders = [x for x in tensors.values() if type(x._data) is Value and x._data in own]
        try:
            # A collective is kept, so that it is never made a second time.
            wanted = [*(x._data for x in holders), *(x for x in own if x.kernel == "collective")]
            self.values[:] = recompute(self.values, wanted, self._real)
            self._compute(wanted, {x for x in own if x.has_effect})
        except BaseException as error:
            self.failure = error
            raise
        finally:
            for x in holders:
                if (array := self.computed(x._data)) is None:  # an eager step never got so far
                    array = self._real.full((), np.nan if x._dtype.kind == "f" else 0, x._dtype)
                    array = self._real.broadcast_to(array, x._shape)
                x._data = self._real.freeze(array) if isinstance(x, Parameter) else array

    def array(self, x: Value | Array) -> Array:
        if type(x) is not Value:
            return x
        if x.kernel != CONSTANT and x not in self._arrays:
            self._compute([x])
        return x.array if x.kernel == CONSTANT else self._arrays[x]

    def forget_inputs(self) -> None:
        """Let go of their arrays, once nothing more will be computed without a plan."""
        self._sources.clear()

    def computed(self, x: Value) -> Array | None:
        return self._arrays.get(x)

    def _compute(self, wanted: Sequence[Value], effects: Container[Value] = ()) -> None:
        """Add the arrays that are `wanted`, keeping the others only until their last use."""
        arrays, kept, steps = self._arrays, {*self._arrays, *wanted}, []
        needed = set(wanted)
        for value in reversed(self.values):
            if (value in needed or value in effects) and value not in arrays:
                last_used = {value, *value.operands} - needed
                needed |= last_used
                steps.append((value, last_used - kept))
        for value, dead in reversed(steps):
            if value in self._sources:
                arrays[value] = self._sources[value]()
            elif value.kernel == RESULT:
                continue
            else:
                found = getattr(self._real, value.kernel)(*_mapped([*value.args], self.array))
                pairs = zip(arrays_in(value.results or value), arrays_in(found), strict=False)
                arrays.update({value: None} | {x: array for x, array in pairs if x in needed})
            for x in dead:
                arrays.pop(x, None)

    # The backend's interface

    def _lowered(self, x: Value | Array) -> Any:
        if type(x) is Value and x.kernel != CONSTANT:
            return x
        made = x if type(x) is Value else constant(self._real.freeze(x))
        self._constants[id(made.array)] = made
        return made.array

    def lifted(self, x: Value | Array) -> Value:
        if type(x) is Value:
            return x
        if id(x) in self._constants:
            return self._constants[id(x)]
        self.undeclared[id(x)] = x
        # It may be the caller's buffer, which is theirs to refill.
        return constant(x if self._real.is_frozen(x) else self._real.freeze(self._real.copy(x)))

    def _for_host(self, x: Value | Array) -> Array:
        """The host's work may read the state as it was before the function, and nothing later."""
        is_earlier = type(x) is not Value or x.kernel == INPUT
        if not is_earlier or (type(x) is Value and x in self.passing):
            self.abandon("gives its optimizer a rate or beta that it computes")
        return self.array(x)

    def _call(self, kernel: str, *args: Any, **options: Any) -> Any:
        if state.capture is self and precision.switches != self._switches:
            self.abandon("has changed set_tf32 or set_deterministic before an operator")
        if state.capture is self:
            if not options and (kernel in SHAPE_RULES or kernel in ("fused", "full")):
                count = len(self.values)
                found = getattr(self._recorder, kernel)(*_mapped([*args], self.lifted))
                if kernel in _WITH_EFFECTS and len(self.values) > count:  # else it was constant
                    self.values[count].has_effect = True
                return _mapped(found, self._lowered)
            self.abandon(f"needs real arrays, for {kernel}")
        options = {name: _mapped(x, self._for_host) for name, x in options.items()}
        return getattr(self._real, kernel)(*_mapped([*args], self._for_host), **options)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        return found if name in _QUERIES else partial(self._call, name)

    def offers(self, kernel: str, x: Value | Array, axis: int) -> bool:
        asked: Any = self._recorder if type(x) is Value else self._real
        return bool(asked.offers(kernel, x, axis))

    def freeze(self, x: Value | Array) -> Any:
        return x if type(x) is Value else self._real.freeze(x)

    def copy(self, x: Value | Array, **options: Any) -> Any:
        if options or state.capture is not self:
            return self._call("copy", x, **options)
        return self._lowered(self.lifted(x))  # which nothing changes

    def derived(self, x: Value | Array, key: Any, build: Callable[[], Any]) -> Any:
        return build()

    def share(self, foreign: Any) -> Array | None:
        if state.capture is self:
            self.abandon("takes an array from another library")
        return self._real.share(foreign)

    def fused(self, operands: Sequence[Any], formula: Formula, **options: Any) -> Any:
        return self._call("fused", list(operands), formula, **options)

    def elementwise(self, function: str, arity: int) -> Callable[..., Any]:
        return self.chained(Formula.single(function, arity))

    def chained(self, formula: Formula) -> Callable[..., Any]:
        return lambda *operands: self.fused(operands, formula)

    def from_host(self, x: NDArray[Any]) -> Any:
        array = self._real.from_host(x)
        return self._lowered(array) if state.capture is self else array

    def to_host(self, x: Value | Array) -> NDArray[Any]:
        if state.capture is self and type(x) is not Value:
            self.lifted(x)
        elif state.capture is self:
            self.abandon("reads a tensor's value")
        return self._real.to_host(self._for_host(x))

    def uniform(self, shape: Shape, seed: int, stream: int) -> Any:
        draw = partial(self._real.uniform, shape, seed, stream)
        self._undrawn += bool(stream)
        if state.capture is not self:
            return draw()
        if not stream:  # the operator has a seed of its own
            return self._lowered(draw())
        keys = _first_then((seed, stream), partial(random.next_key, None))
        return self._given(Value(shape, FLOAT32, RANDOM, (keys,)), draw)


def tensors_alive() -> list[Tensor]:
    """Asked of the garbage collector, so that making a tensor costs no bookkeeping."""
    found = (x for x in gc.get_objects() if issubclass(type(x), Tensor))
    # A sparse gradient holds tensors of its own, and would compute its `_data`.
    return [x for x in found if type(x) is not RowGradient and hasattr(x, "_data")]
