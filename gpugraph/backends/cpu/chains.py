"""Runs a depthwise convolution and its 1x1 neighbours by bands of rows.

Each thread takes some bands through all the stages, in buffers of its own that stay in its cache.
Every result is summed just as the separate kernels would sum it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gpugraph.backends.base import Array, Window
from gpugraph.backends.cpu._native import cache_floats
from gpugraph.backends.cpu.convolution import ConvolutionLowering
from gpugraph.backends.cpu.lowering import Room
from gpugraph.backends.cpu.threads import default_count, get_num_threads
from gpugraph.backends.layout import CHANNELS_LAST, Shape

#: The share of the second-level cache for a band's buffers.
_CACHE_SHARE = 0.5
#: With room for fewer rows than this, the rows that bands share would cost more than is saved.
_LEAST_ROWS = 5
#: A plan made for one thread can still use this many later.
_SPARE_LANES = 4

#: The arguments of `conv2d` that follow the image.
Stage = Sequence[Any]


def pays(shape: Shape, reach: int) -> bool:
    """Whether an image is too large for the cache, but a band of it is not.

    Windows of `reach` rows read it, and a band must be taller than what it keeps for the next.
    """
    room = cache_floats() * _CACHE_SHARE
    return max(_LEAST_ROWS, 2 * reach - 1) * shape[1] * shape[3] <= room < math.prod(shape)


def lane_count() -> int:
    """How many queues a call is shared among."""
    threads = get_num_threads()
    return threads if threads > 1 else min(default_count(), _SPARE_LANES)


def _rows(image: Array, start: int, stop: int) -> Array:
    return image[:, :, start:stop]


class _Chain:
    def __init__(self, x: Array, stages: Sequence[Stage], out: Array) -> None:
        self.x, self.out = x, out
        middle = next(i for i, stage in enumerate(stages) if stage[2] > 1)
        self.before, self.depthwise = stages[:middle], stages[middle]
        self.after = stages[middle + 1 :]
        self.window: Window = self.depthwise[1]
        self.channels: int = self.depthwise[2]
        self.reach = (self.window.size[0] - 1) * self.window.dilation[0] + 1

    def bands(self, lanes: int) -> list[tuple[int, int, int]]:
        """The image, first row and end row of each, in numbers that the lanes share evenly."""
        batch, _, height, width = self.out.shape
        stride = self.window.stride[0]
        wide = self.channels * self.x.shape[3] if self.before else 0
        room = cache_floats() * _CACHE_SHARE - wide * max(self.reach - stride, 0)
        tallest = room // (wide * stride + self.channels * width * len(self.after))
        unit = lanes // math.gcd(lanes, batch)
        count = min(math.ceil(height / max(tallest, 1) / unit) * unit, height)
        cuts = [height * i // count for i in range(count + 1)]
        return [(n, cuts[i], cuts[i + 1]) for n in range(batch) for i in range(count)]

    def record(
        self, lowering: ConvolutionLowering, bands: list[tuple[int, int, int]], room: Room
    ) -> bool:
        stride, (top, left) = self.window.stride[0], self.window.before
        tallest = max(end - first for _, first, end in bands)
        shape = (1, self.channels, (tallest - 1) * stride + self.reach, self.x.shape[3])
        wide = room(shape, CHANNELS_LAST) if self.before else None
        shape = (1, self.channels, tallest, self.out.shape[3])
        narrow = room(shape, CHANNELS_LAST) if self.after else None
        calls = []
        held = (-1, 0, 0)  # the image and the rows that `wide` holds
        for n, first, end in bands:
            start = max(first * stride - top, 0)
            stop = min((end - 1) * stride - top + self.reach, self.x.shape[2])
            source = _rows(self.x[n : n + 1], start, stop)
            if wide is not None:
                shared, skip = held[2] - start, start - held[1]
                if held[0] == n and 0 < shared < stop - start:
                    # They move up in pieces that do not overlap their new places.
                    for at in range(0, shared, skip) if skip else ():
                        kept = _rows(wide, at + skip, min(at + skip, shared) + skip)
                        lowering.queue.copy(kept, _rows(wide, at, at + kept.shape[2]))
                else:
                    shared = 0
                fresh, source = source[:, :, shared:], _rows(wide, 0, stop - start)
                calls.append(lowering.conv2d(fresh, *self.before[0], out=source[:, :, shared:]))
                held = (n, start, stop)

            weight, window, *rest = self.depthwise
            stage: Stage = (
                weight,
                window._replace(before=(start + top - first * stride, left)),
                *rest,
            )
            if narrow is not None:
                source = lowering.conv2d(source, *stage, out=_rows(narrow, 0, end - first))
                if source is None:
                    return False
                stage = self.after[0]
            weight, window, groups, epilogue, *rest = stage
            if epilogue.residual is not None:
                epilogue = epilogue._replace(residual=epilogue.residual[n : n + 1, :, first:end])
            out = _rows(self.out[n : n + 1], first, end)
            calls.append(lowering.conv2d(source, weight, window, groups, epilogue, *rest, out=out))
        return all(call is not None for call in calls)


def record(
    x: Array,
    stages: Sequence[Stage],
    out: Array,
    room: Room,
    new_lowering: Callable[[], ConvolutionLowering],
) -> tuple[Any, ...] | None:
    """Queues to run side by side, or None if a stage has no native form."""
    chain, lanes = _Chain(x, stages, out), lane_count()
    bands = chain.bands(lanes)
    lanes = min(lanes, len(bands))
    queues = []
    for lane in range(lanes):
        lowering = new_lowering()
        own = bands[len(bands) * lane // lanes : len(bands) * (lane + 1) // lanes]
        if not chain.record(lowering, own, room):
            return None
        queues.append(lowering.queue)
    return tuple(queues)
