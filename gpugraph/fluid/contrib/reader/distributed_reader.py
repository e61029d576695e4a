"""Shares a reader's batches among the processes of a job."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from gpugraph.errors import ArgumentError
from gpugraph.fluid._ranks import rank_count, require_one_rank
from gpugraph.reader._threads import Reader

__all__ = ["distributed_batch_reader"]


def distributed_batch_reader(batch_reader: Reader) -> Reader:
    """This process's share of the batches, which is all of them when it is the only one."""
    require_one_rank("distributed_batch_reader", rank_count())
    if rank := int(os.environ.get("PADDLE_TRAINER_ID", "0")):
        raise ArgumentError(f"PADDLE_TRAINER_ID is {rank}, but the job has one process")

    def share() -> Iterator[Any]:
        yield from batch_reader()

    return share
