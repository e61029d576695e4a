"""The memory in which plans keep a tensor between their runs, and update it in place."""

from __future__ import annotations

import weakref

from gpugraph.backends.base import Array
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.core.tape import Node
from gpugraph.core.tensor import LENT, Tensor, revision, wrap

#: By the id of a tensor, and whether it is for the gradient. All plans share them.
_homes: dict[tuple[int, bool], Home] = {}


class Home:
    def __init__(self, like: Tensor) -> None:
        self.place, shape = like._place, like._shape
        # Convolutions give their weights' gradients channels-last.
        order = CHANNELS_LAST if len(shape) == len(CHANNELS_LAST) else None
        self.array = self.place._backend.empty(shape, like._dtype, order)
        #: An unchanging array that has the same values.
        self._source: Array | None = None
        self._gradient: weakref.ref[Tensor] | None = None

    def fill(self, x: Tensor) -> None:
        """For a plan that only reads `x`."""
        if x._data is not self.array and (x._shared or x._data is not self._source):
            self.place._backend.copy(x._data, out=self.array)
            self._source = None if x._shared else x._data

    def lend(self, x: Tensor) -> None:
        """For a plan that writes `x`. It keeps the memory that it shares with outside code."""
        self.fill(x)
        self._source = None
        if x._shared is not True:
            x._data, x._shared = self.array, LENT
            revision.advance()

    def lend_gradient(self, node: Node) -> None:
        """Each step makes a new gradient, so whoever still holds the last one gets a copy."""
        earlier, fresh = self._gradient, wrap(self.array, self.place)
        fresh._shared, self._source, self._gradient = LENT, None, weakref.ref(fresh)
        node.grad = fresh
        if earlier is not None and (held := earlier()) is not None:
            held._reclaim()

    def vacate(self, node: Node) -> None:
        """Before a plan writes here, leaving `node` its gradient."""
        if self._gradient is not None and (last := self._gradient()) is not None:
            if last is node.grad and last._data is self.array:
                del last
                self.lend_gradient(node)
            else:
                last._reclaim()


def home_of(x: Tensor, gradient: bool = False) -> Home:
    home = _homes.get(key := (id(x), gradient))
    if home is None:
        weakref.finalize(x, _homes.pop, key).atexit = False
    elif (home.place, home.array.shape, home.array.dtype) == (x._place, x._shape, x._dtype):
        return home
    _homes[key] = home = Home(x)
    return home
