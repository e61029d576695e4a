"""Interprets a pickle as data. No name in it is imported, and nothing in it is called."""

from __future__ import annotations

import codecs
import math
import pickle
import struct
import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpugraph.errors import Error
from gpugraph.formats.files import Reader, printable
from gpugraph.formats.weights.pickled_arrays import Span, StoredArray
from gpugraph.formats.weights.streams import DTYPES, checked_shape
from gpugraph.formats.weights.unbuilt import Unbuilt

MOST_NESTING = 32
#: What lies inside an object is dropped, so it may be as deep as Python can write.
_MOST_MARKS = 1000
MOST_OPCODES = 20_000_000
#: A pickle can refer to its parts again. It may so stand for two values an instruction, and these.
MOST_REPEATS = 200_000
_SHORT = 256
_DTYPES = {dtype.str[1:]: dtype for dtype in DTYPES}

#: The globals that we have constructions of our own for.
GLOBALS = {
    "numpy.core.multiarray._reconstruct": "array",
    "numpy._core.multiarray._reconstruct": "array",
    "numpy.core.multiarray.scalar": "scalar",
    "numpy._core.multiarray.scalar": "scalar",
    "numpy.core.numeric._frombuffer": "buffer",
    "numpy._core.numeric._frombuffer": "buffer",
    "numpy.ndarray": "ndarray",
    "numpy.dtype": "dtype",
    "_codecs.encode": "encode",
    "collections.OrderedDict": "OrderedDict",
    "builtins.bytes": "bytes",
    "__builtin__.bytes": "bytes",
    "builtins.tuple": "tuple",
    "__builtin__.tuple": "tuple",
    "builtins.eval": "eval",
    "__builtin__.eval": "eval",
}

_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}
_NUMBERS = {
    pickle.BININT: "<i",
    pickle.BININT1: "<B",
    pickle.BININT2: "<H",
    pickle.BINFLOAT: ">d",
}
_STRINGS: dict[bytes, tuple[str, Any]] = {
    pickle.SHORT_BINUNICODE: ("<B", "text"),
    pickle.BINUNICODE: ("<I", "text"),
    pickle.BINUNICODE8: ("<Q", "text"),
    pickle.SHORT_BINBYTES: ("<B", "bytes"),
    pickle.BINBYTES: ("<I", "bytes"),
    pickle.BINBYTES8: ("<Q", "bytes"),
    pickle.BYTEARRAY8: ("<Q", "bytes"),
    pickle.SHORT_BINSTRING: ("<B", "python2"),
    pickle.BINSTRING: ("<i", "python2"),
}
_TUPLES = {pickle.EMPTY_TUPLE: 0, pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_PUTS = {pickle.BINPUT: "<B", pickle.LONG_BINPUT: "<I"}
_GETS = {pickle.BINGET: "<B", pickle.LONG_BINGET: "<I"}


@dataclass(frozen=True)
class _Global:
    name: str


@dataclass(eq=False)
class _DType:
    dtype: np.dtype[Any]


@dataclass(eq=False)
class _Array:
    """NumPy pickles an empty array first, and gives it its content later."""

    stored: StoredArray | Unbuilt | None = None


@dataclass(eq=False)
class _Object:
    """Any other object. Of its content, only the items that it takes as a dict are kept."""

    name: str
    items: dict[Any, Any] = field(default_factory=dict)


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_arrays, value.values() if isinstance(value, dict) else value))
    return isinstance(value, StoredArray)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Span) else value


class Unpickler:
    """An object that is not plain data is an error, or with `placeholders` becomes Unbuilt."""

    def __init__(self, reader: Reader, placeholders: bool = False) -> None:
        self._placeholders = placeholders
        self._reader, self._read, self._error = reader, reader.file.read, reader.error
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._values_left = MOST_REPEATS
        # Many arrays can refer to one string; only tiny ones do so in an honest file.
        self._bytes_left = reader.size + (1 << 20)

    def parse(self) -> Any:
        """The pickled object, with a StoredArray for each array."""
        try:
            self._run()
            self._reader.finish()
            (result,) = self._stack
            return self._finished(result, 0)
        except Error:
            raise
        except (IndexError, KeyError, ValueError, TypeError):
            where = self._reader.file.tell()
            raise self._error(f"the pickle is damaged near byte {where}") from None

    def _run(self) -> None:
        for _ in range(MOST_OPCODES):
            code = self._read(1)
            self._values_left += 2
            if code == pickle.STOP and not self._outer:
                return
            self._step(code)
        raise self._error(f"the pickle has more than {MOST_OPCODES} instructions")

    def _step(self, code: bytes) -> None:
        stack = self._stack
        if code == pickle.MEMOIZE:
            self._memo[len(self._memo)] = stack[-1]
        elif code in _PUTS:
            self._memo[self._number(_PUTS[code])] = stack[-1]
        elif code in _GETS:
            stack.append(self._memo[self._number(_GETS[code])])
        elif code in _NUMBERS:
            stack.append(self._number(_NUMBERS[code]))
        elif code in _TUPLES:
            stack.append(tuple([stack.pop() for _ in range(_TUPLES[code])][::-1]))
        elif code in _STRINGS:
            stack.append(self._string(*_STRINGS[code]))
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in _ACTIONS:
            _ACTIONS[code](self)
        elif code in _VALUES:
            value = _VALUES[code](self)  # first, since this may close a mark
            self._stack.append(value)
        elif not code:
            raise self._error("the file is truncated: the pickle has no end")
        else:
            raise self._error(
                f"the pickle is damaged or holds more than data: byte "
                f"{self._reader.file.tell() - 1} is the instruction 0x{code.hex()}"
            )

    # Operands

    def _number(self, layout: str) -> Any:
        try:
            return struct.unpack(layout, self._read(struct.calcsize(layout)))[0]
        except struct.error:
            raise self._error("the file is truncated: the pickle has no end") from None

    def _line(self, longest: int = _SHORT) -> bytes:
        line = self._reader.file.readline(longest)
        if not line.endswith(b"\n"):
            raise self._error("the file is truncated or damaged: a line of the pickle has no end")
        return line[:-1]

    def _string(self, layout: str, kind: Any) -> str | Span:
        size = self._number(layout)
        span = Span(self._reader, self._reader.file.tell(), size, kind)
        if size > _SHORT:
            self._reader.skip(size, "a string or an array")
            return span
        span.data = self._reader.take(size, "a string or an array")
        return str(span.value) if kind == "text" else span

    def _literal(self, data: bytes, kind: Any) -> Span:
        return Span(self._reader, 0, len(data), kind, data)

    def _quoted(self) -> Span:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about unknown escapes
            data: Any = codecs.escape_decode(self._line(-1)[1:-1])[0]
        return self._literal(data, "python2")

    def _integer(self) -> int:
        line = self._line()
        return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))

    def _long(self, layout: str) -> int:
        data = self._reader.take(self._number(layout), "an integer")
        return int.from_bytes(data, "little", signed=True)

    def _protocol(self) -> None:
        if (version := self._number("<B")) > 5:
            raise self._error(f"the pickle has the unknown protocol version {version}")

    # Containers

    def _mark(self) -> None:
        self._outer.append(self._stack)
        self._stack = []
        if len(self._outer) > _MOST_MARKS:
            raise self._error(f"the pickle is nested more than {MOST_NESTING} deep")

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _count(self, values: int) -> None:
        self._values_left -= values
        if self._values_left < 0:
            raise self._error("the pickle repeats its parts until it is far larger than the file")

    def _key(self, key: Any, outermost: bool = True) -> Any:
        key = _plain(key)
        if outermost and isinstance(key, tuple) and len(key) <= 8:
            return tuple(self._key(part, False) for part in key)
        if isinstance(key, np.generic):
            key = key.item()
        # Longer integers can be chosen to collide, which makes a dict quadratic.
        if isinstance(key, str | bytes | float | None) or (
            isinstance(key, int) and abs(key) >> 64 == 0
        ):
            return key
        name = key.name if isinstance(key, _Global | _Object) else type(key).__name__
        self._allow("the pickle has a key that is not a string or a number")
        return Unbuilt(name)

    def _updated(self, target: Any, items: list[Any]) -> Any:
        if isinstance(target, _Object):
            target = target.items
        if not isinstance(target, dict):
            raise TypeError
        for key, value in zip(items[::2], items[1::2], strict=True):
            if (key := self._key(key)) in target:
                raise self._error(f"the pickle has the key '{printable(str(key)[:200])}' twice")
            target[key] = value
        return target

    def _set_items(self, items: list[Any]) -> None:
        self._updated(self._stack[-1], items)

    def _append(self, items: list[Any]) -> None:
        if not isinstance(self._stack[-1], _Object):
            list.extend(self._stack[-1], items)

    def _pop(self) -> object:
        return self._stack.pop() if self._stack else self._marked()

    # Globals and objects

    def _allow(self, refusal: str) -> None:
        if not self._placeholders:
            raise self._error(refusal)

    def _object(self, maker: Any, *arguments: Any) -> _Object:
        """What a call would make. Where a helper makes it, the first argument is its class."""
        if not isinstance(maker, _Global | _Object):
            raise TypeError
        self._allow(f"refused a call of {maker.name}: the file may hold only plain data")
        helps = maker.name.endswith(("_reconstructor", "_reconstruct", "__newobj__"))
        if not (helps and arguments and isinstance(arguments[0], _Global)):
            return _Object(maker.name)
        # Protocols 0 and 1 give a subclass of dict its items so.
        return _Object(arguments[0].name, arguments[-1] if type(arguments[-1]) is dict else {})

    def _new(self, operands: int) -> _Object:
        return self._object([self._stack.pop() for _ in range(operands)][-1])

    def _set(self, kind: str, marked: bool) -> _Object:
        if marked:
            self._marked()
        return self._object(_Global(f"builtins.{kind}"))

    def _global(self, module: Any, name: Any) -> _Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError
        if (full := f"{module}.{name}") not in GLOBALS:
            full = printable(full[:200])
            self._allow(
                f"refused the global {full}: the file may hold only arrays, "
                "numbers, strings, lists and dicts, since loading anything else could run code"
            )
        return _Global(full)

    def _named_global(self) -> _Global:
        return self._global(*(self._line().decode("utf-8", "replace") for _ in range(2)))

    def _stacked_global(self) -> _Global:
        name, module = _plain(self._stack.pop()), _plain(self._stack.pop())
        return self._global(module, name)

    def _reduce(self) -> Any:
        arguments, function = self._stack.pop(), self._stack.pop()
        if not isinstance(arguments, tuple):
            raise TypeError
        match isinstance(function, _Global) and GLOBALS.get(function.name), arguments:
            case "array", (_Global("numpy.ndarray"), (0,), _):
                return _Array()
            case "dtype", (code, _, _) if isinstance(_plain(code), str):
                return self._dtype(_plain(code))
            case "scalar", (_DType(dtype), data):
                return self._stored((), dtype, False, data).array[()]
            case "scalar", (_Object(kind), Span() as data) if kind.startswith("dtype U"):
                text = data.value
                text = text.encode("latin1") if isinstance(text, str) else text
                return text.decode("utf-32-le").rstrip("\0")
            case "buffer", (data, _DType(dtype), shape, order):
                return _Array(self._stored(shape, dtype, _plain(order) == "F", data))
            case "buffer", (data, _DType(dtype), shape, "K", tuple() as axes):
                return _Array(self._stored(shape, dtype, False, data).transposed(axes))
            case "buffer", (_, _Object(kind), *_):
                return _Object(f"an array of {kind}")
            case "encode", (text, codec) if _plain(codec) == "latin1":
                if isinstance(text, str):
                    self._count(len(text) // 64)
                    return self._literal(text.encode("latin1"), "bytes")
                if isinstance(text, Span) and text.kind == "text":
                    return text.encoded
            case "bytes", ():
                return self._literal(b"", "bytes")
            case "tuple", (tuple() as items,):
                return items
            case "OrderedDict", ():
                return OrderedDict()
            case "OrderedDict", (list() as pairs,):  # Python 2's form
                self._count(len(pairs))
                return self._updated(OrderedDict(), [x for k, v in pairs for x in (k, v)])
            # Paddle's record for a LoDTensor. The expression is only compared, never evaluated.
            case "eval", (text, {"data": _Array() as array} as scope):
                if _plain(text) == "data" and len(scope) == 1:
                    return array
        return self._object(function, *arguments)

    def _dtype(self, code: str) -> _DType | _Object:
        if code in _DTYPES:
            return _DType(_DTYPES[code])
        kind, code = "an object array" if code[:1] == "O" else "an array", printable(code[:20])
        self._allow(f"refused {kind} of dtype '{code}': arrays may hold only numbers")
        return _Object(f"dtype {code}")

    def _build(self) -> None:
        state = self._stack.pop()
        match self._stack[-1], state:
            case _DType() as target, (3, order, None, None, None, -1, -1, 0):
                if (order := _plain(order)) not in ("<", ">", "|", "="):
                    raise ValueError
                target.dtype = target.dtype.newbyteorder(order)
            case _Array(None) as empty, (1, shape, _DType(dtype), int(fortran), data):
                empty.stored = self._stored(shape, dtype, bool(fortran), data)
            case _Array(None) as empty, (1, _, _Object(kind), _, _):
                empty.stored = Unbuilt(f"an array of {kind}")
            case _Object() | OrderedDict(), _:
                pass  # its attributes are dropped
            case _:
                raise self._error("the pickle is damaged: it sets a state that no array has")

    def _stored(self, shape: Any, dtype: np.dtype[Any], fortran: bool, data: Any) -> StoredArray:
        shape = checked_shape(self._reader, shape, "an array")
        count = math.prod(shape) * dtype.itemsize
        if not (isinstance(data, Span) and data.could_fill(count)):
            raise self._error(
                f"an array of shape {list(shape)} needs {count} bytes, which its data does not have"
            )
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise self._error("the pickle's arrays are larger than the file")
        return StoredArray(shape, dtype, fortran, [(data, count)])

    def _finished(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict | list | tuple):
            if depth >= MOST_NESTING:
                raise self._error(f"the pickle is nested more than {MOST_NESTING} deep")
            self._count(len(value))
            if isinstance(value, dict):
                return type(value)((k, self._finished(v, depth + 1)) for k, v in value.items())
            return type(value)(self._finished(item, depth + 1) for item in value)
        if isinstance(value, _Global):
            self._allow(f"refused the global {value.name} as a value")
            return Unbuilt(value.name)
        if isinstance(value, _Object):
            # Weights may lie in a subclass of dict. Settings in one may refer back to it.
            items, value.items = value.items, {}
            found = self._finished(items, depth)
            value.items = items
            return found if _holds_arrays(found) else Unbuilt(value.name)
        if isinstance(value, _Array):
            if value.stored is None:
                raise self._error("the pickle is damaged: an array has no content")
            return value.stored
        return value.dtype if isinstance(value, _DType) else _plain(value)


#: Instructions that push what the function returns. Those that read lines are protocol 0's.
_VALUES: dict[bytes, Callable[[Unpickler], Any]] = {
    pickle.EMPTY_DICT: lambda _: {},
    pickle.EMPTY_LIST: lambda _: [],
    pickle.TUPLE: lambda u: tuple(u._marked()),
    pickle.LIST: Unpickler._marked,
    pickle.DICT: lambda u: u._updated({}, u._marked()),
    pickle.REDUCE: Unpickler._reduce,
    pickle.GLOBAL: Unpickler._named_global,
    pickle.INST: lambda u: u._object(u._named_global(), *u._marked()),
    pickle.OBJ: lambda u: u._object(*u._marked()),
    pickle.NEWOBJ: lambda u: u._new(2),
    pickle.NEWOBJ_EX: lambda u: u._new(3),
    pickle.EMPTY_SET: lambda u: u._set("set", marked=False),
    pickle.FROZENSET: lambda u: u._set("frozenset", marked=True),
    pickle.STACK_GLOBAL: Unpickler._stacked_global,
    pickle.LONG1: lambda u: u._long("<B"),
    pickle.LONG4: lambda u: u._long("<i"),
    pickle.INT: Unpickler._integer,
    pickle.LONG: Unpickler._integer,
    pickle.FLOAT: lambda u: float(u._line()),
    pickle.STRING: Unpickler._quoted,
    pickle.UNICODE: lambda u: u._line(-1).decode("raw-unicode-escape"),
    pickle.GET: lambda u: u._memo[int(u._line(12))],
}
_ACTIONS: dict[bytes, Callable[[Unpickler], object]] = {
    pickle.PROTO: Unpickler._protocol,
    pickle.FRAME: lambda u: u._reader.require(u._number("<Q"), "a frame of the pickle"),
    pickle.MARK: Unpickler._mark,
    pickle.BUILD: Unpickler._build,
    pickle.SETITEM: lambda u: u._set_items([u._stack.pop(-2), u._stack.pop()]),
    pickle.SETITEMS: lambda u: u._set_items(u._marked()),
    pickle.APPEND: lambda u: u._append([u._stack.pop()]),
    pickle.APPENDS: lambda u: u._append(u._marked()),
    pickle.ADDITEMS: lambda u: u._append(u._marked()),
    pickle.POP: Unpickler._pop,
    pickle.POP_MARK: Unpickler._marked,
    pickle.PUT: lambda u: u._memo.update({int(u._line(12)): u._stack[-1]}),
}
