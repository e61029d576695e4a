"""Brings NumPy, CuPy and DLPack arrays onto a place, sharing their memory where that is safe."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends import cuda
from gpugraph.backends.base import Array
from gpugraph.backends.precision import BFLOAT16
from gpugraph.core.dtypes import FLOAT16, FLOAT32, is_bfloat16, numpy_dtype
from gpugraph.core.places import CPUPlace, Place
from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError, Error, ZeroCopyError


class Sharing:
    """A program for a GPU may refill its buffers, so where the CPU stands in for one, it copies."""

    #: Whether the latest guard's place stands in for a GPU.
    as_gpu: ClassVar[bool] = False
    #: Whether the program is known to have asked for no place but `CPUPlace`.
    cpu_program: ClassVar[bool] = False


def is_array(value: object) -> bool:
    kind = type(value)
    return (
        isinstance(value, np.ndarray)
        or hasattr(kind, "__dlpack__")
        or hasattr(value, "__cuda_array_interface__")
    )


def uint16_as_float16(x: NDArray[Any]) -> NDArray[Any]:
    """Paddle 1.8 converts by value too, but rounds beyond 2,048 and overflows near the top."""
    with np.errstate(over="ignore"):
        halves = x.astype(FLOAT16)
    if (lost := halves != x).any():
        raise DTypeError(
            f"a uint16 array becomes float16, which cannot hold its value {x[lost][0]}; convert "
            "it with .astype('float32'), or with .view('float16') if it holds the bits of floats"
        )
    return halves


def _obstacle(x: NDArray[Any], place: Place) -> str | None:
    """Why a NumPy array's memory cannot be shared."""
    if not isinstance(place, CPUPlace):
        return f"zero_copy mode can only be used with CPUPlace, not {place}"
    for flaw, present in (
        ("not contiguous", not x.flags.c_contiguous),
        ("read-only", not x.flags.writeable),
        ("byte-swapped", not x.dtype.isnative),
        ("uint16, which becomes float16", x.dtype.char == "H"),
        ("misaligned", not x.flags.aligned),
    ):
        if present:
            return f"zero_copy=True cannot share an array that is {flaw}"
    return None


def _from_numpy(x: NDArray[Any], place: Place, zero_copy: bool | None) -> tuple[Array, bool]:
    may_share = zero_copy is None and isinstance(place, CPUPlace)
    if may_share and type(x) is np.ndarray and x.dtype is FLOAT32 and x.flags.carray:
        return x.view(), True  # the usual case, which passes all that follows
    if x.dtype.kind == "V" and is_bfloat16(x.dtype) and not zero_copy:  # of the package ml_dtypes
        return place._upload(np.asarray(x).view(BFLOAT16)), False
    obstacle = _obstacle(x, place)
    if zero_copy and obstacle:
        raise ZeroCopyError(f"{obstacle}; leave zero_copy out to copy it")
    if not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder("="))
    if x.dtype.char == "H":
        x = uint16_as_float16(np.asarray(x))
    # The view keeps a later change to the caller's `shape` or `dtype` from reaching the tensor.
    x = np.asarray(x).view(numpy_dtype(x.dtype))
    if obstacle or (zero_copy is not None and not zero_copy):
        return place._upload(x), False
    return x, True


def _to_host(foreign: Any) -> NDArray[Any]:
    host = CPUPlace()._backend.share(foreign)
    return np.asarray(cuda.foreign_to_host(foreign) if host is None else host)


def import_array(value: Any, place: Place, zero_copy: bool | None) -> tuple[Array, bool]:
    """An array on `place`, and whether `value` shares its memory."""
    # Another tensor would be on the GPU as well, and so shared.
    if Sharing.as_gpu and zero_copy is None and isinstance(place, CPUPlace):
        zero_copy = None if hasattr(value, "_place") else False
    if isinstance(value, np.ndarray):
        return _from_numpy(value, place, zero_copy)
    if not is_array(value):
        raise ArgumentTypeError(
            f"expected a NumPy, CuPy or DLPack array or a Tensor, got {type(value).__name__}; "
            "wrap lists and numbers in numpy.array"
        )
    try:
        return _from_foreign(value, place, zero_copy)
    except Error:
        raise
    except (BufferError, RuntimeError) as error:
        raise ArgumentError(
            f"cannot take this {type(value).__name__} by DLPack: {error}"
        ) from error


def _from_foreign(value: Any, place: Place, zero_copy: bool | None) -> tuple[Array, bool]:
    array = place._backend.share(value)
    if array is None:
        if zero_copy:
            raise ZeroCopyError(
                f"zero_copy=True cannot share memory that is not on {place}; "
                "leave zero_copy out to copy it"
            )
        return _from_numpy(_to_host(value), place, False)
    numpy_dtype(array.dtype)
    if zero_copy is None or zero_copy:
        return array, True
    return place._backend.copy(array), False
