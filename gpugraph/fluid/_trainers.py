"""What a static graph exchanges with the other trainers of a job, each of which is a rank."""

from __future__ import annotations

from functools import partial

from gpugraph.core.places import Place
from gpugraph.distributed import tensors
from gpugraph.distributed.job import job
from gpugraph.fluid._scope import Scope
from gpugraph.static import gradient_sums as sums
from gpugraph.static.program import Program


def is_summed(program: Program) -> bool:
    return any(op.type == sums.RANK_SUM for op in program.global_block().ops)


def sum_gradients(program: Program, trainers: int) -> None:
    if (peers := job(trainers)) is not None:
        sums.sum_over_ranks(program, partial(tensors.totals, peers))


def broadcast_state(program: Program, trainers: int, scope: Scope, place: Place) -> None:
    """Give the program's persistable variables the values that the first trainer has."""
    if (peers := job(trainers)) is not None:
        names = sorted({var.name for var in program.list_vars() if var.persistable})
        held = {name: x for name in names if (x := scope._read(name, place)) is not None}
        for name, x in zip(held, tensors.of_first_rank(peers, [*held.values()]), strict=True):
            scope._write(name, x)


def broadcast_at_startup(startup: Program, trainers: int) -> None:
    """End the startup program by giving each parameter the value that the first trainer has."""
    if (peers := job(trainers)) is not None:
        block = startup.global_block()
        names = sorted(p.name for p in block.all_parameters())
        block.add(
            sums.call(block, "c_broadcast", names, names, partial(tensors.of_first_rank, peers))
        )
