"""Exchanges of tensors: MPI on the CPU and NCCL on a GPU, in flat buckets in a fixed order."""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.layout import DType, byte_size, dense
from gpugraph.backends.peers import Exchange
from gpugraph.core.modes import switched
from gpugraph.core.places import CUDAPlace, Place
from gpugraph.core.tape import LOST, lost_gradient
from gpugraph.core.tensor import Parameter, Tensor, wrap
from gpugraph.distributed.job import Job
from gpugraph.ops import sparse_gradients

#: On the CPU a bucket is summed while it is still in the cache. NCCL does best with few calls.
CPU_BUCKET_BYTES, GPU_BUCKET_BYTES = 4 << 20, 32 << 20
#: Each tensor starts at a multiple of this many bytes, so that the kernels take it as it lies.
_ALIGNMENT = 64
#: What a rank has to add for a parameter. The greatest among the ranks describes the sum.
_NOTHING, _ROWS, _DENSE = range(3)

# Each by the `id` of its values.
_broadcast: WeakValueDictionary[int, Parameter] = WeakValueDictionary()
_used_elsewhere: WeakValueDictionary[int, Parameter] = WeakValueDictionary()
_sums: WeakValueDictionary[int, Array] = WeakValueDictionary()


@functools.cache
def _exchange(job: Job, place: Place) -> Exchange:
    return place._backend.exchange(job)


def _described(tensors: Sequence[Tensor]) -> str:
    return "\n".join(f"{x._dtype}{list(x._shape)} on {type(x._place).__name__}" for x in tensors)


def exchanged(job: Job, step: str, x: Tensor, call: Callable[[Exchange, Array], Array]) -> Tensor:
    with job.together(step, _described([x])):
        return wrap(call(_exchange(job, x._place), x._data), x._place)


def _room(x: Tensor) -> int:
    return -(-byte_size(x._shape, x._dtype) // _ALIGNMENT) * _ALIGNMENT


def _buckets(parameters: Sequence[Parameter]) -> Iterator[list[Parameter]]:
    groups: dict[tuple[Place, DType], list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        groups[parameter._place, parameter._dtype].append(parameter)
    for (place, _), members in groups.items():
        full = GPU_BUCKET_BYTES if isinstance(place, CUDAPlace) else CPU_BUCKET_BYTES
        bucket, size = [], 0
        for parameter in members:
            bucket.append(parameter)
            size += _room(parameter)
            if size >= full or parameter is members[-1]:
                yield bucket
                bucket, size = [], 0


def _in_buckets(
    job: Job,
    parameters: Sequence[Parameter],
    array_of: Callable[[Parameter], Array | None],
    call: Callable[[Exchange, Array], Array],
) -> Iterator[tuple[Parameter, Array]]:
    """Each parameter with what `call` makes of its array, or of zeros. `call` may overwrite."""
    for bucket in _buckets(parameters):
        place, dtype = bucket[0]._place, bucket[0]._dtype
        backend = place._backend
        *starts, size = accumulate(map(_room, bucket), initial=0)
        # In C order, since ranks with other batch sizes may have chosen other layouts.
        slots = [
            (parameter, dense(parameter._shape, dtype)._replace(offset=start))
            for parameter, start in zip(bucket, starts, strict=True)
        ]
        flat = backend.empty((size // dtype.itemsize,), dtype)
        for parameter, slot in slots:
            if (array := array_of(parameter)) is None:
                backend.fill(0, out=backend.view(flat, slot))
            else:
                backend.copy(array, out=backend.view(flat, slot))
        flat = call(_exchange(job, place), flat)
        for parameter, slot in slots:
            yield parameter, backend.view(flat, slot)


def _of_first(exchange: Exchange, flat: Array) -> Array:
    return exchange.broadcast(flat, 0)


def broadcast_weights(job: Job, parameters: Sequence[Parameter]) -> None:
    """Give every rank the values that rank 0 has."""
    with job.together("the model's parameters", _described(parameters)):
        for parameter, array in _in_buckets(job, parameters, lambda p: p._data, _of_first):
            # A view would keep its whole bucket alive.
            parameter._assign(parameter._place._backend.copy(array))
            _broadcast[id(parameter)] = parameter


def _new_gradient(parameter: Parameter) -> Array | None:
    """None if it has none, if it was cleared, or if no `backward` has replaced the last sum."""
    grad = getattr(parameter._any_node(), "grad", None)
    if grad is LOST:
        raise lost_gradient()
    return grad._data if isinstance(grad, Tensor) and id(grad._data) not in _sums else None


def _contribution(parameter: Parameter) -> int:
    if _new_gradient(parameter) is None:
        return _NOTHING
    return _ROWS if sparse_gradients.has_rows(parameter) else _DENSE


def _summed(exchange: Exchange, flat: Array) -> Array:
    if not isinstance(exchange, Job):
        return exchange.all_reduce(flat, "sum")
    exchange.reduce_in_place(flat, "sum")
    return flat


def _set_gradient(parameter: Parameter, array: Array, as_rows: bool) -> None:
    _sums[id(array)] = array
    nodes = [parameter._any_node()]
    if as_rows:
        # As though it had come through the node of the sparse lookups.
        with switched(recording=True):
            nodes.append(sparse_gradients.looked_up(parameter)._node)
    for node in nodes:
        if node is not None:
            node.grad = wrap(array, parameter._place)


def sum_gradients(job: Job, parameters: Sequence[Parameter]) -> None:
    """A parameter that only some ranks have used counts as zero on the others."""
    own = np.array([_contribution(parameter) for parameter in parameters], np.int32)
    note = zlib.crc32(own.tobytes())
    with job.together("apply_collective_grads", _described(parameters), note) as notes:
        combined = own if len(set(notes)) == 1 else job.all_reduce(own, "max")
        kinds = dict(zip(map(id, parameters), combined, strict=True))
        used = [parameter for parameter in parameters if kinds[id(parameter)] != _NOTHING]
        # Each bucket frees its gradients, for the next to take their memory.
        for parameter, total in _in_buckets(job, used, _new_gradient, _summed):
            _set_gradient(parameter, total, kinds[id(parameter)] == _ROWS)
    for parameter, here, overall in zip(parameters, own, combined, strict=True):
        if here == _NOTHING and overall != _NOTHING:
            _used_elsewhere[id(parameter)] = parameter
        else:
            _used_elsewhere.pop(id(parameter), None)
    # Those that the model gained after it was wrapped would differ among the ranks for ever.
    if late := [parameter for parameter in parameters if id(parameter) not in _broadcast]:
        broadcast_weights(job, late)


def take_used_elsewhere() -> list[Parameter]:
    """The parameters that only other ranks' losses reached, before their last sum of gradients."""
    found = list(_used_elsewhere.values())
    _used_elsewhere.clear()
    return found
