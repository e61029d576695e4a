"""Learning rates that change as training goes on. An optimizer advances one at each step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpugraph.core.dtypes import numpy_dtype
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, WeightsError
from gpugraph.ops import primitives as P

__all__ = ["LearningRateDecay", "NoamDecay", "PiecewiseDecay"]


class LearningRateDecay:
    """Base class of the schedules. A subclass gives `step`, the rate at `step_num`."""

    def __init__(self, begin: int = 0, step: int = 1, dtype: str = "float32") -> None:
        self.step_num, self.step_size, self.dtype = begin, step, dtype

    def step(self) -> float | Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define step()")

    def create_lr_var(self, lr: float) -> Tensor:
        """`lr` as a tensor of one element."""
        return P.full(current_place("create_lr_var"), (1,), float(lr), numpy_dtype(self.dtype))

    def __call__(self) -> Tensor:
        """The rate of this step. The schedule then moves on."""
        rate = self.step()
        self.step_num += self.step_size
        return rate if isinstance(rate, Tensor) else self.create_lr_var(rate)

    def _advance(self) -> float:
        """As a call, but without a trip to the device unless a subclass asks for one."""
        if type(self).__call__ is not LearningRateDecay.__call__:
            return float(self())
        rate = float(self.step())
        self.step_num += self.step_size
        return rate

    def _state_keys(self) -> None:
        """Paddle's hook, by which a subclass names the attributes to save."""
        self.keys = ["step_num"]

    def state_dict(self) -> dict[str, Any]:
        """Where the schedule stands."""
        self._state_keys()
        held = {key: getattr(self, key) for key in self.keys if hasattr(self, key)}
        return {k: v.numpy().item() if isinstance(v, Tensor) else v for k, v in held.items()}

    def set_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from where `state_dict` was taken."""
        self._state_keys()
        if missing := [key for key in self.keys if key not in state_dict]:
            raise WeightsError(f"the state of {type(self).__name__} lacks {', '.join(missing)}")
        for key in self.keys:
            setattr(self, key, state_dict[key])


class PiecewiseDecay(LearningRateDecay):
    """`values[i]` before step `boundaries[i]`, and the last value from the last boundary on."""

    def __init__(
        self,
        boundaries: Sequence[float],
        values: Sequence[float],
        begin: int,
        step: int = 1,
        dtype: str = "float32",
    ) -> None:
        super().__init__(begin, step, dtype)
        if len(values) < max(len(boundaries), 1):
            raise ArgumentError(
                f"PiecewiseDecay: {len(boundaries)} boundaries need {len(boundaries) + 1} values, "
                f"got {len(values)}"
            )
        self.boundaries, self.values = boundaries, values

    def step(self) -> float:
        for boundary, value in zip(self.boundaries, self.values, strict=False):
            if self.step_num < boundary:
                return float(value)
        return float(self.values[-1])


class NoamDecay(LearningRateDecay):
    """Rises linearly for `warmup_steps`, and then falls with the root of the step."""

    def __init__(
        self,
        d_model: int,
        warmup_steps: int,
        begin: int = 1,
        step: int = 1,
        dtype: str = "float32",
        learning_rate: float = 1.0,
    ) -> None:
        super().__init__(begin, step, dtype)
        self.d_model, self.warmup_steps, self.learning_rate = d_model, warmup_steps, learning_rate

    def step(self) -> float:
        warmed = min(self.step_num / self.warmup_steps, 1)
        peak = self.learning_rate / math.sqrt(self.d_model * max(self.step_num, self.warmup_steps))
        return warmed * peak
