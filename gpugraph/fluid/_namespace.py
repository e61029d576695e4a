"""Lays gpugraph's names out as Paddle's modules do, and explains those that are missing."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from gpugraph.errors import UnsupportedError
from gpugraph.fluid._unsupported import REASONS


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
        raise UnsupportedError(f"paddle.{cls._path} {reason(cls._path)}")

    def __getattr__(cls, name: str) -> Any:
        # Protocols probe for these. Packages read other private names as they are imported.
        if name.startswith("_") and name.endswith("_"):
            raise AttributeError(name)
        return LeftOut(name, (), {"_path": f"{cls._path}.{name}"})


def reason_for(found: object) -> str | None:
    """Why it is left out, if it is one of the stand-ins made here."""
    if isinstance(found, ModuleType) and found.__name__.startswith("paddle."):
        return reason(found.__name__.removeprefix("paddle."))
    return reason(found._path) if isinstance(found, LeftOut) else None


def explain_missing(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module."""
    prefix = module.removeprefix("gpugraph").lstrip(".")

    def missing(name: str) -> Any:
        path = f"{prefix}.{name}".lstrip(".")
        if not name.startswith("__") and reason(path):
            return LeftOut(name, (), {"_path": path})
        raise AttributeError(f"gpugraph, which follows Paddle 1.8, has no paddle.{path}")

    return missing


def left_out_module(path: str) -> ModuleType | None:
    """A module that imports, and whose names explain themselves; None if Paddle has none either."""
    if not reason(path) and not any(name.startswith(f"{path}.") for name in REASONS):
        return None
    module = ModuleType(f"paddle.{path}")
    vars(module).update(__path__=[], __all__=[], __getattr__=explain_missing(path))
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


def add_views(package: str, names: str) -> None:
    """Give a package submodules that each offer all its names."""
    parent = sys.modules[package]
    for name in names.split():
        view = sys.modules[f"{package}.{name}"] = ModuleType(f"{package}.{name}", parent.__doc__)
        view.__spec__ = ModuleSpec(view.__name__, None)
        offered = {key: getattr(parent, key) for key in parent.__all__}
        vars(view).update(offered, __all__=parent.__all__, __getattr__=parent.__getattr__)
        vars(parent).setdefault(name, view)


def hide_helpers(package: str) -> None:
    """Have `dir`, and so completion, leave out what a package's public modules import or use."""
    for path, module in list(sys.modules.items()):
        if f"{path}.".startswith(f"{package}.") and "._" not in path and "__all__" in vars(module):
            vars(module)["__dir__"] = functools.partial(_offered, module)


def _offered(module: ModuleType) -> list[str]:
    names = [
        name
        for name in vars(module)
        if name.startswith("__") or (name[0] != "_" and f"{module.__name__}.{name}" in sys.modules)
    ]
    return list({*module.__all__, *names})
