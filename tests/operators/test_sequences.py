"""What the recordings of losses and sequence operators cannot show: draws, extremes, bad input."""

import itertools
import pickle

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid import layers as L
from gpugraph.ops.losses import sampled
from gpugraph.ops.sequence import crf_ctc
from tests.support import assert_close, normal


def ints(values):
    return gg.to_variable(np.array(values, "int64"))


def floats(*shape):
    return gg.to_variable(normal(*shape))


def shares(drawn, classes):
    return np.bincount(drawn.ravel(), minlength=classes) / drawn.size


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ("uniform", [0.25] * 4),
        ("log_uniform", [*np.diff(np.log([1, 2, 3, 4])) / np.log(4), 0]),
        ("custom_dist", [0.1, 0.55, 0, 0.35]),
    ],
)
def test_noise_has_its_distribution(place, sampler, expected):
    layer = fluid.dygraph.NCE(4, 2, None, None, None, 2000, sampler, expected, seed=1)
    loss = layer._gpugraph_loss
    inputs = floats(2, 2), ints([[0], [1]]), layer.weight, None, None, *loss.tables
    drawn = sampled.nce(*inputs, **loss.attributes)[2].numpy()[:, 1:]
    np.testing.assert_allclose(shares(drawn, 4), expected, atol=0.025)


def test_sampled_classes_differ_and_come_as_often_as_stated(on_cpu):
    logits, every = floats(1, 12), ints([range(12)])
    drawn, stated = [], []
    for seed in range(1, 401):
        index, chances, *_ = sampled.sample_logits(logits, every, num_samples=5, seed=seed)
        drawn.append(index.numpy()[0, 12:])
        stated.append(chances.numpy()[0, :12])
    assert {len(set(classes)) for classes in drawn} == {5}
    np.testing.assert_allclose(5 * shares(np.array(drawn), 12), np.mean(stated, 0), atol=0.1)


def test_a_sampled_softmax_of_several_labels_is_their_mean(place):
    x, index = normal(1, 6), [[4, 1, 0, 5]]
    even = L.ones([1, 4], "float32")
    loss = L.sampled_softmax_with_cross_entropy(
        gg.to_variable(x), ints([[4, 1]]), 2, 2, True, True, ints(index), even
    )
    assert_close(loss.numpy(), np.log(np.exp(x[:, index]).sum(2)) - x[0, [4, 1]].mean())


def test_a_sampling_decoder_follows_the_softmax(place):
    helper = L.SampleEmbeddingHelper(None, ints([0]), 0, softmax_temperature=2.0, seed=3)
    logits = gg.to_variable(np.tile(2 * np.log([0.1, 0.6, 0.3], dtype="float32"), (4000, 1)))
    drawn = helper.sample(ints([0]), logits, None).numpy()
    np.testing.assert_allclose(shares(drawn, 3), [0.1, 0.6, 0.3], atol=0.025)


def test_a_crf_whose_likeliest_tags_are_forbidden(place):
    emission, transition = 60 * normal(1, 4, 3), normal(5, 3, seed=1)
    first, second = emission[0, :2].argmax(1)
    transition[2 + first, second] = -1e4

    def score(tags):
        moves = transition[[0, *np.add(tags[:-1], 2), 1], [*tags, tags[-1]]]
        return emission[0, range(4), tags].sum(dtype=float) + moves.sum(dtype=float)

    paths = list(itertools.product(range(3), repeat=4))
    label = (2 - first // 2 * 2, 0, 1, 2)
    x, weights = gg.to_variable(emission), gg.to_variable(transition)
    loss = crf_ctc.linear_chain_crf(x, weights, ints([label]), ints([4]))[3]
    assert float(loss) == pytest.approx(np.logaddexp.reduce([*map(score, paths)]) - score(label))
    best = crf_ctc.crf_decoding(x, weights, None, ints([4])).numpy()
    assert tuple(best[0]) == max(paths, key=score)


def test_edit_distance_leaves_out_ignored_tokens(place):
    guess, truth = ints([[0, 1, 9, 2, 2, 7]]), ints([[1, 0, 0, 2, 3]])
    distance, _ = L.edit_distance(guess, truth, True, [0, 9], ints([5]), ints([5]))
    assert float(distance) == pytest.approx(1 / 3)


def test_a_beam_search_whose_cache_starts_empty(place):
    def cell(tokens, cache):
        seen = L.concat([cache, L.reshape(tokens, [-1, 1])], 1)
        return L.gather(floats(5, 5), tokens), seen

    decoder = L.BeamSearchDecoder(cell, start_token=0, end_token=4, beam_size=2)
    tokens, states = L.dynamic_decode(decoder, L.zeros([3, 0], "int64"), max_step_num=3)
    fed = states.cell_states.numpy().transpose(0, 2, 1)
    assert tokens.shape[1] > 1
    np.testing.assert_array_equal(fed[:, 1:], tokens.numpy()[:, :-1])


def test_a_built_cell_can_be_pickled(on_cpu):
    cell, inputs = L.GRUCell(2), (floats(1, 3), floats(1, 2))
    expected = cell(*inputs)[0].numpy()
    assert_close(pickle.loads(pickle.dumps(cell))(*inputs)[0].numpy(), expected)


def test_the_1_6_constructors(on_cpu):
    x, hidden = floats(2, 9), floats(2, 3)
    old, new = fluid.dygraph.GRUUnit("gru", size=9), fluid.dygraph.GRUUnit(9)
    new.weight.set_value(old._weight.numpy())
    assert old.weight.name == "gru/GRUUnit_0.w_0"
    assert_close(old(x, hidden)[0].numpy(), new(x, hidden)[0].numpy())
    loss = fluid.dygraph.NCE("nce", 5, num_neg_samples=2)
    assert loss(x, ints([[0], [4]])).shape == [2, 1]
    assert [p.shape for p in loss.parameters()] == [[5, 9]]


def test_reset_clears_every_count():
    both, area = fluid.metrics.CompositeMetric(), fluid.metrics.Auc("area")
    both.add_metric(area)
    chances = np.array([[0.9, 0.1], [0.2, 0.8]])
    both.update(chances, np.array([1, 0]))
    both.reset()
    both.update(chances, np.array([0, 1]))
    assert both.eval() == [1.0]


@pytest.mark.parametrize(
    "call",
    [
        lambda: fluid.dygraph.GRUUnit(3, origin_mode=True),
        lambda: L.LSTMCell(3, activation=L.relu),
        lambda: fluid.metrics.Auc("area", curve="PR"),
    ],
)
def test_arguments_that_paddle_ignores_are_warned_of(on_cpu, call):
    with pytest.warns(UserWarning, match="no effect"):
        call()


OUT_OF_RANGE = {
    "Length": lambda: L.linear_chain_crf(floats(1, 2, 3), ints([[0, 1]]), None, ints([3])),
    "crf: Label": lambda: L.linear_chain_crf(floats(1, 2, 3), ints([[0, 3]]), None, ints([2])),
    "warpctc: Label": lambda: L.warpctc(floats(2, 1, 3), ints([[3]]), 0, 0, ints([2]), ints([1])),
    "Parents": lambda: L.gather_tree(ints([[[1, 1]]] * 2), ints([[[0, 0]], [[0, 2]]])),
    "mean_iou: Labels": lambda: L.mean_iou(ints([0, 1]), ints([0, 255]), 2)[0],
    "sigmoid: Label": lambda: L.hsigmoid(floats(1, 2), ints([[5]]), 5),
    "nll_loss: Label": lambda: fluid.dygraph.NLLLoss()(floats(1, 2), ints([2])),
    "Predict": lambda: L.auc(floats(1, 2) + 9, ints([[1]]), num_thresholds=3)[0],
    "tag 3": lambda: L.chunk_eval(ints([[3]]), ints([[0]]), "IOB", 1, None, ints([1]))[0],
}


@pytest.mark.parametrize("culprit", OUT_OF_RANGE)
def test_values_out_of_range_raise(place, culprit):
    with pytest.raises(errors.OutOfRangeError, match=culprit):
        OUT_OF_RANGE[culprit]().numpy()


def test_gather_tree_checks_only_the_parents_on_a_path(on_cpu):
    ids, parents = ints(np.arange(8).reshape(4, 1, 2)), [[[9, 9]], [[0, -1]], [[0, 7]], [[0, 0]]]
    from_paddle = [[[0, 0]], [[2, 2]], [[4, 4]], [[6, 7]]]
    assert L.gather_tree(ids, ints(parents)).numpy().tolist() == from_paddle
    with pytest.raises(errors.OutOfRangeError, match=r"Parents must lie in \[0, 2\)"):
        L.gather_tree(ids, ints([*parents[:3], [[0, 1]]]))


def test_gather_tree_takes_three_launches_to_double_its_reach(idle_device):
    ids = ints(np.zeros((9, 2, 3)))
    with idle_device.counting() as counts:
        L.gather_tree(ids, ids)
    assert counts.launches <= 3 * 4


REFUSED = {
    "Emission has no LoD": lambda: L.linear_chain_crf(floats(2, 3), ints([[0], [1]])),
    "given to linear_chain_crf": lambda: L.crf_decoding(floats(1, 2, 3), "w", None, ints([2])),
    "both or none": lambda: L.smooth_l1(floats(2, 2), floats(2, 2), floats(2, 2)),
    "reduction is 'avg'": lambda: fluid.dygraph.L1Loss("avg"),
    "custom_dist must": lambda: fluid.dygraph.NCE(3, 2, sampler="custom_dist", custom_dist=[1]),
    r"has \.numpy": lambda: fluid.metrics.Accuracy().update(floats(1), 1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_errors_name_their_cause(on_cpu, cause):
    with pytest.raises(errors.Error, match=cause):
        REFUSED[cause]()


def levenshtein(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j + 1] + 1, row[j] + 1, above[j] + (x != y)))
    return row[-1]


def test_edit_distance_of_random_sequences(place):
    random = np.random.default_rng(0)
    a, b = random.integers(3, size=(40, 5)), random.integers(3, size=(40, 16))
    m, n = random.integers(6, size=40), random.integers(17, size=40)
    distance, _ = L.edit_distance(ints(a), ints(b), False, None, ints(m), ints(n))
    expected = [[levenshtein(x[:i], y[:j])] for x, y, i, j in zip(a, b, m, n, strict=True)]
    assert distance.numpy().tolist() == expected
    with pytest.raises(ValueError, match="to be normalized"):
        L.edit_distance(ints(a), ints(b), True, None, ints(m), ints(0 * n))[0].numpy()
