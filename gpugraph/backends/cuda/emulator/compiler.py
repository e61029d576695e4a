"""Building kernels and the scheduler with the host's C++ compiler."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpugraph.backends.cuda.launch.kernel import CompilerError, Kernel
from gpugraph.backends.cuda.runtime import cache as disk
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
def _text(file: str) -> str:
    return (_HERE / file).read_text(encoding="utf-8")


def _included(source: str) -> list[str]:
    """The text of each of the emulator's files that `source` includes, at any depth."""
    files = re.findall(r'^#include "(.+)"', source, re.MULTILINE)
    return [text for file in files for text in (_text(file), *_included(_text(file)))]


def _library(
    name: str, source: str, options: Sequence[str], instruments: Sequence[str] = ()
) -> ctypes.CDLL:
    compiler = find()
    flags = [*_OPTIONS, *options]
    with tempfile.TemporaryDirectory(prefix="gpugraph-") as scratch:
        path = Path(scratch, f"{name}.so")

        def call(*words: str) -> None:
            command = [*compiler.command, *flags, f"-I{_HERE}", *words]
            done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
            if done.returncode:
                raise CompilerError(f"{compiler.version} could not compile {name}:\n{done.stderr}")

        def build() -> bytes:
            if instruments:
                # Linking in a step of its own keeps the sanitizers' runtimes out.
                call(*instruments, "-c", "-x", "c++", "-", "-o", f"{path}.o")
                call(f"{path}.o", "-o", str(path))
            else:
                call("-x", "c++", "-", "-o", str(path))
            return path.read_bytes()

        inputs = [source, *_included(source), *flags, *instruments]
        inputs += [*compiler.command, compiler.version]
        # A private copy is loaded, which no other process can replace or truncate.
        path.write_bytes(disk.fetch(f"{name}-{platform.machine()}", inputs, build))
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise CompilerError(
                f"The emulator cannot load what it built ({error}). Set TMPDIR to a folder from "
                "which programs may run."
            ) from error


def _instruments() -> list[str]:
    # Unless told to be strict, compilers let the last array of a struct run on.
    clang = re.search(r"clang version (\d+)", find().version)
    strict = ["-fstrict-flex-arrays=1"] if clang and int(clang[1]) >= 15 else []
    bounds = "array-bounds" if clang else "bounds-strict"
    undefined = f"alignment,signed-integer-overflow,integer-divide-by-zero,{bounds}"
    return [f"-fsanitize=thread,{undefined}", f"-fno-sanitize-recover={undefined}", *strict]


def build_kernel(kernel: Kernel, checked: bool = False) -> ctypes.CDLL:
    source = f'#include "{"hooks" if checked else "simt"}.h"\n{kernel.source}{_ENTRY}'
    if checked:
        return _library(f"{kernel.family}-checked", source, ["-O1", *_LINK], _instruments())
    return _library(kernel.family, source, ["-O2" if kernel.family in _HOT else "-O1", *_LINK])


def build_scheduler(name: str, *options: str) -> ctypes.CDLL:
    """`name` is "scheduler", or "checker" for the one of checked mode."""
    # Fibers return on stacks that a shadow stack knows nothing of.
    shadowless = ["-fcf-protection=none"] if platform.machine() == "x86_64" else []
    return _library(name, _text(f"{name}.cpp"), ["-O2", *shadowless, *options])
