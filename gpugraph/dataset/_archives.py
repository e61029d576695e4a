"""Reads members of tar files into memory; nothing is unpacked to disk."""

from __future__ import annotations

import gzip
import tarfile
import zlib
from collections.abc import Callable, Iterator

from gpugraph.errors import FormatError


def members(path: str, wanted: Callable[[str], object]) -> Iterator[tuple[str, bytes]]:
    """The names and contents of the wanted files, in one pass over the archive."""
    try:
        with tarfile.open(path) as archive:
            for entry in archive:
                if entry.isfile() and wanted(entry.name) and (file := archive.extractfile(entry)):
                    yield entry.name, file.read()
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise FormatError(f"{path} is not a whole tar file: {error}") from None


def lines(path: str, ending: str) -> list[bytes]:
    """The lines of the first file whose name ends so."""
    for _, content in members(path, lambda name: name.endswith(ending)):
        return content.removesuffix(b"\n").split(b"\n") if content else []
    raise FormatError(f"{path} has no file {ending}")


def sentence_pairs(path: str, ending: str) -> Iterator[list[list[str]]]:
    """The words on each side of the tab, for each line that has one tab."""
    for line in lines(path, ending):
        if len(sides := line.decode().strip().split("\t")) == 2:
            yield [side.split() for side in sides]
