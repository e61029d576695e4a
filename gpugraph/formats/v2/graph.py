"""Collects the operators and weights that stand for a v2 network.

In v2 every value is a matrix of flattened rows. Here an image keeps its axes until a layer needs
another view of it, so that a batch norm follows its convolution directly and can be folded.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import VarType
from gpugraph.graph.program import Op, Var

_OUTPUT_SLOTS = {"conv2d": "Output", "conv2d_transpose": "Output", "batch_norm": "Y"}
#: Paddle's attributes are 32-bit.
LARGEST = 2**31 - 1


class Damaged(Exception):
    """Carries what is wrong with a layer, worded to follow its name."""


class LayerResult(NamedTuple):
    name: str
    #: Without the batch axis.
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Graph:
    def __init__(self, model: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.ops: list[Op] = []
        self.vars: dict[str, Var] = {}
        self.weights: dict[str, NDArray[Any]] = {}
        #: The name of the layer that is being translated.
        self.layer = ""
        self._arrays = arrays
        self._reserved = {layer.name for layer in model.layers}
        self._count = 0

    def _fresh(self, name: str) -> str:
        while name in self.vars or name in self._reserved:
            name += "_"
        return name

    def declare(self, name: str, shape: Shape) -> LayerResult:
        self.vars[name] = Var(name, (-1, *shape), VarType.FP32)
        return LayerResult(name, shape)

    def parameter(self, name: str, shape: Shape) -> NDArray[Any]:
        if name not in self._arrays:
            raise Damaged(f"needs the parameter '{name}', which the file lacks")
        if self._arrays[name].size != math.prod(shape):
            raise Damaged(
                f"needs {name} as {list(shape)}, but it has {self._arrays[name].size} values"
            )
        return self._arrays[name].reshape(shape).astype(np.float32, copy=False)

    def constant(self, name: str, values: NDArray[Any]) -> str:
        """A shared parameter stays one variable, unless its readers need it in different forms."""
        if name in self.weights and np.array_equal(self.weights[name], values):
            return name
        name = self._fresh(name)
        self.weights[name] = values
        self.vars[name] = Var(name, values.shape, VarType.FP32, persistable=True)
        return name

    def weight(self, name: str, shape: Shape) -> str:
        return self.constant(name, self.parameter(name, shape))

    def emit(
        self,
        kind: str,
        inputs: Mapping[str, str | list[str]],
        result: Shape,
        name: str | None = None,
        **attrs: Any,
    ) -> LayerResult:
        self._count += 1
        out = self.declare(name or self._fresh(f"{self.layer}.tmp_{self._count}"), result)
        slots = {slot: [v] if isinstance(v, str) else v for slot, v in inputs.items()}
        self.ops.append(Op(kind, slots, {_OUTPUT_SLOTS.get(kind, "Out"): [out.name]}, attrs))
        return out

    def unary(self, kind: str, x: LayerResult, **attrs: Any) -> LayerResult:
        return self.emit(kind, {"X": x.name}, x.shape, **attrs)

    def binary(self, kind: str, x: LayerResult, y: str, axis: int = -1) -> LayerResult:
        return self.emit(f"elementwise_{kind}", {"X": x.name, "Y": y}, x.shape, axis=axis)

    def view(self, x: LayerResult, shape: Shape, name: str | None = None) -> LayerResult:
        if math.prod(shape) != x.size:
            raise Damaged(f"takes its input of {x.size} values as {list(shape)}")
        if shape == x.shape and name is None:
            return x
        return self.emit("reshape2", {"X": x.name}, shape, name, shape=[-1, *shape])

    def total(self, parts: Sequence[LayerResult]) -> LayerResult:
        result = max(parts, key=lambda part: len(part.shape))
        result, *others = (self.view(part, result.shape) for part in parts)
        for other in others:
            result = self.binary("add", result, other.name)
        return result

    def biased(self, layer: Any, x: LayerResult, shape: Shape) -> LayerResult:
        name = layer.bias_parameter_name
        return self.binary("add", x, self.weight(name, shape), axis=1) if name else x
