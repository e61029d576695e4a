"""A tagger on LoD sequences: GRUs in both directions under a CRF, fed by a DataFeeder.

It marks names. A word such as "baker" is one only after a title, so the tagger needs its context.
"""

import numpy as np
import paddle.fluid as fluid
import static_training as training
from paddle.fluid import layers

TITLES = ["doctor", "captain", "judge"]
NOUNS = ["baker", "smith", "green", "stone", "hill", "wood"]
OTHERS = ["the", "a", "saw", "met", "near", "and", "left"]
WORDS = TITLES + NOUNS + OTHERS
TAGS = ["B", "I", "O"]  # the order in which `chunk_eval` numbers them


def parse_arguments():
    parser = training.argument_parser(__doc__, steps=150, batch_size=16, learning_rate=0.01)
    parser.add_argument("--width", type=int, default=32)
    return parser.parse_args()


def write_sentence(random):
    words, tags = [], ""
    for _ in range(random.randint(1, 5)):
        nouns = random.choice(NOUNS, random.randint(1, 3)).tolist()
        is_name = random.rand() < 0.4
        words += [random.choice(TITLES if is_name else OTHERS), *nouns]
        tags += "O" + ("B" + "I" * (len(nouns) - 1) if is_name else "O" * len(nouns))
    return [WORDS.index(word) for word in words], [TAGS.index(tag) for tag in tags]


def batches(count, args, seed):
    random = np.random.RandomState(seed)
    return [[write_sentence(random) for _ in range(args.batch_size)] for _ in range(count)]


def main():
    args = parse_arguments()
    words, tags = (layers.data(n, [1], dtype="int64", lod_level=1) for n in ("words", "tags"))
    x = layers.embedding(words, [len(WORDS), args.width], is_sparse=True)
    both = [
        layers.dynamic_gru(layers.fc(x, 3 * args.width), args.width, is_reverse=backward)
        for backward in (False, True)
    ]
    emission = layers.fc(layers.concat(both, 1), len(TAGS))
    transitions = fluid.ParamAttr("transitions", learning_rate=0.5)
    loss = layers.mean(layers.linear_chain_crf(emission, tags, transitions))
    best = layers.crf_decoding(emission, transitions)
    f1 = layers.chunk_eval(best, tags, "IOB", 1)[2]
    test = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Adam(args.learning_rate).minimize(loss)

    executor = training.started_executor()
    feeder = fluid.DataFeeder([words, tags], executor.place)
    training.train(executor, loss, map(feeder.feed, batches(args.steps, args, seed=0)), args)

    (batch,) = batches(1, args, seed=1)
    feed = feeder.feed(batch)
    print(f"F1 {executor.run(test, feed, [f1])[0].item():.3f}")
    (found,) = training.predict(executor, test, {"words": feed["words"]}, [best], args)
    first = training.split(found)[0].ravel()
    print(*(f"{WORDS[word]}/{TAGS[first[i]]}" for i, word in enumerate(batch[0][0])))


if __name__ == "__main__":
    main()
