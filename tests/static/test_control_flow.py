"""What the scenarios cannot ask Paddle: right gradients, plans, memory and mistakes."""

import weakref

import numpy as np
import pytest

from gpugraph import fluid
from gpugraph.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    ModeError,
    OutOfRangeError,
    ShapeError,
)
from gpugraph.fluid import layers as L
from gpugraph.static import recurrence, runs
from gpugraph.static.frame import Frame
from tests.support import assert_close


@pytest.fixture
def interpreted(monkeypatch):
    """A list that gains an item at each run without a plan."""
    calls, interpret = [], runs.interpret
    monkeypatch.setattr(runs, "interpret", lambda *given: calls.append(1) or interpret(*given))
    return calls


def number(value):
    return L.fill_constant([1], "int64", value)


def weight(value):
    return L.create_parameter([1], "float32", default_initializer=fluid.initializer.Constant(value))


def start(session):
    session.executor.run(fluid.default_startup_program())


def sequences(session, lengths, width=3):
    return fluid.create_lod_tensor(session.floats(sum(lengths), width), [lengths], session.place)


def test_a_gradient_passes_a_variable_that_a_loop_overwrites(session):
    w, n = weight(2.0), fluid.data("n", [1], "int64")
    _, power = L.while_loop(lambda i, y: i < n, lambda i, y: [i + 1, y * w], [number(1), w * 1])
    (slope,) = fluid.gradients(power, w)
    (curve,) = fluid.gradients(slope, w)
    start(session)
    for k in (3, 1, 5, 3):
        found = session.run({"n": np.array([k])}, [power, slope, curve])
        assert_close(np.ravel(found), [2**k, k * 2 ** (k - 1), k * (k - 1) * 2.0 ** (k - 2)])


def test_a_constant_that_is_told_to_passes_the_gradient_of_a_loop(session, interpreted):
    w, total = weight(2.0), L.zeros([1], "float32")
    total.stop_gradient = False
    L.while_loop(lambda i, y: i < 3, lambda i, y: [i + 1, y + w * w], [number(0), total])
    (slope,) = fluid.gradients(total, w)
    start(session)
    assert [session.run(fetch=[slope])[0].item() for _ in range(4)] == [12] * 4
    assert len(interpreted) == 2  # the startup program, and the first run


def test_an_array_can_stop_gradients(session):
    w = weight(2.0)
    array = L.array_write(w * w, number(0))
    array.stop_gradient = True
    (slope,) = fluid.gradients(L.array_read(array, number(0)) + w, w)
    start(session)
    assert [session.run(fetch=[slope])[0].item() for _ in range(3)] == [1] * 3


def test_loop_variables_swap(session):
    first = [number(0), number(1), number(2)]
    made = L.while_loop(lambda i, a, b: i < 3, lambda i, a, b: [i + 1, b, a], first)
    assert np.ravel(session.run(fetch=made)).tolist() == [3, 2, 1]


def test_a_schedule_with_branches_keeps_the_plan(session, interpreted):
    rate = L.linear_lr_warmup(L.piecewise_decay([4], [0.1, 0.01]), 2, 0.3, 0.1)
    halved = L.cond(rate > 0.05, lambda: rate * 0.5, lambda: rate)
    w = weight(1.0)
    fluid.optimizer.SGD(halved).minimize(L.mean(w))
    start(session)
    found = [session.run(fetch=[w])[0].item() for _ in range(6)]
    assert_close(found, 1 - np.cumsum([0.15, 0.1, 0.05, 0.05, 0.01, 0.01]))
    assert len(interpreted) == 2


def test_the_branch_that_is_not_taken_spoils_nothing(session):
    x, index = fluid.data("x", [1]), fluid.data("index", [1], "int64")
    x.stop_gradient = False
    root = L.cond(x > 0, lambda: L.sqrt(x), lambda: x * 2)
    (slope,) = fluid.gradients(root, x)
    item = L.cond(index < 1, lambda: L.gather(x, index), lambda: x * 0)
    for value, at, expected in [(4, 0, [2, 0.25, 4]), (-1, 7, [-2, 2, 0])] * 3:
        feed = {"x": np.array([value], "float32"), "index": np.array([at])}
        found = session.run(feed, [root, slope]) + session.run(feed, [item])
        assert_close(np.ravel(found), expected)


def test_a_recurrence_of_one_shape_is_planned(session, interpreted):
    y, _ = L.rnn(L.GRUCell(4), fluid.data("x", [-1, -1, 3]))
    fluid.optimizer.SGD(0.1).minimize(L.mean(y))
    start(session)
    for _ in range(4):
        session.run({"x": session.floats(2, 5, 3)})
    assert len(interpreted) == 2


def test_only_what_needs_the_state_runs_at_each_step(session, monkeypatch):
    words, rnn = fluid.data("words", [-1, 1], "int64", lod_level=1), L.DynamicRNN()
    with rnn.block():
        word, h = rnn.step_input(words), rnn.memory(shape=[4])
        new = L.tanh(L.fc(L.embedding(word, [9, 3]), 4) + L.fc(h, 4, bias_attr=False))
        rnn.update_memory(h, new)
        rnn.output(L.fc(L.concat([new, h], 1), 5, act="softmax"))
    pairs = fluid.backward.append_backward(L.mean(L.square(rnn())))
    session.start()
    feed = {
        "words": fluid.create_lod_tensor([[1, 2], [3, 1, 8, 0], [5]], [[2, 4, 1]], session.place)
    }
    stages, made, results = recurrence._stages, [], []
    for moves in (True, False):
        monkeypatch.setattr(
            recurrence, "_stages", lambda op, _, m=moves: made.append(stages(op, m)) or made[-1]
        )
        program = fluid.default_main_program().clone()
        results.append(session.run(feed, [g for _, g in pairs], program))
    assert [op.type for op in made[0].each.ops] == ["mul", "elementwise_add", "tanh"]
    for moved, plain in zip(*results, strict=True):
        assert_close(moved, plain)


def test_a_loop_frees_its_values(session, monkeypatch):
    x, n, seen = fluid.data("x", [4]), fluid.data("n", [1], "int64"), []
    _, y = L.while_loop(lambda i, y: i < n, lambda i, y: [i + 1, y * 2 + 1], [number(0), x * 1])
    run_block = Frame.run_block

    def watching(frame, block):
        run_block(frame, block)
        seen.append((weakref.ref(frame[y.name]), sum(ref() is not None for ref, _ in seen)))

    monkeypatch.setattr(Frame, "run_block", watching)
    session.run({"x": session.floats(4), "n": np.array([9])}, [y])
    assert [alive for _, alive in seen] == [0] * 9


def test_a_cache_grows_from_nothing_in_a_beam_search(session):
    class Cell:
        def __call__(self, ids, states):
            cache = L.concat([states[0], L.reshape(L.cast(ids, "float32"), [-1, 1, 1])], 1)
            return L.sin(L.reduce_sum(cache, 1) * states[1]) * 3, [cache, states[1]]

    def decoded(x):
        empty = L.fill_constant_batch_size_like(x, [-1, 0, 1], "float32", 0)
        ids, states = L.dynamic_decode(L.BeamSearchDecoder(Cell(), 2, 0, 3), [empty, x], 4)
        return [ids, states.cell_states[0]]

    x = session.floats(2, 6) * 2
    with fluid.dygraph.guard(session.place):
        expected = [y.numpy() for y in decoded(fluid.dygraph.to_variable(x))]
    made = decoded(fluid.data("x", [-1, 6]))
    for _ in range(3):
        for found, wanted in zip(session.run({"x": x}, made), expected, strict=True):
            assert_close(found, wanted)


def test_sampling_draws_anew_at_each_step(session):
    start_ids = fluid.data("start", [-1], "int64")
    helper = L.SampleEmbeddingHelper(lambda ids: fluid.one_hot(ids, 4), start_ids, 9, seed=3)
    decoder = L.BasicDecoder(lambda x, states: (x * 0, states), helper)
    outputs, _ = L.dynamic_decode(decoder, L.cast(start_ids, "float32"), 1)
    (ids,) = session.run({"start": np.zeros(600, "int64")}, [outputs.sample_ids])
    assert 0.15 < (ids[:, 0] == ids[:, 1]).mean() < 0.35


def test_arrays_are_indexed_and_fetched(session):
    x, array = fluid.data("x", [2]), L.create_array("float32")
    for i in range(3):
        L.array_write(x + i, number(i), array)
    for _ in range(3):
        fetch = [array[-1], array[number(1)], array[1:], L.is_empty(array)]
        last, middle, rest, empty = session.run({"x": np.zeros(2, "f")}, fetch, return_numpy=False)
        assert isinstance(rest, fluid.LoDTensorArray)
        assert [np.array(y)[0] for y in (last, middle, *rest, empty)] == [2, 1, 1, 2, False]


def test_print_shows_values_and_gradients_at_each_run(session, capsys):
    x = fluid.data("x", [-1, 3], lod_level=1)
    y = L.Print(x * weight(2.0), first_n=4, message="here")
    fluid.optimizer.SGD(0.0).minimize(L.reduce_sum(y))
    start(session)
    fed = fluid.create_lod_tensor(np.ones((2, 3), "float32"), [[1, 1]], session.place)
    for _ in range(6):
        session.run({"x": fed})
    text = capsys.readouterr().out
    counts = [text.count(x) for x in ("here", "data: 2.0, 2.0", "@GRAD", "LoD: [[0, 1, 2]]")]
    assert counts == [8, 4, 4, 4]


def test_a_false_assertion_changes_nothing(session):
    x, count = fluid.data("x", [1]), L.autoincreased_step_counter()
    L.Assert(x > 0, [x])
    start(session)
    for _ in range(3):
        session.run({"x": np.ones(1, "float32")})
    with pytest.raises(ArgumentError, match=r"the assertion is false; x is -1\.0"):
        session.run({"x": -np.ones(1, "float32")})
    assert session.value(count.name) == 3


def in_block(manager, act):
    with manager:
        act()


def flag():
    return L.fill_constant([1], "bool", True)


MISTAKES = [
    (lambda: L.cond(number(1), flag, flag), DTypeError, "int64, expected bool"),
    (lambda: L.cond(L.zeros([2], "bool"), flag, flag), ShapeError, "expected one element"),
    (lambda: L.cond(flag(), flag), ArgumentError, "one branch returns a value"),
    (lambda: L.cond(flag(), flag, lambda: [flag(), flag()]), ArgumentError, "structures differ"),
    (lambda: in_block(L.While(flag()).block(), flag), ArgumentError, "never writes the condition"),
    (lambda: in_block(L.Switch().case(flag()), flag), ArgumentError, "inside `with Switch"),
    (lambda: L.relu(L.create_array("float32")), ArgumentTypeError, "use array_read"),
    (lambda: L.array_read(flag(), number(0)), ArgumentTypeError, "expected a tensor array"),
    (lambda: L.array_write(flag(), 0), ArgumentTypeError, "i must be a Variable"),
    (lambda: L.StaticRNN().step_input(flag()), ArgumentError, "inside its `with` block"),
    (lambda: in_block(L.DynamicRNN().block(), flag), ArgumentError, "needs a step_input"),
    (lambda: L.piecewise_decay([1, 2], [0.1, 0.2]), ArgumentError, "need 3 values"),
]


@pytest.mark.parametrize(("build", "kind", "message"), MISTAKES, ids=[x[2] for x in MISTAKES])
def test_a_mistake_in_building_is_named(session, build, kind, message):
    with pytest.raises(kind, match=message):
        build()
    assert fluid.default_main_program().current_block_idx == 0


def test_a_mistake_in_running_is_named(session):
    x, y = (fluid.data(name, [-1, 3], lod_level=1) for name in "xy")
    rnn = L.DynamicRNN()
    with rnn.block():
        rnn.output(rnn.step_input(x) + rnn.step_input(y))
    feed = {"x": sequences(session, [2, 1]), "y": sequences(session, [1, 2])}
    with pytest.raises(ShapeError, match=r"expected sequences that start at \[0, 2, 3\]"):
        session.run(feed, [rnn()], return_numpy=False)
    with pytest.raises(ArgumentError, match="feed a LoDTensor"):
        session.run({**feed, "x": session.floats(3, 3)}, [rnn()])
    with pytest.raises(OutOfRangeError, match="I is 1"):
        session.run(feed, [L.array_read(L.array_write(x, number(0)), number(1))])


def test_blocks_need_static_mode(place):
    with pytest.raises(ModeError, match="While builds a static graph"):
        L.While(flag())


def test_branches_may_only_write(session):
    x, out = fluid.data("x", [1]), L.zeros([1], "float32")

    def write():
        L.assign(x * 2, out)

    assert L.cond(x > 0, write) is None
    found = [session.run({"x": np.array([n], "float32")}, [out])[0].item() for n in (1, -1, 3, -3)]
    assert found == [2, 0, 6, 0]
