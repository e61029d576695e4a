"""What a user may trade for speed: bits of precision, and results that repeat bit for bit."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.layout import DType
from gpugraph.errors import ArgumentError, ArgumentTypeError

#: NumPy has no bfloat16, so its bits go by a dtype that arrays of ours have for nothing else.
#: Kernels compute on it in float32, and keep their scalars in float32.
BFLOAT16 = np.dtype(np.uint16)
HALVES = frozenset({np.dtype(np.float16), BFLOAT16})
#: The environment variable that `gpugraph run --precision` sets.
VARIABLE = "GPUGRAPH_PRECISION"
CHOICES = ("float32", "tf32", "bfloat16")


def name_of(dtype: DType) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def decoded(x: NDArray[Any]) -> NDArray[Any]:
    """The exact values of a bfloat16 array, in float32. Any other array is returned as it is."""
    if x.dtype.char != BFLOAT16.char:  # in either byte order
        return x
    wide = x.astype(np.uint32)
    wide <<= np.uint32(16)  # NumPy 1 would widen a 0-d array for a plain 16
    return wide.view(np.float32)


def encoded(x: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """`x.astype(dtype)`, which for bfloat16 is the bits of the nearest numbers, ties to even."""
    with np.errstate(all="ignore"):
        if dtype != BFLOAT16:
            return x.astype(dtype)
        bits = (values := x.astype(np.float32)).view(np.uint32)
        nearest = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
        return np.where(np.isnan(values), 0x7FFF, nearest).astype(BFLOAT16)


def asked_for() -> str:
    """The precision that the environment names for the whole process."""
    if (name := os.environ.get(VARIABLE) or "float32") not in CHOICES:
        raise ArgumentError(f"{VARIABLE} is {name!r}, expected one of {', '.join(CHOICES)}")
    return name


class Precision(NamedTuple):
    """How a backend runs a float32 model for which 16 bits were allowed.

    Its products take `factors`, sum in float32, and take a bias, a residual and an `out` in either
    float32 or `storage`. Its casts take `factors`, and its movement and pooling take `storage`.
    """

    factors: DType = np.dtype(np.float32)
    storage: DType = np.dtype(np.float32)  # of the activations between products
    #: Instead, every array stays float32. `conv2d` and `matmul` take `factors` after the epilogue,
    #: and round where that pays.
    in_kernel: bool = False


class Switches(NamedTuple):
    tf32: bool
    deterministic: bool


#: For the whole process. Paddle's flag for repeatable convolutions is the default of ours.
switches = Switches(
    asked_for() == "tf32",
    os.environ.get("FLAGS_cudnn_deterministic", "").lower() in ("1", "true"),  # noqa: SIM112
)


def _switch(name: str, enabled: bool) -> bool:
    global switches
    if not isinstance(enabled, bool | np.bool_):
        raise ArgumentTypeError(f"set_{name} takes True or False, got {enabled!r}")
    before: bool = getattr(switches, name)
    switches = switches._replace(**{name: bool(enabled)})
    return before


def set_tf32(enabled: bool) -> bool:
    """Let GPUs round the factors of float32 products to TF32. Returns the earlier setting."""
    return _switch("tf32", enabled)


def set_deterministic(enabled: bool) -> bool:
    """Never choose GPU kernels by timing them, so that runs repeat. Returns the earlier setting."""
    return _switch("deterministic", enabled)
