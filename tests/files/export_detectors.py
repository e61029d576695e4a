"""Run by Paddle 2 or 3: `python export_detectors.py FOLDER`.

Saves small two-stage detectors that pass counts of regions around, as PaddleDetection 2 does. Each
gets a folder with `results.npz`: its feeds and results at two sizes.
"""

import os
import sys

import numpy as np
import paddle
from paddle import nn
from paddle.vision import ops

CLASSES = 3


def append(type, inputs, outputs, **attrs):
    """An operator that has no function. `outputs` gives the type of each slot."""
    helper = paddle.base.layer_helper.LayerHelper(type)
    made = {slot: helper.create_variable_for_type_inference(kind) for slot, kind in outputs.items()}
    helper.append_op(type=type, inputs=inputs, outputs=made, attrs=attrs)
    return list(made.values())


def suppress(boxes, scores, counts):
    attrs = {"score_threshold": 0.05, "nms_top_k": -1, "keep_top_k": 12, "nms_threshold": 0.5}
    attrs |= {"normalized": False, "nms_eta": 1.0, "background_label": CLASSES - 1}
    if paddle.framework.in_pir_mode():
        return paddle._C_ops.multiclass_nms3(boxes, scores, counts, *attrs.values())
    inputs = {"BBoxes": boxes, "Scores": scores, "RoisNum": counts}
    outputs = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    return append("multiclass_nms3", inputs, outputs, **attrs)


def collect(rois, scores, counts, most):
    if paddle.framework.in_pir_mode():
        return paddle._C_ops.collect_fpn_proposals(rois, scores, counts, most)
    inputs = {"MultiLevelRois": rois, "MultiLevelScores": scores, "MultiLevelRoIsNum": counts}
    outputs = {"FpnRois": "float32", "RoisNum": "int32"}
    return append("collect_fpn_proposals", inputs, outputs, post_nms_topN=most)


def pool_by_position(x, rois, counts):
    if paddle.framework.in_pir_mode():
        return ops.psroi_pool(x, rois, counts, 2, 0.25)
    # Paddle 2's function forgets the counts.
    sizes = {"output_channels": 2, "pooled_height": 2, "pooled_width": 2, "spatial_scale": 0.25}
    inputs = {"X": x, "ROIs": rois, "RoisNum": counts}
    return append("psroi_pool", inputs, {"Out": "float32"}, **sizes)[0]


def propose(x, sizes, stride, **options):
    ys, xs = paddle.meshgrid(*(paddle.arange(paddle.shape(x)[i]) for i in (2, 3)))
    centres = paddle.stack([xs, ys, xs, ys], -1).astype("float32").reshape([-1, 1, 4]) * stride
    reach = paddle.assign(np.float32([[-1, -2, 1, 2], [-2, -1, 2, 1]]) * stride)
    anchors = (centres + reach).reshape([-1, 4])
    scores, deltas = nn.functional.sigmoid(nn.Conv2D(8, 2, 1)(x)), nn.Conv2D(8, 8, 1)(x) * 0.3
    return ops.generate_proposals(
        scores, deltas, sizes, anchors, paddle.ones_like(anchors), 40, 10, 0.7,
        return_rois_num=True, **options,
    )  # fmt: skip


def backbone(x):
    maps = []
    for depth in (3, 8, 8):
        norm = nn.BatchNorm2D(8)
        norm.eval()
        x = nn.functional.relu(norm(nn.Conv2D(depth, 8, 3, 2, 1)(x)))
        maps.append(x)
    return maps[1:]


def faster_rcnn_fpn(image, sizes):
    maps = backbone(image)
    levels = [propose(x, sizes, 4 << i) for i, x in enumerate(maps)]
    rois, counts = collect(*map(list, zip(*levels, strict=True)), 45)
    parts, restore, each = ops.distribute_fpn_proposals(rois, 2, 4, 3, 18, rois_num=counts)
    pooled = [
        ops.roi_align(
            maps[min(i, 1)], part, each[i].reshape([-1]), 3, 1 / (4 << i), 0, aligned=True
        )
        for i, part in enumerate(parts)
    ]
    hidden = paddle.gather(paddle.concat(pooled), restore).flatten(1)
    scores = nn.functional.softmax(nn.Linear(72, CLASSES)(hidden))
    deltas = nn.Linear(72, 4 * CLASSES)(hidden).reshape([-1, CLASSES, 4])
    boxes = ops.box_coder(rois, [0.1, 0.1, 0.2, 0.2], deltas, "decode_center_size", False, 1)
    return [*suppress(boxes, scores, counts), rois, counts, *each]


def faster_rcnn(image, sizes):
    x = backbone(image)[0]
    rois, scores, counts = propose(x, sizes, 4, min_size=3.0, pixel_offset=True)
    counts = counts.reshape([-1])  # Paddle 2 leaves its shape unknown
    parts, restore, _ = ops.distribute_fpn_proposals(rois, 2, 3, 3, 11, True, counts)
    return [
        ops.roi_align(x, rois, counts, (2, 3), 0.25, 2, aligned=False),
        ops.roi_pool(x, rois, counts, 2, 0.25),
        pool_by_position(x, rois, counts),
        ops.nms(rois, 0.3),
        ops.nms(rois, 0.4, scores.flatten()),
        *propose(x, sizes, 4, min_size=500.0),
        *(scores, counts, restore, parts[0]),
    ]


def export(build, folder):
    paddle.seed(0)
    main, start = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, start):
        image = paddle.static.data("image", [None, 3, None, None])
        sizes = paddle.static.data("im_shape", [None, 2])
        outputs = build(image, sizes)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(start)
    path, results = os.path.join(folder, "model"), {}
    paddle.static.save_inference_model(path, [image, sizes], outputs, executor, program=main)
    for i, (batch, height, width) in enumerate([(1, 32, 48), (3, 40, 24)]):
        feed = {
            "image": np.random.RandomState(i).randn(batch, 3, height, width).astype("float32"),
            "im_shape": np.float32([[height - 3 * n, width - n] for n in range(batch)]),
        }
        results.update((f"x{i}_{name}", x) for name, x in feed.items())
        fetched = executor.run(main, feed, outputs, return_numpy=False)
        results.update((f"y{i}_{j}", np.array(y)) for j, y in enumerate(fetched))
    np.savez(os.path.join(folder, "results.npz"), **results)


if __name__ == "__main__":
    paddle.enable_static()
    for model in (faster_rcnn, faster_rcnn_fpn):
        export(model, os.path.join(sys.argv[1], model.__name__))
