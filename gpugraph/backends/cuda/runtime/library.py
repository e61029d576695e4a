"""What the backend needs from a vendor's library of products, and which of them are installed."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple, Protocol

from gpugraph.backends.base import Window
from gpugraph.backends.layout import DType, Layout
from gpugraph.errors import DeviceError

VARIABLE = "GPUGRAPH_LIBRARIES"
#: In bytes: the most memory that a method may ask for, and the alignment of every operand.
MOST_WORKSPACE, ALIGNMENT = 128 << 20, 16


class LibraryError(DeviceError):
    """A library has refused or failed. The device is taken to be none the worse."""


class Task(NamedTuple):
    """`out = activation(a * b + bias + residual, *parameters)`, summed in at least float32.

    | kind       | a             | b             | out           |
    | Matmul     | [batch, m, k] | [batch, k, n] | [batch, m, n] |
    | Forward    | x             | weight        | y             |
    | DataGrad   | dy            | weight        | dx            |
    | WeightGrad | dy            | x             | dweight       |

    Matrices have any strides, but `out` is dense. Images and weights are dense and channels-last.
    """

    kind: str
    a: Layout
    b: Layout
    out: Layout
    #: Whether float32 factors may be rounded to TF32.
    tf32: bool = False
    window: Window | None = None
    groups: int = 1
    bias: DType | None = None
    residual: DType | None = None
    activation: str | None = None
    parameters: tuple[float, ...] = ()


class Addresses(NamedTuple):
    """Those of absent arrays are 0."""

    a: int
    b: int
    out: int
    bias: int
    residual: int
    workspace: int


class AttentionTask(NamedTuple):
    """`out = softmax(scale * q @ k.T + mask) @ v` as in `Backend.attention`, in 16 bits, with
    scores and sums in float32. Every row is whole packs of ALIGNMENT bytes. Only the mask may be
    broadcast, and it then has length 1 there."""

    q: Layout
    k: Layout
    v: Layout
    mask: Layout | None
    out: Layout
    scale: float


class AttentionAddresses(NamedTuple):
    q: int
    k: int
    v: int
    mask: int
    out: int
    workspace: int


class Method(NamedTuple):
    """One way in which a library does one task."""

    workspace: int
    #: Given a stream and the task's addresses. It only queues work, so a CUDA Graph can capture it.
    enqueue: Callable[[Any, Any], None]


#: What builds each method, likeliest first. A name means the same in every process.
Offers = Mapping[str, Callable[[], Method]]


class Library(Protocol):
    """A library on one device, which is current during every call. Any call may raise anything."""

    version: str

    def offers(self, task: Task, stream: Any) -> Offers: ...


class AttentionLibrary(Library, Protocol):
    def offers_attention(self, task: AttentionTask, stream: Any) -> Offers: ...


class Vendor(NamedTuple):
    name: str
    #: Its Python package, and our module beside this one whose `open_library` drives that.
    package: str
    driver: str
    distributions: tuple[str, ...]
    cure: str

    def absence(self) -> str:
        """Why it cannot be used, or nothing. This loads no library."""
        allowed = (os.environ.get(VARIABLE) or self.name).lower().replace(",", " ").split()
        if unknown := set(allowed) - {"none", *(name.lower() for name in VENDORS)}:
            raise DeviceError(
                f"{VARIABLE} names {min(unknown)!r}. Leave it unset, or set it to 'none' or to "
                f"some of {', '.join(VENDORS)}."
            )
        if self.name.lower() not in allowed:
            return f"switched off by {VARIABLE}"
        return "" if _is_installed(self.package) else f"not installed; {self.cure}"

    def release(self) -> str:
        return _releases(self.distributions)

    def open(self) -> Library:
        library: Library = importlib.import_module(f"{__package__}.{self.driver}").open_library()
        return library


@cache
def _is_installed(package: str) -> bool:
    """A folder of the user's that merely has the name is no package."""
    with suppress(ValueError):
        return getattr(importlib.util.find_spec(package), "origin", None) is not None
    return False


@cache
def _releases(distributions: tuple[str, ...]) -> str:
    found = []
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


CUDNN = Vendor(
    "cuDNN",
    "cudnn",
    "cudnn",
    ("nvidia-cudnn-frontend", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
    "it comes with the cudnn12 or cudnn13 extra",
)
CUBLASLT = Vendor(
    "cuBLASLt",
    "nvmath",
    "cublaslt",
    ("nvmath-python", "nvidia-cublas-cu12", "nvidia-cublas"),
    "it comes with the cuda12 or cuda13 extra, from Python 3.11",
)
VENDORS = {vendor.name: vendor for vendor in (CUDNN, CUBLASLT)}
