"""The guards of a training step, which may change tensors and optimizers, and nothing else."""

from __future__ import annotations

import logging
import re
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from types import FrameType
from typing import Any

from gpugraph.compiled.guards import Guards, Key
from gpugraph.compiled.lines import ANY, Use
from gpugraph.compiled.reach import Found, Owner, Reach
from gpugraph.core.lines import Line
from gpugraph.core.tensor import Tensor
from gpugraph.core.undo import gather
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.dygraph.learning_rate_scheduler import LearningRateDecay
from gpugraph.fluid.optimizer._base import Optimizer

#: What gpugraph's own code reads of layers and parameters in training.
_TRAINING = {"_gpugraph_training", "trainable", "regularizer"}
#: Through an optimizer's other methods, Python would see what is found anew for each replay.
_STEPPING = {"minimize", "backward", "apply_gradients", "apply_optimize", "clear_gradients"}
_LOGGING = frozenset({"debug", "info", "warning", "warn", "error", "exception", "critical", "log"})
_QUIET_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO}


def at_line(lines: Mapping[Hashable, Line], text: str, label: str) -> str:
    """`text`, with the last line that named the end of `label`, or else any of its parts."""
    names = [name for name in re.findall(r"\w+", label) if name in lines]
    line = lines[names[-1]] if names else next(iter(lines.values()), None)
    return f"{text} at {line}" if line else text


class StepReach(Reach):
    def __init__(self, function: Callable[..., Any], declare: Callable[[Tensor], bool]) -> None:
        """`declare` makes a tensor an input of the plan, if it can."""
        self._declare = declare
        #: The attributes of each schedule, and what they were before `minimize` could move it.
        self._schedules: list[tuple[dict[str, Any], dict[str, Any]]] = []
        #: By name, the attributes whose first values no line has loaded, with their dicts.
        self._unloaded: dict[Hashable, list[tuple[Any, Any]]] = {}
        super().__init__(function, Guards())
        self.has_user_code = True
        self.note(_TRAINING)

    def note(self, attributes: set[str], uses: Iterable[tuple[Hashable, Use | None]] = ()) -> None:
        super().note(attributes, uses)
        for name, _ in uses:
            if held := self._unloaded.get(name):
                held[:] = [(items, first) for items, first in held if items.get(name) is not first]

    def unloaded(self) -> set[Key]:
        """The guards of attributes that the step sets with no look at what they held."""
        found = () if ANY in self._attributes else self._unloaded.items()
        return {(id(items), (name,)) for name, held in found for items, _ in held}

    def _guard_item(self, items: Any, key: Any, label: str, named: bool, by_name: bool) -> None:
        if by_name and key in self._attributes and not self._uses[key] and key in items:
            self._unloaded.setdefault(key, []).append((items, items[key]))
        super()._guard_item(items, key, label, named, by_name)

    def finish(self) -> None:
        super().finish()
        for now, before in self._schedules:
            for name in now.keys() & self._attributes:
                if now[name] is not before.get(name):
                    self.refuse(f"reads {name}, which its schedule moves,", name)

    def guard_tensor(self, tensor: Tensor) -> None:
        if not self._declare(tensor):
            super().guard_tensor(tensor)

    def called(self, frame: FrameType) -> None:
        name, own = frame.f_code.co_name, frame.f_locals.get("self")
        if frame.f_globals["__name__"] == "logging" and name in _LOGGING:
            if not self._is_muted(own or logging.root, name):
                self.refuse("logs", name)
        elif isinstance(own, LearningRateDecay | Optimizer) and name not in _STEPPING:
            assert frame.f_back is not None
            self.lines[name] = Line(frame.f_back.f_code.co_filename, frame.f_back.f_lineno)
            self.refuse(f"reads or moves its {type(own).__name__}", name)

    def _is_muted(self, logger: Any, method: str) -> bool:
        if method not in _QUIET_LEVELS:
            return False
        is_enabled = partial(logger.isEnabledFor, _QUIET_LEVELS[method])
        return not self.guards.add((id(logger), ("level", method)), is_enabled, "a logger's level")

    def _reach(self, found: Found) -> None:
        value, label, named, _ = found
        if named and any(value is x for x in (print, warnings.warn, sys.stdout, sys.stderr)):
            self.refuse(f"uses {label}", label)
        if value is not Layer.eval:  # which only flips flags, unlike Python's `eval`
            super()._reach(found)

    def _library_attributes(self, owner: Owner) -> list[str]:
        names, optimizer = super()._library_attributes(owner), owner.value
        if not isinstance(optimizer, Optimizer):
            return [] if isinstance(optimizer, LearningRateDecay) else names
        if isinstance(schedule := optimizer._learning_rate, LearningRateDecay):
            held: list[dict[str, Any]] = []
            gather(vars(schedule), [], held)
            self._schedules += [(each, each.copy()) for each in held]
        label = f"the accumulators of {owner.label}"
        for x in self.guards.add((id(optimizer), "state"), optimizer._replayed_state, label):
            if isinstance(x, Tensor):
                self.guard_tensor(x)
        return [name for name in names if name not in optimizer._unguarded]
