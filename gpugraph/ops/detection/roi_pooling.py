"""Pools a feature map over regions of interest.

The corners stay where they lie, since reading them would wait for a GPU: see roi_bins.py and
roi_weights.py.
"""

from __future__ import annotations

from collections.abc import Sequence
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
from gpugraph.ops.detection.box_ops import detach_and_upcast
from gpugraph.ops.detection.roi_bins import Grid, finite_rows
from gpugraph.ops.detection.roi_weights import MOST_SAMPLES, WeightedGrid
from gpugraph.ops.sequence.lod import offsets, owners
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec

Integers = NDArray[Any]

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
    least, on_gpu = None if aligned else 1, isinstance(x._place, CUDAPlace)
    if not on_gpu and sampling_ratio <= 0:
        boxes = detach_and_upcast(rois)._host() * spatial_scale
        if (most := np.ceil((boxes[:, 2:] - boxes[:, :2]) / bins).max(initial=0)) > MOST_SAMPLES:
            raise ArgumentError(f"a bin would take {most:.0f} samples along one side")
    grid = WeightedGrid(x._shape, rois, images, bins, spatial_scale, 0.5 * aligned)
    if on_gpu and 0 < sampling_ratio <= _MOST_TAPS:
        return grid.means(pixels_of(x), sampling_ratio, least)
    return grid.sampled_means(x, sampling_ratio, least)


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
    grid = WeightedGrid(x._shape, rois, images, bins, 1)
    return grid.means_by_position(x, spatial_scale, output_channels)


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
    grid = WeightedGrid(x._shape, rois, images, bins, spatial_scale)
    return grid.integrals(x, rois, spatial_scale)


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
