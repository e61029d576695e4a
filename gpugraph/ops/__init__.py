"""Primitives, and Paddle's operators by family. Importing this declares them all."""

from gpugraph.ops import (
    binary,
    convolution,
    creation,
    indexing,
    linear,
    losses,
    methods,
    norms,
    reductions,
    shapes,
    unary,
)

__all__ = [
    "binary",
    "convolution",
    "creation",
    "indexing",
    "linear",
    "losses",
    "methods",
    "norms",
    "reductions",
    "shapes",
    "unary",
]
