"""Data-parallel training: each process has the model, and their gradients are summed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.distributed import ranks, tensors
from gpugraph.distributed.job import job
from gpugraph.errors import ArgumentTypeError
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
        # Despite its name, Paddle's `local_rank` counts over all machines.
        self.nranks, self.local_rank, _, on_machine = ranks.current()
        self.dev_id = int(os.environ.get("FLAGS_selected_gpus", on_machine))  # noqa: SIM112
        self.trainer_endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
        self.current_endpoint = os.environ.get("PADDLE_CURRENT_ENDPOINT", "")


Env = ParallelEnv


def prepare_context(strategy: ParallelStrategy | None = None) -> ParallelStrategy | None:
    """Join the job's other processes. With only one there is nothing to do, and it gives None."""
    if strategy is None:
        env = ParallelEnv()
        endpoints = env.trainer_endpoints, env.current_endpoint
        strategy = ParallelStrategy(env.nranks, env.local_rank, *endpoints)
    return None if job(strategy.nranks) is None else strategy


def _broadcast_new(parameters: list[Parameter]) -> None:
    """For a layer that makes its parameters at its first call."""
    if peers := job():
        tensors.broadcast_weights(peers, parameters)


class DataParallel(Layer):
    """Wraps a layer that starts from rank 0's weights in every process."""

    def __init__(self, layers: Layer, strategy: ParallelStrategy | None = None) -> None:
        if not isinstance(layers, Layer):
            raise ArgumentTypeError(f"DataParallel wraps a Layer, not a {type(layers).__name__}")
        super().__init__(layers.full_name() + "_data_parallel")
        self._layers, self._strategy = layers, strategy
        self._gpugraph_ranks = ranks.current().size if strategy is None else strategy.nranks
        if peers := job(self._gpugraph_ranks):
            tensors.broadcast_weights(peers, layers.parameters())
            for layer in (layers, *layers.sublayers()):
                vars(layer)["_gpugraph_after_build"] = _broadcast_new

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._layers(*inputs, **kwargs)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss divided by the number of processes."""
        return loss if self._gpugraph_ranks < 2 else loss * (1 / self._gpugraph_ranks)

    def apply_collective_grads(self) -> None:
        """Sum each gradient over the processes."""
        if peers := job(self._gpugraph_ranks):
            trainable = [p for p in self._layers.parameters() if p.trainable]
            tensors.sum_gradients(peers, trainable, self)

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
