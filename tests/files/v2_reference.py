"""Runs a v2 ModelConfig in float64, one window at a time, sharing no code with gpugraph."""

import numpy as np

ACTIVATIONS = {
    "": lambda x: x,
    "abs": np.abs,
    "brelu": lambda x: np.clip(x, 0, 24),
    "exponential": np.exp,
    "log": np.log,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    "softrelu": lambda x: np.log1p(np.exp(np.clip(x, -40, 40))),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "sqrt": np.sqrt,
    "square": np.square,
    "stanh": lambda x: 1.7159 * np.tanh(2 * x / 3),
    "tanh": np.tanh,
}


def convolve(x, weight, c, filters):
    x = x.reshape(len(x), c.groups, c.filter_channels, c.img_size_y, c.img_size)
    weight = weight.reshape(c.groups, -1, c.filter_channels, c.filter_size_y, c.filter_size)
    out = np.zeros((len(x), c.groups, filters // c.groups, c.output_y, c.output_x))
    for i, j, u, v in np.ndindex(c.output_y, c.output_x, c.filter_size_y, c.filter_size):
        row = i * c.stride_y - c.padding_y + u * c.dilation_y
        column = j * c.stride - c.padding + v * c.dilation
        if 0 <= row < c.img_size_y and 0 <= column < c.img_size:
            out[..., i, j] += np.einsum("ngc,gfc->ngf", x[..., row, column], weight[..., u, v])
    return out.reshape(len(x), -1)


def spread(x, weight, c):
    x = x.reshape(len(x), c.groups, -1, c.output_y, c.output_x)
    weight = weight.reshape(c.groups, -1, c.filter_channels, c.filter_size_y, c.filter_size)
    out = np.zeros((len(x), c.groups, c.filter_channels, c.img_size_y, c.img_size))
    for i, j, u, v in np.ndindex(c.output_y, c.output_x, c.filter_size_y, c.filter_size):
        row = i * c.stride_y - c.padding_y + u * c.dilation_y
        column = j * c.stride - c.padding + v * c.dilation
        if 0 <= row < c.img_size_y and 0 <= column < c.img_size:
            out[..., row, column] += np.einsum("ngc,gcf->ngf", x[..., i, j], weight[..., u, v])
    return out.reshape(len(x), -1)


def damp(x, c):
    x = x.reshape(len(x), c.channels, -1)
    firsts = np.arange(c.channels) - (c.size - 1) // 2
    sums = np.stack([(x[:, max(i, 0) : i + c.size] ** 2).sum(1) for i in firsts], 1)
    return (x * (1 + c.scale * sums) ** -c.pow).reshape(len(x), -1)


def pool(x, c):
    x = x.reshape(len(x), c.channels, c.img_size_y, c.img_size)
    out = np.zeros((len(x), c.channels, c.output_y, c.output_x))
    whole = "incl-pad" in c.pool_type or (c.HasField("exclude_mode") and not c.exclude_mode)
    for i, j in np.ndindex(c.output_y, c.output_x):
        top, left = i * c.stride_y - c.padding_y, j * c.stride - c.padding
        window = x[:, :, max(top, 0) : top + c.size_y, max(left, 0) : left + c.size_x]
        area = c.size_y * c.size_x if whole else window[0, 0].size
        out[..., i, j] = window.max((2, 3)) if "max" in c.pool_type else window.sum((2, 3)) / area
    return out.reshape(len(x), -1)


def normalize(x, layer, scale, mean, variance):
    x = x.reshape(len(x), len(scale), -1)
    if layer.HasField("use_global_stats") and not layer.use_global_stats:
        mean, variance = x.mean((0, 2)), x.var((0, 2))
    factor = scale / np.sqrt(np.maximum(variance, 0) + layer.epsilon)
    return ((x - mean[:, None]) * factor[:, None]).reshape(len(x), -1)


def run(model, parameters, feeds):
    values = {n: x.astype(np.float64) for n, x in zip(model.input_layer_names, feeds, strict=True)}
    flat = {name: parameters[name].astype(np.float64).ravel() for name in parameters}
    for layer in model.layers:
        xs = [values[source.input_layer_name] for source in layer.inputs]
        ws = [flat.get(source.input_parameter_name) for source in layer.inputs]
        parts = list(zip(xs, ws, layer.inputs, strict=True))
        if layer.type == "data":
            continue
        if layer.type == "fc":
            y = sum(x @ w.reshape(-1, layer.size) for x, w, _ in parts)
        elif layer.type.endswith("conv"):
            y = sum(convolve(x, w, s.conv_conf, layer.num_filters) for x, w, s in parts)
        elif layer.type.endswith("convt"):
            y = sum(spread(x, w, s.conv_conf) for x, w, s in parts)
        elif layer.type == "norm":
            y = damp(xs[0], layer.inputs[0].norm_conf)
        elif layer.type == "pool":
            y = pool(xs[0], layer.inputs[0].pool_conf)
        elif layer.type.endswith("batch_norm"):
            y = normalize(xs[0], layer, *ws)
        else:
            y = {"addto": sum, "concat": np.hstack}[layer.type](xs)
        if layer.bias_parameter_name:
            bias = flat[layer.bias_parameter_name]
            y = y + np.repeat(bias, layer.size // len(bias))
        values[layer.name] = ACTIVATIONS[layer.active_type](y) * (1 - layer.drop_rate)
    return [values[name] for name in model.output_layer_names]
