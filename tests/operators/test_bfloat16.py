"""Every operator on bfloat16 inputs, and under mixed precision, against itself in float32."""

import copy
import pickle

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.backends.precision import BFLOAT16, decoded, encoded
from gpugraph.core.amp import Amp
from gpugraph.core.dtypes import array_dtype
from gpugraph.core.modes import switched
from gpugraph.errors import DTypeError
from gpugraph.fluid import dygraph, layers
from gpugraph.ops import mixing
from tests.backends.cuda.formats import rounded
from tests.operators.test_samples import SAMPLES, each
from tests.support import Net, assert_close, normal

BF16, FP32 = fluid.core.VarDesc.VarType.BF16, fluid.core.VarDesc.VarType.FP32
WITH_FLOATS = [s for s in SAMPLES if any(spec.dtype == "float32" for spec in s.inputs)]
#: Their inputs or their results are beyond the range of float16.
BEYOND_FLOAT16 = ("pool2d with empty windows", "BCELoss at 0 and 1", "equal of tiny numbers")


def results(sample, dtype):
    """The outputs and the gradients, from inputs that bfloat16 holds, given in `dtype`."""
    gg.seed(0)
    arrays = [rounded(a, 8).astype(a.dtype) if a.dtype == "float32" else a for a in sample.arrays()]
    leaves = sample.tensors(fluid, arrays)
    given = [x.astype(dtype) if x.dtype == FP32 else x for x in leaves]
    if sample.name.startswith("BatchNorm"):
        given[-2:] = leaves[-2:]  # its statistics are always float32
    outputs = sample.outputs(fluid, given)
    wide = [out.astype("float32") if out.dtype in (BF16, FP32.FP16) else out for out in outputs]
    if (total := sample.objective(fluid, wide)) is not None:
        total.backward()
    return [*(out.numpy() for out in wide), *(x.gradient() for x in leaves)]


def assert_alike(found, expected):
    for actual, exact in zip(found, expected, strict=True):
        if exact is None or exact.dtype.kind != "f":
            np.testing.assert_array_equal(actual, exact)
        else:
            # Some gradients cancel to nothing, from terms of about 1.
            size = max(np.abs(exact[np.isfinite(exact)]).max(initial=0), 0.25)
            np.testing.assert_allclose(actual, exact, rtol=0, atol=0.04 * size)


@each(WITH_FLOATS)
def test_an_operator_is_right_or_names_bfloat16_in_its_error(on_cpu, sample):
    expected = results(sample, "float32")
    try:
        found = results(sample, "bfloat16")
    except DTypeError as error:
        # Only where it meets float32, in a parameter or a constant.
        assert "bfloat16" in str(error) and "float32" in str(error)  # noqa: PT017, PT018
    else:
        assert_alike(found, expected)


@each(WITH_FLOATS)
def test_under_mixed_precision_every_operator_takes_16_bits(on_cpu, sample):
    expected = results(sample, "float32")
    for dtype in ["bfloat16"] if sample.name.endswith(BEYOND_FLOAT16) else ["bfloat16", "float16"]:
        with switched(amp=Amp(array_dtype(dtype))):
            assert_alike(results(sample, dtype), expected)


def takes_bfloat16_itself(sample, monkeypatch):
    seen, run = [], mixing.run
    with monkeypatch.context() as patch, gg.guard(gg.CPUPlace()), switched(amp=Amp(BFLOAT16)):
        patch.setattr(mixing, "run", lambda op, *a, **k: seen.append(op) or run(op, *a, **k))
        sample.outputs(fluid, sample.tensors(fluid, sample.arrays()))
    return any(op.precision != "full" or op.takes_halves for op in seen)


@pytest.mark.slow
@each(WITH_FLOATS)
def test_cuda_kernels_take_bfloat16(cuda, sample, monkeypatch):
    if not takes_bfloat16_itself(sample, monkeypatch):
        pytest.skip("its kernels get float32")
    with gg.guard(gg.CPUPlace()):
        expected = results(sample, "float32")
    with gg.guard(cuda), dygraph.amp_guard(True, ["softmax", "sigmoid"], dtype="bfloat16"):
        assert_alike(results(sample, "bfloat16"), expected)


#: Ties either way, the largest number, one that rounds beyond it, and a subnormal one.
AWKWARD = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -0.0, 255 * 2.0**120, 3.4e38, 2.0**-130, np.nan])
NEAREST = np.float32([1, 1 + 2**-6, -0.0, 255 * 2.0**120, np.inf, 2.0**-130, np.nan])


def bfloat16(values):
    return gg.to_variable(np.float32(values)).astype("bfloat16")


def test_a_cast_rounds_to_the_nearest_and_numpy_gives_those_values(place):
    x = bfloat16([*AWKWARD, *normal(99)])
    assert (x.dtype, int(x.dtype), x.numpy().dtype) == (BF16, 22, np.float32)
    np.testing.assert_array_equal(x.numpy(), [*NEAREST, *rounded(normal(99), 8)])
    np.testing.assert_array_equal(np.asarray(x), x.astype("float64").numpy())
    assert layers.cast(bfloat16([-2.75, 300]), "int32").numpy().tolist() == [-2, 300]
    assert float(bfloat16([1.5])) == 1.5
    assert "dtype=bfloat16" in repr(x[1])
    assert "1.015625" in repr(x[1])


def test_the_host_rounds_as_ml_dtypes_does_and_takes_its_arrays(place):
    theirs = pytest.importorskip("ml_dtypes").bfloat16
    values = np.arange(0, 2**32, 40_009, np.uint32).view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = values.astype(theirs)
    np.testing.assert_array_equal(decoded(encoded(values, BFLOAT16)), expected.astype(np.float32))
    x = gg.to_variable(expected)
    assert x.dtype == x.astype(theirs).dtype == BF16
    np.testing.assert_array_equal(x.numpy(), expected.astype(np.float32))


def test_uint16_keeps_its_meaning(on_cpu):
    x = gg.to_variable(np.array([3, 1000], np.uint16))
    assert (x.dtype.name, x.numpy().tolist()) == ("FP16", [3, 1000])
    with pytest.raises(DTypeError, match="uint16"):
        x.astype("uint16")
    with pytest.raises(DTypeError, match="expected bfloat16, got uint16"):
        bfloat16([1, 2]).set_value(np.array([3, 4], np.uint16))


def test_creation(place):
    like = bfloat16([[1, 2]])
    made = [
        (layers.ones([2], "bfloat16"), [1, 1]),
        (layers.fill_constant([1], BF16, 0.1), rounded([0.1], 8)),
        (layers.fill_constant_batch_size_like(like, [-1], "bfloat16", 3), [3]),
        (layers.ones_like(like), [[1, 1]]),
        (layers.zeros_like(like), [[0, 0]]),
        (layers.eye(2, dtype="bfloat16"), np.eye(2)),
        (layers.range(255, 259, 1, "bfloat16"), [255, 256, 256, 258]),
        (layers.linspace(0, 1, 3, "bfloat16"), [0, 0.5, 1]),
        (layers.sequence_mask(gg.to_variable(np.array([1])), 2, "bfloat16"), [[1, 0]]),
    ]
    for draw in layers.uniform_random, layers.gaussian_random:
        expected = rounded(draw([9], seed=1).numpy(), 8)
        made.append((draw([9], seed=1, dtype="bfloat16"), expected))
    for x, expected in made:
        assert x.dtype == BF16
        np.testing.assert_array_equal(x.numpy(), expected)


def test_arithmetic_keeps_the_digits_of_numbers_and_sums_in_float32(place):
    values = rounded(1 + normal(2000) / 9, 8)
    x = bfloat16(values)
    x.stop_gradient = False
    np.testing.assert_array_equal((x * 1.003).numpy(), rounded(np.float32(values * 1.003), 8))
    assert (x > 1).numpy().tolist() == (values > 1).tolist()
    total = layers.reduce_sum(layers.square(x))
    total.backward()
    assert (total.dtype, x._grad_ivar().dtype) == (BF16, BF16)
    assert_close(total.numpy(), [(values**2).sum()], 2**-8)
    np.testing.assert_array_equal(x.gradient(), 2 * values)


def test_copies_and_checkpoints_lose_nothing(place, tmp_path):
    x = bfloat16(AWKWARD)
    dygraph.save_dygraph({"x": x}, tmp_path / "state.pdparams")
    target = layers.zeros_like(x)
    target.set_value(dygraph.load_dygraph(tmp_path / "state")[0]["x"])
    for other in copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x._copy_to(gg.CPUPlace()), target:
        assert other.dtype == BF16
        with gg.guard(other.place):
            np.testing.assert_array_equal(layers.clip(other, -9, np.inf).numpy(), NEAREST)


def test_what_cannot_hold_bfloat16_says_so(place):
    x = bfloat16(normal(2, 3))
    with pytest.raises(DTypeError, match="cannot be shared"):
        np.from_dlpack(x) if place is gg.CPUPlace() else x.__cuda_array_interface__
    with pytest.raises(DTypeError, match=r"keep them in float32.*amp_guard"):
        dygraph.Linear(3, 3, dtype="bfloat16")
    for forward in (
        lambda net, y: y.astype("bfloat16"),
        lambda net, y: y + layers.relu(x),
        lambda net, y: layers.ones([1], "bfloat16"),
    ):
        with pytest.raises(DTypeError, match="bfloat16"):
            gg.trace(Net(forward), [gg.to_variable(normal(2, 3))])
