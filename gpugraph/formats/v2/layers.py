"""What each type of v2 layer computes, before its activation and dropout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpugraph.formats.v2.config import positions
from gpugraph.formats.v2.graph import LARGEST, Damaged, Graph, LayerResult

POOLS = {
    **dict.fromkeys(("max-projection", "cudnn-max-pool", "max-pool-with-mask"), "max"),
    **dict.fromkeys(("avg-projection", "cudnn-avg-pool", "cudnn-avg-incl-pad-pool"), "avg"),
}


def _pair(conf: Any, height: str, width: str, least: int = 1) -> list[int]:
    """A height and a width. The height is the width where it is not stated."""
    pair = [getattr(conf, height if conf.HasField(height) else width), getattr(conf, width)]
    if not all(least <= n <= LARGEST for n in pair):
        raise Damaged(f"has the {width} {pair}")
    return pair


def _extents(image: list[int], *window: list[int], round_up: bool) -> list[int]:
    axes = zip(image, *window, strict=True)
    return [positions(n, size, padding, stride, round_up) for n, size, padding, stride in axes]


def _fc(graph: Graph, layer: Any, inputs: list[LayerResult]) -> LayerResult:
    products = []
    for source, x in zip(layer.inputs, inputs, strict=True):
        weight = graph.weight(source.input_parameter_name, (x.size, layer.size))
        products.append(graph.emit("mul", {"X": x.name, "Y": weight}, (layer.size,)))
    return graph.biased(layer, graph.total(products), (layer.size,))


def _convolved(graph: Graph, layer: Any, source: Any, x: LayerResult) -> LayerResult:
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
        raise Damaged(f"cannot divide its channels and filters into {conf.groups} groups")
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilations, strict=True)]
    if out != _extents(image, spans, paddings, strides, round_up=not conf.caffe_mode):
        raise Damaged(f"states the output {out}, which its window does not give")
    if transposed:
        axes = zip(image, out, spans, strides, paddings, strict=True)
        rests = [(m - 1) * stride + k - p - n for n, m, k, stride, p in axes]
        if min(rests) < 0:
            raise Damaged(f"states the output {image}, which its window does not give")
        paddings = [side for pair in zip(paddings, rests, strict=True) for side in pair]
    elif not conf.caffe_mode:
        # Rounding up is as much padding after the image as one more window can need.
        paddings = [n for p, s in zip(paddings, strides, strict=True) for n in (p, p + s - 1)]
    weight = graph.weight(source.input_parameter_name, (whole, conf.filter_channels, *size))
    kind, image, out = ("conv2d_transpose", out, image) if transposed else ("conv2d", image, out)
    slots = {"Input": graph.view(x, (conf.channels, *image)).name, "Filter": weight}
    attrs = {"strides": strides, "paddings": paddings, "dilations": dilations}
    return graph.emit(kind, slots, (filters, *out), None, groups=conf.groups, **attrs)


def _conv(graph: Graph, layer: Any, inputs: list[LayerResult]) -> LayerResult:
    pairs = zip(layer.inputs, inputs, strict=True)
    y = graph.total([_convolved(graph, layer, source, x) for source, x in pairs])
    return graph.biased(layer, y, y.shape[:1] if layer.shared_biases else y.shape)


def _pool(graph: Graph, layer: Any, inputs: list[LayerResult]) -> LayerResult:
    conf = layer.inputs[0].pool_conf
    if len(inputs) != 1 or conf.pool_type not in POOLS:
        raise Damaged("needs one input, with the settings of a pool")
    image, out = _pair(conf, "img_size_y", "img_size"), _pair(conf, "output_y", "output_x")
    size, strides = _pair(conf, "size_y", "size_x"), _pair(conf, "stride_y", "stride")
    paddings = _pair(conf, "padding_y", "padding", 0)
    # The file does not say which way the size was rounded, but it has the result.
    roundings = [
        up for up in (False, True) if out == _extents(image, size, paddings, strides, round_up=up)
    ]
    if not roundings:
        raise Damaged(f"states the output {out}, which its window does not give")
    x, kind = graph.view(inputs[0], (conf.channels, *image)), POOLS[conf.pool_type]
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


def _standardized(graph: Graph, x: LayerResult, epsilon: float) -> LayerResult:
    """By the batch's own statistics."""

    def mean(of: LayerResult) -> LayerResult:
        axes, kept = [0, *range(2, len(x.shape) + 1)], (x.shape[0], *[1] * (len(x.shape) - 1))
        return graph.emit("reduce_mean", {"X": of.name}, kept, dim=axes, keep_dim=True)

    centred = graph.binary("sub", x, mean(x).name)
    variance = graph.unary("scale", mean(graph.unary("square", centred)), bias=epsilon)
    return graph.binary("div", centred, graph.unary("sqrt", variance).name)


def _batch_norm(graph: Graph, layer: Any, inputs: list[LayerResult]) -> LayerResult:
    x, channels = inputs[0], layer.inputs[0].image_conf.channels
    if len(inputs) != 3 or not channels or not 0 <= layer.epsilon <= LARGEST:
        raise Damaged("needs three inputs, a number of channels and an epsilon")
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


def _response_norm(graph: Graph, layer: Any, inputs: list[LayerResult]) -> LayerResult:
    """Not by `lrn`, which Paddle has for odd sizes only."""
    conf = layer.inputs[0].norm_conf
    if len(inputs) != 1 or not 0 < conf.size <= LARGEST or not conf.channels:
        raise Damaged("needs one input, with the settings of a response normalization")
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


def _addto(graph: Graph, layer: Any, inputs: list[LayerResult]) -> LayerResult:
    y = graph.total(inputs)
    return graph.biased(layer, y, y.shape)


def _concat(graph: Graph, layer: Any, inputs: list[LayerResult]) -> LayerResult:
    if len({x.shape[1:] for x in inputs}) > 1:
        inputs = [graph.view(x, (x.size,)) for x in inputs]
    shape = (sum(x.shape[0] for x in inputs), *inputs[0].shape[1:])
    return graph.emit("concat", {"X": [x.name for x in inputs]}, shape, axis=1)


LAYERS: dict[str, Callable[[Graph, Any, list[LayerResult]], LayerResult]] = {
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
