"""Making, rearranging, reading and writing elements."""

from .record import N, Sample, between, exactly, function, real, whole

CUBE = real(N, 4, 5)
FIXED = real(N, 3, constant=True)
REPEATS = exactly([3, 1, 3, 0, 3], "int64")

SAMPLES = [
    function("reverse", CUBE, axis=1),
    function("reverse", whole(0, 9, N, 2, 3), case="two axes", axis=[0, -1]),
    function("flip", CUBE, dims=[0, -1]),
    function("flip", whole(0, 2, N, 4, dtype="bool"), case="booleans", dims=[1]),
    function("roll", CUBE, shifts=2, dims=1),
    function("roll", CUBE, case="two axes", shifts=[1, -7], dims=[0, -1]),
    function("roll", CUBE, case="flat", shifts=-3),
    function("tril", CUBE),
    function("tril", whole(1, 9, N, 4), case="diagonal", diagonal=-1),
    function("triu", CUBE, diagonal=2),
    function("crop", CUBE, shape=[-1, 2, 3], offsets=[0, 1, 2]),
    function("crop", CUBE, real(N, 3, 2, constant=True), case="like"),
    function("crop_tensor", CUBE, shape=[2, -1, 3], offsets=[1, 1, 0]),
    function("crop_tensor", whole(0, 9, N, 4), case="corner", shape=[-1, 2]),
    function("pad_constant_like", real(N, 4, 5, constant=True), real(2, 4, 2), pad_value=1.5),
    Sample("meshgrid", lambda F, *xs: F.layers.meshgrid(list(xs)), real(N), real(2), real(4)),
    function("index_select", CUBE, REPEATS, dim=1),
    function("index_select", CUBE, exactly([2, 0], "int32"), case="rows"),
    function("index_select", whole(0, 9, N, 4), REPEATS, case="last axis", dim=-1),
    function("index_sample", real(N, 4), whole(0, 4, N, 6)),
    Sample(
        "multiplex",
        lambda F, x, y, z, index: F.layers.multiplex([x, y, z], index),
        *(real(N, 2, 2) for _ in range(3)),
        whole(0, 3, N, 1, dtype="int32"),
    ),
    # Paddle sends gradients to the rows and the updates that were overwritten.
    function("scatter", real(5, 2, constant=True), exactly([4, 0], "int32"), real(2, 2)),
    function("scatter", real(6, 2, 2), REPEATS, real(5, 2, 2), case="last", smooth=False),
    function("scatter", real(6), REPEATS, real(5), case="sum", overwrite=False, smooth=False),
    function("scatter", whole(0, 9, 4), REPEATS, whole(10, 99, 5), case="integers"),
    function("scatter_nd_add", real(3, 2, 4), whole(0, 2, N, 3, 2), real(N, 3, 4)),
    function(
        "scatter_nd_add", real(3, 2), whole(0, 2, N, 2, dtype="int32"), real(N), case="points"
    ),
    function("scatter_nd", whole(0, 4, N, 1), real(N, 2), shape=[4, 2]),
    function("gather_nd", real(4, 2), whole(0, 4, N, 2, 1), case="one coordinate"),
    function("where", whole(0, 2, N, 2, 3, dtype="bool"), case="true"),
    function("nonzero", whole(-1, 2, N, 4, dtype="float32", constant=True)),
    function("nonzero", whole(0, 2, N, 4), case="columns", as_tuple=True),
    function("unique", whole(0, 5, 12)),
    function("unique_with_counts", whole(-2, 3, 12, dtype="float32", constant=True), dtype="int64"),
    function("size", FIXED),
    function("full_like", FIXED, fill_value=2.5),
    function("full_like", FIXED, case="dtype", fill_value=-3.0, dtype="int32"),
    function("diag", real(N), smooth=False),
    function("diag", whole(1, 9, 4), case="integers"),
    function("diag_embed", real(N, 2), smooth=False),
    function("diag_embed", real(N, 2), case="axes", offset=-2, dim1=2, dim2=0, smooth=False),
    Sample(
        "eye",
        lambda F, x: [
            x + F.layers.eye(1, 3),
            F.layers.eye(3, dtype="int32"),
            F.layers.eye(3, 2, [2, 1], "float64"),
        ],
        FIXED,
    ),
    Sample(
        "linspace, arange and full",
        lambda F, x: [
            x + F.layers.linspace(-1, 2.5, 3, "float32"),
            F.layers.linspace(2, 0, 6, "float64"),
            F.layers.arange(1, 4),
            F.layers.arange(9, -2, -3, "int64"),
            F.layers.full([2, 1], 1.5),
            F.layers.full([2], 3, dtype="int32", device="cpu"),
        ],
        FIXED,
    ),
    function("shard_index", whole(0, 20, N, 6, 1), index_num=20, nshards=3, shard_id=1),
    function(
        "shard_index",
        whole(0, 8, N, 4, 1, dtype="int32"),
        case="ignore_value",
        index_num=8,
        nshards=2,
        shard_id=0,
        ignore_value=99,
    ),
    function("hash", whole(0, 1000, N, 1, dtype="int32"), hash_size=1000),
    function("hash", whole(-9, 9, N, 19, dtype="int32"), case="long", hash_size=99991, num_hash=3),
    function("hash", whole(0, 2**31, N, 5), case="int64", hash_size=2**31 - 1, num_hash=2),
    *(
        function(
            "continuous_value_model",
            between(0, 9, N, 5),
            between(0, 9, N, 2, constant=True),
            case=str(used),
            use_cvm=used,
            smooth=False,
        )
        for used in (True, False)
    ),
    *(
        function(
            "similarity_focus",
            real(N, 3, 4, 5, constant=True),
            case="axis " + str(axis),
            axis=axis,
            indexes=indexes,
        )
        for axis, indexes in ((1, [0]), (2, [3, 1]), (3, [4]))
    ),
    Sample(
        "fluid.one_hot lenient",
        lambda F, x: F.one_hot(x, 3, allow_out_of_range=True),
        whole(0, 5, N, 2, dtype="int32"),
    ),
]

UNSAMPLED = dict.fromkeys(
    (
        *("randint", "randperm", "sampling_id", "random_crop"),
        *("uniform_random_batch_size_like", "gaussian_random_batch_size_like"),
    ),
    "the scenarios in draws.py compare their statistics with Paddle's",
)
