"""`compile` in 16 bits: what is rounded, what must not be, and whole models against float64."""

import copy
import pickle

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.backends import precision
from gpugraph.backends.cpu.reference import NumpyBackend
from gpugraph.backends.precision import Precision, name_of
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Embedding, LayerNorm, Linear, Sequential
from tests.support import Net, as_trained, assert_close, normal

#: The largest relative error of one rounding.
UNIT = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "tf32": 2.0**-11}


@pytest.fixture
def tensor_cores(cuda):
    if cuda._backend.precision(precision.BFLOAT16) == Precision():
        pytest.skip("needs tensor cores of sm_80")
    with gg.guard(cuda):
        gg.seed(0)
        yield


def calls(net, *inputs, dtype="float16"):
    fast = gg.compile(net, dtype)
    fast(*inputs)
    (executable,) = fast._executables.values()
    return executable.arena.calls


def summary(forward, *inputs, dtype="float16", **parts):
    """Each kernel with the bits of its result, and of a product's factors before those."""
    words = []
    for kernel, args, out in calls(Net(forward, **parts), *inputs, dtype=dtype):
        factors = f"{8 * args[0].dtype.itemsize}>" if kernel in ("conv2d", "matmul") else ""
        words.append(f"{kernel}:{factors}{8 * out.dtype.itemsize}")
    return " ".join(words)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("build", [gg.models.resnet50, gg.models.mobilenet_v2])
def test_a_classifier_is_16_bits_from_stem_to_logits(idle_device, build, dtype, monkeypatch):
    monkeypatch.setattr(
        "gpugraph.graph.passes.precision._fits", lambda *_: True
    )  # weights have no values
    idle_device.processors = 132
    fast, x = gg.compile(build(), dtype), gg.to_variable(normal(1, 3, 224, 224))
    assert fast(x).dtype == x.dtype
    (executable,) = fast._executables.values()
    cast, *body, last = executable.arena.calls
    assert {name_of(call.out.dtype) for call in (cast, *body)} == {dtype}
    assert "fused" not in {call.kernel for call in body}
    assert (name_of(last.args[1].dtype), last.out.dtype) == (dtype, np.float32)
    with idle_device.counting() as counts:
        fast(x)
    del counts.kernels["split_sum"]
    assert counts.graph_launches == 1
    assert counts.kernels.total() - counts.launches <= 60


@pytest.mark.usefixtures("idle_device")
class TestWhatIsRounded:
    @pytest.fixture(autouse=True)
    def weights_fit(self, monkeypatch):
        monkeypatch.setattr("gpugraph.graph.passes.precision._fits", lambda *_: True)

    def test_softmax_reads_float32_and_writes_factors(self):
        def attend(net, x):
            scores = layers.matmul(net.q(x), net.k(x), transpose_y=True)
            return layers.matmul(layers.softmax(scores), x)

        x, parts = normal(2, 8, 16), {name: Linear(16, 16) for name in "qk"}
        assert summary(attend, x, **parts) == "fused:16 matmul:16>16 attention:32"
        # Heads too long for that kernel.
        steps = summary(attend, x, **{name: Linear(16, 136) for name in "qk"}).split()
        assert steps[:4] == ["fused:16", "matmul:16>16", "matmul:16>16", "matmul:16>32"]
        assert {step[-2:] for step in steps[4:-2]} == {"32"}
        assert steps[-2:] == ["fused:16", "matmul:16>32"]

    def test_a_norm_and_its_residual_stream_stay_float32(self):
        def block(net, x):
            y = net.norm(x + net.f(x))
            return y + net.g(y)

        parts = {"f": Linear(16, 16), "g": Linear(16, 16), "norm": LayerNorm(16)}
        _, joined, last = calls(Net(block, **parts), normal(4, 16))
        assert joined.kernel == "matmul_layer_norm"
        assert [x.dtype for x in joined.out] == [np.float32, np.float16]
        for factor, _, epilogue, *_ in (joined.args, last.args):
            assert (factor.dtype, epilogue.residual.dtype) == (np.float16, np.float32)

    def test_sums_and_outputs_stay_float32(self):
        def forward(net, x):
            y = net.f(x)
            return y, net.g(layers.reduce_sum(net.g(y), 0, keep_dim=True))

        found = summary(forward, normal(4, 8), f=Linear(8, 8), g=Linear(8, 8))
        assert found.replace("fused:16 ", "") == "matmul:16>32 matmul:16>32 reduce:32 matmul:16>32"

    def test_gates_and_joins_between_convolutions_are_16_bits(self):
        def forward(net, x):
            y = net.f(x)
            gate = layers.sigmoid(net.f(layers.pool2d(y, pool_type="avg", global_pooling=True)))
            return net.g(layers.concat([y * gate, y], 1))

        steps = summary(forward, normal(1, 8, 4, 4), f=Conv2D(8, 8, 1), g=Conv2D(16, 8, 1)).split()
        assert {step[-2:] for step in steps[:-1]} == {"16"}

    def test_products_of_index_arithmetic_stay_float32(self):
        def to_index(net, x):
            return layers.cast(layers.floor(net.f(layers.relu(net.f(x))) * 100), "int64")

        found = summary(to_index, normal(4, 8), f=Linear(8, 8))
        assert found == "fused:16 matmul:16>32 matmul:32>32 fused:64"
        counts = np.ones((4, 8), "int64")
        found = summary(lambda net, n: net.f(layers.cast(n, "float32")), counts, f=Linear(8, 8))
        assert found == "fused:32 matmul:32>32"

    def test_products_inside_other_operators_stay_float32(self):
        found = summary(lambda net, theta: layers.affine_grid(theta, [2, 1, 4, 4]), normal(2, 2, 3))
        assert "matmul:32>32" in found
        assert "16" not in found

    def test_an_embedding_is_no_index_arithmetic(self):
        parts = {"table": Embedding([9, 8]), "f": Linear(8, 8)}
        found = summary(lambda net, i: net.f(net.table(i)), np.ones((4, 3), "int64"), **parts)
        assert found.endswith("matmul:16>32")

    def test_float64_is_left_alone(self):
        x, f = normal(4, 8, dtype="float64"), Linear(8, 8, dtype="float64")
        assert summary(lambda net, x: net.f(x), x, f=f) == "matmul:64>64"

    def test_a_backend_may_offer_narrow_factors_alone(self, monkeypatch):
        backend = gg.CUDAPlace(0)._backend
        monkeypatch.setattr(backend, "precision", lambda allowed: Precision(factors=allowed))
        found = summary(lambda net, x: net.f(net.f(layers.exp(x))), normal(4, 8), f=Linear(8, 8))
        assert found == "fused:16 matmul:16>32 fused:16 matmul:16>32"

    def test_a_compiled_model_follows_the_tf32_switch(self, monkeypatch):
        monkeypatch.setattr(precision, "switches", precision.Switches(False, False))
        fast, x = gg.compile(Linear(8, 8)), normal(4, 8)
        for tf32 in (False, True, False):
            gg.set_tf32(tf32)
            fast(x)
            (command,) = list(fast._executables.values())[-1]._replays[0, None].recording.commands
            assert ("tensor" in command.kernel.settings["ENGINE"]) == tf32


def in_float64(net, x):
    with gg.guard(gg.CPUPlace()), gg.no_grad():
        twin = copy.deepcopy(net)
        for parameter in twin.parameters():
            parameter._place, parameter._data = gg.CPUPlace(), parameter.numpy().astype(np.float64)
        return twin(gg.to_variable(x.astype(np.float64))).numpy()


def assert_rounded(actual, expected, name, products):
    """A product rounds two factors, each by up to one unit. Independent errors add as squares, and
    a bound of one unit is 2.4 times the root mean square of a rounding."""
    assert actual.dtype == np.float32
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert error <= UNIT[name] * np.sqrt(2 * products)


def small_network():
    def forward(net, x):
        y = layers.pool2d(net.stem(x), 3, "max", 2, 1)
        y = layers.relu(y + net.block(y))
        return net.head(layers.flatten(layers.pool2d(y, pool_type="avg", global_pooling=True)))

    stem = Sequential(Conv2D(3, 16, 3, 2, 1), BatchNorm(16, "relu"))
    block = Sequential(Conv2D(16, 16, 3, 1, 1, groups=16), BatchNorm(16, "relu"), Conv2D(16, 16, 1))
    return as_trained(Net(forward, stem=stem, block=block, head=Linear(16, 24)))


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_small_network_against_float64(place, dtype):
    net, x = small_network(), normal(2, 3, 13, 15)
    assert_rounded(gg.compile(net, dtype)(x).numpy(), in_float64(net, x), dtype, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "name", "products"),
    [
        (gg.models.resnet18, "float16", 21),
        (gg.models.resnet18, "tf32", 21),
        (gg.models.mobilenet_v2, "bfloat16", 53),
    ],
)
def test_whole_models_against_float64(tensor_cores, monkeypatch, build, name, products):
    monkeypatch.setattr(precision, "switches", precision.Switches(name == "tf32", True))
    net, x = as_trained(build(num_classes=40)), normal(1, 3, 32, 32)
    actual = gg.compile(net, "float32" if name == "tf32" else name)(x).numpy()
    expected = in_float64(net, x)
    assert_rounded(actual, expected, name, products)
    assert np.abs(actual - expected).max() > 2**-18 * np.abs(expected).max()  # so it did round


def test_logits_beyond_float16_survive(tensor_cores):
    net = Net(lambda net, x: layers.softmax(net.f(x) / 1e5), f=Linear(16, 24, bias_attr=False))
    net.f.weight.set_value(np.round(normal(16, 24) * 100))
    x = np.round(normal(2, 16) * 300)  # exact in float16, as are the weights
    assert np.abs(x @ net.f.weight.numpy()).max() > 65504
    assert_close(gg.compile(net, "float16")(x), in_float64(net, x))


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_weights_outside_the_range_of_float16_stay_float32(tensor_cores, scale):
    net, x = Linear(16, 24, bias_attr=False), normal(2, 16)
    net.weight.set_value(normal(16, 24) * np.float32(scale))
    assert_close(gg.compile(net, "float16")(x), in_float64(net, x))


@pytest.mark.parametrize("dtype", ["bfloat16", np.float16, gg.fluid.core.VarDesc.VarType.FP16])
def test_the_cpu_keeps_full_precision_and_a_copy_its_dtype(on_cpu, monkeypatch, dtype):
    """One that has AVX-512 BF16 does round to bfloat16: see tests/backends/cpu."""
    monkeypatch.setattr("gpugraph.backends.cpu.accelerated.has_bfloat16", lambda: False)
    net, x = Linear(8, 4), normal(2, 8)
    fast = gg.compile(net, dtype)
    np.testing.assert_array_equal(fast(x).numpy(), gg.compile(net)(x).numpy())
    assert pickle.loads(pickle.dumps(fast))._allowed == fast._allowed != np.float32


#: Each keeps the shape [2, 8, 4, 4], and values of about 1.
STEPS = [
    lambda net, x, y: net.f(x),
    lambda net, x, y: layers.relu(net.f(x) + y),
    lambda net, x, y: net.f(x) + x,
    lambda net, x, y: net.g(layers.concat([x, y], 1)),
    lambda net, x, y: net.h(x),
    lambda net, x, y: layers.matmul(x, y, alpha=0.25),
    lambda net, x, y: layers.transpose(x, [0, 1, 3, 2]),
    lambda net, x, y: layers.pad2d(x[:, :, 1:], [1, 0, 0, 0], pad_value=0.5),
    lambda net, x, y: layers.pool2d(x, 3, "max", 1, 1),
    lambda net, x, y: layers.sigmoid(layers.reduce_mean(y, [2, 3], True)) * x,
    lambda net, x, y: layers.softmax(x) - y,
    lambda net, x, y: layers.concat([x[:, :4], layers.ones([2, 4, 4, 4], "float32")], 1),
]


@pytest.mark.parametrize("storage", ["float16", "float32"])
def test_random_graphs_keep_their_meaning(on_cpu, monkeypatch, storage):
    """On NumPy's kernels, which take float16 as a GPU's do."""
    backend = NumpyBackend()
    backend.precision = lambda allowed: Precision(allowed, np.dtype(storage))
    monkeypatch.setattr(gg.CPUPlace(), "_backend", backend)
    parts = {"f": Conv2D(8, 8, 3, 1, 1), "g": Conv2D(16, 8, 1), "h": Linear(4, 4)}
    random, x, narrowed = np.random.default_rng(0), normal(2, 8, 4, 4), 0
    for _ in range(25):
        choices = random.integers(0, (len(STEPS), 2, 4), (8, 3))

        def forward(net, x, choices=choices):
            values = [x] * 4
            for step, first, second in choices:
                values.append(STEPS[step](net, values[-1 - first], values[-1 - second]))
            return values[-1], values[-1 - choices[0, 2]]

        net = as_trained(Net(forward, **parts))
        for actual, expected in zip(gg.compile(net, "float16")(x), gg.compile(net)(x), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, 2 * len(choices) * UNIT["float16"])
            narrowed += not np.array_equal(actual, expected)
    assert narrowed > 25
