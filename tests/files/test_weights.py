import os
import pickle
import random
import shutil
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpugraph as gg
from gpugraph import errors
from gpugraph.fluid.dygraph import Linear, Sequential
from gpugraph.fluid.dygraph.checkpoint import load_dygraph, save_dygraph
from gpugraph.formats.weights.loading import describe, write_weights
from gpugraph.weights import load_weights, read_weights
from tests.files.stored import (
    CASES,
    GOLDEN,
    GoldenNet,
    as_values,
    assert_same,
    recorded,
    values,
)
from tests.support import as_trained, normal

SUFFIXES = [".pdparams", ".safetensors", ".npz"]
APART = ("fluid_save", "checkpoint_nested", "tensors_combined", "selected_rows")
ARRAYS = {
    "卷积 1/weight": normal(3, 4).T,
    "file": np.arange(3, dtype="int8"),
    "half": normal(2, dtype="float16"),
    "scalar": np.array(1.5),
    "empty": normal(0, 3),
    "flags": normal(5) > 0,
}


@pytest.mark.parametrize("case", [path for path in CASES if CASES[path]["layout"] not in APART])
def test_every_golden_case(case):
    expected = as_values(recorded(case, prefix="pdparams/") or recorded(case))
    assert_same(read_weights(GOLDEN / case), expected)
    described = {name: (t.shape, t.dtype) for name, t in describe(GOLDEN / case)[1].items()}
    assert described == {name: (x.shape, x.dtype) for name, x in expected.items()}


def test_nested_dicts_give_dotted_names(on_cpu, tmp_path):
    path, stored = GOLDEN / "checkpoints/v33_nested", recorded("checkpoints/v33_nested")
    expected = {f"model.{name}": x for name, x in stored.items()} | {"raw": stored["bias"]}
    assert_same(read_weights(path), expected)
    layer = Linear(2, 3)
    assert load_weights(layer, path).unused == ["raw"]
    assert_same(values(layer), stored)
    save_dygraph({"model": stored, "ema": stored}, tmp_path / "two.pdparams")
    with pytest.raises(errors.WeightsError, match="several states that fit: model, ema"):
        load_weights(layer, tmp_path / "two")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trips_whatever_the_file_is_called(suffix, tmp_path):
    path = tmp_path / f"w{suffix}"
    write_weights(path, ARRAYS)
    assert_same(read_weights(tmp_path), ARRAYS)
    assert_same(read_weights(path.rename(tmp_path / "w.bin")), ARRAYS)
    with pytest.raises(errors.DTypeError, match="'x'"):
        write_weights(path, {"x": np.array([None])})
    assert os.listdir(tmp_path) == ["w.bin"]


def test_peers_agree(tmp_path):
    write_weights(tmp_path / "a.safetensors", ARRAYS)
    write_weights(tmp_path / "a.npz", ARRAYS)
    assert_same(load_file(tmp_path / "a.safetensors"), ARRAYS)
    with np.load(tmp_path / "a.npz") as arrays:
        assert_same(dict(arrays), ARRAYS)
    save_file({k: x.copy() for k, x in ARRAYS.items()}, tmp_path / "b.safetensors", {"a": "b"})
    assert_same(read_weights(tmp_path / "b.safetensors"), ARRAYS)
    x = normal(700, 500)
    np.savez_compressed(tmp_path / "b.npz", f=x.T, big=x.astype(">f4"))
    assert_same(read_weights(tmp_path / "b.npz"), {"f": x.T, "big": x})
    np.savez(tmp_path / "c.npz", x=np.array([None]))
    with pytest.raises(errors.FormatError, match="'x', an object array"):
        read_weights(tmp_path / "c.npz")


def test_bfloat16_safetensors(tmp_path):
    header = b'{"x":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]}}'
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + b"\xc0\x3f\x20\xc1")
    assert_same(read_weights(tmp_path / "x"), {"x": np.float32([1.5, -10])})
    assert describe(tmp_path / "x")[1]["x"].type_name == "bfloat16"


def test_folders_as_people_have_them(tmp_path):
    folder = shutil.copytree(GOLDEN / "paddlex/weights", tmp_path / "outer" / "my wéights")
    expected = recorded("paddlex/weights")
    for name, data in {".DS_Store": b"\0", "model.yml": b"", "LICENSE": b"Apache"}.items():
        (folder / name).write_bytes(data)
    (folder / "head").mkdir()
    (folder / "fc_offset").rename(folder / "head/fc_offset")
    expected["head/fc_offset"] = expected.pop("fc_offset")
    for kind in ("zip", "gztar"):
        archive = shutil.make_archive(tmp_path / "packed", kind, folder.parent)
        assert_same(read_weights(archive), expected)
    whole = (folder / "fc_weights").read_bytes()
    for data, cause in (
        (whole[:-1], "truncated"),
        (whole + b"\0", "trailing"),
        (b"\1" + whole[1:], "version 1"),
        (b"", "empty"),
        (b"<!DOCTYPE html>", "HTML"),
    ):
        (folder / "fc_weights").write_bytes(data)
        with pytest.raises(errors.FormatError, match=f"fc_weights.*{cause}"):
            read_weights(folder.parent)
    for name in "ab":
        write_weights(folder / f"{name}.pdparams", ARRAYS)
    with pytest.raises(errors.FormatError, match=r"name one of a\.pdparams, b\.pdparams"):
        read_weights(folder)


@pytest.mark.parametrize(
    "case", ["checkpoints/v16_binary", "checkpoints/v33_adam", "inference/v18_traced"]
)
def test_load_weights_by_either_name_into_a_rebuilt_model(place, case):
    _, net = GoldenNet(), GoldenNet()
    report = load_weights(net, GOLDEN / case)
    assert (report.loaded, report.skipped, report.unused) == (list(net.state_dict()), {}, [])
    assert net.fc.bias._stored_name == "linear_0.b_0"
    net.eval()
    feeds = recorded(case, "feeds")
    found = net(gg.to_variable(feeds.get("x", feeds.get("feed_0"))))
    np.testing.assert_allclose(found, recorded(case, "expected")["out0"], rtol=1e-4, atol=1e-5)


def test_shifted_names_that_overlap_are_not_confused(on_cpu, tmp_path):
    first, second, third = (Linear(2, 2) for _ in range(3))
    source, target = Sequential(first, second), Sequential(second, third)
    expected = values(source)
    write_weights(tmp_path / "w.npz", {p.name: p for p in source.parameters()})
    load_weights(target, tmp_path / "w.npz")
    assert_same(values(target), expected)


def test_a_misfit_is_refused_whole_or_skipped(on_cpu):
    net, path = GoldenNet(classes=3), GOLDEN / "checkpoints/v18_py3_adam"
    net.extra = Linear(1, 1, bias_attr=False)
    del net.conv2
    before = values(net)
    with pytest.raises(errors.WeightsError) as caught:
        load_weights(net, path)
    for problem in ("fc.weight: expected shape [64, 3]", "fc.bias: exp", "extra.weight: missing"):
        assert problem in str(caught.value)
    assert_same(values(net), before)
    report = load_weights(net, path, strict=False)
    assert list(report.skipped) == ["fc.weight", "fc.bias", "extra.weight"]
    assert str(report).startswith("loaded 9, skipped 3, unused 1")
    assert report.unused == ["conv2.weight"]
    stored = recorded("checkpoints/v18_py3_adam", prefix="pdparams/")
    assert_same(values(net), before | {name: stored[name] for name in report.loaded})


def test_models_take_checkpoints(on_cpu, tmp_path):
    source = as_trained(gg.models.mobilenet_v2(num_classes=3))
    save_dygraph(source.state_dict(), tmp_path / "paths")
    write_weights(tmp_path / "names.npz", {p.name: p for p in source.parameters()})
    for name in ("paths", "names.npz"):
        model = gg.models.mobilenet_v2(pretrained=tmp_path / name, num_classes=3)
        assert_same(values(model), values(source))


@pytest.mark.parametrize("protocol", [2, 4])
def test_data_goes_straight_into_its_array(protocol, tmp_path, monkeypatch):
    monkeypatch.delattr("mmap.MAP_POPULATE", raising=False)  # tracemalloc sees no mappings
    arrays, path = {"w": normal(2000, 1000)}, tmp_path / "w.pdparams"
    path.write_bytes(pickle.dumps(arrays, protocol))
    for read, share in ((load_dygraph, 1.3), (read_weights, 1.3), (describe, 0.05)):
        tracemalloc.start()
        try:
            read(path)
            assert tracemalloc.get_traced_memory()[1] < share * arrays["w"].nbytes
        finally:
            tracemalloc.stop()


SAMPLES = [
    "checkpoints/v16_binary.pdopt",
    "checkpoints/v18_py2_unicode.pdparams",
    "checkpoints/v26_protocol2.pdopt",
    "checkpoints/v26_split.pdparams",
    "checkpoints/v33_nested.pdparams",
    "tensors/v18/lod2",
    "tensors/v18_rows/table",
    *SUFFIXES,
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_damage_gives_our_own_error(sample, tmp_path):
    path, chance = tmp_path / "damaged", random.Random(0)
    if sample in SUFFIXES:
        write_weights(source := tmp_path / f"w{sample}", ARRAYS)
    else:
        source = GOLDEN / sample
    whole = source.read_bytes()
    cuts = [whole[:n] for n in chance.sample(range(len(whole)), 40)]
    for data in (*cuts, whole[:-1], whole + b"\0"):
        path.write_bytes(data)
        with pytest.raises(errors.FormatError, match=str(path)):
            read_weights(path)
    for _ in range(200):
        data = bytearray(whole)
        for _ in range(chance.choice([1, 1, 3])):
            data[chance.randrange(len(data))] = chance.choice([0, 255, chance.randrange(256)])
        path.write_bytes(data)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                arrays = read_weights(path)
        except errors.FormatError:
            continue
        assert sum(x.nbytes for x in arrays.values()) <= 2 * len(whole)


def test_text_in_place_of_a_tensor_is_named_and_logs_are_passed_over(tmp_path):
    folder = shutil.copytree(GOLDEN / "paddlex" / "weights", tmp_path / "weights")
    (folder / "fc_weights").write_text("Not Found")
    (folder / "vdlrecords.1.bin").write_bytes(b"\1\0\0\7")
    with pytest.warns(UserWarning, match="fc_weights holds text"):
        assert len(gg.read_weights(folder)) == 26


def test_a_folder_of_several_models_lists_them(tmp_path):
    for name in ("v26_resnet", "v33_resnet"):
        shutil.copytree(GOLDEN / "inference" / name, tmp_path / name)
    with pytest.raises(
        errors.FormatError, match="several models; name one of v26_resnet, v33_resnet"
    ):
        gg.read_weights(tmp_path)


def npz_with_header(path, header, version=1, data=b""):
    length = len(header).to_bytes(2 if version == 1 else 4, "little")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY%c\0%b%b%b" % (version, length, header.encode(), data))
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '>i2', 'fortran_order': True, 'shape': (2L, 2L), }\n",
        '{"shape":(2,2),"fortran_order":True,"descr":">i2"}',
    ],
)
def test_npy_headers_of_python_2_and_of_other_writers(tmp_path, header, version):
    path = npz_with_header(tmp_path / "w.npz", header, version, b"\0\1\0\2\0\3\0\4")
    assert read_weights(path)["x"].tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize(
    ("descr", "shape", "message"),
    [
        ("'<f4'", "(1,", "header is damaged"),
        ("'<f4'", "-" * 4000 + "1", "header is damaged"),
        ("()", "(1,)", "header is damaged"),
        ("{[]: 1}", "(1,)", "header is damaged"),
        ("str('<f4')", "(1,)", "header is damaged"),
        ("'<f4'", "(-1, -1)", "impossible shape"),
        ("'<f4'", "(1000000000000,)", "does not fit its shape"),
        ("[('a', 'O')]", "(1,)", "an object array"),
        ("'<U1'", "(1,)", "only numbers"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_npy_headers_are_refused(tmp_path, descr, shape, message):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"
    with pytest.raises(errors.FormatError, match=message):
        read_weights(npz_with_header(tmp_path / "w.npz", header, data=bytes(4)))


def test_a_huge_npy_header_is_not_read(tmp_path):
    path = npz_with_header(tmp_path / "w.npz", " " * 8_000_000, version=2)
    tracemalloc.start()
    try:
        with pytest.raises(errors.FormatError, match="header is damaged"):
            read_weights(path)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()
