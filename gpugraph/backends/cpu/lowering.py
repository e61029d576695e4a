"""Turns kernel calls into native ones, first copying operands into the layouts those need.

A method returns None, having queued nothing, for arguments that only NumPy takes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import (
    NO_EPILOGUE,
    Array,
    Backend,
    Epilogue,
    Reduction,
    Window,
    zero_dimensional,
)
from gpugraph.backends.cpu._native import MAX_RANK, Pooling, Queue, empty, takes
from gpugraph.backends.cpu.norms import NativeNorms
from gpugraph.backends.cpu.programs import FLOAT32, program_for
from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.layout import CHANNELS_LAST, DType, Index, Order, Shape

#: Elements in the largest weight whose packed form is kept from its first use.
_SMALL_WEIGHT = 1 << 16
#: Elements in the largest matrix that an eager product packs sooner than Python finds it packed.
TINY_WEIGHT = 1 << 14
_COUNTS = np.dtype(np.int32), np.dtype(np.int64)
_POINTWISE = Window((1, 1))

#: Gives memory as `floats` does.
Room = Callable[..., Array]
#: Queues the making of a form of a weight.
Build = Callable[[Queue, Room], Array]


def floats(shape: Shape, order: Order = ()) -> Array:
    return empty(shape, FLOAT32, order)


def adjacent(x: Array, axis: int) -> bool:
    return bool(x.shape[axis] == 1 or x.strides[axis] == x.itemsize)


def takes_epilogue(epilogue: Epilogue) -> bool:
    """A clamp in registers would not spread a limit that is NaN."""
    if epilogue is NO_EPILOGUE:
        return True
    bias, residual, activation, parameters, _ = epilogue
    if activation == "hard_swish" and not abs(parameters[1]) > 1e-30:  # it must have a reciprocal
        return False
    return takes(bias, residual) and not (parameters and any(map(math.isnan, parameters)))


def packed_weights(weights: Array, queue: Queue, room: Room = floats) -> Array:
    """Panels of weights given as [groups, outputs, height, width, inputs]."""
    groups, outputs, *depth = weights.shape
    packed = room((groups, (outputs + -outputs % queue.lanes) * math.prod(depth)))
    queue.pack(weights, packed)
    return packed


def _bfloat16_pairs(weights: Array) -> Array:
    """Weights rounded to nearest even, with two neighbouring inputs in the place of each float."""
    bits, inputs = weights.view(np.uint32), weights.shape[-1]
    halves = np.zeros((*weights.shape[:-1], inputs + inputs % 2), np.uint16)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    halves[..., :inputs] = np.where(np.isnan(weights), 0x7FC0, rounded)
    return halves.view(FLOAT32)


class Lowering(NativeNorms):
    """The kernels other than convolution. `immediate` runs what is needed only once."""

    def __init__(self, backend: Backend, queue: Queue, immediate: Queue) -> None:
        self.backend = backend
        self.queue = queue
        self.immediate = immediate
        #: For what is needed only during one call.
        self.room: Room = floats

    def _copied(self, x: Array, order: Order = ()) -> Array:
        result = self.room(x.shape, order)
        self.queue.copy(x, result)
        return result

    def _image(self, x: Array) -> Array:
        return x if adjacent(x, 1) else self._copied(x, CHANNELS_LAST)

    def _prepared(self, weight: Array, key: Hashable, build: Build) -> Array:
        """A form of a weight, kept if it is frozen and made before every use otherwise.

        Training uses most weights once and replaces them, so large forms are kept from the second
        use on.
        """
        backend = self.backend
        if not backend.is_frozen(weight):
            return build(self.queue, self.room)
        lazy = self.queue is self.immediate and weight.size > _SMALL_WEIGHT
        if lazy and not next(backend.derived(weight, ("uses", key), itertools.count)):
            return build(self.queue, self.room)
        return backend.derived(
            weight, (self.queue.lanes, key), lambda: build(self.immediate, floats)
        )

    def _is_reused(self, weight: Array) -> bool:
        """Whether `_prepared` may keep its forms."""
        return self.backend.is_frozen(weight)

    def _paired(self, weight: Array, key: Hashable, weights: Array) -> Array:
        """The bfloat16 panels of `weights`, a view of a frozen weight."""
        return self.backend.derived(
            weight, ("pairs", key), lambda: packed_weights(_bfloat16_pairs(weights), self.immediate)
        )

    def _epilogue(self, epilogue: Epilogue, out: Array | None) -> Epilogue:
        """Its bias dense, and its residual lying like `out`, or else in C order."""
        bias, residual, activation, parameters, affine = epilogue
        if residual is None and (bias is None or bias.flags.c_contiguous):
            return epilogue
        if bias is not None and not bias.flags.c_contiguous:
            bias = self._copied(bias)
        if residual is not None:
            if out is None:
                residual = self._dense(residual)
            elif not _lie_alike(residual, out):
                residual = self._copied(residual, layout.order_of(out))
        return Epilogue(bias, residual, activation, parameters, affine)

    def copy(self, x: Array, *, out: Array | None = None) -> Array | None:
        if x.ndim > MAX_RANK:
            return None
        out = empty(x.shape, x.dtype, ()) if out is None else out
        if out.shape != x.shape or out.dtype != x.dtype or x.dtype.kind not in "biuf":
            return None
        self.queue.copy(x, out)
        return out

    def fill(self, value: Scalar, *, out: Array) -> Array | None:
        return self.copy(
            self.backend.broadcast_to(zero_dimensional(value, out.dtype), out.shape), out=out
        )

    def unslice(self, x: Array, shape: Shape, index: Index, *, out: Array) -> Array | None:
        if self.fill(0, out=out) is None:
            return None
        self.queue.copy(x, self.backend.slice(out, index))
        return out

    def concat(self, parts: Sequence[Array], axis: int, *, out: Array) -> Array | None:
        if out.ndim > MAX_RANK or any(part.dtype != out.dtype for part in parts):
            return None
        ends = list(itertools.accumulate(part.shape[axis] for part in parts))
        for part, target in zip(parts, np.split(out, ends[:-1], axis), strict=True):
            self.queue.copy(part, target)
        return out

    def gather(
        self, x: Array, index: Array, what: str, *, out: Array | None = None
    ) -> Array | None:
        if not (x.size and index.size and index.flags.aligned):
            return None
        if not adjacent(x, 2):
            if x.shape[1] > 2 * index.shape[1]:  # a copy would cost more than NumPy's gather
                return None
            x = self.copy(x)
        out = empty((*index.shape, x.shape[2]), x.dtype, ()) if out is None else out
        self.queue.gather(x, index, what, out)
        return out

    def gather_joined(
        self, tables: Sequence[Array], index: Array, what: str, *, out: Array | None = None
    ) -> Array:
        first = tables[0]
        out = empty((index.shape[1], first.shape[1]), first.dtype, ()) if out is None else out
        dense = [x if adjacent(x, 1) else self.copy(x) for x in tables if x.size]
        self.queue.gather_joined(tuple(dense), index, what, out)
        return out

    def scatter_add(
        self, updates: Array, index: Array, length: int, what: str, *, out: Array | None = None
    ) -> Array | None:
        counts = updates.dtype in _COUNTS and updates.size and updates.flags.aligned
        if not ((counts or takes(updates, out)) and length and index.flags.aligned):
            return None
        if out is None:
            out = empty((len(updates), length, updates.shape[2]), updates.dtype, ())
        rows = updates if adjacent(updates, 2) else self.copy(updates)
        self.queue.scatter_add(rows, index, what, out)
        return out

    def merge_rows(
        self, ids: Array, rows: Array, length: int, *, out: list[Array] | None = None
    ) -> list[Array] | None:
        if not (takes(rows) and ids.flags.c_contiguous and ids.flags.aligned):
            return None
        out = out or [empty(ids.shape, ids.dtype, ()), floats(rows.shape)]
        self.queue.merge_rows(ids, rows if adjacent(rows, 1) else self._copied(rows), length, *out)
        return out

    def put_rows(
        self, table: Array, ids: Array, rows: Array, *, out: Array | None = None
    ) -> Array | None:
        if not (rows.size and adjacent(rows, 1) and ids.flags.c_contiguous and ids.flags.aligned):
            return None
        if (target := table if out is table else self.copy(table, out=out)) is not None:
            self.queue.put_rows(ids, rows, target)
        return target

    def fused(
        self, operands: Sequence[Array | Scalar], formula: Formula, *, out: Array | None = None
    ) -> Array | None:
        program = program_for(formula, operands)
        return None if program is None else self.queue.fused(program, tuple(operands), out)

    def reduce(
        self, x: Array, how: Reduction, axes: Shape, *, out: Array | None = None
    ) -> Array | None:
        if how == "prod" or not takes(x, out):
            return None
        kept, order, shape = _reduction(x.shape, x.strides, axes)
        out = sums = empty(kept, FLOAT32, ()) if out is None else out
        if order:
            x, sums = x.transpose(order), out.transpose(order)
        terms = (x if x.flags.c_contiguous else self._copied(x)).reshape(shape)
        total = sums if sums.flags.c_contiguous else floats(sums.shape)
        if how in ("max", "min"):
            self.queue.extreme(terms, how == "max", total)
        else:
            self.queue.sum(terms, x.size // out.size if how == "mean" else 1, total)
        if total is not sums:
            self.queue.copy(total, sums)
        return out

    def matmul(
        self,
        a: Array,
        b: Array,
        epilogue: Epilogue = NO_EPILOGUE,
        factors: DType = FLOAT32,
        *,
        out: Array | None = None,
    ) -> Array | None:
        if epilogue is not NO_EPILOGUE:
            if not (takes(a, b, out) and takes_epilogue(epilogue)):
                return None
            epilogue = self._epilogue(epilogue, out)
        tiny = b.size <= TINY_WEIGHT and self.queue is self.immediate and factors is FLOAT32
        if tiny or not (self._is_reused(b) and takes(a, b, out)):
            return self.queue.matmul(a, b, None, epilogue, out)

        matrices = b[None] if b.ndim == 2 else b if b.strides[0] else b[:1]
        weights = matrices.transpose(0, 2, 1)[:, :, None, None]
        one_column = b.shape[-1] == 1 and epilogue is NO_EPILOGUE  # it has a faster kernel
        pairs = factors != FLOAT32 and self.backend.is_frozen(b)
        if pairs and len(weights) == 1 and not one_column:
            out = floats((*a.shape[:-1], b.shape[-1])) if out is None else out
            if epilogue.residual is not None:
                epilogue = epilogue._replace(residual=_as_image(epilogue.residual))
            image = _as_image(a if adjacent(a, -1) else self._copied(a))
            packed = self._paired(b, "matmul", weights)
            self.queue.conv_pairs(image, packed, _POINTWISE, epilogue, _as_image(out))
            return out
        packed = self._prepared(b, "matmul", partial(packed_weights, weights))
        return self.queue.matmul(a, b, packed, epilogue, out)

    def _pool(self, x: Array, window: Window, how: Pooling, out: Array | None) -> Array | None:
        if out is None:
            out = floats((*x.shape[:2], *window.positions(x.shape[2:])), CHANNELS_LAST)
        if not takes(x, out):
            return None
        self.queue.pool(self._image(x), window, how, out)
        return out

    def max_pool(self, x: Array, window: Window, *, out: Array | None = None) -> Array | None:
        return self._pool(x, window, Pooling.MAX, out)

    def avg_pool(
        self, x: Array, window: Window, exclusive: bool, *, out: Array | None = None
    ) -> Array | None:
        how = Pooling.EXCLUSIVE_AVERAGE if exclusive else Pooling.AVERAGE
        return self._pool(x, window, how, out)


def _as_image(matrices: Array) -> Array:
    batch = matrices if matrices.ndim == 3 else matrices[None]
    return batch.swapaxes(1, 2)[:, :, None]


def _lie_alike(x: Array, y: Array) -> bool:
    return all(n == 1 or s == t for n, s, t in zip(x.shape, x.strides, y.strides, strict=True))


@lru_cache(1024)
def _reduction(shape: Shape, strides: Shape, axes: Shape) -> tuple[Shape, Order, Shape]:
    """The result's shape, the order to read the axes in (empty for theirs), and the merged axes."""
    x = layout.Layout(shape, strides, FLOAT32)
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    order = layout.order_of(x)
    merged = _alternating(shape, order, axes) if layout.is_dense(x, order) else None
    if merged is None:
        order = tuple(sorted(order, key=axes.__contains__))
        merged = (1, math.prod(kept), math.prod(shape[axis] for axis in axes), 1)
    return kept, () if list(order) == sorted(order) else order, merged


def _alternating(shape: Shape, order: Order, axes: Shape) -> Shape | None:
    """The axes, in this order, merged to (reduced, kept, reduced, kept) if they can be."""
    merged, at = [1, 1, 1, 1], 3
    for axis in reversed(order):
        if shape[axis] == 1:
            continue
        if (axis in axes) == bool(at % 2):
            at -= 1
        if at < 0:
            return None
        merged[at] *= shape[axis]
    return tuple(merged)
