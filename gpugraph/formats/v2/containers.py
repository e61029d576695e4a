"""Reads the weights from whichever way v2 stored them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from gpugraph.formats.files import entries, files_under, head, reading
from gpugraph.formats.v2 import merged, records, tars


def unpacked_tar(folder: Path) -> dict[str, tars.Stored]:
    """The parameters of a tar that was unpacked to `folder`; empty if that is something else."""
    if not any(p.suffix == tars.SUFFIX and p.with_suffix("").is_file() for p in entries(folder)):
        return {}
    paths = {p.relative_to(folder).as_posix(): p for p in files_under(folder) if p.is_file()}
    # A stray file may be empty or a web page, which `reading` would refuse.
    paths = {
        name: path
        for name, path in paths.items()
        if name.endswith(tars.SUFFIX)
        or name + tars.SUFFIX in paths
        or records.is_record(head(path))
    }
    return tars.gather(paths, lambda name: reading(paths[name]), folder)


def record_files(folder: Path) -> list[Path]:
    """The records that v2's trainer left in `folder`, with any that are too damaged to tell."""
    files = [path for path in entries(folder) if path.is_file()]
    found = {path for path in files if records.is_record(head(path))}
    return [p for p in files if p in found or p.match("_*.w*")] if found else []


def read_record(path: Path, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
    with reading(path) as reader:
        values = records.read(reader, path.name, shape)
        reader.finish()
    return values


def read(path: Path) -> tuple[str, dict[str, NDArray[Any]]] | None:
    """The format's name and the arrays, or None if `path` is nothing of v2's."""
    if not path.is_dir():
        if records.is_record(head(path)):
            return "v2 parameter record", {path.name: read_record(path)}
        return ("v2 merged model", merged.read(path)[1]) if merged.is_merged(path) else None
    if stored := unpacked_tar(path):
        return "v2 parameter tar", {name: values for name, (_, values) in stored.items()}
    if files := record_files(path):
        return "v2 parameter folder", {file.name: read_record(file) for file in files}
    models = [file for file in entries(path) if merged.is_merged(file)]
    return read(models[0]) if len(models) == 1 else None
