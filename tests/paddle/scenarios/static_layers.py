"""Layers in static graphs: arguments that are variables, names, state and raw operators."""

import numpy as np

from tests.paddle.scenarios._static import static


def _runs(session, feed, outputs, count=3):
    """Enough of them that the last is planned. `feed(step)` gives each one's inputs."""
    found = {}
    for step in range(count):
        values = session.run(feed(step), outputs.values())
        found.update({f"{name} {step}": x for name, x in zip(outputs, values)})
    return found


def _stated(outputs):
    return {f"{name} shape": x.shape for name, x in outputs.items()}


def _int32(*values):
    return np.array(values, "int32")


@static
def sizes_from_variables(fluid, session):
    layers = fluid.layers
    x, k = fluid.data("x", [None, 3, None, None]), fluid.data("k", [1], "int32")
    factor, size = fluid.data("factor", [1]), layers.shape(x)
    batch, height, width = size[0], size[2], size[3]
    outputs = {
        "reshape": layers.reshape(x, [batch, 3, -1]),
        "reshape copying": layers.reshape(x, [0, 3, height * width]),
        "reshape whole": layers.reshape(x, size),
        "reshape actual": layers.reshape(x, [-1, 3, 6, 4], actual_shape=size),
        "resize list": layers.resize_bilinear(x, [height * 2, 5]),
        "resize whole": layers.resize_bilinear(x, size[2:] * 2),
        "resize actual": layers.resize_nearest(x, [7, 7], actual_shape=size[2:]),
        "resize scale": layers.resize_nearest(x, scale=factor),
        "slice": layers.slice(x, [1, 2], [0, k], [2, height]),
        "strided_slice": layers.strided_slice(x, [1, 2], [0, 0], [3, height], [2, k]),
        "index": x[:, k],
        "index from": x[:, :2, k:],
        "expand": layers.expand(x, [1, 2, k, 1]),
        "fill": layers.fill_constant([batch, 4], "float32", 2),
        "fill with": layers.fill_constant(size, "float32", factor),
        "zeros": layers.zeros([batch, 2], "int64"),
        "one_hot": layers.one_hot(layers.reshape(k, [1, 1]), k + 2),
        "range": layers.range(0, height, k, "int32"),
        "linspace": layers.linspace(0, 1, height, "float32"),
        "split": layers.split(x, [k, -1], 2)[1],
        "crop_tensor": layers.crop_tensor(x, [batch, 2, k, k], [0, 1, k, 0]),
        "pad2d": layers.pad2d(x, layers.concat([k] * 4)),
        "scale": layers.scale(x, factor, act="relu"),
        "pow": layers.pow(layers.abs(x), factor),
    }
    found = _stated(outputs)
    outputs["topk"] = layers.topk(x, k)[0]
    outputs["concat"] = layers.concat([x, x], layers.fill_constant([1], "int32", 1))

    def feed(step):
        # The last run has the shapes of the others, and other values.
        settings = {"k": _int32(1 + step // 3), "factor": np.array([2 + step // 3], "float32")}
        return dict(settings, x=session.floats(2, 3, 4, 6))

    return dict(found, **_runs(session, feed, outputs, 4))


@static
def python_operators(fluid, session):
    layers = fluid.layers
    x, rows = fluid.data("x", [None, 3, 3]), fluid.data("rows", [None, 3])
    each, fixed = fluid.data("each", [None]), fluid.data("fixed", [3, 3])
    outputs = {
        "rows": x + rows,
        "each": x * each,
        "compared": x > rows,
        "fixed": x - fixed,
        "counted": fixed + layers.linspace(0, 1, 3, "float32"),
        "stepped": x[:, 1, 0:3:2],
        "reversed": x[:, ::-1, 1],
        "halved": layers.cast(x * 9 + 9, "int32") / 2,
    }

    def feed(step):
        matrices = {"rows": session.floats(3, 3), "fixed": session.floats(3, 3)}
        return dict(matrices, x=session.floats(3, 3, 3), each=session.floats(3))

    return dict(_stated(outputs), **_runs(session, feed, outputs))


@static
def names_and_values(fluid, session):
    layers, classes = fluid.layers, fluid.dygraph
    x, v = fluid.data("x", [None, 3, 4, 4]), fluid.data("v", [None, 4])
    ids = fluid.data("ids", [None, 1], "int64")
    chances = layers.fc(v, 3, act="softmax")
    made = [
        chances,
        layers.fc([v, v, v], 3),
        layers.fc(x, 3, 2, bias_attr=False, name="head"),
        layers.embedding(ids, [5, 3]),
        fluid.embedding(ids, [5, 3]),
        layers.conv2d(x, 2, 1, act="relu"),
        layers.conv2d(x, 3, 1, groups=3, use_cudnn=False),
        layers.conv2d_transpose(x, 2, filter_size=2),
        layers.batch_norm(x, act="relu"),
        layers.layer_norm(x),
        layers.instance_norm(x),
        layers.prelu(x, "channel"),
        layers.adaptive_pool2d(x, 1, "avg"),
        layers.pool2d(x, 2),
        layers.dropout(v, 0.25, is_test=True),
        layers.accuracy(chances, ids),
        layers.cross_entropy(chances, ids),
        layers.cross_entropy(chances, chances, soft_label=True),
        layers.hsigmoid(v, ids, 4),
        layers.clip(v, 0.0, 0.5, name="clipped"),
        layers.assign(np.arange(3, dtype="float32")),
        classes.Linear(4, 2, act="tanh")(v),
        classes.Conv2D(3, 2, 1)(x),
        classes.BatchNorm(3, is_test=True)(x),
        classes.Embedding([5, 2])(ids),
        classes.LayerNorm(4)(v),
        classes.Dropout(0.25, is_test=True)(v),
    ]
    session.start()

    def feed(step):
        labels = session.random.randint(0, 3, (5, 1))
        return {"x": session.floats(5, 3, 4, 4), "v": session.floats(5, 4), "ids": labels}

    parameters = fluid.default_main_program().all_parameters()
    outputs = {var.name: var for var in made + parameters}
    return dict(_stated(outputs), **_runs(session, feed, outputs))


@static
def written_in_place(fluid, session):
    layers = fluid.layers
    x = fluid.data("x", [None, 2, 3])
    x.stop_gradient = False
    doubled, total = x * 2, layers.create_global_var([1], 0, "float32", persistable=True)
    layers.reshape(doubled, [-1, 6], inplace=True)
    loss = layers.reduce_sum(layers.square(doubled[:, 1:]))
    (gradient,) = fluid.gradients(loss, x)
    layers.sums([total, loss], out=total)
    copy, count = layers.create_tensor("float32"), layers.zeros([1], "int64")
    layers.assign(total, copy)
    layers.increment(count, 2)
    outputs = {"doubled": doubled, "gradient": gradient, "copy": copy, "count": count}
    session.start()
    found = _runs(session, lambda step: {"x": session.floats(2, 2, 3)}, outputs, 4)
    return dict(_stated(outputs), **found)


@static
def state_from_run_to_run(fluid, session):
    layers = fluid.layers
    x, label = fluid.data("x", [None, 4]), fluid.data("label", [None, 1], "int64")
    momentum = fluid.data("momentum", [1])
    normed = layers.batch_norm(x, momentum=momentum, moving_mean_name="running")
    chances = layers.softmax(x[:, :2])
    area, recent, counts = layers.auc(chances, label, num_thresholds=15, slide_steps=2)
    correct, total = layers.create_tensor("int32"), layers.create_tensor("int32")
    outputs = {
        "normed": normed,
        "running": "running",
        "area": area,
        "recent": recent,
        "accuracy": layers.accuracy(chances, label, correct=correct, total=total),
        "correct": correct,
        "total": total,
        "iou": layers.mean_iou(layers.argmax(chances, 1), layers.reshape(label, [-1]), 2)[0],
        "centre loss": layers.center_loss(x, label, 2, 0.5, fluid.ParamAttr("centres")),
        "centres": "centres",
    }
    outputs.update({var.name: var for var in counts})
    session.start()

    def feed(step):
        labels = session.random.randint(0, 2, (12, 1))
        rate = np.array([0.9 - step / 10], "float32")
        return {"x": session.floats(12, 4), "label": labels, "momentum": rate}

    found = _runs(session, feed, outputs, 4)
    for var in counts:
        session.tensor(var.name).set(np.zeros(var.shape, "int64"), session.place)
    return dict(found, reset=session.run(feed(0), [area, recent]))


@static
def gradients_reach_weights_through_pooling_and_resizing(fluid, session):
    layers = fluid.layers
    x, terms = fluid.data("x", [None, 2, None, None]), []
    for after in (
        lambda y: layers.resize_bilinear(y, layers.shape(x)[2:] * 2),
        lambda y: layers.resize_nearest(y, scale=2.0),
        lambda y: layers.adaptive_pool2d(y, 2, "avg"),
        lambda y: layers.pool2d(y, global_pooling=True),
        lambda y: layers.argsort(y)[0],
    ):
        terms.append(layers.reduce_mean(layers.square(after(layers.conv2d(x, 2, 1)))))
    _, pairs = fluid.optimizer.SGD(0.1).minimize(layers.sums(terms))
    session.start()
    outputs = {p.name: p for p, _ in pairs}
    return _runs(session, lambda step: {"x": session.floats(2, 2, 4, 4)}, outputs)


@static
def raw_operators(fluid, session):
    block = fluid.default_main_program().global_block()
    x, ids = fluid.data("x", [None, 3]), fluid.data("ids", [None, 1], "int64")
    table, kinds = fluid.layers.create_parameter([4, 3], "float32"), fluid.core.VarDesc.VarType
    outputs = {}

    def appended(type, inputs, dtype="float32", **attrs):
        outputs[type] = out = block.create_var(name=type + "_out", dtype=dtype)
        block.append_op(type=type, inputs=inputs, outputs={"Out": out}, attrs=attrs)
        return out

    rows = appended("lookup_table", {"W": table, "Ids": ids}, is_sparse=False, padding_idx=1)
    total = appended("elementwise_add", {"X": appended("assign", {"X": x}), "Y": rows})
    ones = appended("fill_constant", {}, shape=[3], value=1.0)
    scaled = appended(
        "scale", {"X": appended("elementwise_sub", {"X": total, "Y": ones})}, scale=2.0
    )
    appended("cast", {"X": scaled}, "float64", in_dtype=kinds.FP32, out_dtype=kinds.FP64)
    found = _stated(outputs)
    (outputs["gradient"],) = fluid.gradients(fluid.layers.mean(outputs["cast"]), table)
    session.start()
    feed = {"x": session.floats(3, 3), "ids": np.array([[0], [1], [3]])}
    return dict(found, **_runs(session, lambda step: feed, outputs))
