"""Starts the ranks of a job through mpiexec, and gives each what Paddle's launcher would."""

from __future__ import annotations

import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from gpugraph.backends import cuda
from gpugraph.backends.cpu.threads import default_count
from gpugraph.distributed.job import INSTALL
from gpugraph.distributed.ranks import Rank
from gpugraph.errors import JobError

#: Tells `sitecustomize` to join the job before the script starts. It then clears the variable.
JOINING_VARIABLE = "GPUGRAPH_JOIN"
#: The GPUs that Paddle's launcher was told to use, and the folder for each rank's output.
GPUS_VARIABLE, LOGS_VARIABLE = "GPUGRAPH_RANK_GPUS", "GPUGRAPH_RANK_LOGS"


def start(count: int, arguments: Sequence[str]) -> NoReturn:
    """Become `mpiexec`, with `gpugraph run ARGUMENTS` as each rank."""
    # The one beside this Python belongs to the MPI that mpi4py will load.
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None or importlib.util.find_spec("mpi4py") is None:
        raise JobError(f"Several ranks need mpiexec and mpi4py. {INSTALL}")
    sys.stdout.flush()
    rank = [sys.executable, "-m", "gpugraph", "run", *arguments]
    os.execv(mpiexec, [mpiexec, "-n", str(count), *rank])


def gpu_of(rank: Rank) -> int:
    if chosen := os.environ.get(GPUS_VARIABLE):
        return int(chosen.split(",")[rank.local_number])
    if cuda.emulating():
        return rank.local_number % cuda.device_count()
    # A scheduler may show each rank its own GPU alone.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return 0 if visible and "," not in visible else rank.local_number


def _variables(rank: Rank) -> dict[str, str]:
    # Scripts count and print the endpoints; nothing listens on them.
    endpoints = [f"{socket.gethostname()}:{6170 + number}" for number in range(rank.size)]
    cores = os.environ.get("OMP_NUM_THREADS") or max(default_count() // rank.local_size, 1)
    return {
        "PADDLE_TRAINERS_NUM": str(rank.size),
        "PADDLE_TRAINER_ID": str(rank.number),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank.number],
        "FLAGS_selected_gpus": str(gpu_of(rank)),
        "OMP_NUM_THREADS": str(cores),
        "PYTHONUNBUFFERED": "1",
        JOINING_VARIABLE: "1",
    }


def supervise(rank: Rank, command: Sequence[str]) -> NoReturn:
    """Run one rank. This process stays to say which one died, which mpiexec does not."""
    log = None
    if folder := os.environ.get(LOGS_VARIABLE):
        os.makedirs(folder, exist_ok=True)
        log = os.open(
            Path(folder, f"workerlog.{rank.number}"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        )
    # MPI reaches its launcher through a descriptor that must stay open.
    environment = os.environ | _variables(rank)
    child = subprocess.Popen(command, env=environment, close_fds=False, stdout=log, stderr=log)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: child.send_signal(number))
    status = child.wait()
    if status:
        how = f"status {status}" if status > 0 else f"signal {signal.Signals(-status).name}"
        print(f"gpugraph: rank {rank.number} of {rank.size} ended with {how}", file=sys.stderr)
    sys.exit(status if status >= 0 else 128 - status)
