"""Exported models pass ONNX's checker, and ONNX Runtime computes our results from them."""

import importlib.util
import runpy
import subprocess
import sys
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import gpugraph as gg
from gpugraph import cli, v2
from gpugraph.errors import (
    ArgumentError,
    ArgumentTypeError,
    ShapeError,
    TraceWarning,
    UnsupportedError,
    UnsupportedOperatorError,
)
from gpugraph.fluid import layers as L
from gpugraph.formats.onnx import model as writer
from gpugraph.formats.paddle import importers
from gpugraph.ops.nn.convolution3d import max_pool2d_with_index
from gpugraph.ops.sequence.recurrent import MODES, rnn
from gpugraph.ops.tensor.indexing import strided_slice
from tests.files import test_control_flow as control
from tests.files import test_v2_models as v2_models
from tests.files.onnx_runtime import Exported
from tests.files.saved_cases import classifier
from tests.files.test_imported_models import page, setting
from tests.support import Net, as_trained, assert_close, normal

pytestmark = pytest.mark.usefixtures("on_cpu")

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden" / "inference"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def traced(function, *arrays):
    net = function if isinstance(function, gg.Layer) else Net(lambda net, *xs: function(*xs))
    return gg.trace(net, [gg.to_variable(x) for x in arrays], [*"xyz"[: len(arrays)]])[1]


@pytest.mark.parametrize("name", sorted(p.name for p in GOLDEN.iterdir() if p.is_dir()))
def test_golden_models(path, name):
    program, arrays = gg.load_program(GOLDEN / name), np.load(GOLDEN / f"{name}.feeds.npz")
    feeds = [arrays[feed] for feed in program.feed_names]
    model = Exported(program, path)
    assert [x.name for x in model.graph.input] == program.feed_names
    assert [x.name for x in model.graph.output] == program.fetch_names
    model.compare(*feeds)
    if program.global_block().var(program.feed_names[0]).shape[0] == -1:
        model.compare(*(x[:1] for x in feeds))


@pytest.mark.parametrize("build", v2_models.NETWORKS)
def test_v2_models(path, build):
    v2.reset_parser()
    program, feeds, expected = v2_models.prepared(v2.Topology(build()).proto(), path.parent)
    model = Exported(program, path)
    v2_models.check(model(*feeds), expected)
    model.compare(*(x[:1] for x in feeds))


@pytest.mark.parametrize(
    "name",
    [
        name if name == "mobilenet_v2" else pytest.param(name, marks=pytest.mark.slow)
        for name in gg.models.__all__
    ],
)
def test_our_networks(path, name):
    gg.seed(0)
    net = getattr(gg.models, name)()
    net.eval()
    model = Exported(traced(net, normal(1, 3, 32, 32)), path, x=[-1, 3, -1, -1])
    assert {"Conv", "BatchNormalization", "GlobalAveragePool"} <= model.types
    assert "Shape" not in model.types
    model.compare(normal(2, 3, 32, 32))
    model.compare(normal(1, 3, 45, 70))


def test_the_transformer(path, monkeypatch):
    for name in ("", ".fluid", ".fluid.dygraph"):
        monkeypatch.setitem(sys.modules, f"paddle{name}", sys.modules[f"gpugraph{name}"])
    example = runpy.run_path(str(ROOT / "examples" / "transformer.py"))
    gg.seed(0)
    net = example["Transformer"](Namespace(width=16, heads=2, layers=2, dropout=0.1))
    net.eval()

    def inputs(batch, steps):
        random = np.random.default_rng(steps)
        tokens = random.integers(10, size=(batch, 6))
        return tokens, normal(batch, steps, 16), normal(batch, 1, 1, steps)

    free = {"y": [-1, -1, 16], "z": [-1, 1, 1, -1]}
    model = Exported(traced(net, *inputs(2, 5)), path, **free)
    assert {"LayerNormalization", "Softmax"} <= model.types
    model.compare(*inputs(3, 5))
    model.compare(*inputs(1, 9))

    whole = Net(lambda own, x, y, z: own.net(z, *own.net.encode(x, y)), net=net)
    source, lengths = np.arange(20).reshape(4, 5) % 10, np.array([5, 1, 3, 2])
    model = Exported(traced(whole, source[:2], lengths[:2], source[:2]), path)
    model.compare(source, lengths, source)
    model.compare(source[:1], lengths[:1], source[:1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("det", [(1, 3, 96, 128), (2, 3, 64, 32)]),
        ("rec", [(2, 3, 48, 160), (1, 3, 48, 58)]),
        ("cls", [(2, 3, 48, 192), (1, 3, 64, 100)]),
    ],
)
def test_pp_ocr(path, kind, shapes):
    (folder,) = Path(setting("GPUGRAPH_PPOCR")).rglob(f"*_{kind}_infer")
    model = Exported(gg.load_program(folder), path)
    for shape in shapes:
        model.compare(page(shape, 0), tolerance=1e-3)


@pytest.mark.parametrize(
    ("function", "type"),
    [
        (lambda x: L.pool2d(x, 3, "max", 2, 1, ceil_mode=True), "MaxPool"),
        (lambda x: L.pool2d(x, 2, "avg", 2, ceil_mode=True), "AveragePool"),
        (lambda x: L.pool2d(x, 3, "avg", 3, 1, ceil_mode=True, exclusive=False), "AveragePool"),
        (lambda x: L.pool2d(x, 3, "avg", 2, "SAME"), "AveragePool"),
        (lambda x: L.pool2d(x, [3, 1], "max", [2, 1], "SAME"), "MaxPool"),
        (lambda x: L.adaptive_pool2d(x, [3, 2], "avg"), "ReduceMean"),
        (lambda x: L.resize_nearest(x, scale=3.0, align_corners=False), "Resize"),
        (lambda x: L.resize_nearest(x, scale=1.7, align_corners=False), "Gather"),
        (lambda x: L.resize_nearest(x, [14, 21]), "Gather"),
        (lambda x: L.resize_bilinear(x, scale=1.7), "Resize"),
        (lambda x: L.resize_bilinear(x, [1, 9], align_corners=False, align_mode=0), "Resize"),
        (lambda x: L.resize_bilinear(x, L.shape(x)[2:] * 2, align_corners=False), "Resize"),
        (lambda x: L.softmax(x, axis=1), "Softmax"),
        (lambda x: L.log(L.sigmoid(x * 20)) + L.log(L.softmax(x * 50)), "Log"),
        (lambda x: L.hard_swish(x), "HardSwish"),
        (lambda x: L.lrn(x, 3), "LRN"),
        (lambda x: L.pad2d(x, [1, 2, 0, 3], "reflect"), "Pad"),
        (lambda x: x[:, ::-1, 1:-1, -1], "Slice"),
        (lambda x: L.reshape(x, [x.shape[0], 4, -1]), "Reshape"),
        (lambda x: L.pixel_shuffle(x, 2), "Transpose"),
        (lambda x: L.grid_sampler(x, L.transpose(x[:, :2], [0, 3, 2, 1])), "GridSample"),
        (lambda x: max_pool2d_with_index(x, ksize=[3, 2], strides=[2, 1], paddings=[1, 0]), "Mod"),
    ],
)
def test_images_of_any_size(path, function, type):
    model = Exported(traced(function, normal(2, 4, 8, 8)), path, x=[-1, 4, -1, -1])
    assert type in model.types
    for height, width in ((8, 8), (4, 13), (9, 6), (23, 10)):
        model.compare(normal(height % 3 + 1, 4, height, width))


def attention(x, b, c, h, w):
    pixels = L.reshape(x, [b, c, h * w])
    weights = L.softmax(L.matmul(pixels, pixels, transpose_x=True))
    return L.reshape(L.matmul(pixels, weights), [b, c, h, w])


def zeros_and_their_size(x, b, c, h, w):
    zeros = L.zeros([b, w], "float32") + 1
    return zeros * zeros.shape[1]


@pytest.mark.parametrize(
    "function",
    [
        attention,
        zeros_and_their_size,
        lambda x, b, c, h, w: x + L.resize_bilinear(L.pool2d(x, 2, "max", 2), [h, w]),
        lambda x, b, c, h, w: L.resize_nearest(x, [2 * h, w + 3]),
        lambda x, b, c, h, w: L.reshape(x, [b, 2, c // 2, h, w]),
        lambda x, b, c, h, w: L.pad2d(x, [0, -h % 4, 0, -w % 4]),
        lambda x, b, c, h, w: x[:, :, : h // 2, w - 1],
        lambda x, b, c, h, w: L.split(x, [h // 2, h - h // 2], 2)[1],
        lambda x, b, c, h, w: L.pool2d(x, [h, w], "avg"),
        lambda x, b, c, h, w: x + L.range(0, w, 1, "float32") * h,
    ],
)
@pytest.mark.filterwarnings("ignore:the batch size is baked")
def test_sizes_that_python_passed_on_follow_the_inputs(path, function):
    norm = gg.fluid.dygraph.BatchNorm(4)

    def forward(net, x):
        y = net.conv(x)  # whose size is read, though folding takes the value away
        return function(net.norm(y), *y.shape)

    net = as_trained(Net(forward, conv=gg.fluid.dygraph.Conv2D(3, 4, 1), norm=norm))
    program, report = gg.fuse_bn(traced(net, normal(2, 3, 8, 8)))
    assert not report.left
    for free, shape in (([-1, 3, -1, -1], (3, 3, 5, 11)), ([1, 3, 6, 7], (1, 3, 6, 7))):
        (out,) = Exported(program, path, x=free)(normal(*shape))
        assert_close(out, net(gg.to_variable(normal(*shape))).numpy())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[:, i] for i in range(x.shape[1])),
        lambda x: x * L.ones([x.shape[1]], "float32").numpy().sum().item(),
        lambda x: L.concat(L.split(x, x.shape[1], 1)[::-1], 1),
    ],
)
def test_a_free_length_that_python_used_is_named_and_checked(path, function):
    program = traced(function, normal(3, 4))
    Exported(program, path).compare(normal(2, 4))
    with pytest.warns(TraceWarning, match=r"free length is baked in at .*test_onnx\.py"):
        model = Exported(program, path, x=[-1, -1])
    model.compare(normal(2, 4))
    with pytest.raises(Exception, match="was exported for other sizes"):
        model(normal(2, 8))


def test_gather_tree_takes_any_batch(path):
    ids, parents = np.random.default_rng(0).integers(0, 3, (2, 5, 4, 3))
    program = traced(lambda x, y: L.gather_tree(x, y), ids[:, :2], parents[:, :2])
    (out,) = Exported(program, path, x=[5, -1, 3], y=[5, -1, 3])(ids, parents)
    rows, beams = np.indices((4, 3))
    for step in reversed(range(5)):
        np.testing.assert_array_equal(out[step], ids[step, rows, beams])
        beams = parents[step, rows, beams]


@pytest.mark.parametrize("end", [2**31 - 1, 5, 1])
def test_a_backward_slice_does_not_pass_its_end(path, end):
    def cut(x, ends):
        backward = partial(strided_slice, axes=[1], starts=[3], strides=[-1])
        return backward(x, ends=[end]), backward(x, None, None, None, ends)

    inputs = normal(2, 6), np.array([end], "int32")
    for out in Exported(traced(cut, *inputs), path)(*inputs):
        np.testing.assert_array_equal(out, inputs[0][:, 3:end:-1], strict=True)


@pytest.mark.parametrize("overwrite", [True, False])
def test_scatter_to_any_number_of_rows(path, overwrite):
    def inputs(*rows):
        return normal(5, 2), np.array(rows, "int64"), normal(len(rows), 2, seed=1)

    program = traced(lambda *xs: L.scatter(*xs, overwrite=overwrite), *inputs(0, 1))
    model = Exported(program, path, y=[-1], z=[-1, 2])
    for rows in ((3, 0, 3, 4, 3, 0), (2,), ()):
        model.compare(*inputs(*rows))


@pytest.mark.parametrize(
    "options",
    [
        {"nms_top_k": 30, "keep_top_k": 20, "normalized": False, "background_label": -1},
        {"nms_top_k": -1, "keep_top_k": -1, "nms_threshold": 0.7, "nms_eta": 0.9},
        {"nms_top_k": 400, "keep_top_k": 3, "score_threshold": 2.0},
    ],
)
def test_a_detector_with_its_suppression(path, options):
    def detect(x, sizes):
        boxes, scores = L.yolo_box(x, sizes, [40, 50, 90, 60], 3, 0.1, 16)
        scores = L.transpose(scores, [0, 2, 1])
        return L.multiclass_nms(boxes, scores, **{"score_threshold": 0.1, **options})

    def inputs(batch, side):
        return normal(batch, 16, side, side), np.array([[90, 120]] * batch, "int32")

    model = Exported(traced(detect, *inputs(3, 4)), path, x=[-1, 16, -1, -1], y=[-1, 2])
    for batch, side in ((1, 2), (4, 7)):
        model.compare(*inputs(batch, side))


@pytest.mark.parametrize("mode", ["LSTM", "GRU", "RNN_TANH", "RNN_RELU"])
def test_recurrent_layers_of_any_length(path, mode):
    gates, states = MODES[mode]
    shapes = [(gates * 3, n) for n in (4, 3, 4, 3, 6, 3, 6, 3)] + [(gates * 3,)] * 8
    weights = [gg.to_variable(normal(*shape, seed=i) / 2) for i, shape in enumerate(shapes)]

    def run(x, first, lengths):
        options = {"mode": mode, "hidden_size": 3, "num_layers": 2, "is_bidirec": True}
        return rnn(x, [first, first * 2][:states], weights, lengths, **options)

    def inputs(steps, *lengths):
        return normal(steps, len(lengths), 4), normal(4, len(lengths), 3), np.array(lengths)

    model = Exported(traced(run, *inputs(2, 1, 2)), path, x=[-1, -1, 4], y=[4, -1, 3], z=[-1])
    assert mode.split("_")[0] in model.types
    model.compare(*inputs(5, 5, 0, 2))


def test_a_branch_that_follows_the_values(path):
    ops = [control.op("mean", "x", "mean"), *control.below("mean", 20, control.VarType.FP32)]
    ops += [control.op("relu", "x", "z")]
    ops += [control.block("conditional_block", "go", control.op("exp", "x", "z"))]
    description = control.described(*ops, control.op("abs", "z"), feeds={"x": control.X})
    model = Exported(importers.build(description, {}), path)
    assert "If" in model.types
    model.compare(control.X)
    model.compare(control.X[:1] + 30)


def test_a_loop_may_give_a_placeholder_its_rank(path):
    count = [control.op("increment", "n", "n"), *control.below("n", 3)]
    body = control.op("scale", "x", "x", scale=2.0), control.op("exp", "x", "z"), *count
    ops = [control.number("n", 0), control.number("z", 0), *control.below("n", 3)]
    ops += [control.block("while", "go", *body), control.op("abs", "z")]
    program = importers.build(control.described(*ops, feeds={"x": control.X}), {})
    Exported(program, path).compare(control.X / 8)


def test_a_loop_that_follows_the_values(path):
    below = [control.op("mean", "x", "mean"), *control.below("mean", 20, control.VarType.FP32)]
    grow = control.op("concat", {"X": "x x"}, "x", axis=1)
    loop = control.block("while", "go", control.op("scale", "x", "x", scale=2.0), grow, *below)
    description = control.described(*below, loop, control.op("relu", "x"), feeds={"x": control.X})
    model = Exported(importers.build(description, {}), path)
    assert "Loop" in model.types
    for factor in (1, 10, 1000):
        model.compare(control.X * np.float32(factor))


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x / float(x.shape[0]), (3, 7), (4, 4)),
        (lambda x: x / float(x.shape[1]), (5, 4), (3, 5)),
        (lambda x: x + 1 if x.shape[0] > 2 else x - 1, (9, 2), (2, 4)),
        (lambda x: x + 1 if x.shape[0] * x.shape[1] % 5 else x - 1, (2, 2), (5, 4)),
        (lambda x: L.squeeze(x, []), (2, 2), (1, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore::gpugraph.errors.TraceWarning")
def test_what_was_assumed_about_sizes_is_checked(path, function, good, bad):
    model = Exported(traced(function, normal(3, 4)), path, x=[-1, -1])
    model.compare(normal(*good))
    with pytest.raises(Exception, match="was exported for other sizes"):
        model(normal(*bad))


def test_a_repeated_fetch_keeps_its_position(path):
    description = control.described(control.op("relu", "x", "z"), feeds={"x": control.X})
    program = importers.build(replace(description, fetches=["z", "z", "x", "z"]), {})
    model = Exported(program, path)
    assert [out.name for out in model.graph.output] == ["z", "z.again", "x", "z.again.again"]
    model.compare(control.X - 3)


def test_a_negative_index_is_an_error(path):
    model = Exported(traced(L.gather, normal(5, 2), np.array([0, 4])), path)
    with pytest.raises(Exception, match="out of data bounds"):
        model(normal(5, 2), np.array([0, -1]))


def test_all_that_cannot_be_exported_is_listed(path):
    def function(x):
        return L.unique(x)[0] * 2, L.diag(x), L.uniform_random([2], seed=3), x / float(x.shape[0])

    path.write_text("before")
    with pytest.warns(TraceWarning):
        program = traced(function, normal(3))
    with pytest.raises(
        UnsupportedOperatorError, match=r"(?s)unique: .*diag: .*free.*uniform_random"
    ):
        gg.export_onnx(program, path, input_shapes={"x": [-1]})
    with pytest.raises(UnsupportedOperatorError, match=r"test_onnx\.py.* baked other sizes"):
        gg.export_onnx(program, path, input_shapes={"x": [4]})
    assert [file.read_text() for file in path.parent.iterdir()] == ["before"]


def test_what_runs_on_the_host_is_not_told_to_fix_its_sizes(path):
    def function(boxes, scores):
        return L.locality_aware_nms(boxes, scores, 0.1, 5, 5)

    program = traced(function, normal(1, 3, 4), normal(1, 1, 3))
    with pytest.raises(UnsupportedOperatorError, match="aware_nms: it computes on the host"):
        gg.export_onnx(program, path, input_shapes={"x": [1, -1, 4], "y": [1, 1, -1]})


def test_large_weights_go_beside_the_model(path, monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_FILE", 10_000)
    first, second = gg.fluid.dygraph.Linear(40, 50), gg.fluid.dygraph.Linear(50, 30)
    net = as_trained(Net(lambda net, x: net.b(net.a(x)), a=first, b=second))
    Exported(traced(net, normal(2, 40)), path).compare(normal(3, 40))
    assert {file.name for file in path.parent.iterdir()} == {"m.onnx", "m.onnx.data"}
    assert path.stat().st_size < 2000


def test_training_mode_is_exported_with_a_warning(path):
    with pytest.warns(TraceWarning, match="dropout in training mode"):
        model = Exported(traced(lambda x: L.dropout(x, 0.25), normal(2, 100)), path)
    (out,) = model(np.ones((100, 100), "float32"))
    assert abs(out.mean() - 0.75) < 0.05


def test_bad_arguments(path, monkeypatch):
    net = classifier()
    program = traced(net, normal(2, 3, 8, 8))
    with pytest.raises(ArgumentTypeError, match=r"gpugraph\.trace"):
        gg.export_onnx(net, path)
    with pytest.raises(ArgumentError, match="no input 'image'"):
        gg.export_onnx(program, path, input_shapes={"image": [1, 3, 8, 8]})
    with pytest.raises(ShapeError, match="expected 4 lengths"):
        gg.export_onnx(program, path, input_shapes={"x": [3, 8, 8]})
    with pytest.raises(UnsupportedOperatorError, match="5 channels"):
        gg.export_onnx(program, path, input_shapes={"x": [1, 5, 8, 8]})
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match="pip install onnx"):
        gg.export_onnx(program, path)
    assert not path.exists()


def test_the_command(path, capsys):
    source = str(GOLDEN / "v18_traced")
    assert cli.main(["convert", source, str(path), "--shape", "?,3,8,8"]) == 0
    (feed,) = onnx.load(path).graph.input
    assert [d.dim_value for d in feed.type.tensor_type.shape.dim] == [0, 3, 8, 8]
    two = str(GOLDEN / "v18_two_inputs")
    assert cli.main(["convert", two, str(path), "--shape", "?,3,8,8"]) != 0
    assert "say which is meant" in capsys.readouterr().err
    assert cli.main(["convert", source, str(path.with_suffix(".npz")), "--shape", "1"]) != 0
    assert "only for ONNX" in capsys.readouterr().err


def test_nothing_of_it_is_imported_beforehand():
    code = "import sys, gpugraph.cli; sys.exit(any('onnx' in name for name in sys.modules))"
    subprocess.run([sys.executable, "-c", code], check=True)
