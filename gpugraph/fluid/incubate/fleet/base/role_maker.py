"""Says which of a job's workers this process is. There are no servers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.backends.peers import Combination
from gpugraph.distributed import ranks
from gpugraph.distributed.job import job
from gpugraph.errors import ArgumentError, UnsupportedError
from gpugraph.fluid import _namespace
from gpugraph.fluid._unsupported import SERVERS

__all__ = ["PaddleCloudRoleMaker", "Role", "RoleMakerBase", "UserDefinedCollectiveRoleMaker"]
__getattr__ = _namespace.explain_missing(__name__)


class Role:
    WORKER = 1
    SERVER = 2


class RoleMakerBase:
    def __init__(self) -> None:
        self._current_id, self._worker_endpoints = 0, ["127.0.0.1:6170"]

    def generate_role(self) -> None:
        """The role is known from the start."""

    def is_worker(self) -> bool:
        return True

    def is_server(self) -> bool:
        return False

    def is_first_worker(self) -> bool:
        return self._current_id == 0

    def worker_index(self) -> int:
        return self._current_id

    def worker_num(self) -> int:
        return len(self._worker_endpoints)

    def get_trainer_endpoints(self) -> list[str]:
        """Names for the workers. Nothing listens at them: the ranks meet through MPI."""
        return self._worker_endpoints

    def get_pserver_endpoints(self) -> list[str]:
        return []

    def barrier_worker(self) -> None:
        """Wait until every worker has called it."""
        self.all_gather(None)

    def all_gather(self, input: Any) -> list[Any]:
        """What each worker has passed."""
        if (peers := job(self.worker_num())) is None:
            return [input]
        with peers.together("the workers' barrier"):
            return peers.gather_objects(input)

    def all_reduce_worker(self, input: Any, output: Any, mode: Combination = "sum") -> None:
        """Fill the array `output` with the workers' sum, or their "max" or "min"."""
        if mode not in ("sum", "max", "min"):
            raise ArgumentError(f"all_reduce_worker: mode is sum, max or min, not {mode!r}")
        output[:] = getattr(np, mode)(self.all_gather(np.asarray(input)), axis=0)


class PaddleCloudRoleMaker(RoleMakerBase):
    """Takes the role from the launcher's variables. Without a launcher there is one worker."""

    def __init__(self, is_collective: bool = False) -> None:
        super().__init__()
        self._is_collective, rank = is_collective, ranks.current()
        self._current_id = rank.number
        named = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
        made_up = [f"127.0.0.1:{6170 + number}" for number in range(rank.size)]
        self._worker_endpoints = named if all(named) and len(named) == rank.size else made_up

    def generate_role(self) -> None:
        if not self._is_collective:
            raise UnsupportedError(f"PaddleCloudRoleMaker(is_collective=False) {SERVERS}")


class UserDefinedCollectiveRoleMaker(RoleMakerBase):
    def __init__(self, current_id: int = 0, worker_endpoints: Sequence[str] | None = None) -> None:
        super().__init__()
        if not isinstance(worker_endpoints, list) or not 0 <= current_id < len(worker_endpoints):
            raise ArgumentError(
                f"current_id must be a position in the list worker_endpoints; got {current_id} "
                f"and {worker_endpoints!r}"
            )
        self._current_id, self._worker_endpoints = current_id, worker_endpoints
