"""The norms and softmax of a backend against float64. Each check returns what the kernels gave."""

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.norms import Norm
from tests.backends.checks import assert_close, channels_last, sample, scattered, shifted, upload

#: Each activation's parameter, value and slope.
ACTIVATIONS = {
    None: (0.0, lambda z: z, np.ones_like),
    "relu": (0.0, lambda z: np.maximum(z, 0), lambda y: y > 0),
    "clip": (0.75, lambda z: np.clip(z, 0, 0.75), lambda y: (y > 0) & (y < 0.75)),
    "leaky_relu": (0.25, lambda z: np.maximum(z, z / 4), lambda y: np.where(y > 0, 1, 0.25)),
}
#: A shape, its channel axis, and how it lies in memory.
IMAGES = {
    "channels last": ((3, 72, 9, 11), 1, channels_last),
    "odd channels": ((2, 37, 13, 7), 1, channels_last),
    "planes": ((5, 3, 24, 45), 1, np.asarray),
    "odd planes": ((9, 5, 7, 7), 1, shifted),
    "wide rows": ((3, 1032), 1, np.asarray),
    "NHWC with gaps": ((2, 5, 3, 8), 3, scattered),
    "one channel": ((2311, 1), 1, np.asarray),
}
ROWS = [(7, 1), (3, 5, 8), (131, 19), (37, 200), (3, 4096), (3, 1001), (2, 8200), (2, 4099)]


def compare(backend, results, expected):
    found = [backend.to_host(result) for result in results]
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted)
    return found


def normalised(x, g, axes, epsilon):
    inverse = 1 / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    unit = (x - x.mean(axes, keepdims=True)) * inverse
    level, slope = g.mean(axes, keepdims=True), (g * unit).mean(axes, keepdims=True)
    return unit, (g - level - unit * slope) * inverse


def check_batch_norm(backend, rng, image, activation, dtype="float32"):
    shape, axis, arranged = IMAGES[image]
    parameter, activate, slope = ACTIVATIONS[activation]
    x, dy = arranged(sample(rng, shape, dtype) * 2 + 1), sample(rng, shape, dtype)
    vectors = np.abs(sample(rng, (4, shape[axis]))) * np.float32([[1], [-0.5], [1], [1]])
    norm = Norm(axis, *(upload(backend, v) for v in vectors), 0.01, activation, parameter)
    given, g = upload(backend, x), upload(backend, dy)
    assert backend.offers("batch_norm", given, axis)
    axes = tuple(a for a in range(x.ndim) if a != axis)
    scale, bias, mean, variance = (np.expand_dims(v, axes) for v in vectors.astype(np.float64))
    wide = x.astype(np.float64)

    y = backend.batch_norm(given, norm)
    inverse = 1 / np.sqrt(variance + 0.01)
    unit, passed = (wide - mean) * inverse, dy.astype(np.float64) * slope(backend.to_host(y))
    dx = passed * scale * inverse
    found = compare(
        backend,
        [y, *backend.batch_norm_grad(given, g, norm, False, True)],
        [activate(unit * scale + bias), dx, (passed * unit).sum(axes), passed.sum(axes)],
    )
    alone, *others = backend.batch_norm_grad(given, g, norm, False, False)
    assert others == [None, None]
    compare(backend, [alone], [dx])

    y, statistics = backend.batch_norm_training(given, norm, 0.9)
    assert arranged is scattered or layout.is_dense(y, layout.order_of(x))
    norm = norm._replace(mean=statistics.mean, variance=statistics.variance)
    passed = dy.astype(np.float64) * slope(backend.to_host(y))
    unit, dx = normalised(wide, passed * scale, axes, 0.01)
    seen = wide.mean(axes), wide.var(axes)
    moved = [0.9 * old.ravel() + 0.1 * new for old, new in zip((mean, variance), seen, strict=True)]
    sums = (passed * unit).sum(axes), passed.sum(axes)
    return found + compare(
        backend,
        [y, *statistics, *backend.batch_norm_grad(given, g, norm, True, True)],
        [activate(unit * scale + bias), *seen, *moved, dx, *sums],
    )


def check_layer_norm(backend, rng, shape, dtype="float32", weight="float32", arranged=np.asarray):
    x, dy = arranged(sample(rng, shape, dtype) * 2 + 1), arranged(sample(rng, shape, dtype))
    scale, bias = sample(rng, (2, np.prod(shape[1:])), weight)
    given, g, *vectors = (upload(backend, each) for each in (x, dy, scale, bias))
    assert backend.offers("layer_norm", given, 1)
    wide, passed = (each.astype(np.float64).reshape(len(x), -1) for each in (x, dy))
    unit, dx = normalised(wide, passed * scale, 1, 0.01)
    results = [backend.layer_norm(given, *vectors, 1, 0.01)]
    results += backend.layer_norm_grad(given, g, vectors[0], 1, 0.01, np.dtype(weight))
    results += [backend.layer_norm(given, None, None, 1, 0.01)]
    results += [backend.layer_norm_grad(given, g, None, 1, 0.01, None)[0]]
    expected = [(unit * scale + bias).reshape(shape), dx.reshape(shape)]
    expected += [(passed * unit).sum(0), passed.sum(0)]
    expected += [each.reshape(shape) for each in normalised(wide, passed, 1, 0.01)]
    return compare(backend, results, expected)


def log_softmax(x, floor=-np.inf):
    shifted = np.maximum(x.astype(np.float64) - x.max(-1, keepdims=True), floor)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def check_softmax(backend, rng, shape, logarithm, dtype="float32", arranged=np.asarray):
    x, dy = arranged(sample(rng, shape, dtype) * 3), arranged(sample(rng, shape, dtype))
    given = upload(backend, x)
    assert backend.offers("softmax", given, x.ndim - 1)
    y, logs = backend.softmax(given, -8.0, logarithm), log_softmax(x, -8)
    g, stored = dy.astype(np.float64), backend.to_host(y).astype(np.float64)
    if logarithm:
        expected = logs, g - np.exp(stored) * g.sum(-1, keepdims=True)
    else:
        expected = np.exp(logs), stored * (g - (g * stored).sum(-1, keepdims=True))
    return compare(backend, [y, backend.softmax_grad(y, upload(backend, dy), logarithm)], expected)


def check_cross_entropy(backend, rng, shape, labels, dtype="float32", arranged=np.asarray):
    x, dy = arranged(sample(rng, shape, dtype) * 3), sample(rng, (*shape[:-1], 1), dtype)
    if labels == "soft":
        label = (np.maximum(sample(rng, shape), 0) / shape[-1]).astype(dtype)
        weights = label.astype(np.float64)
    else:
        label = rng.integers(shape[-1], size=dy.shape).astype(labels)
        label.flat[1] = -7
        weights = (label == np.arange(shape[-1])) * 1.0
    given, label, logs = upload(backend, x), upload(backend, arranged(label)), log_softmax(x)
    assert backend.offers("cross_entropy", given, x.ndim - 1)
    loss, notes = backend.cross_entropy(given, label, -7, "a label")
    dx = backend.cross_entropy_grad(given, label, -7, notes, upload(backend, dy))
    slope = (np.exp(logs) - weights) * (labels == "soft" or weights.sum(-1, keepdims=True))
    return compare(backend, [loss, dx], [-(weights * logs).sum(-1, keepdims=True), dy * slope])


def check_rows(backend, rng, shape, dtype="float32", arranged=np.asarray):
    found = check_layer_norm(backend, rng, shape, dtype, arranged=arranged)
    for logarithm in (False, True):
        found += check_softmax(backend, rng, shape, logarithm, dtype, arranged)
    for labels in ("soft", "int64"):
        found += check_cross_entropy(backend, rng, shape, labels, dtype, arranged)
    return found


def check_extremes(backend, rng):
    """Means far from zero, an outlier first, constants, and values that are not finite."""
    x = sample(rng, (1040, 8))
    x[:, 0] += 1e4
    x[0, 1], x[:, 2], x[700, 3], x[5, 4] = 300, 1e6 + 0.5, np.nan, np.inf
    ones, zeros = (backend.from_host(np.full(8, n, "float32")) for n in (1, 0))
    with np.errstate(invalid="ignore"):
        variance = x.var(0, np.float64)
        unit = (x - x.mean(0, np.float64).astype(np.float32)) / np.sqrt(variance + 1e-5)
    rows = backend.from_host(x.T)
    for given in (backend.from_host(x), backend.transpose(rows, (1, 0))):
        y, found = backend.batch_norm_training(given, Norm(1, ones, zeros, zeros, ones, 1e-5), 0.9)
        np.testing.assert_allclose(backend.to_host(found.variance), variance, rtol=1e-5)
        assert_close(backend.to_host(y), unit)
    assert_close(backend.to_host(backend.layer_norm(rows, None, None, 1, 1e-5)), unit.T)

    inf = np.inf
    logits = np.float32([[0, -inf, -200, 0], [1, np.nan, 2, 3], [inf, 0, 0, 0], [-inf] * 4])
    given, floor = backend.from_host(logits), np.exp(-64) / 2
    y = backend.to_host(backend.softmax(given, -64.0, False))
    np.testing.assert_allclose(y, [[0.5, floor, floor, 0.5], *[[np.nan] * 4] * 3], rtol=1e-6)
    weights = backend.from_host(np.float32([[0, 0, 1, 0]] * 4))
    for label in (weights, backend.from_host(np.full((4, 1), 2))):
        loss = backend.to_host(backend.cross_entropy(given, label, -100, "a label")[0])
        assert_close(loss, np.array([[200 + np.log(2)], *[[np.nan]] * 3]))
