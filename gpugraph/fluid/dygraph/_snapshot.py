"""Finds the attributes that a forward pass sets on its layers, which a trace cannot repeat."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpugraph.core.tensor import Tensor
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.graph.nesting import leaves, map_nested
from gpugraph.graph.sizes import plain
from gpugraph.graph.tracer import Tracer

_UNSET = object()


class Change(NamedTuple):
    attribute: str
    #: Whether it held a tensor that the pass read, as the state of a recurrent layer does.
    carries_state: bool


def _same(old: Any, new: Any) -> bool:
    simple = isinstance(old, int | float | str) and type(old) is type(new)
    return old is new or (simple and old == new)


class Snapshot:
    def __init__(self, root: Layer) -> None:
        self._before = [(layer, dict(vars(layer))) for layer in (root, *root.sublayers())]

    def changes(self, tracer: Tracer) -> list[Change]:
        """What was set since, leaving out what cannot make the next pass differ from this one."""
        return [change for pair in self._before for change in _changes(*pair, tracer)]


def _changes(layer: Layer, before: dict[str, Any], tracer: Tracer) -> Iterator[Change]:
    own = vars(layer)
    for name, value in own.items():
        if value is before.get(name, _UNSET) or name.startswith("_gpugraph"):
            continue
        own[name] = map_nested(value, plain)  # stand-ins for sizes must not outlive their trace
        old, new = leaves(before.get(name, _UNSET)), leaves(own[name])
        read = any(isinstance(x, Tensor) and tracer.has_seen(x) for x in old)
        # A tensor that is replaced unread was only kept for the user to look at.
        settled = len(old) == len(new) and all(
            _same(a, b) or (isinstance(a, Tensor) and not read)
            for a, b in zip(old, new, strict=True)
        )
        if not settled:
            yield Change(f"{type(layer).__name__}.{name}", read)
