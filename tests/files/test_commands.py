"""What `inspect`, `convert`, `fuse-bn` and `infer` show, check and refuse."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid, pretrained, v2
from gpugraph.cli import _fuse_bn, _running, main
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear, Sequential
from gpugraph.formats.paddle import exporters
from gpugraph.formats.paddle.programs import load_program
from gpugraph.formats.weights import streams
from gpugraph.formats.weights.loading import read_weights, write_weights
from gpugraph.pretrained import _affine
from tests.files.commands import GOLDEN, assert_outputs, contents, fails, succeeds
from tests.support import Net, as_trained, normal, op_types

MODEL, PADDLEX = GOLDEN / "inference" / "v18_combined", GOLDEN / "paddlex"
FEEDS = f"{MODEL}.feeds.npz"
CPU = "--place", "cpu"


@pytest.fixture(params=["cpu", "cuda:0"])
def where(request):
    if request.param != "cpu":
        request.getfixturevalue("cuda")
    return "--place", request.param


@pytest.fixture
def weights(tmp_path):
    return shutil.copytree(PADDLEX / "weights", tmp_path / "weights")


def save(layer, x, path):
    gg.trace(layer, [gg.to_variable(x)], feed_names=["x"])[1].save(path)
    return path


@pytest.mark.parametrize("command", ["inspect", "convert", "fuse-bn", "infer", "demo", "doctor"])
def test_help_has_examples(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"examples:\n  gpugraph {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [
        ["--shape", "1,-1"],
        ["--shape", "x="],
        ["--tolerance", "nan"],
        ["--epsilon", "-1"],
        ["--shape", "1", "--inputs", "x"],
    ],
)
def test_wrong_usage(options):
    with pytest.raises(SystemExit, match="2"):
        main(["fuse-bn", "a", "b", *options])


def test_inspect_shows_tables():
    lines = [line.split() for line in succeeds("inspect", MODEL, "--all").splitlines()]
    assert lines[0][-1] == "1.8.5"
    assert ["image", "float32", "[-1,", "3,", "16,", "16]"] in lines
    assert ["conv1_weights", "float32", "[8,", "3,", "3,", "3]", "216"] in lines
    assert ["batch_norm", "5"] in lines
    assert lines[-1][-2:] == ["all", "supported"]


def test_inspect_is_brief_by_default(tmp_path):
    text = succeeds("inspect", MODEL)
    assert len(text.splitlines()) < 20
    assert all(part in text for part in ("image", "5 batch_norm", "--all", "all supported"))
    write_weights(tmp_path / "w.npz", {f"w{i}": np.ones(2) for i in range(25)})
    assert "w9 " in (text := succeeds("inspect", tmp_path / "w.npz"))
    assert "w10" not in text
    assert "and 15 more" in text


def test_unsupported_operators_are_listed_by_inspect_and_stop_the_others(tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "model")
    data = (model / "__model__").read_bytes()
    for old, new in ((b"\x1a\x06pool2d", b"\x1a\x06pool9d"), (b"\x1a\x04relu", b"\x1a\x04\x1b[2J")):
        data = data.replace(old, new)
    (model / "__model__").write_bytes(data)
    assert len(json.loads(succeeds("inspect", model, "--json"))["unsupported_operators"]) == 2
    for text in (
        succeeds("inspect", model),
        fails("infer", model, "--inputs", FEEDS, "--outputs", tmp_path / "out.npz", *CPU),
        fails("fuse-bn", model, tmp_path / "out", *CPU),
    ):
        assert "pool9d" in text
        assert "\\x1b[2J" in text
        assert "\x1b" not in text
    succeeds("convert", model, tmp_path / "weights.npz")
    assert sorted(os.listdir(tmp_path)) == ["model", "weights.npz"]


def test_names_are_text_and_columns_stay_aligned(tmp_path):
    names = ["[red]a[/]", "\x1b]0;title\x07", "two\nlines", "权重"]
    write_weights(tmp_path / "w.pdparams", dict.fromkeys(names, np.ones(2, "int8")))
    rows = [row for row in succeeds("inspect", tmp_path / "w.pdparams").split("\n") if "[2]" in row]
    assert [row.split()[0] for row in rows] == [
        names[0],
        r"\x1b]0;title\x07",
        r"two\nlines",
        "权重",
    ]
    assert [row.index("int8") for row in rows] == [18, 18, 18, 16]
    listed = json.loads(succeeds("inspect", tmp_path / "w.pdparams", "--json"))["tensors"]
    assert [tensor["name"] for tensor in listed] == names


def test_inspect_reads_no_tensor_data(on_cpu, tmp_path, monkeypatch):
    path = save(Linear(1024, 2048), normal(1, 1024), tmp_path / "model")
    monkeypatch.delattr(streams, "fill")
    succeeds("inspect", path)
    tracemalloc.start()
    try:
        facts = json.loads(succeeds("inspect", path, "--json"))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert facts["values"] == 1025 * 2048


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar_and_an_ascii_one_gets_escapes(tmp_path):
    reader, terminal = os.openpty()
    command = [sys.executable, "-m", "gpugraph", "convert", MODEL, tmp_path / "é.npz"]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    with open(reader, "rb", buffering=0) as screen, open(terminal, "wb") as stderr:
        assert b"\\xe9.npz" in subprocess.check_output(command, stderr=stderr, env=environment)
        os.write(terminal, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += screen.read(4096)
    assert b"Reading" in shown
    assert b"1/2" in shown


@pytest.mark.parametrize(("name", "cause"), [("m.h5", ".safetensors")])
def test_convert_refuses_other_suffixes(tmp_path, name, cause):
    assert cause in fails("convert", MODEL, tmp_path / name)
    assert not os.listdir(tmp_path)


def test_no_command_overwrites_its_source(tmp_path, weights):
    feeds = shutil.copy(FEEDS, tmp_path / "in.npz")
    saved = shutil.copytree(PADDLEX / "saved", tmp_path / "saved")
    before = contents(tmp_path)
    for arguments in (
        ["fuse-bn", saved, saved / "model.pdparams", *CPU],
        ["fuse-bn", saved / "model.pdparams", saved, *CPU],
        ["convert", feeds, feeds],
        ["infer", MODEL, "--inputs", feeds, "--outputs", feeds, *CPU],
        ["fuse-bn", weights, weights / ".." / "weights", *CPU],
    ):
        assert "overwritten" in fails(*arguments)
    assert contents(tmp_path) == before


def test_infer_and_fuse_bn_on_each_place(tmp_path, where):
    assert "5 batch norms folded, 0 left" in succeeds("fuse-bn", MODEL, tmp_path / "fused", *where)
    assert "batch_norm" not in op_types(load_program(tmp_path / "fused"))
    out = tmp_path / "new" / "out.npz"
    shown = succeeds("infer", tmp_path / "fused", "--inputs", FEEDS, "--outputs", out, *where)
    assert ("CUDAPlace(0)" in shown) == (where != CPU)
    assert_outputs(out, f"{MODEL}.expected.npz")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": normal(1, 3, 16, 16)}, "lacks the inputs ['image']; it holds ['x']"),
        ({"image": np.ones((1, 3, 16, 16))}, "float64"),
        ({"image": normal(3, 16, 16)}, "expected 4 axes"),
        ({"image": normal(1, 4, 16, 16)}, "channels"),
        ({"image": np.array([None])}, "in.npz"),
    ],
)
def test_wrong_inputs_leave_the_old_outputs(tmp_path, arrays, cause):
    np.savez(tmp_path / "in.npz", **arrays)
    (tmp_path / "out.npz").write_bytes(b"old")
    files = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
    assert cause in fails("infer", MODEL, *files, *CPU)
    assert (tmp_path / "out.npz").read_bytes() == b"old"


def test_inputs_to_compare_on(tmp_path):
    fuse = "fuse-bn", MODEL, tmp_path / "fused", *CPU
    assert "--shape or --inputs" in fails(*fuse, "--shape", "1,5,16,16")
    assert "takes ['image']" in fails(*fuse, "--shape", "x=1,3,16,16")
    two = GOLDEN / "inference" / "v18_two_inputs"
    assert "NAME=SHAPE" in fails("fuse-bn", two, tmp_path / "fused", "--shape", "1,6", *CPU)
    assert "a model states its own" in fails(*fuse, "--epsilon", "0.1")
    assert "name a folder" in fails("fuse-bn", MODEL, tmp_path / "m.npz", *CPU)
    np.savez(tmp_path / "nan.npz", image=np.full((1, 3, 16, 16), np.inf, "float32"))
    assert "NaN before folding" in fails(*fuse, "--inputs", tmp_path / "nan.npz")
    assert os.listdir(tmp_path) == ["nan.npz"]
    assert "[3, 3, 20, 24]" in succeeds(*fuse, "--shape", "image=3x3x20x24")
    assert "[2, 3, 16, 16]" in succeeds(*fuse, "--inputs", FEEDS)


def test_a_fold_that_loses_precision_is_not_written(on_cpu, tmp_path):
    # Beside such a bias float32 drops the convolution's result, and the folded model does not.
    layer = as_trained(Sequential(Conv2D(3, 4, 3), BatchNorm(4)))
    for parameter in (layer[0].bias, layer[1]._mean):
        parameter.set_value(np.full(4, 1e7, "float32"))
    model = save(layer, normal(1, 3, 8, 8), tmp_path / "model")
    old = shutil.copytree(MODEL, tmp_path / "old")
    for target in (old, tmp_path / "new"):
        assert "outputs differ after folding" in fails("fuse-bn", model, target, *CPU)
    assert contents(old) == contents(MODEL)
    assert not (tmp_path / "new").exists()
    succeeds("fuse-bn", model, tmp_path / "new", "--tolerance", "10", *CPU)


def test_the_files_are_checked_and_not_just_the_fold(tmp_path, monkeypatch):
    def doubled(b, op):
        return b.scale(op.input("X")[0], 2.0, out=op.output("Out")[0])

    monkeypatch.setitem(exporters.REWRITES, "relu", doubled)
    for target in ("new/folder", "new/m.pdmodel"):
        assert "outputs differ" in fails("fuse-bn", MODEL, tmp_path / target, *CPU)
    assert not os.listdir(tmp_path)


def test_attention_between_pixels_gets_a_smaller_image(on_cpu, tmp_path):
    def attend(net, x):
        pixels = fluid.layers.reshape(x, [0, 0, -1])
        return fluid.layers.reduce_mean(fluid.layers.matmul(pixels, pixels, transpose_x=True))

    program = gg.trace(Net(attend), gg.to_variable(normal(1, 3, 4, 4)), ["x"])[1]
    variables = program.global_block().vars
    variables["x"] = replace(variables["x"], shape=(-1, 3, -1, -1))
    program.save(tmp_path / "model")
    fuse = "fuse-bn", tmp_path / "model", tmp_path / "fused", *CPU
    assert "65536.0 GiB, which is too much" in fails(*fuse, "--shape", "1,3,2048,2048")
    assert "[1, 3, 64, 64]" in succeeds(*fuse)


def test_a_pointer_in_place_of_a_program_without_a_suffix(tmp_path):
    shutil.copy(MODEL / "__params__", tmp_path / "params")
    (tmp_path / "model").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "model is a Git LFS" in fails("infer", tmp_path, "--inputs", FEEDS, "--outputs", "o.npz")


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ([0.5, 0.0], [0.5, 0.25], 0.25),
        ([8.0, -np.inf], [6.0, -np.inf], 0.25),
        ([1.0], [np.nan], np.inf),
        ([np.inf], [1.0], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
        ([10**6], [10**6 + 1], np.inf),
        ([], [], 0),
    ],
)
def test_how_outputs_are_compared(before, after, change):
    assert _fuse_bn._change(np.array(before), np.array(after)) == change


@pytest.mark.parametrize(
    ("source", "target"), [("weights", "a/b"), ("saved", "c"), ("weights", "w.safetensors")]
)
def test_fused_weights_give_what_paddle_gives(tmp_path, source, target, where):
    for _ in range(2):
        shown = succeeds("fuse-bn", PADDLEX / source, tmp_path / target, *where)
    assert "5 batch norms folded, 0 left" in shown
    assert (tmp_path / target / "model.pdparams").exists() == (source == "saved")
    assert set(read_weights(tmp_path / target)) == set(np.load(PADDLEX / "affine.values.npz"))
    assert not list(tmp_path.rglob(".*"))
    with fluid.scope_guard(fluid.Scope()):
        exe = fluid.Executor(gg.CPUPlace())
        program, _, fetches = fluid.io.load_inference_model(PADDLEX / "affine", exe)
        pretrained.load_pretrain_weights(exe, program, tmp_path / target, fuse_bn=True)
        outputs = exe.run(program, dict(np.load(PADDLEX / "affine.feeds.npz")), fetches)
    np.savez(tmp_path / "out.npz", out0=outputs[0], out1=outputs[1])
    assert_outputs(tmp_path / "out.npz", PADDLEX / "affine.expected_fused.npz")


def test_weights_that_cannot_all_be_folded(tmp_path, weights):
    (weights / "bn_conv1_mean").unlink()
    shown = succeeds("fuse-bn", weights, tmp_path / "out", "--epsilon", "0.5", *CPU)
    assert "4 batch norms folded, 1 left" in shown
    old, new = read_weights(weights), read_weights(tmp_path / "out")
    for name in ("bn_conv1_scale", "bn_conv1_offset", "bn_conv1_variance"):
        np.testing.assert_array_equal(new[name], old[name])
    gain = old["bn_res2a_branch1_scale"] / np.sqrt(old["bn_res2a_branch1_variance"] + 0.5)
    np.testing.assert_allclose(new["bn_res2a_branch1_scale"], gain, rtol=1e-6)
    assert "no batch norm" in fails("fuse-bn", tmp_path / "out", tmp_path / "twice", *CPU)


def test_weights_are_not_written_unless_all_is_well(tmp_path, weights, monkeypatch):
    before = contents(tmp_path)
    fuse = "fuse-bn", PADDLEX / "weights", tmp_path / "out", *CPU
    assert "of other weights" in fails("fuse-bn", PADDLEX / "weights", weights, *CPU)
    assert "no program" in fails(*fuse, "--shape", "1,3,8,8")

    def full_disk(file, array):
        if array.ndim == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(streams, "write_tensor", full_disk)
    assert "No space left" in fails(*fuse)
    right = _affine.affine_form
    monkeypatch.setattr(
        _affine, "affine_form", lambda *given: {k: x * 1.001 for k, x in right(*given).items()}
    )
    assert "differ from float64" in fails(*fuse)
    assert contents(tmp_path) == before
    assert os.listdir(tmp_path) == ["weights"]


def test_a_scope_that_all_names_share_survives(tmp_path):
    names = [f"net/{bn}/{part}" for bn in "ab" for part in ("gamma", "beta", "mean", "var")]
    for path in (tmp_path / "in" / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            streams.write_tensor(file, np.ones(2, "float32"))
    succeeds("fuse-bn", tmp_path / "in", tmp_path / "out", *CPU)
    assert {p.as_posix() for p in contents(tmp_path / "out")} == {*names[:2], *names[4:6]}


def test_a_detector_is_told_the_size_of_its_image(on_cpu):
    feeds = {"im_shape": normal(1, 2), "image": normal(1, 3, 8, 6), "scale_factor": normal(1, 2)}
    layer = Net(lambda net, *inputs: [x * 2 for x in inputs])
    _, program = gg.trace(layer, list(map(gg.to_variable, feeds.values())), feed_names=list(feeds))
    size, _, factor = _running.seeded_inputs(program, [("image", (1, 3, 64, 32))], gg.CPUPlace())
    assert (size.tolist(), factor.tolist()) == ([[64, 32]], [[1, 1]])


def test_inspect_takes_a_program_without_its_parameters(tmp_path):
    program = shutil.copy(MODEL / "__model__", tmp_path)
    facts = json.loads(succeeds("inspect", program, "--json"))
    assert (facts["operators"]["batch_norm"], facts["tensors"]) == (5, [])
    assert "no parameters" in fails("inspect", tmp_path)


def test_convert_keeps_the_name_table(tmp_path):
    source = GOLDEN / "checkpoints" / "v33_adam.pdparams"
    succeeds("convert", source, tmp_path / "w.pdparams")
    state, _ = gg.load_dygraph(tmp_path / "w", keep_name_table=True)
    assert state["StructuredToParameterName@@"]["bn1._mean"] == "batch_norm2d_0.w_1"


def test_a_merged_model_of_paddle_v2(tmp_path):
    image = v2.layer.data("image", v2.data_type.dense_vector(3 * 8 * 8))
    conv = v2.layer.img_conv(image, 3, 4, num_channels=3, act=v2.activation.Linear())
    net = v2.layer.fc(v2.layer.batch_norm(conv), 10)
    v2.parameters.create(net).to_tar(tmp_path / "params.tar")
    (tmp_path / "v2").mkdir()
    model = tmp_path / "v2" / "model.paddle"
    v2.merge_v2_model(net, tmp_path / "params.tar", model)
    x = normal(2, 192)
    np.savez(tmp_path / "in.npz", image=x)
    np.savez(tmp_path / "wanted.npz", out0=load_program(model)(x).numpy())
    files = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
    for source in (model, shutil.make_archive(tmp_path / "v2", "zip", tmp_path, "v2")):
        facts = json.loads(succeeds("inspect", source, "--json"))
        assert facts["operators"] == {"data": 1, "exconv": 1, "batch_norm": 1, "fc": 1}
        assert facts["inputs"] == [{"name": "image", "dtype": "float32", "shape": [-1, 192]}]
        assert "1 batch norm folded" in succeeds("fuse-bn", source, tmp_path / "fused", *CPU)
        for runnable in (source, tmp_path / "fused"):
            succeeds("infer", runnable, *files, *CPU)
            assert_outputs(tmp_path / "out.npz", tmp_path / "wanted.npz")
    model.write_bytes(model.read_bytes().replace(b"\x12\x06exconv", b"\x12\x06maxout"))
    (unsupported,) = json.loads(succeeds("inspect", model, "--json"))["unsupported_operators"]
    assert "maxout" in unsupported
    succeeds("inspect", model, "--graph", tmp_path / "g.dot")
    assert "unsupported: layer maxout" in (tmp_path / "g.dot").read_text(encoding="utf-8")


def test_infer_says_which_image_each_detection_belongs_to(on_cpu, tmp_path):
    boxes = np.tile(np.float32([[0, 0, 1, 1], [2, 2, 3, 3]]), (2, 1, 1))
    scores = np.float32([[[0.9, 0.8]], [[0.7, 0.1]]])
    net = Net(lambda net, b, s: fluid.layers.multiclass_nms(b, s, 0.5, 9, 9, background_label=-1))
    gg.trace(net, [gg.to_variable(boxes), gg.to_variable(scores)], ["b", "s"])[1].save(tmp_path)
    np.savez(tmp_path / "in.npz", b=boxes, s=scores)
    files = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
    succeeds("infer", tmp_path, *files, *CPU)
    assert read_weights(tmp_path / "out.npz")["out0.lod0"].tolist() == [0, 2, 3]
