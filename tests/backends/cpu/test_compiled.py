"""What only compiled models use: bands of rows, folded scales, and bfloat16 factors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.backends import cpu
from gpugraph.backends.base import Call, Window
from gpugraph.backends.layout import CHANNELS_LAST, HEADS_INSIDE
from gpugraph.backends.precision import BFLOAT16
from gpugraph.fluid import layers
from tests.backends.cpu.support import (
    REFERENCE,
    assert_close,
    normal,
    operand,
    pick,
    random_epilogue,
    random_window,
    widened,
)
from tests.support import Net

POINT = Window((1, 1))


@pytest.fixture
def kernels(native, monkeypatch):
    """Gives CPUPlace this backend, and lists the kernels that it plans."""
    seen, plan = [], native.plan
    monkeypatch.setattr(gg.CPUPlace(), "_backend", native)
    monkeypatch.setattr(native, "plan", lambda calls: seen.extend(calls) or plan(calls))
    with gg.guard(gg.CPUPlace()):
        yield seen


def small_cache(monkeypatch, floats):
    monkeypatch.setattr("gpugraph.backends.cpu.chains.cache_floats", lambda: floats)


def test_bands_give_the_bits_of_separate_kernels(native, rng, monkeypatch):
    def stage(outputs, inputs, window, groups, last_shape=None):
        epilogue = random_epilogue(rng, last_shape or (), outputs)
        weight = native.freeze(normal(rng, (outputs, inputs, *window.size), 0.3))
        return [
            weight,
            window,
            groups,
            epilogue if last_shape else epilogue._replace(residual=None),
        ]

    for _ in range(40):
        small_cache(monkeypatch, pick(rng, (100, 8000, 30_000)))
        cpu.set_num_threads(pick(rng, (1, 2, 3)))
        window, (height, width) = random_window(rng)
        reach = window.dilation[0] * (window.size[0] - 1)
        if max(window.before[0], window.after[0]) > reach:
            continue
        image, wide = (height + 14, width), pick(rng, (5, 24))
        before, after = pick(rng, [(1, 1), (1, 0), (0, 1)])
        x = operand(rng, (pick(rng, (1, 3)), 9 if before else wide, *image))
        shape = (len(x), 7 if after else wide, *window.positions(image))
        stages = [stage(wide, 9, POINT, 1)] * before
        stages += [stage(wide, 1, window, wide, None if after else shape)]
        stages += [stage(7, wide, POINT, 1, shape)] * after
        out = native.empty(shape, x.dtype, CHANNELS_LAST)
        replay = native.plan([Call("conv2d_chain", (x, stages), out)])
        assert type(replay.__self__).__name__ == "Queue"
        replay()
        np.testing.assert_array_equal(out, native.conv2d_chain(x, stages))
        assert_close(out, REFERENCE.conv2d_chain(widened(x), widened(stages)))


class Block(fluid.dygraph.Layer):
    def __init__(self, shows_middle=False):
        super().__init__()
        self.expand = fluid.dygraph.Conv2D(8, 20, 1)
        self.filter = fluid.dygraph.Conv2D(20, 20, 3, padding=1, groups=20, bias_attr=False)
        self.project = fluid.dygraph.Conv2D(20, 8, 1)
        self.shows_middle = shows_middle

    def forward(self, x):
        wide = layers.hard_swish(self.expand(x) * 1.5 + 0.25) * -0.5 + 2.0
        middle = layers.relu(self.filter(wide) * 3.0 + 1.0) + 0.5
        y = (self.project(middle) + x) * 2.0
        return [y, middle] if self.shows_middle else [y, x]


@pytest.mark.parametrize(
    ("shows_middle", "expected"),
    [(False, ["conv2d_chain", "fused"]), (True, ["conv2d_chain", "conv2d", "fused"])],
)
def test_a_block_with_scales_and_shifts(kernels, rng, monkeypatch, shows_middle, expected):
    small_cache(monkeypatch, 4000)
    block, x = Block(shows_middle), normal(rng, (2, 8, 19, 11))
    for found, eager in zip(gg.compile(block)(x), block(fluid.dygraph.to_variable(x)), strict=True):
        assert_close(found.numpy(), eager.numpy())
    assert [call.kernel for call in kernels] == expected


@pytest.mark.parametrize(
    ("wide", "size", "use", "in_place"),
    [
        (20, 1, "last", 2),
        (20, 1, "again", 1),
        (20, 1, "viewed", 1),
        (20, 1, "as input", 1),
        (20, 3, "last", 0),
        (1100, 1, "last", 0),
    ],
)
def test_a_result_replaces_a_residual_that_nothing_else_needs(
    kernels, rng, wide, size, use, in_place
):
    def forward(net, x):
        first = net.first(x)
        view = layers.transpose(first, [0, 1, 3, 2])
        y = (net.square(first) if use == "as input" else net.narrow(net.widen(first))) + first
        y = net.narrow(net.widen(y)) + y
        return [y, {"again": first, "viewed": view}.get(use, y) * y]

    shapes = {"first": (8, 19, 1), "square": (19, 19, 1), "widen": (19, wide, 1)}
    parts = {name: fluid.dygraph.Conv2D(*shape) for name, shape in shapes.items()}
    net = Net(forward, narrow=fluid.dygraph.Conv2D(wide, 19, size, padding=size // 2), **parts)
    x, model = normal(rng, (2, 8, 9, 9)), gg.compile(net)
    eager = net(gg.to_variable(x))
    for _ in range(2):
        for found, expected in zip(model(x), eager, strict=True):
            assert_close(found.numpy(), expected.numpy())
    residuals = [(call.args[4].residual, call.out) for call in kernels if len(call.args) > 4]
    assert sum(np.shares_memory(*pair) for pair in residuals if pair[0] is not None) == in_place


def test_threads_share_one_compiled_model(kernels, rng, monkeypatch):
    small_cache(monkeypatch, 4000)
    model = gg.compile(Block())
    images = [normal(rng, (1 + i % 2, 8, 19, 11)) for i in range(6)]
    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(lambda x: model(x)[0].numpy(), images * 5))
    for x, y in zip(images * 5, found, strict=True):
        np.testing.assert_array_equal(y, model(x)[0].numpy())


def rounded(x):
    """To eight significant bits, in float64."""
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def test_bfloat16_products_round_their_factors_and_nothing_else(native, rng, monkeypatch):
    offer = native.precision(BFLOAT16)
    factor = rounded if offer.in_kernel else widened
    monkeypatch.setattr("gpugraph.backends.cpu.estimates.winograd_tile", lambda *_: 0)
    for turn in range(40):
        window, image = random_window(rng) if turn else (Window((3, 3)), (5, 9))
        inputs = pick(rng, (1, 3, 16, 21, 32, 49)) if turn else 301
        outputs = pick(rng, (1, 16, 67, 130))
        x = operand(rng, (2, inputs, *image))
        x[0, 0, 0, 0] = pick(rng, (0, 0, np.nan))
        weight = native.freeze(operand(rng, (outputs, inputs, *window.size), 0.05))
        epilogue = random_epilogue(rng, (2, outputs, *window.positions(image)), outputs)
        assert_close(
            native.conv2d(x, weight, window, 1, epilogue, offer.factors),
            REFERENCE.conv2d(factor(x), factor(weight), window, 1, widened(epilogue)),
        )
        a, b = normal(rng, (pick(rng, (1, 7, 300)), inputs)), normal(rng, (inputs, outputs), 0.1)
        epilogue = random_epilogue(rng, (len(a), outputs), outputs)
        assert_close(
            native.matmul(a, native.freeze(b), epilogue, offer.factors),
            REFERENCE.matmul(factor(a), factor(b), widened(epilogue)),
        )


def test_a_model_compiled_for_bfloat16(native, kernels, rng):
    layer, x = fluid.dygraph.Linear(33, 20, act="relu"), normal(rng, (9, 33))
    factor = rounded if native.precision(BFLOAT16).in_kernel else widened
    expected = np.maximum(factor(x) @ factor(layer.weight.numpy()) + layer.bias.numpy(), 0)
    assert_close(gg.compile(layer, dtype="bfloat16")(x).numpy(), expected)
    assert [call.kernel for call in kernels] == ["matmul"]


def test_attention_by_blocks(native, rng, monkeypatch):
    for _ in range(30):
        cache = pick(rng, (100, 20_000, 200_000))
        monkeypatch.setattr("gpugraph.backends.cpu.attention.cache_floats", lambda n=cache: n)
        cpu.set_num_threads(pick(rng, (1, 2, 3)))
        lead, rows = (pick(rng, (1, 2)), pick(rng, (1, 2, 5))), pick(rng, (1, 25, 70))
        keys, depth, width = (pick(rng, (1, 7, 33, 80)) for _ in range(3))
        q, k, v = (operand(rng, (*lead, *n)) for n in [(rows, depth), (keys, depth), (keys, width)])
        mask = normal(rng, (lead[0], 1, pick(rng, (1, rows)), keys))
        mask = pick(rng, [None, np.broadcast_to(mask, (*lead, rows, keys))])
        args = q, k, v, mask, pick(rng, (1.0, 0.2)), -64.0
        out = native.empty((*lead, rows, width), q.dtype, HEADS_INSIDE)
        replay = native.plan([Call("attention", args, out)])
        assert type(replay.__self__).__name__ == "Queue"
        replay()
        scores = args[4] * widened(q) @ k.swapaxes(2, 3) + (0 if mask is None else mask)
        powers = np.exp(scores - scores.max(3, keepdims=True))
        exact = powers / powers.sum(3, keepdims=True) @ v
        assert_close(out, exact)
        assert_close(native.attention(*args), exact)


@pytest.mark.parametrize("size", [2, 3, 4, 8, 16])
def test_small_groups_run_along_the_channels(native, rng, size):
    for _ in range(12):
        groups, (window, image) = pick(rng, (2, 3, 5, 37)), random_window(rng)
        if rng.random() < 0.5:
            window, image = Window((3, 3), pick(rng, [(1, 1), (2, 2)]), (1, 1), (1, 1)), (9, 17)
        x = operand(rng, (2, groups * size, *image))
        weight = normal(rng, (groups * size, size, *window.size)) / size
        shape = (2, groups * size, *window.positions(image))
        args = x, weight, window, groups, random_epilogue(rng, shape, shape[1])
        assert_close(native.conv2d(*args), REFERENCE.conv2d(*map(widened, args)))


def test_a_nan_stays_in_its_group(native, rng):
    x, weight = normal(rng, (1, 32, 9, 9)), normal(rng, (32, 4, 3, 3))
    x[0, 5, 4, 4] = np.nan
    expected = np.zeros((1, 32, 7, 7), bool)
    expected[0, 4:8, 2:5, 2:5] = True
    np.testing.assert_array_equal(np.isnan(native.conv2d(x, weight, Window((3, 3)), 8)), expected)


def test_a_recurrence_takes_its_weights_in_either_order(native, rng):
    x, weight = normal(rng, (2, 300)), native.freeze(normal(rng, (300, 1100)))
    results = [native.empty((2, 1100), x.dtype) for _ in range(3)]
    native.plan([Call("matmul", (x, weight), out) for out in results])()
    assert_close(results[0], widened(x) @ weight)
    for out in results[1:]:
        np.testing.assert_array_equal(out, results[0])


@pytest.mark.parametrize(
    ("use", "copies"), [("once", 1), ("fetched", 1), ("again", 2), ("twice", 3), ("added", 2)]
)
def test_parts_are_stored_in_their_concatenation(kernels, rng, use, copies):
    def forward(net, x):
        wide, point = layers.relu(net.wide(x)), net.point(x)
        point = point + x if use == "added" else point
        pooled = layers.pool2d(x, 3, "max", 1, 1)
        inner = layers.concat([wide, point, *[point] * (use == "twice")], 1)
        whole = layers.concat([x, inner, pooled], 1)
        return [whole * 2.0, {"fetched": point, "again": point * 3.0}.get(use, x)]

    convolution = fluid.dygraph.Conv2D
    net = Net(forward, wide=convolution(18, 21, 3, padding=1), point=convolution(18, 18, 1))
    x, fast = normal(rng, (2, 18, 13, 11)), gg.compile(net)
    for _ in range(3):
        for found, eager in zip(fast(x), net(fluid.dygraph.to_variable(x)), strict=True):
            assert_close(found.numpy(), eager.numpy())
    names = [call.kernel for call in kernels]
    assert (names.count("concat"), names.count("copy")) == (0, copies)


@pytest.mark.parametrize(("overlap", "formulas"), [(0, 1), (3, 2)])
def test_gates_join_the_formula_that_reads_their_slices(kernels, rng, overlap, formulas):
    def forward(net, x):
        gates = layers.sigmoid(x)
        return gates[:, : 4 + overlap] * gates[:, 5 - overlap :]

    x, fast = normal(rng, (3, 9)), gg.compile(Net(forward))
    gates = 1 / (1 + np.exp(-widened(x)))
    for _ in range(3):
        assert_close(fast(x).numpy(), gates[:, : 4 + overlap] * gates[:, 5 - overlap :])
    assert [call.kernel for call in kernels] == ["fused"] * formulas
