"""Keeps what a trace assumed in its file, as operators that fail where it does not hold.

Paddle has no assertion, but a reshape to more elements is an error in every release.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.exporters.rewrites import rewrite
from gpugraph.graph.conditions import checked
from gpugraph.graph.program import Op, Program
from gpugraph.graph.size_ops import SizeOps
from gpugraph.graph.sizes import Apply, Assumption, Dim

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


def guarded(program: Program) -> Program:
    """`program`, with operators in place of its assumptions."""
    source = _batch_sources(program) if program._assumptions else {}
    assumptions = [a for a in program._assumptions if not _always_holds(a, source)]
    variables = dict(program.global_block().vars)
    sizes = SizeOps(variables)
    # Fetches keep their names, so what made them makes twins now.
    twins = {name: sizes.twin(name) for name in program.fetch_names if assumptions}
    ops = [op._renamed(twins) for op in program.ops]
    conditions = {sizes.holds(a.renamed(twins)): a.line for a in assumptions}
    ops += sizes.ops + [checked(twin, name, conditions) for name, twin in twins.items()]
    for expression, value, *_ in assumptions:
        match expression:
            case Dim(name, 0) if name in source:
                feed = variables[source[name]]
                variables[feed.name] = replace(feed, shape=(value, *feed.shape[1:]))
    return Program._assemble(
        ops, variables.values(), program._weights, program._feeds, program.fetch_names, []
    )


@rewrite("check")
def _check(b: Builder, op: Op) -> bool:
    (x,), (out,) = op.input("X"), op.output("Out")
    if not b.rank(x):
        raise Inexpressible("a file cannot check what a trace assumed on a result without axes")

    def emit(type: str, length: int, dtype: VarType, *inputs: str, **attrs: object) -> str:
        return b.emit(type, *inputs, out=b.fresh("check", (length,), dtype), **attrs)

    wrong = [
        emit("reshape2", 1, VarType.INT32, b.cast(no, VarType.INT32), shape=[1])
        for no in (b.emit("logical_not", c, out=b.like(c)) for c in op.input("Cond"))
    ]
    shape = emit("shape", b.rank(x), VarType.INT32, x)
    shape = reduce(partial(emit, "elementwise_add", b.rank(x), VarType.INT32), wrong, shape)
    b.emit("reshape2", x, shape, out=out)
    return True
