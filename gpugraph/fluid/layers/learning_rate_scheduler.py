"""Schedules under their static-graph names, which in dygraph mode return the schedule object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `dygraph` imports `layers`, so the functions import these late
    from gpugraph.fluid.dygraph.learning_rate_scheduler import NoamDecay, PiecewiseDecay

__all__ = ["noam_decay", "piecewise_decay"]


def noam_decay(d_model: int, warmup_steps: int, learning_rate: float = 1.0) -> NoamDecay:
    """A rate that rises for `warmup_steps`, and then falls with the root of the step."""
    from gpugraph.fluid.dygraph.learning_rate_scheduler import NoamDecay

    return NoamDecay(d_model, warmup_steps, learning_rate=learning_rate)


def piecewise_decay(boundaries: Sequence[float], values: Sequence[float]) -> PiecewiseDecay:
    """`values[i]` before step `boundaries[i]`, and the last value from the last boundary on."""
    from gpugraph.fluid.dygraph.learning_rate_scheduler import PiecewiseDecay

    return PiecewiseDecay(boundaries, values, 0)
