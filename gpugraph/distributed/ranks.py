"""Which of a job's processes this is, as the variables of its launcher tell."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from gpugraph.errors import ArgumentError

#: For MPICH, Open MPI and srun: the variables that hold the fields of Rank.
_LAUNCHERS = (
    "PMI_SIZE PMI_RANK MPI_LOCALNRANKS MPI_LOCALRANKID",
    "OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_RANK "
    "OMPI_COMM_WORLD_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_RANK",
    "SLURM_STEP_NUM_TASKS SLURM_PROCID",
)
_PADDLE = "PADDLE_TRAINERS_NUM PADDLE_TRAINER_ID"


class Rank(NamedTuple):
    size: int = 1
    number: int = 0
    #: The same among the processes on this machine.
    local_size: int = 1
    local_number: int = 0


def _read(variables: str) -> Rank | None:
    names = variables.split()
    if names[0] not in os.environ:
        return None
    try:
        return Rank(*(int(os.environ.get(n, d)) for n, d in zip(names, Rank(), strict=False)))
    except ValueError as error:
        raise ArgumentError(f"one of {variables} is not a number: {error}") from None


def launched() -> Rank:
    """What `mpiexec` or `srun` says."""
    found = next(filter(None, map(_read, _LAUNCHERS)), Rank())
    by_mpiexec = "MPI_LOCALRANKID" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    if by_mpiexec or "SLURM_STEP_NUM_TASKS" not in os.environ:
        return found
    # srun may set MPICH's first two variables. It lists the machines' counts as in "4(x2),3".
    counts = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return found._replace(
        local_size=max(map(int, counts), default=1),
        local_number=int(os.environ.get("SLURM_LOCALID", 0)),
    )


def current() -> Rank:
    """The same, unless Paddle's own variables say otherwise."""
    rank, told = launched(), _read(_PADDLE)
    return rank if told is None else rank._replace(size=told.size, number=told.number)
