"""Normalising functions. Each call makes new parameters, unless a static graph has their names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.fluid import _parameters
from gpugraph.fluid._arguments import activate, integer, number, stored
from gpugraph.fluid._parameters import Create, creator, require, shape_of
from gpugraph.fluid.initializer import Constant
from gpugraph.fluid.param_attr import Attr, ParamAttr
from gpugraph.ops import checks
from gpugraph.ops.math import unary
from gpugraph.ops.nn import norms

__all__ = [
    "batch_norm",
    "data_norm",
    "group_norm",
    "inplace_abn",
    "instance_norm",
    "layer_norm",
    "spectral_norm",
]


def _channels(owner: str, x: Tensor, data_layout: str) -> int:
    checks.one_of(f"{owner}: data_layout", data_layout, "NCHW", "NHWC")
    return shape_of(owner, x, 2)[1 if data_layout == "NCHW" else -1]


def _affine(create: Create, x: Tensor, count: int, scale: Attr, bias: Attr) -> tuple[Any, Any]:
    dtype = _parameters.at_least_single(x.dtype)
    return create([count], scale, dtype, False, Constant(1.0)), create([count], bias, dtype, True)


def _by_batch(
    owner: str,
    x: Tensor,
    is_test: bool,
    momentum: Any,
    epsilon: float,
    param_attr: Attr,
    bias_attr: Attr,
    data_layout: str,
    name: str | None,
    mean_name: str | None,
    variance_name: str | None,
    averaged: bool,
    use_global_stats: bool,
) -> Tensor:
    require(owner, param_attr=param_attr, bias_attr=bias_attr)
    channels, create = _channels(owner, x, data_layout), creator(owner, name)
    scale, bias = _affine(create, x, channels, param_attr, bias_attr)
    mean, variance = _parameters.running_statistics(
        create, channels, (mean_name, variance_name), scale.dtype, averaged
    )
    out, _, _ = norms.batch_norm(
        *(x, scale, bias, mean, variance),
        is_test=bool(is_test),
        # Paddle 1.8 ignores a tensor here.
        momentum=0.9 if isinstance(momentum, Tensor) else number(momentum),
        epsilon=number(epsilon),
        data_layout=data_layout,
        use_global_stats=bool(use_global_stats),
    )
    return out


def batch_norm(
    input: Tensor,
    act: str | None = None,
    is_test: bool = False,
    momentum: float | Tensor = 0.9,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    use_global_stats: bool = False,
) -> Tensor:
    """Normalise each channel by the batch, or with `is_test` by a mean of 0 and variance of 1."""
    settings = is_test, momentum, epsilon, param_attr, bias_attr, data_layout, name
    statistics = moving_mean_name, moving_variance_name, do_model_average_for_mean_and_var
    out = _by_batch("batch_norm", input, *settings, *statistics, use_global_stats)
    return activate(stored(out, input if in_place else None), act)


def inplace_abn(
    input: Tensor,
    act: str | None = None,
    is_test: bool = False,
    momentum: float | Tensor = 0.9,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    data_layout: str = "NCHW",
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    use_global_stats: bool = False,
    act_alpha: float = 1.0,
) -> Tensor:
    """`batch_norm` and then "identity", "leaky_relu" or "elu", stored in `input`."""
    checks.one_of("inplace_abn: act", act or "identity", "identity", "leaky_relu", "elu")
    settings = is_test, momentum, epsilon, param_attr, bias_attr, data_layout, name
    statistics = moving_mean_name, moving_variance_name, do_model_average_for_mean_and_var
    out = _by_batch("inplace_abn", input, *settings, *statistics, use_global_stats)
    if act in ("leaky_relu", "elu"):
        out = getattr(unary, act)(out, alpha=number(act_alpha))
    return stored(out, input)


def instance_norm(
    input: Tensor,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    name: str | None = None,
) -> Tensor:
    """Normalise each channel of each sample."""
    channels, create = _channels("instance_norm", input, "NCHW"), creator("instance_norm", name)
    scale, bias = _affine(create, input, channels, param_attr, bias_attr)
    return norms.instance_norm(input, scale, bias, epsilon=number(epsilon))


def layer_norm(
    input: Tensor,
    scale: bool = True,
    shift: bool = True,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    act: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Normalise over the axes from `begin_norm_axis` on."""
    shape = shape_of("layer_norm", input, 1)
    axis = checks.axis(begin_norm_axis, len(shape))
    attrs = param_attr if scale else False, bias_attr if shift else False
    weight, bias = _affine(creator("layer_norm", name), input, math.prod(shape[axis:]), *attrs)
    out = norms.layer_norm(input, weight, bias, epsilon=number(epsilon), begin_norm_axis=axis)
    return activate(out, act)


def group_norm(
    input: Tensor,
    groups: int,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    act: str | None = None,
    data_layout: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Normalise each sample's channels in groups. Only a given attribute makes its parameter."""
    channels, create = _channels("group_norm", input, data_layout), creator("group_norm", name)
    scale, bias = _affine(create, input, channels, param_attr or False, bias_attr or False)
    out = norms.group_norm(
        input, scale, bias, groups=integer(groups), epsilon=number(epsilon), data_layout=data_layout
    )
    return activate(out, act)


def spectral_norm(
    weight: Tensor, dim: int = 0, power_iters: int = 1, eps: float = 1e-12, name: str | None = None
) -> Tensor:
    """Divide by the largest singular value, as power iteration from a random start finds it."""
    shape, create = shape_of("spectral_norm", weight, 2), creator("spectral_norm", name)
    u, v = _parameters.singular_vectors(create, shape, dim, weight.dtype)
    return norms.spectral_norm(weight, u, v, dim=dim, power_iters=power_iters, eps=number(eps))


def data_norm(
    input: Tensor,
    act: str | None = None,
    epsilon: float = 1e-5,
    param_attr: Mapping[str, float] | Attr = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    slot_dim: int = -1,
    sync_stats: bool = False,
    summary_decay_rate: float = 0.9999999,
    enable_scale_and_shift: bool = False,
) -> Tensor:
    """Normalise rows by the "batch_size", "batch_sum" and "batch_square" that `param_attr` has."""
    shape_of("data_norm", input, 2, 2)
    shape, create = [_channels("data_norm", input, data_layout)], creator("data_norm", name)
    given = param_attr if isinstance(param_attr, Mapping) else {}

    def made(key: str, default: float, suffix: str = "") -> Any:
        attr = ParamAttr(f"{name or 'dn'}.{key}{suffix}", Constant(given.get(key, default)))
        return create(shape, attr, input.dtype)

    affine = (made("scale_w", 1.0), made("bias", 0.0)) if enable_scale_and_shift else (None, None)
    out = norms.data_norm(
        *(input, made("batch_size", 1e4), made("batch_sum", 0.0)),
        *(made("batch_square", 1e4, "_sum"), *affine),
        epsilon=number(epsilon),
        slot_dim=slot_dim,
        enable_scale_and_shift=enable_scale_and_shift,
    )
    return activate(stored(out, input if in_place else None), act)
