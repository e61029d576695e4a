"""Real Paddle loads what we save, and computes our results."""

import os
import re
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import TraceWarning
from gpugraph.fluid import layers as L
from gpugraph.fluid.dygraph import jit
from gpugraph.formats.paddle.programs import load_program
from tests.files.baked_cases import CASES as BAKED
from tests.files.saved_cases import SAMPLES, classifier, is_refused, results, save_quietly, traced
from tests.support import Net, assert_close, normal

pytestmark = pytest.mark.slow

GOLDEN = Path(__file__).parents[1] / "golden" / "inference"
TARGETS = {
    "1.8.5": ("PADDLE_PYTHON", "executor", ""),
    "2.6.2": ("PADDLE2_PYTHON", "executor", "m.pdmodel"),
    "3.3.1": ("PADDLE3_PYTHON", "predictor", "m.pdmodel"),
}
OCR_SHAPES = {"det": (1, 3, 96, 128), "rec": (2, 3, 48, 160), "cls": (2, 3, 48, 192)}


class Batch:
    """Models that one Paddle process runs, since it takes long to start."""

    def __init__(self, root, version):
        variable, self.how, self.file = TARGETS[version]
        self.python = os.environ.get(variable) or pytest.skip(f"{variable} is not set")
        self.root, self.cases = root, []

    def expect(self, name, program, inputs, expected, tolerance=1e-4):
        """A folder for a model that gives `expected`, or an error if that is None."""
        folder = self.root / f"{len(self.cases):04}"
        folder.mkdir()
        np.savez(folder / "feeds.npz", **dict(zip(program.feed_names, inputs, strict=True)))
        self.cases.append((name, folder, expected, tolerance))
        return folder

    def add(self, name, program, inputs, tolerance=1e-4):
        if is_refused(program, self.file):
            return
        folder = self.expect(name, program, inputs, results(program, inputs), tolerance)
        save_quietly(program, folder / self.file)

    def failures(self):
        script = Path(__file__).with_name("run_in_paddle.py")
        command = [self.python, str(script), self.how, str(self.root)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-2000:]
        found = {}
        for name, folder, expected, tolerance in self.cases:
            error = folder / "error.txt"
            if error.exists() or expected is None:
                cause = error.read_text() if error.exists() else "it ran"
                if expected is not None or not re.search("reshape|broadcast|squeeze", cause, re.I):
                    found[name] = cause
                continue
            try:
                actual = list(np.load(folder / "results.npz").values())
                for got, want in zip(actual, expected, strict=True):
                    assert got.dtype == want.dtype, got.dtype
                    if want.dtype.kind == "f":
                        assert_close(got, want, tolerance)
                    else:
                        np.testing.assert_array_equal(got, want, strict=True)
            except AssertionError as difference:
                found[name] = str(difference)
        return found


def add_layers(batch):
    net, x = classifier(), normal(4, 3, 9, 11, seed=1)
    example = gg.to_variable(normal(2, 3, 8, 8))
    program = gg.trace(net, example, ["image"], ["probabilities", "logits"])[1]
    batch.add("traced", program, [x])
    batch.add("folded", gg.fuse_bn(program)[0], [x])
    sampler = Net(lambda net, x: L.affine_grid(x[:, :2, 0, :3], x.shape))
    batch.add("grid of one row", gg.trace(sampler, example)[1], [normal(1, 3, 1, 5)])
    if not batch.file:
        layer, eager = jit.TracedLayer.trace(net, [example])[1], results(program, [x])
        layer.save_inference_model(batch.expect("TracedLayer", layer.program, [x], eager))
        jit.save(net, batch.expect("jit.save", layer.program, [x], eager), [example])


def add_baked_sizes(batch):
    for name, case in BAKED.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TraceWarning)
            program = case.program()
        for i, x in enumerate([*case.good, *case.bad]):
            expected = [case.expected(x)] if i < len(case.good) else None
            program.save(batch.expect(f"{name} {i}", program, [x], expected) / batch.file)


@pytest.mark.parametrize("version", TARGETS)
def test_paddle_gives_our_results(on_cpu, tmp_path, version):
    batch = Batch(tmp_path, version)
    for sample in SAMPLES:
        # That sample scales by a subnormal number, which the predictor flushes to 0.
        if (sample.name, batch.how) != ("pool2d with empty windows", "predictor"):
            batch.add(sample.name, traced(sample), sample.arrays(batch=5))
    add_layers(batch)
    add_baked_sizes(batch)
    for name in ("v18_two_inputs", "v26_resnet", "v33_resnet"):
        program, feeds = load_program(GOLDEN / name), np.load(GOLDEN / f"{name}.feeds.npz")
        batch.add(name, gg.fuse_bn(program)[0], [feeds[feed] for feed in program.feed_names])
    assert batch.failures() == {}


def test_paddle_2_loads_a_saved_program_as_a_layer(on_cpu, tmp_path):
    batch = Batch(tmp_path, "2.6.2")
    batch.how = "layer"
    add_layers(batch)
    for sample in SAMPLES:
        if sample.name.startswith(("elementwise_sub", "Conv2DTranspose", "round")):
            batch.add(sample.name, traced(sample), sample.arrays(batch=5))
    assert batch.failures() == {}


@pytest.mark.parametrize("version", TARGETS)
def test_paddle_runs_folded_ocr_models(on_cpu, tmp_path, version):
    batch = Batch(tmp_path, version)
    root = os.environ.get("GPUGRAPH_PPOCR") or pytest.skip("GPUGRAPH_PPOCR is not set")
    for kind, shape in OCR_SHAPES.items():
        (model,) = Path(root).rglob(f"*_{kind}_infer")
        program, x = load_program(model), normal(*shape)
        folded, _ = gg.fuse_bn(program)
        folded.save(batch.expect(kind, folded, [x], results(program, [x]), 1e-3) / batch.file)
    assert batch.failures() == {}
