"""A stand-in for a device, on which work only starts the compilation of its kernels."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.launch.kernel import Kernel
from gpugraph.backends.cuda.runtime import nvrtc
from gpugraph.backends.cuda.runtime.device import Device


class Rehearsal:
    """It has nothing that could change an array, since the work is given the real ones."""

    keeps_time = False

    def __init__(self, device: Device) -> None:
        self.id, self.identity, self.array_type = device.id, device.identity, device.array_type
        self.capability, self.processors = device.capability, device.processors
        self.allocate, self.view, self.mailbox = device.allocate, device.view, device.mailbox

    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        nvrtc.start(kernel, self.capability)

    def upload(self, source: NDArray[Any], target: Array, pinned: bool = False) -> None:
        pass

    def download(self, source: Array, target: NDArray[Any]) -> None:
        target[...] = 0
