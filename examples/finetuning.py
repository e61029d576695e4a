"""A static classifier that is fine-tuned from pretrained weights with fused batch norms.

It first trains a network with batch norms to tell four directions of stripes, and saves that. The
same network with `affine_channel` in their place then loads those weights with `fuse_bn=True`, and
learns eight directions under a new head.
"""

import os

import numpy as np
import paddle.fluid as fluid
import static_training as training
from paddle.fluid import layers

try:
    from paddlex.utils.utils import load_pretrain_weights
except ImportError:
    from gpugraph.pretrained import load_pretrain_weights


def parse_arguments():
    parser = training.argument_parser(__doc__, steps=200, batch_size=32, learning_rate=0.02)
    add = parser.add_argument
    add("--size", type=int, default=24, help="the side of an image")
    add("--width", type=int, default=16)
    add("--pretrained", default="pretrained_stripes", help="it is trained first if it is missing")
    return parser.parse_args()


def stripes(count, classes, args, seed):
    random = np.random.RandomState(seed)
    rows, columns = np.indices((args.size, args.size))
    for _ in range(count):
        labels = random.randint(classes, size=(args.batch_size, 1))
        angles = labels[:, :, None, None] * np.pi / classes
        phases = random.uniform(0, 2 * np.pi, angles.shape)
        images = np.sin(rows * np.cos(angles) + columns * np.sin(angles) + phases)
        images = images + random.normal(0, 0.5, (args.batch_size, 3, args.size, args.size))
        yield {"image": images.astype("float32"), "label": labels}


def unit(x, filters, stride, name, frozen):
    x = layers.conv2d(x, filters, 3, stride, 1, param_attr=name + "_weights", bias_attr=False)
    scale, offset = "bn_" + name + "_scale", "bn_" + name + "_offset"
    if frozen:
        pair = [layers.create_parameter([filters], "float32", each) for each in (scale, offset)]
        return layers.affine_channel(x, *pair, act="relu")
    statistics = {f"moving_{kind}_name": f"bn_{name}_{kind}" for kind in ("mean", "variance")}
    return layers.batch_norm(
        x, "relu", momentum=0.7, param_attr=scale, bias_attr=offset, **statistics
    )


def network(classes, args, frozen):
    x = fluid.data("image", [None, 3, args.size, args.size])
    label = fluid.data("label", [None, 1], "int64")
    x = unit(x, args.width, 2, "stem", frozen)
    for block in ("a", "b"):
        x = x + unit(x, args.width, 1, block, frozen)
    features = layers.pool2d(x, pool_type="avg", global_pooling=True)
    scores = layers.fc(features, classes, act="softmax", name=f"head{classes}")
    return scores, layers.mean(layers.cross_entropy(scores, label))


def pretrain(args):
    with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.scope_guard(fluid.Scope()):
        _, loss = network(4, args, frozen=False)
        fluid.optimizer.Momentum(0.05, 0.9).minimize(loss)
        executor = training.started_executor()
        for feed in stripes(args.steps, 4, args, seed=0):
            executor.run(feed=feed)
        fluid.io.save_params(executor, args.pretrained)


def main():
    args = parse_arguments()
    if not os.path.isdir(args.pretrained):
        with fluid.unique_name.guard():
            pretrain(args)
    scores, loss = network(8, args, frozen=True)
    test = fluid.default_main_program().clone(for_test=True)
    rate = args.learning_rate
    decayed = layers.piecewise_decay([args.steps // 2], [rate, rate / 10])
    warmed = layers.linear_lr_warmup(decayed, 5, rate / 10, rate)
    fluid.optimizer.Momentum(warmed, 0.9, regularization=fluid.regularizer.L2Decay(1e-4)).minimize(
        loss
    )

    executor = training.started_executor()
    load_pretrain_weights(executor, fluid.default_main_program(), args.pretrained, fuse_bn=True)
    training.train(executor, loss, stripes(args.steps, 8, args, seed=1), args)

    (feed,) = stripes(1, 8, args, seed=2)
    labels = feed.pop("label")
    (found,) = training.predict(executor, test, feed, [scores], args)
    print(f"accuracy {np.mean(np.array(found).argmax(1) == labels[:, 0]):.3f}")


if __name__ == "__main__":
    main()
