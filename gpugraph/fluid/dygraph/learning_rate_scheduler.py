"""Learning rates that change as training goes on.

An optimizer advances most of them at each step. The user advances `ReduceLROnPlateau` with
`step(loss)`, and those that go by epochs with `epoch()`.
"""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.core.undo import whole_or_none
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid.dygraph._epoch_schedules import (
    LambdaDecay,
    MultiStepDecay,
    ReduceLROnPlateau,
    StepDecay,
)
from gpugraph.fluid.dygraph._epoch_schedules import (
    _LearningRateEpochDecay as _LearningRateEpochDecay,
)
from gpugraph.fluid.dygraph._schedule import LearningRateDecay, Rate

__all__ = [
    "CosineDecay",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LambdaDecay",
    "LearningRateDecay",
    "LinearLrWarmup",
    "MultiStepDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceLROnPlateau",
    "StepDecay",
]

#: Where a warm-up of Paddle 2 or 3 keeps the state of the schedule that follows it.
INNER_STATE = "LinearWarmup_LR"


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
        self.boundaries, self.values, self.vars = boundaries, values, list(values)

    def _rate_on_host(self) -> Rate:
        pieces = zip(self.boundaries, self.vars, strict=False)
        return next((value for end, value in pieces if self.step_num < end), self.vars[-1])

    def step(self) -> Rate:
        """As in Paddle, a number before the last boundary and a tensor from there on."""
        early = any(self.step_num < end for end in self.boundaries)
        return self._rate_on_host() if early else super().step()

    def _coming_rate(self) -> Rate:
        return (
            self._rate_on_host()
            if type(self).step is PiecewiseDecay.step
            else super()._coming_rate()
        )


class _Periodic(LearningRateDecay):
    def __init__(
        self,
        learning_rate: Rate,
        decay_steps: float,
        decay_rate: float,
        staircase: bool = False,
        begin: int = 0,
        step: int = 1,
        dtype: str = "float32",
    ) -> None:
        super().__init__(begin, step, dtype)
        self.learning_rate, self.decay_rate, self.staircase = learning_rate, decay_rate, staircase
        self.decay_steps = self._positive("decay_steps", decay_steps)

    def _periods_passed(self) -> float:
        periods = self.step_num / self.decay_steps
        return math.floor(periods) if self.staircase else periods


class ExponentialDecay(_Periodic):
    """Multiplies the rate by `decay_rate` over each `decay_steps`; at their end if `staircase`."""

    def _rate_on_host(self) -> Rate:
        return self.learning_rate * self.decay_rate ** self._periods_passed()


class NaturalExpDecay(_Periodic):
    """As `ExponentialDecay`, with the factor `exp(-decay_rate)`."""

    def _rate_on_host(self) -> Rate:
        return self.learning_rate * math.exp(-self.decay_rate * self._periods_passed())


class InverseTimeDecay(_Periodic):
    """Divides the rate by `1 + decay_rate * step / decay_steps`."""

    def _rate_on_host(self) -> Rate:
        return self.learning_rate / (1 + self.decay_rate * self._periods_passed())


class PolynomialDecay(LearningRateDecay):
    """Falls to `end_learning_rate` at `decay_steps`, and with `cycle` at each multiple of it."""

    def __init__(
        self,
        learning_rate: Rate,
        decay_steps: float,
        end_learning_rate: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        begin: int = 0,
        step: int = 1,
        dtype: str = "float32",
    ) -> None:
        super().__init__(begin, step, dtype)
        self.learning_rate, self.end_learning_rate = learning_rate, end_learning_rate
        self.decay_steps = self._positive("decay_steps", decay_steps)
        self.power, self.cycle = power, cycle

    def _rate_on_host(self) -> Rate:
        done = self.step_num / self.decay_steps
        left = 1 - (done / max(math.ceil(done), 1) if self.cycle else min(done, 1))
        end = self.end_learning_rate
        return (self.learning_rate - end) * left**self.power + end


class CosineDecay(LearningRateDecay):
    """Falls to 0 along half a cosine over `epochs`, changing once in each."""

    def __init__(
        self,
        learning_rate: Rate,
        step_each_epoch: float,
        epochs: float,
        begin: int = 0,
        step: int = 1,
        dtype: str = "float32",
    ) -> None:
        super().__init__(begin, step, dtype)
        self.learning_rate, self.epochs = learning_rate, self._positive("epochs", epochs)
        self.step_each_epoch = self._positive("step_each_epoch", step_each_epoch)

    def _rate_on_host(self) -> Rate:
        epoch = math.floor(self.step_num / self.step_each_epoch)
        return self.learning_rate * (0.5 + 0.5 * math.cos(epoch * math.pi / self.epochs))


class NoamDecay(LearningRateDecay):
    """Rises linearly for `warmup_steps`, and then falls with the root of the step."""

    def __init__(
        self,
        d_model: float,
        warmup_steps: float,
        begin: int = 1,
        step: int = 1,
        dtype: str = "float32",
        learning_rate: Rate = 1.0,
    ) -> None:
        super().__init__(begin, step, dtype)
        self.d_model, self.learning_rate = d_model, learning_rate
        self.warmup_steps = self._positive("warmup_steps", warmup_steps)

    def _rate_on_host(self) -> Rate:
        warmed = min(self.step_num / self.warmup_steps, 1)
        fallen = warmed / math.sqrt(max(self.step_num, self.warmup_steps))
        return self.learning_rate * self.d_model**-0.5 * fallen


class LinearLrWarmup(LearningRateDecay):
    """Rises for `warmup_steps`, then is `learning_rate`: a number, or a schedule that ran along.

    As in Paddle 1.8's dygraph mode, it rises from 0 to `end_lr - start_lr`. Resumed from Paddle 2
    or 3, it rises from `start_lr` to `end_lr`, and the inner schedule waits for that.
    """

    _later_rule = False

    def __init__(
        self,
        learning_rate: Rate | LearningRateDecay,
        warmup_steps: float,
        start_lr: float,
        end_lr: float,
        begin: int = 1,
        step: int = 1,
        dtype: str = "float32",
    ) -> None:
        super().__init__(begin, step, dtype)
        if not isinstance(learning_rate, numbers.Real | Tensor | LearningRateDecay):
            raise ArgumentTypeError(
                "LinearLrWarmup: learning_rate must be a number or a schedule, "
                f"got {type(learning_rate).__name__}"
            )
        rise = self._positive("end_lr - start_lr", float(end_lr) - float(start_lr))
        self.learning_rate = learning_rate
        self._begins = begin, getattr(learning_rate, "step_num", 0)
        self.warmup_steps = self._positive("warmup_steps", warmup_steps)
        self.lr_ratio_before_warmup, self._start_lr = rise / warmup_steps, float(start_lr)
        if start_lr:
            warnings.warn(
                f"LinearLrWarmup: as in Paddle 1.8, the rate rises from 0 to {rise:g}, "
                f"not from start_lr={start_lr:g}",
                stacklevel=2,
            )

    def _warmed(self, ask: Callable[[LearningRateDecay], Rate]) -> Rate:
        """The rate, where `ask` gives that of an inner schedule."""
        early, later = self.step_num < self.warmup_steps, self.learning_rate
        risen = self.lr_ratio_before_warmup * self.step_num
        if early and self._later_rule:
            return self._start_lr + risen
        if isinstance(later, LearningRateDecay):
            later = ask(later)
        return risen if early else later

    def _rate_on_host(self) -> Rate:
        return self._warmed(lambda inner: inner._take_rate())

    def _rate_here(self) -> Rate:
        return self._warmed(lambda inner: inner._rate_here())

    def step(self) -> Rate:
        """As in Paddle, a number while it rises; and each call advances the inner schedule."""
        return self._warmed(lambda inner: inner())

    def _coming_rate(self) -> Rate:
        return (
            self._rate_on_host()
            if type(self).step is LinearLrWarmup.step
            else super()._coming_rate()
        )

    def state_dict(self) -> dict[str, Any]:
        """Under the rule of Paddle 2 and 3, it holds the inner schedule's state, as they do."""
        held, inner = super().state_dict(), self.learning_rate
        if self._later_rule:
            held[INNER_STATE] = inner.state_dict() if isinstance(inner, LearningRateDecay) else None
        return held

    @whole_or_none
    def set_dict(self, state_dict: Mapping[str, Any]) -> None:
        """An inner schedule that was not saved is put as many steps on as this one."""
        inner = self.learning_rate
        super().set_dict(state_dict)
        self._later_rule = INNER_STATE in state_dict
        if not isinstance(inner, LearningRateDecay):
            return
        if self._later_rule:
            inner.set_dict(state_dict[INNER_STATE] or {})
        elif "step_num" in (held := inner.state_dict()):
            begin, inner_begin = self._begins
            moved = (self.step_num - begin) // (self.step_size or 1) * inner.step_size
            inner.set_dict({**held, "step_num": inner_begin + moved})
