from .record import N, Sample, between, distribution, exactly, function, real, whole

LABELS = whole(0, 5, N, 1)
SOFT = distribution(N, 5, constant=True)
LOGITS = real(N, 5, scale=3)

SAMPLES = [
    function("cross_entropy", distribution(N, 5), LABELS),
    function("cross_entropy", distribution(N, 2, 5), whole(0, 5, N, 2), case="flat labels"),
    function("cross_entropy", distribution(N, 5), SOFT, case="soft", soft_label=True),
    function(
        "cross_entropy", distribution(3, 5), exactly([[1], [-100], [4]], "int64"), case="ignored"
    ),
    function("softmax_with_cross_entropy", LOGITS, LABELS),
    function("softmax_with_cross_entropy", LOGITS, SOFT, case="soft", soft_label=True),
    function(
        "softmax_with_cross_entropy", real(N, 5, 2), whole(0, 5, N, 1, 2), case="axis", axis=1
    ),
    function(
        "softmax_with_cross_entropy",
        LOGITS,
        LABELS,
        case="with softmax",
        return_softmax=True,
        paddle_gradient=False,
    ),
    function(
        "softmax_with_cross_entropy",
        real(3, 5),
        exactly([[1], [2], [4]], "int64"),
        case="ignored",
        ignore_index=2,
        paddle_gradient=False,
    ),
    function("sigmoid_cross_entropy_with_logits", LOGITS, between(0, 1, N, 5, constant=True)),
    function(
        "sigmoid_cross_entropy_with_logits",
        exactly([0, 30, -30, 1]),
        exactly([1, 0, 1, -100], constant=True),
        case="normalised",
        normalize=True,
    ),
    function("square_error_cost", LOGITS, LOGITS),
    function("mse_loss", LOGITS, LOGITS),
    Sample(
        "no gradient to a soft label",
        lambda F, x, label: F.layers.softmax_with_cross_entropy(x, label, soft_label=True),
        LOGITS,
        distribution(N, 5),
        smooth=False,
    ),
]
