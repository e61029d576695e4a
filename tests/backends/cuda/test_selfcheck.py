"""A fast variant that computes wrongly must be found, disabled and remembered."""

import json
import signal
import subprocess
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

from gpugraph.backends.base import Fold
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks import check_all, memory_bound_cases, selfcheck
from gpugraph.backends.cuda.launch.kernel import Kernel, read_source
from gpugraph.backends.cuda.runtime.device import OutOfMemoryError
from gpugraph.backends.formula import Formula
from gpugraph.errors import DeviceError, PerformanceWarning
from tests.backends import test_table_rows, test_updates
from tests.backends.checks import REFERENCE, assert_close, channels_last, check, map_arrays, sample
from tests.backends.test_pooling import WINDOWS, check_pooling
from tests.backends.test_products import SAME, check_convolution

FLOAT = np.dtype(np.float32)


@pytest.fixture
def device(gpu, monkeypatch, tmp_path):
    """The device, with no verdicts on disk."""
    monkeypatch.setenv("GPUGRAPH_CACHE_DIR", str(tmp_path))
    return gpu.device


def intercept(monkeypatch, device, change):
    """Launch `change(kernel)` in place of each kernel. Returns the kernels that were asked for."""
    launch, seen = device.launch, []

    def changed(kernel, blocks, arguments):
        seen.append(kernel)
        if (replacement := change(kernel)) is not None:
            launch(replacement, blocks, arguments)

    monkeypatch.setattr(device, "launch", changed)
    return seen


def edited(family, old, new, only_if=lambda settings: True):
    """A change for `intercept` that plants a fault in the text of a kernel."""
    text, made = read_source(f"{family}.cu"), {}
    assert old in text

    def change(kernel):
        if kernel.family != family or not only_if(kernel.settings):
            return kernel
        if kernel not in made:
            made[kernel] = Kernel(family, text.replace(old, new), kernel.threads, kernel.settings)
        return made[kernel]

    return change


def is_packed(settings):
    return settings["WIDTH"] > 1


def add(gpu, rng):
    check(gpu, "fused", [sample(rng, 99), sample(rng, 99)], Formula.single("add", 2), exact=True)


def transpose(gpu, rng):
    check(gpu, "copy", sample(rng, (40, 50)).T, exact=True)


def fold(gpu, rng):
    folds = [Fold(sample(rng, (6, 8)), (1, 1, 6, 8), *np.abs(sample(rng, (5, 6))), 1e-5)]
    ((weight, _),) = gpu.fold_batch_norms(map_arrays(gpu.from_host, folds))
    assert_close(gpu.to_host(weight), REFERENCE.fold_batch_norms(folds)[0][0])


FAULTS = {
    "16-byte elementwise": (
        ("elementwise", "if (i < a.count) evaluate<1>", "if (i + 1 < a.count) evaluate<1>"),
        add,
    ),
    "tiled transpose": (
        ("transpose", "tile.items[along][line]", "tile.items[line][along]"),
        transpose,
    ),
    "packed two-pass reduction": (
        ("reduce", "HOW::lift(values[i]", "HOW::lift(values[0]", is_packed),
        lambda gpu, rng: check(gpu, "reduce", sample(rng, (5, 64)), "sum", (1,)),
    ),
    "packed pooling": (
        ("pool", ">= a.count", ">= a.count - 1", is_packed),
        lambda gpu, rng: check_pooling(
            gpu, rng, channels_last(sample(rng, (2, 8, 9, 9))), WINDOWS["overlapping"]
        ),
    ),
    "packed depthwise convolution": (
        ("depthwise", ">= a.count", ">= a.count - 1", is_packed),
        lambda gpu, rng: check_convolution(gpu, rng, (2, 8, 9, 9), 8, SAME, 8),
    ),
    "packed batch-norm fold": (("fold", "scaled(packs[step][j], i)", "packs[step][j]"), fold),
    "packed table rows": (
        ("table_rows", "total[i], row[i]", "total[i], row[0]", is_packed),
        test_table_rows.check_table_rows,
    ),
    "one-launch concat": (
        ("concat", "a.parts[number]", "a.parts[0]"),
        lambda gpu, rng: check(gpu, "concat", [sample(rng, (2, 3)) for _ in range(8)], 0),
    ),
    "packed optimizer step": (
        ("update", "splat<N>(*x) : load<N>(x + i)", "splat<N>(*x) : load<N>(x)"),
        lambda gpu, rng: test_updates.test_update_all(gpu, rng, "float32"),
    ),
}


def test_each_trial_has_a_planted_fault():
    declared = [x for x in vars(memory_bound_cases).values() if isinstance(x, selfcheck.Variant)]
    assert {variant.name for variant in declared} == set(FAULTS)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(FAULTS)],
)
def test_a_faulty_variant_gives_way_to_the_reference(device, monkeypatch, rng, name):
    plant, work = FAULTS[name]
    intercept(monkeypatch, device, edited(*plant))
    with pytest.warns(PerformanceWarning, match=f"{name} .* fails its self-check.*doctor"):
        work(CudaBackend(device), rng)


@pytest.mark.parametrize(
    ("kernel", "plant"),
    [
        ("path_sums", ("trellis", "i == -2 ? j", "i == -1 ? j")),
        ("banded path_sums", ("trellis", "to - band + 1", "to - band + 2")),
        ("best_path", ("trellis", "above(way, best)", "above(best, way)")),
        ("edit_distance", ("edit_distance", "last[j - 1]) + 1", "last[j - 1])")),
        ("running", ("running", "!TOTALS && start", "false")),
    ],
)
def test_a_faulty_walk_is_not_offered(device, monkeypatch, kernel, plant):
    intercept(monkeypatch, device, edited(*plant))
    gpu = CudaBackend(device)
    with pytest.warns(PerformanceWarning, match="fails its self-check"):
        assert not gpu.offers(kernel, gpu.empty((2, 3, 4), FLOAT), 2)


def test_a_variant_that_cannot_run_is_disabled(device, monkeypatch, rng):
    intercept(monkeypatch, device, edited("transpose", "__syncthreads();", "nonsense;"))
    with pytest.warns(PerformanceWarning, match="(?s)tiled transpose.*nonsense"):
        transpose(CudaBackend(device), rng)
    monkeypatch.setattr(device, "launch", type(device).launch.__get__(device))
    assert memory_bound_cases.transpose.passes(CudaBackend(device), FLOAT), (
        "a failed build is no verdict"
    )


def test_what_the_reference_left_in_memory_does_not_pass_for_a_result(device, monkeypatch):
    allocate, pool = device.allocate, {}
    monkeypatch.setattr(device, "allocate", lambda *key: pool.setdefault(key, allocate(*key)))
    intercept(monkeypatch, device, lambda kernel: None if kernel.family == "transpose" else kernel)
    assert "values are off" in memory_bound_cases.transpose.fault(CudaBackend(device), (FLOAT,))


def test_a_faulty_reference_is_an_error(device, monkeypatch, rng):
    intercept(monkeypatch, device, edited("elementwise", "= result;", "= result + 1;"))
    with pytest.raises(DeviceError, match=r"wrong results: the reference .* differs from NumPy"):
        add(CudaBackend(device), rng)


def test_a_verdict_lasts_until_the_gpu_or_the_source_changes(device, monkeypatch):
    seen = intercept(monkeypatch, device, lambda kernel: kernel)

    def is_tried():
        seen.clear()
        assert memory_bound_cases.transpose.passes(CudaBackend(device), FLOAT)
        return bool(seen)

    assert [is_tried(), is_tried()] == [True, False]
    monkeypatch.setattr(device, "identity", "another driver")
    assert [is_tried(), is_tried()] == [True, False]
    monkeypatch.setattr(selfcheck, "source_hash", lambda: "another release")
    assert [is_tried(), is_tried()] == [True, False]


def test_a_failure_is_remembered_and_warns_once_in_each_process(device, monkeypatch, rng):
    memory_bound_cases.transpose.remember(device.identity, (FLOAT,), "it broke")
    seen = intercept(monkeypatch, device, lambda kernel: kernel)
    gpu = CudaBackend(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        transpose(gpu, rng)
        check(gpu, "copy", sample(rng, (70, 30)).T)
    assert ["it broke" in str(warning.message) for warning in caught] == [True]
    assert "transpose" not in {kernel.family for kernel in seen}


def test_a_full_device_is_no_verdict(device, monkeypatch):
    def full(kernel):
        if kernel.family == "transpose":
            raise OutOfMemoryError("full")
        return kernel

    with monkeypatch.context() as patch:
        intercept(patch, device, full)
        with pytest.raises(DeviceError, match="full"):
            memory_bound_cases.transpose.passes(CudaBackend(device), FLOAT)
    assert memory_bound_cases.transpose.passes(CudaBackend(device), FLOAT)


ON_TRIAL = b'= ["on trial", ""]\n'


@pytest.mark.parametrize(
    ("status", "said", "is_blamed"),
    [
        (-signal.SIGSEGV, ON_TRIAL, True),
        (1, b"", False),
        (1, ON_TRIAL + b'= ["out of memory", ""]\n', False),
        (-signal.SIGKILL, ON_TRIAL, False),
    ],
    ids=["in the variant", "before it", "on a full card", "killed"],
)
def test_a_death_disables_a_variant_only_if_that_caused_it(
    device, monkeypatch, status, said, is_blamed
):
    def child(command, **options):
        function, arguments = command[2], json.loads(command[3])
        if "try_examples" in function and 0 in arguments[-1]:
            return subprocess.CompletedProcess(command, status, said, b"")
        work = check_all.survey if "survey" in function else check_all.try_examples
        lines = [f"= {json.dumps(item)}\n" for item in work(*arguments)]
        return subprocess.CompletedProcess(command, 0, "".join(lines).encode(), b"")

    monkeypatch.setattr(check_all, "subprocess", SimpleNamespace(run=child))
    died, passed = check_all.examine(0, [memory_bound_cases.transpose.name], most=2)
    assert (died.case, passed.fault) == ("tiled transpose (float32)", "")
    assert "its process" in died.fault
    assert (
        memory_bound_cases.transpose.fault(CudaBackend(device), (FLOAT,)) == died.fault * is_blamed
    )
