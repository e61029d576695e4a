"""The choice of a tile and a number of splits for a product, by a model of its time."""

from __future__ import annotations

from typing import NamedTuple

from gpugraph.backends.cuda.geometry import FLOAT32, ceil_div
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


class Choice(NamedTuple):
    tile: Tile
    splits: int


#: Each tile with the share of the peak rate that it reaches.
TILES = {
    Tile(128, 128, 8, 8, 8, 2): 0.7,
    Tile(128, 64, 16, 8, 8, 3): 0.65,
    Tile(64, 64, 16, 8, 4, 4): 0.55,
    Tile(32, 32, 16, 4, 4, 8): 0.35,
}
#: For float16 and float64.
GENERAL_TILE = Tile(64, 64, 16, 4, 4, 1)


def _time(choice: Choice, batches: int, m: int, n: int, k: int, processors: int) -> float:
    tile, splits = choice
    blocks = ceil_div(batches * ceil_div(m, tile.m) * ceil_div(n, tile.n) * splits, processors)
    depth = ceil_div(k, splits * tile.k) * tile.k + 24
    busy = max(blocks, 256 / tile.threads) * tile.m * tile.n * depth / 128 / TILES.get(tile, 0.5)
    return busy + (splits > 1) * (4000 + splits * batches * m * n / 200)


def choose(dtype: DType, batches: int, m: int, n: int, k: int, processors: int) -> Choice:
    tiles = list(TILES) if dtype == FLOAT32 else [GENERAL_TILE]
    choices = [
        Choice(tile, splits)
        for tile in tiles
        for splits in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
        if splits == 1 or k // splits >= 32
    ]
    return min(choices, key=lambda choice: _time(choice, batches, m, n, k, processors))
