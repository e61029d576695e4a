"""Ctrl-C at any line of a step, or of `set_dict`, leaves all of it or none."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.core.modes import state
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from tests.support import normal


class Decoupled(M.Adam):
    """Changes the parameters, and a count of its own, around Adam's step."""

    count = 0

    def apply_optimize(self, loss, startup_program, params_grads):
        self.count += 1
        for parameter, _ in params_grads:
            parameter.set_value(parameter * 0.9**self.count)
        return super().apply_optimize(loss, startup_program, params_grads)


class Hooked(M.Optimizer):
    def _create_accumulators(self, block, parameters):
        for parameter in parameters:
            self._add_accumulator("total", parameter)

    def _append_optimize_op(self, block, pair):
        total = self._get_accumulator("total", pair[0])
        total.set_value(total + pair[1])
        pair[0].set_value(pair[0] - total * self._create_param_lr(pair))


KINDS = [M.SGD, M.Adam, M.Adamax, M.Lamb, M.Adadelta, M.Adagrad, M.DecayedAdagrad, M.RMSProp]
KINDS += [M.Ftrl, M.Momentum, M.LarsMomentum, Decoupled, Hooked]


def interrupted(action, line):
    """Whether `action` reached that many lines of the code that changes state."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not any(part in frame.f_code.co_filename for part in ("fluid", "undo", __file__)):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def build(kind, steps):
    with fluid.unique_name.guard():
        model = D.Linear(2, 2)
    model.weight.set_value(normal(2, 2))
    rate = D.LinearLrWarmup(D.ExponentialDecay(0.1, 1, 0.5), 2, 0, 0.1)
    extra = (0.9,) if kind in (M.Momentum, M.LarsMomentum) else ()
    optimizer = kind(rate, *extra, parameter_list=model.parameters())
    loss = L.mean(model(gg.to_variable(normal(3, 2))) ** 2)
    loss.backward()
    for _ in range(steps):
        optimizer.minimize(loss)
    return model, optimizer, loss


def everything(model, optimizer):
    held = {**model.state_dict(), **optimizer.state_dict()}
    seen = {k: v.numpy().tolist() if isinstance(v, gg.Tensor) else v for k, v in held.items()}
    inner = optimizer._learning_rate.learning_rate
    return seen, inner.step_num, getattr(optimizer, "count", 0), state.recording


def whole_or_none(make, act, stride=1):
    """Interrupt `act` at one line after another, and finish it where it was undone."""
    parts = make()
    before = everything(*parts[:2])
    act(*parts)
    after, parts = everything(*parts[:2]), make()
    assert before != after
    for line in itertools.count(0, stride):
        stopped = interrupted(lambda parts=parts: act(*parts), line)
        found = everything(*parts[:2])
        assert found == after or (stopped and found == before), line
        if not stopped:
            assert line > 20
            return
        if found == after:
            parts = make()


def minimize(model, optimizer, loss):
    optimizer.minimize(loss)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_is_whole_or_none(on_cpu, kind, steps):
    whole_or_none(lambda: build(kind, steps), minimize, 1 if kind is M.Adam else 5)


def test_so_is_apply_gradients_in_another_thread():
    def apply(model, optimizer, loss):
        optimizer.apply_gradients(optimizer.backward(loss))

    check = gg.guard(gg.CPUPlace())(lambda: whole_or_none(lambda: build(M.Adam, 1), apply, 3))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check).result()


@pytest.mark.parametrize("which", [0, 1], ids=["layer", "optimizer"])
def test_so_is_set_dict(on_cpu, which):
    saved = build(M.Adam, 3)[which].state_dict()
    whole_or_none(lambda: build(M.Adam, 1), lambda *parts: parts[which].set_dict(saved), 2)


def test_so_is_the_first_step_after_resuming(on_cpu):
    saved = build(M.Adam, 3)[1].state_dict()

    def resumed():
        parts = build(M.Adam, 0)
        parts[1].set_dict(saved)
        return parts

    whole_or_none(resumed, minimize, 7)


def test_a_failed_step_restores_memory_that_is_shared(on_cpu):
    class Failing(M.SGD):
        def _finish_update(self, block, pairs):
            raise MemoryError

    model, optimizer, loss = build(Failing, 0)
    view = np.from_dlpack(model.weight)
    with pytest.raises(MemoryError):
        optimizer.minimize(loss)
    np.testing.assert_array_equal(view, normal(2, 2))
    np.testing.assert_array_equal(model.weight.numpy(), view)
