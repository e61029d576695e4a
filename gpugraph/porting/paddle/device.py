"""The names of Paddle 2 that programs call around a predictor, to choose or describe a device."""

from __future__ import annotations

import re
from types import SimpleNamespace
from typing import Any

from gpugraph.core import places
from gpugraph.core.places import is_compiled_with_cuda
from gpugraph.errors import ArgumentError

__all__ = [
    "cuda",
    "get_all_custom_device_type",
    "get_available_device",
    "get_cudnn_version",
    "get_device",
    "is_compiled_with_cinn",
    "is_compiled_with_cuda",
    "is_compiled_with_custom_device",
    "is_compiled_with_ipu",
    "is_compiled_with_mlu",
    "is_compiled_with_npu",
    "is_compiled_with_rocm",
    "is_compiled_with_xpu",
    "set_device",
    "synchronize",
]

_chosen: list[places.Place] = []


def set_device(device: str) -> places.Place:
    """The place named "cpu", "gpu" or "gpu:N". A predictor goes by its own config."""
    if not (found := re.fullmatch(r"cpu|gpu(?::(\d+))?", str(device).lower())):
        raise ArgumentError(f"set_device: the device is {device!r}, expected 'cpu' or 'gpu:N'")
    _chosen[:] = [places.CPUPlace() if found[0] == "cpu" else places.CUDAPlace(int(found[1] or 0))]
    return _chosen[0]


def _current() -> places.Place:
    return _chosen[0] if _chosen else places.forced() or places.default_place()


def get_device() -> str:
    """What `set_device` chose: at first the GPU, if one works."""
    place = _current()
    return f"gpu:{place.get_device_id()}" if isinstance(place, places.CUDAPlace) else "cpu"


def get_available_device() -> list[str]:
    return [f"gpu:{i}" for i in range(places.gpu_count())]


def get_all_custom_device_type() -> list[str]:
    return []


def get_cudnn_version() -> None:
    """None, as from a Paddle that does not use cuDNN."""


def synchronize(device: Any = None) -> None:
    """Wait until the chosen device has done its work."""
    _current()._backend.synchronize()


def is_compiled_with_rocm(*kind: Any) -> bool:
    """False: there are no other devices than the CPU and CUDA GPUs."""
    return False


is_compiled_with_cinn = is_compiled_with_custom_device = is_compiled_with_rocm
is_compiled_with_ipu = is_compiled_with_mlu = is_compiled_with_rocm
is_compiled_with_npu = is_compiled_with_xpu = is_compiled_with_rocm

# Memory pools give their blocks back by themselves when an allocation fails.
cuda = SimpleNamespace(
    device_count=places.gpu_count, synchronize=synchronize, empty_cache=lambda: None
)
