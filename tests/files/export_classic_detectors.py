"""Run by Paddle 1.8.5: `python export_classic_detectors.py [--run] FOLDER`.

Saves small detectors that are wired like those of PaddleDetection 0.x and PaddleX 1.x. Each gets a
folder with `results.npz`: at two sizes, its feeds, its results and their LoDs. With `--run`,
it runs the models that are there instead.
"""

import os
import sys

import numpy as np
from paddle import fluid
from paddle.fluid import layers as L

CLASSES = 4
executor = fluid.Executor(fluid.CPUPlace())


def backbone(x):
    """Feature maps at strides 4, 8 and 16."""
    maps = []
    for _ in range(4):
        x = L.batch_norm(L.conv2d(x, 8, 3, 2, 1, bias_attr=False), act="relu", is_test=True)
        maps.append(x)
    return maps[1:]


def pyramid(image):
    *finer, top = backbone(image)
    maps = [L.conv2d(top, 8, 1)]
    for x in finer[::-1]:
        maps.insert(0, L.conv2d(x, 8, 1) + L.resize_nearest(maps[0], scale=2.0))
    return maps


def anchors_of(x, stride, sizes):
    return L.anchor_generator(x, sizes, [0.5, 1.0, 2.0], [1.0] * 4, [stride, stride])


def propose(x, info, stride, sizes):
    count = 3 * len(sizes)
    scores, deltas = L.sigmoid(L.conv2d(x, count, 1)), L.conv2d(x, 4 * count, 1) * 0.2
    return L.generate_proposals(
        scores, deltas, info, *anchors_of(x, stride, sizes), 60, 15, 0.7, 0.0
    )


def pyramid_proposals(maps, info):
    levels = [propose(x, info, 4 << i, [8 << i]) for i, x in enumerate(maps)]
    return L.collect_fpn_proposals([x for x, _ in levels], [y for _, y in levels], 2, 4, 40)


def pyramid_features(maps, rois):
    # No region is large enough for level 5, so that one is empty.
    parts, restore = L.distribute_fpn_proposals(rois, 2, 5, 3, 24)
    pooled = [L.roi_align(maps[min(i, 2)], x, 3, 3, 1 / (4 << i), 2) for i, x in enumerate(parts)]
    return L.lod_reset(L.gather(L.concat(pooled), restore), rois)


def box_head(features, boxes):
    hidden = L.fc(features, 16, act="relu")
    return L.softmax(L.fc(hidden, CLASSES)), L.reshape(L.fc(hidden, 4 * boxes), [-1, boxes, 4])


def decode(rois, deltas):
    return L.box_coder(rois, [0.1, 0.1, 0.2, 0.2], deltas, "decode_center_size", False, axis=1)


def detections(rois, scores, deltas, info, shape):
    rois = rois / L.sequence_expand(L.slice(info, [1], [2], [3]), rois)
    boxes = decode(rois, deltas)
    if deltas.shape[1] == 1:
        boxes = L.expand(boxes, [1, CLASSES, 1])
    return L.multiclass_nms(L.box_clip(boxes, shape), scores, 0.05, -1, 20, 0.5, False)


def faster_rcnn(image, info, shape):
    x = backbone(image)[1]
    rois, _ = propose(x, info, 8, [16, 32])
    pooled = L.roi_align(x, rois, 4, 4, 1 / 8, 0) + L.roi_pool(x, rois, 4, 4, 1 / 8)
    hidden = L.batch_norm(L.conv2d(pooled, 8, 3, 2, 1), act="relu", is_test=True)
    features = L.pool2d(hidden, pool_type="avg", global_pooling=True)
    return [detections(rois, *box_head(features, CLASSES), info, shape), rois]


def faster_rcnn_fpn(image, info, shape):
    maps = pyramid(image)
    rois = pyramid_proposals(maps, info)
    return [detections(rois, *box_head(pyramid_features(maps, rois), CLASSES), info, shape), rois]


def cascade_rcnn(image, info, shape):
    maps = pyramid(image)
    stages, features = [pyramid_proposals(maps, info)], []
    for _ in range(3):
        features.append(pyramid_features(maps, stages[-1]))
        deltas = L.slice(box_head(features[-1], 2)[1], [1], [1], [2])
        stages.append(L.reshape(decode(stages[-1], deltas), [-1, 4]))
    scores = L.sum([box_head(x, 2)[0] for x in features]) / 3.0
    return [detections(stages[2], scores, deltas, info, shape)]


def retinanet(image, info, shape):
    def head(x, depth):
        return L.reshape(L.transpose(L.conv2d(x, 3 * depth, 3, 1, 1), [0, 2, 3, 1]), [0, -1, depth])

    maps = pyramid(image)
    deltas, scores = [head(x, 4) * 0.1 for x in maps], [L.sigmoid(head(x, CLASSES)) for x in maps]
    anchors = [L.reshape(anchors_of(x, 4 << i, [8 << i])[0], [-1, 4]) for i, x in enumerate(maps)]
    return [L.retinanet_detection_output(deltas, scores, anchors, info, 0.3, 20, 25)]


def ssd(image, info, shape):
    heads = L.multi_box_head(backbone(image), image, 64, CLASSES, [[2.0]] * 3, 20, 90)
    return [L.detection_output(*heads, nms_top_k=20, keep_top_k=25, score_threshold=0.3)]


def feeds(batch, height, width):
    random = np.random.RandomState(batch)
    sizes = [[height - 5 * i, width - 3 * i, 1.5 - 0.4 * i] for i in range(batch)]
    info = np.array(sizes, "float32")
    image = random.randn(batch, 3, height, width).astype("float32")
    return {"image": image, "im_info": info, "im_shape": info / info[:, 2:]}


def export(build, folder):
    main, start = fluid.Program(), fluid.Program()
    with fluid.program_guard(main, start):
        image = fluid.data("image", [None, 3, None, None])
        outputs = build(image, *(fluid.data(name, [None, 3]) for name in ("im_info", "im_shape")))
    executor.run(start)
    random = np.random.RandomState(0)
    for weight in main.all_parameters():
        if len(weight.shape) > 1:
            spread = (
                weight.shape[0] if len(weight.shape) == 2 else np.prod(weight.shape[1:])
            ) ** -0.5
            values = random.normal(0, 1.4 * spread, weight.shape).astype("float32")
            fluid.global_scope().find_var(weight.name).get_tensor().set(values, fluid.CPUPlace())
    names = ["image", "im_info", "im_shape"][: {ssd: 1, retinanet: 2}.get(build, 3)]
    fluid.io.save_inference_model(folder, names, outputs, executor, main, None, "__params__")


def run(folder):
    program, names, fetches = fluid.io.load_inference_model(folder, executor, None, "__params__")
    results = {}
    for i, size in enumerate([(1, 48, 64), (3, 64, 32)]):
        feed = {name: x for name, x in feeds(*size).items() if name in names}
        results.update((f"x{i}_{name}", x) for name, x in feed.items())
        for j, y in enumerate(executor.run(program, feed, fetches, return_numpy=False)):
            results[f"y{i}_{j}"], results[f"lod{i}_{j}"] = np.array(y), y.lod()
    np.savez(os.path.join(folder, "results.npz"), **results)


if __name__ == "__main__":
    for model in (faster_rcnn, faster_rcnn_fpn, cascade_rcnn, retinanet, ssd):
        path = os.path.join(sys.argv[-1], model.__name__)
        if len(sys.argv) == 2:
            export(model, path)
        run(path)
