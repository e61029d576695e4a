"""A rank is two processes, the script and its supervisor. Neither outlives the other."""

from __future__ import annotations

import atexit
import io
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from gpugraph.distributed.job import job
from gpugraph.distributed.ranks import Rank
from gpugraph.errors import JobError
from gpugraph.porting.launching import become_rank

#: Tells `sitecustomize` to call `join` with this descriptor. It then clears the variable.
_JOINING_VARIABLE = "GPUGRAPH_JOIN"


def supervise(rank: Rank, command: Sequence[str]) -> NoReturn:
    """Run one rank. This process stays to say which one died, which mpiexec does not."""
    terminal = os.dup(2)
    become_rank(rank)
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.set_inheritable(True)
        os.environ[_JOINING_VARIABLE] = str(theirs.fileno())
        # MPI reaches its launcher through a descriptor that must stay open.
        child = subprocess.Popen(command, close_fds=False)
    os.dup2(terminal, 2)
    # Launchers signal the whole process group, and a second Ctrl-C would cut short its handler.
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, frame: child.terminate())
    status = child.wait()
    if status > 0:
        how = f"with status {status}"
    elif status < 0:
        how, status = f"with signal {signal.Signals(-status).name}", 128 - status
    elif select.select([ours], [], [], 0)[0] and ours.recv(1):
        sys.exit(0)
    else:
        how, status = "without waiting for the others, as by os._exit", 1
    print(f"gpugraph: rank {rank.number} of {rank.size} ended {how}", file=sys.stderr)
    sys.exit(status)


def join(supervisor: int) -> None:
    """Join the job before the script starts, so that the others notice whenever this rank ends."""

    def end_with_supervisor() -> None:
        select.select([supervisor], [], [])
        os._exit(1)

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # so that the ranks' lines stay whole
            stream.reconfigure(line_buffering=True, write_through=False)
    os.set_inheritable(supervisor, False)
    threading.Thread(target=end_with_supervisor, daemon=True).start()
    atexit.register(os.write, supervisor, b".")  # runs last, after the job's own
    try:
        job()
    except JobError as error:
        print(f"gpugraph: error: {error}", file=sys.stderr)
        os._exit(1)
