"""What gpugraph adds to the saving and loading of static programs, and what it refuses."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid, pretrained
from gpugraph.errors import (
    ArgumentError,
    DTypeError,
    ShapeError,
    UnsupportedOperatorError,
    WeightsError,
)
from gpugraph.fluid import io
from gpugraph.fluid import layers as L
from tests.support import assert_close, normal

GOLDEN = Path(__file__).parents[1] / "golden"
IMAGES = normal(2, 2, 5, 5)


def network():
    x = fluid.data("x", [None, 2, 5, 5])
    return L.fc(L.batch_norm(L.conv2d(x, 3, 3, bias_attr=False), act="relu"), 2)


def saved(session, folder, feeds, targets):
    io.save_inference_model(folder, feeds, targets, session.executor)
    return io.load_inference_model(folder, session.executor)


def test_a_cut_program_is_taken_for_a_traced_one(session, tmp_path):
    out, main = network(), fluid.default_main_program()
    fluid.optimizer.SGD(0.1).minimize(L.mean(out))
    session.start()
    for _ in range(4):
        session.run({"x": IMAGES})
    with pytest.raises(ArgumentError, match="cut it to them"):
        gg.compile(main)
    cut = main.clone(for_test=True)._prune(out)
    (expected,) = session.run({"x": IMAGES}, [out], cut)
    cut.save(tmp_path / "model")
    folded, report = gg.fuse_bn(cut)
    runs = [gg.compile(cut), folded, gg.load_program(tmp_path / "model")]
    assert_close(cut(IMAGES), expected)
    assert len(report.folded) == 1
    session.run({"x": IMAGES})  # their weights are their own
    for run in runs:
        assert_close(run(IMAGES), expected)
    assert "conv2d" in str(gg.summary(cut, IMAGES, show=False))


def test_a_loaded_program_exports_to_onnx(session, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    name = GOLDEN / "inference" / "v18_per_var"
    with fluid.scope_guard(fluid.Scope()):
        program, _, _ = io.load_inference_model(name, session.executor)
    gg.export_onnx(program, tmp_path / "m.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, dict(np.load(f"{name}.feeds.npz"))
    )
    for out, expected in zip(found, np.load(f"{name}.expected.npz").values(), strict=True):
        assert_close(out, expected, 1e-4)


def test_a_loaded_program_runs_what_is_fetched_and_checks_its_feeds(session, tmp_path):
    a, b = fluid.data("a", [None, 2]), fluid.data("b", [None, 2])
    program, _, (first, second) = saved(session, tmp_path, ["a", "b"], [a * 2, a + b])
    x = normal(3, 2)
    for _ in range(3):
        assert_close(session.run({"a": x}, [first], program)[0], 2 * x)
        with pytest.raises(ArgumentError, match=r"^feed lacks \['b'\]"):
            session.run({"a": x}, [second], program)
    with pytest.raises(ArgumentError, match=r"no input \['c'\]"):
        session.run({"a": x, "c": x}, [first], program)
    with pytest.raises(DTypeError, match="float64"):
        session.run({"a": x.astype(float)}, [first], program)
    with pytest.raises(ShapeError, match="expected 2 axes"):
        session.run({"a": x[0]}, [first], program)


def test_a_loaded_program_is_extended_and_saved_again(session, tmp_path):
    out = network()
    session.start()
    program, feeds, (out,) = saved(session, tmp_path / "first", ["x"], [out])
    (before,) = session.run({"x": IMAGES}, [out], program)
    with fluid.program_guard(program), fluid.unique_name.guard():
        total = out + fluid.data("extra", [None, 2])
        again, feeds, fetches = saved(session, tmp_path / "second", [*feeds, "extra"], [total])
    assert feeds == ["x", "extra"]
    for source, fetch in ((program, [total]), (again, fetches)):
        assert_close(session.run({"x": IMAGES, "extra": before}, fetch, source)[0], 2 * before)


def test_feeds_may_be_intermediates_and_must_be_needed(session, tmp_path):
    x, y = fluid.data("x", [None, 2]), fluid.data("y", [None, 2])
    middle = x * 3
    out, values = middle + 1, normal(1, 2)
    program, feeds, fetches = saved(session, tmp_path, [middle.name], [out])
    assert_close(session.run({feeds[0]: values}, fetches, program)[0], values + 1)
    with pytest.raises(ArgumentError, match=r"do not depend on the feeds \['y'\]"):
        saved(session, tmp_path, ["x", "y"], [out])
    with pytest.warns(UserWarning, match=r"also depend on \['y'\]"):
        assert saved(session, tmp_path, ["x"], [out + y])[1] == ["x", "y"]


@pytest.mark.parametrize(
    "values",
    [np.array([1 / 3, 1e300]), np.array([0.5, 2]), np.array([True, False]), np.int64([2**40, 1])],
)
def test_constants_keep_every_digit(session, tmp_path, values):
    program, _, fetches = saved(session, tmp_path, [], [gg.static.builder.constant(values)])
    np.testing.assert_array_equal(session.run({}, fetches, program)[0], values, strict=True)


def test_the_last_write_keeps_the_name(session):
    x = fluid.data("x", [2])
    y = x * 2
    first = y + 0.5
    L.assign(y * 5, y)
    L.assign(x + y, x)
    frozen = fluid.default_main_program()._prune([first, y])._frozen()
    assert frozen.fetch_names == [first.name, y.name]
    assert [out.numpy().tolist() for out in frozen(np.float32([1, 2]))] == [[2.5, 4.5], [10, 20]]


def test_a_persistable_result_is_no_weight(session, tmp_path):
    out = fluid.data("x", [1]) * 2
    out.persistable = True
    program, _, fetches = saved(session, tmp_path, ["x"], [out + 1])
    assert session.run({"x": np.float32([3])}, fetches, program)[0] == 7
    assert [path.name for path in tmp_path.iterdir()] == ["__model__"]


def test_the_load_layer_reads_on_each_run(session, tmp_path):
    weight = L.create_parameter([2], "float32", name="w")
    with fluid.program_guard(reading := fluid.Program()):
        L.load(out := L.create_tensor("float16"), str(tmp_path / weight.name), load_as_fp16=True)
    for step in range(4):
        fluid.global_scope().var(weight.name).get_tensor().set(normal(2, seed=step), session.place)
        io.save_params(session.executor, tmp_path)
        (found,) = session.run({}, [out], reading)
        np.testing.assert_array_equal(found, normal(2, seed=step).astype("float16"), strict=True)


def test_what_a_model_cannot_hold_is_named(session, tmp_path):
    x = fluid.data("x", [1])
    total = L.create_global_var([1], 0, "float32", persistable=True, name="total")
    L.assign(total + x, total)
    L.load(read := L.create_tensor("float32"), "nowhere")
    with pytest.raises(UnsupportedOperatorError, match="changes total from run to run"):
        saved(session, tmp_path, ["x"], [total])
    with pytest.raises(UnsupportedOperatorError, match="cannot hold the operator load"):
        saved(session, tmp_path, [], [read])
    assert not list(tmp_path.iterdir())


def test_saving_needs_values_and_a_failed_load_sets_nothing(session, tmp_path):
    network()
    with pytest.raises(WeightsError, match="run the startup program first"):
        io.save_params(session.executor, tmp_path)
    session.start()
    session.tensor("fc_0.b_0").set(np.zeros(3, "float32"), session.place)
    io.save_params(session.executor, tmp_path)
    (tmp_path / "batch_norm_0.w_1").unlink()
    session.tensor("fc_0.w_0").set(np.zeros((27, 2), "float32"), session.place)
    with pytest.raises(WeightsError, match=r"(?s)batch_norm_0.w_1 is missing.*fc_0.b_0 has shape"):
        io.load_params(session.executor, tmp_path)
    assert not session.value("fc_0.w_0").any()
    with pytest.warns(UserWarning, match="no variable was chosen"):
        io.load_vars(session.executor, tmp_path, predicate=lambda var: False)


def test_a_training_program_is_written_for_its_forward_pass(session, tmp_path):
    out, main = network(), fluid.default_main_program()
    fluid.optimizer.Adam(L.piecewise_decay([2], [0.1, 0.01])).minimize(loss := L.mean(out))
    session.start()
    (expected,) = session.run({"x": IMAGES}, [loss], main.clone(for_test=True))
    fluid.save(main, tmp_path / "m")
    assert_close(gg.load_program(tmp_path / "m")(IMAGES), expected)
    with pytest.raises(UnsupportedOperatorError, match="backward pass"):
        fluid.Program.parse_from_string((tmp_path / "m.pdmodel").read_bytes())


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_program_trains_alike(session, copied):
    loss, main = L.mean(L.square(network())), fluid.default_main_program()
    decay = fluid.regularizer.L2Decay(0.1)
    fluid.optimizer.Momentum(0.1, 0.9, regularization=decay).minimize(loss)
    losses = []
    for make in (lambda: main, lambda: copied(main)):
        program = make()
        session.start()
        losses.append([session.run({"x": IMAGES}, [loss.name], program)[0] for _ in range(4)])
    assert_close(*map(np.array, losses))
    assert str(main) == main.to_string(True)
    assert "persist param fc_0.w_0" in str(main)
    assert "= mul(" in str(main.global_block())


def test_names_with_folders_keep_them(session, tmp_path):
    L.create_parameter([2], "float32", attr="net/conv/weights")
    session.start()
    io.save_params(session.executor, tmp_path)
    assert list(io.load_program_state(tmp_path)) == ["net/conv/weights"]
    session.tensor("net/conv/weights")._clear()
    io.load_params(session.executor, tmp_path)
    assert session.value("net/conv/weights").shape == (2,)


def test_a_loaded_program_has_gradients_for_its_inputs(session, tmp_path):
    program, _, (out,) = saved(session, tmp_path, ["x"], [L.square(fluid.data("x", [None, 2]))])
    with fluid.program_guard(program):
        grads = fluid.gradients(out, program.global_block().var("x"))
    for seed in range(4):
        x = normal(3, 2, seed=seed)
        assert_close(session.run({"x": x}, grads, program)[0], 2 * x)


def test_tensors_share_values_and_lod(session):
    source = fluid.create_lod_tensor(normal(3, 2), [[1, 2]], session.place)
    target = fluid.global_scope().var("w").get_tensor()._share_data_with(source)
    source._clear()
    assert (target.lod(), source._is_initialized()) == ([[0, 1, 3]], False)
    np.testing.assert_array_equal(np.array(target._copy(fluid.CPUPlace())), normal(3, 2))


def test_a_tensor_says_where_it_is(session):
    held = fluid.create_lod_tensor(normal(3, 2), [[3]], session.place)._place()
    (blank := fluid.core.Place()).set_place(held)
    for place in (held, blank):
        assert place.is_cpu_place() != place.is_gpu_place()
        assert not place.is_cuda_pinned_place()
        found = fluid.CPUPlace() if place.is_cpu_place() else fluid.CUDAPlace(place.gpu_device_id())
        assert found is session.place


def backbone(norm):
    y = L.conv2d(fluid.data("x", [None, 2, 5, 5]), 3, 3, param_attr="conv_weights", bias_attr=False)
    if norm == "batch_norm":
        statistics = {"moving_mean_name": "bn_mean", "moving_variance_name": "bn_variance"}
        return L.batch_norm(y, param_attr="bn_scale", bias_attr="bn_offset", **statistics)
    scale, offset = (L.create_parameter([3], "float32", attr=n) for n in ("bn_scale", "bn_offset"))
    return L.affine_channel(y, scale, offset)


@pytest.mark.parametrize("norm", ["batch_norm", "affine_channel"])
def test_pretrained_weights_are_fused_and_fine_tuned(session, tmp_path, norm):
    with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.scope_guard(fluid.Scope()):
        features = backbone("batch_norm")
        session.start()
        for _ in range(5):
            session.run({"x": 3 * IMAGES + 1})
        test = fluid.default_main_program().clone(for_test=True)
        (expected,) = session.run({"x": IMAGES}, [features], test)
        io.save_params(session.executor, tmp_path / "weights")
    features, main = backbone(norm), fluid.default_main_program()
    loss = L.mean(L.square(L.fc(features, 2, name="head")))
    test = main.clone(for_test=True)
    fluid.optimizer.Momentum(0.01, 0.9, regularization=fluid.regularizer.L2Decay(0.1)).minimize(
        loss
    )
    session.start()
    load = pretrained.load_pretrain_weights
    report = load(session.executor, main, tmp_path / "weights", fuse_bn=True)
    assert report.fused == ["bn_scale"] * (norm == "affine_channel")
    assert set(report.skipped) == {"head.w_0", "head.b_0"}
    assert_close(session.run({"x": IMAGES}, [features], test)[0], expected)

    def losses():
        return np.ravel([session.run({"x": IMAGES}, [loss])[0] for _ in range(4)])

    assert (np.diff(losses()) < 0).all()
    fluid.save(main, tmp_path / "saved" / "model")
    following = losses()
    load(session.executor, main, tmp_path / "saved", resume=True)
    assert_close(losses(), following)
    with pytest.raises(WeightsError, match="lacks the optimizer's"):
        load(session.executor, main, tmp_path / "weights", resume=True)
