"""The job's MPI communicator, and what keeps a rank from waiting for one that will never come."""

from __future__ import annotations

import atexit
import functools
import importlib
import io
import math
import os
import re
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stderr,
    suppress,
)
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.peers import Combination
from gpugraph.distributed import ranks
from gpugraph.distributed.polls import Polls
from gpugraph.distributed.saving import Saves
from gpugraph.distributed.window import Window
from gpugraph.errors import JobError
from gpugraph.formats import drafts

INSTALL = 'In the gpugraph checkout, run `pip install ".[mpi]"`; or run `pip install mpi4py mpich`.'
_ENDED = "has ended"
#: How long a rank spins for the others before it sleeps between looks.
_SPIN_SECONDS = 0.02
#: How long a rank that left an exchange unfinished lets the others go on, as they may be saving.
_GRACE_SECONDS = 30.0
#: MPI takes scratch memory the size of a message, and the pages of a large one are fresh each time.
_MESSAGE_BYTES = 1 << 20
_COMBINATIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _mpi() -> Any:
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise JobError(f"Several ranks need mpi4py, which fails: {error}. {INSTALL}") from error


def _unlink_scratch() -> None:
    """MPICH keeps a name for the memory that all have mapped, so a job that fails would leak it."""
    with suppress(OSError):
        for path in re.findall(rb"/dev/shm/mpich_shm_\w+\n", Path("/proc/self/maps").read_bytes()):
            os.unlink(path.strip())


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
        self._pid = os.getpid()
        #: It stays set if an exchange fails or is interrupted: the ranks are then out of step.
        self._exchanging = False
        #: Requests own their buffers, which MPI may still write after an interrupt.
        self._unfinished: list[Any] = []
        self._farewells = self._world.Dup()
        self._saves = Saves(self._world.Dup())
        self._polls = Polls(self._world.Dup())
        #: How often all ranks have met.
        self.round = 0
        drafts.turn = self._turn
        self._window = self._shared_window()
        _unlink_scratch()
        self._earlier_hook, sys.excepthook = sys.excepthook, self._report
        atexit.register(self._leave)

    def _shared_window(self) -> Window | None:
        if self._world.Split_type(self._mpi.COMM_TYPE_SHARED).size < self.size:
            return None
        try:
            window = Window(self._mpi, self._world, self._wait)
        except self._mpi.Exception:  # an MPI that was built or set up without them
            window = None
        return window if all(self.gather_objects(window is not None)) else None

    # Keeping in step

    def _wait(
        self, request: Any, patience: float = math.inf, idle: Callable[[], None] | None = None
    ) -> None:
        """MPI itself would spin, on a core that the awaited rank may need."""
        self._unfinished.append(request)
        start = time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - start) > patience:
                return
            if idle is not None:
                idle()
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(0.001)
        self._unfinished.pop()

    def _can_ask(self) -> bool:
        """A thread, a child or a rank that is out of step cannot ask the others."""
        in_charge = (
            os.getpid() == self._pid and threading.current_thread() is threading.main_thread()
        )
        return in_charge and not self._exchanging and not self._mpi.Is_finalized()

    def _turn(self, path: Path) -> AbstractContextManager[bool]:
        return self._saves.turn(path) if self._can_ask() else nullcontext(True)

    @contextmanager
    def together(self, step: str, detail: str = "", note: int = 0) -> Iterator[list[int]]:
        """Wait for all ranks, and raise unless they are at the same step. Gives their notes."""
        if self._exchanging:
            raise JobError(
                f"Rank {self.rank} cannot enter {step}: its last exchange did not finish."
            )
        self._exchanging = True
        marks = zlib.crc32(step.encode()), zlib.crc32(detail.encode())
        own = np.array([*marks, note, self._polls.sent], np.int64)
        every = np.empty((self.size, len(own)), np.int64)
        self._wait(self._world.Iallgather(own, every), idle=self._saves.answer)
        self.round += 1
        self._saves.next_round()
        self._polls.next_round(every[:, 3].tolist())
        if (every[:, :2] != own[:2]).any():
            raise JobError(_disagreement(self.gather_objects((step, detail))))
        yield every[:, 2].tolist()
        self._exchanging = False

    def begin_if_all(self, offer: object) -> bool:
        """Whether all ranks are making this offer now. If so, they are in an exchange until each
        calls `end_agreed`. A rank that does not come is waited for only briefly."""
        if not self._can_ask():
            return False
        self._exchanging = True
        self._exchanging = self._polls.agree(offer)
        return self._exchanging

    def end_agreed(self) -> None:
        self._exchanging = False

    def _report(self, *error: Any) -> None:
        # In one piece, or the tracebacks of several ranks would mix.
        with redirect_stderr(io.StringIO()) as text:
            self._earlier_hook(*error)
        sys.stderr.write(f"gpugraph: rank {self.rank} of {self.size} failed:\n{text.getvalue()}")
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
        if hasattr(sys, "last_value"):  # a script may have replaced the hook
            self._abort()
        everyone_ended = self._farewells.Ibarrier()
        if self._exchanging:
            self._wait(everyone_ended, _GRACE_SECONDS)
            print(f"gpugraph: rank {self.rank} left an exchange unfinished", file=sys.stderr)
            self._abort()
        try:
            with self.together(_ENDED):
                self._wait(everyone_ended)
                self._saves.answer()  # MPI wants every message received
                if self._window is not None:
                    self._window.free()
        except JobError as error:
            print(f"gpugraph: rank {self.rank}: {error}", file=sys.stderr)
            self._abort()

    # Exchanges

    def gather_objects(self, value: Any) -> list[Any]:
        found: list[Any] = self._world.allgather(value)
        return found

    def all_reduce(self, x: NDArray[Any], how: Combination) -> NDArray[Any]:
        out = np.array(x, order="C")
        self.reduce_in_place(out.reshape(-1), how)
        return out

    def reduce_in_place(self, flat: NDArray[Any], how: Combination) -> None:
        # MPI has no arithmetic on halves or booleans.
        kind = {"float16": np.float32, "bool": np.int32}.get(flat.dtype.name, flat.dtype)
        with np.errstate(all="ignore"):
            wide = flat.astype(kind, copy=False)
            if self._window is not None:
                self._window.reduce_in_place(wide, _COMBINATIONS[how])
            else:
                length, operation = _MESSAGE_BYTES // wide.itemsize, getattr(self._mpi, how.upper())
                for i in range(0, wide.size, length):
                    self._world.Allreduce(self._mpi.IN_PLACE, wide[i : i + length], operation)
            if wide is not flat:
                flat[:] = wide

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
