"""The examples' own networks, losses and optimizers, under `compile_step`."""

from types import SimpleNamespace

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from tests.examples.harness import EXAMPLES
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error")


def descend(optimizer, loss):
    loss.backward()
    optimizer.minimize(loss)
    optimizer.clear_gradients()
    return loss


# Each takes its program and a decorator for its steps, and yields losses for ever.


def classifier(code, prepare):
    args = SimpleNamespace(image_size=6, classes=2, pattern="stripes")
    images, labels = map(np.stack, zip(*code.draw_images(args, 44, seed=0), strict=True))
    model = code.Classifier(4, args.classes, body_rate=1.0)
    optimizer = M.Momentum(
        L.exponential_decay(0.02, 6, decay_rate=0.9),
        0.9,
        model.parameters(),
        regularization=fluid.regularizer.L2Decay(1e-4),
        grad_clip=fluid.clip.GradientClipByGlobalNorm(2.0),
    )
    step = prepare(
        lambda x, y: descend(optimizer, L.mean(L.softmax_with_cross_entropy(model(x), y)))
    )
    while True:
        for at in range(0, len(images), 8):
            yield step(*(gg.to_variable(part[at : at + 8]) for part in (images, labels)))


def gan(code, prepare):
    random = np.random.RandomState(0)
    generator, critic = code.perceptron(code.NOISE, 8, 2), code.perceptron(2, 8, 1)
    rates = (L.polynomial_decay(rate, 100, end_learning_rate=0.0) for rate in (3e-2, 5e-3))
    # The gradient of the critic's last bias is rounding noise, which Adam must not follow.
    learn, make = (
        M.Adam(rate, 0.5, 0.9, 1e-4, model.parameters())
        for rate, model in zip(rates, (critic, generator), strict=True)
    )

    @prepare
    def step(real, noise, share):
        with gg.no_grad():
            fake = generator(noise)
        distance = L.mean(critic(real)) - L.mean(critic(fake))
        penalty = code.gradient_penalty(critic, fake + (real - fake) * share)
        descend(learn, 0.1 * penalty - distance)
        descend(make, -L.mean(critic(generator(noise))))
        return L.mean(L.abs(L.sqrt(L.reduce_sum(fake * fake, 1)) - code.RADIUS))  # off the ring

    while True:
        draws = code.ring(random, 16), random.normal(size=(16, code.NOISE)), random.rand(16, 1)
        yield step(*map(code.tensor, draws))


def language_model(code, prepare):
    args = SimpleNamespace(batch_size=4, length=4)
    model = code.LanguageModel(8, 1, 0.1)
    clip = fluid.clip.GradientClipByGlobalNorm(1.0)
    optimizer = M.Adam(0.03, parameter_list=model.parameters(), grad_clip=clip)

    @prepare
    def step(words, following, states):
        logits, states = model(words, states)
        return descend(optimizer, L.mean(L.softmax_with_cross_entropy(logits, following))), states

    states = model.first_states(args.batch_size)
    for batch in code.batches(10**9, args, seed=0):
        loss, states = step(*batch, states)
        yield loss


def transformer(code, prepare):
    args = SimpleNamespace(width=8, heads=2, layers=1, dropout=0.05, length=2, batch_size=8)
    model, random = code.Transformer(args), np.random.RandomState(0)
    rate = fluid.dygraph.NoamDecay(args.width, 20, learning_rate=0.2)
    optimizer = M.Adam(rate, beta2=0.98, parameter_list=model.parameters())
    step = prepare(lambda *batch: descend(optimizer, code.loss_of(model, *batch)))
    while True:
        yield step(*code.draw_batch(random, args))


PROGRAMS = {program.__name__: program for program in (classifier, gan, language_model, transformer)}
ON_BOTH_PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.slow)]


def losses(example, name, prepare, count):
    gg.seed(0)
    steps = PROGRAMS[name](example(name), prepare)
    return np.array([float(next(steps)) for _ in range(count)])


def test_every_dygraph_example_is_here():
    eager = {path.stem for path in EXAMPLES.glob("*.py") if "dygraph" in path.read_text()}
    assert eager == set(PROGRAMS)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("place", ON_BOTH_PLACES, indirect=True)
def test_it_follows_its_eager_losses(place, example, name):
    eager = losses(example, name, lambda step: step, 100)
    assert_close(losses(example, name, gg.compile_step, 100), eager, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_converges_in_16_bits(cuda, example, name, dtype):
    with gg.guard(gg.CPUPlace()):
        full = losses(example, name, lambda step: step, 60)
    with gg.guard(cuda):
        found = losses(example, name, gg.compile_step(dtype=dtype), 60)
    gain = full[:5].mean() - full[-10:].mean()
    assert gain > 0.15 * full[:5].mean()
    assert abs(found[-10:].mean() - full[-10:].mean()) < 0.2 * gain
    assert np.abs(found - full).max() > 1e-5  # so 16 bits were used
