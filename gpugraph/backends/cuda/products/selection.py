"""What runs a product: the likeliest to be fastest of the variants that pass their check, or the
winner of a contest."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from gpugraph.backends import precision
from gpugraph.backends.base import Array, Epilogue
from gpugraph.backends.cuda.checks import product_cases
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.launch.geometry import FLOAT32, INT32, index_type, placed, require_int
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import (
    contest,
    gemm,
    problems,
    tensor_tiling,
    thin_tiling,
    tiling,
    vendors,
)
from gpugraph.backends.cuda.products import epilogue as epilogues
from gpugraph.backends.cuda.products.epilogue import Form
from gpugraph.backends.cuda.products.gemm import Plan
from gpugraph.backends.cuda.products.problems import Product
from gpugraph.backends.cuda.products.tensor_tiling import Card
from gpugraph.backends.cuda.products.tiling import Choice
from gpugraph.backends.cuda.products.vendors import Job, Way
from gpugraph.backends.layout import DType, Layout, Order

#: How many of the model's favourites are timed.
_CANDIDATES = 6
#: Multiply-adds below which eager mode is bound by the host, so that a contest could not pay.
LARGE = 2**30
#: The call of one shape at which eager mode holds its contest.
_RECURRING = 3
_KINDS = {describe: kind for kind, describe in problems.PASSES.items()}
_KINDS[problems.matmul_in_parts] = _KINDS[problems.matmul]


class _History:
    """Of one job in eager mode."""

    def __init__(self, *job: Hashable) -> None:
        self.calls, self.due = 0, _RECURRING
        self.winner: Plan | Way | None = None


def uses_tensor_cores(gpu: Launcher, dtype: DType, tf32: bool) -> bool:
    capable = gpu.device.capability >= tensor_tiling.FIRST_CAPABILITY
    return capable and (dtype.itemsize == 2 or (tf32 and dtype == FLOAT32))


def _tensor_choices(gpu: Launcher, product: Product, out: Layout) -> list[Choice]:
    narrow = index_type(*product.extents, math.prod(out.shape)) == INT32
    return tensor_tiling.ranked(product, narrow, Card(gpu.device.capability, gpu.device.processors))


def _engines(gpu: Launcher, product: Product, out: Layout, tf32: bool) -> Iterator[list[Choice]]:
    """The choices of each fast engine that may serve, best first."""
    sizes = product.batches, product.m, product.n, product.k
    require_int(
        "matmul" if product.kind == "Matmul" else "conv", "each side of the product", *sizes[1:]
    )
    processors = gpu.device.processors
    tensor_cores = product.k > 0 and uses_tensor_cores(gpu, product.dtype, tf32)
    thin = thin_tiling.choices(product, processors)
    if thin and thin_tiling.is_favourite(product, tensor_cores, processors):
        yield thin
    if tensor_cores:
        yield _tensor_choices(gpu, product, out)
    yield [tiling.choose(product.dtype, *sizes, processors)]


def _choose(
    gpu: Launcher, tf32: bool, form: Form, describe: Callable[..., Product], *problem: Any
) -> tuple[Plan, bool]:
    """And whether the product is large."""
    product, out = describe(*problem), problem[2]
    large = product.batches * product.m * product.n * product.k >= LARGE
    tuned = autotune.has_time() or (large and autotune.is_allowed(gpu))
    for best, *_ in _engines(gpu, product, out, tf32):
        plan = gemm.plan(product, out, form, best)
        ahead = partial(_rehearse_rivals, usual=plan, product=product, out=out, form=form)
        with gpu.expecting(ahead) if tuned and not gpu.on_trial else nullcontext():
            if product_cases.passes(gpu, plan):
                return plan, large
    return gemm.plan(product, out, form, Choice(tiling.PLAIN_TILE, 1)), large


def _rivals(gpu: Launcher, usual: Plan, product: Product, out: Layout, form: Form) -> list[Plan]:
    """The usual plan, and others of its engine, which round their factors as it does. The thin
    engine rounds none, and meets the tiles that would run without it."""
    tensor_cores = isinstance(usual.recipe.tile, tiling.TensorTile)
    if isinstance(usual.recipe.tile, tiling.ThinTile):
        tensor_cores = uses_tensor_cores(gpu, product.dtype, precision.switches.tf32)
    choices = thin_tiling.choices(product, gpu.device.processors)
    if tensor_cores:
        choices += _tensor_choices(gpu, product, out)
    else:
        sizes = product.batches, product.m, product.n, product.k
        choices += tiling.ranked(product.dtype, *sizes, gpu.device.processors)
    if autotune.is_surveying():
        every = [usual, *(gemm.plan(product, out, form, choice) for choice in choices)]
        return list({contest.name_of(plan): plan for plan in every}.values())
    # A tile's best with and without splits, since the model may misjudge both tiles and splits.
    plans = {(usual.recipe.tile, usual.splits > 1): usual}
    for choice in choices:
        if len(plans) < _CANDIDATES and (key := (choice.tile, choice.splits > 1)) not in plans:
            plans[key] = gemm.plan(product, out, form, choice)
    return list(plans.values())


def _rehearse_rivals(gpu: Launcher, usual: Plan, product: Product, out: Layout, form: Form) -> None:
    for plan in _rivals(gpu, usual, product, out, form):
        product_cases.passes(gpu, plan)
        for launch in filter(None, (plan.multiply, plan.finish)):
            gpu.submit(launch, b"", ())


def _contest(
    gpu: Launcher,
    usual: Plan,
    describe: Callable[..., Product],
    problem: tuple[Any, ...],
    a: Array,
    b: Array,
    epilogue: Epilogue,
    form: Form,
    order: Order | None,
) -> Plan | Way | None:
    product, out = describe(*problem), problem[2]
    ahead = partial(_rehearse_rivals, usual=usual, product=product, out=out, form=form)
    if gpu.rehearses:
        if autotune.has_time():
            ahead(gpu)
        return None
    job = Job(
        _KINDS.get(describe, ""),
        product,
        problem[0],
        problem[1],
        out,
        order,
        problem[3:],
        form,
        epilogue.bias is not None,
        epilogue.residual is not None,
        tuple(map(float, epilogue.parameters)),
        a.dtype == FLOAT32 and uses_tensor_cores(gpu, a.dtype, precision.switches.tf32),
        out.dtype.name == "float16" and bool(gpu.complaints.thread.overflow[1]),
    )
    with gpu.expecting(ahead):
        return contest.winner(gpu, job, _rivals(gpu, usual, product, out, form), a, b, epilogue)


def _ran(gpu: Launcher, way: Way, a: Array, b: Array, epilogue: Epilogue, *result: Any) -> bool:
    """Whether the library has done the work. If not, it has changed nothing but the result."""
    residual = epilogue.residual
    in_place = residual is not None and residual.data.ptr == result[0].data.ptr
    run = partial(vendors.run, gpu, way, a, b, epilogue, *result)
    return not in_place and contest.served(gpu, way, run)


def select(
    gpu: Launcher,
    describe: Callable[..., Product],
    a: Array,
    b: Array,
    epilogue: Epilogue,
    out: Array,
    order: Order | None,
    details: tuple[Hashable, ...],
) -> tuple[Plan, Plan | Way]:
    """The model's choice, and what should run: the same, unless a contest says otherwise."""
    form, problem = epilogues.form(epilogue, out), (placed(a), placed(b), placed(out), *details)
    tf32 = precision.switches.tf32
    plan, large = gpu.planned(_choose, gpu, tf32, form, describe, *problem)
    winner = None
    if autotune.is_wanted():
        if plan.multiply.blocks and not gpu.on_trial:
            winner = _contest(gpu, plan, describe, problem, a, b, epilogue, form, order)
    elif large and autotune.is_allowed(gpu) and not gpu.is_recording():
        added = epilogue.bias is None, epilogue.residual is None, epilogue.parameters
        history = gpu.planned(_History, tf32, form, added, describe, *problem)
        history.calls += 1
        if history.winner is None and history.calls >= history.due:
            history.due = 2 * history.calls  # in case it comes to no result
            if not gpu.device.is_capturing():
                with autotune.wanted_eagerly(gpu):
                    history.winner = _contest(
                        gpu, plan, describe, problem, a, b, epilogue, form, order
                    )
        winner = history.winner
    return plan, winner or plan


def run(
    gpu: Launcher,
    usual: Plan,
    winner: Plan | Way,
    a: Array,
    b: Array,
    epilogue: Epilogue,
    out: Array,
    order: Order | None,
) -> Array:
    if isinstance(winner, Way) and _ran(gpu, winner, a, b, epilogue, out, order):
        return out
    return gemm.run(gpu, winner if isinstance(winner, Plan) else usual, a, b, epilogue, out, order)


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
    usual, winner = select(gpu, describe, a, b, epilogue, out, order, details)
    return run(gpu, usual, winner, a, b, epilogue, out, order)
