"""Lets a pass that rewrites weights work on inner programs, which get theirs as inputs."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from gpugraph.core.tensor import Tensor
from gpugraph.graph.control import CONTROL_OPERATORS, inner_programs
from gpugraph.graph.program import Op, Program, Var

Rewrite = Callable[[Program], Program]


def unused_name(stem: str, taken: Container[str]) -> str:
    """For a rewritten weight."""
    name, number = stem, 0
    while name in taken:
        name, number = f"{stem}.folded_{number}", number + 1
    return name


def _holding(inner: Program, weights: dict[str, Tensor]) -> Program:
    """`inner`, with some of its feeds as weights."""
    variables = inner.global_block().vars | {
        name: Var(name, w._shape, w.dtype, True) for name, w in weights.items()
    }
    feeds = {name: () for name in inner.feed_names if name not in weights}
    return Program._assemble(inner.ops, variables.values(), weights, feeds, inner.fetch_names, [])


def _fed(inner: Program, added: list[Tensor]) -> Program:
    """`inner` without weights. It takes `added` as its last feeds, and its own are among them."""
    variables, feeds = dict(inner.global_block().vars), dict(inner._feeds)
    unused = dict(inner._weights)
    for i, weight in enumerate(added):
        name = next((name for name, w in unused.items() if w is weight), f"@unread_{i}")
        unused.pop(name, None)
        variables[name], feeds[name] = Var(name, weight._shape, weight.dtype), ()
    return Program._assemble(inner.ops, variables.values(), {}, feeds, inner.fetch_names, [])


def rewritten_inside(program: Program, rewrite: Rewrite) -> Program:
    """`program`, with `rewrite` applied to each inner program while that holds its weights."""
    if CONTROL_OPERATORS.isdisjoint([op.type for op in program.ops]):
        return program
    variables, weights = dict(program.global_block().vars), dict(program._weights)
    changing = {name for op in program.ops for name in op.output_arg_names}
    names = {id(w): name for name, w in weights.items() if name not in changing}

    def outer_name(stem: str, weight: Tensor) -> str:
        if id(weight) not in names:
            name = unused_name(stem, variables)
            variables[name], weights[name] = Var(name, weight._shape, weight.dtype, True), weight
            names[id(weight)] = name
        return names[id(weight)]

    def rewritten(op: Op) -> Op:
        given, inners = op.input("State") + op.input("X"), {}
        fixed = [
            i >= len(op.input("State")) and name in program._weights and name not in changing
            for i, name in enumerate(given)
        ]
        for key, inner in inner_programs(op).items():
            triples = zip(inner.feed_names, given, fixed, strict=True)
            held = {own: weights[name] for own, name, is_fixed in triples if is_fixed}
            inners[key] = rewrite(_holding(inner, held))
        added = [pair for inner in inners.values() for pair in inner._weights.items()]
        rest = [n for n, is_fixed in zip(given, fixed, strict=True) if not is_fixed]
        captured = rest[len(op.input("State")) :] + [outer_name(*pair) for pair in added]
        attrs = {key: _fed(inner, [w for _, w in added]) for key, inner in inners.items()}
        return replace(op, inputs={**op.inputs, "X": captured}, attrs=attrs)

    ops = [rewritten(op) if inner_programs(op) else op for op in program.ops]
    return Program._assemble(
        ops, variables.values(), weights, program._feeds, program._fetches, program._assumptions
    )
