import math

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import Dropout, Linear
from tests.support import Net, assert_close, variable

COUNT = 20001


def normal_cdf(z):
    return 0.5 + 0.5 * np.vectorize(math.erf)(z / math.sqrt(2))


def truncated():
    initializer = fluid.initializer.TruncatedNormal(1.0, 3.0)
    return layers.create_parameter([COUNT], "float32", default_initializer=initializer)


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda: layers.uniform_random([COUNT], min=2, max=5), lambda x: (x - 2) / 3),
        (lambda: layers.gaussian_random([COUNT], 1, 3), lambda x: normal_cdf((x - 1) / 3)),
        (
            truncated,
            lambda x: (normal_cdf((x - 1) / 3) - normal_cdf(-2)) / (1 - 2 * normal_cdf(-2)),
        ),
    ],
    ids=["uniform", "normal", "truncated"],
)
def test_distribution(place, draw, cdf):
    levels = cdf(np.sort(draw().numpy().astype(np.float64)))
    assert levels[0] >= 0
    assert levels[-1] <= 1
    # Kolmogorov's bound at the 0.1% level.
    assert np.abs(levels - np.linspace(0, 1, COUNT)).max() < 1.95 / math.sqrt(COUNT)


def draws():
    ones = layers.ones([50], "float32")
    found = [Linear(4, 4).weight, Linear(4, 4).weight, layers.gaussian_random([9])]
    return [x.numpy() for x in (*found, layers.dropout(ones, 0.5))]


def test_a_seed_starts_one_stream_that_both_places_share(cuda):
    with gg.guard(gg.CPUPlace()):
        gg.seed(7)
        first, later = draws(), draws()
    with gg.guard(cuda):
        fluid.default_startup_program().random_seed = 7
        again = draws()
    assert not np.array_equal(first[0], first[1])
    for a, b, c in zip(first, again, later, strict=True):
        assert_close(b, a)
        assert not np.array_equal(a, c)


def test_an_operators_own_seed_repeats(on_cpu):
    first, second = (layers.uniform_random([8], seed=3).numpy() for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(("how", "kept"), [("downgrade_in_infer", 1), ("upscale_in_train", 4 / 3)])
def test_dropout_masks_values_and_gradients_alike(place, how, kept):
    x = variable(np.ones(COUNT))
    y = Dropout(0.25, dropout_implementation=how)(x)
    y.backward()
    np.testing.assert_allclose(np.unique(y.numpy()), [0, kept], rtol=1e-6)
    assert (y.numpy() == 0).mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(x.gradient(), y.numpy())


def test_when_dropout_is_in_inference_mode(on_cpu):
    x = layers.ones([200], "float32")

    def masks(y):
        return (y.numpy() == 0).any()

    inner = Net(lambda net, x: layers.dropout(x, 0.5))
    outer = Net(lambda net, x: net.inner(x), inner=inner)
    assert masks(outer(x))
    assert not masks(layers.dropout(x, 0.5, is_test=True))
    with gg.no_grad():
        assert not masks(outer(x))
        assert masks(Dropout()(x))
    Linear(1, 1).eval()
    assert masks(outer(x))
    assert not masks(layers.dropout(x, 0.5))
    outer.eval()
    inner.train()
    assert not masks(outer(x))
    assert masks(inner(x))
    assert masks(layers.dropout(x, 0.5))


def test_a_compiled_program_draws_afresh(place):
    x = layers.ones([1, 200], "float32")
    fast = gg.compile(gg.trace(Dropout(), [x])[1])
    first, second = fast(x).numpy(), fast(x).numpy()
    assert set(np.unique(first)) == {0, 1}
    assert not np.array_equal(first, second)
