"""`DetectionMAP`, which both `fluid.metrics` and `fluid.evaluator` have."""

from __future__ import annotations

from functools import partial
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ModeError
from gpugraph.fluid._arguments import integer, number, stored
from gpugraph.fluid.initializer import Constant
from gpugraph.ops.detection.average_precision import detection_map
from gpugraph.ops.methods import astype
from gpugraph.ops.tensor.creation import fill_constant
from gpugraph.ops.tensor.shapes import concat
from gpugraph.static.builder import persistent
from gpugraph.static.program import Program, program_guard


class DetectionMAP:
    """Adds a detector's mean average precision to the program: of each batch, and of all so far."""

    def __init__(
        self,
        input: Tensor,
        gt_label: Tensor,
        gt_box: Tensor,
        gt_difficult: Tensor | None = None,
        class_num: int | None = None,
        background_label: int = 0,
        overlap_threshold: float = 0.5,
        evaluate_difficult: bool = True,
        ap_version: str = "integral",
    ) -> None:
        if state.place is not None:
            raise ModeError(
                "DetectionMAP keeps its counts in a static graph; inside `with guard():`, call "
                "fluid.layers.detection.detection_map"
            )
        if class_num is None:
            raise ArgumentError("DetectionMAP needs class_num, the number of classes")
        marks = [astype(x, gt_box.dtype) for x in (gt_label, gt_difficult) if x is not None]
        measure = partial(
            detection_map,
            input,
            concat([*marks, gt_box], axis=1),
            class_num=integer(class_num),
            overlap_threshold=number(overlap_threshold),
            evaluate_difficult=evaluate_difficult,
            ap_type=ap_version,
        )
        self.cur_map = measure()[0]
        stem = state.names("map_eval")

        def zeros(suffix: str, shape: list[int], dtype: Any) -> Tensor:
            return persistent(f"{state.names(stem)}_{suffix}", shape, dtype, Constant(0))

        self.states = [
            zeros("accum_pos_count", [class_num, 1], "int32"),
            zeros("accum_true_pos", [1, 2], gt_box.dtype),
            zeros("accum_false_pos", [1, 2], gt_box.dtype),
        ]
        self.has_state = zeros("has_state", [1], "int32")
        self.accum_map, *states = measure(self.has_state, *self.states)
        for result, target in zip(states, self.states, strict=True):
            stored(result, target)
        self._set_has_state(1)

    def _set_has_state(self, value: int) -> None:
        stored(fill_constant(shape=[1], dtype=VarType.INT32, value=value), self.has_state)

    def get_map_var(self) -> tuple[Tensor, Tensor]:
        """The variables for the present batch, and for all batches since the last reset."""
        return self.cur_map, self.accum_map

    def reset(self, executor: Any, reset_program: Program | None = None) -> None:
        """Forget the batches so far."""
        program = Program() if reset_program is None else reset_program
        with program_guard(program):
            self._set_has_state(0)
        executor.run(program)
