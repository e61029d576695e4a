"""Frees a trace from its batch size, or finds where it is baked in.

The recorded operators are run again, without data, at another batch size. That shows which
lengths follow the batch, and so how a `reshape` by `x.shape[0]` can be written without it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import numpy_dtype
from gpugraph.core.lines import Line
from gpugraph.core.modes import switched
from gpugraph.core.tensor import wrap
from gpugraph.errors import Error
from gpugraph.graph.program import Op, Var, run_op
from gpugraph.graph.recorder import RecordingPlace, UnknownValueError
from gpugraph.graph.sizes import (
    Apply,
    Assumption,
    Dim,
    Expression,
    Listener,
    Size,
    Use,
    evaluate,
    plain,
    sizes_in,
)


@dataclass
class Probe:
    """What a run at another batch size found."""

    #: Each variable's shape there, as far as the run came.
    shapes: dict[str, Shape]
    ops: list[Op] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    #: The lines that bake the batch size in.
    baked: list[Line] = field(default_factory=list)
    complete: bool = True

    def value(self, expression: Expression) -> int | None:
        """The expression's value at the other batch size, if the run came that far."""
        try:
            return evaluate(expression, self.shapes)
        except (KeyError, IndexError, ZeroDivisionError):
            return None

    def moves(self, traced: Size | Assumption) -> bool:
        """Whether it is known to follow the batch size."""
        return self.value(traced.expression) not in (None, traced.value)

    def assume(self, assumption: Assumption) -> None:
        self.assumptions.append(assumption)
        if self.moves(assumption):
            self.baked.append(assumption.line)


def _remainder(shape: Sequence[Any], x: Var, listener: Listener) -> Any:
    """What the -1 in a reshape's target stands for."""
    own: list[Any] = [Size(n, Dim(x.name, axis), listener) for axis, n in enumerate(x.shape)]
    given = [own[i] if plain(n) == 0 else n for i, n in enumerate(shape) if plain(n) != -1]
    return math.prod(own) // math.prod(given)


def _freed_shape(shape: Sequence[Any], x: Var, line: Line, probe: Probe) -> list[Any]:
    """A reshape's target, with 0 and -1 in place of sizes that they can stand for."""
    freed = list(shape)
    for axis, size in enumerate(shape[: len(x.shape)]):
        if type(size) is not Size or size.value != x.shape[axis]:
            continue
        own = Dim(x.name, axis)
        equal = Apply("eq", size.expression, own)
        if size.expression == own:
            freed[axis] = 0
        elif probe.moves(size) and probe.value(equal):
            # Equal at two batch sizes, but perhaps not at other image sizes or lengths.
            probe.assumptions.append(Assumption(equal, True, line))
            freed[axis] = 0
    left = [axis for axis, size in enumerate(freed) if type(size) is Size]
    moving = [axis for axis in left if probe.moves(freed[axis])]
    if -1 not in (numbers := plain(freed)):
        if left:
            freed[(moving or left)[0]] = -1
    elif len(moving) == 1 and 0 not in x.shape:
        # The -1 may be of more use on the batch axis than where it is.
        rest = _remainder(freed, x, freed[moving[0]].listener)
        if type(rest) is Size and probe.value(rest.expression) == rest.value:
            freed[numbers.index(-1)], freed[moving[0]] = rest, -1
    return freed


def _has_literal_batch(shape: Sequence[Any], x: Var, probe: Probe) -> bool:
    """Whether a reshape keeps the batch axis by naming its traced length."""
    if not shape or any(probe.moves(size) for size in sizes_in(shape)):
        return False
    first = plain(shape[0])
    return x.shape[:1] == (first,) and probe.value(Dim(x.name, 0)) not in (None, first)


def _probe(
    steps: Sequence[tuple[Op, Line]],
    variables: Mapping[str, Var],
    feeds: Mapping[str, Shape],
    varying: set[str],
) -> Probe:
    place = RecordingPlace()
    probe = Probe({v.name: v.shape for v in variables.values() if v.persistable} | dict(feeds))
    values = {
        name: wrap(place.given(shape, numpy_dtype(variables[name].dtype)), place)
        for name, shape in probe.shapes.items()
    }
    for op, line in steps:
        attrs = dict(op.attrs)
        if op.type == "reshape2" and len(op.input_arg_names) == 1:
            x = variables[op.input("X")[0]]
            if _has_literal_batch(attrs["shape"], x, probe):
                probe.baked.append(line)
            attrs["shape"] = _freed_shape(attrs["shape"], x, line, probe)
        for name, attribute in attrs.items():
            items = enumerate(attribute) if isinstance(attribute, list) else [(None, attribute)]
            for item, size in items:
                if type(size) is Size:
                    use = Use(op.output_arg_names[0], name, item)
                    probe.assume(Assumption(size.expression, size.value, line, use))
        op = replace(op, attrs={name: plain(value) for name, value in attrs.items()})
        probe.ops.append(op)
        if not probe.complete:
            continue
        try:
            with switched(place=place, tracer=None):
                run_op(replace(op, type="assign", attrs={}) if op.type == "check" else op, values)
            probe.shapes.update((name, values[name]._shape) for name in op.output_arg_names)
        except UnknownValueError:
            probe.complete = False
        except (Error, ValueError):
            probe.complete = False
            # Two inputs may clash only because the guess at their batch axes was wrong.
            inputs = op.input_arg_names
            if not probe.baked and (len(inputs) < 2 or not varying.issuperset(inputs)):
                probe.baked.append(line)
    return probe


def _with_other_batch(shape: Shape, batch: int) -> Shape:
    if batch not in shape:
        return shape
    axis = shape.index(batch)
    # A multiple keeps whatever divided the traced batch dividing this one.
    return (*shape[:axis], 3 * max(batch, 1), *shape[axis + 1 :])


def probe_batch(
    steps: Sequence[tuple[Op, Line]],
    variables: Mapping[str, Var],
    feeds: Sequence[str],
    varying: set[str],
) -> Probe:
    """`varying` names the variables that depend on the feeds.

    The batch size is the first length of the first feed. Other feeds are taken to have it on their
    first axis of that length, unless the operators then fail and do not otherwise.
    """
    traced = {name: variables[name].shape for name in feeds}
    batch = next((shape[0] for shape in traced.values() if shape), -1)
    moved = {name: _with_other_batch(shape, batch) for name, shape in traced.items()}
    probe = _probe(steps, variables, moved, varying)
    if not probe.complete and len(feeds) > 1:
        alone = _probe(steps, variables, traced | {feeds[0]: moved[feeds[0]]}, varying)
        if alone.complete:
            return alone
    return probe
