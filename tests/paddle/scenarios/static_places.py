"""Static graphs on several CPU places."""

import functools
import os

import numpy as np

from ._nested import flat
from ._static import Session, static


def _on(count):
    def decorate(scenario):
        @flat
        @static
        @functools.wraps(scenario)
        def run(fluid, _):
            before = os.environ.get("CPU_NUM", "1")
            os.environ["CPU_NUM"] = str(count)
            try:
                return scenario(fluid, Session(fluid, fluid.CPUPlace()))
            finally:
                os.environ["CPU_NUM"] = before

        return run

    return decorate


def _network(fluid, normed=False):
    x, y = fluid.data("x", [None, 3]), fluid.data("y", [None, 1])
    hidden = fluid.layers.fc(x, 4, act="tanh")
    hidden = fluid.layers.batch_norm(hidden, momentum=0.5) if normed else hidden
    out = fluid.layers.fc(hidden, 1)
    return out, fluid.layers.mean(fluid.layers.square_error_cost(out, y))


def _feed(s, rows):
    return {"x": s.floats(rows, 3), "y": s.floats(rows, 1)}


def _parallel(fluid, loss, **options):
    program = fluid.CompiledProgram(fluid.default_main_program())
    return program.with_data_parallel(loss.name, **options)


@_on(3)
def uneven_shares_are_averaged(fluid, s):
    out, loss = _network(fluid)
    rate = fluid.layers.exponential_decay(0.1, 2, 0.5)
    clip = fluid.clip.GradientClipByGlobalNorm(0.3)
    decay = fluid.regularizer.L2Decay(0.1)
    fluid.optimizer.Momentum(rate, 0.9, regularization=decay, grad_clip=clip).minimize(loss)
    late = fluid.layers.reduce_max(out)
    s.start()
    program, fetch = _parallel(fluid, loss), [loss, out, rate, late]
    found = [s.run(_feed(s, rows), fetch, program) for rows in (7, 7, 7, 7, 6, 5)]
    apart = s.run(_feed(s, 8), [out, "fc_0.w_0"], program, return_merged=False)
    return found, apart, s.value("fc_1.w_0")


@_on(2)
def fetched_gradients(fluid, s):
    out, loss = _network(fluid)
    fluid.backward.append_backward(loss)
    s.start()
    fetch = ["fc_0.w_0@GRAD", out.name + "@GRAD"]
    program = _parallel(fluid, loss)
    return [s.run([_feed(s, 2), _feed(s, 3)], fetch, program) for _ in range(3)]


@_on(2)
def each_place_keeps_its_statistics(fluid, s):
    out, loss = _network(fluid, normed=True)
    test = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Adam(0.01).minimize(loss)
    s.start()
    train = fluid.ParallelExecutor(False, loss.name)
    check = fluid.ParallelExecutor(False, main_program=test, share_vars_from=train)
    found = [train.device_count]
    for _ in range(5):
        found.append(train.run([loss.name, "batch_norm_0.w_1"], _feed(s, 12)))
        found.append(check.run([out.name], feed=_feed(s, 4)))
    return found, s.value("batch_norm_0.w_2"), s.run(_feed(s, 2), [out], test)


@_on(3)
def inference_may_leave_places_idle(fluid, s):
    out, loss = _network(fluid)
    s.start()
    program = fluid.CompiledProgram(fluid.default_main_program()).with_data_parallel()
    feeds = [_feed(s, 1), _feed(s, 4), [_feed(s, 2), _feed(s, 1)], _feed(s, 6)]
    return [s.run(feed, [out, loss], program) for feed in feeds]


def _scaled(fluid, s, kind, extra):
    _, loss = _network(fluid)
    fluid.optimizer.SGD(0.1).minimize(loss)
    strategy = fluid.BuildStrategy()
    strategy.gradient_scale_strategy = getattr(fluid.BuildStrategy.GradientScaleStrategy, kind)
    s.start()
    program = _parallel(fluid, loss, build_strategy=strategy)
    return [s.run(dict(_feed(s, 4), **extra), [loss], program) for _ in range(4)]


@_on(2)
def gradients_are_summed(fluid, s):
    return _scaled(fluid, s, "One", {})


@_on(2)
def the_loss_s_gradient_is_fed(fluid, s):
    return _scaled(fluid, s, "Customized", {"mean_0.tmp_0@GRAD": np.array([0.2, 0.7], "float32")})


@_on(2)
def a_rate_is_fed_and_weights_decay_after_the_update(fluid, s):
    _, loss = _network(fluid)
    main = fluid.default_main_program()
    rate = fluid.layers.create_global_var([1], 0.0, "float32", persistable=True, name="rate")
    before = {p.name: p * 1.0 for p in main.all_parameters()}
    for copy in before.values():
        copy.stop_gradient = True
    for p, g in fluid.optimizer.SGD(rate).minimize(loss)[1]:
        with main._optimized_guard([p, g]):
            fluid.layers.assign(p - before[p.name] * rate * 0.5, p)
    s.start()
    program, rates = _parallel(fluid, loss), np.array([[0.1], [0.2], [0.05]], "float32")
    found = [s.run(dict(_feed(s, 4), rate=x), [loss, rate], program) for x in rates]
    found += [s.run([dict(_feed(s, n), rate=x) for n in (1, 2)], [loss], program) for x in rates]
    return found, s.value("rate")


@_on(2)
def sequences_stay_whole_and_absent_rows_rest(fluid, s):
    words = fluid.data("words", [None, 1], "int64", lod_level=1)
    rows = fluid.layers.embedding(words, [12, 3], is_sparse=True)
    pooled = fluid.layers.sequence_pool(rows, "sum")
    loss = fluid.layers.mean(fluid.layers.square(fluid.layers.fc(pooled, 1) - 1))
    fluid.optimizer.Adagrad(0.1).minimize(loss)
    s.start()
    program, found = _parallel(fluid, loss), []
    for _ in range(5):
        ids = s.random.randint(0, 12, (7, 1)).astype("int64")
        feed = {"words": fluid.create_lod_tensor(ids, [[1, 4, 2]], s.place)}
        fetched = s.run(feed, [loss, rows], program, return_numpy=False)
        found.append([[np.array(x), x.lod()] for x in fetched])
    return found, s.value("embedding_0.w_0")


@_on(2)
def a_reader_gives_each_place_a_batch(fluid, s):
    x, y = fluid.data("x", [None, 3]), fluid.data("y", [None, 1])
    loader = fluid.io.DataLoader.from_generator([x, y], 4, False, iterable=False)
    loss = fluid.layers.mean(fluid.layers.square(fluid.layers.fc(x, 1) - y))
    fluid.optimizer.SGD(0.1).minimize(loss)
    batches = [(s.floats(2, 3), s.floats(2, 1)) for _ in range(7)]
    loader.set_batch_generator(lambda: batches)
    s.start()
    program, found = _parallel(fluid, loss), []
    for _ in range(2):
        loader.start()
        try:
            while True:
                found.append(s.run(None, [loss], program))
        except fluid.core.EOFException:
            loader.reset()
    return found


@_on(2)
def a_second_pass_follows_an_update(fluid, s):
    _, loss = _network(fluid)
    main = fluid.default_main_program()
    fluid.optimizer.SGD(0.3).minimize(loss)
    x, shared = main.global_block().var("x"), fluid.ParamAttr("fc_0.w_0")
    after = fluid.layers.mean(fluid.layers.fc(x, 4, param_attr=shared, bias_attr=False))
    s.start()
    program = _parallel(fluid, loss)
    return [s.run(_feed(s, 4), [loss, after], program) for _ in range(4)]


@_on(2)
def a_metric_accumulates_on_each_place(fluid, s):
    x, label = fluid.data("x", [None, 3]), fluid.data("label", [None, 1], "int64")
    auc = fluid.layers.auc(fluid.layers.fc(x, 2, act="softmax"), label, num_thresholds=15)[0]
    s.start()
    program = fluid.CompiledProgram(fluid.default_main_program()).with_data_parallel()
    labels = s.random.randint(0, 2, (4, 12, 1)).astype("int64")
    return [s.run({"x": s.floats(12, 3), "label": each}, [auc], program) for each in labels]
