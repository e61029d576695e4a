"""The self-check of attention: each compiled variant runs a small ragged case before its use."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends import layout
from gpugraph.backends.base import Array
from gpugraph.backends.cuda.checks.selfcheck import Need, Outcome, Variant, sample, variant
from gpugraph.backends.cuda.launch.geometry import FLOAT32
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import attention_tiles
from gpugraph.backends.cuda.products.attention_tiles import Operands, Problem, Recipe
from gpugraph.backends.cuda.products.tensor_tiling import FIRST_CAPABILITY
from gpugraph.backends.layout import HEADS_INSIDE, DType
from gpugraph.backends.precision import BFLOAT16, decoded, encoded

SCALE, FLOOR = 0.25, -64.0
#: Of a result whose weights were rounded to this format, as a share of the largest value.
TOLERANCES = {FLOAT32: 1e-5, np.dtype(np.float16): 2**-9, BFLOAT16: 2**-6}


def case(gpu: Launcher, recipe: Recipe, keys: int) -> tuple[Operands, Outcome]:
    """More than one tile of rows, with the heads inside."""
    rows, head = recipe.rows + 3, recipe.head - (8 if recipe.packed else 3)

    def upload(x: NDArray[Any], dtype: DType) -> Array:
        memory = gpu.from_host(encoded(x.transpose(HEADS_INSIDE), dtype))
        return gpu.view(memory, layout.dense(x.shape, dtype, HEADS_INSIDE))

    def values(length: int, width: int, dtype: DType, seed: int) -> NDArray[Any]:
        return decoded(sample((2, 2, length, width), dtype, seed)).astype(np.float64)

    q, k, v = (values(n, head, recipe.dtype, seed) for seed, n in enumerate((rows, keys, keys)))
    scores, mask = SCALE * q @ k.swapaxes(2, 3), None
    if recipe.mask is not None:
        added = values(rows, keys, recipe.mask, 3)
        added[:, :, 1, :-2] = added[:, :, 2, 2:] = -np.inf
        scores, mask = scores + added, upload(added, recipe.mask)
    powers = np.exp(np.maximum(scores - scores.max(3, keepdims=True), FLOOR))
    expected = (powers / powers.sum(3, keepdims=True) @ v).transpose(HEADS_INSIDE).ravel()
    out = upload(np.full(q.shape, np.nan), recipe.result)
    # Read in the order of memory, which takes no kernel.
    flat = gpu.view(out, layout.dense(expected.shape, out.dtype))
    operands = Operands._make([*(upload(x, recipe.dtype) for x in (q, k, v)), mask, out])
    return operands, Outcome(flat, expected, TOLERANCES[recipe.dtype])


def _trial(gpu: Launcher, recipe: Recipe) -> list[Outcome]:
    operands, outcome = case(gpu, recipe, recipe.keys + 21)
    plan = attention_tiles.bind(recipe, Problem.of(operands)) if passes(gpu, recipe) else None
    attention_tiles.run(gpu, plan, operands, SCALE, FLOOR)
    return [outcome]


def _examples(recent: bool, *dtypes: DType) -> list[tuple[Recipe]]:
    return [
        (Recipe(dtype, mask, dtype, 64, key_warps, True, recent),)
        for dtype in dtypes
        for mask, key_warps in ((FLOAT32, 1), (None, 4))
    ]


_TILED = variant("tiled attention", _examples(False, FLOAT32))(_trial)
_TENSOR = variant(
    "tensor-core attention",
    _examples(True, np.dtype(np.float16), BFLOAT16),
    Need("sm_80", lambda device: device.capability >= FIRST_CAPABILITY),
)(_trial)


def of(recipe: Recipe) -> Variant:
    return _TENSOR if recipe.on_tensor_cores else _TILED


def passes(gpu: Launcher, recipe: Recipe) -> bool:
    return of(recipe).passes(gpu, recipe)
