"""The names that each line of a function reads or writes, from its bytecode."""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType

#: Stands for an attribute whose name is computed.
ANY = "*"
#: These reach attributes whose names the bytecode does not show.
_REFLECTIVE = frozenset(
    {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "attrgetter"}
    | {"__getattribute__", "methodcaller"}
)


@dataclass
class Names:
    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    #: As written, with a dot for each level of a relative import.
    imports: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=1024)
def names_by_line(code: CodeType, file: str) -> dict[int | None, Names]:
    """`file` is for the cache, since equal code may stand in two files."""
    line_at = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    lines: dict[int | None, Names] = defaultdict(Names)
    texts: dict[int | None, set[str]] = defaultdict(set)
    level = 0
    for instruction in dis.get_instructions(code):
        line, name = line_at.get(instruction.offset), instruction.argval
        if instruction.opname == "IMPORT_NAME":
            lines[line].imports.add("." * level + name)
        elif instruction.opcode in dis.hasname:
            is_global = instruction.opname.endswith(("_GLOBAL", "_NAME"))
            (lines[line].globals if is_global else lines[line].attributes).add(name)
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            if isinstance(name, str):
                texts[line].add(name)
            elif type(name) is int:
                level = min(name, 16)
    for line, names in lines.items():
        if not _REFLECTIVE.isdisjoint(names.globals | names.attributes):
            names.attributes |= {ANY, *texts[line]}
    return dict(lines)
