"""Recurrent blocks and decoders in static graphs."""

import numpy as np

from tests.paddle.scenarios._static import static
from tests.paddle.scenarios.static_control_flow import _number, _runs, _trained


def _sequences(fluid, session, lengths, width=3):
    values = session.floats(sum(lengths[-1]), width)
    return fluid.create_lod_tensor(values, lengths, session.place)


@static
def static_rnn(fluid, session):
    L = fluid.layers
    words, x = fluid.data("words", [-1, -1, 1], "int64"), fluid.data("x", [-1, -1, 3])
    first, x = L.fc(L.reduce_mean(x, 0), 4), L.fc(x, 3, 2)
    words, rnn = L.embedding(words, [9, 2]), L.StaticRNN()
    with rnn.step():
        word, step = rnn.step_input(words), rnn.step_input(x)
        h, c = rnn.memory(init=first), rnn.memory(shape=[-1, 4], batch_ref=step, init_value=0.5)
        fed = L.fc([word, step], 4, act="tanh")
        scale = L.exp(L.create_parameter([4], "float32", name="scale"))
        new = L.fc([fed, h], 4, act="tanh")
        rnn.update_memory(h, new)
        rnn.update_memory(c, c * scale + new)
        rnn.output(L.fc(new, 5, act="softmax"), c * 1)
    chances, cells = rnn()
    feeds = [
        {"words": session.random.randint(0, 9, (*size, 1)), "x": session.floats(*size, 3)}
        for size in [(4, 2), (4, 2), (4, 2), (1, 3), (6, 1)]
    ]
    loss = L.mean(chances * chances) + L.mean(cells)
    return {**_trained(fluid, session, loss, feeds, [chances, cells]), "shape": chances.shape}


@static
def dynamic_rnn_with_attention(fluid, session):
    L = fluid.layers
    x, source = (fluid.data(name, [-1, 3], lod_level=1) for name in ("x", "source"))
    fed, encoded = L.fc(x, 3), L.fc(source, 4)
    first = L.sequence_pool(encoded, "average")
    rnn = L.DynamicRNN()
    with rnn.block():
        step, whole = rnn.step_input(fed), rnn.static_input(encoded)
        h = rnn.memory(init=first, need_reorder=True)
        unsorted, c = rnn.memory(init=first), rnn.memory(shape=[4], value=0.5)
        weights = L.sequence_softmax(L.fc(L.tanh(whole + L.sequence_expand(h, whole)), 1))
        context = L.sequence_pool(L.elementwise_mul(whole, L.reshape(weights, [-1]), 0), "sum")
        new = L.fc([step, context, h, unsorted, c], 4, act="tanh")
        for memory, value in ((h, new), (unsorted, unsorted * 0.5), (c, c + new)):
            rnn.update_memory(memory, value)
        rnn.output(L.fc(new, 5, act="softmax"), new)
    chances, states = rnn()
    feeds = [
        {"x": _sequences(fluid, session, [n]), "source": _sequences(fluid, session, [m])}
        for n, m in [([2, 4, 1, 4], [3, 1, 2, 2])] * 3 + [([3], [2]), ([1, 2, 3], [1, 1, 4])]
    ]
    loss = L.mean(chances * chances) + L.mean(L.sequence_last_step(states))
    return _trained(fluid, session, loss, feeds, [chances])


@static
def nested_dynamic_rnn(fluid, session):
    L = fluid.layers
    x = fluid.data("x", [-1, 3], lod_level=2)
    outer = L.DynamicRNN()
    with outer.block():
        sentence, inner = outer.step_input(x), L.DynamicRNN()
        with inner.block():
            word, h = inner.step_input(sentence), inner.memory(shape=[2])
            new = L.fc([word, h], 2, act="tanh")
            inner.update_memory(h, new)
            inner.output(new)
        outer.output(inner(), L.sequence_last_step(inner()))
    session.start()
    feed = {"x": _sequences(fluid, session, [[1, 3, 2], [2, 1, 4, 2, 3, 1]])}
    return _runs(session, [feed] * 3, outer())


@static
def rank_tables(fluid, session):
    L, C = fluid.layers, fluid.layers.control_flow
    x, rows = fluid.data("x", [-1, 3], lod_level=2), fluid.data("rows", [-1, 3])
    made = []
    for level in (1, 0):
        table = C.lod_rank_table(x, level)
        steps = C.lod_tensor_to_array(x, table)
        made += [steps, C.array_to_lod_tensor(steps, table), C.max_sequence_len(table)]
    for y in (x, rows):
        made += [
            L.reorder_lod_tensor_by_rank(y, table),
            C.shrink_memory(y, _number(fluid, 1), table),
        ]
    mask = fluid.data("mask", [-1, 1], "bool")
    made += C.split_lod_tensor(x, mask)
    made.append(C.merge_lod_tensor(made[-2], made[-1], x, mask))
    feed = {"x": _sequences(fluid, session, [[1, 3, 2], [2, 1, 4, 2, 3, 1]])}
    feed.update(rows=session.floats(3, 3), mask=np.array([[True], [False], [True]]))
    return _runs(session, [feed] * 3, made)


@static
def cells_over_unknown_lengths(fluid, session):
    L = fluid.layers
    x, lengths = fluid.data("x", [-1, -1, 3]), fluid.data("lengths", [-1], "int64")

    class Cell(L.RNNCell):
        state_shape = (4,)

        def call(self, inputs, states, shift):
            new = L.fc([inputs, states], 4, act="tanh") + shift
            return {"a": new, "b": new * 2}, new

    x.stop_gradient = False  # Paddle wants a gradient for some input
    y, (h, c) = L.rnn(L.LSTMCell(4), x, sequence_length=lengths)
    z, last = L.rnn(L.GRUCell(4), y, h, lengths, is_reverse=True)
    both, state = L.rnn(Cell(), L.transpose(z, [1, 0, 2]), last, time_major=True, shift=c)
    feeds = [
        {"x": session.floats(len(n), max(n), 3), "lengths": np.array(n)}
        for n in [[3, 1], [2, 3], [3, 3], [1, 5, 2]]
    ]
    loss = L.mean(both["b"] * both["a"]) + L.mean(state)
    return _trained(fluid, session, loss, feeds, [z, last, c])


def _embedding(fluid):
    return lambda ids: fluid.embedding(ids, [7, 3], param_attr="table")


def _logits(fluid):
    return lambda x: fluid.layers.fc(x, 7, len(x.shape) - 1, "out", bias_attr=False) * 8


@static
def beam_search_decoder(fluid, session):
    L = fluid.layers
    x = fluid.data("x", [-1, 4])
    decoder = L.BeamSearchDecoder(L.LSTMCell(4), 0, 1, 3, _embedding(fluid), _logits(fluid))
    ids, states, lengths = L.dynamic_decode(decoder, [x, x * 2], 5, return_length=True)
    session.start()
    feeds = [{"x": session.floats(n, 4) * 3} for n in (2, 2, 2, 3)]
    return _runs(session, feeds, [ids, states.log_probs, states.cell_states[0], lengths])


@static
def greedy_decoder(fluid, session):
    L = fluid.layers
    x, start = fluid.data("x", [-1, 4]), fluid.data("start", [-1], "int64")
    helper = L.GreedyEmbeddingHelper(_embedding(fluid), start, 1)
    decoder = L.BasicDecoder(L.GRUCell(4), helper, _logits(fluid))
    outputs, state = L.dynamic_decode(decoder, x, 4, impute_finished=True, is_test=True)
    session.start()
    feeds = [{"x": session.floats(n, 4) * 3, "start": np.arange(n)} for n in (2, 2, 2, 5)]
    return _runs(session, feeds, [*outputs, state])


@static
def training_decoder(fluid, session):
    L = fluid.layers
    x, lengths = fluid.data("x", [-1, -1, 3]), fluid.data("lengths", [-1], "int64")
    helper = L.TrainingHelper(L.fc(x, 3, 2), lengths)
    decoder = L.BasicDecoder(L.GRUCell(4), helper, _logits(fluid))
    outputs, _ = L.dynamic_decode(decoder, L.fc(L.reduce_mean(x, 1), 4))
    feeds = [
        {"x": session.floats(len(n), max(n), 3), "lengths": np.array(n)}
        for n in [[3, 1], [2, 3], [3, 3], [1, 5, 2]]
    ]
    return _trained(fluid, session, L.mean(L.square(outputs.cell_outputs)) * 0.1, feeds, outputs)
