"""Attention in compiled models, against float64, however a model spells it."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.backends.precision import name_of
from gpugraph.errors import OutOfRangeError
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import Linear
from tests.support import Net, as_trained, assert_close, normal

slow = pytest.mark.slow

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


def encoder(width=16, heads=2, shows_keys=False):
    """Self-attention between its projections."""

    def forward(net, x, mask):
        q, k, v = (
            layers.transpose(layers.reshape(part(x), [0, 0, heads, -1]), [0, 2, 1, 3])
            for part in (net.q, net.k, net.v)
        )
        weights = layers.softmax(layers.matmul(q, k, transpose_y=True, alpha=0.3) + mask * 1.5)
        y = layers.reshape(layers.transpose(layers.matmul(weights, v), [0, 2, 1, 3]), [0, 0, -1])
        return [net.out(y), k] if shows_keys else net.out(y)

    parts = {name: Linear(width, width) for name in ("q", "k", "v", "out")}
    return as_trained(Net(forward, **parts))


def encoded(net, x, mask, heads=2):
    def apply(layer, x):
        return x.astype(np.float64) @ layer.weight.numpy() + layer.bias.numpy()

    q, k, v = (apply(part, x).reshape(*x.shape[:2], heads, -1) for part in (net.q, net.k, net.v))
    return apply(net.out, expected("scaled queries", q, k, v, 1.5 * mask.astype(np.float64))[0])


def calls_of(fast):
    return [executable.arena.calls for executable in fast._executables.values()]


@pytest.mark.usefixtures("emulated_device")
class TestOnCuda:
    #: 16 bits would lose the differences between these.
    MASK = 300 + normal(2, 1, 1, 21, seed=1)

    @pytest.mark.parametrize(
        ("dtype", "tolerance"),
        [("float32", 2e-5), ("float16", 2**-9), pytest.param("bfloat16", 2**-6, marks=slow)],
    )
    def test_a_layer_is_two_products_and_attention(self, dtype, tolerance):
        net, x = encoder(), normal(2, 21, 16)
        fast = gg.compile(net, dtype)
        assert_close(fast(x, self.MASK).numpy(), encoded(net, x, self.MASK), tolerance)
        (calls,) = calls_of(fast)
        joined, attend, last = (call for call in calls if call.kernel != "fused")
        assert (joined.out.shape, attend.kernel, last.kernel) == ((42, 48), "attention", "matmul")
        types = [name_of(x.dtype) for x in (*attend.args[:4], attend.out)]
        assert types == [dtype] * 3 + ["float32", dtype]

    @pytest.mark.parametrize("part", ["q", "v"])
    def test_an_overflow_of_a_projection_is_reported(self, part):
        net = encoder()
        getattr(net, part).bias.set_value(np.full(16, 1e5, np.float32))
        with pytest.raises(OutOfRangeError, match="overflows float16"):
            gg.compile(net, "float16")(normal(2, 21, 16), self.MASK).numpy()

    def test_joined_weights_are_shared_between_shapes_and_follow_changes(self):
        net, x, mask = encoder(), normal(2, 21, 16), self.MASK - 300
        fast = gg.compile(net)
        for n in (1, 2):
            fast(x[:n], mask[:n])
        first, second = (next(c for c in calls if c.kernel == "matmul") for calls in calls_of(fast))
        assert first.args[1] is second.args[1]
        for seed in (2, 3, 4):
            net.v.weight.set_value(normal(16, 16, seed=seed))
            assert_close(fast(x, mask).numpy(), encoded(net, x, mask))

    def test_a_projection_that_is_fetched_stays_apart(self):
        net, x, mask = encoder(shows_keys=True), normal(2, 21, 16), self.MASK - 300
        fast = gg.compile(net)
        assert_close(fast(x, mask)[0].numpy(), encoded(net, x, mask))
        widths = [call.out.shape[1] for call in calls_of(fast)[0] if call.kernel == "matmul"]
        assert widths == [32, 16, 16]


def test_a_layer_of_bert_base_in_float16(idle_device):
    idle_device.processors = 132
    fast, inputs = gg.compile(encoder(768, 12), "float16"), (normal(1, 128, 768), normal(128))
    fast(*inputs)
    with idle_device.counting() as counts:
        fast(*inputs)
    assert (counts.kernels["matmul"], counts.kernels["attention"]) == (2, 1)
    assert "softmax" not in counts.kernels
