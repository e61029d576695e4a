"""`paddle.v2.layer`: functions that describe a network. They compute nothing.

Each is also here under its name in v2's configuration files, which ends in `_layer`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.v2._image_layers import batch_norm, img_cmrnorm, img_conv, img_pool
from gpugraph.v2._output import Bias, LayerOutput, count, expect, named, several
from gpugraph.v2.activation import Base, Linear, Tanh
from gpugraph.v2.attr import ExtraAttr, ParamAttr
from gpugraph.v2.data_type import InputType, dense_vector
from gpugraph.v2.topology import Layers, Topology

__all__ = [
    "LayerOutput",
    "addto",
    "addto_layer",
    "batch_norm",
    "batch_norm_layer",
    "concat",
    "concat_layer",
    "data",
    "data_layer",
    "dropout",
    "dropout_layer",
    "fc",
    "fc_layer",
    "img_cmrnorm",
    "img_cmrnorm_layer",
    "img_conv",
    "img_conv_layer",
    "img_pool",
    "img_pool_layer",
    "parse_network",
]


def data_layer(
    name: str,
    size: int,
    depth: int | None = None,
    height: int | None = None,
    width: int | None = None,
    layer_attr: ExtraAttr | None = None,
) -> LayerOutput:
    """An input of `size` values. An image that is not square needs its `height` and `width`."""
    size, channels = count("size", size), None
    fields: dict[str, Any] = {"depth": count("depth", depth)} if depth else {}
    if height or width:
        fields |= {"height": count("height", height), "width": count("width", width)}
        channels, rest = divmod(size, fields["height"] * fields["width"] * fields.get("depth", 1))
        if rest:
            raise ShapeError(f"{name}: {size} values are not whole images of {height} by {width}")
    name = expect("name", name, str)
    layer = LayerOutput(name, "data", [], Linear(), layer_attr, channels, size=size, **fields)
    layer.data_type = dense_vector(size)
    return layer


def data(name: str, type: InputType, **kwargs: Any) -> LayerOutput:
    """An input, such as `data_type.dense_vector(784)`. The keywords are those of `data_layer`."""
    layer = data_layer(name, expect("type", type, InputType).dim, **kwargs)
    layer.data_type = type
    return layer


def fc(
    input: Layers,
    size: int,
    act: Base | None = None,
    name: str | None = None,
    param_attr: ParamAttr | Sequence[ParamAttr] | None = None,
    bias_attr: Bias = None,
    layer_attr: ExtraAttr | None = None,
) -> LayerOutput:
    """A dense layer with a weight for each input, followed by tanh unless `act` is given."""
    inputs, size = several("input", input), count("size", size)
    attrs = (
        param_attr
        if isinstance(param_attr, Sequence)
        else [param_attr or ParamAttr()] * len(inputs)
    )
    if len(attrs) != len(inputs):
        raise ArgumentError(f"fc has {len(inputs)} inputs, but {len(attrs)} in param_attr")
    layer = LayerOutput(named(name, "fc_layer"), "fc", inputs, act or Tanh(), layer_attr, size=size)
    for index, (source, attr) in enumerate(zip(inputs, attrs, strict=True)):
        layer._add_weight(index, attr, source.size * size, (source.size, size))
    layer._add_bias(bias_attr, 1, size)
    return layer


def _frame(layer: LayerOutput) -> dict[str, Any]:
    return {"height": layer.height, "width": layer.width, "depth": layer._config.depth}


def addto(
    input: Layers,
    act: Base | None = None,
    name: str | None = None,
    bias_attr: Bias = None,
    layer_attr: ExtraAttr | None = None,
) -> LayerOutput:
    """The sum of inputs of one size. It has a bias only if `bias_attr` asks for one."""
    inputs = several("input", input)
    if len({source.size for source in inputs}) > 1:
        raise ShapeError(f"addto needs inputs of one size, got {inputs}")
    image = next((source for source in reversed(inputs) if source.height), inputs[0])
    channels = next((source.num_filters for source in reversed(inputs) if source.num_filters), None)
    layer = LayerOutput(
        named(name, "addto"),
        "addto",
        inputs,
        act or Linear(),
        layer_attr,
        channels,
        size=image.size,
        **_frame(image),
    )
    layer._add_bias(bias_attr or False, 1, image.size)
    return layer


def concat(
    input: Layers,
    act: Base | None = None,
    name: str | None = None,
    layer_attr: ExtraAttr | None = None,
    bias_attr: Bias = None,
) -> LayerOutput:
    """The inputs' rows, joined; for images, their channels. Later layers need `num_channels`."""
    inputs = several("input", input)
    if bias_attr:
        raise ArgumentError("concat of layers has no bias")
    frames = [_frame(source) for source in inputs]
    frame = frames[0] if all(other == frames[0] for other in frames) else {}
    size = sum(source.size for source in inputs)
    return LayerOutput(
        named(name, "concat"), "concat", inputs, act or Linear(), layer_attr, size=size, **frame
    )


def dropout(input: LayerOutput, dropout_rate: float, name: str | None = None) -> LayerOutput:
    """At inference, the input times `1 - dropout_rate`."""
    return addto(input, name=named(name, "dropout"), layer_attr=ExtraAttr(drop_rate=dropout_rate))


def parse_network(output_layers: Layers, extra_layers: Layers | None = None) -> Any:
    """The ModelConfig message of the network."""
    return Topology(output_layers, extra_layers).proto()


addto_layer = addto
batch_norm_layer = batch_norm
concat_layer = concat
dropout_layer = dropout
fc_layer = fc
img_cmrnorm_layer = img_cmrnorm
img_conv_layer = img_conv
img_pool_layer = img_pool
