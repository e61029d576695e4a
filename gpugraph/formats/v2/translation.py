"""Restates a v2 network in Paddle 1.8's operators, as it runs at inference.

In v2 every value is a matrix of flattened rows. Here an image keeps its axes until a layer needs
another view of it, so that a batch norm follows its convolution directly and can be folded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import VarType
from gpugraph.errors import FormatError, UnsupportedOperatorError
from gpugraph.formats.description import Description
from gpugraph.formats.files import printable
from gpugraph.formats.v2.config import positions
from gpugraph.graph.program import Op, Var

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
_POOLS = {
    **dict.fromkeys(("max-projection", "cudnn-max-pool", "max-pool-with-mask"), "max"),
    **dict.fromkeys(("avg-projection", "cudnn-avg-pool", "cudnn-avg-incl-pad-pool"), "avg"),
}
_OUTPUT_SLOTS = {"conv2d": "Output", "conv2d_transpose": "Output", "batch_norm": "Y"}
#: Paddle's attributes are 32-bit.
_MOST = 2**31 - 1


class _Damaged(Exception):
    """Carries what is wrong with a layer, worded to follow its name."""


class _Value(NamedTuple):
    name: str
    #: Without the batch axis.
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _Graph:
    def __init__(self, model: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.ops: list[Op] = []
        self.vars: dict[str, Var] = {}
        self.weights: dict[str, NDArray[Any]] = {}
        #: The name of the layer that is being translated.
        self.layer = ""
        self._arrays = arrays
        self._reserved = {layer.name for layer in model.layers}
        self._count = 0

    def _fresh(self, name: str) -> str:
        while name in self.vars or name in self._reserved:
            name += "_"
        return name

    def declare(self, name: str, shape: Shape) -> _Value:
        self.vars[name] = Var(name, (-1, *shape), VarType.FP32)
        return _Value(name, shape)

    def parameter(self, name: str, shape: Shape) -> NDArray[Any]:
        if name not in self._arrays:
            raise _Damaged(f"needs the parameter '{name}', which the file lacks")
        if self._arrays[name].size != math.prod(shape):
            raise _Damaged(
                f"needs {name} as {list(shape)}, but it has {self._arrays[name].size} values"
            )
        return self._arrays[name].reshape(shape).astype(np.float32, copy=False)

    def constant(self, name: str, values: NDArray[Any]) -> str:
        """A shared parameter stays one variable, unless its readers need it in different forms."""
        if name in self.weights and np.array_equal(self.weights[name], values):
            return name
        name = self._fresh(name)
        self.weights[name] = values
        self.vars[name] = Var(name, values.shape, VarType.FP32, persistable=True)
        return name

    def weight(self, name: str, shape: Shape) -> str:
        return self.constant(name, self.parameter(name, shape))

    def emit(
        self,
        kind: str,
        inputs: Mapping[str, str | list[str]],
        result: Shape,
        name: str | None = None,
        **attrs: Any,
    ) -> _Value:
        self._count += 1
        out = self.declare(name or self._fresh(f"{self.layer}.tmp_{self._count}"), result)
        slots = {slot: [v] if isinstance(v, str) else v for slot, v in inputs.items()}
        self.ops.append(Op(kind, slots, {_OUTPUT_SLOTS.get(kind, "Out"): [out.name]}, attrs))
        return out

    def unary(self, kind: str, x: _Value, **attrs: Any) -> _Value:
        return self.emit(kind, {"X": x.name}, x.shape, **attrs)

    def binary(self, kind: str, x: _Value, y: str, axis: int = -1) -> _Value:
        return self.emit(f"elementwise_{kind}", {"X": x.name, "Y": y}, x.shape, axis=axis)

    def view(self, x: _Value, shape: Shape, name: str | None = None) -> _Value:
        if math.prod(shape) != x.size:
            raise _Damaged(f"takes its input of {x.size} values as {list(shape)}")
        if shape == x.shape and name is None:
            return x
        return self.emit("reshape2", {"X": x.name}, shape, name, shape=[-1, *shape])

    def total(self, parts: Sequence[_Value]) -> _Value:
        result = max(parts, key=lambda part: len(part.shape))
        result, *others = (self.view(part, result.shape) for part in parts)
        for other in others:
            result = self.binary("add", result, other.name)
        return result

    def biased(self, layer: Any, x: _Value, shape: Shape) -> _Value:
        name = layer.bias_parameter_name
        return self.binary("add", x, self.weight(name, shape), axis=1) if name else x


def _pair(conf: Any, height: str, width: str, least: int = 1) -> list[int]:
    """A height and a width. The height is the width where it is not stated."""
    pair = [getattr(conf, height if conf.HasField(height) else width), getattr(conf, width)]
    if not all(least <= n <= _MOST for n in pair):
        raise _Damaged(f"has the {width} {pair}")
    return pair


def _extents(image: list[int], *window: list[int], round_up: bool) -> list[int]:
    axes = zip(image, *window, strict=True)
    return [positions(n, size, padding, stride, round_up) for n, size, padding, stride in axes]


def _fc(graph: _Graph, layer: Any, inputs: list[_Value]) -> _Value:
    products = []
    for source, x in zip(layer.inputs, inputs, strict=True):
        weight = graph.weight(source.input_parameter_name, (x.size, layer.size))
        products.append(graph.emit("mul", {"X": x.name, "Y": weight}, (layer.size,)))
    return graph.biased(layer, graph.total(products), (layer.size,))


def _convolved(graph: _Graph, layer: Any, source: Any, x: _Value) -> _Value:
    """A transposed convolution is described by the plain one that it undoes."""
    conf, filters, transposed = source.conv_conf, layer.num_filters, layer.type.endswith("convt")
    image, out = _pair(conf, "img_size_y", "img_size"), _pair(conf, "output_y", "output_x")
    size, strides = _pair(conf, "filter_size_y", "filter_size"), _pair(conf, "stride_y", "stride")
    paddings, dilations = (
        _pair(conf, "padding_y", "padding", 0),
        _pair(conf, "dilation_y", "dilation"),
    )
    whole, divided = (conf.channels, filters) if transposed else (filters, conf.channels)
    if not conf.groups or whole % conf.groups or conf.filter_channels * conf.groups != divided:
        raise _Damaged(f"cannot divide its channels and filters into {conf.groups} groups")
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilations, strict=True)]
    if out != _extents(image, spans, paddings, strides, round_up=not conf.caffe_mode):
        raise _Damaged(f"states the output {out}, which its window does not give")
    if transposed:
        axes = zip(image, out, spans, strides, paddings, strict=True)
        rests = [(m - 1) * stride + k - p - n for n, m, k, stride, p in axes]
        if min(rests) < 0:
            raise _Damaged(f"states the output {image}, which its window does not give")
        paddings = [side for pair in zip(paddings, rests, strict=True) for side in pair]
    elif not conf.caffe_mode:
        # Rounding up is as much padding after the image as one more window can need.
        paddings = [n for p, s in zip(paddings, strides, strict=True) for n in (p, p + s - 1)]
    weight = graph.weight(source.input_parameter_name, (whole, conf.filter_channels, *size))
    kind, image, out = ("conv2d_transpose", out, image) if transposed else ("conv2d", image, out)
    slots = {"Input": graph.view(x, (conf.channels, *image)).name, "Filter": weight}
    attrs = {"strides": strides, "paddings": paddings, "dilations": dilations}
    return graph.emit(kind, slots, (filters, *out), None, groups=conf.groups, **attrs)


def _conv(graph: _Graph, layer: Any, inputs: list[_Value]) -> _Value:
    pairs = zip(layer.inputs, inputs, strict=True)
    y = graph.total([_convolved(graph, layer, source, x) for source, x in pairs])
    return graph.biased(layer, y, y.shape[:1] if layer.shared_biases else y.shape)


def _pool(graph: _Graph, layer: Any, inputs: list[_Value]) -> _Value:
    conf = layer.inputs[0].pool_conf
    if len(inputs) != 1 or conf.pool_type not in _POOLS:
        raise _Damaged("needs one input, with the settings of a pool")
    image, out = _pair(conf, "img_size_y", "img_size"), _pair(conf, "output_y", "output_x")
    size, strides = _pair(conf, "size_y", "size_x"), _pair(conf, "stride_y", "stride")
    paddings = _pair(conf, "padding_y", "padding", 0)
    # The file does not say which way the size was rounded, but it has the result.
    roundings = [
        up for up in (False, True) if out == _extents(image, size, paddings, strides, round_up=up)
    ]
    if not roundings:
        raise _Damaged(f"states the output {out}, which its window does not give")
    x, kind = graph.view(inputs[0], (conf.channels, *image)), _POOLS[conf.pool_type]
    ceil, excluding = roundings[0], conf.exclude_mode or not conf.HasField("exclude_mode")
    if kind == "avg" and ("incl-pad" in conf.pool_type or not excluding):
        # v2 divides by the whole window even where it overhangs the padding, and Paddle does not.
        axes = list(zip(image, out, size, strides, paddings, strict=True))
        padded = [max((m - 1) * stride + k, n + p) for n, m, k, stride, p in axes]
        widths = [w for (n, *_, p), m in zip(axes, padded, strict=True) for w in (p, m - n - p)]
        x = graph.emit("pad", {"X": x.name}, (conf.channels, *padded), paddings=[0] * 4 + widths)
        paddings, ceil = [0, 0], False
    attrs = {"ksize": size, "strides": strides, "paddings": paddings, "ceil_mode": ceil}
    return graph.emit(
        "pool2d", {"X": x.name}, (conf.channels, *out), None, pooling_type=kind, **attrs
    )


def _standardized(graph: _Graph, x: _Value, epsilon: float) -> _Value:
    """By the batch's own statistics."""

    def mean(of: _Value) -> _Value:
        axes, kept = [0, *range(2, len(x.shape) + 1)], (x.shape[0], *[1] * (len(x.shape) - 1))
        return graph.emit("reduce_mean", {"X": of.name}, kept, dim=axes, keep_dim=True)

    centred = graph.binary("sub", x, mean(x).name)
    variance = graph.unary("scale", mean(graph.unary("square", centred)), bias=epsilon)
    return graph.binary("div", centred, graph.unary("sqrt", variance).name)


def _batch_norm(graph: _Graph, layer: Any, inputs: list[_Value]) -> _Value:
    x, channels = inputs[0], layer.inputs[0].image_conf.channels
    if len(inputs) != 3 or not channels or not 0 <= layer.epsilon <= _MOST:
        raise _Damaged("needs three inputs, a number of channels and an epsilon")
    if x.shape[0] != channels:
        x = graph.view(x, (channels,) if channels == x.size else (channels, x.size // channels, 1))
    scale, mean, variance = (source.input_parameter_name for source in layer.inputs)
    slots = {"X": x.name, "Scale": graph.weight(scale, (channels,))}
    if layer.HasField("use_global_stats") and not layer.use_global_stats:
        y = graph.binary("mul", _standardized(graph, x, layer.epsilon), slots["Scale"], axis=1)
        return graph.biased(layer, y, (channels,))
    if layer.bias_parameter_name:
        slots["Bias"] = graph.weight(layer.bias_parameter_name, (channels,))
    else:
        slots["Bias"] = graph.constant(f"_{layer.name}.wbias", np.zeros(channels, np.float32))
    slots["Mean"] = graph.weight(mean, (channels,))
    spread = np.maximum(graph.parameter(variance, (channels,)), 0)
    # Paddle refuses an epsilon above 1e-3, so a larger one moves into the variance.
    epsilon = layer.epsilon if layer.epsilon <= 1e-3 else 1e-5
    slots["Variance"] = graph.constant(variance, spread + np.float32(layer.epsilon - epsilon))
    return graph.emit("batch_norm", slots, x.shape, is_test=True, epsilon=epsilon)


def _response_norm(graph: _Graph, layer: Any, inputs: list[_Value]) -> _Value:
    """Not by `lrn`, which Paddle has for odd sizes only."""
    conf = layer.inputs[0].norm_conf
    if len(inputs) != 1 or not 0 < conf.size <= _MOST or not conf.channels:
        raise _Damaged("needs one input, with the settings of a response normalization")
    pixels, before = inputs[0].size // conf.channels, (conf.size - 1) // 2
    x = graph.view(inputs[0], (1, conf.channels, pixels))
    padded = graph.emit(
        "pad",
        {"X": graph.unary("square", x).name},
        (1, conf.channels + conf.size - 1, pixels),
        paddings=[0, 0, 0, 0, before, conf.size - 1 - before, 0, 0],
    )
    mean = graph.emit(
        "pool2d", {"X": padded.name}, x.shape, pooling_type="avg", ksize=[conf.size, 1]
    )
    divisor = graph.unary("scale", mean, scale=conf.scale * conf.size, bias=1.0)
    y = graph.binary("mul", x, graph.unary("pow", divisor, factor=-conf.pow).name)
    return graph.view(y, inputs[0].shape)


def _addto(graph: _Graph, layer: Any, inputs: list[_Value]) -> _Value:
    y = graph.total(inputs)
    return graph.biased(layer, y, y.shape)


def _concat(graph: _Graph, layer: Any, inputs: list[_Value]) -> _Value:
    if len({x.shape[1:] for x in inputs}) > 1:
        inputs = [graph.view(x, (x.size,)) for x in inputs]
    shape = (sum(x.shape[0] for x in inputs), *inputs[0].shape[1:])
    return graph.emit("concat", {"X": [x.name for x in inputs]}, shape, axis=1)


_LAYERS: dict[str, Callable[[_Graph, Any, list[_Value]], _Value]] = {
    "fc": _fc,
    "exconv": _conv,
    "cudnn_conv": _conv,
    "exconvt": _conv,
    "cudnn_convt": _conv,
    "norm": _response_norm,
    "pool": _pool,
    "batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "addto": _addto,
    "concat": _concat,
}


def unsupported(layers: Sequence[Any]) -> list[str]:
    """What keeps these layers from running."""
    found = {f"layer {layer.type}" for layer in layers if layer.type not in ("data", *_LAYERS)}
    for layer in layers:
        if layer.active_type not in _ACTIVATIONS:
            found.add(f"activation {layer.active_type}")
        for source in layer.inputs:
            if source.HasField("pool_conf") and source.pool_conf.pool_type not in _POOLS:
                found.add(f"pooling {source.pool_conf.pool_type}")
            if layer.type == "norm" and source.norm_conf.norm_type != "cmrnorm-projection":
                found.add(f"normalization {source.norm_conf.norm_type}")
            if source.input_layer_argument:
                found.add(f"second output {source.input_layer_argument}")
    return sorted(found)


def _layer(graph: _Graph, layer: Any, values: Mapping[str, _Value]) -> _Value:
    if not layer.name or layer.name in values:
        raise _Damaged("has no name of its own")
    if not 0 < layer.size <= _MOST or not 0 <= layer.drop_rate <= 1:
        raise _Damaged(f"has the size {layer.size} and the dropout rate {layer.drop_rate}")
    if layer.type == "data":
        # v2 passes an input on as it is, whatever its activation and dropout.
        return graph.declare(layer.name, (layer.size,))
    names = [source.input_layer_name for source in layer.inputs]
    if not names or any(name not in values for name in names):
        raise _Damaged(f"reads {names}, expected layers that come before it")
    y = _LAYERS[layer.type](graph, layer, [values[name] for name in names])
    if y.size != layer.size:
        raise _Damaged(f"gives {y.size} values, but states the size {layer.size}")
    if layer.active_type == "sequence_softmax" and y.size != 1:
        raise _Damaged(f"has {y.size} values a row, but sequence_softmax takes one")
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
            f"{source} uses parts of v2 that gpugraph cannot run: {printable(', '.join(missing))}"
        )
    graph = _Graph(model, arrays)
    values: dict[str, _Value] = {}
    for layer in layers:
        graph.layer = layer.name
        try:
            y = values[layer.name] = _layer(graph, layer, values)
        except _Damaged as problem:
            text = printable(f"the layer '{layer.name}' {problem}")
            raise FormatError(f"{source}: {text}") from None
        if layer.name in fetches and layer.type != "data":
            graph.view(y, (y.size,), layer.name)
    if not fetches or any(name not in values for name in fetches):
        raise FormatError(f"{source}: the outputs {fetches} are not layers of the model")
    inputs = [layer.name for layer in layers if layer.type == "data"]
    feeds = list(dict.fromkeys(n for n in (*model.input_layer_names, *inputs) if n in inputs))
    return Description("ProgramDesc", 0, graph.ops, graph.vars, feeds, fetches), graph.weights
