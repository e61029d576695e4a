"""`contrib.mixed_precision.decorate` computes as `amp_guard` does, and shows only float32."""

from contextlib import contextmanager

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.debug import listeners
from gpugraph.errors import ArgumentError, ModeError
from gpugraph.fluid import layers
from gpugraph.fluid.contrib import mixed_precision
from gpugraph.static.recording import Replay
from tests.paddle.scenarios._static import Session
from tests.support import assert_close


@contextmanager
def afresh():
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        yield


@pytest.fixture(autouse=True)
def fresh():
    with afresh():
        yield


class Seen(dict):
    """The dtype of each operator's latest result."""

    def run(self, declared, formula, inputs, attrs):
        results = formula(*inputs, **attrs)
        self[declared.type] = str((results[0] if isinstance(results, tuple) else results)._dtype)
        return results

    def gradients(self, carry, add):
        return carry, add


def build(decorate):
    x = layers.conv2d(fluid.data("x", [None, 8, 4, 4]), 8, 3, padding=1, bias_attr=False)
    hidden = layers.fc(layers.batch_norm(x, act="tanh"), 8, act="tanh")
    loss = layers.mean(layers.square(layers.fc(hidden, 8) - 1))
    decorate(fluid.optimizer.Momentum(0.01, 0.9)).minimize(loss)
    return hidden, loss


def trained(place, decorate, steps=4):
    with afresh():
        hidden, loss = build(decorate)
        (session := Session(fluid, place)).start()
        runs = [
            session.run({"x": session.floats(8, 8, 4, 4)}, [hidden, loss]) for _ in range(steps)
        ]
        names = "conv2d_0.w_0", "fc_0.b_0", "batch_norm_0.w_2"
        return [*map(np.array, zip(*runs, strict=True)), *map(session.value, names)]


def dtypes(place, **lists):
    lists = mixed_precision.AutoMixedPrecisionLists(**lists)
    listeners.append(seen := Seen())
    try:
        trained(place, lambda inner: mixed_precision.decorate(inner, lists), 1)
    finally:
        listeners.remove(seen)
    return {type for type, dtype in seen.items() if dtype == "float16"}


def test_a_gpu_trains_near_float32_and_plans_its_steps(cuda, monkeypatch):
    full, replays, replay = trained(gg.CPUPlace(), lambda inner: inner), [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *args: replays.append(1) or replay(*args))
    mixed = trained(cuda, lambda inner: mixed_precision.decorate(inner, init_loss_scaling=128))
    assert replays
    for actual, expected in zip(mixed, full, strict=True):
        assert actual.dtype == np.float32
        assert not np.array_equal(actual, expected)
        assert_close(actual, expected, 5e-3)


def test_the_lists_choose_the_operators(cuda):
    usual = {"conv2d", "batch_norm", "tanh", "mul", "elementwise_add"}
    assert usual <= dtypes(cuda)
    assert not dtypes(cuda) & {"square", "mean"}
    assert "square" in dtypes(cuda, custom_white_list=["square"])
    assert dtypes(cuda, custom_black_list=["mul"]) & usual == {"conv2d", "batch_norm"}
    assert "conv2d" not in dtypes(cuda, custom_black_varnames=["conv2d_0.w_0"])


def test_the_cpu_stays_in_float32():
    assert dtypes(gg.CPUPlace()) == set()


def test_an_overflow_of_float16_lowers_the_scale_until_steps_succeed(cuda):
    made = []

    def decorate(inner):
        made.append(mixed_precision.decorate(inner, None, 2.0**30, 1000, 0, decr_ratio=2.0**-8))
        return made[0]

    build(decorate)
    (session := Session(fluid, cuda)).start()
    first, feed = session.value("fc_0.w_0"), {"x": session.floats(8, 8, 4, 4)}
    runs = [session.run(feed, [made[0].get_loss_scaling(), "fc_0.w_0"]) for _ in range(4)]
    assert [np.log2(scale.item()) for scale, _ in runs] == [22, 14, 14, 14]
    assert [np.array_equal(weights, first) for _, weights in runs] == [True, True, False, False]
    assert np.isfinite(runs[-1][1]).all()


def test_what_is_added_later_gets_float32(cuda):
    hidden, _ = build(mixed_precision.decorate)
    total = hidden + layers.fill_constant([1], "float32", 1e6)
    (session := Session(fluid, cuda)).start()
    test = fluid.default_main_program().clone(for_test=True)
    for _ in range(3):
        (found,) = session.run({"x": session.floats(8, 8, 4, 4)}, [total], test)
        assert found.dtype == np.float32
        assert abs(found - 1e6).max() <= 1


def test_mistakes():
    with pytest.raises(ArgumentError, match="both lists have mul"):
        mixed_precision.AutoMixedPrecisionLists(["mul"], ["mul"])
    with pytest.raises(ArgumentError, match="init_loss_scaling is 0"):
        mixed_precision.decorate(fluid.optimizer.SGD(0.1), init_loss_scaling=0)
    with gg.guard(gg.CPUPlace()), pytest.raises(ModeError, match="amp_guard"):
        mixed_precision.decorate(fluid.optimizer.SGD(0.1))
