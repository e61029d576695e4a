"""A two-stage detector in a static graph: proposals, region pooling and a box head.

It finds red and green rectangles. Each image has its own number of them, so boxes are fed with LoD.
"""

import numpy as np
import paddle.fluid as fluid
import static_training as training
from paddle.fluid import layers

STRIDE, CLASSES = 4, 3  # class 0 is the background
BOX_VARIANCE = [0.1, 0.1, 0.2, 0.2]


def parse_arguments():
    parser = training.argument_parser(__doc__, steps=400, batch_size=2, learning_rate=0.01)
    parser.add_argument("--size", type=int, default=48, help="the side of an image")
    parser.add_argument("--width", type=int, default=24)
    parser.add_argument("--regions", type=int, default=32, help="for each image")
    return parser.parse_args()


def scenes(count, args, seed):
    random = np.random.RandomState(seed)
    for _ in range(count):
        images = random.normal(0, 0.1, (args.batch_size, 3, args.size, args.size))
        boxes, labels = [], []
        for image in images:
            sides = random.randint(10, 20, (random.randint(1, 3), 2))
            corners = (random.rand(*sides.shape) * (args.size - sides)).astype(int)
            boxes.append(np.hstack([corners, corners + sides - 1]))
            labels.append(random.randint(1, CLASSES, len(sides)))
            for i, (left, top, right, bottom) in enumerate(boxes[-1]):
                image[labels[-1][i] - 1, top : bottom + 1, left : right + 1] += 1
        yield {
            "image": images.astype("float32"),
            "info": np.array([[args.size, args.size, 1]] * args.batch_size, "float32"),
            "boxes": training.sequences(boxes, "float32"),
            "labels": training.sequences(labels, "int32"),
            "crowds": training.sequences([0 * each for each in labels], "int32"),
        }


class FirstStage:
    """The backbone, and a score and a correction for each anchor."""

    def __init__(self, args):
        x = fluid.data("image", [None, 3, args.size, args.size])
        self.info = fluid.data("info", [None, 3])
        for stride in (2, 2, 1):
            x = layers.conv2d(x, args.width, 3, stride, 1, act="relu")
        self.features = x
        x = layers.conv2d(x, args.width, 3, padding=1, act="relu")
        small = fluid.initializer.Normal(0, 0.01)
        self.scores, self.deltas = (layers.conv2d(x, n, 1, param_attr=small) for n in (2, 8))
        self.anchors, self.variances = layers.anchor_generator(
            x, [12.0, 18.0], [1.0], [1.0] * 4, [float(STRIDE)] * 2
        )
        self.proposals, _ = layers.generate_proposals(
            layers.sigmoid(self.scores),
            self.deltas,
            self.info,
            self.anchors,
            self.variances,
            pre_nms_top_n=200,
            post_nms_top_n=args.regions,
            nms_thresh=0.7,
        )

    def loss(self, boxes, crowds):
        def by_anchor(x, width):
            return layers.reshape(layers.transpose(x, [0, 2, 3, 1]), [0, -1, width])

        scores, deltas, labels, targets, weights = layers.rpn_target_assign(
            by_anchor(self.deltas, 4),
            by_anchor(self.scores, 1),
            layers.reshape(self.anchors, [-1, 4]),
            layers.reshape(self.variances, [-1, 4]),
            boxes,
            crowds,
            self.info,
            rpn_batch_size_per_im=256,
            use_random=False,
        )
        labels = layers.cast(labels, "float32")
        labels.stop_gradient = True
        missed = layers.sigmoid_cross_entropy_with_logits(scores, labels)
        moved = layers.smooth_l1(deltas, targets, weights, weights, sigma=3.0)
        return layers.mean(missed) + layers.mean(moved)


def box_head(features, regions, args):
    x = layers.roi_align(features, regions, 3, 3, 1 / STRIDE, sampling_ratio=2)
    x = layers.fc(x, 4 * args.width, act="relu", name="box")
    return layers.fc(x, CLASSES, name="class"), layers.fc(x, 4 * CLASSES, name="delta")


def training_loss(args):
    first = FirstStage(args)
    boxes = fluid.data("boxes", [None, 4], lod_level=1)
    labels, crowds = (fluid.data(n, [None, 1], "int32", lod_level=1) for n in ("labels", "crowds"))
    regions, classes, targets, inside, outside = layers.generate_proposal_labels(
        first.proposals,
        labels,
        crowds,
        boxes,
        first.info,
        batch_size_per_im=args.regions,
        fg_thresh=0.5,
        bbox_reg_weights=BOX_VARIANCE,
        class_nums=CLASSES,
        use_random=False,
    )
    logits, deltas = box_head(first.features, regions, args)
    missed = layers.softmax_with_cross_entropy(logits, layers.cast(classes, "int64"))
    moved = layers.smooth_l1(deltas, targets, inside, outside, sigma=1.0)
    return first.loss(boxes, crowds) + layers.mean(missed) + layers.mean(moved)


def detections(args):
    first = FirstStage(args)
    logits, deltas = box_head(first.features, first.proposals, args)
    boxes = layers.box_coder(
        first.proposals,
        BOX_VARIANCE,
        layers.reshape(deltas, [-1, CLASSES, 4]),
        "decode_center_size",
        box_normalized=False,
        axis=1,
    )
    boxes = layers.box_clip(boxes, first.info)
    return layers.multiclass_nms(boxes, layers.softmax(logits), 0.3, -1, 5, normalized=False)


def main():
    args = parse_arguments()
    test = fluid.Program()
    # Fresh names for each program make the two share their weights.
    with fluid.program_guard(test), fluid.unique_name.guard():
        found = detections(args)
    with fluid.unique_name.guard():
        loss = training_loss(args)
        clip = fluid.clip.GradientClipByGlobalNorm(5.0)
        fluid.optimizer.Momentum(args.learning_rate, 0.9, grad_clip=clip).minimize(loss)

    executor = training.started_executor()
    training.train(executor, loss, scenes(args.steps, args, seed=0), args)

    (scene,) = scenes(1, args, seed=1)
    feed = {name: scene[name] for name in ("image", "info")}
    (rows,) = training.predict(executor, test, feed, [found], args)
    print("the first image has", training.split(scene["boxes"])[0].astype(int).tolist())
    for row in training.split(rows)[0]:
        if len(row) == 6:  # with no detection at all, the one row is -1
            print(f"class {row[0]:.0f} at {row[2:].round().astype(int).tolist()}: {row[1]:.2f}")


if __name__ == "__main__":
    main()
