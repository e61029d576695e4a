"""What stands for a Python object in a checkpoint, which is never built."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpugraph.formats.files import listed, printable


@dataclass(frozen=True, eq=False, repr=False)
class Unbuilt:
    """An inert placeholder. It keeps only the name of the object's class or function."""

    name: str

    def __repr__(self) -> str:
        return f"<{printable(self.name)}, not built>"

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "name" or attribute.startswith("__"):
            raise AttributeError(attribute)
        raise AttributeError(
            f"{self!r} has no {attribute!r}: gpugraph builds no object from a checkpoint. If you "
            "trust the file, read this value with pickle.load"
        )


def _placeholders(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, Unbuilt):
        yield f"{path} ({value.name})" if path else value.name
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _placeholders(key, f"a key of {path or 'the dict'}")
            if isinstance(item, Unbuilt | dict | list | tuple):
                yield from _placeholders(item, f"{path}.{key}"[:200] if path else str(key)[:200])


def report(state: Any, file: object) -> None:
    """Warn once of all the placeholders in a checkpoint."""
    if found := list(_placeholders(state, "")):
        warnings.warn(
            f"{file} holds Python objects, which were not built, since that could run code: "
            f"{listed(found)}",
            stacklevel=2,
        )
