"""Native convolution and matmul at every SIMD level."""

import math
from unittest import mock

import numpy as np
import pytest

from gpugraph.backends.base import Epilogue, Window
from gpugraph.backends.formula import ACTIVATIONS as FUSABLE
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.ops.math.unary import GELUS
from tests.backends.cpu.support import (
    ACTIVATIONS,
    ANY_ORDER,
    REFERENCE,
    assert_close,
    check,
    normal,
    operand,
    pick,
    random_epilogue,
    random_window,
)

SAME = Window((3, 3), before=(1, 1), after=(1, 1))


def check_convolution(backend, rng, window, image, groups, inputs, outputs, batch=2):
    x = operand(rng, (batch, groups * inputs, *image))
    scale = 1 / math.sqrt(inputs * math.prod(window.size))
    weight = operand(rng, (groups * outputs, inputs, *window.size), scale)
    if rng.integers(2):
        backend.freeze(weight)
    dy = operand(rng, (batch, len(weight), *window.positions(image)))
    epilogue = random_epilogue(rng, dy.shape, len(weight))
    check(backend, "conv2d", x, weight, window, groups, epilogue, order=CHANNELS_LAST)
    check(backend, "conv2d_data_grad", dy, weight, window, groups, image, order=CHANNELS_LAST)
    check(backend, "conv2d_weight_grad", x, dy, window, groups, order=ANY_ORDER)


@pytest.fixture(params=[2, 4])
def winograd(request, native, monkeypatch):
    """A backend that uses one tile size for every convolution it is given."""
    for choice in ("winograd_tile", "weight_grad_tile"):
        monkeypatch.setattr(f"gpugraph.backends.cpu.estimates.{choice}", lambda *_: request.param)
    return native


def test_every_activation_is_covered():
    assert set(ACTIVATIONS) == {None, *FUSABLE, *GELUS}


def test_random_convolutions(native, rng):
    for _ in range(70):
        inputs, outputs = pick(rng, (1, 3, 7, 16, 21)), pick(rng, (1, 5, 8, 16, 24, 48, 67, 96))
        groups = pick(rng, (1, 1, 2, 3))
        check_convolution(native, rng, *random_window(rng), groups, inputs, outputs)


@pytest.mark.parametrize("outputs", [3, 8, 16, 32])
def test_narrow_convolutions_without_padding_at_every_width(native, rng, outputs):
    for width in [*range(1, 20), 131]:
        window = Window(pick(rng, [(1, 1), (3, 3), (2, 5)]), pick(rng, [(1, 1), (2, 2), (1, 3)]))
        counts = pick(rng, (2, 3, 9)), width
        image = [
            (n - 1) * s + k for n, s, k in zip(counts, window.stride, window.size, strict=True)
        ]
        check_convolution(native, rng, window, tuple(image), 1, pick(rng, (1, 3, 9)), outputs, 3)


@pytest.mark.parametrize("name", GELUS)
def test_gelu_in_an_epilogue_is_accurate(native, name):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 7, 20_000)])
    x, one = np.concatenate([sizes, -sizes]).astype(np.float32)[None], np.ones((1, 1), np.float32)
    epilogue = Epilogue(activation=name)
    expected = REFERENCE.matmul(one.astype(np.float64), x.astype(np.float64), epilogue)
    errors = abs(native.matmul(one, x, epilogue) - expected)
    assert (errors <= 2e-7 * abs(x)).all()


@pytest.mark.parametrize("outputs", [1, 2, 3, 4, 7])
def test_convolutions_with_few_outputs(native, rng, outputs):
    for inputs in (16, 37, 64, 64, 1100):
        check_convolution(native, rng, *random_window(rng), 1, inputs, outputs)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 2), (2, 1), (2, 2), (1, 4), (3, 1)])
def test_convolutions_in_tiny_groups(native, rng, inputs, outputs):
    for groups in (2, 9, 32):
        check_convolution(native, rng, *random_window(rng), groups, inputs, outputs)


@pytest.mark.parametrize("inputs", [1, 5])
def test_windows_as_wide_or_as_tall_as_the_image(native, rng, inputs):
    for _ in range(30):
        window, image = random_window(rng)
        whole = pick(rng, [(0,), (1,), (0, 1)])
        size = tuple(n if i in whole else window.size[i] for i, n in enumerate(image))
        keeps = [int(i not in whole or rng.integers(4) == 0) for i in (0, 1)]
        before, after = ((pads[0] * keeps[0], pads[1] * keeps[1]) for pads in window[2:4])
        dilation = tuple(1 if i in whole else n for i, n in enumerate(window.dilation))
        window = Window(size, window.stride, before, after, dilation)
        check_convolution(native, rng, window, image, 1, inputs, 20)


def test_long_windows_with_long_strides(native, rng):
    for _ in range(40):
        size, stride, before, after = (rng.integers(low, [4, 24]) for low in (1, 1, 0, 0))
        window = Window(*(tuple(x.tolist()) for x in (size, stride, before, after)))
        image = tuple((size + rng.integers(0, [5, 70])).tolist())
        check_convolution(native, rng, window, image, 1, pick(rng, (1, 3, 16)), 20)


def test_random_depthwise_convolutions(native, rng):
    for _ in range(60):
        check_convolution(native, rng, *random_window(rng), pick(rng, (2, 7, 16, 19, 40)), 1, 1)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
def test_common_depthwise_windows_at_every_width(native, rng, size, stride):
    window = Window((size, size), (stride, stride), (size // 2,) * 2, (size // 2,) * 2)
    for width in (1, 2, 3, 6, 7, 8, 9, 14, 15, 16, 23):
        check_convolution(native, rng, window, (3, width * stride), 20, 1, 1, batch=1)


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_3x3_at_every_height_and_padding(native, rng, stride):
    for height in range(3, 20):
        before, after = rng.integers(4, size=(2, 2)).tolist()
        window = Window((3, 3), (stride, stride), tuple(before), tuple(after))
        check_convolution(native, rng, window, (height, pick(rng, (3, 10))), 37, 1, 1)


def test_shallow_sums_over_long_rows(native, rng):
    for outputs in (1, 9, 16, 24, 40, 64, 70, 96, 144):
        window, (height, _) = random_window(rng)
        for each in (window, Window((1, 1))):
            image = height, pick(rng, (37, 61, 150))
            check_convolution(native, rng, each, image, pick(rng, (1, 2)), 11, outputs, batch=1)


@pytest.mark.parametrize(
    ("window", "image", "inputs", "outputs"),
    [
        (Window((1, 1)), (9, 9), 2100, 83),  # several passes over the channels
        (Window((3, 3), (2, 2), (1, 1), (1, 1)), (7, 7), 300, 150),  # and over the taps
        (Window((9, 9), before=(4, 4), after=(4, 4)), (6, 6), 9, 9),  # more taps than a pass holds
        (Window((7, 7), (2, 2), (3, 3), (3, 3)), (61, 61), 3, 64),  # a stem, in several slabs
        (SAME, (44, 44), 136, 8),  # a weight gradient in several parts
        (SAME, (14, 14), 64, 64),  # whichever algorithm is chosen
    ],
)
def test_large_convolutions(native, rng, window, image, inputs, outputs):
    check_convolution(native, rng, window, image, 1, inputs, outputs)


def test_windows_that_tile_the_image(native, rng):
    for size, image in [((2, 2), (6, 14)), ((3, 2), (3, 2)), ((1, 4), (5, 8)), ((2, 2), (7, 6))]:
        for inputs in (1, 24):
            check_convolution(native, rng, Window(size, size), image, 1, inputs, 9)


def test_winograd(winograd, rng):
    for _ in range(10):
        window, _ = random_window(rng)
        window = Window((3, 3), before=window.before, after=window.after)
        image = pick(rng, (3, 7, 14, 26)), pick(rng, (3, 4, 9, 21))
        inputs, outputs = pick(rng, (16, 48, 80)), pick(rng, (16, 80, 144))
        check_convolution(winograd, rng, window, image, 1, inputs, outputs)


@pytest.mark.parametrize("size", [(3, 3), (5, 5), (1, 3), (3, 1), (1, 5), (5, 1), (1, 7), (7, 1)])
def test_winograd_with_other_windows_and_dilations(winograd, rng, monkeypatch, size):
    monkeypatch.setattr("gpugraph.backends.cpu.estimates.weight_grad_tile", lambda *_: 0)
    if size == (5, 5) or 7 in size:
        monkeypatch.setattr("gpugraph.backends.cpu.estimates.winograd_tile", lambda *_: 2)
    for dilation in [(1, 1), (2, 3), (6, 2)]:
        before, after = (tuple(x) for x in rng.integers(4, size=(2, 2)).tolist())
        window = Window(size, before=before, after=after, dilation=dilation)
        image = [
            (n - 1) * d + pick(rng, (1, 2, 9, 14)) for n, d in zip(size, dilation, strict=True)
        ]
        check_convolution(winograd, rng, window, tuple(image), 1, pick(rng, (16, 21)), 67)


def test_winograd_with_channels_that_fit_no_vector(winograd, rng, monkeypatch):
    monkeypatch.setattr("gpugraph.backends.cpu.estimates.weight_grad_tile", lambda *_: 0)
    for inputs, outputs in [(17, 16), (16, 19), (24, 24), (37, 67), (70, 131)]:
        check_convolution(winograd, rng, SAME, (9, 14), 1, inputs, outputs)
    x, weight = normal(rng, (1, 21, 9, 9)), normal(rng, (1, 21, 3, 3), 0.1)
    check(winograd, "conv2d", x, weight, SAME, 1, order=CHANNELS_LAST)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 2e38])
def test_winograd_keeps_extreme_values_in_their_place(winograd, rng, value):
    x, weight = normal(rng, (1, 16, 12, 12)), normal(rng, (16, 16, 3, 3), 0.1)
    x[0, 3, 5, 6] = value
    epilogue = Epilogue(activation="relu")
    actual = winograd.conv2d(x, weight, SAME, 1, epilogue)
    expected = REFERENCE.conv2d(x, weight, SAME, 1, epilogue)
    assert_close(actual, expected)
    if not np.isfinite(value):
        assert_close(actual[:, :, :4], expected[:, :, :4])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(1, 9, 67), (19, 1, 1)])
def test_nan_and_infinity_pass_the_epilogue(native, rng, activation, groups, inputs, outputs):
    x = normal(rng, (1, groups * inputs, 9, 9))
    x[0, 0, 1, 1], x[0, -1, 7, 1], x[0, 2, 4, 7] = np.nan, np.inf, -np.inf
    weight = normal(rng, (groups * outputs, inputs, 3, 3), 0.1)
    epilogue = Epilogue(None, None, activation, ACTIVATIONS[activation])
    result = check(native, "conv2d", x, weight, SAME, groups, epilogue, order=CHANNELS_LAST)
    assert np.isnan(result[0, 0, 1, 1])


def test_a_limit_that_is_nan_spreads(native, rng):
    epilogue = Epilogue(activation="clip", parameters=(0.0, math.nan))
    assert np.isnan(native.matmul(normal(rng, (7, 3)), normal(rng, (3, 16)), epilogue)).all()


def test_random_matmuls(native, rng):
    for _ in range(150):
        batch = pick(rng, ((), (), (1,), (3,)))
        m, k = pick(rng, (1, 1, 2, 4, 5, 13, 70)), pick(rng, (1, 2, 9, 64, 131, 1100))
        n = pick(rng, (1, 3, 16, 24, 64, 77, 300))
        a, b = operand(rng, (*batch, m, k)), operand(rng, (*batch, k, n), k**-0.5)
        if batch and rng.integers(3) == 0:
            b = np.broadcast_to(b[:1], b.shape)
        if rng.integers(5) == 0:
            a = np.broadcast_to(a[..., :1, :], a.shape)
        if rng.integers(3) == 0:
            native.freeze(b)
        check(native, "matmul", a, b, random_epilogue(rng, (*batch, m, n), n))


def test_matrix_by_vector(native, rng):
    for batch in [(), (3,)] * 6:
        check(native, "matmul", operand(rng, (*batch, 300, 45)), operand(rng, (*batch, 45, 1)))


@pytest.mark.parametrize("rows", [1, 6])
def test_long_products_stay_accurate(native, rows):
    a, b = np.full((rows, 100_000), 0.1, np.float32), np.ones((100_000, 2), np.float32)
    check(native, "matmul", a, b, tolerance=2e-5)


def test_only_frozen_weights_are_remembered(native, rng):
    x, weight = normal(rng, (1, 8, 5, 5)), normal(rng, (8, 8, 3, 3))
    first = native.conv2d(x, weight, SAME, 1)
    weight *= 2
    np.testing.assert_array_equal(native.conv2d(x, native.freeze(weight), SAME, 1), 2 * first)
    weight *= 2  # breaks the promise, which shows that the packed form is reused
    np.testing.assert_array_equal(native.conv2d(x, weight, SAME, 1), 2 * first)


def test_large_and_transposed_weights_are_remembered_from_their_second_use(native, rng):
    x, weight = normal(rng, (8, 300)), native.freeze(normal(rng, (310, 300)))
    results = []
    for _ in range(3):
        results.append(native.matmul(x, native.transpose(weight, (1, 0))))
        weight *= 2  # breaks the promise
    np.testing.assert_array_equal(results[1:], [2 * results[0]] * 2)
    del weight
    assert not native._frozen


def test_products_with_a_transposed_left_operand(native, rng):
    for batch, m, k, n in [((), 270, 9, 300), ((), 7, 5000, 19), ((5,), 13, 257, 64)]:
        a, b = normal(rng, (*batch, k, m)), normal(rng, (*batch, k, n))
        with mock.patch.object(native._native, "_copied", side_effect=AssertionError):
            check(native, "matmul", a.swapaxes(-1, -2), b)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weight_gradients_keep_extreme_values_in_their_place(winograd, rng, value):
    x, dy = normal(rng, (1, 16, 9, 9)), normal(rng, (1, 32, 9, 9))
    x[0, 3, 0, 0] = value
    assert np.isfinite(
        check(winograd, "conv2d_weight_grad", x, dy, SAME, 1, order=ANY_ORDER)[:, 3, 2]
    ).all()


def test_a_winograd_weight_gradient_in_several_steps(winograd, rng, monkeypatch):
    monkeypatch.setattr("gpugraph.backends.cpu.gradients._TRANSFORMED_FLOATS", 20_000)
    x, dy = normal(rng, (5, 16, 9, 9)), normal(rng, (5, 32, 9, 9))
    check(winograd, "conv2d_weight_grad", x, dy, SAME, 1, order=ANY_ORDER)


def test_winograd_in_blocks_of_outputs(winograd, rng, monkeypatch):
    monkeypatch.setattr("gpugraph.backends.cpu.convolution._TILE_FLOATS", 20_000)
    for _ in range(6):
        check_convolution(winograd, rng, SAME, (5, 6), 1, pick(rng, (16, 80)), 144)


@pytest.mark.parametrize("outputs", [5, 47, 48, 97, 271])
def test_weight_gradients_over_many_pixels(native, rng, outputs):
    for window in (Window((1, 1)), SAME._replace(stride=(1, 2))):
        x, dy = normal(rng, (2, 20, 19, 23), 0.2), normal(rng, (2, outputs, 19, 23), 0.2)
        dy = dy[..., :: window.stride[1]]
        check(native, "conv2d_weight_grad", x, dy, window, 1, order=ANY_ORDER)


def test_empty_and_foreign_operands_go_to_numpy(native, rng):
    bias = normal(rng, (4,))
    result = native.matmul(normal(rng, (3, 0)), normal(rng, (0, 4)), Epilogue(bias))
    np.testing.assert_array_equal(result, np.tile(bias, (3, 1)))
    weight = normal(rng, (4, 2, 3, 3))
    assert native.conv2d(normal(rng, (0, 2, 5, 5)), weight, SAME, 1).shape == (0, 4, 5, 5)

    unaligned = np.zeros(4 * 36 + 1, np.uint8)[1:].view(np.float32).reshape(6, 6)
    unaligned[...] = np.arange(6)
    for a in (unaligned, unaligned.astype(np.float64), unaligned.astype(np.float16)):
        product = native.matmul(a, a)
        assert product.dtype == a.dtype
        np.testing.assert_array_equal(product, np.tile(15 * np.arange(6), (6, 1)))
