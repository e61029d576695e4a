from .record import N, Sample, between, distribution, exactly, function, real, whole

LABELS = whole(0, 5, N, 1)
SOFT = distribution(N, 5, constant=True)
LOGITS = real(N, 5, scale=3)
CLASS_WEIGHTS = between(0.5, 2, 5, constant=True)
TAUGHT = exactly([[-2], [-1], [0.3], [1.6], [1]], constant=True)


def layer(name, reduction, *inputs, case="", **options):
    """A third input is the layer's weight."""

    def call(F, x, label, *weight):
        return getattr(F.dygraph, name)(*weight, reduction=reduction, **options)(x, label)

    return Sample(" ".join([name, reduction, case]).strip(), call, *inputs)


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
        smooth=False,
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
    function("label_smooth", distribution(N, 2, 5), epsilon=0.2),
    function("label_smooth", distribution(N, 5), distribution(1, 5, constant=True), case="prior"),
    function("smooth_l1", LOGITS, LOGITS),
    function(
        "smooth_l1",
        *[real(N, 2, 3)] * 2,
        *[between(0, 2, N, 2, 3, constant=True)] * 2,
        case="weighted",
        sigma=1.5,
    ),
    function("huber_loss", real(N, 4), real(N, 4), delta=0.8),
    function("log_loss", between(0, 1, N, 1), between(0, 1, N, 1, constant=True), epsilon=0.01),
    function("dice_loss", distribution(N, 4, 3), whole(0, 3, N, 4, 1), epsilon=0.1),
    *(
        function(
            "kldiv_loss", LOGITS, between(-0.3, 1, N, 5, constant=True), case=how, reduction=how
        )
        for how in ("mean", "batchmean", "sum", "none")
    ),
    function("bpr_loss", LOGITS, LABELS),
    function("rank_loss", between(0, 1, N, 1, constant=True), real(N, 1), real(N, 1)),
    function("margin_rank_loss", real(N, 1, constant=True), real(N, 1), real(N, 1), margin=0.3),
    function("teacher_student_sigmoid_loss", real(5, 1), TAUGHT),
    function(
        "teacher_student_sigmoid_loss",
        exactly([[-3], [0.5], [2], [-1], [0]]),
        TAUGHT,
        case="bounded",
        smooth=False,
        soft_max_up_bound=1.0,
        soft_max_lower_bound=-2.0,
    ),
    function("npair_loss", real(N, 4), real(N, 4), whole(0, 2, N), l2_reg=0.1),
    *(
        sample
        for how in ("mean", "sum", "none")
        for sample in (
            layer("MSELoss", how, LOGITS, LOGITS),
            layer("L1Loss", how, LOGITS, LOGITS),
            layer("BCELoss", how, distribution(N, 5), SOFT, between(0, 2, 5)),
            layer("NLLLoss", how, LOGITS, whole(0, 5, N), CLASS_WEIGHTS, ignore_index=2),
        )
    ),
    layer("NLLLoss", "mean", real(N, 5, 2, 3), whole(0, 5, N, 2, 3), case="images", ignore_index=1),
    layer("NLLLoss", "none", real(2, 5, 4), whole(0, 5, 2, 4), CLASS_WEIGHTS, case="sequences"),
    layer("NLLLoss", "mean", real(2, 5), exactly([-100, -100], "int64"), case="all ignored"),
    Sample(
        "BCELoss at 0 and 1",
        lambda F, x, label: F.dygraph.BCELoss(reduction="none")(x, label),
        exactly([0, 1, 0, 1]),
        exactly([1, 0, 0, 1], constant=True),
        smooth=False,
    ),
]
