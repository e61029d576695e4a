"""Trains a saved inference model as a part of a dygraph network."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpugraph.backends.precision import is_float
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import new_parameter
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.formats.files import PathLike
from gpugraph.formats.paddle.programs import load_program
from gpugraph.graph.program import Op, on_place, one_or_list, run_op
from gpugraph.ops.declare import OPERATORS

__all__ = ["StaticModelRunner"]


def _in_training(op: Op) -> Op:
    return replace(op, attrs={**op.attrs, "is_test": False}) if op.has_attr("is_test") else op


class StaticModelRunner(Layer):
    """An inference model as a Layer. Each parameter has its variable's name, and then `@LOADED`."""

    def __init__(
        self,
        model_dir: PathLike,
        model_filename: PathLike | None = None,
        params_filename: PathLike | None = None,
    ) -> None:
        super().__init__()
        place = current_place("StaticModelRunner")
        self._program = program = load_program(model_dir, model_filename, params_filename)
        self._training_ops = list(map(_in_training, program.ops))
        statistics = {
            name
            for op in program.ops
            for slot in OPERATORS[op.type].updates.values()
            for name in op.inputs.get(slot, ())
        }
        for name, weight in program._weights.items():
            parameter = new_parameter(
                on_place(weight, place),
                f"{name}@LOADED",
                trainable=True,
                optimize_attr={"learning_rate": 1.0},
                regularizer=None,
                do_model_average=False,
            )
            parameter.stop_gradient = name in statistics or not is_float(weight._dtype)
            self.add_parameter(parameter.name, parameter)

    def forward(self, *args: Any) -> Any:
        program, place = self._program, current_place("StaticModelRunner")
        feeds = [on_place(value, place) for value in program._in_feed_order(args)]
        program._check_feeds([(x._shape, x._dtype) for x in feeds])
        values: dict[str, Any] = {x: self._parameters[f"{x}@LOADED"] for x in program._weights}
        values.update(zip(program.feed_names, feeds, strict=True))
        for op in self._training_ops if self.training else program.ops:
            run_op(op, values)
        return one_or_list([values[name] for name in program.fetch_names])
