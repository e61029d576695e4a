"""Adapters for detection. The operators that have none here are taken as they are."""

from __future__ import annotations

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import Builder
from gpugraph.formats.paddle.importers.node import Node, Result, adapter


@adapter("yolo_box")
def _yolo_box(g: Builder, n: Node) -> Result:
    if not n.attrs.get("iou_aware"):
        n.ignore("iou_aware_factor")
    return n.direct(g, "yolo_box")


@adapter("multiclass_nms3", "matrix_nms")
def _suppress(g: Builder, n: Node) -> Result:
    boxes, grouped = n.peek("BBoxes"), n.many("RoisNum")
    if grouped:
        # Each class has boxes of its own, and the images have unequal numbers of them.
        ends = g.op("cumsum", g.cast(grouped[0], VarType.INT32))
        edges = g.joined([g.number(0), ends])
        for slot in ("BBoxes", "Scores"):
            n.inputs[slot] = [g.op("lod_reset", n.input(slot), edges)]
    else:
        edges = g.counting(g.op("scale", g.length(boxes, 0), bias=1.0))
    results = n.direct(g, "matrix_nms" if n.type == "matrix_nms" else "multiclass_nms2")
    # The count for each image follows from the places of the boxes in the batch.
    rows = g.op("elementwise_floordiv", results["Index"][0], g.length(boxes, 1))
    gaps = g.op("elementwise_sub", rows, g.raised(edges, 2))
    before = g.op(
        "reduce_sum", g.cast(g.op("less_than", gaps, g.number(0)), VarType.INT32), dim=[0]
    )
    counts = [g.op("elementwise_sub", g.part(before, 0, 1), g.part(before, 0, 0, -1))]
    return {**results, "NmsRoisNum": counts, "RoisNum": counts}
