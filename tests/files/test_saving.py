"""What `Program.save`, `TracedLayer` and `jit.save` write loads back and computes the same."""

import errno
import shutil

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import ArgumentError, Error, ShapeError, TraceWarning, UnsupportedOperatorError
from gpugraph.fluid import layers as L
from gpugraph.fluid.dygraph import Linear, jit
from gpugraph.fluid.dygraph.checkpoint import load_dygraph
from gpugraph.formats.paddle import programs
from gpugraph.formats.paddle.programs import load_program
from gpugraph.formats.weights import streams
from tests.files.saved_cases import SAMPLES, classifier, is_refused, results, save_quietly, traced
from tests.files.stored import GOLDEN
from tests.support import Net, assert_close, normal, op_types

IMAGES = normal(4, 3, 9, 11, seed=1)
targets = pytest.mark.parametrize("target", ["new/folder", "new/m.pdmodel"])


def example():
    return gg.to_variable(normal(2, 3, 8, 8))


def assert_same(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        assert got.dtype == want.dtype
        assert_close(got.astype(float), want.astype(float))


def saved(forward, path, *shapes):
    program = gg.trace(Net(forward), [gg.to_variable(normal(*shape)) for shape in shapes])[1]
    program.save(path)
    return load_program(path)


def test_every_sample_loads_back(on_cpu, tmp_path):
    failures = {}
    for sample in SAMPLES:
        program, inputs = traced(sample), sample.arrays(batch=5)
        expected = results(program, inputs)
        for path in (tmp_path / "classic", tmp_path / "m.pdmodel"):
            if is_refused(program, path):
                with pytest.raises(UnsupportedOperatorError):
                    program.save(path)
                continue
            try:
                save_quietly(program, path)
                assert_same(results(load_program(path), inputs), expected)
            except (Error, AssertionError) as error:
                failures[sample.name, path.name] = str(error)[:300]
    assert failures == {}


def test_spelled_out_operators_follow_the_size_of_the_image(on_cpu, tmp_path):
    def forward(net, x):
        sizes = L.fill_constant_batch_size_like(x, [1, 2], "int32", 90)
        return L.space_to_depth(x, 2), *L.yolo_box(x, sizes, [10, 13, 16, 30], 1, 0.3, 32)

    program = gg.trace(Net(forward), [gg.to_variable(normal(2, 12, 4, 4))])[1]
    for path in (tmp_path / "classic", tmp_path / "m.pdmodel"):
        program.save(path)
        inputs = [normal(2, 12, 2, 8)]
        assert_same(results(load_program(path), inputs), results(program, inputs))


@targets
@pytest.mark.parametrize("first", [(2, 4), (8, 8)])
def test_an_inclusive_mean_holds_where_the_window_overhangs(on_cpu, tmp_path, target, first):
    def forward(net, x):
        return L.pool2d(x, 3, "avg", 2, exclusive=False)

    loaded = saved(forward, tmp_path / target, (2, 1, *first))
    for size in ((2, 4), (4, 2), (4, 4), (8, 7)):
        x = gg.to_variable(normal(1, 2, *size))
        assert_close(loaded(x), forward(None, x))


@targets
def test_names_and_order_are_kept(place, tmp_path, target):
    program = gg.trace(classifier(), example(), ["图像"], ["z", "a"])[1]
    for each in (program, gg.fuse_bn(program)[0]):
        each.save(str(tmp_path / target))
        loaded = load_program(tmp_path / target)
        assert (loaded.feed_names, loaded.fetch_names) == (["图像"], ["z", "a"])
        assert op_types(loaded).count("batch_norm") == op_types(each).count("batch_norm")
        assert_same(results(loaded, [IMAGES]), results(program, [IMAGES]))
    written = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert written in ({"__model__", "__params__"}, {"m.pdmodel", "m.pdiparams"})


def test_training_mode_is_saved_with_a_warning(on_cpu, tmp_path):
    net = classifier()
    net.train()
    with pytest.warns(TraceWarning, match="batch_norm and dropout in training mode"):
        gg.trace(net, example())[1].save(tmp_path)


def test_what_the_target_lacks_is_listed_and_nothing_is_written(on_cpu, tmp_path):
    net = Net(lambda net, x, y: (L.cast(x, "float32"), y[:, 2:2]))
    inputs = [gg.to_variable(np.ones((2, 3), dtype)) for dtype in ("int8", "float32")]
    with pytest.raises(UnsupportedOperatorError, match=r"(?s)cast: .*int8.*slice: .*empty"):
        gg.trace(net, inputs)[1].save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_integers_that_paddle_1_cannot_widen_are_refused(on_cpu, tmp_path, dtype):
    x = np.array([[1, -2]], dtype)
    _, program = gg.trace(Net(lambda net, x: x + x), [gg.to_variable(x)])
    with pytest.raises(UnsupportedOperatorError, match=f"elementwise_add: .*{dtype}"):
        program.save(tmp_path / "model")
    program.save(tmp_path / "m.pdmodel")
    assert_close(load_program(tmp_path / "m.pdmodel")(x), x + x)


@targets
@pytest.mark.parametrize(
    ("forward", "x", "cause"),
    [
        (lambda x: L.lrn(x, k=0.0), normal(2, 3, 2, 2), "lrn: k is 0.0"),
        (L.lrn, normal(2, 3, 2, 2).astype("float64"), "lrn: .* only for float32"),
        (lambda x: L.temporal_shift(x, 2, 0.5), normal(2, 4, 2, 2), "shift_ratio below 0.5"),
        (lambda x: x[:1], normal(2, 1, 1, 1, 1, 1, 2), "slice: .* 7 axes, .* at most 6"),
        (L.relu, normal(2, *[1] * 9), "relu: .* 10 axes, .* at most 9"),
    ],
)
def test_what_paddle_would_not_run_is_refused(on_cpu, tmp_path, target, forward, x, cause):
    _, program = gg.trace(Net(lambda net, x: forward(x)), [gg.to_variable(x)])
    with pytest.raises(UnsupportedOperatorError, match=cause):
        program.save(tmp_path / target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", ["program", "traced", "jit"])
def test_a_full_disk_leaves_the_old_model(on_cpu, tmp_path, monkeypatch, how):
    def save(net):
        layer = jit.TracedLayer.trace(net, [example()])[1]
        ways = {"program": layer.program.save, "traced": layer.save_inference_model}
        ways.get(how, lambda folder: jit.save(net, folder, [example()]))(tmp_path)

    def write_some(file, array):
        if array.ndim == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        file.write(b"new")

    net = classifier()
    save(net)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(streams, "write_tensor", write_some)
    with pytest.raises(OSError, match="No space"):
        save(net)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_baked_length_is_checked_and_the_batch_stays_free(on_cpu, tmp_path):
    loaded = saved(lambda net, x: L.reduce_sum(x, 1) / float(x.shape[1]), tmp_path, (2, 4))
    assert_close(loaded(normal(3, 4)).numpy(), normal(3, 4).mean(1))
    with pytest.raises(ShapeError):
        loaded(normal(4, 3))


def test_a_baked_length_of_an_output_is_checked(on_cpu, tmp_path):
    def forward(net, x):
        y = L.relu(x)
        return y, x * float(y.shape[1])

    loaded = saved(forward, tmp_path, (2, 4))
    assert_close(loaded(normal(3, 4))[1].numpy(), 4 * normal(3, 4))
    with pytest.raises(ShapeError):
        loaded(normal(3, 5))


@pytest.mark.filterwarnings("ignore::gpugraph.errors.TraceWarning")
def test_a_baked_batch_size_is_checked(on_cpu, tmp_path):
    loaded = saved(lambda net, x: L.reduce_sum(x, 0) / float(x.shape[0]), tmp_path, (6, 4))
    assert_close(loaded(normal(6, 4)).numpy(), normal(6, 4).mean(0))
    with pytest.raises(ShapeError):
        loaded(normal(3, 4))


def test_traced_layer_runs_and_follows_its_parameters(place):
    net = classifier()
    outputs, layer = jit.TracedLayer.trace(net, [example()])
    assert_same(layer([example()]), [out.numpy() for out in outputs])
    net.head.bias.set_value(np.arange(5, dtype="float32"))
    assert_same(layer([IMAGES]), [out.numpy() for out in net(gg.to_variable(IMAGES))])
    assert layer.program.feed_names + layer.program.fetch_names == ["feed_0", "fetch_0", "fetch_1"]


def test_traced_layer_saves_chosen_outputs_in_test_mode(place, tmp_path):
    net = classifier()
    net.train()
    layer = jit.TracedLayer.trace(net, [example()])[1]
    layer.save_inference_model(tmp_path, feed=[0], fetch=[1])
    assert {p.name for p in tmp_path.iterdir()} == {
        "__model__",
        *(p.name for p in net.parameters()),
    }
    net.eval()
    assert_close(load_program(tmp_path)(IMAGES).numpy(), net(gg.to_variable(IMAGES))[1].numpy())
    with pytest.raises(ArgumentError, match=r"leaves out \['feed_0'\]"):
        layer.save_inference_model(tmp_path, feed=[])


def test_jit_save_and_load(place, tmp_path):
    net = classifier()
    net.spare, net.alias = Linear(2, 2), net.head
    net.train()
    net.conv.eval()
    jit.save(net, tmp_path / "net", [normal(2, 3, 8, 8)])
    assert (net.training, net.norm.training, net.conv.training) == (True, True, False)
    assert programs.find(tmp_path / "net").parameters.name == "__variables__"
    state, _ = load_dygraph(tmp_path / "net")
    assert state.keys() == net.state_dict().keys()
    for key, parameter in net.state_dict().items():
        np.testing.assert_array_equal(state[key], parameter.numpy())

    net.eval()
    loaded = jit.load(tmp_path / "net")
    compiled = gg.compile(loaded)
    for bias in (net.head.bias.numpy(), np.ones(5, "float32")):
        net.head.bias.set_value(bias)
        loaded.state_dict()[net.head.bias.name].set_value(bias)
        for run in (loaded, compiled):
            assert_same(results(run, [IMAGES]), [y.numpy() for y in net(gg.to_variable(IMAGES))])
    assert not loaded(IMAGES)[0].stop_gradient


def test_the_weights_of_a_paddle_3_model_are_not_replaced(tmp_path):
    shutil.copytree(GOLDEN / "inference" / "v33_resnet", tmp_path, dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    folded = gg.fuse_bn(load_program(tmp_path))[0]
    with pytest.raises(ArgumentError, match=r"belongs to the Paddle 3 model model\.json"):
        folded.save(tmp_path / "model.pdmodel")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
