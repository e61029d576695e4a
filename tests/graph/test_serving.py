"""A compiled model under several threads, and under a stream of shapes."""

import gc
import os
import threading

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.compiled.layer import CompiledLayer
from gpugraph.core import modes
from gpugraph.core.collector import collector_paused
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear, Sequential
from gpugraph.fluid.layers import matmul
from gpugraph.graph import plan_cache
from gpugraph.graph.executable import Executable
from tests.support import assert_close, normal


@pytest.fixture(params=["layer", "program"])
def models(place, request):
    """An eager model, and the same compiled."""
    model = Sequential(Conv2D(2, 3, 3), BatchNorm(3, act="relu"))
    model.eval()
    _, program = gg.trace(model, [gg.to_variable(normal(1, 2, 4, 4))])
    fast = gg.compile(model if request.param == "layer" else program)

    def eager(x):
        with gg.guard(place):
            return model(gg.to_variable(x)).numpy()

    return eager, fast


@pytest.fixture
def planned(monkeypatch):
    """The width of the input of each plan that is made."""
    widths, make = [], Executable.__init__

    def noted(self, program, place, feeds, *rest):
        widths.append(feeds[0].shape[-1])
        make(self, program, place, feeds, *rest)

    monkeypatch.setattr(Executable, "__init__", noted)
    return widths


def line(width):
    return normal(1, 2, 3, width)


def test_a_shape_is_planned_when_it_comes_back(models, planned):
    eager, fast = models
    for _ in range(3):
        for x in map(line, range(3, 15)):
            assert_close(fast(x).numpy(), eager(x))
    assert sorted(planned) == list(range(3, 15))
    for x in map(line, range(15, 30)):
        assert_close(fast(x).numpy(), eager(x))
    assert len(planned) == 12


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
def test_shapes_that_come_only_twice_get_few_plans(models, planned):
    _, fast = models
    for width in range(3, 203):
        fast(line(width)), fast(line(width))
    assert len(planned) < 50


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
def test_plans_are_bounded_by_memory(models, monkeypatch):
    eager, fast = models
    monkeypatch.setattr(plan_cache, "MOST_BYTES", 500_000)
    for width in range(1000, 3000, 100):
        for x in [line(width)] * 2:
            assert_close(fast(x).numpy(), eager(x))
    arenas = dict(plan.memory for plan in fast._executables.values()).values()
    assert 1 < len(fast._executables) < 20
    assert sum(arenas) <= max(arenas) + 500_000


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        ("float32", lambda x, w: matmul(x, w) * 3),
        ("float32", lambda x, w: matmul(x, w, transpose_y=True)),
        ("float16", matmul),
    ],
    ids=["rescaled", "transposed", "narrowed"],
)
def test_what_plans_share_of_a_weight_does_not_crowd_them_out(place, monkeypatch, dtype, formula):
    class Product(Linear):
        def forward(self, x):
            return formula(x, self.weight)

    monkeypatch.setattr(plan_cache, "MOST_BYTES", 2 * 256 * 256 * 4)
    _, program = gg.trace(Product(256, 256), [gg.to_variable(normal(2, 256))])
    fast = gg.compile(program, dtype)
    for rows in [*range(1, 7)] * 2:
        fast(normal(rows, 256))
    assert len(fast._executables) == 6


def finishes_meanwhile(monkeypatch, method, first, second):
    """Whether `second` ends while another thread's `first` is held inside a method of a plan."""
    inside, done, real = threading.Event(), threading.Event(), getattr(Executable, method)
    results = []

    def held(*args):
        if threading.current_thread() is thread:
            inside.set()
            results.append(done.wait(20))
        return real(*args)

    monkeypatch.setattr(Executable, method, held)
    thread = threading.Thread(target=first)
    thread.start()
    assert inside.wait(20)
    second()
    done.set()
    thread.join()
    return results == [True]


@pytest.mark.parametrize(("method", "width"), [("_replay", 4), ("__init__", 5)])
def test_a_call_waits_for_no_other(models, monkeypatch, method, width):
    eager, fast = models
    x = line(4)
    fast(x)
    calls = lambda: fast(line(width)), lambda: assert_close(fast(x).numpy(), eager(x))
    assert finishes_meanwhile(monkeypatch, method, *calls)


def test_threads_get_their_own_results(models):
    eager, fast = models
    inputs = [normal(1, 2, 3, 4 + i % 3) + i for i in range(24)]
    found = [None] * len(inputs)

    def serve(first):
        for i in range(first, len(inputs), 4):
            found[i] = fast(inputs[i]).numpy()

    threads = [threading.Thread(target=serve, args=(i,)) for i in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for x, y in zip(inputs, found, strict=True):
        np.testing.assert_allclose(y, eager(x), atol=1e-4)


def test_weights_that_change_just_before_a_trace_reach_the_earlier_plans(place, monkeypatch):
    model, trace = Linear(2, 1, bias_attr=False), CompiledLayer._trace
    fast, row = gg.compile(model), np.ones((1, 2), "float32")
    fast(row)

    def after_another_thread(*args):
        model.weight.set_value(np.full((2, 1), 3, "float32"))
        return trace(*args)

    with monkeypatch.context() as patch:
        patch.setattr(CompiledLayer, "_trace", after_another_thread)
        assert fast(row[None]).numpy().item() == 6
    assert fast(row).numpy().item() == 6


def test_a_call_without_a_plan_is_in_float32_too(place):
    model = Linear(64, 2, bias_attr=False)
    fast = gg.compile(model)
    with gg.fluid.dygraph.amp_guard():
        for x in (normal(rows, 64) for rows in range(1, 5)):
            assert_close(fast(x).numpy(), x.astype("float64") @ model.weight.numpy())
    assert len(fast._executables) == 2


def test_an_interrupt_leaves_the_modes_as_they_were(models, monkeypatch):
    eager, fast = models
    before, swap = (modes.state.recording, modes.state.inference), modes._swap

    def interrupted(changes):
        swap(changes)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(modes, "_swap", interrupted)
        fast(line(4))
    assert (modes.state.recording, modes.state.inference) == before
    assert_close(fast(x := line(4)).numpy(), eager(x))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_while_a_plan_is_made_collects_garbage():
    with collector_paused():
        if not (child := os.fork()):
            os._exit(not gc.isenabled())
    assert os.waitpid(child, 0)[1] == 0
