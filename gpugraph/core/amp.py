"""The mode of mixed precision, which a thread holds as `state.amp`."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpugraph.backends import precision
from gpugraph.backends.layout import DType
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.places import Place


class Amp(NamedTuple):
    #: What products compute in. With float32, 16-bit inputs are only converted back.
    dtype: DType
    #: The types of the operators that the user has moved to 16 bits, and to float32.
    low: frozenset[str] = frozenset()
    full: frozenset[str] = frozenset()
    #: The fluid.dygraph.amp.LossScale that `backward` and the optimizers answer to, if any.
    scaler: Any = None

    def precision_of(self, declared: Any) -> str:
        """The "low", "follow" or "full" of an operator."""
        if self.dtype == FLOAT32 or declared.type in self.full:
            return "full"
        own: str = declared.precision
        return "low" if declared.type in self.low else own


def pays(place: Place, dtype: DType) -> bool:
    """Whether training on `place` gains from activations of this dtype."""
    return place._backend.precision(dtype).storage != FLOAT32


def for_guard(place: Place, outer: Amp | None) -> Amp | None:
    """The mode that a guard on `place` starts with."""
    if outer is None and precision.asked_for() == "bfloat16":
        outer = Amp(precision.BFLOAT16)
    return outer if outer is not None and pays(place, outer.dtype) else None
