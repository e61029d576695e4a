"""Weight decay, which an optimizer adds to the gradient."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from gpugraph.core.tensor import Tensor
from gpugraph.ops import primitives as P

__all__ = [
    "L1Decay",
    "L1DecayRegularizer",
    "L2Decay",
    "L2DecayRegularizer",
    "WeightDecayRegularizer",
]


@dataclass
class WeightDecayRegularizer(ABC):
    """Base class of the regularizers."""

    regularization_coeff: float = 0.0

    @abstractmethod
    def _slope(self, parameter: Tensor) -> Tensor: ...

    def _decayed(self, parameter: Tensor, grad: Tensor) -> Tensor:
        return P.multiply_add(self._slope(parameter), float(self.regularization_coeff), grad)


class L1DecayRegularizer(WeightDecayRegularizer):
    """Adds the coefficient times the parameter's sign."""

    def _slope(self, parameter: Tensor) -> Tensor:
        return P.sign(parameter)


class L2DecayRegularizer(WeightDecayRegularizer):
    """Adds the coefficient times the parameter."""

    def _slope(self, parameter: Tensor) -> Tensor:
        return parameter


L1Decay = L1DecayRegularizer
L2Decay = L2DecayRegularizer
