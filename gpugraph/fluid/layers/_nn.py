"""Matrix products, softmax, pooling and dropout."""

from __future__ import annotations

from typing import Any

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import extents, number, padding, pair, run_dropout
from gpugraph.ops import checks, methods
from gpugraph.ops.math import products
from gpugraph.ops.nn import convolution, convolution3d
from gpugraph.ops.nn import softmax as softmaxes

__all__ = [
    "adaptive_pool2d",
    "adaptive_pool3d",
    "dropout",
    "log_softmax",
    "matmul",
    "mul",
    "pool2d",
    "pool3d",
    "softmax",
]


def matmul(
    x: Tensor,
    y: Tensor,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Tensor:
    """`alpha` times the matrix product over the last two axes."""
    return products.matmul(
        x, y, transpose_X=transpose_x, transpose_Y=transpose_y, alpha=number(alpha)
    )


def mul(
    x: Tensor, y: Tensor, x_num_col_dims: int = 1, y_num_col_dims: int = 1, name: str | None = None
) -> Tensor:
    """The matrix product, after flattening each input to a matrix at the given axis."""
    return products.mul(x, y, x_num_col_dims=x_num_col_dims, y_num_col_dims=y_num_col_dims)


def softmax(
    input: Tensor, use_cudnn: bool = False, name: str | None = None, axis: int = -1
) -> Tensor:
    """Probabilities along `axis`."""
    return softmaxes.softmax(input, axis=axis)


def log_softmax(
    input: Tensor, axis: int | None = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """The logarithm of `softmax`, by default along the last axis."""
    x = input if dtype is None else methods.astype(input, dtype)
    return softmaxes.log_softmax(x, -1 if axis is None else axis)


def pool2d(
    input: Tensor,
    pool_size: Any = -1,
    pool_type: str = "max",
    pool_stride: Any = 1,
    pool_padding: Any = 0,
    global_pooling: bool = False,
    use_cudnn: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
    exclusive: bool = True,
    data_format: str = "NCHW",
) -> Tensor:
    """The maximum or mean of each window. An `exclusive` mean leaves the padding out."""
    return convolution.pool2d(
        input,
        pooling_type=pool_type,
        ksize=[1, 1] if global_pooling else pair("pool_size", pool_size),
        strides=pair("pool_stride", pool_stride),
        global_pooling=global_pooling,
        ceil_mode=ceil_mode,
        exclusive=exclusive,
        data_format=data_format,
        **padding(pool_padding, data_format),
    )


def pool3d(
    input: Tensor,
    pool_size: Any = -1,
    pool_type: str = "max",
    pool_stride: Any = 1,
    pool_padding: Any = 0,
    global_pooling: bool = False,
    use_cudnn: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
    exclusive: bool = True,
    data_format: str = "NCDHW",
) -> Tensor:
    """`pool2d` for volumes."""
    return convolution3d.pool3d(
        input,
        pooling_type=pool_type,
        ksize=[1, 1, 1] if global_pooling else extents("pool_size", pool_size, 3),
        strides=extents("pool_stride", pool_stride, 3),
        global_pooling=global_pooling,
        ceil_mode=ceil_mode,
        exclusive=exclusive,
        data_format=data_format,
        **padding(pool_padding, data_format, 3),
    )


def adaptive_pool2d(
    input: Tensor,
    pool_size: Any,
    pool_type: str = "max",
    require_index: bool = False,
    name: str | None = None,
) -> Any:
    """Pooling to the size `pool_size`. `require_index` adds each maximum's place in its image."""
    size = pair("pool_size", pool_size)
    if require_index:
        checks.one_of("with require_index, pool_type", pool_type, "max")
        return convolution3d.max_pool2d_with_index(input, ksize=size, adaptive=True)
    return convolution.pool2d(input, pooling_type=pool_type, ksize=size, adaptive=True)


def adaptive_pool3d(
    input: Tensor,
    pool_size: Any,
    pool_type: str = "max",
    require_index: bool = False,
    name: str | None = None,
) -> Any:
    """`adaptive_pool2d` for volumes."""
    size = extents("pool_size", pool_size, 3)
    if require_index:
        checks.one_of("with require_index, pool_type", pool_type, "max")
        return convolution3d.max_pool3d_with_index(input, ksize=size, adaptive=True)
    return convolution3d.pool3d(input, pooling_type=pool_type, ksize=size, adaptive=True)


def dropout(
    x: Tensor,
    dropout_prob: float,
    is_test: bool = False,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = "downgrade_in_infer",
) -> Tensor:
    """Zero elements at random; by default, inference scales by the share kept instead.

    It is in inference mode with `is_test`, under `no_grad`, or inside any layer that is in eval.
    Outside any layer it follows the last `train()` or `eval()`. A static graph heeds only
    `is_test`.
    """
    if state.place is None:
        return run_dropout(x, dropout_prob, bool(is_test), seed, dropout_implementation)
    training = state.last_training if state.stack_training is None else state.stack_training
    inference = is_test or not training or not state.recording or state.all_in_eval
    return run_dropout(x, dropout_prob, inference, seed, dropout_implementation)
