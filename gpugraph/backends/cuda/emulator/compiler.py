"""Building kernels and the scheduler with the host's C++ compiler."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpugraph.backends.cuda import cache as disk
from gpugraph.backends.cuda.kernel import Kernel
from gpugraph.errors import DeviceError

_HERE = Path(__file__).parent
_OPTIONS = (
    "-std=c++17",
    "-shared",
    "-pipe",
    "-w",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-threadsafe-statics",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-ffp-contract=off",
)
# Linking the C++ runtime would take most of a small kernel's build. What little is needed from the
# C library, the interpreter has already loaded.
_LINK = ("-nostdlib", "-fno-stack-protector") if sys.platform == "linux" else ()
#: The families whose running time outweighs the time to optimise them.
_HOT = ("matmul", "conv")
_ENTRY = """
extern "C" __attribute__((visibility("default")))
void run_thread(emulator::State* state, const Args* arguments) {
  emulator::state = state;
  NAME(*arguments);
}
"""


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str


def find() -> Compiler:
    return _find(os.environ.get("CXX", ""), os.environ.get("PATH"))


@cache
def _find(chosen: str, path: str | None) -> Compiler:
    commands = [shlex.split(chosen)] if chosen.strip() else [["c++"], ["g++"], ["clang++"]]
    for name, *options in commands:
        if program := shutil.which(name, path=path):
            answer = subprocess.run([program, "--version"], capture_output=True, text=True)
            if answer.returncode == 0:
                return Compiler((program, *options), answer.stdout.partition("\n")[0])
    tried = ", ".join(command[0] for command in commands)
    raise DeviceError(
        f"The CUDA emulator needs a C++ compiler, and none works (tried {tried}). Install g++ or "
        "clang++, or set CXX."
    )


@cache
def _headers() -> tuple[str, ...]:
    return tuple(path.read_text(encoding="utf-8") for path in sorted(_HERE.glob("*.h")))


def _library(name: str, source: str, options: Sequence[str]) -> ctypes.CDLL:
    compiler = find()
    flags = [*_OPTIONS, *options]
    with tempfile.TemporaryDirectory(prefix="gpugraph-") as scratch:
        path = Path(scratch, f"{name}.so")

        def build() -> bytes:
            command = [*compiler.command, *flags, f"-I{_HERE}", "-x", "c++", "-", "-o", str(path)]
            done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
            if done.returncode:
                raise DeviceError(f"{compiler.version} could not compile {name}:\n{done.stderr}")
            return path.read_bytes()

        inputs = [source, *_headers(), *flags, *compiler.command, compiler.version]
        # A private copy is loaded, which no other process can replace or truncate.
        path.write_bytes(disk.fetch(f"{name}-{platform.machine()}", inputs, build))
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise DeviceError(
                f"The emulator cannot load what it built ({error}). Set TMPDIR to a folder from "
                "which programs may run."
            ) from error


def build_kernel(kernel: Kernel) -> ctypes.CDLL:
    source = f'#include "simt.h"\n{kernel.source}{_ENTRY}'
    return _library(kernel.family, source, ["-O2" if kernel.family in _HOT else "-O1", *_LINK])


def build_scheduler(*options: str) -> ctypes.CDLL:
    source = (_HERE / "scheduler.cpp").read_text(encoding="utf-8")
    # Fibers return on stacks that a shadow stack knows nothing of.
    shadowless = ["-fcf-protection=none"] if platform.machine() == "x86_64" else []
    return _library("scheduler", source, ["-O2", *shadowless, *options])
