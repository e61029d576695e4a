"""How often a static graph uses each operator."""

from __future__ import annotations

from collections import Counter

from gpugraph.errors import ArgumentTypeError
from gpugraph.static.program import Program

__all__ = ["op_freq_statistic"]


def op_freq_statistic(program: Program) -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
    """The counts of the types, and of pairs such as "mul->relu", commonest first.

    Writing or reading a parameter does not count.
    """
    if not isinstance(program, Program):
        raise ArgumentTypeError(f"op_freq_statistic takes a Program, got {type(program).__name__}")
    block = program.global_block()
    parameters = {p.name for p in block.all_parameters()}
    types, pairs, makers = Counter[str](), Counter[str](), dict[str, str]()
    for op in block.ops:
        pairs.update(f"{makers[name]}->{op.type}" for name in op.input_arg_names if name in makers)
        if made := set(op.output_arg_names) - parameters:
            types[op.type] += 1
            makers.update(dict.fromkeys(made, op.type))
    return types.most_common(), pairs.most_common()
