"""Shares a reader's batches among the processes of a job."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpugraph.distributed import ranks
from gpugraph.errors import ArgumentError
from gpugraph.reader._threads import Reader

__all__ = ["distributed_batch_reader"]


def distributed_batch_reader(batch_reader: Reader) -> Reader:
    """This rank's batch of each round. A last round that is too short for all is dropped."""
    size, rank, *_ = ranks.current()
    if not 0 <= rank < size:
        raise ArgumentError(f"PADDLE_TRAINER_ID is {rank}, expected 0 to {size - 1}")

    def share() -> Iterator[Any]:
        for i, batch in enumerate(batch_reader()):
            if i % size == rank:
                own = batch
            if i % size == size - 1:
                yield own

    return share
