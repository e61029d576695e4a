"""Moves a residual and the relu after it into the batch norm before them."""

from __future__ import annotations

from collections.abc import Sequence

from gpugraph.backends.base import Backend
from gpugraph.backends.formula import Formula, Step
from gpugraph.graph.passes.fusion import applies, count_uses, live
from gpugraph.graph.recorder import RESULT, Value

_RELU = Formula.single("relu", 1)
_ADD = Formula.single("add", 2)
_BOTH = Formula(2, (*_ADD.steps, Step("relu", (2,))))


def _bare_norm(y: Value) -> Value | None:
    """The call whose main result is `y`, if it is a batch norm that applies nothing more."""
    call: Value = y.args[0] if y.kernel == RESULT else y
    if call.kernel not in ("batch_norm", "batch_norm_training"):
        return None
    is_main = call.results is None or call.results[0] is y
    return call if is_main and call.args[1].activation is None else None


def absorb_shortcuts(
    values: Sequence[Value], outputs: Sequence[Value], backend: Backend
) -> list[Value]:
    """Rewrite the values in place, and return those that remain, in order."""
    if not backend.norms_take_residuals:
        return list(values)
    uses = count_uses(values, outputs)
    position = {value: at for at, value in enumerate(values)}
    for value in values:
        is_apart = applies(value, _RELU) and uses[value.args[0][0]] == 1
        total = value.args[0][0] if is_apart else value
        if not applies(total, _ADD if is_apart else _BOTH):
            continue
        for y, residual in (total.args[0], total.args[0][::-1]):
            if (call := _bare_norm(y)) is None or uses[y] > 1:
                continue
            x, norm, *rest = call.args
            args = (x, norm._replace(activation="relu"), *rest, residual)
            if call.results is None:
                value.kernel, value.args, value.operator = call.kernel, args, call.operator
                break
            # Its statistics may have other readers, so this call stays where it is.
            if position.get(residual, -1) < position[call]:
                call.args, call.results[0] = args, value
                value.kernel, value.args = RESULT, (call,)
                break
    return live(values, outputs)
