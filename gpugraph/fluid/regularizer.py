"""Weight decay, which an optimizer adds to the gradient."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

from gpugraph.core.modes import switched
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentTypeError
from gpugraph.ops import primitives as P

__all__ = [
    "L1Decay",
    "L1DecayRegularizer",
    "L2Decay",
    "L2DecayRegularizer",
    "WeightDecayRegularizer",
    "append_regularization_ops",
]


class WeightDecayRegularizer:
    """Base class of the regularizers. A call gives the term to add to the gradient."""

    def __call__(self, param: Tensor, grad: Tensor, block: Any) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(param, grad, block)")


class _Penalty(WeightDecayRegularizer):
    def __init__(self, regularization_coeff: float = 0.0) -> None:
        if not isinstance(regularization_coeff, numbers.Real):
            raise ArgumentTypeError(
                f"{type(self).__name__}: regularization_coeff must be a number, "
                f"got {type(regularization_coeff).__name__}"
            )
        self._regularization_coeff: float = regularization_coeff


class L1DecayRegularizer(_Penalty):
    """Adds the coefficient times the parameter's sign."""

    def __call__(self, param: Tensor, grad: Tensor, block: Any) -> Tensor:
        return P.multiply(P.sign(param), float(self._regularization_coeff))

    def __str__(self) -> str:
        return f"L1Decay, regularization_coeff={self._regularization_coeff:f}"


class L2DecayRegularizer(_Penalty):
    """Adds the coefficient times the parameter."""

    def __call__(self, param: Tensor, grad: Tensor, block: Any) -> Tensor:
        return P.multiply(param, float(self._regularization_coeff))

    def __str__(self) -> str:
        return f"L2Decay, regularization_coeff={self._regularization_coeff:f}"


def append_regularization_ops(
    parameters_and_grads: Iterable[tuple[Parameter, Tensor]],
    regularization: WeightDecayRegularizer | None = None,
) -> list[tuple[Parameter, Tensor]]:
    """The gradients with each parameter's own weight decay, or else with `regularization`."""
    decayed = []
    with switched(recording=False):
        for parameter, grad in parameters_and_grads:
            decay = parameter.regularizer or regularization
            if decay is None or grad is None:
                decayed.append((parameter, grad))
            else:
                decayed.append((parameter, grad + decay(parameter, grad, None)))
    return decayed


L1Decay = L1DecayRegularizer
L2Decay = L2DecayRegularizer
