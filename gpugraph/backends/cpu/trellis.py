"""The kernels of backends/trellis.py, over native/queue_trellis.cpp."""

from __future__ import annotations

from gpugraph.backends import trellis
from gpugraph.backends.base import Array
from gpugraph.backends.cpu.norms import NativeNorms

_MOST_DENSE_STATES = 64


class NativeTrellises(NativeNorms, trellis.Trellises):
    def offers(self, kernel: str, x: Array, axis: int) -> bool:
        if kernel in trellis.KERNELS:
            return trellis.suits(kernel, x, _MOST_DENSE_STATES)
        return super().offers(kernel, x, axis)

    def _walk(self, kernel: str, given: list[Array], results: list[Array]) -> None:
        getattr(self.queue, kernel)(*map(self._dense, given), *results)
