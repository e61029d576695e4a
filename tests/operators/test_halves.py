"""Float16 inputs whose sums, counts or positions float16 cannot hold, against float64."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.fluid import dygraph, layers
from tests.support import assert_close, normal, variable

#: Of more than 65,504 elements.
LARGE, ROWS = normal(300, 300), 20 * normal(2, 512)


def zeros(*shape):
    return gg.to_variable(np.zeros(shape, "int64"))


def like(x, values):
    return variable(np.asarray(values, "float16"), x.numpy().dtype)


def spectral(x):
    gg.seed(1)
    return layers.spectral_norm(x, power_iters=30)


def deformed(x):
    offsets = like(x, np.full((1, 2, *x.shape[2:]), 0.3))
    ones = gg.fluid.initializer.Constant(1.0)
    return layers.deformable_conv(x, offsets, None, 1, 1, param_attr=ones, modulated=False)


CASES = {
    "mean": (LARGE, lambda x: 1000 * layers.mean(x)),
    "reduce_mean": (LARGE[None], lambda x: 1000 * layers.reduce_mean(x, [1, 2])),
    "global pool2d": (
        LARGE[None, None],
        lambda x: 1000 * layers.pool2d(x, pool_type="avg", global_pooling=True),
    ),
    "adaptive_pool2d": (LARGE[None, None], lambda x: 1000 * layers.adaptive_pool2d(x, 1, "avg")),
    "pool2d": (LARGE[None, None], lambda x: 1000 * layers.pool2d(x, 299, "avg")),
    "layer_norm": (LARGE[None], lambda x: layers.layer_norm(x, False, False)),
    "batch_norm": (LARGE[None, None], layers.batch_norm),
    "mse_loss": (LARGE, lambda x: 1000 * layers.mse_loss(x, like(x, LARGE.T))),
    "l2_normalize": (ROWS, lambda x: layers.l2_normalize(x, 1)),
    "l2_normalize of small": (1e-4 * normal(2, 8), lambda x: layers.l2_normalize(x, 1)),
    "clip_by_norm": (LARGE, lambda x: layers.clip_by_norm(x, 1.0)),
    "dist": (LARGE, lambda x: layers.dist(x, like(x, LARGE.T))),
    "kldiv_loss": (LARGE, lambda x: layers.kldiv_loss(x, like(x, abs(LARGE.T)))),
    "normalised sigmoid loss": (
        100 * LARGE,
        lambda x: layers.sigmoid_cross_entropy_with_logits(x, x * 0, normalize=True),
    ),
    "NLLLoss": (
        -abs(normal(2, 2, 200, 200)),
        lambda x: dygraph.NLLLoss()(x, zeros(2, 200, 200)),
    ),
    "bpr_loss": (9 * normal(2, 50000), lambda x: layers.bpr_loss(x, zeros(2, 1))),
    "dice_loss": (
        abs(normal(1, 300, 300, 2)),
        lambda x: layers.dice_loss(x, zeros(1, 300, 300, 1)),
    ),
    "npair_loss": (ROWS / 2, lambda x: layers.npair_loss(x, like(x, normal(2, 512)), zeros(2))),
    "fsp_matrix": (abs(normal(1, 2, 256, 256)), lambda x: layers.fsp_matrix(x, x)),
    "lrn": (300 * normal(1, 5, 2, 2), layers.lrn),
    "gelu": (300 * normal(50), lambda x: layers.gelu(x, True)),
    "logsumexp": (LARGE / 100, layers.logsumexp),
    "log_softmax": (20 * normal(2, 5) % 50, layers.log_softmax),
    "spectral_norm": (100 + 20 * normal(8, 8), spectral),
    "grid_sampler": (
        normal(1, 1, 4, 1500),
        lambda x: layers.grid_sampler(x, like(x, normal(1, 3, 3, 2) / 2)),
    ),
    "deformable_conv": (normal(1, 1, 2, 1500), deformed),
}


@pytest.mark.parametrize("name", CASES)
def test_float16_follows_float64(on_cpu, name):
    values, function = CASES[name]
    found = []
    for dtype in ("float16", "float64"):
        x = variable(values.astype("float16"), dtype)
        out = function(x)
        assert out.numpy().dtype == dtype
        # Unequal weights, and large enough that the gradients of means are not subnormal.
        weights = 5 + normal(*out.shape)
        (out * like(out, weights)).backward()
        found.append([out.numpy(), x.gradient()])
    (value, gradient), (exact, exact_gradient) = found
    assert_close(value, exact, 5e-3)
    assert (gradient is None) == (exact_gradient is None)
    if gradient is not None:
        assert_close(gradient, exact_gradient, 5e-3)


def test_a_certain_prediction_has_a_bin(on_cpu):
    chances = variable([[0, 1], [0.75, 0.25]], "float16")
    assert float(layers.auc(chances, gg.to_variable(np.array([[1], [0]])))[0]) == 1
