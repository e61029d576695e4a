"""Losses over many classes, which sample them or keep a parameter for each."""

from __future__ import annotations

from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid import _kept
from gpugraph.fluid._arguments import integer
from gpugraph.fluid._noise_contrast import NoiseContrast
from gpugraph.fluid._parameters import creator, require, shape_of
from gpugraph.fluid.layers._creation import fill_constant
from gpugraph.fluid.layers._elementwise import cast
from gpugraph.fluid.layers._reduction import reduce_mean
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops import checks
from gpugraph.ops.losses import classification, distances
from gpugraph.ops.losses import sampled as sampled_losses
from gpugraph.ops.tensor import indexing

__all__ = ["center_loss", "hsigmoid", "nce", "sampled_softmax_with_cross_entropy"]


def center_loss(
    input: Tensor,
    label: Tensor,
    num_classes: int,
    alpha: float | Tensor,
    param_attr: Attr,
    update_center: bool = True,
) -> Tensor:
    """Half the squared distance to the label's centre. Calls share centres by name."""
    shape = [num_classes, shape_of("center_loss", input, 2, 2)[1]]
    centers = _kept.find_or_create("center_loss", shape, param_attr, input.dtype)
    centers.stop_gradient = True
    rate = alpha if isinstance(alpha, Tensor) else fill_constant([1], input.dtype, alpha)
    return distances.center_loss(
        input, label, centers, rate, cluster_num=integer(num_classes), need_update=update_center
    )[2]


def nce(
    input: Tensor,
    label: Tensor,
    num_total_classes: int,
    sample_weight: Tensor | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    num_neg_samples: int | None = None,
    name: str | None = None,
    sampler: str = "uniform",
    custom_dist: Any = None,
    seed: int = 0,
    is_sparse: bool = False,
) -> Tensor:
    """The loss of noise-contrastive estimation, with new weights."""
    require("nce", param_attr=param_attr)
    create, features = creator("nce", name), shape_of("nce", input, 2, 2)[1]
    weight = create([num_total_classes, features], param_attr, input.dtype)
    bias = create([num_total_classes, 1], bias_attr, input.dtype, True)
    loss = NoiseContrast(create, num_total_classes, num_neg_samples, sampler, custom_dist, seed)
    return loss(input, label, weight, bias, sample_weight)


def hsigmoid(
    input: Tensor,
    label: Tensor,
    num_classes: int,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    name: str | None = None,
    path_table: Tensor | None = None,
    path_code: Tensor | None = None,
    is_custom: bool = False,
    is_sparse: bool = False,
) -> Tensor:
    """The loss of a hierarchical softmax with new weights, in a complete or a custom tree."""
    require("hsigmoid", param_attr=param_attr)
    if any((path is None) == bool(is_custom) for path in (path_table, path_code)):
        raise ArgumentError(
            "hsigmoid: path_table and path_code go with is_custom=True, and only so"
        )
    classes = integer(num_classes)
    nodes = classes if is_custom else classes - 1
    create = creator("hierarchical_sigmoid", name)
    weight = create([nodes, shape_of("hsigmoid", input, 2, 2)[1]], param_attr, input.dtype)
    bias = create([nodes, 1], bias_attr, input.dtype, True)
    return sampled_losses.hierarchical_sigmoid(
        input, weight, label, path_table, path_code, bias, num_classes=classes
    )[0]


def sampled_softmax_with_cross_entropy(
    logits: Tensor,
    label: Tensor,
    num_samples: int,
    num_true: int = 1,
    remove_accidental_hits: bool = True,
    use_customized_samples: bool = False,
    customized_samples: Tensor | None = None,
    customized_probabilities: Tensor | None = None,
    seed: int = 0,
) -> Tensor:
    """The cross-entropy among the labels and `num_samples` log-uniformly drawn classes."""
    _, _, sampled, columns = sampled_losses.sample_logits(
        logits,
        label,
        customized_samples,
        customized_probabilities,
        use_customized_samples=use_customized_samples,
        remove_accidental_hits=remove_accidental_hits,
        num_samples=integer(num_samples),
        seed=integer(seed),
    )
    checks.shape("label", label, (label._shape[0], num_true), "for num_true")
    shares = reduce_mean(indexing.one_hot_v2(columns, depth=num_true + num_samples), 1)
    wanted = cast(shares, logits.dtype)
    return classification.softmax_with_cross_entropy(sampled, wanted, soft_label=True)[1]
