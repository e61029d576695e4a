"""An optimizer's learning rate: a number, a schedule or a tensor."""

from __future__ import annotations

import math
import numbers
import warnings
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.lines import user_line
from gpugraph.core.modes import current_place, state
from gpugraph.core.tensor import Tensor
from gpugraph.core.undo import Restorable
from gpugraph.errors import ArgumentTypeError, ShapeError
from gpugraph.fluid.dygraph.learning_rate_scheduler import LearningRateDecay
from gpugraph.fluid.framework import default_main_program
from gpugraph.fluid.optimizer import _building
from gpugraph.ops import checks

Rate = float | LearningRateDecay | Tensor
_NUMBERS = float, numbers.Real  # the first test is the quick one


class Rated(Restorable):
    """The part of an optimizer that knows its rate. A number stays on the host until asked for."""

    def __init__(self, learning_rate: Rate) -> None:
        self._class_name = type(self).__name__
        if not isinstance(learning_rate, LearningRateDecay):
            learning_rate = self._single("learning_rate", learning_rate)
        self._learning_rate = learning_rate
        #: The rate of the latest step, by Program as in Paddle.
        self._latest_rates: dict[Any, float | Tensor] = {}
        #: What `_learning_rate` was at that step.
        self._rate_source: Rate | None = None
        #: By name, the array that a setting last had, and its number.
        self._numbers_read: dict[str, tuple[Any, float]] = {}

    def _on_host(self, name: str, setting: float | Tensor) -> float:
        """A tensor is read only when it has changed, since that waits for its device."""
        if not isinstance(setting, Tensor):
            return setting
        if setting._shared or self._numbers_read.get(name, [None])[0] is not setting._data:
            self._numbers_read[name] = setting._data, float(setting)
        return self._numbers_read[name][1]

    def _number(self, name: str, value: Any) -> float:
        if not isinstance(value, _NUMBERS):
            raise ArgumentTypeError(
                f"{self._class_name}: {name} must be a number, got {type(value).__name__}"
            )
        return float(value)

    def _single(self, name: str, value: Any) -> float | Tensor:
        """A number, or a tensor that holds one."""
        if not isinstance(value, Tensor):
            return self._number(name, value)
        checks.floats(f"{self._class_name}: {name}", value)
        if abs(math.prod(value._shape)) != 1:
            raise ShapeError(f"{self._class_name}: {name} has shape {value.shape}, expected [1]")
        return value

    def _create_global_learning_rate(self) -> None:
        """Settle the rate of this step. A schedule moves on."""
        if state.place is None:
            _building.create_rate(self)
            return
        given, program = self._learning_rate, default_main_program()
        if isinstance(given, LearningRateDecay):
            self._latest_rates[program] = self._single("the schedule's rate", given._take_rate())
        elif isinstance(given, Tensor) or program not in self._latest_rates:
            self._latest_rates[program] = self._single("learning_rate", given)
        elif not isinstance(self._rate_source, float) or given != self._rate_source:
            warnings.warn_explicit(
                f"{self._class_name}: as in Paddle 1.8, a number put in _learning_rate after the "
                "first step is ignored; use a schedule, or set_value on _global_learning_rate()",
                UserWarning,
                *user_line(),
            )
        self._rate_source = float(given) if isinstance(given, _NUMBERS) else given

    @property
    def _learning_rate_map(self) -> dict[Any, Any]:
        for program, rate in self._latest_rates.items():
            if not isinstance(rate, Tensor):
                place = current_place("_global_learning_rate")
                self._latest_rates[program] = made = P.full(place, (1,), rate, self._rate_dtype())
                made.persistable = True
        return self._latest_rates

    @_learning_rate_map.setter
    def _learning_rate_map(self, rates: dict[Any, Any]) -> None:
        self._latest_rates = rates

    def _rate_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    def _global_learning_rate(self, program: Any = None) -> Tensor | None:
        """The latest step's rate, or None. Without a schedule, changing it changes the rate."""
        if isinstance(self._learning_rate, Tensor):
            return self._learning_rate
        return self._learning_rate_map.get(program or default_main_program())

    def current_step_lr(self) -> float:
        """The learning rate of the latest step, or of the first if none was taken."""
        given = self._learning_rate
        latest = self._latest_rates.get(default_main_program())
        if latest is None or isinstance(given, Tensor):
            return float(given._coming_rate() if isinstance(given, LearningRateDecay) else given)
        return np.float64(float(latest))  # a NumPy scalar, as in Paddle
