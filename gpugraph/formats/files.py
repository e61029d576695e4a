"""Finds files as people have them, reads within bounds, and writes whole files or none."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO

from gpugraph.core.display import printable as printable
from gpugraph.errors import ArgumentTypeError, FormatError, MissingFileError

PathLike = str | os.PathLike[str]

_STRAY_NAMES = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini"})


def listed(names: Iterable[str], most: int = 10) -> str:
    """Names from a file, for a message."""
    shown = [printable(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"expected a path, got {type(path).__name__}")
    return Path(path).expanduser()


def existing(path: PathLike) -> Path:
    found = as_path(path)
    if not found.exists():
        raise MissingFileError(f"there is no file or folder {found}")
    return found


def inside(folder: Path, name: str) -> Path:
    """The path of `name`, which comes from a file and so must not lead out of `folder`."""
    for parsed in (PurePosixPath(name), PureWindowsPath(name)):
        if not parsed.parts or parsed.anchor or ".." in parsed.parts or "\0" in name:
            raise FormatError(f"{folder}: the name '{printable(name)}' would leave the folder")
    return folder / name


def entries(folder: Path) -> list[Path]:
    """What a folder holds, sorted, without hidden files and those that desktops leave."""
    return sorted(p for p in folder.iterdir() if p.name[0] != "." and p.name not in _STRAY_NAMES)


def files_under(folder: Path) -> Iterator[Path]:
    """The `entries` of a folder and of those in it. Links to folders are not followed."""
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif not path.is_symlink():
            yield from files_under(path)


def head(path: Path, size: int = 512) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def refuse_placeholder(path: Path) -> None:
    """Name the things that are often found in place of a model file."""
    start = head(path).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not path.stat().st_size:
        raise FormatError(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    if start.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml")):
        raise FormatError(f"{path} is an HTML or XML page, probably of a failed download")


class Reader:
    """A file whose every read is checked against its size first, so no length is trusted."""

    def __init__(self, file: BinaryIO, name: object) -> None:
        self.file, self.name = file, name
        start = file.tell()
        self.size = file.seek(0, os.SEEK_END)
        file.seek(start)

    @property
    def remaining(self) -> int:
        return self.size - self.file.tell()

    def error(self, cause: str) -> FormatError:
        return FormatError(f"{self.name}: {cause}")

    def require(self, count: int, what: str) -> None:
        if count < 0:
            raise self.error(f"{what} has the negative size {count}")
        if count > self.remaining:
            raise self.error(
                f"the file is truncated or damaged: {what} needs {count} bytes, "
                f"but only {self.remaining} remain"
            )

    def take(self, count: int, what: str) -> bytes:
        self.require(count, what)
        return self.file.read(count)

    def skip(self, count: int, what: str) -> None:
        self.require(count, what)
        self.file.seek(count, os.SEEK_CUR)

    def unpack(self, codes: str, what: str) -> tuple[Any, ...]:
        """Little-endian fields, by `struct`'s codes."""
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}"), what))

    def finish(self) -> None:
        if self.remaining:
            raise self.error(f"{self.remaining} trailing bytes follow the data")


@contextmanager
def reading(path: PathLike) -> Iterator[Reader]:
    found = existing(path)
    if found.is_dir():
        raise FormatError(f"{found} is a folder, but a file is needed")
    refuse_placeholder(found)
    with found.open("rb") as file:
        yield Reader(file, found)


@contextmanager
def writing(*paths: PathLike) -> Iterator[Sequence[BinaryIO]]:
    """A temporary file for each path. Only once all are written and flushed do they replace them.

    Missing parent folders are made. A file that is replaced keeps its mode, and a link its target.
    """
    targets = [Path(os.path.realpath(as_path(path))) for path in paths]
    drafts = [target.with_name(f".{os.urandom(8).hex()}.tmp") for target in targets]
    new_folders = {folder for target in targets for folder in target.parents if not folder.exists()}
    try:
        with ExitStack() as stack:
            files = []
            for target, draft in zip(targets, drafts, strict=True):
                if target.is_dir():
                    raise IsADirectoryError(f"cannot write {target}: it is a folder")
                if target.exists() and not target.is_file():
                    raise OSError(f"cannot write {target}: it is a device, pipe or socket")
                target.parent.mkdir(parents=True, exist_ok=True)
                files.append(stack.enter_context(draft.open("xb")))
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        for target, draft in zip(targets, drafts, strict=True):
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            os.replace(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {targets[0]}: {error.strerror}") from error
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()
        for folder in sorted(new_folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()  # which succeeds only if nothing was written
