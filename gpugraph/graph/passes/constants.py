"""Works out once, and stores as weights, some values that follow from the weights alone."""

from __future__ import annotations

from collections.abc import Collection

from gpugraph.core.modes import switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import wrap
from gpugraph.graph.program import Program, Var, run_op

RESHAPES = ("reshape2", "unsqueeze2", "squeeze2", "flatten2", "assign")
QUANTISING = ("quantize_linear", "dequantize_linear", "fake_dequantize_max_abs")
#: What lies between the stored variables and a dequantised weight.
_PREPARING = {*RESHAPES, *QUANTISING, "abs", "reduce_max", "elementwise_mul", "elementwise_div"}
_PREPARING |= {"fill_constant", "fill_any_like", "assign_value", "cast", "transpose2"}


def _stored(program: Program, wanted: Collection[str], place: Place) -> Program:
    """`program`, with those of the wanted values as weights that no input affects."""
    written = {name for op in program.ops for name in op.output_arg_names}
    constant = program._weights.keys() - written
    for op in program.ops:
        if (
            op.type in _PREPARING
            and constant >= {*op.input_arg_names}
            and not program._bindings(op)
        ):
            constant.update(op.output_arg_names)
    names = [name for name in dict.fromkeys(wanted) if name in constant and name in written]
    if not names:
        return program
    variables, arrays = dict(program.global_block().vars), program._weights_on(place)
    values = {name: wrap(array, place) for name, array in arrays.items()}
    with switched(place=place, tracer=None, amp=None, recording=False):
        for op in Program._assemble(program.ops, [], {}, {}, names, []).ops:
            run_op(op, values)
    weights = {name: values[name] for name in names}
    variables |= {name: Var(name, w._shape, w.dtype, True) for name, w in weights.items()}
    return Program._assemble(
        [op for op in program.ops if op.output_arg_names[0] not in weights],
        variables.values(),
        program._weights | weights,
        program._feeds,
        program._fetches,
        program._assumptions,
    )


def with_constants_stored(program: Program, place: Place) -> Program:
    """Dequantises weights, and fills what stands in for a batch norm's scale and bias."""
    wanted = [
        name
        for op in program.ops
        if op.type in QUANTISING
        for name in op.output_arg_names + op.input("Scale")
    ]
    if fills := {op.output("Out")[0] for op in program.ops if op.type == "fill_any_like"}:
        norms = [op for op in program.ops if op.type == "batch_norm"]
        wanted += [
            name for op in norms for name in op.input("Scale") + op.input("Bias") if name in fills
        ]
    return _stored(program, wanted, place) if wanted else program
