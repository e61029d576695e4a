"""From Paddle 2 on, squeeze skips a listed axis that turns out longer than 1, even a free one."""

from dataclasses import replace

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.core.dtypes import VarType
from gpugraph.errors import ShapeError
from gpugraph.formats.paddle import importers
from gpugraph.graph.program import Var
from tests.files.test_importers import built, described, op
from tests.support import assert_close, normal, op_types

PADDLE_2 = 2006002
SHAPES = [(2, 3, 1, 1), (2, 3, 4, 1), (2, 3, 1, 5), (1, 3, 4, 5)]


def squeezed(x, *axes):
    return x.squeeze(tuple(axis for axis in axes if x.shape[axis] == 1))


@pytest.mark.parametrize("axes", [[2, 3], [-1, 2], [3]])
def test_a_free_axis_goes_only_if_its_length_is_one(place, axes):
    program = built(op("squeeze2", "x", "t", axes=axes), op("relu", "t"), version=PADDLE_2)
    for run in (program, gg.compile(program)):
        for x in (normal(*shape) for shape in SHAPES):
            expected = np.maximum(squeezed(x, *axes), 0)
            np.testing.assert_array_equal(run(x).numpy(), expected, strict=True)


def test_later_operators_see_the_axes_that_are_left(on_cpu, tmp_path):
    program = built(
        op("squeeze2", "x", "a", axes=[2]),
        op("squeeze2", "a", "b", axes=[2]),
        op("softmax", "b", axis=-1),
        version=PADDLE_2,
    )
    program.save(tmp_path / "model.pdmodel")
    for run in (program, gg.load_program(tmp_path)):
        for x in (normal(*shape) for shape in SHAPES):
            powers = np.exp(squeezed(squeezed(x, 2), 2).astype(float))
            assert_close(run(x).numpy(), powers / powers.sum(-1, keepdims=True))


@pytest.mark.parametrize(
    "later", [op("log_softmax", "t", axis=-1), op("transpose2", "t", axis=[1, 0])], ids=str
)
def test_an_axis_that_a_later_operator_counts_on_losing_must_be_one(on_cpu, later):
    program = built(op("squeeze2", "x", "t", axes=[2, 3]), later, version=PADDLE_2)
    assert "if" not in op_types(program)
    assert len(program(normal(2, 3, 1, 1)).shape) == 2
    with pytest.raises(ShapeError, match="expected length 1"):
        program(normal(2, 3, 4, 5))


def test_paddle_1_refuses_a_longer_axis(on_cpu):
    with pytest.raises(ShapeError, match="expected length 1"):
        built(op("squeeze2", "x", axes=[2]))(normal(2, 3, 4, 5))


def test_a_length_that_a_file_states_is_not_baked_in(on_cpu):
    description = described(
        op("shape", {"Input": "x"}, "size"), op("fill_constant", {"ShapeTensor": "size"}, dtype=5)
    )
    example = replace(description, vars={"x": Var("x", (1, 3, 12, 12), VarType.FP32)})
    assert importers.build(example, {})(normal(2, 3, 4, 5)).shape == [2, 3, 4, 5]
