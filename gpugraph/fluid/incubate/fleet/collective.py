"""The fleet whose workers each hold the whole model, and average their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid import _namespace, io
from gpugraph.fluid import optimizer as optimizers
from gpugraph.fluid.compiler import BuildStrategy, CompiledProgram, ExecutionStrategy
from gpugraph.fluid.contrib import mixed_precision
from gpugraph.fluid.executor import Executor
from gpugraph.fluid.framework import Program, default_startup_program
from gpugraph.fluid.incubate.fleet.base.role_maker import PaddleCloudRoleMaker, RoleMakerBase
from gpugraph.fluid.transpiler import DistributeTranspiler, DistributeTranspilerConfig
from gpugraph.static.variable import Variable

__all__ = ["Collective", "CollectiveOptimizer", "DistributedStrategy", "fleet"]
__getattr__ = _namespace.explain_missing(__name__)


@dataclass
class DistributedStrategy(BuildStrategy):
    mode: str = "nccl2"
    collective_mode: str | None = None
    use_local_sgd: bool = False
    forward_recompute: bool = False
    recompute_checkpoints: list[Any] = field(default_factory=list)
    use_amp: bool = False
    amp_loss_scaling: float = 2**15
    use_dist_fc: bool = False
    dist_fc_config: Any = None
    exec_strategy: ExecutionStrategy = field(default_factory=ExecutionStrategy)


class Collective:
    """After `init`, and `minimize` of its `distributed_optimizer`, run `main_program`."""

    def __init__(self) -> None:
        self._role: RoleMakerBase | None = None
        self.main_program: Any = None
        self.startup_program: Program | None = None
        self._origin_program: Program | None = None
        self._transpiled_program: Program | None = None

    def init(self, role_maker: RoleMakerBase | None = None) -> None:
        role = PaddleCloudRoleMaker(is_collective=True) if role_maker is None else role_maker
        if not isinstance(role, RoleMakerBase):
            raise ArgumentTypeError(f"fleet.init takes a role maker, got {type(role).__name__}")
        role.generate_role()
        self._role = role

    @property
    def _role_maker(self) -> RoleMakerBase:
        if self._role is None:
            raise ArgumentError("call fleet.init(role_maker) first")
        return self._role

    def is_first_worker(self) -> bool:
        return self._role_maker.is_first_worker()

    def is_worker(self) -> bool:
        return self._role_maker.is_worker()

    def is_server(self) -> bool:
        return self._role_maker.is_server()

    def worker_index(self) -> int:
        return self._role_maker.worker_index()

    def worker_num(self) -> int:
        return self._role_maker.worker_num()

    def worker_endpoints(self, to_string: bool = False) -> Any:
        endpoints = self._role_maker.get_trainer_endpoints()
        return ",".join(endpoints) if to_string else endpoints

    def barrier_worker(self) -> None:
        self._role_maker.barrier_worker()

    def all_reduce_worker(self, input: Any, output: Any) -> None:
        self._role_maker.all_reduce_worker(input, output)

    def split_files(self, files: Sequence[str]) -> list[str]:
        """This worker's run of the files. The first workers take any that are left over."""
        (size, extra), index = divmod(len(files), self.worker_num()), self.worker_index()
        start = index * size + min(index, extra)
        return list(files[start : start + size + (index < extra)])

    def init_worker(self) -> None:
        """A worker of this fleet needs no setting up."""

    def stop_worker(self) -> None:
        """A worker of this fleet leaves the job when its process ends."""

    def distributed_optimizer(
        self, optimizer: Any, strategy: DistributedStrategy | None = None
    ) -> CollectiveOptimizer:
        return CollectiveOptimizer(optimizer, strategy)

    def save_persistables(
        self,
        executor: Executor,
        dirname: str,
        main_program: Program | None = None,
        filename: str | None = None,
    ) -> None:
        io.save_persistables(executor, dirname, main_program or self._origin_program, filename)

    def save_inference_model(
        self,
        executor: Executor,
        dirname: str,
        feeded_var_names: Any = None,
        target_vars: Any = None,
        main_program: Program | None = None,
        export_for_deployment: bool = True,
    ) -> None:
        program = main_program or self._origin_program
        io.save_inference_model(dirname, feeded_var_names, target_vars, executor, program)


fleet = Collective()


class CollectiveOptimizer:
    """An optimizer whose `minimize` also makes `fleet.main_program`."""

    def __init__(self, optimizer: Any, strategy: DistributedStrategy | None = None) -> None:
        self._optimizer, self._strategy = optimizer, strategy or DistributedStrategy()

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.backward(*args, **kwargs)

    def apply_gradients(self, params_grads: Any) -> Any:
        return self._optimizer.apply_gradients(params_grads)

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
    ) -> Any:
        strategy, main, rank = self._strategy, loss.block.program, fleet.worker_index()
        startup = startup_program or default_startup_program()
        if strategy.forward_recompute:
            self._optimizer = optimizers.RecomputeOptimizer(self._optimizer)
            self._optimizer._set_checkpoints(strategy.recompute_checkpoints)
        if strategy.use_amp:
            self._optimizer = mixed_precision.decorate(
                self._optimizer,
                init_loss_scaling=strategy.amp_loss_scaling,
                use_dynamic_loss_scaling=True,
            )
        found = self._optimizer.minimize(loss, startup, parameter_list, no_grad_set)
        fleet._origin_program, fleet._transpiled_program = main.clone(), main
        fleet.startup_program, fleet.main_program = startup, main

        config = DistributeTranspilerConfig()
        config.mode, config.collective_mode = strategy.mode, strategy.collective_mode
        if strategy.use_local_sgd:
            config.mode, config.collective_mode = "collective", "local_sgd"
        trainers = fleet.worker_endpoints(to_string=True)
        DistributeTranspiler(config).transpile(
            rank, main, trainers=trainers, startup_program=startup
        )
        if config.mode == "nccl2":
            strategy.num_trainers, strategy.trainer_id = fleet.worker_num(), rank
            fleet.main_program = CompiledProgram(main).with_data_parallel(loss.name, strategy)
        return found
