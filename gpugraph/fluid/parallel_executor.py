"""`ParallelExecutor`: the older form of `CompiledProgram.with_data_parallel`."""

from __future__ import annotations

import copy
from typing import Any

from gpugraph.errors import ArgumentTypeError
from gpugraph.fluid.compiler import BuildStrategy, CompiledProgram, ExecutionStrategy
from gpugraph.fluid.executor import Executor, Scope, global_scope
from gpugraph.fluid.framework import Program, cpu_places, cuda_places, default_main_program

__all__ = ["BuildStrategy", "ExecutionStrategy", "ParallelExecutor"]


class ParallelExecutor:
    """Runs one program, with each batch shared among all the GPUs or all the CPU places."""

    _compiled_program: CompiledProgram

    def __init__(
        self,
        use_cuda: bool,
        loss_name: str | None = None,
        main_program: Program | None = None,
        share_vars_from: ParallelExecutor | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        build_strategy: BuildStrategy | None = None,
        num_trainers: int = 1,
        trainer_id: int = 0,
        scope: Scope | None = None,
    ) -> None:
        if not isinstance(share_vars_from, ParallelExecutor | None):
            raise ArgumentTypeError(
                f"share_vars_from must be a ParallelExecutor, got {type(share_vars_from).__name__}"
            )
        if num_trainers != 1:
            build_strategy = copy.copy(build_strategy or BuildStrategy())
            build_strategy.num_trainers, build_strategy.trainer_id = num_trainers, trainer_id
        self._places = cuda_places() if use_cuda else cpu_places()
        self._scope = global_scope() if scope is None else scope
        self._exe = Executor(self._places[0])
        program = default_main_program() if main_program is None else main_program
        shared = None if share_vars_from is None else share_vars_from._compiled_program
        self._compiled_program = CompiledProgram(program).with_data_parallel(
            loss_name, build_strategy, exec_strategy, shared, self._places
        )

    def run(
        self, fetch_list: Any, feed: Any = None, feed_dict: Any = None, return_numpy: bool = True
    ) -> list[Any]:
        """As `Executor.run`, but with the fetches first. `feed_dict` is an older name of `feed`."""
        return self._exe.run(
            self._compiled_program,
            feed_dict if feed is None else feed,
            fetch_list,
            scope=self._scope,
            return_numpy=return_numpy,
        )

    @property
    def device_count(self) -> int:
        return len(self._places)

    def drop_local_exe_scopes(self) -> None:
        """Nothing is left to drop: a run keeps no temporary values."""
