"""`CompiledProgram`: a program with the places that share its batches, and its strategies."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpugraph.core.places import CUDAPlace, Place
from gpugraph.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpugraph.fluid._scope import Scope
from gpugraph.fluid.dataloader._feeds import places_of
from gpugraph.fluid.executor import Executor
from gpugraph.fluid.framework import Program, cpu_places, cuda_places
from gpugraph.graph import program as traced
from gpugraph.static.operator import Operator

__all__ = ["BuildStrategy", "CompiledProgram", "ExecutionStrategy"]


@dataclass
class ExecutionStrategy:
    """How Paddle's threads share the operators. No setting changes a run here."""

    num_threads: int = 0
    use_cuda: bool = True
    allow_op_delay: bool = False
    num_iteration_per_drop_scope: int = 100
    num_iteration_per_run: int = 1
    use_experimental_executor: bool = True
    use_thread_barrier: bool = False


@dataclass
class BuildStrategy:
    """Only the first five settings can change results. gpugraph fuses and reuses memory unasked."""

    class ReduceStrategy(enum.IntEnum):
        AllReduce = 0
        Reduce = 1

    class GradientScaleStrategy(enum.IntEnum):
        CoeffNumDevice = 0
        One = 1
        Customized = 2

    gradient_scale_strategy: GradientScaleStrategy = GradientScaleStrategy.CoeffNumDevice
    sync_batch_norm: bool = False
    num_trainers: int = 1
    trainer_id: int = 0
    async_mode: bool = False

    reduce_strategy: ReduceStrategy = ReduceStrategy.AllReduce
    cache_runtime_context: bool = False
    debug_graphviz_path: str = ""
    enable_auto_fusion: bool = False
    enable_backward_optimizer_op_deps: bool = True
    enable_inplace: bool = True
    enable_sequential_execution: bool = False
    fuse_all_optimizer_ops: bool = False
    fuse_all_reduce_ops: bool = True
    fuse_bn_act_ops: bool = False
    fuse_broadcast_ops: bool = True
    fuse_elewise_add_act_ops: bool = False
    fuse_relu_depthwise_conv: bool = False
    hierarchical_allreduce_inter_nranks: int = 0
    is_distribution: bool = False
    memory_optimize: bool | None = None
    mkldnn_enabled_op_types: set[str] = field(default_factory=set)
    nccl_comm_num: int = 1
    remove_unnecessary_lock: bool = True
    trainers_endpoints: list[str] = field(default_factory=list)
    use_hierarchical_allreduce: bool = False


class CompiledProgram:
    """A program as it is now, for `Executor.run`. Later edits to the program do not reach it."""

    def __init__(self, program_or_graph: Any, build_strategy: BuildStrategy | None = None) -> None:
        if not isinstance(program := program_or_graph, Program):
            raise ArgumentTypeError(
                f"CompiledProgram takes a Program, got {type(program_or_graph).__name__}"
            )
        self._program = program
        self._copy: Any = program if isinstance(program, traced.Program) else program.clone()
        self._build_strategy = build_strategy
        self._is_data_parallel = False
        self._loss_name: str | None = None
        self._places: list[Place] | None = None
        self._share_vars_from: CompiledProgram | None = None
        #: For the first place; None until the first run.
        self._executor: Executor | None = None

    def with_data_parallel(
        self,
        loss_name: str | None = None,
        build_strategy: BuildStrategy | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        share_vars_from: CompiledProgram | None = None,
        places: Any = None,
    ) -> CompiledProgram:
        """Share each batch among `places`, by default all of the executor's kind."""
        if self._is_data_parallel:
            raise ArgumentError("with_data_parallel has already been called on this program")
        if not isinstance(share_vars_from, CompiledProgram | None):
            raise ArgumentTypeError(
                f"share_vars_from must be a CompiledProgram, got {type(share_vars_from).__name__}"
            )
        self._places = None if places is None else places_of(places)
        self._is_data_parallel, self._loss_name = True, loss_name
        self._build_strategy = build_strategy or self._build_strategy
        self._exec_strategy, self._share_vars_from = exec_strategy, share_vars_from
        return self

    def _compile(self, scope: Scope, place: Place) -> Executor:
        """As in Paddle, the first run fixes the places and reads the strategy."""
        if not self._is_data_parallel:
            self._places = [place]
        elif self._places is None:
            self._places = cuda_places() if isinstance(place, CUDAPlace) else cpu_places()
        if len(self._places) > 1:
            raise UnsupportedError("several places")
        self._executor = Executor(self._places[0])
        return self._executor

    def _run_by(
        self,
        executor: Executor,
        feed: Any,
        fetches: Sequence[str],
        scope: Scope,
        return_numpy: bool,
        return_merged: bool,
        prune: bool,
        targets: Sequence[Operator],
    ) -> list[Any]:
        own = self._executor or self._compile(scope, executor.place)
        targets = [self._copy.global_block().ops[op.idx] for op in targets]
        found = own.run(
            self._copy,
            feed,
            [*fetches, *targets],
            scope=scope,
            return_numpy=return_numpy,
            use_prune=prune,
        )
        return found if return_merged else [[x] for x in found]
