"""A Transformer that learns to sort digits, and decodes by beam search.

The source is a row of digits of any length, and the target the same digits in order.
"""

import argparse

import numpy as np
import paddle.fluid as fluid
from paddle.fluid import layers
from paddle.fluid.dygraph import (
    Dropout,
    Embedding,
    Layer,
    LayerList,
    LayerNorm,
    Linear,
    to_variable,
)

#: The tokens after the ten digits. END also pads.
START, END, TOKENS = 10, 11, 12
#: Added to a score, it rules that choice out.
NEVER = -1e9


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--steps", type=int, default=400)
    add("--batch-size", type=int, default=64)
    add("--length", type=int, default=8, help="the most digits in a row")
    add("--width", type=int, default=48)
    add("--heads", type=int, default=4)
    add("--layers", type=int, default=2)
    add("--dropout", type=float, default=0.0)
    add("--warmup", type=int, default=150, help="steps over which the learning rate rises")
    add("--beams", type=int, default=3)
    return parser.parse_args()


def draw_batch(random, args):
    """Padded rows of digits, their lengths, and the sorted rows between START and END."""
    lengths = random.randint(1, args.length + 1, args.batch_size)
    digits = random.randint(10, size=(args.batch_size, args.length))
    source = np.where(np.arange(args.length) < lengths[:, None], digits, END)
    column = np.ones((args.batch_size, 1))
    target = np.hstack([START * column, np.sort(source), END * column])
    return [to_variable(array.astype("int64")) for array in (source, lengths, target)]


class Attention(Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.size = heads, width // heads
        self.query = Linear(width, width, bias_attr=False)
        self.key = Linear(width, width, bias_attr=False)
        self.value = Linear(width, width, bias_attr=False)
        self.out = Linear(width, width)

    def by_head(self, x):
        """[batch, steps, width] as [batch, heads, steps, size]."""
        return layers.transpose(layers.reshape(x, [0, 0, self.heads, self.size]), [0, 2, 1, 3])

    def forward(self, x, memory, bias):
        """`bias` is NEVER for the steps of `memory` that `x` must not see."""
        query = self.by_head(self.query(x))
        key, value = self.by_head(self.key(memory)), self.by_head(self.value(memory))
        scores = layers.matmul(query, key, transpose_y=True, alpha=self.size**-0.5)
        mixed = layers.matmul(layers.softmax(scores + bias), value)
        mixed = layers.transpose(mixed, [0, 2, 1, 3])
        return self.out(layers.reshape(mixed, [0, 0, self.heads * self.size]))


class Block(Layer):
    """Self-attention, in the decoder attention to the source, and a feed-forward network."""

    def __init__(self, args, sees_source):
        super().__init__()
        width = args.width
        self.norms = LayerList([LayerNorm(width) for _ in range(3 if sees_source else 2)])
        self.own = Attention(width, args.heads)
        self.source = Attention(width, args.heads) if sees_source else None
        self.widen, self.narrow = Linear(width, 2 * width, act="relu"), Linear(2 * width, width)
        self.dropout = Dropout(args.dropout, dropout_implementation="upscale_in_train")

    def forward(self, x, bias, memory=None, memory_bias=None):
        normed = self.norms[0](x)
        x = x + self.dropout(self.own(normed, normed, bias))
        if self.source is not None:
            x = x + self.dropout(self.source(self.norms[2](x), memory, memory_bias))
        return x + self.dropout(self.narrow(self.widen(self.norms[1](x))))


class Transformer(Layer):
    def __init__(self, args):
        super().__init__()
        self.width = args.width
        self.embedding = Embedding([TOKENS, args.width])
        self.encoder = LayerList([Block(args, sees_source=False) for _ in range(args.layers)])
        self.decoder = LayerList([Block(args, sees_source=True) for _ in range(args.layers)])
        self.encoder_norm, self.decoder_norm = LayerNorm(args.width), LayerNorm(args.width)
        self.head = Linear(args.width, TOKENS)

    def embed(self, tokens):
        return layers.add_position_encoding(self.embedding(tokens), self.width**0.5, 1.0)

    def encode(self, source, lengths):
        """What the decoder attends to, and the bias that hides its padding."""
        present = layers.sequence_mask(lengths, source.shape[1], "float32")
        bias = layers.unsqueeze((1 - present) * NEVER, [1, 2])
        x = self.embed(source)
        for block in self.encoder:
            x = block(x, bias)
        return self.encoder_norm(x), bias

    def forward(self, tokens, memory, memory_bias):
        """The logits of the token after each of `tokens`."""
        steps = tokens.shape[1]
        future = to_variable(np.triu(np.full((steps, steps), NEVER, "float32"), 1))
        x = self.embed(tokens)
        for block in self.decoder:
            x = block(x, future, memory, memory_bias)
        return self.head(self.decoder_norm(x))


def loss_of(model, source, lengths, target):
    """The mean cross-entropy of the target's tokens, up to its first END, with smoothed labels."""
    logits = model(target[:, :-1], *model.encode(source, lengths))
    labels = layers.label_smooth(fluid.one_hot(target[:, 1:], TOKENS), epsilon=0.05)
    losses = layers.softmax_with_cross_entropy(logits, labels, soft_label=True)
    counted = layers.sequence_mask(lengths + 1, logits.shape[1], "float32")
    return layers.reduce_sum(layers.squeeze(losses, [2]) * counted) / layers.reduce_sum(counted)


def beam_search(model, source, lengths, beams):
    """The likeliest output that it finds for each source. Each beam is a row of the batch."""
    batch, longest = source.shape
    sources = to_variable(np.arange(batch, dtype="int64").repeat(beams))
    memory = [layers.gather(x, sources) for x in model.encode(source, lengths)]
    tokens = layers.fill_constant([batch * beams, 1], "int64", START)
    ended = layers.zeros([batch * beams, 1], "float32")
    # At first the beams are alike, so only one of them counts.
    scores = to_variable(np.tile([0] + [NEVER] * (beams - 1), batch).astype("float32"))
    only_end = to_variable(np.where(np.arange(TOKENS)[None] == END, 0, NEVER).astype("float32"))
    count = layers.fill_constant([1], "int64", TOKENS)

    for _ in range(longest + 1):
        gains = layers.log(layers.softmax(model(tokens, *memory)[:, -1]))
        # A beam that has ended keeps its score, and repeats END.
        gains = gains * (1 - ended) + layers.matmul(ended, only_end)
        totals = gains + layers.reshape(scores, [-1, 1])
        scores, best = layers.topk(layers.reshape(totals, [batch, beams * TOKENS]), beams)
        best = layers.reshape(best, [-1])
        parents = sources * beams + layers.elementwise_floordiv(best, count)
        chosen = layers.reshape(layers.elementwise_mod(best, count), [-1, 1])
        tokens = layers.concat([layers.gather(tokens, parents), chosen], axis=1)
        ended = layers.cast(chosen == END, "float32")
    return layers.reshape(tokens, [batch, beams, -1])[:, 0]


def spell(tokens):
    return "".join(str(token) for token in tokens if token < START)


def train(args):
    model = Transformer(args)
    rate = fluid.dygraph.NoamDecay(args.width, args.warmup, learning_rate=0.3)
    optimizer = fluid.optimizer.Adam(rate, beta2=0.98, parameter_list=model.parameters())
    random = np.random.RandomState(0)
    for step in range(1, args.steps + 1):
        loss = loss_of(model, *draw_batch(random, args))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.numpy()[0]:.4f}")

    model.eval()
    source, lengths, target = draw_batch(np.random.RandomState(1), args)
    with fluid.dygraph.no_grad():
        found = beam_search(model, source, lengths, args.beams).numpy()
    for asked, answer in zip(source.numpy()[:4], found):
        print(f"{spell(asked)} -> {spell(answer)}")
    print(f"share sorted exactly {(found == target.numpy()).all(1).mean():.3f}")


if __name__ == "__main__":
    device = fluid.CUDAPlace(0) if fluid.is_compiled_with_cuda() else fluid.CPUPlace()
    with fluid.dygraph.guard(device):
        train(parse_arguments())
