"""Batch norm with its shortcut, and with sums from the convolution before it, against float64: on
a GPU, or else in the emulator's checked mode."""

import copy
from collections import Counter

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.backends import precision
from gpugraph.backends.base import Call, Epilogue, Window
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks import check_all, norm_cases, product_cases
from gpugraph.backends.cuda.launch import autotune, geometry
from gpugraph.backends.cuda.products import selection, tensor_tiling, tiling
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.backends.norms import Norm
from gpugraph.backends.precision import BFLOAT16
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Layer, LayerList, Sequential
from tests.backends.checks import REFERENCE, TOLERANCES, channels_last, upload
from tests.backends.cuda import variants
from tests.backends.cuda.formats import FLOAT, HALF, decode, encode
from tests.backends.cuda.stand_ins import Bench, Library
from tests.backends.cuda.test_selfcheck import intercept
from tests.backends.cuda.test_tensor_cores import whole
from tests.backends.norm_checks import IMAGES, normalised
from tests.backends.test_products import SAME
from tests.graph.test_training_steps import plans

slow = pytest.mark.slow
DOUBLE, POINTWISE = np.dtype(np.float64), Window((1, 1))
#: In bfloat16, two roundings of half a unit in the last place.
SHARES = {FLOAT: TOLERANCES["float32"], HALF: TOLERANCES["float16"], BFLOAT16: 2**-7}
TALLYING = [
    *((FLOAT, tile) for tile in tiling.TILES if tile.own_m == 8),
    *((BFLOAT16, tile) for tile in tensor_tiling.TILES[16] if tile.m >= 64),
    (HALF, tensor_tiling.TILES[16][2]),
    (FLOAT, tensor_tiling.TILES[16][1]),
    (FLOAT, tensor_tiling.TILES[16][5]),
]


def assert_close(gpu, result, expected):
    found = gpu.to_host(result)
    tolerance = SHARES[found.dtype] * np.abs(expected).max()
    np.testing.assert_allclose(decode(found), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("image", "dtype"),
    [
        ("channels last", BFLOAT16),
        *(pytest.param(image, FLOAT, marks=slow) for image in IMAGES),
        pytest.param("planes", HALF, marks=slow),
    ],
)
def test_a_shortcut_and_its_gradient(strict, rng, image, dtype):
    shape, axis, arranged = IMAGES[image]
    stored = [encode(rng.standard_normal(shape), dtype) for _ in range(4)]
    x, added, first, second = map(decode, stored)
    given, residual, dy, other = (
        upload(strict, each if i % 2 else arranged(each)) for i, each in enumerate(stored)
    )
    vectors = np.abs(rng.standard_normal((4, shape[axis]), FLOAT))
    axes = tuple(a for a in range(x.ndim) if a != axis)
    scale, bias, mean, variance = (np.expand_dims(v, axes) for v in vectors.astype(DOUBLE))
    norm = Norm(axis, *map(strict.from_host, vectors), 0.01, "relu")
    frozen = (x - mean) / np.sqrt(variance + 0.01) * scale + bias
    assert_close(strict, strict.batch_norm(given, norm, residual), np.maximum(frozen + added, 0))

    y, found = strict.batch_norm_training(given, norm, 0.9, residual)
    norm = norm._replace(mean=found.mean, variance=found.variance, activation=None)
    for others, total in (([], first), ([other], decode(encode(first + second, dtype)))):
        g = total * (decode(strict.to_host(y)) > 0)
        unit, dx = normalised(x, g * scale, axes, 0.01)
        *results, gated = strict.batch_norm_grad(given, dy, norm, True, True, y, *others)
        np.testing.assert_array_equal(decode(strict.to_host(gated)), g)
        for pair in zip(results, (dx, (g * unit).sum(axes), g.sum(axes)), strict=True):
            assert_close(strict, *pair)
    assert_close(strict, y, np.maximum(unit * scale + bias + added, 0))


def force(monkeypatch, tile, splits=1):
    monkeypatch.setattr(selection, "_engines", lambda *_: [[tiling.Choice(tile, splits)]])


def summing(gpu, x, weight, window, groups, bias):
    """The call, for arrays on the device."""
    shape = (x.shape[0], weight.shape[0], *window.positions(x.shape[2:]))
    sums = gpu.empty(gpu.room_for_sums(shape, x.dtype), DOUBLE)
    out = [gpu.empty(shape, x.dtype, CHANNELS_LAST), sums]
    return Call("conv2d_with_sums", (x, weight, window, groups, bias), out)


def check_statistics(gpu, dtype, x, weight, window, groups=1, bias=None):
    """The sums must be exact in float32. Returns what found the statistics."""
    expected = REFERENCE.conv2d(x, weight, window, groups, Epilogue(bias))
    expected = decode(encode(expected, dtype))
    x, weight = (upload(gpu, channels_last(encode(each, dtype))) for each in (x, weight))
    bias = None if bias is None else gpu.from_host(bias.astype(FLOAT))
    call = summing(gpu, x, weight, window, groups, bias)
    replay, (y, sums) = gpu.plan([call]), call.out
    first = gpu.to_host(sums)
    replay()
    np.testing.assert_array_equal(gpu.to_host(sums), first)
    np.testing.assert_array_equal(decode(gpu.to_host(y)), expected)

    norm = Norm(1, *[gpu.from_host(np.ones(y.shape[1], FLOAT))] * 4, 1e-5)
    _, found = gpu.batch_norm_training(y, norm, 0.9, None, sums)
    with np.errstate(invalid="ignore"):
        mean, variance = expected.mean((0, 2, 3)), expected.var((0, 2, 3))
    np.testing.assert_allclose(gpu.to_host(found.mean), mean, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(gpu.to_host(found.variance), variance, rtol=1e-5)
    return replay.recording.commands[-1].kernel.settings["PASS"]


@slow
@pytest.mark.parametrize(("dtype", "tile"), TALLYING, ids=str)
def test_each_tile_tallies_what_it_stores(strict, rng, monkeypatch, dtype, tile):
    if isinstance(tile, tiling.TensorTile):
        card = tensor_tiling.Card(strict.device.capability, 1)
        if card.capability < 80 or tile.shared_bytes > card.shared_bytes:
            pytest.skip("this GPU cannot run the tile")
    force(monkeypatch, tile)
    x, bias = whole(rng, 3, 16, 9, 11) * 5, whole(rng, 272) + 0.5
    found = [
        check_statistics(strict, dtype, x, whole(rng, 272, 8, 3, 3), SAME, 2, bias),
        check_statistics(strict, dtype, x, whole(rng, 37, 16, 1, 1), POINTWISE),
        check_statistics(strict, dtype, x[:1, :, :1, :2], whole(rng, 1, 16, 1, 1), POINTWISE),
    ]
    assert found == ["TALLIES"] * 3


@pytest.mark.parametrize(
    "tile", [pytest.param(TALLYING[0][1], marks=slow), tensor_tiling.TILES[16][3]], ids=str
)
def test_means_far_from_zero_outliers_and_nan(strict, rng, monkeypatch, tile):
    if isinstance(tile, tiling.TensorTile) and strict.device.capability < 80:
        pytest.skip("needs tensor cores of sm_80")
    force(monkeypatch, tile)
    x, weight = np.round(rng.standard_normal((2, 8, 23, 21)) * 16) / 16, np.eye(8)[..., None, None]
    x[0, 1, 0, 0], x[:, 2] = 300, 0
    bias = np.array([1e4, 0, 1e6 + 0.5, np.nan, -5e5, 0, 0, 0])
    assert check_statistics(strict, FLOAT, x, weight, POINTWISE, 1, bias) == "TALLIES"


@slow
@pytest.mark.parametrize("why", ["splits", "its check", "depthwise", "thin groups"])
def test_the_result_is_read_where_nothing_is_tallied(strict, rng, monkeypatch, why):
    groups = {"depthwise": 16, "thin groups": 4}.get(why, 1)
    if groups == 1:
        force(monkeypatch, TALLYING[0][1], 2 if why == "splits" else 1)
    if why == "its check":
        monkeypatch.setattr(product_cases._TILED_TALLIES, "passes", lambda *_: False)
    x, weight = whole(rng, 2, 16, 9, 11), whole(rng, 16, 16 // groups, 3, 3)
    assert check_statistics(strict, FLOAT, x, weight, SAME, groups, whole(rng, 16)) == "SUMS"


@slow
@pytest.mark.parametrize(("reading", "expected"), [(0.5, "SUMS"), (2, "TALLIES")])
def test_a_library_must_gain_more_than_the_second_read_costs(
    rng, monkeypatch, name, reading, expected
):
    force(monkeypatch, TALLYING[0][1])
    monkeypatch.setattr(precision, "switches", precision.Switches(False, False))
    monkeypatch.setattr(selection, "_CANDIDATES", 1)
    monkeypatch.setattr(check_all, "try_apart", lambda *_: "")
    monkeypatch.setattr(autotune, "BUDGET", 1e6)
    costs = {"Forward": 2, "SUMS": reading}
    device = Bench(name, lambda k: costs.get(k.settings.get("PASS"), 0), Library(cost=1))
    x, weight = whole(rng, 2, 16, 9, 11), whole(rng, 16, 16, 3, 3)
    found = check_statistics(CudaBackend(device), FLOAT, x, weight, SAME, 1, whole(rng, 16))
    assert found == expected


#: A variant, and a fault in a file of `cuda/` that only it runs into.
FAULTS = {
    "residual": (norm_cases.shortcut, "rounded(z + widen(item.other[i]))", "z"),
    "gate": (norm_cases.shortcut, "widen(item.gate[i]), 0)", "1.f, 0)"),
    "gathering": (norm_cases.tallies, "t.pivot - from", "t.pivot"),
    "rows of a warp": (product_cases._TILED_TALLIES, "own.join(16);", ""),
    "rows of a block": (
        product_cases._TENSOR_TALLIES,
        "row < rows; row +=",
        "row < TILE_M; row +=",
    ),
    "groups": (product_cases._THIN, "+ phase : group;", "+ phase : group % 4;"),
}


@slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_trials_notice_a_fault(emulated, monkeypatch, tmp_path, fault):
    trial, old, new = FAULTS[fault]
    monkeypatch.setenv("GPUGRAPH_CACHE_DIR", str(tmp_path))

    def spoilt(kernel):
        if old in kernel.source:  # which `edited` cannot reach in a header
            kernel = copy.copy(kernel)
            kernel.source = kernel.source.replace(old, new)
        return kernel

    intercept(monkeypatch, emulated.device, spoilt)
    assert "values are off" in trial.first_fault(emulated, trial.examples[0])


class Blocks(Layer):
    """A shortcut with a norm of its own, one without, and a relu whose gradient has three terms."""

    def __init__(self):
        super().__init__()
        self.branches = LayerList(
            [Sequential(Conv2D(8, 8, n, padding=n // 2), BatchNorm(8)) for n in (1, 3, 1, 1)]
        )

    def forward(self, x):
        first, second, third, fourth = self.branches
        x = fluid.layers.relu(first(x) + second(x))
        y = fluid.layers.relu(x + third(x))
        return fluid.layers.relu(fourth(y) + y) * x


@slow
def test_a_compiled_step_trains_as_the_formulas_do_in_float64(request, monkeypatch):
    force(monkeypatch, TALLYING[0][1])
    with gg.guard(request.getfixturevalue("cuda")):
        gg.seed(0)
        model = Blocks()
        start = {key: x.numpy() for key, x in model.state_dict().items()}
        step = gg.compile_step(trainer(model))
        feeds = [np.random.default_rng(n).standard_normal((3, 8, 7, 7), FLOAT) for n in range(4)]
        for x in feeds:
            step(gg.to_variable(x))
        found = [x.numpy() for x in model.state_dict().values()]
    assert passes_of(step)["TALLIES"] == 4
    assert passes_of(step)["GRADIENT_SUMS with a shortcut"] == 1
    with gg.guard(gg.CPUPlace()):
        model = Blocks()
        for key, x in model.state_dict().items():
            x._data = start[key].astype(DOUBLE)
        step = trainer(model)
        for x in feeds:
            step(gg.to_variable(x.astype(DOUBLE)))
        for actual, x in zip(found, model.state_dict().values(), strict=True):
            np.testing.assert_allclose(actual, x.numpy(), rtol=1e-5, atol=1e-6)


def trainer(model):
    optimizer = fluid.optimizer.Momentum(0.1, 0.9, model.parameters())

    def step(x):
        loss = fluid.layers.mean(model(x))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        return loss

    return step


def passes_of(step):
    ((replay,),) = (plan._replays.values() for plan in plans(step))
    settings = [x.kernel.settings for x in replay.recording.commands if x.family == "batch_norm"]
    return Counter(each["PASS"] + " with a shortcut" * each["SHORTCUT"] for each in settings)


def launches_of_a_step(model):
    step = gg.compile_step(trainer(model), "bfloat16")
    for _ in range(3):
        step(fluid.layers.zeros([64, 3, 224, 224], "float32"))
    return passes_of(step)


def test_what_a_step_of_resnet_18_launches(idle_device):
    assert launches_of_a_step(gg.models.resnet18()) == {
        "TALLIES": 20,
        "FORWARD": 12,
        "FORWARD with a shortcut": 8,
        "GRADIENT_SUMS": 13,
        "GRADIENT_SUMS with a shortcut": 7,  # the last block's gradient is a broadcast
        "BACKWARD": 20,
    }


def test_nothing_is_fused_that_fails_its_check(idle_device, monkeypatch):
    for trial in (norm_cases.shortcut, norm_cases.tallies):
        monkeypatch.setattr(trial, "passes", lambda *_: False)
    expected = dict.fromkeys(["SUMS", "FORWARD", "GRADIENT_SUMS", "BACKWARD"], 20)
    assert launches_of_a_step(gg.models.resnet18()) == expected


def neighbours(gpu, dtype, window, order=CHANNELS_LAST, channels=16):
    x = gpu.empty((2, channels, 16, 16), dtype, order)
    weight = gpu.empty((16, channels, *window.size), dtype, CHANNELS_LAST)
    call = summing(gpu, x, weight, window, 1, None)
    gpu.conv2d_with_sums(*call.args, out=call.out)
    norm = Norm(1, *[gpu.empty((channels,), FLOAT)] * 4, 1e-5)
    gpu.batch_norm_training(x, norm._replace(activation="relu"), 0.9, x)
    gpu.batch_norm_grad(x, x, norm, True, True, x, x)


@slow
def test_they_build_without_spills(monkeypatch):
    from tests.backends.cuda.test_nvrtc import TARGETS, check_in_turns

    kernels = []
    for dtype, tile in TALLYING:
        force(monkeypatch, tile)
        kernels += variants.collect(neighbours, dtype, SAME)
        kernels += variants.collect(neighbours, dtype, POINTWISE, None)
    for copied, channels in ((8, 3), (4, 2), (2, 3)):  # stems, and channels that fill no pack
        for tile in tensor_tiling.TILES[copied]:
            force(monkeypatch, tile)
            window = SAME if copied == 8 else POINTWISE
            kernels += variants.collect(neighbours, HALF, window, CHANNELS_LAST, channels)
    force(monkeypatch, TALLYING[0][1])
    kernels += variants.collect(neighbours, FLOAT, SAME, None, 3)
    force(monkeypatch, tensor_tiling.TILES[16][3])
    monkeypatch.setattr(geometry, "NARROW_LIMIT", 0)
    kernels += variants.collect(neighbours, BFLOAT16, SAME)
    new = [
        kernel
        for kernel in dict.fromkeys(kernels)
        if any(map(kernel.settings.get, ("TALLIED", "SHORTCUT")))
        or kernel.settings.get("PASS") == "TALLIES"
    ]
    for turn, kernel in enumerate(new):
        first = 80 if kernel.shared_bytes else 75  # which only the tensor-core engine has
        able = [
            n for n, room in TARGETS.items() if n >= first and kernel.shared_bytes <= room << 10
        ]
        check_in_turns([kernel], able, turn)
