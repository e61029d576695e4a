"""A kernel's signature, read from its `struct Args`, and the packing of arguments to match it."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpugraph.backends.layout import DType
from gpugraph.errors import DTypeError

#: Each C++ type that a kernel can take, with its dtype and its code in the `struct` module.
_TYPES = {
    "bool": ("bool", "?"),
    "i8": ("int8", "b"),
    "u8": ("uint8", "B"),
    "i16": ("int16", "h"),
    "int": ("int32", "i"),
    "i64": ("int64", "q"),
    "u64": ("uint64", "Q"),
    "half": ("float16", "e"),
    "bfloat": ("uint16", "H"),  # see precision.BFLOAT16
    "float": ("float32", "f"),
    "double": ("float64", "d"),
}
_DTYPES = {name: np.dtype(dtype) for name, (dtype, _) in _TYPES.items()}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Setting = DType | bool | int | str
Fixed = int | Sequence[int]


def c_type(dtype: DType) -> str:
    if dtype not in _NAMES:
        raise DTypeError(f"CUDA kernels do not support {dtype} arrays")
    return _NAMES[dtype]


class Field(NamedTuple):
    name: str
    kind: str  # "pointer", "scalar" or "divisor"
    dtype: DType | None  # for a pointer, of its elements; None if they are structs
    length: int
    offset: int
    codes: str  # in the `struct` module, with the padding that comes before the field

    def numbers(self, value: Fixed) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value]
        if self.kind == "divisor":
            return [number for value in values for number in _divisor(value)]
        return values


def _divisor(value: int) -> tuple[int, int, int]:
    """The fields of index.cuh's Divisor: `(mulhi(n, magic) + n) >> shift` is `n // value`."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    return value, ((1 << shift) - value << 32) // value + 1, shift


class Signature(NamedTuple):
    fields: tuple[Field, ...]
    size: int

    @staticmethod
    def read(source: str, settings: Mapping[str, Setting]) -> Signature:
        def expand(word: re.Match[str]) -> str:
            value = settings.get(word[0], word[0])
            return c_type(value) if isinstance(value, np.dtype) else str(value)

        body = source.partition("struct Args {")[2].partition("};")[0]
        body = re.sub(r"//.*|\bconst\b", "", re.sub(r"\w+", expand, body))
        fields: list[Field] = []
        end = 0
        for declaration in body.split(";")[:-1]:
            type_name, declarators = declaration.split(maxsplit=1)
            kind, dtype, codes = _classify(type_name, settings)
            for declarator in declarators.split(","):
                name, _, extent = declarator.strip(" \n]").partition("[")
                length = math.prod(map(int, extent.split("*"))) if extent else 1
                padding = -end % struct.calcsize("<" + codes[0])
                field = Field(
                    name, kind, dtype, length, end + padding, "x" * padding + codes * length
                )
                fields.append(field)
                end += struct.calcsize("<" + field.codes)
        return Signature(tuple(fields), end + -end % 8)  # every kernel takes a pointer

    def assertions(self) -> str:
        """C++ that compiles only if the compiler lays `Args` out as this signature does."""
        checks = [f"sizeof(Args) == {self.size}"]
        for field in self.fields:
            checks.append(f"OFFSET_OF(Args, {field.name}) == {field.offset}")
            size = struct.calcsize("<" + field.codes.lstrip("x"))
            checks.append(f"sizeof(Args::{field.name}) == {size}")
        return "".join(f'static_assert({check}, "Args was misread");\n' for check in checks)


def _classify(type_name: str, settings: Mapping[str, Setting]) -> tuple[str, DType | None, str]:
    if type_name.endswith("*"):
        return "pointer", _DTYPES.get(type_name[:-1]), "Q"
    if type_name == "Divisor":
        return "divisor", None, ("i" if settings["Index"] == _DTYPES["int"] else "q") + "II"
    return "scalar", _DTYPES[type_name], _TYPES[type_name][1]
