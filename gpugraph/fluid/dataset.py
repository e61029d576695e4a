"""Datasets of MultiSlot text files, for `train_from_dataset` and `DataLoader.from_dataset`."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from gpugraph.errors import ArgumentError, DTypeError, MissingFileError, UnsupportedError
from gpugraph.fluid import _namespace
from gpugraph.fluid.dataloader import _feeds, _multi_slot
from gpugraph.fluid.dataloader._multi_slot import Samples, count_of, joined
from gpugraph.reader._threads import Prefetcher
from gpugraph.static.variable import Variable

__all__ = ["DatasetFactory", "InMemoryDataset", "QueueDataset"]
__getattr__ = _namespace.explain_missing(__name__)

#: How many chunks of each file, and how many batches, may wait.
_CHUNKS_AHEAD, _BATCHES_AHEAD = 32, 8


class DatasetBase:
    """Samples come in the order of the files, however many threads read them."""

    def __init__(self) -> None:
        self.filelist: list[str] = []
        self.thread_num = 1
        self._command, self._batch_size = "cat", 32
        self._variables: list[Variable] = []

    def set_filelist(self, filelist: Iterable[Any]) -> None:
        if isinstance(filelist, str):
            raise ArgumentError(f"set_filelist takes a list of paths, got {filelist!r}")
        self.filelist = list(map(os.fspath, filelist))

    def set_pipe_command(self, pipe_command: str) -> None:
        """A shell command that reads a file from its input, and prints MultiSlot text."""
        self._command = pipe_command

    def set_batch_size(self, batch_size: int) -> None:
        if batch_size < 1:
            raise ArgumentError(f"batch_size must be at least 1, not {batch_size}")
        self._batch_size = int(batch_size)

    def set_thread(self, thread_num: int) -> None:
        """How many files are read at once."""
        self.thread_num = thread_num

    def set_use_var(self, var_list: Iterable[Variable]) -> None:
        """Add a slot for each variable, in the order of the text."""
        for var in (variables := _feeds.variables_of(var_list)):
            if var._dtype not in (np.float32, np.int64):
                raise DTypeError(f"the slot {var.name!r} is {var._dtype}, not float32 or int64")
        self._variables += variables

    def set_hdfs_config(self, fs_name: str, fs_ugi: str) -> None:
        """Local files need none, and no others can be read."""

    def _read(self, threads: int = 0) -> Iterator[Samples]:
        if not self._variables:
            raise ArgumentError("the dataset has no slots; call set_use_var first")
        if missing := [path for path in self.filelist if not os.path.exists(path)]:
            raise MissingFileError(f"the dataset's file {missing[0]} is not on this machine")
        ahead: deque[Prefetcher] = deque()
        try:
            for path in self.filelist:
                source = partial(_multi_slot.read, path, self._command, self._variables)
                ahead.append(Prefetcher([source], _CHUNKS_AHEAD))
                if len(ahead) >= (threads or self.thread_num):
                    yield from ahead[0]
                    ahead.popleft()
            for chunks in ahead:
                yield from chunks
        finally:
            for chunks in ahead:
                chunks.close()

    def _samples(self, threads: int) -> Iterable[Samples]:
        return self._read(threads)

    def _batches(self, threads: int = 0, drop_last: bool = False) -> Prefetcher:
        def batches() -> Iterator[_feeds.LodBatch]:
            size, rest = self._batch_size, list[Samples]()
            for chunk in self._samples(threads):
                rest.append(chunk)
                if (count := sum(map(count_of, rest))) < size:
                    continue
                samples = joined(rest) if rest[1:] else chunk
                for at in range(0, whole := count - count % size, size):
                    part = [slot.part(at, at + size) for slot in samples]
                    yield _multi_slot.as_batch(part, self._variables)
                rest = [[slot.part(whole, count) for slot in samples]] * (whole < count)
            if rest and not drop_last:
                yield _multi_slot.as_batch(joined(rest), self._variables)

        return Prefetcher([batches], _BATCHES_AHEAD)


class QueueDataset(DatasetBase):
    """Reads its files anew in each epoch."""

    def local_shuffle(self) -> NoReturn:
        raise UnsupportedError("a QueueDataset cannot be shuffled; use an InMemoryDataset")

    def global_shuffle(self, fleet: Any = None) -> NoReturn:
        self.local_shuffle()


class InMemoryDataset(DatasetBase):
    """Holds its samples, so that they can be shuffled. As in Paddle, slots with LoD lose zeros."""

    def __init__(self) -> None:
        super().__init__()
        self._held: Samples | None = None

    def load_into_memory(self) -> None:
        """Add the samples of the files to those that it holds."""
        chunks = [
            [
                x.without_zeros() if var.lod_level else x
                for x, var in zip(chunk, self._variables, strict=True)
            ]
            for chunk in self._read()
        ]
        self._held = joined([self._held, *chunks] if self._held else chunks)

    def preload_into_memory(self, thread_num: int | None = None) -> None:
        self.load_into_memory()

    def wait_preload_done(self) -> None:
        """`preload_into_memory` has already waited."""

    def set_queue_num(self, queue_num: int) -> None:
        """The samples are in one queue, whatever this says."""

    def release_memory(self) -> None:
        self._held = None

    def _loaded(self) -> Samples:
        if self._held is None:
            raise ArgumentError("the dataset holds nothing; call load_into_memory first")
        return self._held

    def _samples(self, threads: int) -> Iterable[Samples]:
        return [held] if (held := self._loaded()) else []

    def local_shuffle(self) -> None:
        """By NumPy's global random stream."""
        order = np.random.permutation(count_of(held := self._loaded()))
        self._held = [slot.reordered(order) for slot in held]

    def global_shuffle(self, fleet: Any = None, thread_num: int = 12) -> None:
        if fleet is not None and fleet.worker_num() > 1:
            raise UnsupportedError(
                "global_shuffle among several workers needs parameter servers; use local_shuffle"
            )
        self.local_shuffle()

    def get_memory_data_size(self, fleet: Any = None) -> int:
        """How many samples it holds or, given the fleet, all the workers do."""
        count = count_of(self._held or [])
        return count if fleet is None else sum(fleet._role_maker.all_gather(count))

    get_shuffle_data_size = get_memory_data_size


class DatasetFactory:
    def create_dataset(self, datafeed_class: str = "QueueDataset") -> Any:
        kinds = {"QueueDataset": QueueDataset, "InMemoryDataset": InMemoryDataset}
        if datafeed_class not in kinds:
            raise ArgumentError(
                f"create_dataset takes one of {list(kinds)}, not {datafeed_class!r}"
            )
        return kinds[datafeed_class]()


class DatasetLoader:
    """What `DataLoader.from_dataset` returns. A loop gives a feed for each place."""

    def __init__(self, dataset: DatasetBase, places: Any, drop_last: bool) -> None:
        self._dataset, self._places = checked(dataset), _feeds.places_of(places)
        self._drop_last, self._running = drop_last, iter(list[_feeds.LodBatch]())

    def __call__(self) -> DatasetLoader:
        return self

    def __iter__(self) -> DatasetLoader:
        self._running = self._dataset._batches(drop_last=self._drop_last)
        return self

    def __next__(self) -> list[Any]:
        variables = self._dataset._variables
        return _feeds.next_feeds(self._running, variables, self._places, False, self._drop_last)

    next = __next__


def checked(dataset: Any) -> DatasetBase:
    if not isinstance(dataset, DatasetBase):
        raise ArgumentError(
            f"dataset must come from a DatasetFactory, got {type(dataset).__name__}"
        )
    return dataset
