"""What a user may trade for speed: bits of precision, and results that repeat bit for bit."""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np

from gpugraph.backends.layout import DType
from gpugraph.errors import ArgumentTypeError

#: NumPy has no bfloat16, so inside the backends its bits go by a dtype that no Tensor can have.
#: Nothing computes in it: it is moved, cast, pooled, and multiplied into float32 sums.
BFLOAT16 = np.dtype(np.uint16)


def name_of(dtype: DType) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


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
switches = Switches(False, os.environ.get("FLAGS_cudnn_deterministic", "").lower() in ("1", "true"))  # noqa: SIM112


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
