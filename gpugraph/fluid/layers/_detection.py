"""Functions that make, decode and thin out the boxes of detection networks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid._arguments import integer, integers, number
from gpugraph.ops.detection import box_ops, suppression
from gpugraph.ops.losses import detectors
from gpugraph.static.variable import Variable

__all__ = [
    "anchor_generator",
    "box_clip",
    "box_coder",
    "box_decoder_and_assign",
    "density_prior_box",
    "iou_similarity",
    "locality_aware_nms",
    "matrix_nms",
    "multiclass_nms",
    "polygon_box_transform",
    "prior_box",
    "retinanet_detection_output",
    "sigmoid_focal_loss",
    "yolo_box",
    "yolov3_loss",
]


T = TypeVar("T")


def stopped(results: T) -> T:
    """A tensor or several, marked as a static graph needs it: no gradient passes them."""
    for x in results if isinstance(results, tuple | list) else [results]:
        x.stop_gradient = True  # type: ignore[union-attr]
    return results


def detections(rows: Tensor, boxes: Tensor) -> Tensor:
    """A suppression's result. A program declares whole rows, though a run may give a lone -1."""
    if isinstance(rows, Variable) and boxes.shape[-1] > 0:
        rows._reshape((-1, 2 + boxes.shape[-1]))
    return stopped(rows)


def _numbers(values: Any) -> list[float]:
    return [number(value) for value in (values if isinstance(values, Iterable) else [values])]


def _steps(name: str, values: Any) -> list[float]:
    if values is None or len(steps := _numbers(values)) != 2:
        raise ArgumentError(f"{name} is {values!r}, expected a step in width and one in height")
    return steps


def yolo_box(
    x: Tensor,
    img_size: Tensor,
    anchors: Sequence[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool = True,
    name: str | None = None,
    scale_x_y: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The boxes and class scores of a YOLOv3 head; zeros where confidence is too low."""
    return box_ops.yolo_box(
        x,
        img_size,
        anchors=integers(anchors),
        class_num=integer(class_num),
        conf_thresh=number(conf_thresh),
        downsample_ratio=integer(downsample_ratio),
        clip_bbox=clip_bbox,
        scale_x_y=number(scale_x_y),
    )


def prior_box(
    input: Tensor,
    image: Tensor,
    min_sizes: Any,
    max_sizes: Any = None,
    aspect_ratios: Any = (1.0,),
    variance: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    flip: bool = False,
    clip: bool = False,
    steps: Sequence[float] = (0.0, 0.0),
    offset: float = 0.5,
    name: str | None = None,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Tensor, Tensor]:
    """SSD's default boxes and their variances, each [height, width, boxes, 4]."""
    strides = _steps("steps", steps)
    largest = [] if max_sizes is None else _numbers(max_sizes)
    priors = box_ops.prior_box(
        input,
        image,
        min_sizes=_numbers(min_sizes),
        max_sizes=largest if largest and largest[0] > 0 else [],
        aspect_ratios=_numbers(aspect_ratios),
        variances=_numbers(variance),
        flip=flip,
        clip=clip,
        step_w=strides[0],
        step_h=strides[1],
        offset=number(offset),
        min_max_aspect_ratios_order=min_max_aspect_ratios_order,
    )
    return stopped(priors)


def box_coder(
    prior_box: Tensor,
    prior_box_var: Tensor | Sequence[float] | None,
    target_box: Tensor,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    name: str | None = None,
    axis: int = 0,
) -> Tensor:
    """Boxes as offsets from the prior boxes, or with "decode_center_size" the reverse."""
    variances = prior_box_var if isinstance(prior_box_var, Tensor) else None
    return box_ops.box_coder(
        prior_box,
        variances,
        target_box,
        code_type=code_type,
        box_normalized=box_normalized,
        axis=integer(axis),
        variance=_numbers(prior_box_var) if variances is not prior_box_var else [],
    )


def multiclass_nms(
    bboxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
    name: str | None = None,
) -> Tensor:
    """Rows of [class, score, corners], image after image, or [[-1]] if no box is left."""
    rows: Tensor = suppression.multiclass_nms(
        bboxes,
        scores,
        score_threshold=number(score_threshold),
        nms_top_k=integer(nms_top_k),
        keep_top_k=integer(keep_top_k),
        nms_threshold=number(nms_threshold),
        normalized=normalized,
        nms_eta=number(nms_eta),
        background_label=integer(background_label),
    )
    return detections(rows, bboxes)


def matrix_nms(
    bboxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    post_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
    return_index: bool = False,
    name: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Rows of [class, score, corners], with each score lowered by overlaps with better boxes."""
    rows, index = suppression.matrix_nms(
        bboxes,
        scores,
        score_threshold=number(score_threshold),
        post_threshold=number(post_threshold),
        nms_top_k=integer(nms_top_k),
        keep_top_k=integer(keep_top_k),
        use_gaussian=use_gaussian,
        gaussian_sigma=number(gaussian_sigma),
        background_label=integer(background_label),
        normalized=normalized,
    )
    return (stopped(rows), index) if return_index else stopped(rows)


def locality_aware_nms(
    bboxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = -1,
    name: str | None = None,
) -> Tensor:
    """`multiclass_nms` for one class, after merging each run of overlapping boxes."""
    rows = suppression.locality_aware_nms(
        bboxes,
        scores,
        score_threshold=number(score_threshold),
        nms_top_k=integer(nms_top_k),
        keep_top_k=integer(keep_top_k),
        nms_threshold=number(nms_threshold),
        normalized=normalized,
        nms_eta=number(nms_eta),
        background_label=integer(background_label),
    )
    return detections(rows, bboxes)


def retinanet_detection_output(
    bboxes: Sequence[Tensor],
    scores: Sequence[Tensor],
    anchors: Sequence[Tensor],
    im_info: Tensor,
    score_threshold: float = 0.05,
    nms_top_k: int = 1000,
    keep_top_k: int = 100,
    nms_threshold: float = 0.3,
    nms_eta: float = 1.0,
) -> Tensor:
    """Rows of [class from 1, score, corners], from the predictions of each level."""
    rows = suppression.retinanet_detection_output(
        bboxes,
        scores,
        anchors,
        im_info,
        score_threshold=number(score_threshold),
        nms_top_k=integer(nms_top_k),
        keep_top_k=integer(keep_top_k),
        nms_threshold=number(nms_threshold),
        nms_eta=number(nms_eta),
    )
    return stopped(rows)


def yolov3_loss(
    x: Tensor,
    gt_box: Tensor,
    gt_label: Tensor,
    anchors: Sequence[int],
    anchor_mask: Sequence[int],
    class_num: int,
    ignore_thresh: float,
    downsample_ratio: int,
    gt_score: Tensor | None = None,
    use_label_smooth: bool = True,
    name: str | None = None,
    scale_x_y: float = 1.0,
) -> Tensor:
    """Each image's loss at one YOLOv3 head. `gt_box` holds centres and sizes as fractions."""
    return detectors.yolov3_loss(
        x,
        gt_box,
        gt_label,
        gt_score,
        anchors=integers(anchors),
        anchor_mask=integers(anchor_mask),
        class_num=integer(class_num),
        ignore_thresh=number(ignore_thresh),
        downsample_ratio=integer(downsample_ratio),
        use_label_smooth=use_label_smooth,
        scale_x_y=number(scale_x_y),
    )[0]


def sigmoid_focal_loss(
    x: Tensor, label: Tensor, fg_num: Tensor, gamma: float = 2.0, alpha: float = 0.25
) -> Tensor:
    """RetinaNet's loss for each sample and class. Label 0 is the background; -1 is ignored."""
    return detectors.sigmoid_focal_loss(x, label, fg_num, gamma=number(gamma), alpha=number(alpha))


def density_prior_box(
    input: Tensor,
    image: Tensor,
    densities: Sequence[int] | None = None,
    fixed_sizes: Sequence[float] | None = None,
    fixed_ratios: Sequence[float] | None = None,
    variance: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    clip: bool = False,
    steps: Sequence[float] = (0.0, 0.0),
    offset: float = 0.5,
    flatten_to_2d: bool = False,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Default boxes on a finer grid within each cell, and their variances."""
    if densities is None or fixed_sizes is None or fixed_ratios is None:
        raise ArgumentTypeError("density_prior_box needs densities, fixed_sizes and fixed_ratios")
    step_w, step_h = _steps("steps", steps)
    priors = box_ops.density_prior_box(
        input,
        image,
        densities=[int(n) for n in _numbers(densities)],
        fixed_sizes=_numbers(fixed_sizes),
        fixed_ratios=_numbers(fixed_ratios),
        variances=_numbers(variance),
        clip=clip,
        step_w=step_w,
        step_h=step_h,
        offset=number(offset),
        flatten_to_2d=flatten_to_2d,
    )
    return stopped(priors)


def anchor_generator(
    input: Tensor,
    anchor_sizes: Any = None,
    aspect_ratios: Any = None,
    variance: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    stride: Sequence[float] | None = None,
    offset: float = 0.5,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Faster R-CNN's anchors in pixels and their variances, each [height, width, anchors, 4]."""
    anchors = box_ops.anchor_generator(
        input,
        anchor_sizes=_numbers(anchor_sizes),
        aspect_ratios=_numbers(aspect_ratios),
        variances=_numbers(variance),
        stride=_steps("stride", stride),
        offset=number(offset),
    )
    return stopped(anchors)


def iou_similarity(
    x: Tensor, y: Tensor, box_normalized: bool = True, name: str | None = None
) -> Tensor:
    """Intersection over union of each box of `x` with each of `y`. It has no gradient."""
    return box_ops.iou_similarity(x, y, box_normalized=box_normalized)


def box_clip(input: Tensor, im_info: Tensor, name: str | None = None) -> Tensor:
    """Boxes cut to their image, whose height, width and scale are a row of `im_info`."""
    return box_ops.box_clip(input, im_info)


def polygon_box_transform(input: Tensor, name: str | None = None) -> Tensor:
    """EAST's offsets from each cell, as positions in an image four times the size."""
    return box_ops.polygon_box_transform(input)


def box_decoder_and_assign(
    prior_box: Tensor,
    prior_box_var: Tensor,
    target_box: Tensor,
    box_score: Tensor,
    box_clip: float,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The decoded box of every class, and that of the best class but the background."""
    return box_ops.box_decoder_and_assign(
        prior_box, prior_box_var, target_box, box_score, box_clip=number(box_clip)
    )
