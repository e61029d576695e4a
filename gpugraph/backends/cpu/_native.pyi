"""The compiled kernels of native/. Unless said otherwise, arrays are float32 and not empty.

Images are NCHW by shape with adjacent channels. An epilogue's bias is dense, and its residual has
the result's strides. Weights are [groups, outputs per group, height, width, inputs per group].
"""

import enum
from collections.abc import Callable, Sequence

from gpugraph.backends.base import Array, Epilogue, Window
from gpugraph.backends.formula import Scalar
from gpugraph.backends.layout import DType, Order, Shape
from gpugraph.backends.norms import Norm

INTERFACE: int
MAX_RANK: int
MAX_OPERANDS: int
MAX_DEPTH: int
FUNCTIONS: list[str]
INTEGER_FUNCTIONS: list[str]
FLOAT64_FUNCTIONS: list[str]

def levels() -> list[str]:
    """The SIMD levels that this processor runs, the widest first."""

def has_bfloat16() -> bool:
    """Whether the build and the processor have AVX-512 BF16."""

def cache_floats() -> int:
    """The size of a core's second-level cache."""

def has_tiles(tile: int, height: int, width: int, /) -> bool:
    """Whether Winograd's tiles of so many outputs a side serve a window of this size."""

def tile_elements(tile: int, height: int, width: int, /) -> int:
    """The products in such a tile. A tile of 1 is the direct sum."""

def tile_count(outputs: int, tile: int, dilation: int, /) -> int:
    """How many tiles cover an axis."""

def reserved_memory() -> int:
    """The bytes that are mapped for large arrays, in use or not."""

def trim_memory() -> None:
    """Return the pages that no array uses to the system."""

def set_thread_count(count: int, /) -> None: ...
def empty(shape: Shape, dtype: DType, order: Order, /) -> Array:
    """A dense array, on a cache line if it is large. An empty order is C order."""

def takes(*arrays: Array | None) -> bool:
    """Whether each is None, or float32, aligned and not empty."""

def are_dense(*arrays: Array) -> bool:
    """Whether each is float32, aligned and in C order."""

class Pooling(enum.Enum):
    MAX = 0
    AVERAGE = 1
    EXCLUSIVE_AVERAGE = 2

class Type(enum.Enum):
    FLOAT32 = 0
    INT32 = 1
    INT64 = 2
    FLOAT64 = 3
    BOOL = 4

class Program:
    """A formula. A step has the type that it computes in. Its first values are the `sources`, each
    with its position among a call's operands, its type, and whether it is a scalar."""

    def __init__(
        self,
        steps: Sequence[tuple[str, Type, Sequence[int]]],
        sources: Sequence[tuple[int, Type, bool]],
        result: Type,
        /,
    ) -> None: ...

class Queue:
    """Runs each call at once or, if it records, at every `replay`."""

    def __init__(self, level: str, records: bool, /) -> None: ...
    @property
    def lanes(self) -> int: ...
    def copy(self, x: Array, out: Array, /) -> None:
        """For any dtype and strides."""

    def pack(self, weights: Array, packed: Array, /) -> None:
        """`packed` has a row for each group, with room for whole vectors of outputs."""

    def conv(self, x: Array, packed: Array, w: Window, e: Epilogue, out: Array, /) -> None:
        """The shape of `out` takes the place of the window's trailing padding."""

    def conv_dots(self, x: Array, weights: Array, w: Window, e: Epilogue, out: Array, /) -> None:
        """The same for one group of at most a vector of outputs. Its weights are C-ordered."""

    def winograd_pack(self, weights: Array, tile: int, packed: Array, /) -> None: ...
    def winograd(
        self,
        x: Array,
        packed: Array,
        tile: int,
        weights: Array,
        w: Window,
        e: Epilogue,
        out: Array,
        /,
    ) -> None: ...
    def depthwise(self, x: Array, taps: Array, w: Window, e: Epilogue, out: Array, /) -> None:
        """`taps` is [turns, height, width, channels], for groups of `turns` channels.

        In turn t, the input i of a group adds to its output (i + t + 1) % turns.
        """

    def depthwise_grad(self, x: Array, dy: Array, w: Window, out: Array, /) -> None: ...
    def weight_grad(
        self, x: Array, dy: Array, w: Window, groups: int, tile: int, out: Array, /
    ) -> None:
        """`out` is [outputs, height, width, inputs]. A `tile` other than 0 is Winograd's."""

    def pool_grad(self, x: Array, dy: Array, w: Window, how: Pooling, out: Array, /) -> None:
        """Only max pooling reads `x`."""

    def conv_pairs(self, x: Array, packed: Array, w: Window, e: Epilogue, out: Array, /) -> None:
        """`conv` for one group, rounding `x` to bfloat16. Each weight is a pair of those."""

    def gather(self, x: Array, index: Array, what: str, out: Array, /) -> None:
        """For any dtype. The last axis is adjacent, here and in `scatter_add`."""

    def gather_joined(
        self, tables: tuple[Array, ...], index: Array, what: str, out: Array, /
    ) -> None:
        """Rows of matrices of any one dtype, numbered through them all. `index` has one row."""

    def scatter_add(self, updates: Array, index: Array, what: str, out: Array, /) -> None: ...
    def merge_rows(self, ids: Array, rows: Array, n: int, kept: Array, sums: Array, /) -> None: ...
    def put_rows(self, ids: Array, rows: Array, table: Array, /) -> None: ...
    def uniform(self, seed: int, stream: int, out: Array, /) -> None: ...
    def draw(self, key: Array, out: Array, /) -> None:
        """`uniform`, reading the seed and the stream from one int64 row when it runs."""

    def extreme(self, x: Array, largest: bool, out: Array, /) -> None:
        """Over the same axes as `sum`."""

    def argmax(self, x: Array, smallest: bool, out: Array, /) -> None:
        """Along the middle one of three dense axes."""

    def region_argmax(self, pixels: Array, windows: Array, width: int, out: Array, /) -> None: ...
    def pool_pick(self, x: Array, values: Array, window: Window, out: Array, /) -> None: ...
    def largest(self, rows: Array, count: int, out: Array, /) -> None: ...
    def running(self, x: Array, least: bool, out: Array, /) -> None:
        """Sums or minima along the middle one of three dense axes."""

    def region_product(self, factors: tuple[Array, ...], spans: Array, wanted: int, /) -> None:
        """Writes the wanted one of the four factors."""

    def path_sums(
        self, scores: Array, moves: Array, lengths: Array, totals: Array, alphas: Array, /
    ) -> None:
        """This and the next three are those of backends/trellis.py, on arrays in C order."""

    def path_sums_grad(
        self,
        scores: Array,
        moves: Array,
        lengths: Array,
        alphas: Array,
        dy: Array,
        dscores: Array,
        /,
        dmoves: Array | None = None,
    ) -> None: ...
    def best_path(self, scores: Array, moves: Array, lengths: Array, out: Array, /) -> None: ...
    def edit_distance(
        self, hyps: Array, refs: Array, hyps_lengths: Array, refs_lengths: Array, out: Array, /
    ) -> None: ...
    def side_by_side(self, queues: tuple[Queue, ...], /) -> None:
        """Replay each queue on one thread. They must write to different memory."""

    def matmul(
        self, a: Array, b: Array, packed: Array | None, e: Epilogue, out: Array | None, /
    ) -> Array | None:
        """For any strides; None unless it `takes` the arrays.

        `packed` spares it packing `b`, and may have one row for the whole batch.
        """

    def pool(self, x: Array, w: Window, how: Pooling, out: Array, /) -> None: ...
    def sum(self, x: Array, divisor: float, out: Array, /) -> None:
        """Over axes 0 and 2 of a C-ordered array with four axes."""

    # The norms take C-ordered arrays: [outer, channels, inner], or rows of `length` elements.
    # Given `dy`, a kernel finds gradients.
    def batch_norm(
        self, x: Array, norm: Norm, residual: Array | None, inner: int, out: Array, /
    ) -> None: ...
    def batch_norm_training(
        self,
        x: Array,
        norm: Norm,
        residual: Array | None,
        inner: int,
        momentum: float,
        out: Array,
        statistics: tuple[Array, ...],
        /,
    ) -> None: ...
    def batch_norm_grad(
        self,
        x: Array,
        dy: Array,
        norm: Norm,
        inner: int,
        of_batch: bool,
        dx: Array,
        dscale: Array | None,
        dbias: Array | None,
        /,
    ) -> None: ...
    def softmax(
        self, x: Array, dy: Array | None, length: int, floor: float, log: bool, out: Array, /
    ) -> None: ...
    def layer_norm(
        self,
        x: Array,
        scale: Array | None,
        bias: Array | None,
        length: int,
        epsilon: float,
        out: Array,
        /,
    ) -> None: ...
    def layer_norm_grad(
        self,
        x: Array,
        dy: Array,
        scale: Array | None,
        length: int,
        epsilon: float,
        dx: Array,
        dscale: Array | None,
        dbias: Array | None,
        /,
    ) -> None: ...
    def cross_entropy(
        self,
        x: Array,
        label: Array,
        dy: Array | None,
        length: int,
        ignore_index: int,
        what: str,
        statistics: Array,
        out: Array,
        /,
    ) -> None: ...
    def fused(
        self, program: Program, operands: tuple[Array | Scalar, ...], out: Array | None, /
    ) -> Array | None:
        """None if the program does not take these operands."""

    def update(
        self,
        program: Program,
        jobs: list[Sequence[Array | Scalar]],
        literals: tuple[Scalar, ...],
        results: tuple[int, ...],
        /,
        outs: list[list[Array]] | None = None,
    ) -> list[list[Array] | None]:
        """Likewise for each job, giving several float values in one pass. An array in `outs` may
        be one of its job's operands. It records all the jobs, or none."""

    def eager(
        self, translate: Callable[[str], Program | None], fallback: Callable[..., Array], /
    ) -> Callable[..., Array]:
        """A function that runs the program for the kinds of its operands, or else `fallback`."""

    def replay(self) -> None: ...
    def __len__(self) -> int: ...
