from .record import N, Sample, between, exactly, function, real, whole

ANY = real(N, 5, scale=2)
POSITIVE = between(0.5, 2, N, 5)
KINKS = exactly([-6, -3, -2.5, -0.5, 0, 0.5, 1.5, 2.5, 3, 6])
TIES = whole(0, 3, N, 5, dtype="float32")
INTEGERS = exactly([7, -7, 6, 0, 1], "int64")
DIVISORS = exactly([2, 2, -4, 3, 1], "int64")
FLAGS = whole(0, 2, N, 5, dtype="bool")

SAMPLES = []

for name in ("add", "sub", "mul", "div", "max", "min"):
    full = "elementwise_" + name
    SAMPLES += [
        function(full, ANY, POSITIVE),
        function(full, real(N, 4, 2), between(0.5, 2, 4), case="axis", axis=1),
        function(full, INTEGERS, DIVISORS, case="integers"),
    ]

SAMPLES += [
    function("elementwise_add", real(N, 4, 2), real(2), case="last axis", act="tanh"),
    function("elementwise_add", real(N, 4, 2), real(4, 1), case="trailing one", axis=1),
    function("elementwise_mul", real(N, 4, 2, 2), real(N, 4), case="leading axes", axis=0),
    function("elementwise_sub", real(N), real(N, 4), case="lower rank first", axis=0),
    function("elementwise_mul", real(N, 1, 2), real(1, 4, 2), case="both broadcast"),
    function("elementwise_div", ANY, between(1, 2, 1), case="one element"),
    function("elementwise_max", TIES, TIES, case="ties", smooth=False),
    function("elementwise_min", TIES, TIES, case="ties", smooth=False),
    function("elementwise_pow", POSITIVE, real(N, 5)),
    function("elementwise_mod", ANY, POSITIVE, smooth=False),
    function("elementwise_mod", INTEGERS, DIVISORS, case="integers"),
    function("elementwise_floordiv", INTEGERS, DIVISORS),
    function("logical_not", FLAGS),
    function("clip", ANY, min=-1.0, max=0.5),
    function("clip", KINKS, case="kinks", min=-3.0, max=0.5, smooth=False),
    function("pow", POSITIVE, factor=1.7),
    function("pow", ANY, case="square", factor=2.0),
    function("scale", ANY, scale=1.5, bias=-2.0),
    function("scale", ANY, case="bias first", scale=1.5, bias=2.0, bias_after_scale=False),
    function("relu6", ANY, case="threshold", threshold=1.0),
    function("leaky_relu", ANY, case="alpha", alpha=0.3),
    function("elu", ANY, case="alpha", alpha=0.7),
    function("gelu", ANY, case="approximate", approximate=True),
    function("hard_sigmoid", ANY, case="slope", slope=0.4, offset=0.3),
    function(
        "hard_swish",
        ANY,
        case="threshold",
        threshold=3.0,
        scale=2.0,
        offset=1.0,
        paddle_gradient=False,
    ),
    function("softplus", exactly([-100, -20, 0, 20, 100]), case="extremes"),
    function("sigmoid", exactly([-100, -20, 0, 20, 100]), case="extremes"),
    function("cast", ANY, dtype="float64"),
    function("cast", ANY, case="to integers", dtype="int32", paddle_gradient=False),
    function("cast", INTEGERS, case="to bool", dtype="bool"),
    function("cast", FLAGS, case="from bool", dtype="float32"),
    function("assign", ANY),
    Sample("sum", lambda F, x, y: F.layers.sum([x, y, x]), ANY, ANY),
    Sample("sums of one", lambda F, x: F.layers.sums([x]), ANY),
    Sample("operators", lambda F, x, y: [x + y, x - y, x * y, x / y, y**x, -x], ANY, POSITIVE),
    Sample(
        "operators with numbers",
        lambda F, x: [x + 2, 2 + x, x - 2, 2 - x, x * 1.5, 3 * x, x / 4, 4 / x, x**3, 2**x],
        POSITIVE,
    ),
    Sample(
        "operators on integers", lambda F, x: [x + 2, x * 3, x / 2, x // 2, x % 3, x**2], INTEGERS
    ),
    Sample("comparison with numbers", lambda F, x: [x > 1, x >= 1, x == 1, x != 1, x < 1], TIES),
]

SAMPLES += [
    function(name, ANY)
    for name in (
        *("abs", "cos", "sin", "exp", "erf", "square", "tanh", "sigmoid", "logsigmoid", "softplus"),
        *("softsign", "relu", "relu6", "leaky_relu", "elu", "gelu", "swish", "hard_sigmoid"),
        *("hard_swish", "sign", "floor", "ceil", "round"),
    )
]
SAMPLES += [function(name, POSITIVE) for name in ("log", "sqrt", "rsqrt", "reciprocal")]
SAMPLES += [
    function(name, KINKS, case="kinks", smooth=False)
    for name in ("abs", "relu", "relu6", "leaky_relu", "elu", "hard_swish", "hard_sigmoid")
]
SAMPLES += [
    function(name, TIES, TIES, paddle_gradient=False)
    for name in ("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal")
]
SAMPLES += [function(name, FLAGS, FLAGS) for name in ("logical_and", "logical_or", "logical_xor")]
