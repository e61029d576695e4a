"""Which rows belong to which image, where that follows the inputs, as a detector's regions do.

ONNX has no LoD, so the offsets are a further value of the graph, which goes with the rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpugraph.core.dtypes import INT32, INT64
from gpugraph.formats.onnx.checks import unless
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.primitives import LARGEST
from gpugraph.formats.onnx.rules import rule
from gpugraph.formats.paddle.exporters.builder import Inexpressible
from gpugraph.graph.symbolic import Extent, is_fixed
from gpugraph.ops.detection.box_ops import clip_to, limits_of

NEEDS_LOD = "it needs a LoD that follows the inputs"
#: Their rules also take rows whose LoD is constant.
GROUPING = {"roi_align", "roi_pool", "psroi_pool", "multiclass_nms", "multiclass_nms2"}
GROUPING |= {"distribute_fpn_proposals", "collect_fpn_proposals"}


class Images(NamedTuple):
    count: Extent
    starts: OnnxValue
    #: The image of each row.
    owners: OnnxValue


def vector(g: Graph, x: OnnxValue) -> OnnxValue:
    return g.reshape(x, [math.prod(x.shape)])


def _starts(g: Graph, counts: OnnxValue) -> OnnxValue:
    ends = g("CumSum", vector(g, g.cast(counts, INT64)), g.operand(0, INT64))
    return g("Pad", ends, [1, 0], shape=[ends.shape[0] + 1])


def grouped(g: Graph, x: OnnxValue, counts: OnnxValue) -> OnnxValue:
    """`x`, of which each image has so many rows."""
    return replace(x, starts=_starts(g, counts))


def tally(g: Graph, owners: OnnxValue, count: Extent) -> OnnxValue:
    """How many rows each image has, as int32."""
    zeros, ones = (g.expand(g.operand(n, INT32), [m]) for n, m in enumerate((count, *owners.shape)))
    return g("ScatterElements", zeros, owners, ones, reduction="add")


def images_of(
    g: Graph,
    x: OnnxValue,
    count: Extent | None = None,
    counts: OnnxValue | None = None,
    starts: OnnxValue | None = None,
) -> Images:
    """As `ops.sequence.lod.offsets`. The model fails unless there are `count` images."""
    rows, given = x.shape[0], counts or starts
    starts = _starts(g, counts) if counts else starts or x.starts or g.ints([0, rows])
    starts = vector(g, g.cast(starts, INT64))
    found = starts.shape[0] - 1
    ends = g("Slice", starts, [1], [LARGEST], shape=[found])
    fault = g("Not", g("Equal", g("Gather", starts, [-1]), rows))
    if not given:  # a LoD is dropped where the rows change, and one image needs none
        single = g("Equal", g.ints([found]), 1)
        fault, ends = g("And", fault, g("Not", single)), g("Where", single, g.ints([rows]), ends)
    if count is not None:
        fault = g("Or", fault, g("Not", g("Equal", g.ints([found]), count)))
    (ends,) = unless(g, [ends], [(fault, f"{g.stem} is not told which rows belong to which image")])
    passed = g("LessOrEqual", ends, g.reshape(g.positions(rows), [rows, 1]))
    owners = g("ReduceSum", g.cast(passed, INT64), [1], keepdims=0, shape=[rows])
    return Images(found, g("Pad", ends, [1, 0], shape=starts.shape), owners)


@rule("lod_reset")
def _lod_reset(
    g: Graph, x: OnnxValue, y: OnnxValue | None, *, target_lod: Sequence[int], append: bool
) -> OnnxValue | None:
    if y is None or (y.array is not None and not y.starts and is_fixed(x.shape[0])):
        return None
    if append or not (y.starts or (y.dtype.kind == "i" and y.rank == 1)):
        raise Inexpressible(NEEDS_LOD)
    return replace(x, starts=y.starts or y)


@rule("sequence_expand", "sequence_expand_as")
def _for_each_row(g: Graph, x: OnnxValue, y: OnnxValue, *, ref_level: int = 0) -> OnnxValue | None:
    if not y.starts:
        return None
    if x.starts or ref_level > 0:
        raise Inexpressible(NEEDS_LOD)
    return g("Gather", x, images_of(g, y, x.shape[0]).owners)


@rule("box_clip")
def _box_clip(g: Graph, x: OnnxValue, image_info: OnnxValue) -> OnnxValue:
    info = g("Gather", image_info, images_of(g, x, image_info.shape[0]).owners)
    out: OnnxValue = clip_to(g.tensor(x), limits_of(g.tensor(info)))._data
    return out
