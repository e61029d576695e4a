"""Random functions and distributions. Statistics are rounded, well clear of any boundary."""

import numpy as np

COUNT = 8000


def _tensor(paddle, values, trained=False):
    x = paddle.fluid.dygraph.to_variable(np.array(values, "float32"))
    x.stop_gradient = not trained
    return x


def _described(x):
    return str((x.shape, x.numpy().dtype.name))


def _moments(x, axis=None):
    return np.round([x.numpy().mean(axis), x.numpy().std(axis)], 1).astype("float32") + 0


def _shares(x):
    return np.round(np.bincount(x.numpy().ravel()) / x.numpy().size, 1)


def integers(paddle):
    L = paddle.fluid.layers
    below, between = L.randint(5, shape=[COUNT]), L.randint(-3, 2, [2, 500], dtype="int32")
    wide = L.randint(0, 2**31 - 1, [COUNT]).numpy()
    seeded = [L.randint(0, 99, [9], seed=seed).numpy().tolist() for seed in (4, 4, 0, 0)]
    orders = [L.randperm(40, seed=seed).numpy().tolist() for seed in (4, 4, 0, 0)]
    return {
        "kinds": list(
            map(_described, (below, between, L.randint(3), L.randperm(4, dtype="int32")))
        ),
        "shares": _shares(below),
        "values": np.unique(between.numpy()),
        "high and low bits": np.round([(wide >> 30).mean(), (wide % 2).mean()], 1),
        "repeats": [draws[i] == draws[i + 1] for draws in (seeded, orders) for i in (0, 2)],
        "order": sorted(orders[2]),
        "stop_gradient": [below.stop_gradient, L.randint(3, stop_gradient=True).stop_gradient],
    }


def reals(paddle):
    L = paddle.fluid.layers
    like = _tensor(paddle, np.zeros((2, COUNT)))
    normal = L.randn([2, COUNT], dtype="float64", stop_gradient=False)
    uniform = L.uniform_random_batch_size_like(like, [3, 1], "float64", 1, 1, min=2.0, max=3.4)
    gaussian = L.gaussian_random_batch_size_like(like, [-1, COUNT], mean=-2.0, std=0.5, seed=3)
    plain = [L.uniform_random([COUNT], max=0.4), L.gaussian_random([COUNT], 1.0, 0.3, 2, "float64")]
    return {
        "kinds": list(map(_described, (normal, uniform, gaussian, L.randn([1]), *plain))),
        "moments": [_moments(x) for x in (normal, uniform, gaussian, *plain)],
        "stop_gradient": [normal.stop_gradient, L.randn([1]).stop_gradient],
    }


def classes(paddle):
    L = paddle.fluid.layers
    rows = _tensor(paddle, np.tile([0.1, 0, 0.6, 0.3, 0], (COUNT, 1)))
    drawn = L.sampling_id(rows)
    fixed = _tensor(paddle, [[0.1, 0.1, 0.1], [0.3, 0.7, 0], [0.6, 0.2, 0.2]])
    return {
        "kind": _described(drawn),
        "shares": _shares(drawn),
        "values": np.unique(drawn.numpy()),
        "within bounds": L.sampling_id(fixed, min=0.4, max=0.5, seed=7, dtype="int64"),
    }


def crops(paddle):
    L = paddle.fluid.layers
    image = np.arange(24).reshape(2, 3, 4)
    images = _tensor(paddle, np.tile(image, (400, 1, 1, 1)))
    parts = L.random_crop(images, [2, 2, 2]).numpy()
    seed = L.fill_constant([1], "int64", 5)
    seeded = [L.random_crop(images, [2, 2], each).numpy() for each in (3, 3, seed, seed)]
    return {
        "corners": np.unique(parts[:, 0, 0, 0]),
        "from the corner": np.unique(parts - parts[:, :1, :1, :1], axis=0),
        "repeats": [np.array_equal(seeded[i], seeded[i + 1]) for i in (0, 2)],
    }


def normal_distribution(paddle):
    L = paddle.fluid.layers
    loc, scale = _tensor(paddle, [[0.5, -1], [2, 0]], True), _tensor(paddle, [0.7, 2], True)
    own, other = L.Normal(loc, scale), L.Normal([1.0, 0.0], np.array([[0.5], [3.0]], "float32"))
    found = {
        "log_prob": own.log_prob(_tensor(paddle, [[0, 1], [2, -3]])),
        "entropy": own.entropy(),
        "kl_divergence": own.kl_divergence(other),
    }
    L.sum(list(found.values())).backward()
    plain, listed = (
        L.Normal(3.0, 0.5).sample([COUNT]),
        L.Normal([1.0, -2.0], 0.3).sample([COUNT], 5),
    )
    return dict(
        found,
        loc=loc.gradient(),
        scale=scale.gradient(),
        kinds=list(map(_described, (plain, listed, other.sample([3, 1])))),
        plain=_moments(plain),
        listed=_moments(listed, 0),
    )


def uniform_distribution(paddle):
    L = paddle.fluid.layers
    low, high = _tensor(paddle, [0, -1], True), _tensor(paddle, [2, 4], True)
    own, listed = L.Uniform(low, high), L.Uniform([0.0], [[1.0], [3.0]])
    own.entropy().backward()
    return {
        "log_prob": own.log_prob(_tensor(paddle, [1, 5])),
        "entropy": listed.entropy(),
        "low": low.gradient(),
        "kinds": list(map(_described, (L.Uniform(0.0, 1.0).sample([2, 3]), listed.sample([4])))),
    }


def categorical_distribution(paddle):
    L = paddle.fluid.layers
    logits = _tensor(paddle, [[0.5, -1, 2], [30, 0, -90]], True)
    own = L.distributions.Categorical(logits)
    entropy, divergence = own.entropy(), own.kl_divergence(L.Categorical([0.0, 1.0, -1.0]))
    (entropy + divergence).backward()
    return {"entropy": entropy, "kl_divergence": divergence, "logits": logits.gradient()}


def multivariate_distribution(paddle):
    L = paddle.fluid.layers
    given = [([0.3, -0.5], [[0.4, 0], [0, 1.5]]), ([1.0, 0.4], [[0.3, 0], [0, 2.0]])]
    tensors = [[_tensor(paddle, values, True) for values in pair] for pair in given]
    own, other = (L.MultivariateNormalDiag(*pair) for pair in tensors)
    entropy, divergence = own.entropy(), own.kl_divergence(other)
    (entropy + divergence).backward()
    first, second = (L.MultivariateNormalDiag(*pair) for pair in given)
    return {
        "entropy": entropy,
        "kl_divergence": divergence,
        "loc": tensors[0][0].gradient(),
        "scale": tensors[0][1].gradient(),
        "of numbers": first.kl_divergence(second),
    }
