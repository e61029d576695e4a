"""`CompiledProgram`: a program with the places that share its batches, and its strategies."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpugraph.core.places import CUDAPlace, Place
from gpugraph.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpugraph.fluid import _trainers
from gpugraph.fluid._replicas import LocalScopes, Replicas
from gpugraph.fluid._scope import Scope
from gpugraph.fluid._shares import merged, shares
from gpugraph.fluid.dataloader._feeds import places_of
from gpugraph.fluid.executor import Executor, delivered
from gpugraph.fluid.framework import Program, cpu_places, cuda_places
from gpugraph.graph import program as traced
from gpugraph.static import gradient_sums as sums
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
        self._scopes = LocalScopes()
        #: One for each place, from the first run on.
        self._executors: list[Executor] = []
        self._replicas: Replicas | None = None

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
        self._exec_strategy = exec_strategy
        if share_vars_from is not None:
            self._scopes = share_vars_from._scopes
        return self

    def _compile(self, scope: Scope, place: Place) -> Executor:
        """As in Paddle, the first run fixes the places and reads the strategy."""
        places = self._places if self._is_data_parallel else [place]
        places = places or (cuda_places() if isinstance(place, CUDAPlace) else cpu_places())
        if not isinstance(self._copy, traced.Program):
            self._copy = self._weighted(len(places), scope, places[0])
            if len(places) > 1:
                self._replicas = Replicas(self._copy, places, self._scopes)
        self._places, self._executors = places, [Executor(place) for place in places]
        return self._executors[0]

    def _weighted(self, count: int, scope: Scope, first: Place) -> Program:
        """The program for one share of a batch, which `count` places of each trainer have."""
        strategy, program = self._build_strategy or BuildStrategy(), self._copy
        scaling = BuildStrategy.GradientScaleStrategy(strategy.gradient_scale_strategy)
        trainers = 1 if _trainers.is_summed(program) else strategy.num_trainers
        if count * trainers == 1 and scaling is not scaling.Customized:
            return program  # type: ignore[no-any-return]
        if strategy.async_mode:
            raise UnsupportedError("async_mode is for parameter servers, which gpugraph lacks")
        if strategy.sync_batch_norm and count * trainers > 1:
            sums.check_batch_norm(program)
        program = program.clone()
        if sums.training_passes(program):
            if self._loss_name is None:
                raise ArgumentError("with_data_parallel needs loss_name for a program that trains")
            if scaling is not scaling.One:
                is_fed = scaling is scaling.Customized
                sums.weigh_losses(program, None if is_fed else 1 / (count * trainers))
            _trainers.sum_gradients(program, trainers)
            _trainers.broadcast_state(program, trainers, scope, first)
        return program  # type: ignore[no-any-return]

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
        first = self._executors[0] if self._executors else self._compile(scope, executor.place)
        targets = targets and self._own(targets)
        if len(self._executors) == 1:
            wanted = [*fetches, *targets]
            found = first.run(
                self._copy, feed, wanted, scope=scope, return_numpy=return_numpy, use_prune=prune
            )
            return found if return_merged else [[x] for x in found]
        if self._replicas is None:
            by_fetch = self._run_traced(feed, fetches, scope)
        else:
            by_fetch = self._replicas.run(feed, fetches, scope, prune, targets)
        pairs = zip(fetches, by_fetch, strict=True)
        if return_merged:
            return delivered(fetches, [merged(name, xs) for name, xs in pairs], return_numpy)
        return [delivered([name] * len(xs), xs, return_numpy) for name, xs in pairs]

    def _own(self, targets: Sequence[Operator]) -> list[Operator]:
        """Its copies of operators of the program."""
        wanted = [(op.type, op.inputs, op.outputs) for op in targets]
        ops = self._copy.global_block().ops
        return [op for op in ops if (op.type, op.inputs, op.outputs) in wanted]

    def _run_traced(self, feed: Any, fetches: Sequence[str], scope: Scope) -> list[Any]:
        """It keeps no state, so each share is a run of its own."""
        given = shares(feed, len(self._executors), self._copy.global_block().vars)
        found = [
            executor.run(self._copy, share, fetches, scope=scope, return_numpy=False)
            for executor, share in zip(self._executors, given, strict=False)
        ]
        return [[x._as_tensor() for x in each] for each in zip(*found, strict=True)]
