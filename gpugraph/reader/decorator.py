"""Functions that make readers out of readers."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from gpugraph.errors import ArgumentError, ArgumentTypeError, WorkerError
from gpugraph.reader._threads import Prefetcher, Reader

__all__ = [
    "ComposeNotAligned",
    "buffered",
    "cache",
    "chain",
    "compose",
    "firstn",
    "map_readers",
    "multiprocess_reader",
    "shuffle",
    "xmap_readers",
]

_MISSING = object()


class ComposeNotAligned(ArgumentError):
    """The readers given to `compose` have different lengths."""


def cache(reader: Reader) -> Reader:
    """Read everything now, and serve it from memory."""
    samples = tuple(reader())

    def cached() -> Iterator[Any]:
        yield from samples

    return cached


def map_readers(func: Callable[..., Any], *readers: Reader) -> Reader:
    """Apply `func` to one sample of each reader at a time."""

    def mapped() -> Iterator[Any]:
        yield from map(func, *(reader() for reader in readers))

    return mapped


def shuffle(reader: Reader, buf_size: int) -> Reader:
    """Shuffle each run of `buf_size` samples, with Python's `random`."""

    def shuffled() -> Iterator[Any]:
        held = []
        for sample in reader():
            held.append(sample)
            if len(held) >= buf_size:
                random.shuffle(held)
                yield from held
                held = []
        random.shuffle(held)
        yield from held

    return shuffled


def chain(*readers: Reader) -> Reader:
    """One reader after another."""

    def chained() -> Iterator[Any]:
        yield from itertools.chain(*(reader() for reader in readers))

    return chained


def compose(*readers: Reader, check_alignment: bool = True) -> Reader:
    """One sample of each reader at a time, joined into a flat tuple."""

    def composed() -> Iterator[tuple[Any, ...]]:
        for row in itertools.zip_longest(*(reader() for reader in readers), fillvalue=_MISSING):
            if any(part is _MISSING for part in row):
                if check_alignment:
                    raise ComposeNotAligned("the readers given to compose differ in length")
                return
            yield tuple(x for part in row for x in (part if isinstance(part, tuple) else [part]))

    return composed


def firstn(reader: Reader, n: int) -> Reader:
    """The first `n` samples; all of them if `n` is negative."""

    def first() -> Iterator[Any]:
        for position, sample in enumerate(reader()):
            if position == n:
                return
            yield sample

    return first


def buffered(reader: Reader, size: int) -> Reader:
    """Read up to `size` samples ahead, in a thread."""

    def ahead() -> Iterator[Any]:
        samples = reader()
        with closing(Prefetcher([lambda: samples], size)) as prefetched:
            yield from prefetched

    return ahead


def xmap_readers(
    mapper: Callable[[Any], Any],
    reader: Reader,
    process_num: int,
    buffer_size: int,
    order: bool = False,
) -> Reader:
    """Apply `mapper` in `process_num` threads. The samples keep their order only with `order`."""
    if process_num < 1:
        raise ArgumentError(f"xmap_readers needs a process_num of at least 1, not {process_num}")

    def mapped() -> Iterator[Any]:
        samples = Prefetcher([lambda: enumerate(reader())], buffer_size)

        def work() -> Iterator[Any]:
            for position, sample in samples:
                yield (position, mapper(sample)) if order else mapper(sample)

        with closing(Prefetcher([work] * process_num, buffer_size, order, samples.close)) as done:
            yield from done

    return mapped


def _read_in_worker(reader: Reader, as_json: bool, tasks: object) -> Iterator[Any]:
    for sample in reader():
        if sample is None:
            raise ArgumentError("a reader of multiprocess_reader yielded None")
        try:
            sent = json.loads(json.dumps(sample)) if as_json else sample
        except TypeError:
            sent = sample
        yield sent


def multiprocess_reader(
    readers: Sequence[Reader], use_pipe: bool = True, queue_size: int = 1000
) -> Reader:
    """Run each reader in a process of its own.

    With `use_pipe` they take turns, and plain samples arrive as from JSON, with lists for tuples.
    Without it, samples arrive unchanged as soon as they are ready.
    """
    if not isinstance(readers, list | tuple) or not readers:
        raise ArgumentTypeError("multiprocess_reader takes a list of at least one reader")

    def merged() -> Iterator[Any]:
        from gpugraph.reader._processes import Workers

        workers = Workers([partial(_read_in_worker, reader, use_pipe) for reader in readers])
        source = partial(workers.results, in_turn=use_pipe)
        with closing(Prefetcher([source], queue_size, release=workers.close)) as samples:
            try:
                yield from samples
            except WorkerError:
                raise
            except Exception as error:  # a ValueError in Paddle, whatever the reader raised
                raise WorkerError(f"a reader of multiprocess_reader raised {error!r}") from error

    return merged
