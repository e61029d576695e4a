"""Metrics that keep their counts in a static graph. `fluid.metrics` replaced them."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpugraph.core.modes import state
from gpugraph.errors import ModeError
from gpugraph.fluid import _namespace, layers
from gpugraph.fluid._detection_map import DetectionMAP
from gpugraph.static.program import Program, program_guard

__all__ = ["ChunkEvaluator", "DetectionMAP", "EditDistance", "Evaluator"]
__getattr__ = _namespace.explain_missing(__name__)


class Evaluator:
    """`states` are the variables that sum over batches, and `metrics` those of one batch."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        if state.place is not None:
            raise ModeError(
                f"{type(self).__name__} keeps its counts in a static graph; inside a guard, "
                "use the class of that name in fluid.metrics"
            )
        self.states: list[Any] = []
        self.metrics: list[Any] = []
        self._stem = kwargs.get("name") or state.names(name)

    def _create_state(self, suffix: str, dtype: Any, shape: list[int]) -> Any:
        name = f"{state.names(self._stem)}_{suffix}"
        self.states.append(layers.create_global_var(shape, 0, dtype, True, name=name))
        return self.states[-1]

    def _sum_of(self, suffix: str, count: Any) -> Any:
        total = self._create_state(suffix, count.dtype, [1])
        return layers.assign(total + count, total)

    def _totals(self, executor: Any, program: Program | None) -> Any:
        return executor.run(Program() if program is None else program, fetch_list=self.states)

    def reset(self, executor: Any, reset_program: Program | None = None) -> None:
        """Forget the batches so far."""
        program = Program() if reset_program is None else reset_program
        with program_guard(program):
            for total in self.states:
                layers.fill_constant(total.shape, total.dtype, 0, out=total)
        executor.run(program)

    def eval(self, executor: Any, eval_program: Program | None = None) -> Any:
        """The metrics of all batches since the last reset."""
        raise NotImplementedError(f"{type(self).__name__} must define eval")


def _ratios(*pairs: tuple[Any, Any]) -> tuple[Any, ...]:
    return tuple(np.array(a / b if b.item() else [0], "float32") for a, b in pairs)


class ChunkEvaluator(Evaluator):
    """The precision, recall and F1 of `layers.chunk_eval`."""

    def __init__(
        self,
        input: Any,
        label: Any,
        chunk_scheme: str,
        num_chunk_types: int,
        excluded_chunk_types: Any = None,
    ) -> None:
        super().__init__("chunk_eval")
        *self.metrics, inferred, labelled, correct = layers.chunk_eval(
            input, label, chunk_scheme, num_chunk_types, excluded_chunk_types
        )
        self.num_infer_chunks = self._sum_of("num_infer_chunks", inferred)
        self.num_label_chunks = self._sum_of("num_label_chunks", labelled)
        self.num_correct_chunks = self._sum_of("num_correct_chunks", correct)

    def eval(self, executor: Any, eval_program: Program | None = None) -> Any:
        inferred, labelled, correct = self._totals(executor, eval_program)
        return _ratios((correct, inferred), (correct, labelled), (2 * correct, inferred + labelled))


class EditDistance(Evaluator):
    """The mean of `layers.edit_distance`, and the share of the sequences that have any error."""

    def __init__(self, input: Any, label: Any, ignored_tokens: Any = None, **kwargs: Any) -> None:
        super().__init__("edit_distance", **kwargs)
        distances: Any
        distances, count = layers.edit_distance(input, label, ignored_tokens=ignored_tokens)
        wrong = layers.reduce_sum(layers.cast(distances != 0, "int64"))
        self.metrics = [layers.reduce_sum(distances), wrong]
        self.total_distance = self._sum_of("total_distance", self.metrics[0])
        self.seq_num = self._sum_of("seq_num", count)
        self.instance_error = self._sum_of("instance_error", wrong)

    def eval(self, executor: Any, eval_program: Program | None = None) -> Any:
        distance, count, wrong = self._totals(executor, eval_program)
        return _ratios((distance, count), (wrong, count))
