"""A convolution and then the sums over its channels, from tallies where the product keeps them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gpugraph.backends.base import Array, Epilogue, Window
from gpugraph.backends.cuda.checks import product_cases
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.launch.geometry import FLOAT32, placed
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import (
    contest,
    convolution,
    depthwise,
    gemm,
    problems,
    selection,
)
from gpugraph.backends.cuda.products.gemm import Plan
from gpugraph.backends.layout import CHANNELS_LAST, byte_size, dense

#: `(gpu, image, its tallies or None, sums)` fills the sums.
Summer = Callable[[Any, Array, Array | None, Array], object]
#: `(gpu, image)` fills the image, and returns its tallies if it kept any.
_Convolver = Callable[[Launcher, Array], Array | None]


def _tallies_pay(
    gpu: Launcher, subject: str, ways: dict[str, _Convolver], summer: Summer, y: Array, sums: Array
) -> bool:
    """The product's own contest left out the second read of the result, which may cost its winner
    more than it gained."""

    def enter(convolver: _Convolver, scratch: Launcher) -> autotune.Work:
        image = scratch.empty(y.shape, y.dtype, CHANNELS_LAST)
        room = scratch.empty(sums.shape, sums.dtype)
        return autotune.as_graph(
            scratch, lambda: summer(scratch, image, convolver(scratch, image), room)
        )

    if autotune.is_surveying():  # which lists only the contests of products
        return False
    entrants = [(name, partial(enter, each)) for name, each in ways.items()]
    return autotune.fastest(gpu, subject, entrants) == "tallied"


def convolve_and_sum(
    gpu: Launcher,
    x: Array,
    weight: Array,
    window: Window,
    groups: int,
    bias: Array | None,
    summer: Summer,
    y: Array,
    sums: Array,
) -> None:
    epilogue, details = Epilogue(bias), (window, groups)
    if depthwise.serves(weight.shape, window, groups):
        summer(gpu, depthwise.forward(gpu, x, weight, window, epilogue, y), None, sums)
        return
    x, weight = convolution.factors(gpu, x, weight, window, groups)
    usual, winner = selection.select(
        gpu, problems.forward, x, weight, epilogue, y, CHANNELS_LAST, details
    )
    product = problems.forward(placed(x), placed(weight), placed(y), *details)

    def plainly(gpu: Launcher, y: Array) -> None:
        selection.run(gpu, usual, winner, x, weight, epilogue, y, CHANNELS_LAST)

    def tallying(plan: Plan, gpu: Launcher, y: Array) -> Array:
        shape = plan.recipe.tally_rows(product.m), product.columns, gemm.TALLY
        tallies = gpu.view(gpu.scratch(byte_size(shape, FLOAT32)), dense(shape, FLOAT32))
        gemm.run(gpu, plan, x, weight, epilogue, y, CHANNELS_LAST, tallies)
        return tallies

    chosen: _Convolver = plainly
    own = gemm.tallying(winner, product, placed(y)) if isinstance(winner, Plan) else None
    plan = own or gemm.tallying(usual, product, placed(y))
    if plan is not None and product_cases.passes(gpu, plan):
        name = contest.name_of(winner) if isinstance(winner, Plan) else winner.name
        ways: dict[str, _Convolver] = {"read again": chosen, "tallied": partial(tallying, plan)}
        subject = f"{product} {bias is None} {plan.recipe} against {name}"
        if own or _tallies_pay(gpu, subject, ways, summer, y, sums):
            chosen = ways["tallied"]
    summer(gpu, y, chosen(gpu, y), sums)
