"""Lists the tensors of a checkpoint or a file of tensor streams, with their data if asked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.precision import decoded
from gpugraph.errors import FormatError
from gpugraph.formats.files import Reader, printable
from gpugraph.formats.weights import checkpoints, streams, unbuilt
from gpugraph.formats.weights.interchange import Entry
from gpugraph.formats.weights.pickled_arrays import StoredArray, read_ahead
from gpugraph.formats.weights.streams import TensorInfo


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


def collected(kind: str, path: object, entries: Iterable[Entry]) -> Contents:
    found = Contents(kind)
    for name, info, array in entries:
        if name in found.tensors:
            raise FormatError(f"{path}: two tensors have the name '{printable(name)}'")
        found.tensors[name] = info
        if array is not None:
            found.arrays[name] = array
    return found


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


def from_pickle(reader: Reader, stem: str, data: bool) -> Contents:
    state = checkpoints.parse(reader)
    unbuilt.report(state, reader.name)
    nodes = list(_nodes(reader, state, stem if isinstance(state, StoredArray) else ""))
    values: dict[StoredArray, NDArray[Any]] = {}
    if data:
        read_ahead(node for _, node in nodes if isinstance(node, StoredArray))

    def entry(name: str, stored: StoredArray) -> Entry:
        bits = stored.dtype == np.uint16
        if data and stored not in values:
            values[stored] = decoded(stored.array) if bits else stored.array
            del stored.array  # the cached bits
        dtype = np.dtype("float32") if bits else stored.dtype
        return name, TensorInfo(stored.shape, dtype, bfloat16=bits), values.get(stored)

    arrays = (entry(name, node) for name, node in nodes if isinstance(node, StoredArray))
    found = collected("pickled checkpoint", reader.name, arrays)
    if not found.tensors and not isinstance(state, dict):
        raise reader.error("the pickle holds no arrays")
    for name, node in nodes:
        prefix = f"{name}." if name else ""
        if isinstance(node, dict) and name:
            found.groups.append(prefix)
        table = getattr(node, "names", None) or {}
        found.names.update({f"{prefix}{k}": table[k] for k in table if k in node})
    return found


def container_entries(reader: Reader, data: bool) -> Iterator[Entry]:
    for name, info in checkpoints.container_tensors(reader):
        yield name, info, streams.read_data(reader, info, name) if data else None


def next_tensor(reader: Reader, name: str, data: bool) -> Entry:
    info = streams.header(reader, f"'{printable(name)}'")
    what = f"the data of '{printable(name)}'"
    if not data:
        reader.skip(info.nbytes, what)
    return name, info, streams.read_data(reader, info, what) if data else None


def first_tensor(reader: Reader, name: str, data: bool) -> list[Entry]:
    """Some rows of a table mean nothing without their numbers, which follow as `name.rows`."""
    if not streams.holds_rows(reader):
        return [next_tensor(reader, name, data)]
    rows, height, info = streams.rows_header(reader)
    if data:
        values = streams.SelectedRows(rows, height, streams.read_data(reader, info, "the table"))
    else:
        reader.skip(info.nbytes, "the table")
    entries: list[Entry] = [(name, info, values.array() if data else None)]
    if not streams.is_whole_table(rows, height):
        entries.append((f"{name}.rows", TensorInfo(rows.shape, rows.dtype), rows if data else None))
    return entries


def from_streams(reader: Reader, path: Path, data: bool) -> Contents:
    """One tensor, named as its file is; or several, numbered, since only a program names them."""
    entries = first_tensor(reader, path.name, data)
    if not reader.remaining:
        return collected("tensor stream", path, entries)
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
        entries.append(next_tensor(reader, f"{path.name}.{len(entries)}", data))
    entries[0] = (f"{path.name}.0", *entries[0][1:])
    return collected("combined tensor streams", path, entries)
