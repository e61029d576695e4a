"""Gradient descent, and the rules that scale it by past squared gradients or by norms."""

from __future__ import annotations

import warnings
from typing import Any

from gpugraph.fluid.optimizer._base import Clip, Decay, Optimizer, Pairs, Parameters
from gpugraph.fluid.optimizer._rate import Rate
from gpugraph.fluid.optimizer._resuming import unknown_release
from gpugraph.formats.weights.provenance import SOME_LATER, Version
from gpugraph.ops import random
from gpugraph.primitives import multi_tensor, update_rules


class SGDOptimizer(Optimizer):
    """Plain gradient descent."""

    type = "sgd"

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        self._descend_lazily(update_rules.sgd, pairs, decay)


class MomentumOptimizer(Optimizer):
    """Gradient descent along `velocity = momentum * velocity + gradient`."""

    type = "momentum"
    _slots = ("velocity",)
    (_velocity_acc_str,) = _slots

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float,
        parameter_list: Parameters = None,
        use_nesterov: bool = False,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        third: Any = parameter_list
        if isinstance(third, bool):  # the positions of Paddle 1.6, which has no parameter_list
            fourth: Any = use_nesterov or regularization
            parameter_list, use_nesterov, regularization = None, third, fourth
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._momentum = self._number("momentum", momentum)
        self._use_nesterov = use_nesterov

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        rule = update_rules.nesterov if self._use_nesterov else update_rules.momentum
        self._descend(rule, pairs, decay, self._momentum)


class AdagradOptimizer(Optimizer):
    """Divides the gradient by the root of the sum of its squares so far."""

    type = "adagrad"
    _slots = ("moment",)
    (_moment_acc_str,) = _slots

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        parameter_list: Parameters = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._epsilon = self._number("epsilon", epsilon)
        self.initial_accumulator_value = self._number(
            "initial_accumulator_value", initial_accumulator_value
        )

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        self._descend_lazily(update_rules.adagrad, pairs, decay, 1.0, 1.0, self._epsilon)

    def _first_value(self, slot: str) -> float:
        return self.initial_accumulator_value


class DecayedAdagradOptimizer(Optimizer):
    """Adagrad with a moving average in place of the sum."""

    type = "decayed_adagrad"
    _slots = ("moment",)

    def __init__(
        self,
        learning_rate: Rate,
        decay: float = 0.95,
        epsilon: float = 1e-6,
        parameter_list: Parameters = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._decay = self._number("decay", decay)
        self._epsilon = self._number("epsilon", epsilon)

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        constants = self._decay, 1 - self._decay, self._epsilon
        self._descend(update_rules.adagrad, pairs, decay, *constants)


class AdadeltaOptimizer(Optimizer):
    """Sizes each step by the earlier ones.

    As in Paddle 1.8, the learning rate has no effect, unless a state of 2.5 or later is resumed.
    """

    type = "adadelta"
    _slots = ("_avg_squared_grad", "_avg_squared_update")

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameter_list: Parameters = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._epsilon = self._number("epsilon", epsilon)
        self._rho = self._number("rho", rho)

    def _has_later_rule(self, version: Version, problems: list[str]) -> bool:
        rate = self._learning_rate
        if version == SOME_LATER and not (isinstance(rate, float) and rate == 1):
            problems.append(unknown_release("only from 2.5 on does the rate scale a step"))
        return version == SOME_LATER or version >= (2, 5)

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        rule = update_rules.later_adadelta if self._later_rule else update_rules.adadelta
        self._descend(rule, pairs, decay, self._rho, 1 - self._rho, self._epsilon)


class RMSPropOptimizer(Optimizer):
    """Divides the gradient by its moving root mean square, or if `centered` by its deviation."""

    type = "rmsprop"
    _slots = ("momentum", "mean_square", "mean_grad")

    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameter_list: Parameters = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._rho = self._number("rho", rho)
        self._epsilon = self._number("epsilon", epsilon)
        self._momentum = self._number("momentum", momentum)
        self._centered = centered

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        rule = update_rules.centered_rmsprop if self._centered else update_rules.rmsprop
        constants = self._rho, 1 - self._rho, self._epsilon, self._momentum
        self._descend(rule, pairs, decay, *constants)


class FtrlOptimizer(Optimizer):
    """Follow the regularized leader. As in Paddle 1.8, `l1` is the strength of both penalties."""

    type = "ftrl"
    _slots = ("squared", "linear")

    def __init__(
        self,
        learning_rate: Rate,
        l1: float = 0.0,
        l2: float = 0.0,
        lr_power: float = -0.5,
        parameter_list: Parameters = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._l1 = self._number("l1", l1)
        self._lr_power = self._number("lr_power", lr_power)
        if self._number("l2", l2) != self._l1:
            warnings.warn(
                f"Ftrl: as in Paddle 1.8, l2={l2} is ignored and l1={l1} serves for both penalties",
                stacklevel=2,
            )

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        constants = self._l1, 2 * self._l1, -self._lr_power
        self._descend(update_rules.ftrl, pairs, decay, *constants)


class LarsMomentumOptimizer(Optimizer):
    """Momentum, with each parameter's rate scaled by its norm over that of its gradient."""

    type = "lars_momentum"
    _slots = ("velocity",)
    (_velocity_acc_str,) = _slots
    _decays_late = False

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float,
        lars_coeff: float = 0.001,
        lars_weight_decay: float = 0.0005,
        parameter_list: Parameters = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._momentum = self._number("momentum", momentum)
        self._lars_coeff = self._number("lars_coeff", lars_coeff)
        self._lars_weight_decay = self._number("lars_weight_decay", lars_weight_decay)

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        shrink = self._lars_weight_decay
        sums = multi_tensor.sums_of_squares([tensor for pair in pairs for tensor in pair])
        norms = zip(sums[::2], sums[1::2], strict=True)
        rows = [(value, grad, self._lars_coeff, shrink) for value, grad in norms]
        trusts = [trust for (trust,) in multi_tensor.apply_to_tensors(update_rules.trust, rows)]
        self._descend(update_rules.lars, pairs, decay, self._momentum, shrink, tensors=[trusts])


class DpsgdOptimizer(Optimizer):
    """Descends along gradients cut to the norm `clip`, plus noise of `sigma / batch_size`."""

    type = "dpsgd"
    _decays_late = False

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        clip: float = 0.9,
        batch_size: float = 0.999,
        sigma: float = 1e-8,
        parameter_list: Parameters = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list)
        self._clip = self._number("clip", clip)
        self._batch_size = self._number("batch_size", batch_size)
        self._sigma = self._number("sigma", sigma)

    def _apply_rule(self, pairs: Pairs, decay: bool) -> None:
        spread, grads = self._sigma / self._batch_size, [g for _, g in pairs]
        noises = [random.gaussian_random(shape=g._shape, std=spread, dtype=g.dtype) for g in grads]
        sums = multi_tensor.sums_of_squares(grads)
        self._descend(update_rules.dpsgd, pairs, decay, self._clip, tensors=[noises, sums])
