"""Compiling ahead and in parallel, with the emulator's kernels and a stand-in for NVRTC."""

import io
import threading

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.backends import cuda
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.device import EmulatedDevice
from gpugraph.backends.cuda.launch.kernel import CompilerError
from gpugraph.backends.cuda.runtime import builds, nvrtc
from gpugraph.fluid.dygraph import Linear, Sequential
from tests.support import assert_close, normal


@pytest.fixture(autouse=True)
def _no_earlier_builds(monkeypatch):
    monkeypatch.setattr(builds, "_builds", builds._Builds())
    monkeypatch.setattr(builds, "WORKERS", 2)


def test_expected_builds_run_beside_the_one_that_is_needed():
    together = threading.Barrier(3)

    def build():
        together.wait(30)
        return b"built"

    with builds.expecting(lambda: [builds.start(key, build) for key in "abc"]):
        assert [builds.finish(key, build) for key in "abc"] == [b"built"] * 3


def test_a_failed_build_is_raised_where_it_is_needed_and_can_be_tried_again():
    def fail():
        raise CompilerError("no room")

    builds.start("a", fail)
    with builds.expecting(lambda: 1 / 0):
        assert builds.finish("b", lambda: b"b") == b"b"
    with pytest.raises(CompilerError, match="no room"):
        builds.finish("a", fail)
    assert builds.finish("a", lambda: b"a") == b"a"


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_long_wait_shows_progress(monkeypatch, terminal):
    monkeypatch.setattr(builds, "WORKERS", 0)
    monkeypatch.setattr("sys.stderr", screen := io.StringIO())
    screen.isatty = lambda: terminal
    builds.finish("a", bytes)
    assert not screen.getvalue()
    builds._builds.waited = 60
    builds.finish("b", bytes), builds.finish("c", bytes)
    assert screen.getvalue().count("compiling CUDA kernels") == 1 + terminal
    assert ("2 of 3" in screen.getvalue()) == terminal


def test_a_plan_foresees_its_kernels_and_keeps_its_results(monkeypatch, name):
    unforeseen, loaded = [], set()

    class Compiling(EmulatedDevice):
        def launch(self, kernel, blocks, arguments):
            if kernel not in loaded:
                loaded.add(kernel)
                if not builds.is_started((kernel, self.capability)):
                    unforeseen.append(kernel.family)
                builds.finish((kernel, self.capability), bytes)
            super().launch(kernel, blocks, arguments)

    def plan(calls):
        unforeseen.clear()
        before, replay = len(loaded), CudaBackend.plan(backend, calls)
        counts.append((len(unforeseen), len(loaded) - before))
        return replay

    backend, counts, x = CudaBackend(Compiling(0)), [], normal(4, 8)
    backend.device.identity = name
    monkeypatch.setattr(backend, "plan", plan)
    monkeypatch.setattr(nvrtc, "_fetch", lambda *_: b"")
    monkeypatch.setattr(cuda, "open_backend", lambda _: backend)
    with gg.guard(gg.CPUPlace()):
        model = Sequential(Linear(8, 8, act="relu"), Linear(8, 8, act="tanh"))
        w, b, v, c = (p.numpy().astype(np.float64) for p in model.parameters())
        program = gg.trace(model, [gg.to_variable(x)])[1]
    with gg.guard(gg.CUDAPlace(0)):
        fast = gg.compile(program)
        for _ in range(3):
            assert_close(fast(x).numpy(), np.tanh(np.maximum(x @ w + b, 0) @ v + c))
    ((missed, needed),) = counts
    assert missed == 1
    assert needed >= 4
