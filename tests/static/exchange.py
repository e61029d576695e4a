"""Static models that one runtime saves and another loads: `python exchange.py write|read FOLDER`.

`write` trains a little, saves in every form, and notes what the next steps and the model give.
`read` starts from each form, and fails unless it gets the same. It runs under Paddle 1.8.5 too.
"""

import contextlib
import os
import sys

import numpy as np


def _floats(*shape):
    return np.random.RandomState(len(shape)).uniform(-1, 1, shape).astype("float32")


def images(fluid, place):
    L = fluid.layers
    x = fluid.data("image", [None, 3, 8, 8])
    y = L.batch_norm(L.conv2d(x, 4, 3, padding=1), act="relu")
    y = L.dropout(L.pool2d(y + L.conv2d(y, 4, 1), 2, "max", 2), 0.0)
    out = L.fc(L.reshape(y, [-1, 64]), 3, act="softmax", param_attr="head/weights")
    return {"image": _floats(4, 3, 8, 8)}, out


def words(fluid, place):
    L = fluid.layers
    x = L.data("words", [1], dtype="int64", lod_level=1)
    y = L.embedding(x, [9, 6])
    hidden, _ = L.dynamic_lstm(L.fc(y, 16), 16)
    pooled = [L.sequence_pool(hidden, "last"), fluid.nets.sequence_conv_pool(y, 5, 3)]
    ids = np.arange(9, dtype="int64").reshape(9, 1)
    return {"words": fluid.create_lod_tensor(ids, [[2, 3, 1, 3]], place)}, L.fc(
        pooled, 3, act="softmax"
    )


def rewritten(fluid, place):
    L = fluid.layers
    x = fluid.data("x", [None, 5])
    y = L.fc(x, 3)
    shift = L.assign(_floats(3))
    L.assign(shift * 2, shift)
    L.assign(shift + L.increment(L.fill_constant([1], "float32", 2)), shift)
    return {"x": _floats(4, 5)}, L.softmax(L.layer_norm(y * shift))


def branches(fluid, place):
    L = fluid.layers
    x = fluid.data("x", [None, 5])
    start = L.fill_constant([1], "int64", 0), x * 1
    _, y = L.while_loop(lambda i, v: i < 3, lambda i, v: [i + 1, L.sin(v) + v], list(start))
    y = L.cond(L.reduce_sum(y) > 0, lambda: y * 2, lambda: y - 1)
    y.stop_gradient = True
    return {"x": _floats(4, 5)}, L.fc(y, 3, act="softmax")


def _decayed(fluid):
    rate = fluid.layers.piecewise_decay([3], [0.1, 0.01])
    return fluid.optimizer.Momentum(rate, 0.9, regularization=fluid.regularizer.L2Decay(0.01))


CASES = {
    "images": (images, _decayed),
    "words": (words, lambda fluid: fluid.optimizer.Adagrad(0.1)),
    "branches": (branches, lambda fluid: fluid.optimizer.SGD(0.1)),
    "adam": (rewritten, lambda fluid: fluid.optimizer.Adam(fluid.layers.noam_decay(64, 4))),
    "adamax": (rewritten, lambda fluid: fluid.optimizer.Adamax(0.1)),
    "adadelta": (rewritten, lambda fluid: fluid.optimizer.Adadelta(0.1)),
    "rmsprop": (rewritten, lambda fluid: fluid.optimizer.RMSProp(0.1, momentum=0.5)),
    "lamb": (rewritten, lambda fluid: fluid.optimizer.Lamb(0.1)),
    "ftrl": (rewritten, lambda fluid: fluid.optimizer.Ftrl(0.1)),
}


class Model:
    def __init__(self, fluid, place, name):
        network, optimizer = CASES[name]
        self.feed, self.out = network(fluid, place)
        label = fluid.data("label", [None, 1], "int64")
        self.loss = fluid.layers.mean(fluid.layers.cross_entropy(self.out, label))
        self.main, self.executor = fluid.default_main_program(), fluid.Executor(place)
        self.test = self.main.clone(for_test=True)
        optimizer(fluid).minimize(self.loss)
        self.executor.run(fluid.default_startup_program())

    def losses(self, steps, program=None):
        feed = dict(self.feed, label=np.array([[0], [1], [2], [1]], "int64"))
        run = self.executor.run
        return [run(program or self.main, feed, [self.loss])[0] for _ in range(steps)]


@contextlib.contextmanager
def built(fluid, place, name):
    with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():  # noqa: SIM117
        with fluid.scope_guard(fluid.Scope()):
            yield Model(fluid, place, name)


def write(fluid, place, name, folder):
    io, at = fluid.io, lambda part: os.path.join(folder, part)
    with built(fluid, place, name) as m:
        m.losses(2)
        io.save_persistables(m.executor, at("each"))
        io.save_persistables(m.executor, at("one"), filename="state")
        io.save_params(m.executor, at("one"), filename="parameters")
        fluid.save(m.main, at("pickled/model"))
        for part, combined in (("model", None), ("combined", "weights")):
            io.save_inference_model(
                at(part), list(m.feed), [m.out], m.executor, params_filename=combined
            )
        feed = dict(m.feed, label=np.zeros((4, 1), "int64"))
        (out,) = m.executor.run(m.test, feed, [m.out])
        np.savez(at("expected.npz"), out=out, test=m.losses(1, m.test), losses=m.losses(4))


def read(fluid, place, name, folder):
    io, at = fluid.io, lambda part: os.path.join(folder, part)
    expected = np.load(at("expected.npz"))

    def check(actual, key):
        np.testing.assert_allclose(actual, expected[key], 2e-4, 1e-6, err_msg=name + " " + key)

    for load in (
        lambda m: io.load_persistables(m.executor, at("each")),
        lambda m: io.load_persistables(m.executor, at("one"), filename="state"),
        lambda m: fluid.load(m.main, at("pickled/model")),
        lambda m: fluid.load(m.main, at("each"), m.executor),
        lambda m: io.set_program_state(m.main, io.load_program_state(at("pickled/model"))),
    ):
        with built(fluid, place, name) as m:
            load(m)
            check(m.losses(4), "losses")
    with built(fluid, place, name) as m:
        io.load_params(m.executor, at("one"), filename="parameters")
        check(m.losses(1, m.test), "test")
    for part, combined in (("model", None), ("combined", "weights")):
        with fluid.scope_guard(fluid.Scope()):
            program, feeds, fetches = io.load_inference_model(at(part), m.executor, None, combined)
            assert feeds == list(m.feed)
            assert program.global_block().var(feeds[0]).lod_level == (name == "words")
            assert fetches[0].name.startswith("save_infer_model/scale_0.tmp_")
            for _ in range(3):
                check(m.executor.run(program, m.feed, fetches)[0], "out")


if __name__ == "__main__":
    import paddle.fluid

    for case in CASES:
        step = {"write": write, "read": read}[sys.argv[1]]
        step(paddle.fluid, paddle.fluid.CPUPlace(), case, os.path.join(sys.argv[2], case))
