"""How an operator runs a fast kernel in place of its formula, and several operators run as one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

from gpugraph import primitives as P
from gpugraph.backends.base import Array
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.debug import reporting
from gpugraph.ops import autograd
from gpugraph.ops.declare import OPERATORS
from gpugraph.primitives.calls import Kind, Rule, Shared, build, parameters

_KINDS: dict[str, Kind] = {"Tensor": "tensor", "Tensor | None": "tensor or number"}


def offered(kernel: str, x: Tensor, axis: int) -> bool:
    """Whether the backend has this kernel of backends/norms.py for `x`."""
    return x._place._backend.offers(kernel, x._data, axis) and 0 not in x._data.shape


def may_merge(*inputs: Any) -> bool:
    """Whether operators on these inputs may run as one. A Program needs Paddle's own."""
    if state.tracer is not None:
        return False
    place = state.place
    for x in inputs:  # noqa: SIM110 (a generator would double the cost)
        if not isinstance(x, Tensor) or x._place is not place:
            return False
    return True


def as_declared(*types: str | None) -> bool:
    """Whether mixed precision lets all these operators keep 16 bits, as their merged form does."""
    amp, named = state.amp, [OPERATORS[name] for name in types if name is not None]
    return amp is None or all(amp.precision_of(each) == each.precision != "full" for each in named)


def reported(run: Callable[..., Any], *types: str | None) -> Callable[..., Any]:
    """`run`, which listeners know by the operators that it merges, as in "conv2d+relu"."""
    return reporting(SimpleNamespace(type="+".join(filter(None, types))), run)


class _Shares(list[Tensor | None]):
    """A gradient for each input. It passes the walk's test of shape as the one it came from."""

    __slots__ = ("_data",)
    _data: Array


@dataclass(frozen=True, slots=True)
class _Gradients:
    """The joint rule of a fast primitive, whose first `count` arguments take gradients."""

    formula: Rule
    kernel: Callable[..., Sequence[Array | None]]
    count: int

    def __call__(self, g: Tensor, *saved: Any) -> _Shares:
        if state.recording:
            shares = _Shares(self._of_formula(g, saved))
        else:
            place, shares = g._place, _Shares()
            for x in self.kernel(place._backend, g, *saved):
                shares.append(None if x is None else wrap(x, place))
        shares._data = g._data
        return shares

    def _of_formula(self, g: Tensor, saved: Sequence[Any]) -> Iterator[Tensor | None]:
        given = saved[: len(parameters(self.formula))]
        args: list[Any] = [P.detach(x) if isinstance(x, Tensor) else x for x in given]
        tracked = {i: x for i, x in enumerate(given[: self.count]) if x is not None and x._node}
        for i, x in tracked.items():
            # With nodes of their own, the inputs are independent even if one came from another.
            args[i] = P.identity(x)
        inputs, originals = [args[i] for i in tracked], list(tracked.values())
        shares = autograd.grad(
            self.formula(*args), inputs, g, create_graph=True, no_grad_vars=originals
        )
        return map(dict(zip(tracked, shares, strict=True)).get, range(self.count))


def fast_primitive(
    kernel: Callable[..., Any],
    gradients: Callable[..., Sequence[Array | None]],
    count: int,
    others: Sequence[str] = (),
) -> Callable[[Rule], Callable[..., Any]]:
    """Declare the primitive that finds the decorated formula's value by `kernel(backend, *args)`.

    `others` names any further results. The tape saves those and the arguments, and from them
    `gradients(backend, g, *args, *others)` finds an array for each of the first `count` arguments.
    Under `create_graph` the formula is differentiated instead, so that gradients have gradients.
    """

    def declare(formula: Rule) -> Callable[..., Any]:
        names = parameters(formula)
        kinds = {name: _KINDS.get(formula.__annotations__[name], "setting") for name in names}
        rules: dict[str, Rule] = {name: itemgetter(i) for i, name in enumerate(names[:count])}
        joint = Shared(_Gradients(formula, gradients, count), [*names, *others], joint=True)
        key = f"{formula.__module__}.{formula.__name__}"
        return build(key, kinds, rules, lambda backend: partial(kernel, backend), joint, others)

    return declare
