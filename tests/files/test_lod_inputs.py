"""The commands on a model whose input holds sequences."""

import json

import numpy as np
import pytest

from gpugraph import fluid
from tests.files.commands import fails, succeeds
from tests.support import normal

WORDS = normal(5, 3)


@pytest.fixture
def model(tmp_path):
    """Sums each sentence of each paragraph."""
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        sums = fluid.layers.sequence_pool(fluid.data("words", [None, 3], lod_level=2), "sum")
        executor = fluid.Executor(fluid.CPUPlace())
        fluid.io.save_inference_model(tmp_path / "model", ["words"], [sums], executor)
    return tmp_path / "model"


def arguments(model, *levels):
    offsets = {f"words.lod{i}": np.array(level) for i, level in enumerate(levels)}
    np.savez(model.parent / "in.npz", words=WORDS, **offsets)
    files = "--inputs", model.parent / "in.npz", "--outputs", model.parent / "out.npz"
    return "infer", model, *files, "--place", "cpu"


def test_inspect_shows_the_levels(model):
    assert json.loads(succeeds("inspect", model, "--json"))["inputs"][0]["lod_level"] == 2
    lines = [line.split() for line in succeeds("inspect", model).splitlines()]
    assert ["Input", "Type", "Shape", "LoD", "levels"] in lines
    assert ["words", "float32", "[-1,", "3]", "2"] in lines


def test_infer_takes_offsets(model):
    succeeds(*arguments(model, [0, 1, 3], [0, 2, 3, 5]), "--profile")
    found = np.load(model.parent / "out.npz")
    np.testing.assert_allclose(found["out0"], np.add.reduceat(WORDS, [0, 2, 3]), rtol=1e-6)
    assert found["out0.lod0"].tolist() == [0, 1, 3]


@pytest.mark.parametrize("last", [[2, 1, 2], [0, 2, 3, 6], [0.0, 2.0, 3.0, 5.0], [[0, 2, 3, 5]]])
def test_bad_offsets_are_explained(model, last):
    assert "offsets that rise from 0" in fails(*arguments(model, [0, 1, 3], last))


def test_missing_offsets_are_named(model):
    assert "no offsets named 'words.lod0'" in fails(*arguments(model))


def test_fuse_bn_makes_up_a_sequence(model):
    succeeds("fuse-bn", model, model.parent / "fused", "--place", "cpu")
