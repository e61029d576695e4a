"""Functions that make parameters, initializers, containers and the hooks of Layer."""

import numpy as np


def _normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype("float32")


def _input(paddle, *shape, seed=1):
    x = paddle.fluid.dygraph.to_variable(_normal(*shape, seed=seed))
    x.stop_gradient = False
    return x


def _seeded(paddle, made):
    """An initializer, written as programs write them, that notes each parameter in `made`."""

    class Seeded(paddle.fluid.initializer.Initializer):
        def __call__(self, var, block):
            made.append(var.name + str(list(var.shape)))
            values = 0.3 * _normal(*var.shape, seed=len(made))
            paddle.fluid.initializer.NumpyArrayInitializer(values)(var, block)

    class Shared(Seeded):
        def __deepcopy__(self, memo):
            return self

    return paddle.fluid.ParamAttr(initializer=Shared())


def _run(paddle, calls):
    """`calls` has a function, an input's shape and other arguments for each case."""
    found, made = {}, []
    attr = _seeded(paddle, made)
    for i, (name, shape, arguments) in enumerate(calls):
        x = _input(paddle, *shape)
        arguments = {"param_attr": attr, "bias_attr": attr, **arguments}
        out = getattr(paddle.fluid.layers, name)(x, **arguments)
        paddle.fluid.layers.reduce_sum(out * _input(paddle, *out.shape, seed=2)).backward()
        found.update({name + str(i): out, name + str(i) + " gradient": x.gradient()})
    return dict(found, names=made)


def convolutions(paddle):
    image, volume, one = (2, 4, 4, 3), (1, 2, 3, 3, 2), {"num_filters": 2, "groups": 1}
    pairs = [[0, 0], [1, 0], [0, 1], [1, 1], [0, 0]]
    return _run(
        paddle,
        [
            ("conv2d", image, dict(one, filter_size=3, padding="same", stride=2, act="tanh")),
            ("conv2d", image, dict(one, filter_size=2, data_format="NHWC", name="mine")),
            (
                "conv2d",
                image,
                {"num_filters": 4, "filter_size": 2, "groups": 4, "use_cudnn": False},
            ),
            (
                "conv2d",
                image,
                dict(one, filter_size=2, dilation=2, padding=[1, 0, 2, 1], bias_attr=False),
            ),
            ("conv3d", volume, dict(one, filter_size=2, padding="SAME")),
            ("conv3d", volume, dict(one, filter_size=2, padding=pairs, data_format="NDHWC")),
            ("conv2d_transpose", image, dict(one, output_size=[9, 6], stride=2, padding=1)),
            ("conv2d_transpose", image, dict(one, output_size=[9, 7], filter_size=2, stride=2)),
            ("conv2d_transpose", image, {"num_filters": 4, "filter_size": 2, "groups": 2}),
            ("conv3d_transpose", volume, dict(one, output_size=5, padding=[1, 0, 0, 0, 0, 1])),
            ("conv3d_transpose", volume, dict(one, output_size=[7, 6, 5], filter_size=2, stride=2)),
            ("conv3d_transpose", volume, dict(one, filter_size=2, data_format="NDHWC")),
        ],
    )


def norms_and_products(paddle):
    image = (2, 4, 3, 2)
    return _run(
        paddle,
        [
            ("fc", image, {"size": 3, "act": "tanh"}),
            ("fc", image, {"size": 2, "num_flatten_dims": -1, "bias_attr": False}),
            ("fc", image, {"size": 2, "num_flatten_dims": 2, "name": "head"}),
            ("batch_norm", image, {"act": "tanh", "epsilon": 1e-3}),
            ("batch_norm", image, {"data_layout": "NHWC", "use_global_stats": True}),
            ("instance_norm", image, {"epsilon": 1e-3}),
            ("group_norm", image, {"groups": 2, "act": "tanh"}),
            ("group_norm", image, {"groups": 2, "data_layout": "NHWC"}),
        ],
    )


def other_functions(paddle):
    fluid, L, made = paddle.fluid, paddle.fluid.layers, []
    attrs = {"param_attr": _seeded(paddle, made), "bias_attr": _seeded(paddle, made)}
    x, y, image = _input(paddle, 3, 4), _input(paddle, 3, 2, seed=2), _input(paddle, 2, 2, 4, 4)
    ids = fluid.dygraph.to_variable(np.array([[1], [4], [0]], "int64"))
    table = {"size": [5, 2], "padding_idx": -1, "param_attr": attrs["param_attr"]}
    offset, mask = _input(paddle, 2, 8, 3, 3), _input(paddle, 2, 4, 3, 3, seed=3)
    deformed = dict(attrs, groups=1, deformable_groups=1, im2col_step=1)
    sums = {"batch_size": 4, "batch_sum": 2, "batch_square": 9, "scale_w": 2.0, "bias": 1.0}
    abn = _input(paddle, 3, 4)
    found = {
        "fc": L.fc([x, y], 3, **attrs),
        "embedding": L.embedding(ids, **table),
        "fluid.embedding": fluid.embedding(ids, **table),
        "bilinear": L.bilinear_tensor_product(x, y, 2, "tanh", **attrs),
        "deformable": L.deformable_conv(image, offset, mask, 3, 2, **deformed),
        "unmodulated": L.deformable_conv(image, offset, None, 3, 2, modulated=False, **deformed),
        "in test": L.batch_norm(x, is_test=True, **attrs),
        "abn": L.inplace_abn(abn, "leaky_relu", act_alpha=0.2, **attrs),
        "abn's input": abn,
        "data_norm": L.data_norm(x, "tanh", param_attr=sums, enable_scale_and_shift=True),
        "spectral": L.spectral_norm(x, dim=1, power_iters=200),
        "pooled": fluid.nets.simple_img_conv_pool(image, 3, 2, 2, 1, act="relu", **attrs),
    }
    if paddle.__name__ == "paddle":
        # Paddle has `layer_norm` only as a class, and `img_conv_group` passes None for groups.
        found["layer_norm"] = fluid.dygraph.LayerNorm([4, 4], act="tanh", **attrs)(image)
        first = L.conv2d(image, 3, 3, padding=1, groups=1, param_attr=attrs["param_attr"])
        first = L.batch_norm(first, "relu")
        second = L.conv2d(
            first, 2, 3, padding=1, groups=1, param_attr=attrs["param_attr"], act="relu"
        )
        found["group"] = L.pool2d(second, 2)
    else:
        found["layer_norm"] = L.layer_norm(image, begin_norm_axis=2, act="tanh", **attrs)
        found["group"] = fluid.nets.img_conv_group(
            image, [3, 2], 2, 1, 3, "relu", attrs["param_attr"], [True, False]
        )
    heads = fluid.nets.scaled_dot_product_attention(*[_input(paddle, 2, 3, 4)] * 3, num_heads=2)
    return dict(found, names=made, heads=heads.shape, next=fluid.unique_name.generate("fc"))


def tree_convolution(paddle):
    D = paddle.fluid.dygraph
    deep, wide = [[1, 2], [2, 3], [2, 4], [4, 5], [0, 0]], [[1, 3], [1, 2], [1, 5], [2, 4], [0, 0]]
    layer = D.TreeConv(3, 2, num_filters=2, max_depth=3, param_attr=_seeded(paddle, []))
    out = layer(_input(paddle, 2, 5, 3), D.to_variable(np.array([deep, wide], "int32")))
    (out * _input(paddle, *out.shape, seed=2)).backward()
    return {"out": out, "gradient": layer.weight.gradient()}


def parameters_of_layers(paddle):
    D, found = paddle.fluid.dygraph, {}
    layers = [
        D.Conv3D(2, 4, 3, groups=2),
        D.Conv3DTranspose(2, 4, [1, 2, 3]),
        D.InstanceNorm(3),
        D.GroupNorm(4, 2),
        D.GroupNorm(4, 2, param_attr=True, bias_attr="shift"),
        D.SpectralNorm([2, 3, 4], 1),
        D.PRelu("channel", 3),
        D.BilinearTensorProduct(2, 3, 4),
        D.TreeConv(2, 3, 4, bias_attr=True),
    ]
    for layer in layers:
        found[layer.full_name()] = ["parameters"] + [
            str((key, p.name, list(p.shape), p.stop_gradient, p.trainable))
            for key, p in layer.state_dict().items()
        ]
    return dict(found, slopes=layers[6].weight, scale=layers[2].scale)


def private_attributes(paddle):
    D, x = paddle.fluid.dygraph, _input(paddle, 1, 2, 5, 5)
    conv = D.Conv2D(2, 3, 2, padding=1, param_attr=_seeded(paddle, []))
    pool = D.Pool2D(2, "avg")
    names = "_stride _padding _dilation _filter_size _num_filters _num_channels _groups _act"
    found = {"conv": [repr(getattr(conv, name)) for name in names.split()]}
    found["pool"] = [pool._pool_size, pool._pool_stride, pool._pool_padding]
    conv._stride, conv._padding, conv._act, pool._pool_type = [2, 1], [0, 0], "tanh", "max"
    found["changed"] = pool(conv(x))
    # As the wrappers for weight norm and spectral norm do.
    direction = conv.weight
    del conv._parameters["weight"]
    conv.add_parameter("direction", direction)
    conv.weight = direction * 2
    conv(x).backward()
    return dict(found, gradient=direction.gradient(), keys=list(conv.state_dict()))


def building_once(paddle):
    fluid, calls = paddle.fluid, []

    class Late(fluid.Layer):
        def _build_once(self, x, factor=1):
            calls.append("build " + str(x.shape[1] * factor))
            self.w = self.create_parameter(x.shape[1:], fluid.initializer.Constant(2.0))

        def forward(self, x, factor=1):
            calls.append("forward")
            return x * self.w * factor

    layer, x = Late("late"), _input(paddle, 2, 3)
    before = [layer._built, len(layer.parameters())]
    hook = layer.register_forward_pre_hook(lambda layer, inputs: inputs[0][:, :2])
    layer.register_forward_post_hook(lambda layer, inputs, out: out + 1)
    first = layer(x, factor=3)
    hook.remove()
    empty = layer.create_variable("state")
    fluid.layers.assign(x, empty)
    return {
        "before": before,
        "outputs": fluid.layers.concat([first, layer(x[:, 1:])]),
        "calls": calls,
        "names": [layer.w.name, empty.name, layer.create_variable().name],
        "filled": empty,
        "built": layer._built,
    }


def containers(paddle):
    D, attr = paddle.fluid.dygraph, _seeded(paddle, [])
    a, b, c, d = (D.Linear(2, 2, attr) for _ in range(4))
    named = D.Sequential(("first", a), ("second", b))
    named.add_sublayer("third", c)
    named["first"] = d
    del named["second"]
    listed = D.LayerList([a, b])
    listed.append(c).extend([d])
    listed.insert(1, D.PRelu("all"))
    del listed[2]
    listed[0] = b
    parameters = D.ParameterList([a.weight, b.bias]).append(c.weight)
    parameters[1] = d.bias
    x = _input(paddle, 3, 2)
    return {
        "outputs": named(x) + D.Sequential(a, b)(x),
        "keys": [*named.state_dict(), *listed.state_dict(), *parameters.state_dict()],
        "layers": [layer.full_name() for layer in (*listed, *listed[1:3], named.third)],
        "parameters": [p.name for p in parameters],
        "lengths": [len(named), len(listed), len(parameters)],
    }


def _made(paddle, initializer, shape):
    return paddle.fluid.Layer().create_parameter(shape, initializer).numpy()


def exact_initializers(paddle):
    I = paddle.fluid.initializer  # noqa: E741

    class Fans(I.Constant):
        def __call__(self, var, block):
            self._value = sum(self._compute_fans(var))
            return super().__call__(var, block)

    class ByOperator(I.Initializer):
        def __call__(self, var, block):
            attrs = {"shape": var.shape, "dtype": int(var.dtype), "value": 4.0}
            block._prepend_op(type="fill_constant", outputs={"Out": var}, attrs=attrs)

    weight = paddle.fluid.dygraph.Linear(2, 3).weight
    I.Constant(0.5)(weight, paddle.fluid.default_main_program().global_block())
    return {
        "constant": _made(paddle, I.ConstantInitializer(1.5, force_cpu=True), [2]),
        "array": _made(paddle, I.NumpyArrayInitializer(np.arange(6).reshape(2, 3)), [2, 3]),
        "even": _made(paddle, I.Bilinear(), [2, 1, 4, 4]),
        "odd": _made(paddle, I.BilinearInitializer(), [1, 1, 5, 5]),
        "diagonal": _made(paddle, I.Uniform(0.0, 1e-9, 0, 3, 4, 2.5), [4, 4]),
        "subclass": _made(paddle, Fans(), [2, 3, 2, 1]),
        "by operator": _made(paddle, ByOperator(), [2]),
        "called": weight,
    }


def random_initializers(paddle):
    """The mean, deviation and largest distance from the mean, each in coarse steps."""
    I, found = paddle.fluid.initializer, {}  # noqa: E741
    matrix, filters = [200, 300], [50, 30, 8, 5]
    cases = {
        "uniform": (I.UniformInitializer(1.0, 4.0, seed=1), matrix, 0.866),
        "normal": (I.NormalInitializer(2.0, 0.5, seed=1), matrix, 0.5),
        "truncated": (I.TruncatedNormalInitializer(1.0, 2.0, seed=1), matrix, 1.759),
        "xavier": (I.XavierInitializer(seed=1), filters, 0.025),
        "xavier normal": (I.Xavier(False, 3, 5, seed=1), matrix, 0.5),
        "msra": (I.MSRAInitializer(seed=1), matrix, 0.1),
        "msra normal": (I.MSRA(False, seed=1), filters, 0.0408),
        "msra given": (I.MSRA(fan_in=8, seed=1), matrix, 0.5),
        "aliases": (I.Normal(seed=1), matrix, 1),
        "aliases truncated": (I.TruncatedNormal(seed=1), matrix, 0.88),
    }
    for name, (initializer, shape, unit) in cases.items():
        values = _made(paddle, initializer, shape) / unit
        reach = min(abs(values - values.mean()).max(), 3)
        found[name] = [round(float(n)) for n in (values.mean() * 2, values.std() * 25, reach * 4)]
    return found
