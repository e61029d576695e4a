from .record import N, Sample, between, exactly, function, real, whole

CUBE = real(N, 4, 5)
SAMPLES = []

for name in ("reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod"):
    values = between(0.7, 1.3, N, 4, 5) if name == "reduce_prod" else CUBE
    SAMPLES += [
        function(name, values),
        function(name, values, case="last axis", dim=-1),
        function(name, values, case="two axes kept", dim=[0, 2], keep_dim=True),
    ]

SAMPLES += [
    function("reduce_sum", CUBE, case="all kept", keep_dim=True, paddle_gradient=False),
    function("reduce_sum", whole(-9, 9, N, 4, dtype="int32"), case="integers", dim=1),
    function("reduce_mean", whole(0, 9, N, 4), case="integers", dim=1),
    function("reduce_max", exactly([[1, 2, 2], [3, 3, 3]]), case="ties", dim=1, smooth=False),
    function("reduce_all", whole(0, 4, N, 4, dtype="bool"), dim=1),
    function("reduce_any", whole(0, 2, N, 2, dtype="bool"), dim=1, keep_dim=True),
    function("mean", CUBE),
    function("argmax", CUBE, paddle_gradient=False),
    function("argmax", whole(0, 3, N, 6), case="ties", axis=-1),
    function("argmax", real(5), case="vector", paddle_gradient=False),
    function("argmin", CUBE, axis=1, paddle_gradient=False),
    function("argsort", CUBE),
    function("argsort", CUBE, case="descending", axis=1, descending=True),
    function("topk", CUBE, k=3, smooth=False),
    function("topk", CUBE, case="one", k=1, smooth=False),
    function("accuracy", real(8, 4, constant=True), whole(0, 4, 8, 1)),
    function("accuracy", real(8, 4, constant=True), whole(0, 4, 8, 1), case="top two", k=2),
    function("softmax", CUBE),
    function("softmax", CUBE, case="axis", axis=1),
    function("log_softmax", CUBE),
    Sample(
        "softmax far apart",
        lambda F, x: F.layers.log(F.layers.softmax(x)),
        exactly([[1000, 0, 990]]),
        smooth=False,
    ),
    function("matmul", real(N, 4), real(4, 5)),
    function("matmul", real(N, 2, 4), real(4, 5), case="batch by matrix", alpha=0.5),
    function("matmul", real(2, 4), real(N, 4, 5), case="matrix by batch"),
    function("matmul", real(N, 2, 3, 4), real(N, 2, 5, 4), case="heads", transpose_y=True),
    function("matmul", real(4, N), real(5, 4), case="both", transpose_x=True, transpose_y=True),
    function("matmul", real(4), real(4), case="vectors"),
    function("matmul", real(N, 4), real(4), case="matrix by vector"),
    function("matmul", real(4), real(N, 4, 2), case="vector by batch"),
    function("mul", CUBE, real(20, 2)),
    function("mul", CUBE, real(5, 2, 3), case="columns", x_num_col_dims=2),
]
