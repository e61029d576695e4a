"""Static graphs over sequences with a LoD: values, LoDs, gradients, and names.

A case is a function of `fluid.layers` and of its inputs, which `_lod.py` describes.
"""

import sys
from functools import partial

import numpy as np

from tests.paddle.scenarios._lod import results
from tests.paddle.scenarios._static import static

#: By name, each case's function and inputs, and how many outputs have gradients.
CASES = {}


def _normal(seed, *shape):
    return np.random.RandomState(seed).standard_normal(shape).astype("float32")


def _rows(seed, lengths, *width):
    return _normal(seed, sum(lengths), *width), lengths


def _tokens(seed, lengths, classes, low=0, dtype="int64"):
    values = np.random.RandomState(seed).randint(low, classes, (sum(lengths), 1))
    return values.astype(dtype), lengths


def _column(*values):
    return np.array(values, "int64")[:, None]


def _case(name, build, *inputs, gradients=1):
    def scenario(fluid, session):
        return results(fluid, session, build, inputs, gradients)

    scenario.__name__ = name
    globals()[name], CASES[name] = static(scenario), (build, inputs, gradients)


def _fluid(layers):
    return sys.modules[layers.__name__.rpartition(".")[0]]


def _fixed(x):
    x.stop_gradient = True
    return x


LENGTHS, WITH_EMPTY = [2, 5, 1, 5], [0, 3, 0, 2, 0]
X, NESTED = _rows(0, LENGTHS, 3), (_normal(1, 13, 2, 2), [3, 1], LENGTHS)
TIED = np.round(X[0]), LENGTHS

for _kind in ("sum", "average", "sqrt", "max", "first", "last"):
    _case("pool_" + _kind, lambda L, x, k=_kind: L.sequence_pool(x, k), TIED)
    _case("pool_nested_" + _kind, lambda L, x, k=_kind: L.sequence_pool(x, k), NESTED)
    _case(
        "pool_empty_" + _kind,
        lambda L, x, k=_kind: L.sequence_pool(x, k, pad_value=0.5),
        _rows(2, WITH_EMPTY, 3),
    )
_case("pool_single_rows", lambda L, x: L.sequence_pool(x, "sum"), _rows(3, [1, 1, 1], 2))
_case("ends", lambda L, x: [L.sequence_first_step(x), L.sequence_last_step(x)], X, gradients=2)
_case("softmax", lambda L, x: L.sequence_softmax(x * 2), _rows(4, LENGTHS, 1))
_case("softmax_nested", lambda L, x: L.sequence_softmax(x), (_normal(4, 13), [3, 1], LENGTHS))
_case("conv", lambda L, x: L.sequence_conv(x, 4, act="tanh"), X)
_case("conv_even", lambda L, x: L.sequence_conv(x, 2, 4, bias_attr=False, name="my"), X)
_case("conv_ahead", lambda L, x: L.sequence_conv(x, 2, 2, padding_start=1), _rows(5, [3, 0, 4], 2))
_case("row_conv", lambda L, x: L.row_conv(x, 2, act="relu"), X)
_case("positions", lambda L, x: L.add_position_encoding(x, 0.5, 2.0), _rows(6, LENGTHS, 6))
_case("concat", lambda L, x, y: L.sequence_concat([x, y, x]), X, _rows(7, [1, 0, 3, 2], 3))
_case("slice", lambda L, *xs: L.sequence_slice(*xs), X, _column(1, 2, 0, 0), _column(1, 3, 1, 4))
_case("reverse", lambda L, x: L.sequence_reverse(x), _rows(8, WITH_EMPTY, 2, 3))
_case("reshape", lambda L, x: L.sequence_reshape(x, 4), _rows(9, [2, 4], 6))
_case("expand_rows", lambda L, x, y: L.sequence_expand(x, _fixed(y)), _normal(10, 4, 2), X)
_case(
    "expand_sequences",
    lambda L, x, y: L.sequence_expand(x, _fixed(y), 0),
    _rows(11, [2, 1], 3),
    NESTED,
)
_case(
    "expand_to_none",
    lambda L, x, y: L.sequence_expand(x, _fixed(y)),
    _rows(12, [1, 2, 1, 3, 1], 2),
    _rows(12, WITH_EMPTY, 1),
)
_case("expand_as", lambda L, x, y: L.sequence_expand_as(x, _fixed(y)), _normal(13, 4, 2), X)
_case("pad", lambda L, x: L.sequence_pad(x, L.assign(_normal(1, 1))), _rows(14, WITH_EMPTY, 2))
_case("pad_by_row", lambda L, x: L.sequence_pad(x, L.assign(_normal(1, 3)), 7), X)
_case(
    "pad_tokens",
    lambda L, x: L.sequence_pad(x, L.fill_constant([1], "int64", 9)),
    _tokens(15, LENGTHS, 5),
    gradients=0,
)
_case("unpad", lambda L, *xs: L.sequence_unpad(*xs), _normal(16, 3, 4, 2), np.int64([2, 0, 4]))
_case("unpad_matrix", lambda L, *xs: L.sequence_unpad(*xs), _normal(16, 3, 4), np.int64([1, 1, 1]))
_case(
    "enumerate_", lambda L, x: L.sequence_enumerate(x, 3, 7), _tokens(17, LENGTHS, 5), gradients=0
)
_case(
    "scatter",
    lambda L, *xs: L.sequence_scatter(*xs),
    *(_normal(18, 4, 3), _tokens(18, LENGTHS, 3), _rows(19, LENGTHS, 1)),
)
_TAGS = _column(0, 1, 1, 3, 0, 3, 2), [2, 2, 2, 1]
_case(
    "tagged_sequences",
    lambda L, *xs: L.filter_by_instag(*xs, True)[0],
    *(_rows(21, [2, 1, 2, 1], 2), _TAGS, np.int64([0, 2])),
)
_case(
    "tagged_rows",
    lambda L, *xs: L.filter_by_instag(*xs, False),
    *(_normal(21, 4, 2), _TAGS, np.int64([3])),
    gradients=0,
)
_case(
    "tagged_nothing",
    lambda L, *xs: L.filter_by_instag(*xs, False, 5),
    *(_normal(21, 4, 2), _TAGS, np.int64([9])),
    gradients=0,
)


def _any_corners(L, boxes, scores):
    """Most of these boxes have their corners swapped."""
    settings = {"nms_top_k": 40, "keep_top_k": 40, "background_label": -1}
    return [
        nms(boxes * 1.0, L.abs(scores), 0.1, normalized=normalized, **settings)
        for normalized in (True, False)
        for nms in (
            L.multiclass_nms,
            L.locality_aware_nms,
            partial(L.matrix_nms, post_threshold=0.1),
        )
    ]


_case("inverted_boxes", _any_corners, _normal(22, 2, 30, 4), _normal(23, 2, 1, 30), gradients=0)
_case("reset_to_list", lambda L, x: L.lod_reset(x, target_lod=[0, 6, 13]), NESTED)
_case("reset_like", lambda L, x, y: L.lod_reset(x, _fixed(y)), X, NESTED)
_case("reset_to_values", lambda L, x, y: L.lod_reset(x, y), X[0], np.int32([0, 4, 13]))
_case("append", lambda L, x: L.lod_append(x, list(range(14))), X)
_case(
    "windows", lambda L, x: L.im2sequence(x, [2, 3], [2, 1], [1, 0, 2, 1]), _normal(20, 2, 2, 5, 4)
)
_case(
    "windows_within",
    lambda L, x, sizes: L.im2sequence(x, 2, 1, 0, sizes, 2),
    *(_normal(20, 2, 2, 5, 4), np.float32([[9, 8], [6, 5]])),
    gradients=0,
)

GATES, STATE = _rows(21, LENGTHS, 12), _normal(22, 4, 3)
_case("lstm", lambda L, x: L.dynamic_lstm(x, 12), GATES, gradients=2)
_case("lstm_empty", lambda L, x: L.dynamic_lstm(x, 8, name="my"), _rows(23, WITH_EMPTY, 8))
_case(
    "lstm_reversed",
    lambda L, x, h, c: L.dynamic_lstm(x, 12, h, c, use_peepholes=False, is_reverse=True),
    *(GATES, STATE, _normal(24, 4, 3)),
)
_case(
    "lstm_activations",
    lambda L, x: L.dynamic_lstm(x, 12, cell_activation="sigmoid", candidate_activation="relu"),
    GATES,
)
_case("lstmp", lambda L, x: L.dynamic_lstmp(x, 12, 2, proj_activation="relu"), GATES, gradients=2)
_case(
    "lstmp_clipped",
    lambda L, x, h, c: L.dynamic_lstmp(
        *(x, 12, 2),
        is_reverse=True,
        proj_activation="identity",
        h_0=h,
        c_0=c,
        cell_clip=0.6,
        proj_clip=0.1,
    ),
    *(GATES, _normal(25, 4, 2), STATE),
)
_case("gru", lambda L, x: L.dynamic_gru(x, 4), GATES)
_case(
    "gru_reversed",
    lambda L, x, h: L.dynamic_gru(x, 3, None, False, True, "sigmoid", "relu", h, True),
    *(_rows(26, LENGTHS, 9), STATE),
)
_case("gru_unit", lambda L, x, h: L.gru_unit(x, h, 9), _rows(27, [1, 3], 9), STATE)
_case("lstm_unit", lambda L, *xs: L.lstm_unit(*xs, 1.0), _rows(28, [1, 3], 2), STATE, -STATE)


def _crf(L, x, tags):
    attr = _fluid(L).ParamAttr(name="moves")
    loss = L.linear_chain_crf(x, tags, attr)
    return loss, L.crf_decoding(x, attr), L.crf_decoding(x, attr, tags)


_case("crf", _crf, X, _tokens(29, LENGTHS, 3))
_case("crf_empty", _crf, _rows(30, [3, 0, 1], 3), _tokens(30, [3, 0, 1], 3))
_case(
    "chunks",
    lambda L, x, y: L.chunk_eval(x, y, "IOB", 2),
    *(_tokens(31, [9, 1, 14], 5), (_tokens(31, [24], 5)[0] % 4, [9, 1, 14])),
    gradients=0,
)
LOGITS, LABELS = _rows(32, [6, 3, 8], 4), _tokens(32, [2, 1, 3], 4, 1, "int32")
_case("ctc", lambda L, x, y: L.warpctc(x, y), LOGITS, LABELS)
_case("ctc_by_times", lambda L, x, y: L.warpctc(x, y, 0, True), LOGITS, LABELS)
_case("ctc_decoded", lambda L, x: L.ctc_greedy_decoder(x, 1), LOGITS, gradients=0)
BLANKS = np.float32([[1, 0]] * 3), [1, 2]
_case("ctc_all_blank", lambda L, x: L.ctc_greedy_decoder(x, 0), BLANKS, gradients=0)
_case(
    "edits_of_nothing",
    lambda L, x, y: L.edit_distance(L.ctc_greedy_decoder(x, 0), y, False),
    *(BLANKS, _tokens(33, [2, 3], 4)),
    gradients=0,
)
_case(
    "edits",
    lambda L, x, y: [L.edit_distance(x, y), L.edit_distance(x, y, False, [0, 2])],
    *(_tokens(33, [4, 0, 7], 4), _tokens(34, [5, 2, 6], 4)),
    gradients=0,
)

# Three sources: one under way, one with an ended prefix, and one that has ended.
BEAMS = [2, 3, 2], [1] * 7
PREFIXES = (_column(3, 4, 0, 2, 1, 0, 0), *BEAMS), (-np.abs(_normal(35, 7, 1)), *BEAMS)
CHANCES = np.abs(_normal(36, 7, 9)), *BEAMS
_case(
    "beam_step",
    lambda L, *xs: L.beam_search(*xs, 3, 0, return_parent_idx=True),
    *(*PREFIXES, np.arange(63, dtype="int64").reshape(7, 9) % 5, (-CHANCES[0], *BEAMS)),
    gradients=0,
)
_case(
    "beam_step_of_chances",
    lambda L, ids, scores, x: L.beam_search(ids, scores, None, x, 2, 0, is_accumulated=False),
    *(*PREFIXES, CHANCES),
    gradients=0,
)
_case(
    "beam_ties",
    lambda L, ids, scores, x: [L.beam_search(ids, scores, None, x, n, 0) for n in (1, 2, 4, 20)],
    (np.random.RandomState(37).randint(0, 4, (40, 1)).astype("int64"), [2] * 20, [1] * 40),
    (np.ones((40, 1), "float32"), [2] * 20, [1] * 40),
    (np.random.RandomState(38).randint(0, 3, (40, 7)).astype("float32"), [2] * 20, [1] * 40),
    gradients=0,
)


def _search(L, ids, scores, table):
    """Five steps of a search whose chances follow from the last token."""
    zero = L.fill_constant([1], "int64", 0)
    all_ids, all_scores = L.array_write(ids, zero), L.array_write(scores, zero)
    for step in range(1, 6):
        chances = L.lod_reset(L.gather(L.softmax(table), L.reshape(ids, [-1])), ids)
        ids, scores = L.beam_search(ids, scores, None, chances, 3, 0, is_accumulated=False)
        L.array_write(ids, zero + step, all_ids)
        L.array_write(scores, zero + step, all_scores)
    return L.beam_search_decode(all_ids, all_scores, 3, 0)


_case(
    "beam_search",
    _search,
    (_column(1, 2, 3, 4, 5), [1] * 5, [1] * 5),
    (np.zeros((5, 1), "float32"), [1] * 5, [1] * 5),
    _normal(40, 6, 6) * 2,
    gradients=0,
)


def _sentiment(L, words):
    x = L.embedding(words, [6, 4])
    states, _ = L.dynamic_lstm(L.fc([x, L.dropout(x, 0.0)], 8), 8)
    both = L.concat([L.dynamic_gru(L.fc(states, 6), 2, is_reverse=True), states], 1)
    weights = L.sequence_softmax(L.fc(both, 1, bias_attr=False))
    summary = L.sequence_pool(L.elementwise_mul(both, L.reshape(weights, [-1]), 0), "sum")
    return L.fc([summary, L.sequence_last_step(both)], 2, act="softmax"), both


_case("network", _sentiment, _tokens(41, LENGTHS, 6))


def _ordinary(L, x, y, ids):
    """With as many rows as columns, so that the number of rows says nothing."""
    kept = [
        *(L.fc(x, 2), L.matmul(x, y), L.embedding(ids, [4, 2]), L.one_hot(ids, 4), L.relu(x)),
        *(L.cast(x, "float64"), L.assign(x), L.softmax(x), L.batch_norm(x), L.layer_norm(x)),
        *(L.cross_entropy(L.softmax(x), ids), L.softmax_with_cross_entropy(x, ids), *L.topk(x, 2)),
        *(L.squeeze(L.unsqueeze(x, [1]), [1]), L.sums([x, y]), L.slice(x, [1], [0], [2])),
        *(*L.split(x, 2, 1), L.expand(x, [1, 2]), L.reduce_sum(x, 1), L.reshape(x, [-1, 2, 2])),
        *(x + y, 1 - x, 2 * x, x / 2, x > y, L.concat([x, y], 1), L.concat([x, x, x], 0)),
        L.concat([ids, ids], -2),
    ]
    dropped = [
        *(y + x, L.sums([y, x]), L.concat([y, x], 1), L.concat([y, x], 0), L.fc([y, x], 2)),
        *(L.transpose(x, [1, 0]), L.gather(x, L.reshape(ids, [-1])), L.argmax(x, 1), L.mean(x)),
        *(L.reduce_sum(x, 0), L.reduce_max(x, -2), L.reshape(x, [-1, 2]), L.reverse(x, 0)),
        L.fill_constant_batch_size_like(x, [-1, 2], "float32", 1.0),
    ]
    return kept + dropped


@static
def through_ordinary_layers(fluid, session):
    inputs = _rows(42, [1, 3], 4), _normal(43, 4, 4), (_column(3, 0, 1, 1), [1, 1], [2, 2])
    found = results(fluid, session, _ordinary, inputs, 0)
    del found["stems"]
    return found


_case("conv_pool", lambda L, x: _fluid(L).nets.sequence_conv_pool(x, 4, 3, act="tanh"), X)
