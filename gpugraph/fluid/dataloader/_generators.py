"""The loaders that read from a Python generator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpugraph.batch import batch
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

    def __init__(self, loader: GeneratorLoader) -> None:
        self._loader = loader
        loader._passes += 1

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)  # a new epoch, since Paddle's iterator is the loader itself

    def __next__(self) -> Any:
        return next(self._loader)

    next = __next__

    def __call__(self) -> GeneratorLoader:
        return self._loader

    def __del__(self) -> None:
        loader = self._loader
        loader._passes -= 1
        if not loader._passes and loader._running is not None:
            loader._abandoned = loader._running.close.alive
            loader._running.close()


def checked_reader(reader: Any) -> None:
    if not callable(reader):
        raise ArgumentTypeError(
            f"a reader is a function that returns an iterable, not a {type(reader).__name__}"
        )


class GeneratorLoader:
    """What `DataLoader.from_generator` returns. It runs one epoch at a time."""

    iterable = True

    def __init__(self, capacity: int | None, use_double_buffer: bool) -> None:
        if not capacity or capacity < 0:
            raise ArgumentError(
                f"capacity, the number of batches to read ahead, must be positive, not {capacity}"
            )
        self._capacity, self._pin = capacity, use_double_buffer
        #: It gives batches that are ready to be staged.
        self._reader: Reader | None = None
        self._running: Prefetcher | None = None
        self._passes = 0
        self._abandoned = False

    def _set_reader(self, reader: Reader, places: Any, of_samples: bool) -> None:
        raise NotImplementedError

    def _start(self) -> Prefetcher:
        raise NotImplementedError

    def __next__(self) -> Any:
        raise NotImplementedError

    def set_batch_generator(self, reader: Reader, places: Any = None) -> GeneratorLoader:
        """Read from a reader of batches: lists with one array for each field."""
        self._set_reader(reader, places, of_samples=False)
        return self

    def set_sample_list_generator(self, reader: Reader, places: Any = None) -> GeneratorLoader:
        """Read from a reader of lists of samples, such as `batch` makes."""
        self._set_reader(reader, places, of_samples=True)
        return self

    def set_sample_generator(
        self, reader: Reader, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> GeneratorLoader:
        """Read from a reader of single samples."""
        return self.set_sample_list_generator(batch(reader, batch_size, drop_last), places)

    def __call__(self) -> GeneratorLoader:
        return self

    def __iter__(self) -> Iterator[Any]:
        self._source()
        self._stop()
        return _Pass(self)

    def next(self) -> Any:
        return next(self)

    def start(self) -> None:
        """Not for dygraph mode."""
        raise UnsupportedError("start and reset feed a static graph; loop over the reader instead")

    def reset(self) -> None:
        """Not for dygraph mode."""
        self.start()

    def _stop(self) -> None:
        if self._running is not None:
            self._running.join()  # two epochs must not be inside the reader at once
        self._running, self._abandoned = None, False

    def _batches(self) -> Prefetcher:
        if self._abandoned:
            raise ArgumentError(
                "the loader's epoch stopped when its loop was left; to go on after a break, "
                "keep `batches = iter(loader)` and call next(batches)"
            )
        if self._running is None:
            self._running = self._start()
        return self._running

    def _source(self) -> Reader:
        if self._reader is None:
            raise ArgumentError(
                "the loader has nothing to read: call set_batch_generator, "
                "set_sample_list_generator or set_sample_generator first"
            )
        return self._reader


class DygraphGeneratorLoader(GeneratorLoader):
    """It gives lists of tensors."""

    def __init__(
        self, capacity: int | None, use_double_buffer: bool, use_multiprocess: bool
    ) -> None:
        super().__init__(capacity, use_double_buffer)
        self._fork = use_multiprocess
        self._place: Place | None = None

    def _set_reader(self, reader: Reader, places: Any, of_samples: bool) -> None:
        checked_reader(reader)
        self._place = _batches.single_place(places)
        self._reader = lambda: (
            _batches.as_arrays(_batches.columns(x) if of_samples else x) for x in reader()
        )

    def __next__(self) -> list[Tensor]:
        return _batches.upload(next(self._batches()), _batches.destination(self._place))

    def _start(self) -> Prefetcher:
        source, pin_for = self._source(), _batches.destination(self._place) if self._pin else None
        if not self._fork:
            return prefetch(source, pin_for, self._capacity)
        from gpugraph.reader._processes import Workers

        workers = Workers([lambda tasks: source()])
        return prefetch(workers.results, pin_for, self._capacity, release=workers.close)
