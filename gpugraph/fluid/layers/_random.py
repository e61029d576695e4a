"""Random tensors. A `seed` other than 0 gives the same numbers at every call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.core.dtypes import var_type
from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import (
    Sizes,
    integer,
    integers,
    late_integer,
    late_integers,
    number,
    stored,
    with_free_batch,
)
from gpugraph.fluid.layers._creation import chosen_dtype, delivered
from gpugraph.ops import random
from gpugraph.ops.math import unary

__all__ = [
    "gaussian_random",
    "gaussian_random_batch_size_like",
    "randint",
    "randn",
    "random_crop",
    "randperm",
    "sampling_id",
    "uniform_random",
    "uniform_random_batch_size_like",
]


def uniform_random(
    shape: Sizes, dtype: Any = "float32", min: float = -1.0, max: float = 1.0, seed: int = 0
) -> Tensor:
    """Uniform random numbers."""
    return random.uniform_random(
        shape=late_integers(shape),
        dtype=var_type(dtype),
        min=number(min),
        max=number(max),
        seed=seed,
    )


def gaussian_random(
    shape: Sizes, mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: Any = "float32"
) -> Tensor:
    """Normal random numbers."""
    return random.gaussian_random(
        shape=late_integers(shape),
        dtype=var_type(dtype),
        mean=number(mean),
        std=number(std),
        seed=seed,
    )


def uniform_random_batch_size_like(
    input: Tensor,
    shape: Sequence[int],
    dtype: Any = "float32",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
) -> Tensor:
    """`uniform_random`, with one length taken from `input`."""
    return random.uniform_random_batch_size_like(
        input,
        **with_free_batch(shape, input_dim_idx, output_dim_idx),
        min=number(min),
        max=number(max),
        seed=seed,
        dtype=var_type(dtype),
    )


def gaussian_random_batch_size_like(
    input: Tensor,
    shape: Sequence[int],
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: Any = "float32",
) -> Tensor:
    """`gaussian_random`, with one length taken from `input`."""
    return random.gaussian_random_batch_size_like(
        input,
        **with_free_batch(shape, input_dim_idx, output_dim_idx),
        mean=number(mean),
        std=number(std),
        seed=seed,
        dtype=var_type(dtype),
    )


def randn(
    shape: Sizes,
    out: Tensor | None = None,
    dtype: Any = None,
    device: str | None = None,
    stop_gradient: bool = True,
    name: str | None = None,
) -> Tensor:
    """Standard normal numbers, by default of float32."""
    numbers = gaussian_random(shape, dtype=chosen_dtype(dtype, out, "float32"))
    return delivered(numbers, out, device, stop_gradient)


def randint(
    low: int,
    high: int | None = None,
    shape: Sizes | None = None,
    out: Tensor | None = None,
    dtype: Any = None,
    device: str | None = None,
    stop_gradient: bool = False,
    seed: int = 0,
    name: str | None = None,
) -> Tensor:
    """Integers from `low` up to, but without, `high`; or from 0 up to `low`."""
    low, high = integers([0, low] if high is None else [low, high])
    numbers = random.randint(
        shape=[1] if shape is None else late_integers(shape),
        low=low,
        high=high,
        dtype=var_type(chosen_dtype(dtype, out, "int64")),
        seed=seed,
    )
    return delivered(numbers, out, device, stop_gradient)


def randperm(
    n: int,
    out: Tensor | None = None,
    dtype: Any = "int64",
    device: str | None = None,
    stop_gradient: bool = True,
    seed: int = 0,
) -> Tensor:
    """The numbers below `n`, in a random order."""
    kind = var_type(chosen_dtype(dtype, out, "int64"))
    return delivered(random.randperm(n=integer(n), dtype=kind, seed=seed), out, device, True)


def sampling_id(
    x: Tensor, min: float = 0.0, max: float = 1.0, seed: int = 0, dtype: Any = "float32"
) -> Tensor:
    """A class drawn from each row of probabilities. As in Paddle, it is int64 for any `dtype`."""
    return random.sampling_id(x, min=number(min), max=number(max), seed=seed)


def random_crop(x: Tensor, shape: Sequence[int], seed: int | Tensor | None = None) -> Tensor:
    """A random part of `shape` from the last axes of each item. No gradient flows.

    A seed that is a tensor advances with each call.
    """
    start = 0 if seed is None else late_integer(seed)
    out = random.random_crop(x, shape=integers(shape), startup_seed=start)
    if isinstance(seed, Tensor):
        stored(unary.increment(seed), seed)
    return out
