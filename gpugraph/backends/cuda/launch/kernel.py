"""A kernel is a file of `cuda/` with its settings. A launch is a kernel bound to some shapes."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from gpugraph.backends.base import zero_dimensional
from gpugraph.backends.cuda.launch.signature import Fixed, Setting, Signature, c_type
from gpugraph.backends.formula import Scalar
from gpugraph.errors import DeviceError, ShapeError

THREADS = 256
_MAX_BLOCKS = 2**31 - 1


class CompilerError(DeviceError):
    """A kernel was not built, so the device is none the worse."""


@cache
def source_folder() -> Path:
    """Inside the package in a wheel, and at the root of a checkout."""
    here = Path(__file__).resolve().parents[1]
    for folder in (here / "kernels", here.parents[2] / "cuda"):
        if (folder / "prelude.cuh").is_file():
            return folder
    raise DeviceError(f"The CUDA sources are missing from {here / 'kernels'}. Reinstall gpugraph.")


@cache
def read_source(file: str) -> str:
    return (source_folder() / file).read_text(encoding="utf-8")


def _with_includes(file: str, text: str, seen: set[str]) -> str:
    """One self-contained text, so that the cache key covers the headers too."""
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate(text.splitlines(), 1):
        if include := re.fullmatch(r'#include "(.+)"', line):
            if (header := include[1]) not in seen:
                seen.add(header)
                lines.append(_with_includes(header, read_source(header), seen))
            lines.append(f'#line {number + 1} "{file}"')
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines)


class Kernel:
    """Settings that are dtypes become type aliases, and the others macros."""

    def __init__(self, family: str, text: str, threads: int, settings: Mapping[str, Setting]):
        self.family = family
        self.name = f"gpugraph_{family}"
        self.threads = threads
        #: How much dynamic shared memory to launch with.
        self.shared_bytes = int(str(settings.get("SHARED_BYTES", 0)))
        self.settings = {"NAME": self.name, "THREADS": threads, **settings}
        self.signature = Signature.read(text, self.settings)
        self._text = text

    def __repr__(self) -> str:
        return f"Kernel({self.settings})"

    @cached_property
    def source(self) -> str:
        seen: set[str] = set()
        parts = [_with_includes("prelude.cuh", read_source("prelude.cuh"), seen)]
        for name, value in self.settings.items():
            if isinstance(value, np.dtype):
                parts.append(f"using {name} = {c_type(value)};")
            else:
                parts.append(f"#define {name} {int(value) if isinstance(value, bool) else value}")
        text = re.sub(r"(?<=#include )\w+", lambda name: str(self.settings[name[0]]), self._text)
        parts.append(_with_includes(f"{self.family}.cu", text, seen))
        return "\n".join([*parts, self.signature.assertions()])

    def over(self, threads: int, /, **fixed: Fixed) -> Launch:
        """A launch of at least this many threads."""
        return Launch(self, -(-threads // self.threads), fixed)


@cache
def kernel(family: str, threads: int = THREADS, **settings: Setting) -> Kernel:
    """The one Kernel for `cuda/<family>.cu` with these settings."""
    return Kernel(family, read_source(f"{family}.cu"), threads, settings)


class Launch:
    """A kernel with its grid and the last fields of its `Args`; each call supplies the others."""

    __slots__ = ("_fixed", "_pack", "_scalars", "blocks", "kernel", "pointers")

    def __init__(self, kernel: Kernel, blocks: int, fixed: Mapping[str, Fixed]) -> None:
        if blocks > _MAX_BLOCKS:
            raise ShapeError(f"{kernel.family}: the arrays are too large for one CUDA launch")
        fields = kernel.signature.fields
        first, last = fields[: len(fields) - len(fixed)], fields[len(fields) - len(fixed) :]
        self.kernel, self.blocks = kernel, blocks
        self.pointers = tuple(field for field in first if field.kind == "pointer")
        self._scalars = [f.dtype for f in first if f.kind == "scalar" and f.dtype is not None]
        numbers = [number for field in last for number in field.numbers(fixed[field.name])]
        self._fixed = struct.pack("<" + "".join(field.codes for field in last), *numbers)
        head = "<" + "".join(field.codes for field in first)
        self._pack = struct.Struct(f"{head}{kernel.signature.size - struct.calcsize(head)}s").pack

    def arguments(self, addresses: Sequence[int], scalars: Sequence[Scalar]) -> bytes:
        try:
            return self._pack(*addresses, *scalars, self._fixed)
        except (struct.error, OverflowError):
            # A float for an integer field, or a number out of its range.
            pairs = zip(scalars, self._scalars, strict=True)
            converted = [zero_dimensional(value, dtype).item() for value, dtype in pairs]
            return self._pack(*addresses, *converted, self._fixed)
