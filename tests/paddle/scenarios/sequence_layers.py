"""Recurrent cells, decoders, and the losses and metrics that keep state.

What Paddle runs only in a static graph is recorded from one.
"""

import contextlib
import io
import warnings

import numpy as np


def _normal(seed, *shape):
    return np.random.RandomState(seed).standard_normal(shape).astype("float32")


def _fixed(fluid, seed, *shape, name=None):
    values = fluid.initializer.NumpyArrayInitializer(_normal(seed, *shape))
    return fluid.ParamAttr(name=name, initializer=values)


def _patterned(fluid):
    """An initializer whose values depend only on the shape."""

    def values(shape):
        return fluid.initializer.NumpyArrayInitializer(_normal(int(np.prod(shape)), *shape))

    class Patterned(fluid.initializer.Initializer):
        def __call__(self, var, block):
            return values(var.shape)(var, block)

        def _make(self, shape, dtype):
            return values(shape)._make(shape, dtype)

    return fluid.ParamAttr(initializer=Patterned())


def _tensors(fluid, *arrays):
    return [fluid.dygraph.to_variable(np.asarray(array)) for array in arrays]


def _numbered(fluid, results):
    return {str(i): x for i, x in enumerate(fluid.layers.utils.flatten(results))}


def _static_in_paddle(fluid, build, *arrays):
    if not fluid.__name__.startswith("paddle"):
        return _numbered(fluid, build(*_tensors(fluid, *arrays)))
    main, start, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    feed = {"in" + str(i): np.asarray(array) for i, array in enumerate(arrays)}
    with fluid.framework._dygraph_guard(None), fluid.program_guard(main, start):
        inputs = [fluid.data(name, [-1, *a.shape[1:]], a.dtype) for name, a in feed.items()]
        fetched = fluid.layers.utils.flatten(build(*inputs))
        executor = fluid.Executor(fluid.CPUPlace())
        executor.run(start, scope=scope)
        return _numbered(fluid, executor.run(main, feed, fetched, scope=scope))


def _described(layer, outputs):
    outputs[0].backward()
    found = {"out" + str(i): out for i, out in enumerate(outputs)}
    found.update({key: p.gradient() for key, p in layer.state_dict().items()})
    return dict(found, names=[p.name for p in layer.parameters()])


def gru_layer(paddle):
    F = paddle.fluid
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        layer = F.dygraph.GRUUnit(9, _patterned(F), _patterned(F), "relu", "tanh", origin_mode=True)
    return _described(layer, layer(*_tensors(F, _normal(0, 2, 9), _normal(1, 2, 3))))


def basic_gru_unit(paddle):
    F = paddle.fluid
    attr = _patterned(F)
    attr.name = "named"
    layer = F.contrib.layers.BasicGRUUnit("gru", 3, attr, _patterned(F), None, F.layers.relu)
    return _described(layer, [layer(*_tensors(F, _normal(0, 2, 4), _normal(1, 2, 3)))])


def basic_lstm_unit(paddle):
    F = paddle.fluid
    layer = F.contrib.layers.BasicLSTMUnit("lstm", 3, _patterned(F), _patterned(F), forget_bias=2)
    return _described(layer, layer(*_tensors(F, _normal(0, 2, 4), *_normal(1, 2, 2, 3))))


def functions_with_weights(paddle):
    F, L = paddle.fluid, paddle.fluid.layers
    x, h, c, steps = _tensors(F, _normal(0, 2, 9), *_normal(1, 2, 2, 3), _normal(2, 2, 4, 3))
    label, attr = _tensors(F, [[4], [1]])[0], _patterned(F)
    with contextlib.redirect_stdout(io.StringIO()):
        tree = L.hsigmoid(x, label, 5, attr, attr)
    results = [
        L.gru_unit(x, h, 9, attr, attr, origin_mode=True),
        L.lstm_unit(x, h, c, 0.5, attr, attr),
        L.row_conv(steps, 5, attr, "tanh"),
        tree,
    ]
    return _numbered(F, results)


def noise_contrast(paddle):
    """All the noise is of one class, so the results do not depend on the draws."""
    F = paddle.fluid
    x, label, weights = _tensors(F, _normal(0, 2, 3), [[2], [2]], np.float32([[0.5], [2]]))
    attr, noise = _patterned(F), {"sampler": "custom_dist", "custom_dist": [0, 0, 1.0, 0]}
    with contextlib.redirect_stdout(io.StringIO()):
        layer = F.dygraph.NCE(4, 3, None, attr, attr, 5, **noise)
        unbiased = F.dygraph.NCE(4, 3)
        loss = F.layers.nce(x, label, 4, weights, attr, attr, 3, seed=1, **noise)
    found = _described(layer, [layer(x, label, weights), loss])
    return dict(found, unbiased=list(unbiased.state_dict()))


def crf_functions(paddle):
    F = paddle.fluid

    def build(x, label, length):
        loss = F.layers.linear_chain_crf(x, label, _fixed(F, 1, 5, 3, name="crfw"), length)
        named = F.ParamAttr(name="crfw")
        return [loss, *(F.layers.crf_decoding(x, named, y, length) for y in (None, label))]

    return _static_in_paddle(
        F, build, _normal(0, 2, 4, 3), [[0, 2, 1, 1], [2, 2, 0, 0]], [[4], [2]]
    )


def center_loss(paddle):
    F = paddle.fluid

    def build(x, label):
        attr = _fixed(F, 1, 3, 2, name="centers")
        rate = F.layers.fill_constant([1], "float32", 0.5)
        calls = (0.3, True), (rate, True), (rate, False), (rate, True)
        return [F.layers.center_loss(x, label, 3, alpha, attr, moves) for alpha, moves in calls]

    return _static_in_paddle(F, build, _normal(0, 4, 2), [[0], [2], [0], [0]])


def _unrolled(F, make, **options):
    def build(x, length):
        cell = make(3, _patterned(F), _patterned(F))
        x = F.layers.transpose(x, [1, 0, 2]) if options.get("time_major") else x
        return F.layers.rnn(cell, x, sequence_length=length, **options)

    return _static_in_paddle(F, build, _normal(0, 3, 6, 2), [6, 1, 3])


def rnn_of_gru_cells(paddle):
    return _unrolled(paddle.fluid, paddle.fluid.layers.GRUCell)


def rnn_of_lstm_cells_backward(paddle):
    return _unrolled(paddle.fluid, paddle.fluid.layers.LSTMCell, time_major=True, is_reverse=True)


def initial_states(paddle):
    F = paddle.fluid
    (x,) = _tensors(F, _normal(0, 4, 2))
    shapes = ([3], ([-1, 1, 2], [1]))

    class Cell(F.layers.RNNCell):
        state_shape = shapes

    return _numbered(F, Cell().get_initial_states(x, None, "float64", 1.5, batch_dim_idx=1))


def lstm_in_cudnn_order(paddle):
    """Paddle has it only on a GPU, so its side spells out what cuDNN documents."""
    F, L = paddle.fluid, paddle.fluid.layers
    x, h, c = _tensors(F, _normal(0, 3, 2, 5), *_normal(1, 2, 4, 2, 3))
    sizes = [12 * n for n in (5, 3, 5, 3, 6, 3, 6, 3, *[1] * 8)]
    flat = _normal(2, sum(sizes))
    if not F.__name__.startswith("paddle"):
        values = F.initializer.NumpyArrayInitializer(flat)
        return _numbered(F, L.lstm(x, h, c, 9, 3, 2, 0.5, True, True, None, values))
    parts = _tensors(
        F, *(p.reshape(12, -1).T.copy() for p in np.split(flat, np.cumsum(sizes)[:-1]))
    )
    lasts = []
    for layer in (0, 2):
        sweeps = []
        for at, times in ((layer, (0, 1, 2)), (layer + 1, (2, 1, 0))):
            hidden, cell, outputs = h[at], c[at], {}
            for time in times:
                gates = L.matmul(x[time], parts[2 * at]) + L.matmul(hidden, parts[2 * at + 1])
                i, f, g, o = L.split(gates + parts[8 + 2 * at] + parts[9 + 2 * at], 4)
                cell = L.sigmoid(f) * cell + L.sigmoid(i) * L.tanh(g)
                hidden = outputs[time] = L.sigmoid(o) * L.tanh(cell)
            sweeps.append(L.stack([outputs[time] for time in range(3)]))
            lasts.append((hidden, cell))
        x = L.concat(sweeps, 2)
    return _numbered(F, [x, *(L.stack(list(states)) for states in zip(*lasts))])


def _decoded(F, make, **options):
    """`make(cell, embed, project, tokens, length)` gives the decoder."""
    L = F.layers

    def build(state, tokens, length):
        table, weight = (L.assign(a) for a in (_normal(3, 7, 4), _normal(4, 3, 7)))

        def embed(ids):
            return L.matmul(F.one_hot(ids, 7), table)

        cell = L.GRUCell(3, _patterned(F), _patterned(F))
        decoder = make(cell, embed, lambda x: L.matmul(x, weight), tokens, length)
        return L.dynamic_decode(decoder, state, return_length=True, **options)

    tokens = np.random.RandomState(0).randint(0, 7, (4, 5))
    return _static_in_paddle(F, build, 2 * _normal(5, 4, 3), tokens, [5, 2, 3, 1])


def _beams(L, end):
    return lambda cell, embed, project, *_: L.BeamSearchDecoder(cell, 0, end, 3, embed, project)


def beam_search(paddle):
    return _decoded(paddle.fluid, _beams(paddle.fluid.layers, 1), max_step_num=5)


def beam_search_that_ends(paddle):
    F = paddle.fluid
    options = {"max_step_num": 12, "output_time_major": True}
    return _decoded(F, _beams(F.layers, 4), **options)


def teacher_forcing(paddle):
    L = paddle.fluid.layers

    def make(cell, embed, project, tokens, length):
        return L.BasicDecoder(cell, L.TrainingHelper(embed(tokens), length), project)

    return _decoded(paddle.fluid, make, impute_finished=True)


def greedy_decoding(paddle):
    L = paddle.fluid.layers

    def make(cell, embed, project, tokens, length):
        return L.BasicDecoder(cell, L.GreedyEmbeddingHelper(embed, length, 4), project)

    return _decoded(paddle.fluid, make, max_step_num=4)


def cold_sampling(paddle):
    L = paddle.fluid.layers

    def make(cell, embed, project, tokens, length):
        return L.BasicDecoder(cell, L.SampleEmbeddingHelper(embed, length, 4, 1e-5, 7), project)

    return _decoded(paddle.fluid, make, max_step_num=4)


def own_decoder(paddle):
    F, L = paddle.fluid, paddle.fluid.layers

    class Doubling(L.DecodeHelper):
        def next_inputs(self, time, outputs, states, sample_ids):
            return outputs > 20.0, outputs * 2, states + outputs

    class Counter(L.Decoder):
        def initialize(self, inits):
            return inits * 1, inits * 0, inits > 20.0

        def step(self, time, inputs, states, bonus):
            outputs = inputs + L.cast(time, "float32") * bonus
            finished, inputs, states = Doubling().next_inputs(time, outputs, states, None)
            return outputs, states, inputs, finished

    return _static_in_paddle(
        F,
        lambda x: L.dynamic_decode(Counter(), x, return_length=True, bonus=0.5),
        np.float32([1, 9]),
    )


def tiled_beams(paddle):
    F = paddle.fluid
    (x,) = _tensors(F, _normal(0, 2, 3, 2))
    return {"tiled": F.layers.BeamSearchDecoder.tile_beam_merge_with_batch(x, 3)}


def _classified(seed):
    random = np.random.RandomState(seed)
    chance = random.uniform(size=(40, 1)).astype("float32")
    return np.hstack([1 - chance, chance]), (random.uniform(size=(40, 1)) < chance).astype("int64")


def area_under_the_curve(paddle):
    F = paddle.fluid
    x, label = _tensors(F, *_classified(0))
    return _numbered(F, F.layers.auc(x, label, num_thresholds=9, slide_steps=2))


def area_over_a_window(paddle):
    F, areas = paddle.fluid, []
    hits, misses = (F.layers.zeros([3 * 10 + 1], "int64") for _ in range(2))
    for seed in range(4):
        x, label = _tensors(F, *_classified(seed))
        areas.append(F.framework._varbase_creator())
        F.framework._dygraph_tracer().trace_op(
            "auc",
            {"Predict": [x], "Label": [label], "StatPos": [hits], "StatNeg": [misses]},
            {"AUC": [areas[-1]], "StatPosOut": [hits], "StatNegOut": [misses]},
            {"num_thresholds": 9, "slide_steps": 2},
        )
    return _numbered(F, [areas, hits, misses])


def running_metrics(paddle):
    M = paddle.fluid.metrics
    both, area, accuracy = M.CompositeMetric(), M.Auc("area", num_thresholds=15), M.Accuracy()
    chunks, edits = M.ChunkEvaluator(), M.EditDistance("edits")
    both.add_metric(M.Precision())
    both.add_metric(M.Recall("recall"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        average = paddle.fluid.average.WeightedAverage()
    for seed in range(3):
        chances, labels = _classified(seed)
        both.update(chances[:, 1:], labels)
        area.update(chances, labels)
        accuracy.update(chances[0, :1], seed + 1)
        average.add(chances[0], seed + 1)
        chunks.update(*np.array([[9 + seed], [7], [2 * seed]]))
        edits.update(labels * (seed + 1.5), 40)
    metrics = {"both": both, "area": area, "accuracy": accuracy, "average": average}
    found = {name: m.eval() for name, m in dict(metrics, chunks=chunks, edits=edits).items()}
    chunks.reset()
    config = chunks.get_config()
    found.update(reset=chunks.eval(), states=sorted(config["states"]))
    return dict(found, names=[config["name"], str(area), str(M.MetricBase(None))])
