"""When and how a grouped convolution runs on thin_gemm.cuh.

The limits come from counting instructions and cache lines, and have not been fitted to timings.
"""

from __future__ import annotations

from typing import cast

from gpugraph.backends.cuda.launch.geometry import ceil_div
from gpugraph.backends.cuda.products.problems import Product
from gpugraph.backends.cuda.products.tiling import Choice, ThinTile

#: For results that are images, and for weights. Twelve columns are three taps of four channels.
IMAGE_TILE, WEIGHT_TILE = ThinTile(128, 4, 4, 8), ThinTile(4, 12, 2, 4)

#: The channels of a group up to which it enters a contest, and up to which it beats tensor cores.
_WIDEST, _WIDEST_BESIDE_TENSOR_CORES = 48, 8
#: The narrowest tile of gemm.cuh, and the share of it that a group must fill to be faster there.
_NARROWEST_TILE, _BREAK_EVEN = 32, 2 / 3
#: Nothing hides the latency of its loads on an idle GPU, so that suits only sums this shallow.
_SHALLOW = 72
#: A split must be this deep to be worth storing.
_LEAST_DEPTH = 32


def _groups(product: Product) -> int:
    return cast(int, product.fixed.get("groups", 1))


def _width(product: Product) -> int:
    """The side of a group's result that counts channels."""
    return product.m if product.kind == "WeightGrad" else product.n


def tile_for(kind: str) -> ThinTile:
    return WEIGHT_TILE if kind == "WeightGrad" else IMAGE_TILE


def blocks(tile: ThinTile, product: Product, splits: int) -> int:
    """As its `Share` numbers them."""
    groups, lanes = _groups(product), tile.threads * tile.own_m // tile.m
    across = groups * ceil_div(product.n, tile.n)
    down = product.batches // groups * splits * ceil_div(product.m, tile.m)
    if tile.m == tile.own_m:
        return ceil_div(across * down, lanes)
    return ceil_div(across, lanes) * down


def choices(product: Product, processors: int) -> list[Choice]:
    """Its one choice, if it may serve."""
    if _groups(product) == 1 or _width(product) > _WIDEST or product.dtype.itemsize > 4:
        return []
    if product.kind != "WeightGrad":
        return [Choice(IMAGE_TILE, 1)]
    tile = WEIGHT_TILE
    each = product.batches * ceil_div(product.m, tile.m) * ceil_div(product.n, tile.n)
    filling = processors * tile.resident * tile.threads // max(each, 1)
    return [Choice(tile, max(min(filling, product.k // _LEAST_DEPTH), 1))]


def is_favourite(product: Product, tensor_cores: bool, processors: int) -> bool:
    """Whether its choice is likely to beat the tiles of the engine that would run otherwise."""
    width = _width(product)
    is_deep = product.kind != "WeightGrad" and product.k > _SHALLOW
    if is_deep and blocks(IMAGE_TILE, product, 1) < processors:
        return False
    if tensor_cores:
        return width <= _WIDEST_BESIDE_TENSOR_CORES
    return width < _BREAK_EVEN * ceil_div(width, _NARROWEST_TILE) * _NARROWEST_TILE
