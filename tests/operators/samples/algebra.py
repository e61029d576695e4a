"""Rarer activations, products, norms, and tests of whole tensors."""

from .record import N, Sample, between, exactly, function, real, whole

INF, NAN = float("inf"), float("nan")
ANY = real(N, 5, scale=2)
KINKS = exactly([-2, -1, -0.5, 0, 0.5, 1, 2, 24, 30])
COUNTS = whole(-5, 6, N, 3)

SAMPLES = [
    *(function(name, between(-0.9, 0.9, N, 5)) for name in ("asin", "acos", "log1p")),
    *(
        function(name, ANY)
        for name in (
            *("atan", "tanh_shrink", "softshrink", "hard_shrink", "thresholded_relu", "selu"),
            *("stanh", "brelu", "soft_relu", "logsumexp", "t"),
        )
    ),
    *(
        function(name, KINKS, case="kinks", smooth=False)
        for name in ("softshrink", "hard_shrink", "thresholded_relu", "selu", "brelu")
    ),
    function("log1p", exactly([1e-3, -2e-2]), case="small"),
    function("softshrink", ANY, case="alpha", alpha=1.25),
    function("hard_shrink", ANY, case="threshold", threshold=1.5),
    function("thresholded_relu", ANY, case="threshold", threshold=-0.5),
    function("selu", ANY, case="constants", scale=1.5, alpha=0.7),
    function("stanh", ANY, case="scales", scale_a=0.3, scale_b=2.0),
    function("brelu", ANY, case="bounds", t_min=-1.0, t_max=0.5),
    function("soft_relu", ANY, case="threshold", threshold=1.5, paddle_gradient=False),
    function("clamp", ANY, min=-1.0, max=0.5),
    function("clamp", ANY, case="below", min=-0.5),
    function("clamp", between(0.1, 3, N, 5), case="above", max=1.5),
    function(
        "clamp", ANY, *(exactly([bound], constant=True) for bound in (-1, 0.5)), case="tensors"
    ),
    function("logsumexp", real(N, 4, 2), case="axis", dim=-2),
    function("logsumexp", real(N, 4, 2), case="kept axes", dim=[0, 2], keepdim=True),
    function("addmm", real(N, 2), real(N, 4), real(4, 2)),
    function("addmm", real(1, 2), real(N, 4), real(4, 2), case="row", alpha=0.5, beta=-2.0),
    function("addcmul", ANY, ANY, real(5), value=0.5),
    function("addcmul", COUNTS, COUNTS, COUNTS, case="integers", value=3),
    function("bmm", real(N, 2, 4), real(N, 4, 3)),
    function("dot", ANY, ANY),
    function("dot", real(4), real(4), case="vectors"),
    function("dot", COUNTS, COUNTS, case="integers"),
    function("cross", real(2, 3, N), real(2, 3, N)),
    function("cross", real(N, 3), real(N, 3), case="axis", dim=-1),
    function("cross", COUNTS, COUNTS, case="integers", dim=1),
    function("kron", real(N, 2), real(2, 3)),
    function("kron", real(2), real(N, 1, 3), case="ranks"),
    function("trace", real(N, 4)),
    function("trace", real(4, N, 5), case="axes", offset=-1, dim1=2, dim2=0),
    function("trace", COUNTS, case="integers", offset=1),
    function("dist", ANY, ANY),
    *(
        function("dist", real(N, 1, 4), real(2, 1), case="p=" + str(p), p=p)
        for p in (0, 1, 3.5, INF, -INF)
    ),
    function("cos_sim", real(N, 2, 3), real(N, 2, 3)),
    function("cos_sim", ANY, real(1, 5), case="one row"),
    function("cos_sim", exactly([[0, 0], [1e-4, 0]]), real(2, 2), case="tiny", smooth=False),
    function("l2_normalize", real(N, 4, 2), axis=1),
    function("l2_normalize", ANY, case="epsilon", axis=-1, epsilon=0.5),
    function("l2_normalize", real(4), case="vector", axis=1),
    function("clip_by_norm", ANY, max_norm=1.5, smooth=False),
    function("clip_by_norm", ANY, case="within", max_norm=100.0, smooth=False),
    function("maxout", real(N, 6, 2, 2), groups=3),
    function("maxout", real(N, 2, 2, 4), case="channels last", groups=2, axis=-1),
    function(
        "maxout", whole(0, 2, N, 4, 1, 2, dtype="float32"), case="ties", groups=4, smooth=False
    ),
    function("elementwise_equal", whole(0, 2, N, 4), whole(0, 2, 4)),
    function("is_empty", real(N, 2, constant=True)),
    Sample(
        "increment",
        lambda F, x, n: [
            F.layers.increment(F.layers.reduce_sum(x), 2.5, in_place=False),
            F.layers.increment(F.layers.reduce_sum(n)),
        ],
        ANY,
        COUNTS,
        smooth=False,
    ),
    Sample(
        "allclose",
        lambda F, x, odd: [
            F.layers.allclose(x, x + 1e-7, atol=1e-6),
            F.layers.allclose(x, x * 1.01),
            F.layers.allclose(x, x * 1.01, rtol=0.02),
            F.layers.allclose(odd, odd),
            F.layers.allclose(odd, odd, equal_nan=True),
        ],
        real(N, 2, constant=True),
        exactly([1, NAN], constant=True),
    ),
    Sample(
        "has_inf, has_nan and isfinite",
        lambda F, *xs: [
            test(x) for test in (F.layers.has_inf, F.layers.has_nan, F.layers.isfinite) for x in xs
        ],
        real(N, 2, constant=True),
        exactly([[1, -INF]], constant=True),
        exactly([NAN, 1], constant=True),
    ),
]
