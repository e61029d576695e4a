"""`gpugraph.pretrained` on weights that Paddle wrote, against what Paddle computed with them."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid, pretrained
from gpugraph.errors import ArgumentError, FormatError, MissingFileError, WeightsError
from gpugraph.formats.weights import streams
from gpugraph.formats.weights.loading import write_weights
from gpugraph.graph.program import Op, Program, Var

GOLDEN = Path(__file__).parents[1] / "golden"
PADDLEX = GOLDEN / "paddlex"
FIRST = "bn_conv1_scale"


@pytest.fixture(autouse=True)
def scope():
    with fluid.scope_guard(fluid.Scope()):
        yield


@pytest.fixture(params=["cpu", "cuda"])
def exe(request):
    cpu = request.param == "cpu"
    return fluid.Executor(gg.CPUPlace() if cpu else request.getfixturevalue("cuda"))


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(PADDLEX / "weights", tmp_path / "预训练 weights"))


class Model:
    def __init__(self, exe=None, name="affine"):
        self.exe, self.name = exe or fluid.Executor(gg.CPUPlace()), name
        self.program, _, self.fetches = fluid.io.load_inference_model(str(PADDLEX / name), self.exe)

    def load(self, path, **options):
        return pretrained.load_pretrain_weights(self.exe, self.program, path, **options)

    def assert_gives(self, expected):
        feeds = dict(np.load(PADDLEX / f"{self.name}.feeds.npz"))
        outputs = self.exe.run(self.program, feed=feeds, fetch_list=self.fetches)
        wanted = np.load(PADDLEX / f"{self.name}.{expected}.npz")
        for output, key in zip(outputs, ("out0", "out1"), strict=True):
            np.testing.assert_allclose(output, wanted[key], rtol=1e-4, atol=1e-5)


def value(name):
    return np.array(fluid.global_scope().find_var(name).get_tensor())


def store(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        streams.write_tensor(file, array)


@pytest.mark.parametrize("name", ["affine", "affine_new_head"])
@pytest.mark.parametrize("source", ["weights", "saved"])
def test_loading_and_fusing_give_what_paddle_gives(exe, name, source):
    model = Model(exe, name)
    report = model.load(PADDLEX / source)
    model.assert_gives("expected_loaded")
    head = {"fc_weights", "fc_offset"} if name == "affine_new_head" else set()
    assert set(report.skipped) == head
    assert all("shape" in reason for reason in report.skipped.values())
    assert len(report.loaded) == 17 - len(head)
    assert len(report.unused) == 10

    for _ in range(2):
        report = pretrained.fuse_bn_weights(exe, model.program, PADDLEX / source)
        model.assert_gives("expected_fused")
        assert (len(report.fused), report.unfused) == (5, {})

    model = Model(exe, name)
    report = model.load(str(PADDLEX / source), fuse_bn=True)
    model.assert_gives("expected_fused")
    assert report.unused == []
    assert "fused 5 of 5" in str(report)


def test_a_gpu_folds_all_layers_in_one_call(cuda, monkeypatch):
    calls, fold = [], cuda._backend.fold_batch_norms
    monkeypatch.setattr(
        cuda._backend, "fold_batch_norms", lambda folds: calls.append(len(folds)) or fold(folds)
    )
    Model(fluid.Executor(cuda)).load(PADDLEX / "weights", fuse_bn=True)
    assert calls == [5]


def test_epsilon(exe):
    model, stored = Model(exe), np.load(PADDLEX / "weights.values.npz")
    pretrained.fuse_bn_weights(exe, model.program, PADDLEX / "weights", epsilon=0.5)
    gain = stored[FIRST] / np.sqrt(stored["bn_conv1_variance"].astype("float64") + 0.5)
    np.testing.assert_allclose(value(FIRST), gain, rtol=1e-6)
    with pytest.raises(ArgumentError, match="epsilon"):
        pretrained.fuse_bn_weights(exe, model.program, PADDLEX / "weights", epsilon=-1)


@pytest.mark.parametrize(
    ("name", "array", "reason"),
    [
        ("bn_conv1_mean", None, "mean and variance are not among"),
        ("bn_conv1_offset", None, "bn_conv1_offset is not among"),
        ("bn_conv1_variance", np.ones(1, "float32"), "bn_conv1_variance has shape [1]"),
        ("bn_conv1_mean", np.ones(8, "int32"), "is int32"),
        ("bn_conv1_variance", -np.ones(8, "float32"), "not finite"),
    ],
)
def test_a_batch_norm_that_cannot_be_fused_is_an_error(folder, name, array, reason):
    (folder / name).unlink()
    if array is not None:
        store(folder / name, array)
    model = Model()
    before = value(FIRST)
    with pytest.raises(WeightsError, match=f"{FIRST}: .*{re.escape(reason)}"):
        model.load(folder, fuse_bn=True)
    np.testing.assert_array_equal(value(FIRST), before)


def test_a_scale_without_statistics_is_loaded_as_it_is(folder, caplog):
    for name in ("bn_conv1_mean", "bn_conv1_variance"):
        (folder / name).unlink()
    report = Model().load(folder, fuse_bn=True)
    assert (len(report.fused), list(report.unfused)) == (4, [FIRST])
    assert "mean and variance are not among" in caplog.text
    np.testing.assert_array_equal(value(FIRST), np.load(PADDLEX / "weights.values.npz")[FIRST])


def affine_program(*pairs):
    names = ["x", *(f"y{i}" for i in range(len(pairs)))]
    ops = [
        Op("affine_channel", {"X": [x], "Scale": [scale], "Bias": [offset]}, {"Out": [y]})
        for (scale, offset), x, y in zip(pairs, names, names[1:], strict=False)
    ]
    single = fluid.core.VarDesc.VarType.FP32
    variables = [Var(name, (-1, 2, 1, 1), single) for name in names]
    variables += [Var(name, (2,), single, True) for pair in pairs for name in pair]
    return Program._assemble(ops, variables, {}, {"x": ()}, names[-1:], [])


@pytest.mark.parametrize(
    ("names", "fused"),
    [
        (("a.bn.scale", "a.bn.offset", "a.bn.mean", "a.bn.var"), True),
        (("net/bn/gamma", "net/bn/beta", "net/bn/moving_mean", "net/bn/moving_variance"), True),
        (("batch_norm_3.w_0", "batch_norm_3.b_0", "batch_norm_3.w_1", "batch_norm_3.w_2"), True),
        (("bn.weight", "bn.bias", "bn._mean", "bn._variance"), True),
        (("bn_w", "bn_b", "bn_mean", "bn_variance"), True),
        # Cutting five characters off would borrow the statistics of another layer.
        (("bn_2.w_0", "bn_2.b_0", "bn_mean", "bn_variance"), False),
    ],
)
def test_other_ways_of_naming(tmp_path, names, fused):
    for name, number in zip(names, (6, 1, 2, 9), strict=True):
        store(tmp_path / name, np.full(2, number, "float32"))
    program, exe = affine_program(names[:2]), fluid.Executor(gg.CPUPlace())
    report = pretrained.fuse_bn_weights(exe, program, tmp_path, epsilon=0)
    assert report.fused == [names[0]] * fused
    if fused:
        assert [value(name).tolist() for name in names[:2]] == [[2, 2], [-3, -3]]


def test_an_offset_that_two_layers_share_is_not_overwritten(tmp_path):
    for name in ("a_scale", "a_offset", "a_mean", "a_variance", "b_scale", "b_mean", "b_variance"):
        store(tmp_path / name, np.ones(2, "float32"))
    program = affine_program(("a_scale", "a_offset"), ("b_scale", "a_offset"))
    with pytest.raises(WeightsError, match=r"(?s)a_scale: another operator.*b_scale"):
        pretrained.fuse_bn_weights(fluid.Executor(gg.CPUPlace()), program, tmp_path)


def test_a_name_cannot_leave_the_folder(tmp_path):
    program = affine_program(("../scale", "../offset"))
    with pytest.raises(FormatError, match="would leave the folder"):
        pretrained.load_pretrain_weights(fluid.Executor(gg.CPUPlace()), program, tmp_path)


def test_missing_files_are_skipped_and_other_floats_converted(folder):
    (folder / "fc_offset").unlink()
    store(folder / FIRST, np.full(8, 0.5))
    store(folder / "bn_conv1_offset", np.full(8, 1e300))
    report = Model().load(folder)
    assert set(report.skipped) == {"fc_offset", "bn_conv1_offset"}
    assert "skipped fc_offset: it is not among" in str(report)
    assert (value(FIRST).dtype, value(FIRST)[0]) == ("float32", 0.5)


def test_loading_nothing_is_an_error(tmp_path):
    model = Model()
    with pytest.raises(WeightsError, match="no weights were loaded"):
        model.load(tmp_path)
    with pytest.raises(MissingFileError):
        model.load(tmp_path / "nowhere")
    with pytest.raises(MissingFileError, match=r"no model\.pdparams"):
        pretrained.load_pdparams(model.exe, model.program, PADDLEX / "weights")


@pytest.mark.parametrize("name", ["res2b_branch2a_weights", "bn_res2b_branch2a_variance"])
@pytest.mark.parametrize("cause", ["truncated", "trailing", "Git LFS"])
def test_a_damaged_file_changes_nothing(folder, name, cause):
    data = (folder / name).read_bytes()
    damaged = {"truncated": data[:-1], "trailing": data + b"\0"}
    (folder / name).write_bytes(damaged.get(cause, b"version https://git-lfs.github.com/spec/v1"))
    model = Model()
    with pytest.raises(FormatError, match=f"{name}.*{cause}"):
        model.load(folder, fuse_bn=True)
    model.assert_gives("expected")


def test_a_saved_model_must_be_complete_and_wins_over_other_files(folder):
    arrays = dict(np.load(PADDLEX / "saved.values.npz"))
    del arrays["fc_offset"], arrays["conv1_weights"]
    write_weights(folder / "model.pdparams", arrays)
    model = Model()
    for load in (pretrained.load_pdparams, pretrained.load_pretrain_weights):
        with pytest.raises(WeightsError, match=r"(?=.*fc_offset)(?=.*conv1_weights)"):
            load(model.exe, model.program, folder)
    model.assert_gives("expected")
    pretrained.load_pdparams(model.exe, model.program, PADDLEX / "saved")
    model.assert_gives("expected_loaded")


def test_weights_as_people_have_them(folder, tmp_path):
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (folder / "model.yml").write_text("Model: ResNet\n")
    write_weights(tmp_path / "one" / "w.npz", dict(np.load(PADDLEX / "weights.values.npz")))
    archive = shutil.make_archive(tmp_path / "download", "gztar", tmp_path, folder.name)
    for source in (archive, tmp_path / "one", tmp_path / "one" / "w.npz"):
        model = Model()
        assert model.load(source, fuse_bn=True).unused == []
        model.assert_gives("expected_fused")


def test_parse_param_file_takes_every_dtype_and_a_lod(tmp_path):
    for name, array in np.load(GOLDEN / "tensors" / "v18.values.npz").items():
        path = GOLDEN / "tensors" / "v18" / name
        assert pretrained.parse_param_file(path) == array.shape
        found = pretrained.parse_param_file(str(path), return_shape=False)
        np.testing.assert_array_equal(found, array, strict=True)
    for data, cause in ((path.read_bytes()[:-1], "truncated"), (b"\1" + bytes(40), "version")):
        (tmp_path / "w").write_bytes(data)
        with pytest.raises(FormatError, match=cause):
            pretrained.parse_param_file(tmp_path / "w")


@pytest.mark.parametrize(
    ("scores", "stops"),
    [
        ([0.5, 0.6, 0.7, 0.8], []),
        ([0.5, 0.6, 0.6, 0.5, 0.4], [3, 4]),
        # Recovering by more than the threshold starts the count again, and by less does not.
        ([0.1, 0.9, 0.3, 0.5, 0.505, 0.509], [5]),
        # The first score is no best, so the second counts as progress.
        ([0.9, 0.5, 0.4, 0.3], [3]),
        ([-3, -2, -1, -1, -1], [4]),
    ],
)
def test_early_stop(scores, stops):
    stop = pretrained.EarlyStop(2, 0.01)
    assert [i for i, score in enumerate(scores) if stop(score)] == stops


def test_patience_must_be_positive():
    with pytest.raises(ArgumentError, match="patience"):
        pretrained.EarlyStop(0, 0.01)


def test_seconds_to_hms():
    found = map(pretrained.seconds_to_hms, (0, 59.9, 3725.5, 360000))
    assert list(found) == ["0:0:0", "0:0:59", "1:2:5", "100:0:0"]


def test_the_environment(cuda, monkeypatch):
    environment = {**os.environ, "CPU_NUM": "3", "FLAGS_allocator_strategy": "naive_best_fit"}
    monkeypatch.setattr(os, "environ", environment)
    environment["CUDA_VISIBLE_DEVICES"] = "GPU-1a2b"
    assert pretrained.get_environ_info()["place"] == "cuda"
    environment["CUDA_VISIBLE_DEVICES"] = "-1"
    assert pretrained.get_environ_info() == {"place": "cpu", "num": 3}
    assert environment["CUDA_VISIBLE_DEVICES"] == ""
    assert environment["FLAGS_allocator_strategy"] == "naive_best_fit"
    assert environment["FLAGS_eager_delete_tensor_gb"] == "0.0"
