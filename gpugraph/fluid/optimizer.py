"""Optimizers, with the update rules and accumulator names of Paddle 1.8."""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, cast

from gpugraph.backends.formula import Formula, Step
from gpugraph.core.modes import current_place, state, switched
from gpugraph.core.tensor import Parameter, Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid.regularizer import WeightDecayRegularizer
from gpugraph.ops import primitives as P
from gpugraph.ops.norms import widened
from gpugraph.ops.primitives.declare import chain

__all__ = [
    "SGD",
    "Adam",
    "AdamOptimizer",
    "Momentum",
    "MomentumOptimizer",
    "Optimizer",
    "SGDOptimizer",
]

Pairs = list[tuple[Parameter, Tensor]]

_blend = chain(
    "blend",
    "old keep new gain",
    Formula(4, (Step("multiply", (2, 3)), Step("multiply_add", (0, 1, 4)))),
)
_blend_square = chain(
    "blend_square",
    "old keep new gain",
    Formula(
        4, (Step("multiply", (2, 3)), Step("multiply", (4, 2)), Step("multiply_add", (0, 1, 5)))
    ),
)
_adam_step = chain(
    "adam_step",
    "parameter first second epsilon rate",
    Formula(
        5,
        (
            Step("sqrt", (2,)),
            Step("add", (5, 3)),
            Step("divide", (1, 6)),
            Step("multiply_add", (7, 4, 0)),
        ),
    ),
)


def _number(optimizer: object, name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(
            f"{type(optimizer).__name__}: {name} must be a number, got {type(value).__name__}"
        )
    return float(value)


def _parameters(optimizer: object, given: Iterable[Parameter]) -> list[Parameter]:
    """A list is kept, not copied: as in Paddle, what the caller adds to it later is trained."""
    listed: Any = given
    if not isinstance(given, list):
        listed = list(given) if isinstance(given, Iterable) else [given]
    for parameter in listed:
        if not isinstance(parameter, Parameter):
            raise ArgumentTypeError(
                f"{type(optimizer).__name__}: parameter_list must hold parameters, "
                f"got {type(parameter).__name__}; pass layer.parameters()"
            )
    return cast(list[Parameter], listed)


class Optimizer(ABC):
    """Base class of the optimizers."""

    def __init__(
        self,
        learning_rate: float,
        parameter_list: Iterable[Parameter] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
        name: str | None = None,
    ) -> None:
        kind = type(self).__name__
        if grad_clip is not None:
            raise ArgumentError(f"{kind}: grad_clip is not supported")
        if parameter_list is None:
            raise ArgumentError(f"{kind} needs parameter_list=layer.parameters() in dygraph mode")
        if not isinstance(regularization, WeightDecayRegularizer | None):
            raise ArgumentTypeError(f"{kind}: regularization must be an L1Decay or L2Decay")
        self._learning_rate = _number(self, "learning_rate", learning_rate)
        self._parameter_list = _parameters(self, parameter_list)
        self.regularization = regularization
        self._name = name
        #: By kind, then by parameter: copies of a layer have parameters of the same name.
        self._accumulators: dict[str, dict[Parameter, Tensor]] = {}

    @abstractmethod
    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        """The parameter's next value. `value` and `grad` are at least float32."""

    def _accumulator(self, kind: str, parameter: Parameter, like: Tensor) -> Tensor:
        """Zeros at first."""
        known = self._accumulators.setdefault(kind, {})
        if parameter not in known:
            tensor = known[parameter] = P.full(like._place, like._shape, 0, like._dtype)
            tensor.name = state.names("_".join(filter(None, (parameter.name, self._name, kind))))
            tensor.persistable = True
        return known[parameter]

    def current_step_lr(self) -> float:
        """The learning rate of the next step."""
        return self._learning_rate

    def clear_gradients(self) -> None:
        """Set the gradients of the trainable parameters to zeros."""
        for parameter in self._parameter_list:
            if parameter.trainable:
                parameter.clear_gradient()

    def backward(
        self,
        loss: Tensor,
        startup_program: object = None,
        parameter_list: Iterable[Parameter] | None = None,
        no_grad_set: Iterable[Parameter | str] | None = None,
        callbacks: object = None,
    ) -> Pairs:
        """Each trainable parameter that has a gradient, with it. `loss.backward()` comes first.

        As in Paddle 1.8, the optimizer's own parameter list decides; the other arguments serve
        static graphs.
        """
        if not isinstance(loss, Tensor):
            raise ArgumentTypeError(f"minimize: loss must be a Tensor, got {type(loss).__name__}")
        once = {id(p): p for p in self._parameter_list if p.trainable}
        pairs = ((p, p._grad_ivar()) for p in once.values())
        return [(parameter, grad) for parameter, grad in pairs if grad is not None]

    def apply_gradients(self, params_grads: Sequence[tuple[Parameter, Tensor]]) -> list[Any]:
        """Take one step with these gradients."""
        current_place("minimize")
        arrays = [p._fitting(g, f"the gradient of {p.name}") for p, g in params_grads]
        with switched(recording=False):
            for (parameter, _), array in zip(params_grads, arrays, strict=True):
                value, grad = widened(parameter), widened(wrap(array, parameter._place))
                decay = parameter.regularizer or self.regularization
                if decay is not None:
                    grad = decay._decayed(value, grad)
                rate = float(self._learning_rate * parameter.optimize_attr["learning_rate"])
                updated = self._updated(parameter, value, grad, rate)
                parameter._assign(P.cast(updated, parameter._dtype)._data)
        return []

    def minimize(
        self,
        loss: Tensor,
        startup_program: object = None,
        parameter_list: Iterable[Parameter] | None = None,
        no_grad_set: Iterable[Parameter | str] | None = None,
    ) -> tuple[list[Any], Pairs]:
        """Take one step with the gradients that `loss.backward()` left."""
        pairs = self.backward(loss, startup_program, parameter_list, no_grad_set)
        return self.apply_gradients(pairs), pairs


class SGDOptimizer(Optimizer):
    """Plain gradient descent."""

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        return P.multiply_add(grad, -rate, value)


class MomentumOptimizer(Optimizer):
    """Gradient descent along `velocity = momentum * velocity + gradient`."""

    def __init__(
        self,
        learning_rate: float,
        momentum: float,
        parameter_list: Iterable[Parameter] | None = None,
        use_nesterov: bool = False,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._momentum = _number(self, "momentum", momentum)
        self._use_nesterov = use_nesterov

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        velocity = self._accumulator("velocity", parameter, value)
        velocity._assign(P.multiply_add(velocity, self._momentum, grad)._data)
        step = P.multiply_add(velocity, self._momentum, grad) if self._use_nesterov else velocity
        return P.multiply_add(step, -rate, value)


class AdamOptimizer(Optimizer):
    """Adam as in Paddle 1.8, where `epsilon` is added before the bias correction."""

    def __init__(
        self,
        learning_rate: float = 0.001,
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
        self._beta1, self._beta2 = _number(self, "beta1", beta1), _number(self, "beta2", beta2)
        self._epsilon = _number(self, "epsilon", epsilon)
        if not (0 <= self._beta1 < 1 and 0 <= self._beta2 < 1):
            raise ArgumentError(f"Adam: the betas are {beta1} and {beta2}, expected [0, 1)")
        #: Both betas to the power of each parameter's next step; on the host, like Paddle's.
        self._powers: dict[Parameter, tuple[float, float]] = {}

    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        beta1, beta2 = self._beta1, self._beta2
        first = self._accumulator("moment1", parameter, value)
        second = self._accumulator("moment2", parameter, value)
        first._assign(_blend(first, beta1, grad, 1 - beta1)._data)
        second._assign(_blend_square(second, beta2, grad, 1 - beta2)._data)
        power1, power2 = self._powers.get(parameter, (beta1, beta2))
        self._powers[parameter] = power1 * beta1, power2 * beta2
        corrected = rate * math.sqrt(1 - power2) / (1 - power1)
        return _adam_step(value, first, second, self._epsilon, -corrected)


SGD = SGDOptimizer
Momentum = MomentumOptimizer
Adam = AdamOptimizer
