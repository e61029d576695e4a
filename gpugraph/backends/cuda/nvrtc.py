"""Compiling kernels with NVRTC, which needs no GPU and no driver."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any, NamedTuple

from gpugraph.backends.cuda import cache as disk
from gpugraph.backends.cuda.kernel import Kernel
from gpugraph.errors import DeviceError

INSTALL = (
    'In the gpugraph checkout, run `pip install ".[cuda12]"` (or ".[cuda13]" for CUDA 13); or run '
    '`pip install "cupy-cuda12x[ctk]" "cuda-bindings<13"`.'
)
# No fast math, and denormals are kept, as in NumPy. For contraction see `mad` in intrinsics.cuh.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


@cache
def _library() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # loads the shared library
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"NVRTC, the CUDA compiler, is missing ({reason}). {INSTALL}") from error
    return nvrtc


def _call(name: str, *args: Any) -> list[Any]:
    status, *results = getattr(_library(), name)(*args)
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return list(results)


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def target_for(capability: int) -> int:
    """The newest target whose machine code runs on a GPU of this capability, such as 86."""
    (known,) = _call("nvrtcGetSupportedArchs")
    if usable := [n for n in known if n // 10 == capability // 10 and n <= capability]:
        return int(max(usable))
    major, minor = version()
    cure = "an older CUDA, such as the cuda12 extra" if capability < min(known) else "a newer CUDA"
    raise DeviceError(
        f"NVRTC {major}.{minor} cannot compile for this GPU (sm_{capability}). Use {cure}."
    )


def _output(program: Any, what: str) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def compile_kernel(kernel: Kernel, target: int, *extra_options: str) -> Compiled:
    options = [f"--gpu-architecture=sm_{target}", *_OPTIONS, *extra_options]
    name = f"{kernel.family}.cu".encode()
    (program,) = _call("nvrtcCreateProgram", kernel.source.encode(), name, 0, [], [])
    try:
        (status,) = _library().nvrtcCompileProgram(
            program, len(options), [option.encode() for option in options]
        )
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise DeviceError(f"NVRTC could not compile {kernel} for sm_{target}:\n{log}")
        return Compiled(_output(program, "CUBIN"), _output(program, "PTX").decode(), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def cubin(kernel: Kernel, target: int) -> bytes:
    """Machine code, since a driver older than NVRTC would reject its PTX."""
    inputs = [kernel.source, *_OPTIONS, str(version())]
    return disk.fetch(
        f"{kernel.family}-sm_{target}", inputs, lambda: compile_kernel(kernel, target).cubin
    )
