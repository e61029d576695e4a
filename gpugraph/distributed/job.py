"""The job's MPI communicator, and what keeps a rank from waiting for one that will never come."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import sys
import time
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.peers import Combination
from gpugraph.distributed import ranks
from gpugraph.errors import JobError

INSTALL = 'Install the extra that brings MPI: pip install "gpugraph[mpi]".'
_ENDED = "has ended"
#: How long a rank spins for the others before it sleeps between looks.
_SPIN_SECONDS = 0.02


def _mpi() -> Any:
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise JobError(f"Several ranks need mpi4py, which fails: {error}. {INSTALL}") from error


class Job:
    """The `Peers` of the backends, over MPI."""

    def __init__(self, expected: int) -> None:
        if ranks.launched().size != expected:
            raise JobError(
                f"The environment asks for {expected} ranks, but no MPI launcher started that "
                f"many. Use `gpugraph launch -n {expected} SCRIPT`, or mpiexec with `gpugraph run`."
            )
        self._mpi = _mpi()
        self._world = self._mpi.COMM_WORLD
        self.rank: int = self._world.rank
        self.size: int = self._world.size
        if self.size != expected:
            raise JobError(
                f"The launcher started {expected} ranks, but MPI sees {self.size}: mpi4py has "
                "loaded another MPI than the launcher's."
            )
        self._pid, self._failed = os.getpid(), False
        self._earlier_hook, sys.excepthook = sys.excepthook, self._report
        atexit.register(self._leave)

    # Keeping in step

    def agree(self, step: str, detail: str = "", note: int = 0) -> list[int]:
        """Wait for all ranks, and raise unless they are at the same step. Gives their notes."""
        own = np.array([zlib.crc32(step.encode()), zlib.crc32(detail.encode()), note], np.int64)
        every = np.empty((self.size, 3), np.int64)
        request, start = self._world.Iallgather(own, every), time.monotonic()
        # MPI itself would spin, on a core that the awaited rank may need.
        while not request.Test():
            time.sleep(0.001) if time.monotonic() - start > _SPIN_SECONDS else os.sched_yield()
        if (every[:, :2] == own[:2]).all():
            notes: list[int] = every[:, 2].tolist()
            return notes
        self._failed = True
        raise JobError(_disagreement(self.gather_objects((step, detail))))

    def _report(self, *error: Any) -> None:
        print(f"gpugraph: rank {self.rank} of {self.size} failed:", file=sys.stderr)
        self._earlier_hook(*error)
        self._abort()

    def _abort(self) -> None:
        if os.getpid() == self._pid:
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.5)  # for the launcher to pass the output on
            self._world.Abort(1)

    def _leave(self) -> None:
        if os.getpid() != self._pid or self._mpi.Is_finalized():
            return
        # A script may have caught the error, or have replaced the hook.
        if self._failed or hasattr(sys, "last_value"):
            self._abort()
        try:
            self.agree(_ENDED)
        except JobError as error:
            print(f"gpugraph: rank {self.rank}: {error}", file=sys.stderr)
            self._abort()

    # Exchanges

    def gather_objects(self, value: Any) -> list[Any]:
        found: list[Any] = self._world.allgather(value)
        return found

    def all_reduce(self, x: NDArray[Any], how: Combination) -> NDArray[Any]:
        # MPI has no arithmetic on halves or booleans.
        kind = {"float16": np.float32, "bool": np.int32}.get(x.dtype.name, x.dtype)
        source = np.asarray(x, kind, order="C")
        out = np.empty_like(source)
        self._world.Allreduce(source, out, getattr(self._mpi, how.upper()))
        return out.astype(x.dtype, copy=False)

    def broadcast(self, x: NDArray[Any], root: int) -> NDArray[Any]:
        out = np.array(x, order="C")
        self._world.Bcast(_bytes(out), root)
        return out

    def all_gather(self, x: NDArray[Any]) -> NDArray[Any]:
        out = np.empty((self.size, *x.shape), x.dtype)
        self._world.Allgather(_bytes(np.asarray(x, order="C")), _bytes(out))
        return out


def _bytes(x: NDArray[Any]) -> NDArray[np.uint8]:
    return x.reshape(-1).view(np.uint8)


def _disagreement(positions: list[tuple[str, str]]) -> str:
    other = next(rank for rank, position in enumerate(positions) if position != positions[0])
    (step, detail), (other_step, other_detail) = positions[0], positions[other]
    if step != other_step:
        first, second = (s if s == _ENDED else f"is in {s}" for s in (step, other_step))
        return (
            f"Rank 0 {first}, but rank {other} {second}. Every rank must take the same number of "
            "batches, as distributed_batch_reader sees to, and make the same calls."
        )
    ours, theirs = ([*text.split("\n"), "nothing more"] for text in (detail, other_detail))
    first, second = next(pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1])
    return f"The ranks differ in {step}: where rank 0 has {first}, rank {other} has {second}."


_joined = functools.cache(Job)


def job(size: int | None = None) -> Job | None:
    """This process's job, joined at the first call; None if it has one rank."""
    size = ranks.current().size if size is None else size
    return _joined(size) if size > 1 else None


def writes_checkpoints() -> bool:
    """Only rank 0 of a job does. Processes that srun starts side by side may be no job at all."""
    return not (_joined.cache_info().currsize and ranks.current().number)
