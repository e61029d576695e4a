"""Tensor streams for a program's variables, and the operators that save and load them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gpugraph.backends.precision import is_float
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError
from gpugraph.formats import files
from gpugraph.formats.weights import streams
from gpugraph.graph.program import on_place
from gpugraph.graph.recorder import RecordingPlace, UnknownValueError
from gpugraph.static.frame import Frame
from gpugraph.static.operator import ACTIONS, Action, Operator


def write_tensors(file: BinaryIO, tensors: Iterable[Tensor]) -> None:
    for x in tensors:
        streams.write_tensor(file, on_place(x, CPUPlace())._host(), lod_of(x))


def writers(
    folder: Path, tensors: Mapping[str, Tensor], filename: files.PathLike | None
) -> dict[Path, files.Writer]:
    """For a file each, or for one file that has the tensors in the order of their names."""
    if filename is None:
        each = ((files.inside(folder, name), x) for name, x in tensors.items())
        return {path: partial(write_tensors, tensors=[x]) for path, x in each}
    ordered = [tensors[name] for name in sorted(tensors)]
    return {folder / files.as_path(filename): partial(write_tensors, tensors=ordered)}


def read_tensors(reader: files.Reader, names: Sequence[str]) -> dict[str, Tensor]:
    """All that a file holds, in the order of `names`, with their LoD."""
    if len(names) == 1 and streams.holds_rows(reader):
        return {names[0]: wrap(streams.read_rows(reader).array(), CPUPlace())}
    found = {}
    for name in names:
        info = streams.header(reader, what := f"'{files.printable(name)}'")
        array = streams.read_data(reader, info, f"the data of {what}")
        found[name] = with_lod(wrap(array, CPUPlace()), info.lod)
    reader.finish()
    return found


def _as_float16(x: Tensor) -> Tensor:
    if not is_float(x._dtype):
        return x
    return with_lod(wrap(x._host().astype(np.float16), CPUPlace()), lod_of(x))


class _FileAction(Action):
    has_effect = True

    def _path(self, op: Operator, frame: Frame) -> Path:
        if isinstance(frame.place, RecordingPlace):
            raise UnknownValueError("it works on a file")
        if not op.attrs.get("file_path"):
            raise ArgumentError("it needs the attribute file_path")
        return files.as_path(op.attrs["file_path"])

    def flow(self, op: Operator) -> dict[str, list[str]]:
        return {}


class _Save(_FileAction):
    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,) = ops
        path, tensors = self._path(op, frame), [frame[name] for name in op.input("X")]
        if not op.attrs.get("overwrite", True) and path.exists():
            raise ArgumentError(f"{path} exists, and overwrite is False")
        if op.attrs.get("save_as_fp16"):
            tensors = list(map(_as_float16, tensors))
        files.save({path: partial(write_tensors, tensors=tensors)})


class _Load(_FileAction):
    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,) = ops
        with files.reading(self._path(op, frame)) as reader:
            tensors = read_tensors(reader, op.output("Out"))
        for name, x in tensors.items():
            frame[name] = on_place(
                _as_float16(x) if op.attrs.get("load_as_fp16") else x, frame.place
            )


ACTIONS.update(dict.fromkeys(("save", "save_combine"), _Save()))
ACTIONS.update(dict.fromkeys(("load", "load_combine"), _Load()))
