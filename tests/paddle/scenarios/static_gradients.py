"""Which gradients a static graph has, what clips them, and which updates a run makes."""

import importlib
import re

import numpy as np

from tests.paddle.scenarios._static import static
from tests.paddle.scenarios.static_core import _regression, _steps

_WEIGHTS = ["fc_0.w_0", "fc_0.b_0", "fc_1.w_0", "fc_1.b_0"]


@static
def error_clips_are_read_by_minimize(fluid, session):
    hidden, loss = _regression(fluid)
    block = fluid.default_main_program().global_block()
    hidden.error_clip = fluid.clip.ErrorClipByValue(0.05)
    block.var("fc_1.w_0").error_clip = fluid.clip.ErrorClipByValue(0.01)
    fluid.optimizer.SGD(0.5).minimize(loss)
    hidden.error_clip = None
    session.start()
    return _steps(session, [*_WEIGHTS, hidden.name + "@GRAD"])


@static
def error_clips_need_their_callback(fluid, session):
    hidden, loss = _regression(fluid)
    session.start()
    found = {}
    for name, callbacks in (("plain", None), ("clipped", [fluid.clip.error_clip_callback])):
        program = fluid.default_main_program().clone()
        program.global_block().var(hidden.name).error_clip = fluid.clip.ErrorClipByValue(0.01)
        with fluid.program_guard(program):
            fluid.backward.append_backward(
                program.global_block().var(loss.name), None, None, callbacks
            )
        steps = _steps(session, ["fc_0.w_0@GRAD"], program=program)
        found.update({f"{name} {key}": value for key, value in steps.items()})
    return found


@static
def pruning_runs_one_optimizer(fluid, session):
    hidden, loss = _regression(fluid)
    other = fluid.layers.mean(fluid.layers.square(fluid.layers.fc(hidden, 2)))
    tasks = [(x, fluid.optimizer.SGD(0.3).minimize(x)) for x in (loss, other)]
    later = fluid.layers.scale(fluid.default_main_program().global_block().var("fc_0.w_0"), 2.0)
    session.start()
    for task in tasks * 3:
        session.run({"x": session.floats(5, 4), "y": session.floats(5, 1)}, task, use_prune=True)
    kept = fluid.default_main_program()._prune(later).global_block().ops
    return dict({name: session.value(name) for name in _WEIGHTS}, kept=[op.type for op in kept])


@static
def editing_an_update(fluid, session):
    _, loss = _regression(fluid)
    updates, _ = fluid.optimizer.Momentum(0.1, 0.75).minimize(loss)
    before = updates[0].attr("mu")
    for op in fluid.default_main_program().global_block().ops:
        if op.type == "momentum" and op.input("Param") == ["fc_0.w_0"]:
            op._set_attr("mu", 0.25)
    session.start()
    return dict(_steps(session, _WEIGHTS), before=before)


@static
def inputs_that_get_no_gradient(fluid, session):
    """A gradient of zeros in their place would let weight decay change them."""
    layers = fluid.layers

    def made(*shape):
        return layers.create_parameter(list(shape), "float32") * 1.0

    def rows(*shape):
        return layers.lod_reset(made(*shape), target_lod=[0, shape[0]])

    def ones(*shape):
        return layers.ones(list(shape), "int32")

    cases = {
        "yolo_box": lambda: layers.yolo_box(made(1, 7, 2, 2), ones(1, 2), [1, 1], 2, 0.1, 32)[0],
        "yolov3_loss": lambda: layers.yolov3_loss(
            made(1, 7, 2, 2), made(1, 2, 4), ones(1, 2), [1, 1], [0], 2, 0.5, 32, made(1, 2)
        ),
        "box_clip": lambda: layers.box_clip(rows(2, 4), made(1, 3)),
        "roi_align": lambda: layers.roi_align(made(1, 2, 4, 4), rows(2, 4)),
        "roi_pool": lambda: layers.roi_pool(made(1, 2, 4, 4), rows(2, 4)),
        "bipartite_match": lambda: layers.bipartite_match(rows(2, 2))[1],
        "target_assign": lambda: layers.target_assign(rows(2, 2, 4), ones(1, 2), None, 0)[0],
        "sequence_expand": lambda: layers.sequence_expand(rows(1, 2), rows(3, 2)),
        "sequence_pad": lambda: layers.sequence_pad(rows(3, 2), made(1), 4)[0],
        "lod_reset": lambda: layers.lod_reset(made(3, 2), rows(3, 2)),
        "unique": lambda: layers.unique(made(4))[0],
        "label_smooth": lambda: layers.label_smooth(made(2, 2)),
    }
    found = {}
    for name, case in cases.items():
        with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
            loss = layers.reduce_sum(case()) + made(1)
            found[name] = [p.name for p, _ in fluid.backward.append_backward(loss)]
    return found


@static
def the_sums_of_data_norm(fluid, session):
    x, found = fluid.data("x", [None, 4]), {}
    x.stop_gradient = False  # or else Paddle leaves out the gradient of the scale
    first = {"batch_size": 4.0, "batch_sum": 1.0, "batch_square": 5.0}
    kinds = {"plain": {}, "slots": {"slot_dim": 2}}
    kinds["scaled"] = {"slot_dim": 2, "enable_scale_and_shift": True}
    normed = [
        fluid.layers.data_norm(x, epsilon=1e-3, param_attr=first, name=name, **settings)
        for name, settings in kinds.items()
    ]
    _, pairs = fluid.optimizer.SGD(0.01).minimize(
        fluid.layers.mean(normed[0] * normed[1] * normed[2])
    )
    session.executor.run(fluid.default_startup_program())
    for step in range(3):
        values = session.floats(3, 4) * np.float32([[0, 1, step, 1], [1, 1, step, 1], [1, 1, 0, 1]])
        grads = session.run({"x": values}, [grad for _, grad in pairs])
        found.update({f"{step} {p.name}": grad for (p, _), grad in zip(pairs, grads)})
    return found


@static
def layers_along_sequences(fluid, session):
    nn = importlib.import_module(fluid.__name__ + ".dygraph.nn")
    x = fluid.data("x", [None, 4], lod_level=1)
    out = nn.RowConv("row", 2, act="tanh")(nn.SequenceConv("window", 3, act="tanh")(x))
    _, pairs = fluid.optimizer.SGD(0.5).minimize(fluid.layers.mean(out))
    session.start()
    for _ in range(3):
        session.run({"x": fluid.create_lod_tensor(session.floats(5, 4), [[2, 3]], session.place)})
    return {p.name: session.value(p.name) for p, _ in pairs}


@static
def declared_lod_levels(fluid, session):
    layers = fluid.layers
    free, plain = fluid.data("free", [None, 4], lod_level=1), fluid.data("plain", [None, 4])
    square = fluid.data("square", [4, 4], lod_level=2)
    results = [
        layers.concat([square, square], 0),
        layers.concat([plain, free], 1),
        layers.concat([free, plain], 1),
        layers.reduce_sum(square, 0),
        layers.reduce_sum(square, 1),
        layers.fc([plain, free], 3),
    ]
    return {"levels": [x.lod_level for x in results]}


@static
def name_scopes(fluid, session):
    x = fluid.data("x", [2])
    made = []
    with fluid.name_scope("outer"):
        for _ in range(2):
            with fluid.name_scope("inner"):
                made.append(x * 2)
        made.append(x * 2)
    made.append(x * 2)
    paths = [y.op.attr("op_namescope") for y in made]
    # The outer one is numbered by its uses in the whole process.
    return {"paths": [re.sub(r"outer_\d+", "outer", path) for path in paths]}
