"""Exchanges of arrays among the processes of a job."""

from __future__ import annotations

from typing import Any, Literal, Protocol

from numpy.typing import NDArray

Array = Any
Combination = Literal["sum", "prod", "max", "min"]


class Exchange(Protocol):
    """Every rank makes the same calls in the same order, with arrays of one shape and dtype."""

    def all_reduce(self, x: Array, how: Combination) -> Array: ...

    def broadcast(self, x: Array, root: int) -> Array: ...

    def all_gather(self, x: Array) -> Array:
        """The ranks' arrays along a new first axis."""


class Peers(Exchange, Protocol):
    """The exchange of NumPy arrays, with which a device's own exchange is set up."""

    rank: int
    size: int

    def all_reduce(self, x: NDArray[Any], how: Combination) -> NDArray[Any]: ...

    def gather_objects(self, value: Any) -> list[Any]: ...
