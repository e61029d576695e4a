"""A translator in a static graph: a DynamicRNN with attention, and beam search in a While loop.

It turns digits into the same digits backwards.
"""

import numpy as np
import paddle.fluid as fluid
import static_training as training
from paddle.fluid import layers

START, END, SYMBOLS = 10, 11, 12
LONGEST = 6


def parse_arguments():
    parser = training.argument_parser(__doc__, steps=600, batch_size=32, learning_rate=0.01)
    parser.add_argument("--width", type=int, default=48)
    parser.add_argument("--beam-size", type=int, default=3)
    return parser.parse_args()


def numbers(count, args, seed):
    random = np.random.RandomState(seed)
    for _ in range(count):
        lengths = random.randint(2, LONGEST + 1, args.batch_size)
        sources = [random.randint(10, size=n).tolist() for n in lengths]
        yield {
            "source": training.sequences(sources),
            "given": training.sequences([[START, *each[::-1]] for each in sources]),
            "wanted": training.sequences([[*each[::-1], END] for each in sources]),
        }


def symbols(name, lod_level=1):
    return fluid.data(name, [None, 1], "int64", lod_level)


def encode(args):
    x = layers.embedding(symbols("source"), [SYMBOLS, args.width])
    return layers.dynamic_gru(layers.fc(x, 3 * args.width), args.width)


def attend(state, encoded):
    """For each row of `state`, a weighted sum of one sequence of `encoded`."""
    scores = layers.reduce_sum(encoded * layers.sequence_expand(state, encoded, 0), 1, True)
    weights = layers.reshape(layers.sequence_softmax(scores), [-1])
    return layers.sequence_pool(layers.elementwise_mul(encoded, weights, axis=0), "sum")


def decode(previous, state, context, args):
    """The next state, and the probability of each symbol."""
    x = layers.embedding(previous, [SYMBOLS, args.width])
    gates = layers.fc([x, context], 3 * args.width, bias_attr=False)
    state, _, _ = layers.gru_unit(gates, state, 3 * args.width)
    return state, layers.fc([state, context], SYMBOLS, act="softmax")


def training_loss(args):
    encoded = encode(args)
    summary, given, rnn = layers.sequence_last_step(encoded), symbols("given"), layers.DynamicRNN()
    with rnn.block():
        previous = rnn.step_input(given)
        state = rnn.memory(init=summary, need_reorder=True)
        context = attend(state, rnn.static_input(encoded))
        following, probabilities = decode(previous, state, context, args)
        rnn.update_memory(state, following)
        rnn.output(probabilities)
    return layers.mean(layers.cross_entropy(rnn(), symbols("wanted")))


def search(args):
    encoded = encode(args)
    step, limit = (layers.fill_constant([1], "int64", n) for n in (0, LONGEST + 1))
    ids = layers.array_write(symbols("first", 2), step)
    scores = layers.array_write(fluid.data("first_score", [None, 1], lod_level=2), step)
    states = layers.array_write(layers.sequence_last_step(encoded), step)
    # Attention needs a copy of the source for each beam, which padding makes a plain gather.
    padded, lengths = layers.sequence_pad(encoded, layers.zeros([1], "float32"), LONGEST)
    hidden = (layers.sequence_mask(lengths, LONGEST, "float32") - 1) * 1e9
    sources, masks = layers.array_write(padded, step), layers.array_write(hidden, step)

    going = layers.less_than(step, limit)
    with layers.While(going).block():
        previous, so_far, state, source, mask = (
            layers.array_read(array, step) for array in (ids, scores, states, sources, masks)
        )
        weights = layers.softmax(layers.reduce_sum(source * layers.unsqueeze(state, [1]), 2) + mask)
        context = layers.reduce_sum(layers.elementwise_mul(source, weights, axis=0), 1)
        state, probabilities = decode(previous, state, context, args)
        best, candidates = layers.topk(layers.lod_reset(probabilities, so_far), args.beam_size)
        totals = layers.elementwise_add(layers.log(best), layers.reshape(so_far, [-1]), axis=0)
        chosen, totals, parents = layers.beam_search(
            previous, so_far, candidates, totals, args.beam_size, END, return_parent_idx=True
        )
        layers.increment(step)
        layers.array_write(chosen, step, ids)
        layers.array_write(totals, step, scores)
        for value, array in ((state, states), (source, sources), (mask, masks)):
            layers.array_write(layers.gather(value, parents), step, array)
        unfinished = layers.logical_not(layers.is_empty(chosen))
        layers.logical_and(layers.less_than(step, limit), unfinished, out=going)
    return layers.beam_search_decode(ids, scores, args.beam_size, END)[0]


def main():
    args = parse_arguments()
    test = fluid.Program()
    # Fresh names for each program make the two share their weights.
    with fluid.program_guard(test), fluid.unique_name.guard():
        found = search(args)
    with fluid.unique_name.guard():
        loss = training_loss(args)
        fluid.clip.set_gradient_clip(fluid.clip.GradientClipByGlobalNorm(1.0))
        fluid.optimizer.Adam(args.learning_rate).minimize(loss)

    executor = training.started_executor()
    training.train(executor, loss, numbers(args.steps, args, seed=0), args)

    sources = [[1, 2, 3], [9, 0, 4, 4, 7]]
    feed, each = {"source": training.sequences(sources)}, [[1] * len(sources)] * 2
    for name, value in (("first", np.int64(START)), ("first_score", np.float32(0))):
        feed[name] = fluid.create_lod_tensor(
            np.full((len(sources), 1), value), each, executor.place
        )
    (beams,) = training.predict(executor, test, feed, [found], args)
    for source, first in enumerate(beams.lod()[0][:-1]):
        best = training.split(beams)[first].ravel()
        print(sources[source], "gives", best[best < START].tolist())


if __name__ == "__main__":
    main()
