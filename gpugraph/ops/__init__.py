"""Primitives, and Paddle's operators by family. Importing this declares them all."""

from gpugraph.ops import (
    binary,
    convolution,
    creation,
    detection,
    images,
    indexing,
    linear,
    losses,
    methods,
    norms,
    recurrent,
    reductions,
    sampling,
    shapes,
    suppression,
    unary,
)

__all__ = [
    "binary",
    "convolution",
    "creation",
    "detection",
    "images",
    "indexing",
    "linear",
    "losses",
    "methods",
    "norms",
    "recurrent",
    "reductions",
    "sampling",
    "shapes",
    "suppression",
    "unary",
]
