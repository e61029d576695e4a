"""Prepares a program for several trainers that exchange gradients with each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpugraph.errors import ArgumentError, UnsupportedError
from gpugraph.fluid import _trainers
from gpugraph.fluid._unsupported import SERVERS
from gpugraph.static import gradient_sums as sums
from gpugraph.static.program import Program, default_main_program, default_startup_program

__all__ = ["DistributeTranspiler", "DistributeTranspilerConfig"]


@dataclass
class DistributeTranspilerConfig:
    """Only `mode`, which must be "nccl2" or "collective", and `collective_mode` matter here."""

    mode: str = "pserver"
    collective_mode: str | None = None
    slice_var_up: bool = True
    split_method: Any = None
    min_block_size: int = 8192
    print_log: bool = False
    wait_port: bool = True
    sync_mode: bool = True
    runtime_split_send_recv: bool = False
    nccl_comm_num: int = 1
    use_hierarchical_allreduce: bool = False
    hierarchical_allreduce_inter_nranks: int = 0


class DistributeTranspiler:
    def __init__(self, config: DistributeTranspilerConfig | None = None) -> None:
        self.config = config or DistributeTranspilerConfig()

    def transpile(
        self,
        trainer_id: int,
        program: Program | None = None,
        pservers: str = "",
        trainers: Any = 1,
        sync_mode: bool = True,
        startup_program: Program | None = None,
        current_endpoint: str = "",
    ) -> None:
        """`trainers` names the trainers, in a list or between commas.

        Mode "collective" puts the exchanges into the programs. In mode "nccl2" they come from a
        `ParallelExecutor` or a `BuildStrategy` that is given `num_trainers`.
        """
        mode, kind = self.config.mode, self.config.collective_mode
        if mode not in ("nccl2", "collective"):
            raise UnsupportedError(f"DistributeTranspiler in mode {mode!r} {SERVERS}")
        names = trainers.split(",") if isinstance(trainers, str) else trainers
        if not isinstance(names, list) or not 0 <= trainer_id < len(names):
            raise ArgumentError(
                f"transpile: trainer_id must be a position among the endpoints in trainers; got "
                f"{trainer_id} and {trainers!r}"
            )
        self.origin_program = program = program or default_main_program()
        self.startup_program = startup = startup_program or default_startup_program()
        if mode == "nccl2" or (count := len(names)) == 1:
            return
        if kind != "grad_allreduce":
            raise UnsupportedError(
                f"collective_mode is {kind!r}, and gpugraph has only 'grad_allreduce', which "
                "averages the gradients in every step"
            )
        if not _trainers.is_summed(program):
            _trainers.broadcast_at_startup(startup, count)
            sums.weigh_losses(program, 1 / count)
            _trainers.sum_gradients(program, count)

    def get_trainer_program(self, wait_port: bool = True) -> Program:
        return self.origin_program
