"""The loaders that read from a Python generator."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

from gpugraph.batch import batch
from gpugraph.core.modes import current_place
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpugraph.fluid.dataloader import _batches
from gpugraph.reader._threads import Prefetcher, Reader


def prefetch(source: Reader, pin_for: Place | None, capacity: int, **options: Any) -> Prefetcher:
    """Read batches of arrays ahead, and stage them for a place if one is given."""

    def staged() -> Iterator[_batches.Batch]:
        for arrays in source():
            yield arrays if pin_for is None else _batches.staged(arrays, pin_for)

    return Prefetcher([staged], capacity, **options)


class _Pass:
    """What `iter(loader)` gives. Dropping it, as `break` does, stops the reading."""

    def __init__(self, loader: DygraphGeneratorLoader) -> None:
        self._loader = loader
        loader._passes += 1

    def __iter__(self) -> Iterator[list[Tensor]]:
        return iter(self._loader)  # a new epoch, since Paddle's iterator is the loader itself

    def __next__(self) -> list[Tensor]:
        return next(self._loader)

    next = __next__

    def __call__(self) -> DygraphGeneratorLoader:
        return self._loader

    def __del__(self) -> None:
        loader = self._loader
        loader._passes -= 1
        if not loader._passes and loader._running is not None:
            loader._abandoned = loader._running.close.alive
            loader._running.close()


class DygraphGeneratorLoader:
    """What `DataLoader.from_generator` returns. It runs one epoch at a time."""

    iterable = True

    def __init__(
        self,
        feed_list: Any = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = True,
        use_multiprocess: bool = False,
    ) -> None:
        current_place("DataLoader.from_generator")
        if not capacity or capacity < 0:
            raise ArgumentError(
                f"capacity, the number of batches to read ahead, must be positive, not {capacity}"
            )
        self._capacity, self._pin, self._fork = capacity, use_double_buffer, use_multiprocess
        self._reader: Reader | None = None
        self._place: Place | None = None
        self._running: Prefetcher | None = None
        self._passes = 0
        self._abandoned = False

    def set_batch_generator(self, reader: Reader, places: Any = None) -> DygraphGeneratorLoader:
        """Read from a reader of batches: lists with one array for each field."""
        if not callable(reader):
            raise ArgumentTypeError(
                f"a reader is a function that returns an iterable, not a {type(reader).__name__}"
            )
        self._reader, self._place = reader, _batches.single_place(places)
        return self

    def set_sample_list_generator(
        self, reader: Reader, places: Any = None
    ) -> DygraphGeneratorLoader:
        """Read from a reader of lists of samples, such as `batch` makes."""
        self.set_batch_generator(reader, places)
        self._reader = lambda: (_batches.columns(samples) for samples in reader())
        return self

    def set_sample_generator(
        self, reader: Reader, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> DygraphGeneratorLoader:
        """Read from a reader of single samples."""
        return self.set_sample_list_generator(batch(reader, batch_size, drop_last), places)

    def __call__(self) -> DygraphGeneratorLoader:
        return self

    def __iter__(self) -> Iterator[list[Tensor]]:
        self._source()
        if self._running is not None:
            self._running.join()  # two epochs must not be inside the reader at once
        self._running, self._abandoned = None, False
        return _Pass(self)

    def __next__(self) -> list[Tensor]:
        place = _batches.destination(self._place)
        if self._abandoned:
            raise ArgumentError(
                "the loader's epoch stopped when its loop was left; to go on after a break, "
                "keep `batches = iter(loader)` and call next(batches)"
            )
        if self._running is None:
            self._running = self._start(place if self._pin else None)
        return _batches.upload(next(self._running), place)

    next = __next__

    def _source(self) -> Reader:
        if self._reader is None:
            raise ArgumentError(
                "the loader has nothing to read: call set_batch_generator, "
                "set_sample_list_generator or set_sample_generator first"
            )
        return partial(_arrays, self._reader)

    def _start(self, pin_for: Place | None) -> Prefetcher:
        source = self._source()
        if not self._fork:
            return prefetch(source, pin_for, self._capacity)
        from gpugraph.reader._processes import Workers

        workers = Workers([lambda tasks: source()])
        return prefetch(workers.results, pin_for, self._capacity, release=workers.close)


def _arrays(reader: Reader) -> Iterable[_batches.Batch]:
    for fields in reader():
        yield _batches.as_arrays(fields)


class PyReader(DygraphGeneratorLoader):
    """The older name of `DataLoader.from_generator`, with `decorate_*` for its `set_*`."""

    def __init__(
        self,
        feed_list: Any = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
    ) -> None:
        current_place("PyReader")
        super().__init__(feed_list, capacity, use_double_buffer, iterable, return_list)

    def decorate_sample_generator(
        self, sample_generator: Reader, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> None:
        """Read from a reader of single samples."""
        self.set_sample_generator(sample_generator, batch_size, drop_last, places)

    def decorate_sample_list_generator(self, reader: Reader, places: Any = None) -> None:
        """Read from a reader of lists of samples."""
        self.set_sample_list_generator(reader, places)

    def decorate_batch_generator(self, reader: Reader, places: Any = None) -> None:
        """Read from a reader of batches."""
        self.set_batch_generator(reader, places)

    def start(self) -> NoReturn:
        """Not for dygraph mode."""
        raise UnsupportedError("start and reset feed a static graph; loop over the reader instead")

    reset = start
