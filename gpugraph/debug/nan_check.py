"""The debug switch that stops at the first NaN, and names the forward line that made it."""

from __future__ import annotations

import linecache
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpugraph.backends.precision import is_float
from gpugraph.core.lines import user_line
from gpugraph.core.modes import state
from gpugraph.core.places import CPUPlace, CUDAPlace
from gpugraph.core.tape import Edge, Node, tick
from gpugraph.core.tensor import Tensor
from gpugraph.debug import Step, listeners
from gpugraph.errors import NaNError


def _floats(values: Any) -> Iterator[Tensor]:
    if isinstance(values, list | tuple):
        for value in values:
            yield from _floats(value)
    # While `compile` plans, tensors are on a place that has no data.
    elif isinstance(getattr(values, "_place", None), CPUPlace | CUDAPlace):
        yield from [values] if is_float(values._dtype) else []


def _holds(test: Callable[[Any], Any], values: Any) -> bool:
    return any(test(x._host()).any() for x in _floats(values))


def _described(inputs: Any) -> str:
    if _holds(np.isnan, inputs):
        return "held NaN already"
    return "held infinity" if _holds(np.isinf, inputs) else "were finite"


class _NaNCheck:
    def run(self, declared: Any, formula: Step, inputs: Sequence[Any], attrs: Any) -> Any:
        start = tick()
        outputs = formula(*inputs, **attrs)
        line = state.line or user_line()
        origin = f"{declared.type} at {line}\n  {linecache.getline(*line).strip()}".rstrip()
        if _holds(np.isnan, outputs):
            raise NaNError(f"NaN came out of {origin}\nThe inputs {_described(inputs)}.")
        pending = [x._node for x in _floats(outputs) if x._node is not None]
        while pending:
            node = pending.pop()
            if node.time > start and not hasattr(node, "origin"):
                node.origin = origin
                pending += [parent for parent, _, _ in node.edges or ()]
        return outputs

    def gradients(self, carry: Step, add: Step) -> tuple[Step, Step]:
        """Looks at each gradient that leaves an operator."""

        def checked(node: Node, edge: Edge, g: Tensor) -> Any:
            share = carry(node, edge, g)
            origin = getattr(node, "origin", "an operator that ran before the check was on")
            # Inside a formula, a NaN may lie in a branch that is then discarded.
            if getattr(edge[0], "origin", None) is not origin and _holds(np.isnan, share):
                raise NaNError(f"NaN came out of the gradient of {origin}")
            return share

        return checked, add


_CHECK = _NaNCheck()


def watching() -> bool:
    return _CHECK in listeners


def watch(on: bool) -> None:
    if on != watching():
        (listeners.append if on else listeners.remove)(_CHECK)


watch(os.environ.get("FLAGS_check_nan_inf", "0").lower() not in ("", "0", "false"))  # noqa: SIM112
