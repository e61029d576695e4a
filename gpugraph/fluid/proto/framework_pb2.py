"""The messages and enumerations that programs use to read Paddle's files by hand."""

from __future__ import annotations

from typing import Any

from gpugraph.core import dtypes
from gpugraph.formats.paddle.program_desc import SCHEMA

__all__ = ["VarType"]

INT, FLOAT, STRING, INTS, FLOATS, STRINGS, BOOLEAN, BOOLEANS, BLOCK, LONG, BLOCKS, LONGS = range(12)


class _Members(type):
    def __getattr__(cls, name: str) -> Any:
        if name in dtypes.VarType.__members__:
            return int(dtypes.VarType[name])
        return __getattr__(name)


class VarType(metaclass=_Members):
    """Has the numbers of the types, such as `FP32`, and the message `TensorDesc`."""


def __getattr__(name: str) -> Any:
    """A message, such as `ProgramDesc`. The first one imports protobuf."""
    return getattr(SCHEMA, name)
