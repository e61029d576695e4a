"""Export seeded classifiers of `paddle.vision.models`, with Paddle's results.

Run by Paddle 2 or 3: `python export_vision.py FOLDER [NAME ...]`. Each model gets a folder
with `model.*` and `results.npz`, which has inputs `x0`, `x1` and outputs `y0_0`, `y1_0`.
"""

import os
import sys

import numpy as np
import paddle
from paddle.vision import models

# The constructor, its arguments, and the sides of the two inputs.
MODELS = {
    "resnet": (models.resnet18, {}, (64, 75)),
    "mobilenet_v1": (models.mobilenet_v1, {"scale": 0.25}, (64, 75)),
    "mobilenet_v2": (models.mobilenet_v2, {"scale": 0.25}, (64, 75)),
    "mobilenet_v3": (models.mobilenet_v3_small, {"scale": 0.5}, (64, 75)),
    "shufflenet": (models.shufflenet_v2_x0_25, {}, (64, 64)),
    "densenet": (models.densenet121, {}, (64, 75)),
    "inception": (models.inception_v3, {}, (107, 120)),
    "resnext": (models.resnext50_32x4d, {}, (64, 75)),
    "squeezenet": (models.squeezenet1_1, {}, (64, 75)),
    "googlenet": (models.googlenet, {}, (224, 224)),
    "lenet": (models.LeNet, {}, (28, 28)),
    # Without their heads, which are huge.
    "alexnet": (models.alexnet, {"num_classes": 0}, (64, 75)),
    "vgg": (models.vgg11, {"num_classes": 0, "batch_norm": True}, (64, 75)),
}


def calibrate(model, images, random):
    """Give each batch norm a random affine map and statistics near those of its input, so
    that the outputs depend on the images however deep the network is."""

    def before(norm, inputs):
        x = inputs[0].numpy()
        size = x.shape[1]
        for tensor, value in [
            (norm.weight, random.uniform(0.5, 1.0, size)),
            (norm.bias, random.uniform(0.0, 0.5, size)),
            (norm._mean, x.mean((0, 2, 3)) * random.uniform(0.9, 1.1, size)),
            (norm._variance, (x.var((0, 2, 3)) + 0.01) * random.uniform(1.0, 1.5, size)),
        ]:
            tensor.set_value(value.astype("float32"))

    norms = [layer for layer in model.sublayers() if hasattr(layer, "_variance")]
    hooks = [norm.register_forward_pre_hook(before) for norm in norms]
    model(paddle.to_tensor(images))
    for hook in hooks:
        hook.remove()


def export(name, folder):
    build, arguments, sides = MODELS[name]
    paddle.seed(0)
    random = np.random.RandomState(0)
    model = build(**{"num_classes": 10, **arguments})
    channels = 1 if name == "lenet" else 3
    model.eval()
    results = {}
    with paddle.no_grad():
        calibrate(model, random.randn(4, channels, sides[0], sides[0]).astype("float32"), random)
        for index, side in enumerate(sides):
            x = results[f"x{index}"] = random.randn(index + 1, channels, side, side).astype(
                "float32"
            )
            outputs = model(paddle.to_tensor(x))
            for column, y in enumerate(
                outputs if isinstance(outputs, (list, tuple)) else [outputs]
            ):
                results[f"y{index}_{column}"] = y.numpy()
    # ShuffleNet's reshapes can be exported only for a known image size.
    side = sides[0] if sides[0] == sides[1] else None
    image = paddle.static.InputSpec([None, channels, side, side], "float32", "image")
    paddle.jit.save(model, os.path.join(folder, name, "model"), [image])
    np.savez(os.path.join(folder, name, "results.npz"), **results)


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        export(name, sys.argv[1])
