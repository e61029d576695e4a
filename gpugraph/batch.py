"""Groups a reader's samples into lists."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from gpugraph.errors import ArgumentError

__all__ = ["batch"]


def batch(
    reader: Callable[[], Iterable[Any]], batch_size: int, drop_last: bool = False
) -> Callable[[], Iterator[list[Any]]]:
    """A reader of lists of `batch_size` samples; the last may be shorter, unless `drop_last`."""
    size = int(batch_size)
    if size <= 0:
        raise ArgumentError(f"batch_size must be at least 1, not {batch_size}")

    def batch_reader() -> Iterator[list[Any]]:
        samples = iter(reader())
        while len(group := list(islice(samples, size))) == size:
            yield group
        if group and not drop_last:
            yield group

    return batch_reader
