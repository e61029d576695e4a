"""Pools a feature map over regions of interest.

On a CPU, the corners choose crops of the feature map to multiply. On a GPU, reading them would
wait for the device, so they stay there: see roi_bins.py and roi_weights.py.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.core.dtypes import INT64
from gpugraph.core.places import CUDAPlace
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.detection.box_ops import detach_and_upcast, like, wide_type
from gpugraph.ops.detection.overlaps import Floats, rounded
from gpugraph.ops.detection.roi_bins import Grid, finite_rows
from gpugraph.ops.detection.roi_weights import MOST_SAMPLES, WeightedGrid, integral_weights
from gpugraph.ops.sequence.lod import offsets, owners, rows_at
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec

Integers = NDArray[Any]
#: From some regions, an axis (0 is x) and their [regions, pixels] on it to [regions, bins, pixels].
Weights = Callable[[Integers, int, Integers], Tensor]

#: The most elements of the feature map that are gathered at once.
_MOST_GATHERED = 1 << 22
#: Up to this ratio, a GPU gathers each sample, which needs no table of weights.
_MOST_TAPS = 8


def _images(
    x: Tensor,
    rois: Tensor,
    bins: Sequence[int],
    counts: Tensor | None = None,
    starts: Tensor | None = None,
    corners: int = 4,
) -> Integers:
    """The image of each region. Corners on a GPU stay there, and are checked there."""
    checks.floats("X", x)
    checks.rank("X", x, 4, 4, "[batch, channels, height, width]")
    checks.same_dtype("ROIs", rois, "X", x)
    checks.shape("ROIs", rois, (*rois._shape[:1], corners), "for the corners of each region")
    checks.sizes("the result's width and height", bins, 1)
    if not isinstance(x._place, CUDAPlace) and not np.isfinite(rois._host()).all():
        raise ArgumentError("ROIs holds corners that are infinite or NaN")
    return owners(offsets("ROIs", rois, x._shape[0], counts, starts))


def placed_regions(
    x: Tensor, rois: Tensor, bins: Sequence[int], corners: int = 4
) -> tuple[Tensor, Integers]:
    """The checked corners, in at least float32 and without a gradient, and each region's image."""
    images, rois = _images(x, rois, bins, corners=corners), detach_and_upcast(rois)
    return finite_rows(rois) if isinstance(x._place, CUDAPlace) else rois, images


def pixels_of(x: Tensor) -> Tensor:
    """A row of channels for each pixel of the batch."""
    batch, channels, height, width = x._shape
    return P.reshape(P.transpose(x, CHANNELS_LAST), (batch * height * width, channels))


def _groups(spans: Integers, depth: int) -> Iterator[tuple[Integers, int, int]]:
    """Regions of about one width and height, few enough at a time to gather, and those sizes."""
    spans = np.ceil(1.5 ** np.ceil(np.log(np.maximum(spans, 1)) / np.log(1.5))).astype(np.int64)
    for wide, tall in np.unique(spans, axis=0).tolist():
        members = np.flatnonzero((spans == (wide, tall)).all(1))
        step = max(_MOST_GATHERED // max(wide * tall * depth, 1), 1)
        for start in range(0, len(members), step):
            yield members[start : start + step], wide, tall


def _in_order(parts: list[tuple[Integers, Tensor]]) -> Tensor:
    members, results = zip(*parts, strict=True)
    return rows_at(P.concat(results, 0), np.argsort(np.concatenate(members)))


def _weighted(
    x: Tensor,
    images: Integers,
    low: Floats,
    high: Floats,
    bins: tuple[int, int],
    weights: Weights,
    by_position: bool = False,
) -> Tensor:
    """Sums of the pixels from `low` to `high`, weighted down the rows and then across the columns.

    With `by_position`, each bin has channels of its own.
    """
    (_, channels, height, width), (across, down) = x._shape, bins
    depth = channels // (across * down) if by_position else channels
    if not len(images):
        return P.full(x._place, (0, depth, down, across), 0, x._dtype)
    ends = np.array([width - 1, height - 1])
    first = np.floor(low).clip(0, ends).astype(np.int64)
    last = np.maximum(np.ceil(high).clip(0, ends).astype(np.int64), first)
    table, parts = pixels_of(x), []
    for members, wide, tall in _groups(last - first + 1, channels):
        n, (wide, tall) = len(members), (min(wide, width), min(tall, height))
        # A window at the far edge moves back into the image.
        xs, ys = (
            np.minimum(first[members, axis], ends[axis] + 1 - span)[:, None] + np.arange(span)
            for axis, span in enumerate((wide, tall))
        )
        crops = rows_at(
            table, (images[members, None] * height + ys)[..., None] * width + xs[:, None]
        )
        sideways, downward = weights(members, 0, xs), weights(members, 1, ys)
        if by_position:
            crops = P.reshape(crops, (n, tall, wide, depth, down, across))
            crops = P.multiply(crops, P.reshape(P.flip(downward), (n, tall, 1, 1, down, 1)))
            crops = P.multiply(crops, P.reshape(P.flip(sideways), (n, 1, wide, 1, 1, across)))
            pooled = P.reshape(P.reduce(crops, "sum", (1, 2)), (n, depth, down, across))
            parts.append((members, P.transpose(pooled, CHANNELS_LAST)))
            continue
        rows = P.matmul(downward, P.reshape(crops, (n, tall, wide * channels)))
        sideways = P.broadcast_to(
            P.reshape(sideways, (n, 1, across, wide)), (n, down, across, wide)
        )
        pooled = P.matmul(
            P.reshape(sideways, (n * down, across, wide)),
            P.reshape(rows, (n * down, wide, channels)),
        )
        parts.append((members, P.reshape(pooled, (n, down, across, channels))))
    return P.transpose(_in_order(parts), (0, 3, 1, 2))


def pooled_spec(x: Tensor, rois: Tensor, *_: Any, **attrs: Any) -> Spec:
    """[regions, channels, height, width]. Where each bin has its own channels, they are named."""
    channels = [attrs[name] for name in ("output_channels", "output_dim") if name in attrs]
    size = attrs["pooled_height"], attrs["pooled_width"]
    return spec(x._dtype, *rois._shape[:1], *(channels or x._shape[1:2]), *size)


@operator(
    "roi_align", "X ROIs RoisLod? RoisNum?", shares_lod="", gradient_slots="X", result=pooled_spec
)
def roi_align(
    x: Tensor,
    rois: Tensor,
    starts: Tensor | None = None,
    counts: Tensor | None = None,
    *,
    spatial_scale: float = 1.0,
    pooled_height: int = 1,
    pooled_width: int = 1,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """The mean of bilinear samples in each bin; by default, about one for each pixel."""
    bins = pooled_width, pooled_height
    if sampling_ratio > MOST_SAMPLES:
        raise ArgumentError(f"a bin would take {sampling_ratio} samples along one side")
    images = _images(x, rois, bins, counts, starts)
    if isinstance(x._place, CUDAPlace):
        least = None if aligned else 1
        grid = WeightedGrid(x._shape, rois, images, bins, spatial_scale, 0.5 * aligned)
        if 0 < sampling_ratio <= _MOST_TAPS:
            return grid.means(pixels_of(x), sampling_ratio, least)
        return grid.sampled_means(x, sampling_ratio, least)
    boxes = detach_and_upcast(rois)._host() * spatial_scale - 0.5 * aligned
    low, sizes = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    sizes = sizes if aligned else np.maximum(sizes, 1)
    steps = sizes / np.array(bins, boxes.dtype)
    samples = np.full_like(steps, sampling_ratio) if sampling_ratio > 0 else np.ceil(steps)
    if samples.max(initial=0) > MOST_SAMPLES:
        raise ArgumentError(f"a bin would take {samples.max():.0f} samples along one side")

    def weights(members: Integers, axis: int, pixels: Integers) -> Tensor:
        start, step, count = (v[members, axis, None, None] for v in (low, steps, samples))
        length, shares = x._shape[3 - axis], np.maximum(count, 1)
        origins = start + np.arange(bins[axis], dtype=boxes.dtype)[:, None] * step
        total = np.zeros((len(members), bins[axis], pixels.shape[1]), boxes.dtype)
        for i in range(int(count.max())):
            at = origins + (i + 0.5) * step / shares
            near = np.maximum(1 - abs(at.clip(0, length - 1) - pixels[:, None].astype(at.dtype)), 0)
            total += near * ((i < count) & (at >= -1) & (at <= length))
        return like(x, total / shares)

    high = low + sizes
    return _weighted(x, images, np.minimum(low, high), np.maximum(low, high), bins, weights)


@operator("psroi_pool", "X ROIs RoisNum?", shares_lod="", gradient_slots="X", result=pooled_spec)
def psroi_pool(
    x: Tensor,
    rois: Tensor,
    counts: Tensor | None = None,
    *,
    output_channels: int,
    spatial_scale: float = 1.0,
    pooled_height: int = 1,
    pooled_width: int = 1,
) -> Tensor:
    """The mean over each bin, of channels that belong to that bin alone."""
    bins = pooled_width, pooled_height
    images = _images(x, rois, bins, counts)
    expected = (x._shape[0], output_channels * pooled_height * pooled_width, *x._shape[2:])
    checks.shape("X", x, expected, "for output_channels in each bin")
    if isinstance(x._place, CUDAPlace):
        grid = WeightedGrid(x._shape, rois, images, bins, 1)
        return grid.means_by_position(x, spatial_scale, output_channels)
    boxes = detach_and_upcast(rois)._host()
    low = rounded(boxes[:, :2]) * spatial_scale
    sizes = np.maximum((rounded(boxes[:, 2:]) + 1) * spatial_scale - low, 0.1)

    def weights(members: Integers, axis: int, pixels: Integers) -> Tensor:
        steps = np.arange(bins[axis] + 1, dtype=boxes.dtype)[:, None]
        edges = steps * (sizes[members, axis, None, None] / bins[axis])
        edges, at = edges + low[members, axis, None, None], pixels[:, None]
        inside = (np.floor(edges[:, :-1]) <= at) & (at < np.ceil(edges[:, 1:]))
        return like(x, inside / np.maximum(inside.sum(2, keepdims=True), 1))

    return _weighted(x, images, low, low + sizes, bins, weights, by_position=True)


@operator("prroi_pool", "X ROIs BatchRoINums?", shares_lod="", result=pooled_spec, saved_for=1)
def prroi_pool(
    x: Tensor,
    rois: Tensor,
    counts: Tensor | None = None,
    *,
    spatial_scale: float = 1.0,
    pooled_height: int = 1,
    pooled_width: int = 1,
) -> Tensor:
    """The exact mean of the bilinear surface over each bin. The corners get gradients too."""
    bins = pooled_width, pooled_height
    images = _images(x, rois, bins, counts)
    if isinstance(x._place, CUDAPlace):
        grid = WeightedGrid(x._shape, rois, images, bins, spatial_scale)
        return grid.integrals(x, rois, spatial_scale)
    corners = P.multiply(P.cast(rois, wide_type(rois)), spatial_scale)

    def weights(members: Integers, axis: int, pixels: Integers) -> Tensor:
        own = P.reshape(rows_at(corners, members), (len(members), 1, 4))
        found, _ = integral_weights(own, axis, bins[axis], like(own, pixels[..., None]))
        return P.cast(found, x._dtype)

    boxes = corners._host()
    return _weighted(x, images, boxes[:, :2], boxes[:, 2:], bins, weights)


@operator(
    "roi_pool",
    "X ROIs RoisLod? RoisNum?",
    "Out Argmax",
    shares_lod="",
    gradient_slots="X",
    result=lambda *xs, **attrs: (out := pooled_spec(*xs, **attrs), Spec(out.shape, INT64)),
)
def roi_pool(
    x: Tensor,
    rois: Tensor,
    starts: Tensor | None = None,
    counts: Tensor | None = None,
    *,
    spatial_scale: float = 1.0,
    pooled_height: int = 1,
    pooled_width: int = 1,
) -> tuple[Tensor, Tensor]:
    """The maximum of each bin and its pixel; 0 and -1 for a bin outside the image."""
    bins = pooled_width, pooled_height
    images = _images(x, rois, bins, counts, starts)
    return Grid(x._shape, rois, images, bins, spatial_scale).maxima(pixels_of(x))
