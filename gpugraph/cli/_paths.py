"""The files that a command is given."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from gpugraph.errors import ArgumentError
from gpugraph.formats.files import as_path, entries, suffix_of
from gpugraph.formats.paddle import programs
from gpugraph.formats.v2 import merged
from gpugraph.formats.weights.loading import completed
from gpugraph.graph.program import Program

WEIGHT_SUFFIXES = (".pdparams", ".safetensors", ".npz")


class Source(NamedTuple):
    """A model or weights, with the names of its files where the folder leaves a choice."""

    path: str
    model_filename: str | None = None
    params_filename: str | None = None
    #: The variables to take as a model's outputs, in place of its own.
    fetch_names: list[str] | None = None

    def program(self) -> Program:
        return programs.load_program(*self[:3], fetch_names=self.fetch_names)

    def model_files(self, found: Path) -> programs.ModelFiles | None:
        return programs.find(found, self.model_filename, self.params_filename)


def merged_file(found: Path) -> Path | None:
    """The merged model of Paddle v2 that is `found`, or the only one in it."""
    files = [p for p in (entries(found) if found.is_dir() else [found]) if merged.is_merged(p)]
    return files[0] if len(files) == 1 else None


def weight_file(destination: str) -> Path:
    """The path of a file to write, checked before any work is done."""
    path = as_path(destination)
    if suffix_of(path) not in WEIGHT_SUFFIXES:
        cause = (
            "only `gpugraph convert` writes ONNX"
            if suffix_of(path) == ".onnx"
            else "unknown suffix"
        )
        raise ArgumentError(
            f"cannot write {path}: {cause}; end the name in one of {', '.join(WEIGHT_SUFFIXES)}"
        )
    return path


def require_other(source: str, destination: str) -> None:
    read, written = completed(source), as_path(destination)
    pairs = [(read, written)]
    # A folder stands for the model in it, on either side.
    if suffix_of(written) in (".pdmodel", ".pdparams"):
        pairs.append((read / written.name, written))
    if read.name.lower() in ("__model__", "__params__", "model.pdparams"):
        pairs.append((read, written / read.name))
    if any(a.exists() and b.exists() and a.samefile(b) for a, b in pairs):
        raise ArgumentError(f"{source} would be overwritten by its own result; name another path")
