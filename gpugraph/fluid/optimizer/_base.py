"""What every optimizer does: collect gradients, keep accumulators, save and restore them."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, cast

import numpy as np

from gpugraph.core.modes import current_place, switched
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import Parameter, Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid.dygraph.learning_rate_scheduler import LearningRateDecay
from gpugraph.fluid.optimizer import _resuming
from gpugraph.fluid.regularizer import WeightDecayRegularizer
from gpugraph.formats.checkpoints import StateDict
from gpugraph.ops import primitives as P
from gpugraph.ops.norms import widened

Pairs = list[tuple[Parameter, Tensor]]
Rate = float | LearningRateDecay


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

    #: The accumulators that have their parameter's shape, and those that hold a power of a beta.
    _slots: ClassVar[tuple[str, ...]] = ()
    _power_slots: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        learning_rate: Rate,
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
        if not isinstance(learning_rate, LearningRateDecay):
            learning_rate = self._number("learning_rate", learning_rate)
        self._learning_rate = learning_rate
        self._last_rate: float | None = None
        self._parameter_list = _parameters(self, parameter_list)
        self.regularization = regularization
        self._name = name
        #: By slot and parameter, not by name: copies of a layer have parameters of the same name.
        self._accumulators: dict[tuple[str, Parameter], Tensor] = {}
        #: Likewise, each beta to the power of the next step; on the host, like Paddle's.
        self._powers: dict[tuple[str, Parameter], Any] = {}
        #: What `set_dict` took. It is given out at the next step, once the model is loaded too.
        self._loaded: _resuming.SavedState | None = None

    def _number(self, name: str, value: Any) -> float:
        if not isinstance(value, numbers.Real):
            raise ArgumentTypeError(
                f"{type(self).__name__}: {name} must be a number, got {type(value).__name__}"
            )
        return float(value)

    @abstractmethod
    def _updated(self, parameter: Parameter, value: Tensor, grad: Tensor, rate: float) -> Tensor:
        """The parameter's next value. `value` and `grad` are at least float32."""

    def _accumulator(
        self, slot: str, parameter: Parameter, like: Tensor, fill: float = 0
    ) -> Tensor:
        if (slot, parameter) not in self._accumulators:
            self._accumulators[slot, parameter] = P.full(
                like._place, like._shape, fill, like._dtype
            )
        return self._accumulators[slot, parameter]

    def _next_power(self, slot: str, parameter: Parameter, like: Tensor, beta: float) -> float:
        """`beta` to the power of this step, rounded as it is saved so that resuming is exact."""
        rounded = like._dtype.type
        power = float(self._powers.get((slot, parameter), rounded(beta)))
        self._powers[slot, parameter] = rounded(power * float(rounded(beta)))
        return power

    def _distinct(self) -> list[Parameter]:
        return list({id(p): p for p in self._parameter_list}.values())

    def state_dict(self) -> StateDict:
        """The accumulators and the schedule as they are now, under Paddle's keys."""
        self._restore()
        saved = _resuming.OwnState(kind="optimizer")
        saved.owners = {}
        for parameter, copy in _resuming.numbered(self._distinct()):
            place = parameter._place
            for slot in self._slots + self._power_slots:
                if (slot, parameter) in self._powers:
                    tensor = P.constant(place, np.array([self._powers[slot, parameter]]))
                elif (slot, parameter) in self._accumulators:
                    tensor = wrap(self._accumulators[slot, parameter]._data, place)
                else:
                    continue
                tensor.name = "_".join(filter(None, (parameter.name, self._name, slot, str(copy))))
                tensor.persistable = True
                saved[tensor.name] = tensor
                saved.owners[id(parameter)] = parameter.name, copy
        if isinstance(self._learning_rate, LearningRateDecay):
            saved["LR_Scheduler"] = self._learning_rate.state_dict()
            step = np.array([self._learning_rate.step_num], np.int32)
            saved["global_step"] = P.constant(CPUPlace(), step)
            saved["global_step"].name = "global_step"
        return saved

    def set_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state of this kind of optimizer. If anything does not fit, nothing changes.

        The model may be loaded before or after. Whose state is whose is settled at the next step.
        """
        if not isinstance(state_dict, Mapping):
            raise ArgumentTypeError(
                f"set_dict needs an optimizer's state dict, got {type(state_dict).__name__}"
            )
        saved = _resuming.SavedState(state_dict, self._slots, self._power_slots, self._name)
        stepped = {parameter for _, parameter in self._accumulators}
        problems = saved.problems + saved.misfits(self._distinct(), stepped)
        schedule = self._learning_rate
        if isinstance(schedule, LearningRateDecay):
            position = _resuming.schedule_state(state_dict, schedule.state_dict(), problems)
        _resuming.refuse(type(self).__name__, problems)
        if isinstance(schedule, LearningRateDecay):
            schedule.set_dict(position)
        self._loaded, self._last_rate = saved, None

    def _restore(self, stepping: Sequence[Parameter] = ()) -> None:
        """Give each parameter its part of the loaded state."""
        if self._loaded is None:
            return
        shares, problems = self._loaded.match(self._distinct(), stepping)
        _resuming.refuse(type(self).__name__, problems)
        self._accumulators, self._powers = {}, {}
        for parameter, arrays in shares.items():
            dtype = _resuming.state_dtype(parameter)
            for slot in self._slots:
                values = arrays[slot].astype(dtype, copy=False)
                self._accumulators[slot, parameter] = P.constant(parameter._place, values)
            for slot in self._power_slots:
                self._powers[slot, parameter] = dtype.type(arrays[slot].item())

    def current_step_lr(self) -> float:
        """The learning rate of the latest step, or of the first if none was taken."""
        if not isinstance(self._learning_rate, LearningRateDecay):
            return self._learning_rate
        return float(self._learning_rate.step()) if self._last_rate is None else self._last_rate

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
        pairs = ((p, p._grad_ivar()) for p in self._distinct() if p.trainable)
        return [(parameter, grad) for parameter, grad in pairs if grad is not None]

    def apply_gradients(self, params_grads: Sequence[tuple[Parameter, Tensor]]) -> list[Any]:
        """Take one step with these gradients."""
        current_place("minimize")
        arrays = [p._fitting(g, f"the gradient of {p.name}") for p, g in params_grads]
        self._restore([parameter for parameter, _ in params_grads])
        self._loaded = None
        with switched(recording=False):
            given = self._learning_rate
            self._last_rate = given._advance() if isinstance(given, LearningRateDecay) else given
            for (parameter, _), array in zip(params_grads, arrays, strict=True):
                value, grad = widened(parameter), widened(wrap(array, parameter._place))
                decay = parameter.regularizer or self.regularization
                if decay is not None:
                    grad = decay._decayed(value, grad)
                rate = float(self._last_rate * parameter.optimize_attr["learning_rate"])
                updated = self._updated(parameter, value, grad, rate)
                parameter._assign(P.cast(updated, parameter._dtype)._data)
                _resuming.note_step(parameter)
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
