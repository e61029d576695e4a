"""Building and running static graphs: names, scopes, gradients, clones and editing."""

import warnings

import numpy as np

from tests.paddle.scenarios._static import static


def _names(variables):
    return sorted(v.name for v in variables)


def _regression(fluid, **settings):
    x, y = fluid.data("x", [None, 4]), fluid.data("y", [None, 1])
    hidden = fluid.layers.fc(x, 3, act="tanh", **settings)
    error = fluid.layers.square_error_cost(fluid.layers.fc(hidden, 1), y)
    return hidden, fluid.layers.mean(error)


def _steps(session, fetch, count=4, program=None):
    """Enough of them that the later ones are planned."""
    found = {}
    for step in range(count):
        feed = {"x": session.floats(5, 4), "y": session.floats(5, 1)}
        for i, value in enumerate(session.run(feed, fetch, program)):
            found[f"{step} {i}"] = value
    return found


@static
def names_of_parameters(fluid, session):
    layers = fluid.layers
    x = fluid.data("x", [None, 4])
    layers.fc(x, 2), layers.fc(x, 2, name="my"), layers.fc(x, 2, name="my")
    layers.batch_norm(x)
    with fluid.name_scope("group"), fluid.program_guard(fluid.default_main_program()):
        layers.fc(x, 2)
    with fluid.unique_name.guard("pre/"):
        layers.fc(x, 2, bias_attr=fluid.ParamAttr("plain"))
    unnamed = fluid.ParamAttr()
    layers.fc(x, 2, param_attr=unnamed), layers.fc(x, 2, param_attr=unnamed)
    return {
        "main": _names(fluid.default_main_program().all_parameters()),
        "startup": _names(fluid.default_startup_program().list_vars()),
        "python operators": [(x * 2).name, (x + x).name],
    }


@static
def a_shared_parameter(fluid, session):
    x = fluid.data("x", [None, 4])
    first, second = (
        fluid.ParamAttr("w", fluid.initializer.Constant(value), learning_rate=value)
        for value in (0.5, 0.25)
    )
    a, b = (fluid.layers.fc(x, 2, param_attr=attr, bias_attr=False) for attr in (first, second))
    fluid.optimizer.SGD(1.0).minimize(fluid.layers.mean(a * b))
    session.executor.run(fluid.default_startup_program())
    return dict(_steps(session, ["w", "w@GRAD"]), stored=session.value("w"))


@static
def declared_shapes(fluid, session):
    layers = fluid.layers
    x = layers.data("x", [3])
    found = [
        x,
        layers.data("a", [2, -1]),
        layers.data("b", [2, 3], append_batch_size=False),
        fluid.data("c", [2, 3]),
        x + fluid.data("d", [2, 3]),
        layers.mean(x),
        layers.concat([x, x], 1),
        layers.transpose(x, [1, 0]),
    ]
    shapes = {str(i): list(v.shape) for i, v in enumerate(found)}
    return dict(
        shapes, truth=bool(x), member=found[1] in [x], stops=[v.stop_gradient for v in found]
    )


@static
def the_right_operand_is_cast(fluid, session):
    whole, real = fluid.data("i", [2], "int64"), fluid.data("f", [2])
    feed = {"i": np.array([1, 2], "int64"), "f": np.array([0.5, 1.5], "float32")}
    return dict(zip("ab", session.run(feed, [whole + real, real + whole])))


@static
def variables_are_cells(fluid, session):
    layers = fluid.layers
    kept = layers.create_global_var([1], 1.0, "float32", persistable=True, name="kept")
    fresh = layers.fill_constant([1], "float32", 1.0)
    early = kept * 10
    layers.increment(kept), layers.increment(fresh)
    rebound = kept
    rebound += 100
    copy = layers.assign(fresh)
    layers.assign(early, fresh)
    early.persistable = True
    counter = layers.autoincreased_step_counter(begin=3, step=2)
    session.start()
    found = _steps(session, [kept, fresh, early, rebound, copy, counter])
    return dict(found, early=session.value(early.name))


@static
def the_scope_and_feeds_change_weights(fluid, session):
    _, loss = _regression(fluid)
    fluid.optimizer.Momentum(0.1, 0.9).minimize(loss)
    session.start()
    found = {}
    for step in range(10):
        feed = {"x": session.floats(5, 4), "y": session.floats(5, 1)}
        if step == 3:
            session.tensor("learning_rate_0").set(np.array([0.5], "float32"), session.place)
        if step == 5:
            session.tensor("fc_0.w_0").set(session.floats(4, 3), session.place)
        if step == 7:
            feed["fc_1.b_0"] = session.floats(1)
        found[f"loss {step}"], found[f"bias {step}"] = session.run(feed, [loss, "fc_1.b_0"])
        found[f"velocity {step}"] = session.value("fc_0.w_0_velocity_0")
    return found


@static
def feeding_an_intermediate(fluid, session):
    x = fluid.data("x", [2])
    middle = x * 2
    end = middle + 1
    other = fluid.data("z", [2]) * 3
    feed = {"x": session.floats(2), middle.name: session.floats(2), "z": session.floats(2)}
    return {
        "overwritten": session.run(feed, [end, other]),
        "pruned": session.run({middle.name: feed[middle.name]}, [end], use_prune=True),
        "nested": len(session.executor.run(feed=feed, fetch_list=[[end, other], end])),
    }


@static
def gradients_of_any_variable(fluid, session):
    hidden, loss = _regression(fluid)
    fluid.layers.fc(hidden, 2)  # which the loss does not reach
    _, pairs = fluid.optimizer.SGD(0.1).minimize(loss, parameter_list=["fc_1.w_0", "fc_2.w_0"])
    session.start()
    found = _steps(session, [hidden.name + "@GRAD", "fc_0.w_0@GRAD", "fc_0.w_0", "fc_1.w_0"])
    return dict(found, pairs=[[p.name, g.name] for p, g in pairs])


@static
def stop_gradient_is_read_late(fluid, session):
    hidden, loss = _regression(fluid)
    loss = loss + fluid.layers.mean(fluid.layers.fc(hidden, 1, name="side"))
    hidden.stop_gradient = True
    pairs = fluid.backward.append_backward(loss, no_grad_set={"side.b_0"})
    session.start()
    return dict(_steps(session, [g for _, g in pairs]), names=_names(p for p, _ in pairs))


@static
def no_gradient_through_indices(fluid, session):
    layers = fluid.layers
    hidden, loss = _regression(fluid)
    scores = layers.fc(hidden, 3, name="scores")
    like = layers.fill_constant_batch_size_like(layers.fc(hidden, 2), [-1, 1], "float32", 1)
    loss = loss + layers.mean(layers.cast(layers.argmax(scores, 1), "float32")) + layers.mean(like)
    return {"names": _names(p for p, _ in fluid.backward.append_backward(loss))}


@static
def clips_come_before_decay(fluid, session):
    own = fluid.ParamAttr(regularizer=fluid.regularizer.L1Decay(0.3))
    _, loss = _regression(fluid, param_attr=own)
    fluid.clip.set_gradient_clip(fluid.clip.GradientClipByValue(0.05))
    fluid.optimizer.SGD(0.5, regularization=fluid.regularizer.L2Decay(0.2)).minimize(loss)
    session.start()
    weights = ["fc_0.w_0", "fc_0.b_0", "fc_1.w_0", "fc_1.b_0"]
    return _steps(session, [*weights, "fc_0.w_0@GRAD"])


@static
def a_global_norm_for_all(fluid, session):
    hidden, loss = _regression(fluid)
    hidden._set_error_clip(fluid.clip.ErrorClipByValue(0.01))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fluid.clip.set_gradient_clip(fluid.clip.GradientClipByGlobalNorm(0.1))
    fluid.optimizer.SGD(0.5).minimize(loss)
    session.start()
    return _steps(session, ["fc_0.w_0", "fc_1.w_0"])


@static
def weighted_gradients(fluid, session):
    x, y = fluid.data("x", [5, 4]), fluid.data("y", [5, 1])
    x.stop_gradient = False
    out = fluid.layers.reduce_sum(fluid.layers.square(x), 1, keep_dim=True)
    (grad,) = fluid.gradients([out], [x], [y])
    return dict(_steps(session, [grad]), name=grad.name, shape=list(grad.shape))


@static
def a_gradient_penalty(fluid, session):
    layers = fluid.layers
    x = fluid.data("x", [None, 4])
    x.stop_gradient = False
    score = layers.fc(layers.square(layers.fc(x, 3)), 1)
    (slope,) = fluid.gradients(score, x)
    loss = layers.mean(layers.square(slope)) + layers.mean(score)
    _, pairs = fluid.optimizer.SGD(0.1).minimize(loss)
    session.start()
    found = _steps(session, [loss, "fc_0.w_0", "fc_1.w_0"])
    return dict(found, names=_names(g for _, g in pairs))


@static
def two_optimizers(fluid, session):
    x = fluid.data("x", [None, 4])
    losses = [fluid.layers.mean(fluid.layers.square(fluid.layers.fc(x, 2))) for _ in range(2)]
    fluid.optimizer.SGD(0.1).minimize(losses[0])
    fluid.optimizer.Adam(0.1).minimize(losses[1])
    session.start()
    return _steps(session, losses)


@static
def clones(fluid, session):
    layers, main = fluid.layers, fluid.default_main_program()
    x, y = fluid.data("x", [None, 4]), fluid.data("y", [None, 1])
    out = layers.fc(layers.batch_norm(layers.fc(x, 3)), 1)
    loss = layers.mean(layers.square(out - y))
    dropped = layers.dropout(out, 0.25)
    before = main.clone(for_test=True)
    fluid.optimizer.Momentum(0.1, 0.5).minimize(loss)
    after, plain = main.clone(for_test=True), main.clone()
    session.start()
    found = {"stored": _names(v for v in after.list_vars() if v.persistable)}
    order = [before, main, plain, after, main, before] * 3
    for step, program in enumerate(order):
        feed = {"x": session.floats(5, 4), "y": session.floats(5, 1)}
        fetch = [loss, "batch_norm_0.w_1"] + [dropped] * (program in (before, after))
        for i, value in enumerate(session.run(feed, fetch, program)):
            found[f"{step} {i}"] = value
    return found


@static
def operators_follow_their_inputs(fluid, session):
    main, startup = fluid.Program(), fluid.Program()
    with fluid.program_guard(main, startup):
        _, loss = _regression(fluid)
    doubled = loss * 2
    fluid.optimizer.Adagrad(0.1).minimize(doubled, startup_program=startup)
    with fluid.program_guard(main, startup):
        session.start()
    found = _steps(session, [doubled], program=main)
    return dict(found, default=len(fluid.default_main_program().global_block().ops))


@static
def dygraph_layers_build(fluid, session):
    x = fluid.data("x", [None, 4])
    linear = fluid.dygraph.Linear(4, 4, act="tanh")
    loss = fluid.layers.mean(linear(linear(x)))
    fluid.optimizer.SGD(0.5).minimize(loss)
    session.start()
    return dict(_steps(session, [loss]), names=_names(linear.parameters()))


@static
def a_function_of_raw_operators(fluid, session):
    x = fluid.data("x", [None, 4])
    helper = fluid.layer_helper.LayerHelper("mine", act="relu", bias_attr=None)
    w = helper.create_parameter(fluid.ParamAttr(), [4, 2], "float32")
    out = helper.create_variable_for_type_inference("float32")
    op = helper.append_op(type="mul", inputs={"X": x, "Y": w}, outputs={"Out": out})
    end = helper.append_activation(helper.append_bias_op(out))
    fluid.optimizer.SGD(0.5).minimize(fluid.layers.mean(end))
    session.start()
    described = [w.name, out.name, op.type, op.input("Y")[0], op.output("Out")[0]]
    found = _steps(session, [end])
    return dict(
        found, described=described, shape=list(out.shape), default=op.attr("x_num_col_dims")
    )


@static
def editing_a_block(fluid, session):
    x, y = fluid.data("x", [None, 4]), fluid.data("y", [None, 1])
    scaled = fluid.layers.scale(x, 2.0)
    end = fluid.layers.relu(scaled)
    block, found = fluid.default_main_program().global_block(), {}

    def note(label):
        for key, value in _steps(session, [end], 3).items():
            found[label + key] = value

    note("built")
    block.ops[0]._set_attr("scale", -3.0)
    note("set")
    moved = block.create_var(name="moved", dtype="float32")
    inputs = {"X": [scaled], "Y": [y]}
    block._insert_op(1, type="elementwise_add", inputs=inputs, outputs={"Out": [moved]})
    block.ops[2]._rename_input(scaled.name, "moved")
    note("inserted")
    block._remove_op(1)
    block.ops[1]._rename_input("moved", "x")
    note("removed")
    return dict(found, shape=list(moved.shape), types=[op.type for op in block.ops])


@static
def roles(fluid, session):
    _, loss = _regression(fluid)
    fluid.optimizer.SGD(0.1).minimize(loss)
    ops = fluid.default_main_program().global_block().ops
    by_type = {op.type: int(op.attr("op_role")) for op in ops}
    return {kind: by_type[kind] for kind in ("mul", "mean", "sgd")}


@static
def initializers(fluid, session):
    init, found = fluid.initializer, {}
    chosen = {
        "constant": init.Constant(2.5),
        "array": init.NumpyArrayInitializer(session.floats(3, 3)),
        "diagonal": init.Uniform(1.0, 1.0000002, diag_num=3, diag_step=3, diag_val=7.0),
    }
    for name, initializer in chosen.items():
        fluid.layers.create_parameter([3, 3], "float32", name, default_initializer=initializer)
    session.executor.run(fluid.default_startup_program())
    session.tensor("constant").set(session.floats(3, 3), session.place)
    session.executor.run(fluid.default_startup_program())
    for name in chosen:
        found[name] = session.value(name)
    return found
