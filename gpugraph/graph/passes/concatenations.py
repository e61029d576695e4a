"""Finds the images that can be stored straight into the concatenation that reads them."""

from __future__ import annotations

from collections.abc import Sequence

from gpugraph.backends.base import Backend
from gpugraph.backends.layout import Index
from gpugraph.core.dtypes import FLOAT32
from gpugraph.graph.passes.fusion import count_uses
from gpugraph.graph.recorder import Value


def channel_ranges(joined: Value) -> list[tuple[Value, Index]]:
    """Each part of a concatenation along the channels, and where it goes."""
    found, start = [], 0
    batch, _, *image = map(range, joined.shape)
    for part in joined.args[0]:
        found.append((part, (batch, range(start, start := start + part.shape[1]), *image)))
    return found


def _stores_channels(x: Value, backend: Backend) -> bool:
    if x.kernel not in backend.storing_channels:
        return False
    extras = x.args[4:] if x.kernel == "conv2d" else ()
    return not extras or (len(extras) == 1 and extras[0].residual is None)


def find_parts(values: Sequence[Value], backend: Backend) -> dict[Value, tuple[Value, Index]]:
    """For each such image, its concatenation and its place there. It may be a concatenation too.

    An image that has other readers stays apart, since they would read it more slowly there.
    """
    uses = count_uses(values, ())
    parts: dict[Value, tuple[Value, Index]] = {}
    wholes: set[Value] = set()

    def is_movable(x: Value) -> bool:
        return x.dtype == FLOAT32 and x.home is None and 0 not in x.shape

    for value in values:
        joins_images = value.kernel == "concat" and len(value.shape) == 4 and value.args[1] == 1
        if not (joins_images and is_movable(value)):
            continue
        for x, index in channel_ranges(value):
            if uses[x] == 1 and is_movable(x) and (x in wholes or _stores_channels(x, backend)):
                parts[x] = value, index
                wholes.add(value)
    return parts
