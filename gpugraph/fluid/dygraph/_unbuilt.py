"""Lets an optimizer train the parameters that 1.6 layers make after it was given its list."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from gpugraph.core.modes import state
from gpugraph.core.tensor import Parameter


class Incomplete(list[Parameter]):
    """What `parameters()` returns while some layers wait for their first call."""

    def __init__(self, parameters: Iterable[Parameter] = (), waiting: Iterable[Any] = ()) -> None:
        super().__init__(parameters)
        self.waiting = list(waiting)

    def __add__(self, other: Any) -> Any:
        return Incomplete(list.__add__(self, other), self.waiting + getattr(other, "waiting", []))

    def __radd__(self, other: Any) -> Any:
        return Incomplete(other, getattr(other, "waiting", [])) + self

    def __iadd__(self, other: Any) -> Any:
        self.extend(other)
        return self

    def extend(self, other: Iterable[Parameter]) -> None:
        super().extend(other)
        self.waiting = self.waiting + getattr(other, "waiting", [])


def completed(listed: list[Parameter]) -> list[Parameter]:
    """`listed`, after adding the parameters of the layers that have since been called."""
    if isinstance(listed, Incomplete) and listed.waiting:
        built = [layer for layer in listed.waiting if not layer._gpugraph_deferred]
        listed.waiting = [layer for layer in listed.waiting if layer._gpugraph_deferred]
        known = set(map(id, listed))
        listed.extend(p for layer in built for p in layer.parameters() if id(p) not in known)
    return listed


def warn_if_incomplete(owner: str, listed: list[Parameter]) -> None:
    """A list that was filtered or copied no longer says which layers it was meant to cover."""
    if state.names.unbuilt and not isinstance(listed, Incomplete):
        names = sorted(layer.full_name() for layer in state.names.unbuilt)
        warnings.warn(
            f"{owner}: parameter_list lacks the layers that make their parameters at their first "
            f"call, such as {names[0]}. To train them, pass parameters() as it is, or call the "
            "model first",
            stacklevel=4,
        )
