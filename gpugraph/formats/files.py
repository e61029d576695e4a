"""Finds files as people have them, reads within bounds, and writes whole files or none."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO

from gpugraph.core.display import printable as printable
from gpugraph.errors import ArgumentTypeError, FormatError, MissingFileError
from gpugraph.formats import drafts, foreign

PathLike = str | os.PathLike[str]
Writer = Callable[[BinaryIO], object]

_STRAY_NAMES = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini"})


def listed(names: Iterable[str], most: int = 10) -> str:
    """Names from a file, for a message."""
    shown = [printable(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"expected a path, got {type(path).__name__}")
    return Path(path).expanduser()


def suffix_of(path: PathLike) -> str:
    """In lower case, since the case of a suffix means nothing."""
    return as_path(path).suffix.lower()


def suffixed(prefix: PathLike, suffix: str) -> Path:
    """`prefix` and a lower-case `suffix`, in another case if only such a file exists."""
    path = Path(f"{prefix}{suffix}")
    if not os.path.exists(path):
        stem = path.name.removesuffix(suffix)
        with suppress(OSError):
            for name in sorted(n for n in os.listdir(path.parent) if n.startswith(stem)):
                if name.removeprefix(stem).lower() == suffix:
                    return path.with_name(name)
    return path


def beside(path: Path, suffix: str) -> Path:
    """The file that has `suffix` in place of that of `path`."""
    return suffixed(path.with_suffix(""), suffix)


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
    shown = (p for p in folder.iterdir() if p.name[0] != "." and p.name not in _STRAY_NAMES)
    # A killed save may leave a link for a file that only its other generation has.
    return sorted(p for p in shown if not drafts.draft_behind(p) or p.exists())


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


def refuse_foreign(path: Path, start: bytes | None = None) -> None:
    if kind := foreign.described(head(path) if start is None else start, suffix_of(path)):
        raise FormatError(f"{path} is {kind}")


def refuse_placeholder(path: Path) -> None:
    """Name the things that are often found in place of a model file."""
    refuse_foreign(path, first := head(path))
    start = first.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not first:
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


def _targets(paths: Sequence[PathLike]) -> tuple[Path, list[Path]]:
    """The folder for the draft, and the files to replace. A sole file is written through a link."""
    given = [as_path(path).absolute() for path in paths]
    if len(given) == 1:
        if drafts.draft_behind(given[0]):
            drafts.clear_dead(given[0].parent)
        target = Path(os.path.realpath(given[0]))
        return target.parent, [target]
    common = os.path.commonpath([path.parent for path in given])
    folder = Path(os.path.realpath(common))
    return folder, [folder / path.relative_to(common) for path in given]


@contextmanager
def _flushed(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def save(
    writers: Mapping[Path, Writer],
    stale: Callable[[], Iterable[Path]] | None = None,
    check: Callable[[list[Path]], None] | None = None,
) -> None:
    """Replace these files by what their writers write, and remove the `stale` ones, all at once.

    `check` sees the drafts first. Missing folders are made, and a replaced file keeps its mode.
    Of the ranks of a job that save the same files, one writes them.
    """
    folder, targets = _targets(list(writers))
    with drafts.turn(targets[-1]) as writes:
        if writes:
            with drafts.drafting(folder, targets) as draft:
                for number, write in enumerate(writers.values()):
                    with _flushed(draft.file(number)) as file:
                        write(file)
                if check is not None:
                    check([draft.file(number) for number in range(len(targets))])
                draft.commit(targets, stale)


@contextmanager
def writing(*paths: PathLike) -> Iterator[Sequence[BinaryIO]]:
    """As `save`, for a caller that needs the files open: they take their places after the block."""
    folder, targets = _targets(paths)
    with drafts.drafting(folder, targets) as draft:
        with ExitStack() as stack:
            yield [stack.enter_context(_flushed(draft.file(n))) for n in range(len(targets))]
        with drafts.turn(targets[-1]) as writes:
            if writes:
                draft.commit(targets)
