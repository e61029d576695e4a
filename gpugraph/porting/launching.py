"""Starts the ranks of a job through mpiexec, and gives each what Paddle's launcher would."""

from __future__ import annotations

import importlib.util
import os
import shutil
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from gpugraph.backends import cuda
from gpugraph.backends.cpu.threads import cpu_quotas, default_count
from gpugraph.distributed.job import INSTALL
from gpugraph.distributed.ranks import Rank
from gpugraph.errors import JobError

#: Set in every rank, and so in its children, which see the launcher's variables too.
_RANK_MARK = "GPUGRAPH_IN_RANK"
#: The GPUs that Paddle's launcher was told to use, and the folder for each rank's output.
GPUS_VARIABLE, LOGS_VARIABLE = "GPUGRAPH_RANK_GPUS", "GPUGRAPH_RANK_LOGS"
#: Open MPI 4 and 5 would pin each rank to one core, refuse more ranks than cores, and complain of
#: a network's windows, which one machine does not need.
_OPEN_MPI_SETTINGS = {
    "OMPI_MCA_osc": "^ucx",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def start(count: int, arguments: Sequence[str]) -> NoReturn:
    """Become `mpiexec`, with `gpugraph run ARGUMENTS` as each rank; or the only rank itself."""
    command = [sys.executable, "-m", "gpugraph", "run", *arguments]
    sys.stdout.flush()
    if count == 1:
        become_rank(Rank())
        os.execv(sys.executable, command)
    # The one beside this Python belongs to the MPI that mpi4py will load.
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None or importlib.util.find_spec("mpi4py") is None:
        raise JobError(f"Several ranks need mpiexec and mpi4py. {INSTALL}")
    os.environ.pop(_RANK_MARK, None)
    os.execve(mpiexec, [mpiexec, "-n", str(count), *command], _OPEN_MPI_SETTINGS | os.environ)


def inside_rank() -> bool:
    return _RANK_MARK in os.environ


def gpu_of(rank: Rank) -> int:
    if chosen := os.environ.get(GPUS_VARIABLE):
        return int(chosen.split(",")[rank.local_number])
    if cuda.emulating():
        return rank.local_number % cuda.device_count()
    # A scheduler may show each rank its own GPU alone.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return 0 if visible and "," not in visible else rank.local_number


def _share_of_cores(rank: Rank) -> int:
    own = default_count()
    # If the launcher has bound this rank to some of its cores, they are its share already.
    launcher = len(os.sched_getaffinity(os.getppid())) if hasattr(os, "sched_getaffinity") else own
    return max(min(own, int(min([launcher, *cpu_quotas()]) // rank.local_size)), 1)


def become_rank(rank: Rank) -> None:
    """Take on the variables and the log file that Paddle's launcher gives a rank."""
    # Scripts count and print the endpoints; nothing listens on them.
    endpoints = [f"{socket.gethostname()}:{6170 + number}" for number in range(rank.size)]
    os.environ.update(
        {_RANK_MARK: "1"},
        PADDLE_TRAINERS_NUM=str(rank.size),
        PADDLE_TRAINER_ID=str(rank.number),
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank.number],
        FLAGS_selected_gpus=str(gpu_of(rank)),
        OMP_NUM_THREADS=os.environ.get("OMP_NUM_THREADS") or str(_share_of_cores(rank)),
        PYTHONUNBUFFERED="1",
    )
    if folder := os.environ.pop(LOGS_VARIABLE, None):
        os.makedirs(folder, exist_ok=True)
        with Path(folder, f"workerlog.{rank.number}").open("wb") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
