"""Launching the product of product.cuh with a given engine, tile and number of splits."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpugraph.backends.base import Array, Epilogue
from gpugraph.backends.cuda.launch.geometry import INT32, aligned, ceil_div, index_type, wide
from gpugraph.backends.cuda.launch.kernel import THREADS, Kernel, Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.launch.signature import Setting
from gpugraph.backends.cuda.products import epilogue as epilogues
from gpugraph.backends.cuda.products import tensor_tiling, thin_tiling, tiling
from gpugraph.backends.cuda.products.epilogue import Form
from gpugraph.backends.cuda.products.problems import Access, Product
from gpugraph.backends.cuda.products.tiling import AnyTile, Choice, TensorTile, ThinTile, Tile
from gpugraph.backends.layout import DType, Layout, Order, dense
from gpugraph.backends.precision import name_of

_ANY_ACCESS = Access(along_k=True, width=1)
#: The floats of tally.cuh's Tally.
TALLY = 4
#: A tally is written and read, so it saves little unless it stands for this many bytes of results.
_LEAST_TALLIED = 128


class Recipe(NamedTuple):
    """All that is compiled into one variant of the product."""

    kind: str  # as in Product
    dtype: DType
    tile: AnyTile
    a: Access
    b: Access
    out_width: int
    form: Form
    index_type: DType = INT32
    tallied: bool = False

    def __str__(self) -> str:
        loads = (f"{x.width} {'deep' if x.along_k else 'across'}" for x in (self.a, self.b))
        types = map(name_of, (self.dtype, *self.form[:3], self.index_type))
        activation = self.form.activation or "no activation"
        stores = f"{self.out_width} out{' and tallied' * self.tallied}"
        return ", ".join([self.kind, str(self.tile), *loads, stores, activation, *types])

    def plain(self) -> Recipe:
        """The reference for this variant."""
        return self._replace(tile=tiling.PLAIN_TILE, a=_ANY_ACCESS, b=_ANY_ACCESS, out_width=1)

    def rows_per_tally(self) -> int:
        """Those of a block or of a warp; none in an engine that keeps no tallies."""
        if isinstance(self.tile, TensorTile):
            return self.tile.m
        return 4 * self.tile.own_m if isinstance(self.tile, Tile) else 0

    def tally_rows(self, m: int) -> int:
        return ceil_div(m, self.tile.m) * self.tile.m // self.rows_per_tally()

    def _resident(self) -> int:
        """Variants that keep more indices would spill at the tile's usual share of registers."""
        tile = self.tile
        if self.index_type != INT32 or (isinstance(tile, Tile) and self.a.width == 1):
            return 1
        one_by_one = isinstance(tile, Tile | ThinTile) and self.b.width == 1
        if self.kind == "StridedDataGrad" or one_by_one:
            return max(tile.resident * 3 // 4, 1)
        return tile.resident

    def _engine(self) -> dict[str, Setting]:
        tile = self.tile
        common = {"A_ALONG_K": self.a.along_k, "B_ALONG_K": self.b.along_k}
        if isinstance(tile, Tile):
            return {
                "ENGINE": '"gemm.cuh"',
                "OWN_M": tile.own_m,
                "OWN_N": tile.own_n,
                "A_WIDTH": self.a.width,
                "B_WIDTH": self.b.width,
                **common,
            }
        if isinstance(tile, TensorTile):
            return {
                "ENGINE": '"tensor_gemm.cuh"',
                "WARP_M": tile.warp_m,
                "WARP_N": tile.warp_n,
                "STAGES": tile.stages,
                "WIDTH": self.a.width,
                "SHARED_BYTES": tile.shared_bytes,
                **common,
            }
        if isinstance(tile, ThinTile):
            own = {"OWN_M": tile.own_m, "WIDTH": self.a.width}
            return {"ENGINE": '"thin_gemm.cuh"', **own, **common}
        return {"ENGINE": '"plain_gemm.cuh"'}

    def kernel(self) -> Kernel:
        problem: dict[str, Setting] = {}
        if self.kind != "Matmul":
            name = self.kind.removeprefix("Strided")
            problem = {"PASS": name, "STRIDED": name != self.kind}
        return kernel(
            "conv" if problem else "matmul",
            self.tile.threads,
            Index=self.index_type,
            TILE_M=self.tile.m,
            TILE_N=self.tile.n,
            TILE_K=self.tile.depth(self.dtype),
            RESIDENT=self._resident(),
            OUT_WIDTH=self.out_width,
            TALLIED=self.tallied,
            **self._engine(),
            **self.form.settings(self.dtype),
            **problem,
        )


class Plan(NamedTuple):
    recipe: Recipe
    multiply: Launch
    splits: int = 1
    finish: Launch | None = None


def _width(product: Product, out: Layout, wanted: int) -> int:
    return wanted if product.n % wanted == 0 and aligned(out, wanted) else 1


def _recipe(product: Product, out: Layout, form: Form, choice: Choice) -> Recipe:
    a, b, out_width = product.a, product.b, 4
    if isinstance(choice.tile, TensorTile):
        width = tensor_tiling.copy_bytes(product) // product.dtype.itemsize
        a, b = a._replace(width=width), b._replace(width=width)
        out_width = 16 // form.result.itemsize
    elif isinstance(choice.tile, ThinTile):
        width = min(a.width, b.width, 4)
        a, b = Access(product.kind != "WeightGrad", width), Access(product.kind == "Forward", width)
    else:
        a, b = (x._replace(width=4 if x.width >= 4 else 1) for x in (a, b))
    index = index_type(*product.extents, math.prod(out.shape) * choice.splits)
    out_width = _width(product, out, out_width)
    made = Recipe(product.kind, product.dtype, choice.tile, a, b, out_width, form, index)
    return made.plain() if choice.tile is tiling.PLAIN_TILE else made


def _split(product: Product, tile: AnyTile, wanted: int) -> tuple[int, int]:
    return tiling.split(product.k, tile.depth(product.dtype), wanted)


def bind(recipe: Recipe, product: Product, out: Layout, form: Form, splits: int) -> Plan:
    """`form` is that of the whole product: with splits, the second launch applies it."""
    split_depth, splits = _split(product, recipe.tile, splits)
    out_size = math.prod(out.shape)
    row_tiles, column_tiles = ceil_div(product.m, recipe.tile.m), ceil_div(product.n, recipe.tile.n)
    blocks = product.batches * splits * row_tiles * column_tiles
    if isinstance(recipe.tile, ThinTile):
        blocks = thin_tiling.blocks(recipe.tile, product, splits)
    multiply = Launch(
        recipe.kernel(),
        blocks,
        {
            "m": product.m,
            "n": product.n,
            "k": product.k,
            "split_depth": split_depth,
            "out_size": out_size,
            "column_tiles": column_tiles,
            "row_tiles": row_tiles,
            "splits": splits,
            **product.fixed,
        },
    )
    if splits == 1:
        return Plan(recipe, multiply)
    return Plan(recipe, multiply, splits, finishing(product, out, form, splits, recipe.index_type))


def finishing(product: Product, out: Layout, form: Form, splits: int, index: DType) -> Launch:
    """The launch that adds the parts of a product, and applies its epilogue."""
    width, out_size = _width(product, out, 4), math.prod(out.shape)
    return kernel(
        "split_sum", THREADS // 2, Index=index, WIDTH=width, **form.settings(product.dtype)
    ).over(out_size // width, splits=splits, out_size=out_size, columns=product.columns)


def plan(product: Product, out: Layout, form: Form, choice: Choice) -> Plan:
    _, splits = _split(product, choice.tile, choice.splits)
    own_form = form if splits == 1 else Form.plain(wide(product.dtype))
    recipe = _recipe(product, out, own_form, choice._replace(splits=splits))
    return bind(recipe, product, out, form, splits)


def tallying(plan: Plan, product: Product, out: Layout) -> Plan | None:
    """The same plan with tallies, where it can keep them and they pay."""
    recipe = plan.recipe._replace(tallied=True)
    if plan.splits > 1 or recipe.rows_per_tally() * out.dtype.itemsize < _LEAST_TALLIED:
        return None
    return bind(recipe, product, out, recipe.form, 1)


def store_parts(gpu: Launcher, plan: Plan, a: Array, b: Array, partials: Array) -> Array:
    """Run only the first launch of a split plan."""
    gpu.run(plan.multiply, [a, b, None, None, partials, None, None], (0, *epilogues.NO_PARAMETERS))
    return partials


def run(
    gpu: Launcher,
    plan: Plan,
    a: Array,
    b: Array,
    epilogue: Epilogue,
    out: Array,
    order: Order | None,
    tallies: Array | None = None,
) -> Array:
    """A plan that is tallied must be given `tallies`, and no other may."""
    bias, residual, parameters = epilogues.arguments(gpu, epilogue, order)
    complaint, what = gpu.complaints.thread.overflow
    scalars = what, *parameters
    if plan.finish is None:
        gpu.run(plan.multiply, [a, b, bias, residual, tallies, out, complaint], scalars)
    else:
        partials = store_parts(
            gpu, plan, a, b, gpu.empty((plan.splits, *out.shape), wide(out.dtype))
        )
        if plan.splits > tiling.FEW_SPLITS and not what and epilogues.does_nothing(epilogue):
            gpu.reduce(partials, "sum", (0,), out=gpu.view(out, dense((1, *out.shape), out.dtype)))
        else:
            gpu.run(plan.finish, [bias, residual, partials, out, complaint], scalars)
    return out
