"""Detectors that real Paddle exports, against its results at two image and batch sizes."""

import subprocess

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import UnsupportedOperatorError
from gpugraph.formats.paddle.programs import load_program
from tests.files.onnx_runtime import Exported
from tests.files.test_imported_models import HERE, PADDLES, exported, setting  # noqa: F401
from tests.files.test_saved_in_paddle import Batch
from tests.support import assert_close, op_types

pytestmark = pytest.mark.slow

CLASSIC = ["faster_rcnn", "faster_rcnn_fpn", "cascade_rcnn", "retinanet", "ssd"]
SCRIPT = "export_classic_detectors.py"
MODELS = [(SCRIPT, "PADDLE_PYTHON", name) for name in CLASSIC]
MODELS += [("export_detectors.py", paddle, name) for paddle in PADDLES for name in CLASSIC[:2]]


@pytest.fixture(scope="module")
def models(exported):  # noqa: F811
    return exported


def cases(folder, program):
    """The feeds, results and LoDs at each size."""
    with np.load(folder / "results.npz") as arrays:
        for i in "01":
            columns = range(len(program.fetch_names))
            yield (
                {name: arrays[f"x{i}_{name}"] for name in program.feed_names},
                [arrays[f"y{i}_{j}"] for j in columns],
                [arrays[key].tolist() for j in columns if (key := f"lod{i}_{j}") in arrays],
            )


def assert_same(holders, results, lods):
    assert len(results[0]) > 5
    for holder, expected in zip(holders, results, strict=True):
        assert np.array(holder).dtype == expected.dtype
        assert_close(np.array(holder), expected, 2e-5)
    assert [holder.lod() for holder in holders[: len(lods)]] == lods


@pytest.mark.parametrize(("script", "paddle", "name"), MODELS)
def test_loaded_folded_and_compiled(models, place, script, paddle, name):
    folder = models(script, paddle) / name
    program = load_program(folder)
    folded = gg.fuse_bn(program)[0]
    assert "batch_norm" in set(op_types(program)) - set(op_types(folded))
    for run in (program, folded, gg.compile(program))[2 * (place != gg.CPUPlace()) :]:
        for feed, *expected in cases(folder, program):
            outputs = run(*feed.values())
            outputs = outputs if isinstance(outputs, list) else [outputs]
            assert_same([out.value().get_tensor() for out in outputs], *expected)


@pytest.mark.parametrize(("script", "paddle", "name"), MODELS)
def test_exported_to_onnx(models, on_cpu, tmp_path, script, paddle, name):
    folder = models(script, paddle) / name
    model = Exported(load_program(folder), tmp_path / "m.onnx")
    for feed, results, _ in cases(folder, model.program):
        for found, expected in zip(model(*feed.values()), results, strict=True):
            assert found.dtype == expected.dtype
            assert_close(found, expected, 2e-5)


@pytest.mark.parametrize("name", CLASSIC)
def test_run_by_an_executor(models, name):
    folder, executor = models(SCRIPT, "PADDLE_PYTHON") / name, fluid.Executor(gg.CPUPlace())
    with fluid.scope_guard(fluid.Scope()):
        program, _, fetches = fluid.io.load_inference_model(folder, executor, None, "__params__")
        for feed, *expected in cases(folder, program):
            assert_same(executor.run(program, feed, fetches, return_numpy=False), *expected)


def test_paddle_1_runs_the_folded_detectors(models, tmp_path):
    source = models(SCRIPT, "PADDLE_PYTHON")
    for name in CLASSIC:
        gg.fuse_bn(load_program(source / name))[0].save(tmp_path / name)
    with pytest.raises(UnsupportedOperatorError, match=r"generate_proposals: .* to a folder"):
        load_program(source / "cascade_rcnn").save(tmp_path / "m.pdmodel")
    subprocess.run([setting("PADDLE_PYTHON"), HERE / SCRIPT, "--run", tmp_path], check=True)
    for name in CLASSIC:
        before, after = (dict(np.load(x / name / "results.npz")) for x in (source, tmp_path))
        for key in before:
            assert_close(after[key], before[key], 2e-5)


@pytest.mark.parametrize("version", ["2.6.2", "3.3.1"])
def test_later_detectors_are_saved_for_later_paddles_only(models, on_cpu, tmp_path, version):
    batch = Batch(tmp_path, version)
    for name in CLASSIC[:2]:
        folder = models("export_detectors.py", PADDLES[1]) / name
        folded = gg.fuse_bn(load_program(folder))[0]
        with pytest.raises(UnsupportedOperatorError, match=r"generate_proposals_v2: .* \.pdmodel"):
            folded.save(tmp_path / "classic")
        for feed, results, _ in cases(folder, folded):
            folded.save(batch.expect(name, folded, feed.values(), results) / batch.file)
    assert batch.failures() == {}
