from .record import N, Sample, exactly, function, real, whole

CUBE = real(N, 4, 6)

SAMPLES = [
    function("reshape", CUBE, shape=[0, -1, 3]),
    function("reshape", CUBE, case="act", shape=[-1, 8], act="relu"),
    function("flatten", CUBE),
    function("flatten", CUBE, case="axis", axis=2),
    function("flatten", CUBE, case="row", axis=0),
    function("squeeze", real(N, 1, 4, 1), axes=[-1]),
    function("squeeze", real(N, 1, 4, 1), case="all", axes=[]),
    function("unsqueeze", CUBE, axes=[3, 1, -1]),
    function("transpose", CUBE, perm=[2, 0, 1]),
    function("expand", real(N, 1, 2), expand_times=[1, 3, 2]),
    function("pad", real(N, 4), paddings=[0, 1, 2, 0]),
    function("pad", real(N, 4), case="value", paddings=[1, 0, 1, 2], pad_value=-1.5),
    function("split", CUBE, num_or_sections=3),
    function("split", CUBE, case="sections", num_or_sections=[1, -1, 1], dim=1),
    function("unstack", CUBE, axis=1),
    function("slice", CUBE, axes=[1, 2], starts=[1, -4], ends=[100, -1]),
    function("strided_slice", CUBE, axes=[1, 2], starts=[3, 0], ends=[0, 6], strides=[-2, 2]),
    function(
        "strided_slice", CUBE, case="to the start", axes=[2], starts=[4], ends=[-1], strides=[-1]
    ),
    function("gather", real(5, 2, 3), exactly([4, 0, 2], "int32")),
    function("gather", real(5, 4), whole(0, 2, N, 1), case="repeats", overwrite=False),
    function("one_hot", whole(0, 5, N, 2, 1), depth=5),
    function(
        "one_hot", exactly([[1], [7]], "int64"), case="lenient", depth=3, allow_out_of_range=True
    ),
    function("zeros_like", real(N, 2, constant=True)),
    function("ones_like", whole(0, 3, N, 2)),
    function(
        "fill_constant_batch_size_like",
        real(N, 2, constant=True),
        shape=[2, 1, 4],
        dtype="int32",
        value=7,
        output_dim_idx=1,
    ),
    Sample("fluid.one_hot", lambda F, x: F.one_hot(x, 4), whole(0, 4, N, 1)),
    Sample("concat", lambda F, x, y: F.layers.concat([x, y, x], axis=1), CUBE, real(N, 1, 6)),
    Sample("concat batches", lambda F, x, y: F.layers.concat([x, y]), CUBE, CUBE),
    Sample("stack", lambda F, x, y: F.layers.stack([x, y], axis=-1), CUBE, CUBE),
    Sample("index", lambda F, x: [x[1], x[:, -1], x[0, 1, 2], x[:, 1:3, 2], x[:, -9:9]], CUBE),
    Sample("index by steps", lambda F, x: [x[:, ::2], x[:, :, ::-1], x[:, 1, 1::3]], CUBE),
    Sample(
        "reshape after transpose",
        lambda F, x: F.layers.reshape(F.layers.transpose(x, [0, 2, 1]), [0, 3, 8]),
        CUBE,
    ),
    Sample(
        "constants",
        lambda F, x: [
            x * F.layers.fill_constant([4, 6], "float32", 2.5),
            x + F.layers.ones([6], "float32") - F.layers.zeros([1], "float32"),
            F.layers.fill_constant([2], "int64", 2**40 + 1),
        ],
        real(N, 4, 6, constant=True),
    ),
]
