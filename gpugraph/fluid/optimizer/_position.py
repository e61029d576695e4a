"""Puts a learning-rate schedule where an optimizer's saved state has it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from gpugraph.core.modes import state, switched
from gpugraph.core.places import CPUPlace
from gpugraph.fluid.dygraph._epoch_schedules import _Held, _LearningRateEpochDecay
from gpugraph.fluid.dygraph.learning_rate_scheduler import (
    INNER_STATE,
    LearningRateDecay,
    LinearLrWarmup,
)
from gpugraph.fluid.optimizer._resuming import stored_array

#: What Paddle 2 and 3 call the state of the schedules that go by epochs.
_LATER_NAMES = {"epoch_num": "last_epoch", "learning_rate": "last_lr", "best_loss": "best"}
_CURE = "or go on regardless after `del state['LR_Scheduler']['last_lr']`"


def _translated(stated: object, global_step: object = None) -> dict[str, Any]:
    """A schedule's state in Paddle 1.8's terms."""
    found = dict(stated) if isinstance(stated, Mapping) else {}
    # Before 1.8 there is only `global_step`; Paddle 2 and 3 count the steps in `last_epoch`.
    step = found.pop("step_num", found.get("last_epoch"))
    step = step if global_step is None else global_step
    if (array := stored_array(step)) is not None and array.size == 1:
        step = array.item()
    if isinstance(step, numbers.Real):
        found["step_num"] = step
    for ours, later in _LATER_NAMES.items():
        if later in found:
            found.setdefault(ours, found[later])
    if "last_epoch" in found:
        found[INNER_STATE] = _translated(found.get(INNER_STATE))
    return found


def resume(schedule: LearningRateDecay, saved: Mapping[str, Any], steps: float | None) -> list[str]:
    """Move `schedule`, and list what is wrong. The state is that after about so many `steps`."""
    found = _translated(saved.get("LR_Scheduler"), saved.get("global_step"))
    wanted = schedule.state_dict().keys() - {INNER_STATE}
    later, kind = "last_epoch" in found, type(schedule).__name__
    with switched(place=state.place or CPUPlace()):
        if later and "last_lr" not in found and isinstance(schedule, _LearningRateEpochDecay):
            schedule.epoch(found["last_epoch"])
            return []
        if later and isinstance(schedule, _Held):
            found.setdefault("learning_rate", schedule.learning_rate)
        if missing := sorted(wanted - found.keys()):
            return [f"LR_Scheduler: the schedule's {key} is missing" for key in missing]
        schedule.set_dict(found)
        # The schedules of Paddle 2 and 3 are other classes, which the user steps. But their state
        # has the coming rate, and that tells whether this one goes on as they would.
        if not (later and isinstance(theirs := found.get("last_lr"), numbers.Real)):
            return []
        ours, position = float(schedule._rate_here()), found["last_epoch"]
    if not math.isclose(ours, theirs, rel_tol=1e-4, abs_tol=1e-15):
        return [
            f"LR_Scheduler: its rate at {position} is {theirs:g}, but that of this {kind} is "
            f"{ours:g}; give the optimizer the same schedule, {_CURE}"
        ]
    if isinstance(schedule, LinearLrWarmup) and isinstance(schedule.learning_rate, _Held):
        return [
            f"LR_Scheduler: its writer steps the schedule inside the warm-up, but here "
            f"{type(schedule.learning_rate).__name__} waits for you; use one that goes by steps, "
            f"{_CURE}"
        ]
    if isinstance(schedule, _Held) or steps is None or abs(steps - position) < 1.5 + steps / 100:
        return []
    return [
        f"LR_Scheduler: it advanced {position} times in {steps:.0f} steps, but this {kind} "
        f"advances at every step; use one that goes by epochs, such as LambdaDecay, {_CURE}"
    ]
