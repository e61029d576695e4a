"""Branches, loops, tensor arrays, nested structures, and tensors that receive results."""

import collections

import numpy as np


def _number(L, value, dtype="int64"):
    return L.fill_constant([1], dtype, value)


def _variable(paddle, values):
    x = paddle.fluid.dygraph.to_variable(np.array(values, "float32"))
    x.stop_gradient = False
    return x


def branches(paddle):
    L = paddle.fluid.layers
    yes, no = _number(L, 1, "bool"), _number(L, 0, "bool")
    a, b, c = (lambda name=name: name for name in "abc")
    x = _variable(paddle, [2, 3])
    L.cond(x[0] < x[1], lambda: x * x, lambda: x).backward()
    return {
        "cond": [L.cond(yes, a, b), L.cond(no, a, b), str(L.cond(no, a)), str(L.cond(yes))],
        "gradient": x.gradient(),
        "case": [
            L.case([(no, a), (yes, b), (yes, c)]),
            L.case([(no, a), (no, b)]),
            L.case([(no, a), (no, b)], default=c),
        ],
        "switch_case": [
            L.switch_case(_number(L, index, "int32"), functions, default)
            for functions in ([a, b], {5: a, 1: b}, [(1, a), (0, b)])
            for default in (None, c)
            for index in (0, 1, 7)
        ],
    }


def loops(paddle):
    L = paddle.fluid.layers
    x = _variable(paddle, [1.5, -0.5])
    i, power = L.while_loop(
        lambda i, power: L.less_than(i, _number(L, 3)),
        lambda i, power: (L.increment(i), power * x),
        [_number(L, 0), x],
    )
    power.backward()
    (single,) = L.while_loop(lambda n: n < 20, lambda n: n * 3, [_number(L, 1)])
    (idle,) = L.while_loop(lambda n: n < 0, lambda n: n * 3, (_number(L, 1),))
    return {"i": i, "power": power, "gradient": x.gradient(), "single": single, "idle": idle}


def tensor_arrays(paddle):
    L = paddle.fluid.layers
    x, array = _variable(paddle, [[1, 2], [3, 4]]), L.create_array("float32")
    for position, value in ((0, x), (1, x * 2), (0, x * 3), (2, x[:, :1])):
        assert L.array_write(value, _number(L, position), array) is array
    joined, lengths = L.tensor_array_to_tensor(array)
    stacked, stacked_lengths = L.tensor_array_to_tensor(array[:2], axis=0, use_stack=True)
    joined.backward()
    return {
        "lengths": [L.array_length(array), L.array_length(L.array_write(x, _number(L, 0)))],
        "read": L.array_read(array, _number(L, 1)),
        "joined": joined,
        "joined lengths": lengths,
        "stacked": stacked,
        "stacked lengths": stacked_lengths,
        "gradient": x.gradient(),
    }


def made_variables(paddle):
    L = paddle.fluid.layers
    x = _variable(paddle, [1, 2])
    empty, kept = L.create_tensor("int32"), L.create_tensor("float32", "kept", persistable=True)
    names = [empty.name, kept.name, str(empty.dtype)]
    L.assign(np.array([[4, 5]], "int32"), empty)
    L.assign(x * 2, kept)
    rate = L.create_global_var([1], 0.5, "float32", persistable=True, name="rate")
    L.assign(rate * 3, rate)
    counter = L.autoincreased_step_counter("steps", begin=3, step=2)
    return {
        "names": [*names, rate.name, counter.name],
        "flags": [kept.persistable, rate.persistable, rate.stop_gradient, empty.persistable],
        "assigned": empty,
        "kept": kept,
        "rate": rate,
        "global": L.create_global_var([2, 1], 7, "int64"),
        "counter": counter,
        "first step": L.autoincreased_step_counter(),
        "rank": L.rank(empty),
    }


def results_in_given_tensors(paddle):
    L = paddle.fluid.layers
    x, flag = _variable(paddle, [[1, 2], [3, 5]]), _number(L, 1, "bool")
    outs = [L.create_tensor("float32") for _ in range(6)]
    L.logsumexp(x, 1, out=outs[0])
    L.addcmul(x, x, x, out=outs[1])
    L.trace(x, out=outs[2])
    L.clamp(x, 2.0, 4.0, output=outs[3])
    L.full_like(x, 3.0, out=outs[4])
    L.sums([x, x], out=outs[5])
    L.is_empty(x, cond=flag)
    found = {"out" + str(i): out for i, out in enumerate(outs)}
    found["its own dtype"] = L.fill_constant([2], "float32", 3, out=_number(L, 0))
    # An input that is being optimised stays so.
    L.assign(np.full((2, 2), 4, "float32"), x)
    (x * x).backward()
    return dict(found, flag=flag, gradient=x.gradient())


def loose_arguments(paddle):
    L = paddle.fluid.layers
    two, x = _number(L, 2, "int32"), _variable(paddle, np.arange(12).reshape(3, 4))
    pair = L.assign(np.array([2, -1], "int32"))
    return {
        "fill_constant": L.fill_constant([two, 3.0], "int64", _number(L, 2**40 + 1)),
        "range": L.range(0.5, 5, 1.5, "int64"),
        "tenths": L.range(0, 1, 0.1, "float32"),
        "arange": L.arange(two, two * 4, two),
        "linspace": L.linspace(x[0, 1], x[2, 0], two * 2, "float64"),
        "crop": L.crop(x, [2, 1], L.abs(pair) - 1),
        "crop_tensor": L.crop_tensor(x, pair, [1, two]),
        "sign": L.sign(np.array([-2, 0, 3], "float32")),
        "diag": L.diag(np.array([1, 2], "int32")),
        "sum": L.sum([x, L.zeros([0], "float32")]),
        "gather_nd": L.gather_nd(x, L.zeros([2, 0], "int64")),
        "scatter_nd_add": L.scatter_nd_add(x[0], L.zeros([3, 0], "int64"), x),
        "where": L.where(x > 99),
    }


def raw_operators(paddle):
    F, x = paddle.fluid, _variable(paddle, [[1, -2], [4, 3]])
    helper = F.layer_helper.LayerHelper("raw")

    def run(type, inputs, **attrs):
        out = helper.create_variable_for_type_inference("float32")
        helper.append_op(type=type, inputs=inputs, outputs={"Out": out}, attrs=attrs)
        return out

    return {
        "softshrink": run("softshrink", {"X": x}, **{"lambda": 1.5}),
        "fill_constant": run("fill_constant", {}, shape=[2], dtype=3, str_value=str(2**40 + 1)),
        "assign_value": run("assign_value", {}, shape=[2], dtype=0, bool_values=[True, False]),
        "arg_max": run("arg_max", {"X": x}, axis=1, dtype=2),
        "reduce_sum": run("reduce_sum", {"X": x}, dim=[0], in_dtype=5, out_dtype=6),
        "minus": run("minus", {"X": x, "Y": x * x}),
        "squared_l2_norm": run("squared_l2_norm", {"X": x}),
        "l1_norm": run("l1_norm", {"X": x}),
    }


def _with_callbacks(L, x, out):
    def backward(y, gradient):
        return np.array(gradient) * (1 - np.array(y) ** 2)

    L.py_func(lambda x: np.tanh(np.array(x)), x, out, backward, skip_vars_in_backward_input=x)
    return L.reduce_sum(L.square(L.Print(out, message="tanh", summarize=2)))


def python_callbacks(paddle):
    """Paddle runs these two in a static graph only."""
    F, values = paddle.fluid, np.array([[0.5, -1], [2, 0.1]], "float32")
    if paddle.__name__ != "paddle":
        x = _variable(paddle, values)
        total = _with_callbacks(F.layers, x, F.layers.create_tensor("float32"))
        total.backward()
        return {"total": total, "gradient": x.gradient()}
    program = F.Program()
    with F.framework._dygraph_guard(None), F.program_guard(program):
        x = F.data("x", [2, 2])
        x.stop_gradient = False
        total = _with_callbacks(
            F.layers, x, program.global_block().create_var(shape=[2, 2], dtype="float32")
        )
        found = F.Executor(F.CPUPlace()).run(
            program, {"x": values}, [total, *F.gradients(total, x)]
        )
    return {"total": found[0], "gradient": found[1]}


def norm_of_a_sparse_gradient(paddle):
    F, L = paddle.fluid, paddle.fluid.layers
    table = F.dygraph.Embedding([6, 2], is_sparse=True)
    rows = table(F.dygraph.to_variable(np.array([4, 1, 4], "int64")))
    L.reduce_sum(rows * _variable(paddle, [[1, 2], [3, 4], [5, 6]])).backward()
    gradient = L.get_tensor_from_selected_rows(L.merge_selected_rows(table.weight._grad_ivar()))
    return {"squares": L.reduce_sum(L.square(gradient))}


def nested_structures(paddle):
    U = paddle.fluid.layers.utils
    State = collections.namedtuple("State", "hidden cell")
    nest = [{"z": 1, "a": (2, [3])}, State(4, [5, 6])]
    copied = U.copy_mutable_vars(nest)

    def outcome(function, *arguments):
        try:
            return repr(function(*arguments))
        except (TypeError, ValueError) as error:
            return "TypeError" if isinstance(error, TypeError) else "ValueError"

    return {
        "flatten": U.flatten(nest) + U.flatten(7),
        "copy": [copied == nest, copied[0] is nest[0]],
        "is_sequence": list(map(U.is_sequence, ([], (), {}, "ab", np.zeros(2), 3))),
        "hold_mutable_vars": [U.hold_mutable_vars(nest), U.hold_mutable_vars([1, 2])],
        "symmetric": [U._is_symmetric_padding(p, 2) for p in ([1, 2], [1, 1, 2, 2], [1, 2, 1, 2])],
        "outcomes": [
            outcome(U.pack_sequence_as, nest, list("abcdef")),
            outcome(U.pack_sequence_as, nest, [1]),
            outcome(U.pack_sequence_as, 0, [1]),
            outcome(U.map_structure, lambda a, b: a * b, nest, copied),
            outcome(U.assert_same_structure, nest, copied),
            outcome(U.assert_same_structure, [1, 2], (1, 2)),
            outcome(U.assert_same_structure, [1, 2], (1, 2), False),
            outcome(U.assert_same_structure, [1, [2]], [1, 2]),
            outcome(U.assert_same_structure, {"a": 1}, {"b": 1}),
            outcome(U.convert_to_list, 3, 2, "stride"),
            outcome(U.convert_to_list, (3, 1), 2, "stride"),
            outcome(U.convert_to_list, (3, 1), 3, "stride"),
            outcome(U.convert_to_list, 1.5, 2, "stride"),
        ],
    }


def printing_and_python_functions(paddle):
    """Paddle runs these two in static graphs only."""
    fluid, values = paddle.fluid, np.array([[1, -2]], "float32")

    def network(x, out):
        doubled = fluid.layers.py_func(lambda x: np.array(x) * 2, x, out)
        return fluid.layers.Print(doubled, summarize=1) + 1

    @fluid.dygraph.base.switch_to_static_graph
    def in_a_graph():
        with fluid.program_guard(fluid.Program()):
            out = (
                fluid.default_main_program()
                .current_block()
                .create_var(dtype="float32", shape=[1, 2])
            )
            y = network(fluid.data("x", [1, 2]), out)
            return fluid.Executor(fluid.CPUPlace()).run(feed={"x": values}, fetch_list=[y])[0]

    if paddle.__name__ == "paddle":
        return {"y": in_a_graph()}
    return {"y": network(fluid.dygraph.to_variable(values), fluid.layers.create_tensor("float32"))}
