"""A click model in a static graph: a factorisation machine and a perceptron on a sparse table.

A loader inside the program feeds it, and `with_data_parallel` spreads it over the places.
"""

import itertools

import numpy as np
import paddle.fluid as fluid
import static_training as training
from paddle.fluid import layers

FIELDS, NUMBERS = 6, 4
#: How many values of each field occur.
COMMON = 50


def parse_arguments():
    parser = training.argument_parser(__doc__, steps=500, batch_size=256, learning_rate=0.05)
    parser.add_argument("--rows", type=int, default=1000000, help="of the table")
    parser.add_argument("--width", type=int, default=8)
    return parser.parse_args()


def impressions(count, args, seed):
    """A click depends on one number, and on how well the first two fields go together."""
    world, random = np.random.RandomState(0), np.random.RandomState(seed)
    rows, tastes = world.randint(args.rows, size=(FIELDS, COMMON)), world.randn(2, COMMON, 2)
    for _ in range(count):
        values = random.randint(COMMON, size=(args.batch_size, FIELDS))
        numbers = random.randn(args.batch_size, NUMBERS).astype("float32")
        liking = (tastes[0, values[:, 0]] * tastes[1, values[:, 1]]).sum(1) + numbers[:, 0]
        clicks = random.logistic(size=args.batch_size) < 2 * liking
        yield rows[np.arange(FIELDS), values], numbers, clicks[:, None].astype("int64")


def probability(ids, numbers, args):
    small = fluid.initializer.Normal(0, 0.1)
    vectors = fluid.embedding(ids, [args.rows, args.width], is_sparse=True, param_attr=small)
    summed_squares = layers.reduce_sum(layers.square(vectors), 1)
    pairs = layers.square(layers.reduce_sum(vectors, 1)) - summed_squares
    x = layers.concat([layers.flatten(vectors), numbers], 1)
    for _ in range(2):
        x = layers.fc(x, 4 * args.width, act="relu")
    return layers.sigmoid(layers.fc([x, numbers], 1) + 0.5 * layers.reduce_sum(pairs, 1, True))


def main():
    args = parse_arguments()
    ids, numbers = (
        fluid.data("ids", [None, FIELDS], "int64"),
        fluid.data("numbers", [None, NUMBERS]),
    )
    clicks = fluid.data("clicks", [None, 1], "int64")
    loader = fluid.io.DataLoader.from_generator([ids, numbers, clicks], capacity=8, iterable=False)
    chance = probability(ids, numbers, args)
    loss = layers.mean(layers.log_loss(chance, layers.cast(clicks, "float32")))
    auc = layers.auc(layers.concat([1 - chance, chance], 1), clicks)[0]
    auc.persistable = True
    test = fluid.default_main_program()._inference_optimize()
    fluid.optimizer.Adagrad(args.learning_rate, initial_accumulator_value=1e-4).minimize(loss)
    program = fluid.CompiledProgram(fluid.default_main_program()).with_data_parallel(loss.name)

    executor = training.started_executor()
    loader.set_batch_generator(lambda: impressions(args.steps, args, seed=1))
    loader.start()
    training.train(executor, loss, itertools.repeat(None), args, program)
    loader.reset()
    kept = fluid.global_scope().find_var(auc.name).get_tensor()
    print(f"AUC over all steps {np.array(kept)[0]:.3f}")

    ((fields, amounts, _),) = impressions(1, args, seed=2)
    (found,) = training.predict(executor, test, {"ids": fields, "numbers": amounts}, [chance], args)
    print("the first chances of a click are", *(f"{p:.2f}" for p in np.array(found)[:4, 0]))


if __name__ == "__main__":
    main()
