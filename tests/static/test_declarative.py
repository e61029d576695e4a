"""Converted dygraph code computes what Python does when it runs that code in a guard."""

import importlib
import inspect
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import ModeError, TraceWarning, UnsupportedError
from gpugraph.fluid import dygraph, layers
from gpugraph.fluid.dygraph import ProgramTranslator, declarative, jit, to_variable
from gpugraph.graph.nesting import leaves
from gpugraph.static.variable import Variable
from tests.static import declarative_models as models
from tests.support import assert_close

_RANDOM = np.random.RandomState(0)
INPUTS = [
    ((_RANDOM.uniform(-0.3, 0.3, (batch, 3)) + mean).astype("float32"), np.array([n], "int64"))
    for mean in (0.3, 0.9, -0.6)
    for batch, n in ((2, 1), (2, 0), (2, 2), (2, 3), (4, 5), (1, 3))
]
MODELS = {x.__name__: declarative(x) for x in models.FUNCTIONS} | {"network": None}
X, N = INPUTS[0]
translator = ProgramTranslator()
pytestmark = pytest.mark.filterwarnings("error::gpugraph.errors.TraceWarning")


@pytest.fixture(autouse=True)
def _forgetting():
    yield
    ProgramTranslator.reset()


def in_python(model):
    """The outputs for each input. The last call is the one that gets saved."""
    found = [leaves(model(*inputs)) for inputs in reversed(INPUTS)][::-1]
    return [[np.array(x, ndmin=1) for x in outputs] for outputs in found]


def made(name):
    if model := MODELS[name]:
        return model
    model = models.Network()
    model(*INPUTS[3])  # moves the statistics
    model.eval()
    return model


def assert_all_close(actual, expected):
    for a, b in zip(leaves(actual), leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert_close(a, b)


def loaded_results(session, folder):
    program, feeds, fetches = fluid.io.load_inference_model(folder, session.executor)
    return [session.run(dict(zip(feeds, x, strict=True)), fetches, program) for x in INPUTS]


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_takes_each_branch_and_any_number_of_turns(session, name, tmp_path):
    with dygraph.guard(session.place):
        expected = in_python(made(name))
    translator.save_inference_model(tmp_path)
    assert_all_close(loaded_results(session, tmp_path), expected)


@pytest.mark.skipif("PADDLE_PYTHON" not in os.environ, reason="needs Paddle 1.8.5")
def test_paddle_runs_the_saved_models(tmp_path):
    expected = {}
    with dygraph.guard(fluid.CPUPlace()):
        for name in MODELS:
            expected[name] = in_python(made(name))
            translator.save_inference_model(tmp_path / name)
    np.savez(tmp_path / "inputs.npz", *leaves(INPUTS))
    command = os.environ["PADDLE_PYTHON"], Path(__file__).with_name("run_in_paddle.py"), tmp_path
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for name, outputs in expected.items():
        assert_all_close(list(np.load(tmp_path / f"{name}.npz").values()), outputs)


@pytest.mark.parametrize("name", MODELS)
def test_outside_a_guard_it_builds_into_the_current_program(session, name):
    with dygraph.guard(session.place):
        expected = in_python(model := made(name))
    outputs = leaves(model(fluid.data("x", [None, 3]), fluid.data("n", [1], "int64")))
    assert all(type(x) is Variable for x in outputs)
    session.executor.run(fluid.default_startup_program())
    assert_all_close([session.run({"x": x, "n": n}, outputs) for x, n in INPUTS], expected)


def test_a_converted_loop_trains_as_in_dygraph_mode(session):
    x, n = INPUTS[3]
    with dygraph.guard(session.place):
        layers.mean((model := made("network"))(x, n)).backward()
        expected = model.gain.gradient()
    loss = layers.mean(model(fluid.data("x", [None, 3]), fluid.data("n", [1], "int64")))
    fluid.backward.append_backward(loss)
    session.executor.run(fluid.default_startup_program())
    for _ in range(3):
        assert_close(session.run({"x": x, "n": n}, [model.gain.name + "@GRAD"])[0], expected)


def test_get_program_has_the_parameters_and_leaves_the_layer_alone(session):
    with dygraph.guard(session.place):
        expected = in_python(model := made("network"))
        last = model.cell[0].last
        main, startup, inputs, outputs = translator.get_program(model, X, to_variable(N))
    assert model.cell[0].last is last
    assert [x.shape for x in inputs] == [(2, 3), (1,)]
    assert {x.name for x in main.all_parameters()} == {x.name for x in model.parameters()}
    assert {"while", "conditional_block"} <= {op.type for op in main.global_block().ops}
    session.executor.run(startup)
    for (x, n), wanted in zip(INPUTS[:4], expected, strict=False):
        assert_all_close(session.run({"feed_0": x, "feed_1": n}, outputs, main), wanted)


def test_saving_takes_the_present_parameters_in_test_mode(session, tmp_path):
    with dygraph.guard(session.place):
        (model := models.Network())(X, N)
        model.gain.set_value(models.OFFSET / 4)
        translator.save_inference_model(tmp_path)
        model.eval()
        expected = in_python(model)
    assert_all_close(loaded_results(session, tmp_path), expected)


def test_feed_and_fetch_pick_by_position(session, tmp_path):
    translator.get_output(models.branches, X, N)
    translator.save_inference_model(tmp_path, feed=[1, 0], fetch=[1])
    program, feeds, fetches = fluid.io.load_inference_model(tmp_path, session.executor)
    assert feeds == ["feed_1", "feed_0"]
    assert_all_close(session.run({"feed_0": X, "feed_1": N}, fetches, program), [X * 3])


@pytest.mark.filterwarnings("ignore:set_dict did not use")  # a constant, which is no parameter
def test_jit_save_converts_a_declarative_layer(place, tmp_path):
    with dygraph.guard(place):
        expected = in_python(model := made("network"))
        jit.save(model, tmp_path, [X, N])
        assert_all_close(in_python(jit.load(tmp_path)), expected)
        (other := made("network")).set_dict(gg.load_dygraph(str(tmp_path))[0])
        assert_all_close(in_python(other), expected)


def test_plain_conditions_stay_python(session):
    def plain(x, mode):
        for i in range(3):
            if mode == "skip" and i:
                continue
            x = x + 1
        return x if x.shape[1] == 3 else None

    main, *_ = translator.get_program(plain, X, "skip")
    assert [op.type for block in main.blocks for op in block.ops] == ["scale"]


def test_a_range_that_a_tensor_ends_becomes_a_loop():
    main, *_ = translator.get_program(models.python_loops, X, N)
    assert [op.type for op in main.global_block().ops].count("while") == 1


def test_get_func_get_code_and_enable(session):
    assert "_gg.while_(" in translator.get_code(declarative(models.counting))
    x, n = fluid.data("x", [None, 3]), fluid.data("n", [1], "int64")
    translator.get_func(models.counting)(x, n)
    assert "while" in [op.type for op in fluid.default_main_program().global_block().ops]
    ProgramTranslator.get_instance().enable(False)
    assert translator.get_func(models.counting) is models.counting
    translator.get_output(models.counting, X, N)
    with pytest.raises(ModeError, match="nothing to save"):
        translator.save_inference_model("unused")


def test_a_batch_size_that_python_needs_is_fixed_with_a_warning(session, tmp_path):
    def padded(x):
        return x + to_variable(np.ones(x.shape, "float32"))

    translator.get_output(padded, X)
    with pytest.warns(TraceWarning, match="only the batch size of the example"):
        translator.save_inference_model(tmp_path)
    assert_close(gg.load_program(tmp_path)(X).numpy(), X + 1)


def test_state_that_is_carried_between_calls_gets_a_warning(place):
    class Running(dygraph.Layer):
        def forward(self, x):
            self.total = self.total + x
            return self.total

    with dygraph.guard(place):
        (model := Running()).total = to_variable(X)
    with pytest.warns(TraceWarning, match="Running.total"):
        translator.get_program(model, X)


def a_string(x):
    mode = "up" if x.shape[1] == 3 else None
    if layers.mean(x) > 0:
        mode = "down"
    return x if mode == "up" else -x  # here


def none_at_first(x):
    last = None
    while layers.mean(x) < 5:
        x = x + (1 if last is None else last)  # here
        last = x
    return x


def no_result(x):
    if layers.mean(x) > 0:  # here
        return x


def other_type(x):
    return x if layers.mean(x) > 0 else x.astype("int64")  # here


def in_a_generator(x):
    def signs():
        yield 1 if layers.mean(x) > 0 else -1  # here

    return x * sum(signs())


def in_a_builtin(x):
    return x if any([layers.mean(x) > 0]) else -x  # here


def in_a_filter(x):
    return [y for y in (x, -x) if layers.mean(y) > 0]  # here


def in_numpy(x):
    try:
        return x * np.linalg.norm(x.numpy())  # here
    except Exception:
        return x


def a_raise(x):
    try:
        if layers.mean(x) > 0:
            raise KeyError("positive")  # here
    except KeyError:
        return -x
    return x


def a_set(x):
    seen = set()
    if layers.mean(x) > 0:  # here
        seen.add(1)
    return x * len(seen)


def a_list_of_strings(x):
    notes = []
    if layers.mean(x) > 0:
        notes.append("positive")
    return x * len(notes)  # here


def a_sorted_list(x):
    found = []
    while layers.mean(x) < 5:
        found.append(x := x + 1)
    return sorted(found)  # here


def a_class_attribute(x):
    if layers.mean(x) > 0:
        models.Gate.factor = 2  # here
    return x


def a_key(x):
    found = {}
    if layers.mean(x) > 0:  # here
        found["y"] = -x
    return found.get("y", x)


def an_attribute(x):
    found = SimpleNamespace()
    if layers.mean(x) > 0:
        found.y = -x
    return getattr(found, "y", x)  # here


def an_iterator(x):
    factors = iter([2, 3])
    if layers.mean(x) > 0:
        x = x * next(factors)  # here
    return x


def an_empty_list(x):
    found = []
    if layers.mean(x) > 0:
        found.append(x)
    return x if found == [] else -x  # here


def many_elements(x):
    return x if x > 0 else -x  # here


REFUSED = {
    a_string: "`mode` is either 'down' or 'up'",
    none_at_first: "`last` is either None or a tensor",
    no_result: "result is either a tensor of float32 .* or None",
    other_type: "float32 .* or a tensor of int64",
    in_a_generator: "truth of a tensor",
    in_a_builtin: "truth of a tensor",
    in_a_filter: "truth of a tensor",
    in_numpy: "has no value",
    a_raise: "KeyError.* is raised in a branch",
    a_set: "what a set holds",
    a_list_of_strings: "what a list holds",
    a_sorted_list: "length of this list depends on a tensor",
    a_class_attribute: "type cannot be changed",
    a_key: "has the key 'y' or not",
    an_attribute: "whether the attribute y is set",
    an_iterator: "iterator cannot be advanced",
    an_empty_list: "length of this list depends on a tensor",
    many_elements: "one element",
}


@pytest.mark.parametrize("function", REFUSED, ids=lambda x: x.__name__)
def test_what_cannot_be_converted_raises_at_its_line(function):
    lines, first = inspect.getsourcelines(function)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    with pytest.raises(gg.errors.Error, match=f"test_declarative.py:{line}: .*{REFUSED[function]}"):
        translator.get_program(function, X)


def test_a_list_that_may_have_two_names_cannot_be_changed():
    def chosen(x, changes):
        first = [x]
        either = first if layers.mean(x) > 0 else [-x]
        if changes:
            either.append(x)
        return layers.concat(first + either)

    translator.get_program(chosen, X, False)
    with pytest.raises(UnsupportedError, match=r"which list is meant at .*test_declarative.py"):
        translator.get_program(chosen, X, True)


def test_a_file_that_was_edited_since_its_import_is_refused(tmp_path, monkeypatch):
    source = "def sign(x):\n    return x if x[0, 0] > 0 else -x\n"
    (file := tmp_path / "edited_later.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    sign = importlib.import_module("edited_later").sign
    file.write_text(source.replace(">", "<="))
    with pytest.raises(UnsupportedError, match="as it was at import"):
        translator.get_program(sign, X)


def test_parameters_that_each_call_makes_are_not_saved(session, tmp_path):
    translator.get_program(lambda x: layers.fc(x, 2), X)
    with pytest.raises(UnsupportedError, match="anew at each call"):
        translator.save_inference_model(tmp_path)


def test_a_static_model_runner_trains_as_the_static_program_does(session, tmp_path):
    y = layers.fc(layers.batch_norm(layers.fc(fluid.data("x", [None, 3]), 4)), 2, act="tanh")
    test = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.SGD(0.5).minimize(layers.mean(y * y))
    session.start()
    fluid.io.save_inference_model(tmp_path, ["x"], [y], session.executor)
    batch = INPUTS[4][0]
    with dygraph.guard(session.place):
        runner = dygraph.StaticModelRunner(tmp_path)
        optimizer = fluid.optimizer.SGD(0.5, parameter_list=runner.parameters())
        for _ in range(3):
            (loss := layers.mean(layers.square(runner(batch)))).backward()
            optimizer.minimize(loss)
            runner.clear_gradients()
        runner.eval()
        actual = runner(X).numpy()
    for _ in range(3):
        session.run({"x": batch})
    assert "fc_0.w_0@LOADED" in runner.state_dict()
    assert_close(actual, session.run({"x": X}, [y], test)[0])
