"""A parameter tar: for each parameter a record, and its configuration in `<name>.protobuf`."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import tarfile
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from numpy.typing import NDArray

from gpugraph.errors import Error, FormatError
from gpugraph.formats.archives import DAMAGE, MOST_EXPANSION, most_unpacked
from gpugraph.formats.files import Reader, printable
from gpugraph.formats.v2 import records
from gpugraph.formats.v2.config import V2, shape_of

SUFFIX = ".protobuf"
_BLOCK = tarfile.BLOCKSIZE
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


class Stored(NamedTuple):
    #: A ParameterConfig.
    config: Any
    values: NDArray[Any]


def gather(
    names: Collection[str], opened: Callable[[str], AbstractContextManager[Reader]], source: object
) -> dict[str, Stored]:
    """The parameters among the members `names` of a tar, packed or not. Others are passed over."""
    found = {}
    for member in names:
        with opened(member) as reader:
            if not member.endswith(SUFFIX):
                if member + SUFFIX not in names and records.is_record(reader.file.read(32)):
                    raise FormatError(f"{source}: {printable(member)}{SUFFIX} is missing")
                continue
            config = V2.parse("ParameterConfig", reader.file.read(), reader.name)
        record = member.removesuffix(SUFFIX)
        if record not in names:
            raise FormatError(f"{source}: the values of {printable(record)} are missing")
        if config.name in found or not f"/{record}".endswith(f"/{config.name}"):
            raise FormatError(
                f"{source}: {printable(member)} describes '{printable(config.name)}', "
                "which is another parameter or comes twice"
            )
        with opened(record) as reader:
            values = records.read(reader, config.name, shape_of(config, source))
            reader.finish()
        found[config.name] = Stored(config, values)
    return found


def _expanded(data: bytes, source: object) -> bytes:
    for magic, opener in _OPENERS.items():
        if data.startswith(magic):
            most, plain = most_unpacked(len(data)), io.BytesIO()
            with opener(io.BytesIO(data)) as file:
                while chunk := file.read(1 << 20):
                    if plain.write(chunk) and plain.tell() > most:
                        raise FormatError(
                            f"{source} unpacks to more than {MOST_EXPANSION} times its size; "
                            "if you trust it, unpack it yourself"
                        )
            return plain.getvalue()
    return data


def _members(data: bytes, source: object) -> dict[str, memoryview]:
    members, end = {}, 0
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for info in archive:
            if info.size < 0 or info.issparse() or not (info.isfile() or info.isdir()):
                raise FormatError(f"{source}: '{printable(info.name)}' is not a plain file")
            stop = info.offset_data + info.size
            end = stop + -stop % _BLOCK
            if info.name in members:
                raise FormatError(f"{source} holds '{printable(info.name)}' twice")
            # macOS adds a hidden twin of each file.
            if info.isfile() and not PurePosixPath(info.name).name.startswith("._"):
                members[info.name] = memoryview(data)[info.offset_data : stop]
    # v2 writes no closing blocks, and tarfile takes a broken header for the end.
    if end > len(data) or len(data) % _BLOCK or data[end:].strip(b"\0"):
        raise FormatError(f"{source}: the tar is truncated or damaged after {len(members)} files")
    return members


def read(file: IO[bytes], source: object) -> dict[str, Stored]:
    """The parameters of a tar, plain or compressed, in their order there."""
    try:
        members = _members(_expanded(file.read(), source), source)
    except Error:
        raise
    except DAMAGE as error:
        raise FormatError(f"{source} is not a whole parameter tar: {error}") from error

    def opened(name: str) -> AbstractContextManager[Reader]:
        return nullcontext(Reader(io.BytesIO(members[name]), f"{source}/{printable(name)}"))

    found = gather(members, opened, source)
    if members and not found:
        raise FormatError(f"{source} holds no v2 parameters: no name in it ends in {SUFFIX}")
    return found


def _header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = size
    blocks = info.tobuf(tarfile.GNU_FORMAT, "utf-8")
    # Python 2 spelled out the device numbers. With them, a tar of v2's comes back byte for byte.
    last = bytearray(blocks[-_BLOCK:])
    last[329:345], last[148:156] = b"0000000\0" * 2, b" " * 8
    last[148:155] = b"%06o\0" % sum(last)
    return blocks[:-_BLOCK] + last


def write(file: IO[bytes], parameters: Iterable[Stored]) -> None:
    """Like v2, without closing blocks."""
    for config, values in parameters:
        size, text = records.size(values), config.SerializeToString()
        file.write(_header(config.name, size))
        records.write(file, values)
        file.write(bytes(-size % _BLOCK))
        file.write(_header(config.name + SUFFIX, len(text)) + text + bytes(-len(text) % _BLOCK))
