"""Learning-rate schedules: operators of a static graph, or in dygraph mode the schedule object."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid.dygraph import learning_rate_scheduler as schedules
from gpugraph.fluid.layers._blocks import Switch
from gpugraph.fluid.layers._creation import (
    assign,
    autoincreased_step_counter,
    create_global_var,
    fill_constant,
)
from gpugraph.ops import methods
from gpugraph.ops.math import binary, unary
from gpugraph.static.program import default_main_program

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

Rate = float | Tensor


def _decay_step_counter(begin: int = 0) -> Tensor:
    """A static graph's count of runs. In dygraph mode it stays at `begin`, as in Paddle."""
    if state.place is None:
        return methods.astype(autoincreased_step_counter("@LR_DECAY_COUNTER@", begin), "float32")
    warnings.warn(
        "_decay_step_counter never advances in dygraph mode, so a rate made from it is constant; "
        "subclass LearningRateDecay and compute the rate from self.step_num",
        stacklevel=2,
    )
    return _constant(begin)


def _constant(value: float, dtype: Any = "float32") -> Tensor:
    return fill_constant([1], dtype, float(value))


@contextmanager
def _step(begin: int = 0, **divisors: Any) -> Iterator[Any]:
    """The count of runs, for operators that a test clone leaves out."""
    for name, value in divisors.items():
        if not isinstance(value, Tensor) and not value > 0:
            raise ArgumentError(f"{name} is {value}, expected more than 0")
    with default_main_program()._lr_schedule_guard():
        yield _decay_step_counter(begin)


@contextmanager
def _periods(decay_steps: float, staircase: bool) -> Iterator[Any]:
    with _step(decay_steps=decay_steps) as step:
        yield unary.floor(step / decay_steps) if staircase else step / decay_steps


def noam_decay(d_model: float, warmup_steps: int, learning_rate: Rate = 1.0) -> Any:
    """A rate that rises for `warmup_steps`, and then falls with the root of the step."""
    if state.place is not None:
        return schedules.NoamDecay(d_model, warmup_steps, learning_rate=learning_rate)
    with _step(1, d_model=d_model, warmup_steps=warmup_steps) as step:
        lower = binary.elementwise_min(step**-0.5, step * warmup_steps**-1.5)
        return lower * (learning_rate * d_model**-0.5)


def piecewise_decay(boundaries: Sequence[float], values: Sequence[float]) -> Any:
    """`values[i]` before step `boundaries[i]`, and the last value from the last boundary on."""
    if state.place is not None:
        return schedules.PiecewiseDecay(boundaries, values, 0)
    if len(values) != len(boundaries) + 1:
        raise ArgumentError(
            f"piecewise_decay: {len(boundaries)} boundaries need {len(boundaries) + 1} values, "
            f"got {len(values)}"
        )
    with _step() as step:
        rate = create_global_var([1], 0.0, "float32", True, name="learning_rate")
        if not len(boundaries):
            return assign(_constant(values[0]), rate)
        with Switch() as switch:
            for boundary, value in zip(boundaries, values, strict=False):
                with switch.case(step < float(boundary)):
                    assign(_constant(value), rate)
            with switch.default():
                assign(_constant(values[-1]), rate)
        return rate


def exponential_decay(
    learning_rate: Rate, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Any:
    """Multiplies the rate by `decay_rate` over each `decay_steps`; at their end if `staircase`."""
    if state.place is not None:
        return schedules.ExponentialDecay(learning_rate, decay_steps, decay_rate, staircase)
    with _periods(decay_steps, staircase) as periods:
        return decay_rate**periods * learning_rate


def natural_exp_decay(
    learning_rate: Rate, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Any:
    """As `exponential_decay`, with the factor `exp(-decay_rate)`."""
    if state.place is not None:
        return schedules.NaturalExpDecay(learning_rate, decay_steps, decay_rate, staircase)
    with _periods(decay_steps, staircase) as periods:
        return unary.exp(periods * -decay_rate) * learning_rate


def inverse_time_decay(
    learning_rate: Rate, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Any:
    """Divides the rate by `1 + decay_rate * step / decay_steps`."""
    if state.place is not None:
        return schedules.InverseTimeDecay(learning_rate, decay_steps, decay_rate, staircase)
    with _periods(decay_steps, staircase) as periods:
        return learning_rate / (periods * decay_rate + 1)


def polynomial_decay(
    learning_rate: Rate,
    decay_steps: int,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> Any:
    """Falls to `end_learning_rate` at `decay_steps`, and with `cycle` at each multiple of it."""
    if state.place is not None:
        return schedules.PolynomialDecay(
            learning_rate, decay_steps, end_learning_rate, power, cycle
        )
    with _step(decay_steps=decay_steps) as step:
        length: Any = decay_steps if isinstance(decay_steps, Tensor) else _constant(decay_steps)
        if cycle:
            length = length * binary.elementwise_max(unary.ceil(step / decay_steps), _constant(1))
        # A true division, so that the last step leaves exactly 0 to take the power of.
        left = 1 - binary.elementwise_min(step, length) / length
        return left**power * (learning_rate - end_learning_rate) + end_learning_rate


def cosine_decay(learning_rate: Rate, step_each_epoch: int, epochs: int) -> Any:
    """Falls to 0 along half a cosine over `epochs`, changing once in each."""
    if state.place is not None:
        return schedules.CosineDecay(learning_rate, step_each_epoch, epochs)
    with _step(step_each_epoch=step_each_epoch, epochs=epochs) as step:
        epoch: Any = unary.floor(step / step_each_epoch)
        return (unary.cos(epoch * math.pi / epochs) + 1) * (learning_rate * 0.5)


def linear_lr_warmup(learning_rate: Any, warmup_steps: int, start_lr: float, end_lr: float) -> Any:
    """Rises from `start_lr` to `end_lr` over `warmup_steps`, and then is `learning_rate`.

    In dygraph mode, as in Paddle, it rises from 0 to `end_lr - start_lr`.
    """
    if state.place is not None:
        return schedules.LinearLrWarmup(learning_rate, warmup_steps, start_lr, end_lr)
    with _step() as step:
        later = learning_rate if isinstance(learning_rate, Tensor) else _constant(learning_rate)
        rate = create_global_var([1], 0.0, later.dtype, True, name="learning_rate_warmup")
        if warmup_steps <= 0:
            return assign(later, rate)
        with Switch() as switch:
            with switch.case(step < float(warmup_steps)):
                risen = step / float(warmup_steps) * (float(end_lr) - float(start_lr))
                assign(methods.astype(risen + float(start_lr), later.dtype), rate)
            with switch.default():
                assign(later, rate)
        return rate
