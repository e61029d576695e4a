"""A parameter record: a header of 16 bytes, then the values, with neither name nor shape."""

from __future__ import annotations

import math
import struct
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.formats.files import Reader, printable
from gpugraph.formats.weights.streams import fill

_HEADER = struct.Struct("<iIQ")
#: The second is a dense layer's weight as MKL-DNN builds keep it, [outputs, inputs].
_PLAIN, _TRANSPOSED = 0, 1


def is_record(start: bytes) -> bool:
    if len(start) < _HEADER.size:
        return False
    layout, width, count = _HEADER.unpack_from(start)
    # A tensor stream with four or eight LoD levels starts alike, but has zeros in the low half.
    counted = count % 2**32 > 0 or len(start) == _HEADER.size
    return layout in (_PLAIN, _TRANSPOSED) and width in (4, 8) and counted


def read(
    reader: Reader, name: str, shape: tuple[int, ...] | None, may_transpose: bool = True
) -> NDArray[Any]:
    """The next record, in the `shape` that its configuration gives, or else as one row."""
    name = printable(name)
    layout, width, count = reader.unpack("iIQ", f"the header of {name}")
    if layout not in (_PLAIN, _TRANSPOSED):
        raise reader.error(f"{name} has the unknown record format {layout}")
    if width not in (4, 8):
        raise reader.error(f"{name} has {width} bytes per value, expected 4 or 8")
    if shape is not None and count != math.prod(shape):
        raise reader.error(f"{name} has {count} values, but its shape is {list(shape)}")
    if layout == _TRANSPOSED and not (may_transpose and shape and len(shape) == 2):
        raise reader.error(f"{name} is in MKL-DNN's order, and its own shape is not known")
    reader.require(count * width, name)
    values = np.empty(count, f"<f{width}")
    fill(reader, values, name)
    if shape is not None and layout == _TRANSPOSED:
        return np.ascontiguousarray(values.reshape(shape[::-1]).T)
    return values.reshape(shape or (1, count))


def size(values: NDArray[Any]) -> int:
    """The number of bytes that `write` writes."""
    return _HEADER.size + 4 * values.size


def write(file: IO[bytes], values: NDArray[Any]) -> None:
    """As float32, which is all that v2's Python API reads."""
    file.write(_HEADER.pack(_PLAIN, 4, values.size))
    file.write(values.astype("<f4", copy=False).tobytes())
