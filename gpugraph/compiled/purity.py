"""Which code and which objects a forward pass may use without being watched."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Container
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

#: Packages whose functions depend on their arguments alone, or only report.
_TRUSTED = frozenset(
    {"gpugraph", "numpy", "builtins", "math", "cmath", "operator", "itertools", "copy", "re"}
    | {"typing", "abc", "logging", "warnings", "importlib", "_frozen_importlib"}
)
#: The parts in C of modules whose Python is watched like anybody's.
_TRUSTED_NATIVE = frozenset(
    {"_operator", "_functools", "functools", "_collections", "collections", "_bisect", "_heapq"}
    | {"_warnings", "_abc", "types", "_sre"}
)
#: The functions of those packages that reach files, random streams or any variable at all.
_IMPURE = re.compile(
    r"load\w*|save\w*|read_\w+|\w*seed|fromfile|genfromtxt|memmap|open|input|eval|exec|globals"
    r"|__import__|import_module|breakpoint"
)
#: By these, Python reads an object with no attribute being named.
_PROTOCOLS = ("__call__", "__iter__", "__getitem__", "__len__", "__index__", "__float__")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

IMMUTABLE = (
    *(int, float, complex, str, bytes, range, slice, type(None), type(...)),
    *(np.generic, np.dtype, np.finfo, np.iinfo, re.Pattern),
)


def is_trusted(module: Any) -> bool:
    return (
        isinstance(module, str)
        and module.partition(".")[0] in _TRUSTED
        and not module.startswith("numpy.random")
    )


def module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return value.__module__ or ""
    return type(value).__module__


def is_native(kind: type) -> bool:
    """Whether a class is written in C, so that its objects have state outside their attributes."""
    return kind not in (object, SimpleNamespace) and (
        kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        or isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
    )


def is_impure(function: Any) -> bool:
    """Whether a call of a function or class may use state that its Python code does not show."""
    module = module_of(function)
    if is_trusted(module):
        return bool(_IMPURE.fullmatch(getattr(function, "__name__", "")))
    if isinstance(function, type):
        return is_native(function) and module not in _TRUSTED_NATIVE
    return not isinstance(function, FunctionType) and module not in _TRUSTED_NATIVE


def hides_state(kind: type) -> bool:
    """Whether the objects of a class that is written in C may change."""
    module = kind.__module__
    if is_trusted(module) and module != "builtins":
        return hasattr(kind, "__next__")
    return not hasattr(kind, "__objclass__")


def may_be_read(opaque: Any, names: Container[str], named: bool) -> bool:
    """Whether code that uses these attributes can depend on an object whose state is hidden.

    If no line `named` the object, only an iterator counts as read with no attribute being named.
    """
    if opaque is sys.stdout or opaque is sys.stderr:
        return False
    protocols = _PROTOCOLS if named else () if isinstance(opaque, io.IOBase) else ("__next__",)
    return any(name in (protocols if name.startswith("__") else names) for name in dir(opaque))
