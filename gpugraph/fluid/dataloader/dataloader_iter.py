"""One epoch of a DataLoader over a dataset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from gpugraph.batch import batch
from gpugraph.fluid.dataloader import _batches, _feeds
from gpugraph.fluid.dataloader import dataset as datasets
from gpugraph.fluid.dataloader._batches import default_collate_fn
from gpugraph.fluid.dataloader._generators import prefetch

__all__ = ["default_collate_fn"]

#: How many batches each worker, or the one thread, may be ahead.
_AHEAD = 2


def _collated(loader: Any, index_lists: Iterable[Any]) -> Iterator[_batches.Batch]:
    dataset, collate = loader.dataset, loader.collate_fn
    if loader.batch_sampler is None:
        groups = batch(lambda: dataset, loader.batch_size, loader.drop_last)()
    else:
        groups = ([dataset[i] for i in indices] for indices in index_lists)
    for samples in groups:
        if collate is None or collate is default_collate_fn:
            yield default_collate_fn(samples)
        else:
            yield _batches.as_arrays(collate(samples))


def _work(loader: Any, number: int, index_lists: Iterable[Any]) -> Iterator[_batches.Batch]:
    datasets._worker = datasets._WorkerInfo(number, loader.num_workers, loader.dataset)
    if loader.worker_init_fn is not None:
        loader.worker_init_fn(number)
    return _collated(loader, index_lists)


class _Epoch:
    """Batch i comes from worker i % num_workers, so a seeded run repeats."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._place = loader.places[0] if loader.places else None
        pin_for = _batches.destination(self._place) if loader.use_buffer_reader else None
        sampler = loader.batch_sampler
        index_lists = iter(() if sampler is None else sampler)
        self._unsent: Iterator[Any] | None = None
        if not loader.num_workers:
            self._batches = prefetch(partial(_collated, loader, index_lists), pin_for, _AHEAD)
            return
        from gpugraph.reader._processes import Workers

        jobs = [partial(_work, loader, number) for number in range(loader.num_workers)]
        workers = self._workers = Workers(jobs, loader.use_shared_memory)
        results, ahead = partial(workers.results, patience=loader.timeout), _AHEAD * len(jobs)
        self._batches = prefetch(results, pin_for, ahead, release=workers.close)
        # The sampler runs in this thread, so its draws keep their place among the script's.
        self._unsent = index_lists
        for _ in range(ahead):
            self._request()

    def _request(self) -> None:
        if self._unsent is None:
            return
        try:
            indices = next(self._unsent, None)
            if indices is None:
                self._unsent = None
                self._workers.finish()
            else:
                self._workers.submit(indices)
        except BaseException:
            self._batches.close()
            raise

    def __iter__(self) -> _Epoch:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def _arrays(self) -> _batches.Batch:
        arrays: _batches.Batch = next(self._batches)
        self._request()
        return arrays

    def __next__(self) -> list[Any]:
        loader = self._loader
        if not (variables := loader._variables):
            return _batches.upload(self._arrays(), _batches.destination(self._place))
        batches = (_feeds.without_lod(variables, x) for x in iter(self._arrays, None))
        return _feeds.next_feeds(batches, variables, loader.places, loader.return_list)

    next = __next__
