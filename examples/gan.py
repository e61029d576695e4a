"""A Wasserstein GAN with a gradient penalty, which learns to draw points on a ring.

The penalty is a loss on the critic's gradient, so training takes second derivatives. Paddle 1.8
has too few of those to run this script.
"""

import argparse

import numpy as np
import paddle.fluid as fluid

NOISE, RADIUS = 4, 2.0


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--steps", type=int, default=1000, help="steps of the generator")
    add("--critic-steps", type=int, default=3, help="steps of the critic for each of those")
    add("--width", type=int, default=64)
    add("--batch-size", type=int, default=128)
    add("--learning-rate", type=float, default=2e-3)
    add("--penalty", type=float, default=0.1, help="the weight of the gradient penalty")
    return parser.parse_args()


def tensor(values):
    return fluid.dygraph.to_variable(values.astype("float32"))


def ring(random, count):
    angles = random.uniform(0, 2 * np.pi, count)
    radii = random.normal(RADIUS, 0.05, count)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1)


def perceptron(inputs, width, outputs):
    return fluid.dygraph.Sequential(
        fluid.dygraph.Linear(inputs, width, act="tanh"),
        fluid.dygraph.Linear(width, width, act="relu"),
        fluid.dygraph.Linear(width, outputs),
    )


def gradient_penalty(critic, points):
    """How far the critic's slope at these points is from 1."""
    points.stop_gradient = False
    # `create_graph` records the gradient's own computation, so that `backward` can pass through it.
    (slopes,) = fluid.dygraph.grad(critic(points), points, create_graph=True)
    lengths = fluid.layers.sqrt(fluid.layers.reduce_sum(slopes * slopes, dim=1) + 1e-12)
    return fluid.layers.mean(fluid.layers.square(lengths - 1))


def descend(optimizer, loss):
    loss.backward()
    optimizer.minimize(loss)
    optimizer.clear_gradients()


def train(args):
    random = np.random.RandomState(0)
    generator, critic = perceptron(NOISE, args.width, 2), perceptron(2, args.width, 1)

    def adam(model, steps):
        rate = fluid.layers.polynomial_decay(args.learning_rate, steps, end_learning_rate=0.0)
        return fluid.optimizer.Adam(rate, beta1=0.5, beta2=0.9, parameter_list=model.parameters())

    def generate(count):
        return generator(tensor(random.normal(size=(count, NOISE))))

    generator_optimizer = adam(generator, args.steps)
    critic_optimizer = adam(critic, args.steps * args.critic_steps)
    for step in range(1, args.steps + 1):
        for _ in range(args.critic_steps):
            real = tensor(ring(random, args.batch_size))
            with fluid.dygraph.no_grad():
                fake = generate(args.batch_size)
            between = fake + (real - fake) * tensor(random.uniform(size=(args.batch_size, 1)))
            distance = fluid.layers.mean(critic(real)) - fluid.layers.mean(critic(fake))
            descend(critic_optimizer, args.penalty * gradient_penalty(critic, between) - distance)
        descend(generator_optimizer, -fluid.layers.mean(critic(generate(args.batch_size))))
        if step % 100 == 0:
            print(f"step {step}: the critic's distance is {distance.numpy()[0]:.3f}")

    x, y = generate(800).numpy().T
    near = abs(np.hypot(x, y) - RADIUS) < 0.3
    sectors, _ = np.histogram(np.arctan2(y, x)[near], bins=8, range=(-np.pi, np.pi))
    print(f"share on the ring {near.mean():.3f}")
    print(f"share in its emptiest eighth {sectors.min() / len(x):.3f}")


if __name__ == "__main__":
    with fluid.dygraph.guard():
        train(parse_arguments())
