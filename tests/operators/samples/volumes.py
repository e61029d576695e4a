from .layers import layer
from .record import N, Sample, function, operator, real, whole


def conv(case, channels, filters, size, kind="Conv3D", volume=(4, 4, 3), **arguments):
    first, second = (filters, channels) if kind == "Conv3D" else (channels, filters)
    weight = real(first, second // arguments.get("groups", 1), *size, scale=0.3)
    arguments.update(num_channels=channels, num_filters=filters, filter_size=list(size))
    x = real(N, channels, *volume)
    return layer(kind, case, arguments, x, weight=weight, bias=real(filters))


def transposed(case, *sizes, **arguments):
    return conv(case, *sizes, kind="Conv3DTranspose", volume=(2, 3, 2), **arguments)


def indexed(type, x, **attrs):
    def call(fluid, x):
        return operator(fluid, type, {"X": x}, ("Out", "Mask"), **attrs)

    return Sample(type, call, x)


VOLUME, LAST = real(N, 2, 5, 4, 3), real(N, 5, 4, 3, 2)
TIES = whole(0, 3, N, 2, 4, 4, 3, dtype="float32")


def pool(case, x=VOLUME, **arguments):
    return function("pool3d", x, case=case, **arguments)


def resize(case, x=VOLUME, **arguments):
    return function("resize_trilinear", x, case=case, **arguments)


SAMPLES = [
    conv("padded", 2, 3, (3, 3, 2), padding=1, act="tanh"),
    conv(
        "grouped",
        4,
        2,
        (2, 2, 1),
        groups=2,
        stride=[2, 1, 2],
        dilation=[2, 1, 1],
        padding=[1, 0, 0],
    ),
    conv("within planes", 2, 3, (1, 3, 3), padding=[0, 1, 1]),
    conv("across planes", 2, 4, (3, 1, 1), padding=[1, 0, 0], stride=[2, 1, 1], groups=2),
    transposed("ignores a default bias", 2, 3, (2, 2, 3), stride=2, padding=[0, 1, 1]),
    transposed(
        "grouped", 4, 2, (3, 2, 1), groups=2, dilation=[2, 1, 1], padding=[1, 0, 0], bias_attr=True
    ),
    pool("max", pool_size=[3, 2, 2], pool_stride=[2, 2, 1], pool_padding=[1, 0, 1]),
    pool("ties", TIES, pool_size=2, smooth=False),
    pool("mean", pool_size=2, pool_type="avg", pool_stride=2, pool_padding=1),
    pool(
        "inclusive", pool_size=3, pool_type="avg", pool_padding=[1, 0, 1, 1, 0, 1], exclusive=False
    ),
    pool("ceil", pool_size=2, pool_type="avg", pool_stride=2, ceil_mode=True),
    pool("same", LAST, pool_size=3, pool_stride=2, pool_padding="SAME", data_format="NDHWC"),
    pool("global mean", pool_type="avg", global_pooling=True),
    pool("global max", TIES, global_pooling=True, smooth=False),
    function("adaptive_pool3d", VOLUME, case="mean", pool_size=[3, 2, 2], pool_type="avg"),
    function("adaptive_pool3d", VOLUME, case="max", pool_size=2),
    function(
        "adaptive_pool3d", TIES, case="index", pool_size=[3, 2, 2], require_index=True, smooth=False
    ),
    function(
        "adaptive_pool2d", real(N, 2, 5, 7), case="index", pool_size=[2, 3], require_index=True
    ),
    indexed(
        "max_pool2d_with_index", real(N, 2, 5, 4), ksize=[3, 2], strides=[2, 1], paddings=[1, 0]
    ),
    indexed(
        "max_pool3d_with_index", VOLUME, ksize=[2, 3, 2], strides=[2, 2, 1], paddings=[1, 1, 0]
    ),
    resize("corners", out_shape=[3, 6, 4]),
    resize("centres", out_shape=[7, 1, 5], align_corners=False, align_mode=0),
    resize("scaled", LAST, scale=1.3, align_corners=False, data_format="NDHWC"),
]
