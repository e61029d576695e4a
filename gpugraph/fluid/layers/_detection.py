"""Functions that make, decode and thin out the boxes of detection networks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import integer, integers, number
from gpugraph.ops import detection, suppression

__all__ = ["box_coder", "matrix_nms", "multiclass_nms", "prior_box", "yolo_box"]


def _numbers(values: Any) -> list[float]:
    return [number(value) for value in (values if isinstance(values, Iterable) else [values])]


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
    return detection.yolo_box(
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
    if len(strides := _numbers(steps)) != 2:
        raise ArgumentError(f"steps is {steps!r}, expected a step in width and one in height")
    largest = [] if max_sizes is None else _numbers(max_sizes)
    return detection.prior_box(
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
    return detection.box_coder(
        prior_box,
        variances,
        target_box,
        code_type=code_type,
        box_normalized=box_normalized,
        axis=integer(axis),
        variance=_numbers(prior_box_var or ()) if variances is None else [],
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
    return rows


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
    return (rows, index) if return_index else rows
