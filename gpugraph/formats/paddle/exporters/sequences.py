"""Saves losses and sequence operators, most of them for Paddle 1.8 only."""

from __future__ import annotations

from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.exporters.rewrites import rewrite
from gpugraph.graph.program import Op


@rewrite("sample_logits", "nll_loss")
def _spelled_out(b: Builder, op: Op) -> bool:
    if op.type == "sample_logits" and op.attr("use_customized_samples"):
        return _given_samples(b, op)
    return op.type == "nll_loss" and _nll_of_sequences(b, op)


def _given_samples(b: Builder, op: Op) -> bool:
    """Paddle wants each of these inputs to be the very variable of its output."""
    inputs, outputs = dict(op.inputs), dict(op.outputs)
    for slot in ("Samples", "Probabilities"):
        (given,) = op.input(f"Customized{slot}")
        if b.dtype(given) == VarType.INT32:
            raise Inexpressible("Paddle wants its samples to be int64")
        copy = b.emit("assign", given, out=next(iter(op.output(slot)), ""))
        inputs[f"Customized{slot}"] = outputs[slot] = [copy]
    b.add(replace(op, inputs=inputs, outputs=outputs))
    return True


def _nll_of_sequences(b: Builder, op: Op) -> bool:
    """Paddle's operator takes rows and images, so a sequence becomes an image of one row."""
    (x,), (label,), (out,) = op.input("X"), op.input("Label"), op.output("Out")
    if b.rank(x) > 4:
        raise Inexpressible("Paddle 1.8 takes at most four axes")
    if b.rank(x) == 2:
        return False
    if b.rank(x) == 4:
        label = b.emit("squeeze2", label, axes=[1]) if b.rank(label) == 4 else label
    else:
        x, label = b.emit("unsqueeze2", x, axes=[2]), b.emit("reshape2", label, shape=[0, 1, -1])
    spread = op.attr("reduction") == "none" and b.rank(out) == 2
    result = b.like(label, b.dtype(out)) if spread else out
    inputs = {**op.inputs, "X": [x], "Label": [label]}
    b.add(replace(op, inputs=inputs, outputs={**op.outputs, "Out": [result]}))
    if spread:
        b.emit("squeeze2", result, axes=[1], out=out)
    return True
