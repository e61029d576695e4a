"""Paddle's quantising tools store tensors that differ from what the program states for them.

Weights are integers where it states floats, and scales may have further axes.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.layout import DType, Shape
from gpugraph.core.dtypes import numpy_dtype
from gpugraph.formats.paddle.description import Description, nested
from gpugraph.graph.program import Op, Var

_LEVELS = (np.dtype(np.int8), np.dtype(np.int16))
#: The slots of scales and zero points. PIR numbers them.
_SCALES = ("Scale", "Scales", "InScale", "ZeroPoint", "1", "2")


def _step(op: Op, var: Var) -> NDArray[Any] | None:
    """What a level is worth, where the weights alone were quantised. An attribute tells."""
    given = op.attrs.get(f"{var.name}_quant_scale")
    if not (isinstance(given, list) and var.shape and all(type(n) is float for n in given)):
        return None
    axis = len(var.shape) - 1 if op.type == "mul" else 0
    if len(given) not in (1, var.shape[axis]):
        return None
    return np.array(given, np.float32).reshape(-1, *[1] * (len(var.shape) - axis - 1))


class QuantisedWeights:
    def __init__(self, description: Description) -> None:
        self._vars = description.vars
        self._scales: set[str] = set()
        #: For each weight that may be stored as integers, what to multiply them by.
        self._steps: dict[str, Any] = {}
        for op in nested(description.ops):
            if "quantize" in op.type:
                self._scales.update(*map(op.input, _SCALES), op.output("OutScale"))
            if op.type.startswith("dequantize_linear"):
                self._steps.update(dict.fromkeys(op.input("X") + op.input("0"), 1))
            for name in op.input_arg_names if "quantize_weight_bits" in op.attrs else ():
                if name in self._vars and (step := _step(op, self._vars[name])) is not None:
                    self._steps[name] = step

    def as_stated(self, name: str, shape: Shape, dtype: DType) -> tuple[Shape, DType]:
        """The shape and type that a stored tensor has once it is restored."""
        var = self._vars[name]
        if name in self._scales and math.prod(shape) == math.prod(var.shape):
            return var.shape, dtype
        if name in self._steps and dtype in _LEVELS and numpy_dtype(var.dtype).kind == "f":
            return shape, numpy_dtype(var.dtype)
        return shape, dtype

    def restored(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        shape, dtype = self.as_stated(name, array.shape, array.dtype)
        if dtype != array.dtype:
            array = np.multiply(array, self._steps[name], dtype=dtype)
        return array if shape == array.shape else array.reshape(shape)
