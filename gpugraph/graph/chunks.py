"""Plans for the chunks of primitives/scan.py, by the shapes of their inputs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from gpugraph import primitives as P
from gpugraph.core.modes import switched
from gpugraph.core.places import Place
from gpugraph.core.tape import Node
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.debug import listeners
from gpugraph.graph.executable import Plan
from gpugraph.graph.passes.fusion import live
from gpugraph.graph.passes.memory import Workspace
from gpugraph.graph.recorder import RecordingPlace
from gpugraph.ops import autograd
from gpugraph.primitives.scan import Hooks

Function = Callable[[Any, Sequence[Tensor]], list[Tensor]]
#: How many calls go without a plan, so that a single run makes few, and how many plans are kept.
_UNPLANNED_CALLS, _PLANS_KEPT = 2, 128


class _Plans(threading.local):
    """A thread's plans never run at the same time, so they share their memory."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Plan | int] = {}
        self.workspaces: dict[Place, Workspace] = {}


_plans = _Plans()


def _planned(function: Function, settings: Hashable, inputs: Sequence[Tensor]) -> Plan:
    place = inputs[0]._place
    nowhere = RecordingPlace(place._backend)
    given = [nowhere.given(x._shape, x._dtype) for x in inputs]
    with switched(place=nowhere):
        outputs = [x._data for x in function(settings, [wrap(x, nowhere) for x in given])]
    values = live(nowhere.recorder.values, [*outputs, *given])
    return Plan(values, outputs, place, workspace=_plans.workspaces.setdefault(place, Workspace()))


def _replayed(function: Function, settings: Hashable, inputs: Sequence[Tensor]) -> list[Tensor]:
    if listeners:  # they are told of each gradient
        return function(settings, inputs)
    arrays, plans = [x._data for x in inputs], _plans.by_key
    key = function, settings, inputs[0]._place, arrays[0].dtype, *[x.shape for x in arrays]
    plan = plans.pop(key, 0)
    if isinstance(plan, int):
        plan = plan + 1 if plan < _UNPLANNED_CALLS else _planned(function, settings, inputs)
        if len(plans) >= _PLANS_KEPT:
            del plans[next(iter(plans))]
    plans[key] = plan
    return function(settings, inputs) if isinstance(plan, int) else plan.run(arrays)


def _gradients(seeds: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    totals: dict[Node, Tensor] = {}
    for y, g in seeds:
        if (node := y._node) is not None:
            totals[node] = P.add(totals[node], g) if node in totals else g
    targets = {x._node for x in inputs if x._node is not None}
    found = dict(autograd._walk("scan", totals, retain=True, targets=targets))
    return [
        found[x._node] if x._node in found else P.full(x._place, x._shape, 0, x._dtype)
        for x in inputs
    ]


Hooks.replayed, Hooks.gradients = _replayed, _gradients
