"""Exchanges of arrays among the processes of a job."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Array = Any
Combination = Literal["sum", "prod", "max", "min"]
#: What `Backend.collective` runs, given the backend and the arrays.
Step = Callable[[Any, Sequence[Array | None]], list[Array]]
#: The shape and dtype of what a stage gives, since every call of a plan has a result.
NO_RESULT = (0,), np.dtype(np.uint8)


class Exchange(Protocol):
    """Every rank makes the same calls in the same order, with arrays of one shape and dtype."""

    def all_reduce(self, x: Array, how: Combination) -> Array: ...

    def broadcast(self, x: Array, root: int) -> Array: ...

    def all_gather(self, x: Array) -> Array:
        """The ranks' arrays along a new first axis."""


class SideExchange(Exchange, Protocol):
    """That of a device which can sum while it computes."""

    def start_sum(self, flat: Array) -> Array:
        """Begin to sum `flat` in place, and give it back. Nothing may use it before `join`."""

    def join(self) -> None:
        """Order later work after the sums that were started. Other exchanges must wait for this."""


class Staged(ABC):
    """A step that a plan may begin before all of its arrays are known."""

    @property
    @abstractmethod
    def counts(self) -> list[int]:
        """How many of the arrays each stage takes."""

    @abstractmethod
    def stage(self, index: int) -> Step:
        """A step that follows that of the stage before, and gives only a NO_RESULT."""

    @abstractmethod
    def rest(self, first: int) -> Step:
        """The step that takes the arrays from this stage on, and gives all the results."""


class Peers(Exchange, Protocol):
    """The exchange of NumPy arrays, with which a device's own exchange is set up."""

    rank: int
    size: int

    def all_reduce(self, x: NDArray[Any], how: Combination) -> NDArray[Any]: ...

    def gather_objects(self, value: Any) -> list[Any]: ...
