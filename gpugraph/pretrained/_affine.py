"""Finds a batch norm's four vectors by their names, and turns them into a scale and an offset."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Fold
from gpugraph.core.places import Place
from gpugraph.errors import ArgumentError

Arrays = Mapping[str, NDArray[Any]]

EPSILON = 1e-5

#: The endings of a scale's name and its offset's, and of a mean's and its variance's.
_AFFINE = (("scale", "offset"), ("scale", "bias"), ("gamma", "beta"), ("weight", "bias"))
_STATISTICS = (
    ("mean", "variance"),
    ("mean", "var"),
    ("_mean", "_variance"),
    ("moving_mean", "moving_variance"),
    ("running_mean", "running_var"),
)
#: The names that Paddle generates, whose numbers mean statistics only beside each other.
_GENERATED = (".w_0", ".b_0", ".w_1", ".w_2")


class Norm(NamedTuple):
    """The names of one batch norm's vectors."""

    scale: str
    offset: str
    mean: str
    variance: str


def _stems(scale: str, offset: str) -> Iterator[str]:
    yield from (scale.removesuffix(end) for end, _ in _AFFINE if scale.endswith(end))
    # Any other last words, if they are all that the two names differ in.
    stem = scale.rstrip(ascii_letters)
    if stem.endswith(("_", ".", "/")) and stem == offset.rstrip(ascii_letters):
        yield stem


def _candidates(scale: str, offset: str) -> list[Norm]:
    candidates = [
        Norm(scale, offset, stem + mean, stem + variance)
        for stem in _stems(scale, offset)
        for mean, variance in _STATISTICS
    ]
    generated = Norm(*(scale.removesuffix(_GENERATED[0]) + end for end in _GENERATED))
    if generated[:2] == (scale, offset):
        candidates.append(generated)
    return candidates


def norm_of(scale: str, offset: str, names: Container[str]) -> Norm | None:
    """The batch norm with this scale and offset, if its statistics are among `names`."""
    norms = _candidates(scale, offset)
    return next((n for n in norms if n.mean in names and n.variance in names), None)


def has_statistics(scale: str, offset: str, names: Container[str]) -> bool:
    """Whether a mean or a variance shows that the scale is still that of a batch norm."""
    return any(n.mean in names or n.variance in names for n in _candidates(scale, offset))


def pairs_among(names: Sequence[str]) -> list[tuple[str, str]]:
    """The names that could be a scale and its offset, for weights that come with no program."""
    known = set(names)
    pairs = {
        scale: offset
        for scale in names
        for end, other in reversed((*_AFFINE, _GENERATED[:2]))
        if scale.endswith(end) and (offset := scale.removesuffix(end) + other) in known
    }
    return list(pairs.items())


def check_epsilon(epsilon: float) -> None:
    if not (math.isfinite(epsilon) and epsilon >= 0):
        raise ArgumentError(f"epsilon must be finite and not negative, got {epsilon}")


def misfit(norm: Norm, arrays: Arrays, shape: Sequence[int]) -> str | None:
    """Why the vectors cannot be those of a batch norm whose scale has `shape`."""
    for name in norm:
        array = arrays[name]
        if array.shape != tuple(shape):
            return f"{name} has shape {list(array.shape)}, expected {list(shape)}"
        if array.dtype.kind != "f":
            return f"{name} is {array.dtype}, expected floats"
    if not shape or not 0 < max(shape) == math.prod(shape):
        return f"{norm.scale} has shape {list(shape)}, which is not one value per channel"
    return None


def affine_form(
    norms: Sequence[Norm], arrays: Arrays, epsilon: float, place: Place
) -> dict[str, NDArray[Any]]:
    """The new scale and offset of each batch norm. A GPU computes them all in one launch."""
    backend = place._backend
    folds = []
    for norm in norms:
        scale, offset, mean, variance = (backend.from_host(arrays[n].reshape(-1)) for n in norm)
        # The scale is what the batch norm makes of a weight of ones, and the offset of no bias.
        ones = backend.from_host(np.ones(scale.shape, np.float64))
        split = (1, 1, scale.shape[0], 1)
        folds.append(Fold(ones, split, None, scale, offset, mean, variance, epsilon))
    results = backend.fold_batch_norms(folds) if folds else []
    with np.errstate(over="ignore"):
        return {
            name: backend.to_host(new).astype(arrays[name].dtype).reshape(arrays[name].shape)
            for norm, pair in zip(norms, results, strict=True)
            for name, new in zip(norm[:2], pair, strict=True)
        }
