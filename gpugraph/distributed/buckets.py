"""Tensors travel in flat buckets, in an order that follows from their shapes alone."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import accumulate, islice
from typing import TypeVar, cast

from gpugraph.backends.base import Array, Backend
from gpugraph.backends.cpu.reference import NumpyBackend
from gpugraph.backends.layout import DType, byte_size, dense
from gpugraph.backends.peers import NO_RESULT, Exchange, SideExchange, Staged, Step
from gpugraph.core.places import CUDAPlace, Place
from gpugraph.core.tensor import Tensor
from gpugraph.distributed.job import Job
from gpugraph.graph.recorder import RecordingPlace
from gpugraph.primitives.declare import Spec

#: On the CPU a bucket is summed while it is still in the cache. NCCL does best with few calls.
CPU_BUCKET_BYTES, GPU_BUCKET_BYTES = 4 << 20, 32 << 20
#: Each tensor starts at a multiple of this many bytes, so that the kernels take it as it lies.
_ALIGNMENT = 64

T = TypeVar("T", bound=Tensor)
#: What to do with a flat bucket. It may overwrite that.
Call = Callable[[Exchange, Array], Array]
Arrays = Sequence[Array | None]


@functools.cache
def exchange_of(job: Job, backend: Backend) -> Exchange:
    return backend.exchange(job)


def is_gpu(place: Place) -> bool:
    """A plan for a GPU must have the buckets of a rank that runs there without one."""
    if isinstance(place, RecordingPlace):
        return not isinstance(place.recorder._real, NumpyBackend)
    return isinstance(place, CUDAPlace)


def _room(x: Spec) -> int:
    return -(-byte_size(x.shape, x.dtype) // _ALIGNMENT) * _ALIGNMENT


def in_buckets(tensors: Sequence[T]) -> Iterator[list[T]]:
    """From the last to the first, which is how a model's gradients become known."""
    groups: dict[tuple[Place, DType], list[T]] = defaultdict(list)
    for x in reversed(tensors):
        groups[x._place, x._dtype].append(x)
    for (place, _), members in groups.items():
        full = GPU_BUCKET_BYTES if is_gpu(place) else CPU_BUCKET_BYTES
        bucket, size = [], 0
        for x in members:
            bucket.append(x)
            size += _room(x._data)
            if size >= full or x is members[-1]:
                yield bucket
                bucket, size = [], 0


def specs_of(bucket: Sequence[Tensor]) -> list[Spec]:
    return [Spec(x._shape, x._dtype) for x in bucket]


def exchange_flat(
    job: Job, specs: Sequence[Spec], call: Call, backend: Backend, arrays: Arrays
) -> list[Array]:
    """What `call` makes of the arrays, with zeros for None."""
    dtype = specs[0].dtype
    *starts, size = accumulate(map(_room, specs), initial=0)
    # In C order, since ranks with other batch sizes may have chosen other layouts.
    slots = [dense(*spec)._replace(offset=at) for spec, at in zip(specs, starts, strict=True)]
    flat = backend.empty((size // dtype.itemsize,), dtype)
    for array, slot in zip(arrays, slots, strict=True):
        if array is None:
            backend.fill(0, out=backend.view(flat, slot))
        else:
            backend.copy(array, out=backend.view(flat, slot))
    flat = call(exchange_of(job, backend), flat)
    return [backend.view(flat, slot) for slot in slots]


def summed(exchange: Exchange, flat: Array) -> Array:
    if not isinstance(exchange, Job):
        return exchange.all_reduce(flat, "sum")
    exchange.reduce_in_place(flat, "sum")
    return flat


def start_sums(job: Job, specs: Sequence[Spec], backend: Backend, arrays: Arrays) -> list[Array]:
    """Arrays on a GPU that will hold the sums after `await_sums`."""
    return exchange_flat(
        job, specs, lambda side, flat: cast(SideExchange, side).start_sum(flat), backend, arrays
    )


def await_sums(job: Job, backend: Backend, _: Arrays = ()) -> list[Array]:
    cast(SideExchange, exchange_of(job, backend)).join()
    return []


class Buckets:
    """The step that exchanges several buckets, inside the block that keeps the ranks together."""

    def __init__(
        self,
        job: Job,
        together: Callable[[], AbstractContextManager[object]],
        specs: Sequence[Sequence[Spec]],
        call: Call,
    ) -> None:
        self._job, self._together, self._specs, self._call = job, together, specs, call

    def _exchanged(self, first: int, backend: Backend, arrays: Arrays) -> list[Array]:
        given, found = iter(arrays), []
        for specs in self._specs[first:]:
            bucket = [*islice(given, len(specs))]
            found += exchange_flat(self._job, specs, self._call, backend, bucket)
        return found

    def __call__(self, backend: Backend, arrays: Arrays) -> list[Array]:
        with self._together():
            return self._exchanged(0, backend, arrays)


class StagedSums(Buckets, Staged):
    """Sums on a GPU. However it is staged, the other ranks see the same calls in the same order."""

    _block: ExitStack
    _started: list[Array]

    @property
    def counts(self) -> list[int]:
        return [len(specs) for specs in self._specs]

    def stage(self, index: int) -> Step:
        return partial(self._start, index)

    def rest(self, first: int) -> Step:
        return partial(self._finish, first)

    def _start(self, index: int, backend: Backend, arrays: Arrays) -> list[Array]:
        if index == 0:  # a run that fails from here on leaves the exchange unfinished
            self._block, self._started = ExitStack(), []
            self._block.enter_context(self._together())
        self._started += start_sums(self._job, self._specs[index], backend, arrays)
        return [backend.empty(*NO_RESULT)]

    def _finish(self, first: int, backend: Backend, arrays: Arrays) -> list[Array]:
        with self._block:
            await_sums(self._job, backend)
            started, self._started = self._started, []
            return started + self._exchanged(first, backend, arrays)
