"""An LSTM language model, trained by truncated backpropagation through time.

The text comes from a small grammar in which a verb agrees with a subject several words before it,
so the model has to remember. At the end it writes sentences of its own.
"""

import argparse

import numpy as np
import paddle.fluid as fluid
from paddle.fluid import layers

NOUNS = ["cat", "dog", "bird", "farmer", "sailor", "student"]
VERBS = ["sleep", "sing", "wait", "laugh", "wander"]
ADJECTIVES = ["old", "small", "quiet", "clever"]
PREPOSITIONS = ["near", "behind", "beside"]
WORDS = [".", "the", *ADJECTIVES, *PREPOSITIONS]
WORDS += [word + ending for word in NOUNS + VERBS for ending in ("", "s")]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--steps", type=int, default=400)
    add("--batch-size", type=int, default=32)
    add("--length", type=int, default=16, help="words that a gradient goes back through")
    add("--width", type=int, default=64)
    add("--layers", type=int, default=2)
    add("--dropout", type=float, default=0.1)
    add("--learning-rate", type=float, default=0.01)
    return parser.parse_args()


def write_sentence(random):
    """Such as "the old dogs near the cat sleep ."."""

    def noun_phrase(plural):
        adjectives = random.choice(ADJECTIVES, random.randint(2)).tolist()
        return ["the", *adjectives, random.choice(NOUNS) + ("s" if plural else "")]

    plural = random.rand() < 0.5
    words = noun_phrase(plural)
    for _ in range(random.randint(3)):
        words += [random.choice(PREPOSITIONS), *noun_phrase(random.rand() < 0.5)]
    return [*words, random.choice(VERBS) + ("" if plural else "s"), "."]


def batches(count, args, seed):
    """Words and the words that follow them. Each row goes on where it left off a batch earlier."""
    random = np.random.RandomState(seed)
    rows = [[] for _ in range(args.batch_size)]
    for _ in range(count):
        for row in rows:
            while len(row) <= args.length:
                row += [WORDS.index(word) for word in write_sentence(random)]
        ids = np.array([row[: args.length + 1] for row in rows], "int64")
        rows = [row[args.length :] for row in rows]
        yield [fluid.dygraph.to_variable(part.copy()) for part in (ids[:, :-1], ids[:, 1:, None])]


class LSTM(fluid.dygraph.Layer):
    def __init__(self, width):
        super().__init__()
        self.from_input = fluid.dygraph.Linear(width, 4 * width)
        self.from_hidden = fluid.dygraph.Linear(width, 4 * width, bias_attr=False)

    def forward(self, inputs, state):
        """`inputs` is [batch, steps, width], and `state` a hidden and a cell state."""
        hidden, cell = state
        outputs = []
        # The inputs' share of the gates takes one product for all steps.
        for fed in layers.unstack(self.from_input(inputs), axis=1):
            admit, forget, emit, new = layers.split(fed + self.from_hidden(hidden), 4)
            cell = layers.sigmoid(forget + 1.0) * cell + layers.sigmoid(admit) * layers.tanh(new)
            hidden = layers.sigmoid(emit) * layers.tanh(cell)
            outputs.append(hidden)
        return layers.stack(outputs, axis=1), (hidden, cell)


class LanguageModel(fluid.dygraph.Layer):
    def __init__(self, width, depth, dropout):
        super().__init__()
        self.width = width
        self.embedding = fluid.dygraph.Embedding([len(WORDS), width])
        self.lstms = fluid.dygraph.LayerList([LSTM(width) for _ in range(depth)])
        self.dropout = fluid.dygraph.Dropout(dropout, dropout_implementation="upscale_in_train")
        self.head = fluid.dygraph.Linear(width, len(WORDS))

    def first_states(self, batch_size):
        zeros = layers.zeros([batch_size, self.width], "float32")
        return [(zeros, zeros)] * len(self.lstms)

    def forward(self, words, states):
        """The logits of each next word, and the states to go on from."""
        x, next_states = self.embedding(words), []
        for lstm, state in zip(self.lstms, states):
            x, (hidden, cell) = lstm(self.dropout(x), state)
            # The next batch starts from these values, but its gradients stop here.
            next_states.append((hidden.detach(), cell.detach()))
        return self.head(self.dropout(x)), next_states


def losses(model, count, args, seed):
    """The mean loss per word of each batch."""
    states = model.first_states(args.batch_size)
    for words, following in batches(count, args, seed):
        logits, states = model(words, states)
        yield layers.mean(layers.softmax_with_cross_entropy(logits, following))


def generate(model, sentences):
    random = np.random.RandomState(0)
    words, states = ["."], model.first_states(1)
    while words.count(".") <= sentences and len(words) < 20 * sentences:
        last = fluid.dygraph.to_variable(np.array([[WORDS.index(words[-1])]], "int64"))
        logits, states = model(last, states)
        chances = layers.softmax(logits).numpy().ravel().astype("float64")
        words.append(random.choice(WORDS, p=chances / chances.sum()))
    return " ".join(words[1:]).replace(" . ", ".\n").replace(" .", ".")


def train(args):
    model = LanguageModel(args.width, args.layers, args.dropout)
    optimizer = fluid.optimizer.Adam(
        args.learning_rate,
        parameter_list=model.parameters(),
        grad_clip=fluid.clip.GradientClipByGlobalNorm(1.0),
    )
    for step, loss in enumerate(losses(model, args.steps, args, seed=0), 1):
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        if step % 50 == 0:
            print(f"step {step}: perplexity {np.exp(loss.numpy()[0]):.2f}")

    model.eval()
    with fluid.dygraph.no_grad():
        mean = np.mean([loss.numpy() for loss in losses(model, 4, args, seed=1)])
        print(generate(model, sentences=4))
    print(f"validation perplexity {np.exp(mean):.2f}")


if __name__ == "__main__":
    device = fluid.CUDAPlace(0) if fluid.is_compiled_with_cuda() else fluid.CPUPlace()
    with fluid.dygraph.guard(device):
        train(parse_arguments())
