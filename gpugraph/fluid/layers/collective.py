"""Exchanges among the processes of a job. With one process, each gives back its input."""

from __future__ import annotations

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid._ranks import rank_count, require_one_rank
from gpugraph.fluid.layers._creation import assign


def _alone(what: str, x: Tensor, nranks: int = 1, root: int = 0) -> Tensor:
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"{what} takes a tensor, not a {type(x).__name__}")
    require_one_rank(what, max(nranks, rank_count()))
    if nranks < 1 or root != 0:
        raise ArgumentError(f"{what}: a job of one process has nranks=1 and root=0")
    return x


def _reduced(what: str, x: Tensor, out: Tensor | None, reduce_type: str) -> Tensor:
    if reduce_type not in ("sum", "prod", "max", "min"):
        raise ArgumentTypeError(f"reduce_type is sum, prod, max or min, not {reduce_type!r}")
    return assign(_alone(what, x), out)


def _allreduce(
    x: Tensor, out: Tensor | None = None, reduce_type: str = "sum", sync_mode: bool = False
) -> Tensor:
    return _reduced("_allreduce", x, out, reduce_type)


def _c_allreduce(
    x: Tensor,
    out: Tensor | None = None,
    reduce_type: str = "sum",
    ring_id: int = 0,
    use_calc_stream: bool = False,
) -> Tensor:
    return _reduced("_c_allreduce", x, out, reduce_type)


def _broadcast(x: Tensor, root: int, sync_mode: bool = False) -> Tensor:
    return _alone("_broadcast", x, root=root)


def _c_broadcast(
    x: Tensor, root: int = 0, ring_id: int = 0, use_calc_stream: bool = False
) -> Tensor:
    return _alone("_c_broadcast", x, root=root)


def _c_allgather(x: Tensor, nranks: int, ring_id: int = 0, use_calc_stream: bool = False) -> Tensor:
    return assign(_alone("_c_allgather", x, nranks))


def _c_reducescatter(
    x: Tensor, nranks: int, ring_id: int = 0, use_calc_stream: bool = False
) -> Tensor:
    return assign(_alone("_c_reducescatter", x, nranks))


def _c_sync_calc_stream(x: Tensor) -> Tensor:
    return _alone("_c_sync_calc_stream", x)


def _c_sync_comm_stream(x: Tensor, ring_id: int) -> Tensor:
    return _alone("_c_sync_comm_stream", x)
