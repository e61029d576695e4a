"""The names that each line of a function reads or writes, from its bytecode."""

from __future__ import annotations

import dis
import functools
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

#: Stands for an attribute whose name is computed.
ANY = "*"
#: These reach attributes whose names the bytecode does not show.
_REFLECTIVE = frozenset(
    {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "attrgetter"}
    | {"__getattribute__", "methodcaller"}
)
_SPECIAL = _REFLECTIVE | {"format", "format_map"}
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^}:]*\.")
#: A letter for each kind of instruction, so that a pattern can match a run of them.
_LETTERS = {
    "c": "LOAD_CONST|LOAD_SMALL_INT",
    "v": "LOAD_(GLOBAL|NAME|DEREF|CLASSDEREF|FROM_DICT_OR_.*)|IMPORT_FROM",
    "l": "LOAD_FAST.*",
    "a": "LOAD_(ATTR|METHOD|SUPER_ATTR)",
    "i": r"BINARY_SUBSCR|BINARY_OP\[\]",
    "n": "CONTAINS_OP",
    "f": "PRECALL|CALL|CALL_METHOD",
}
#: The arguments of a `get` whose key is a constant.
_CONSTANT_GET = re.compile(r"c(c|[vl]a*)?f")


class Use(NamedTuple):
    """What is taken from a variable, attribute or item: one item, or one attribute."""

    key: Hashable
    is_attribute: bool = False


@dataclass
class Names:
    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    #: A global and the attributes that are loaded from it in a row. These are not in `attributes`.
    paths: set[tuple[str, ...]] = field(default_factory=set)
    #: As written, with a dot for each level of a relative import.
    imports: set[str] = field(default_factory=set)
    #: Each name or key that is loaded, with its use. None is any other, such as passing it on.
    uses: set[tuple[Hashable, Use | None]] = field(default_factory=set)


@functools.lru_cache(maxsize=256)
def _letter(name: str) -> str:
    return next((letter for letter, kind in _LETTERS.items() if re.fullmatch(kind, name)), "?")


def _spelled(code: CodeType) -> tuple[str, list[dis.Instruction]]:
    """The instructions, with one for each variable where Python has joined two, and their kinds."""
    steps = [
        step._replace(argval=value)
        for step in dis.get_instructions(code)
        if step.opname != "EXTENDED_ARG" or step.is_jump_target
        for value in (step.argval if step.opname.count("_FAST") == 2 else [step.argval])
    ]
    names = (x.opname + x.argrepr if x.opname == "BINARY_OP" else x.opname for x in steps)
    return "".join(map(_letter, names)), steps


def _use(text: str, steps: list[dis.Instruction], at: int) -> Use | None:
    """The use of the value that the instruction `at` loads."""
    if text.startswith("ci", at + 1) and not isinstance(steps[at + 1].argval, slice):
        return Use(steps[at + 1].argval)
    if text.startswith("cvn", at - 1) and not steps[at].is_jump_target:
        return Use(steps[at - 1].argval)
    if not text.startswith("a", at + 1):
        return None
    if steps[at + 1].argval == "get" and _CONSTANT_GET.match(text, at + 2):
        return Use(steps[at + 2].argval)
    return Use(steps[at + 1].argval, is_attribute=True)


@functools.lru_cache(maxsize=1024)
def names_by_line(code: CodeType, file: str) -> dict[int | None, Names]:
    """`file` is for the cache, since equal code may stand in two files."""
    line_at = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    lines: dict[int | None, Names] = defaultdict(Names)
    texts: dict[int | None, set[str]] = defaultdict(set)
    level, path, (text, steps) = 0, tuple[str, ...](), _spelled(code)
    for at, step in enumerate(steps):
        line, name = line_at.get(step.offset), step.argval
        names = lines[line]
        is_path = path and text[at] == "a" and not step.is_jump_target and name not in _SPECIAL
        path = (*path, name) if is_path else (name,) if step.opname == "LOAD_GLOBAL" else ()
        if is_path:
            names.paths.add(path)
        elif step.opname == "IMPORT_NAME":
            names.imports.add("." * level + name)
        elif step.opname == "MATCH_CLASS":
            names.attributes.add(ANY)
        # Setting that on an activation is common, and no cause to guard it on every parameter.
        elif step.opcode in dis.hasname and (step.opname, name) != ("STORE_ATTR", "stop_gradient"):
            is_global = step.opname.endswith(("_GLOBAL", "_NAME"))
            (names.globals if is_global else names.attributes).add(name)
        elif text[at] == "c" and isinstance(name, str):
            texts[line].add(name)
        elif text[at] == "c" and type(name) is int:
            level = min(name, 16)
        if text[at] in "va":
            names.uses.add((name, _use(text, steps, at)))
        elif text.startswith("ci", at) and not isinstance(name, slice):
            names.uses.add((name, _use(text, steps, at + 1)))
        elif text[at] == "c" and steps[at - 1].argval == "get":
            names.uses.add((name, None))
    for line, names in lines.items():
        templates = [x for x in texts[line] if "{" in x]
        formats = not names.attributes.isdisjoint({"format", "format_map"}) and (
            not templates or any(map(_FIELD_WITH_ATTRIBUTE.search, templates))
        )
        if formats or not _REFLECTIVE.isdisjoint(names.globals | names.attributes):
            names.attributes |= {ANY, *texts[line]}
    return dict(lines)


def only_looks_up(method: Any) -> bool:
    """Whether a dict's `__getattr__` reads no other item than the one that it is asked for."""
    if method in (None, dict.__getitem__, dict.get):
        return True
    code = getattr(method, "__code__", None)
    if code is None or code.co_argcount != 2 or code.co_freevars or code.co_cellvars:
        return False
    roles = dict(zip(code.co_varnames, "SK", strict=False))
    text = ""
    for letter, step in zip(*_spelled(code), strict=True):
        if "_FAST" in step.opname and step.argval in roles:
            letter = roles[step.argval] if letter == "l" else "S"
        elif letter == "a":
            letter = {"get": "g", "__getitem__": "g", "__dict__": "d"}.get(step.argval, letter)
        text += letter
    return "S" not in re.sub("SKi|KSn|SgKc?f|Sd", "", text)
