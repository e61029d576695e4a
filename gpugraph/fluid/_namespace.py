"""Lays gpugraph's names out as Paddle's modules do, and explains those that are missing."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from gpugraph.errors import UnsupportedError
from gpugraph.fluid import _holders
from gpugraph.fluid._unsupported import REASONS

MISSING = object()
#: Paddle's packages that gpugraph has under the same name, and the package that has the rest.
SHARED = ("batch", "dataset", "fluid", "inference", "io", "reader", "v2")
_ELSEWHERE = "gpugraph.porting.paddle"
#: Modules whose names gpugraph keeps in another.
_MOVED = {
    "paddle.fluid.core_avx": "paddle.fluid.core",
    "paddle.fluid.dygraph.backward_strategy": "paddle.fluid.dygraph",
    "paddle.fluid.dygraph.layer_object_helper": "paddle.fluid.layer_helper",
    "paddle.fluid.layer_helper_base": "paddle.fluid.layer_helper",
}
_INTERNAL = "is a part of Paddle's own implementation, which gpugraph does not have"


def public_names(namespace: dict[str, Any]) -> list[str]:
    """What a package has gathered from its modules."""
    return sorted(
        name
        for name, value in namespace.items()
        if not name.startswith("_") and not isinstance(value, ModuleType)
    )


def reason(path: str) -> str | None:
    """Why a dotted name under `paddle`, or what it belongs to, is left out; None if it is not."""
    while path and path not in REASONS:
        path = path.rpartition(".")[0]
    return REASONS.get(path)


class LeftOut(type):
    """A name that can be imported and subclassed, as the real one can, but not called."""

    _path: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"paddle.{cls._path} {reason_for(cls)}")

    def __getattr__(cls, name: str) -> Any:
        # Protocols probe for these. Packages read other private names as they are imported.
        if name.startswith("_") and name.endswith("_"):
            raise AttributeError(name)
        found = _held(f"paddle.{cls._path}", name)
        return _left_out(f"{cls._path}.{name}") if found is MISSING else found


def _left_out(path: str) -> LeftOut:
    return LeftOut(path.rpartition(".")[2], (), {"_path": path})


def reason_for(found: object) -> str | None:
    """Why it is left out, if it is one of the stand-ins made here."""
    if isinstance(found, ModuleType) and found.__name__.startswith("paddle."):
        return reason(found.__name__.removeprefix("paddle."))
    return reason(found._path) or _INTERNAL if isinstance(found, LeftOut) else None


def explain_missing(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module: it finds what Paddle's holds, or says why it cannot."""
    prefix = module.removeprefix(_ELSEWHERE).removeprefix("gpugraph").lstrip(".")

    def missing(name: str) -> Any:
        path = f"{prefix}.{name}".lstrip(".")
        if path in REASONS:
            return _left_out(path)
        if not name.startswith("__"):
            own = f"paddle.{prefix}".rstrip(".")
            for holder in (own, *(moved for moved in _MOVED if _MOVED[moved] == own)):
                if (found := _held(holder, name)) is not MISSING:
                    return found
            if reason(path):
                return _left_out(path)
        raise AttributeError(f"gpugraph, which follows Paddle 1.8, has no paddle.{path}")

    return missing


def _held(module: str, name: str) -> Any:
    """What a module of Paddle 1.8.5 has under a name that ours lacks, or MISSING."""
    origin = _holders.origins(module).get(name)
    if origin is None:
        return _holders.constants(module).get(name, MISSING)
    if origin.module.partition(".")[0] != "paddle":
        try:
            library = importlib.import_module(origin.module)
        except ImportError:
            return MISSING
        return getattr(library, origin.name, MISSING) if origin.name else library
    if origin.name is None:
        return module_for(origin.module) or MISSING
    if origin.name in (home := vars(module_for(origin.module))):
        return home[origin.name]
    holders = _holders.holders(origin)
    for holder, alias in holders:
        # What another module of ours does not offer may only be a helper with the same name.
        if alias in vars(ours := module_for(holder)).get("__all__", ()):
            return getattr(ours, alias)
    paths = [f"{holder}.{alias}".removeprefix("paddle.") for holder, alias in holders]
    if (origin.module, origin.name) not in holders:  # neither a function nor a class
        return MISSING
    own = f"{origin.module}.{origin.name}".removeprefix("paddle.")
    return _left_out(next((path for path in paths if path in REASONS), own))


def module_for(name: str) -> ModuleType | None:
    """What `import <name>` gives, for `paddle` or a module of it; None if there is none."""
    _, *parts = _MOVED.get(name, name).split(".")
    ours = ".".join(["gpugraph" if parts and parts[0] in SHARED else _ELSEWHERE, *parts])
    try:
        return explaining(importlib.import_module(ours))
    except ModuleNotFoundError as error:
        if not f"{ours}.".startswith(f"{error.name}."):
            raise
    path = name.partition(".")[2]
    if reason(path) or any(key.startswith(f"{path}.") for key in REASONS):
        return stand_in(name)
    return stand_in(name) if name in _holders.modules() else None


def explaining(module: ModuleType) -> ModuleType:
    """One of our modules, with a `__getattr__`."""
    vars(module).setdefault("__getattr__", explain_missing(module.__name__))
    return module


@functools.cache
def stand_in(name: str) -> ModuleType:
    """A module of Paddle's that we have no file for. Its names are found when they are read."""
    module, path = ModuleType(name), name.partition(".")[2]
    missing = explain_missing(path)

    def find(attribute: str) -> Any:
        if attribute != "__all__":
            return missing(attribute)
        held = () if reason(path) else _holders.origins(name)
        return [key for key in held if key[0] != "_" and hasattr(module, key)]

    vars(module).update(__path__=[], __getattr__=find, __spec__=ModuleSpec(name, None))
    return module


def takes(function: Callable[..., Any], keyword: str) -> bool:
    """Whether a function or class has that argument, as far as its signature tells."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return True
    # A layer may take Paddle 1.6's arguments too.
    other = getattr(getattr(function, "__init__", None), "other_signature", inspect.Signature())
    return (
        keyword in parameters
        or keyword in other.parameters
        or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    )


def add_views(package: str, names: str, **without: str) -> None:
    """Give a package submodules that each offer all its names.

    A keyword gives, for one of them, the name that means something else there.
    """
    parent = sys.modules[package]
    for name in names.split():
        view = sys.modules[f"{package}.{name}"] = ModuleType(f"{package}.{name}", parent.__doc__)
        view.__spec__ = ModuleSpec(view.__name__, None)
        offered = {key: getattr(parent, key) for key in parent.__all__ if key != without.get(name)}
        vars(explaining(view)).update(offered, __all__=list(offered))
        vars(parent).setdefault(name, view)


def hide_helpers(package: str) -> None:
    """Have `dir`, and so completion, leave out what a package's public modules import or use.

    They also get the `__getattr__` that finds the names of Paddle's modules.
    """
    for path, module in list(sys.modules.items()):
        if f"{path}.".startswith(f"{package}.") and "._" not in path and "__all__" in vars(module):
            vars(explaining(module))["__dir__"] = functools.partial(_offered, module)


def _offered(module: ModuleType) -> list[str]:
    names = [
        name
        for name in vars(module)
        if name.startswith("__") or (name[0] != "_" and f"{module.__name__}.{name}" in sys.modules)
    ]
    return list({*module.__all__, *names})
