"""Every command on every golden case: packed, wrapped, among stray files, and damaged."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from gpugraph.formats.weights.loading import read_weights
from tests.files.commands import GOLDEN, assert_outputs, contents, fails, succeeds

CASES = json.loads((GOLDEN / "manifest.json").read_text(encoding="utf-8"))
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["path"])
CPU = "--place", "cpu"
SLOW = pytest.mark.slow
STRAYS = {
    ".DS_Store": b"\0\0\0\1Bud1",
    "._model": b"\0\5\x16\7",
    "model.yml": b"Model: ResNet50\n",
    "README.txt": b"\nTrained on flowers\n",
    "labels.json": b'{"0": "rose"}',
    ".success": b"",
    "train.log": b"",
}
DAMAGE = {
    "Git LFS": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "HTML": lambda data: b"<!DOCTYPE html>\n<html><title>404 Not Found</title></html>\n",
    "is empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "last byte": lambda data: data[:-1],
    "trailing": lambda data: data + b"\0\0\0",
}


def copy_of(case, folder):
    source = GOLDEN / case["path"]
    if source.is_dir():
        return Path(shutil.copytree(source, folder))
    folder.mkdir(parents=True)
    for suffix in (".pdparams", ".pdopt", ".pdmodel"):
        if (file := source.with_suffix(suffix)).exists():
            shutil.copy(file, folder)
    return folder


def stored(case):
    """The arrays of the case's weights, bfloat16 as float32."""
    arrays = {
        key.removeprefix("pdparams/"): array
        for key, array in np.load(GOLDEN / case["values"]).items()
        if not key.startswith("pdopt/")
    }
    return {
        key: (x.astype("uint32") << 16).view("float32") if x.dtype == "uint16" else x
        for key, x in arrays.items()
    }


def check_weights(case, source, out):
    facts = json.loads(succeeds("inspect", source, "--json"))
    succeeds("convert", source, out)
    found, wanted = read_weights(out), stored(case)
    shapes = {tensor["name"]: tuple(tensor["shape"]) for tensor in facts["tensors"]}
    assert shapes == {name: array.shape for name, array in found.items()}
    if case["layout"] == "selected_rows":
        assert found.pop("table.rows").tolist() == [7, 0, 4]
    # These files store no names, or the names are those of their nesting.
    if case["layout"] in ("tensors_combined", "checkpoint_nested", "selected_rows"):
        assert {x.tobytes() for x in found.values()} <= {x.tobytes() for x in wanted.values()}
        assert found
        return
    if case["layout"] == "fluid_save":
        wanted = {name: wanted[name] for name in found}
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def check_model(case, source, folder, fused):
    files = "--inputs", GOLDEN / case["feeds"], "--outputs", folder / "输出 1.npz"
    succeeds("fuse-bn", source, folder / fused, *CPU)
    for model in (source, folder / fused):
        succeeds("infer", model, *files, *CPU)
        assert_outputs(files[-1], GOLDEN / case["expected"])
    assert "batch_norm" not in json.loads(succeeds("inspect", model, "--json"))["operators"]


@every_case
def test_in_place(case, tmp_path):
    source = GOLDEN / case["path"]
    assert "Tensor" in succeeds("inspect", source, "--all")
    check_weights(case, source, tmp_path / "w.pdparams")
    if "model_file" in case:
        check_model(case, source / case["model_file"], tmp_path, "fused/model.pdmodel")


@pytest.mark.parametrize(
    ("case", "form"),
    [
        # The quick tests take the forms in turn.
        pytest.param(case, form, id=f"{case['path']}-{form}", marks=[SLOW] * (i % 4 != j))
        for i, case in enumerate(CASES)
        for j, form in enumerate(["folder", "tar", "gztar", "zip"])
    ],
)
def test_wrapped_and_among_stray_files(case, form, tmp_path):
    source = tmp_path / "下载 (1)"
    folder = copy_of(case, source / "modèle v2 [final]")
    for name, data in STRAYS.items():
        (folder / name).write_bytes(data)
    (source / ".DS_Store").write_bytes(STRAYS[".DS_Store"])
    before = contents(source)
    given = source if form == "folder" else shutil.make_archive(source, form, source)
    folder.chmod(0o555)
    try:
        check_weights(case, given, tmp_path / "新 folder" / "w.npz")
        if "model_file" in case:
            check_model(case, given, tmp_path, "融合 model")
        elif case["path"].startswith("paddlex"):
            assert "5 batch norms folded" in succeeds("fuse-bn", given, tmp_path / "fused", *CPU)
    finally:
        folder.chmod(0o755)
    assert contents(source) == before


@every_case
def test_damaged_files_are_named_and_nothing_is_written(case, tmp_path):
    folder, out = copy_of(case, tmp_path / "model"), tmp_path / "out"
    program = case.get("model_file")
    others = [p for p in folder.iterdir() if p.suffix not in (".pdopt", ".pdmodel", ".info")]
    others = [p for p in others if p.name not in (program, "__variables.info__")]
    commands = [["inspect", folder], ["convert", folder, out / "w.npz"]]
    if program:
        files = "--inputs", GOLDEN / case["feeds"], "--outputs", out / "out.npz"
        # Neither content nor name marks a damaged file that is called `model` as a program.
        options = *CPU, *(["--model-filename", program] if program == "model" else [])
        commands += [["infer", folder, *files, *options], ["fuse-bn", folder, out, *options]]
    for file in [max(others, key=os.path.getsize), *([folder / program] if program else [])]:
        data = file.read_bytes()
        for cause, damage in DAMAGE.items():
            if file.suffix == ".json" and cause == "last byte" and data[-1:].isspace():
                continue
            file.write_bytes(damage(data))
            for command in commands:
                message = fails(*command)
                assert str(file) in message, (cause, command)
                assert cause in message or cause not in ("Git LFS", "HTML", "is empty")
        file.write_bytes(data)
    assert not out.exists()


@pytest.mark.parametrize("form", ["tar", "gztar", "zip"])
def test_a_download_that_stopped(form, tmp_path):
    path = Path(shutil.make_archive(tmp_path / "w", form, GOLDEN / "paddlex", "weights"))
    data = path.read_bytes()
    for length in (len(data) // 7, len(data) // 3, len(data) // 2):
        path.write_bytes(data[: length | 1])
        assert str(path) in fails("convert", path, tmp_path / "w.npz")
    assert os.listdir(tmp_path) == [path.name]


def test_published_files(tmp_path):
    if "GPUGRAPH_PUBLIC_GOLDEN" not in os.environ:
        pytest.skip("GPUGRAPH_PUBLIC_GOLDEN is not set")
    book = Path(os.environ["GPUGRAPH_PUBLIC_GOLDEN"], "book")
    for name in ("fit_a_line.tar", "fit_a_line.fluid.tar"):
        assert json.loads(succeeds("inspect", book / name, "--json"))["values"] == 14
        succeeds("convert", book / name, tmp_path / "w.safetensors")
    bias, weight = sorted(read_weights(tmp_path / "w.safetensors").values(), key=np.size)
    x = np.linspace(-1, 1, 26, dtype="float32").reshape(2, 13)
    np.savez(tmp_path / "in.npz", x=x)
    files = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
    succeeds("infer", book / name, *files, *CPU)
    wanted = x.astype("float64") @ weight + bias
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["out0"], wanted, rtol=1e-5)
