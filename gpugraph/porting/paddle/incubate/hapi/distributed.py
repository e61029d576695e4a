"""Shares the samples of a dataset among the ranks of a job."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpugraph.fluid import _namespace
from gpugraph.fluid.dataloader import BatchSampler
from gpugraph.fluid.dygraph.parallel import ParallelEnv

__all__ = ["DistributedBatchSampler"]
__getattr__ = _namespace.explain_missing(__name__)


class DistributedBatchSampler(BatchSampler):
    """This rank's batches. The first samples repeat, so that all ranks get equally many.

    Every rank shuffles alike, with the number of the epoch as the seed.
    """

    def __init__(
        self, dataset: Any, batch_size: int, shuffle: bool = False, drop_last: bool = False
    ) -> None:
        super().__init__(dataset, None, shuffle, batch_size, drop_last)
        job = ParallelEnv()
        self.dataset, self.epoch = dataset, 0
        self.nranks, self.local_rank = job.nranks, job.local_rank
        self.num_samples = -(-len(dataset) // self.nranks)
        self.total_size = self.num_samples * self.nranks

    def set_epoch(self, epoch: int) -> None:
        """Choose the next order. Each shuffled pass also counts an epoch."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[list[Any]]:
        order = np.resize(self.indices, self.total_size)
        if self.shuffle:
            np.random.RandomState(self.epoch).shuffle(order)
            self.epoch += 1
        step = self.batch_size * self.nranks
        for start in range(0, len(self) * step, step):
            yield order[start : start + step].reshape(self.nranks, -1)[self.local_rank].tolist()

    def __len__(self) -> int:
        whole, rest = divmod(self.num_samples, self.batch_size)
        return int(whole) + bool(rest and not self.drop_last)
