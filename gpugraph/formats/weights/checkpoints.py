"""`.pdparams` and `.pdopt` files: Paddle 1.6's container, and the pickles of later versions."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from gpugraph.formats.files import PathLike, Reader, as_path, head, printable, reading
from gpugraph.formats.weights import pickles, provenance, streams, unbuilt
from gpugraph.formats.weights.pickled_arrays import StoredArray, read_ahead
from gpugraph.formats.weights.streams import TensorInfo

NAME_TABLE = "StructuredToParameterName@@"
SUFFIXES = {"params": ".pdparams", "optimizer": ".pdopt"}
LONGEST_NAME = 1024
_SPLIT_TABLE = "UnpackBigParamInfor@@"
_RESERVED = 256


class StateDict(OrderedDict[str, Any]):
    """A dict that knows whose state it holds, so that it is saved under the right suffix."""

    def __init__(
        self,
        items: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        kind: str | None = "params",
        names: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(items)
        #: "params", "optimizer", or None if its origin does not tell.
        self.kind = kind
        #: Each parameter's variable name by its structured name, if the file had that table.
        self.names = None if names is None else dict(names)

    def copy(self) -> StateDict:
        return StateDict(self, self.kind, self.names)

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        return merged


def is_container(start: bytes) -> bool:
    return start[_RESERVED : _RESERVED + 4] == b"TNUM"


def is_pickle(start: bytes) -> bool:
    """Protocols 0 and 1 have no header; they start with a dict or with a global."""
    return start.startswith((b"\x80", b"(d", b"}q", b"}(")) or (
        start[:1] in (b"c", b"(") and start.count(b"\n") > 1
    )


def container_tensors(reader: Reader) -> Iterator[tuple[str, TensorInfo]]:
    """Each tensor of a 1.6 file, with the reader at its data."""
    reader.skip(_RESERVED + 4, "the header")
    (count,) = reader.unpack("Q", "the number of tensors")
    seen = set()
    for index in range(count):
        mark, length = reader.unpack("4sQ", f"tensor {index + 1} of {count}")
        if mark != b"NAME" or length > LONGEST_NAME:
            raise reader.error(f"the name of tensor {index + 1} of {count} is damaged")
        name = reader.take(length, "a name").decode("utf-8", "backslashreplace")
        if name in seen:
            raise reader.error(f"the tensor '{printable(name)}' is there twice")
        seen.add(name)
        info = streams.body_header(reader, f"'{printable(name)}'")
        reader.require(info.nbytes, f"the data of '{printable(name)}'")
        end = reader.file.tell() + info.nbytes
        yield name, info
        reader.file.seek(end)
    reader.finish()


def _join_slices(reader: Reader, state: dict[Any, Any]) -> None:
    """Undo 2.x's cutting of arrays over 1 GiB. The slices are later read into one array."""
    table, used = state.pop(_SPLIT_TABLE), set()
    if not isinstance(table, dict):
        raise reader.error("the table of split parameters is damaged")
    for name, record in table.items():
        what = f"the split parameter '{printable(str(name))}'"
        keys = record.get("slices") if isinstance(record, dict) else None
        if not isinstance(keys, list) or not keys or name in state:
            raise reader.error(f"the record of {what} is damaged")
        shape = streams.checked_shape(reader, record.get("OriginShape"), what)
        slices: list[StoredArray] = []
        for key in keys:
            part = state.pop(key, None) if isinstance(key, str) else None
            if not isinstance(part, StoredArray) or len(part.shape) != 1 or part in used:
                raise reader.error(f"a slice of {what} is missing or damaged")
            used.add(part)
            slices.append(part)
        dtypes = {part.stored_dtype for part in slices}
        if len(dtypes) > 1 or sum(part.shape[0] for part in slices) != math.prod(shape):
            raise reader.error(f"the slices of {what} do not make up its shape {list(shape)}")
        state[name] = StoredArray(shape, dtypes.pop(), False, [s.parts[0] for s in slices])


def _is_named(value: Any) -> bool:
    """Outside a plain state dict, 2.x writes a tensor as its variable name and its array."""
    return isinstance(value, tuple) and [type(x) for x in value] == [str, StoredArray]


def _normalized(reader: Reader, value: Any) -> Any:
    if _is_named(value):
        return value[1]
    if isinstance(value, list | tuple):
        return type(value)(_normalized(reader, item) for item in value)
    if not isinstance(value, dict):
        return value
    if _SPLIT_TABLE in value:
        _join_slices(reader, value)
    table = value.pop(NAME_TABLE, None)
    if not isinstance(table, dict | None) or any(
        type(x) is not str for x in (table or {}).values()
    ):
        raise reader.error("the table of parameter names is damaged")
    named = {key: item[0] for key, item in value.items() if _is_named(item)}
    items = {key: _normalized(reader, item) for key, item in value.items()}
    if table is None and not named:
        return items
    return StateDict(items, None, {**(table or {}), **named})


def parse(reader: Reader) -> Any:
    """A pickled checkpoint, its arrays unread. A dict whose tensors have names is a StateDict."""
    state = pickles.parse(reader, placeholders=True)
    if isinstance(state, unbuilt.Unbuilt):
        raise reader.error(
            f"the pickle holds one Python object ({state.name}), which is not built, since that "
            "could run code; save a dict of its arrays"
        )
    return _normalized(reader, state)


def _stored_in(value: Any) -> Iterator[StoredArray]:
    if isinstance(value, StoredArray):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _stored_in(item)


def read(path: PathLike, kind: str | None = "params") -> StateDict:
    """A checkpoint of any generation. bfloat16 stays a uint16 array of bits, as in Paddle."""
    with reading(path) as reader:
        start = reader.file.read(512)
        reader.file.seek(0)
        if is_container(start):
            tensors = container_tensors(reader)
            return StateDict(((k, streams.read_data(reader, v, k)) for k, v in tensors), kind)
        if not is_pickle(start):
            raise reader.error(
                "this is not a checkpoint, or it is truncated: it is neither a pickle nor Paddle "
                "1.6's container; read_weights opens the other weight formats"
            )
        state = parse(reader)
        if not isinstance(state, dict):
            raise reader.error("the pickle holds no dict; read_weights lists the arrays in it")
        unbuilt.report(state, reader.name)
        provenance.note_writer(state, start)
        read_ahead(_stored_in(state))
        return StateDict(pickles.with_arrays(state), kind, getattr(state, "names", None))


def outline(path: PathLike) -> Any:
    """What `read` gives, without the data of the arrays."""
    with reading(path) as reader:
        if is_container(head(as_path(path))):
            return dict(container_tensors(reader))
        return parse(reader)


def write(file: BinaryIO, state: Mapping[str, Any], names: Mapping[str, str] | None) -> None:
    """Only an array that protocol 2 cannot hold is split, since Paddle 1.8 does not join them."""
    stored: dict[str, Any] = {}
    split = {}
    for key, value in state.items():
        if isinstance(value, np.ndarray) and value.nbytes > pickles.LARGEST_ARRAY:
            flat, step = value.reshape(-1), pickles.LARGEST_ARRAY // 2 // value.itemsize
            starts = enumerate(range(0, flat.size, step))
            slices = {f"{key}@@.{i}": flat[start : start + step] for i, start in starts}
            split[key] = {"OriginShape": value.shape, "slices": list(slices)}
            stored.update(slices)
        else:
            stored[key] = value
    if names is not None:
        stored[NAME_TABLE] = names
    pickles.dump(stored | ({_SPLIT_TABLE: split} if split else {}), file)
