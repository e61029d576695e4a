"""Reads what a program wants from a folder of pretrained weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from numpy.typing import NDArray

from gpugraph.formats.archives import located
from gpugraph.formats.files import PathLike, entries, inside, suffixed
from gpugraph.formats.weights import checkpoints, streams
from gpugraph.formats.weights.loading import completed, read_weights

#: What PaddleX saves a trained model as. It wins over any other file of its folder.
PDPARAMS = "model.pdparams"
_BUNDLES = (".pdparams", ".pdiparams", ".safetensors", ".npz", "__params__", "__variables__")


def saved_weights(folder: Path) -> Path:
    return suffixed(folder / "model", ".pdparams")


def optimizer_state(path: PathLike) -> Mapping[str, NDArray[Any]]:
    """What lies beside a saved model's weights, if anything."""
    with located(completed(path)) as found:
        file = suffixed(found / "model", ".pdopt")
        return checkpoints.read(file, "optimizer") if file.exists() else {}


class _StreamFolder(Mapping[str, NDArray[Any]]):
    """One file per variable, each read when it is first wanted, so that others may be anything."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[str, NDArray[Any]] = {}

    def _path(self, name: str) -> Path | None:
        paths = [inside(self._folder, name)]
        # The scope that all names share, as in "xception/conv1/weights", is a folder that may
        # have been taken for an enclosing one.
        parts = PurePosixPath(name).parts
        for depth in range(1, len(parts)):
            if self._folder.parts[-depth:] == parts[:depth]:
                paths.append(self._folder.joinpath(*parts[depth:]))
        return next((path for path in paths if path.is_file()), None)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._path(name) is not None

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._read:
            if (path := self._path(name)) is None:
                raise KeyError(name)
            self._read[name] = streams.read_file(path)
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        for path in sorted(self._folder.rglob("*")):
            name = path.relative_to(self._folder).as_posix()
            if "/." not in f"/{name}" and streams.is_stream(path):
                yield name

    def __len__(self) -> int:
        return sum(1 for _ in self)


@contextmanager
def opened(
    path: PathLike, wanted: Collection[str]
) -> Iterator[tuple[Mapping[str, NDArray[Any]], bool]]:
    """The arrays at `path`, and whether they are those of a `model.pdparams`."""
    with located(completed(path)) as found:
        if found.is_file():
            yield read_weights(found), False
        elif saved_weights(found).exists():
            yield read_weights(saved_weights(found)), True
        else:
            folder = _StreamFolder(found)
            bundled = any(entry.name.lower().endswith(_BUNDLES) for entry in entries(found))
            if bundled and not any(name in folder for name in wanted):
                yield read_weights(found), False
            else:
                yield folder, False
