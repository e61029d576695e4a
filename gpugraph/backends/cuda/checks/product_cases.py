"""The self-check of the product: each compiled variant runs a small ragged case before its use.

The factors are small whole numbers, so every engine and format gives the same exact sums.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends import layout
from gpugraph.backends.base import Array, Epilogue, Window
from gpugraph.backends.cuda.checks.selfcheck import Need, Outcome, Variant, variant
from gpugraph.backends.cuda.launch.geometry import FLOAT32, ceil_div, placed, wide
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import gemm, problems, tensor_tiling, thin_tiling, tiling
from gpugraph.backends.cuda.products.epilogue import Form
from gpugraph.backends.cuda.products.gemm import Recipe
from gpugraph.backends.cuda.products.problems import Access, Product
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import CHANNELS_LAST, DType, Order, Shape
from gpugraph.backends.precision import BFLOAT16, decoded, encoded

Values = NDArray[Any]

_PARAMETERS = (0.5, 3.0, 1.5)
#: Half a unit in the last place, and room for the activation's own rounding.
_TOLERANCES = {np.dtype(np.float16): 2**-10, BFLOAT16: 2**-7}


class Case(NamedTuple):
    product: Product
    a: Array
    b: Array
    out: Array
    sums: Values


class Maker(NamedTuple):
    """Makes arrays for one recipe, with sizes that its packs divide and its tiles do not."""

    gpu: Launcher
    recipe: Recipe
    random: np.random.Generator

    def size(self, least: int) -> int:
        width = max(self.recipe.a.width, self.recipe.b.width, self.recipe.out_width)
        return (ceil_div(least, width) | 1) * width

    def values(self, shape: Shape) -> Values:
        return self.random.integers(-2, 3, shape).astype(np.float64)

    def upload(self, values: Values, dtype: DType, order: Order | None = None) -> Array:
        stored = values if order is None else values.transpose(order)
        memory = self.gpu.from_host(encoded(stored, dtype))
        return self.gpu.view(memory, layout.dense(values.shape, dtype, order))

    def blank(self, shape: Shape, order: Order | None) -> Array:
        return self.upload(np.full(shape, np.nan), self.recipe.form.result, order)


def _matrices(make: Maker, m: int, n: int, k: int) -> Case:
    recipe = make.recipe
    values = (
        make.values((2, make.size(m), make.size(k))),
        make.values((2, make.size(n), make.size(k))),
    )
    a, b = (
        make.upload(x, recipe.dtype, None if access.along_k else (0, 2, 1))
        for x, access in zip(values, (recipe.a, recipe.b), strict=True)
    )
    sums = values[0] @ values[1].transpose(0, 2, 1)
    return Case(
        problems.of_matrices(placed(a), placed(b)), a, b, make.blank(sums.shape, None), sums
    )


def convolved(x: Values, weight: Values, dy: Values, window: Window) -> tuple[Values, ...]:
    """The forward pass and both gradients, tap by tap."""
    padded = np.pad(x, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])
    y, dx, dw = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(weight)
    for r, s in itertools.product(*map(range, window.size)):
        starts = r * window.dilation[0], s * window.dilation[1]
        spans = zip(starts, window.stride, dy.shape[2:], strict=True)
        under: Any = (..., *(slice(i, i + step * n, step) for i, step, n in spans))
        y += np.einsum("nchw,kc->nkhw", padded[under], weight[..., r, s])
        dx[under] += np.einsum("nkhw,kc->nchw", dy, weight[..., r, s])
        dw[..., r, s] = np.einsum("nkhw,nchw->kc", dy, padded[under])
    top, left = window.before
    return y, dx[..., top : top + x.shape[2], left : left + x.shape[3]], dw


def _images(make: Maker, m: int, n: int, k: int, groups: int = 1) -> Case:
    kind, dtype = make.recipe.kind, make.recipe.dtype
    window = Window((3, 2), (1, 1) if kind == "DataGrad" else (2, 1), (1, 2), (2, 0), (1, 2))
    if kind == "Forward":
        pixels, channels, filters = m, k // 6, n
    elif kind == "WeightGrad":
        pixels, channels, filters = k, n // 6, m
    else:
        pixels, channels, filters = m, n, k // 6
    image = 5, ceil_div(pixels, 6)
    x = make.values((2, groups * make.size(channels), *image))
    weight = make.values((groups * make.size(filters), make.size(channels), *window.size))
    dy = make.values((2, len(weight), *window.positions(image)))
    parts = zip(
        np.split(x, groups, 1), np.split(weight, groups), np.split(dy, groups, 1), strict=True
    )
    results = zip(*(convolved(*part, window) for part in parts), strict=True)
    y, dx, dw = map(np.concatenate, results, (1, 1, 0))
    describe: Callable[..., Product]
    if kind == "Forward":
        describe, factors, sums = problems.forward, (x, weight), y
    elif kind == "WeightGrad":
        describe, factors, sums = problems.weight_grad, (dy, x), dw
    else:
        describe, factors, sums = problems.data_grad, (dy, weight), dx
    a, b = (make.upload(factor, dtype, CHANNELS_LAST) for factor in factors)
    out = make.blank(sums.shape, CHANNELS_LAST)
    return Case(describe(placed(a), placed(b), placed(out), window, groups), a, b, out, sums)


def _case(make: Maker) -> tuple[Case, Order | None]:
    recipe, tile = make.recipe, make.recipe.tile
    # More than one tile each way, and deep enough to go round the stages.
    sizes = tile.m + 3, tile.n + 3, (getattr(tile, "stages", 2) + 1) * tile.depth(recipe.dtype) + 9
    if recipe.kind == "Matmul":
        return _matrices(make, *sizes), None
    return _images(make, *sizes, 5 if isinstance(tile, tiling.ThinTile) else 1), CHANNELS_LAST


def _trial(gpu: Launcher, recipe: Recipe) -> list[Outcome]:
    make, form = Maker(gpu, recipe, np.random.default_rng(0)), recipe.form
    (product, a, b, out, sums), order = _case(make)
    if not of(recipe).passes(gpu, recipe):
        recipe = recipe.plain()

    # Whatever is launched to sum the parts, the variant itself must write them correctly.
    parts = gemm.bind(recipe, product, placed(out), form, 2)
    partials = gpu.from_host(np.full((2, sums.size), np.nan, wide(recipe.dtype)))
    gpu.run(parts.multiply, [a, b, None, None, partials, None, None], (0, *_PARAMETERS))
    total = gpu.from_host(gpu.to_host(partials).sum(0))
    outcomes = [Outcome(total, (sums.transpose(order) if order else sums).ravel(), 0)]

    epilogue = Epilogue(None, None, form.activation, _PARAMETERS[: form.parameters])
    if recipe.kind in ("Matmul", "Forward"):
        bias, residual = make.values((product.columns,)), make.values(sums.shape)
        sums = sums + (bias[:, None, None] if order else bias) + residual
        epilogue = epilogue._replace(
            bias=make.upload(bias, form.bias), residual=make.upload(residual, form.residual, order)
        )
    if form.activation:
        formula = Formula.single(form.activation, 1 + form.parameters)
        sums = gpu.to_host(
            gpu.fused([make.upload(sums, total.dtype), *epilogue.parameters], formula)
        )
    gemm.run(gpu, gemm.bind(recipe, product, placed(out), form, 1), a, b, epilogue, out, order)
    # Read in the order of memory, which takes no kernel.
    flat = gpu.view(out, layout.dense((sums.size,), out.dtype))
    expected = (sums.transpose(order) if order else sums).ravel()
    return [*outcomes, Outcome(flat, expected, _TOLERANCES.get(out.dtype))]


def _tallied_trial(gpu: Launcher, recipe: Recipe) -> list[Outcome]:
    """It has no reference: if it fails, the result is read again instead."""
    if not of(recipe).passes(gpu, recipe):
        return []
    make, form = Maker(gpu, recipe, np.random.default_rng(0)), recipe.form
    (product, a, b, out, sums), order = _case(make)
    bias = make.values((product.columns,))
    sums = (sums.transpose(order) if order else sums).reshape(-1, product.m, product.n) + bias
    stored = decoded(encoded(sums, form.result)).astype(np.float64)
    room = gpu.from_host(np.full((*sums.shape, gemm.TALLY), np.nan, FLOAT32))
    plan = gemm.bind(recipe, product, placed(out), form, 1)
    gemm.run(gpu, plan, a, b, Epilogue(make.upload(bias, form.bias)), out, order, room)

    tallies = gpu.to_host(room)[:, : recipe.tally_rows(product.m)].astype(np.float64)
    pivot, first, second, count = np.moveaxis(tallies, -1, 0)
    powers = count, first + count * pivot, second + pivot * (2 * first + count * pivot)
    return [
        Outcome(gpu.view(out, layout.dense((sums.size,), out.dtype)), stored.ravel(), 0),
        *(Outcome(gpu.from_host(x.sum(1)), (stored**n).sum(1), 0) for n, x in enumerate(powers)),
    ]


def _example(kind: str, dtype: DType, tile: tiling.AnyTile) -> tuple[Recipe]:
    width = 4 if isinstance(tile, tiling.ThinTile) else 16 // dtype.itemsize
    a, b = Access(kind != "WeightGrad", width), Access(kind == "Forward", width)
    return (Recipe(kind, dtype, tile, a, b, width, Form.plain(dtype)),)


_KINDS = ("Matmul", "Forward", "DataGrad", "StridedDataGrad", "WeightGrad")
_FORMATS: tuple[DType, ...] = (np.dtype(np.float16), BFLOAT16, FLOAT32)
_SM_80 = Need("sm_80", lambda device: device.capability >= tensor_tiling.FIRST_CAPABILITY)
_TILED = variant(
    "tiled product",
    [_example(kind, FLOAT32, tile) for kind, tile in zip(_KINDS, tiling.TILES, strict=True)],
)(_trial)
_TENSOR = variant(
    "tensor-core product",
    [
        _example(kind, dtype, tensor_tiling.TILES[16][1 + (i + j) % 5])
        for (i, kind), (j, dtype) in itertools.product(enumerate(_KINDS), enumerate(_FORMATS))
    ],
    _SM_80,
)(_trial)
_THIN = variant(
    "product of thin groups",
    [
        _example(kind, dtype, thin_tiling.tile_for(kind))
        for kind, dtype in zip(_KINDS[1:], itertools.cycle(_FORMATS))
    ],
)(_trial)


def _tallied(kind: str, dtype: DType, tile: tiling.AnyTile) -> tuple[Recipe]:
    return (_example(kind, dtype, tile)[0]._replace(tallied=True),)


_TILED_TALLIES = variant(
    "tiled product with statistics", [_tallied("Forward", FLOAT32, next(iter(tiling.TILES)))]
)(_tallied_trial)
_TENSOR_TALLIES = variant(
    "tensor-core product with statistics",
    [_tallied(kind, BFLOAT16, tensor_tiling.TILES[16][1 + i]) for i, kind in enumerate(_KINDS[:2])],
    _SM_80,
)(_tallied_trial)


def passes(gpu: Launcher, plan: gemm.Plan) -> bool:
    return not plan.multiply.blocks or of(plan.recipe).passes(gpu, plan.recipe)


def of(recipe: Recipe) -> Variant:
    if isinstance(recipe.tile, tiling.TensorTile):
        return _TENSOR_TALLIES if recipe.tallied else _TENSOR
    if isinstance(recipe.tile, tiling.ThinTile):
        return _THIN
    return _TILED_TALLIES if recipe.tallied else _TILED
