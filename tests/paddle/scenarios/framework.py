"""Raw operators, private helpers, and the small functions of `fluid.framework`."""

import logging

import numpy as np


def _variable(fluid, *shape, seed=0):
    values = np.random.RandomState(seed).normal(size=shape).astype("float32")
    x = fluid.dygraph.to_variable(values)
    x.stop_gradient = False
    return x


def _raises(call):
    try:
        call()
    except Exception:
        return True
    return False


def function_from_raw_operators(paddle):
    fluid = paddle.fluid
    x, y = _variable(fluid, 3, 4), _variable(fluid, 3, 4, seed=1)
    weights = fluid.ParamAttr(initializer=fluid.initializer.Constant(0.3))
    bias = fluid.ParamAttr(initializer=fluid.initializer.Constant(0.1))
    helper = fluid.layer_helper.LayerHelper(
        "mine", input=[x, y], param_attr=weights, bias_attr=bias, act="tanh"
    )
    parts, made = [], []
    for each, attr in helper.iter_inputs_and_params():
        made.append(helper.create_parameter(attr=attr, shape=[4, 2], dtype=helper.input_dtype()))
        parts.append(helper.create_variable_for_type_inference(each.dtype))
        helper.append_op(
            type="mul",
            inputs={"X": each, "Y": made[-1]},
            outputs={"Out": parts[-1]},
            attrs={"x_num_col_dims": 1, "y_num_col_dims": 1},
        )
    total = helper.create_variable_for_type_inference("float32")
    helper.append_op(
        type="sum", inputs={"X": parts}, outputs={"Out": total}, attrs={"use_mkldnn": False}
    )
    out = helper.append_activation(helper.append_bias_op(total))
    out.backward()
    names = [parameter.name for parameter in made]
    return {"out": out, "x": x.gradient(), "weight": made[1].gradient(), "names": names}


def layer_from_raw_operators(paddle):
    fluid = paddle.fluid
    helper = fluid.dygraph.Layer("mine")._helper
    x = _variable(fluid, 2, 3, 4)
    unit, norm, whole, cut = (helper.create_variable_for_type_inference(x.dtype) for _ in "abcd")
    helper.append_op(
        type="norm",
        inputs={"X": x},
        outputs={"Out": unit, "Norm": norm},
        attrs={"axis": 1, "epsilon": 1e-3},
    )
    types = {"in_dtype": x.dtype, "out_dtype": fluid.core.VarDesc.VarType.INT32}
    helper.append_op(type="cast", inputs={"X": [x * 3]}, outputs={"Out": [whole]}, attrs=types)
    helper.append_op(type="relu", inputs={"X": x}, outputs={"Out": cut}, stop_gradient=True)
    out = helper.append_activation(unit, act="sigmoid")
    out.backward()
    return {"out": out, "x": x.gradient(), "whole": whole, "cut": [cut.stop_gradient]}


def core_operators(paddle):
    fluid = paddle.fluid
    ops = fluid.core.ops
    x, weight, scale = (
        _variable(fluid, 2, 4, 5, 5),
        _variable(fluid, 4, 1, 3, 3),
        _variable(fluid, 4),
    )
    window = ("strides", [1, 2], "paddings", [1, 1], "dilations", [1, 1], "groups", 4)
    plain = ops.conv2d(x, weight, *window, "use_cudnn", True)
    depthwise = ops.depthwise_conv2d(x, weight, *window, "use_cudnn", False)
    normed, _, _ = ops.instance_norm(depthwise, scale, scale * 2, "epsilon", 1e-3)
    biased = fluid.dygraph_utils._append_bias_in_dygraph(normed, scale, 1)
    active = fluid.dygraph_utils._append_activation_in_dygraph(biased, "relu", use_cudnn=True)
    flat, _ = ops.reshape2(active, "shape", [0, -1])
    left, right = ops.split(flat, 2, "axis", 1, "num", 2)
    product = fluid.framework._varbase_creator(dtype=x.dtype)
    ops.matmul(left, right, product, "transpose_Y", True, "alpha", 0.5)
    product.backward()
    rows = ops.lookup_table(flat, fluid.dygraph.to_variable(np.array([[1], [0], [1]], "int64")))
    return {"plain": plain, "product": product, "weight": weight.gradient(), "rows": rows}


def tracer_and_blocks(paddle):
    fluid = paddle.fluid
    x, tracer = _variable(fluid, 2, 5), fluid.framework._dygraph_tracer()
    traced, appended = fluid.framework._varbase_creator(), fluid.framework._varbase_creator()
    tracer.trace_op("scale", {"X": [x]}, {"Out": [traced]}, {"scale": 2.0})
    role = fluid.core.op_proto_and_checker_maker.OpRole.Optimize
    x.block.append_op(
        type="abs", inputs={"X": x}, outputs={"Out": appended}, attrs={"op_role": int(role)}
    )
    tracer.eval_mode()
    kept, mode = fluid.layers.dropout(x, 0.25), tracer._train_mode
    tracer.train_mode()
    with fluid.dygraph.base._switch_tracer_mode_guard_(is_train=False):
        stopped = x * 2
    return {
        "traced": traced,
        "appended": appended,
        "kept": kept,
        "flags": [mode, tracer._train_mode, stopped.stop_gradient, (x * 2).stop_gradient],
        "type": x.type == fluid.core.VarDesc.VarType.LOD_TENSOR,
        "kinds": [isinstance(x, fluid.core.VarBase), x.name in x.to_string(True)],
    }


def static_scopes_run_eagerly(paddle):
    fluid = paddle.fluid
    x, main, startup = _variable(fluid, 3), fluid.Program(), fluid.Program()
    with fluid.program_guard(main, startup), fluid.name_scope("a"), fluid.device_guard("cpu"):
        inside = [fluid.default_main_program() is main, fluid.default_startup_program() is startup]
        y = fluid.layers.exp(x)
    return {"y": y, "defaults": [*inside, fluid.default_main_program() is main]}


def _doubled(x):
    return x * 2


def declarative_functions(paddle):
    D = paddle.fluid.dygraph
    x = _variable(paddle.fluid, 3)
    translator = D.ProgramTranslator()
    translator.enable(True)
    return {
        "tensor": D.declarative(_doubled)(x),
        "array": D.declarative(_doubled)(x.numpy()),
        "eager": D.dygraph_to_static_func(_doubled)(x),
    }


def switches(paddle):
    fluid = paddle.fluid
    before = fluid.get_flags(["FLAGS_check_nan_inf", "FLAGS_eager_delete_tensor_gb"])
    fluid.set_flags({"FLAGS_eager_delete_tensor_gb": 1.5})
    changed = fluid.get_flags("FLAGS_eager_delete_tensor_gb")
    fluid.set_flags(before)
    versions = [("1.6.0",), ("1.8.5",), ("1.8.6",), ("2",), ("1.2", "1.5"), ("1.7", "1.9"), ("x",)]
    return {
        "flags": [float(value) for value in (*before.values(), *changed.values())],
        "unknown": _raises(lambda: fluid.set_flags({"FLAGS_nothing": 1})),
        "refused": [_raises(lambda v=v: fluid.require_version(*v)) for v in versions],
        "places": [isinstance(place, fluid.CPUPlace) for place in fluid.cpu_places(2)],
        "modes": [fluid.in_dygraph_mode(), fluid.dygraph.enabled()],
        "dtype": fluid.framework.convert_np_dtype_to_dtype_("int64")
        == fluid.core.VarDesc.VarType.INT64,
    }


def decorators_and_loggers(paddle):
    fluid = paddle.fluid
    events = []

    @fluid.wrapped_decorator.signature_safe_contextmanager
    def block(name):
        events.append(name)
        yield
        events.append("left")

    with block("entered"):
        events.append(fluid.framework.dygraph_only(_doubled)("a"))
    twice = fluid.wrapped_decorator.wrap_decorator(lambda f: lambda x: f(f(x)))(_doubled)
    logger = fluid.log_helper.get_logger("scenario", logging.ERROR, "%(message)s")
    return {
        "events": [*events, twice("b"), twice.__name__],
        "logger": [logger.level, logger.propagate],
    }


def python_2_helpers(paddle):
    compat = paddle.compat
    words = [b"a", "b"]
    compat.to_text(words, inplace=True)
    return {
        "text": [*words, compat.to_text("é".encode()), compat.get_exception_message(KeyError(1))],
        "bytes": compat.to_bytes(["é", b"b"]),
        "numbers": [compat.round(2.5), compat.round(-0.125, 2), compat.floor_division(-7, 2)],
        "long": compat.long_type("12"),
    }


def first_moments_of_random_functions(paddle):
    L = paddle.fluid.layers
    uniform = L.uniform_random([300, 200], min=1, max=4).numpy()
    normal = L.gaussian_random([300, 200], mean=-1, std=2, dtype="float64").numpy()
    moments = [uniform.min(), uniform.max(), uniform.mean(), normal.mean(), normal.std()]
    return {
        "moments": np.round(np.array(moments, float), 1),
        "types": [str(uniform.dtype), str(normal.dtype)],
    }


def collating(paddle):
    images, labels = paddle.fluid.io.default_collate_fn(
        [(np.ones(2, "float32") * i, i) for i in (1, 2)]
    )
    return {"images": images, "labels": labels}


def subclass_of_the_tensor(paddle):
    fluid = paddle.fluid

    class Mine(fluid.core.VarBase):
        def __init__(self, x):
            super().__init__(x.dtype, x.shape, x.name + "_mine", x.type, True)
            fluid.layers.assign(x, self)

    x = _variable(fluid, 2, 3)
    y = Mine(x * 2)
    (y * y).backward()
    return {"y": y, "x": x.gradient(), "facts": [y.persistable, y.name.endswith("_mine")]}


def concat_of_one_tensor(paddle):
    x = _variable(paddle.fluid, 2, 3, 4)
    return {str(axis): paddle.fluid.layers.concat(x, axis) for axis in (0, 1)}


def update_operators(paddle):
    fluid = paddle.fluid
    ops, full = fluid.core.ops, fluid.layers.fill_constant
    rate = full([1], "float32", 0.1)
    a, b, c, d = (_variable(fluid, 2, 3, seed=i) for i in range(4))
    plain, ahead, first, second = (full([2, 3], "float32", 0) for _ in range(4))
    moments = [first, second, full([1], "float32", 0.8), full([1], "float32", 0.999)]
    for step in range(3):
        g = _variable(fluid, 2, 3, seed=10 + step).detach()
        ops.sgd(a, rate, g, a)
        ops.momentum(b, g, plain, rate, b, plain, "mu", 0.9)
        ops.momentum(c, g, ahead, rate, c, ahead, "mu", 0.5, "use_nesterov", True)
        ops.adam(d, g, rate, *moments, d, *moments, "beta1", 0.8, "epsilon", 1e-3)
    return dict(zip("abcdefghij", [a, b, c, d, plain, ahead, *moments]))
