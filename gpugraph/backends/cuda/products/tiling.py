"""The tiles of a product, and the choice among those of gemm.cuh by a model of their time.

The model was fitted to timings of every tile on the layers of ResNet-50 and MobileNetV2, forward
and backward at batches of 1, 8 and 64, on an H200. Times are in nanoseconds.
"""

from __future__ import annotations

from typing import NamedTuple

from gpugraph.backends.cuda.launch.geometry import FLOAT32, ceil_div
from gpugraph.backends.layout import DType


class Tile(NamedTuple):
    """The settings of gemm.cuh."""

    m: int
    n: int
    k: int
    own_m: int
    own_n: int
    resident: int  # blocks per multiprocessor that the registers must leave room for

    @property
    def threads(self) -> int:
        return self.m // self.own_m * (self.n // self.own_n)

    def depth(self, dtype: DType) -> int:
        return self.k


class TensorTile(NamedTuple):
    """The settings of tensor_gemm.cuh."""

    m: int
    n: int
    bytes: int  # of depth
    warp_m: int
    warp_n: int
    stages: int
    resident: int

    @property
    def threads(self) -> int:
        return self.m // self.warp_m * (self.n // self.warp_n) * 32

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * (self.m + self.n) * self.bytes, self.m * self.n * 4)

    def depth(self, dtype: DType) -> int:
        return self.bytes // dtype.itemsize


class ThinTile(NamedTuple):
    """The settings of thin_gemm.cuh."""

    m: int
    n: int
    k: int
    own_m: int
    threads: int = 128
    resident: int = 3

    def depth(self, dtype: DType) -> int:
        return self.k


class PlainTile(NamedTuple):
    """The settings of plain_gemm.cuh."""

    m: int = 8
    n: int = 16
    threads: int = 128
    resident: int = 1

    def depth(self, dtype: DType) -> int:
        return 1


AnyTile = Tile | TensorTile | ThinTile | PlainTile


class Cost(NamedTuple):
    per_depth: float  # for one block on a busy multiprocessor
    stall: float  # the latency that a set of resident blocks fails to hide, in blocks


class Choice(NamedTuple):
    tile: AnyTile
    splits: int


TILES = {
    Tile(128, 64, 16, 8, 8, 3): Cost(41.6, 0.46),
    Tile(64, 128, 16, 8, 8, 3): Cost(42.0, 0.44),
    Tile(64, 64, 16, 8, 4, 4): Cost(23.5, 0.52),
    Tile(128, 32, 16, 8, 4, 4): Cost(24.5, 0.47),
    Tile(32, 32, 32, 4, 4, 8): Cost(7.2, 2.1),
}
PLAIN_TILE = PlainTile()
#: For float64, and for float16 without tensor cores.
GENERAL_TILE = Tile(64, 64, 16, 4, 4, 1)
_GENERAL = {GENERAL_TILE: Cost(50, 0.1)}

#: Up to this many splits are added by one thread each, and more by a reduction.
FEW_SPLITS = 32
#: Starting and finishing a block takes as long as this much depth.
_OVERHEAD_DEPTH = 15
_SUM_START, _SUM_PER_ELEMENT, _SUM_PER_SPLIT = 850, 0.00042, 118


def split(k: int, step: int, wanted: int) -> tuple[int, int]:
    """The depth of each part, in whole steps, and their number: at most that wanted."""
    depth = max(ceil_div(k, wanted * step), 1) * step
    return depth, max(ceil_div(k, depth), 1)


def ways_to_split(k: int, step: int, tiles: int, processors: int) -> list[tuple[int, int]]:
    """Splitting pays where it fills the multiprocessors evenly."""
    options = {1, *(processors * halves // 2 // tiles for halves in (1, 2, 4, 6, 8, 12, 16))}
    if processors < tiles < 6 * processors:
        options |= {2, 3}
    return [split(k, step, wanted) for wanted in sorted(options - {0})]


def reader_can_add(splits: int) -> bool:
    return 1 < splits <= FEW_SPLITS


def time_to_add(splits: int, size: int, launch: float = _SUM_START) -> float:
    if splits == 1:
        return 0
    return launch + _SUM_PER_SPLIT * min(splits, FEW_SPLITS) + _SUM_PER_ELEMENT * splits * size


def ranked(dtype: DType, batches: int, m: int, n: int, k: int, processors: int) -> list[Choice]:
    """The choices of gemm.cuh, from the fastest to the slowest."""
    times = {}
    for tile, cost in (TILES if dtype == FLOAT32 else _GENERAL).items():
        tiles = max(batches * ceil_div(m, tile.m) * ceil_div(n, tile.n), 1)
        for depth, splits in ways_to_split(k, tile.k, tiles, processors):
            blocks = ceil_div(tiles * splits, processors)
            load = blocks + cost.stall * ceil_div(blocks, tile.resident)
            time = (depth + _OVERHEAD_DEPTH) * cost.per_depth * load
            times[Choice(tile, splits)] = time + time_to_add(splits, batches * m * n)
    return sorted(times, key=times.__getitem__)


def choose(dtype: DType, batches: int, m: int, n: int, k: int, processors: int) -> Choice:
    return ranked(dtype, batches, m, n, k, processors)[0]
