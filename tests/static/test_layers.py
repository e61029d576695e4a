"""What only gpugraph has to say about layers in static graphs: plans and messages."""

import numpy as np
import pytest

from gpugraph import errors, fluid
from gpugraph.fluid import layers
from gpugraph.static import runs


def by_own_shape(x, label):
    size = layers.shape(x)
    image = layers.resize_bilinear(layers.reshape(x, [size[0], 1, size[1], 1]), [size[1] * 2, 2])
    return image + layers.fill_constant([size[0], 1, 1, 1], "float32", 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, label: layers.auc(layers.softmax(x), label)[0],
        lambda x, label: layers.accuracy(x, label),
        lambda x, label: layers.mean_iou(label, label, 2)[0],
        lambda x, label: layers.scale(x, layers.mean(x)),
        lambda x, label: layers.range(0, layers.shape(x)[0], 1, "int64"),
        by_own_shape,
    ],
    ids=["auc", "accuracy", "mean_iou", "scale", "range", "sizes"],
)
def test_recurring_runs_are_planned(session, monkeypatch, build):
    out = build(fluid.data("x", [None, 2]), fluid.data("label", [None, 1], "int64"))
    session.start()
    feed = {"x": session.floats(4, 2), "label": np.array([[0], [1], [1], [0]])}
    first, *_ = [session.run(feed, [out]) for _ in range(4)]
    monkeypatch.setattr(runs, "interpret", lambda *args: pytest.fail("it was interpreted"))
    np.testing.assert_allclose(session.run(feed, [out]), first, rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, n: layers.concat([x, x], n), "must be known when the program is built.* n"),
        (lambda x, n: layers.leaky_relu(x, n), "must be known when the program is built"),
        (lambda x, n: layers.unstack(x), "axis 0 is not known yet; give num"),
        (lambda x, n: x[::n], "needs a start and an end"),
        (lambda x, n: layers.fc(layers.transpose(x, [1, 0]), 2), "fc.*-1"),
    ],
)
def test_what_must_be_known_while_building(session, build, message):
    with pytest.raises(errors.Error, match=message):
        build(fluid.data("x", [None, 2]), fluid.data("n", [1], "int32"))


def test_a_constant_that_was_overwritten_is_no_longer_known(session):
    x, axis = fluid.data("x", [2, 2]), layers.fill_constant([1], "int32", 0)
    assert layers.concat([x, x], axis).shape == (4, 2)
    layers.increment(axis)
    with pytest.raises(errors.ArgumentTypeError, match="must be known"):
        layers.concat([x, x], axis)


def test_sizes_from_a_variable_whose_own_length_is_unknown(session):
    x, size = fluid.data("x", [None, 3, 2, 2]), fluid.data("size", [None], "int32")
    resized, filled = layers.resize_nearest(x, size), layers.zeros(size, "float32")
    assert resized.shape == (-1, 3, -1, -1)
    # Not even the rank of `filled` is known, which a reshape settles.
    rows = layers.reshape(filled, [-1, 4])
    assert rows.shape == (-1, 4)
    feed = {"x": session.floats(1, 3, 2, 2), "size": np.array([4, 6], "int32")}
    assert [a.shape for a in session.run(feed, [resized, rows])] == [(1, 3, 4, 6), (6, 4)]


def test_a_distribution_samples_for_a_batch_of_unknown_size(session):
    loc = fluid.data("loc", [None, 2])
    drawn = layers.Normal(loc, layers.zeros_like(loc)).sample([3])
    assert drawn.shape == (3, -1, 2)
    values = session.floats(5, 2)
    np.testing.assert_array_equal(session.run({"loc": values}, [drawn])[0], [values] * 3)
