"""Branches, loops, tensor arrays and callbacks in static graphs."""

import numpy as np

from tests.paddle.scenarios._static import static


def _trained(fluid, session, loss, feeds, fetch=(), optimizer=None):
    (optimizer or fluid.optimizer.SGD(0.1)).minimize(loss)
    session.start()
    found = _runs(session, feeds, [loss, *fetch])
    for p in fluid.default_main_program().all_parameters():
        found[p.name] = session.value(p.name)
    return found


def _runs(session, feeds, fetch):
    found = {}
    for run, feed in enumerate(feeds):
        for index, value in enumerate(session.run(feed, fetch, return_numpy=False)):
            items = [value] if hasattr(value, "lod") else list(value)
            for at, item in enumerate(items):
                key = f"run {run}, fetch {index}, item {at}"
                found[key], found[key + ", lod"] = np.array(item), str(item.lod())
    return found


def _number(fluid, value):
    return fluid.layers.fill_constant([1], "int64", value)


@static
def cond_trains_the_branch_taken(fluid, session):
    L = fluid.layers
    x, flag = fluid.data("x", [-1, 3]), fluid.data("flag", [1], "bool")
    h = L.fc(x, 4, act="tanh")
    y, (z,) = L.cond(flag, lambda: (L.fc(h, 2), [h]), lambda: (L.fc(h * h, 2), [L.scale(h, 3.0)]))
    feeds = [{"x": session.floats(5, 3), "flag": np.array([n % 3 == 0])} for n in range(5)]
    momentum = fluid.optimizer.Momentum(0.1, 0.9)
    return _trained(fluid, session, L.mean(y) + L.mean(z), feeds, [y], momentum)


@static
def cases(fluid, session):
    L = fluid.layers
    n, x = fluid.data("n", [1], "int32"), fluid.data("x", [2])
    pairs = [(n < 1, lambda: x + 1), (n < 3, lambda: L.cond(n < 2, lambda: x * 2, lambda: x * 3))]
    made = [
        L.case(pairs),
        L.case(pairs, default=lambda: L.fill_constant([2], "float32", 9)),
        L.switch_case(n, {3: lambda: x * 4, 1: lambda: x * 5}),
        L.switch_case(n, [lambda: x * 6, lambda: x * 7], default=lambda: x * 8),
        L.cond(n < 2, lambda: L.concat([x, x]), lambda: x),
    ]
    feeds = [{"n": np.array([i], "int32"), "x": session.floats(2)} for i in range(5)]
    return _runs(session, feeds, made)


@static
def minimize_inside_a_branch(fluid, session):
    L = fluid.layers
    x, n = fluid.data("x", [-1, 3]), fluid.data("n", [1], "int32")
    y = L.fc(L.fc(x, 4, act="tanh"), 2)

    def train(optimizer, power):
        loss = L.mean(y**power)
        optimizer.minimize(loss)
        return loss

    adam, sgd = fluid.optimizer.Adam(0.05), fluid.optimizer.SGD(0.2)
    loss = L.case([(n < 1, lambda: train(adam, 2))], lambda: train(sgd, 4))
    session.start()
    feeds = [{"x": session.floats(5, 3), "n": np.array([i % 2], "int32")} for i in range(6)]
    return {**_runs(session, feeds, [loss]), "weight": session.value("fc_0.w_0")}


@static
def gradients_through_arrays(fluid, session):
    L = fluid.layers
    x, n = fluid.data("x", [-1, 3]), fluid.data("n", [1], "int64")
    i = _number(fluid, 0)
    states = L.array_write(L.fc(x, 3), i)
    going = L.less_than(i, n)
    with L.While(going).block():
        new = L.fc(L.array_read(states, i), 3, act="tanh")
        L.increment(i)
        L.array_write(new, i, states)
        L.less_than(i, n, cond=going)
    loss = L.mean(L.array_read(states, i))
    feeds = [{"x": session.floats(2, 3), "n": np.array([n])} for n in (2, 4, 1, 3)]
    return _trained(fluid, session, loss, feeds, [L.array_length(states)])


@static
def arrays(fluid, session):
    L = fluid.layers
    x, i = fluid.data("x", [-1, 2], lod_level=1), _number(fluid, 0)
    array = L.array_write(x * 2, i + 1, L.array_write(x, i, L.create_array("float32")))
    joined, sizes = L.tensor_array_to_tensor(array, 1)
    stacked, _ = L.tensor_array_to_tensor(array, 2, use_stack=True)
    made = [array, L.sums([array, array]), L.array_read(L.assign(array), i + 1), sizes, stacked]
    made += [L.reduce_sum(joined, 0), L.reduce_sum(L.concat(array, 0), 0), L.stack(array, 1)]
    fed = fluid.create_lod_tensor(session.floats(3, 2), [[1, 2]], session.place)
    return _runs(session, [{"x": fed}] * 3, made)


@static
def nested_loops(fluid, session):
    L = fluid.layers
    x, n = fluid.data("x", [2]), fluid.data("n", [1], "int64")

    def outer(i, held):
        inner = L.while_loop(
            lambda j, y: j < i, lambda j, y: [j + 1, y + x], [_number(fluid, 0), held["sum"] * 2]
        )
        grown = L.cond(i < 2, lambda: L.concat([held["all"], x]), lambda: held["all"] + 1)
        return [i + 1, {"sum": inner[1], "all": grown}]

    first = [_number(fluid, 0), {"sum": L.zeros([2], "float32"), "all": x * 1}]
    i, held = L.while_loop(lambda i, held: i < n, outer, first)
    feeds = [{"x": session.floats(2), "n": np.array([n])} for n in (0, 3, 4, 1)]
    return _runs(session, feeds, [i, first[0], held["sum"], held["all"]])


@static
def a_constant_stops_the_gradient_of_a_loop(fluid, session):
    L = fluid.layers
    w = L.create_parameter([1], "float32", name="w")
    first = [_number(fluid, 0), L.zeros([1], "float32")]
    _, total = L.while_loop(lambda i, y: i < 3, lambda i, y: [i + 1, y + w * w], first)
    return _trained(fluid, session, L.mean(total + w), [{}] * 3)


def _first_beams(fluid, session):
    return {
        name: fluid.create_lod_tensor(np.zeros((2, 1), dtype), [[1, 1], [1, 1]], session.place)
        for name, dtype in (("start", "int64"), ("zero", "float32"))
    }


@static
def beam_search_in_a_loop(fluid, session):
    L = fluid.layers
    start = fluid.data("start", [-1, 1], "int64", lod_level=2)
    zero = fluid.data("zero", [-1, 1], lod_level=2)
    i, limit = _number(fluid, 0), _number(fluid, 6)
    ids, scores = L.array_write(start, i), L.array_write(zero, i)
    states = L.array_write(L.fc(fluid.data("x", [-1, 3]), 4), i)
    going = L.less_than(i, limit)
    with L.While(going).block():
        last, total = L.array_read(ids, i), L.array_read(scores, i)
        state = L.sequence_expand(L.array_read(states, i), total)
        state = L.fc([state, L.embedding(last, [7, 4])], 4, act="tanh")
        best, tokens = L.topk(L.softmax(L.fc(L.lod_reset(state, total), 7) * 6), 3)
        summed = L.elementwise_add(L.log(best), L.reshape(total, [-1]), axis=0)
        last, total = L.beam_search(last, total, tokens, summed, 3, end_id=1)
        L.increment(i)
        for value, array in ((state, states), (last, ids), (total, scores)):
            L.array_write(value, i, array)
        L.logical_and(L.less_than(i, limit), L.logical_not(L.is_empty(last)), out=going)
    made = L.beam_search_decode(ids, scores, 3, end_id=1)
    session.start()
    feed = _first_beams(fluid, session)
    return _runs(session, [{**feed, "x": session.floats(2, 3) * 3} for _ in range(3)], made)


@static
def if_else(fluid, session):
    L = fluid.layers
    x = fluid.data("x", [-1, 3])
    h, parts = L.fc(x, 3), L.IfElse(L.reduce_sum(x, 1, keep_dim=True) > 0.0)
    with parts.true_block():
        parts.output(L.fc(parts.input(h), 2, act="tanh"))
    with parts.false_block():
        parts.output(L.fc(parts.input(h) * parts.input(x), 2))
    (y,) = parts()
    signs = np.array([[1], [-1], [-1], [1], [-1]], "float32")
    feeds = [{"x": abs(session.floats(5, 3)) * signs * s} for s in (1, -1, 1)]
    return _trained(fluid, session, L.mean(y * y), feeds, [y])


@static
def python_function(fluid, session):
    L = fluid.layers
    h = L.fc(fluid.data("x", [-1, 3]), 2)
    out = fluid.default_main_program().current_block().create_var(name="out", dtype="float32")
    out.desc.set_shape([-1, 2])
    shapes = []

    def backward(y, gradient):
        return np.array(gradient) * (1 - np.array(y) ** 2)

    L.py_func(lambda x: np.tanh(x), h, out, backward, skip_vars_in_backward_input=h)
    L.py_func(lambda y: shapes.append(y.shape()), out, None)
    feeds = [{"x": session.floats(4, 3)} for _ in range(3)]
    return {**_trained(fluid, session, L.mean(L.fc(out, 1)), feeds), "shapes": shapes}


@static
def beam_search_with_a_growing_cache(fluid, session):
    """As Transformers decode: the cache starts empty, and follows the beams' parents."""
    L = fluid.layers
    start = L.data("start", [2, 1], False, "int64", lod_level=2)
    zero = L.data("zero", [2, 1], False, lod_level=2)
    parents, memory = L.data("parents", [2], False, "int32"), fluid.data("x", [-1, 3, 4])
    i = L.fill_constant([1], start.dtype, 0, force_cpu=True)
    limit = L.fill_constant([1], start.dtype, 5, force_cpu=True)
    going = L.less_than(x=i, y=limit)
    loop = L.While(going)
    ids, scores = L.array_write(L.reshape(start, (-1, 1)), i), L.array_write(zero, i)
    cache, memory = (
        L.fill_constant_batch_size_like(start, [-1, 0, 4], "float32", 0),
        L.fc(memory, 4, 2),
    )
    with loop.block():
        last = L.reshape(L.array_read(ids, i), (-1, 1, 1), inplace=True)
        total, source = L.array_read(scores, i), L.gather(memory, parents)
        position = L.fill_constant_batch_size_like(source, [-1, 1, 1], last.dtype, 1)
        query = L.embedding(last, [7, 4]) + L.embedding(L.elementwise_mul(position, i, 0), [9, 4])
        keys = L.concat([L.gather(cache, parents), L.fc(query, 4, 2)], 1)
        L.assign(keys, cache)
        for values in (keys, source):
            query += L.matmul(L.softmax(L.matmul(query, values, transpose_y=True)), values)
        best, tokens = L.topk(L.softmax(L.fc(L.reshape(query, [-1, 4]), 7) * 4), 3)
        summed = L.elementwise_add(L.log(best), total, axis=0)
        last, total, chosen = L.beam_search(
            last, total, L.lod_reset(tokens, last), summed, 3, 1, return_parent_idx=True
        )
        L.increment(i, 1.0, in_place=True)
        L.array_write(last, i, ids)
        L.array_write(total, i, scores)
        L.assign(chosen, parents)
        L.assign(source, memory)
        L.logical_and(L.less_than(i, limit), L.logical_not(L.is_empty(last)), out=going)
    made = L.beam_search_decode(ids, scores, 3, end_id=1)
    session.start()
    feeds = [
        {**_first_beams(fluid, session), "parents": np.arange(2, dtype="int32"), "x": x * 3}
        for x in session.floats(3, 2, 3, 4)
    ]
    return _runs(session, feeds, made)
