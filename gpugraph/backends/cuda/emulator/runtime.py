"""CUDA's rules for contexts: choosing a device opens one, which exclusive mode may refuse."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from gpugraph.errors import DeviceError

#: Names a folder. The processes that share it share their devices, which are in exclusive mode.
EXCLUSIVE_VARIABLE = "GPUGRAPH_CUDA_EXCLUSIVE"


class _Thread(threading.local):
    device_id = 0


class EmulatedRuntime:
    def __init__(self) -> None:
        #: The devices on which this process has a context. It keeps them until it ends.
        self.opened: set[int] = set()
        self._thread = _Thread()

    def current(self) -> int:
        return self._thread.device_id

    def choose(self, device_id: int) -> None:
        if device_id not in self.opened and (folder := os.environ.get(EXCLUSIVE_VARIABLE)):
            _claim(Path(folder, str(device_id)))
        self.opened.add(device_id)
        self._thread.device_id = device_id

    def is_open(self, device_id: int) -> bool:
        return device_id in self.opened


def _claim(card: Path) -> None:
    descriptor = os.open(card, os.O_RDWR | os.O_CREAT)
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except OSError:
        os.close(descriptor)
        raise DeviceError(f"GPU {card.name} is in exclusive mode, and busy.") from None
