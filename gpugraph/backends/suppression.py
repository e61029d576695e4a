"""A kernel that only a GPU has. On the CPU, detection/overlaps.py reads the boxes in place."""

from __future__ import annotations

from abc import ABC, abstractmethod

from gpugraph.backends.base import Array


class Suppressing(ABC):
    @abstractmethod
    def suppress(
        self, boxes: Array, eligible: Array, threshold: float, eta: float, extra: int, most: int
    ) -> Array:
        """Whether each `eligible` box is among the `most` first that no better survivor overlaps.

        `boxes` is float32 or float64 [image, box, 4], best first. `extra` is 1 if a box includes
        both of its ends. An `eta` below 1 shrinks a threshold above 0.5 after each survivor.
        """
