"""Networks written once over a kit of layers and functions, so both sides do the same operations.

Each returns a model that gives a row of logits for each label, and its batches.
"""

import numpy as np

from tests.support import normal

BATCH, HEADS, DEPTH = 16, 4, 2


def _text(sizes):
    words = np.random.default_rng(0).integers(sizes.words, size=(8, BATCH, sizes.steps + 1))
    return [(each[:, :-1].copy(), each[:, 1:].reshape(-1, 1)) for each in words]


def _language_model(kit, sizes, layers):
    def forward(net, words):
        return net.head(kit.reshape(net.body(net.embedding(words)), [-1, sizes.width]))

    embedding, head = kit.Embedding(sizes.words, sizes.width), kit.Linear(sizes.width, sizes.words)
    model = kit.Net(forward, embedding=embedding, body=kit.Sequential(*layers), head=head)
    return model, _text(sizes)


def transformer(kit, sizes):
    """A causal language model, with its layer norms before the branches."""
    width, steps, size = sizes.width, sizes.steps, sizes.width // HEADS
    future = kit.constant(np.triu(np.full((steps, steps), -1e9, np.float32), 1))
    positions = kit.constant(normal(steps, width))

    def by_head(x, order=(0, 2, 1, 3)):
        return kit.transpose(kit.reshape(x, [BATCH, steps, HEADS, size]), order)

    def forward(net, x):
        y = net.first_norm(x)
        scores = kit.matmul(by_head(net.query(y)), by_head(net.key(y), (0, 2, 3, 1)))
        mixed = kit.matmul(kit.softmax(scores * size**-0.5 + future), by_head(net.value(y)))
        x = x + net.out(kit.reshape(kit.transpose(mixed, (0, 2, 1, 3)), [BATCH, steps, width]))
        return x + net.narrow(kit.relu(net.widen(net.second_norm(x))))

    def block():
        return kit.Net(
            forward,
            **{name: kit.LayerNorm(width) for name in ("first_norm", "second_norm")},
            **{name: kit.Linear(width, width) for name in ("query", "key", "value", "out")},
            widen=kit.Linear(width, 4 * width),
            narrow=kit.Linear(4 * width, width),
        )

    placed = kit.Net(lambda net, x: x + positions)
    blocks = [block() for _ in range(DEPTH)]
    return _language_model(kit, sizes, [placed, *blocks, kit.LayerNorm(width)])


def lstm(kit, sizes):
    """Unrolled in Python, as Paddle's dygraph language models are."""
    width = sizes.width
    zeros = kit.constant(np.zeros((BATCH, width), np.float32))

    def forward(net, x):
        hidden, cell, outputs = zeros, zeros, []
        for fed in kit.unstack(net.from_input(x), 1):
            admit, forget, emit, new = kit.split(fed + net.from_hidden(hidden), 4, 1)
            cell = kit.sigmoid(forget) * cell + kit.sigmoid(admit) * kit.tanh(new)
            hidden = kit.sigmoid(emit) * kit.tanh(cell)
            outputs.append(hidden)
        return kit.stack(outputs, 1)

    def layer():
        names = ("from_input", "from_hidden")
        return kit.Net(forward, **{name: kit.Linear(width, 4 * width) for name in names})

    return _language_model(kit, sizes, [layer() for _ in range(DEPTH)])


def mlp(kit, sizes):
    """64, 128, 128 and 10 units, on batches of 32."""

    def forward(net, x):
        return net.third(kit.relu(net.second(kit.relu(net.first(x)))))

    parts = {"first": (64, 128), "second": (128, 128), "third": (128, 10)}
    model = kit.Net(forward, **{name: kit.Linear(*shape) for name, shape in parts.items()})
    labels = np.random.default_rng(0).integers(10, size=(256, 32, 1))
    return model, list(zip(normal(256, 32, 64), labels, strict=True))
