"""Chooses what a two-stage detector or RetinaNet learns from. Paddle too does this on the host."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT32
from gpugraph.core.lod import from_lengths, lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, OutOfRangeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.detection.overlaps import (
    Floats,
    best,
    encode_boxes,
    matching_table,
    planes_of,
)
from gpugraph.ops.facts import fixed_levels
from gpugraph.ops.host import host_view
from gpugraph.ops.sequence.lod import by_image, joined, offsets, rows_at
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec

Integers = NDArray[Any]

_TIE = 1e-5
#: Outlines are traced on a grid this much finer than the mask, as for COCO's annotations.
_FINE = 5


def _some(like: Tensor, items: Integers, most: int, randomly: bool) -> Integers:
    if randomly and len(items) > most:
        draws = P.uniform(like._place, items.shape, None)._host()
        items = items[np.sort(best(-draws, most))]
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
    every, found = host_view(anchors), []
    planes = planes_of(every)
    left, top, right, bottom, _ = planes
    for image, (info, boxes, crowd, *classes) in enumerate(images):
        fits = (left >= -margin) & (top >= -margin)
        fits &= (right < info[1] + margin) & (bottom < info[0] + margin)
        inside = np.flatnonzero(fits | (margin < 0))
        boxes = boxes[crowd == 0] * info[2]
        table = matching_table(planes_of(boxes).astype(planes.dtype), planes.take(inside, 1))
        closest = table.max(0, initial=0)
        favourite = (table.max(1, initial=0, keepdims=True) - table < _TIE).any(0)
        chosen = np.flatnonzero(favourite | (closest >= np.float32(thresholds[0])))
        negative = np.flatnonzero(closest < np.float32(thresholds[1]))
        if quota:
            chosen = _some(anchors, chosen, quota[0], randomly)
            negative = _some(anchors, negative, max(quota[1] - len(chosen), 0), randomly)
        # An anchor that is both becomes negative, and leaves a row without weight behind.
        positive = np.setdiff1d(chosen, negative, assume_unique=True)
        placed = np.concatenate([chosen[:1].repeat(len(chosen) - len(positive)), positive])
        weighted = np.arange(len(placed)) >= len(placed) - len(positive)
        truth = table[:, placed].argmax(0) if len(placed) else placed
        labels = classes[0][crowd == 0][truth[weighted]] if classes else np.ones(len(positive))
        found.append(
            (
                inside[placed] + image * len(every),
                inside[np.concatenate([positive, negative])] + image * len(every),
                np.concatenate([labels, np.zeros(len(negative))])[:, None],
                encode_boxes(every[inside[placed]], boxes[truth]),
                weighted[:, None].repeat(4, 1),
            )
        )
    dtypes = np.int32, np.int32, np.int32, None, None
    columns = zip(zip(*found, strict=True), dtypes, strict=True)
    return tuple(joined(anchors, parts, dtype) for parts, dtype in columns)


_ANCHOR_TARGETS = "LocationIndex ScoreIndex TargetLabel TargetBBox BBoxInsideWeight"


def _anchor_results(anchors: Tensor, *_: Any, **__: Any) -> list[Spec]:
    index, boxes = spec(INT32, None), spec(anchors._dtype, None, 4)
    return [index, index, spec(INT32, None, 1), boxes, boxes]


@operator(
    "rpn_target_assign",
    "Anchor GtBoxes IsCrowd ImInfo",
    _ANCHOR_TARGETS,
    on_host=True,
    gradient_slots="",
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
    gradient_slots="",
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
    shares_lod="",
    gradient_slots="",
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
        planes = planes_of(pool)
        table = matching_table(planes_of(true), planes)
        closest = table.max(0, initial=0)
        closest[np.flatnonzero(crowded[: len(pool)])] = -1
        usable = (planes[2:4] - planes[:2] + 1 > 0).all(0) | (not is_cascade_rcnn)
        near = (closest >= np.float32(fg_thresh)) & (len(true) > 0)
        far = (closest >= np.float32(bg_thresh_lo)) & (closest < np.float32(bg_thresh_hi))
        positive, negative = np.flatnonzero(usable & near), np.flatnonzero(usable & far & ~near)
        if not is_cascade_rcnn:
            most = int(np.float32(batch_size_per_im) * np.float32(fg_fraction))
            positive = _some(rois, positive, most, use_random)
            negative = _some(rois, negative, max(batch_size_per_im - len(positive), 0), use_random)
        ties = closest[positive] - table[:, positive] < _TIE
        truth = ties.argmax(0) if len(positive) else positive
        chosen = np.concatenate([positive, negative])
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


def _filled(points: Floats, lengths: Integers, size: int) -> NDArray[Any]:
    """The pixels inside each polygon: those with an odd number of crossings above them.

    The polygons have these numbers of points, and their outlines are traced all at once.
    """
    starts = np.trunc(_FINE * points.astype(float) + 0.5)
    following, ends = np.arange(1, len(points) + 1), np.cumsum(lengths)
    following[ends[lengths > 0] - 1] = (ends - lengths)[lengths > 0]
    stops = starts[following]
    spans = abs(stops - starts)
    steep = spans[:, 1] > spans[:, 0]
    # An edge is traced along its longer side, upward, and rounded on the other.
    backward = np.where(steep, starts[:, 1] > stops[:, 1], starts[:, 0] > stops[:, 0])[:, None]
    starts, stops = np.where(backward, stops, starts), np.where(backward, starts, stops)
    counts = spans.max(1).astype(np.int64)
    slopes = (stops - starts) / np.maximum(counts, 1)[:, None]

    # An edge crosses a pixel's column where it steps to the right of that one's centre.
    middle, reach = _FINE // 2, np.sort([starts[:, 0], stops[:, 0]], 0)
    first, end = np.ceil((reach - middle) / _FINE).clip(0, size).astype(np.int64)
    edge = np.repeat(np.arange(len(points)), end - first)
    column = np.arange(len(edge)) - (np.cumsum(end - first) - end)[edge]
    (x, y), (dx, dy), steep = starts[edge].T, slopes[edge].T, steep[edge]
    fine = column * _FINE + middle

    def passed(step: Floats) -> NDArray[Any]:
        found: NDArray[Any] = (np.trunc(x + step * dx + 0.5) > fine) == (dx > 0)
        return found

    # The last step before the crossing. Rounding may put the estimate one off.
    step = np.floor((fine + 0.5 - x) / dx)
    step = np.where(steep, step + 1 - passed(step + 1) - passed(step), step)
    height = np.minimum(*(np.trunc(y + (step + i) * dy + 0.5) for i in (0, 1)))
    height = np.where(steep, y + step, height)
    row = np.ceil(((height + 0.5) / _FINE - 0.5).clip(0, size)).astype(np.int64)
    owner = np.repeat(np.arange(len(lengths)), lengths)[edge]
    flips = np.zeros((size + 1, len(lengths), size), np.uint8)
    np.add.at(flips, (row, owner, column), np.uint8(1))
    for i in range(1, size):
        flips[i] += flips[i - 1]
    inside: NDArray[Any] = (flips[:size] & 1).transpose(1, 0, 2)
    return inside


def _masks(boxes: Floats, shapes: list[list[Floats]], size: int) -> NDArray[Any]:
    """What each box shows of the object that it overlaps most. An object is some polygons."""
    bounds = np.array([[*p.min(0), *p.max(0)] for p in map(np.concatenate, shapes)], boxes.dtype)
    nearest = matching_table(planes_of(bounds), planes_of(boxes)).argmax(0)
    polygons = [p for i in nearest for p in shapes[i]]
    lengths, counts = np.array(list(map(len, polygons))), [len(shapes[i]) for i in nearest]
    own = boxes.repeat(counts, 0).repeat(lengths, 0)
    sizes = np.maximum(own[:, 2:] - own[:, :2], 1)
    parts = _filled((np.concatenate(polygons) - own[:, :2]) * size / sizes, lengths, size)
    firsts = np.cumsum(counts) - counts
    masks: NDArray[Any] = parts[firsts].reshape(len(boxes), size * size)
    for i in range(1, max(counts)):
        more = np.flatnonzero(np.greater(counts, i))
        masks[more] |= parts[firsts[more] + i].reshape(len(more), size * size)
    return masks


def _mask_labels(image_info: Tensor, *_: Any, num_classes: int, resolution: int) -> list[Spec]:
    masks = spec(INT32, None, num_classes * resolution**2)
    return [spec(image_info._dtype, None, 4), spec(INT32, None, 1), masks]


@operator(
    "generate_mask_labels",
    "ImInfo GtClasses IsCrowd GtSegms Rois LabelsInt32",
    "MaskRois RoiHasMaskInt32 MaskInt32",
    on_host=True,
    lod_level=fixed_levels(MaskRois=1, RoiHasMaskInt32=1, MaskInt32=1),
    gradient_slots="",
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
        if len(chosen):
            masks = _masks(own[chosen] / info[2], shapes, resolution)
        else:  # one region stands in, with nothing to learn
            chosen = np.flatnonzero(marks == 0)[:1]
            masks = np.full((len(chosen), resolution**2), -1)
        found.append((own[chosen], chosen[:, None], masks, marks[chosen, None]))
    regions, positions, masks, kinds = (np.concatenate(x) for x in zip(*found, strict=True))
    # Nearly all of the result is -1, so it is gathered where it is needed.
    table = np.concatenate([np.full((1, resolution**2), -1), masks]).astype(np.int32)
    index = (kinds == np.arange(num_classes)) * np.arange(1, len(table))[:, None]
    targets = rows_at(P.constant(rois._place, table), index)
    results = (
        P.constant(rois._place, regions),
        P.constant(rois._place, positions.astype(np.int32)),
        P.reshape(targets, (len(masks), num_classes * resolution**2)),
    )
    return tuple(with_lod(x, from_lengths(len(part[0]) for part in found)) for x in results)
