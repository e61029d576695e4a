"""Averages of a static graph's parameters over its steps, which can stand in for them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpugraph.backends.precision import is_float
from gpugraph.core.modes import state
from gpugraph.errors import ArgumentError
from gpugraph.fluid import layers
from gpugraph.fluid.optimizer._base import Decay, Optimizer
from gpugraph.fluid.optimizer._building import require_static
from gpugraph.ops import checks
from gpugraph.static.program import Program, default_main_program, program_guard
from gpugraph.static.variable import Parameter, Variable

_STEP_COUNTER = "@EMA_STEP_COUNTER@"
#: After so many steps a sum is set aside and begun anew, before it is too large to add to.
_STEPS_IN_A_SUM = 16384


def _averaged() -> list[Parameter]:
    every = default_main_program().global_block().all_parameters()
    return [p for p in every if p.do_model_average in (None, True) and is_float(p._dtype)]


def _own(var: Variable) -> Any:
    """A persistable variable, as one of the default program."""
    return default_main_program().global_block().own(var)


class _Average:
    def _add_programs(self, backups: dict[str, Parameter]) -> None:
        """`backups` has the parameters, each under the name that it is set aside by."""
        self.apply_program, self.restore_program = Program(), Program()
        for name, p in backups.items():
            described = {"name": name, "shape": p.shape, "dtype": p.dtype, "persistable": True}
            with program_guard(self.apply_program):
                backup = self.apply_program.global_block().create_var(**described)
                layers.assign(_own(p), backup)
                layers.assign(self._average_of(p), _own(p))
            with program_guard(self.restore_program):
                layers.assign(_own(backup), _own(p))

    def _average_of(self, parameter: Parameter) -> Any:
        raise NotImplementedError

    @contextmanager
    def apply(self, executor: Any, need_restore: bool = True) -> Iterator[None]:
        """Give the parameters in the scope their averages, by default until the block ends."""
        executor.run(self.apply_program)
        try:
            yield
        finally:
            if need_restore:
                self.restore(executor)

    def restore(self, executor: Any) -> None:
        """Give the parameters the values that they had before `apply`."""
        executor.run(self.restore_program)


class ExponentialMovingAverage(_Average):
    """Follows each parameter by `average = decay * average + (1 - decay) * parameter`, from zero.

    With `thres_steps`, the decay is at most `(1 + thres_steps) / (10 + thres_steps)`.
    """

    def __init__(
        self, decay: float = 0.999, thres_steps: Any = None, name: str | None = None
    ) -> None:
        require_static(self)
        if not 0 <= decay < 1:
            raise ArgumentError(f"ExponentialMovingAverage: decay is {decay}, expected [0, 1)")
        if thres_steps is not None:
            checks.tensor("ExponentialMovingAverage: thres_steps", thres_steps)
        self._decay, self._name, self._parameters = decay, name or "", _averaged()
        with default_main_program()._lr_schedule_guard():
            rate = layers.create_global_var(
                [1], decay, "float32", True, name="scheduled_ema_decay_rate"
            )
            if thres_steps is not None and is_float(thres_steps._dtype):
                limit = layers.cast((thres_steps + 1.0) / (thres_steps + 10.0), "float32")
                layers.assign(layers.clip(layers.reshape(limit, [1]), 0, decay), rate)
            elif thres_steps is not None:
                warnings.warn(
                    "ExponentialMovingAverage: as in Paddle 1.8, thres_steps of integers have no "
                    "effect; cast them to float32",
                    stacklevel=2,
                )
        self._decay_var: Any = rate
        self._ema_vars: dict[str, Any] = {
            p.name: layers.create_global_var(
                p.shape, 0, p.dtype, True, name=state.names(f"{self._name}{p.name}_ema")
            )
            for p in self._parameters
        }
        with program_guard(Program()):
            self._steps: Any = layers.create_global_var([1], 0, "int64", True, name=_STEP_COUNTER)
        self._add_programs(
            {state.names(f"{self._name}{p.name}.ema_tmp"): p for p in self._parameters}
        )

    def _average_of(self, parameter: Parameter) -> Any:
        """Corrected for its start from zero. Paddle stores that, and so corrects it again later."""
        steps = layers.clip(layers.cast(_own(self._steps), "float32"), 1, 2**63)
        start: Any = layers.elementwise_pow(_own(self._decay_var), steps)
        return _own(self._ema_vars[parameter.name]) / (1 - start)

    def update(self) -> None:
        """Append the operators that move the averages on. Call it after `minimize`."""
        with default_main_program()._optimized_guard():
            layers.autoincreased_step_counter(_STEP_COUNTER)
            keep = _own(self._decay_var)
            gain = 1 - keep
            for p in self._parameters:
                average = _own(self._ema_vars[p.name])
                layers.assign(average * keep + _own(p) * gain, average)


class ModelAverage(_Average, Optimizer):
    """The mean of each parameter over the present window of steps and the one before it.

    A window ends when it has `average_window_rate` of all steps so far, within the two limits.
    """

    def __init__(
        self,
        average_window_rate: float,
        min_average_window: int = 10000,
        max_average_window: int = 10000,
        regularization: Decay = None,
        name: str | None = None,
    ) -> None:
        require_static(self)
        super().__init__(0.0, regularization=regularization, name=name)
        self.average_window = self._number("average_window_rate", average_window_rate)
        self.min_average_window, self.max_average_window = min_average_window, max_average_window
        for p in (parameters := _averaged()):
            with default_main_program()._optimized_guard([p]):
                self._accumulate(p)
        self._add_programs({state.names(f"{p.name}.tmp"): p for p in parameters})

    def _accumulate(self, p: Any) -> None:
        add: Any = self._add_accumulator
        recent, earlier, last = (add(f"sum_{i}", p) for i in (1, 2, 3))
        count, last_count, steps = (
            add(name, p, "int64", shape=[1])
            for name in ("num_accumulates", "old_num_accumulates", "num_updates")
        )
        layers.increment(count)
        layers.increment(steps)
        share = layers.cast(layers.cast(steps, "float32") * self.average_window, "int64")
        long_enough = layers.logical_or(count >= share, count >= self.max_average_window)
        ends = layers.logical_and(long_enough, count >= self.min_average_window)
        # Factors of 0 and 1 choose, so that no step has to read a value.
        closes, stays = layers.cast(ends, p.dtype), layers.cast(layers.logical_not(ends), p.dtype)
        moves: Any = layers.cast(steps % _STEPS_IN_A_SUM == 0, p.dtype)
        total = recent + p
        layers.assign((total + earlier) * closes + last * stays, last)
        layers.assign((total * moves + earlier) * stays, earlier)
        layers.assign(total * ((1 - moves) * stays), recent)
        ended = layers.cast(ends, "int64")
        layers.assign(last_count + (count - last_count) * ended, last_count)
        layers.assign(count - count * ended, count)

    def _average_of(self, parameter: Parameter) -> Any:
        def total(*names: str) -> Any:
            return layers.sums([_own(self._slot_table(x)[parameter.name]) for x in names])  # type: ignore[arg-type]

        return total("sum_1", "sum_2", "sum_3") / total("num_accumulates", "old_num_accumulates")
