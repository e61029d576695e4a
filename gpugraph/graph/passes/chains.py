"""Joins a depthwise convolution with the 1x1 ones around it, where a backend gains by it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.backends.base import NO_EPILOGUE, Backend, Window
from gpugraph.core.dtypes import FLOAT32
from gpugraph.graph.passes.fusion import count_uses, live
from gpugraph.graph.recorder import CONSTANT, Value


def _is_convolution(x: Value) -> bool:
    return x.kernel == "conv2d" and x.dtype == FLOAT32 and x.args[1].kernel == CONSTANT


def _is_pointwise(x: Value) -> bool:
    return _is_convolution(x) and x.args[2:4] == (Window((1, 1)), 1)


def _reach(window: Window) -> int:
    return window.dilation[0] * (window.size[0] - 1) + 1


def _is_depthwise(x: Value) -> bool:
    """With no row of windows that lies wholly in the padding."""
    if not _is_convolution(x):
        return False
    image, _, window, groups = x.args[:4]
    padding = max(window.before[0], window.after[0])
    return bool(1 < groups == x.shape[1] == image.shape[1] and padding < _reach(window))


def _stage(x: Value) -> list[Any]:
    return list(x.args[1:] if len(x.args) > 4 else (*x.args[1:], NO_EPILOGUE))


def join_chains(values: Sequence[Value], outputs: Sequence[Value], backend: Backend) -> list[Value]:
    """Rewrite the values in place, and return those that remain, in order."""
    uses = count_uses(values, outputs)
    readers = {value.args[0]: value for value in values if _is_pointwise(value)}

    def passes_on(x: Value, reach: int = 1) -> bool:
        is_private = uses[x] == 1 and _stage(x)[3].residual is None
        return is_private and backend.chains_through(x.shape, reach)

    for middle in filter(_is_depthwise, values):
        chain = [middle]
        if _is_pointwise(middle.args[0]) and passes_on(middle.args[0], _reach(middle.args[2])):
            chain.insert(0, middle.args[0])
        if middle in readers and passes_on(middle):
            chain.append(readers[middle])
        if len(chain) > 1:
            last = chain[-1]
            last.kernel, last.args = "conv2d_chain", (chain[0].args[0], list(map(_stage, chain)))
    return live(values, outputs)
