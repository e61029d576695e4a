"""What recordings of Paddle cannot show of the optimizers in static graphs."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import ArgumentError, ArgumentTypeError, ModeError
from gpugraph.fluid import layers, optimizer
from gpugraph.static.recording import Replay
from tests.support import assert_close


def slope():
    """A loss whose gradient for `w` is 1."""
    w = layers.create_parameter([2], "float32", "w", None, False, fluid.initializer.Constant(1))
    return layers.reduce_sum(w * fluid.data("x", [2]))


def steps(session, count, program=None):
    feed = {"x": np.ones(2, "float32")}
    return [session.run(feed, ["w"], program)[0][0] for _ in range(count)]


def with_moving_average(loss):
    optimizer.SGD(0.1).minimize(loss)
    optimizer.ExponentialMovingAverage(0.9, layers.fill_constant([1], "float32", 5)).update()


def with_model_average(loss):
    optimizer.SGD(0.1).minimize(loss)
    optimizer.ModelAverage(0.5, 2, 3)


BUILDERS = [
    with_moving_average,
    with_model_average,
    lambda loss: optimizer.LookaheadOptimizer(optimizer.SGD(0.1), k=2).minimize(loss),
    lambda loss: fluid.contrib.decorate(optimizer.Adam(0.1)).minimize(loss),
    lambda loss: fluid.contrib.extend_with_decoupled_weight_decay(optimizer.Adam)(0.1).minimize(
        loss
    ),
]


@pytest.mark.parametrize("build", BUILDERS)
def test_steps_are_planned_whole_and_a_test_clone_takes_none(session, monkeypatch, build):
    build(slope())
    program, late, replay = fluid.default_main_program(), [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *x: late.append(x[0]._late) or replay(*x))
    session.run(program=fluid.default_startup_program())
    steps(session, 4)
    assert late == [[]] * 3
    names = [var.name for var in program.list_vars() if var.persistable]
    before = list(map(session.value, names))
    steps(session, 3, program.clone(for_test=True))
    assert all(map(np.array_equal, map(session.value, names), before))


def test_a_moving_average_can_be_applied_again_and_again(session):
    optimizer.SGD(0.1).minimize(slope())
    (average := optimizer.ExponentialMovingAverage(0.9)).update()
    session.run(program=fluid.default_startup_program())
    seen = []
    for _ in range(4):
        seen += steps(session, 2)
        with average.apply(session.executor):
            expected = np.average(seen, weights=0.9 ** np.arange(len(seen))[::-1])
            assert_close(session.value("w"), [expected] * 2)
    assert_close(seen, 1 - 0.1 * np.arange(1, 9))


def test_compressed_momentum_steps_as_momentum(session):
    optimizer.DGCMomentumOptimizer(0.1, 0.5, 0).minimize(slope())
    session.run(program=fluid.default_startup_program())
    assert_close(steps(session, 3), [0.9, 0.75, 0.575])
    assert_close(session.value("w__dgc_u__0"), [1.75] * 2)


def test_decoupled_decay_works_in_dygraph_mode_too(place):
    w = layers.create_parameter([1], "float32", default_initializer=fluid.initializer.Constant(2))
    kind = fluid.contrib.extend_with_decoupled_weight_decay(optimizer.SGD)
    (loss := w * 3).backward()
    kind(0.25, learning_rate=0.1, parameter_list=[w]).minimize(loss)
    assert_close(w.numpy(), [2 * 0.75 - 0.3])


def test_mistakes(session):
    sgd, x = optimizer.SGD(0.1), fluid.data("x", [None, 2])
    with pytest.raises(ArgumentError, match="k is 0"):
        optimizer.LookaheadOptimizer(sgd, k=0)
    with pytest.raises(ArgumentError, match="decay is 2"):
        optimizer.ExponentialMovingAverage(2)
    with pytest.raises(ArgumentTypeError, match="takes an optimizer"):
        optimizer.RecomputeOptimizer(None)
    with pytest.raises(ArgumentError, match="dim is 2"):
        layers.fc(x, 2, param_attr=fluid.WeightNormParamAttr(2))
    with pytest.warns(UserWarning, match="integers have no effect"):
        optimizer.ExponentialMovingAverage(0.9, layers.autoincreased_step_counter())
    with gg.guard(session.place):
        with pytest.raises(ModeError, match="for static graphs"):
            optimizer.ModelAverage(0.1)
        with pytest.raises(ModeError, match="for static graphs"):
            fluid.Linear(2, 2, fluid.WeightNormParamAttr())
