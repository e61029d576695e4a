"""Restates a v2 network in Paddle 1.8's operators, as it runs at inference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from gpugraph.errors import FormatError, UnsupportedOperatorError
from gpugraph.formats.files import printable
from gpugraph.formats.paddle.description import Description
from gpugraph.formats.v2.graph import LARGEST, Damaged, Graph, LayerResult
from gpugraph.formats.v2.layers import LAYERS, POOLS

Step = tuple[str, dict[str, Any]]
_SAME_NAME = "relu sigmoid tanh softmax sequence_softmax softsign abs square sqrt log reciprocal"
_ACTIVATIONS: dict[str, list[Step]] = {
    "": [],
    "linear": [],
    **{name: [(name, {})] for name in _SAME_NAME.split()},
    "exponential": [("exp", {})],
    "brelu": [("clip", {"min": 0.0, "max": 24.0})],
    "softrelu": [("clip", {"min": -40.0, "max": 40.0}), ("softplus", {})],
    "stanh": [("scale", {"scale": 2 / 3}), ("tanh", {}), ("scale", {"scale": 1.7159})],
}


def unsupported(layers: Sequence[Any]) -> list[str]:
    """What keeps these layers from running."""
    found = {f"layer {layer.type}" for layer in layers if layer.type not in ("data", *LAYERS)}
    for layer in layers:
        if layer.active_type not in _ACTIVATIONS:
            found.add(f"activation {layer.active_type}")
        for source in layer.inputs:
            if source.HasField("pool_conf") and source.pool_conf.pool_type not in POOLS:
                found.add(f"pooling {source.pool_conf.pool_type}")
            if layer.type == "norm" and source.norm_conf.norm_type != "cmrnorm-projection":
                found.add(f"normalization {source.norm_conf.norm_type}")
            if source.input_layer_argument:
                found.add(f"second output {source.input_layer_argument}")
    return sorted(found)


def _layer(graph: Graph, layer: Any, values: Mapping[str, LayerResult]) -> LayerResult:
    if not layer.name or layer.name in values:
        raise Damaged("has no name of its own")
    if not 0 < layer.size <= LARGEST or not 0 <= layer.drop_rate <= 1:
        raise Damaged(f"has the size {layer.size} and the dropout rate {layer.drop_rate}")
    if layer.type == "data":
        # v2 passes an input on as it is, whatever its activation and dropout.
        return graph.declare(layer.name, (layer.size,))
    names = [source.input_layer_name for source in layer.inputs]
    if not names or any(name not in values for name in names):
        raise Damaged(f"reads {names}, expected layers that come before it")
    y = LAYERS[layer.type](graph, layer, [values[name] for name in names])
    if y.size != layer.size:
        raise Damaged(f"gives {y.size} values, but states the size {layer.size}")
    if layer.active_type == "sequence_softmax" and y.size != 1:
        raise Damaged(f"has {y.size} values a row, but sequence_softmax takes one")
    if layer.active_type.endswith("softmax"):
        y = graph.view(y, (y.size,))
    for kind, attrs in _ACTIVATIONS[layer.active_type]:
        y = graph.unary(kind, y, **attrs)
    return graph.unary("scale", y, scale=1 - layer.drop_rate) if layer.drop_rate else y


def translate(
    model: Any, arrays: Mapping[str, NDArray[Any]], source: object
) -> tuple[Description, dict[str, NDArray[Any]]]:
    """The program of a ModelConfig, and its weights in the shapes that the operators take.

    Feeds and fetches are matrices, named after their layers.
    """
    fetches = list(model.output_layer_names)
    needed = set(fetches)
    for layer in reversed(model.layers):
        if layer.name in needed:
            needed.update(given.input_layer_name for given in layer.inputs)
    layers = [layer for layer in model.layers if layer.name in needed]
    if missing := unsupported(layers):
        raise UnsupportedOperatorError(
            f"{source} uses parts of v2 that gpugraph cannot run: {printable(', '.join(missing))}",
            tuple(missing),
        )
    graph = Graph(model, arrays)
    values: dict[str, LayerResult] = {}
    for layer in layers:
        graph.layer = layer.name
        try:
            y = values[layer.name] = _layer(graph, layer, values)
        except Damaged as problem:
            text = printable(f"the layer '{layer.name}' {problem}")
            raise FormatError(f"{source}: {text}") from None
        if layer.name in fetches and layer.type != "data":
            graph.view(y, (y.size,), layer.name)
    if not fetches or any(name not in values for name in fetches):
        raise FormatError(f"{source}: the outputs {fetches} are not layers of the model")
    inputs = [layer.name for layer in layers if layer.type == "data"]
    feeds = list(dict.fromkeys(n for n in (*model.input_layer_names, *inputs) if n in inputs))
    return Description("ProgramDesc", 0, graph.ops, graph.vars, feeds, fetches), graph.weights
