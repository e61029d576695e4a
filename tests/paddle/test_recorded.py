"""Layers, training and declarations against what Paddle 1.8.5 gave."""

import os
import subprocess

import numpy as np
import pytest

from gpugraph import fluid
from gpugraph.formats.paddle.exporters.detection import MODERN_PARTS
from gpugraph.graph.control import CONTROL_OPERATORS
from gpugraph.ops.declare import OPERATORS
from tests.paddle import networks, recordings
from tests.paddle.record import CORE_OPS, RECORDED, signature
from tests.support import assert_close


@pytest.mark.parametrize("optimizer", networks.optimizers(fluid))
def test_training_follows_paddle(place, optimizer):
    expected = recordings.arrays("training", optimizer)
    actual = networks.train(fluid, optimizer)
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose(actual["losses"], expected["losses"], rtol=2e-5)
    for name in expected:
        assert_close(actual[name], expected[name], 1e-4)


def test_names_and_first_values_are_paddles(place):
    expected = recordings.facts("layers")
    actual = networks.describe(networks.zoo(fluid))
    for key in ("layers", "parameters", "state"):
        assert actual[key] == expected[key]
    for name, percentiles in expected["percentiles"].items():
        # Two draws of a few thousand numbers differ by up to 4% of their range.
        spread = percentiles[-1] - percentiles[0]
        np.testing.assert_allclose(actual["percentiles"][name], percentiles, atol=0.06 * spread)


#: Paddle 1.8.5 lacks these.
LATER = {"check", *CONTROL_OPERATORS, *(t for t, x in OPERATORS.items() if x.saved_for == 2)}
LATER |= {"quantize_linear", "dequantize_linear"}
CLASSIC = [OPERATORS[type] for type in OPERATORS if type not in LATER]


@pytest.mark.parametrize("declared", CLASSIC, ids=lambda declared: declared.type)
def test_declaration_is_part_of_paddles(declared):
    paddle = recordings.facts("operators")[declared.type]
    later = MODERN_PARTS.get(declared.type, set())
    for side in ("inputs", "outputs"):
        slots = {s.name: s.many for s in getattr(declared, side) if s.name not in later}
        assert slots.items() <= paddle[side].items()
    for name in declared.attributes.keys() - later:
        default = declared.defaults.get(name)
        default = list(default) if isinstance(default, tuple) else default
        assert default == pytest.approx(paddle["attributes"][name]), name


def test_signatures_are_paddles():
    recorded, compared = recordings.facts("signatures"), 0
    for path, expected in recorded.items():
        module, name = path.split(".")
        # Only `TracedLayer.trace` makes one; Paddle's constructor takes its own internals.
        if callable(vars(getattr(fluid, module)).get(name)) and name != "TracedLayer":
            actual = signature(getattr(getattr(fluid, module), name))
            # Ours may add arguments at the end, such as `name`, and defaults where there are none.
            actual = [ours[: len(theirs)] for ours, theirs in zip(actual, expected, strict=False)]
            assert actual[: len(expected)] == expected, path
            compared += 1
    assert compared > 120


@pytest.mark.slow
@pytest.mark.skipif("PADDLE_PYTHON" not in os.environ, reason="needs a Python with Paddle 1.8.5")
def test_recordings_are_what_paddle_gives(tmp_path):
    command = [os.environ["PADDLE_PYTHON"], "-m", "tests.paddle.record", "--to", str(tmp_path)]
    subprocess.run(command, check=True, cwd=RECORDED.parents[2])
    for path in RECORDED.glob("*.npz"):
        with np.load(path) as stored, np.load(tmp_path / path.name) as fresh:
            assert sorted(stored) == sorted(fresh)
            for name in stored:
                if stored[name].dtype.kind == "f":
                    assert_close(stored[name], fresh[name], 1e-4)
                else:
                    np.testing.assert_array_equal(stored[name], fresh[name], name)
    for path in {*RECORDED.glob("*.json"), CORE_OPS} - {RECORDED / "layers.json"}:
        assert (tmp_path / path.name).read_text() == path.read_text()
