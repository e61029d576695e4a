"""The sampler that `fluid.layers.nce` and `dygraph.NCE` share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import integer
from gpugraph.fluid._parameters import Create, constant
from gpugraph.fluid.initializer import NumpyArrayInitializer
from gpugraph.ops import checks
from gpugraph.ops.losses import sampled


def _alias_table(chances: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Walker's method: a class that is drawn uniformly stays by some chance, or is its alias."""
    stays, aliases = chances * len(chances) / chances.sum(), np.arange(len(chances), dtype="int32")
    short, spare = np.flatnonzero(stays < 1).tolist(), np.flatnonzero(stays >= 1).tolist()
    while short and spare:
        taker, giver = short.pop(), spare[-1]
        aliases[taker] = giver
        stays[giver] -= 1 - stays[taker]
        if stays[giver] < 1:
            short.append(spare.pop())
    return aliases, stays.astype("float32")


class NoiseContrast:
    """The sampler of `nce` and `NCE`, which computes their loss when it is called."""

    def __init__(
        self, create: Create, classes: int, count: int | None, sampler: str, chances: Any, seed: int
    ) -> None:
        checks.one_of("sampler", sampler, *sampled.SAMPLERS)
        self.attributes: dict[str, Any] = {
            "num_total_classes": integer(classes),
            "num_neg_samples": 10 if count is None else int(count),
            "sampler": sampled.SAMPLERS.index(sampler),
            "seed": integer(seed),
        }
        self.tables: list[Tensor] = []
        if sampler == "custom_dist":
            given = np.asarray([] if chances is None else chances, "float64")
            if given.shape != (classes,) or not (given.min() >= 0 and given.sum() > 0):
                raise ArgumentError(f"custom_dist must hold a probability for {classes} classes")
            self.tables = [
                constant(create, [classes], NumpyArrayInitializer(table), table.dtype)
                for table in (given.astype("float32"), *_alias_table(given))
            ]

    def __call__(self, *inputs: Any) -> Tensor:
        """Takes the operator's inputs, up to its sample weights."""
        cost = sampled.nce(*inputs, *self.tables, **self.attributes)[0]
        mean: Tensor = cost / (self.attributes["num_neg_samples"] + 1)
        return mean
