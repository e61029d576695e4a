"""The update operators that hand-written optimizers call. Their results have no gradient."""

from __future__ import annotations

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.modes import no_grad
from gpugraph.core.row_gradient import rows_of
from gpugraph.core.tensor import Tensor
from gpugraph.errors import UnsupportedError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.primitives import update_rules
from gpugraph.primitives.multi_tensor import apply_by_steps


def _check_like(param: Tensor, **others: Tensor) -> None:
    checks.floats("Param", param)
    for name, x in others.items():
        checks.same_dtype(name, x, "Param", param)
        checks.shape(name, x, param._shape, "like Param")


def _number(name: str, x: Tensor, param: Tensor) -> Tensor:
    checks.floats(name, x)
    checks.shape(name, x, (1,), "for one number")
    return P.cast(P.reshape(x, ()), param._dtype)


@operator("sgd", "Param LearningRate Grad", "ParamOut")
def sgd(param: Tensor, rate: Tensor, grad: Tensor) -> Tensor:
    _check_like(param, Grad=grad)
    with no_grad():
        return apply_by_steps(update_rules.sgd, param, grad, _number("LearningRate", rate, param))[
            0
        ]


@operator("momentum", "Param Grad Velocity LearningRate", "ParamOut VelocityOut")
def momentum(
    param: Tensor,
    grad: Tensor,
    velocity: Tensor,
    rate: Tensor,
    *,
    mu: float,
    use_nesterov: bool = False,
) -> tuple[Tensor, ...]:
    _check_like(param, Grad=grad, Velocity=velocity)
    rule = update_rules.nesterov if use_nesterov else update_rules.momentum
    with no_grad():
        rate = _number("LearningRate", rate, param)
        return tuple(apply_by_steps(rule, param, grad, rate, velocity, mu))


@operator(
    "adam",
    "Param Grad LearningRate Moment1 Moment2 Beta1Pow Beta2Pow",
    "ParamOut Moment1Out Moment2Out Beta1PowOut Beta2PowOut",
    overrides={"Beta1Tensor": "beta1", "Beta2Tensor": "beta2"},
)
def adam(
    param: Tensor,
    grad: Tensor,
    rate: Tensor,
    first: Tensor,
    second: Tensor,
    power1: Tensor,
    power2: Tensor,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    lazy_mode: bool = False,
    min_row_size_to_use_multithread: int = 1000,
) -> tuple[Tensor, ...]:
    _check_like(param, Grad=grad, Moment1=first, Moment2=second)
    if lazy_mode and rows_of(param) is not None:
        raise UnsupportedError("lazy_mode needs fluid.optimizer.Adam")
    beta1, beta2 = float(np.float32(beta1)), float(np.float32(beta2))  # it shows in `1 - beta`
    with no_grad():
        root = P.sqrt(P.subtract(1, _number("Beta2Pow", power2, param)))
        correction = P.divide(root, P.subtract(1, _number("Beta1Pow", power1, param)))
        rate = P.multiply(_number("LearningRate", rate, param), correction)
        settings = beta1, 1 - beta1, beta2, 1 - beta2, epsilon
        stepped = apply_by_steps(update_rules.adam, param, grad, rate, first, second, *settings)
        return *stepped, P.multiply(power1, beta1), P.multiply(power2, beta2)
