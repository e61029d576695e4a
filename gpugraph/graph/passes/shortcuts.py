"""Moves a residual and the relu after it into the batch norm before them, and the gradient of
that relu into the norm's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gpugraph.backends.base import Backend, leaves
from gpugraph.backends.formula import Formula, Step
from gpugraph.backends.norms import Norms
from gpugraph.graph.passes.fusion import applies, count_uses, live
from gpugraph.graph.recorder import RESULT, VIEWS, Value

_RELU = Formula.single("relu", 1)
_ADD = Formula.single("add", 2)
_BOTH = Formula(2, (*_ADD.steps, Step("relu", (2,))))
#: The gradient of a relu, for the operands `g, result, 0, 0`.
_GATED = Formula(4, (Step("greater", (1, 2)), Step("where", (4, 0, 3))))


def _bare_norm(y: Value) -> Value | None:
    """The call whose main result is `y`, if it is a batch norm that applies nothing more."""
    call: Value = y.args[0] if y.kernel == RESULT else y
    if call.kernel not in ("batch_norm", "batch_norm_training"):
        return None
    is_main = call.results is None or call.results[0] is y
    return call if is_main and call.args[1].activation is None else None


def _absorb_residuals(values: Sequence[Value], uses: Counter[Value], backend: Norms) -> None:
    position = {value: at for at, value in enumerate(values)}
    for value in values:
        is_apart = applies(value, _RELU) and uses[value.args[0][0]] == 1
        total = value.args[0][0] if is_apart else value
        if not applies(total, _ADD if is_apart else _BOTH):
            continue
        for y, residual in (total.args[0], total.args[0][::-1]):
            if (call := _bare_norm(y)) is None or uses[y] > 1:
                continue
            if not backend.offers_shortcuts(y.dtype, gradient=False):
                break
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


def _gate_and_terms(g: Value, uses: Counter[Value]) -> list[Value]:
    """If `g` is the gradient of a relu: its result, and the one or two terms that it lets pass."""
    if g.kernel != "fused" or g.args[1] != _GATED or g.args[0][2:] != [0, 0]:
        return []
    total, gate = g.args[0][:2]
    if not all(isinstance(x, Value) and x.shape == g.shape for x in (total, gate)):
        return []
    terms = total.args[0] if applies(total, _ADD) and uses[total] == 1 else [total]
    # The norm would have to copy a view, and to store a formula that can join the relu's.
    if any(x.kernel in VIEWS or (x.kernel == "fused" and uses[x] == 1) for x in terms):
        return []
    return [gate, *terms] if gate.dtype == g.dtype else []


def _absorb_gates(values: Sequence[Value], uses: Counter[Value], backend: Norms) -> list[Value]:
    """The launch that sums a norm's gradient then makes it too, and stores it for the shortcut."""
    position = {value: at for at, value in enumerate(values)}
    for call in values:
        if call.kernel != "batch_norm_grad" or call.results is None or call.results[1] is None:
            continue
        x, g, *rest = call.args
        # The call moves up to where the gradient was made, since others may read that first.
        found = _gate_and_terms(g, uses)
        if not found or any(position.get(each, -1) > position[g] for each in call.operands):
            continue
        if backend.offers_shortcuts(g.dtype, gradient=True):
            gate, dy, *other = found
            call.args = x, dy, *rest, gate, *other
            position.update(dict.fromkeys([call, *leaves(call.results)], position[g]))
            call.results.append(g)
            g.kernel, g.args = RESULT, (call,)
    return sorted(values, key=lambda value: (position[value], value.kernel == RESULT))


def absorb_shortcuts(
    values: Sequence[Value], outputs: Sequence[Value], backend: Backend
) -> list[Value]:
    """Rewrite the values in place, and return those that remain, in order."""
    if not (backend.norms_take_residuals and isinstance(backend, Norms)):
        return list(values)
    uses = count_uses(values, outputs)
    _absorb_residuals(values, uses, backend)
    return live(_absorb_gates(values, uses, backend), outputs)
