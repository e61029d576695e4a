"""Chooses the indices of each batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpugraph.batch import batch
from gpugraph.errors import ArgumentError

__all__ = ["BatchSampler"]


class BatchSampler:
    """Lists of indices into `dataset`, or out of `indices`. It shuffles with `numpy.random`."""

    def __init__(
        self,
        dataset: Any = None,
        indices: Any = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        if (dataset is None) == (indices is None):
            raise ArgumentError("BatchSampler takes either a dataset or indices")
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ArgumentError(f"batch_size must be a positive integer, not {batch_size!r}")
        if shuffle not in (True, False) or drop_last not in (True, False):
            raise ArgumentError(
                f"shuffle and drop_last must be True or False, not {shuffle!r} and {drop_last!r}"
            )
        if indices is None:
            indices = range(len(dataset))
        self.indices = indices if isinstance(indices, list) else list(indices)
        self.batch_size: int = batch_size
        self.shuffle, self.drop_last = shuffle, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        if self.shuffle:
            np.random.shuffle(self.indices)  # in place, so each epoch starts from the last's order
        yield from batch(lambda: self.indices, self.batch_size, self.drop_last)()

    def __len__(self) -> int:
        whole, rest = divmod(len(self.indices), self.batch_size)
        return whole + bool(rest and not self.drop_last)
