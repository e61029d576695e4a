"""Adam and its relatives, which follow a moving average of the gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid.optimizer._base import Optimizer, Rate
from gpugraph.fluid.optimizer._formulas import blend, blend_square, scaled_step
from gpugraph.fluid.regularizer import WeightDecayRegularizer
from gpugraph.ops import primitives as P


def _betas(optimizer: Optimizer, beta1: float, beta2: float) -> tuple[float, float]:
    betas = optimizer._number("beta1", beta1), optimizer._number("beta2", beta2)
    if not all(0 <= beta < 1 for beta in betas):
        kind = type(optimizer).__name__.removesuffix("Optimizer")
        raise ArgumentError(f"{kind}: the betas are {beta1} and {beta2}, expected [0, 1)")
    return betas


def _norm(x: Tensor) -> Tensor:
    return P.sqrt(P.reduce(P.multiply(x, x), "sum", tuple(range(len(x._shape)))))


class AdamOptimizer(Optimizer):
    """Adam as in Paddle 1.8, where `epsilon` is added before the bias correction."""

    _slots = ("moment1", "moment2")
    _power_slots = ("beta1_pow_acc", "beta2_pow_acc")

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Iterable[Parameter] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
        name: str | None = None,
        lazy_mode: bool = False,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        if lazy_mode:
            raise ArgumentError("Adam: lazy_mode is not supported, since gradients are dense")
        self._beta1, self._beta2 = _betas(self, beta1, beta2)
        self._epsilon = self._number("epsilon", epsilon)

    def _moments(self, parameter: Parameter, grad: Tensor) -> tuple[Tensor, Tensor]:
        first, second = (self._accumulator(slot, parameter, grad) for slot in self._slots)
        first._assign(blend(first, self._beta1, grad, 1 - self._beta1)._data)
        second._assign(blend_square(second, self._beta2, grad, 1 - self._beta2)._data)
        return first, second

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        first, second = self._moments(parameter, grad)
        power1 = self._next_power("beta1_pow_acc", parameter, value, self._beta1)
        power2 = self._next_power("beta2_pow_acc", parameter, value, self._beta2)
        corrected = rate * math.sqrt(1 - power2) / (1 - power1)
        return scaled_step(value, first, second, self._epsilon, -corrected)


class AdamaxOptimizer(Optimizer):
    """Adam with a decaying maximum of the gradient's size in place of the second moment."""

    _slots = ("moment", "inf_norm")
    _power_slots = ("beta1_pow_acc",)

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Iterable[Parameter] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._beta1, self._beta2 = _betas(self, beta1, beta2)
        self._epsilon = self._number("epsilon", epsilon)

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        moment, largest = (self._accumulator(slot, parameter, value) for slot in self._slots)
        moment._assign(blend(moment, self._beta1, grad, 1 - self._beta1)._data)
        decayed = P.multiply_add(largest, self._beta2, self._epsilon)
        largest._assign(P.maximum(P.abs(grad), decayed)._data)
        power = self._next_power("beta1_pow_acc", parameter, value, self._beta1)
        return P.multiply_add(P.divide(moment, largest), -rate / (1 - power), value)


class LambOptimizer(AdamOptimizer):
    """Adam's direction plus weight decay, scaled to each parameter's norm.

    As in Paddle 1.8, there is no bias correction, unless a state of Paddle 2 or 3 is resumed.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameter_list: Iterable[Parameter] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
        exclude_from_weight_decay_fn: Callable[[Parameter], bool] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            learning_rate, beta1, beta2, epsilon, parameter_list, regularization, grad_clip, name
        )
        self._weight_decay = self._number("lamb_weight_decay", lamb_weight_decay)
        self._excluded = exclude_from_weight_decay_fn

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        first, second = self._moments(parameter, grad)
        betas = dict(zip(self._power_slots, (self._beta1, self._beta2), strict=True))
        stored = [
            self._powers.setdefault((slot, parameter), value._dtype.type(beta))
            for slot, beta in betas.items()
        ]
        epsilon, rescale = self._epsilon, 1.0
        # Paddle 1.8 saves the powers but never advances them, so others are from a later release.
        if not math.isclose(stored[0], self._beta1, rel_tol=1e-6):
            power1, power2 = (self._next_power(s, parameter, value, b) for s, b in betas.items())
            root = math.sqrt(1 - power2)
            epsilon, rescale = epsilon * root, root / (1 - power1)
        decay = 0.0 if self._excluded and self._excluded(parameter) else self._weight_decay
        step = scaled_step(P.multiply(value, decay), first, second, epsilon, rescale)
        size, length = _norm(value), _norm(step)
        usable = P.greater(P.minimum(size, length), 0)
        trust = P.divide(P.where(usable, size, 1), P.where(usable, length, 1))
        return P.multiply_add(step, P.multiply(trust, -rate), value)
