"""Any weight file or folder, recognised by its content."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError, FormatError
from gpugraph.formats import files
from gpugraph.formats.archives import located
from gpugraph.formats.files import PathLike, printable, suffix_of
from gpugraph.formats.weights import checkpoints, interchange, pickles, streams
from gpugraph.formats.weights.contents import (
    Contents,
    collected,
    container_entries,
    first_tensor,
    from_pickle,
    from_streams,
    next_tensor,
)
from gpugraph.formats.weights.interchange import Entry
from gpugraph.formats.weights.streams import TensorInfo

JIT_INFO, JIT_VARIABLES = "__variables.info__", "__variables__"
#: What a path may lack, being the prefix that was given to Paddle.
_OMITTED = (".pdparams", ".pdmodel", ".json", ".pdiparams", ".pdopt")
_MODEL_FILES = ("__model__", ".pdmodel", ".pdiparams", ".pdparams")
#: Files that lie beside weights. Any other that is not text must be a tensor.
_STRAY_SUFFIXES = {
    *(".csv", ".htm", ".html", ".json", ".log", ".md", ".txt", ".xml", ".yaml", ".yml"),
    *(".gz", ".jpeg", ".jpg", ".pdf", ".png", ".py", ".pyc", ".sh", ".tar", ".tgz", ".zip"),
    *(".info", ".npy", ".npz", ".pdmodel", ".pdopt", ".pkl"),
}
_STRAY_NAMES = ("SUCCESS", "_SUCCESS", "success", "__model__", JIT_INFO, "vdlrecords.", "events.")


def _file(path: Path, data: bool) -> Contents:
    with files.reading(path) as reader:
        start = files.head(path)
        if checkpoints.is_container(start):
            return collected("Paddle 1.6 checkpoint", path, container_entries(reader, data))
        if interchange.is_safetensors(start):
            return collected("safetensors", path, interchange.safetensors_entries(reader, data))
        if interchange.is_npz(start):
            return collected("npz", path, interchange.npz_entries(reader, data))
        # A merged v2 file starts with a length, whose first byte may be a pickle's.
        if checkpoints.is_pickle(start) and start[4:8] != bytes(4):
            return from_pickle(reader, path.stem, data)
        is_stream = streams.is_stream(path)
        found = None if is_stream else _v2(path, data)
        if found := found or _program(path, data):
            return found
        if start.startswith(b"\x80") and start[1:2] <= b"\x05":
            return from_pickle(reader, path.stem, data)
        if is_stream or start[:16].count(0) >= 12:
            return from_streams(reader, path, data)
        raise reader.error(
            "this is not a weight file, or it is truncated: it is no checkpoint, tensor stream, "
            "inference model, v2 model, .safetensors or .npz"
        )


def structured_names(info: Path) -> dict[str, str | None]:
    """From the info file of `jit.save`: each variable's structured name, if it has one."""
    records = pickles.load(info)
    if not isinstance(records, dict) or not all(
        isinstance(name, str)
        and isinstance(record, dict)
        and isinstance(record.get("structured_name"), str | None)
        for name, record in records.items()
    ):
        raise FormatError(f"{info}: this is not a table of variables")
    return {name: record.get("structured_name") for name, record in records.items()}


def _by_structured_name(variables: Mapping[str, str | None], kept: Iterable[str]) -> dict[str, str]:
    return {path: name for name in kept if (path := variables.get(name))}


def info_file(path: Path) -> Path | None:
    """The info file of the model that a folder holds or a file belongs to."""
    if path.is_dir():
        found = [path / JIT_INFO, *(p for p in files.entries(path) if suffix_of(p) == ".info")]
    else:
        found = [files.beside(path, ".pdiparams.info")]
        if path.name in ("__model__", JIT_VARIABLES):
            found.append(path.with_name(JIT_INFO))
    endings = (JIT_INFO, ".pdiparams.info")
    found = [p for p in found if p.is_file() and p.name.lower().endswith(endings)]
    return found[0] if len(found) == 1 else None


def _program(path: Path, data: bool) -> Contents | None:
    from gpugraph.formats.paddle import programs

    model, info = programs.find(path), info_file(path)
    if model is not None:
        found = Contents(f"{model.description.format} inference model", model.tensors())
        found.arrays = model.read() if data else {}
    elif info is not None and (combined := _described_by(info)).is_file():
        with files.reading(combined) as reader:
            tensors = (next_tensor(reader, name, data) for name in sorted(structured_names(info)))
            found = collected("combined tensor streams", combined, tensors)
            reader.finish()
    else:
        return None
    if info is not None:
        found.names = _by_structured_name(structured_names(info), found.tensors)
    return found


def _described_by(info: Path) -> Path:
    if info.name == JIT_INFO:
        return info.with_name(JIT_VARIABLES)
    return files.beside(info.with_suffix(""), ".pdiparams")


def _v2(path: Path, data: bool) -> Contents | None:
    from gpugraph.formats.v2 import containers

    found = containers.read(path)
    if found is None:
        return None
    kind, arrays = found
    tensors = {name: TensorInfo(array.shape, array.dtype) for name, array in arrays.items()}
    return Contents(kind, tensors, arrays if data else {})


def _is_stray(path: Path) -> bool:
    if suffix_of(path) in _STRAY_SUFFIXES or path.name.startswith(_STRAY_NAMES):
        return not streams.is_stream(path)
    with files.reading(path) as reader:  # names a placeholder that stands for a tensor
        is_text = b"\0" not in reader.file.read(512)
    if is_text and not path.name.isupper():
        # Unlike README or LICENSE, it may be an error message that was saved as a tensor.
        warnings.warn(f"{printable(str(path))} holds text, not a tensor: skipped", stacklevel=2)
    return is_text


def _stream_folder(folder: Path, paths: list[Path], data: bool) -> Iterator[Entry]:
    for path in paths:
        with files.reading(path) as reader:
            yield from first_tensor(reader, path.relative_to(folder).as_posix(), data)
            reader.finish()


def only_file(folder: Path, suffix: str) -> Path | None:
    """The folder's `model` file with this suffix, or else its only one."""
    found = [path for path in files.entries(folder) if suffix_of(path) == suffix and path.is_file()]
    found = [path for path in found if path.stem == "model"] or found
    if len(found) > 1:
        names = ", ".join(printable(path.name) for path in found)
        raise FormatError(f"{folder} holds several weight files; name one of {names}")
    return found[0] if found else None


def _folder(folder: Path, data: bool) -> Contents:
    if path := only_file(folder, ".pdparams"):
        return _file(path, data)
    if found := _program(folder, data):
        return found
    if path := only_file(folder, ".safetensors"):
        return _file(path, data)
    paths = list(files.files_under(folder))
    models = sorted({p.parent for p in paths if p.name.lower().endswith(_MODEL_FILES)})
    if len(models) > 1:
        names = ", ".join(printable(str(model.relative_to(folder))) for model in models)
        raise FormatError(f"{folder} holds several models; name one of {names}")
    if len(paths) > 1 and not any(map(streams.is_stream, paths)) and (found := _v2(folder, data)):
        return found
    kept = [path for path in paths if not _is_stray(path)]
    if len(kept) == 1 and kept[0].parent == folder:
        return _file(kept[0], data)
    if kept:
        return collected("folder of tensor streams", folder, _stream_folder(folder, kept, data))
    if path := only_file(folder, ".npz") or only_file(folder, ".pdopt"):
        return _file(path, data)
    raise FormatError(f"{folder} holds no weights")


def completed(path: PathLike) -> Path:
    """`path`, with the suffix that Paddle would add if it is only a prefix."""
    given = files.as_path(path)
    if not given.exists():
        for suffix in _OMITTED:
            if (longer := files.suffixed(given, suffix)).is_file():
                return longer
    return given


def contents(path: PathLike, data: bool = True) -> Contents:
    with located(completed(path)) as found:
        return _folder(found, data) if found.is_dir() else _file(found, data)


def read_weights(path: PathLike) -> dict[str, NDArray[Any]]:
    """The arrays of any weight file, folder or archive, by the names that they have there.

    Nested dicts give dotted names, and bfloat16 comes as float32, which holds it exactly.
    """
    return contents(path).arrays


def describe(path: PathLike) -> tuple[str, dict[str, TensorInfo]]:
    """The format's name and the tensors. Only in Paddle v2's files is their data read."""
    found = contents(path, data=False)
    return found.format, found.tensors


def write_weights(
    path: PathLike, arrays: Mapping[str, NDArray[Any]], names: Mapping[str, str] | None = None
) -> None:
    """Write `.pdparams`, `.safetensors` or `.npz`, by the suffix. The first keeps a name table."""
    target, suffix = files.as_path(path), suffix_of(path)
    if suffix not in (".pdparams", ".safetensors", ".npz"):
        raise ArgumentError(f"cannot write {target}: use .pdparams, .safetensors or .npz")
    if not all(isinstance(name, str) for name in arrays):
        raise ArgumentTypeError(f"cannot write {target}: the names of tensors must be strings")
    values = {name: np.asarray(array) for name, array in arrays.items()}
    for name, array in values.items():
        if array.dtype.newbyteorder("=") not in streams.DTYPES:
            raise DTypeError(f"cannot store '{printable(name)}': {array.dtype} is not a number")
        if suffix == ".pdparams" and array.dtype.newbyteorder("=") == np.uint16:
            raise DTypeError(
                f"cannot store '{printable(name)}': in .pdparams, uint16 means bfloat16; "
                "use .safetensors or .npz"
            )
    with files.writing(target) as (file,):
        if suffix == ".pdparams":
            checkpoints.write(file, values, names)
        elif suffix == ".npz":
            interchange.write_npz(file, values)
        else:
            interchange.write_safetensors(file, values)
