"""Follows the user's code through a forward pass, so that what it uses is guarded.

Before a line first runs, the globals that it names are guarded, and so are the attributes and keys
that it names, on every object reached so far. That guards somewhat more than is read, and takes
each value before the pass can change it.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from importlib.util import resolve_name
from types import CodeType, FrameType, ModuleType
from typing import Any

from gpugraph.compiled import purity
from gpugraph.compiled.lines import names_by_line
from gpugraph.compiled.reach import Reach
from gpugraph.core.lines import Line


def _ends_in_library(variables: dict[str, Any], path: tuple[str, ...]) -> bool:
    """Whether the last name is one of a trusted module, as in `fluid.layers.accuracy`."""
    for name in path[:-1]:
        module = variables.get(name)
        if type(module) is not ModuleType or not purity.is_trusted(module.__name__):
            return False
        variables = vars(module)
    return True


class Watch:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._codes: dict[int, CodeType] = {}
        self._lines: set[tuple[int, int]] = set()

    def run(self, function: Callable[[], Any]) -> Any:
        if not self._reach.has_user_code:  # and so there is nothing to follow
            return function()
        before, hook = sys.gettrace(), self._on_call
        sys.settrace(hook)
        try:
            return function()
        finally:
            if sys.gettrace() is hook:
                sys.settrace(before)
            else:
                self._reach.refuse("runs under a debugger")
            self._reach.finish()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        reach, code, caller = self._reach, frame.f_code, frame.f_back
        functions = reach.functions.get(id(code))
        by_user = caller is not None and caller.f_trace == self._on_line
        if functions is None and not by_user:
            return None
        if purity.is_trusted(frame.f_globals.get("__name__")):
            if by_user:
                reach.called(frame)
            return None
        if functions is None and code.co_freevars not in ((), ("__class__",)):
            reach.refuse(f"calls {code.co_name}, whose closure cannot be watched")
        if id(code) not in self._codes:
            self._codes[id(code)] = code
            for inner in code.co_consts:
                if isinstance(inner, CodeType):
                    reach.functions.setdefault(id(inner), [])
        while functions:
            reach.enter(*functions.pop())
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        reach, code, variables = self._reach, frame.f_code, frame.f_globals
        if event != "line" or (id(code), frame.f_lineno) in self._lines:
            return self._on_line
        self._lines.add((id(code), frame.f_lineno))
        if (names := names_by_line(code, code.co_filename).get(frame.f_lineno)) is None:
            return self._on_line
        line = reach.last_line = Line(code.co_filename, frame.f_lineno)
        attributes = set(names.attributes)
        for path in names.paths:
            is_library = _ends_in_library(variables, path)
            (reach.library_names if is_library else attributes).add(path[-1])
        used = (*names.globals, *attributes, *(name for name, _ in names.uses))
        reach.lines.update(dict.fromkeys(used, line))
        for name in names.globals:
            reach.variable(variables, name)
            if name not in variables:
                reach.add(getattr(builtins, name, None), name)
        for name in names.imports:
            if name.startswith(".") and variables.get("__package__"):
                name = resolve_name(name, variables["__package__"])
            for module in (name, name.partition(".")[0]):
                reach.variable(sys.modules, module)
        reach.note(attributes, names.uses)
        return self._on_line
