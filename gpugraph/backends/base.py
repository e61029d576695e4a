"""The kernel interface that every backend implements.

Arrays have NumPy's `shape`, `strides` and `dtype`; everything else goes through the backend.
Callers have checked shapes and dtypes. Inputs may have any strides (zero and negative too) and
may be empty. No kernel writes to an input.

Images are NCHW by shape. Convolution and pooling results lie channels-last in memory, elementwise
results follow `layout.order_like`, and all others are in C order. A kernel that takes `out`
stores there and returns it; `out` overlaps no input and has the layout just described, except
that `copy` and `fill` take any. For several results, `out` is nested as they are.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends import layout
from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.layout import DType, Index, Layout, Order, Shape
from gpugraph.backends.peers import Exchange, Peers
from gpugraph.backends.precision import Precision, encoded
from gpugraph.backends.updates import Update

#: A NumPy array, a CuPy array, or the emulator's stand-in for one.
Array = Any
Pair = tuple[int, int]
Reduction = Literal["sum", "mean", "prod", "max", "min"]
T = TypeVar("T")


class Window(NamedTuple):
    """How a convolution or pooling window moves over an image; pairs are (height, width)."""

    size: Pair
    stride: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def positions(self, image: Sequence[int]) -> Pair:
        """The output's height and width for an image of the given height and width."""
        size, stride, before, after, dilation = self
        height, width = image
        down = height + before[0] + after[0] - dilation[0] * (size[0] - 1) - 1
        across = width + before[1] + after[1] - dilation[1] * (size[1] - 1) - 1
        return down // stride[0] + 1, across // stride[1] + 1


class Epilogue(NamedTuple):
    """`activation(product + bias + residual, *parameters)`, applied before a product is stored."""

    bias: Array | None = None  # one value per output channel or column
    residual: Array | None = None  # the result's shape
    activation: str | None = None  # one of formula.ACTIVATIONS; see also `products_take_gelu`
    parameters: tuple[float, ...] = ()
    #: A scale and a shift for the activation's result; only for a backend that `rescales`.
    affine: tuple[float, float] | None = None


NO_EPILOGUE = Epilogue()


class Fold(NamedTuple):
    """A batch norm to fold into the weight and bias that come before it.

    `split` reads the weight, in C order, as [groups, outer, channels per group, inner], which
    covers convolutions, transposed convolutions and dense layers. The other arrays are 1-D.
    """

    weight: Array
    split: tuple[int, int, int, int]
    bias: Array | None
    scale: Array
    offset: Array
    mean: Array
    variance: Array
    epsilon: float


def leaves(results: Any) -> list[Any]:
    """A kernel's one result, or the several in its nested sequences, less those that are None."""
    if isinstance(results, list | tuple):
        return [x for item in results for x in leaves(item)]
    return [] if results is None else [results]


class Call(NamedTuple):
    """One kernel call of a plan: `getattr(backend, kernel)(*args, out=out)`."""

    kernel: str
    args: tuple[Any, ...]
    out: Any

    @property
    def results(self) -> list[Array]:
        return leaves(self.out)


class NarrowedCall(Call):
    """A call whose result is float16 only because `compile` chose so. A finite number that is too
    large for it is an OutOfRangeError that starts with `what`, which a device may raise late."""

    what: str


class FinalCall(Call):
    """A call that overwrites what the plan has read, and so must not be made while planning. Only
    such calls follow it."""


class Backend(ABC):
    """The kernels and the memory of one device."""

    #: Whether its products take an epilogue's `affine`.
    rescales = False
    #: Whether its products take the activations "gelu" and "approximate_gelu".
    products_take_gelu = False
    #: Whether its batch norms take one more argument, which they add before their activation.
    norms_take_residuals = False
    #: Whether a plan may take more calls in order to use less memory, or to move less of it.
    has_cheap_calls = False
    #: The kernels whose first result may be stored over an operand that lies as it does.
    overwriting: frozenset[str] = frozenset()
    #: The kernels whose float32 `out` may be some channels of a larger image, if they take no
    #: residual and round no factors.
    storing_channels: frozenset[str] = frozenset()

    def __init__(self) -> None:
        #: By an array's id: its packed forms, and the weak reference whose end removes them.
        self._frozen: dict[int, tuple[dict[Hashable, Any], object]] = {}

    # Memory

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType, order: Order | None = None) -> Array: ...

    @abstractmethod
    def from_host(self, x: NDArray[Any]) -> Array:
        """A C-ordered copy of `x`, complete enough that the caller may change `x` at once."""

    @abstractmethod
    def upload(self, x: NDArray[Any], out: Array) -> None:
        """`from_host`, into a C-ordered array."""

    def from_pinned(self, x: NDArray[Any]) -> Array:
        """`from_host` for a C-ordered array in page-locked memory, which will never change."""
        return self.from_host(x)

    def from_peer(self, peer: Backend, x: Array) -> Array:
        """A new C-ordered array with the values of one that another backend has."""
        return self.from_host(peer.to_host(x))

    @abstractmethod
    def to_host(self, x: Array) -> NDArray[Any]:
        """A new C-ordered NumPy array."""

    @abstractmethod
    def share(self, foreign: Any) -> Array | None:
        """An array over the memory of a DLPack or CuPy object; None if that is elsewhere."""

    @abstractmethod
    def view(self, base: Array, where: Layout) -> Array:
        """An array over the memory of `base`, which it keeps alive."""

    def frames(self, x: Array, size: int) -> Array:
        return self.view(x, layout.framed(x, size))

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work, and raise any error that a kernel has flagged."""

    def exporting(self) -> AbstractContextManager[object]:
        """Arrays are handed to other libraries in this block. It raises what kernels will flag."""
        return nullcontext()

    def take_turn(self, last: object) -> object:
        """Order the caller's work after that of the turn `last`, which used the same memory.

        Returns the caller's own turn. The first `last` is None.
        """
        return None

    def freeze(self, x: Array, forms: dict[Hashable, Any] | None = None) -> Array:
        """Promise that `x` never changes, so that kernels may keep packed forms of it.

        Arrays that are alike in values and layout may share their `forms`.
        """
        frozen, key = self._frozen, id(x)
        if key not in frozen:
            frozen[key] = {} if forms is None else forms, weakref.ref(x, partial(frozen.pop, key))
        return x

    def is_frozen(self, x: Array) -> bool:
        return id(x) in self._frozen

    def derived(self, x: Array, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, kept as long as `x` lives if `x` is frozen. It must not refer to `x`."""
        if (entry := self._frozen.get(id(x))) is None:
            return build()
        forms = entry[0]
        if key not in forms:
            forms[key] = build()
        form: T = forms[key]
        return form

    # Views and data movement

    def reshape(self, x: Array, shape: Shape) -> Array:
        if (where := layout.reshaped(x, shape)) is not None:
            return self.view(x, where)
        return self.view(self.copy(x), layout.dense(shape, x.dtype))

    def transpose(self, x: Array, axes: Order) -> Array:
        return self.view(x, layout.transposed(x, axes))

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        return self.view(x, layout.broadcast(x, shape))

    def slice(self, x: Array, index: Index) -> Array:
        return self.view(x, layout.sliced(x, index))

    @abstractmethod
    def copy(self, x: Array, *, out: Array | None = None) -> Array:
        """The elements of `x` in `out`, which has its shape and dtype, or in a C-ordered array."""

    @abstractmethod
    def fill(self, value: Scalar, *, out: Array) -> Array: ...

    def full(self, shape: Shape, value: Scalar, dtype: DType) -> Array:
        return self.fill(value, out=self.empty(shape, dtype))

    def unslice(self, x: Array, shape: Shape, index: Index, *, out: Array | None = None) -> Array:
        """Zeros of the given shape with `x` at `index`."""
        out = self.empty(shape, x.dtype) if out is None else out
        self.copy(x, out=self.slice(self.fill(0, out=out), index))
        return out

    def concat(self, parts: Sequence[Array], axis: int, *, out: Array | None = None) -> Array:
        """The result lies in the order of the first part."""
        first = parts[0]
        if out is None:
            length = sum(part.shape[axis] for part in parts)
            shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
            out = self.empty(shape, first.dtype, layout.order_like(first.shape, [first]))
        index, start = [range(n) for n in out.shape], 0
        for part in parts:
            index[axis] = range(start, start + part.shape[axis])
            self.copy(part, out=self.slice(out, tuple(index)))
            start += part.shape[axis]
        return out

    @abstractmethod
    def gather(self, x: Array, index: Array, what: str, *, out: Array | None = None) -> Array:
        """`out[a, k, b] = x[a, index[a, k], b]`, for an int32 or int64 index.

        An index outside the axis, negative ones included, is an OutOfRangeError that starts with
        `what`. A device may raise it late, from the next `to_host` or `synchronize`.
        """

    @abstractmethod
    def scatter_add(
        self, updates: Array, index: Array, length: int, what: str, *, out: Array | None = None
    ) -> Array:
        """Zeros with `out[a, index[a, k], b] += updates[a, k, b]`; `length` is the middle axis."""

    @abstractmethod
    def merge_rows(self, ids: Array, rows: Array, length: int, *, out: Any = None) -> list[Array]:
        """The int64 `ids` and their float `rows`, with each id once, where it first is.

        Its rows are summed in order. Repeats, and ids outside [0, length), become -1 and zeros.
        """

    def put_rows(self, table: Array, ids: Array, rows: Array, *, out: Array | None = None) -> Array:
        """The matrix `table` with `rows` at the int64 `ids`, which are distinct or outside it.

        `out` may be `table` itself, and then no other row is touched.
        """
        target = table if out is table else self.copy(table, out=out)
        self._write_rows(ids, rows, target)
        return target

    @abstractmethod
    def _write_rows(self, ids: Array, rows: Array, table: Array) -> None: ...

    # Arithmetic

    def precision(self, allowed: DType) -> Precision:
        """What it offers where float16 or BFLOAT16 is allowed: full precision, unless less pays."""
        return Precision()

    def offers(self, kernel: str, x: Array, axis: int) -> bool:
        """Whether it has this kernel of norms.py for a non-empty `x`, along or from `axis`."""
        return False

    @abstractmethod
    def fused(
        self, operands: Sequence[Array | Scalar], formula: Formula, *, out: Array | None = None
    ) -> Array:
        """Evaluate a formula. `cpu/functions.py` defines what each function means."""

    def elementwise(self, function: str, arity: int) -> Callable[..., Array]:
        """A callable for one function of positional operands. Callers keep it."""
        return self.chained(Formula.single(function, arity))

    def chained(self, formula: Formula) -> Callable[..., Array]:
        """The same for a whole formula."""
        return lambda *operands: self.fused(operands, formula)

    @abstractmethod
    def reduce(self, x: Array, how: Reduction, axes: Shape, *, out: Array | None = None) -> Array:
        """Reduce the sorted `axes` to length 1, keeping the dtype. NaN propagates."""

    @abstractmethod
    def argmax(self, x: Array, smallest: bool, *, out: Array | None = None) -> Array:
        """The int64 position of the first extreme (or NaN) on the last axis, kept at length 1."""

    @abstractmethod
    def region_argmax(
        self, pixels: Array, windows: Array, width: int, *, out: Array | None = None
    ) -> Array:
        """For each window and channel, the int64 pixel with the first maximum (or NaN), or -1.

        `pixels` is [pixel, channel], for images of this width. Each row of the int64 `windows`
        holds a first pixel and the numbers of rows and columns, which must stay within `pixels`.
        """

    @abstractmethod
    def region_product(
        self,
        a: Array,
        b: Array,
        c: Array,
        spans: Array,
        wanted: int,
        shape: Shape,
        *,
        out: Array | None = None,
    ) -> Array:
        """Factor number `wanted`, of `shape`, as the sum of products of the three others.

        The factors are bins [region, down, across, depth], pixels [image, row, column, channel],
        and weights [region, down, row] and [region, across, column]. With more channels than
        depth, they are [depth, down, across], and each bin has its own.

        The int64 `spans` [region, 3 + down + across, 2] hold ranges, each a first and an end: the
        region's one image, in ascending order; its rows; its columns; the rows of each bin down;
        and the columns of each bin across. Only pixels within a bin's ranges count for it.
        """

    @abstractmethod
    def argsort(self, x: Array, descending: bool, *, out: Array | None = None) -> Array:
        """The int64 order of the last axis. Ties keep their order; NaN counts as the largest."""

    @abstractmethod
    def uniform(self, shape: Shape, seed: int, stream: int, *, out: Array | None = None) -> Array:
        """Float32 numbers in [0, 1), the same on every backend; `seed` and `stream` are uint64."""

    def draw(self, key: Array, shape: Shape, *, out: Array | None = None) -> Array:
        """`uniform` for a plan. The dense int64 `key` holds the bits of the seed and the stream."""
        return self.uniform(shape, *self.to_host(key).view(np.uint64).tolist(), out=out)

    @abstractmethod
    def matmul(
        self, a: Array, b: Array, epilogue: Epilogue = NO_EPILOGUE, *, out: Array | None = None
    ) -> Array:
        """[m, k] by [k, n], or [batch, m, k] by [batch, k, n], of floats."""

    def offers_attention(
        self, scores: Shape, depth: int, width: int, dtype: DType, factors: DType
    ) -> bool:
        """Whether its plans gain by `attention`, for scores of [batch, heads, rows, keys].

        `depth` is that of a query and `width` that of a value. The plan's other products round
        their operands to `factors`.
        """
        return False

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None,
        scale: float,
        floor: float,
        *,
        out: Array | None = None,
    ) -> Array:
        """`softmax(scale * q @ k.T + mask) @ v`, with the `floor` of `Norms.softmax`.

        The operands are [batch, heads, rows or keys, depth or width], and none is empty. The mask
        has the shape of the scores, often by broadcasting. The result lies in `HEADS_INSIDE` order.
        """
        shape = (*q.shape[:3], v.shape[3])
        out = self.empty(shape, q.dtype, layout.HEADS_INSIDE) if out is None else out
        q, k, v = (self.reshape(x, (shape[0] * shape[1], *x.shape[2:])) for x in (q, k, v))
        scores = self.elementwise("multiply", 2)(
            self.matmul(q, self.transpose(k, (0, 2, 1))), scale
        )
        if mask is not None:
            scores = self.elementwise("add", 2)(scores, self.reshape(mask, scores.shape))
        weights = cast(Any, self).softmax(scores, floor, False)
        return self.copy(self.reshape(self.matmul(weights, v), shape), out=out)

    @abstractmethod
    def conv2d(
        self,
        x: Array,
        weight: Array,
        window: Window,
        groups: int,
        epilogue: Epilogue = NO_EPILOGUE,
        *,
        out: Array | None = None,
    ) -> Array:
        """The weight is [out channels, in channels / groups, height, width]."""

    def overwrites_residual(self, window: Window, inputs: int) -> bool:
        """Whether `conv2d` from so many channels, in one group, can take its residual as `out`."""
        return False

    def chains_through(self, shape: Shape, reach: int) -> bool:
        """Whether `conv2d_chain` gains by never storing a whole float32 image of this shape.

        The next stage's window spans `reach` of its rows.
        """
        return False

    def conv2d_chain(
        self, x: Array, stages: Sequence[Sequence[Any]], *, out: Array | None = None
    ) -> Array:
        """A depthwise convolution with a 1x1 one before it, after it, or both.

        A stage is the arguments of `conv2d` that follow the image. Only the last has a residual.
        """
        for stage in stages[:-1]:
            x = self.conv2d(x, *stage)
        return self.conv2d(x, *stages[-1], out=out)

    @abstractmethod
    def conv2d_data_grad(
        self,
        dy: Array,
        weight: Array,
        window: Window,
        groups: int,
        image: Pair,
        *,
        out: Array | None = None,
    ) -> Array:
        """The gradient of `conv2d` for an input of size `image`: a transposed convolution."""

    @abstractmethod
    def conv2d_weight_grad(
        self, x: Array, dy: Array, window: Window, groups: int, *, out: Array | None = None
    ) -> Array:
        """The gradient of `conv2d` for its weight, in any dense order; `out` is channels-last."""

    @abstractmethod
    def max_pool(self, x: Array, window: Window, *, out: Array | None = None) -> Array:
        """Padding counts as minus infinity. Pooling windows are never dilated."""

    @abstractmethod
    def max_pool_pick(
        self, x: Array, values: Array, window: Window, *, out: Array | None = None
    ) -> Array:
        """For each window, the element of `values` where `x` has its first maximum (or NaN)."""

    @abstractmethod
    def max_pool_grad(
        self, x: Array, dy: Array, window: Window, *, out: Array | None = None
    ) -> Array:
        """The transpose of `max_pool_pick` in `values`."""

    @abstractmethod
    def avg_pool(
        self, x: Array, window: Window, exclusive: bool, *, out: Array | None = None
    ) -> Array:
        """Divide by the window's size or, if `exclusive`, by its part inside the image."""

    @abstractmethod
    def avg_pool_grad(
        self, dy: Array, window: Window, exclusive: bool, image: Pair, *, out: Array | None = None
    ) -> Array: ...

    @abstractmethod
    def fold_batch_norms(self, folds: Sequence[Fold]) -> list[tuple[Array, Array]]:
        """A new weight and bias for each fold. The factors are computed in float64."""

    # Many arrays at once

    def update_all(
        self, jobs: Sequence[Sequence[Array | Scalar]], update: Update, *, out: Any = None
    ) -> list[Sequence[Array]]:
        """The results of `update` for each list of operands, in any dense order.

        The jobs agree in their dtypes, and in which operands are scalars. A job's arrays have one
        shape, or one element and no more axes. Its first operand has that shape, as do the
        results, which are floats. A job's arrays in `out` lie alike, and may be its operands.
        """
        if out is None:
            return [update.in_stages(self.fused, job) for job in jobs]
        for job, arrays in zip(jobs, out, strict=True):
            for x, array in zip(update.in_stages(self.fused, job), arrays, strict=True):
                self.copy(x, out=array)
        return list(out)

    def sums_of_squares(self, arrays: Sequence[Array], *, out: Array | None = None) -> Array:
        """One number for each of some float arrays of one dtype; float32 ones for float16."""
        square, widen = self.elementwise("multiply", 2), self.elementwise("to_float32", 1)
        sums = []
        for x in arrays:
            wide = widen(x) if x.dtype == np.float16 else x
            total = self.reduce(square(wide, wide), "sum", tuple(range(len(x.shape))))
            sums.append(self.reshape(total, (1,)))
        return self.concat(sums, 0, out=out)

    def exchange(self, peers: Peers) -> Exchange:
        """How this backend's arrays travel between processes. All ranks ask at the same step."""
        return peers

    def collective(
        self, arrays: Sequence[Array | None], results: Sequence[Any], step: Any, *, out: Any = None
    ) -> list[Array]:
        """What `step(self, arrays)` gets from the other ranks: arrays that are like `results`."""
        found: list[Array] = step(self, arrays)
        return [self.copy(x, out=y) for x, y in zip(found, out, strict=True)] if out else found

    # Replay

    def plan(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A callable that makes these calls in order, on the same arrays, as cheaply as it can.

        The calls, final ones aside, may be run while planning: their inputs hold valid data.
        Arguments that are not frozen change between replays.
        """
        steps = [partial(getattr(self, c.kernel), *c.args, out=c.out) for c in calls]

        def replay() -> None:
            for step in steps:
                step()

        return replay


def zero_dimensional(value: Scalar, dtype: DType) -> NDArray[Any]:
    """A scalar operand in a step's dtype, by C's rules: floats truncate and integers wrap."""
    return encoded(np.asarray(value), dtype)
