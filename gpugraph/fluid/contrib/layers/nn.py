"""Layers that recommenders use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid import _namespace, layers
from gpugraph.fluid._parameters import creator, look_up_column, padding_row, shape_of
from gpugraph.fluid.initializer import Constant
from gpugraph.fluid.layers import index_sample
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops import checks

__all__ = [
    "fused_embedding_seq_pool",
    "index_sample",
    "partial_concat",
    "partial_sum",
    "shuffle_batch",
    "tdm_child",
]
__getattr__ = _namespace.explain_missing(__name__)


def _columns(owner: str, input: Any, start: int, length: int) -> list[Tensor]:
    parts = []
    for x in input if isinstance(input, list | tuple) else [input]:
        width = shape_of(owner, x, 2, 2)[1]
        first = start + width if start < 0 else start
        end = width if length < 0 else first + length
        if not 0 <= first < end <= width:
            raise ArgumentError(f"{owner}: columns {first} to {end} are not among the {width}")
        parts.append(layers.slice(x, [1], [first], [end]))
    return parts


def partial_concat(input: Any, start_index: int = 0, length: int = -1) -> Any:
    """The same columns of each matrix, side by side."""
    return layers.concat(_columns("partial_concat", input, start_index, length), 1)


def partial_sum(input: Any, start_index: int = 0, length: int = -1) -> Any:
    """The sum of the same columns of each matrix."""
    return layers.sums(_columns("partial_sum", input, start_index, length))


def shuffle_batch(x: Tensor, seed: Any = None) -> Any:
    """The vectors along the last axis in a new order at each run. `gpugraph.seed` fixes those."""
    rows = layers.flatten(x, len(shape_of("shuffle_batch", x, 2)) - 1)
    _, order = layers.argsort(layers.uniform_random_batch_size_like(rows, [-1]))
    shuffled = layers.gather(rows, order, overwrite=False)
    if x.shape.count(-1) > 1:
        return layers.reshape(shuffled, layers.shape(x))
    return layers.reshape(shuffled, list(x.shape))


def fused_embedding_seq_pool(
    input: Tensor,
    size: Sequence[int],
    is_sparse: bool = False,
    padding_idx: int | None = None,
    combiner: str = "sum",
    param_attr: Attr = None,
    dtype: Any = "float32",
) -> Any:
    """The sum of each sequence's embeddings."""
    owner = "fused_embedding_seq_pool"
    checks.one_of(f"{owner}: combiner", combiner, "sum")
    row, table = (
        padding_row(owner, size, False, padding_idx),
        creator(owner)(size, param_attr, dtype),
    )
    return layers.sequence_pool(look_up_column(owner, table, input, row, bool(is_sparse)), "sum")


def tdm_child(
    x: Tensor, node_nums: int, child_nums: int, param_attr: Attr = None, dtype: Any = "int32"
) -> tuple[Any, Any]:
    """The children of the nodes `x` of a tree, and 1 for each that is an item. Node 0 is padding.

    The parameter has a row for each node: its item or 0, its level, its parent and its children.
    """
    tree = creator("tdm_child")([node_nums, 3 + child_nums], param_attr, dtype, False, Constant(0))
    tree.stop_gradient = True
    nodes: Any = layers.reshape(x, [-1, 1])
    children: Any = layers.gather(tree, nodes)[:, 3:]
    is_parent = layers.logical_and(nodes != 0, children[:, :1] != 0)
    has_children = layers.cast(is_parent, dtype)
    items: Any = layers.gather(tree[:, 0], layers.reshape(children, [-1]))
    leaves = layers.reshape(layers.cast(items != 0, dtype), [-1, child_nums])
    shape = [*x.shape, child_nums]
    children, leaves = (layers.reshape(y * has_children, shape) for y in (children, leaves))
    return children, leaves
