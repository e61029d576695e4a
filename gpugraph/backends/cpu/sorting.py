"""A stable order from NumPy's unstable sort, which is vectorised and several times as fast."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Below these, in all and in a row, making keys costs more than it saves.
_FEW_ELEMENTS, _SHORT_ROW = 512, 32


def _ranks(x: NDArray[Any]) -> NDArray[Any]:
    """int32 numbers in the order of float32 ones, with one zero and NaN last."""
    with np.errstate(all="ignore"):
        bits: NDArray[Any] = (x + np.float32(0)).view(np.int32)
    bits ^= (bits >> 31) & 0x7FFFFFFF
    bits[np.isnan(x)] = 0x7FFFFFFF
    return bits


def _unless_tied(x: NDArray[Any], order: NDArray[Any]) -> NDArray[Any]:
    """`order` if it makes `x` ascend strictly, or else the order of a slow, stable sort."""
    ranked = np.take_along_axis(x, order, -1)
    return order if (ranked[..., :-1] < ranked[..., 1:]).all() else np.argsort(x, kind="stable")


def stable_order(x: NDArray[Any]) -> NDArray[Any]:
    """`np.argsort(x, kind="stable")`."""
    length = x.shape[-1]
    # NumPy sorts narrow integers by their digits.
    if x.size < _FEW_ELEMENTS or length < _SHORT_ROW or x.itemsize < 4:
        return np.argsort(x, kind="stable")
    shift = (length - 1).bit_length()
    if x.dtype == np.float32 and shift <= 32:
        x = _ranks(x)
    elif x.dtype.kind == "f":
        return _unless_tied(x, np.argsort(x))
    elif (spare := max(-int(x.min()), int(x.max())).bit_length() + shift - 63) > 0:
        # The leading bits of integers seldom tie, unless the integers do.
        return _unless_tied(x, stable_order(x >> spare + 1))
    # With its position in the low bits, no key equals another.
    keys = x.astype(np.int64, order="C")
    keys <<= shift
    keys |= np.arange(length)
    keys.sort()
    keys &= (1 << shift) - 1
    return keys
