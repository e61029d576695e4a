"""An image classifier with fine-tuning, early stopping and resuming.

The images are noisy patterns that the script draws, and the class is the pattern's direction.

    classifier.py --output stripes                       # train from scratch
    classifier.py --output stripes --resume --steps 900  # go on from the last epoch
    classifier.py --output bars --pattern bars --classes 4 --pretrained stripes/best
"""

import argparse
import json
import os

import numpy as np
import paddle
import paddle.fluid as fluid


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--steps", type=int, default=400, help="stop after this many steps in all")
    add("--patience", type=int, default=3, help="or after this many epochs without progress")
    add("--pattern", choices=["stripes", "bars"], default="stripes")
    add("--classes", type=int, default=8)
    add("--images", type=int, default=1024, help="for training; a quarter as many validate")
    add("--image-size", type=int, default=16)
    add("--width", type=int, default=16, help="channels of the first convolution")
    add("--batch-size", type=int, default=32)
    add("--learning-rate", type=float, default=0.05)
    add("--pretrained", help="a checkpoint to fine-tune, with a new last layer")
    add("--resume", action="store_true", help="go on from the last checkpoint in the output")
    add("--output", default="classifier_output", help="the folder for checkpoints")
    return parser.parse_args()


def draw_images(args, count, seed):
    """A list of (image, label)."""
    random = np.random.RandomState(seed)
    rows, columns = np.indices((args.image_size, args.image_size)) - args.image_size / 2
    samples = []
    for label in random.randint(args.classes, size=count):
        angle = np.pi * label / args.classes
        across = rows * np.cos(angle) + columns * np.sin(angle) + random.uniform(-3, 3)
        if args.pattern == "stripes":
            pattern = np.sin(across * random.uniform(0.8, 1.4))
        else:
            pattern = 2 * np.exp(-(across**2) / 2)
        colour = random.uniform(0.3, 1, (3, 1, 1))
        image = colour * pattern + random.normal(0, 0.8, (3, *pattern.shape))
        samples.append((image.astype("float32"), np.array([label], "int64")))
    return samples


def batches(samples, batch_size, place):
    """The samples as batches of tensors, which are prepared in the background."""
    loader = fluid.io.DataLoader.from_generator(capacity=4, return_list=True)
    loader.set_sample_list_generator(paddle.batch(lambda: iter(samples), batch_size), places=place)
    return loader


class ConvBlock(fluid.dygraph.Layer):
    def __init__(self, inputs, outputs, stride, rate):
        super().__init__()
        weight = fluid.ParamAttr(learning_rate=rate)
        self.conv = fluid.dygraph.Conv2D(
            inputs, outputs, 3, stride, padding=1, param_attr=weight, bias_attr=False
        )
        self.norm = fluid.dygraph.BatchNorm(outputs, act="relu")

    def forward(self, x):
        return self.norm(self.conv(x))


class Classifier(fluid.dygraph.Layer):
    """The convolutions learn at `body_rate` times the learning rate."""

    def __init__(self, width, classes, body_rate):
        super().__init__()
        self.body = fluid.dygraph.Sequential(
            ConvBlock(3, width, 1, body_rate),
            ConvBlock(width, 2 * width, 2, body_rate),
            ConvBlock(2 * width, 2 * width, 2, body_rate),
        )
        self.head = fluid.dygraph.Linear(2 * width, classes)

    def forward(self, images):
        return self.head(fluid.layers.reduce_mean(self.body(images), dim=[2, 3]))


def load_body(model, path):
    """Take everything but the last layer from a checkpoint."""
    pretrained, _ = fluid.load_dygraph(path)
    for name, parameter in model.state_dict().items():
        if name.startswith("body."):
            parameter.set_value(pretrained[name])


def train_epoch(model, optimizer, loader):
    model.train()
    for images, labels in loader:
        loss = fluid.layers.mean(fluid.layers.softmax_with_cross_entropy(model(images), labels))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()


@fluid.dygraph.no_grad
def evaluate(model, loader):
    """The mean loss and the accuracy."""
    model.eval()
    losses, hits = [], []
    for images, labels in loader:
        logits = model(images)
        losses.extend(fluid.layers.softmax_with_cross_entropy(logits, labels).numpy())
        hits.extend(logits.numpy().argmax(1) == labels.numpy()[:, 0])
    return float(np.mean(losses)), float(np.mean(hits))


def train(args, place):
    training = draw_images(args, args.images, seed=0)
    validation = draw_images(args, args.images // 4, seed=1)
    steps_per_epoch = -(-args.images // args.batch_size)

    model = Classifier(args.width, args.classes, body_rate=0.1 if args.pretrained else 1.0)
    optimizer = fluid.optimizer.Momentum(
        fluid.layers.exponential_decay(args.learning_rate, steps_per_epoch, decay_rate=0.8),
        momentum=0.9,
        parameter_list=model.parameters(),
        regularization=fluid.regularizer.L2Decay(1e-4),
        grad_clip=fluid.clip.GradientClipByGlobalNorm(2.0),
    )

    last, best = os.path.join(args.output, "last"), os.path.join(args.output, "best")
    progress = {"epoch": 0, "step": 0, "best_loss": float("inf"), "best_epoch": 0}
    if args.resume:
        weights, state = fluid.load_dygraph(last)
        model.set_dict(weights)
        optimizer.set_dict(state)  # the velocities, and the schedule's position
        with open(last + ".json") as file:
            progress = json.load(file)
    elif args.pretrained:
        load_body(model, args.pretrained)

    while progress["step"] < args.steps:
        if progress["epoch"] - progress["best_epoch"] >= args.patience:
            print(f"stopping early: no progress since epoch {progress['best_epoch']}")
            break
        # The order depends on the epoch alone, so a resumed run sees what an unbroken one does.
        order = np.random.RandomState(progress["epoch"]).permutation(args.images)
        steps = min(steps_per_epoch, args.steps - progress["step"])
        samples = [training[i] for i in order[: steps * args.batch_size]]
        train_epoch(model, optimizer, batches(samples, args.batch_size, place))
        progress["epoch"] += 1
        progress["step"] += steps

        loss, accuracy = evaluate(model, batches(validation, args.batch_size, place))
        print(f"epoch {progress['epoch']}: validation loss {loss:.4f}, accuracy {accuracy:.3f}")
        if loss < progress["best_loss"]:
            progress.update(best_loss=loss, best_epoch=progress["epoch"])
            fluid.save_dygraph(model.state_dict(), best)
        fluid.save_dygraph(model.state_dict(), last)
        fluid.save_dygraph(optimizer.state_dict(), last)
        with open(last + ".json", "w") as file:
            json.dump(progress, file)

    model.set_dict(fluid.load_dygraph(best)[0])
    _, accuracy = evaluate(model, batches(validation, args.batch_size, place))
    print(f"best accuracy {accuracy:.3f}")


if __name__ == "__main__":
    device = fluid.CUDAPlace(0) if fluid.is_compiled_with_cuda() else fluid.CPUPlace()
    with fluid.dygraph.guard(device):
        train(parse_arguments(), device)
