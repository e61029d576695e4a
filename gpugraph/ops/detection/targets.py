"""Chooses what a two-stage detector or RetinaNet learns from. Paddle too does this on the host."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT32
from gpugraph.core.lod import lod_of
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, OutOfRangeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.detection.overlaps import Floats, encode_boxes, with_room
from gpugraph.ops.sequence.lod import by_image, joined, offsets
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec

Integers = NDArray[Any]

_TIE = 1e-5
#: Outlines are traced on a grid this much finer than the mask, as for COCO's annotations.
_FINE = 5


def _table(a: Floats, b: Floats) -> Floats:
    """Intersection over union of every pair of boxes in pixels. Those that touch overlap."""
    a, b = with_room(a), with_room(b)
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2]) + 1
    shared = np.maximum(sides[..., 0], 0) * np.maximum(sides[..., 1], 0)
    first, second = ((x[:, 2:] - x[:, :2] + 1).prod(1) for x in (a, b))
    ratios: Floats = shared / np.where(shared > 0, first[:, None] + second - shared, 1)
    return ratios


def _some(like: Tensor, items: Integers, most: int, randomly: bool) -> Integers:
    if randomly and len(items) > most:
        draws = P.uniform(like._place, items.shape, None)._host()
        return items[np.sort(np.argsort(draws)[:most])]
    return items[:most]


def _images(image_info: Tensor, **tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Each image's info, and its rows of each tensor. Integers come flat; all have equal rows."""
    batch = image_info._shape[0]
    checks.shape("ImInfo", image_info, (batch, 3), "for each image's height, width and scale")
    parts = []
    for name, x in tensors.items():
        if name.endswith(("Boxes", "Rois")):
            checks.same_dtype(name, x, "ImInfo", image_info)
            checks.shape(name, x, (*x._shape[:1], 4), "for four corners per box")
            parts.append(by_image(name, x, batch))
        else:
            checks.indices(name, x)
            parts.append([part.ravel() for part in by_image(name, x, batch)])
    if len({tuple(map(len, part)) for part in parts}) > 1:
        raise ShapeError(f"{' and '.join(tensors)} differ in how many rows each image has")
    return zip(image_info._host(), *parts, strict=True)


def _anchor_targets(
    anchors: Tensor,
    images: Iterator[tuple[Any, ...]],
    margin: float,
    thresholds: tuple[float, float],
    quota: tuple[int, int] | None,
    randomly: bool,
) -> tuple[Tensor, ...]:
    """`quota` is the most positive anchors of an image, and the most in all."""
    checks.floats("Anchor", anchors)
    checks.shape("Anchor", anchors, (*anchors._shape[:1], 4), "for four corners per anchor")
    every, found = anchors._host(), []
    for image, (info, boxes, crowd, *classes) in enumerate(images):
        fits = (every[:, :2] >= -margin) & (every[:, 2:] < info[[1, 0]] + margin)
        inside = np.flatnonzero(fits.all(1) | (margin < 0))
        boxes = boxes[crowd == 0] * info[2]
        table = _table(every[inside], boxes)
        closest = table.max(1, initial=0)
        favourite = (abs(table - table.max(0, initial=0)) < _TIE).any(1)
        chosen = np.flatnonzero(favourite | (closest >= np.float32(thresholds[0])))
        negative = np.flatnonzero(closest < np.float32(thresholds[1]))
        if quota:
            chosen = _some(anchors, chosen, quota[0], randomly)
            negative = _some(anchors, negative, max(quota[1] - len(chosen), 0), randomly)
        # An anchor that is both becomes negative, and leaves a row without weight behind.
        positive = np.setdiff1d(chosen, negative)
        placed = np.concatenate([chosen[:1].repeat(len(chosen) - len(positive)), positive])
        weighted = np.arange(len(placed)) >= len(placed) - len(positive)
        truth = table[placed].argmax(1) if len(placed) else placed
        labels = classes[0][crowd == 0][truth[weighted]] if classes else np.ones(len(positive))
        found.append(
            (
                inside[placed] + image * len(every),
                inside[np.concatenate([positive, negative])] + image * len(every),
                encode_boxes(every[inside[placed]], boxes[truth]),
                np.concatenate([labels, np.zeros(len(negative))])[:, None],
                weighted[:, None].repeat(4, 1),
            )
        )
    dtypes = np.int32, np.int32, None, np.int32, None
    columns = zip(zip(*found, strict=True), dtypes, strict=True)
    return tuple(joined(anchors, parts, dtype) for parts, dtype in columns)


_ANCHOR_TARGETS = "LocationIndex ScoreIndex TargetBBox TargetLabel BBoxInsideWeight"


def _anchor_results(anchors: Tensor, *_: Any, **__: Any) -> list[Spec]:
    index, boxes = spec(INT32, None), spec(anchors._dtype, None, 4)
    return [index, index, boxes, spec(INT32, None, 1), boxes]


@operator(
    "rpn_target_assign",
    "Anchor GtBoxes IsCrowd ImInfo",
    _ANCHOR_TARGETS,
    on_host=True,
    result=_anchor_results,
    saved_for=1,
)
def rpn_target_assign(
    anchors: Tensor,
    boxes: Tensor,
    crowd: Tensor,
    image_info: Tensor,
    *,
    rpn_straddle_thresh: float,
    rpn_batch_size_per_im: int = 256,
    rpn_positive_overlap: float = 0.7,
    rpn_negative_overlap: float = 0.3,
    rpn_fg_fraction: float = 0.25,
    use_random: bool = True,
) -> tuple[Tensor, ...]:
    images, most = _images(image_info, GtBoxes=boxes, IsCrowd=crowd), rpn_batch_size_per_im
    share = int(np.float32(rpn_fg_fraction) * np.float32(most))
    quota = (share, most) if rpn_fg_fraction > 0 and most > 0 else None
    thresholds = rpn_positive_overlap, rpn_negative_overlap
    return _anchor_targets(anchors, images, rpn_straddle_thresh, thresholds, quota, use_random)


@operator(
    "retinanet_target_assign",
    "Anchor GtBoxes GtLabels IsCrowd ImInfo",
    f"{_ANCHOR_TARGETS} ForegroundNumber",
    on_host=True,
    result=lambda *xs, **_: [*_anchor_results(*xs), spec(INT32, *xs[-1]._shape[:1], 1)],
    saved_for=1,
)
def retinanet_target_assign(
    anchors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    crowd: Tensor,
    image_info: Tensor,
    *,
    positive_overlap: float = 0.5,
    negative_overlap: float = 0.4,
) -> tuple[Tensor, ...]:
    """Takes every anchor that qualifies. The last result is each image's positive ones, plus 1."""
    images = _images(image_info, GtBoxes=boxes, IsCrowd=crowd, GtLabels=labels)
    found = _anchor_targets(anchors, images, -1, (positive_overlap, negative_overlap), None, False)
    counts = np.diff(lod_of(found[0])[0]).reshape(-1, 1, 1) + 1
    return *found, joined(anchors, list(counts), np.int32)


def _check_classes(name: str, labels: Integers, classes: int) -> None:
    if len(wrong := labels[(labels < 0) | (labels >= classes)]):
        raise OutOfRangeError(f"{name} holds {wrong[0]}, expected 0 to {classes - 1}")


def _box_labels(rois: Tensor, *_: Any, class_nums: int, **__: Any) -> list[Spec]:
    targets = spec(rois._dtype, None, 4 * class_nums)
    return [spec(rois._dtype, None, 4), spec(INT32, None, 1), targets, targets, targets]


@operator(
    "generate_proposal_labels",
    "RpnRois GtClasses IsCrowd GtBoxes ImInfo",
    "Rois LabelsInt32 BboxTargets BboxInsideWeights BboxOutsideWeights",
    on_host=True,
    result=_box_labels,
    saved_for=1,
)
def generate_proposal_labels(
    rois: Tensor,
    classes: Tensor,
    crowd: Tensor,
    boxes: Tensor,
    image_info: Tensor,
    *,
    batch_size_per_im: int,
    fg_fraction: float,
    fg_thresh: float,
    bg_thresh_hi: float,
    bg_thresh_lo: float,
    bbox_reg_weights: Sequence[float],
    class_nums: int,
    use_random: bool = True,
    is_cascade_rcnn: bool = False,
    is_cls_agnostic: bool = False,
) -> tuple[Tensor, ...]:
    """Samples among the true boxes and the proposals, with their classes and box targets."""
    if len(bbox_reg_weights) != 4:
        raise ArgumentError(f"bbox_reg_weights is {list(bbox_reg_weights)}, expected four numbers")
    checks.sizes("[batch_size_per_im, class_nums]", [batch_size_per_im, class_nums], 1)
    truths, found = _images(image_info, GtBoxes=boxes, IsCrowd=crowd, GtClasses=classes), []
    for (info, own), (_, true, crowded, kinds) in zip(
        _images(image_info, RpnRois=rois), truths, strict=True
    ):
        # The proposals of a later stage start with the true boxes already.
        first, rest = (own[: len(true)], own[len(true) :]) if is_cascade_rcnn else (true, own)
        pool = np.concatenate([first, rest / info[2]])
        table = _table(pool, true)
        closest = table.max(1, initial=0)
        closest[np.flatnonzero(crowded[: len(pool)])] = -1
        usable = (pool[:, 2:] - pool[:, :2] + 1 > 0).all(1) | (not is_cascade_rcnn)
        near = (closest >= np.float32(fg_thresh)) & (len(true) > 0)
        far = (closest >= np.float32(bg_thresh_lo)) & (closest < np.float32(bg_thresh_hi))
        positive, negative = np.flatnonzero(usable & near), np.flatnonzero(usable & far & ~near)
        if not is_cascade_rcnn:
            most = int(np.float32(batch_size_per_im) * np.float32(fg_fraction))
            positive = _some(rois, positive, most, use_random)
            negative = _some(rois, negative, max(batch_size_per_im - len(positive), 0), use_random)
        ties = closest[positive, None] - table[positive] < _TIE
        truth, chosen = ties.argmax(1) if len(positive) else positive, [*positive, *negative]
        labels = np.concatenate([kinds[truth], np.zeros(len(negative), np.int32)])
        learned = np.flatnonzero(labels > 0)
        slots = np.ones_like(learned) if is_cls_agnostic else labels[learned]
        _check_classes("GtClasses", slots, class_nums)
        targets, weights = np.zeros((2, len(chosen), class_nums, 4), pool.dtype)
        deltas = encode_boxes(pool[positive], true[truth]) / np.array(bbox_reg_weights, pool.dtype)
        targets[learned, slots], weights[learned, slots] = deltas[learned], 1
        flat = [x.reshape(len(chosen), 4 * class_nums) for x in (targets, weights, weights)]
        found.append((pool[chosen] * info[2], labels[:, None], *flat))
    columns = enumerate(zip(*found, strict=True))
    return tuple(joined(rois, parts, np.int32 if i == 1 else None) for i, parts in columns)


def _filled(polygon: Floats, size: int) -> NDArray[Any]:
    """The pixels inside a polygon: those with an odd number of crossings above them."""
    points, traced = np.trunc(_FINE * polygon.astype(float) + 0.5), []
    for start, end in zip(points, np.roll(points, -1, 0), strict=True):
        lengths = abs(end - start)
        major = int(lengths[1] > lengths[0])
        backward = start[major] > end[major]
        start, end = (end, start) if backward else (start, end)
        steps = np.arange(lengths[major] + 1)[:, None]
        line = start + steps * ((end - start) / max(lengths[major], 1))
        line[:, 1 - major] = np.trunc(line[:, 1 - major] + 0.5)
        traced.append(line[::-1] if backward else line)
    outline = np.concatenate(traced)
    at = np.flatnonzero(np.diff(outline[:, 0]))
    xs, ys = ((np.minimum(outline[at], outline[at + 1]) + 0.5) / _FINE - 0.5).T
    crossing = (xs == np.floor(xs)) & (xs >= 0) & (xs < size)
    flips = (xs * size + np.ceil(ys.clip(0, size)))[crossing].astype(np.int64)
    odd = np.bincount(flips, minlength=size * size + 1)[: size * size].cumsum() % 2 == 1
    inside: NDArray[Any] = odd.reshape(size, size).T
    return inside


def _mask_labels(image_info: Tensor, *_: Any, num_classes: int, resolution: int) -> list[Spec]:
    masks = spec(INT32, None, num_classes * resolution**2)
    return [spec(image_info._dtype, None, 4), spec(INT32, None, 1), masks]


@operator(
    "generate_mask_labels",
    "ImInfo GtClasses IsCrowd GtSegms Rois LabelsInt32",
    "MaskRois RoiHasMaskInt32 MaskInt32",
    on_host=True,
    result=_mask_labels,
    saved_for=1,
)
def generate_mask_labels(
    image_info: Tensor,
    classes: Tensor,
    crowd: Tensor,
    outlines: Tensor,
    rois: Tensor,
    labels: Tensor,
    *,
    num_classes: int,
    resolution: int,
) -> tuple[Tensor, ...]:
    """The regions of objects, their positions, and their masks; -1 for every other class."""
    checks.sizes("[num_classes, resolution]", [num_classes, resolution], 1)
    checks.shape("GtSegms", outlines, (*outlines._shape[:1], 2), "for the points of polygons")
    levels = lod_of(outlines)
    if len(levels) != 3 or levels[0] != offsets("GtClasses", classes, image_info._shape[0]):
        raise ArgumentError("GtSegms needs a LoD of three levels: images, objects and polygons")
    polygons = by_image("GtSegms", outlines)
    objects = [polygons[a:b] for a, b in pairwise(levels[1])]
    truths, found = _images(image_info, GtClasses=classes, IsCrowd=crowd), []
    for start, (_, kinds, crowded), (info, own, marks) in zip(
        levels[0], truths, _images(image_info, Rois=rois, LabelsInt32=labels), strict=False
    ):
        _check_classes("LabelsInt32", marks, num_classes)
        shapes = [objects[start + i] for i in np.flatnonzero((kinds > 0) & (crowded == 0))]
        chosen = np.flatnonzero(marks > 0) if shapes else np.empty(0, np.int64)
        masks = np.full((max(len(chosen), 1), num_classes, resolution, resolution), -1)
        if len(chosen):
            bounds = np.array([[*p.min(0), *p.max(0)] for p in map(np.concatenate, shapes)])
            boxes = own[chosen] / info[2]
            for i, nearest in enumerate(_table(boxes, bounds).argmax(1)):
                low, sizes = boxes[i, :2], np.maximum(boxes[i, 2:] - boxes[i, :2], 1)
                parts = [
                    _filled((p - low) * resolution / sizes, resolution) for p in shapes[nearest]
                ]
                masks[i, marks[chosen[i]]] = np.any(parts, 0)
        else:  # one region stands in, with nothing to learn
            chosen = np.flatnonzero(marks == 0)[:1]
        masks = masks.reshape(len(masks), -1)[: len(chosen)]
        found.append((own[chosen], chosen[:, None], masks))
    columns = enumerate(zip(*found, strict=True))
    return tuple(joined(rois, parts, np.int32 if i else None) for i, parts in columns)
