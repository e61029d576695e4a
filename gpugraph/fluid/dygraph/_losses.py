"""Losses as layers."""

from __future__ import annotations

from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._noise_contrast import NoiseContrast
from gpugraph.fluid._parameters import require, shape_of
from gpugraph.fluid.dygraph._lazy import Lazy
from gpugraph.fluid.dygraph._old import old_constructor
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops import checks
from gpugraph.ops.losses import classification
from gpugraph.ops.math import binary, reductions, unary


class _Reducing(Layer):
    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        checks.one_of(f"{type(self).__name__}: reduction", reduction, "mean", "sum", "none")
        self.reduction = reduction

    def _gpugraph_reduced(self, loss: Tensor) -> Tensor:
        if self.reduction == "none":
            return loss
        reduce = reductions.reduce_sum if self.reduction == "sum" else reductions.reduce_mean
        return reduce(loss, dim=[0], keep_dim=False, reduce_all=True)


class MSELoss(_Reducing):
    """The squared error, reduced by "mean", "sum" or "none"."""

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return self._gpugraph_reduced(unary.square(binary.elementwise_sub(input, label)))


class L1Loss(_Reducing):
    """The absolute error, reduced by "mean", "sum" or "none"."""

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return self._gpugraph_reduced(unary.abs(binary.elementwise_sub(input, label)))


class BCELoss(_Reducing):
    """The binary cross-entropy of probabilities, times `weight` along the last axes."""

    def __init__(self, weight: Tensor | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight = weight

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        loss = classification.bce_loss(input, label)
        if self.weight is not None:
            loss = binary.elementwise_mul(loss, self.weight)
        return self._gpugraph_reduced(loss)


class NLLLoss(_Reducing):
    """Minus the label's log-probability on axis 1. The mean is weighted by class `weight`."""

    def __init__(
        self, weight: Tensor | None = None, reduction: str = "mean", ignore_index: int = -100
    ) -> None:
        super().__init__(reduction)
        self.weight = weight
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return classification.nll_loss(
            input, label, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )[0]


class NCE(Lazy):
    """The loss of noise-contrastive estimation. It has a bias only if `bias_attr` is given."""

    @old_constructor(
        "num_total_classes sample_weight param_attr bias_attr num_neg_samples sampler custom_dist "
        "seed is_sparse",
        inferred="dim",
        aliases={"_w": "weight", "_b": "bias"},
    )
    def __init__(
        self,
        num_total_classes: int,
        dim: int,
        sample_weight: Tensor | None = None,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        num_neg_samples: int | None = None,
        sampler: str = "uniform",
        custom_dist: Any = None,
        seed: int = 0,
        is_sparse: bool = False,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        require("NCE", param_attr=param_attr)
        self._num_total_classes = num_total_classes
        self._dim = dim
        self._param_attr = param_attr
        self._bias_attr = bias_attr
        self._gpugraph_sample_weight = sample_weight
        self._gpugraph_loss = NoiseContrast(
            self.create_parameter, num_total_classes, num_neg_samples, sampler, custom_dist, seed
        )
        self._gpugraph_start()

    def _gpugraph_infer(self, input: Tensor, *others: Any, **named: Any) -> None:
        self._dim = shape_of("NCE", input, 2, 2)[1]

    def _gpugraph_create(self) -> None:
        classes, dtype = self._num_total_classes, self._dtype
        self.weight = self.create_parameter([classes, self._dim], self._param_attr, dtype)
        self.bias = self.create_parameter([classes, 1], self._bias_attr or False, dtype, True)

    def forward(self, input: Tensor, label: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        weights = self._gpugraph_sample_weight if sample_weight is None else sample_weight
        return self._gpugraph_loss(input, label, self.weight, self.bias, weights)
