"""Every layer of `paddle.nn` and the common functions, as Paddle 2 and 3 export and run them."""

import functools
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import UnsupportedOperatorError
from gpugraph.ops.declare import OPERATORS
from tests.files.api_calls import CALLS
from tests.files.onnx_runtime import Exported
from tests.files.saved_cases import results
from tests.files.test_imported_models import PADDLES, setting
from tests.files.test_saved_in_paddle import Batch
from tests.support import op_types

pytestmark = pytest.mark.slow

#: What does not load, with a part of the message.
REFUSED = {
    "nn.RNNTLoss": "paddle.nn.RNNTLoss",
    "P.fft.fft(a)": "paddle.as_real",
    "P.i0": "i0",
    "P.unique(ids % 2, axis=0)": "whole slices",
    "P.concat([a, b], label": "axis is computed",
    **dict.fromkeys(("A.svd", "A.pinv"), "paddle.linalg.svd"),
    "A.qr": "paddle.linalg.qr",
    "A.eigvalsh": "paddle.linalg.eigvalsh",
}
#: Paddle 1.8's `log1p` loses small numbers, its sort is not stable, and it cannot copy int8.
BEYOND_PADDLE_1 = "P.asinh", "P.unique(ties", "(a * 9).astype('int8')"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The folder of each call that a release exports, and its report."""

    @functools.cache
    def export(paddle):
        root = tmp_path_factory.mktemp("api")
        script = Path(__file__).with_name("export_api.py")
        subprocess.run([setting(paddle), script, root], check=True, capture_output=True)
        report = json.loads((root / "report.json").read_text())
        made = {call: root / str(i) for i, call in enumerate(CALLS) if call not in report["failed"]}
        return made, report

    return export


def refusal(call):
    return next((cause for start, cause in REFUSED.items() if call.startswith(start)), None)


@functools.cache
def loaded(folder):
    """The program, and for each run its inputs and Paddle's results."""
    program = gg.load_program(folder)
    with np.load(folder / "results.npz") as arrays:
        runs = [
            (
                [arrays[f"x{run}_{name}"] for name in program.feed_names],
                [arrays[name] for name in arrays if name.startswith(f"y{run}")],
            )
            for run in "01"
        ]
    return program, runs


def compare(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * scale)
        else:
            np.testing.assert_array_equal(got, want)


def failures(folders, check):
    """By call, what went wrong in `check(call, program, runs)`."""
    found = {}
    for call, folder in folders.items():
        try:
            if not refusal(call):
                check(call, *loaded(folder))
        except Exception as error:
            found[call] = " ".join(str(error).split())[:300]
    return found


def test_every_layer_is_exported(exported):
    (_, older), (_, newer) = map(exported, PADDLES)
    assert {*older["left"], *newer["left"]} == {
        *("Layer", "RNNCellBase", "ParameterList", "ParameterDict")  # they compute nothing
    }
    neither = older["failed"].keys() & newer["failed"].keys()
    # The first needs a GPU. Of the second, Paddle's export drops the assignments in place.
    assert {call.partition("(")[0] for call in neither} == {
        "nn.SyncBatchNorm",
        "nn.AdaptiveLogSoftmaxWithLoss",
    }


@pytest.mark.parametrize("paddle", PADDLES)
def test_results_are_paddles(exported, place, paddle):
    def check(call, program, runs):
        for run, (inputs, expected) in zip((program, gg.compile(program)), runs, strict=True):
            compare(results(run, inputs), expected)

    assert failures(exported(paddle)[0], check) == {}


@pytest.mark.parametrize("paddle", PADDLES)
def test_the_rest_is_refused_by_name(exported, paddle):
    for call, folder in exported(paddle)[0].items():
        if cause := refusal(call):
            with pytest.raises(UnsupportedOperatorError, match=cause):
                gg.load_program(folder)


@pytest.mark.parametrize("version", ["1.8.5", "2.6.2"])
def test_paddle_runs_them_once_they_are_saved_again(exported, on_cpu, tmp_path, version):
    batch = Batch(tmp_path, version)

    def save(call, program, runs):
        inputs, expected = runs[1]
        if (1 if batch.file else 2) in {OPERATORS[type].saved_for for type in op_types(program)}:
            with pytest.raises(UnsupportedOperatorError, match="; save it to a"):
                program.save(tmp_path / "refused" / batch.file)
        elif batch.file:
            program.save(batch.expect(call, program, inputs, expected) / batch.file)
        elif not call.startswith(BEYOND_PADDLE_1):
            program.save(batch.expect(call, program, inputs, list(map(np.atleast_1d, expected))))

    assert failures(exported(PADDLES[1])[0], save) == {}
    assert batch.failures() == {}


def test_onnx_runtime_runs_them(exported, on_cpu, tmp_path):
    pytest.importorskip("onnxruntime")

    def check(call, program, runs):
        inputs, expected = runs[1]
        shapes = {name: x.shape for name, x in zip(program.feed_names, inputs, strict=True)}
        if {"viterbi_decode", "unique_with_counts"}.isdisjoint(op_types(program)):
            compare(Exported(program, tmp_path / "model.onnx", **shapes)(*inputs), expected)
        else:
            with pytest.raises(UnsupportedOperatorError, match="computes on the host"):
                gg.export_onnx(program, tmp_path / "model.onnx")

    assert failures(exported(PADDLES[1])[0], check) == {}
