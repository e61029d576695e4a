"""Memory for what a recorded call needs only while it runs, such as packed weights."""

from __future__ import annotations

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import Array
from gpugraph.backends.cpu._native import empty
from gpugraph.backends.cpu.programs import FLOAT32
from gpugraph.backends.layout import Order, Shape


class Scratch:
    """The calls of a plan use the same few blocks in turn, which then stay in the cache."""

    def __init__(self) -> None:
        self._free: list[Array] = []
        self._taken: list[Array] = []

    def floats(self, shape: Shape, order: Order = ()) -> Array:
        size = layout.byte_size(shape, FLOAT32)
        at = next((i for i, block in enumerate(self._free) if len(block) >= size), None)
        if at is None:
            # Rounding up keeps the blocks few. Pages that no call reaches cost nothing.
            block = empty((1 << max(size - 1, 1).bit_length(),), np.dtype(np.uint8), ())
        else:
            block = self._free.pop(at)
        self._taken.append(block)
        strides = layout.dense(shape, FLOAT32, order or None).strides
        return np.ndarray(shape, FLOAT32, block, strides=strides)

    def release(self) -> None:
        """The call that took blocks has been recorded."""
        if self._taken:
            self._free, self._taken = sorted(self._free + self._taken, key=len), []
