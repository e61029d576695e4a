"""Sums for the metrics of a model of clicks."""

from __future__ import annotations

from typing import Any

from gpugraph.core.modes import state
from gpugraph.errors import ShapeError
from gpugraph.fluid import layers

__all__ = ["ctr_metric_bundle"]


def ctr_metric_bundle(input: Any, label: Any) -> tuple[Any, ...]:
    """Sums over all runs: squared and absolute errors, `input`, its sigmoid, `label`, and rows."""
    if input.shape != label.shape:
        raise ShapeError(f"ctr_metric_bundle: input has shape {input.shape}, label {label.shape}")
    stem, error = state.names("ctr_metric_bundle"), input - label
    ones = layers.fill_constant_batch_size_like(label, [-1, 1], "float32", 1)
    totals = []
    for x in layers.abs(error), layers.square(error), input, layers.sigmoid(input), label, ones:
        total = layers.create_global_var([1], 0, "float32", True, name=state.names(f"{stem}.tmp"))
        totals.append(layers.assign(total + layers.reduce_sum(x), total))
    return totals[1], totals[0], *totals[2:]
