"""Opens a model that came as a tar or zip file, or inside one folder too many."""

from __future__ import annotations

import lzma
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from gpugraph.errors import Error, FormatError
from gpugraph.formats.files import (
    PathLike,
    entries,
    existing,
    head,
    inside,
    printable,
    refuse_foreign,
)

#: An archive may unpack to this many times its size, or to `ALWAYS_ALLOWED` bytes.
MOST_EXPANSION, ALWAYS_ALLOWED = 100, 256 << 20
MOST_MEMBERS = 100_000
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_NOTE = re.compile(r"readme|licen[cs]e|.*\.(md|txt|ya?ml|log)", re.IGNORECASE)

#: What the standard library raises while it reads a damaged archive.
DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)

#: A name, and the size and data, or else the name of an earlier member with the same data.
Member = tuple[str, tuple[int, IO[bytes]] | str]


def most_unpacked(size: int) -> int:
    """How many bytes an archive of `size` bytes may unpack to."""
    return max(MOST_EXPANSION * size, ALWAYS_ALLOWED)


def _kind(path: Path) -> str | None:
    start = head(path) if path.is_file() else b""
    if start.startswith(b"PK\x03\x04"):
        # NumPy's archives are weight files in their own right.
        name = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        return None if name.lower().endswith(b".npy") else "zip"
    return "tar" if start.startswith(_COMPRESSED) or start[257:262] == b"ustar" else None


def _zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if stat.S_ISLNK(info.external_attr >> 16):
                raise FormatError(f"{path}: '{printable(info.filename)}' is a link, not a file")
            if not info.is_dir():
                with archive.open(info) as data:
                    yield info.filename, (info.file_size, data)


def _tar_members(path: Path) -> Iterator[Member]:
    with tarfile.open(path) as archive:
        last = ""
        for info in archive:
            last = info.name
            if info.isdir():
                continue
            if info.islnk():
                yield info.name, info.linkname
                continue
            data = archive.extractfile(info) if info.isfile() else None
            if data is None:
                raise FormatError(
                    f"{path}: '{printable(info.name)}' is a link or device, not a file"
                )
            yield info.name, (info.size, data)
        # tarfile takes a cut or damaged header for the end. Whole blocks of zeros must follow,
        # except in Paddle v2's files; reading it also checks a compressed stream's sum.
        archive.fileobj.seek(archive.offset)
        rest = archive.fileobj.read(1 << 20)
        closed = rest or last.endswith(".protobuf")
        if not closed or rest.strip(b"\0") or len(rest) % tarfile.BLOCKSIZE:
            raise FormatError(f"{path}: the archive is truncated or damaged after its last file")


def _unpack(path: Path, members: Iterator[Member], folder: Path) -> None:
    room = most_unpacked(path.stat().st_size)
    for count, (name, content) in enumerate(members, 1):
        target = inside(folder, name)
        if not isinstance(content, str):
            room -= content[0]
        elif (original := inside(folder, content)).is_file():
            room -= original.stat().st_size
        else:
            raise FormatError(f"{path}: '{printable(name)}' is a link to no file before it")
        if room < 0 or count > MOST_MEMBERS:
            raise FormatError(
                f"{path} unpacks to more than {MOST_EXPANSION} times its size or {MOST_MEMBERS} "
                "files; if you trust it, unpack it yourself"
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str):
            with target.open("wb") as file:
                shutil.copyfileobj(content[1], file, 1 << 20)
        elif original != target:  # tar links a file that it is given twice to itself
            shutil.copyfile(original, target)


def _without_notes(folder: Path) -> list[Path]:
    return [p for p in entries(folder) if p.is_dir() or not _NOTE.fullmatch(p.name)]


def _unwrapped(path: Path) -> Path:
    while path.is_dir() and len(found := _without_notes(path)) == 1 and found[0].is_dir():
        if found[0].is_symlink():
            return found[0]
        path = found[0]
    return path


@contextmanager
def located(path: PathLike) -> Iterator[Path]:
    """The file or folder that `path` stands for; an archive is unpacked until the block ends.

    Errors that are raised in the block name the archive, not its temporary copy.
    """
    given = existing(path)
    if given.is_file():
        refuse_foreign(given)
    kind = _kind(given)
    if kind is None:
        yield _unwrapped(given)
        return
    with tempfile.TemporaryDirectory(prefix="gpugraph-") as folder:
        try:
            try:
                members = _zip_members(given) if kind == "zip" else _tar_members(given)
                _unpack(given, members, Path(folder))
            except Error:
                raise
            except DAMAGE as error:
                cause = str(error).partition("\n")[0].rstrip(":")
                raise FormatError(f"{given}: cannot unpack this {kind} archive: {cause}") from error
            yield _unwrapped(Path(folder))
        except Error as error:
            error.args = (str(error).replace(folder, str(given)),)
            raise
