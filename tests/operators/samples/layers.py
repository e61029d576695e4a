from .record import N, Sample, between, function, real, whole


def layer(kind, case, arguments, x, train=True, smooth=True, paddle_gradient=True, **parameters):
    """A sample of a dygraph layer, with inputs in place of its parameters."""

    def attr(fluid):
        # Paddle's BatchNorm fails without one under use_global_stats.
        return {"param_attr": fluid.ParamAttr()} if kind == "BatchNorm" else {}

    def call(fluid, x, *tensors):
        built = getattr(fluid.dygraph, kind)(**arguments, **attr(fluid))
        built._parameters.update({name: tensors[i] for i, name in enumerate(parameters)})
        if not train:
            # In Paddle, eval() would also stop the recording of gradients.
            built.training = False
            built._is_test = not fluid.in_dygraph_mode()  # which a static graph heeds instead
        return built(x)

    return Sample(
        kind + " " + case,
        call,
        x,
        *parameters.values(),
        smooth=smooth,
        paddle_gradient=paddle_gradient,
    )


def conv(case, channels, filters, size, kind="Conv2D", image=(7, 8), **arguments):
    groups = arguments.get("groups", 1)
    first, second = (filters, channels) if kind == "Conv2D" else (channels, filters)
    arguments.update(num_channels=channels, num_filters=filters, filter_size=list(size))
    weight = real(first, second // groups, *size, scale=0.3)
    return layer(
        kind, case, arguments, real(N, channels, *image), weight=weight, bias=real(filters)
    )


def transposed(case, *sizes, **arguments):
    return conv(case, *sizes, kind="Conv2DTranspose", image=(3, 4), **arguments)


def batch_norm(case, shape, channels=4, train=True, paddle_gradient=True, **arguments):
    return layer(
        "BatchNorm",
        case,
        dict(arguments, num_channels=channels),
        real(*shape, scale=2),
        train=train,
        paddle_gradient=paddle_gradient,
        weight=real(channels),
        bias=real(channels),
        _mean=real(channels, constant=True),
        _variance=between(0.5, 2, channels, constant=True),
    )


IMAGE = real(N, 2, 7, 8)

SAMPLES = [
    layer(
        "Linear",
        "plain",
        {"input_dim": 4, "output_dim": 5},
        real(N, 4),
        weight=real(4, 5),
        bias=real(5),
    ),
    layer(
        "Linear",
        "sequence",
        {"input_dim": 4, "output_dim": 5, "act": "sigmoid"},
        real(N, 2, 4),
        weight=real(4, 5),
        bias=real(5),
    ),
    conv("plain", 3, 5, (3, 3), padding=1, act="relu"),
    conv("pointwise", 6, 4, (1, 1), stride=2),
    conv("uneven", 2, 3, (3, 2), stride=[2, 1], padding=[0, 2], dilation=[1, 2]),
    conv("groups", 4, 6, (3, 3), groups=2, stride=2),
    conv("depthwise", 5, 5, (3, 3), groups=5, padding=1, stride=2),
    conv("multiplier", 3, 6, (3, 3), groups=3, dilation=2),
    conv("overhang", 2, 2, (3, 3), image=(2, 2), stride=2),
    transposed("plain", 3, 2, (3, 3)),
    transposed("strided", 2, 3, (4, 3), stride=2, padding=1),
    transposed("groups", 4, 6, (3, 2), groups=2, stride=[2, 3], dilation=[1, 2]),
    transposed("depthwise", 3, 3, (2, 2), groups=3, stride=2),
    transposed("output size", 2, 2, (3, 3), stride=2, padding=1, output_size=[6, 7]),
    batch_norm("training", (N, 4, 3, 2), act="relu"),
    batch_norm("rows", (5, 4), epsilon=1e-3),
    batch_norm("sequence", (N, 4, 5)),
    batch_norm("channels last", (N, 3, 2, 4), data_layout="NHWC"),
    batch_norm("inference", (N, 4, 3, 2), train=False, epsilon=1e-3, paddle_gradient=False),
    batch_norm("running statistics", (N, 4, 3, 2), use_global_stats=True),
    batch_norm("one value", (1, 4)),
    layer(
        "LayerNorm", "plain", {"normalized_shape": 6}, real(N, 2, 6), weight=real(6), bias=real(6)
    ),
    layer(
        "LayerNorm",
        "bare",
        {"normalized_shape": [2, 6], "scale": False, "shift": False, "epsilon": 1e-3},
        real(N, 2, 6),
    ),
    layer("Embedding", "plain", {"size": [5, 4]}, whole(0, 5, N, 4), weight=real(5, 4)),
    layer(
        "Embedding",
        "padding",
        {"size": [3, 4], "padding_idx": -1},
        whole(0, 3, N, 4, 1),
        weight=real(3, 4),
    ),
    layer("Dropout", "inference", {"p": 0.3}, real(N, 4, constant=True), train=False),
    layer(
        "Dropout",
        "inference upscaled",
        {"p": 0.3, "dropout_implementation": "upscale_in_train"},
        real(N, 4, constant=True),
        train=False,
    ),
    layer(
        "Pool2D",
        "ties",
        {"pool_size": 3, "pool_stride": 2},
        whole(0, 2, N, 2, 7, 8, dtype="float32"),
        smooth=False,
    ),
    function(
        "pool2d",
        IMAGE,
        case="inclusive",
        pool_size=3,
        pool_type="avg",
        pool_padding=1,
        exclusive=False,
    ),
    function("pool2d", IMAGE, case="same", pool_size=[2, 3], pool_stride=2, pool_padding="SAME"),
    function(
        "pool2d",
        IMAGE,
        case="four paddings",
        pool_size=3,
        pool_type="avg",
        pool_padding=[0, 1, 2, 1],
    ),
    Sample(
        "pool2d with empty windows",
        lambda F, x: F.layers.pool2d(x, 2, "max", 2, 1, ceil_mode=True) * 1e-38,
        real(N, 2, 5, 5, constant=True),
    ),
    function(
        "pool2d",
        IMAGE,
        case="inclusive ceil",
        pool_size=3,
        pool_type="avg",
        pool_stride=3,
        pool_padding=1,
        ceil_mode=True,
        exclusive=False,
    ),
    function(
        "pool2d",
        real(N, 2, 2, 4),
        case="inclusive overhang",
        pool_size=3,
        pool_type="avg",
        pool_stride=2,
        exclusive=False,
    ),
    function("pool2d", real(N, 5, 6, 2), case="channels last", pool_size=2, data_format="NHWC"),
]

for kind in ("max", "avg"):
    strided = {"pool_type": kind, "pool_size": [3, 2], "pool_stride": 2, "pool_padding": [1, 0]}
    SAMPLES += [
        layer("Pool2D", kind, strided, IMAGE),
        layer(
            "Pool2D",
            kind + " ceil",
            dict(strided, pool_padding=0, ceil_mode=True),
            real(N, 2, 6, 7),
        ),
        layer("Pool2D", kind + " global", {"pool_type": kind, "global_pooling": True}, IMAGE),
        function("adaptive_pool2d", IMAGE, case=kind, pool_size=[3, 5], pool_type=kind),
        function("adaptive_pool2d", IMAGE, case=kind + " even", pool_size=[1, 2], pool_type=kind),
    ]

UNSAMPLED = {
    **dict.fromkeys(("adam", "momentum", "sgd"), "the scenario update_operators compares it"),
    "uniform_random": "test_random.py checks the distribution",
    "gaussian_random": "test_random.py checks the distribution",
    "truncated_gaussian_random": "test_random.py checks the distribution",
    "rnn": "no layer makes it; test_imported_models.py compares it with Paddle 2 and 3",
}
