"""The base class of the learning-rate schedules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpugraph import primitives as P
from gpugraph.core.dtypes import numpy_dtype
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import Tensor
from gpugraph.core.undo import Restorable, whole_or_none
from gpugraph.errors import ArgumentError, WeightsError

#: A number, or a tensor that holds one.
Rate = Any


class LearningRateDecay(Restorable):
    """Base class of the schedules. A subclass gives `step`, the rate at `step_num`."""

    def __init__(self, begin: int = 0, step: int = 1, dtype: str = "float32") -> None:
        self.step_num, self.step_size, self.dtype = begin, step, dtype

    def _rate_on_host(self) -> Rate:
        """What `step` gives, left on the host if it can be."""
        raise NotImplementedError(f"{type(self).__name__} must define step()")

    def step(self) -> Rate:
        """The rate at `step_num`."""
        return self._as_tensor(self._rate_on_host())

    def create_lr_var(self, lr: float) -> Tensor:
        """`lr` as a tensor of one element."""
        return P.full(current_place("create_lr_var"), (1,), float(lr), numpy_dtype(self.dtype))

    def _as_tensor(self, rate: Rate) -> Tensor:
        return rate if isinstance(rate, Tensor) else self.create_lr_var(rate)

    def __call__(self) -> Tensor:
        """The rate of this step. The schedule then moves on."""
        rate = self._as_tensor(self.step())
        self.step_num += self.step_size
        return rate

    def _coming_rate(self) -> Rate:
        """The coming step's rate, without a trip to the device unless a subclass asks for one."""
        rate = self._rate_on_host() if type(self).step is LearningRateDecay.step else self.step()
        return rate if isinstance(rate, Tensor) else float(rate)

    def _take_rate(self) -> Rate:
        """Likewise, but moving on as a call does."""
        if type(self).__call__ is not LearningRateDecay.__call__:
            return self()
        rate = self._coming_rate()
        self.step_num += self.step_size
        return rate

    def _rate_here(self) -> Rate:
        """The rate that its own settings give where it stands. Nothing moves."""
        return self._coming_rate()

    def _positive(self, name: str, value: float) -> float:
        if not value > 0:
            raise ArgumentError(f"{type(self).__name__}: {name} is {value}, expected above 0")
        return value

    def _below_one(self, decay_rate: float) -> float:
        if not decay_rate < 1:
            raise ArgumentError(
                f"{type(self).__name__}: decay_rate is {decay_rate}, expected below 1"
            )
        return decay_rate

    def _state_keys(self) -> None:
        """Paddle's hook, by which a subclass names the attributes to save."""
        self.keys = ["step_num"]

    def state_dict(self) -> dict[str, Any]:
        """Where the schedule stands."""
        self._state_keys()
        held = {key: getattr(self, key) for key in self.keys if hasattr(self, key)}
        return {k: v.numpy().item() if isinstance(v, Tensor) else v for k, v in held.items()}

    @whole_or_none
    def set_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from where `state_dict` was taken."""
        self._state_keys()
        if missing := [key for key in self.keys if key not in state_dict]:
            raise WeightsError(f"the state of {type(self).__name__} lacks {', '.join(missing)}")
        for key in self.keys:
            setattr(self, key, state_dict[key])
