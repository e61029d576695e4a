"""The files of static programs, the programs that are loaded from them, and their `desc`."""

import os
import pickle
import tempfile
import warnings

import numpy as np

from tests.paddle.scenarios._static import static


def _network(fluid):
    L = fluid.layers
    x = fluid.data("x", [None, 2, 4, 4])
    hidden = L.batch_norm(L.conv2d(x, 3, 3, bias_attr=False), act="tanh")
    return x, hidden, L.fc(hidden, 2)


def _saved_and_loaded(fluid, s):
    _, hidden, out = _network(fluid)
    s.start()
    with tempfile.TemporaryDirectory() as folder:
        fluid.io.save_inference_model(folder, ["x"], [out], s.executor)
        return (hidden.name, *fluid.io.load_inference_model(folder, s.executor))


@static
def names_in_files(fluid, s):
    L, io, found = fluid.layers, fluid.io, {}
    out = _network(fluid)[-1]
    fluid.optimizer.Adam(L.exponential_decay(0.1, 2, 0.5)).minimize(L.mean(out))
    s.start()
    s.run({"x": s.floats(2, 2, 4, 4)})
    for name, save in {
        "params": lambda folder: io.save_params(s.executor, folder),
        "persistables": lambda folder: io.save_persistables(s.executor, folder),
        "vars": lambda folder: io.save_vars(
            s.executor, folder, predicate=lambda v: v.name == "fc_0.b_0"
        ),
        "model": lambda folder: io.save_inference_model(folder, "x", out, s.executor),
        "renamed": lambda f: io.save_inference_model(f, ["x"], [out], s.executor, None, "m", "p"),
        "only": lambda f: io.save_inference_model(f, ["x"], [out], s.executor, program_only=True),
        "whole": lambda folder: io.save_inference_model(
            folder, ["x"], [out], s.executor, export_for_deployment=False
        ),
    }.items():
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found[name + " returns"] = str(save(folder))
            found[name] = sorted(os.listdir(folder))
    with tempfile.TemporaryDirectory() as folder:
        fluid.save(fluid.default_main_program(), os.path.join(folder, "m"))
        found["save"] = sorted(os.listdir(folder))
        for suffix in ("pdparams", "pdopt"):
            with open(os.path.join(folder, "m." + suffix), "rb") as file:
                state = pickle.load(file)
            found[suffix] = [f"{k} {v.dtype} {v.shape}" for k, v in sorted(state.items())]
    return found


@static
def operators_that_save_and_load(fluid, s):
    block = fluid.default_main_program().global_block()
    x, values = fluid.data("x", [None, 2]), [s.floats(3, 2) for _ in range(4)]
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        one, both = os.path.join(folder, "one"), os.path.join(folder, "both")
        block.append_op(type="save", inputs={"X": [x]}, outputs={}, attrs={"file_path": one})
        raw = block.create_var(type=fluid.core.VarDesc.VarType.RAW, persistable=True)
        block.append_op(
            type="save_combine",
            inputs={"X": [x * 2, x]},
            outputs={"Y": raw},
            attrs={"file_path": both},
        )
        read = [block.create_var(shape=[-1, 2], dtype="float32") for _ in range(3)]
        block.append_op(type="load", inputs={}, outputs={"Out": read[0]}, attrs={"file_path": one})
        block.append_op(
            type="load_combine", inputs={}, outputs={"Out": read[1:]}, attrs={"file_path": both}
        )
        for step, value in enumerate(values):
            found[f"run {step}"] = np.array(s.run({"x": value}, read))
    return found


@static
def a_loaded_program_is_cut(fluid, s):
    hidden, program, feeds, fetches = _saved_and_loaded(fluid, s)
    feed, block = {"x": s.floats(2, 2, 4, 4)}, program.global_block()
    part = program._prune([block.var(hidden)])
    return {
        "ends": feeds + [x.name for x in fetches],
        "kinds": [op.type for op in block.ops],
        "part": [op.type for op in part.global_block().ops],
        "desc": program.desc.get_feed_target_names() + program.desc.get_fetch_target_names(),
        "hidden": s.run(feed, [hidden], part)[0],
        "out": s.run(feed, fetches, program.clone(for_test=True))[0],
    }


@static
def a_loaded_auc_accumulates(fluid, s):
    scores, label = fluid.data("scores", [None, 2]), fluid.data("label", [None, 1], "int64")
    area = fluid.layers.auc(scores, label)[0]
    s.start()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fluid.io.save_inference_model(folder, ["scores", "label"], [area], s.executor)
        program, _, fetches = fluid.io.load_inference_model(folder, s.executor)
    labels = np.array([[0], [1]] * 3, "int64")
    feeds = [{"scores": np.abs(s.floats(6, 2)), "label": labels} for _ in range(4)]
    return {"areas": np.ravel([s.run(feed, fetches, program)[0] for feed in feeds])}


def _fine_tuned(fluid, s, as_parameters):
    L = fluid.layers
    hidden, program, _, _ = _saved_and_loaded(fluid, s)
    block, startup = program.global_block(), fluid.Program()
    for index in reversed(range(len(block.ops))):
        if block.ops[index].type in ("feed", "fetch"):
            block._remove_op(index)
    block.var(hidden).stop_gradient = not as_parameters
    if as_parameters:
        for name in ("conv2d_0.w_0", "batch_norm_0.w_0", "batch_norm_0.b_0"):
            var = block.var(name)
            block.create_parameter(name=name, shape=var.shape, dtype=var.dtype, type=var.type)
        for op in block.ops:
            if op.has_attr("is_test"):
                op._set_attr("is_test", False)
    with fluid.program_guard(program, startup), fluid.unique_name.guard("new_"):
        head = fluid.ParamAttr("head", fluid.initializer.NumpyArrayInitializer(s.floats(12, 1)))
        loss = L.mean(L.square(L.fc(block.var(hidden), 1, param_attr=head, bias_attr=False) - 1))
        _, pairs = fluid.optimizer.SGD(0.05).minimize(loss)
    s.run(program=startup)
    feed = {"x": s.floats(3, 2, 4, 4)}
    losses = [s.run(feed, [loss], program)[0] for _ in range(4)]
    kept = {name: s.value(name) for name in ("conv2d_0.w_0", "batch_norm_0.w_1", "head")}
    return dict(kept, losses=np.array(losses), trained=sorted(p.name for p, _ in pairs))


@static
def a_loaded_program_trains_its_new_layers(fluid, s):
    return _fine_tuned(fluid, s, False)


@static
def a_loaded_program_trains_what_is_made_a_parameter(fluid, s):
    return _fine_tuned(fluid, s, True)


@static
def a_model_is_written_by_hand(fluid, s):
    io, out = fluid.io, _network(fluid)[-1]
    s.start()
    program = fluid.default_main_program().clone()._prune(targets=[out])
    program = program._inference_optimize(prune_read_op=True)
    io.prepend_feed_ops(program, ["x"])
    io.append_fetch_ops(program, [out.name])
    program.desc.flush()
    program.desc._set_version()
    fluid.core.save_op_compatible_info(program.desc)
    weights = io.save_persistables(s.executor, None, program)
    with fluid.scope_guard(fluid.Scope()):
        data = program.desc.serialize_to_string()
        loaded, feeds, fetches = io.load_inference_model(None, s.executor, data, weights)
        return {"out": s.run({feeds[0]: s.floats(2, 2, 4, 4)}, fetches, loaded)[0]}


@static
def programs_are_parsed(fluid, s):
    x = fluid.data("x", [None, 2])
    weight = fluid.initializer.NumpyArrayInitializer(s.floats(2, 3))
    out = fluid.layers.reshape(fluid.layers.fc(x, 3, param_attr=weight, act="relu"), [-1])
    startup, main = (
        fluid.Program.parse_from_string(program.desc.serialize_to_string())
        for program in (fluid.default_startup_program(), fluid.default_main_program())
    )
    s.run(program=startup)
    return {"out": s.run({"x": s.floats(2, 2)}, [out.name], main)[0]}


@static
def descs_edit_the_program(fluid, s):
    x, _ = fluid.data("x", [None, 2]), fluid.data("y", [None, 2])
    out = fluid.layers.scale(x, 2.0)
    feed = {"x": s.floats(1, 3), "y": s.floats(1, 2)}
    x.desc.set_shape([-1, 3])
    block = fluid.default_main_program().desc.block(0)
    op, found = block.op(block.op_size() - 1), {"before": s.run(feed, [out])[0]}
    op._set_attr("scale", 3.0)
    op.set_input("X", ["y"])
    block.find_var(out.name.encode()).set_persistable(True)
    s.run(feed)
    described = [x.shape, x.desc.shape(), x.desc.name(), x.desc.need_check_feed(), out.persistable]
    described += [op.type(), op.input("X"), op.output_arg_names(), op.attr("scale")]
    described += [int(x.desc.type()), int(x.desc.dtype()), block.has_var(b"z"), block.parent]
    return dict(found, after=s.value(out.name), described=str(described))


@static
def a_weight_file_is_read_by_hand(fluid, s):
    kinds = fluid.proto.framework_pb2.VarType
    _network(fluid)
    s.start()
    with tempfile.TemporaryDirectory() as folder:
        fluid.io.save_params(s.executor, folder)
        with open(os.path.join(folder, "conv2d_0.w_0"), "rb") as file:
            data = file.read()
    size, desc = int(np.frombuffer(data[16:20], "int32")[0]), kinds.TensorDesc()
    desc.ParseFromString(data[20 : 20 + size])
    return {
        "dims": list(desc.dims),
        "types": [desc.data_type, kinds.FP32, kinds.FP16, kinds.INT8, kinds.INT64],
        "values": np.frombuffer(data[20 + size :], "float32"),
    }
