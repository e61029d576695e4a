"""Functions of two-stage detectors: proposing regions, pooling them, and their training targets.

The rows of `rois` and of the true boxes are assigned to images by their LoD.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import integer, number, pair
from gpugraph.fluid.layers._detection import stopped
from gpugraph.fluid.layers._selection import gather
from gpugraph.fluid.layers._tensor import reshape
from gpugraph.ops.detection import proposals, roi_pooling, roi_warping, targets

__all__ = [
    "collect_fpn_proposals",
    "deformable_roi_pooling",
    "distribute_fpn_proposals",
    "generate_mask_labels",
    "generate_proposal_labels",
    "generate_proposals",
    "prroi_pool",
    "psroi_pool",
    "retinanet_target_assign",
    "roi_align",
    "roi_perspective_transform",
    "roi_pool",
    "rpn_target_assign",
]


def _bins(height: int, width: int, scale: float) -> dict[str, Any]:
    sizes = {"pooled_height": integer(height), "pooled_width": integer(width)}
    return {**sizes, "spatial_scale": number(scale)}


def roi_align(
    input: Tensor,
    rois: Tensor,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    name: str | None = None,
    rois_lod: Tensor | None = None,
) -> Tensor:
    """The mean of bilinear samples in each bin. `rois_lod` may hold the images' offsets."""
    bins = _bins(pooled_height, pooled_width, spatial_scale)
    return roi_pooling.roi_align(
        input, rois, rois_lod, sampling_ratio=integer(sampling_ratio), **bins
    )


def roi_pool(
    input: Tensor,
    rois: Tensor,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    rois_lod: Tensor | None = None,
) -> Tensor:
    """The maximum of each bin. `rois_lod` may hold the images' offsets."""
    bins = _bins(pooled_height, pooled_width, spatial_scale)
    return roi_pooling.roi_pool(input, rois, rois_lod, **bins)[0]


def psroi_pool(
    input: Tensor,
    rois: Tensor,
    output_channels: int,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    name: str | None = None,
) -> Tensor:
    """R-FCN's pooling: the mean over each bin, of channels that belong to that bin alone."""
    bins = _bins(pooled_height, pooled_width, spatial_scale)
    return roi_pooling.psroi_pool(input, rois, output_channels=integer(output_channels), **bins)


def prroi_pool(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float = 1.0,
    pooled_height: int = 1,
    pooled_width: int = 1,
    batch_roi_nums: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """The exact mean over each bin. `batch_roi_nums` may hold each image's number of regions."""
    bins = _bins(pooled_height, pooled_width, spatial_scale)
    return roi_pooling.prroi_pool(input, rois, batch_roi_nums, **bins)


def deformable_roi_pooling(
    input: Tensor,
    rois: Tensor,
    trans: Tensor,
    no_trans: bool = False,
    spatial_scale: float = 1.0,
    group_size: Sequence[int] = (1, 1),
    pooled_height: int = 1,
    pooled_width: int = 1,
    part_size: Sequence[int] | None = None,
    sample_per_part: int = 1,
    trans_std: float = 0.1,
    position_sensitive: bool = False,
    name: str | None = None,
) -> Tensor:
    """The mean of samples in each bin, which `trans` shifts by fractions of its region."""
    bins = _bins(pooled_height, pooled_width, spatial_scale)
    size = [bins["pooled_height"], bins["pooled_width"]]
    return roi_warping.deformable_psroi_pooling(
        input,
        rois,
        trans,
        no_trans=bool(no_trans),
        output_dim=input.shape[1] // (max(size[0] * size[1], 1) if position_sensitive else 1),
        group_size=pair("group_size", group_size),
        part_size=size if part_size is None else pair("part_size", part_size),
        sample_per_part=integer(sample_per_part),
        trans_std=number(trans_std),
        **bins,
    )[0]


def roi_perspective_transform(
    input: Tensor,
    rois: Tensor,
    transformed_height: int,
    transformed_width: int,
    spatial_scale: float = 1.0,
    name: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each quadrilateral straightened, a mask of where the result shows it, and its matrix."""
    return roi_warping.roi_perspective_transform(
        input,
        rois,
        transformed_height=integer(transformed_height),
        transformed_width=integer(transformed_width),
        spatial_scale=number(spatial_scale),
    )


def generate_proposals(
    scores: Tensor,
    bbox_deltas: Tensor,
    im_info: Tensor,
    anchors: Tensor,
    variances: Tensor,
    pre_nms_top_n: int = 6000,
    post_nms_top_n: int = 1000,
    nms_thresh: float = 0.5,
    min_size: float = 0.1,
    eta: float = 1.0,
    name: str | None = None,
    return_rois_num: bool = False,
) -> tuple[Tensor, ...]:
    """Regions and their scores; with `return_rois_num`, also where each image's rows end."""
    found = proposals.generate_proposals(
        scores,
        bbox_deltas,
        im_info,
        anchors,
        variances,
        pre_nms_topN=integer(pre_nms_top_n),
        post_nms_topN=integer(post_nms_top_n),
        nms_thresh=number(nms_thresh),
        min_size=number(min_size),
        eta=number(eta),
    )
    return stopped(found)[: 3 if return_rois_num else 2]


def distribute_fpn_proposals(
    fpn_rois: Tensor,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    name: str | None = None,
) -> tuple[list[Tensor], Tensor]:
    """The regions of each level, and the index that restores their order once concatenated."""
    return proposals.distribute_fpn_proposals(
        fpn_rois,
        min_level=integer(min_level),
        max_level=integer(max_level),
        refer_level=integer(refer_level),
        refer_scale=integer(refer_scale),
    )[:2]


def collect_fpn_proposals(
    multi_rois: Sequence[Tensor],
    multi_scores: Sequence[Tensor],
    min_level: int,
    max_level: int,
    post_nms_top_n: int,
    name: str | None = None,
) -> Tensor:
    """The best regions of all levels and of the whole batch, image after image."""
    levels = integer(max_level) - integer(min_level) + 1
    rois, _ = proposals.collect_fpn_proposals(
        multi_rois[:levels], multi_scores[:levels], post_nms_topN=integer(post_nms_top_n)
    )
    return stopped(rois)


def _with_predictions(
    found: Sequence[Tensor], logits: Tensor, deltas: Tensor, classes: int
) -> tuple[Tensor, ...]:
    placed, scored, labels, boxes, *rest = stopped(found)
    logits, deltas = reshape(logits, [-1, classes]), reshape(deltas, [-1, 4])
    return gather(logits, scored), gather(deltas, placed), labels, boxes, *rest


def rpn_target_assign(
    bbox_pred: Tensor,
    cls_logits: Tensor,
    anchor_box: Tensor,
    anchor_var: Tensor,
    gt_boxes: Tensor,
    is_crowd: Tensor,
    im_info: Tensor,
    rpn_batch_size_per_im: int = 256,
    rpn_straddle_thresh: float = 0.0,
    rpn_fg_fraction: float = 0.5,
    rpn_positive_overlap: float = 0.7,
    rpn_negative_overlap: float = 0.3,
    use_random: bool = True,
) -> tuple[Tensor, ...]:
    """For sampled anchors: predicted logits and deltas, their targets, and the deltas' weights.

    As in Paddle, `anchor_var` takes no part.
    """
    found = targets.rpn_target_assign(
        anchor_box,
        gt_boxes,
        is_crowd,
        im_info,
        rpn_batch_size_per_im=integer(rpn_batch_size_per_im),
        rpn_straddle_thresh=number(rpn_straddle_thresh),
        rpn_fg_fraction=number(rpn_fg_fraction),
        rpn_positive_overlap=number(rpn_positive_overlap),
        rpn_negative_overlap=number(rpn_negative_overlap),
        use_random=use_random,
    )
    return _with_predictions(found, cls_logits, bbox_pred, 1)


def retinanet_target_assign(
    bbox_pred: Tensor,
    cls_logits: Tensor,
    anchor_box: Tensor,
    anchor_var: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    is_crowd: Tensor,
    im_info: Tensor,
    num_classes: int = 1,
    positive_overlap: float = 0.5,
    negative_overlap: float = 0.4,
) -> tuple[Tensor, ...]:
    """As `rpn_target_assign` without sampling, and then each image's positive anchors plus 1."""
    found = targets.retinanet_target_assign(
        anchor_box,
        gt_boxes,
        gt_labels,
        is_crowd,
        im_info,
        positive_overlap=number(positive_overlap),
        negative_overlap=number(negative_overlap),
    )
    return _with_predictions(found, cls_logits, bbox_pred, num_classes)


def generate_proposal_labels(
    rpn_rois: Tensor,
    gt_classes: Tensor,
    is_crowd: Tensor,
    gt_boxes: Tensor,
    im_info: Tensor,
    batch_size_per_im: int = 256,
    fg_fraction: float = 0.25,
    fg_thresh: float = 0.25,
    bg_thresh_hi: float = 0.5,
    bg_thresh_lo: float = 0.0,
    bbox_reg_weights: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    class_nums: int | None = None,
    use_random: bool = True,
    is_cls_agnostic: bool = False,
    is_cascade_rcnn: bool = False,
) -> tuple[Tensor, ...]:
    """Sampled regions, their classes, their box targets, and inner and outer weights for those."""
    if class_nums is None:
        raise ArgumentError("generate_proposal_labels needs class_nums, the number of classes")
    found = targets.generate_proposal_labels(
        rpn_rois,
        gt_classes,
        is_crowd,
        gt_boxes,
        im_info,
        batch_size_per_im=integer(batch_size_per_im),
        fg_fraction=number(fg_fraction),
        fg_thresh=number(fg_thresh),
        bg_thresh_hi=number(bg_thresh_hi),
        bg_thresh_lo=number(bg_thresh_lo),
        bbox_reg_weights=[number(weight) for weight in bbox_reg_weights],
        class_nums=integer(class_nums),
        use_random=use_random,
        is_cls_agnostic=is_cls_agnostic,
        is_cascade_rcnn=is_cascade_rcnn,
    )
    return stopped(found)


def generate_mask_labels(
    im_info: Tensor,
    gt_classes: Tensor,
    is_crowd: Tensor,
    gt_segms: Tensor,
    rois: Tensor,
    labels_int32: Tensor,
    num_classes: int,
    resolution: int,
) -> tuple[Tensor, ...]:
    """The regions of objects, their positions in their image's rows, and their masks."""
    found = targets.generate_mask_labels(
        im_info,
        gt_classes,
        is_crowd,
        gt_segms,
        rois,
        labels_int32,
        num_classes=integer(num_classes),
        resolution=integer(resolution),
    )
    return stopped(found)
