"""Run by Paddle 1.8.5: `python export_classic_control_flow.py FOLDER`.

Saves small networks with branches, loops, tensor arrays and LoD sequences, wired like those of
PaddleDetection 0.x and PaddleOCR 1.x. Each gets a folder with `results.npz`: at two sizes, its
input, its results and their LoDs.
"""

import os
import sys

import numpy as np
from paddle import fluid
from paddle.fluid import layers as L

CLASSES, WIDTH = 5, 6
executor = fluid.Executor(fluid.CPUPlace())


def stem(x):
    return L.batch_norm(L.conv2d(x, WIDTH, 3, 2, 1), act="tanh", is_test=True)


def number(value, dtype="float32"):
    return L.fill_constant([1], dtype, value)


def branches(x):
    y, level = stem(x), L.reduce_mean(x)
    out, factor = L.cond(level > 0, lambda: (stem(y), level), lambda: (L.relu(y), level * 2))
    batch = L.shape(x)[0]
    picked = L.switch_case(batch, {1: lambda: y + 1, 2: lambda: y + 2}, lambda: y * factor)
    rate = number(0)
    with L.Switch() as switch:
        with switch.case(level > 5):
            L.assign(number(1), rate)
        with switch.case(level > 0):
            L.assign(level, rate)
    # As Mask R-CNN does: the branches only write to a variable from outside.
    masks = L.create_global_var([1], 0.0, "float32")

    def give(value):
        L.assign(value, masks)

    L.cond(level < 0, lambda: give(level), lambda: give(y))
    sides = L.concat([batch, number(0, "int32"), number(2, "int32"), batch + 1])
    return [out, picked, rate, masks, L.pad2d(y, sides, "edge")]


def decoder(x):
    context = L.reduce_mean(stem(x), [2, 3])
    i, limit = number(0, "int64"), L.cast(L.shape(x)[0], "int64") + 2
    states, going = L.array_write(context, i), L.less_than(i, limit)
    choices = L.create_array("int64")
    with L.While(going).block():
        state = L.array_read(states, i)
        state = L.gru_unit(L.fc([state, context], 3 * WIDTH), state, 3 * WIDTH)[0]
        L.array_write(L.topk(L.fc(state, CLASSES), 1)[1], i, choices)
        L.increment(i)
        L.array_write(state, i, states)
        L.less_than(i, limit, cond=going)
    joined, sizes = L.tensor_array_to_tensor(states, 0)
    stacked = L.tensor_array_to_tensor(choices, 1, use_stack=True)[0]
    _, total = L.while_loop(
        lambda n, _: n < limit,
        lambda n, y: [n + 1, L.cond(n < 2, lambda: y * 0.5, lambda: y + context)],
        [number(0, "int64"), context * 1.0],
    )
    return [joined, sizes, stacked, L.array_length(states), total]


def columns(x):
    return L.im2sequence(L.pool2d(stem(x), [2, 1], "max", [2, 1]), [2, 1], [1, 1])


def decoded(features):
    scores = L.softmax(L.fc(features, CLASSES))
    return [L.ctc_greedy_decoder(scores, CLASSES - 1), scores]


def crnn(x):
    both = [columns(x)] * 2
    for _ in range(2):
        both = [
            L.dynamic_lstm(L.fc(y, 4 * WIDTH), 4 * WIDTH, use_peepholes=False, is_reverse=i == 1)[0]
            for i, y in enumerate(both)
        ]
    return decoded(L.concat(both, 1))


def recurrences(x):
    y, first = columns(x), L.reduce_mean(stem(x), [2, 3])
    three, four = L.fc(y, 3 * WIDTH), L.fc(y, 4 * WIDTH)
    both = [
        L.dynamic_gru(three, WIDTH, candidate_activation="relu"),
        L.dynamic_gru(three, WIDTH, is_reverse=True, h_0=first, origin_mode=True),
    ]
    return [
        *decoded(both),
        *L.dynamic_lstm(four, 4 * WIDTH),
        *L.dynamic_lstm(four, 4 * WIDTH, first, first * 2, None, None, True, True, "tanh", "relu"),
        L.dynamic_lstm(four, 4 * WIDTH, candidate_activation="sigmoid")[0],
        L.ctc_greedy_decoder(L.concat([y * 0 + 1, y * 0], 1)[:, WIDTH * 2 - 1 :], 0),
    ]


def export(build, folder):
    main, start = fluid.Program(), fluid.Program()
    with fluid.program_guard(main, start):
        outputs = build(fluid.data("x", [None, 3, 8, None]))
    executor.run(start)
    random, results = np.random.RandomState(0), {}
    for weight in main.all_parameters():
        values = random.normal(0, 0.5, weight.shape).astype("float32")
        values = np.abs(values) + 0.5 if weight.name.endswith("w_2") else values
        fluid.global_scope().find_var(weight.name).get_tensor().set(values, fluid.CPUPlace())
    fluid.io.save_inference_model(folder, ["x"], outputs, executor, main, None, "__params__")
    program, _, fetches = fluid.io.load_inference_model(folder, executor, None, "__params__")
    for i, (shape, centre) in enumerate([((1, 3, 8, 14), -0.5), ((3, 3, 8, 10), 0.5)]):
        results[f"x{i}"] = x = random.normal(centre, 1, shape).astype("float32")
        for j, y in enumerate(executor.run(program, {"x": x}, fetches, return_numpy=False)):
            results[f"y{i}_{j}"], results[f"lod{i}_{j}"] = np.array(y), y.lod()
    np.savez(os.path.join(folder, "results.npz"), **results)


if __name__ == "__main__":
    for model in (branches, decoder, crnn, recurrences):
        export(model, os.path.join(sys.argv[1], model.__name__))
