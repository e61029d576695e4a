"""Reads the numeric arrays of a little-endian MATLAB 5 file."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.errors import FormatError

_MATRIX, _COMPRESSED = 14, 15
_DTYPES = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
}


def _elements(data: bytes) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start < len(data):
        kind, size = struct.unpack_from("<II", data, start)
        if short := kind >> 16:  # the tag and up to four bytes share eight
            yield kind & 0xFFFF, data[start + 4 : start + 4 + short]
            start += 8
        elif kind == _COMPRESSED:
            yield from _elements(zlib.decompress(data[start + 8 : start + 8 + size]))
            start += 8 + size
        else:
            yield kind, data[start + 8 : start + 8 + size]
            start += 8 + size + -size % 8


def vector(path: str, name: str) -> NDArray[Any]:
    """The elements of one variable."""
    data = Path(path).read_bytes()
    if data[124:128] != b"\x00\x01IM":
        raise FormatError(f"{path} is not a little-endian MATLAB 5 file")
    try:
        for kind, content in _elements(data[128:]):
            if kind == _MATRIX:
                _flags, _shape, (_, found), *values = _elements(content)
                if found == name.encode():
                    ((code, numbers),) = values
                    return np.frombuffer(numbers, "<" + _DTYPES[code])
    except (struct.error, zlib.error, KeyError, ValueError):
        raise FormatError(f"{path} is damaged, or its {name} is not an array of numbers") from None
    raise FormatError(f"{path} has no variable {name}")
