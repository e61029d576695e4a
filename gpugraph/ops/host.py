"""For the operators that work on the host: cheap ways to read, compute and make values there."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.updates import Update
from gpugraph.core.modes import state
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import Tensor, wrap


def is_at_hand(x: Tensor) -> bool:
    """Whether reading `x` is free: it is on the CPU, and no plan is being recorded there."""
    return isinstance(x._place, CPUPlace) and state.capture is None


def host_view(x: Tensor) -> NDArray[Any]:
    """The values, which may not be a copy, and so must only be read."""
    values: NDArray[Any] = x._data if is_at_hand(x) else x._host()
    return values


def adopted(like: Tensor, values: NDArray[Any]) -> Tensor:
    """A tensor on the place of `like`, of new C-ordered `values` that nothing else holds."""
    return wrap(values, like._place) if is_at_hand(like) else P.constant(like._place, values)


def computed(rule: Update, *operands: NDArray[Any] | float) -> NDArray[Any]:
    """The last result of `rule`, by one kernel of the CPU."""
    cpu = CPUPlace()._backend
    found: NDArray[Any] = cpu.fused([*operands, *rule.literals], rule.formula)
    return found if state.capture is None else cpu.to_host(found)
