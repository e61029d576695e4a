"""Reads pickles without running them, and writes ones that every Paddle reads."""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.formats.files import PathLike, Reader, reading
from gpugraph.formats.weights.pickled_arrays import StoredArray
from gpugraph.formats.weights.streams import stored_bytes
from gpugraph.formats.weights.unpickler import MOST_NESTING, Unpickler

#: Protocol 2 counts a string's bytes in 32 bits, and writes up to two for each byte of an array.
LARGEST_ARRAY = 2**31 - 1
_CHUNK = 1 << 20


def parse(reader: Reader, placeholders: bool = False) -> Any:
    """The pickled object, with a StoredArray in place of each array, whose data is not yet read."""
    return Unpickler(reader, placeholders).parse()


def with_arrays(value: Any) -> Any:
    """What `parse` gave, with its arrays read. Dicts are changed in place."""
    if isinstance(value, dict):
        value.update({key: with_arrays(item) for key, item in value.items()})
    elif isinstance(value, list | tuple):
        return type(value)(map(with_arrays, value))
    return value.array if isinstance(value, StoredArray) else value


def load(path: PathLike) -> Any:
    with reading(path) as reader:
        return with_arrays(parse(reader))


def loads(data: bytes, name: object) -> Any:
    """As `load`; `name` stands for the file in errors."""
    return with_arrays(parse(Reader(io.BytesIO(data), name)))


def dump(obj: object, file: BinaryIO) -> None:
    """Write protocol 2, with NumPy 1's names. Only what `load` would take is accepted."""
    file.write(pickle.PROTO + b"\x02")
    _write(obj, file, "the object", 0)
    file.write(pickle.STOP)


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _simple(value: object) -> bytes:
    """The instructions for a value made of numbers, strings and tuples."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, 2)
    pickler.fast = True  # no memo, whose numbers would clash between values
    pickler.dump(value)
    return buffer.getvalue()[2:-1]


def _dtype(dtype: np.dtype[Any]) -> bytes:
    order, code = dtype.newbyteorder("<").str[0], dtype.str[1:]
    made = _global("numpy", "dtype") + _simple((code, False, True)) + pickle.REDUCE
    return made + _simple((3, order, None, None, None, -1, -1, 0)) + pickle.BUILD


def _write_bytes(data: NDArray[np.uint8], file: BinaryIO, what: str) -> None:
    if len(data) > LARGEST_ARRAY:
        raise ArgumentError(f"cannot store {what}: protocol 2 holds no array of 2 GiB or more")
    chunks = [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
    size = len(data) + sum(int(np.count_nonzero(chunk >= 0x80)) for chunk in chunks)
    file.write(_global("_codecs", "encode") + pickle.BINUNICODE + struct.pack("<I", size))
    for chunk in chunks:
        file.write(str(chunk.data, "latin1").encode())
    file.write(_simple("latin1") + pickle.TUPLE2 + pickle.REDUCE)


def _write_array(array: NDArray[Any], file: BinaryIO, what: str) -> None:
    data = stored_bytes(array, what)
    file.write(_global("numpy.core.multiarray", "_reconstruct") + _global("numpy", "ndarray"))
    file.write(_simple((0,)) + _simple(b"b") + pickle.TUPLE3 + pickle.REDUCE)
    file.write(pickle.MARK + _simple(1) + _simple(array.shape) + _dtype(array.dtype))
    file.write(pickle.NEWFALSE)
    _write_bytes(data, file, what)
    file.write(pickle.TUPLE + pickle.BUILD)


def _write(value: object, file: BinaryIO, what: str, depth: int) -> None:
    if isinstance(value, Mapping | list | tuple) and depth >= MOST_NESTING:
        raise ArgumentError(f"cannot store {what}: it is nested more than {MOST_NESTING} deep")
    if isinstance(value, np.str_):
        value = str(value)
    if isinstance(value, np.ndarray):
        _write_array(value, file, what)
    elif isinstance(value, np.generic):
        data = stored_bytes(np.asarray(value), what)
        file.write(_global("numpy.core.multiarray", "scalar") + _dtype(value.dtype))
        _write_bytes(data, file, what)
        file.write(pickle.TUPLE2 + pickle.REDUCE)
    elif value is None or type(value) in (bool, int, float, str, bytes):
        file.write(_simple(value))
    elif isinstance(value, Mapping):
        file.write(pickle.EMPTY_DICT + pickle.MARK)
        for key, item in value.items():
            _write(key, file, f"a key of {what}", depth + 1)
            _write(item, file, repr(key), depth + 1)
        file.write(pickle.SETITEMS)
    elif isinstance(value, list | tuple):
        file.write(pickle.MARK)
        for item in value:
            _write(item, file, what, depth + 1)
        file.write(pickle.LIST if isinstance(value, list) else pickle.TUPLE)
    else:
        raise ArgumentTypeError(
            f"cannot store {what}, a {type(value).__name__}: a checkpoint may hold only arrays, "
            "numbers, strings, lists and dicts"
        )
