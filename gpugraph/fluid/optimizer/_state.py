"""An optimizer's accumulators: keeping, saving and restoring them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.dtypes import numpy_dtype
from gpugraph.core.modes import state
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import Parameter, Tensor, wrap
from gpugraph.core.undo import whole_or_none
from gpugraph.errors import ArgumentError, ArgumentTypeError, WeightsError
from gpugraph.fluid.dygraph.learning_rate_scheduler import LearningRateDecay
from gpugraph.fluid.optimizer import _building, _position, _resuming
from gpugraph.fluid.optimizer._rate import Rated
from gpugraph.formats.weights.checkpoints import StateDict
from gpugraph.formats.weights.provenance import VERSION, Version, version_of


class Stateful(Rated):
    """The part of an optimizer that lasts from step to step."""

    #: The accumulators that have their parameter's shape, and those that hold a power of a beta.
    _slots: ClassVar[tuple[str, ...]] = ()
    _power_slots: ClassVar[tuple[str, ...]] = ()
    #: Whether it steps as Paddle 2.6 and 3 do, and not as 1.8, having resumed a state of theirs.
    _later_rule = False
    #: Whether loss scaling has moved the powers to the device.
    _has_device_powers = False

    def __init__(self, learning_rate: Any, listed: list[Parameter] | None, name: str | None):
        super().__init__(learning_rate)
        self._parameter_list, self._name = listed, name
        #: By slot, then by the parameter's key. Powers are on the host, like Paddle's.
        self._accumulators: dict[str, dict[str, Tensor]] = defaultdict(dict)
        #: The key of each parameter met so far: its name, unless a copy of its layer came first.
        self._parameter_keys: dict[Parameter, str] = {}
        #: What `set_dict` took. It is given out at the next step, once the model is loaded too.
        self._pending_state: _resuming.SavedState | None = None
        #: The same once given out, for parameters that join an optimizer without a list later.
        self._spare_state: _resuming.SavedState | None = None
        #: The loaded accumulators that a subclass adds, by name.
        self._accumulators_holder: dict[str, Any] = {}

    def _distinct(self) -> list[Parameter]:
        listed = self._parameter_keys if self._parameter_list is None else self._parameter_list
        return list({id(p): p for p in listed}.values())

    def _keys_of(self, parameters: Sequence[Parameter]) -> list[str]:
        keys = self._parameter_keys
        try:
            return [keys[p] for p in parameters]
        except KeyError:
            taken = set(keys.values())
            for p in parameters:
                keys.setdefault(p, f"{p.name}@{len(keys)}" if p.name in taken else p.name)
                taken.add(keys[p])
            return [keys[p] for p in parameters]

    def _slot_table(self, slot: str) -> dict[str, Tensor]:
        return self._accumulators.setdefault(f"{self._name}_{slot}" if self._name else slot, {})

    def _keep_accumulator(self, slot: str, parameter: Parameter, tensor: Tensor) -> None:
        tensor.name = "_".join(filter(None, (parameter.name, self._name, slot, "0")))
        tensor.persistable = True
        self._slot_table(slot)[self._parameter_keys[parameter]] = tensor

    def _first_value(self, slot: str) -> float:
        return 0.0

    def _columns(self, slots: Sequence[str], parameters: Sequence[Parameter]) -> list[list[Tensor]]:
        """For each slot, each parameter's accumulator."""
        keys, columns = self._keys_of(parameters), []
        for slot in slots:
            table = self._slot_table(slot)
            try:
                columns.append([table[key] for key in keys])
            except KeyError:
                self._start(slot, [p for p in parameters if self._parameter_keys[p] not in table])
                columns.append([table[key] for key in keys])
        return columns

    def _start(self, slot: str, parameters: Sequence[Parameter]) -> None:
        """Make these parameters' accumulators, all as views of one number."""
        power, first = slot in self._power_slots, self._first_value(slot)
        numbers: dict[Any, Tensor] = {}
        for p in parameters:
            place, dtype = CPUPlace() if power else p._place, _resuming.state_dtype(p)
            if (place, dtype) not in numbers:
                numbers[place, dtype] = P.full(place, (), first, dtype)
            values = P.broadcast_to(numbers[place, dtype], (1,) if power else p._shape)
            self._keep_accumulator(slot, p, values)

    @staticmethod
    def _advanced(powers: Sequence[Tensor], beta: float) -> list[float]:
        """These powers, which move on to the next, rounded as saved so that resuming is exact."""
        if state.journal is not None:
            state.journal.keep_arrays(powers)
        values, seen, value, following = [], None, math.nan, None
        for power in powers:
            # Equal powers come to share an array, and so the work.
            if (array := power._data) is not seen:
                if seen is None or array.item() != value or array.dtype != seen.dtype:
                    value, following = array.item(), array.copy()
                    following.fill(value * beta)
                seen = array
            values.append(value)
            power._data, power._shared = following, False  # no cache depends on it
        return values

    # Paddle's hooks for subclasses

    def _create_accumulators(self, block: Any, parameters: Sequence[Parameter]) -> None:
        if state.place is None:
            _building.create_accumulators(self, parameters)
        else:
            self._columns(self._slots + self._power_slots, parameters)

    def _add_accumulator(
        self,
        name: str,
        param: Parameter,
        dtype: Any = None,
        fill_value: float = 0.0,
        shape: Sequence[int] | None = None,
        type: Any = None,
        device: str | None = None,
    ) -> Tensor:
        if state.place is None:
            return _building.add_accumulator(self, name, param, dtype, fill_value, shape)
        table, (key,) = self._slot_table(name), self._keys_of([param])
        if key not in table:
            place = CPUPlace() if name in self._power_slots else param._place
            sizes, kind = tuple(shape or param._shape), numpy_dtype(dtype or param.dtype)
            made = P.full(place, sizes, fill_value, kind)
            self._keep_accumulator(name, param, made)
            if self._accumulators_holder:
                if made.name not in self._accumulators_holder:
                    del table[key]
                    _resuming.refuse(self._class_name, [f"{made.name}: missing"])
                made.set_value(self._accumulators_holder[made.name])
        return table[key]

    def _get_accumulator(self, name: str, param: Parameter) -> Tensor:
        key = param.name if param._is_symbolic else self._parameter_keys.get(param, "")
        found = self._slot_table(name).get(key)
        if found is None:
            raise ArgumentError(f"{self._class_name} has no accumulator {name} for {param.name}")
        return found

    # Saving and restoring

    def _has_later_rule(self, version: Version, problems: list[str]) -> bool:
        """Whether that Paddle steps otherwise than 1.8. If this is in doubt, a problem says so."""
        return False

    def _steps_taken(self, saved: _resuming.SavedState) -> float | None:
        """About how many steps led to a state, if its accumulators show that."""
        return None

    @whole_or_none
    def state_dict(self) -> StateDict:
        """The accumulators and the schedule as they are now, under Paddle's keys."""
        saved = _resuming.OwnState(kind="optimizer")
        saved.owners = {}
        if self._pending_state is not None and not self._distinct():
            saved.update(self._pending_state.arrays())
        else:
            self._restore_state()
        saved.update(self._accumulators_holder)
        for parameter, copy in _resuming.numbered(self._distinct()):
            for slot, table in self._accumulators.items():
                if (held := table.get(self._parameter_keys.get(parameter, ""))) is not None:
                    tensor = wrap(held._value_on(parameter._place), parameter._place)
                    if not tensor._shape and slot.endswith(self._power_slots):
                        tensor = P.reshape(tensor, (1,))
                    tensor.name, tensor.persistable = f"{parameter.name}_{slot}_{copy}", True
                    saved[tensor.name] = tensor
                    saved.owners[id(parameter)] = parameter.name, copy
        if isinstance(schedule := self._learning_rate, LearningRateDecay):
            saved["LR_Scheduler"] = schedule.state_dict()
            if hasattr(schedule, "step_num"):
                step = np.array([schedule.step_num], np.int32)
                saved["global_step"] = P.constant(CPUPlace(), step)
                saved["global_step"].name = "global_step"
        if self._later_rule:
            saved[VERSION] = "2.6"
        return saved

    def get_opti_var_name_list(self) -> list[str]:
        """The accumulators' keys in `state_dict`, or their names in a static graph."""
        held = [x for table in self._accumulators.values() for x in table.values()]
        if any(x._is_symbolic for x in held):
            return [x.name for x in held]
        return [k for k in self.state_dict() if k not in ("LR_Scheduler", "global_step", VERSION)]

    @whole_or_none
    def set_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state of this kind of optimizer. If anything does not fit, nothing changes.

        The model may be loaded before or after. Whose state is whose is settled at the next step.
        """
        if not isinstance(state_dict, Mapping):
            raise ArgumentTypeError(
                f"set_dict needs an optimizer's state dict, got {type(state_dict).__name__}"
            )
        extended = type(self)._create_accumulators is not Stateful._create_accumulators
        saved = _resuming.SavedState(
            state_dict, self._slots, self._power_slots, self._name, extended
        )
        problems = list(saved.problems)
        if self._parameter_list is not None:
            held = {key for slot in self._slots for key in self._slot_table(slot)}
            stepped = [parameter for parameter, key in self._parameter_keys.items() if key in held]
            problems += saved.misfits(self._distinct(), stepped)
        self._later_rule = self._has_later_rule(version_of(state_dict), problems)
        if isinstance(schedule := self._learning_rate, LearningRateDecay):
            steps = None if saved.problems else self._steps_taken(saved)
            problems += _position.resume(schedule, state_dict, steps)
            self._latest_rates.clear()
        _resuming.refuse(self._class_name, problems)
        self._pending_state, self._accumulators_holder = saved, saved.others
        self._accumulators.clear()
        self._has_device_powers = False
        if self._parameter_keys:  # an optimizer that has stepped goes on showing its accumulators
            with suppress(WeightsError):
                self._restore_state()
        elif saved.masters:
            saved.give_masters(self._distinct())

    def _restore_state(self, stepping: Sequence[Parameter] = ()) -> None:
        """Give each parameter its part of the loaded state."""
        if self._pending_state is not None:
            known = list({id(p): p for p in (*self._distinct(), *stepping)}.values())
            shares, problems = self._pending_state.match(known, stepping)
            _resuming.refuse(self._class_name, problems)
            self._accumulators.clear()
            self._pending_state.give_masters(known)
        elif self._spare_state is not None and (
            new := [p for p in stepping if p not in self._parameter_keys]
        ):
            found, _ = self._spare_state.match([*self._parameter_keys, *new], ())
            shares = {p: found[p] for p in new if p in found}
        else:
            return
        self._keys_of(list(shares))
        for parameter, arrays in shares.items():
            dtype = _resuming.state_dtype(parameter)
            for slot, array in arrays.items():
                values = array.astype(dtype, copy=False)
                if slot in self._power_slots:
                    tensor = P.constant(CPUPlace(), values.reshape(1))
                else:
                    tensor = P.constant(parameter._place, values)
                self._keep_accumulator(slot, parameter, tensor)

    def _settle(self, stepping: Sequence[Parameter]) -> None:
        """Before a step: restore for the last time, and keep only what nobody has claimed."""
        self._restore_state(stepping)
        if self._pending_state is not None:
            unclaimed = self._parameter_list is None and len(self._pending_state) > len(
                self._parameter_keys
            )
            self._spare_state, self._pending_state = (
                self._pending_state if unclaimed else None,
                None,
            )
