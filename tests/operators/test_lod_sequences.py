"""Sequences with a LoD where Paddle gives no reference: dygraph, plans, its faults, bad input."""

import gc

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.core.lod import from_lengths, lod_of, with_lod
from gpugraph.fluid import layers as L
from gpugraph.ops.sequence import crf_ctc, layout, lod_recurrent
from gpugraph.porting import paddle
from tests.paddle import recordings
from tests.paddle.scenarios import _lod
from tests.paddle.scenarios._static import static
from tests.paddle.scenarios.lod_sequences import CASES
from tests.support import assert_close, normal


def rows(values, *levels):
    return with_lod(gg.to_variable(np.asarray(values)), from_lengths(*levels))


def floats(lengths, *width):
    return rows(normal(sum(lengths), *width), lengths)


def ints(*values):
    return gg.to_variable(np.int64(values)[:, None])


@pytest.mark.parametrize("name", CASES)
def test_later_runs_give_the_same(on_cpu, name):
    found = static(lambda *context: _lod.results(*context, *CASES[name], runs=5))(paddle)
    recordings.assert_same(found, recordings.arrays("lod_sequences", name))


@pytest.mark.parametrize("name", CASES)
def test_what_is_known_when_built_holds_when_run(on_cpu, name):
    _, outputs = static(lambda fluid, _: _lod.built(fluid, *CASES[name][:2]))(paddle)
    recorded = recordings.arrays("lod_sequences", name)
    for i, out in enumerate(outputs):
        sizes = zip(out.shape, recorded[f"out{i}"].shape, strict=True)
        assert all(built in (-1, found) for built, found in sizes)
        if out.op.type != "locality_aware_nms":  # for which Paddle declares no level
            assert out.lod_level == sum(key.startswith(f"out{i} lod") for key in recorded)


def test_a_fixed_lod_is_planned_and_another_is_not_taken_for_it(on_cpu, monkeypatch):
    scan, calls = lod_recurrent.scan, []
    monkeypatch.setattr(lod_recurrent, "scan", lambda *x: calls.append(0) or scan(*x))

    def scenario(fluid, session):
        x = fluid.data("x", [-1, 8], lod_level=1)
        out = L.sequence_pool(L.dynamic_lstm(x, 8)[0], "max")
        session.start()

        def run(lengths):
            feed = {"x": fluid.create_lod_tensor(normal(5, 8), [lengths], session.place)}
            return session.run(feed, [out])[0]

        other, first = run([4, 1]), run([2, 3])
        for _ in range(5):
            calls.clear()
            assert_close(run([2, 3]), first)
        assert not calls
        assert_close(run([4, 1]), other)

    static(scenario)(paddle)


def test_in_dygraph_mode_sequence_layers_pass_the_lod_on(place):
    x = floats([2, 3], 4)
    out = L.dynamic_gru(L.row_conv(L.sequence_conv(L.sequence_reverse(x), 6, act="tanh"), 1), 2)
    assert lod_of(out) == lod_of(x)
    assert_close(L.sequence_last_step(out).numpy(), out.numpy()[[1, 4]])


def test_softmax_of_large_scores(place):
    scores = np.float32([[1000], [999], [-1000], [-1001], [-np.inf]])
    share = 1 / (1 + np.exp(-1))
    expected = np.float32([[share], [1 - share], [share], [1 - share], [0]])
    assert_close(L.sequence_softmax(rows(scores, [2, 0, 3])).numpy(), expected)


@pytest.mark.parametrize("kind", ["first", "last", "max"])
def test_an_empty_sequence_sends_no_gradient(place, kind):
    x = rows(np.float32([[1], [2]]), [0, 1, 0, 1, 0])
    x.stop_gradient = False
    L.reduce_sum(L.sequence_pool(x, kind)).backward()
    assert x.gradient().tolist() == [[1], [1]]


def test_a_batch_without_rows(on_cpu):
    x = floats([0, 0], 12)
    for out in (*L.dynamic_lstm(x, 12), L.dynamic_gru(x, 4), L.sequence_conv(x, 3)):
        assert (out.shape[0], lod_of(out)) == (0, ((0, 0, 0),))
    assert L.sequence_pool(x, "max", pad_value=2).numpy().tolist() == [[2] * 12] * 2


RECURRENT = {
    "lstm": (lambda x, w, b: lod_recurrent.lstm(x, None, None, w, b), [(2, 8), (1, 14)]),
    "lstmp": (
        lambda x, w, p, b: lod_recurrent.lstmp(x, None, None, w, p, b, is_reverse=True),
        [(3, 8), (2, 3), (1, 14)],
    ),
    "gru": (lambda x, w, b: [lod_recurrent.gru(x, None, w, b)], [(2, 6), (1, 6)]),
}


def recurrent_loss(kind, step=0.0):
    function, shapes = RECURRENT[kind]
    shapes = [(7, shapes[0][1]), *shapes]
    directions = [normal(*shape, seed=9).astype(float) for shape in shapes]
    inputs = [gg.to_variable(normal(*d.shape, seed=1) + step * d) for d in directions]
    for x in inputs:
        x.stop_gradient = False
    out, *_ = function(with_lod(inputs[0], from_lengths([2, 0, 4, 1])), *inputs[1:])
    return L.reduce_sum(L.sin(out)), inputs, directions


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_gradients_against_differences(on_cpu, kind):
    loss, inputs, directions = recurrent_loss(kind)
    loss.backward()
    slope = sum((x.gradient() * d).sum() for x, d in zip(inputs, directions, strict=True))
    above, below = (float(recurrent_loss(kind, step)[0]) for step in (1e-6, -1e-6))
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("kind", RECURRENT)
def test_second_derivatives_are_right_or_refused(on_cpu, kind):
    def penalty(step, which=0):
        loss, inputs, directions = recurrent_loss(kind, step)
        (g,) = fluid.dygraph.grad(loss, inputs[which], create_graph=True)
        return L.reduce_sum(g * g), inputs, directions

    value, inputs, directions = penalty(0)
    value.backward()
    slope = sum((x.gradient() * d).sum() for x, d in zip(inputs, directions, strict=True))
    above, below = (float(penalty(step)[0]) for step in (1e-6, -1e-6))
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-6)
    with pytest.raises(errors.GradientError, match="recurrent weight"):
        penalty(0, 1)[0].backward()


def test_a_recurrent_graph_needs_no_collector(on_cpu):
    recurrent_loss("lstm")
    gc.collect()
    gc.disable()
    try:
        recurrent_loss("lstm")
        assert gc.collect() == 0
    finally:
        gc.enable()


REFUSED = {
    "X has no LoD": lambda: L.sequence_pool(gg.to_variable(normal(2, 2)), "sum"),
    "has 3 rows, but its LoD ends at 2": lambda: L.sequence_pool(rows(normal(3, 2), [2]), "sum"),
    "pooltype is 'MEAN'": lambda: L.sequence_pool(floats([2], 2), "mean"),
    "one value a row": lambda: L.sequence_softmax(floats([2], 2)),
    "stride is 2": lambda: L.sequence_conv(floats([2], 2), 3, filter_stride=2),
    "2 sequences, expected 1": lambda: L.sequence_concat([floats([2], 2), floats([1, 1], 2)]),
    "2 levels of LoD": lambda: L.sequence_reverse(rows(normal(2, 2), [2], [1, 1])),
    "sequence 1 has 1 rows": lambda: L.sequence_slice(floats([2, 1], 2), ints(0, 1), ints(1, 1)),
    "multiple of 4": lambda: L.sequence_reshape(floats([1, 3], 2), 4),
    "longest sequence has 3": lambda: L.sequence_pad(floats([3], 2), L.zeros([1], "float32"), 2),
    "Length holds 4": lambda: L.sequence_unpad(gg.to_variable(normal(1, 3, 2)), ints(4)),
    "one row per sequence of Y": lambda: L.sequence_expand_as(floats([3], 2), floats([1, 1], 2)),
    "X has 3 groups": lambda: L.sequence_expand(gg.to_variable(normal(3, 2)), floats([1, 1], 2)),
    "sequence_scatter: Ids": lambda: L.sequence_scatter(
        gg.to_variable(normal(2, 3)), rows([[3], [0]], [1, 1]), floats([1, 1], 1)
    ),
    "give y or target_lod": lambda: L.lod_reset(floats([2], 2)),
    "expected 0 up to 2 rows": lambda: L.lod_reset(floats([2], 2), target_lod=[0, 3]),
    "project it with fc": lambda: L.dynamic_lstm(floats([2], 3), 12),
    "one state per sequence": lambda: L.dynamic_gru(floats([2], 3), 1, h_0=floats([2], 1)),
    "sequences of Label start at": lambda: L.linear_chain_crf(
        floats([1, 2], 3), rows([[0], [1], [2]], [2, 1])
    ),
    "Label has 1 sequences": lambda: L.warpctc(floats([2, 2], 3), rows([[1]], [1])),
    "lod_reset": lambda: L.beam_search(
        ints(1), floats([1], 1), None, gg.to_variable(normal(1, 3)), 2, 0
    ),
    "tensor array": lambda: L.beam_search_decode(ints(1), floats([1], 1), 2, 0),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_errors_name_their_cause(on_cpu, cause):
    with pytest.raises(errors.Error, match=cause):
        REFUSED[cause]()


MOVES = normal(6, 4)
PADDING = {
    "softmax": lambda x, tags, w: [L.sequence_softmax(with_lod(x[:, :1], lod_of(x)))],
    "crf": lambda x, tags, w: crf_ctc.linear_chain_crf(x, w, tags)[::-3],
    "decoding": lambda x, tags, w: [crf_ctc.crf_decoding(x, w, each) for each in (None, tags)],
    "ctc": lambda x, tags, w: [crf_ctc.warpctc(x, shorter(tags))],
    "edits": lambda x, tags, w: L.edit_distance(tags, L.sequence_reverse(tags), False)[:1],
}


def shorter(tags):
    lengths = np.diff(lod_of(tags)[0]) // 2
    return rows(tags.numpy()[: lengths.sum()] % 3 + 1, lengths)


def skewed(short):
    """A long sequence among short ones, and some between."""
    lengths = np.arange(short) % 4
    lengths[[3, 7, 9]] = 100, 9, 20
    tags = np.random.RandomState(0).randint(4, size=(lengths.sum(), 1))
    x, w = floats(lengths, 4), gg.to_variable(MOVES)
    x.stop_gradient = w.stop_gradient = False
    return x, rows(tags, lengths), w


@pytest.mark.parametrize("name", PADDING)
def test_a_long_sequence_among_short_ones_is_padded_apart(on_cpu, name, monkeypatch):
    padded, cells = layout.Sequences.padded, []

    def counted(*arguments):
        cells.append(np.prod((out := padded(*arguments)).shape[:2]))
        return out

    def results():
        x, tags, w = skewed(300)
        outputs = list(PADDING[name](x, tags, w))
        if not outputs[0].stop_gradient:
            outputs += fluid.dygraph.grad(L.square(outputs[0]), [x, w], allow_unused=True)
        return [(y.numpy(), lod_of(y)) for y in outputs if y is not None]

    monkeypatch.setattr(layout.Sequences, "padded", counted)
    found = results()
    assert max(cells) < 1000
    # The way that Paddle's recordings check.
    monkeypatch.setattr(layout, "_FEW_CELLS", 1 << 30)
    for (ours, lod), (expected, expected_lod) in zip(found, results(), strict=True):
        assert_close(ours, expected, 1e-5)
        assert lod == expected_lod
    assert max(cells) == 300 * 100
