"""The tiles of tensor_gemm.cuh, ranked by a model of their time.

The model is worked out from an H100's published rates, and has not been fitted to timings. Times
are in nanoseconds.
"""

from __future__ import annotations

from typing import NamedTuple

from gpugraph.backends.cuda.launch.geometry import ceil_div
from gpugraph.backends.cuda.products import tiling
from gpugraph.backends.cuda.products.problems import Product
from gpugraph.backends.cuda.products.tiling import Choice, TensorTile
from gpugraph.backends.layout import DType

FIRST_CAPABILITY = 80

#: Those for each size of copy, in bytes. Smaller copies need more indices in registers.
TILES = {
    16: (
        TensorTile(256, 128, 128, 64, 64, 3, 1),
        TensorTile(128, 128, 64, 64, 64, 4, 2),
        TensorTile(128, 64, 64, 64, 32, 4, 3),
        TensorTile(64, 64, 128, 32, 32, 4, 3),
        TensorTile(128, 32, 64, 32, 32, 3, 4),
        TensorTile(32, 64, 128, 16, 32, 4, 4),
    ),
    8: (TensorTile(128, 64, 64, 64, 32, 4, 2), TensorTile(64, 64, 64, 32, 32, 3, 2)),
    4: (TensorTile(64, 64, 64, 32, 32, 3, 2),),
    2: (TensorTile(64, 64, 64, 32, 32, 3, 2),),
}

#: Per multiprocessor and nanosecond: sums that advance by a byte of depth, and bytes through
#: shared memory, from the second-level cache and to global memory.
_MULTIPLIED, _SHARED, _LOADED, _STORED = 4400, 220, 48, 22
_LATENCY = 600
#: What one more kernel is taken to add to a graph, beside its work.
_LAUNCH = 2000


class Card(NamedTuple):
    capability: int
    processors: int

    @property
    def shared_bytes(self) -> int:
        """The most that a block may have. Unknown generations get the least of any since sm_80."""
        return {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.capability, 99) * 1024


def copy_bytes(product: Product) -> int:
    return min(min(product.a.width, product.b.width) * product.dtype.itemsize, 16)


def fits(tile: TensorTile, kind: str, dtype: DType, narrow_index: bool, card: Card) -> bool:
    """In shared memory and in registers, which wide indices, phases and TF32 crowd."""
    if not narrow_index:
        most_sums = 64 * 64
    elif kind == "StridedDataGrad":
        most_sums = 128 * 64
    else:
        most_sums = 128 * 128 if dtype.itemsize == 4 else 256 * 128
    return tile.m * tile.n <= most_sums and tile.shared_bytes <= card.shared_bytes


def _time(tile: TensorTile, blocks: int, steps: int, card: Card) -> float:
    """A multiprocessor is bound by its busiest unit, or by latency that its blocks fail to hide."""
    loaded = tile.m + tile.n
    read = tile.threads // 32 * (tile.warp_m + tile.warp_n)
    step = tile.bytes * max(
        tile.m * tile.n / _MULTIPLIED, (loaded + read) / _SHARED, loaded / _LOADED
    )
    store = tile.m * tile.n * 2 / _STORED
    each = ceil_div(blocks, card.processors)
    resident = min(tile.resident, card.shared_bytes // tile.shared_bytes)
    alone = 2 * _LATENCY + steps * max(step, _LATENCY / (tile.stages - 1)) + store
    busy, waiting = each * (steps * step + store), ceil_div(each, resident) * alone
    return max(busy, waiting) + min(busy, waiting) / 4


def _time_to_add(product: Product, splits: int) -> float:
    launch = 0 if product.summed_by_reader and tiling.reader_can_add(splits) else _LAUNCH
    return tiling.time_to_add(splits, product.batches * product.m * product.n, launch)


def ranked(product: Product, narrow_index: bool, card: Card) -> list[Choice]:
    """From the fastest to the slowest."""
    batches, m, n, k = product.batches, product.m, product.n, product.k
    times = {}
    for tile in TILES[copy_bytes(product)]:
        if not fits(tile, product.kind, product.dtype, narrow_index, card):
            continue
        tiles = max(batches * ceil_div(m, tile.m) * ceil_div(n, tile.n), 1)
        step = tile.depth(product.dtype)
        for depth, splits in tiling.ways_to_split(k, step, tiles, card.processors):
            time = _time(tile, tiles * splits, depth // step, card)
            times[Choice(tile, splits)] = time + _time_to_add(product, splits)
    return sorted(times, key=times.__getitem__)
