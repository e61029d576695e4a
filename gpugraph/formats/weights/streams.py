"""Paddle's tensor streams: one tensor a file, or several back to back."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.precision import decoded
from gpugraph.errors import DTypeError, FormatError
from gpugraph.formats.files import PathLike, Reader, printable, reading

MOST_RANK = 32
MOST_LEVELS = 32
_LONGEST_DESCRIPTION = 1024
_BFLOAT16 = 22
_DTYPES: dict[int, np.dtype[Any]] = {
    number: np.dtype(name)
    for number, name in {
        0: "bool",
        1: "int16",
        2: "int32",
        3: "int64",
        4: "float16",
        5: "float32",
        6: "float64",
        20: "uint8",
        21: "int8",
        23: "complex64",
        24: "complex128",
        36: "uint16",
        37: "uint32",
        38: "uint64",
    }.items()
}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}
#: The element types that any of the weight formats may hold.
DTYPES = frozenset(_NUMBERS)


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    #: The type of the values once they are read: float32 for bfloat16.
    dtype: np.dtype[Any]
    #: For each level of detail, the offsets at which its sequences start and the last one ends.
    lod: tuple[tuple[int, ...], ...] = ()
    bfloat16: bool = False

    @property
    def type_name(self) -> str:
        """The element type in the file."""
        return "bfloat16" if self.bfloat16 else self.dtype.name

    @property
    def nbytes(self) -> int:
        """The size of the data in the file."""
        return math.prod(self.shape) * (2 if self.bfloat16 else self.dtype.itemsize)


@dataclass(frozen=True)
class SelectedRows:
    """Some rows of a table: `values[i]` is row `rows[i]` of `height`."""

    rows: NDArray[np.int64]
    height: int
    values: NDArray[Any]

    def array(self) -> NDArray[Any]:
        """The whole table if every row is there, and otherwise the rows as they are stored."""
        whole = is_whole_table(self.rows, self.height)
        return self.values[np.argsort(self.rows)] if whole else self.values


def is_whole_table(rows: NDArray[np.int64], height: int) -> bool:
    return height == len(rows) == len(np.unique(rows))


def checked_shape(reader: Reader, shape: object, what: str) -> tuple[int, ...]:
    """A shape from a file, as one that NumPy can take."""
    if not isinstance(shape, tuple | list) or len(shape) > MOST_RANK:
        raise reader.error(f"{what} has no valid shape of at most {MOST_RANK} axes")
    if not all(type(n) is int for n in shape):
        raise reader.error(f"the shape of {what} is not made of integers")
    # The lengths of an empty array are not bounded by the file's size.
    if any(n < 0 for n in shape) or math.prod(n or 1 for n in shape) >> 58:
        raise reader.error(f"{what} has the impossible shape {list(shape)}")
    return tuple(shape)


def fill(reader: Reader, array: NDArray[Any], what: str) -> None:
    """Read straight into a C-ordered array."""
    target = array.reshape(-1).view(np.uint8)
    if reader.file.readinto(target) != len(target):  # type: ignore[attr-defined]
        raise reader.error(f"the file is truncated in {what}")


def read_data(reader: Reader, info: TensorInfo, what: str) -> NDArray[Any]:
    reader.require(info.nbytes, what)
    array = np.empty(info.shape, np.uint16 if info.bfloat16 else info.dtype)
    fill(reader, array, what)
    return decoded(array) if info.bfloat16 else array


def stored_bytes(array: NDArray[Any], what: str) -> NDArray[np.uint8]:
    """An array's data as files hold it: little-endian, in C order."""
    dtype = array.dtype.newbyteorder("=")
    if dtype not in DTYPES:
        raise DTypeError(f"cannot store {what}: its dtype {array.dtype} is not a plain number")
    return np.asarray(array, dtype, order="C").reshape(-1).view(np.uint8)


def _varints(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield value
            value = shift = 0
    if shift:
        raise ValueError("unfinished varint")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _description(data: bytes) -> tuple[int, list[int]]:
    """The type and dims of a TensorDesc, all of whose parts are varints."""
    number, dims, values = None, [], _varints(data)
    for tag in values:
        value = next(values)
        if tag == 0x08:
            number = value
        elif tag == 0x10:
            dims.append(value)
        elif tag == 0x12:  # packed dims; `value` is their length in bytes
            while value > 0:
                dims.append(next(values))
                value -= len(_varint(dims[-1]))
        else:
            raise ValueError("unknown field")
    if number is None:
        raise ValueError("no data type")
    return number, [n - (1 << 64) if n >> 63 == 1 else n for n in dims]


def _version(reader: Reader, what: str) -> None:
    (version,) = reader.unpack("I", f"the version of {what}")
    if version:
        raise reader.error(f"{what} has version {version}, but tensor streams have version 0")


def body_header(reader: Reader, what: str = "the tensor") -> TensorInfo:
    """What precedes the data in a tensor without its levels of detail."""
    _version(reader, what)
    (length,) = reader.unpack("i", f"the description of {what}")
    reader.require(length, f"the description of {what}")
    if length > _LONGEST_DESCRIPTION:
        raise reader.error(f"the description of {what} has the impossible size {length}")
    try:
        number, dims = _description(reader.file.read(length))
    except (ValueError, StopIteration):
        raise reader.error(f"the description of {what} is damaged") from None
    if number != _BFLOAT16 and number not in _DTYPES:
        raise reader.error(f"{what} has the unsupported element type {number}")
    dtype = _DTYPES.get(number, np.dtype("float32"))
    return TensorInfo(checked_shape(reader, dims, what), dtype, (), number == _BFLOAT16)


def header(reader: Reader, what: str = "the tensor") -> TensorInfo:
    """What precedes a tensor's data."""
    _version(reader, what)
    (count,) = reader.unpack("Q", f"the header of {what}")
    if count > MOST_LEVELS:
        raise reader.error(f"{what} claims {count} levels of detail; the limit is {MOST_LEVELS}")
    lod = []
    for _ in range(count):
        (size,) = reader.unpack("Q", f"a level of detail of {what}")
        data = reader.take(size, f"a level of detail of {what}")
        offsets = () if size % 8 else struct.unpack(f"<{size // 8}Q", data)
        if size % 8 or any(offsets[:1]) or any(a > b for a, b in pairwise(offsets)):
            raise reader.error(f"a level of detail of {what} is damaged")
        lod.append(offsets)
    return replace(body_header(reader, what), lod=tuple(lod))


def read_tensor(reader: Reader, what: str = "the tensor") -> NDArray[Any]:
    """The next tensor. bfloat16 comes as float32."""
    return read_data(reader, header(reader, what), f"the data of {what}")


def skip_tensor(reader: Reader, what: str = "the tensor") -> TensorInfo:
    """Step over the next tensor without reading its data."""
    info = header(reader, what)
    reader.skip(info.nbytes, f"the data of {what}")
    return info


def rows_header(reader: Reader) -> tuple[NDArray[np.int64], int, TensorInfo]:
    """The row numbers, the height and the tensor of a file of SelectedRows."""
    _version(reader, "the table")
    (count,) = reader.unpack("Q", "the number of rows")
    rows = read_data(reader, TensorInfo((count,), np.dtype("int64")), "the list of rows")
    (height,) = reader.unpack("q", "the table's height")
    info = body_header(reader, "the table")
    if info.shape[:1] != (count,) or (rows < 0).any():
        raise reader.error("the row numbers do not fit the table")
    return rows, height, info


def holds_rows(reader: Reader) -> bool:
    """Whether the rest of the file is SelectedRows. Nothing marks them, so try both readings."""
    start = reader.file.tell()
    try:
        for rows in (False, True):
            try:
                info = rows_header(reader)[2] if rows else header(reader)
                if info.nbytes == reader.remaining:
                    return rows
            except FormatError:
                pass
            reader.file.seek(start)
        return False
    finally:
        reader.file.seek(start)


def read_rows(reader: Reader) -> SelectedRows:
    rows, height, info = rows_header(reader)
    return SelectedRows(rows, height, read_data(reader, info, "the data of the table"))


def read_file(path: PathLike) -> NDArray[Any]:
    """The one tensor in a file."""
    with reading(path) as reader:
        array = read_rows(reader).array() if holds_rows(reader) else read_tensor(reader)
        reader.finish()
        return array


def read_combined(path: PathLike, names: Iterable[str]) -> dict[str, NDArray[Any]]:
    """The tensors of a combined file, which holds them in the order of their sorted names."""
    with reading(path) as reader:
        arrays = {name: read_tensor(reader, f"'{printable(name)}'") for name in sorted(names)}
        reader.finish()
        return arrays


def write_tensor(file: BinaryIO, array: NDArray[Any], lod: Sequence[Sequence[int]] = ()) -> None:
    data = stored_bytes(array, "a tensor")
    file.write(struct.pack("<IQ", 0, len(lod)))
    for offsets in lod:
        file.write(struct.pack(f"<Q{len(offsets)}Q", 8 * len(offsets), *offsets))
    description = b"\x08" + _varint(_NUMBERS[array.dtype.newbyteorder("=")])
    description += b"".join(b"\x10" + _varint(n) for n in array.shape)
    file.write(struct.pack("<Ii", 0, len(description)) + description)
    file.write(data.data)


def is_stream(path: PathLike) -> bool:
    """Whether a file starts as a tensor does. Its data may still be cut short."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        reader = Reader(file, path)
        try:
            if not holds_rows(reader):
                header(reader)
        except FormatError:
            return False
    return True
