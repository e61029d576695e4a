"""What can be told, without a run, of the object that a call returns."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from abc import ABCMeta
from typing import Any, NamedTuple

from gpugraph.fluid._namespace import MISSING


class Instance(NamedTuple):
    """An object of this class or of a subclass."""

    kind: type

    def attribute(self, name: str) -> Any:
        """A method, MISSING, or None if only a run can tell."""
        family = _family(self.kind)
        found = {id(x): x for kind in family if (x := getattr(kind, name, MISSING)) is not MISSING}
        if len(found) == 1 and inspect.isroutine(method := next(iter(found.values()))):
            return method
        # Code that never mentions a name does not set it on an object either.
        modules = {base.__module__ for kind in family for base in kind.__mro__}
        return None if found or any(name in _words(module) for module in modules) else MISSING


def _family(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [kind, *(member for child in children for member in _family(child))]


@functools.cache
def _words(module: str) -> set[str]:
    if not module.startswith("gpugraph."):
        return set()
    return set(re.findall(r"\w+", inspect.getsource(sys.modules[module])))


def result_of(called: Any) -> Instance | None:
    """By a class itself, or by a function's annotation."""
    kind = called
    if inspect.isroutine(called):
        annotation = str(getattr(called, "__annotations__", {}).get("return"))
        kind = getattr(inspect.unwrap(called), "__globals__", {}).get(annotation)
    # A metaclass or `__new__` may give an object of another class.
    if type(kind) not in (type, ABCMeta) or not kind.__module__.startswith("gpugraph."):
        return None
    open_ended = hasattr(kind, "__getattr__") or inspect.isfunction(kind.__new__)
    return None if open_ended else Instance(kind)
