"""The weight files of other tools: `.safetensors` and NumPy's `.npz`."""

from __future__ import annotations

import json
import re
import struct
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpugraph.errors import ArgumentError, Error
from gpugraph.formats.archives import DAMAGE, MOST_EXPANSION, most_unpacked
from gpugraph.formats.files import Reader, printable
from gpugraph.formats.weights import streams
from gpugraph.formats.weights.streams import TensorInfo

#: A name, its description, and its values if they were asked for.
Entry = tuple[str, TensorInfo, NDArray[Any] | None]

_LONGEST_HEADER = 100_000_000
_METADATA = "__metadata__"
_CODES = {
    dtype: "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
    for dtype in streams.DTYPES - {np.dtype("complex128")}
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()} | {"BF16": np.dtype("float32")}
_LONGEST_NPY_HEADER = 4096
_NPY_DTYPES = {order + d.str[1:]: d for d in streams.DTYPES for order in "<>|"}
# Version 3 differs from 2 only in the encoding of fields' names, and fields are refused.
_NPY_HEADER_READERS = {
    1: np.lib.format.read_array_header_1_0,
    2: np.lib.format.read_array_header_2_0,
    3: np.lib.format.read_array_header_2_0,
}
_CHUNK = 1 << 20


def is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{" and any(start[:4])


def is_npz(start: bytes) -> bool:
    return start.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def _located(reader: Reader, name: str, record: Any) -> tuple[int, str, TensorInfo]:
    what = f"'{printable(name)}'"
    match record:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(begin), int(end)]}:
            if code not in _DTYPES:
                raise reader.error(f"{what} has the unsupported dtype {printable(code[:20])}")
            shape = streams.checked_shape(reader, shape, what)
            info = TensorInfo(shape, _DTYPES[code], bfloat16=code == "BF16")
            if end - begin == info.nbytes:
                return begin, name, info
    raise reader.error(f"the header's record of {what} is damaged")


def safetensors_entries(reader: Reader, data: bool) -> Iterator[Entry]:
    (length,) = reader.unpack("Q", "the header")
    reader.require(length, "the header")
    if length > _LONGEST_HEADER:
        raise reader.error(f"the header has the impossible size {length}")
    try:
        records = json.loads(reader.file.read(length).decode())
    except (ValueError, RecursionError):
        raise reader.error("the header is damaged") from None
    tensors = [_located(reader, *item) for item in records.items() if item[0] != _METADATA]
    base = reader.file.tell()
    for begin, name, info in sorted(tensors, key=lambda t: (t[0], t[2].nbytes)):
        what = f"the data of '{printable(name)}'"
        if base + begin != reader.file.tell():
            raise reader.error(f"{what} does not start where the tensor before it ends")
        if not data:
            reader.skip(info.nbytes, what)
        yield name, info, streams.read_data(reader, info, what) if data else None
    reader.finish()


def write_safetensors(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    # Wide types first, so that every tensor is aligned.
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)
    records, offset = {}, 0
    for name in names:
        array = arrays[name]
        code = _CODES.get(array.dtype.newbyteorder("="))
        if code is None or name == _METADATA:
            raise ArgumentError(f"safetensors cannot hold '{printable(name)}' of {array.dtype}")
        span = [offset, offset := offset + array.nbytes]
        records[name] = {"dtype": code, "shape": array.shape, "data_offsets": span}
    header = json.dumps(records, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write(struct.pack("<Q", len(header)) + header)
    for name in names:
        file.write(streams.stored_bytes(arrays[name], name).data)


def _npy_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    def read(size: int) -> bytes:
        # NumPy would read a header of gigabytes before it refused it.
        return member.read(size) if size <= _LONGEST_NPY_HEADER else b""

    bounded: Any = SimpleNamespace(read=read)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns of files from Python 2
        return _NPY_HEADER_READERS[np.lib.format.read_magic(bounded)[0]](bounded)


def _npy_entry(reader: Reader, member: IO[bytes], name: str, size: int, data: bool) -> Entry:
    what = f"'{printable(name)}'"
    try:
        shape, fortran, dtype = _npy_header(member)
    except Exception as error:  # NumPy lets the errors of Python's parser through
        raise reader.error(f"{what} is not a NumPy array, or its header is damaged") from error
    if dtype.str not in _NPY_DTYPES:
        kind = "an object array" if dtype.hasobject else "an array"
        raise reader.error(
            f"refused {what}, {kind} of dtype {printable(str(dtype)[:40])}: "
            "arrays may hold only numbers"
        )
    info = TensorInfo(streams.checked_shape(reader, shape, what), _NPY_DTYPES[dtype.str])
    if info.nbytes != size - member.tell():
        raise reader.error(f"the data of {what} does not fit its shape {list(shape)}")
    if not data:
        return name, info, None
    array = np.empty(shape, info.dtype, "F" if fortran else "C")
    target = array.reshape(-1, order="A").view(np.uint8).data
    for offset in range(0, len(target), _CHUNK):
        target[offset : offset + _CHUNK] = member.read(_CHUNK)
    return name, info, array if dtype.isnative else array.byteswap(inplace=True)


def npz_entries(reader: Reader, data: bool) -> Iterator[Entry]:
    try:
        with zipfile.ZipFile(reader.file) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > most_unpacked(reader.size):
                raise reader.error(f"it unpacks to more than {MOST_EXPANSION} times its size")
            # The directory ends in a record of 22 bytes, which counts the members.
            reader.file.seek(reader.size - 22 - len(archive.comment))
            mark, count = reader.unpack("4s6xH", "the directory")
            if mark != b"PK\x05\x06":
                raise reader.error("trailing bytes follow the data")
            if count != min(len(members), 0xFFFF):
                raise reader.error("the directory of this .npz file is damaged")
            for member in members:
                with archive.open(member) as stream:
                    name = re.sub(r"(?i)\.npy$", "", member.filename)
                    yield _npy_entry(reader, stream, name, member.file_size, data)
    except Error:
        raise
    except DAMAGE as error:
        raise reader.error(f"this .npz file is truncated or damaged: {error}") from error


def write_npz(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    # Not `np.savez`, which would take a tensor named "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if "\0" in name:
                raise ArgumentError(f".npz cannot hold the name '{printable(name)}'")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
