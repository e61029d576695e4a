"""Launching the tiled product of gemm.cuh, and its plainest use: matmul."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from gpugraph.backends.base import Array, Epilogue
from gpugraph.backends.cuda import epilogue as epilogues
from gpugraph.backends.cuda import tiling
from gpugraph.backends.cuda.geometry import (
    INT32,
    aligned,
    ceil_div,
    index_type,
    packs_along,
    placed,
    require_int,
    steps,
    wide,
)
from gpugraph.backends.cuda.kernel import THREADS, Launch, kernel
from gpugraph.backends.cuda.launcher import Launcher
from gpugraph.backends.cuda.signature import Fixed, Setting
from gpugraph.backends.layout import Layout, Order, dense, transposed


class Access(NamedTuple):
    """How an operand is loaded: along the depth or across lines, and in packs of 4 or singly."""

    along_k: bool
    packed: bool


class Product(NamedTuple):
    """`batches` products of [m, k] by [k, n], as one file of `cuda/` finds their elements."""

    family: str
    batches: int
    m: int
    n: int
    k: int
    a: Access
    b: Access
    columns: int  # the length of the bias
    extents: tuple[Layout | int, ...]  # what an Index must reach, beside the output
    settings: Mapping[str, Setting]
    fixed: Mapping[str, Fixed]


class Plan(NamedTuple):
    multiply: Launch
    splits: int = 1
    finish: Launch | None = None


def _resident(product: Product, tile: tiling.Tile) -> int:
    """Variants that keep more indices would spill at the tile's usual share of registers."""
    if not product.a.packed:
        return 1
    if not product.b.packed or product.settings.get("STRIDED"):
        return max(tile.resident * 3 // 4, 1)
    return tile.resident


def plan(product: Product, out: Layout, activation: str, processors: int) -> Plan:
    m, n, k = product.m, product.n, product.k
    require_int(product.family, "each side of the product", m, n, k)
    tile, splits = tiling.choose(out.dtype, product.batches, m, n, k, processors)
    split_depth = max(ceil_div(k, splits * tile.k), 1) * tile.k
    splits = max(ceil_div(k, split_depth), 1)
    out_size = math.prod(out.shape)
    index = index_type(*product.extents, out_size * splits)
    out_width = 4 if n % 4 == 0 and aligned(out, 4) else 1
    row_tiles, column_tiles = ceil_div(m, tile.m), ceil_div(n, tile.n)
    multiply = Launch(
        kernel(
            product.family,
            tile.threads,
            Index=index,
            TILE_M=tile.m,
            TILE_N=tile.n,
            TILE_K=tile.k,
            OWN_M=tile.own_m,
            OWN_N=tile.own_n,
            RESIDENT=_resident(product, tile) if index == INT32 else 1,
            A_ALONG_K=product.a.along_k,
            A_WIDTH=4 if product.a.packed else 1,
            B_ALONG_K=product.b.along_k,
            B_WIDTH=4 if product.b.packed else 1,
            OUT_WIDTH=out_width,
            **epilogues.settings(out.dtype, activation if splits == 1 else epilogues.NO_ACTIVATION),
            **product.settings,
        ),
        product.batches * splits * row_tiles * column_tiles,
        {
            "m": m,
            "n": n,
            "k": k,
            "split_depth": split_depth,
            "out_size": out_size,
            "column_tiles": column_tiles,
            "row_tiles": row_tiles,
            "splits": splits,
            **product.fixed,
        },
    )
    if splits == 1:
        return Plan(multiply)
    settings = epilogues.settings(out.dtype, activation)
    finish = kernel("split_sum", THREADS // 2, Index=index, WIDTH=out_width, **settings).over(
        out_size // out_width, splits=splits, out_size=out_size, columns=product.columns
    )
    return Plan(multiply, splits, finish)


def _does_nothing(epilogue: Epilogue) -> bool:
    return all(part is None for part in (epilogue.bias, epilogue.residual, epilogue.activation))


def run(
    gpu: Launcher,
    plan: Plan,
    a: Array,
    b: Array,
    epilogue: Epilogue,
    out: Array,
    order: Order | None,
) -> Array:
    bias, residual, parameters = epilogues.arguments(gpu, epilogue, order)
    if plan.finish is None:
        gpu.run(plan.multiply, [a, b, bias, residual, None, out], parameters)
    else:
        partials = gpu.empty((plan.splits, *out.shape), wide(out.dtype))
        gpu.run(plan.multiply, [a, b, None, None, partials, None], parameters)
        if plan.splits > tiling.FEW_SPLITS and _does_nothing(epilogue):
            gpu.reduce(partials, "sum", (0,), out=gpu.view(out, dense((1, *out.shape), out.dtype)))
        else:
            gpu.run(plan.finish, [bias, residual, partials, out], parameters)
    return out


def _access(x: Layout) -> Access:
    _, line, depth = steps(x)
    along_k = line == 0 or 0 < abs(depth) <= abs(line)
    return Access(along_k, packs_along(x, 2 if along_k else 1))


def of_matrices(a: Layout, b: Layout) -> Product:
    """Both operands are [batch, line, depth]."""
    (batches, m, k), n = a.shape, b.shape[1]
    fixed = {"a_strides": steps(a), "b_strides": steps(b)}
    return Product("matmul", batches, m, n, k, _access(a), _access(b), n, (a, b), {}, fixed)


def _plan_matmul(a: Layout, b: Layout, out: Layout, activation: str, processors: int) -> Plan:
    if len(a.shape) == 2:
        a, b = (x._replace(shape=(1, *x.shape), strides=(0, *x.strides)) for x in (a, b))
    b = transposed(b, (0, 2, 1))._replace(offset=b.offset)
    return plan(of_matrices(a, b), out, activation, processors)


def matmul(gpu: Launcher, a: Array, b: Array, epilogue: Epilogue, out: Array | None) -> Array:
    if out is None:
        out = gpu.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    key = placed(a), placed(b), placed(out), epilogues.activation(epilogue), gpu.device.processors
    return run(gpu, gpu.planned(_plan_matmul, *key), a, b, epilogue, out, None)
