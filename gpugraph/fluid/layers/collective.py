"""Exchanges among the processes of a job. With one process, each gives back its input.

No gradient flows through an exchange between several.
"""

from __future__ import annotations

from collections.abc import Callable

from gpugraph import primitives as P
from gpugraph.backends.base import Array
from gpugraph.backends.peers import Combination, Exchange
from gpugraph.core.tensor import Tensor
from gpugraph.distributed import ranks, tensors
from gpugraph.distributed.job import job
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError, UnsupportedError
from gpugraph.fluid._arguments import stored
from gpugraph.ops.math import unary
from gpugraph.ops.mixing import without_bfloat16

__all__ = [
    "_allreduce",
    "_broadcast",
    "_c_allgather",
    "_c_allreduce",
    "_c_broadcast",
    "_c_reducescatter",
    "_c_sync_calc_stream",
    "_c_sync_comm_stream",
]


def _exchanged(
    what: str,
    x: Tensor,
    call: Callable[[Exchange, Array], Array],
    nranks: int | None = None,
    stacks: bool = False,
) -> Tensor:
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"{what} takes a tensor, not a {type(x).__name__}")
    if nranks not in (None, size := ranks.current().size):
        raise ArgumentError(f"{what}: nranks is {nranks}, but the job has {size}")
    if (peers := job()) is None:
        return unary.assign(x)
    if x._is_symbolic:
        raise UnsupportedError(f"{what} among several processes works only in dygraph mode")
    return P.cast(tensors.exchanged(peers, what, without_bfloat16(x), call, stacks), x._dtype)


def _c_allreduce(
    x: Tensor,
    out: Tensor | None = None,
    reduce_type: Combination = "sum",
    ring_id: int = 0,
    use_calc_stream: bool = False,
) -> Tensor:
    if reduce_type not in ("sum", "prod", "max", "min"):
        raise ArgumentTypeError(f"reduce_type is sum, prod, max or min, not {reduce_type!r}")
    what = f"allreduce by {reduce_type}"
    return stored(_exchanged(what, x, lambda peers, x: peers.all_reduce(x, reduce_type)), out)


def _allreduce(
    x: Tensor, out: Tensor | None = None, reduce_type: Combination = "sum", sync_mode: bool = False
) -> Tensor:
    return _c_allreduce(x, out, reduce_type)


def _c_broadcast(
    x: Tensor, root: int = 0, ring_id: int = 0, use_calc_stream: bool = False
) -> Tensor:
    if not 0 <= root < (size := ranks.current().size):
        raise ArgumentError(f"broadcast: root is {root}, expected 0 to {size - 1}")
    x._become(_exchanged(f"broadcast from {root}", x, lambda peers, x: peers.broadcast(x, root)))
    return x


def _broadcast(x: Tensor, root: int, sync_mode: bool = False) -> Tensor:
    return _c_broadcast(x, root)


def _c_allgather(x: Tensor, nranks: int, ring_id: int = 0, use_calc_stream: bool = False) -> Tensor:
    every = _exchanged("allgather", x, lambda peers, x: peers.all_gather(x), nranks, stacks=True)
    if x._is_symbolic:
        return every
    rows, *rest = x._shape or (1,)
    return P.reshape(every, (nranks * rows, *rest))


def _c_reducescatter(
    x: Tensor, nranks: int, ring_id: int = 0, use_calc_stream: bool = False
) -> Tensor:
    total = _exchanged("reducescatter", x, lambda peers, x: peers.all_reduce(x, "sum"), nranks)
    if x._is_symbolic:
        return total
    if not x._shape or x._shape[0] % nranks:
        raise ShapeError(f"reducescatter: shape {x.shape} does not split into {nranks} parts")
    rows, rank = x._shape[0] // nranks, ranks.current().number
    return P.slice(total, P.along(x._shape, 0, range(rank * rows, (rank + 1) * rows)))


def _c_sync_calc_stream(x: Tensor) -> Tensor:
    """Exchanges run on the stream that computes, so there is nothing to wait for."""
    return x


def _c_sync_comm_stream(x: Tensor, ring_id: int) -> Tensor:
    return x
