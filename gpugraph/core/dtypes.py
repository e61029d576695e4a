"""Paddle's element types, and their NumPy equivalents."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from gpugraph.backends.layout import DType
from gpugraph.backends.precision import BFLOAT16, name_of
from gpugraph.errors import DTypeError


class VarType(enum.IntEnum):
    """The numbers are those of Paddle's files."""

    BOOL = 0
    INT16 = 1
    INT32 = 2
    INT64 = 3
    FP16 = 4
    FP32 = 5
    FP64 = 6
    LOD_TENSOR = 7
    # Kinds of variable that no tensor here has. Programs compare `type` with them.
    SELECTED_ROWS = 8
    FEED_MINIBATCH = 9
    FETCH_LIST = 10
    STEP_SCOPES = 11
    LOD_RANK_TABLE = 12
    LOD_TENSOR_ARRAY = 13
    PLACE_LIST = 14
    READER = 15
    RAW = 17
    UINT8 = 20
    INT8 = 21
    BF16 = 22

    def __repr__(self) -> str:
        return f"VarType.{self.name}"

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
INT32, INT64 = np.dtype("int32"), np.dtype("int64")

#: The types that NumPy has, and so files and Programs.
VAR_TYPES: dict[DType, VarType] = {
    np.dtype("bool"): VarType.BOOL,
    np.dtype("int8"): VarType.INT8,
    np.dtype("uint8"): VarType.UINT8,
    np.dtype("int16"): VarType.INT16,
    INT32: VarType.INT32,
    INT64: VarType.INT64,
    FLOAT16: VarType.FP16,
    FLOAT32: VarType.FP32,
    FLOAT64: VarType.FP64,
}
TENSOR_TYPES = VAR_TYPES | {BFLOAT16: VarType.BF16}
_BY_NUMBER: dict[int, DType] = {number: dtype for dtype, number in VAR_TYPES.items()}


def is_bfloat16(dtype: Any) -> bool:
    """By its number or its name, which also covers the bfloat16 types of other packages."""
    if isinstance(dtype, int):
        return dtype == VarType.BF16
    return getattr(dtype, "__name__", None) == "bfloat16" or str(dtype) == "bfloat16"


def numpy_dtype(dtype: Any) -> DType:
    """From a VarType, its number, or anything that NumPy takes for a dtype.

    It refuses bfloat16, whose arrays NumPy would take for integers.
    """
    try:
        if isinstance(dtype, int):
            return _BY_NUMBER[dtype]
        if dtype is not None:
            return _BY_NUMBER[VAR_TYPES[np.dtype(dtype)]]
    except (KeyError, TypeError):
        pass
    if is_bfloat16(dtype):
        raise DTypeError("bfloat16 is not supported here; use float32")
    if "complex" in str(dtype):
        raise DTypeError(
            f"dtype {dtype} is not supported: keep the real and imaginary parts in two tensors"
        )
    known = ", ".join(map(name_of, TENSOR_TYPES))
    raise DTypeError(f"dtype {dtype} is not supported; use one of {known}")


def array_dtype(dtype: Any, for_bfloat16: DType = BFLOAT16) -> DType:
    """`numpy_dtype`, for callers that are ready for bfloat16."""
    try:
        return numpy_dtype(dtype)
    except DTypeError:
        if is_bfloat16(dtype):
            return for_bfloat16
        raise


def var_type(dtype: Any) -> VarType:
    return TENSOR_TYPES[array_dtype(dtype)]


def conversion_advice(actual: DType, wanted: DType) -> str:
    """How to get from one dtype to another, for the end of an error message."""
    if actual == FLOAT64 and wanted == FLOAT32:
        return "NumPy makes float64 by default, so convert it with .astype('float32')"
    return f"convert it with .astype('{name_of(wanted)}')"
