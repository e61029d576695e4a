"""`paddle.fluid.average`."""

from __future__ import annotations

from typing import Any

from gpugraph.errors import ArgumentError
from gpugraph.fluid.metrics import _amount

__all__ = ["WeightedAverage"]


class WeightedAverage:
    """The running weighted mean of numbers or arrays."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget what was added."""
        self.numerator: Any = None
        self.denominator: Any = None

    def add(self, value: Any, weight: Any) -> None:
        """Count `value` with this weight."""
        term = _amount("value", value) * _amount("weight", weight, single=True)
        if self.numerator is None:
            self.numerator, self.denominator = term, 1 * weight
        else:
            self.numerator, self.denominator = self.numerator + term, self.denominator + weight

    def eval(self) -> Any:
        """The mean so far."""
        if self.numerator is None:
            raise ArgumentError("WeightedAverage has no data; call add first")
        return self.numerator / self.denominator
