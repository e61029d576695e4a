"""Executor, scopes and the loaders of `fluid.io`."""

from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import ArgumentError, DTypeError, WeightsError
from gpugraph.fluid import io
from gpugraph.fluid.executor import Executor, LoDTensor, Scope, global_scope, scope_guard
from gpugraph.formats.paddle.programs import load_program
from tests.support import Net

GOLDEN = Path(__file__).parents[1] / "golden"
SEPARATE, COMBINED = "inference/v18_per_var", "inference/v18_combined"


@pytest.fixture(autouse=True)
def scope():
    with scope_guard(Scope()):
        yield global_scope()


@pytest.fixture
def executor():
    return Executor(fluid.CPUPlace())


def arrays(name, kind):
    return dict(np.load(GOLDEN / f"{name}.{kind}.npz"))


def check(executor, program, name, **options):
    outputs = executor.run(program, arrays(name, "feeds"), program.fetch_names, **options)
    for out, want in zip(outputs, arrays(name, "expected").values(), strict=True):
        np.testing.assert_allclose(np.array(out), want, rtol=1e-4, atol=1e-5)


def held(name):
    return np.array(global_scope().find_var(name).get_tensor())


def test_load_inference_model_binds_the_weights(place):
    executor, name = Executor(place), "inference/v18_two_inputs"
    program, feeds, fetches = io.load_inference_model(GOLDEN / name, executor, "model", "params")
    assert (feeds, [var.name for var in fetches]) == (["words", "dense"], program.fetch_names)
    stored = {v.name for v in program.list_vars() if isinstance(v, fluid.framework.Parameter)}
    assert stored == arrays(name, "values").keys()
    for variable, values in arrays(name, "values").items():
        np.testing.assert_array_equal(held(variable), values)
    check(executor, program, name)
    check(executor, program, name, return_numpy=False)


def test_a_bound_program_follows_its_scope(place, tmp_path):
    executor, feeds = Executor(place), arrays(SEPARATE, "feeds")
    program, _, (_, logits) = io.load_inference_model(GOLDEN / SEPARATE, executor)
    (before,) = executor.run(program, feeds, [logits])
    shifted = held("fc_0.b_0") + 1
    global_scope().find_var("fc_0.b_0").get_tensor().set(shifted, place)
    shifted[:] = 0  # the scope has its own copy
    program.save(tmp_path)
    np.testing.assert_allclose(executor.run(program, feeds, logits)[0], before + 1, atol=1e-5)
    for run in (program, gg.fuse_bn(program)[0], load_program(tmp_path)):
        np.testing.assert_allclose(run(feeds["image"])[1].numpy(), before + 1, atol=1e-4)


def test_scopes_keep_models_with_the_same_names_apart(executor, scope):
    owner, other = load_program(GOLDEN / COMBINED), Scope()
    first = io.load_inference_model(GOLDEN / SEPARATE, executor)[0]
    with scope_guard(other):
        second = io.load_inference_model(GOLDEN / COMBINED, executor)[0]
    check(executor, first, SEPARATE)
    check(executor, first, SEPARATE, scope=scope.new_scope())
    check(executor, second, COMBINED, scope=other)
    check(executor, owner, COMBINED)
    with pytest.raises(WeightsError, match="the scope has no value for"):
        check(executor, first, SEPARATE, scope=Scope())


def test_scope_guard_ends_after_an_exception(scope):
    with pytest.raises(KeyError), scope_guard(Scope()):
        raise KeyError
    assert global_scope() is scope


def test_feeds_and_fetches_are_checked(executor):
    program, image = load_program(GOLDEN / SEPARATE), arrays(SEPARATE, "feeds")["image"]
    fetches, tensor = program.fetch_names, LoDTensor()
    tensor.set(image, executor.place)
    np.testing.assert_array_equal(executor.run(program, {"image": tensor}, ["image"])[0], image)
    assert executor.run(fluid.default_startup_program()) == []
    with pytest.raises(ArgumentError, match=r"feed lacks \['image'\]"):
        executor.run(program, {}, fetches)
    with pytest.raises(ArgumentError, match=r"no input \['img'\]"):
        executor.run(program, {"img": image}, fetches)
    with pytest.raises(ArgumentError, match="no variable 'loss'"):
        executor.run(program, {"image": image}, ["loss"])
    with pytest.raises(DTypeError, match="float64"):
        executor.run(program, {"image": image.astype(float)}, fetches)


@pytest.mark.parametrize("bound", [True, False])
def test_each_loader_replaces_the_weights(executor, bound):
    path = GOLDEN / SEPARATE
    program = io.load_inference_model(path, executor)[0] if bound else load_program(path)
    stored = program.all_parameters()
    io.load_persistables(executor, GOLDEN / COMBINED, program, filename="__params__")
    check(executor, program, COMBINED)
    io.load_vars(executor, path, program, vars=stored)
    check(executor, program, SEPARATE)
    io.set_program_state(program, io.load_program_state(GOLDEN / COMBINED / "__params__", stored))
    check(executor, program, COMBINED)
    io.load(program, path, executor)
    check(executor, program, SEPARATE)
    io.load_vars(
        executor, GOLDEN / COMBINED, program, None, lambda v: v.name == "fc_0.w_0", "__params__"
    )
    np.testing.assert_array_equal(held("fc_0.w_0"), arrays(COMBINED, "values")["fc_0.w_0"])
    np.testing.assert_array_equal(held("fc_0.b_0"), arrays(SEPARATE, "values")["fc_0.b_0"])


def test_the_state_of_fluid_save(executor):
    name = "checkpoints/v18_static"
    state, program = io.load_program_state(GOLDEN / name), load_program(GOLDEN / name)
    for variable, values in arrays(name, "values").items():
        np.testing.assert_array_equal(state[variable], values, strict=True)
    with pytest.warns(UserWarning, match="the program has no variable for"):
        io.set_program_state(program, {key: 0 * values for key, values in state.items()})
    assert not held("fc_0.w_0").any()
    with pytest.raises(WeightsError, match="nothing was set"):
        io.set_program_state(program, {"fc.weight": state["fc_0.w_0"]})
    io.load(program, GOLDEN / f"{name}.pdparams")
    np.testing.assert_array_equal(held("fc_0.w_0"), state["fc_0.w_0"])


def test_the_state_of_a_checkpoint_of_paddle_1_6():
    prefix = GOLDEN / "checkpoints" / "v16_binary"
    parameters, optimizer = (gg.read_weights(f"{prefix}.{end}") for end in ("pdparams", "pdopt"))
    assert io.load_program_state(prefix).keys() == parameters.keys() | optimizer.keys()


def test_a_failed_load_lists_every_mismatch_and_sets_nothing(executor):
    program = io.load_inference_model(GOLDEN / SEPARATE, executor)[0]
    state = arrays(COMBINED, "values")
    state["conv1_weights"] = state["conv1_weights"].astype(float)
    state["fc_0.b_0"] = np.zeros(99, "float32")
    with pytest.raises(WeightsError) as caught:
        io.set_program_state(program, state)
    assert "conv1_weights is float64" in str(caught.value)
    assert "fc_0.b_0 has shape [99]" in str(caught.value)
    with pytest.raises(WeightsError, match="conv1_weights is missing"):
        io.load_persistables(executor, GOLDEN / "inference/v18_traced", program)
    check(executor, program, SEPARATE)


@pytest.mark.parametrize(
    ("scores", "lod"),
    [
        ([[0, 0], [0.9, 0.8], [0.7, 0]], [[0, 0, 2, 3]]),
        ([[0.9, 0], [0, 0], [0, 0]], [[0, 1, 1, 1]]),
        ([[0, 0], [0, 0], [0, 0]], [[0, 1]]),
    ],
)
def test_fetched_detections_say_which_image_they_belong_to(place, scores, lod):
    """The offsets are those of Paddle 1.8.5."""

    def detect(net, boxes, scores):
        rows = fluid.layers.multiclass_nms(boxes, scores, 0.5, 9, 9, background_label=-1)
        return fluid.layers.scale(rows)

    feed = {
        "boxes": np.tile(np.float32([[0, 0, 1, 1], [2, 2, 3, 3]]), (3, 1, 1)),
        "scores": np.float32(scores)[:, None],
    }
    _, program = gg.trace(Net(detect), [*map(gg.to_variable, feed.values())], list(feed), ["rows"])
    (rows,) = fluid.Executor(place).run(program, feed, ["rows"], return_numpy=False)
    assert rows.lod() == lod
    assert sum(rows.recursive_sequence_lengths()[0]) == len(np.array(rows))
