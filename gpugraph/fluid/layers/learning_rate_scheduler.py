"""Schedules under their static-graph names, which in dygraph mode return the schedule object."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from gpugraph.core.tensor import Tensor
from gpugraph.fluid.dygraph import learning_rate_scheduler as schedules
from gpugraph.fluid.dygraph.learning_rate_scheduler import LearningRateDecay
from gpugraph.ops.tensor import creation

__all__ = [
    "cosine_decay",
    "exponential_decay",
    "inverse_time_decay",
    "linear_lr_warmup",
    "natural_exp_decay",
    "noam_decay",
    "piecewise_decay",
    "polynomial_decay",
]


def _decay_step_counter(begin: int = 0) -> Tensor:
    """A static graph's count of steps. In dygraph mode it stays at `begin`, as in Paddle."""
    warnings.warn(
        "_decay_step_counter never advances in dygraph mode, so a rate made from it is constant; "
        "subclass LearningRateDecay and compute the rate from self.step_num",
        stacklevel=2,
    )
    return creation.fill_constant(shape=(1,), value=float(begin))


def noam_decay(d_model: float, warmup_steps: int, learning_rate: float = 1.0) -> LearningRateDecay:
    """A rate that rises for `warmup_steps`, and then falls with the root of the step."""
    return schedules.NoamDecay(d_model, warmup_steps, learning_rate=learning_rate)


def piecewise_decay(boundaries: Sequence[float], values: Sequence[float]) -> LearningRateDecay:
    """`values[i]` before step `boundaries[i]`, and the last value from the last boundary on."""
    return schedules.PiecewiseDecay(boundaries, values, 0)


def exponential_decay(
    learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> LearningRateDecay:
    """Multiplies the rate by `decay_rate` over each `decay_steps`; at their end if `staircase`."""
    return schedules.ExponentialDecay(learning_rate, decay_steps, decay_rate, staircase)


def natural_exp_decay(
    learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> LearningRateDecay:
    """As `exponential_decay`, with the factor `exp(-decay_rate)`."""
    return schedules.NaturalExpDecay(learning_rate, decay_steps, decay_rate, staircase)


def inverse_time_decay(
    learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> LearningRateDecay:
    """Divides the rate by `1 + decay_rate * step / decay_steps`."""
    return schedules.InverseTimeDecay(learning_rate, decay_steps, decay_rate, staircase)


def polynomial_decay(
    learning_rate: float,
    decay_steps: int,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> LearningRateDecay:
    """Falls to `end_learning_rate` at `decay_steps`, and with `cycle` at each multiple of it."""
    return schedules.PolynomialDecay(learning_rate, decay_steps, end_learning_rate, power, cycle)


def cosine_decay(learning_rate: float, step_each_epoch: int, epochs: int) -> LearningRateDecay:
    """Falls to 0 along half a cosine over `epochs`, changing once in each."""
    return schedules.CosineDecay(learning_rate, step_each_epoch, epochs)


def linear_lr_warmup(
    learning_rate: float | LearningRateDecay, warmup_steps: int, start_lr: float, end_lr: float
) -> LearningRateDecay:
    """Rises from 0 to `end_lr - start_lr` over `warmup_steps`, and then is `learning_rate`."""
    return schedules.LinearLrWarmup(learning_rate, warmup_steps, start_lr, end_lr)
