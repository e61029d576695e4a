"""Tensor functions where Paddle 1.8.5 fails or is wrong, against NumPy; and their errors."""

from collections import Counter

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors
from gpugraph.fluid import layers as L
from tests.support import assert_close, normal, variable


def whole(values):
    return gg.to_variable(np.array(values, "int64"))


def test_defined_values_where_paddle_gives_others(place):
    values = normal(3, 3)
    x = variable(values)
    assert_close(L.clamp(x, max=0.5).numpy(), np.minimum(values, 0.5))
    assert_close(L.cross(x, x * x, 0).numpy(), np.cross(values, values**2, axis=0))
    assert L.trace(x, 5).numpy().tolist() == [0]
    assert L.clip_by_norm(x * 0, 1.0).numpy().tolist() == np.zeros((3, 3)).tolist()
    extremes = np.array([[1000, 999], [-np.inf, -np.inf], [np.inf, 0]], "float32")
    assert_close(L.logsumexp(variable(extremes), 1).numpy(), np.logaddexp(*extremes.T))
    for a, b in ((np.inf, np.inf), (1, np.inf), (np.inf, 1), (-np.inf, np.inf)):
        assert bool(L.allclose(variable([a]), variable([b]))) == np.allclose(a, b)
    columns = L.nonzero(variable(values[None] > 0), as_tuple=True)
    assert [c.numpy().ravel().tolist() for c in columns] == np.argwhere(values[None] > 0).T.tolist()
    L.dist(x, gg.to_variable(values)).backward()
    assert not x.gradient().any()


def test_empty_inputs(place):
    x, nothing, rows = variable(normal(3, 2)), whole([]), variable(np.zeros((0, 2)))
    assert_close(L.scatter(x, nothing, rows).numpy(), x.numpy())
    assert_close(L.scatter_nd_add(x, L.reshape(nothing, [-1, 1]), rows).numpy(), x.numpy())
    assert L.index_select(x, nothing, 1).shape == [3, 0]
    for out in (L.roll(rows, 1, 0), L.reverse(rows, [0, 1]), L.tril(rows), L.eye(0, 2)):
        assert out.shape == [0, 2]
    assert [out.shape for out in L.unique_with_counts(nothing)] == [[0]] * 3
    assert [bool(test(rows)) for test in (L.is_empty, L.isfinite, L.has_nan)] == [True, True, False]


def test_samples_lie_in_their_distribution_and_carry_gradients(place):
    gg.seed(0)
    drawn = L.Uniform(2.0, 5.0).sample([4000]).numpy()
    np.testing.assert_allclose(np.percentile(drawn, [0, 50, 100]), [2, 3.5, 5], atol=0.1)
    loc, scale = variable([[-10], [10]]), variable([1, 2, 3])
    drawn = L.Normal(loc, scale).sample([2000])
    noise = (drawn.numpy() - loc.numpy()) / scale.numpy()
    np.testing.assert_allclose([noise.mean(0), noise.std(0) - 1], np.zeros((2, 2, 3)), atol=0.1)
    drawn.backward()
    assert loc.gradient().tolist() == [[6000], [6000]]
    assert_close(scale.gradient(), noise.sum((0, 1)), 1e-3)


def test_randperm_favours_no_position(on_cpu):
    gg.seed(0)
    orders = np.array([L.randperm(4).numpy() for _ in range(1000)])
    np.testing.assert_allclose((orders[..., None] == np.arange(4)).mean(0), 0.25, atol=0.05)


def test_print_shows_values_and_gradients(place, capsys, monkeypatch):
    # The counts last as long as the process, which runs these lines once for each place.
    monkeypatch.setattr("gpugraph.fluid.layers._callbacks._printed", Counter())
    x = variable([[1, 2, 3]])
    x.name = "x"
    for _ in range(3):
        y = L.Print(x, first_n=1, message="here", summarize=2, print_tensor_type=False)
        (y * y).backward()
    assert capsys.readouterr().out.splitlines() == [
        *("here", "Tensor[x]", "\tshape: [1, 3]", "\tdata: 1.0, 2.0"),
        *("here", "Tensor[x@GRAD]", "\tshape: [1, 3]", "\tdata: 2.0, 4.0"),
    ]
    assert x.gradient().tolist() == [[2, 4, 6]]
    L.Print(x, print_phase="backward")
    assert not capsys.readouterr().out


def test_py_func_gets_all_gradients_in_one_call(place):
    a, b, calls = variable([1, 2]), variable([3, 5]), []
    outs = [L.create_tensor("float32"), L.create_tensor("float32"), L.create_tensor("int64")]

    def backward(a, b, total, d_product, d_total, d_best):
        calls.append(total.tolist())
        return d_product * b + d_total, d_product * a

    product, total, best = L.py_func(
        lambda a, b: (a * b, a.sum(keepdims=True), b.argmax(keepdims=True)),
        [a, b],
        outs,
        backward,
        skip_vars_in_backward_input=outs[::2],
    )
    assert (product.numpy().tolist(), best.numpy().tolist()) == ([3, 10], [1])
    (L.reduce_sum(product) * 2 + total * 10).backward()
    assert (a.gradient().tolist(), b.gradient().tolist(), calls) == ([16, 20], [2, 4], [[3]])
    assert L.py_func(np.tanh, a, L.create_tensor("float32")).stop_gradient


OUTSIDE = {
    "scatter": lambda x, i: L.scatter(x, i, x[:2]),
    "scatter ": lambda x, i: L.scatter(x, i, x[:2], overwrite=False),
    "scatter_nd_add": lambda x, i: L.scatter_nd_add(x, L.reshape(i, [1, 2]), x[0, 0]),
    "index_select": lambda x, i: L.index_select(x, i, 1),
    "index_sample": lambda x, i: L.index_sample(x[:1], L.reshape(i, [1, 2])),
    "multiplex": lambda x, i: L.multiplex([x[:2], x[1:]], L.reshape(i, [2, 1])),
    "shard_index": lambda x, i: L.shard_index(L.reshape(i, [2, 1]), 3, 2, 0),
}


@pytest.mark.parametrize("index", [3, -1])
@pytest.mark.parametrize("name", OUTSIDE)
def test_an_index_out_of_range_raises(place, name, index):
    with pytest.raises(errors.OutOfRangeError, match=name.strip()):
        OUTSIDE[name](variable(normal(3, 3)), whole([0, index])).numpy()


MISTAKES = {
    "to multiply X": lambda x: L.addmm(x, x, x),
    "does not broadcast to the product": lambda x: L.addmm(x, x, L.t(x)),
    "length 3 on axis 0": lambda x: L.cross(x, x, 0),
    "does not lie inside X": lambda x: L.crop_tensor(x, [2, 2], [0, 2]),
    "does not fit in X": lambda x: L.random_crop(x, [4]),
    "one part of X per index": lambda x: L.scatter(x, whole([0]), x),
    "one for each of": lambda x: L.roll(x, [1, 2], 0),
    "groups of 2": lambda x: L.maxout(L.reshape(x, [2, 3, 1, 1]), 2),
    "min, max or both": L.clamp,
    "low is 3 and high is 3": lambda x: L.randint(3, 3),
    "int32 cannot hold": lambda x: L.randint(2**32, dtype="int32"),
    "device is 'tpu'": lambda x: L.randn([1], device="tpu"),
    "has no value": lambda x: L.create_tensor("float32") + 1,
    "expected one element": lambda x: L.cond(x > 0, print),
    "the array has 0 items": lambda x: L.array_write(x, whole([1])),
    "body gave 2 values": lambda x: L.while_loop(lambda x: x[0, 0] < 9, lambda x: (x, x), [x]),
    "must all be Tensors": lambda x: L.Normal(x, 1.0),
    "Categorical has no sample": lambda x: L.Categorical(x).sample(),
    "Python's `if`": lambda x: L.Switch(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(on_cpu, message):
    with pytest.raises(errors.Error, match=message):
        MISTAKES[message](variable(normal(2, 3)))
