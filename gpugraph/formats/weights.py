"""Any weight file or folder, recognised by its content."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError, FormatError
from gpugraph.formats import checkpoints, files, interchange, pickles, streams
from gpugraph.formats.archives import located
from gpugraph.formats.files import PathLike, Reader, printable
from gpugraph.formats.interchange import Entry
from gpugraph.formats.pickled_arrays import StoredArray, read_ahead
from gpugraph.formats.streams import TensorInfo

__all__ = ["describe", "read_weights", "write_weights"]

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


@dataclass
class Contents:
    format: str
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    #: Empty unless the data was asked for.
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    #: Variable names by structured name, where the files tell. Either may be a tensor's key.
    names: dict[str, str] = field(default_factory=dict)
    #: The prefixes of the keys that come from nested dicts, such as "model.".
    groups: list[str] = field(default_factory=list)

    def within(self, group: str) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
        """The arrays and the names of one nested dict, without its prefix."""
        arrays = {k.removeprefix(group): v for k, v in self.arrays.items() if k.startswith(group)}
        names = {k.removeprefix(group): v for k, v in self.names.items() if k.startswith(group)}
        return arrays, names


def _collected(kind: str, path: object, entries: Iterable[Entry]) -> Contents:
    found = Contents(kind)
    for name, info, array in entries:
        if name in found.tensors:
            raise FormatError(f"{path}: two tensors have the name '{printable(name)}'")
        found.tensors[name] = info
        if array is not None:
            found.arrays[name] = array
    return found


# Single files


def _nodes(reader: Reader, value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Every dict and array in a checkpoint, with its dotted path."""
    if len(name) > checkpoints.LONGEST_NAME:
        raise reader.error(f"a name is longer than {checkpoints.LONGEST_NAME} characters")
    if isinstance(value, dict | StoredArray):
        yield name, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list | tuple | StoredArray):
                yield from _nodes(reader, item, f"{name}.{key}" if name else str(key))


def _pickle(reader: Reader, stem: str, data: bool) -> Contents:
    state = checkpoints.parse(reader)
    nodes = list(_nodes(reader, state, stem if isinstance(state, StoredArray) else ""))
    values: dict[StoredArray, NDArray[Any]] = {}
    if data:
        read_ahead(node for _, node in nodes if isinstance(node, StoredArray))

    def entry(name: str, stored: StoredArray) -> Entry:
        bits = stored.dtype == np.uint16
        if data and stored not in values:
            values[stored] = streams.widened(stored.array) if bits else stored.array
            del stored.array  # the cached bits
        dtype = np.dtype("float32") if bits else stored.dtype
        return name, TensorInfo(stored.shape, dtype, bfloat16=bits), values.get(stored)

    arrays = (entry(name, node) for name, node in nodes if isinstance(node, StoredArray))
    found = _collected("pickled checkpoint", reader.name, arrays)
    if not found.tensors and not isinstance(state, dict):
        raise reader.error("the pickle holds no arrays")
    for name, node in nodes:
        prefix = f"{name}." if name else ""
        if isinstance(node, dict) and name:
            found.groups.append(prefix)
        table = getattr(node, "names", None) or {}
        found.names.update({f"{prefix}{k}": table[k] for k in table if k in node})
    return found


def _container(reader: Reader, data: bool) -> Iterator[Entry]:
    for name, info in checkpoints.container_tensors(reader):
        yield name, info, streams.read_data(reader, info, name) if data else None


def _next_tensor(reader: Reader, name: str, data: bool) -> Entry:
    info = streams.header(reader, f"'{printable(name)}'")
    what = f"the data of '{printable(name)}'"
    if not data:
        reader.skip(info.nbytes, what)
    return name, info, streams.read_data(reader, info, what) if data else None


def _first_tensor(reader: Reader, name: str, data: bool) -> Entry:
    if not streams.holds_rows(reader):
        return _next_tensor(reader, name, data)
    if not data:
        info = streams.rows_header(reader)[2]
        reader.skip(info.nbytes, "the table")
        return name, info, None
    table = streams.read_rows(reader)
    if not table.complete:
        warnings.warn(
            f"'{printable(name)}' holds only {len(table.rows)} rows of a table of {table.height}: "
            f"in this order, rows {np.array2string(table.rows, threshold=20)}",
            stacklevel=2,
        )
    return name, TensorInfo(table.values.shape, table.values.dtype), table.array()


def _streams(reader: Reader, path: Path, data: bool) -> Contents:
    """One tensor, named as its file is; or several, numbered, since only a program names them."""
    entries = [_first_tensor(reader, path.name, data)]
    while reader.remaining:
        start = reader.file.tell()
        try:
            streams.header(reader)
        except FormatError:
            raise reader.error(
                f"{reader.size - start} trailing bytes follow the data, or a further tensor is "
                "truncated or damaged"
            ) from None
        reader.file.seek(start)
        entries.append(_next_tensor(reader, f"{path.name}.{len(entries)}", data))
    if len(entries) == 1:
        return _collected("tensor stream", path, entries)
    entries[0] = (f"{path.name}.0", *entries[0][1:])
    return _collected("combined tensor streams", path, entries)


def _file(path: Path, data: bool) -> Contents:
    with files.reading(path) as reader:
        start = files.head(path)
        if checkpoints.is_container(start):
            return _collected("Paddle 1.6 checkpoint", path, _container(reader, data))
        if interchange.is_safetensors(start):
            return _collected("safetensors", path, interchange.safetensors_entries(reader, data))
        if interchange.is_npz(start):
            return _collected("npz", path, interchange.npz_entries(reader, data))
        # A merged v2 file starts with a length, whose first byte may be a pickle's.
        if checkpoints.is_pickle(start) and start[4:8] != bytes(4):
            return _pickle(reader, path.stem, data)
        is_stream = streams.is_stream(path)
        found = None if is_stream else _v2(path, data)
        if found := found or _program(path, data):
            return found
        if start.startswith(b"\x80") and start[1:2] <= b"\x05":
            return _pickle(reader, path.stem, data)
        if is_stream or start[:16].count(0) >= 12:
            return _streams(reader, path, data)
        raise reader.error(
            "this is not a weight file, or it is truncated: it is no checkpoint, tensor stream, "
            "inference model, v2 model, .safetensors or .npz"
        )


# Models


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
        found = [path / JIT_INFO, *(p for p in files.entries(path) if p.suffix == ".info")]
    else:
        found = [path.with_suffix(".pdiparams.info")]
        if path.name in ("__model__", JIT_VARIABLES):
            found.append(path.with_name(JIT_INFO))
    found = [p for p in found if p.is_file() and p.name.endswith((JIT_INFO, ".pdiparams.info"))]
    return found[0] if len(found) == 1 else None


def _program(path: Path, data: bool) -> Contents | None:
    from gpugraph.formats import programs

    model, info = programs.find(path), info_file(path)
    if model is not None:
        found = Contents(f"{model.description.format} inference model", model.tensors())
        found.arrays = model.read() if data else {}
    elif info is not None and (combined := _described_by(info)).is_file():
        with files.reading(combined) as reader:
            tensors = (_next_tensor(reader, name, data) for name in sorted(structured_names(info)))
            found = _collected("combined tensor streams", combined, tensors)
            reader.finish()
    else:
        return None
    if info is not None:
        found.names = _by_structured_name(structured_names(info), found.tensors)
    return found


def _described_by(info: Path) -> Path:
    return info.with_name(JIT_VARIABLES) if info.name == JIT_INFO else info.with_suffix("")


def _v2(path: Path, data: bool) -> Contents | None:
    from gpugraph.formats.v2 import containers

    found = containers.read(path)
    if found is None:
        return None
    kind, arrays = found
    tensors = {name: TensorInfo(array.shape, array.dtype) for name, array in arrays.items()}
    return Contents(kind, tensors, arrays if data else {})


# Folders


def _walk(folder: Path) -> Iterator[Path]:
    for path in files.entries(folder):
        if not path.is_dir():
            yield path
        elif not path.is_symlink():
            yield from _walk(path)


def _is_stray(path: Path) -> bool:
    if path.suffix.lower() in _STRAY_SUFFIXES or path.name.startswith(_STRAY_NAMES):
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
            yield _first_tensor(reader, path.relative_to(folder).as_posix(), data)
            reader.finish()


def only_file(folder: Path, suffix: str) -> Path | None:
    """The folder's `model` file with this suffix, or else its only one."""
    found = [path for path in files.entries(folder) if path.suffix == suffix and path.is_file()]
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
    paths = list(_walk(folder))
    models = sorted({p.parent for p in paths if p.name.endswith(_MODEL_FILES)})
    if len(models) > 1:
        names = ", ".join(printable(str(model.relative_to(folder))) for model in models)
        raise FormatError(f"{folder} holds several models; name one of {names}")
    if len(paths) > 1 and not any(map(streams.is_stream, paths)) and (found := _v2(folder, data)):
        return found
    kept = [path for path in paths if not _is_stray(path)]
    if len(kept) == 1 and kept[0].parent == folder:
        return _file(kept[0], data)
    if kept:
        return _collected("folder of tensor streams", folder, _stream_folder(folder, kept, data))
    if path := only_file(folder, ".npz") or only_file(folder, ".pdopt"):
        return _file(path, data)
    raise FormatError(f"{folder} holds no weights")


def completed(path: PathLike) -> Path:
    """`path`, with the suffix that Paddle would add if it is only a prefix."""
    given = files.as_path(path)
    if not given.exists():
        for suffix in _OMITTED:
            if (longer := Path(f"{given}{suffix}")).is_file():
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


def write_weights(path: PathLike, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write `.pdparams`, `.safetensors` or `.npz`, by the suffix, whole or not at all."""
    target = files.as_path(path)
    if target.suffix not in (".pdparams", ".safetensors", ".npz"):
        raise ArgumentError(f"cannot write {target}: use .pdparams, .safetensors or .npz")
    if not all(isinstance(name, str) for name in arrays):
        raise ArgumentTypeError(f"cannot write {target}: the names of tensors must be strings")
    values = {name: np.asarray(array) for name, array in arrays.items()}
    for name, array in values.items():
        if array.dtype.newbyteorder("=") not in streams.DTYPES:
            raise DTypeError(f"cannot store '{printable(name)}': {array.dtype} is not a number")
    with files.writing(target) as (file,):
        if target.suffix == ".pdparams":
            checkpoints.write(file, values, None)
        elif target.suffix == ".npz":
            interchange.write_npz(file, values)
        else:
            interchange.write_safetensors(file, values)
