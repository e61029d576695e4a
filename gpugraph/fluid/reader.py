"""`DataLoader`: turns a dataset or a generator into tensors or feeds, ahead of their use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gpugraph.core.modes import state
from gpugraph.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpugraph.fluid.dataloader import BatchSampler, IterableDataset, _feeds
from gpugraph.fluid.dataloader._batches import default_collate_fn, single_place
from gpugraph.fluid.dataloader._generators import DygraphGeneratorLoader, GeneratorLoader
from gpugraph.fluid.dataloader._static import StaticGeneratorLoader
from gpugraph.fluid.dataloader.dataloader_iter import _Epoch
from gpugraph.fluid.dataset import DatasetLoader
from gpugraph.reader._threads import Reader

__all__ = ["DataLoader", "PyReader", "default_collate_fn"]


class DataLoader:
    """Batches of a dataset, read by a thread or by `num_workers` processes."""

    def __init__(
        self,
        dataset: Any,
        feed_list: Any = None,
        places: Any = None,
        return_list: bool = False,
        batch_sampler: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        use_shared_memory: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
    ) -> None:
        if not hasattr(dataset, "__getitem__"):
            raise ArgumentTypeError(
                f"DataLoader takes a Dataset, not a {type(dataset).__name__}; "
                "for a reader, use DataLoader.from_generator"
            )
        if num_workers < 0 or timeout < 0:
            raise ArgumentError(
                f"num_workers and timeout cannot be negative; they are {num_workers} and {timeout}"
            )
        if isinstance(dataset, IterableDataset):
            if shuffle or batch_sampler is not None:
                raise ArgumentError("an IterableDataset takes neither shuffle nor a batch_sampler")
            if batch_size < 1:
                raise ArgumentError(f"batch_size must be at least 1, not {batch_size}")
        elif batch_sampler is None:
            batch_sampler = BatchSampler(dataset, None, shuffle, batch_size, drop_last)
        elif batch_size != 1 or shuffle or drop_last:
            raise ArgumentError("give batch_size, shuffle and drop_last to the batch_sampler")
        #: What it feeds, if it is for a static graph.
        self._variables = _feeds.variables_of(feed_list or ()) if state.place is None else []
        if self._variables:
            self.places = _feeds.places_of(places)
        else:
            self.places = [] if (place := single_place(places)) is None else [place]
        self.dataset, self.batch_sampler, self.collate_fn = dataset, batch_sampler, collate_fn
        self.batch_size = getattr(batch_sampler, "batch_size", batch_size)
        self.drop_last = getattr(batch_sampler, "drop_last", drop_last)
        self.feed_list, self.return_list = feed_list, return_list
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.use_buffer_reader = use_buffer_reader
        self.use_shared_memory = use_shared_memory and num_workers > 0

    def __len__(self) -> int:
        if self.batch_sampler is None:
            raise ArgumentTypeError("a DataLoader over an IterableDataset has no length")
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[list[Any]]:
        return _Epoch(self)

    def __call__(self) -> Iterator[list[Any]]:
        return iter(self)

    @staticmethod
    def from_generator(
        feed_list: Any = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,
        drop_last: bool = True,
    ) -> GeneratorLoader:
        """A loader that reads `capacity` batches ahead from the reader that it is then given.

        `feed_list`, `iterable`, `return_list` and `drop_last` concern only static graphs.
        """
        if state.place is not None:
            return DygraphGeneratorLoader(capacity, use_double_buffer, use_multiprocess)
        loader = StaticGeneratorLoader(
            feed_list, capacity, use_double_buffer, iterable, return_list, drop_last
        )
        if not iterable:
            loader._append_read(loader._variables)
        return loader

    @staticmethod
    def from_dataset(dataset: Any, places: Any, drop_last: bool = True) -> DatasetLoader:
        """A loader of a `DatasetFactory`'s dataset, for a static graph."""
        if state.place is not None:
            raise UnsupportedError(
                "DataLoader.from_dataset feeds a static graph; use DataLoader(dataset) or "
                "DataLoader.from_generator"
            )
        return DatasetLoader(dataset, places, drop_last)


class PyReader:
    """The older name of `DataLoader.from_generator`, with `decorate_*` for its `set_*`."""

    def __init__(
        self,
        feed_list: Any = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
    ) -> None:
        self._loader = DataLoader.from_generator(
            feed_list, capacity, use_double_buffer, iterable, return_list
        )

    def decorate_sample_generator(
        self, sample_generator: Reader, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> None:
        """Read from a reader of single samples."""
        self._loader.set_sample_generator(sample_generator, batch_size, drop_last, places)

    def decorate_sample_list_generator(self, reader: Reader, places: Any = None) -> None:
        """Read from a reader of lists of samples."""
        self._loader.set_sample_list_generator(reader, places)

    def decorate_batch_generator(self, reader: Reader, places: Any = None) -> None:
        """Read from a reader of batches."""
        self._loader.set_batch_generator(reader, places)

    def __getattr__(self, name: str) -> Any:
        """`start`, `reset`, `next`, `iterable` and `queue` are the loader's."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __call__(self) -> PyReader:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __next__(self) -> Any:
        return next(self._loader)
