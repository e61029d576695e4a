"""The first values of parameters. A `seed` of 0 draws from the stream that `gpugraph.seed` sets."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import VarType, numpy_dtype
from gpugraph.core.tensor import Tensor, to_variable
from gpugraph.errors import ShapeError
from gpugraph.ops import creation

__all__ = [
    "MSRA",
    "Constant",
    "ConstantInitializer",
    "Initializer",
    "MSRAInitializer",
    "Normal",
    "NormalInitializer",
    "NumpyArrayInitializer",
    "TruncatedNormal",
    "TruncatedNormalInitializer",
    "Uniform",
    "UniformInitializer",
    "Xavier",
    "XavierInitializer",
]


class Initializer(ABC):
    """Base class of the initializers."""

    @abstractmethod
    def _make(self, shape: Shape, dtype: VarType) -> Tensor: ...


@dataclass
class ConstantInitializer(Initializer):
    """Every element is `value`."""

    value: float = 0.0
    force_cpu: bool = False

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        return creation.fill_constant(shape=shape, dtype=dtype, value=float(self.value))


@dataclass
class UniformInitializer(Initializer):
    """Uniform between `low` and `high`."""

    low: float = -1.0
    high: float = 1.0
    seed: int = 0

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        return creation.uniform_random(
            shape=shape, dtype=dtype, min=float(self.low), max=float(self.high), seed=self.seed
        )


@dataclass
class NormalInitializer(Initializer):
    """Normal with mean `loc` and standard deviation `scale`."""

    loc: float = 0.0
    scale: float = 1.0
    seed: int = 0

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        return creation.gaussian_random(
            shape=shape, dtype=dtype, mean=float(self.loc), std=float(self.scale), seed=self.seed
        )


class TruncatedNormalInitializer(NormalInitializer):
    """Normal, within twice `scale` of `loc`."""

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        return creation.truncated_gaussian_random(
            shape=shape, dtype=dtype, mean=float(self.loc), std=float(self.scale), seed=self.seed
        )


def _fans(shape: Shape) -> tuple[int, int]:
    """The inputs and outputs of each unit: a matrix is [in, out], a filter [out, in, ...]."""
    if len(shape) <= 2:
        return (shape[0], shape[-1]) if shape else (1, 1)
    field = math.prod(shape[2:])
    return shape[1] * field, shape[0] * field


def _of_variance(variance: float, uniform: bool, seed: int) -> Initializer:
    if uniform:
        limit = math.sqrt(3 * variance)
        return UniformInitializer(-limit, limit, seed)
    return NormalInitializer(0.0, math.sqrt(variance), seed)


@dataclass
class XavierInitializer(Initializer):
    """Variance 2 / (fan_in + fan_out); the default for weights."""

    uniform: bool = True
    fan_in: float | None = None
    fan_out: float | None = None
    seed: int = 0

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        fan_in, fan_out = _fans(shape)
        total = (self.fan_in or fan_in) + (self.fan_out or fan_out)
        return _of_variance(2 / total, self.uniform, self.seed)._make(shape, dtype)


@dataclass
class MSRAInitializer(Initializer):
    """Variance 2 / fan_in."""

    uniform: bool = True
    fan_in: float | None = None
    seed: int = 0

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        variance = 2 / (self.fan_in or _fans(shape)[0])
        return _of_variance(variance, self.uniform, self.seed)._make(shape, dtype)


@dataclass(eq=False)
class NumpyArrayInitializer(Initializer):
    """A copy of `value`, converted to the parameter's dtype."""

    value: NDArray[Any]

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        values = np.asarray(self.value, numpy_dtype(dtype))
        if values.squeeze().shape != tuple(n for n in shape if n != 1):
            raise ShapeError(
                f"NumpyArrayInitializer: value has shape {list(values.shape)}, "
                f"expected the parameter's {list(shape)}"
            )
        return to_variable(values.reshape(shape), zero_copy=False)


Constant = ConstantInitializer
Uniform = UniformInitializer
Normal = NormalInitializer
TruncatedNormal = TruncatedNormalInitializer
Xavier = XavierInitializer
MSRA = MSRAInitializer
