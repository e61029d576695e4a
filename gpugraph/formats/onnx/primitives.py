"""A place whose kernels write ONNX nodes, so that an operator's formula is also its export."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Backend, Pair, Window
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import DType, Shape
from gpugraph.core.dtypes import FLOAT32, INT64
from gpugraph.core.places import CPUPlace, Place
from gpugraph.formats.onnx import windows
from gpugraph.formats.onnx.elementwise import apply, computable
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.paddle.exporters.builder import Inexpressible
from gpugraph.graph.shapes import FEW
from gpugraph.graph.symbolic import Extent, Length, is_fixed, same
from gpugraph.primitives.lengths import Span

LARGEST = 2**63 - 1
ON_HOST = "it computes on the host, from values that follow the inputs"


class _NotConstantError(Exception):
    pass


def _data(arg: Any) -> Any:
    if isinstance(arg, Length | Span) or (isinstance(arg, OnnxValue) and arg.array is None):
        raise _NotConstantError
    if type(arg) in (list, tuple):
        return type(arg)(map(_data, arg))
    return arg.array if isinstance(arg, OnnxValue) else arg


def _folding(kernel: Callable[..., OnnxValue]) -> Callable[..., OnnxValue]:
    """Work out at once whatever is constant."""

    @functools.wraps(kernel)
    def call(self: Kernels, *args: Any) -> OnnxValue:
        try:
            arrays = _data(args)
        except _NotConstantError:
            return kernel(self, *args)
        return self.g.constant(getattr(CPUPlace()._backend, kernel.__name__)(*arrays))

    return call


def _span(positions: range | Span) -> tuple[Extent, Extent, int]:
    """The start, count and step."""
    if isinstance(positions, Span):
        return positions
    return (positions.start, len(positions), positions.step) if positions else (0, 0, 1)


def checked_index(g: Graph, index: OnnxValue) -> OnnxValue:
    """ONNX counts a negative index from the end, where we raise an error."""
    if index.array is not None and (index.array >= 0).all():
        return index
    return g("Where", g("Less", index, 0), np.iinfo(index.dtype).max, index)


class Kernels:
    """Stands in for a backend. `backends/base.py` says what each kernel computes."""

    def __init__(self, g: Graph) -> None:
        self.g = g

    def __getattr__(self, kernel: str) -> Any:
        raise Inexpressible(f"ONNX has no counterpart of its kernel {kernel}")

    def offers(self, *_: Any) -> bool:
        return False

    def from_host(self, values: NDArray[Any]) -> OnnxValue:
        return self.g.constant(np.array(values))

    def to_host(self, x: OnnxValue) -> NDArray[Any]:
        if x.array is None:
            raise Inexpressible(ON_HOST)
        return x.array.copy()

    def positions(self, count: Length, dtype: DType) -> OnnxValue:
        return self.g.cast(self.g.positions(count), dtype)

    def numbers(self, lengths: Sequence[Extent], dtype: DType) -> OnnxValue:
        return self.g.cast(self.g.ints(lengths), dtype)

    def full(self, shape: Shape, value: Any, dtype: DType) -> OnnxValue:
        number = self.g.cast(self.g.operand(value, dtype), dtype)
        return self.broadcast_to(number, shape)

    def elementwise(self, function: str, arity: int) -> Callable[..., OnnxValue]:
        return self.chained(Formula.single(function, arity))

    def chained(self, formula: Formula) -> Callable[..., OnnxValue]:
        return lambda *operands: self.fused(operands, formula)

    @_folding
    def fused(self, operands: Sequence[Any], formula: Formula) -> OnnxValue:
        values = list(operands)
        for function, args in formula.steps:
            values.append(apply(self.g, function, *(values[i] for i in args)))
        return cast(OnnxValue, values[-1])

    def reshape(self, x: OnnxValue, shape: Shape) -> OnnxValue:
        return self.g.reshape(x, shape)

    @_folding
    def transpose(self, x: OnnxValue, axes: Shape) -> OnnxValue:
        return self.g.transpose(x, axes)

    @_folding
    def broadcast_to(self, x: OnnxValue, shape: Shape) -> OnnxValue:
        return self.g.expand(x, shape)

    @_folding
    def slice(self, x: OnnxValue, index: Sequence[range | Span]) -> OnnxValue:
        spans = list(map(_span, index))
        cuts = []
        for axis, (start, count, step) in enumerate(spans):
            if not same((start, count, step), (0, x.shape[axis], 1)):
                end = start + count * step
                cuts.append((start, -LARGEST if step < 0 and end < 0 else end, axis, step))
        if not cuts:
            return x
        bounds = map(list, zip(*cuts, strict=True))
        out = self.g("Slice", x, *bounds, shape=[count for _, count, _ in spans])
        if x.items is not None and x.rank == 1 and isinstance(index[0], range):
            out.items = [x.items[i] for i in index[0]]
        return out

    @_folding
    def unslice(self, x: OnnxValue, shape: Shape, index: Sequence[range | Span]) -> OnnxValue:
        g, before, after = self.g, [], []
        for axis, (start, count, step) in enumerate(map(_span, index)):
            if step != 1:  # read from the positions, or from a zero after them
                sources = np.full(shape[axis], count, INT64)
                sources[start + step * np.arange(count)] = np.arange(count)
                last = [int(i == axis) for i in range(x.rank)]
                x = windows.padded(g, x, [0] * x.rank, last)
                x, start, count = g("Gather", x, g.constant(sources), axis=axis), 0, shape[axis]
            before.append(start)
            after.append(shape[axis] - start - count)
        return windows.padded(g, x, before, after)

    @_folding
    def concat(self, parts: Sequence[OnnxValue], axis: int) -> OnnxValue:
        shape = [
            next(filter(is_fixed, lengths), lengths[0]) if i != axis else sum(lengths)
            for i, lengths in enumerate(zip(*(x.shape for x in parts), strict=True))
        ]
        out = self.g("Concat", *parts, axis=axis, shape=shape)
        if out.rank == 1 and all(x.items is not None for x in parts) and shape[0] <= FEW:
            out.items = [n for x in parts for n in x.items or ()]
        return out

    @_folding
    def gather(self, x: OnnxValue, index: OnnxValue, what: str) -> OnnxValue:
        g, count = self.g, index.shape[1]
        index = checked_index(g, index)
        if same(x.shape[:1], [1]):
            return g("Gather", x, g.reshape(index, [count]), axis=1)
        index = g.reshape(g.cast(index, INT64), [*index.shape, 1])
        return g("GatherND", x, index, batch_dims=1, shape=[x.shape[0], count, x.shape[2]])

    @_folding
    def scatter_add(
        self, updates: OnnxValue, index: OnnxValue, length: int, what: str
    ) -> OnnxValue:
        g, dtype = self.g, updates.dtype
        working = FLOAT32 if dtype == np.float16 else computable(dtype)
        index = g.expand(g.reshape(checked_index(g, index), [*index.shape, 1]), updates.shape)
        zeros = g.expand(g.operand(0, working), (updates.shape[0], length, updates.shape[2]))
        out = g("ScatterElements", zeros, index, g.cast(updates, working), axis=1, reduction="add")
        return g.cast(out, dtype)

    @_folding
    def reduce(self, x: OnnxValue, how: str, axes: Shape) -> OnnxValue:
        g, wide = self.g, self.g.cast(x, computable(x.dtype))
        if how == "sum":
            return g.cast(g("ReduceSum", wide, list(axes)), x.dtype)
        return g.cast(g(f"Reduce{how.title()}", wide, axes=list(axes)), x.dtype)

    @_folding
    def argmax(self, x: OnnxValue, smallest: bool) -> OnnxValue:
        wide = self.g.cast(x, computable(x.dtype))
        return self.g("ArgMin" if smallest else "ArgMax", wide, axis=-1)

    @_folding
    def argsort(self, x: OnnxValue, descending: bool) -> OnnxValue:
        inputs = [self.g.cast(x, computable(x.dtype)), self.g.ints(x.shape[-1:])]
        return self.g.nodes_of("TopK", inputs, [x.shape] * 2, largest=int(descending))[1]

    @_folding
    def matmul(self, a: OnnxValue, b: OnnxValue) -> OnnxValue:
        return self.g("MatMul", a, b, shape=[*a.shape[:-1], b.shape[-1]])

    @_folding
    def conv2d(self, x: OnnxValue, weight: OnnxValue, window: Window, groups: int) -> OnnxValue:
        return windows.convolve(self.g, x, weight, window, groups)

    @_folding
    def conv2d_data_grad(
        self, dy: OnnxValue, weight: OnnxValue, window: Window, groups: int, image: Pair
    ) -> OnnxValue:
        return windows.spread(self.g, dy, weight, window, groups, image)

    @_folding
    def max_pool(self, x: OnnxValue, window: Window) -> OnnxValue:
        return windows.pooled(self.g, x, window, "max", True)

    @_folding
    def avg_pool(self, x: OnnxValue, window: Window, exclusive: bool) -> OnnxValue:
        return windows.pooled(self.g, x, window, "avg", exclusive)

    @_folding
    def max_pool_pick(self, x: OnnxValue, values: OnnxValue, window: Window) -> OnnxValue:
        g, shape = self.g, [*x.shape[:2], *windows.counts(x, window)]
        _, index = g.nodes_of("MaxPool", [x], [shape] * 2, **windows.attributes(window))
        return g("Gather", g("Reshape", values, [-1]), index)


class ExportPlace(Place):
    _has_views = False

    def __init__(self, g: Graph) -> None:
        self.kernels = Kernels(g)
        self._backend = cast(Backend, self.kernels)

    def _draw(self, shape: Shape, seed: int | None) -> OnnxValue:
        if seed is not None:
            raise Inexpressible("no other runtime draws the same numbers from its seed")
        g = self.kernels.g
        return g("RandomUniformLike", g.expand(g.operand(0, FLOAT32), shape))
