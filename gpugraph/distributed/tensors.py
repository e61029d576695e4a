"""Exchanges of tensors: MPI on the CPU and NCCL on a GPU, in flat buckets in a fixed order."""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain, islice
from typing import cast
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array, Backend
from gpugraph.backends.layout import DType, byte_size, dense
from gpugraph.backends.peers import Exchange
from gpugraph.core.modes import state
from gpugraph.core.places import CUDAPlace, Place
from gpugraph.core.row_gradient import has_rows
from gpugraph.core.tape import LOST, lost_gradient
from gpugraph.core.tensor import Parameter, Tensor, wrap
from gpugraph.distributed.job import Job
from gpugraph.graph.recorder import INPUT
from gpugraph.primitives import table_rows
from gpugraph.primitives.declare import Spec

#: On the CPU a bucket is summed while it is still in the cache. NCCL does best with few calls.
CPU_BUCKET_BYTES, GPU_BUCKET_BYTES = 4 << 20, 32 << 20
#: Each tensor starts at a multiple of this many bytes, so that the kernels take it as it lies.
_ALIGNMENT = 64
#: What a rank has to add for a parameter. The greatest among the ranks describes the sum.
_NOTHING, _ROWS, _DENSE = range(3)

Step = Callable[[Backend, Sequence[Array | None]], list[Array]]

# Each by the `id` of its values.
_broadcast: WeakValueDictionary[int, Parameter] = WeakValueDictionary()
_used_elsewhere: WeakValueDictionary[int, Parameter] = WeakValueDictionary()
_sums: WeakValueDictionary[int, Array] = WeakValueDictionary()


@functools.cache
def _exchange(job: Job, backend: Backend) -> Exchange:
    return backend.exchange(job)


def _described(tensors: Sequence[Tensor]) -> str:
    return "\n".join(f"{x._dtype}{list(x._shape)} on {type(x._place).__name__}" for x in tensors)


def _in_step(job: Job, name: str, detail: str, step: Step) -> Step:
    def checked(backend: Backend, arrays: Sequence[Array | None]) -> list[Array]:
        with job.together(name, detail):
            return step(backend, arrays)

    return checked


def exchanged(
    job: Job, name: str, x: Tensor, call: Callable[[Exchange, Array], Array], stacks: bool = False
) -> Tensor:
    """The result of `call` is like `x` or, if it `stacks`, has the ranks on a new first axis."""
    step = _in_step(
        job, name, _described([x]), lambda backend, xs: [call(_exchange(job, backend), xs[0])]
    )
    result = Spec((job.size, *x._shape) if stacks else x._shape, x._dtype)
    return wrap(x._place._backend.collective([x._data], [result], step)[0], x._place)


def _room(x: Spec) -> int:
    return -(-byte_size(x.shape, x.dtype) // _ALIGNMENT) * _ALIGNMENT


def _buckets(parameters: Sequence[Parameter]) -> Iterator[list[Parameter]]:
    groups: dict[tuple[Place, DType], list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        groups[parameter._place, parameter._dtype].append(parameter)
    for (place, _), members in groups.items():
        full = GPU_BUCKET_BYTES if isinstance(place, CUDAPlace) else CPU_BUCKET_BYTES
        bucket, size = [], 0
        for parameter in members:
            bucket.append(parameter)
            size += _room(parameter._data)
            if size >= full or parameter is members[-1]:
                yield bucket
                bucket, size = [], 0


def _exchange_flat(
    job: Job,
    specs: Sequence[Spec],
    call: Callable[[Exchange, Array], Array],
    backend: Backend,
    arrays: Sequence[Array | None],
) -> list[Array]:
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
    flat = call(_exchange(job, backend), flat)
    return [backend.view(flat, slot) for slot in slots]


def _in_buckets(
    job: Job,
    parameters: Sequence[Parameter],
    array_of: Callable[[Parameter], Array | None],
    call: Callable[[Exchange, Array], Array],
) -> Iterator[tuple[Parameter, Array]]:
    """Each parameter with what `call` makes of its array, or of zeros. `call` may overwrite."""
    for bucket in _buckets(parameters):
        place, specs = bucket[0]._place, [Spec(p._shape, p._dtype) for p in bucket]
        step: Step = partial(_exchange_flat, job, specs, call)
        found = place._backend.collective(list(map(array_of, bucket)), specs, step)
        yield from zip(bucket, found, strict=True)


def _exchanged_together(
    job: Job, name: str, tensors: Sequence[Tensor], call: Callable[[Exchange, Array], Array]
) -> list[Tensor]:
    """Tensors of one place, in one call that is the same whether or not a rank has a plan."""
    if not tensors:
        return []
    place, own = tensors[0]._place, [wrap(x._data, x._place) for x in tensors]
    buckets = list(_buckets(cast(list[Parameter], own)))
    specs = [[Spec(x._shape, x._dtype) for x in bucket] for bucket in buckets]
    detail = "\n".join(f"{x.dtype}{list(x.shape)}" for x in chain(*specs))
    step = _in_step(job, name, detail, partial(_exchange_buckets, job, specs, call))
    ordered = [*chain(*buckets)]
    arrays = place._backend.collective([x._data for x in ordered], [*chain(*specs)], step)
    found = dict(zip(map(id, ordered), arrays, strict=True))
    return [wrap(found[id(x)], place) for x in own]


def _exchange_buckets(
    job: Job,
    specs: Sequence[Sequence[Spec]],
    call: Callable[[Exchange, Array], Array],
    backend: Backend,
    arrays: Sequence[Array | None],
) -> list[Array]:
    given = iter(arrays)
    return [
        array
        for bucket in specs
        for array in _exchange_flat(job, bucket, call, backend, [*islice(given, len(bucket))])
    ]


def totals(job: Job, grads: Sequence[Tensor]) -> list[Tensor]:
    """The sums over the ranks. A gradient that comes as rows goes on as rows."""
    found = _exchanged_together(job, "the sum of gradients", grads, _summed)
    pairs = zip(grads, found, strict=True)
    return [table_rows.nonzero_rows(total) if has_rows(grad) else total for grad, total in pairs]


def of_first_rank(job: Job, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The values that rank 0 has."""
    found = _exchanged_together(job, "the broadcast of weights", tensors, _of_first)
    # A view would keep its whole bucket alive.
    return [wrap(x._place._backend.copy(x._data), x._place) for x in found]


def _of_first(exchange: Exchange, flat: Array) -> Array:
    return exchange.broadcast(flat, 0)


def broadcast_weights(job: Job, parameters: Sequence[Parameter]) -> None:
    """Give every rank the values that rank 0 has."""
    if state.capture is not None:
        state.capture.abandon()
    with job.together("the model's parameters", _described(parameters)):
        for parameter, array in _in_buckets(job, parameters, lambda p: p._data, _of_first):
            # A view would keep its whole bucket alive.
            parameter._assign(parameter._place._backend.copy(array))
            _broadcast[id(parameter)] = parameter


def _gradient(parameter: Parameter) -> object:
    return getattr(parameter._any_node(), "grad", None)


def _held_array(grad: Tensor) -> Array:
    """One that the gradient has without computing anything."""
    return grad.parts[-1][1]._data if has_rows(grad) else grad._data


def _new_gradient(parameter: Parameter) -> Array | None:
    """None if it has none, if it was cleared, or if no `backward` has replaced the last sum."""
    if (grad := _gradient(parameter)) is LOST:
        raise lost_gradient()
    return grad._data if isinstance(grad, Tensor) and id(_held_array(grad)) not in _sums else None


def _contribution(parameter: Parameter) -> int:
    if _new_gradient(parameter) is None:
        return _NOTHING
    return _ROWS if has_rows(_gradient(parameter)) else _DENSE


def _summed(exchange: Exchange, flat: Array) -> Array:
    if not isinstance(exchange, Job):
        return exchange.all_reduce(flat, "sum")
    exchange.reduce_in_place(flat, "sum")
    return flat


def _set_gradient(parameter: Parameter, array: Array, as_rows: bool) -> None:
    _sums[id(array)] = array
    if (node := parameter._any_node()) is not None:
        total = wrap(array, parameter._place)
        node.grad = table_rows.nonzero_rows(total) if as_rows else total


@contextmanager
def _summing(job: Job, detail: str, own: NDArray[np.int32]) -> Iterator[NDArray[np.int32]]:
    """Gives what describes the sum for each parameter."""
    with job.together("apply_collective_grads", detail, zlib.crc32(own.tobytes())) as notes:
        yield own if len(set(notes)) == 1 else job.all_reduce(own, "max")


def _record_sums(job: Job, parameters: Sequence[Parameter], own: NDArray[np.int32]) -> None:
    """As one call that says to the other ranks what an eager step says, since they may be eager."""
    buckets, detail = list(_buckets(parameters)), _described(parameters)
    specs = [[Spec(p._shape, p._dtype) for p in bucket] for bucket in buckets]

    def step(backend: Backend, arrays: Sequence[Array | None]) -> list[Array]:
        with _summing(job, detail, own):
            return _exchange_buckets(job, specs, _summed, backend, arrays)

    ordered, kinds = [*chain(*buckets)], dict(zip(map(id, parameters), own, strict=True))
    totals = state.capture.collective([*map(_new_gradient, ordered)], [*chain(*specs)], step)
    for parameter, total in zip(ordered, totals, strict=True):
        _set_gradient(parameter, total, kinds[id(parameter)] == _ROWS)


def _is_recordable(parameter: Parameter) -> bool:
    """Whether its sum is sure to be taken, whatever the other ranks use."""
    grad = _gradient(parameter)
    is_old = isinstance(grad, Tensor) and getattr(_held_array(grad), "kernel", None) == INPUT
    is_new = not is_old and _new_gradient(parameter) is not None
    return is_new and parameter._place is state.capture.place


def sum_gradients(job: Job, parameters: Sequence[Parameter]) -> None:
    """A parameter that only some ranks have used counts as zero on the others."""
    if state.capture is not None and (idle := [p for p in parameters if not _is_recordable(p)]):
        state.capture.abandon(f"gives no new gradient to {idle[0].name}, which is trainable,")
    combined = own = np.array([_contribution(parameter) for parameter in parameters], np.int32)
    if state.capture is not None:
        _record_sums(job, parameters, own)
    else:
        with _summing(job, _described(parameters), own) as combined:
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
