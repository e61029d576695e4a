"""Probability distributions. Their parameters are tensors, or numbers that become float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError, UnsupportedError
from gpugraph.fluid._arguments import integers, shape_for
from gpugraph.fluid.layers._creation import assign, eye, zeros_like
from gpugraph.fluid.layers._elementwise import cast, elementwise_pow, exp, log, logical_and, square
from gpugraph.fluid.layers._random import gaussian_random, uniform_random
from gpugraph.fluid.layers._reduction import reduce_max, reduce_sum
from gpugraph.fluid.layers._tensor import reshape
from gpugraph.ops import checks
from gpugraph.ops.math import products

__all__ = ["Categorical", "MultivariateNormalDiag", "Normal", "Uniform"]

_LOG_TWO_PI = math.log(2 * math.pi)


def _parameters(*given: Any) -> list[Any]:
    """Tensors as they are. Numbers are broadcast against each other, as in Paddle."""
    tensors = sum(isinstance(value, Tensor) for value in given)
    if tensors == len(given):
        return list(given)
    if tensors:
        raise ArgumentError("the parameters of a distribution must all be Tensors, or none of them")
    arrays = [np.atleast_1d(np.asarray(value)) for value in given]
    if any(array.dtype.kind not in "fiu" for array in arrays):
        raise ArgumentTypeError("the parameters of a distribution must be numbers or Tensors")
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
    except ValueError:
        shapes = " and ".join(str(list(array.shape)) for array in arrays)
        raise ShapeError(f"parameters of shapes {shapes} do not broadcast") from None
    return [assign(np.broadcast_to(array, shape).astype(np.float32)) for array in arrays]


class Distribution:
    """Base class. Each distribution has only some of these methods, as in Paddle."""

    def _lacks(self, method: str) -> UnsupportedError:
        return UnsupportedError(f"{type(self).__name__} has no {method} in Paddle 1.8")

    def _check_kind(self, other: Any, kind: type) -> None:
        if not isinstance(other, kind):
            raise ArgumentTypeError(f"other is a {type(other).__name__}, not a {kind.__name__}")

    def sample(self, shape: Sequence[int] = (), seed: int = 0) -> Tensor:
        """Draws with the axes of `shape` before those of the parameters."""
        raise self._lacks("sample")

    def entropy(self) -> Any:
        """The entropy, in nats."""
        raise self._lacks("entropy")

    def kl_divergence(self, other: Any) -> Any:
        """The Kullback-Leibler divergence from this distribution to one of its kind."""
        raise self._lacks("kl_divergence")

    def log_prob(self, value: Any) -> Any:
        """The logarithm of the density at `value`."""
        raise self._lacks("log_prob")


def _drawn(
    noise: Callable[..., Tensor], shape: Sequence[int], origin: Any, spread: Any, plain: bool
) -> Tensor:
    """`origin + spread * noise`. `plain` numbers as parameters add no axis."""
    sizes, spread = integers(shape), spread + zeros_like(origin)
    out: Tensor = noise([*sizes, *shape_for(spread)], dtype=spread.dtype) * spread + origin
    return reshape(out, sizes or [1]) if plain else out


class Uniform(Distribution):
    """The uniform distribution between `low` and `high`."""

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = _parameters(low, high)
        self._plain = np.isscalar(low) and np.isscalar(high)

    def sample(self, shape: Sequence[int] = (), seed: int = 0) -> Tensor:
        noise = partial(uniform_random, min=0.0, max=1.0, seed=seed)
        return _drawn(noise, shape, self.low, self.high - self.low, self._plain)

    def log_prob(self, value: Any) -> Any:
        checks.tensor("log_prob: value", value)
        inside = cast(logical_and(value > self.low, value < self.high), value.dtype)
        return log(inside) - self.entropy()

    def entropy(self) -> Any:
        return log(self.high - self.low)


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    def __init__(self, loc: Any, scale: Any) -> None:
        self.loc, self.scale = _parameters(loc, scale)
        self._plain = np.isscalar(loc) and np.isscalar(scale)

    def sample(self, shape: Sequence[int] = (), seed: int = 0) -> Tensor:
        return _drawn(partial(gaussian_random, seed=seed), shape, self.loc, self.scale, self._plain)

    def log_prob(self, value: Any) -> Any:
        checks.tensor("log_prob: value", value)
        return square((value - self.loc) / self.scale) * -0.5 - log(self.scale) - _LOG_TWO_PI / 2

    def entropy(self) -> Any:
        return log(self.scale + zeros_like(self.loc)) + (1 + _LOG_TWO_PI) / 2

    def kl_divergence(self, other: Normal) -> Any:
        self._check_kind(other, Normal)
        ratio, gap = self.scale / other.scale, (self.loc - other.loc) / other.scale
        return (square(ratio) + square(gap) - 1 - log(square(ratio))) * 0.5


class Categorical(Distribution):
    """A distribution over the last axis of `logits`. Results keep that axis, at length 1."""

    def __init__(self, logits: Any) -> None:
        (self.logits,) = _parameters(logits)

    def _logarithms(self) -> Any:
        shifted = self.logits - reduce_max(self.logits, -1, True)
        return shifted - log(reduce_sum(exp(shifted), -1, True))

    def entropy(self) -> Any:
        own = self._logarithms()
        return reduce_sum(exp(own) * own, -1, True) * -1

    def kl_divergence(self, other: Categorical) -> Any:
        self._check_kind(other, Categorical)
        own = self._logarithms()
        return reduce_sum(exp(own) * (own - other._logarithms()), -1, True)


class MultivariateNormalDiag(Distribution):
    """The normal distribution with mean `loc` and the diagonal covariance matrix `scale`.

    A `loc` that is not a tensor is broadcast to the matrix, and the divergence then has that shape.
    """

    def __init__(self, loc: Any, scale: Any) -> None:
        self.loc, self.scale = _parameters(loc, scale)
        checks.rank("scale", self.scale, 2, 2, "a diagonal matrix")
        self._size = self.scale.shape[0]
        checks.shape("scale", self.scale, (self._size,) * 2, "for a diagonal matrix")
        self._identity: Any = eye(self._size, dtype=self.scale.dtype)

    def _log_determinant(self) -> Any:
        return reduce_sum(log(self.scale + (1 - self._identity)))

    def entropy(self) -> Any:
        return (self._log_determinant() + self._size * (1 + _LOG_TWO_PI)) * 0.5

    def kl_divergence(self, other: MultivariateNormalDiag) -> Any:
        self._check_kind(other, MultivariateNormalDiag)
        inverse, gap = elementwise_pow(other.scale, 1 - 2 * other._identity), other.loc - self.loc
        distance = products.matmul(products.matmul(gap, inverse), gap)
        volume = other._log_determinant() - self._log_determinant()
        return (distance + reduce_sum(inverse * self.scale) + volume - self._size) * 0.5
