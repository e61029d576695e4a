"""`paddle.fluid.dataloader`: datasets and the order in which they are read."""

from gpugraph.fluid.dataloader.batch_sampler import BatchSampler
from gpugraph.fluid.dataloader.dataset import Dataset, IterableDataset, get_worker_info

__all__ = ["BatchSampler", "Dataset", "IterableDataset", "get_worker_info"]
