import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from gpugraph.backends.cuda.checks import check_all, memory_bound_cases
from gpugraph.cli import _doctor, _images, main


def assert_reports_the_job(out):
    assert "53 batch norms folded, 0 left" in out
    change, size = re.search(r"logits: (\S+), on logits up to (\S+)", out).groups()
    assert float(change) <= 1e-4 * float(size)
    assert re.findall(r"(\w+) +[\d.]+ ms", out) == ["eager", "folded", "compiled"]


def test_demo_names_the_cat(from_hub, capsys):
    from_hub("timm/resnet50.a1_in1k")
    assert main(["demo", "--place", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "Egyptian cat" in out
    assert "CC0" in out
    assert_reports_the_job(out)


def test_demo_without_the_hub_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert main(["demo", "--place", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "needs the hub extra" in out
    assert "seeded weights" in out
    assert_reports_the_job(out)


def test_demo_offline(tmp_path):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "gpugraph", "demo", "--place", "cpu"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "cannot download" in done.stdout
    assert_reports_the_job(done.stdout)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "I;16"])
def test_pictures_of_any_mode_and_size(tmp_path, mode):
    path = tmp_path / "grey é.png"
    picture = Image.new("RGB", (31, 500), (102, 102, 102)).convert("L" if mode == "I;16" else mode)
    if mode == "I;16":
        picture = Image.fromarray(np.asarray(picture).astype(np.uint16) * 257)
    picture.save(path)
    batch = _images.load_batch(str(path))
    assert batch.shape == (1, 3, 224, 224)
    np.testing.assert_allclose(batch[0, 0], (0.4 - 0.485) / 0.229, atol=1e-5)


@pytest.mark.parametrize("size", [(150, 100), (900, 1400)])
def test_a_picture_is_turned_upright_and_cropped_as_by_pillow(tmp_path, size):
    coarse = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
    picture = Image.fromarray(coarse).resize(size)
    exif = picture.getexif()
    exif[0x112] = 6  # the orientation
    picture.save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as opened:
        expected = np.asarray(ImageOps.fit(ImageOps.exif_transpose(opened), (256, 256)), float)
    # The libraries' filters differ by a few levels.
    np.testing.assert_allclose(
        _images._centre_of(str(tmp_path / "a.jpg")), expected[16:-16, 16:-16], atol=5
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "missing.jpg"], "cannot read missing.jpg as a picture: No such file"),
        (["demo", __file__], "cannot be decoded as an image"),
        (["demo", "--place", "cuda:99"], "no GPU 99|CuPy|driver"),
    ],
)
def test_errors_are_one_line(arguments, message, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.match(f"gpugraph: error: .*({message})", line)
    with pytest.raises(Exception, match=message):
        main(["--traceback", *arguments])


@pytest.mark.parametrize("arguments", [[], ["train"], ["demo", "--place", "gpu"]])
def test_wrong_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == 2


def test_doctor_checks_each_place(cuda, capsys, monkeypatch):
    monkeypatch.setattr(
        check_all, "VARIANTS", {memory_bound_cases.transpose.name: memory_bound_cases.transpose}
    )
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    for line in ("SIMD level", "threads", "CuPy", "Driver", "CPUPlace +ok", r"CUDAPlace\(0\) +ok"):
        assert re.search(line, out)
    assert re.search("GPU 0: tiled transpose +ok in (1 of 1|4 of 4) cases", out)


def test_doctor_fails_on_a_wrong_result(monkeypatch, capsys):
    right = _doctor._results

    def wrong(place, dtype):
        return [x * (1.01 if dtype == "float32" else 1) for x in right(place, dtype)]

    monkeypatch.setattr(_doctor, "_results", wrong)
    assert main(["doctor"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_importing_loads_no_optional_package():
    heavy = "{'cupy', 'torch', 'cv2', 'scipy', 'huggingface_hub', 'safetensors', 'cuda.bindings'}"
    code = f"import sys, gpugraph; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
