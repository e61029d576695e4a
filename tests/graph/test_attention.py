"""Attention in compiled models, against float64, however a model spells it."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.fluid import layers
from tests.support import Net, assert_close, normal

SPELLINGS = {
    "plain": lambda q, k, m: layers.matmul(q, k, transpose_y=True),
    "alpha": lambda q, k, m: layers.matmul(q, k, transpose_y=True, alpha=0.3),
    "scaled queries": lambda q, k, m: layers.matmul(q * 0.3, k, transpose_y=True) + m,
    "divided": lambda q, k, m: layers.matmul(q, layers.transpose(k, [0, 1, 3, 2])) / 4.0 + m,
    "scaled mask": lambda q, k, m: (layers.matmul(q, k, transpose_y=True) + m) * 0.5,
}
SCORES = {
    "plain": lambda s, m: s,
    "alpha": lambda s, m: s * 0.3,
    "scaled queries": lambda s, m: s * 0.3 + m,
    "divided": lambda s, m: s / 4 + m,
    "scaled mask": lambda s, m: (s + m) / 2,
}


@pytest.fixture
def planned(place, monkeypatch):
    """The kernels of the plans that are made."""
    seen, plan = [], place._backend.plan
    monkeypatch.setattr(
        place._backend, "plan", lambda calls: seen.extend(c.kernel for c in calls) or plan(calls)
    )
    return seen


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def offered(place, scores, depth, width):
    float32 = np.dtype(np.float32)
    return place._backend.offers_attention(scores, depth, width, float32, float32)


def operands(batch, heads, rows, keys, depth=8, width=5):
    """With the heads inside, as projections give them, and a mask of padding."""
    q, k, v = (
        normal(batch, n, heads, d, seed=i)
        for i, (n, d) in enumerate([(rows, depth), (keys, depth), (keys, width)])
    )
    padded = np.arange(keys) >= keys - 3 * np.arange(1, batch + 1).reshape(-1, 1, 1, 1)
    return q, k, v, np.where(padded, -1e9, 0).astype(np.float32)


def expected(spelling, q, k, v, mask):
    q, k, v = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v))
    weights = softmax(SCORES[spelling](q @ k.swapaxes(2, 3), mask))
    return (weights @ v).swapaxes(1, 2).reshape(len(q), q.shape[2], -1), weights


def attention(spelling, dropout=0.0, shows_weights=False):
    def forward(net, q, k, v, mask):
        q, k, v = (layers.transpose(x, [0, 2, 1, 3]) for x in (q, k, v))
        weights = layers.softmax(SPELLINGS[spelling](q, k, mask))
        kept = layers.dropout(weights, dropout, is_test=True) if dropout else weights
        y = layers.reshape(layers.transpose(layers.matmul(kept, v), [0, 2, 1, 3]), [0, 0, -1])
        return [y, weights] if shows_weights else y

    return gg.compile(Net(forward))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(place, planned, spelling):
    inputs, model = operands(2, 3, 75, 77), attention(spelling)
    for _ in range(3):
        assert_close(model(*inputs).numpy(), expected(spelling, *inputs)[0])
    joins = offered(place, (2, 3, 75, 77), 8, 5) and spelling != "scaled mask"
    assert ("attention" in planned) == joins
    assert not joins or not {"matmul", "softmax"} & set(planned)


def test_a_dropout_that_scales_in_inference(place, planned):
    inputs, model = operands(1, 3, 75, 77), attention("divided", dropout=0.25)
    for _ in range(3):
        assert_close(model(*inputs).numpy(), 0.75 * expected("divided", *inputs)[0])
    assert ("attention" in planned) == offered(place, (1, 3, 75, 77), 8, 5)


def test_weights_that_are_fetched_are_stored(place, planned):
    inputs, model = operands(1, 3, 75, 77), attention("alpha", shows_weights=True)
    for _ in range(3):
        for found, exact in zip(model(*inputs), expected("alpha", *inputs), strict=True):
            assert_close(found.numpy(), exact)
    assert "attention" not in planned


def test_constant_keys_and_mask_without_heads(place, planned):
    q, k, v = normal(2, 130, 8), normal(2, 130, 8, seed=1), normal(2, 130, 3, seed=2)
    causal = np.triu(np.full((130, 130), -np.inf, np.float32), 1)
    keys, mask = gg.to_variable(k), gg.to_variable(causal)

    def forward(net, q, v):
        return layers.matmul(layers.softmax(layers.matmul(q, keys, transpose_y=True) + mask), v)

    model = gg.compile(Net(forward))
    exact = softmax(q.astype(np.float64) @ k.swapaxes(1, 2) + causal) @ v
    for _ in range(3):
        assert_close(model(q, v).numpy(), exact)
    assert ("attention" in planned) == offered(place, (1, 2, 130, 130), 8, 3)
