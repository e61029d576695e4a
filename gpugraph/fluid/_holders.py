"""Which module of Paddle 1.8.5 holds which name, if only because it imports it for its own use.

`tests/paddle/holders.py` writes the table from Paddle. It has a row for each module, and Paddle's
modules start with a dot. A row lists names under the module that they come from, as `name` or
`name=original`, and under these keys:

- `(children)`: its submodules;
- `(modules)`: other modules;
- `(own)`: the functions and classes that it defines;
- `(constants)`: numbers and strings, with their values.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple


class Origin(NamedTuple):
    module: str
    #: None for the module itself.
    name: str | None


@functools.cache
def _table() -> dict[str, dict[str, Any]]:
    text = Path(__file__).with_suffix(".json").read_text(encoding="utf-8")
    return {_full(module): row for module, row in json.loads(text).items()}


def _full(module: str) -> str:
    return f"paddle{module}".rstrip(".") if module.startswith(".") else module


def modules() -> list[str]:
    return list(_table())


def constants(module: str) -> dict[str, Any]:
    return dict(_table().get(module, {}).get("(constants)", {}))


@functools.cache
def origins(module: str) -> dict[str, Origin]:
    """Where each name of a module comes from."""
    found = {}
    for key, entries in _table().get(module, {}).items():
        for entry in entries.split() if key != "(constants)" else ():
            name, original = entry.partition("=")[0], entry.rpartition("=")[2]
            special = {
                "(children)": Origin(f"{module}.{name}", None),
                "(modules)": Origin(_full(original), None),
                "(own)": Origin(module, name),
            }
            found[name] = special.get(key, Origin(_full(key), original))
    return found


@functools.cache
def _by_origin() -> dict[Origin, list[tuple[str, str]]]:
    found: dict[Origin, list[tuple[str, str]]] = {}
    for module in _table():
        for name, origin in origins(module).items():
            found.setdefault(origin, []).append((module, name))
    return found


def holders(origin: Origin) -> list[tuple[str, str]]:
    """Each module that holds the same object, with its name there."""
    return _by_origin().get(origin, [])
