"""Finds the compiled extension and chooses its SIMD level."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from functools import cache
from types import ModuleType

from gpugraph.errors import ArgumentError

NAME = "gpugraph.backends.cpu._native"
#: Equal to kInterface in native/module.cpp.
INTERFACE = 10
LEVELS = ("avx512", "avx2", "baseline", "none")


def _import() -> ModuleType | None:
    if importlib.util.find_spec(NAME) is not None:
        return importlib.import_module(NAME)
    # A source checkout in the working directory hides the installed package, but not its files.
    folders = [os.path.join(entry, *NAME.split(".")[:-1]) for entry in sys.path]
    spec = importlib.machinery.PathFinder.find_spec(NAME, folders)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[NAME] = module
    return module


@cache
def problem() -> str | None:
    """Why `_native` cannot be used, with the cure; None once it is ready to import."""
    try:
        module = _import()
    except ImportError as error:
        return f"it failed to load ({error}); reinstall gpugraph"
    if module is None:
        return (
            "it was not built; install GCC or Clang and Python's headers, "
            "then reinstall gpugraph with `pip install --no-cache-dir`"
        )
    if getattr(module, "INTERFACE", None) != INTERFACE:
        return f"{module.__file__} was built from other sources; reinstall gpugraph"
    return None


def level_cap() -> str:
    """The widest level that GPUGRAPH_SIMD allows."""
    given = os.environ.get("GPUGRAPH_SIMD", "")
    cap = given.strip().lower() or LEVELS[0]
    if cap not in LEVELS:
        raise ArgumentError(f"GPUGRAPH_SIMD must be one of {', '.join(LEVELS)}, but is {given!r}")
    return cap


def available_levels() -> list[str]:
    """The levels that can run here, the widest first. The last is "none", the NumPy kernels."""
    if problem() is not None:
        return ["none"]
    from gpugraph.backends.cpu._native import levels

    return [*levels(), "none"]


def chosen_level() -> str:
    allowed = LEVELS[LEVELS.index(level_cap()) :]
    return next(level for level in available_levels() if level in allowed)
