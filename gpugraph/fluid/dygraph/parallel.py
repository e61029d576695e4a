"""Data-parallel training, for a job of one process."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentTypeError
from gpugraph.fluid._ranks import rank_count, require_one_rank
from gpugraph.fluid.dygraph.layers import Layer

__all__ = ["DataParallel", "Env", "ParallelEnv", "ParallelStrategy", "prepare_context"]


@dataclass
class ParallelStrategy:
    """The processes of a job, and which of them this is."""

    nranks: int = 1
    local_rank: int = 0
    trainer_endpoints: list[str] = field(default_factory=list)
    current_endpoint: str = ""


class ParallelEnv:
    """What a launcher's environment variables say about this process."""

    def __init__(self) -> None:
        self.nranks = rank_count()
        self.local_rank = int(os.environ.get("PADDLE_TRAINER_ID", "0"))
        self.dev_id = int(os.environ.get("FLAGS_selected_gpus", "0"))  # noqa: SIM112
        self.trainer_endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
        self.current_endpoint = os.environ.get("PADDLE_CURRENT_ENDPOINT", "")


Env = ParallelEnv


def prepare_context(strategy: ParallelStrategy | None = None) -> ParallelStrategy | None:
    """Join the job's other processes. With only one there is nothing to do, and it gives None."""
    require_one_rank("prepare_context", rank_count() if strategy is None else strategy.nranks)
    return None


class DataParallel(Layer):
    """Wraps a layer whose gradients are averaged over the job's processes."""

    def __init__(self, layers: Layer, strategy: ParallelStrategy | None = None) -> None:
        if not isinstance(layers, Layer):
            raise ArgumentTypeError(f"DataParallel wraps a Layer, not a {type(layers).__name__}")
        super().__init__(layers.full_name() + "_data_parallel")
        self._layers, self._strategy = layers, strategy
        self._check_ranks()

    def _check_ranks(self) -> None:
        strategy = self._strategy
        require_one_rank("DataParallel", rank_count() if strategy is None else strategy.nranks)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._layers(*inputs, **kwargs)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss divided by the number of processes."""
        self._check_ranks()
        return loss

    def apply_collective_grads(self) -> None:
        """Sum each gradient over the processes."""
        self._check_ranks()

    def state_dict(
        self,
        destination: dict[str, Parameter] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
    ) -> dict[str, Parameter]:
        """The wrapped layer's, so that a checkpoint loads with or without the wrapper."""
        return self._layers.state_dict(destination, include_sublayers, structured_name_prefix)

    def set_dict(
        self,
        stat_dict: Mapping[str, Any],
        include_sublayers: bool = True,
        use_structured_name: bool = True,
    ) -> None:
        """Set the wrapped layer's parameters."""
        self._layers.set_dict(stat_dict, include_sublayers, use_structured_name)

    load_dict = set_dict
