"""Several places in one process: GPUs, plans, failures and refusals."""

import numpy as np
import pytest

from gpugraph import errors, fluid
from gpugraph.fluid import layers
from gpugraph.static import runs
from tests.support import assert_close

CPUS = fluid.cpu_places(2)


@pytest.fixture(autouse=True)
def fresh():
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        yield


def model(optimizer=None):
    """Returns the loss, and a test program."""
    ids, y = fluid.data("ids", [None], "int64"), fluid.data("y", [None, 1])
    table = fluid.initializer.NumpyArrayInitializer(np.sin(np.arange(40, dtype="f")).reshape(20, 2))
    rows = fluid.embedding(ids, [20, 2], is_sparse=True, param_attr=table)
    out = layers.fc(layers.batch_norm(rows), 1, param_attr=fluid.initializer.Constant(0.3))
    loss = layers.mean(layers.square_error_cost(out, y))
    test = fluid.default_main_program().clone(for_test=True)
    (optimizer or fluid.optimizer.Adam(0.01, lazy_mode=True)).minimize(loss)
    return loss, test


def batch(step, rows=8):
    stream = np.random.RandomState(step)
    return {"ids": stream.randint(0, 20, rows), "y": stream.rand(rows, 1).astype("float32")}


def started(loss, places, **options):
    executor = fluid.Executor(places[0])
    executor.run(fluid.default_startup_program())
    program = fluid.CompiledProgram(fluid.default_main_program())
    return executor, program.with_data_parallel(loss.name, places=places, **options)


def state():
    names = [x.name for x in fluid.default_main_program().list_vars() if x.persistable]
    return {name: np.array(fluid.global_scope().find_var(name).get_tensor()) for name in names}


def test_two_gpus_give_what_two_cpu_places_do(monkeypatch):
    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    (loss, test), gpus, found = model(), fluid.cuda_places([0, 1]), []
    with gpus[1]._backend.device.counting() as counts:
        for places in (CPUS, gpus):
            with fluid.scope_guard(fluid.Scope()):
                executor, train = started(loss, places)
                check = fluid.CompiledProgram(test)
                check.with_data_parallel(share_vars_from=train, places=places)
                found.append(
                    [executor.run(x, batch(i), [loss]) for i in range(6) for x in (train, check)]
                )
    assert_close(np.array(found[1]), np.array(found[0]), 1e-5)
    assert counts.launches


def test_runs_that_recur_are_planned(monkeypatch):
    loss, _ = model()
    executor, program = started(loss, fluid.cpu_places(3))
    for step in range(6):
        executor.run(program, batch(step, 9), [loss])
    monkeypatch.setattr(runs, "interpret", lambda *_: pytest.fail("it was interpreted"))
    assert executor.run(program, batch(0, 9), [loss])[0].shape == (3,)


def test_lazy_adam_leaves_the_rows_that_no_place_used():
    loss, _ = model()
    executor, program = started(loss, CPUS)
    for step in range(6):
        before = state()["embedding_0.w_0"]
        executor.run(program, feed := batch(step))
        moved = (state()["embedding_0.w_0"] != before).any(1)
        assert set(np.flatnonzero(moved)) == set(feed["ids"])


@pytest.mark.parametrize("steps", [0, 6])
@pytest.mark.parametrize("row", [0, -1])
@pytest.mark.parametrize("gpus", [None, [0, 1]])
def test_a_failure_on_one_place_changes_nothing(monkeypatch, gpus, row, steps):
    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    loss, _ = model()
    executor, program = started(loss, fluid.cuda_places(gpus) if gpus else CPUS)
    for step in range(steps):
        executor.run(program, batch(step), [loss])
    before, bad = state(), batch(0)
    bad["ids"][row] = 20
    with pytest.raises(errors.OutOfRangeError):
        executor.run(program, bad, [loss])
    np.testing.assert_equal(state(), before)


def test_a_statistic_that_is_set_holds_for_every_place():
    loss, test = model()
    executor, train = started(loss, CPUS)
    check = fluid.CompiledProgram(test).with_data_parallel(share_vars_from=train, places=CPUS)
    executor.run(train, batch(0))
    first, second = executor.run(check, batch(1), ["batch_norm_0.w_1"], return_merged=False)[0]
    assert not np.allclose(first, second)
    fluid.global_scope().find_var("batch_norm_0.w_1").get_tensor().set(np.ones(2, "f"), CPUS[0])
    assert executor.run(check, batch(1), ["batch_norm_0.w_1"])[0].tolist() == [1] * 4


def test_each_place_draws_its_own_numbers():
    noise = layers.uniform_random([1, 8])
    executor, program = started(noise, CPUS)
    drawn = np.concatenate([executor.run(program, fetch_list=[noise])[0] for _ in range(4)])
    assert len(np.unique(drawn, axis=0)) == 8


def test_two_optimizers_share_a_forward_pass():
    x, found = fluid.data("x", [None, 2]), []
    out = layers.fc(x, 1, param_attr=fluid.initializer.Constant(0.5))
    loss, other = layers.mean(layers.square(out)), layers.mean(out)
    fluid.optimizer.SGD(0.1).minimize(loss, parameter_list=["fc_0.w_0"])
    fluid.optimizer.SGD(0.2).minimize(other, parameter_list=["fc_0.b_0"])
    for places in (CPUS[:1], CPUS):
        executor, program = started(loss, places)
        for _ in range(4):
            executor.run(program, {"x": np.arange(8, dtype="f").reshape(4, 2) / 8})
        found.append(state())
    for name, expected in found[0].items():
        assert_close(found[1][name], expected)


def test_a_loaded_model_shares_its_batch(tmp_path):
    out = layers.fc(fluid.data("x", [None, 2]), 3)
    executor, feed = started(out, CPUS)[0], {"x": np.arange(10, dtype="f").reshape(5, 2)}
    (expected,) = executor.run(feed=feed, fetch_list=[out])
    fluid.io.save_inference_model(str(tmp_path), ["x"], [out], executor)
    loaded, _, fetches = fluid.io.load_inference_model(str(tmp_path), executor)
    program = fluid.CompiledProgram(loaded).with_data_parallel(places=CPUS)
    assert_close(executor.run(program, feed, fetches)[0], expected)


@pytest.mark.parametrize(
    ("feed", "settings", "message"),
    [
        (batch(0, 1), {}, "shares for 1 of the 2 places"),
        ([batch(0)] * 3, {}, "3 feeds for 2 places"),
        ([batch(0), {"ids": batch(0)["ids"]}], {}, "one place is fed"),
        (batch(0) | {"y": batch(0, 1)["y"]}, {}, "different numbers"),
        (batch(0), {"sync_batch_norm": True}, "sync_batch_norm"),
        (batch(0), {"num_trainers": 2}, "gpugraph launch -n 2"),
    ],
)
def test_refusals(feed, settings, message):
    executor, program = started(model()[0], CPUS, build_strategy=fluid.BuildStrategy(**settings))
    with pytest.raises(errors.Error, match=message):
        executor.run(program, feed)


def test_one_place_takes_sync_batch_norm():
    loss, strategy = model()[0], fluid.BuildStrategy(sync_batch_norm=True)
    executor, program = started(loss, CPUS[:1], build_strategy=strategy)
    assert executor.run(program, batch(0), [loss])[0].shape == (1,)


def test_a_traced_program_shares_its_batch():
    x = np.arange(10, dtype="f").reshape(5, 2)
    with fluid.dygraph.guard(CPUS[0]):
        out, traced = fluid.dygraph.TracedLayer.trace(
            fluid.Linear(2, 3), [fluid.dygraph.to_variable(x)]
        )
    program = fluid.CompiledProgram(traced.program).with_data_parallel(places=CPUS)
    feed, fetches = {traced.program.feed_names[0]: x}, traced.program.fetch_names
    assert_close(fluid.Executor(CPUS[0]).run(program, feed, list(fetches))[0], out.numpy())


def _scheduled(loss):
    rate = layers.linear_lr_warmup(layers.piecewise_decay([3], [0.1, 0.05]), 2, 0.0, 0.1)
    fluid.optimizer.Adam(rate).minimize(loss)


def _averaged(loss):
    fluid.optimizer.Momentum(0.1, 0.9).minimize(loss)
    fluid.optimizer.ExponentialMovingAverage(0.5).update()


def _loss_scaled(loss):
    lists = fluid.contrib.mixed_precision.AutoMixedPrecisionLists(custom_black_list={"mul"})
    optimizer = fluid.optimizer.SGD(0.1)
    fluid.contrib.mixed_precision.decorate(optimizer, lists, 8.0, 2).minimize(loss)


def _looking_ahead(loss):
    fluid.optimizer.LookaheadOptimizer(fluid.optimizer.SGD(0.1), k=2).minimize(loss)


@pytest.mark.parametrize("minimize", [_scheduled, _averaged, _loss_scaled, _looking_ahead])
def test_equal_shares_train_as_one_batch_does(minimize):
    x, rnn, found = fluid.data("x", [None, 2], lod_level=1), layers.DynamicRNN(), []
    with rnn.block():
        step, memory = rnn.step_input(x), rnn.memory(shape=[2], value=0.5)
        hidden = layers.fc(step + memory, 2, param_attr=fluid.initializer.Constant(0.4), act="tanh")
        rnn.update_memory(memory, hidden)
        rnn.output(hidden)
    minimize(loss := layers.mean(layers.square(layers.sequence_last_step(rnn()) - 0.2)))
    rows = np.cos(np.arange(16, dtype="f")).reshape(8, 2)
    for places in (CPUS[:1], CPUS):
        executor, program = started(loss, places)
        for _ in range(6):
            executor.run(program, {"x": fluid.create_lod_tensor(rows, [[1, 2, 3, 2]], places[0])})
        found.append(state())
    assert not program._scopes.differing
    for name, expected in found[0].items():
        assert_close(found[1][name], expected, 1e-5)


def test_a_gradient_across_two_updates_is_refused():
    x, weight = fluid.data("x", [None, 2]), fluid.ParamAttr("w")
    hidden = layers.fc(x, 2, param_attr=weight)
    fluid.optimizer.SGD(0.1).minimize(loss := layers.mean(hidden))
    fluid.optimizer.SGD(0.1).minimize(layers.mean(layers.fc(hidden, 2, param_attr=weight)))
    executor, program = started(loss, CPUS)
    with pytest.raises(errors.UnsupportedError, match="an earlier update also needs"):
        executor.run(program, {"x": np.ones((2, 2), "f")})


@pytest.mark.parametrize("count", [1, 2])
def test_pruning_runs_only_the_updates_that_are_fetched(count):
    loss = layers.mean(layers.fc(fluid.data("x", [None, 2]), 1))
    other = layers.mean(layers.fc(fluid.data("unfed", [None, 2]), 1))
    updates = fluid.optimizer.SGD(0.1).minimize(loss)
    fluid.optimizer.SGD(0.1).minimize(other)
    executor, program = started(loss, CPUS[:count])
    executor.run(program, {"x": np.ones((2, 2), "f")}, [updates], use_prune=True)
    assert_close(np.concatenate([state()["fc_0.b_0"], state()["fc_1.b_0"]]), np.float32([-0.1, 0]))
