"""The CUDA backend: the kernels of `cuda/`, on a GPU through CuPy or on the emulator.

Importing this package loads none of its modules, nor CuPy or NVRTC: each function imports what it
needs, so a program on the CPU pays for none of them.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpugraph.backends.layout import Shape
from gpugraph.backends.locks import fork_safe_lock
from gpugraph.errors import DeviceError

if TYPE_CHECKING:
    from gpugraph.backends.cuda.backend import CudaBackend

__all__ = [
    "describe",
    "device_count",
    "emulating",
    "foreign_to_host",
    "open_backend",
    "own_gpu",
    "pinned_empty",
]

#: The values of `GPUGRAPH_CUDA` that ask for the emulator.
_EMULATED = ("emulate", "emulate-checked")

_backends: dict[tuple[int, str], CudaBackend] = {}
_opening = fork_safe_lock()


def emulating() -> bool:
    """Whether `GPUGRAPH_CUDA` asks for the emulator."""
    return os.environ.get("GPUGRAPH_CUDA") in _EMULATED


def _mode() -> str:
    if (mode := os.environ.get("GPUGRAPH_CUDA", "")) not in ("", *_EMULATED):
        raise DeviceError(
            f"GPUGRAPH_CUDA is {mode!r}. Leave it unset to use a GPU, or set it to 'emulate' or "
            "'emulate-checked' to run the CUDA kernels on the CPU."
        )
    return mode


def _new_backend(device_id: int, mode: str) -> CudaBackend:
    from gpugraph.backends.cuda.backend import CudaBackend

    if not mode:
        from gpugraph.backends.cuda.runtime.cupy_device import CupyDevice

        return CudaBackend(CupyDevice(device_id))
    from gpugraph.backends.cuda.emulator.checked import CheckedDevice
    from gpugraph.backends.cuda.emulator.device import EmulatedDevice

    return CudaBackend((EmulatedDevice if mode == "emulate" else CheckedDevice)(device_id))


def open_backend(device_id: int) -> CudaBackend:
    """The backend of one device, or a DeviceError that says what is missing."""
    mode = _mode()
    if (backend := _backends.get((device_id, mode))) is not None:
        return backend
    with _opening:
        if (device_id, mode) not in _backends:
            backend = _new_backend(device_id, mode)
            if mode and not any(earlier for _, earlier in _backends):
                print(
                    f"gpugraph: GPUGRAPH_CUDA={mode}, so CUDA kernels run slowly on the CPU.",
                    file=sys.stderr,
                )
            _backends[device_id, mode] = backend
        return _backends[device_id, mode]


def own_gpu() -> int:
    """The GPU that a launcher gave this rank, or else the first."""
    return int(os.environ.get("FLAGS_selected_gpus", "").partition(",")[0] or 0)  # noqa: SIM112


def device_count() -> int:
    """How many devices `open_backend` can open; 0 if anything that it needs is missing."""
    try:
        if _mode():
            from gpugraph.backends.cuda.emulator.device import DEVICE_COUNT, fork_guard

            fork_guard.check()
            return DEVICE_COUNT
        from gpugraph.backends.cuda.runtime import cupy_device, nvrtc

        count = cupy_device.count_devices()
        nvrtc.version()
    except DeviceError:
        return 0
    return count


def describe() -> dict[str, str]:
    """What was found, or else the problem and its cure, under a label for each part."""
    from gpugraph.backends.cuda.emulator import compiler
    from gpugraph.backends.cuda.launch.kernel import source_folder
    from gpugraph.backends.cuda.runtime import cache, cupy_device, library, nvrtc

    def mode() -> str:
        return f"emulated on the CPU (GPUGRAPH_CUDA={_mode()})" if _mode() else "GPU"

    def installed(vendor: library.Vendor) -> str:
        return vendor.absence() or vendor.release() or "installed"

    probes: dict[str, Callable[[], object]] = {
        "CUDA mode": mode,
        "CuPy": cupy_device.cupy_version,
        "Driver": cupy_device.driver_version,
        "NVRTC": lambda: "{}.{}".format(*nvrtc.version()),
        "GPUs": lambda: "; ".join(cupy_device.device_names()),
        **{name: partial(installed, vendor) for name, vendor in library.VENDORS.items()},
        "Kernel folder": source_folder,
        "Cache folder": lambda: cache.folder() or "none: there is no home folder",
        "C++ compiler": lambda: compiler.find().version,
    }
    facts = {}
    for label, probe in probes.items():
        try:
            facts[label] = str(probe())
        except Exception as error:  # a report on a broken installation must still come out
            facts[label] = str(error)
    return facts


def pinned_empty(shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
    """Page-locked host memory, which a GPU reads without staging; plain under the emulator."""
    if _mode():
        return np.empty(shape, dtype)
    # Any GPU can read it, but one must be open.
    device = open_backend(next((n for n, mode in list(_backends) if not mode), own_gpu())).device
    with device.active():
        return device.pinned(shape, np.dtype(dtype))


def foreign_to_host(obj: Any) -> NDArray[Any]:
    """A host copy of a CuPy array, `__cuda_array_interface__` object or GPU DLPack tensor."""
    from gpugraph.backends.cuda.emulator.array import EmulatedArray
    from gpugraph.backends.cuda.runtime import cupy_device

    emulated = obj if isinstance(obj, EmulatedArray) else EmulatedArray.behind(obj)
    if emulated is not None:
        return np.array(emulated.host_view(), order="C")
    return cupy_device.foreign_to_host(obj)
