"""Losses on differences: between a prediction and its target, or between two scores."""

from __future__ import annotations

import math

from gpugraph import primitives as P
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.losses.classification import target
from gpugraph.ops.math.reductions import pick
from gpugraph.ops.math.unary import soft_plus
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.upcasting import upcast


def _check_pair(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    checks.floats(name, x)
    checks.same_dtype(other_name, other, name, x)
    checks.shape(other_name, other, x._shape, f"like {name}")


@one_pass
def _huber_curve(x: Tensor, delta: float, offset: float) -> Tensor:
    size = P.abs(x)
    linear, is_small = P.multiply_add(size, delta, offset), P.less_equal(size, delta)
    small = P.where(is_small, x, 0)  # or an infinity would make the gradient NaN
    return P.where(is_small, P.multiply(P.multiply(small, 0.5), small), linear)


def _huber(x: Tensor, delta: float) -> Tensor:
    return _huber_curve(x, delta, -0.5 * delta * delta)


@operator("huber_loss", "X Y", "Residual Out")
def huber_loss(x: Tensor, y: Tensor, *, delta: float) -> tuple[Tensor, Tensor]:
    _check_pair("X", x, "Y", y)
    residual = P.subtract(y, x)
    return residual, _huber(residual, delta)


@operator(
    "smooth_l1_loss",
    "X Y InsideWeight? OutsideWeight?",
    "Diff Out",
    paddle_dtypes="float32",
    saved_for=1,
    shares_lod="",
)
def smooth_l1_loss(
    x: Tensor,
    y: Tensor,
    inside: Tensor | None = None,
    outside: Tensor | None = None,
    *,
    sigma: float = 1.0,
) -> tuple[Tensor, Tensor]:
    checks.rank("X", x, 2, None, "[samples, ...]")
    if sigma == 0:
        raise ArgumentError("sigma is 0, expected another number")
    if (inside is None) != (outside is None):
        raise ArgumentError("it has one of InsideWeight and OutsideWeight, expected both or none")

    def weighted(values: Tensor, name: str, weight: Tensor | None) -> Tensor:
        if weight is None:
            return values
        checks.same_dtype(name, weight, "X", x)
        checks.shape(name, weight, x._shape, "like X")
        return P.multiply(values, P.detach(weight))

    _check_pair("X", x, "Y", y)
    difference = weighted(P.subtract(x, y), "InsideWeight", inside)
    loss = weighted(P.multiply(_huber(difference, sigma**-2), sigma**2), "OutsideWeight", outside)
    flat = P.reshape(loss, (x._shape[0], math.prod(x._shape[1:])))
    return difference, P.reduce(flat, "sum", (1,))


@one_pass
def _rank_loss(left: Tensor, right: Tensor, label: Tensor) -> Tensor:
    lead = P.subtract(left, right)
    return P.subtract(soft_plus(lead), P.multiply(label, lead))


@one_pass
def _shortfall(left: Tensor, right: Tensor, label: Tensor, margin: float) -> Tensor:
    return P.relu(P.subtract(margin, P.multiply(P.subtract(left, right), label)))


@operator("rank_loss", "Label Left Right", paddle_dtypes="float32", saved_for=1, shares_lod="")
def rank_loss(label: Tensor, left: Tensor, right: Tensor) -> Tensor:
    _check_pair("Left", left, "Right", right)
    return _rank_loss(left, right, target(label, "Left", left))


@operator(
    "margin_rank_loss",
    "X1 X2 Label",
    "Activated Out",
    paddle_dtypes="float32",
    saved_for=1,
    shares_lod="",
)
def margin_rank_loss(
    left: Tensor, right: Tensor, label: Tensor, *, margin: float = 0.0
) -> tuple[Tensor, Tensor]:
    _check_pair("X1", left, "X2", right)
    loss = _shortfall(left, right, target(label, "X1", left), margin)
    return P.cast(P.greater(loss, 0), loss._dtype), loss


@operator("bpr_loss", "X Label", "Y", reads_int64=True, saved_for=1)
def bpr_loss(x: Tensor, label: Tensor) -> Tensor:
    checks.floats("X", x)
    checks.rank("X", x, 1, None, "a class axis")
    checks.indices("Label", label)
    checks.shape("Label", label, (*x._shape[:-1], 1), "for one class per row")
    classes = x._shape[-1]
    terms = soft_plus(P.subtract(x, pick(x, label, "bpr_loss: Label")))
    others = P.where(P.equal(label, P.positions(x._place, classes, label._dtype)), 0, terms)
    mean = P.divide(P.reduce(upcast(others), "sum", (len(x._shape) - 1,)), classes - 1)
    return P.cast(mean, x._dtype)


@operator(
    "center_loss",
    "X Label Centers CenterUpdateRate",
    "CentersOut SampleCenterDiff Loss",
    updates={"CentersOut": "Centers"},
    saved_for=1,
)
def center_loss(
    x: Tensor, label: Tensor, centers: Tensor, rate: Tensor, *, cluster_num: int, need_update: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    checks.floats("X", x)
    checks.rank("X", x, 2, 2, "[samples, features]")
    samples, features = x._shape
    checks.indices("Label", label)
    if label._shape != (samples,):
        checks.shape("Label", label, (samples, 1), "for one class per sample")
    checks.same_dtype("X", x, "Centers", centers)
    checks.shape("Centers", centers, (cluster_num, features), "for X and cluster_num")
    checks.shape("CenterUpdateRate", rate, (1,), "for one rate")
    index, what = P.reshape(label, (1, samples)), "center_loss: Label"
    table = P.reshape(P.detach(centers), (1, cluster_num, features))
    offset = P.subtract(x, P.reshape(P.gather(table, index, what), x._shape))
    loss = P.multiply(P.reduce(P.multiply(offset, offset), "sum", (1,)), 0.5)
    if not need_update:
        return None, offset, loss
    pull = P.scatter_add(P.reshape(P.detach(offset), (1, *x._shape)), index, cluster_num, what)
    count = P.scatter_add(P.full(x._place, (1, samples, 1), 1, x._dtype), index, cluster_num, what)
    moved = P.multiply_add(P.divide(pull, P.add(count, 1)), P.cast(P.detach(rate), x._dtype), table)
    return P.reshape(moved, centers._shape), offset, loss
