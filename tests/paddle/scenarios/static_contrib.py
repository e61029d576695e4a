"""`fluid.nets`, `fluid.evaluator` and `fluid.contrib` in static graphs."""

import contextlib
import io
import re
import warnings

import numpy as np

from tests.paddle.scenarios._static import static


def _trained(fluid, session, outputs, feed):
    """The outputs of three steps on one batch, and the parameters after them."""
    means = [fluid.layers.reduce_mean(fluid.layers.square(y)) for y in outputs]
    fluid.optimizer.SGD(0.1).minimize(fluid.layers.sums(means))
    session.start()
    runs = [session.run(feed, outputs) for _ in range(3)]
    found = {str(i): [run[i] for run in runs] for i in range(len(outputs))}
    found["shapes"] = [str(y.shape[1:]) for y in outputs if -1 not in y.shape[1:]]
    parameters = fluid.default_main_program().all_parameters()
    return dict(found, **{p.name: session.value(p.name) for p in parameters})


def _sequences(fluid, session, values, lengths):
    return fluid.create_lod_tensor(np.asarray(values), [lengths], session.place)


@static
def nets(fluid, session):
    images, words = (
        fluid.data("images", [None, 2, 8, 8]),
        fluid.data("words", [None, 3], lod_level=1),
    )
    tokens, nets = fluid.data("tokens", [None, 3, 4]), fluid.nets
    outputs = [
        nets.simple_img_conv_pool(images, 3, 3, 2, 2, act="relu"),
        nets.img_conv_group(images, [3, 2], 2, conv_act="tanh", conv_with_batchnorm=[True, False]),
        nets.sequence_conv_pool(words, 4, 3, pool_type="sqrt"),
        nets.glu(images, 1),
        nets.scaled_dot_product_attention(tokens, tokens, tokens),
        nets.scaled_dot_product_attention(tokens, tokens, tokens, 2),
    ]
    feed = {"images": session.floats(2, 2, 8, 8), "tokens": session.floats(2, 3, 4)}
    feed["words"] = _sequences(fluid, session, session.floats(5, 3), [2, 3])
    return _trained(fluid, session, outputs, feed)


def _evaluated(fluid, session, make):
    guess, truth = (fluid.data(name, [None, 1], "int64", 1) for name in ("guess", "truth"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        evaluator = make(guess, truth)
    found = {"names": [x.name for x in evaluator.states]}
    for epoch in "first", "second":
        evaluator.reset(session.executor)
        for batch in "abc":
            tags = session.random.randint(0, 4, (9, 1)).astype("int64")
            guessed = np.concatenate([tags[:4], session.random.randint(0, 4, (5, 1))])
            feed = {"guess": guessed, "truth": tags}
            feed = {name: _sequences(fluid, session, x, [3, 2, 4]) for name, x in feed.items()}
            found[epoch + batch] = session.run(feed, evaluator.metrics)
        found[epoch] = evaluator.eval(session.executor)
    return found


@static
def chunk_evaluator(fluid, session):
    return _evaluated(fluid, session, lambda *x: fluid.evaluator.ChunkEvaluator(*x, "IOB", 2))


@static
def edit_distance_evaluator(fluid, session):
    return _evaluated(fluid, session, fluid.evaluator.EditDistance)


@static
def basic_gru(fluid, session):
    x, lengths = fluid.data("x", [None, 4, 3]), fluid.data("lengths", [None], "int32")
    first, attr = fluid.data("first", [4, None, 2]), fluid.ParamAttr
    gru = fluid.contrib.layers.basic_gru
    outputs = gru(x, None, 2) + gru(x, first, 2, 2, lengths, 0.0, True, True, attr("w"), attr("b"))
    feed = {"x": session.floats(3, 4, 3), "first": session.floats(4, 3, 2)}
    return _trained(fluid, session, outputs, dict(feed, lengths=np.array([4, 1, 3], "int32")))


@static
def basic_lstm(fluid, session):
    x, lengths = fluid.data("x", [None, None, 3]), fluid.data("lengths", [None], "int32")
    hidden, cell = (fluid.data(name, [2, None, 2]) for name in ("hidden", "cell"))
    lstm, x.stop_gradient = fluid.contrib.layers.basic_lstm, False  # or Paddle fails in backward
    outputs = lstm(x, None, None, 2, 2, lengths, bidirectional=True, batch_first=False)
    outputs += lstm(x, hidden, cell, 2, 2, batch_first=False, forget_bias=0.5, name="other")
    feed = {"x": session.floats(4, 3, 3), "lengths": np.array([4, 1, 3], "int32")}
    feed.update(hidden=session.floats(2, 3, 2), cell=session.floats(2, 3, 2))
    return _trained(fluid, session, outputs, feed)


@static
def statistics(fluid, session):
    x = fluid.layers.conv2d(fluid.data("x", [None, 3, 8, 8]), 4, 3, act="relu")
    x, program = fluid.layers.pool2d(x, 2, pool_stride=2), fluid.default_main_program()
    usages = [fluid.contrib.memory_usage(program, batch_size) for batch_size in (1, 1000)]
    fluid.layers.batch_norm(x)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        fluid.contrib.model_stat.summary(program)
    return {
        "sizes": [usage[:2] for usage in usages],
        "units": [usage[2] for usage in usages],
        "parameters": re.findall("Total PARAMs.*", printed.getvalue()),
        "flops": re.findall(r"conv2d.*\)\W+(\d+)\W+(\d+)", printed.getvalue().replace(",", "")),
    }


@static
def recommenders(fluid, session):
    layers, ids = fluid.contrib.layers, fluid.data("ids", [None, 1], "int64", 1)
    pair = [fluid.layers.fc(fluid.data(name, [None, 3]), 5) for name in "ab"]
    outputs = [layers.partial_concat(pair, -3, 2), layers.partial_sum(pair, 1, 3)]
    outputs.append(layers.fused_embedding_seq_pool(ids, [6, 2], padding_idx=1))
    feed = {"a": session.floats(2, 3), "b": session.floats(2, 3)}
    feed["ids"] = _sequences(fluid, session, [[1], [5], [2], [5], [0]], [2, 3])
    return _trained(fluid, session, outputs, feed)


@static
def shuffle_batch(fluid, session):
    shuffled = fluid.contrib.layers.shuffle_batch(fluid.data("x", [None, 4, 2]))
    x = np.arange(40, dtype="float32").reshape(5, 4, 2)
    runs = [session.run({"x": x}, [shuffled])[0] for _ in range(4)]
    return {
        "shapes": [y.shape for y in runs],
        "rows": [sorted(y.reshape(-1, 2).tolist()) for y in runs],
        "orders": len({y.tobytes() for y in [x, *runs]}),
    }


@static
def tdm_child(fluid, session):
    rows = [[0, 0, 0, 1, 2], [0, 1, 0, 3, 4], [0, 1, 0, 5, 0], [1, 2, 1, 0, 0], [2, 2, 1, 0, 0]]
    tree = fluid.initializer.NumpyArrayInitializer(np.array([*rows, [3, 2, 2, 0, 0]], "int32"))
    nodes = fluid.data("nodes", [None, 1], "int32")
    outputs = fluid.contrib.layers.tdm_child(nodes, 6, 2, fluid.ParamAttr(initializer=tree))
    session.run(program=fluid.default_startup_program())
    feed = {"nodes": np.array([[0], [1], [2], [3]], "int32")}
    return {"results": [session.run(feed, outputs) for _ in range(3)]}


@static
def ctr_metric_bundle(fluid, session):
    inputs = [fluid.data(name, [None, 1]) for name in "xy"]
    sums = fluid.contrib.layers.ctr_metric_bundle(*inputs)
    session.start()
    feeds = [{name: session.floats(4, 1) for name in "xy"} for _ in range(3)]
    return {"sums": [session.run(feed, sums) for feed in feeds]}


@static
def small_tools(fluid, session):
    layers, program = fluid.layers, fluid.default_main_program()
    reader = layers.py_reader(2, [[-1, 2]], ["float32"], use_double_buffer=False)
    x = layers.read_file(layers.double_buffer(reader))
    y = layers.fc(x, 2)
    fluid.optimizer.Momentum(0.1, 0.9).minimize(layers.mean(y))
    fluid.release_memory(program)
    session.start()
    listed = fluid.io.get_program_parameter(program), fluid.io.get_program_persistable_vars(program)
    found = {str(i): sorted(x.name for x in each) for i, each in enumerate(listed)}
    batch = session.floats(3, 2)
    reader.decorate_tensor_provider(lambda: iter([[batch]]))
    reader.start()
    (found["y"],) = session.run(fetch=[y])
    reader.reset()
    facts = isinstance(y, fluid.Variable), len(fluid.LoDTensorArray())
    return dict(found, facts=facts, runs=fluid.ExecutionStrategy().num_iteration_per_run)
