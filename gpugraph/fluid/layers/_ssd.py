"""SSD's heads, loss and output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.core.lod import lod_of
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import integer, number, stored
from gpugraph.fluid.layers import _detection
from gpugraph.fluid.layers._elementwise import abs, cast, clip, elementwise_div
from gpugraph.fluid.layers._nn import softmax
from gpugraph.fluid.layers._reduction import reduce_sum
from gpugraph.fluid.layers._tensor import concat, reshape, transpose
from gpugraph.fluid.layers._weighted import conv2d
from gpugraph.ops import checks
from gpugraph.ops.detection import average_precision, matching, suppression
from gpugraph.ops.losses import classification
from gpugraph.ops.sequence import lod

__all__ = [
    "bipartite_match",
    "detection_map",
    "detection_output",
    "multi_box_head",
    "ssd_loss",
    "target_assign",
]


def bipartite_match(
    dist_matrix: Tensor,
    match_type: str | None = None,
    dist_threshold: float | None = None,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """For each image and column, its matched row or -1, and their similarity."""
    return matching.bipartite_match(
        dist_matrix,
        match_type="bipartite" if match_type is None else match_type,
        dist_threshold=0.5 if dist_threshold is None else number(dist_threshold),
    )


def target_assign(
    input: Tensor,
    matched_indices: Tensor,
    negative_indices: Tensor | None = None,
    mismatch_value: int | None = None,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The matched row of `input` for each prediction, and a weight: 1 if matched or negative."""
    blank = 0 if mismatch_value is None else integer(mismatch_value)
    return matching.target_assign(input, matched_indices, negative_indices, mismatch_value=blank)


def detection_output(
    loc: Tensor,
    scores: Tensor,
    prior_box: Tensor,
    prior_box_var: Tensor,
    background_label: int = 0,
    nms_threshold: float = 0.3,
    nms_top_k: int = 400,
    keep_top_k: int = 200,
    score_threshold: float = 0.01,
    nms_eta: float = 1.0,
    return_index: bool = False,
) -> Any:
    """Rows of [class, score, corners] from offsets and logits, and if asked each row's box."""
    suppress = suppression.multiclass_nms2 if return_index else suppression.multiclass_nms
    found = suppress(
        _detection.box_coder(prior_box, prior_box_var, loc, "decode_center_size"),
        transpose(softmax(scores), [0, 2, 1]),
        background_label=integer(background_label),
        nms_threshold=number(nms_threshold),
        nms_top_k=integer(nms_top_k),
        keep_top_k=integer(keep_top_k),
        score_threshold=number(score_threshold),
        nms_eta=number(nms_eta),
    )
    return _detection.stopped(found) if return_index else _detection.detections(found, loc)


def detection_map(
    detect_res: Tensor,
    label: Tensor,
    class_num: int,
    background_label: int = 0,
    overlap_threshold: float = 0.3,
    evaluate_difficult: bool = True,
    has_state: Tensor | None = None,
    input_states: Sequence[Tensor] | None = None,
    out_states: Sequence[Tensor] | None = None,
    ap_version: str = "integral",
) -> Tensor:
    """The mean average precision of rows of [class, score, corners as fractions of the image].

    `label` has rows of [class, corners] or [class, difficult, corners]. If `has_state` is not 0,
    the batches in `input_states` count too. As in Paddle, `background_label` takes no part.
    """
    mean, *states = average_precision.detection_map(
        detect_res,
        label,
        has_state,
        *(input_states or ()),
        class_num=integer(class_num),
        overlap_threshold=number(overlap_threshold),
        evaluate_difficult=evaluate_difficult,
        ap_type=ap_version,
    )
    for result, target in zip(states, out_states or (), strict=False):
        stored(result, target)
    return mean


def ssd_loss(
    location: Tensor,
    confidence: Tensor,
    gt_box: Tensor,
    gt_label: Tensor,
    prior_box: Tensor,
    prior_box_var: Tensor | None = None,
    background_label: int = 0,
    overlap_threshold: float = 0.5,
    neg_pos_ratio: float = 3.0,
    neg_overlap: float = 0.5,
    loc_loss_weight: float = 1.0,
    conf_loss_weight: float = 1.0,
    match_type: str = "per_prediction",
    mining_type: str = "max_negative",
    normalize: bool = True,
    sample_size: int | None = None,
) -> Tensor:
    """Each image's loss, as [batch, 1]. `gt_box` needs a LoD unless there is one image.

    As in Paddle, "max_negative" is the only mining, and it does not use `sample_size`.
    """
    checks.rank("confidence", confidence, 3, 3, "[batch, prior boxes, classes]")
    if not confidence._is_symbolic:
        checks.shape("location", location, (*confidence._shape[:2], 4), "for each prior box")
        lod.offsets("gt_box", gt_box, confidence._shape[0])

    def grouped(x: Tensor) -> Tensor:
        """A program's operators pass a LoD on, but eager ones do not."""
        return lod.lod_reset(x, gt_box) if lod_of(gt_box) else x

    overlaps = grouped(_detection.iou_similarity(gt_box, prior_box))
    matches, similarity = bipartite_match(overlaps, match_type, overlap_threshold)
    labels = grouped(reshape(cast(gt_label, "int64"), [-1, 1, 1]))
    classes, _ = target_assign(labels, matches, None, background_label)
    _, class_loss = classification.softmax_with_cross_entropy(confidence, classes)
    negatives, _ = matching.mine_hard_examples(
        reshape(class_loss, [0, -1]),
        None,
        matches,
        similarity,
        neg_pos_ratio=number(neg_pos_ratio),
        neg_dist_threshold=number(neg_overlap),
        mining_type=mining_type,
    )
    _, counted = target_assign(labels, matches, negatives)
    offsets = grouped(_detection.box_coder(prior_box, prior_box_var, gt_box))
    wanted, placed = target_assign(offsets, matches)
    counted, placed = cast(counted, location.dtype), cast(placed, location.dtype)
    misses = abs(location - wanted)
    small = clip(misses, -1.0, 1.0)
    place_loss = reduce_sum(small * (misses - small * 0.5), 2, True)
    each = class_loss * counted * conf_loss_weight + place_loss * placed * loc_loss_weight
    total = reduce_sum(each, 1)
    return elementwise_div(total, reduce_sum(placed)) if normalize else total


def _spread_sizes(base: float, low: int, high: int, maps: int) -> list[list[float]]:
    """The smallest and largest size for each feature map, from a range of percentages."""
    step = (high - low) // (maps - 2)
    if step < 1:
        raise ArgumentError(f"ratios from {low} to {high} are too few for {maps} feature maps")
    ratios = range(low, high + 1, step)
    return [
        [base * first, *(base * (ratio + more) / 100 for ratio in ratios)][:maps]
        for first, more in ((0.1, 0), (0.2, step))
    ]


def multi_box_head(
    inputs: Sequence[Tensor],
    image: Tensor,
    base_size: float,
    num_classes: int,
    aspect_ratios: Sequence[Any] | None,
    min_ratio: int | None = None,
    max_ratio: int | None = None,
    min_sizes: Sequence[Any] | None = None,
    max_sizes: Sequence[Any] | None = None,
    steps: Sequence[float] | None = None,
    step_w: Sequence[float] | None = None,
    step_h: Sequence[float] | None = None,
    offset: float = 0.5,
    variance: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    flip: bool = True,
    clip: bool = False,
    kernel_size: Any = 1,
    pad: Any = 0,
    stride: Any = 1,
    name: str | None = None,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Tensor, ...]:
    """Offsets, logits, prior boxes and variances. Each call makes new convolutions."""
    if not isinstance(inputs, list | tuple) or not inputs:
        raise ArgumentError("multi_box_head: inputs must be a list of feature maps")
    maps = len(inputs)
    if min_sizes is None or max_sizes is None:
        if maps <= 2 or min_ratio is None or max_ratio is None or min_sizes or max_sizes:
            raise ArgumentError(
                "multi_box_head needs min_sizes and max_sizes, or else min_ratio, max_ratio and "
                "at least three feature maps"
            )
        min_sizes, max_sizes = _spread_sizes(base_size, min_ratio, max_ratio, maps)
    lists = {
        "min_sizes": min_sizes[:maps],
        "max_sizes": max_sizes[:maps],
        "aspect_ratios": aspect_ratios or [()] * maps,
        "step_w": steps or step_w or [0.0] * maps,
        "step_h": steps or step_h or [0.0] * maps,
    }
    for what, values in lists.items():
        if len(values) != maps:
            raise ArgumentError(f"{what} has {len(values)} items, expected one for each of {maps}")
    levels = []
    for x, smallest, largest, ratios, *gaps in zip(inputs, *lists.values(), strict=True):
        settings = variance, flip, clip, gaps, offset, None, min_max_aspect_ratios_order
        priors = _detection.prior_box(x, image, smallest, largest, ratios, *settings)
        heads = []
        for depth in (4, num_classes):
            out = conv2d(x, priors[0].shape[2] * depth, kernel_size, stride, pad)
            heads.append(reshape(transpose(out, [0, 2, 3, 1]), [0, -1, depth]))
        levels.append([*heads, *priors])
    if maps == 1:  # Paddle then leaves the prior boxes on their grid, and the predictions flat
        return *(reshape(head, [0, -1]) for head in heads), *priors
    offsets, logits, *boxes = map(list, zip(*levels, strict=True))
    flat = [concat([reshape(x, [-1, 4]) for x in parts]) for parts in boxes]
    return concat(offsets, 1), concat(logits, 1), *_detection.stopped(flat)
