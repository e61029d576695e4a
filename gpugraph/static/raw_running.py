"""Finds the declaration or the importer for a raw operator, and runs it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Tensor, to_variable
from gpugraph.errors import ArgumentError, ArgumentTypeError, UnsupportedOperatorError
from gpugraph.formats.paddle.description import Description
from gpugraph.formats.paddle.importers import translation
from gpugraph.formats.paddle.importers.builder import Unsupported, typed
from gpugraph.formats.paddle.importers.node import ADAPTERS, material, refuse_unread
from gpugraph.graph.program import Op, Var, run_op
from gpugraph.ops.declare import OPERATORS, Operator, members

Slots = dict[str, list[Tensor]]


def _listed(type: str, slots: Mapping[str, Any] | None) -> Slots:
    found: Slots = {}
    for slot, value in (slots or {}).items():
        items = value if isinstance(value, list | tuple) else [value]
        tensors = [to_variable(x) if isinstance(x, np.ndarray) else x for x in items]
        for x in tensors:
            if not isinstance(x, Tensor | None):
                raise ArgumentTypeError(f"{type}: {slot} must hold Tensors, got {x!r}")
        if given := [x for x in tensors if x is not None]:
            found[slot] = given
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _run_declared(declared: Operator, inputs: Slots, attrs: dict[str, Any]) -> Slots:
    given = {
        name: typed(name, attrs.pop(name), kind)
        for name, kind in declared.attributes.items()
        if name in attrs
    }
    slots = [(slot, inputs.pop(slot.name, None)) for slot in declared.inputs]
    refuse_unread(list(inputs), attrs)
    missing = [f"the input {s.name}" for s, tensors in slots if not tensors and not s.optional]
    known = given.keys() | declared.defaults.keys()
    missing += [f"the attribute {name}" for name in declared.attributes if name not in known]
    if missing:
        raise ArgumentError(f"{declared.type} needs {' and '.join(missing)}")
    while slots and slots[-1][1] is None:
        slots.pop()
    returned = declared.call(*(x if s.many or x is None else x[0] for s, x in slots), **given)
    return {slot.name: list(members(slot, value)) for slot, value in declared.results(returned)}


def _needs_adapter(declared: Operator, inputs: Slots, attrs: dict[str, Any]) -> bool:
    """Whether the call uses a slot or an attribute that only the operator's importer reads."""
    if declared.type not in ADAPTERS:
        return False
    unread = material({k: value for k, value in attrs.items() if k not in declared.attributes})
    return bool(unread or inputs.keys() - {slot.name for slot in declared.inputs})


def _run_translated(type: str, inputs: Slots, attrs: dict[str, Any], outputs: Slots) -> Slots:
    """An operator that gpugraph has in another form, as if it came from a file."""

    def names(kind: str, slots: Slots) -> dict[str, list[str]]:
        return {slot: [f"{kind} {slot} {i}" for i in range(len(x))] for slot, x in slots.items()}

    op = Op(type, names("in", inputs), names("out", outputs), attrs)
    values = dict(zip(op.input_arg_names, (x for xs in inputs.values() for x in xs), strict=True))
    variables = {name: Var(name, x._shape, x.dtype) for name, x in values.items()}
    description = Description("ProgramDesc", 1_008_005, [op], variables, list(values), [])
    for step in translation.steps(description):
        run_op(step, values)
    return {slot: [values[n] for n in held if n in values] for slot, held in op.outputs.items()}


def run(
    type: str,
    inputs: Mapping[str, Any] | None,
    outputs: Mapping[str, Any] | None,
    attrs: Mapping[str, Any] | None,
    stop_gradient: bool | None,
) -> Slots:
    """Puts the operator's results into the tensors of `outputs`, and returns those."""
    given, targets = _listed(type, inputs), _listed(type, outputs)
    plain = {name: _plain(value) for name, value in (attrs or {}).items() if value is not None}
    try:
        with switched(recording=state.recording and not stop_gradient):
            if type in OPERATORS and not _needs_adapter(OPERATORS[type], given, plain):
                results = _run_declared(OPERATORS[type], given, plain)
            elif type in ADAPTERS:
                results = _run_translated(type, given, plain, targets)
            else:
                raise Unsupported
    except Unsupported as reason:
        what = f"{type} ({reason})" if reason.args else type
        raise UnsupportedOperatorError(f"gpugraph does not have the operator {what}") from None
    for slot, tensors in targets.items():
        values = results.get(slot, [])
        if values and len(values) != len(tensors):
            raise ArgumentError(f"{type}: {slot} has {len(values)} results for {len(tensors)}")
        for tensor, value in zip(tensors, values, strict=False):
            if tensor is not value:
                tensor._become(value)
    return targets
