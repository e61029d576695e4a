"""An exception in a compiled step leaves the state as it was."""

import _thread
import threading
import warnings
from contextlib import suppress

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors
from gpugraph.errors import PerformanceWarning
from gpugraph.fluid import dygraph as D
from tests.graph.small_steps import adam, batch, loss_of, network, recurrent, snapshot, trainer
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("at", [0, 1, 4])
@pytest.mark.parametrize("kind", ["raised", "raised eagerly", "a label"])
def test_an_exception_leaves_the_state_as_it_was(on_cpu, kind, at):
    def run(fails):
        gg.seed(0)
        model, flags = network(), {"fail": False}
        optimizer = adam(model, D.ExponentialDecay(0.1, 1, 0.8))
        inner = trainer(model, optimizer)

        @gg.compile_step
        def step(x, label, later):
            inner(x, label)
            loss = inner(x, later)
            if kind == "raised eagerly":
                float(loss)
            if flags["fail"]:
                raise KeyError("own")
            return loss

        losses = []
        for n in range(7):
            x, label = batch(n)
            if fails and n == at:
                before, flags["fail"] = snapshot(model, optimizer), kind != "a label"
                with pytest.raises(KeyError if flags["fail"] else errors.OutOfRangeError):
                    step(x, label, label if flags["fail"] else label + 4)
                np.testing.assert_equal(snapshot(model, optimizer), before)
                flags["fail"] = False
            losses.append(step(x, label, label).numpy())
        return losses

    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if kind == "raised eagerly" else "error")
        assert_close(run(fails=True), run(fails=False))


@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize("kind", ["lookup", "sparse lookup", "label", "one_hot"])
def test_an_index_out_of_range_raises_though_its_result_is_unused(on_cpu, kind, at):
    model, table = network(), D.Embedding([4, 2], is_sparse=kind == "sparse lookup")
    optimizer = adam(model)
    inner = trainer(model, optimizer)

    @gg.compile_step
    def step(x, label, ids):
        loss = inner(x, label)
        if kind == "label":
            loss_of(model, x, ids)
        elif kind == "one_hot":
            gg.fluid.one_hot(ids, 4)
        else:
            table(ids)
        return loss

    x, label = batch(0)
    for _ in range(at):
        step(x, label, label)
    before = snapshot(model, optimizer)
    with pytest.raises(errors.OutOfRangeError):
        step(x, label, label + 4)
    np.testing.assert_equal(snapshot(model, optimizer), before)


def test_ctrl_c_waits_for_the_end_of_a_replay(on_cpu):
    class Interrupting(D.LearningRateDecay):
        def step(self):
            if self.step_num == 3 and self.interrupts:
                _thread.interrupt_main()
            return 0.1

    def run(interrupts):
        gg.seed(0)
        model, schedule = network(), Interrupting()
        schedule.interrupts, step = (
            interrupts,
            gg.compile_step(trainer(model, adam(model, schedule))),
        )
        for n in range(3):
            step(*batch(n))
        try:
            step(*batch(3))
        except KeyboardInterrupt:
            return snapshot(model), True
        return snapshot(model), False

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread is interrupted")
    (found, raised), (expected, _) = run(True), run(False)
    np.testing.assert_equal((found, raised), (expected, True))


def test_a_warning_that_is_an_error_takes_the_step_back(on_cpu):
    model = network()
    optimizer = adam(model)
    inner = trainer(model, optimizer)
    inner(*batch(0))
    step, before = gg.compile_step(lambda *xs: float(inner(*xs))), snapshot(model, optimizer)
    with pytest.raises(PerformanceWarning, match="reads a tensor's value"):
        step(*batch(1))
    np.testing.assert_equal(snapshot(model, optimizer), before)


@pytest.mark.parametrize("catches", [False, True])
def test_a_kernel_that_fails_in_the_first_call_leaves_usable_tensors(on_cpu, catches):
    model, kept = network(), []
    inner, before = trainer(model, adam(model)), snapshot(model)

    @gg.compile_step
    def step(x, label):
        kept.append(inner(x, label))
        with suppress(errors.OutOfRangeError):
            return catches and float(kept[0])

    with pytest.raises(errors.OutOfRangeError):
        step(batch(0)[0], batch(0)[1] + 4)
    assert np.isnan(float(kept[0]))
    np.testing.assert_equal(snapshot(model), before)


def test_a_retained_result_refuses_a_later_backward(on_cpu):
    step = gg.compile_step(recurrent(lambda hidden: hidden.detach()))
    for n in range(2):
        loss, _ = step(batch(n)[0], batch(n)[0])
    with pytest.raises(errors.GradientError, match="keeps no graph for its results"):
        (loss * 2).backward()
