"""The loader that feeds a static graph from a generator: in a loop, or by a `read` operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from gpugraph.core.places import Place
from gpugraph.errors import ArgumentError, EOFException
from gpugraph.fluid.dataloader import _feeds
from gpugraph.fluid.dataloader._generators import GeneratorLoader, checked_reader
from gpugraph.reader._threads import Prefetcher, Reader
from gpugraph.static.operator import Operator, Source
from gpugraph.static.program import current_block
from gpugraph.static.variable import Variable


class _Queue:
    """What programs log of a loader's progress."""

    def __init__(self, loader: StaticGeneratorLoader) -> None:
        self._loader = loader

    def size(self) -> int:
        return 0 if self._loader._running is None else self._loader._running.waiting()

    def capacity(self) -> int:
        return self._loader._capacity


class _Read(Source):
    def __init__(self, loader: StaticGeneratorLoader) -> None:
        self._loader = loader

    def take(self, op: Operator, place: Place) -> Sequence[Any]:
        loader = self._loader
        if loader._running is None:
            raise ArgumentError(
                f"the reader of {op.output_arg_names} is not running; call its start() before "
                "each epoch, or make it with iterable=True and feed its batches"
            )
        loader._places[:] = [place]
        if (batch := next(loader._running, None)) is None:
            raise EOFException("the reader has no more batches; call its reset() and start()")
        return batch.tensors(place)  # type: ignore[no-any-return]


class StaticGeneratorLoader(GeneratorLoader):
    """What `DataLoader.from_generator` returns outside a guard."""

    def __init__(
        self,
        feed_list: Any,
        capacity: int | None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        drop_last: bool = True,
    ) -> None:
        if not feed_list:
            raise ArgumentError(
                "a loader for a static graph needs feed_list; for dygraph mode, make it inside "
                "`with guard():`"
            )
        super().__init__(capacity, use_double_buffer)
        self._variables = _feeds.variables_of(feed_list)
        self.iterable, self._return_list, self._drop_last = iterable, return_list, drop_last
        self._places: list[Place] = []

    def _append_read(self, outputs: Sequence[Variable]) -> None:
        block = current_block()
        names = {"Out": [block.own(var).name for var in outputs]}
        block.add(Operator(block, "read", {}, names, {"drop_last": self._drop_last}, _Read(self)))

    @property
    def queue(self) -> _Queue:
        return _Queue(self)

    def _set_reader(self, reader: Reader, places: Any, of_samples: bool) -> None:
        checked_reader(reader)
        if self.iterable:
            self._places = _feeds.places_of(places)
        variables, convert = self._variables, _feeds.from_samples
        if not of_samples:
            convert = _feeds.from_fields  # type: ignore[assignment]
        self._reader = lambda: (convert(variables, x) for x in reader())

    def _start(self) -> Prefetcher:
        # A `read` operator tells its place only once it runs.
        source, places = self._source(), self._places if self._pin else []
        return Prefetcher(
            [lambda: (batch.staged(places[0]) if places else batch for batch in source())],
            self._capacity,
        )

    def __iter__(self) -> Iterator[Any]:
        self._check_style("a loop", iterable=True)
        return super().__iter__()

    def __next__(self) -> list[Any]:
        self._check_style("next", iterable=True)
        options = self._return_list, self._drop_last
        return _feeds.next_feeds(self._batches(), self._variables, self._places, *options)

    def start(self) -> None:
        """Begin an epoch. Each run of the program then takes a batch."""
        self._check_style("start", iterable=False)
        self._stop()
        self._running = self._start()

    def reset(self) -> None:
        """End the epoch, and its thread."""
        self._check_style("reset", iterable=False)
        self._stop()

    def _check_style(self, what: str, iterable: bool) -> None:
        if bool(self.iterable) != iterable:
            advice = "loop over it" if self.iterable else "call start(), and run without a feed"
            raise ArgumentError(f"{what} needs a loader with iterable={iterable}; {advice}")
