"""Which variant runs a product: the likeliest to be fastest among those that pass their check."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from gpugraph.backends import precision
from gpugraph.backends.base import Array, Epilogue
from gpugraph.backends.cuda.checks import product_cases
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.launch.geometry import FLOAT32, INT32, index_type, placed, require_int
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import epilogue as epilogues
from gpugraph.backends.cuda.products import gemm, tensor_tiling, tiling
from gpugraph.backends.cuda.products.epilogue import Form
from gpugraph.backends.cuda.products.gemm import Plan
from gpugraph.backends.cuda.products.problems import Product
from gpugraph.backends.cuda.products.tensor_tiling import Card
from gpugraph.backends.cuda.products.tiling import Choice
from gpugraph.backends.layout import DType, Layout, Order

#: How many of the model's favourites are timed.
_CANDIDATES = 6


def uses_tensor_cores(gpu: Launcher, dtype: DType, tf32: bool) -> bool:
    capable = gpu.device.capability >= tensor_tiling.FIRST_CAPABILITY
    return capable and (dtype.itemsize == 2 or (tf32 and dtype == FLOAT32))


def _engines(gpu: Launcher, product: Product, out: Layout, tf32: bool) -> Iterator[list[Choice]]:
    """The choices of each fast engine that may serve, best first."""
    sizes = product.batches, product.m, product.n, product.k
    require_int(
        "matmul" if product.kind == "Matmul" else "conv", "each side of the product", *sizes[1:]
    )
    card = Card(gpu.device.capability, gpu.device.processors)
    if product.k and uses_tensor_cores(gpu, product.dtype, tf32):
        narrow = index_type(*product.extents, math.prod(out.shape)) == INT32
        yield tensor_tiling.ranked(product, narrow, card)
    yield [tiling.choose(product.dtype, *sizes, card.processors)]


def _passes(gpu: Launcher, plan: Plan) -> bool:
    return not plan.multiply.blocks or product_cases.of(plan.recipe).passes(gpu, plan.recipe)


def _choose(
    gpu: Launcher, tf32: bool, form: Form, describe: Callable[..., Product], *problem: Any
) -> Plan:
    product, out = describe(*problem), problem[2]
    for best, *_ in _engines(gpu, product, out, tf32):
        if _passes(gpu, plan := gemm.plan(product, out, form, best)):
            return plan
    return gemm.plan(product, out, form, Choice(tiling.PLAIN_TILE, 1))


def _rivals(gpu: Launcher, usual: Plan, product: Product, out: Layout, form: Form) -> list[Plan]:
    """The usual plan, and others of its engine, which round their factors as it does."""
    if isinstance(usual.recipe.tile, tiling.TensorTile):
        choices = next(_engines(gpu, product, out, True))
    else:
        sizes = product.batches, product.m, product.n, product.k
        choices = tiling.ranked(product.dtype, *sizes, gpu.device.processors)
    # A tile's best with and without splits, since the model may misjudge both tiles and splits.
    plans = {(usual.recipe.tile, usual.splits > 1): usual}
    for choice in choices:
        if len(plans) < _CANDIDATES and (key := (choice.tile, choice.splits > 1)) not in plans:
            plans[key] = gemm.plan(product, out, form, choice)
    return list(plans.values())


def multiply(
    gpu: Launcher,
    describe: Callable[..., Product],
    a: Array,
    b: Array,
    epilogue: Epilogue,
    out: Array,
    order: Order | None,
    *details: Hashable,
) -> Array:
    """Run the product that `describe` makes of the layouts of `a`, `b` and `out`, and `details`."""
    form, problem = epilogues.form(epilogue, out), (placed(a), placed(b), placed(out), *details)
    plan = gpu.planned(_choose, gpu, precision.switches.tf32, form, describe, *problem)
    if autotune.is_wanted() and plan.multiply.blocks:

        def enter(rival: Plan, scratch: Launcher) -> autotune.Work | None:
            if not _passes(gpu, rival):
                return None
            target = scratch.empty(out.shape, out.dtype, order)
            work = partial(gemm.run, scratch, rival, a, b, epilogue, target, order)
            return autotune.as_graph(scratch, work)

        rivals = _rivals(gpu, plan, describe(*problem), placed(out), form)
        present = epilogue.bias is not None, epilogue.residual is not None
        subject = f"{problem} {form} {present} {[(str(x.recipe), x.splits) for x in rivals]}"
        winner = rivals[autotune.fastest(gpu, subject, [partial(enter, x) for x in rivals])]
        if _passes(gpu, winner):  # a verdict may be newer than the timing
            plan = winner
    return gemm.run(gpu, plan, a, b, epilogue, out, order)
