"""Restores the names of Python, NumPy, Pillow and PyYAML that code of 2020 relies on.

`site/sitecustomize.py` loads this file by its path, so it imports the standard library alone. A
library is patched when it is imported, and not before: scripts set its variables first.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import importlib.util
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

_NUMPY_RENAMED = {
    "Inf": "inf",
    "Infinity": "inf",
    "NAN": "nan",
    "NaN": "nan",
    "PINF": "inf",
    "alltrue": "all",
    "bool8": "bool_",
    "complex_": "complex128",
    "cumproduct": "cumprod",
    "float_": "float64",
    "infty": "inf",
    "int0": "intp",
    "mat": "asmatrix",
    "product": "prod",
    "round_": "round",
    "row_stack": "vstack",
    "sometrue": "any",
    "string_": "bytes_",
    "trapz": "trapezoid",
    "unicode_": "str_",
}
_PERCENTILES = ("nanpercentile", "nanquantile", "percentile", "quantile")
#: The keywords that functions had, and what each is called now.
_NUMPY_KEYWORDS = {
    **dict.fromkeys(("histogram", "histogram2d", "histogramdd"), ("normed", "density")),
    **dict.fromkeys(_PERCENTILES, ("interpolation", "method")),
}


def _add(target: Any, **names: Any) -> None:
    for name, value in names.items():
        if name not in vars(target):
            setattr(target, name, value)


def _numpy(np: Any) -> None:
    kinds = ("bool", "complex", "float", "int", "object", "str")
    _add(np, **{name: getattr(builtins, name) for name in kinds}, long=int, unicode=str)
    _add(np, **{old: vars(np)[new] for old, new in _NUMPY_RENAMED.items() if new in vars(np)})
    _add(np, **{name: getattr(np.exceptions, name) for name in np.exceptions.__all__})
    _add(
        np,
        NINF=-math.inf,
        asfarray=lambda a, dtype=float: np.asarray(a, dtype),
        asscalar=lambda a: a.item(),
        in1d=lambda *args, **options: np.isin(*args, **options).ravel(),
        math=math,
        warnings=warnings,
    )
    from_text = np.fromstring

    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
        if sep:
            return from_text(string, dtype, count, sep=sep)
        data = string.encode() if isinstance(string, str) else string
        return np.frombuffer(data, dtype, count).copy()

    np.fromstring = fromstring
    np.array = _lenient(np.array)
    np.reshape = _with_newshape(np.reshape)
    for name, (old, new) in _NUMPY_KEYWORDS.items():
        setattr(np, name, _with_keyword(getattr(np, name), old, new))
    _add(np.lib, pad=np.pad)
    _old_arrays(np.ndarray)
    if repr(np.int8(1)) != "1":  # programs write lists of scalars to files with `str`
        np.set_printoptions(legacy="1.25")
    if int(np.__version__.partition(".")[0]) >= 2 and np.geterr()["over"] == "warn":
        np.seterrcall(_Overflows())
        np.seterr(over="log")


class _Overflows:
    """NumPy 1 widened a small scalar beside a Python number. NumPy 2 wraps it, and only warns."""

    def write(self, report: str) -> None:
        message = report.removeprefix("Warning: ").strip()
        if " in scalar " in message and "-packages" not in sys._getframe(1).f_code.co_filename:
            raise OverflowError(
                f"{message}: NumPy 2 keeps the type of a scalar such as uint8, where NumPy 1 "
                "widened it; convert it with int() or float(), or install numpy<2"
            )
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _with_keyword(function: Any, old: str, new: str) -> Any:
    @functools.wraps(function)
    def either(*args: Any, **options: Any) -> Any:
        if old in options:
            options[new] = options.pop(old)
        return function(*args, **options)

    return either


def _with_newshape(reshape: Any) -> Any:
    """`np.reshape`, whose arguments were the keywords `a` and `newshape`."""

    @functools.wraps(reshape)
    def either(a: Any, *args: Any, **options: Any) -> Any:
        if "newshape" in options:
            args = (options.pop("newshape"), *args)
        return reshape(a, *args, **options)

    return either


def _lenient(array: Any) -> Any:
    """`np.array`, which took ragged rows, and copied in spite of `copy=False` if it had to."""

    @functools.wraps(array)
    def either(*args: Any, **options: Any) -> Any:
        try:
            return array(*args, **options)
        except ValueError as error:
            caller = sys._getframe(1)
            # Today's libraries count on the error.
            library = "-packages" in caller.f_code.co_filename
            ours = caller.f_globals.get("__name__", "").startswith("gpugraph.")
            if library or ours or type(error) is not ValueError:
                raise
        if not options.pop("copy", True):
            with contextlib.suppress(ValueError):
                return array(*args, **options)
        # Without a type to convert to, only ragged rows fail as numbers and succeed as objects.
        if len(args) == 1 and options.get("dtype") is None:
            options["dtype"] = object
        return array(*args, **options)

    return either


def _old_arrays(ndarray: Any) -> None:
    """Give every array back `tostring`, and `float()`, `int()` and `%f` of a single element."""

    def converting(kind: type) -> Callable[[Any], Any]:
        strict = getattr(ndarray, f"__{kind.__name__}__")
        return lambda self: kind(self.item()) if self.ndim and self.size == 1 else strict(self)

    if sys.implementation.name != "cpython" or importlib.util.find_spec("_ctypes") is None:
        return
    import ctypes

    # One flag, 19 words past a type's header, keeps Python from setting a C type's attributes.
    offset = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)
    flags, immutable = ctypes.c_ulong.from_address(id(ndarray) + offset), 1 << 8
    if flags.value != ndarray.__flags__:
        return
    was = flags.value & immutable
    flags.value &= ~immutable
    try:
        ndarray.__float__, ndarray.__int__ = converting(float), converting(int)
        _add(ndarray, tostring=ndarray.tobytes)
    finally:
        flags.value |= was


def _inspect(inspect: Any) -> None:
    spec = collections.namedtuple("spec", "args varargs keywords defaults")
    _add(inspect, getargspec=lambda function: spec(*inspect.getfullargspec(function)[:4]))


def _json(json: Any) -> None:
    loads = json.loads  # `load` calls it too

    @functools.wraps(loads)
    def ignoring(*args: Any, encoding: str | None = None, **options: Any) -> Any:
        return loads(*args, **options)

    json.loads = ignoring


def _yaml(yaml: Any) -> None:
    if hasattr(yaml, "FullLoader"):
        load = yaml.load
        yaml.load = functools.wraps(load)(
            lambda stream, Loader=yaml.FullLoader: load(stream, Loader)
        )


def _collections(module: Any) -> None:
    abc = importlib.import_module("collections.abc")
    # ByteString warns when it is read.
    _add(module, **{name: getattr(abc, name) for name in abc.__all__ if name != "ByteString"})


_PATCHES: dict[str, Callable[[Any], None]] = {
    "PIL.Image": lambda m: _add(m, ANTIALIAS=m.LANCZOS, LINEAR=m.BILINEAR, CUBIC=m.BICUBIC),
    "base64": lambda m: _add(m, encodestring=m.encodebytes, decodestring=m.decodebytes),
    "collections": _collections,
    "fractions": lambda m: _add(m, gcd=math.gcd),
    "inspect": _inspect,
    "json": _json,
    "numpy": _numpy,
    "threading": lambda m: _add(m.Thread, isAlive=m.Thread.is_alive),
    "time": lambda m: _add(m, clock=m.process_time),
    "yaml": _yaml,
}


class _PatchingLoader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        # A project may have a `yaml.py` of its own, or a release with other names.
        try:
            _PATCHES[self._spec.name](module)
        except AttributeError:
            return


class _MessagesLoader(SourceFileLoader):
    """Imports the `_pb2.py` files of protoc before 3.19, whose descriptors protobuf 4 refuses.

    They also hold their whole schema, from which today's protobuf makes the same classes.
    """

    def exec_module(self, module: ModuleType) -> None:
        source = self.get_data(self.path)
        if not (b"FileDescriptor(" in source and b"serialized_pb=" in source):
            return super().exec_module(module)
        try:
            builder = importlib.import_module("google.protobuf.internal.builder")
        except ImportError:  # a protobuf as old as the file
            return super().exec_module(module)
        import ast

        tree, names = ast.parse(source, self.path), vars(module)
        keywords = (x for x in ast.walk(tree) if isinstance(x, ast.keyword))
        given = next(x.value for x in keywords if x.arg == "serialized_pb")
        schema = ast.literal_eval(given.args[0] if isinstance(given, ast.Call) else given)
        # The descriptors lie between the imports and this mark, after which plugins add code.
        last = source.partition(b"# @@protoc_insertion_point(module_scope)")[0].count(b"\n")

        def execute(statements: list[ast.stmt]) -> None:
            exec(compile(ast.Module(statements, []), self.path, "exec"), names)

        execute([x for x in tree.body if (x.end_lineno or 0) < given.lineno])
        pool = importlib.import_module("google.protobuf.descriptor_pool").Default()
        schema = schema.encode("latin1") if isinstance(schema, str) else schema
        file = names["DESCRIPTOR"] = pool.AddSerializedFile(schema)
        builder.BuildMessageAndEnumDescriptors(file, names)
        builder.BuildTopDescriptorsAndMessages(file, module.__name__, names)
        # Old releases of gRPC put their stubs in a `try` before the mark.
        later = (x for x in tree.body if x.lineno > given.lineno)
        return execute([x for x in later if x.lineno > last or isinstance(x, ast.Try)])


class _Patcher:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> Any:
        # protobuf's own files are imported while it starts, and are never older than it.
        has_messages = name.endswith("_pb2") and not name.startswith("google.protobuf.")
        if name not in _PATCHES and not has_messages:
            return None
        for finder in sys.meta_path:
            # The finders that old copies of `six` install lack the method.
            usable = finder is not self and hasattr(finder, "find_spec")
            if usable and (spec := finder.find_spec(name, path, target)):
                if has_messages and type(spec.loader) is SourceFileLoader:
                    spec.loader = _MessagesLoader(name, spec.loader.path)
                elif name in _PATCHES and spec.loader is not None:
                    spec.loader = _PatchingLoader(spec)  # type: ignore[assignment]
                return spec
        return None


def _strtobool(text: str) -> int:
    for value, words in enumerate(("n no f false off 0", "y yes t true on 1")):
        if text.lower() in words.split():
            return value
    raise ValueError(f"invalid truth value {text!r}")


class _Distutils:
    """Python 3.12 has no distutils, from which many scripts take `util.strtobool` for flags."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> Any:
        if name not in ("distutils", "distutils.util"):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "distutils.util":
            _add(module, strtobool=_strtobool)


def restore() -> None:
    # By name, since the file may have been loaded both by its path and as part of the package.
    if any(type(finder).__name__ == _Patcher.__name__ for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Patcher())
    sys.meta_path.append(_Distutils())
    for name, patch in _PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])
