"""Adapters for sequence operators. A free number of steps keeps `rnn` from being unrolled."""

from __future__ import annotations

from gpugraph.formats.paddle.importers.builder import Builder, Unsupported
from gpugraph.formats.paddle.importers.node import Node, Result, adapter, renamed
from gpugraph.ops.sequence.recurrent import MODES

renamed("sequence_softmax", "sequence_softmax", "data_format")


@adapter("rnn")
def _rnn(g: Builder, n: Node) -> Result:
    mode = n.get("mode", "str")
    if mode not in MODES:
        raise Unsupported(f"mode={mode[:20]!r}")
    if n.attrs.get("is_test") or n.attrs.get("num_layers", 1) == 1:
        n.ignore("dropout_prob")  # it acts between layers, in training
    n.ignore("input_size", "seed")
    inputs = {slot: n.many(slot) for slot in ("Input", "PreState", "WeightList", "SequenceLength")}
    sizes = [name for name in ("hidden_size", "num_layers", "is_bidirec") if name in n.attrs]
    attrs: dict[str, object] = {name: n.attrs.pop(name) for name in sizes}
    return g.emit("rnn", inputs, {**attrs, "mode": mode}, MODES[mode][1])
