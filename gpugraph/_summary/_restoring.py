"""Undoes what a forward pass does to its layers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Tensor, revision, wrap
from gpugraph.fluid.dygraph.layers import Layer


class _Saved:
    """The attributes of layers, and the contents of the containers and tensors among them."""

    def __init__(self, root: Layer) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Any, bool, Any]] = []
        seen: set[int] = set()
        pending: list[Any] = [root]
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Layer):
                pending.append(vars(value))
            elif isinstance(value, Tensor):
                # Only shared memory is ever written to.
                values = value._value_on(value._place) if value._shared else None
                self._tensors.append((value, value._data, value._shared, values))
            elif isinstance(value, tuple):
                pending += value
            elif isinstance(value, dict | list | set):
                contents = dict(value) if isinstance(value, dict) else list(value)
                self._containers.append((value, contents))
                pending += contents.values() if isinstance(contents, dict) else contents

    def restore(self) -> None:
        for container, contents in self._containers:
            if isinstance(container, list):
                container[:] = contents
            elif _members(container) != _members(contents):
                container.clear()
                container.update(contents)
        for tensor, data, shared, values in self._tensors:
            tensor._data, tensor._shared = data, shared
            if shared and tensor._host().tobytes() != wrap(values, tensor._place)._host().tobytes():
                tensor._assign(values)
        revision.advance()


def _members(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]


@contextmanager
def restored(root: Layer) -> Iterator[None]:
    """After the block, even the parameters of a first call are unmade, and their names free."""
    saved, names = _Saved(root), copy.copy(state.names)
    vars(names).update({key: copy.copy(value) for key, value in vars(names).items()})
    names.unbuilt = state.names.unbuilt.copy()  # `copy.copy` would share its contents
    try:
        with switched(
            names=names, last_training=state.last_training, all_in_eval=state.all_in_eval
        ):
            yield
    finally:
        saved.restore()
