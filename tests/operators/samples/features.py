import numpy as np

from .layers import layer
from .record import Input, N, Sample, function, operator, real, whole

IMAGE = real(N, 2, 4, 5)


def two_inputs(kind, arguments, x, y, **parameters):
    def call(fluid, x, y, *tensors):
        built = getattr(fluid.dygraph, kind)(**arguments)
        built._parameters.update({name: tensors[i] for i, name in enumerate(parameters)})
        return built(x, y)

    return Sample(kind, call, x, y, *parameters.values())


def spectral(case, shape, dim, **arguments):
    height = shape[dim]
    return layer(
        "SpectralNorm",
        case,
        dict(arguments, weight_shape=shape, dim=dim),
        real(*shape),
        smooth=False,
        weight_u=real(height, constant=True),
        weight_v=real(int(np.prod(shape)) // height, constant=True),
    )


def data_norm(case, **attrs):
    def call(fluid, x):
        def full(value):
            return fluid.layers.fill_constant([4], x.dtype, value)

        inputs = {"X": x, "BatchSize": full(8), "BatchSum": full(3), "BatchSquareSum": full(20)}
        if attrs:
            inputs.update(scale_w=full(1.5), bias=full(-0.5))
        return operator(fluid, "data_norm", inputs, ("Y",), ("Means", "Scales"), **attrs)

    def with_zeros(random, shape):
        return random.standard_normal(shape) * (np.arange(4) > 0)

    x = Input((N, 4), with_zeros)
    return Sample("data_norm " + case, call, x, smooth=not attrs, paddle_gradient=False)


def unmodulated(fluid, x, offset, weight):
    inputs = {"Input": x, "Offset": offset, "Filter": weight}
    return operator(fluid, "deformable_conv_v1", inputs, ("Output",), im2col_step=1)


def grid_for(fluid, theta, x):
    by_tensor = fluid.layers.affine_grid(theta, fluid.layers.shape(x))
    return by_tensor, fluid.layers.affine_grid(theta, x.shape)


def bicubic(case, x=IMAGE, **arguments):
    return function("interpolate", x, case=case, resample="BICUBIC", **arguments)


#: Paddle 2 cannot run it; see the scenario `tree_convolution`.
UNSAMPLED = {"tree_conv"}
SAMPLES = [
    layer(
        "InstanceNorm", "", {"num_channels": 2, "epsilon": 1e-3}, IMAGE, scale=real(2), bias=real(2)
    ),
    layer(
        "GroupNorm", "plain", {"channels": 4, "groups": 2}, real(N, 4, 3, 2), paddle_gradient=False
    ),
    layer(
        "GroupNorm",
        "affine",
        {
            "channels": 4,
            "groups": 2,
            "epsilon": 1e-3,
            "act": "tanh",
            "param_attr": True,
            "bias_attr": True,
        },
        real(N, 4, 3, 2),
        weight=real(4),
        bias=real(4),
    ),
    spectral("of a matrix", [4, 3], 0),
    spectral("of filters", [3, 4, 2, 2], 1, power_iters=3, eps=0.01),
    layer("PRelu", "all", {"mode": "all"}, IMAGE, weight=real(1)),
    layer("PRelu", "channel", {"mode": "channel", "channel": 2}, IMAGE, weight=real(1, 2, 1, 1)),
    layer(
        "PRelu",
        "element",
        {"mode": "element", "input_shape": [3, 2, 4, 5]},
        IMAGE,
        weight=real(1, 2, 4, 5),
    ),
    two_inputs(
        "BilinearTensorProduct",
        {"input1_dim": 3, "input2_dim": 4, "output_dim": 2, "act": "tanh"},
        real(N, 3),
        real(N, 4),
        weight=real(2, 3, 4, scale=0.3),
        bias=real(1, 2),
    ),
    data_norm("plain"),
    data_norm("in slots", enable_scale_and_shift=True, slot_dim=2),
    Sample("deformable_conv_v1", unmodulated, IMAGE, real(N, 8, 3, 4), real(3, 2, 2, 2)),
    function("fsp_matrix", IMAGE, real(N, 3, 4, 5)),
    Sample("affine_grid", grid_for, real(N, 2, 3), real(N, 2, 4, 5, constant=True)),
    function("unfold", IMAGE, kernel_sizes=2),
    function(
        "unfold",
        IMAGE,
        case="padded",
        kernel_sizes=[3, 2],
        strides=[2, 1],
        paddings=[1, 2, 0, 1],
        dilations=[1, 2],
    ),
    function("temporal_shift", real(6, 8, 2, 2), seg_num=3),
    function("temporal_shift", real(N, 7, 2, 1), case="of one frame", seg_num=1, shift_ratio=0.2),
    function("space_to_depth", real(N, 8, 4, 2), blocksize=2),
    function("image_resize_short", IMAGE, out_short_len=6),
    function("image_resize_short", IMAGE, case="nearest", out_short_len=3, resample="NEAREST"),
    function("interpolate", IMAGE, case="to fractions", out_shape=[6.5, 3.0]),
    function("resize_nearest", whole(0, 256, N, 1, 2, 3, dtype="uint8"), case="of bytes", scale=2),
    bicubic("corners", out_shape=[7, 3]),
    bicubic("shrunk", out_shape=[3, 2], align_corners=False),
    bicubic("enlarged", real(N, 4, 3, 2), scale=2, align_corners=False, data_format="NHWC"),
    Sample("glu", lambda fluid, x: fluid.nets.glu(x, 1), real(N, 4, 3)),
    Sample(
        "scaled_dot_product_attention",
        lambda fluid, *xs: fluid.nets.scaled_dot_product_attention(*xs),
        real(N, 2, 4),
        real(N, 3, 4),
        real(N, 3, 2),
    ),
]
