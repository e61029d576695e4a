"""Weight decay, which an optimizer adds to the gradient."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, cast

from gpugraph.core.modes import switched
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentTypeError
from gpugraph.ops.math import unary
from gpugraph.primitives import multi_tensor
from gpugraph.static.frame import Frame, twin
from gpugraph.static.operator import Action, Operator

__all__ = [
    "L1Decay",
    "L1DecayRegularizer",
    "L2Decay",
    "L2DecayRegularizer",
    "WeightDecayRegularizer",
    "append_regularization_ops",
]


class WeightDecayRegularizer:
    """Base class of the regularizers. A call gives the term to add to the gradient."""

    def __call__(self, param: Tensor, grad: Tensor, block: Any) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(param, grad, block)")


class _Penalty(WeightDecayRegularizer):
    def __init__(self, regularization_coeff: float = 0.0) -> None:
        if not isinstance(regularization_coeff, numbers.Real):
            raise ArgumentTypeError(
                f"{type(self).__name__}: regularization_coeff must be a number, "
                f"got {type(regularization_coeff).__name__}"
            )
        self._regularization_coeff: float = regularization_coeff


class L1DecayRegularizer(_Penalty):
    """Adds the coefficient times the parameter's sign."""

    def __call__(self, param: Tensor, grad: Tensor, block: Any) -> Tensor:
        return unary.scale(unary.sign(param), scale=float(self._regularization_coeff))

    def __str__(self) -> str:
        return f"L1Decay, regularization_coeff={self._regularization_coeff:f}"


class L2DecayRegularizer(_Penalty):
    """Adds the coefficient times the parameter."""

    def __call__(self, param: Tensor, grad: Tensor, block: Any) -> Tensor:
        return unary.scale(param, scale=float(self._regularization_coeff))

    def __str__(self) -> str:
        return f"L2Decay, regularization_coeff={self._regularization_coeff:f}"


#: The decayed gradient for the regularizers that run on many parameters in one kernel.
_RULES: dict[type, multi_tensor.Rule] = {
    L1DecayRegularizer: lambda value, grad, coefficient: [value.sign() * coefficient + grad],
    L2DecayRegularizer: lambda value, grad, coefficient: [value * coefficient + grad],
}


class _Decay(Action):
    """Adds the decay of L1Decay or L2Decay to gradients of a static graph, in one kernel."""

    def joins(self, ops: Sequence[Operator], op: Operator) -> bool:
        return all(op.inputs["X"] != other.inputs["X"] for other in ops)

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        pairs: list[Any] = []
        for op in ops:
            parameter: Any = twin(frame[op.inputs["Param"][0]])
            parameter.regularizer = op.attrs["regularizer"]
            pairs.append((parameter, frame[op.inputs["X"][0]]))
        for op, (_, grad) in zip(ops, append_regularization_ops(pairs), strict=True):
            frame[op.outputs["Out"][0]] = grad


_DECAY = _Decay()


def _append_decay(parameter: Any, grad: Any, decay: WeightDecayRegularizer) -> None:
    """As in Paddle, the gradient's own variable takes the sum."""
    block = grad.block.program.current_block()
    with block.program._optimized_guard([parameter, grad]), block.building():
        if type(decay) in _RULES:
            inputs, attrs = (
                {"Param": [parameter.name], "X": [grad.name]},
                {"regularizer": copy(decay)},
            )
            block.add(Operator(block, "weight_decay", inputs, {"Out": [grad.name]}, attrs, _DECAY))
        else:
            grad._become(grad + decay(parameter, grad, block))


def append_regularization_ops(
    parameters_and_grads: Iterable[tuple[Parameter, Tensor]],
    regularization: WeightDecayRegularizer | None = None,
) -> list[tuple[Parameter, Tensor]]:
    """The gradients with each parameter's own weight decay, or else with `regularization`."""
    pairs = list(parameters_and_grads)
    rows: dict[type, dict[int, tuple[Tensor, Tensor, float]]] = {kind: {} for kind in _RULES}
    with switched(recording=False):
        for i, (parameter, grad) in enumerate(pairs):
            decay = getattr(parameter, "regularizer", None) or regularization
            if decay is None or grad is None:
                continue
            if grad._is_symbolic:
                _append_decay(parameter, grad, decay)
                continue
            alike = (grad._shape, grad._dtype) == (parameter._shape, parameter._dtype)
            if alike and type(decay) in _RULES:
                coefficient = float(cast(_Penalty, decay)._regularization_coeff)
                rows[type(decay)][i] = parameter, grad, coefficient
            else:
                pairs[i] = parameter, grad + decay(parameter, grad, None)
    for kind, group in rows.items():
        for i, (grad,) in zip(
            group, multi_tensor.apply_to_tensors(_RULES[kind], list(group.values())), strict=True
        ):
            pairs[i] = pairs[i][0], grad
    return pairs


L1Decay = L1DecayRegularizer
L2Decay = L2DecayRegularizer
