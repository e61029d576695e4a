"""Lays gpugraph's names out as Paddle's modules do, and explains those that are missing."""

from __future__ import annotations

import sys
from collections.abc import Callable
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


def _stand_in(path: str) -> type:
    """A class that can be imported and subclassed, as the real name can, but not called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"{path} {REASONS[path]}")

    return type(path.rpartition(".")[2], (), {"__new__": refuse})


def explain_missing(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module."""
    prefix = module.removeprefix("gpugraph.")

    def missing(name: str) -> Any:
        path = f"{prefix}.{name}"
        if path in REASONS:
            return _stand_in(path)
        raise AttributeError(f"{prefix} has no {name!r} in gpugraph, which follows Paddle 1.8")

    return missing


def add_views(package: str, names: str) -> None:
    """Give a package submodules that each offer all its names."""
    parent = sys.modules[package]
    for name in names.split():
        view = sys.modules[f"{package}.{name}"] = ModuleType(f"{package}.{name}", parent.__doc__)
        offered = {key: getattr(parent, key) for key in parent.__all__}
        vars(view).update(offered, __all__=parent.__all__, __getattr__=parent.__getattr__)
        vars(parent).setdefault(name, view)
