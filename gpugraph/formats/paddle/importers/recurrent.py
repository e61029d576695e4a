"""Adapters for sequence operators. A free number of steps keeps `rnn` from being unrolled."""

from __future__ import annotations

import math

from gpugraph.formats.paddle.importers.builder import Builder, ImportedVar, Unsupported
from gpugraph.formats.paddle.importers.node import Node, Result, adapter, renamed
from gpugraph.ops.sequence.recurrent import MODES, flat_lstm_shapes

renamed("sequence_softmax", "sequence_softmax", "data_format")


@adapter("rnn")
def _rnn(g: Builder, n: Node) -> Result:
    return _recurrence(g, n)


def _recurrence(g: Builder, n: Node) -> dict[str, list[ImportedVar]]:
    mode = n.get("mode", "str")
    if mode not in MODES:
        raise Unsupported(f"the cell {mode[:20]!r} is unknown")
    if n.attrs.get("is_test") or n.attrs.get("num_layers", 1) == 1:
        n.ignore("dropout_prob")  # it acts between layers, in training
    n.ignore("input_size", "seed")
    inputs = {slot: n.many(slot) for slot in ("Input", "PreState", "WeightList", "SequenceLength")}
    sizes = [name for name in ("hidden_size", "num_layers", "is_bidirec") if name in n.attrs]
    attrs: dict[str, object] = {name: n.attrs.pop(name) for name in sizes}
    return g.emit("rnn", inputs, {**attrs, "mode": mode}, MODES[mode][1])


def _unflattened(g: Builder, n: Node, flat: ImportedVar) -> list[ImportedVar]:
    sizes = {name: n.get(name, "int") for name in ("input_size", "hidden_size", "num_layers")}
    n.attrs |= sizes
    if not 0 < sizes["num_layers"] <= 1024:
        raise Unsupported(f"it has {sizes['num_layers']} layers")
    features, width, layers = sizes.values()
    shapes = flat_lstm_shapes(features, width, layers, bool(n.attrs.get("is_bidirec")))
    counts = list(map(math.prod, shapes))
    if flat.shape != (sum(counts),):
        raise Unsupported(f"its weight has shape {list(flat.shape)}, expected [{sum(counts)}]")
    parts = g.emit("split", {"X": [flat]}, {"sections": counts}, len(counts))["Out"]
    return [g.op("reshape2", x, shape=shape) for x, shape in zip(parts, shapes, strict=True)]


@adapter("cudnn_lstm")
def _cudnn_lstm(g: Builder, n: Node) -> Result:
    if (flat := n.many("W")) and not n.inputs.get("WeightList"):
        n.inputs["WeightList"] = _unflattened(g, n, flat[0])
    n.ignore("max_len")
    n.inputs["PreState"], n.attrs["mode"] = [n.input("InitH"), n.input("InitC")], "LSTM"
    results = _recurrence(g, n)
    hidden, memory = results["State"]
    # Paddle 2 renamed these outputs.
    lasts = {"last_h": hidden, "last_c": memory, "LastH": hidden, "LastC": memory}
    return {"Out": results["Out"], **lasts}
