"""Lets `float()` and `%f` take a one-element array from `numpy()`, as NumPy did before 2.4."""

from __future__ import annotations

import functools
import warnings
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.tensor import Tensor


class _Convertible(np.ndarray[Any, Any]):
    """In every other way a plain array."""

    def __float__(self) -> float:
        return float(self.item() if self.size == 1 else np.asarray(self))

    def __int__(self) -> int:
        return int(self.item() if self.size == 1 else np.asarray(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else _converting(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def _converting(array: NDArray[Any]) -> NDArray[Any]:
    # Only an array that ends in an axis of 1 has elements or rows that look like numbers.
    if array.shape[-1:] != (1,):
        return np.asarray(array)
    return array if isinstance(array, _Convertible) else array.view(_Convertible)


def _numpy_converts() -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            float(np.zeros(1))
        except (TypeError, DeprecationWarning):
            return False
    return True


def restore() -> None:
    if _numpy_converts():
        return
    plain = Tensor.numpy

    @functools.wraps(plain)
    def numpy(self: Tensor) -> NDArray[Any]:
        return _converting(plain(self))

    Tensor.numpy = numpy  # type: ignore[method-assign]
