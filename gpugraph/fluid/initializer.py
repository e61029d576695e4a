"""The first values of parameters. A `seed` of 0 draws from the stream that `gpugraph.seed` sets."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import VarType, numpy_dtype
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.fluid._arguments import from_array
from gpugraph.ops import random
from gpugraph.ops.tensor import creation
from gpugraph.static.builder import initialize
from gpugraph.static.variable import Variable

__all__ = [
    "MSRA",
    "Bilinear",
    "BilinearInitializer",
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
    "force_init_on_cpu",
    "init_on_cpu",
]


@contextlib.contextmanager
def init_on_cpu() -> Iterator[None]:
    """Paddle 1.6's hint of where to keep constants. Tensors stay on the guard's place."""
    yield


def force_init_on_cpu() -> bool:
    """False, since tensors are always made on the guard's place."""
    return False


def _fans(shape: Shape) -> tuple[int, int]:
    """The inputs and outputs of each unit: a matrix is [in, out], a filter [out, in, ...]."""
    if len(shape) <= 2:
        return (shape[0], shape[-1]) if shape else (1, 1)
    field = math.prod(shape[2:])
    return shape[1] * field, shape[0] * field


class Initializer:
    """Base class of the initializers. A subclass of yours defines `__call__`."""

    def __call__(self, var: Tensor, block: Any = None) -> Any:
        """Give `var` new values; in a static graph, by an operator at the start of `block`."""
        if not isinstance(var, Tensor):
            raise ArgumentTypeError(f"an initializer takes a Tensor, got {type(var).__name__}")
        make = partial(self._make, var._shape, var.dtype)
        if isinstance(var, Variable):
            return initialize(var, var.block if block is None else block, make)
        return var.set_value(make())

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no __call__ method")

    def _compute_fans(self, var: Tensor) -> tuple[int, int]:
        return _fans(var._shape)

    def __repr__(self) -> str:
        settings = (f"{name.lstrip('_')}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(settings)})"


class ConstantInitializer(Initializer):
    """Every element is `value`."""

    def __init__(self, value: float = 0.0, force_cpu: bool = False) -> None:
        self._value, self._force_cpu = value, force_cpu

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        return creation.fill_constant(shape=shape, dtype=dtype, value=float(self._value))


class UniformInitializer(Initializer):
    """Uniform between `low` and `high`, but for `diag_num` elements, `diag_step` + 1 apart."""

    def __init__(
        self,
        low: float = -1.0,
        high: float = 1.0,
        seed: int = 0,
        diag_num: int = 0,
        diag_step: int = 0,
        diag_val: float = 1.0,
    ) -> None:
        if high < low:
            raise ArgumentError(f"Uniform: low is {low}, which is above high, {high}")
        if (diag_num > 0) != (diag_step > 0):
            raise ArgumentError("Uniform: diag_num and diag_step must both be positive, or neither")
        self._low, self._high, self._seed = low, high, seed
        self._diag_num, self._diag_step, self._diag_val = diag_num, diag_step, diag_val

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        out = random.uniform_random(
            shape=shape, dtype=dtype, min=float(self._low), max=float(self._high), seed=self._seed
        )
        if self._diag_num <= 0:
            return out
        positions = np.arange(self._diag_num) * (self._diag_step + 1)
        if positions[-1] >= math.prod(shape):
            raise ShapeError(f"Uniform: the diagonal does not fit in shape {list(shape)}")
        kept = np.ones(shape, numpy_dtype(dtype))
        kept.flat[positions] = 0
        diagonal: Tensor = from_array((1 - kept) * kept.dtype.type(self._diag_val))
        mask: Tensor = from_array(kept)
        return out * mask + diagonal


class NormalInitializer(Initializer):
    """Normal with mean `loc` and standard deviation `scale`."""

    def __init__(self, loc: float = 0.0, scale: float = 1.0, seed: int = 0) -> None:
        self._mean, self._std_dev, self._seed = loc, scale, seed

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        mean, std = float(self._mean), float(self._std_dev)
        return random.gaussian_random(shape=shape, dtype=dtype, mean=mean, std=std, seed=self._seed)


class TruncatedNormalInitializer(NormalInitializer):
    """Normal, within twice `scale` of `loc`."""

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        mean, std = float(self._mean), float(self._std_dev)
        return random.truncated_gaussian_random(
            shape=shape, dtype=dtype, mean=mean, std=std, seed=self._seed
        )


def _of_variance(variance: float, uniform: bool, seed: int) -> Initializer:
    if uniform:
        limit = math.sqrt(3 * variance)
        return UniformInitializer(-limit, limit, seed)
    return NormalInitializer(0.0, math.sqrt(variance), seed)


class XavierInitializer(Initializer):
    """Variance 2 / (fan_in + fan_out); the default for weights."""

    def __init__(
        self,
        uniform: bool = True,
        fan_in: float | None = None,
        fan_out: float | None = None,
        seed: int = 0,
    ) -> None:
        self._uniform, self._fan_in, self._fan_out, self._seed = uniform, fan_in, fan_out, seed

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        fans = zip((self._fan_in, self._fan_out), _fans(shape), strict=True)
        total = sum(found if given is None else given for given, found in fans)
        return _of_variance(2 / total, self._uniform, self._seed)._make(shape, dtype)


class MSRAInitializer(Initializer):
    """Variance 2 / fan_in."""

    def __init__(self, uniform: bool = True, fan_in: float | None = None, seed: int = 0) -> None:
        self._uniform, self._fan_in, self._seed = uniform, fan_in, seed

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        variance = 2 / (self._fan_in or _fans(shape)[0])
        return _of_variance(variance, self._uniform, self._seed)._make(shape, dtype)


class BilinearInitializer(Initializer):
    """Square filters with which a transposed convolution enlarges an image."""

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        if len(shape) != 4 or shape[2] != shape[3]:
            raise ShapeError(f"Bilinear: the shape is {list(shape)}, expected [m, n, size, size]")
        size = shape[3]
        reach = (size + 1) // 2
        centre = (2 * reach - 1 - reach % 2) / 2
        rows, columns = np.indices((size, size))
        # On Python 3, Paddle's rows slant, since it does not round their number down.
        down, across = (1 - abs(n - centre) / reach for n in (rows + columns / size, columns))
        return NumpyArrayInitializer(np.broadcast_to(down * across, shape))._make(shape, dtype)


class NumpyArrayInitializer(Initializer):
    """A copy of `value` in the parameter's dtype. A new parameter takes its shape too."""

    def __init__(self, value: NDArray[Any]) -> None:
        self._value = value

    def _make(self, shape: Shape, dtype: VarType) -> Tensor:
        values = np.asarray(self._value, numpy_dtype(dtype))
        return cast(Tensor, from_array(np.atleast_1d(values)))


Constant = ConstantInitializer
Uniform = UniformInitializer
Normal = NormalInitializer
TruncatedNormal = TruncatedNormalInitializer
Xavier = XavierInitializer
MSRA = MSRAInitializer
Bilinear = BilinearInitializer
