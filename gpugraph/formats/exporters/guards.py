"""Keeps a trace's assumptions about sizes in its file, as operators that fail on other sizes.

A reshape to `[0, 0, 7]` passes a tensor through if its last length is 7, and is an error in
every Paddle otherwise.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from gpugraph.backends.layout import Shape
from gpugraph.formats.exporters.builder import Inexpressible
from gpugraph.formats.exporters.probes import Probe, filled
from gpugraph.graph.program import Op, Program
from gpugraph.graph.sizes import Apply, Assumption, Dim, dims, evaluate

#: Divisible by whatever a reshape is likely to need.
_STEP = 720720
_BATCH_SIZES = (*range(1, 4097), *(2**power for power in range(13, 31)))
#: Operators whose result has the first length of their first input.
_KEEP_BATCH = frozenset(
    {"conv2d", "conv2d_transpose", "pool2d", "batch_norm", "layer_norm", "affine_channel"}
    | {"relu", "relu6", "leaky_relu", "hard_swish", "hard_sigmoid", "swish", "gelu", "sigmoid"}
    | {"tanh", "softmax", "dropout", "scale", "cast", "mul", "lookup_table_v2"}
)


def _batch_sources(program: Program) -> dict[str, str]:
    """For variables that provably have a feed's first length, that feed."""
    variables = program.global_block().vars
    source = {name: name for name in program.feed_names}
    for op in program.ops:
        first, *others = op.input_arg_names or [""]
        if first not in source:
            continue
        rank = len(variables[first].shape)
        if op.type.startswith("elementwise_") or op.type == "matmul":
            other = variables[others[0]]
            if op.type == "matmul":
                keeps = len(other.shape) <= 2 <= rank and not op.attr("transpose_X")
            elif len(other.shape) < rank:
                keeps = op.attr("axis") != 0
            else:
                keeps = len(other.shape) == rank and source.get(other.name) == source[first]
        elif op.type == "concat":
            keeps = op.attr("axis") % rank != 0
        else:
            keeps = op.type in _KEEP_BATCH
        if keeps:
            source[op.output_arg_names[0]] = source[first]
    return source


def _always_holds(assumption: Assumption, source: dict[str, str]) -> bool:
    match assumption.expression:
        case Apply("eq", Dim(left, 0), Dim(right, 0)) if assumption.value and left in source:
            return source[left] == source.get(right)
    return False


def _batch_size(program: Program, assumptions: list[Assumption]) -> int:
    """The one batch size for which the assumptions hold, or -1 if they hold for any."""
    variables = program.global_block().vars
    low, high = (
        Probe(program, {n: filled(variables[n].shape, size, size) for n in program.feed_names})
        for size in (_STEP, 2 * _STEP)
    )
    names = set().union(*(assumption.variables for assumption in assumptions))
    moving = {name for name in names if -1 in variables[name].shape}
    lines = ", ".join(dict.fromkeys(str(assumption.line) for assumption in assumptions))
    failure = Inexpressible(
        f"the trace holds only for some batch sizes ({lines}), which a file cannot say"
    )
    if not moving <= low.values.keys() & high.values.keys():
        raise failure

    def holds(batch: int) -> bool:
        shapes = {name: variables[name].shape for name in names}
        for name in moving:
            # Lengths follow the batch size along a line.
            pairs = zip(low.values[name]._shape, high.values[name]._shape, strict=True)
            shapes[name] = tuple(a + (b - a) * (batch - _STEP) // _STEP for a, b in pairs)
        try:
            return all(evaluate(a.expression, shapes) == a.value for a in assumptions)
        except ZeroDivisionError:
            return False

    fitting: list[int] = list(filter(holds, _BATCH_SIZES))
    if len(fitting) == len(_BATCH_SIZES):
        return -1
    if len(fitting) != 1:
        raise failure
    return fitting[0]


def _pins(program: Program) -> tuple[dict[str, dict[int, int]], dict[str, Shape]]:
    """The lengths that variables must have, by axis, and the shapes of the feeds."""
    variables = program.global_block().vars
    feeds = {name: variables[name].shape for name in program.feed_names}
    pins: dict[str, dict[int, int]] = defaultdict(dict)
    source = _batch_sources(program) if program._assumptions else {}
    on_batch, exact = [], True
    for assumption in program._assumptions:
        if _always_holds(assumption, source):
            continue
        for name, axis in dims(assumption.expression):
            if (length := variables[name].shape[axis]) >= 0:
                pins[name][axis] = length
            else:
                on_batch.append(assumption)
                exact &= name in feeds or (axis == 0 and name in source)
    if on_batch:
        batch = _batch_size(program, on_batch)
        for name, shape in feeds.items():
            # A length such as batch * height is known only while the other lengths stay.
            pins[name].update((axis, n) for axis, n in enumerate(shape) if n >= 0 and not exact)
            pins[name].update((axis, batch) for axis, n in enumerate(shape) if n < 0 < batch)
            feeds[name] = filled(shape, batch, batch)
    return {name: axes for name, axes in pins.items() if axes}, feeds


def guarded(program: Program) -> Program:
    """`program`, with operators in place of its assumptions."""
    pins, feeds = _pins(program)
    variables = dict(program.global_block().vars)
    variables.update((name, replace(variables[name], shape=feeds[name])) for name in feeds)
    twins = {}
    for name in pins:
        twin = f"{name}.sized"
        while twin in variables:
            twin += "_"
        twins[name], variables[twin] = twin, replace(variables[name], name=twin)

    def guard(name: str, source: str, target: str) -> Op:
        shape = [pins[name].get(axis, 0) for axis in range(len(variables[name].shape))]
        return Op("reshape2", {"X": [source]}, {"Out": [target]}, {"shape": shape})

    # Feeds and fetches keep their names, so a feed's twin comes after it and any other's before.
    ops = [guard(name, name, twins[name]) for name in pins if name in feeds]
    for op in program.ops:
        inputs = {
            slot: [twins.get(n, n) if n in feeds else n for n in names]
            for slot, names in op.inputs.items()
        }
        outputs = {slot: [twins.get(n, n) for n in names] for slot, names in op.outputs.items()}
        ops.append(replace(op, inputs=inputs, outputs=outputs))
        ops += [guard(n, twins[n], n) for n in op.output_arg_names if n in pins]
    result = Program._assemble(
        ops, variables.values(), program._weights, program._feeds, program.fetch_names, []
    )
    if lost := [name for name in pins if not result.global_block().has_var(twins[name])]:
        lines = [str(a.line) for a in program._assumptions if a.variables.intersection(lost)]
        raise Inexpressible(
            f"the trace uses only the size of {', '.join(lost)} ({', '.join(dict.fromkeys(lines))})"
            ", which a file cannot check; use fill_constant_batch_size_like, or a constant"
        )
    return result
