"""Products that combine two sets of features, or the features of a tree's nodes."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.primitives.upcasting import upcast


@operator("bilinear_tensor_product", "X Y Weight Bias?")
def bilinear_tensor_product(
    x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    checks.floats("X", x)
    checks.rank("X", x, 2, 2, "[batch, width]")
    checks.rank("Weight", weight, 3, 3, "[size, X's width, Y's width]")
    batch, (size, rows, columns) = x._shape[0], weight._shape
    for name, tensor, width in (("X", x, rows), ("Y", y, columns)):
        checks.same_dtype(name, tensor, "Weight", weight)
        checks.shape(name, tensor, (batch, width), f"for Weight of shape {list(weight._shape)}")
    partial = P.matmul(y, P.flip(P.reshape(weight, (size * rows, columns))))
    terms = P.multiply(P.reshape(partial, (batch, size, rows)), P.reshape(x, (batch, 1, rows)))
    out = P.reshape(P.reduce(terms, "sum", (2,)), (batch, size))
    if bias is None:
        return out
    checks.same_dtype("Bias", bias, "Weight", weight)
    checks.shape("Bias", bias, (1, size), "for the outputs")
    return P.add(out, bias)


@operator("fsp", "X Y")
def fsp(x: Tensor, y: Tensor) -> Tensor:
    """For each channel of X and each of Y, the mean of their product over the image."""
    checks.floats("X", x)
    checks.same_dtype("Y", y, "X", x)
    for name, tensor in (("X", x), ("Y", y)):
        checks.rank(name, tensor, 4, 4, "[batch, channels, height, width]")
    checks.shape("Y", y, (x._shape[0], y._shape[1], *x._shape[2:]), "to match X")
    pixels = math.prod(x._shape[2:])
    first, second = (P.reshape(upcast(each), (*each._shape[:2], pixels)) for each in (x, y))
    return P.cast(P.divide(P.matmul(first, P.flip(second)), pixels), x._dtype)


def _tree_shares(edges: NDArray[Any], nodes: int, max_depth: int) -> NDArray[Any]:
    """How much each node, on the last axis, counts as left, right and top in each one's patch."""
    children = defaultdict(list)
    for parent, child in edges.tolist():
        if parent == 0 or child == 0:
            break
        children[parent - 1].append(child - 1)
    count = int(edges.all(axis=1).sum()) + 1
    if count > nodes or (edges.size and not 0 <= edges.min() <= edges.max() <= nodes):
        raise ArgumentError(f"EdgeSet is not a tree over nodes 1 to {nodes}, padded with zeros")
    shares = np.zeros((nodes, 3, nodes))
    for root in range(count):
        shares[root, 2, root] = 1
        seen, stack = {root}, [(root, 0)]
        while stack:
            node, depth = stack.pop()
            below = children[node] if depth + 1 < max_depth else []
            for i, child in enumerate(below):
                if child not in seen:
                    seen.add(child)
                    stack.append((child, depth + 1))
                    low = (depth + 1) / max_depth
                    left = low * (i / (len(below) - 1) if len(below) > 1 else 0.5)
                    shares[root, :, child] = left, low * (1 - left), 1 - low
    return shares


@operator("tree_conv", "NodesVector EdgeSet Filter", on_host=True, saved_for=1)
def tree_conv(x: Tensor, edges: Tensor, weight: Tensor, *, max_depth: int = 2) -> Tensor:
    """`EdgeSet` has pairs (parent, child), which end at the first that holds a 0."""
    checks.floats("NodesVector", x)
    checks.same_dtype("NodesVector", x, "Filter", weight)
    checks.indices("EdgeSet", edges)
    checks.rank("NodesVector", x, 3, 3, "[batch, nodes, features]")
    checks.rank("EdgeSet", edges, 3, 3, "[batch, edges, 2]")
    checks.rank("Filter", weight, 4, 4, "[features, 3, output_size, filters]")
    (batch, nodes, width), tail = x._shape, weight._shape[2:]
    checks.shape("EdgeSet", edges, (batch, edges._shape[1], 2), "for this batch")
    checks.shape("Filter", weight, (width, 3, *tail), "for these features")
    checks.sizes("max_depth", [max_depth], 1)

    def shares() -> NDArray[Any]:
        return np.array([_tree_shares(tree, nodes, max_depth) for tree in edges._host()], x._dtype)

    patches = P.matmul(P.table(x._place, (batch, nodes * 3, nodes), x._dtype, shares), x)
    filters = P.reshape(P.transpose(weight, (1, 0, 2, 3)), (3 * width, math.prod(tail)))
    out = P.matmul(P.reshape(patches, (batch * nodes, 3 * width)), filters)
    return P.reshape(out, (batch, nodes, *tail))
