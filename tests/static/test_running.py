"""Bad input to an Executor, and runs that are planned."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest

from gpugraph import errors, fluid
from gpugraph.fluid import layers
from gpugraph.static import recording, runs


def classifier(optimizer=None, sparse=False):
    ids, label = fluid.data("ids", [None], "int64"), fluid.data("label", [None, 1], "int64")
    rows = fluid.embedding(ids, [20, 4], is_sparse=sparse)
    scores = layers.fc(layers.batch_norm(rows), 3, act="softmax")
    loss = layers.mean(layers.cross_entropy(scores, label))
    (optimizer or fluid.optimizer.Adam(0.1)).minimize(loss)
    return scores, loss


def batch(seed, size=6):
    stream = np.random.RandomState(seed)
    return {"ids": stream.randint(0, 20, size), "label": stream.randint(0, 3, (size, 1))}


def stored(session):
    names = [v.name for v in fluid.default_main_program().list_vars() if v.persistable]
    return {name: session.value(name) for name in names}


@pytest.fixture
def interpreted(monkeypatch):
    """Has an item for each run that no plan made."""
    calls, interpret = [], runs.interpret
    monkeypatch.setattr(runs, "interpret", lambda *args: calls.append(1) or interpret(*args))
    return calls


def test_a_conflict_of_shapes_is_raised_while_building(session):
    a, b = fluid.data("a", [None, 3]), fluid.data("b", [None, 4])
    with pytest.raises(errors.ShapeError, match=r"^elementwise_add: "):
        a + b
    assert fluid.default_main_program().global_block().ops == []


def test_a_shared_name_needs_the_same_shape(session):
    x = fluid.data("x", [None, 3])
    layers.fc(x, 2, param_attr="w")
    with pytest.raises(ValueError, match=r"w has shape \[3, 2\].*\[3, 5\]"):
        layers.fc(x, 5, param_attr="w")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: x.numpy(), "has no value: fetch it"),
        (lambda x: float(x), "has no value: fetch it"),
        (lambda x: x.backward(), "use optimizer.minimize"),
        (lambda x: fluid.optimizer.SGD(0.1).minimize(x), "reduce it with layers.mean"),
        (lambda x: layers.scale(x, bias=[x]), "when the program is built|expected a number"),
    ],
)
def test_what_a_variable_cannot_do(session, use, message):
    with pytest.raises(errors.Error, match=message):
        use(fluid.data("x", [None, 3]))


def test_variables_of_two_programs_do_not_mix(session):
    x = fluid.data("x", [3])
    with fluid.program_guard(fluid.Program()), pytest.raises(ValueError, match="another program"):
        layers.elementwise_add(fluid.data("y", [3]), x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": None}, r"feed lacks \['label'\]"),
        ({"label": np.zeros((6, 2), "int64")}, r"'label' has shape \[6, 2\], expected \[-1, 1\]"),
        ({"label": np.zeros((6, 1), "int32")}, "'label' is int32, expected int64"),
        ({"label": "text"}, "the feed 'label'.*got str"),
    ],
)
def test_a_bad_feed_is_named(session, change, message):
    classifier()
    session.start()
    feed = {name: x for name, x in (batch(0) | change).items() if x is not None}
    with pytest.raises(errors.Error, match=message):
        session.run(feed)


def test_running_before_the_startup_program(session):
    classifier()
    with pytest.raises(errors.WeightsError, match="run the startup program first"):
        session.run(batch(0))


def test_an_unknown_fetch(session):
    _, loss = classifier()
    session.start()
    before = stored(session)
    with pytest.raises(errors.Error, match="no variable 'nothing'"):
        session.run(batch(0), [loss, "nothing"])
    np.testing.assert_equal(stored(session), before)


@pytest.mark.parametrize("good_runs", [0, 4])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_run_that_raises_names_the_line_and_changes_nothing(session, good_runs, sparse):
    _, loss = classifier(fluid.optimizer.SGD(0.1), sparse)
    with fluid.default_main_program()._optimized_guard([]):
        late = layers.gather(loss, fluid.data("index", [1], "int64"))
    session.start()
    for seed in range(good_runs):
        session.run(batch(seed) | {"index": np.array([0])}, [late])
    before = stored(session)
    with pytest.raises(errors.OutOfRangeError, match=r"gather, built at .*test_running.py:\d+: "):
        session.run(batch(9) | {"index": np.array([5])}, [late])
    np.testing.assert_equal(stored(session), before)


def test_an_error_after_the_plan_changes_nothing(session, interpreted):
    scores, _ = classifier()
    chosen = layers.where(scores > 0.3)
    picked = layers.gather(chosen, fluid.data("index", [1], "int64"))
    session.start()
    for seed in range(4):
        session.run(batch(seed) | {"index": np.array([0])}, [picked])
    before = stored(session)
    with pytest.raises(errors.OutOfRangeError, match="gather, built at"):
        session.run(batch(9) | {"index": np.array([99])}, [picked])
    np.testing.assert_equal(stored(session), before)
    assert len(interpreted) == 2  # the startup program and the first step


@pytest.mark.parametrize("sparse", [False, True])
def test_plans_give_what_single_operators_do(session, monkeypatch, interpreted, sparse):
    scores, loss = classifier(fluid.optimizer.Momentum(0.1, 0.9), sparse)
    test = fluid.default_main_program().clone(for_test=True)
    count = layers.create_global_var([1], 0, "int64", persistable=True, name="count")
    found = layers.shape(layers.where(scores > 0.3))[0]
    layers.assign(count + found, count)

    def train():
        session.start()
        results = []
        for seed in range(12):
            results += session.run(batch(seed, 6 + seed % 2), [loss, count, "fc_0.w_0"])
            results += session.run(batch(0), [scores], test)
            if seed == 7:
                session.tensor("fc_0.b_0").set(np.ones(3, "float32"), session.place)
        return [*results, *stored(session).values()]

    planned = train()
    assert len(interpreted) <= 6
    monkeypatch.setattr("gpugraph.static.replays.Replays.run", lambda *args: None)
    for a, b in zip(planned, train(), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_constant_weights_follow_the_scope(session):
    x = fluid.data("x", [2, 3])
    out = layers.fc(x, 2, param_attr="w", bias_attr=False)
    session.start()
    feed = {"x": session.floats(2, 3)}
    for step in range(12):
        if step % 3 == 2:
            session.tensor("w").set(session.floats(3, 2 + step // 8), session.place)
        np.testing.assert_allclose(
            session.run(feed, [out])[0], feed["x"] @ session.value("w"), 1e-5
        )


def test_what_was_read_or_fed_is_not_changed_later(session):
    classifier()
    session.start()
    for seed in range(3):
        session.run(batch(seed))
    bias = np.ones(3, "float32")
    read, (held,) = (
        session.value("fc_0.w_0"),
        session.run(batch(3), ["fc_0.w_0"], return_numpy=False),
    )
    copies = read.copy(), np.array(held)
    for seed in range(3):
        session.run(batch(seed) | {"fc_0.b_0": bias})
    np.testing.assert_equal((read, np.array(held)), copies)
    np.testing.assert_equal(bias, 1)


def test_a_value_that_is_squared_is_planned(session, interpreted):
    x = fluid.data("x", [None, 4])
    squares = layers.square(layers.fc(x, 4, bias_attr=False))
    session.start()
    for _ in range(4):
        interpreted.clear()
        values = session.floats(4, 4)
        (found,) = session.run({"x": values}, [squares])
        np.testing.assert_allclose(found, (values @ session.value("fc_0.w_0")) ** 2, atol=1e-3)
    assert not interpreted


def _counting():
    total = layers.create_global_var([2], 0.0, "float32", True, name="total")
    layers.assign(total + 1, total)
    return total


@pytest.mark.parametrize("reader", ["save", "copy", "feed"])
def test_reading_the_scope_does_not_detach_it_from_a_plan(session, tmp_path, reader):
    _counting()
    fluid.data("unused", [2])
    session.start()
    for step in range(1, 9):
        held = session.tensor("total")
        session.run({"unused": held} if reader == "feed" else None)
        if reader == "save":
            fluid.io.save_persistables(session.executor, str(tmp_path))
        elif reader == "copy":
            held._copy(fluid.CPUPlace())
        assert session.value("total").tolist() == [step, step]


def test_a_function_in_the_program_may_read_the_scope(session):
    seen = []
    layers.py_func(lambda: seen.append(session.tensor("total")._copy(session.place)), None, None)
    _counting()
    session.start()
    for step in range(1, 7):
        session.run()
        assert session.value("total").tolist() == [step, step]
    assert [np.array(x)[0] for x in seen] == list(range(6))


def test_scopes_keep_their_own_weights(session):
    _, loss = classifier()
    scopes, losses = [fluid.Scope(), fluid.Scope()], [[], []]
    for scope in scopes:
        with fluid.scope_guard(scope):
            session.start()
    for seed in range(5):
        for scope, found in zip(scopes, losses, strict=True):
            found += session.run(batch(seed), [loss], scope=scope)
    np.testing.assert_allclose(*losses, rtol=1e-6)


def test_threads_share_a_program(session):
    out = layers.fc(fluid.data("x", [None, 3]), 2, param_attr="w", bias_attr=False)
    session.start()
    main, scope, wrong = fluid.default_main_program(), fluid.global_scope(), []
    weight = session.value("w")

    def serve(rows):
        for x in np.random.RandomState(rows).rand(10, rows, 3).astype("float32"):
            (found,) = session.run({"x": x}, [out], main, scope=scope)
            wrong.append(not np.allclose(found, x @ weight, atol=1e-5))

    threads = [threading.Thread(target=serve, args=(rows,)) for rows in (1, 2, 2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert wrong == [False] * 30


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
def test_shapes_that_rarely_recur_are_rarely_planned(session, monkeypatch):
    classifier()
    session.start()
    made, make = [], recording.Replay.__init__
    monkeypatch.setattr(recording.Replay, "__init__", lambda *args: made.append(1) or make(*args))
    for step in range(200):
        session.run(batch(step, 2 + step % 100))
    assert 0 < len(made) <= 10


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@pytest.mark.parametrize("sizes", [1, 10**6])
def test_memory_is_flat(session, sizes):
    _, loss = classifier()
    session.start()

    def held(steps):
        for step in steps:
            session.run(batch(step, 2 + step % sizes), [loss])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held(range(10))
    tracemalloc.start()
    try:
        assert -held(range(10, 30)) + held(range(30, 90)) < 200_000
    finally:
        tracemalloc.stop()
