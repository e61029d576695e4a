from .record import N, Sample, between, exactly, function, operator, real, whole

UNSAMPLED = ["auc", "center_loss"]  # they change their inputs: scenarios/sequence_layers.py

LENGTHS = whole(1, 6, N)
EMISSIONS, TRANSITIONS = real(N, 5, 4), real(6, 4)
CRF_EXTRAS = ("Alpha", "EmissionExps", "TransitionExps")
GRU = real(N, 12), real(N, 4), real(4, 12), real(1, 12)


def crf(outputs, unused=()):
    def call(F, emission, transition, label, length):
        slots = {"Emission": emission, "Transition": transition, "Label": label, "Length": length}
        return operator(F, "linear_chain_crf", slots, outputs, unused)

    return call


def viterbi(F, emission, transition, length, *label):
    slots = {"Emission": emission, "Transition": transition, "Length": length}
    return operator(F, "crf_decoding", dict(slots, **dict(zip(["Label"], label))), ["ViterbiPath"])


def ctc(**options):
    def call(F, logits, label, times, sizes):
        logits = F.layers.transpose(logits, [1, 0, 2])
        return F.layers.warpctc(logits, label, input_length=times, label_length=sizes, **options)

    return call


def gru(outputs, unused=(), **attrs):
    def call(F, *inputs):
        slots = dict(zip(["Input", "HiddenPrev", "Weight", "Bias"], inputs))
        return operator(F, "gru_unit", slots, outputs, unused, **attrs)

    return call


def chunks(scheme, tags, excluded=None):
    tokens = whole(0, 2 * tags + 1, N, 60)
    return Sample(
        "chunk_eval " + scheme + (" excluding" if excluded else ""),
        lambda F, x, y, same, length: F.layers.chunk_eval(
            x, x + (y - x) * F.layers.cast(same < 0.2, "int64"), scheme, 2, excluded, length
        ),
        tokens,
        tokens,
        between(0, 1, N, 60, constant=True),
        whole(30, 61, N),
    )


def noise_contrast(sampler, *more):
    def call(F, *inputs):
        names = "Input Label Weight Bias SampleWeight CustomDistProbs CustomDistAlias"
        slots = dict(zip([*names.split(), "CustomDistAliasProbs"], inputs))
        attrs = {"num_total_classes": 6, "num_neg_samples": 3, "custom_neg_classes": [5, 0, 2]}
        unused = ["SampleLogits", "SampleLabels"]
        return operator(F, "nce", slots, ["Cost"], unused, sampler=sampler, **attrs)

    return Sample("nce " + str(sampler), call, real(N, 4), whole(0, 6, N, 2), real(6, 4), *more)


def tree(classes):
    def call(F, *inputs):
        slots = dict(zip(["X", "W", "Label", "Bias", "PathTable", "PathCode"], inputs))
        unused = ["PreOut", "W_Out"]
        return operator(F, "hierarchical_sigmoid", slots, unused=unused, num_classes=classes)

    return call


def sampled(remove):
    return Sample(
        "sampled_softmax_with_cross_entropy" + ("" if remove else " with hits"),
        lambda F, x, index, chances: F.layers.sampled_softmax_with_cross_entropy(
            x, index[:, :1], 4, 1, remove, True, index * 1, chances * 1
        ),
        real(N, 4),
        whole(0, 4, N, 5),
        between(0.1, 0.9, N, 5, constant=True),
    )


PER_SAMPLE = between(0.5, 2, N, 1, constant=True)

SAMPLES = [
    function("sequence_mask", whole(0, 7, N, 2), maxlen=5, dtype="float32"),
    function("sequence_mask", exactly([2, 0, 4], "int32"), case="longest"),
    function("sequence_mask", LENGTHS, exactly([6], "int32"), case="tensor", dtype="bool"),
    function("gather_tree", whole(0, 99, 7, 2, 3), whole(0, 3, 7, 2, 3)),
    function("add_position_encoding", real(N, 4, 6), alpha=0.5, beta=2.0),
    function("add_position_encoding", real(N, 4, 2), case="narrow", alpha=1.0, beta=100.0),
    Sample(
        "row_conv",
        lambda F, x, weights: operator(F, "row_conv", {"X": x, "Filter": weights}),
        real(N, 5, 2),
        real(3, 2),
    ),
    Sample(
        "linear_chain_crf",
        crf(["LogLikelihood"], CRF_EXTRAS),
        EMISSIONS,
        TRANSITIONS,
        whole(0, 4, N, 5, 1),
        LENGTHS,
    ),
    Sample(
        "linear_chain_crf with short sequences",
        crf(["LogLikelihood", *CRF_EXTRAS]),
        real(3, 3, 4, constant=True),
        real(6, 4, constant=True),
        exactly([[1, -1, -1], [0, 0, 0], [3, 2, 9]], "int64"),
        exactly([[1], [0], [2]], "int64"),
    ),
    Sample(
        "crf_decoding", viterbi, real(N, 5, 4, constant=True), real(6, 4, constant=True), LENGTHS
    ),
    Sample(
        "crf_decoding with a label",
        viterbi,
        real(N, 5, 2, constant=True),
        real(4, 2, constant=True),
        LENGTHS,
        whole(0, 2, N, 5),
    ),
    Sample(
        "warpctc",
        ctc(),
        real(N, 8, 3),
        whole(1, 3, N, 3, dtype="int32"),
        whole(5, 9, N),
        whole(1, 4, N),
    ),
    Sample(
        "warpctc by times, with an empty and an impossible label",
        ctc(blank=2, norm_by_times=True),
        real(3, 4, 3),
        exactly([[0, 1], [1, 1], [0, -1]], "int32"),
        exactly([3, 2, 4], "int64"),
        exactly([2, 2, 0], "int64"),
        smooth=False,
    ),
    Sample(
        "ctc_greedy_decoder",
        lambda F, x, length: F.layers.ctc_greedy_decoder(x, 1, length, padding_value=-1),
        real(N, 9, 3, constant=True),
        whole(4, 10, N, 1),
    ),
    *(
        Sample(
            "edit_distance " + str(normalized),
            lambda F, x, y, m, n, normalized=normalized: F.layers.edit_distance(
                x, y, normalized, None, m, n
            ),
            whole(0, 3, N, 9),
            whole(0, 3, N, 7),
            whole(0, 10, N),
            whole(3, 8, N),
        )
        for normalized in (True, False)
    ),
    chunks("IOB", 2),
    chunks("IOB", 2, [1]),
    chunks("IOE", 2),
    chunks("IOBES", 4),
    chunks("plain", 1),
    function("mean_iou", whole(0, 4, N, 9), whole(0, 4, N, 9), num_classes=5),
    Sample("gru_unit", gru(["Hidden"], ["Gate", "ResetHiddenPrev"]), *GRU),
    Sample(
        "gru_unit in origin mode",
        gru(["Gate", "ResetHiddenPrev", "Hidden"], origin_mode=True, activation=3),
        *GRU[:3],
        paddle_gradient=False,
    ),
    Sample(
        "lstm_unit",
        lambda F, x, c: operator(F, "lstm_unit", {"X": x, "C_prev": c}, "CH", forget_bias=0.5),
        real(N, 12),
        real(N, 3),
    ),
    noise_contrast(0),
    noise_contrast(1, real(6, 1), PER_SAMPLE),
    noise_contrast(
        2,
        real(6, 1),
        PER_SAMPLE,
        between(0.1, 0.3, 6, constant=True),
        whole(0, 6, 6, dtype="int32"),
        between(0, 1, 6, constant=True),
    ),
    Sample("hsigmoid", tree(6), real(N, 4), real(5, 4), whole(0, 6, N, 1), real(5, 1)),
    Sample("hsigmoid of 8", tree(8), real(N, 4), real(7, 4), whole(0, 8, N, 1)),
    Sample(
        "hsigmoid in a custom tree",
        tree(4),
        real(2, 3),
        real(4, 3),
        whole(0, 4, 2, 1),
        real(4, 1),
        exactly([[0, 2, -1], [0, 1, 3]], "int64"),
        exactly([[1, 0, -1], [0, 1, 1]], "int64"),
    ),
    sampled(True),
    sampled(False),
]
