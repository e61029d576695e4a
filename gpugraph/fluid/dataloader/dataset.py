"""The base classes of what a DataLoader reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpugraph.errors import ArgumentTypeError

__all__ = ["Dataset", "IterableDataset", "get_worker_info"]


class Dataset:
    """Samples by index. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, idx: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not define __len__")


class IterableDataset(Dataset):
    """A stream of samples. A subclass defines `__iter__`, which every worker runs."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__")

    def __len__(self) -> int:
        raise ArgumentTypeError(f"{type(self).__name__} is a stream, and has no length")


class _WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    dataset: Any


_worker: _WorkerInfo | None = None


def get_worker_info() -> _WorkerInfo | None:
    """In a DataLoader's worker, its `id`, `num_workers` and `dataset`; elsewhere None."""
    return _worker
