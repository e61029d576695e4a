"""Lays fused primitives out in one arena, reusing memory as values fall out of use."""

from __future__ import annotations

import bisect
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import Array, Backend, Call, FinalCall, NarrowedCall, leaves
from gpugraph.backends.layout import CHANNELS_LAST, HEADS_INSIDE, Layout, Order
from gpugraph.backends.norms import Norm, arrangement
from gpugraph.graph.passes.concatenations import channel_ranges, find_parts
from gpugraph.graph.recorder import CONSTANT, GIVEN, INPUT, RESULT, Value, substitute

_ALIGNMENT = 256
#: Placing buffers in the order of time reuses memory that is in the cache, so another order must
#: make the arena at least this much smaller.
_WORTHWHILE = 0.95
_WINDOWS = frozenset(
    {"conv2d", "conv2d_chain", "conv2d_data_grad", "max_pool", "max_pool_pick", "avg_pool"}
    | {"conv2d_with_sums", "conv2d_weight_grad", "max_pool_grad", "avg_pool_grad"}
)
_BATCH_NORMS = frozenset({"batch_norm", "batch_norm_training", "batch_norm_grad"})
_VIEWS = {
    "reshape": layout.reshaped,
    "transpose": layout.transposed,
    "broadcast_to": layout.broadcast,
    "slice": layout.sliced,
    "frames": layout.framed,
    "view": lambda base, where: where,
}


@dataclass(eq=False)
class _Buffer:
    """Memory that is in use from call `first` to call `last`."""

    size: int
    first: int
    last: int
    start: int = 0
    #: The buffer whose memory this one takes over, at the call that reads it last.
    before: _Buffer | None = None
    #: Its memory, if that is outside the arena.
    home: Array | None = None


class _Spot(NamedTuple):
    buffer: _Buffer
    where: Layout

    def viewed(self, view: Any, argument: Any) -> _Spot:
        where = view(self.where, argument)
        return _Spot(self.buffer, where._replace(offset=self.where.offset + where.offset))


class Arena(NamedTuple):
    calls: list[Call]
    #: The arrays of what each run is given, and of the outputs.
    arrays: dict[Value, Array]
    size: int


class _Free:
    """Best-fit allocation from the gaps of a region that grows when none fits."""

    def __init__(self) -> None:
        self.gaps: list[tuple[int, int]] = []
        self.end = 0

    def take(self, size: int) -> int:
        fitting = [gap for gap in self.gaps if gap[1] - gap[0] >= size]
        if fitting:
            start, stop = min(fitting, key=lambda gap: gap[1] - gap[0])
            self.gaps.remove((start, stop))
            self.give(start + size, stop)
            return start
        start = self.gaps.pop()[0] if self.gaps and self.gaps[-1][1] == self.end else self.end
        self.end = start + size
        return start

    def give(self, start: int, stop: int) -> None:
        if start == stop:
            return
        at = bisect.bisect(self.gaps, (start, stop))
        if at < len(self.gaps) and self.gaps[at][0] == stop:
            stop = self.gaps.pop(at)[1]
        if at and self.gaps[at - 1][1] == start:
            at -= 1
            start = self.gaps.pop(at)[0]
        self.gaps.insert(at, (start, stop))


def _fitted(spans: dict[_Buffer, tuple[int, int]]) -> tuple[int, dict[_Buffer, int]]:
    """The room that buffers need from the first to the last time of their spans, and each start."""
    starting, ending = defaultdict(list), defaultdict(list)
    for buffer, (first, last) in spans.items():
        starting[first].append(buffer)
        ending[last].append(buffer)
    free, starts = _Free(), {}
    for time in sorted({*starting, *ending}):
        for buffer in starting[time]:
            starts[buffer] = free.take(buffer.size)
        for buffer in ending[time]:
            free.give(starts[buffer], starts[buffer] + buffer.size)
    return free.end, starts


def _place_buffers(buffers: Sequence[_Buffer]) -> int:
    """Give each buffer its start, and return the arena's size."""
    owners: dict[_Buffer, _Buffer] = {}
    spans: dict[_Buffer, tuple[int, int]] = {}
    for buffer in buffers:
        owner = owners[buffer] = owners[buffer.before] if buffer.before else buffer
        spans[owner] = owner.first, buffer.last
    size, starts = _fitted(spans)
    # Gradients that last to the end split the gaps that a backward pass leaves, unless they are
    # placed first.
    least, others = _fitted({x: (-last, -first) for x, (first, last) in spans.items()})
    if least < _WORTHWHILE * size:
        size, starts = least, others
    for buffer in buffers:
        buffer.start = starts[owners[buffer]]
    return size


def _replaceable(call: Value, backend: Backend) -> list[Value]:
    """The operands that a call reads element by element, each before it stores that element."""
    if call.kernel in backend.overwriting:
        return call.operands
    if call.kernel == "conv2d" and len(call.args) > 4:
        x, _, window, groups, epilogue = call.args[:5]
        if epilogue.residual and groups == 1 and backend.overwrites_residual(window, x.shape[1]):
            return [epilogue.residual]
    return []


class _Planner:
    def __init__(self, values: Sequence[Value], backend: Backend) -> None:
        self.parts = find_parts(values, backend)
        self.wholes = {whole for whole, _ in self.parts.values()}
        self.spots: dict[Value, _Spot] = {}
        self.buffers: list[_Buffer] = []
        self.calls: list[Value] = []
        self.images = {value.args[0] for value in values if value.kernel in _WINDOWS}
        for value in values:
            if value.kernel in _VIEWS:
                self._view(value)
            elif value.kernel in GIVEN:
                self._allocate(value, -1, self._order(value))
            elif value in self.wholes:
                self._complete(value)
            elif value.kernel != RESULT:
                self._compute(value)

    def _strided(self, x: Value) -> layout.Strided:
        return x.array if x.kernel == CONSTANT else self.spots[x].where

    def _order(self, value: Value) -> Order | None:
        if value.kernel in _WINDOWS or (value.kernel == INPUT and value in self.images):
            return CHANNELS_LAST
        if value.kernel == "fused":
            return layout.order_like(value.shape, [self._strided(x) for x in value.operands])
        if value.kernel in _BATCH_NORMS:
            x, (norm,) = self._strided(value.args[0]), [n for n in value.args if type(n) is Norm]
            return arrangement(x.shape, x.strides, x.dtype, norm.axis).order
        if value.kernel == "attention":
            return HEADS_INSIDE
        if value.kernel == "concat":
            first = value.operands[0]
            return layout.order_like(first.shape, [self._strided(first)])
        return None

    def _results(self, call: Value) -> Iterator[tuple[Value, Order | None]]:
        """Each with its order. A call stores them all, whether or not they are used."""
        if call.results is not None and call.kernel == "update_all":
            for job, results in zip(call.args[0], call.results, strict=True):
                arrays = [self._strided(x) for x in job if isinstance(x, Value)]
                arrays = [x.home for x in results if x.home is not None] or arrays
                yield from zip(results, repeat(layout.order_like(job[0].shape, arrays)))
        else:
            first, *others = leaves(call.results or call)
            yield first, (order := self._order(call))
            for x in others:
                yield x, order if call.kernel in _BATCH_NORMS and x.shape == first.shape else None

    def _allocate(self, value: Value, first: int, order: Order | None) -> None:
        if (home := value.home) is not None:
            where = Layout(home.shape, home.strides, home.dtype)
            self.spots[value] = _Spot(_Buffer(0, first, first, home=home), where)
            return
        if value in self.parts:
            whole, index = self.parts[value]
            if whole not in self.spots:
                self._allocate(whole, first, CHANNELS_LAST)
            self.spots[value] = self.spots[whole].viewed(layout.sliced, index)
            self.keep(value, first)
            return
        size = -(-layout.byte_size(value.shape, value.dtype) // _ALIGNMENT) * _ALIGNMENT
        self.buffers.append(_Buffer(size, first, first))
        where = layout.dense(value.shape, value.dtype, order)
        self.spots[value] = _Spot(self.buffers[-1], where)

    def keep(self, x: Value, until: int) -> None:
        if x.kernel != CONSTANT:
            self.spots[x].buffer.last = max(self.spots[x].buffer.last, until)

    def _compute(self, value: Value) -> None:
        for x, order in self._results(value):
            self._allocate(x, len(self.calls), order)
        for x in value.operands:
            self.keep(x, len(self.calls))
        self.calls.append(value)

    def _complete(self, whole: Value) -> None:
        """Copy into a concatenation the parts that were not stored there."""
        for x, index in channel_ranges(whole):
            if x not in self.parts and 0 not in x.shape:
                copy = Value(x.shape, x.dtype, "copy", (x,))
                self.parts[copy] = whole, index
                self._compute(copy)

    def overwrite_operands(self, backend: Backend) -> None:
        """A result that replaces an operand is stored to lines that are in the cache already."""
        for time, value in enumerate(self.calls):
            for old in filter(None, map(self.spots.get, _replaceable(value, backend))):
                new = self.spots[leaves(value.results or value)[0]]
                alike = old.where == new.where and old.buffer.size == new.buffer.size > 0
                if not alike or old.buffer.last != time:
                    continue
                read = [self.spots[each].buffer for each in value.operands if each in self.spots]
                if read.count(old.buffer) == 1:
                    new.buffer.before = old.buffer
                    break

    def _view(self, value: Value) -> None:
        x, argument = value.args
        view: Any = _VIEWS[value.kernel]
        if view(self.spots[x].where, argument) is None:
            x = Value(x.shape, x.dtype, "copy", (x,))
            self._compute(x)
        self.spots[value] = self.spots[x].viewed(view, argument)


class Workspace:
    """Memory for the arenas of plans that never run at the same time."""

    def __init__(self) -> None:
        self.memory: Array | None = None
        #: By address, the constants that one of its plans has counted as its own.
        self.counted: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def take(self, size: int, backend: Backend) -> Array:
        if self.memory is None or self.memory.shape[0] < size:
            # Earlier plans keep the old memory, so growing by small steps would hold many copies.
            size = size if self.memory is None else max(size, self.memory.shape[0] * 3 // 2)
            self.memory = None
            self.memory = backend.empty((size,), np.dtype(np.uint8))
        return self.memory


def lay_out(
    values: Sequence[Value],
    outputs: Sequence[Value],
    backend: Backend,
    final: Sequence[Value] = (),
    workspace: Workspace | None = None,
) -> Arena:
    """The calls that compute `values` and then the `final` ones, over views of one array."""
    backend.synchronize()  # a fault in the constants must stop every call, not only the first
    planner, finals = _Planner([*values, *final], backend), set(final)
    # Inputs stay intact, so that a backend can run the calls more than once while it plans.
    ends = [*(value for value in values if value.kernel in GIVEN), *outputs]
    for value in ends:
        planner.keep(value, len(planner.calls))
    planner.overwrite_operands(backend)
    size = _place_buffers(planner.buffers)
    memory = (workspace or Workspace()).take(size + _ALIGNMENT, backend)
    # NumPy aligns less strictly than a cache line; devices align enough.
    skip = -memory.ctypes.data % _ALIGNMENT if isinstance(memory, np.ndarray) else 0

    def array(x: Value) -> Array:
        if x.kernel == CONSTANT:
            return x.array
        buffer, where = planner.spots[x]
        if buffer.home is not None:
            return buffer.home if x.home is not None else backend.view(buffer.home, where)
        return backend.view(memory, where._replace(offset=skip + buffer.start + where.offset))

    def call(value: Value) -> Call:
        args = tuple(substitute(arg, array) for arg in value.args)
        out = substitute(value.results or value, array)
        if not value.narrowed:
            return (FinalCall if value in finals else Call)(value.kernel, args, out)
        narrowed = NarrowedCall(value.kernel, args, out)
        narrowed.what = value.narrowed
        return narrowed

    return Arena(list(map(call, planner.calls)), {value: array(value) for value in ends}, size)
