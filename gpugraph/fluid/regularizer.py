"""Weight decay, which an optimizer adds to the gradient."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any, cast

from gpugraph import primitives as P
from gpugraph.core.modes import switched
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentTypeError
from gpugraph.primitives import multi_tensor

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


#: The decayed gradient for the regularizers that run on many parameters in one kernel.
_RULES: dict[type, multi_tensor.Rule] = {
    L1DecayRegularizer: lambda value, grad, coefficient: [value.sign() * coefficient + grad],
    L2DecayRegularizer: lambda value, grad, coefficient: [value * coefficient + grad],
}


def append_regularization_ops(
    parameters_and_grads: Iterable[tuple[Parameter, Tensor]],
    regularization: WeightDecayRegularizer | None = None,
) -> list[tuple[Parameter, Tensor]]:
    """The gradients with each parameter's own weight decay, or else with `regularization`."""
    pairs = list(parameters_and_grads)
    rows: dict[type, dict[int, tuple[Tensor, Tensor, float]]] = {kind: {} for kind in _RULES}
    with switched(recording=False):
        for i, (parameter, grad) in enumerate(pairs):
            decay = parameter.regularizer or regularization
            if decay is None or grad is None:
                continue
            alike = (grad._shape, grad._dtype) == (parameter._shape, parameter._dtype)
            if alike and type(decay) in _RULES:
                coefficient = float(cast(_Penalty, decay)._regularization_coeff)
                rows[type(decay)][i] = parameter, grad, coefficient
            else:
                pairs[i] = parameter, grad + decay(parameter, grad, None)
    for kind, group in rows.items():
        for i, (grad,) in zip(
            group, multi_tensor.apply_to_tensors(_RULES[kind], list(group.values())), strict=True
        ):
            pairs[i] = pairs[i][0], grad
    return pairs


L1Decay = L1DecayRegularizer
L2Decay = L2DecayRegularizer
