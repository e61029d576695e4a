"""attention.cu against float64: on a GPU, or else in the emulator's checked mode."""

import itertools

import numpy as np
import pytest

from gpugraph.backends import layout
from gpugraph.backends.base import NarrowedCall
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks.selfcheck import VARIANTS
from gpugraph.backends.cuda.emulator.device import IdleDevice
from gpugraph.backends.cuda.products import attention_tiles
from gpugraph.backends.cuda.products.attention_tiles import Problem
from gpugraph.backends.cuda.products.tensor_tiling import Card
from gpugraph.backends.layout import HEADS_INSIDE
from gpugraph.backends.precision import BFLOAT16, name_of
from gpugraph.errors import OutOfRangeError, PerformanceWarning
from tests.backends.checks import scattered, shifted, upload
from tests.backends.cuda.formats import FLOAT, HALF, decode, encode
from tests.backends.cuda.test_selfcheck import edited, intercept

slow = pytest.mark.slow
#: One rounding of the weights and one of the result; in float32, those of the scores too.
TOLERANCES = {FLOAT: 4e-6, HALF: 2**-10, BFLOAT16: 2**-7}
SCALE = 0.25


def force(monkeypatch, key_warps, **changes):
    plans = attention_tiles.plans

    def forced(card, problem):
        recipe = plans(card, problem)[0].recipe._replace(key_warps=key_warps, **changes)
        return [attention_tiles.bind(recipe, problem)]

    monkeypatch.setattr(attention_tiles, "plans", forced)


def operands(rng, dtype, rows, keys, depth, width, batch=1, heads=2):
    """With the heads inside, as projections give them."""
    return [
        encode(rng.standard_normal((batch, n, heads, d)), dtype).swapaxes(1, 2)
        for n, d in ((rows, depth), (keys, depth), (keys, width))
    ]


def formula(q, k, v, mask, floor=-64.0):
    with np.errstate(all="ignore"):
        scores = SCALE * decode(q) @ decode(k).swapaxes(2, 3)
        if mask is not None:  # where a large number absorbs the scores, as in float32
            scores = np.where(np.abs(decode(mask)) > 1e8, 0 * scores, scores) + decode(mask)
        powers = np.exp(np.maximum(scores - scores.max(3, keepdims=True), floor))
        return powers / powers.sum(3, keepdims=True) @ decode(v)


def attend(gpu, q, k, v, mask=None, result=None, floor=-64.0):
    given = [upload(gpu, x) for x in (q, k, v)]
    if mask is not None:
        mask = gpu.broadcast_to(upload(gpu, mask), (*q.shape[:3], k.shape[2]))
    out = gpu.empty((*q.shape[:3], v.shape[3]), result or q.dtype, HEADS_INSIDE)
    return decode(gpu.to_host(gpu.attention(*given, mask, SCALE, floor, out=out)))


def check(gpu, q, k, v, mask=None, result=None, floor=-64.0, kernels=1):
    with gpu.device.counting() as counts:
        found = attend(gpu, q, k, v, mask, result, floor)
    expected = formula(q, k, v, mask, floor)
    limit = TOLERANCES[q.dtype] * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=limit)
    assert kernels is None or counts.kernels["attention"] == kernels


def variants(*dtypes):
    """Only the first tile of each is quick, in turns."""
    return [
        pytest.param(
            dtype, warps, id=f"{name_of(dtype)}-{warps}", marks=[slow] * (i > 1 or i % 2 != j)
        )
        for (i, dtype), (j, warps) in itertools.product(enumerate(dtypes), enumerate((1, 4)))
    ]


EVERY_TILE = pytest.mark.parametrize(("dtype", "warps"), variants(FLOAT, HALF, BFLOAT16))


@EVERY_TILE
def test_ragged_lengths_and_broadcast_masks(strict, rng, monkeypatch, dtype, warps):
    force(monkeypatch, warps)
    for rows, keys, mask in [
        (67, 150, (2, 1, 1, 150)),
        (1, 1, (1, 1, 1, 1)),
        (17, 128, (1, 2, 17, 128)),
        (5, 33, (2, 1, 5, 1)),
    ]:
        given = operands(rng, dtype, rows, keys, 24, 16, batch=2)
        check(strict, *given, rng.standard_normal(mask).astype(FLOAT))


@EVERY_TILE
def test_rows_and_keys_that_are_masked(strict, rng, monkeypatch, dtype, warps):
    force(monkeypatch, warps)
    given, mask = operands(rng, dtype, 12, 300, 24, 16, heads=1), np.zeros((12, 300), FLOAT)
    for i, value in enumerate((-np.inf, -1e9, np.finfo(FLOAT).min)):
        mask[3 * i] = mask[3 * i + 1, :297] = mask[3 * i + 2, 2:] = value
    mask[9, :200], mask[10, 100:], mask[11, 7] = -1e4, -1e4, np.inf
    check(strict, *given, mask)
    assert np.isnan(formula(*given, mask)[0, 0, :, 0]).nonzero()[0].tolist() == [0, 11]
    # float32 has steps of 2**-10 there, so a weight is off by up to that much.
    found = attend(strict, *given, np.full((1, 300), -1e4, FLOAT))
    np.testing.assert_allclose(found, formula(*given, None), atol=2**-10 + TOLERANCES[dtype])


@EVERY_TILE
def test_nan_spreads_as_in_the_formula(strict, rng, monkeypatch, dtype, warps):
    force(monkeypatch, warps)
    q, k, v = operands(rng, dtype, 5, 140, 24, 16, heads=4)
    mask = np.zeros((1, 4, 5, 140), FLOAT)
    mask[..., 3] = -np.inf  # which hides no NaN
    q[0, 0, 1, 2] = k[0, 1, 3, 0] = v[0, 2, 3, 5] = encode(np.array([np.nan]), dtype)[0]
    mask[0, 3, 4, 139] = np.nan
    check(strict, q, k, v, mask)


@pytest.mark.parametrize(("dtype", "warps"), variants(FLOAT, BFLOAT16))
def test_a_masked_key_has_the_weight_of_the_floor(strict, rng, monkeypatch, dtype, warps):
    """Wherever it lies. The logarithm of such a result is finite."""
    force(monkeypatch, warps)
    q, k, v = operands(rng, dtype, 3, 300, 24, 16, heads=1)
    mask = np.zeros((3, 300), FLOAT)
    mask[0, :16], mask[1, :200], mask[2, :290] = -np.inf, -1e4, -np.inf
    v[0, 0] = encode(np.eye(300, 16), dtype)
    expected = formula(q, k, v, mask)
    assert 0 < expected.min() <= expected.max() < 2e-28
    np.testing.assert_allclose(attend(strict, q, k, v, mask), expected, 2 * TOLERANCES[dtype])


@slow
@pytest.mark.parametrize(("dtype", "warps"), variants(FLOAT, HALF))
@pytest.mark.parametrize(("depth", "width"), [(64, 64), (80, 40), (8, 128), (15, 15), (1, 33)])
def test_sizes_of_heads(strict, rng, monkeypatch, dtype, warps, depth, width):
    force(monkeypatch, warps)
    check(strict, *operands(rng, dtype, 70, 131, depth, width), result=FLOAT)


@pytest.mark.parametrize("dtype", [HALF, pytest.param(FLOAT, marks=slow)], ids=name_of)
def test_any_strides(strict, rng, dtype):
    q, k, v = map(np.ascontiguousarray, operands(rng, dtype, 19, 40, 24, 16, batch=2))
    mask = rng.standard_normal((2, 2, 40, 19)).astype(dtype).swapaxes(2, 3)
    columns = np.ascontiguousarray(k.swapaxes(2, 3)).swapaxes(2, 3)
    check(strict, shifted(q), columns, scattered(v), mask)
    check(strict, shifted(q)[:, :, ::-1], np.broadcast_to(k[:, :1], k.shape), v[::-1], mask)


@slow
@pytest.mark.parametrize(("dtype", "warps"), variants(FLOAT, HALF, BFLOAT16))
def test_older_cards(strict, rng, monkeypatch, dtype, warps):
    force(monkeypatch, warps, recent=False)
    check(strict, *operands(rng, dtype, 67, 70, 64, 40), encode(rng.standard_normal(70), dtype))


def test_scores_beyond_float16_and_the_largest_values_are_no_overflow(strict, rng):
    q, k, v = operands(rng, HALF, 9, 140, 24, 16)
    v[..., 0], mask = 65504, np.zeros(140, FLOAT)
    with strict.complaints.of_overflow("attention"):
        assert (attend(strict, q, k, v, mask)[..., 0] == 65504).all()
        q, k = np.round(q * 4) * 64, np.round(k * 4) * 64
        assert (decode(q) @ decode(k).swapaxes(2, 3)).max() > 4 * 65504
        check(strict, q, k, v, mask)


@slow
def test_an_overflow_of_the_result_is_reported(strict):
    q, v = strict.full((1, 1, 4, 8), 0, BFLOAT16), strict.full((1, 1, 4, 8), 1e5, BFLOAT16)
    out = strict.empty(v.shape, HALF, HEADS_INSIDE)
    call = NarrowedCall("attention", (q, q, v, None, 1.0, -64.0), out)
    call.what = "the result"
    strict.plan([call])
    with pytest.raises(OutOfRangeError, match="the result overflows"):
        strict.synchronize()


def test_the_formula_serves_what_the_kernel_cannot(fresh, rng):
    check(fresh, *operands(rng, FLOAT, 5, 9, 8, 8), floor=-1.0, kernels=0)
    check(fresh, *operands(rng, FLOAT, 5, 9, 8, 136), kernels=0)


@pytest.mark.parametrize("dtype", [HALF, pytest.param(FLOAT, marks=slow)], ids=name_of)
def test_a_faulty_kernel_gives_way_to_the_formula(fresh, rng, monkeypatch, tmp_path, dtype):
    monkeypatch.setenv("GPUGRAPH_CACHE_DIR", str(tmp_path))
    force(monkeypatch, 4)
    fault = edited("attention", "warp.shrink(i, weight(seen.tops[i]));", "")
    intercept(monkeypatch, fresh.device, fault)
    with pytest.warns(PerformanceWarning, match="attention .* fails its self-check"):
        check(fresh, *operands(rng, dtype, 5, 140, 8, 8), np.ones(140, FLOAT), kernels=0)


def test_what_is_declined():
    gpu = CudaBackend(IdleDevice())
    gpu.device.processors = 132

    def offered(scores, head, dtype=FLOAT):
        return gpu.offers_attention(scores, head, head, dtype, dtype)

    assert offered((1, 12, 128, 128), 64)
    assert offered((64, 8, 1, 8192), 128, HALF)
    assert not offered((1, 8, 1, 8192), 64)
    assert not offered((1, 1, 4096, 4096), 512)
    assert not offered((1, 12, 128, 128), 64, np.dtype(np.float64))
    gpu.device.capability = 75
    assert [offered((1, 12, 128, 128), head) for head in (64, 128)] == [True, False]


def test_only_a_head_must_be_within_the_reach_of_32_bits():
    def served(shape):
        x = layout.dense(shape, HALF, HEADS_INSIDE)
        return bool(attention_tiles.plans(Card(90, 132), Problem(x, x, x, None, x)))

    assert served((2**16, 16, 1024, 64))
    assert not served((1, 2**16, 1024, 64))


@pytest.mark.parametrize(("batch", "blocks"), [(1, 96), (32, 768)])
def test_short_tiles_fill_the_card_at_a_small_batch(batch, blocks):
    gpu = CudaBackend(IdleDevice())
    gpu.device.processors = 132
    x = gpu.empty((batch, 12, 128, 64), HALF, HEADS_INSIDE)
    (command,) = gpu.record(lambda: gpu.attention(x, x, x, None, SCALE, -64.0)).commands
    assert command.blocks == blocks


@slow
@pytest.mark.parametrize("name", ["tiled attention", "tensor-core attention"])
def test_the_examples_of_the_self_check_pass(checked, name):
    variant = VARIANTS[name]
    assert [variant.judge(checked, key) for key in variant.examples] == [""] * len(variant.examples)
