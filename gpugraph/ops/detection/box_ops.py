"""Operators that make and decode the boxes of detection networks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.layout import DType
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.detection.overlaps import MATCHING, rounded
from gpugraph.ops.sequence.lod import offsets, owners, rows_at
from gpugraph.ops.specs import like_input, spec
from gpugraph.primitives.declare import Spec, chain
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.slicing import part

_MOST_BOXES_IN_A_CELL = 10_000
#: Shape inference compares no more aspect ratios than this with each other.
_MOST_RATIOS = 64


def like(x: Tensor, values: Any) -> Tensor:
    return P.constant(x._place, np.array(values, x._dtype))


def columns(x: Tensor, start: int, stop: int) -> Tensor:
    return part(x, len(x._shape) - 1, start, stop)


def corners_of(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The near and the far (x, y) of each box."""
    return columns(boxes, 0, 2), columns(boxes, 2, 4)


def on_both_axes(holds: Tensor) -> Tensor:
    """Whether something holds for both x and y, which the last axis tells apart. It is kept."""
    return P.logical_and(columns(holds, 0, 1), columns(holds, 1, 2))


def wide_type(x: Tensor) -> DType:
    """At least float32: in float16, areas overflow and large corners lose their fractions."""
    return np.promote_types(x._dtype, FLOAT32)


def detach_and_upcast(x: Tensor) -> Tensor:
    """`x` in float32 or float64. No gradient flows back through the result."""
    return P.cast(P.detach(x), wide_type(x))


def _yolo_results(x: Tensor, *_: Any, class_num: int, **attrs: Any) -> list[Spec]:
    total = len(attrs["anchors"]) // 2 * math.prod(x._shape[2:])
    return [spec(x._dtype, *x._shape[:1], total, n) for n in (4, class_num)]


@operator(
    "yolo_box", "X ImgSize", "Boxes Scores", gradient_slots="", result=_yolo_results, shares_lod=""
)
def yolo_box(
    x: Tensor,
    image_sizes: Tensor,
    *,
    class_num: int,
    anchors: Sequence[int] = (),
    downsample_ratio: int = 32,
    conf_thresh: float = 0.01,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
) -> tuple[Tensor, Tensor]:
    checks.floats("X", x)
    checks.rank("X", x, 4, 4, "[batch, channels, height, width]")
    if not anchors or len(anchors) % 2:
        raise ArgumentError(f"anchors is {list(anchors)}, expected pairs of width and height")
    checks.sizes("[class_num, downsample_ratio]", [class_num, downsample_ratio], 1)
    (batch, _, height, width), count, depth = x._shape, len(anchors) // 2, 5 + class_num
    checks.shape("X", x, (batch, count * depth, height, width), "for its anchors and classes")
    checks.shape("ImgSize", image_sizes, (batch, 2), "for the height and width of each image")

    cells = P.reshape(P.detach(x), (batch, count, depth, height, width))
    cells = P.transpose(cells, (0, 1, 3, 4, 2))
    sizes = P.slice(
        P.cast(P.detach(image_sizes), x._dtype), P.along((batch, 2), 1, range(1, -1, -1))
    )
    sizes = P.reshape(sizes, (batch, 1, 1, 1, 2))
    grid = np.array([width, height])
    origins = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1) - (scale_x_y - 1) / 2
    centres = P.multiply_add(P.sigmoid(columns(cells, 0, 2)), scale_x_y, like(x, origins))
    centres = P.divide(centres, like(x, grid))
    halves = np.reshape(anchors, (count, 1, 1, 2)) / (2 * downsample_ratio * grid)
    reach = P.multiply(P.exp(columns(cells, 2, 4)), like(x, halves))
    low, high = (P.multiply(side(centres, reach), sizes) for side in (P.subtract, P.add))
    if clip_bbox:
        low, high = P.maximum(low, 0), P.minimum(high, P.subtract(sizes, 1))
    confidence = P.sigmoid(columns(cells, 4, 5))
    dropped, total = P.less(confidence, conf_thresh), count * height * width
    boxes = P.where(dropped, 0, P.concat([low, high], 4))
    scores = P.where(dropped, 0, P.multiply(confidence, P.sigmoid(columns(cells, 5, depth))))
    return P.reshape(boxes, (batch, total, 4)), P.reshape(scores, (batch, total, class_num))


def _distinct_ratios(ratios: Sequence[float], flip: bool) -> list[float]:
    found = [1.0]
    for ratio in ratios:
        if all(abs(ratio - other) >= 1e-6 for other in found):
            found += [ratio, 1 / ratio] if flip else [ratio]
    return found


def _in_cells(x: Tensor, count: int | None) -> list[Spec]:
    """So many boxes for each cell of a feature map, and their variances."""
    return [spec(x._dtype, *x._shape[2:], count, 4)] * 2


def _priors(
    x: Tensor, image: Tensor, *, aspect_ratios: Sequence[float], **attrs: Any
) -> list[Spec]:
    if len(aspect_ratios) > _MOST_RATIOS or 0 in aspect_ratios:
        return _in_cells(x, None)
    ratios = _distinct_ratios(aspect_ratios, attrs["flip"])
    return _in_cells(x, len(attrs["min_sizes"]) * len(ratios) + len(attrs["max_sizes"]))


@operator(
    "prior_box", "Input Image", "Boxes Variances", gradient_slots="", result=_priors, shares_lod=""
)
def prior_box(
    x: Tensor,
    image: Tensor,
    *,
    min_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    variances: Sequence[float],
    max_sizes: Sequence[float] = (),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Tensor, Tensor]:
    cells = _diagonal(x)
    checks.rank("Image", image, 4, 4, "[batch, channels, height, width]")
    if not min_sizes or len(max_sizes) not in (0, len(min_sizes)) or len(variances) != 4:
        raise ArgumentError("expected some min_sizes, as many max_sizes or none, and 4 variances")
    if not all(n > 0 for n in (*min_sizes, *max_sizes, *aspect_ratios)):
        raise ArgumentError("the sizes and aspect ratios must be positive")
    roots = [math.sqrt(ratio) for ratio in _distinct_ratios(aspect_ratios, flip)]
    sides = []
    for i, smallest in enumerate(min_sizes):
        group = [(smallest * root, smallest / root) for root in roots]
        if max_sizes:
            side = math.sqrt(smallest * max_sizes[i])
            group.insert(1 if min_max_aspect_ratios_order else len(group), (side, side))
        sides += group
    grid, extent = np.array(x._shape[:1:-1]), np.array(image._shape[:1:-1])
    steps = np.array([step_w, step_h]) if step_w and step_h else extent / grid
    centres, reach = (cells + offset) * steps, np.array(sides) / 2
    boxes = np.concatenate([(centres - reach) / extent, (centres + reach) / extent], -1)
    return _on_grid(x, boxes.clip(0, 1) if clip else boxes, variances)


@operator(
    "box_coder", "PriorBox PriorBoxVar? TargetBox", "OutputBox", shares_lod="PriorBox TargetBox"
)
def box_coder(
    priors: Tensor,
    variances: Tensor | None,
    targets: Tensor,
    *,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: Sequence[float] = (),
) -> Tensor:
    checks.one_of("code_type", code_type, "encode_center_size", "decode_center_size")
    checks.floats("PriorBox", priors)
    checks.same_dtype("TargetBox", targets, "PriorBox", priors)
    checks.shape("PriorBox", priors, (*priors._shape[:1], 4), "for four corners per box")
    if axis not in (0, 1) or len(variance) not in (0, 4):
        raise ArgumentError("expected axis 0 or 1, and four variances or none")
    count, encode = priors._shape[0], code_type == "encode_center_size"
    # In pixels, a box includes both of its ends.
    extra = 0 if box_normalized else 1
    spread = (count, 1, 4) if axis == 1 and not encode else (1, count, 4)
    if variances is None:
        factors = like(priors, variance or [1] * 4)
    else:
        checks.same_dtype("PriorBoxVar", variances, "PriorBox", priors)
        checks.shape("PriorBoxVar", variances, priors._shape, "like PriorBox")
        factors = P.reshape(P.detach(variances), spread)
    priors, targets = P.reshape(P.detach(priors), spread), P.detach(targets)
    sizes = P.add(P.subtract(columns(priors, 2, 4), columns(priors, 0, 2)), extra)
    centres = P.multiply_add(sizes, 0.5, columns(priors, 0, 2))

    if encode:
        checks.shape("TargetBox", targets, (*targets._shape[:1], 4), "for four corners per box")
        targets = P.reshape(targets, (targets._shape[0], 1, 4))
        low, high = columns(targets, 0, 2), columns(targets, 2, 4)
        shifts = P.divide(P.subtract(P.multiply(P.add(low, high), 0.5), centres), sizes)
        growth = P.log(P.abs(P.divide(P.add(P.subtract(high, low), extra), sizes)))
        return P.divide(P.concat([shifts, growth], 2), factors)
    if targets._shape[2:] != (4,) or targets._shape[1 - axis] != count:
        raise ShapeError(
            f"TargetBox has shape {list(targets._shape)}, expected three axes, with {count} "
            f"boxes on axis {1 - axis} and 4 numbers on the last"
        )
    targets = P.multiply(targets, factors)
    centres = P.multiply_add(columns(targets, 0, 2), sizes, centres)
    reach = P.multiply(P.multiply(P.exp(columns(targets, 2, 4)), sizes), 0.5)
    return P.concat([P.subtract(centres, reach), P.subtract(P.add(centres, reach), extra)], 2)


def _diagonal(x: Tensor) -> NDArray[Any]:
    """The cells (0, 0), (1, 1) and so on, as [cells, 1, 1], to the longer side of a feature map."""
    checks.floats("Input", x)
    checks.rank("Input", x, 4, 4, "[batch, channels, height, width]")
    return np.arange(max(x._shape[2:]))[:, None, None]


def _on_grid(x: Tensor, boxes: NDArray[Any], variances: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The boxes of every cell and their variances, from those of the diagonal.

    A box's x follows from its column alone, and its y from its row.
    """
    if len(variances) != 4:
        raise ArgumentError(f"variances is {list(variances)}, expected four numbers")
    (height, width), count = x._shape[2:], boxes.shape[1]
    is_x, flat = np.tile([True, False], 2 * count), boxes.reshape(len(boxes), 4 * count)
    across, down = np.where(is_x, flat[:width], 0), np.where(is_x, 0, flat[:height, None])
    spread = P.broadcast_to(like(x, np.tile(variances, count)), (height, width, 4 * count))
    shape = height, width, count, 4
    return P.reshape(P.add(like(x, across), like(x, down)), shape), P.reshape(spread, shape)


def dense_boxes(
    densities: Sequence[int], fixed_sizes: Sequence[float], fixed_ratios: Sequence[float]
) -> list[NDArray[Any]]:
    """For each box of a cell: its density, its place on that finer grid, and half its sides."""
    count = len(fixed_ratios) * sum(density**2 for density in densities)
    if len(fixed_sizes) != len(densities) or not 0 < count <= _MOST_BOXES_IN_A_CELL:
        raise ArgumentError(
            f"{len(fixed_sizes)} sizes and {len(densities)} densities give {count} boxes in a "
            f"cell; expected a density for each size, and 1 to {_MOST_BOXES_IN_A_CELL} boxes"
        )
    if not all(n > 0 for n in (*densities, *fixed_ratios)):
        raise ArgumentError("the densities and ratios must be positive")
    rows = [
        (density, j + 0.5, i + 0.5, size * root / 2, size / root / 2)
        for size, density in zip(fixed_sizes, densities, strict=True)
        for root in map(math.sqrt, fixed_ratios)
        for i, j in np.ndindex(density, density)
    ]
    return np.hsplit(np.array(rows), [1, 3])


def _dense_priors(x: Tensor, image: Tensor, *, flatten_to_2d: bool, **attrs: Any) -> list[Spec]:
    count = len(attrs["fixed_ratios"]) * sum(density**2 for density in attrs["densities"])
    flat = spec(x._dtype, math.prod(x._shape[2:]) * count, 4)
    return [flat] * 2 if flatten_to_2d else _in_cells(x, count)


@operator(
    "density_prior_box",
    "Input Image",
    "Boxes Variances",
    gradient_slots="",
    result=_dense_priors,
    shares_lod="",
)
def density_prior_box(
    x: Tensor,
    image: Tensor,
    *,
    variances: Sequence[float],
    clip: bool = True,
    flatten_to_2d: bool = False,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    fixed_sizes: Sequence[float] = (),
    fixed_ratios: Sequence[float] = (),
    densities: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    cells = _diagonal(x)
    checks.rank("Image", image, 4, 4, "[batch, channels, height, width]")
    own, spots, reach = dense_boxes(densities, fixed_sizes, fixed_ratios)
    extent = np.array(image._shape[:1:-1])
    steps = np.array([step_w, step_h]) if step_w and step_h else extent / x._shape[:1:-1]
    # Paddle rounds both the mean step and the gap between boxes down to whole pixels.
    mean = int(steps.astype(np.float32).sum() / 2)
    centres = (cells + offset) * steps + spots * (mean // own) - mean / 2
    # The near corners stop at 0 and the far ones at 1 even without `clip`.
    low, high = (centres - reach) / extent, (centres + reach) / extent
    boxes = np.concatenate([np.maximum(low, 0), np.minimum(high, 1)], -1)
    priors, spread = _on_grid(x, boxes.clip(0, 1) if clip else boxes, variances)
    shape = (math.prod(priors._shape[:3]), 4) if flatten_to_2d else priors._shape
    return P.reshape(priors, shape), P.reshape(spread, shape)


@operator(
    "anchor_generator",
    "Input",
    "Anchors Variances",
    gradient_slots="",
    result=lambda x, **a: _in_cells(x, len(a["anchor_sizes"]) * len(a["aspect_ratios"])),
    shares_lod="",
)
def anchor_generator(
    x: Tensor,
    *,
    anchor_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    variances: Sequence[float],
    stride: Sequence[float] = (16.0, 16.0),
    offset: float = 0.5,
) -> tuple[Tensor, Tensor]:
    cells, numbers = _diagonal(x), (*anchor_sizes, *aspect_ratios, *stride)
    if not (anchor_sizes and aspect_ratios and len(stride) == 2 and all(n > 0 for n in numbers)):
        raise ArgumentError("expected positive sizes and aspect ratios, and two positive strides")
    steps, ratios = np.array(stride, wide_type(x)), np.array(aspect_ratios, wide_type(x))
    widths = rounded(np.sqrt(steps.prod() / ratios))
    bases = np.stack([widths, rounded(widths * ratios)], 1)
    sides = bases[:, None] * (np.array(anchor_sizes)[:, None] / steps)
    centres, reach = cells * steps + offset * (steps - 1), (sides.reshape(-1, 2) - 1) / 2
    return _on_grid(x, np.concatenate([centres - reach, centres + reach], -1), variances)


def _boxes(name: str, x: Tensor) -> Tensor:
    checks.floats(name, x)
    checks.shape(name, x, (*x._shape[:1], 4), "for four corners per box")
    return P.detach(x)


@one_pass
def _corner(
    side: Tensor, low: Tensor, high: Tensor, shift: Tensor, growth: Tensor, extra: int, most: float
) -> Tensor:
    """`side` is -0.5 for the near corner, and 0.5 for the far one."""
    size = P.add(P.subtract(high, low), extra)
    centre = P.multiply_add(shift, size, P.multiply_add(size, 0.5, low))
    corner = P.multiply_add(P.multiply(P.exp(P.minimum(growth, most)), size), side, centre)
    return P.where(P.greater(side, 0), P.subtract(corner, extra), corner)


def decode_boxes(priors: Tensor, deltas: Tensor, extra: int, most_growth: float) -> Tensor:
    """Boxes of one rank, moved and grown. `extra` is 1 if a box includes both of its ends."""
    # With the corners first, the arithmetic runs along the boxes.
    last = len(deltas._shape) - 1
    planes = (P.split(P.transpose(x, (last, *range(last))), 0, [2, 2]) for x in (priors, deltas))
    sides = like(deltas, np.reshape([-0.5, 0.5], (2, *[1] * (last + 1))))
    found = _corner(sides, *next(planes), *next(planes), extra, most_growth)
    return P.transpose(P.reshape(found, (4, *found._shape[2:])), (*range(1, last + 1), 0))


_overlap: Callable[..., Tensor] = chain(
    "box_overlap", "extra ax ay au av a bx by bu bv b zero", MATCHING.formula
)


def overlap(a: Sequence[Tensor], b: Sequence[Tensor], extra: int = 0) -> Tensor:
    """Intersection over union, from the left, top, right and bottom of boxes. It broadcasts."""

    def area(left: Tensor, top: Tensor, right: Tensor, bottom: Tensor) -> Tensor:
        sides = P.subtract(right, left), P.subtract(bottom, top)
        return P.multiply(*(P.add(side, extra) if extra else side for side in sides))

    return _overlap(extra, *a, area(*a), *b, area(*b), 0)


@operator("iou_similarity", "X Y", saved_for=1)
def iou_similarity(x: Tensor, y: Tensor, *, box_normalized: bool = True) -> Tensor:
    x, y = _boxes("X", x), _boxes("Y", y)
    checks.same_dtype("Y", y, "X", x)
    a, b = ([columns(detach_and_upcast(boxes), i, i + 1) for i in range(4)] for boxes in (x, y))
    # Adding 0 packs the side that is read again for every row.
    found = overlap(a, [P.add(P.flip(side), 0) for side in b], 0 if box_normalized else 1)
    return P.cast(found, x._dtype)


@operator("box_clip", "Input ImInfo", "Output", gradient_slots="", result=like_input)
def box_clip(x: Tensor, image_info: Tensor) -> Tensor:
    """Cut boxes to their image as it was before scaling."""
    checks.floats("Input", x)
    checks.same_dtype("ImInfo", image_info, "Input", x)
    if len(x._shape) < 2 or x._shape[-1] % 4:
        raise ShapeError(f"Input has shape {list(x._shape)}, expected rows of four corners")
    images = image_info._shape[0]
    checks.shape("ImInfo", image_info, (images, 3), "for each image's height, width and scale")
    return clip_to(x, rows_at(limits_of(image_info), owners(offsets("Input", x, images))))


def limits_of(info: Tensor) -> Tensor:
    """The greatest value of each corner, from rows of an image's height, width and scale."""
    sizes = P.round(P.divide(columns(P.detach(info), 0, 2), columns(P.detach(info), 2, 3)))
    return P.subtract(P.concat([columns(sizes, 1, 2), columns(sizes, 0, 1)] * 2, 1), 1)


def clip_to(x: Tensor, limits: Tensor) -> Tensor:
    """Each row of `x` holds boxes, which are cut to 0 and that row of `limits`."""
    boxes = P.reshape(P.detach(x), (x._shape[0], math.prod(x._shape[1:]) // 4, 4))
    return P.reshape(_inside(boxes, P.reshape(limits, (x._shape[0], 1, 4))), x._shape)


_inside = one_pass(lambda x, limit: P.maximum(P.minimum(x, limit), 0))


@operator(
    "polygon_box_transform",
    "Input",
    "Output",
    gradient_slots="",
    result=like_input,
    saved_for=1,
    shares_lod="",
)
def polygon_box_transform(x: Tensor) -> Tensor:
    """Offsets (x, y) from each cell of a map at a quarter of the image's size, as positions."""
    checks.floats("Input", x)
    checks.rank("Input", x, 4, 4, "[batch, channels, height, width]")
    batch, channels, *image = x._shape
    if channels % 2:
        raise ShapeError(f"Input has {channels} channels, expected pairs of x and y")
    pairs = P.reshape(P.detach(x), (batch, channels // 2, 2, *image))
    return P.reshape(P.subtract(like(x, 4 * np.indices(image)[::-1]), pairs), x._shape)


@operator(
    "box_decoder_and_assign",
    "PriorBox PriorBoxVar TargetBox BoxScore",
    "DecodeBox OutputAssignBox",
    paddle_dtypes="float32",
    saved_for=1,
    shares_lod="PriorBox TargetBox",
)
def box_decoder_and_assign(
    priors: Tensor, variances: Tensor, targets: Tensor, scores: Tensor, *, box_clip: float = 4.135
) -> tuple[Tensor, Tensor]:
    """Each class's box, and that of the best class but the background."""
    priors = _boxes("PriorBox", priors)
    for name, x in (("PriorBoxVar", variances), ("TargetBox", targets), ("BoxScore", scores)):
        checks.same_dtype(name, x, "PriorBox", priors)
    count, classes = priors._shape[0], scores._shape[-1]
    checks.shape("PriorBoxVar", variances, (4,), "for all boxes")
    checks.shape("BoxScore", scores, (count, classes), "for each prior box")
    checks.shape("TargetBox", targets, (count, 4 * classes), "for each prior box and class")
    priors = P.reshape(priors, (count, 1, 4))
    scales = P.reshape(P.broadcast_to(P.detach(variances), (classes, 4)), (4 * classes,))
    deltas = P.reshape(P.multiply(P.detach(targets), scales), (count, classes, 4))
    boxes = P.reshape(decode_boxes(priors, deltas, 1, box_clip), targets._shape)
    # The prior box stands in for the background, and wins if no score is above -1.
    floor = P.full(scores._place, (count, 1), -1, scores._dtype)
    winners = P.argmax(P.concat([floor, columns(P.detach(scores), 1, classes)], 1), False)
    chosen = P.gather(P.reshape(boxes, deltas._shape), winners, "a class")
    assigned = P.where(P.equal(P.reshape(winners, (count, 1, 1)), 0), priors, chosen)
    return boxes, P.reshape(assigned, (count, 4))
