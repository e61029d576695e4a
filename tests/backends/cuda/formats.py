"""float16, bfloat16 and TF32 on the host, from their definitions."""

import numpy as np

from gpugraph.backends.precision import BFLOAT16

HALF, FLOAT = np.dtype(np.float16), np.dtype(np.float32)
#: The dtype that holds each format of the tensor cores.
FORMATS = {"float16": HALF, "bfloat16": BFLOAT16, "tf32": FLOAT}


def rounded(x, bits):
    """To the nearest number with so many significant bits, and ties to even."""
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)


def encode(x, dtype):
    """Keeps the order in memory."""
    if dtype != BFLOAT16:
        return x.astype(dtype)
    return (rounded(x, 8).astype(np.float32).view(np.uint32) >> 16).astype(BFLOAT16)


def decode(x):
    if x.dtype == BFLOAT16:
        x = (x.astype(np.uint32) << 16).view(np.float32)
    return x.astype(np.float64)
