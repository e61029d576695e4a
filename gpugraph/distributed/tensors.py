"""Exchanges of tensors: MPI on the CPU and NCCL on a GPU, in flat buckets in a fixed order."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array, Backend
from gpugraph.backends.peers import Exchange, Step
from gpugraph.core.modes import state
from gpugraph.core.row_gradient import has_rows
from gpugraph.core.tape import LOST, lost_gradient
from gpugraph.core.tensor import Parameter, Tensor, wrap
from gpugraph.distributed import buckets
from gpugraph.distributed.buckets import Call, in_buckets, specs_of, summed
from gpugraph.distributed.job import Job
from gpugraph.distributed.overlap import Overlap, overlaps
from gpugraph.graph.recorder import INPUT
from gpugraph.primitives import table_rows
from gpugraph.primitives.declare import Spec

#: What a rank has to add for a parameter. The greatest among the ranks describes the sum.
_NOTHING, _ROWS, _DENSE = range(3)

# Each by the `id` of its values.
_broadcast: WeakValueDictionary[int, Parameter] = WeakValueDictionary()
_used_elsewhere: WeakValueDictionary[int, Parameter] = WeakValueDictionary()
_sums: WeakValueDictionary[int, Array] = WeakValueDictionary()


def _described(tensors: Sequence[Tensor]) -> str:
    return "\n".join(f"{x._dtype}{list(x._shape)} on {type(x._place).__name__}" for x in tensors)


def exchanged(job: Job, name: str, x: Tensor, call: Call, stacks: bool = False) -> Tensor:
    """The result of `call` is like `x` or, if it `stacks`, has the ranks on a new first axis."""
    detail = _described([x])

    def step(backend: Backend, arrays: Sequence[Array | None]) -> list[Array]:
        with job.together(name, detail):
            return [call(buckets.exchange_of(job, backend), arrays[0])]

    result = Spec((job.size, *x._shape) if stacks else x._shape, x._dtype)
    return wrap(x._place._backend.collective([x._data], [result], step)[0], x._place)


def _bucket_by_bucket(
    job: Job,
    parameters: Sequence[Parameter],
    array_of: Callable[[Parameter], Array | None],
    call: Call,
) -> Iterator[tuple[Parameter, Array]]:
    """Each parameter with what `call` makes of its array, or of zeros."""
    for bucket in in_buckets(parameters):
        place, specs = bucket[0]._place, specs_of(bucket)
        step = partial(buckets.exchange_flat, job, specs, call)
        found = place._backend.collective(list(map(array_of, bucket)), specs, step)
        yield from zip(bucket, found, strict=True)


def _as_one_step(
    job: Job,
    together: Callable[[], AbstractContextManager[object]],
    groups: Sequence[Sequence[Tensor]],
    call: Call,
) -> Step:
    is_staged = call is summed and any(buckets.is_gpu(x[0]._place) for x in groups)
    kind = buckets.StagedSums if is_staged else buckets.Buckets
    return kind(job, together, [*map(specs_of, groups)], call)


def _exchanged_together(job: Job, name: str, tensors: Sequence[Tensor], call: Call) -> list[Tensor]:
    """Tensors of one place, in one call that is the same whether or not a rank has a plan."""
    if not tensors:
        return []
    place, own = tensors[0]._place, [wrap(x._data, x._place) for x in tensors]
    groups = list(in_buckets(own))
    ordered = [*chain(*groups)]
    detail = "\n".join(f"{x._dtype}{list(x._shape)}" for x in own)
    step = _as_one_step(job, partial(job.together, name, detail), groups, call)
    arrays = place._backend.collective([x._data for x in ordered], specs_of(ordered), step)
    found = dict(zip(map(id, ordered), arrays, strict=True))
    return [wrap(found[id(x)], place) for x in own]


def totals(job: Job, grads: Sequence[Tensor]) -> list[Tensor]:
    """The sums over the ranks. A gradient that comes as rows goes on as rows."""
    found = _exchanged_together(job, "the sum of gradients", grads, summed)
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
        for parameter, array in _bucket_by_bucket(job, parameters, lambda p: p._data, _of_first):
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


def _set_gradient(parameter: Parameter, array: Array, as_rows: bool) -> None:
    _sums[id(array)] = array
    if (node := parameter._any_node()) is not None:
        total = wrap(array, parameter._place)
        node.grad = table_rows.nonzero_rows(total) if as_rows else total


def _notes(kinds: Sequence[int], late: Sequence[bool], has_tried: bool) -> NDArray[np.int32]:
    """A column for each parameter: what the rank adds, whether it has no early sum that still
    holds, and whether it has tried for any."""
    return np.array([kinds, late, [has_tried] * len(kinds)], np.int32)


@contextmanager
def _summing(job: Job, detail: str, own: NDArray[np.int32]) -> Iterator[NDArray[np.int32]]:
    """Gives the greatest of the ranks' notes."""
    with job.together("apply_collective_grads", detail, zlib.crc32(own.tobytes())) as notes:
        yield own if len(set(notes)) == 1 else job.all_reduce(own, "max")


def _record_sums(job: Job, parameters: Sequence[Parameter], own: Sequence[int]) -> None:
    """As one call that says to the other ranks what an eager step says, since they may be eager."""
    groups, notes = list(in_buckets(parameters)), _notes(own, [True] * len(own), False)
    step = _as_one_step(job, partial(_summing, job, _described(parameters), notes), groups, summed)
    ordered, kinds = [*chain(*groups)], dict(zip(map(id, parameters), own, strict=True))
    totals = state.capture.collective([*map(_new_gradient, ordered)], specs_of(ordered), step)
    for parameter, total in zip(ordered, totals, strict=True):
        _set_gradient(parameter, total, kinds[id(parameter)] == _ROWS)


def _sum_now(
    job: Job, parameters: Sequence[Parameter], own: Sequence[int], overlap: Overlap
) -> list[int]:
    """Gives what describes each sum."""
    early = overlap.early
    stale = [id(p) not in early or early[id(p)].sent is not _new_gradient(p) for p in parameters]
    with _summing(job, _described(parameters), _notes(own, stale, overlap.has_tried)) as notes:
        combined, late, tried = notes.tolist()
        kinds, left = dict(zip(map(id, parameters), combined, strict=True)), []
        for parameter, kind, is_late in zip(parameters, combined, late, strict=True):
            if kind != _NOTHING and is_late:
                left.append(parameter)
            elif kind != _NOTHING:
                _set_gradient(parameter, early[id(parameter)].total, False)
        early.clear()
        # Each bucket frees its gradients, for the next to take their memory.
        for parameter, total in _bucket_by_bucket(job, left, _new_gradient, summed):
            _set_gradient(parameter, total, kinds[id(parameter)] == _ROWS)
        dense = [parameter for parameter in parameters if kinds[id(parameter)] == _DENSE]
        wasted = sum(p._data.size for p in left if kinds[id(p)] == _DENSE)
        overlap.learn(dense, 2 * wasted > sum(p._data.size for p in dense) if any(tried) else None)
    return list(combined)


def _is_recordable(parameter: Parameter) -> bool:
    """Whether its sum is sure to be taken, whatever the other ranks use."""
    grad = _gradient(parameter)
    is_old = isinstance(grad, Tensor) and getattr(_held_array(grad), "kernel", None) == INPUT
    is_new = not is_old and _new_gradient(parameter) is not None
    return is_new and parameter._place is state.capture.place


def sum_gradients(job: Job, parameters: Sequence[Parameter], wrapper: object) -> None:
    """A parameter that only some ranks have used counts as zero on the others."""
    if state.capture is not None and (idle := [p for p in parameters if not _is_recordable(p)]):
        state.capture.abandon(f"gives no new gradient to {idle[0].name}, which is trainable,")
    combined = own = [_contribution(parameter) for parameter in parameters]
    if (overlap := overlaps.get(wrapper)) is None:
        overlap = overlaps[wrapper] = Overlap(job, _new_gradient)
    if state.capture is not None:
        overlap.reset()
        _record_sums(job, parameters, own)
    else:
        combined = _sum_now(job, parameters, own, overlap)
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
