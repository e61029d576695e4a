"""The walks along sequences, as kernels and as formulas, against float64."""

import itertools

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.backends import trellis
from gpugraph.backends.cuda.checks import trellis_cases as plain
from gpugraph.ops.sequence import crf_ctc, paths
from tests.support import assert_close

L, grad = fluid.layers, fluid.dygraph.grad


@pytest.fixture(params=["kernel", "formula"])
def either(request, place, monkeypatch):
    if request.param == "formula":
        monkeypatch.setattr(trellis, "suits", lambda *_: False)


def normal(*shape, seed=0):
    return np.random.RandomState(seed).normal(size=shape).astype("float32")


def variable(values):
    x = gg.to_variable(values)
    x.stop_gradient = False
    return x


def column(lengths):
    return gg.to_variable(np.int64(lengths)[:, None])


def test_the_references_agree_with_listing_every_path():
    scores, moves = normal(4, 3).astype(float), normal(5, 3, seed=1).astype(float)
    every = np.array(list(itertools.product(range(3), repeat=4)))
    rows = np.column_stack([0 * every[:, 0], every[:, :-1] + 2, 0 * every[:, 0] + 1])
    columns = np.column_stack([every, every[:, -1]])
    sums = scores[range(4), every].sum(1) + moves[rows, columns].sum(1)
    weights, counts = np.exp(sums) / np.exp(sums).sum(), np.zeros((5, 3))
    np.add.at(counts, (rows, columns), weights[:, None])
    total, chances, expected_counts = plain.expected_sums(scores, moves, False)
    assert total == pytest.approx(np.logaddexp.reduce(sums))
    np.testing.assert_allclose(chances, np.tensordot(weights, np.eye(3)[every], 1))
    np.testing.assert_allclose(expected_counts, counts)
    assert plain.expected_path(scores, moves) == every[sums.argmax()].tolist()


@pytest.mark.parametrize(("tags", "scale"), [(1, 1), (7, 1), (7, 40), (21, 8), (70, 1)])
def test_dense_sums_and_their_gradients(either, tags, scale):
    lengths, seeds = [9, 1, 4], np.array([[1.0], [-2.0], [0.5]])
    scores, moves = scale * normal(3, 9, tags), scale * normal(tags + 2, tags, seed=1)
    moves[2:, 1:2], scores[0, 3, 2:3], scores[2, 4:] = -np.inf, -np.inf, np.nan
    x, w = variable(scores), variable(moves)
    totals, _ = paths.dense_sums(x, w, column(lengths))
    dx, dw = grad(totals, [x, w], gg.to_variable(seeds))
    chances, counts = np.zeros(scores.shape), np.zeros(moves.shape)
    for b, n in enumerate(lengths):
        total, own, taken = plain.expected_sums(scores[b, :n], moves, False)
        assert totals.numpy()[b, 0] == pytest.approx(total, abs=1e-5)
        chances[b, :n], counts = seeds[b] * own, counts + seeds[b] * taken
    assert_close(dx.numpy(), chances, 1e-5)
    assert_close(dw.numpy(), counts, 1e-5)


@pytest.mark.parametrize("tags", [1, 3, 21, 131])
@pytest.mark.parametrize("odd", [0, -np.inf, np.inf, np.nan])
def test_best_paths_break_ties_for_the_first(either, tags, odd):
    scores, moves, lengths = normal(3, 6, tags).round(), normal(tags + 2, tags).round(), [6, 1, 4]
    if tags > 1:
        scores[0, 2, 1] = odd
    found = crf_ctc.crf_decoding(*map(gg.to_variable, (scores, moves)), None, column(lengths))
    for path, x, n in zip(found.numpy(), scores, lengths, strict=True):
        assert path.tolist() == plain.expected_path(x[:n], moves) + [0] * (6 - n)


def ctc_in_float64(logits, label):
    """For the blank 0: the loss, and its gradient."""
    logs = logits - np.logaddexp.reduce(logits.astype(float), 1, keepdims=True)
    tokens = np.insert(label, range(len(label) + 1), 0)
    moves = np.zeros((5, len(tokens)))
    moves[0, 2:] = moves[1, :-2] = moves[4, tokens == np.roll(tokens, 2)] = -np.inf
    total, chances, _ = plain.expected_sums(logs[:, tokens], moves, True)
    return -total, np.exp(logs) - chances @ np.eye(logits.shape[1])[tokens]


def test_the_reference_for_ctc_sums_the_alignments():
    logits = normal(5, 3)
    chances = np.exp(logits.astype(float)) / np.exp(logits.astype(float)).sum(1, keepdims=True)
    total = sum(
        chances[range(5), path].prod()
        for path in itertools.product(range(3), repeat=5)
        if [token for token, _ in itertools.groupby(path) if token] == [1, 1, 2]
    )
    assert ctc_in_float64(logits, np.array([1, 1, 2]))[0] == pytest.approx(-np.log(total))


def test_ctc_whose_likelihood_would_underflow_float64(place):
    logits, label = normal(150, 4, 5), np.random.RandomState(0).randint(1, 5, (4, 70))
    logits[..., 0] += 15
    times, sizes = [150, 31, 0, 3], [70, 4, 2, 9]
    x = variable(logits)
    loss = crf_ctc.warpctc(x, gg.to_variable(label), column(times), column(sizes))
    expected, slopes = np.zeros((4, 1)), np.zeros(logits.shape)
    for b, n in enumerate(times[:2]):  # the others are too short for their labels
        expected[b], slopes[:n, b] = ctc_in_float64(logits[:n, b], label[b, : sizes[b]])
    assert expected[0] > 750
    np.testing.assert_allclose(loss.numpy(), expected, 1e-6)
    assert_close(grad(loss, x)[0].numpy(), slopes, 1e-5)


def test_ctc_has_no_gradient_for_a_long_label_that_does_not_fit(place):
    x, label = variable(normal(200, 1, 7)), np.random.RandomState(0).randint(1, 7, (1, 300))
    loss = crf_ctc.warpctc(x, gg.to_variable(label), column([200]), column([300]))
    assert loss.numpy().tolist() == [[0]]
    assert not grad(loss, x)[0].numpy().any()


def test_the_chances_of_a_step_sum_to_one_after_a_huge_score(place):
    scores = normal(1, 150, 9)
    scores[0, 1] = -1e30  # from here on, float64 cannot tell the states apart
    x, moves = variable(scores), gg.to_variable(np.zeros((1, 5, 9), "float32"))
    (chances,) = grad(paths.banded_sums(x, moves, column([150])), x)
    assert_close(chances.numpy().sum(2), np.ones((1, 150)), 1e-4)


def test_a_batch_of_no_sequences(place):
    x, moves, lengths = variable(normal(0, 9, 4)), variable(normal(6, 4)), column([])
    loss = crf_ctc.linear_chain_crf(x, moves, gg.to_variable(np.zeros((0, 9), "int64")), lengths)[3]
    assert loss.shape == [0, 1]
    assert not grad(loss, moves)[0].numpy().any()
    assert crf_ctc.crf_decoding(x, moves, None, lengths).shape == [0, 9]


@pytest.mark.parametrize(("steps", "width"), [(5, 140), (140, 135), (3, 1)])
def test_edit_distances(either, steps, width):
    random = np.random.RandomState(0)
    hyps, refs = random.randint(0, 3, (4, steps)), random.randint(0, 3, (4, width))
    m, n = np.int64([steps, 0, 2, steps]), np.int64([width, 1, 0, width // 2])
    a, b, *lengths = map(gg.to_variable, (hyps, refs, m, n))
    expected = [plain.expected_distance(hyps[i, : m[i]], refs[i, : n[i]]) for i in range(4)]
    assert L.edit_distance(a, b, False, None, *lengths)[0].numpy().ravel().tolist() == expected


@pytest.mark.parametrize(("shape", "axis"), [((3, 1100), 1), ((33, 5), 0), ((2, 32, 3), 1)])
def test_running_sums_in_pieces(place, shape, axis):
    values = normal(*shape)
    x = variable(values)
    sums = L.cumsum(x, axis)
    assert_close(sums.numpy(), values.cumsum(axis, float), 1e-6)
    backwards = np.flip(np.flip(values, axis).cumsum(axis, float), axis)
    assert_close(grad(sums, x, x.detach())[0].numpy(), backwards, 1e-6)


def test_a_compiled_step_replays_the_walks(place):
    moves = variable(normal(6, 4, seed=9))

    def step(x, label, lengths):
        x.stop_gradient = False
        crf = crf_ctc.linear_chain_crf(x, moves, label, lengths)[3]
        ctc = crf_ctc.warpctc(L.transpose(x, [1, 0, 2]), label[:, :2], lengths, lengths * 0 + 1)
        best = crf_ctc.crf_decoding(x, moves, None, lengths)
        edits, _ = L.edit_distance(best, label, False, None, lengths, lengths)
        results = [crf, ctc, best, edits, L.cumsum(x, 1), *grad(crf + ctc, [x, moves])]
        return [each.detach() for each in results]

    replayed = gg.compile_step(step)
    for seed in range(4):
        random = np.random.RandomState(seed)
        given = normal(3, 40, 4, seed=seed), random.randint(1, 4, (3, 40)), random.randint(1, 41, 3)
        found, expected = (run(*map(gg.to_variable, given)) for run in (replayed, step))
        for a, b in zip(found, expected, strict=True):
            assert_close(a.numpy(), b.numpy(), 1e-5)
    assert "plans=1" in repr(replayed)
