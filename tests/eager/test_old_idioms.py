"""What programs for Paddle 1.6 and 1.7, and notebooks, do with tensors and guards."""

import gc

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.porting import truth
from tests.support import assert_close, variable


def test_a_guard_that_is_entered_and_dropped_lasts():
    with gg.guard(gg.CPUPlace()):
        fluid.dygraph.guard(gg.CPUPlace()).__enter__()
        fluid.Linear(1, 1)
        gc.collect()
        assert fluid.Linear(1, 1).full_name() == "linear_1"
    assert not fluid.in_dygraph_mode()


def test_a_guard_decorates():
    @gg.guard(gg.CPUPlace())
    def names(depth):
        return [fluid.Linear(1, 1).full_name(), *(names(depth - 1) if depth else [])]

    assert names(1) == names(1) == ["linear_0"] * 2
    assert not fluid.in_dygraph_mode()


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
@pytest.mark.parametrize("size", [0, 2])
def test_only_one_number_has_a_truth(on_cpu, dtype, size):
    with pytest.raises(errors.ShapeError, match="only a tensor of one element"):
        bool(gg.to_variable(np.zeros(size, dtype)))


def test_ported_programs_test_for_presence_but_not_with_a_comparison(on_cpu, monkeypatch):
    monkeypatch.setattr(gg.Tensor, "__bool__", gg.Tensor.__bool__)  # to restore it
    truth.allow_presence_tests()
    zeros = variable([0, 0])
    assert zeros
    assert zeros.astype("int64")
    assert [bool(x) for x in (zeros[0], zeros, zeros[0])] == [False, True, True]
    with pytest.raises(errors.ShapeError, match="only a tensor of one element"):
        bool(zeros > 1)


def test_masks_and_integers_take_the_type_on_their_left(place):
    x, counts = variable([1.5, -2]), gg.to_variable(np.array([2, 3]))
    y = x * (x > 0) / counts
    y.backward()
    assert_close(y, [0.75, 0])
    assert_close(x.gradient(), [0.5, 0])
    assert (counts == counts.astype("int32")).numpy().all()
    for lossy in (lambda: counts * x, lambda: counts.astype("int32") + counts):
        with pytest.raises(errors.DTypeError):
            lossy()


def test_the_inner_tensor(on_cpu):
    x = variable([3])
    (x * x).backward()
    assert_close(np.array(x._ivar._grad_ivar().value().get_tensor()), [6])


def test_prelu_takes_its_channels_from_the_input_shape(on_cpu):
    shape = [2, 3, 4, 5]
    assert fluid.PRelu("channel", shape).weight.shape == [1, 3, 1, 1]
    assert fluid.PRelu("channel", input_shape=shape).weight.shape == [1, 3, 1, 1]
    assert fluid.PRelu("element", shape).weight.shape == [1, 3, 4, 5]
