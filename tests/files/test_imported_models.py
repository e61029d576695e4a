"""Published models, and those that Paddle 2 and 3 export, against Paddle's own results."""

import functools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import UnsupportedOperatorError
from gpugraph.formats.paddle.programs import load_program
from tests.files.test_saved_in_paddle import Batch
from tests.support import assert_close, normal, op_types

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
PADDLES = ["PADDLE2_PYTHON", "PADDLE3_PYTHON"]
#: The batch norms that cannot fold: DenseNet's come after a concatenation or pooling.
VISION = dict.fromkeys(("resnet", "mobilenet_v1", "mobilenet_v2", "mobilenet_v3"), 0)
VISION |= {"shufflenet": 0, "inception": 0, "densenet": 62}
VISION |= dict.fromkeys(("resnext", "squeezenet", "googlenet", "lenet", "alexnet", "vgg"), 0)
CASES = ["activations", "arithmetic", "shapes", "images", "layers", "detection", "suppression"]
CASES += ["edges", "plain_norms", "recurrent", "rarities", "assignments"]
CASES += ["algebra", "einsums", "selections", "volumes", "resampling", "extras"]
CASES += ["backward_assignments", "nearest_samples", "novelties", "margins", "losses"]
NETWORKS = ["Bert", "Translator", "Rotary", "Tagger", "Speech", "Segmenter", "Swin"]
OCR = {
    "ch_PP-OCRv4_det_infer": [(1, 3, 96, 128), (2, 3, 64, 32)],
    "ch_PP-OCRv4_rec_infer": [(1, 3, 48, 320), (2, 3, 48, 100)],
    "ch_ppocr_mobile_v2_cls_infer": [(1, 3, 48, 192), (3, 3, 48, 100)],
}


def setting(name):
    if name not in os.environ:
        pytest.skip(f"needs {name}")
    return os.environ[name]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The folder that a script fills when one of the Paddles runs it."""

    @functools.cache
    def export(script, paddle):
        folder = tmp_path_factory.mktemp("exported")
        # The threads of Paddle 1.8's density_prior_box race.
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        command = [setting(paddle), HERE / script, folder]
        subprocess.run(command, check=True, capture_output=True, env=environment)
        return folder

    return export


def check(program, results, compare):
    """As loaded, folded and compiled, at both input shapes."""
    with np.load(results) as arrays:
        for run in (program, gg.fuse_bn(program)[0], gg.compile(program)):
            for index in "01":
                outputs = run(arrays[f"x{index}"])
                outputs = outputs if isinstance(outputs, list) else [outputs]
                names = [name for name in arrays if name.startswith(f"y{index}")]
                for out, name in zip(outputs, names, strict=True):
                    assert out.numpy().dtype == arrays[name].dtype, name
                    compare(out.numpy(), arrays[name])


@pytest.mark.parametrize("name", VISION)
@pytest.mark.parametrize("paddle", PADDLES)
def test_classifier(exported, paddle, name):
    folder = exported("export_vision.py", paddle) / name
    program = load_program(folder)
    assert op_types(gg.fuse_bn(program)[0]).count("batch_norm") == VISION[name]
    check(program, folder / "results.npz", functools.partial(assert_close, tolerance=1e-4))


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("paddle", PADDLES)
def test_network(exported, place, paddle, name):
    folder = exported("export_networks.py", paddle) / name
    check(load_program(folder), folder / "results.npz", assert_close)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("paddle", PADDLES)
def test_operators(exported, place, paddle, name):
    folder = exported("export_operators.py", paddle) / name
    check(load_program(folder), folder / "results.npz", assert_close)


@pytest.mark.parametrize("paddle", PADDLES)
def test_a_batch_norm_without_scale_and_bias_folds(exported, paddle):
    program = load_program(exported("export_operators.py", paddle) / "plain_norms")
    assert "batch_norm" in set(op_types(program)) - set(op_types(gg.fuse_bn(program)[0]))


@pytest.mark.parametrize("version", ["2.6.2", "3.3.1"])
def test_later_operators_are_saved_for_later_paddles(exported, on_cpu, tmp_path, version):
    batch = Batch(tmp_path, version)
    operators, networks = (
        exported(script, PADDLES[0]) for script in ("export_operators.py", "export_networks.py")
    )
    cases = ("recurrent", "extras", "backward_assignments", "nearest_samples", "margins")
    for folder in [*(operators / name for name in cases), *(networks / name for name in NETWORKS)]:
        name, program = folder.name, load_program(folder)
        with np.load(folder / "results.npz") as arrays:
            results = [arrays[key] for key in arrays if key.startswith("y1")]
            program.save(batch.expect(name, program, [arrays["x1"]], results) / batch.file)
    assert batch.failures() == {}


def test_recurrent_layers_are_not_saved_for_paddle_1(exported, tmp_path):
    program = load_program(exported("export_operators.py", PADDLES[0]) / "recurrent")
    with pytest.raises(UnsupportedOperatorError, match=r"rnn: Paddle 1.8 lacks it; .* \.pdmodel"):
        program.save(tmp_path / "classic")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["plain_norms", "rarities", "assignments", "einsums"])
@pytest.mark.parametrize("paddle", PADDLES)
def test_rewritten_operators_run_in_paddle_1(exported, tmp_path, paddle, name):
    folder = exported("export_operators.py", paddle) / name
    load_program(folder).save(tmp_path)
    script = [HERE / "classic_operators.py", tmp_path, folder / "results.npz"]
    subprocess.run([setting("PADDLE_PYTHON"), *script], check=True)
    with np.load(folder / "results.npz") as expected, np.load(tmp_path / "results.npz") as actual:
        assert sorted(actual) == sorted(expected)
        for key in expected:
            assert_close(actual[key], np.atleast_1d(expected[key]))


def test_operators_of_paddle_1(exported, place):
    folder = exported("classic_operators.py", "PADDLE_PYTHON")
    program = load_program(folder)
    check(program, folder / "results.npz", assert_close)


def page(shape, seed):
    """Dark strokes on a light ground, in which the detector finds some text."""
    strokes = normal(shape[0], 1, shape[2] // 2, shape[3] // 2, seed=seed) > 0.3
    lines = (np.arange(shape[2]) % 32 >= 8)[:, None] & (np.arange(shape[2]) % 32 < 24)[:, None]
    ink = strokes.repeat(2, 2).repeat(2, 3) & lines
    return (np.where(ink, -1, 1) + 0.05 * normal(*shape, seed=seed)).astype("float32")


@pytest.fixture(scope="module")
def ocr(tmp_path_factory):
    """By name, each PP-OCR model's folder and Paddle's results."""
    found, arguments = {}, []
    for name, shapes in OCR.items():
        folder = next(Path(setting("GPUGRAPH_PPOCR")).rglob(name))
        results = tmp_path_factory.mktemp("ocr") / "results.npz"
        np.savez(results, **{f"x{i}": page(shape, i) for i, shape in enumerate(shapes)})
        found[name] = folder, results
        arguments += [folder / "inference", results]
    command = [setting("PADDLE2_PYTHON"), HERE / "run_inference.py", *arguments]
    subprocess.run(command, check=True, capture_output=True)
    return found


@pytest.mark.parametrize("name", OCR)
def test_pp_ocr(ocr, name):
    folder, results = ocr[name]
    program = load_program(folder)
    assert gg.fuse_bn(program)[1].left == []
    with np.load(results) as arrays:
        assert np.ptp(arrays["y0"]) > 0.1
    check(program, results, functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-3))
