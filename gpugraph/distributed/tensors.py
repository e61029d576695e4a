"""Exchanges of tensors: MPI on the CPU and NCCL on a GPU, in flat buckets in a fixed order."""

from __future__ import annotations

import functools
import math
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.layout import DType, dense
from gpugraph.backends.peers import Exchange
from gpugraph.core.places import Place
from gpugraph.core.tensor import Parameter, Tensor, wrap
from gpugraph.distributed.job import Job

BUCKET_BYTES = 32 << 20
#: Each tensor starts at a multiple of this many bytes, so that the kernels take it as it lies.
_ALIGNMENT = 64
_used_elsewhere: list[weakref.ref[Parameter]] = []


@functools.cache
def _exchange(job: Job, place: Place) -> Exchange:
    return place._backend.exchange(job)


def _described(tensors: Sequence[Tensor]) -> str:
    return "\n".join(f"{x._dtype}{list(x._shape)} on {type(x._place).__name__}" for x in tensors)


def exchanged(job: Job, step: str, x: Tensor, call: Callable[[Exchange, Array], Array]) -> Tensor:
    job.agree(step, _described([x]))
    return wrap(call(_exchange(job, x._place), x._data), x._place)


def _room(x: Tensor) -> int:
    return -(-math.prod(x._shape) * x._dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    groups: dict[tuple[Place, DType], list[int]] = defaultdict(list)
    for i, x in enumerate(tensors):
        groups[x._place, x._dtype].append(i)
    for members in groups.values():
        bucket, size = [], 0
        for i in members:
            bucket.append(i)
            size += _room(tensors[i])
            if size >= BUCKET_BYTES or i == members[-1]:
                yield bucket
                bucket, size = [], 0


def _in_buckets(
    job: Job, tensors: Sequence[Tensor], call: Callable[[Exchange, Array], Array]
) -> list[Array]:
    results: list[Array] = [None] * len(tensors)
    for bucket in _buckets(tensors):
        members = [tensors[i] for i in bucket]
        place, dtype = members[0]._place, members[0]._dtype
        backend = place._backend
        *starts, size = np.cumsum([0, *map(_room, members)]).tolist()
        # In C order, since ranks with other batch sizes may have chosen other layouts.
        slots = [
            dense(x._shape, dtype)._replace(offset=start)
            for x, start in zip(members, starts, strict=True)
        ]
        flat = backend.full((size // dtype.itemsize,), 0, dtype)
        for x, slot in zip(members, slots, strict=True):
            backend.copy(x._data, out=backend.view(flat, slot))
        flat = call(_exchange(job, place), flat)
        for i, slot in zip(bucket, slots, strict=True):
            results[i] = backend.view(flat, slot)
    return results


def broadcast_weights(job: Job, parameters: Sequence[Parameter]) -> None:
    """Give every rank the values that rank 0 has."""
    job.agree("the model's parameters", _described(parameters))
    arrays = _in_buckets(job, parameters, lambda exchange, x: exchange.broadcast(x, 0))
    for parameter, array in zip(parameters, arrays, strict=True):
        # A view would keep its whole bucket alive.
        parameter._assign(parameter._place._backend.copy(array))


def sum_gradients(job: Job, parameters: Sequence[Parameter]) -> None:
    """A parameter that only some ranks have used counts as zero on the others."""
    # A cleared gradient is not a Tensor. If it is cleared everywhere, so is its sum.
    held = [getattr(parameter._any_node(), "grad", None) for parameter in parameters]
    grads = [g if isinstance(g, Tensor) else None for g in held]
    used = np.array([g is not None for g in grads], np.int32)
    notes = job.agree("apply_collective_grads", _described(parameters), zlib.crc32(used.tobytes()))
    if len(set(notes)) > 1:
        used = job.all_reduce(used, "max")
    chosen = [(p, g) for p, g, wanted in zip(parameters, grads, used, strict=True) if wanted]
    _used_elsewhere[:] = [weakref.ref(p) for p, g in chosen if g is None]
    shares = [
        wrap(p._place._backend.full(p._shape, 0, p._dtype), p._place) if g is None else g
        for p, g in chosen
    ]
    sums = _in_buckets(job, shares, lambda exchange, x: exchange.all_reduce(x, "sum"))
    for (parameter, _), total in zip(chosen, sums, strict=True):
        if (node := parameter._any_node()) is not None:
            node.grad = wrap(total, parameter._place)


def take_used_elsewhere() -> list[Parameter]:
    """The parameters that only other ranks' losses reached, before the last sum of gradients."""
    found = [parameter for each in _used_elsewhere if (parameter := each()) is not None]
    _used_elsewhere.clear()
    return found
