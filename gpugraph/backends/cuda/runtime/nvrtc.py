"""Compiling kernels with NVRTC, which needs no GPU and no driver."""

from __future__ import annotations

import importlib
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from gpugraph.backends.cuda.launch.kernel import CompilerError, Kernel
from gpugraph.backends.cuda.runtime import builds
from gpugraph.backends.cuda.runtime import cache as disk
from gpugraph.errors import DeviceError

INSTALL = (
    'In the gpugraph checkout, run `pip install ".[cuda12]"` (or ".[cuda13]" for CUDA 13); or run '
    '`pip install "cupy-cuda12x[ctk]" "cuda-bindings<13"`.'
)
# No fast math, and denormals are kept, as in NumPy. For contraction see `mad` in intrinsics.cuh.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")
#: Tegra's chips, whose machine code runs on no other.
_TEGRA = frozenset({53, 62, 72, 87, 101, 110})
_USE_CUDA_12 = (
    "Use an older CUDA: install the cuda12 extra, and run `pip uninstall nvidia-cuda-nvrtc`, since "
    "that one is CUDA 13's and is found first."
)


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
    earlier = set(range(capability - capability % 10, capability)) - _TEGRA
    if usable := {capability, *earlier}.intersection(known):
        return max(usable)
    major, minor = version()
    cure = _USE_CUDA_12 if major > 12 else "Use an older CUDA."
    raise DeviceError(
        f"NVRTC {major}.{minor} cannot compile for this GPU (sm_{capability}). "
        + (cure if capability < min(known) else "Use a newer CUDA.")
    )


def check_driver(driver_major: int) -> None:
    """A driver refuses the machine code of a later major release."""
    if (major := version()[0]) > driver_major:
        raise DeviceError(
            f"NVRTC {major} is too new for a CUDA {driver_major} driver. {_USE_CUDA_12}"
        )


def _output(program: Any, what: str) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def compile_kernel(kernel: Kernel, target: int, *extra_options: str) -> Compiled:
    options = [f"--gpu-architecture=sm_{target}", *_OPTIONS, *extra_options]
    if version() >= (12, 4):
        options.append("--minimal")  # which leaves out declarations that we never use
    name = f"{kernel.family}.cu".encode()
    (program,) = _call("nvrtcCreateProgram", kernel.source.encode(), name, 0, [], [])
    try:
        (status,) = _library().nvrtcCompileProgram(
            program, len(options), [option.encode() for option in options]
        )
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompilerError(f"NVRTC could not compile {kernel} for sm_{target}:\n{log}")
        return Compiled(_output(program, "CUBIN"), _output(program, "PTX").decode(), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def _entry(kernel: Kernel, target: int) -> tuple[str, list[str]]:
    return f"{kernel.family}-sm_{target}", [kernel.source, *_OPTIONS, str(version())]


def _fetch(kernel: Kernel, target: int) -> bytes:
    return disk.fetch(*_entry(kernel, target), lambda: compile_kernel(kernel, target).cubin)


def start(kernel: Kernel, target: int) -> None:
    """Compile in the background a kernel that will soon be needed."""
    builds.start((kernel, target), partial(_fetch, kernel, target))


def cubin(kernel: Kernel, target: int) -> bytes:
    """Machine code, since a driver older than NVRTC would reject its PTX."""
    if not builds.is_started((kernel, target)):
        with suppress(KeyError):
            return disk.read(*_entry(kernel, target))
    return builds.finish((kernel, target), partial(_fetch, kernel, target))
