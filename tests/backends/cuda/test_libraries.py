"""Vendors' libraries in the contest, with a stand-in. real_libraries.py drives the real ones."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.backends import cuda, precision
from gpugraph.backends.base import NO_EPILOGUE, Call, Epilogue, NarrowedCall, Window
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks import check_all, library_cases
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.products import selection
from gpugraph.backends.cuda.runtime import library as installed
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.cli import _doctor
from gpugraph.errors import DeviceError, OutOfRangeError, PerformanceWarning
from tests.backends.cuda import stand_ins, variants
from tests.backends.cuda.stand_ins import Bench, Library
from tests.backends.cuda.variants import DOUBLE, FLOAT, HALF

TRY_APART = check_all.try_apart


@pytest.fixture(autouse=True)
def quick_contests(monkeypatch):
    monkeypatch.setattr(precision, "switches", precision.Switches(False, False))
    monkeypatch.setattr(selection, "_CANDIDATES", 1)
    for setting, value in {"_REPEATS": 1, "_SAMPLES": 1, "BUDGET": 1e6}.items():
        monkeypatch.setattr(autotune, setting, value)
    stand_ins.try_in_this_process(monkeypatch)


@pytest.fixture
def trusted(monkeypatch):
    """The small cases pass, so that only the check at a product's own size is left."""
    monkeypatch.setattr(check_all, "try_apart", lambda *_: "")


def whole(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float64)


def families(replay):
    return [command.family for command in replay.recording.commands]


def dense_layer(device, dtype=FLOAT, activation=None, plan="plan", copies=1):
    """Plans and checks a product with its epilogue, and returns what its replay launches."""
    gpu = device if isinstance(device, CudaBackend) else CudaBackend(device)
    values = whole(32, 40), whole(40, 24, seed=1), whole(24, seed=2), whole(32, 24, seed=3)
    a, b, bias, residual = (gpu.from_host(x.astype(dtype)) for x in values)
    outs = [gpu.empty((32, 24), dtype) for _ in range(copies)]
    calls = [Call("matmul", (a, b, Epilogue(bias, residual, activation)), out) for out in outs]
    with autotune.wanted(gpu):
        replay = getattr(gpu, plan)(calls)
    for out in outs:
        gpu.fill(np.nan, out=out)
    replay()
    function = np.tanh if activation == "tanh" else stand_ins.ACTIVATIONS[activation]
    for out in outs:
        expected = function(values[0] @ values[1] + values[2] + values[3])
        np.testing.assert_allclose(gpu.to_host(out), expected, rtol=np.finfo(dtype).eps * 2)
    dense_layer.replay = replay
    return families(replay)


@pytest.mark.parametrize("dtype", [FLOAT, HALF, DOUBLE], ids=str)
def test_a_faster_library_serves_inside_the_graph(name, dtype):
    assert dense_layer(Bench(name, library=Library()), dtype, "relu") == ["cuBLASLt"]


def test_a_slower_or_absent_one_does_not(name):
    assert dense_layer(Bench(name, library=Library(cost=2))) == ["matmul"]
    assert dense_layer(Bench(name)) == ["matmul"]


def test_the_disk_remembers_the_winner_for_one_version(name):
    dense_layer(Bench(name, library=Library()))
    again = Bench(name, library=Library(cost=2))
    assert (dense_layer(again), again.timings) == (["cuBLASLt"], 0)
    newer = Library(cost=2)
    newer.version = "2"
    assert dense_layer(Bench(name, library=newer)) == ["matmul"]


def test_our_kernel_finishes_what_a_library_cannot_in_memory_that_a_plan_shares(name):
    launched = dense_layer(
        Bench(name, lambda k: k.family == "matmul", Library()), HALF, "tanh", copies=3
    )
    assert launched == ["cuBLASLt", "split_sum"] * 3
    assert len(dense_layer.replay.recording.scratch) == 1


def test_a_deterministic_run_loads_none(name):
    device = Bench(name, library=(library := Library()))
    gg.set_deterministic(True)
    assert (dense_layer(device), library.tasks) == (["matmul"], [])


def test_it_rounds_to_tf32_only_with_consent(name):
    device = Bench(name, library=(library := Library()))
    for tf32 in (True, False):
        gg.set_tf32(tf32)
        assert (dense_layer(device), library.tasks[-1].tf32) == (["cuBLASLt"], tf32)


@pytest.mark.parametrize(
    ("window", "groups", "vendor"),
    [
        (Window((3, 2), (2, 1), (1, 0), (2, 1), (1, 2)), 2, "cuDNN"),
        (Window((1, 1)), 1, "cuBLASLt"),
    ],
)
def test_the_three_passes_of_a_convolution(name, window, groups, vendor):
    gpu = CudaBackend(Bench(name, **{vendor: Library()}))
    x, weight = whole(2, 8, 6, 5), whole(16, 8 // groups, *window.size, seed=1)
    dy = whole(2, 16, *window.positions((6, 5)), seed=2)
    on_gpu = [gpu.packed(gpu.from_host(v.astype(FLOAT)), CHANNELS_LAST) for v in (x, weight, dy)]
    outs = [gpu.empty(v.shape, FLOAT, CHANNELS_LAST) for v in (dy, x, weight)]
    replay = gpu.plan(
        [
            Call("conv2d", (*on_gpu[:2], window, groups, NO_EPILOGUE), outs[0]),
            Call("conv2d_data_grad", (on_gpu[2], on_gpu[1], window, groups, (6, 5)), outs[1]),
            Call("conv2d_weight_grad", (on_gpu[0], on_gpu[2], window, groups), outs[2]),
        ]
    )
    assert families(replay) == [vendor] * 3
    cpu = gg.CPUPlace()._backend
    expected = (
        cpu.conv2d(x, weight, window, groups),
        cpu.conv2d_data_grad(dy, weight, window, groups, (6, 5)),
        cpu.conv2d_weight_grad(x, dy, window, groups),
    )
    for out, values in zip(outs, expected, strict=True):
        np.testing.assert_array_equal(gpu.to_host(out), values)


class TestEager:
    @pytest.fixture(autouse=True)
    def all_are_large(self, monkeypatch):
        monkeypatch.setattr(selection, "LARGE", 32**3)

    def last_launches(self, gpu, side, calls):
        x, last = gpu.from_host((values := whole(side, side)).astype(FLOAT)), []
        for _ in range(calls):
            np.testing.assert_array_equal(gpu.to_host(gpu.matmul(x, x)), values @ values)
            last.append(gpu.device.launched[-1] == "library")
        return last

    def test_a_large_shape_that_recurs_gets_one_contest(self, name):
        gpu = CudaBackend(Bench(name, library=Library()))
        assert self.last_launches(gpu, 32, 7) == [False] * 2 + [True] * 5
        assert self.last_launches(gpu, 24, 4) == [False] * 4
        assert gpu.device.timings == 2
        gg.set_deterministic(True)
        assert self.last_launches(gpu, 32, 1) == [False]

    def test_a_plan_has_the_same_winner(self, name):
        self.last_launches(CudaBackend(Bench(name, library=Library())), 32, 3)
        gpu = CudaBackend(Bench(name, library=Library(cost=2)))
        x, out = gpu.full((32, 32), 1, FLOAT), gpu.empty((32, 32), FLOAT)
        assert families(gpu.plan([Call("matmul", (x, x, NO_EPILOGUE), out)])) == ["cuBLASLt"]

    def test_a_spent_budget_puts_the_contest_off(self, name, monkeypatch):
        gpu = CudaBackend(Bench(name, library=Library()))
        with monkeypatch.context() as patch:
            patch.setattr(autotune._eager, "spent", 1e9)
            assert self.last_launches(gpu, 32, 4) == [False] * 4
        assert self.last_launches(gpu, 32, 2) == [False, True]

    def test_none_is_held_during_a_capture_of_the_users(self, name, monkeypatch):
        gpu = CudaBackend(Bench(name, library=Library()))
        monkeypatch.setattr(gpu.device, "is_capturing", lambda: True)
        assert self.last_launches(gpu, 32, 3) == [False] * 3

    def test_a_winner_that_throws_later_is_dropped(self, name, monkeypatch):
        gpu = CudaBackend(Bench(name, library=(library := Library())))
        self.last_launches(gpu, 32, 3)
        library.device = None
        with pytest.warns(PerformanceWarning, match="cuBLASLt failed on GPU 0 .AttributeError"):
            assert self.last_launches(gpu, 32, 2) == [False] * 2

    def test_a_winner_that_finds_no_room_gives_way_once(self, name):
        gpu = CudaBackend(Bench(name, library=Library(workspace=1 << 20)))
        self.last_launches(gpu, 32, 3)
        gpu.device.capacity = 1 << 20
        assert self.last_launches(gpu, 32, 1) == [False]
        del gpu.device.capacity
        assert self.last_launches(gpu, 32, 1) == [True]


class RoundsFactors(Library):
    def product(self, task, a, b):
        return super().product(task, a.astype(HALF).astype(DOUBLE), b)


class SumsInHalves(Library):
    def product(self, task, a, b):
        parts = a[..., :8] @ b[:, :8], a[..., 8:] @ b[:, 8:]
        return sum(part.astype(HALF).astype(DOUBLE) for part in parts)


class SkipsTheLastRow(Library):
    def compute(self, task, addresses):
        out = stand_ins.at(addresses.out, task.out)
        before = out[:, -1].copy()
        super().compute(task, addresses)
        out[:, -1] = before


class Throws(Library):
    def enqueue(self, task, stream, addresses):
        raise KeyError("anything")


class ThrowsWhenAsked(Library):
    def offers(self, task, stream):
        raise TypeError("a new signature")


class EscapesTheGraph(Library):
    def enqueue(self, task, stream, addresses):
        if stream.captured is None:
            super().enqueue(task, stream, addresses)


class WaitsForTheDevice(Library):
    def enqueue(self, task, stream, addresses):
        super().enqueue(task, stream, addresses)
        stream.synchronize()


FAULTY = [
    (RoundsFactors, FLOAT),
    (SumsInHalves, HALF),
    *(
        (kind, FLOAT)
        for kind in (SkipsTheLastRow, Throws, ThrowsWhenAsked, EscapesTheGraph, WaitsForTheDevice)
    ),
]


@pytest.mark.parametrize(("kind", "dtype"), FAULTY)
def test_a_faulty_library_fails_its_self_check(name, kind, dtype):
    with pytest.warns(PerformanceWarning, match="cuBLASLt .* fails its self-check"):
        assert dense_layer(Bench(name, library=kind()), dtype) == ["matmul"]


@pytest.mark.usefixtures("trusted")
@pytest.mark.parametrize(("kind", "dtype"), FAULTY)
def test_a_method_that_is_faulty_only_at_its_real_size_cannot_win(name, kind, dtype):
    assert dense_layer(Bench(name, library=kind()), dtype) == ["matmul"]


def test_a_relu_that_hides_nan_is_left_to_our_kernel(name):
    library = Library(activations={None: lambda x: x, "relu": lambda x: np.fmax(x, 0)})
    device = Bench(name, lambda kernel: kernel.family == "matmul", library)
    assert dense_layer(device, FLOAT, "relu") == ["cuBLASLt", "split_sum"]


@pytest.mark.parametrize("plan", ["plan", "run_and_plan"])
def test_a_graph_that_a_library_spoils_is_planned_again_without_it(name, plan):
    dense_layer(Bench(name, library=Library()))
    with pytest.warns(PerformanceWarning, match="cuBLASLt failed on GPU 0") as caught:
        assert dense_layer(Bench(name, library=WaitsForTheDevice()), plan=plan) == ["matmul"]
    assert len(caught) == 1


@pytest.mark.usefixtures("trusted")
def test_one_that_ruins_the_device_is_not_used_by_the_next_process(name, monkeypatch):
    class Ruinous(Library):
        def enqueue(self, task, stream, addresses):
            self.device.synchronize = self.ruined
            self.ruined()

        def ruined(self):
            raise DeviceError("an illegal memory access")

    with pytest.warns(PerformanceWarning), pytest.raises(DeviceError, match="illegal"):
        dense_layer(Bench(name, library=Ruinous()))
    with pytest.warns(PerformanceWarning, match="ruined a process"):
        assert dense_layer(Bench(name, library=Ruinous())) == ["matmul"]


@pytest.mark.parametrize(
    ("stages", "remembered"), [([["on trial", ""]], True), ([], False)], ids=["crash", "busy card"]
)
def test_the_first_use_is_in_another_process(name, monkeypatch, stages, remembered):
    monkeypatch.setattr(check_all, "try_apart", TRY_APART)
    monkeypatch.setattr(check_all, "in_subprocess", lambda *_, seconds: (stages, "status -11"))
    with pytest.warns(PerformanceWarning, match="status -11"):
        assert dense_layer(Bench(name, library=(library := Library()))) == ["matmul"]
    assert not library.tasks
    variant = library_cases.LIBRARIES["cuBLASLt"]
    monkeypatch.setattr(check_all, "in_subprocess", lambda *_, seconds: ([["judged", ""]], ""))
    assert bool(variant.fault(CudaBackend(Bench(name)), ("float32",))) == remembered


@pytest.mark.parametrize(
    ("changes", "overflows"),
    [
        ({}, False),
        ({"a": 60000}, True),
        ({"bias": 1e5}, True),
        ({"a": np.inf}, False),
        ({"bias": np.inf}, False),
        ({"residual": -np.inf}, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("ending", ["overflow", "split_sum"])
def test_float16_overflows_as_in_our_kernels(name, changes, overflows, ending):
    gpu = CudaBackend(Bench(name, lambda kernel: kernel.family != ending, Library()))
    shapes = {"a": (32, 40), "b": (40, 24), "bias": (24,), "residual": (32, 24)}
    arrays = {k: gpu.full(shape, 2, FLOAT if k == "bias" else HALF) for k, shape in shapes.items()}
    a, b, *addends = arrays.values()
    call = NarrowedCall("matmul", (a, b, Epilogue(*addends)), gpu.empty((32, 24), HALF))
    call.what = "Linear"
    replay = gpu.plan([call])
    assert families(replay) == ["cuBLASLt", ending]
    for key, value in changes.items():
        last = tuple(range(n - 1, n) for n in shapes[key])
        gpu.fill(value, out=gpu.slice(arrays[key], last))
    replay()
    if overflows:
        with pytest.raises(OutOfRangeError, match="Linear overflows float16"):
            gpu.synchronize()
    assert np.isinf(gpu.to_host(call.out)).any() == bool(changes)


def test_the_watch_for_overflows_has_no_race_or_stray_access(checked):
    """It finds an infinity, and so reads the factors too."""
    x, out = checked.full((72, 72), 1, HALF), checked.full((72, 72), np.inf, HALF)
    with checked.complaints.of_overflow("Linear"):
        variants.watch(checked, x, out)
    with pytest.raises(OutOfRangeError, match="Linear overflows"):
        checked.synchronize()


def compiled_model(feed):
    layer = fluid.dygraph.Linear(8, 8, act="relu")
    return [gg.compile(layer)(gg.to_variable(feed)).numpy()]


def compiled_step(feed):
    layer = fluid.dygraph.Linear(8, 8)
    optimizer = fluid.optimizer.SGD(0.1, layer.parameters())

    @gg.compile_step
    def step(x):
        (loss := fluid.layers.mean(layer(x) ** 2)).backward()
        optimizer.minimize(loss)
        layer.clear_gradients()
        return loss

    return [step(gg.to_variable(feed)).numpy() for _ in range(4)]


def static_program(feed, place):
    with fluid.program_guard(main := fluid.Program(), startup := fluid.Program()):
        loss = fluid.layers.mean(fluid.layers.fc(fluid.data("x", [None, 8]), 8) ** 2)
        fluid.optimizer.SGD(0.1).minimize(loss)
    executor, scope = fluid.Executor(place), fluid.Scope()
    executor.run(startup, scope=scope)
    return [executor.run(main, {"x": feed}, [loss], scope=scope)[0] for _ in range(4)]


@pytest.mark.parametrize("program", [compiled_model, compiled_step, static_program])
def test_every_kind_of_plan_takes_the_winner(name, monkeypatch, program):
    gpu, feed, results = CudaBackend(Bench(name, library=Library())), whole(16, 8), []
    monkeypatch.setattr(cuda, "open_backend", lambda number: gpu)
    for place in (gg.CUDAPlace(0), gg.CPUPlace()):
        gg.seed(1)
        if program is static_program:
            results.append(program(feed.astype(FLOAT), place))
        else:
            with gg.guard(place):
                results.append(program(feed.astype(FLOAT)))
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)
    assert gpu.device.counts.kernels["cuBLASLt"] > 0


@pytest.mark.parametrize(
    ("libraries", "passed", "line"),
    [
        ({"cuBLASLt": Library}, True, "ok in 5 of 5 cases"),
        ({"cuBLASLt": RoundsFactors}, False, "ok in 3 of 5 cases"),
        ({}, True, "not used, since it needs to be installed and allowed, on a real GPU"),
    ],
    ids=["right", "rounding", "absent"],
)
def test_the_doctor_says_which_are_in_use(name, monkeypatch, libraries, passed, line):
    def in_this_process(module, function, *args, seconds):
        return list(getattr(check_all, function)(*args)), ""

    gpu = CudaBackend(Bench(name, **{vendor: kind() for vendor, kind in libraries.items()}))
    monkeypatch.setattr(cuda, "open_backend", lambda number: gpu)
    monkeypatch.setattr(cuda, "emulating", lambda: False)
    monkeypatch.setattr(check_all, "VARIANTS", library_cases.LIBRARIES)
    monkeypatch.setattr(check_all, "in_subprocess", in_this_process)
    checks = _doctor._variant_checks(0)
    assert checks["GPU 0: cuBLASLt"][1] == line
    assert all(ok for ok, _ in checks.values()) == passed


def test_the_environment_chooses_among_them(monkeypatch):
    vendor = installed.CUDNN._replace(package="numpy")
    for value, absence in [("", ""), ("cublaslt,cuDNN", ""), ("none", "switched off")]:
        monkeypatch.setenv("GPUGRAPH_LIBRARIES", value)
        assert vendor.absence()[:12] == absence
    monkeypatch.setenv("GPUGRAPH_LIBRARIES", "cudn")
    with pytest.raises(DeviceError, match="GPUGRAPH_LIBRARIES names 'cudn'"):
        vendor.absence()
    monkeypatch.delenv("GPUGRAPH_LIBRARIES")
    assert "cudnn12 or cudnn13" in vendor._replace(package="no_such_package").absence()
