"""Protobuf message classes, built at run time from a table.

Generated code is tied to the protobuf release that made it; descriptors work with all of them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from gpugraph.errors import FormatError

_FIELD = re.compile(r"(\d+) (\w+) (\w+)([!*]?)( packed)?(?:=(.*))?")
_SCALARS = {
    "i32": "TYPE_INT32",
    "i64": "TYPE_INT64",
    "u32": "TYPE_UINT32",
    "u64": "TYPE_UINT64",
    **{name: f"TYPE_{name.upper()}" for name in ("bool", "bytes", "double", "float", "string")},
}
_LABELS = {"": "LABEL_OPTIONAL", "!": "LABEL_REQUIRED", "*": "LABEL_REPEATED"}


class Schema:
    """A set of proto2 messages. `schema.Name(field=value)` makes one.

    `table` gives each message's fields, as in `1 name string!; 2 dims i64*; 3 rate double=0.5`.
    `!` is required, `*` repeated, `* packed` packed, and `=` starts a default, without quotes.
    A type is i32, i64, u32, u64, bool, bytes, double, float, string or another message. Write i32
    for an enumeration: the bytes are the same, and values that we do not know stay visible.
    Fields that are not listed are kept as they came, and written again.
    """

    def __init__(self, package: str, table: Mapping[str, str]) -> None:
        self._package, self._table = package, table

    @cached_property
    def _classes(self) -> dict[str, Any]:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

        kinds = descriptor_pb2.FieldDescriptorProto
        file = descriptor_pb2.FileDescriptorProto(
            name=f"{self._package}.proto", package=self._package, syntax="proto2"
        )
        for message_name, text in self._table.items():
            message = file.message_type.add(name=message_name)
            for entry in filter(None, map(str.strip, text.split(";"))):
                match = _FIELD.fullmatch(entry)
                if match is None:
                    raise ValueError(f"{message_name}: {entry!r} does not describe a field")
                number, name, kind, label, packed, default = match.groups()
                field = message.field.add(
                    name=name,
                    number=int(number),
                    label=getattr(kinds, _LABELS[label]),
                    type=getattr(kinds, _SCALARS.get(kind, "TYPE_MESSAGE")),
                )
                if kind not in _SCALARS:
                    field.type_name = f".{self._package}.{kind}"
                if packed:
                    field.options.packed = True
                if default is not None:
                    field.default_value = default
        # A pool of our own, so that nothing clashes with a Paddle in the same process.
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(file.SerializeToString())
        return {
            name: message_factory.GetMessageClass(
                pool.FindMessageTypeByName(f"{self._package}.{name}")
            )
            for name in self._table
        }

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._table:
            raise AttributeError(name)
        return self._classes[name]

    def parse(self, kind: str, data: bytes, name: object) -> Any:
        """The `kind` message in `data`, whole and with valid text. `name` says where it is from."""
        from google.protobuf.message import DecodeError

        message = self._classes[kind]()
        problem = f"{name}: the {kind} message is truncated or damaged"
        try:
            message.MergeFromString(data)
        except (DecodeError, UnicodeDecodeError) as error:
            raise FormatError(problem) from error
        if not message.IsInitialized():
            raise FormatError(f"{problem}: it lacks {message.FindInitializationErrors()[0]}")
        # protobuf hands out bytes for a string that is not UTF-8.
        if any(isinstance(text, bytes) for text in _texts(message)):
            raise FormatError(f"{problem}: a name in it is not UTF-8")
        return message


def _texts(message: Any) -> Iterator[str | bytes]:
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING:
            yield from [value] if isinstance(value, str | bytes) else value
        elif field.type == field.TYPE_MESSAGE:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _texts(part)
