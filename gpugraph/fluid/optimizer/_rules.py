"""Gradient descent, and the rules that scale it by past squared gradients."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.fluid.optimizer._base import Optimizer, Rate
from gpugraph.fluid.optimizer._formulas import blend, blend_square, scaled_step
from gpugraph.fluid.regularizer import WeightDecayRegularizer
from gpugraph.ops import primitives as P


class SGDOptimizer(Optimizer):
    """Plain gradient descent."""

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        return P.multiply_add(grad, -rate, value)


class MomentumOptimizer(Optimizer):
    """Gradient descent along `velocity = momentum * velocity + gradient`."""

    _slots = ("velocity",)

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float,
        parameter_list: Iterable[Parameter] | None = None,
        use_nesterov: bool = False,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._momentum = self._number("momentum", momentum)
        self._use_nesterov = use_nesterov

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        velocity = self._accumulator("velocity", parameter, value)
        velocity._assign(P.multiply_add(velocity, self._momentum, grad)._data)
        step = P.multiply_add(velocity, self._momentum, grad) if self._use_nesterov else velocity
        return P.multiply_add(step, -rate, value)


class AdagradOptimizer(Optimizer):
    """Divides the gradient by the root of the sum of its squares so far."""

    _slots = ("moment",)

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        parameter_list: Iterable[Parameter] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._epsilon = self._number("epsilon", epsilon)
        self.initial_accumulator_value = self._number(
            "initial_accumulator_value", initial_accumulator_value
        )

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        moment = self._accumulator("moment", parameter, value, self.initial_accumulator_value)
        moment._assign(P.multiply_add(grad, grad, moment)._data)
        return scaled_step(value, grad, moment, self._epsilon, -rate)


class DecayedAdagradOptimizer(Optimizer):
    """Adagrad with a moving average in place of the sum."""

    _slots = ("moment",)

    def __init__(
        self,
        learning_rate: Rate,
        decay: float = 0.95,
        epsilon: float = 1e-6,
        parameter_list: Iterable[Parameter] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._decay = self._number("decay", decay)
        self._epsilon = self._number("epsilon", epsilon)

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        moment = self._accumulator("moment", parameter, value)
        moment._assign(blend_square(moment, self._decay, grad, 1 - self._decay)._data)
        return scaled_step(value, grad, moment, self._epsilon, -rate)


class AdadeltaOptimizer(Optimizer):
    """Sizes each step by the earlier ones. As in Paddle 1.8, the learning rate has no effect."""

    _slots = ("_avg_squared_grad", "_avg_squared_update")

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameter_list: Iterable[Parameter] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._epsilon = self._number("epsilon", epsilon)
        self._rho = self._number("rho", rho)

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        rho, epsilon = self._rho, self._epsilon
        grads, updates = (self._accumulator(slot, parameter, value) for slot in self._slots)
        grads._assign(blend_square(grads, rho, grad, 1 - rho)._data)
        scaled = P.divide(grad, P.sqrt(P.add(grads, epsilon)))
        trial = P.multiply(scaled, P.sqrt(P.add(updates, epsilon)))
        updates._assign(blend_square(updates, rho, trial, 1 - rho)._data)
        # Unlike the paper, Paddle 1.8 sizes the step by the average that already includes it.
        return P.subtract(value, P.multiply(scaled, P.sqrt(P.add(updates, epsilon))))


class RMSPropOptimizer(Optimizer):
    """Divides the gradient by its moving root mean square, or if `centered` by its deviation."""

    _slots = ("momentum", "mean_square", "mean_grad")

    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameter_list: Iterable[Parameter] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._rho = self._number("rho", rho)
        self._epsilon = self._number("epsilon", epsilon)
        self._momentum = self._number("momentum", momentum)
        self._centered = centered

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        rho = self._rho
        step, square, mean = (self._accumulator(slot, parameter, value) for slot in self._slots)
        square._assign(blend_square(square, rho, grad, 1 - rho)._data)
        spread = square
        if self._centered:
            mean._assign(blend(mean, rho, grad, 1 - rho)._data)
            spread = P.subtract(square, P.multiply(mean, mean))
        scaled = P.divide(grad, P.sqrt(P.add(spread, self._epsilon)))
        step._assign(blend(step, self._momentum, scaled, rate)._data)
        return P.subtract(value, step)


class FtrlOptimizer(Optimizer):
    """Follow the regularized leader. As in Paddle 1.8, `l1` is the strength of both penalties."""

    _slots = ("squared", "linear")

    def __init__(
        self,
        learning_rate: Rate,
        l1: float = 0.0,
        l2: float = 0.0,
        lr_power: float = -0.5,
        parameter_list: Iterable[Parameter] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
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

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        squared, linear = (self._accumulator(slot, parameter, value) for slot in self._slots)
        before = P.power(squared, -self._lr_power)
        squared._assign(P.multiply_add(grad, grad, squared)._data)
        after = P.power(squared, -self._lr_power)
        drift = P.multiply(P.divide(P.subtract(after, before), rate), value)
        linear._assign(P.subtract(P.add(linear, grad), drift)._data)
        shrunk = P.subtract(P.multiply(P.sign(linear), self._l1), linear)
        solved = P.divide(shrunk, P.add(P.divide(after, rate), 2 * self._l1))
        return P.where(P.greater(P.abs(linear), self._l1), solved, 0)
