"""Detection operators have the slots of both Paddle 1.8 and 2. A file gets those of its target."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.exporters.rewrites import END, rewrite
from gpugraph.graph.program import Op
from gpugraph.ops.declare import OPERATORS
from gpugraph.ops.detection.box_ops import dense_boxes

#: The slots and attributes that came with Paddle 2.
MODERN_PARTS = {
    "roi_align": {"RoisNum", "aligned"},
    "roi_pool": {"RoisNum"},
    "psroi_pool": {"RoisNum"},
    "distribute_fpn_proposals": {"RoisNum", "MultiLevelRoIsNum", "pixel_offset"},
    "collect_fpn_proposals": {"RoisNum", "MultiLevelRoIsNum"},
}
_CLASSIC_PARTS = {"roi_align": {"RoisLod"}, "roi_pool": {"RoisLod"}}


def for_target(b: Builder, op: Op) -> Op:
    """A finished operator without what the target lacks, provided that it goes unused."""
    target = "Paddle 2" if b.modern else "Paddle 1.8"
    advice = "save it to a folder" if b.modern else "save it to a .pdmodel path"
    if op.type == "generate_proposals" and b.modern:
        raise Inexpressible(f"Paddle 3 can lose the LoD of its regions, and then crashes; {advice}")
    if op.type == "roi_perspective_transform":
        extra = {"Out2InIdx": VarType.INT32, "Out2InWeights": VarType.FP32}
        unused = {slot: [b.fresh("unused", (-1,), dtype)] for slot, dtype in extra.items()}
        return replace(op, outputs={**op.outputs, **unused})
    lacking = (_CLASSIC_PARTS if b.modern else MODERN_PARTS).get(op.type)
    if lacking is None:
        return op
    defaults = OPERATORS[op.type].defaults
    for name in sorted(lacking):
        changed = name in op.attrs and op.attrs[name] != defaults[name]
        if changed or op.input(name) or b.read.intersection(op.output(name)):
            raise Inexpressible(f"{target} lacks its {name}; {advice}")
    inputs, outputs, attrs = (
        {name: value for name, value in part.items() if name not in lacking}
        for part in (op.inputs, op.outputs, op.attrs)
    )
    return Op(op.type, inputs, outputs, attrs)


@rewrite("density_prior_box")
def _density_prior_box(b: Builder, op: Op) -> bool:
    """Spelled out at any size of the image: Paddle 3 lacks it, and 1.8's threads race in it."""
    (x,), (image,), attrs = op.input("Input"), op.input("Image"), op.all_attrs()
    densities, spots, reach = dense_boxes(
        attrs["densities"], attrs["fixed_sizes"], attrs["fixed_ratios"]
    )

    def table(values: Any) -> str:
        numbers = np.ravel(values).astype(float).tolist()
        shape = [*np.shape(values)]
        return b.emit("assign_value", shape=shape, dtype=int(VarType.FP32), fp32_values=numbers)

    def length(of: str, axis: int) -> str:
        return b.cast(b.part(b.emit("shape", of), 0, axis, axis + 1), VarType.FP32)

    extent, grid = (b.emit("concat", [length(of, 3), length(of, 2)] * 2) for of in (image, x))
    given = [attrs["step_w"], attrs["step_h"]]
    steps = table(given * 2) if all(given) else b.emit("elementwise_div", extent, grid)
    mean = b.emit("floor", b.emit("reduce_mean", steps, reduce_all=True))
    gaps = b.emit("floor", b.emit("elementwise_div", mean, table(densities)))
    out = b.emit("elementwise_mul", table(np.tile(spots, 2)), gaps)
    out = b.emit("elementwise_add", out, table(np.hstack([-reach, reach])))
    out = b.emit("elementwise_sub", out, b.scale(mean, 0.5))
    for axis, shape, sides in ((3, [-1, 1, 1], [1, 0] * 2), (2, [-1, 1, 1, 1], [0, 1] * 2)):
        cells = b.scale(
            b.emit("range", table([0]), length(x, axis), table([1])), 1, attrs["offset"]
        )
        moves = b.emit("elementwise_mul", table(sides), steps)
        centres = b.emit("elementwise_mul", b.emit("reshape2", cells, shape=shape), moves)
        out = b.emit("elementwise_add", centres, out)
    low, high = (0, 1) if attrs["clip"] else (-END, END)
    out = b.emit("elementwise_max", b.emit("elementwise_div", out, extent), table([0, 0, low, low]))
    out = b.emit("elementwise_min", out, table([high, high, 1, 1]))
    if attrs["flatten_to_2d"]:
        out = b.emit("reshape2", out, shape=[-1, 4])
    spread = b.emit("elementwise_add", b.emit("fill_any_like", out), table(attrs["variances"]))
    for slot, result in (("Boxes", out), ("Variances", spread)):
        b.cast(result, b.dtype(x), out=op.output(slot)[0])
    return True


@rewrite("yolo_box")
def _yolo_box(b: Builder, op: Op) -> bool:
    """Paddle 1.8 takes the grid to be square, so it is padded to one, whatever its size."""
    if b.modern:
        return False
    (x,), (sizes,), attrs = op.input("X"), op.input("ImgSize"), op.all_attrs()
    dtype, anchors = b.dtype(x), len(attrs["anchors"]) // 2

    grid, zero = b.part(b.emit("shape", x), 0, 2, 4), b.number(0)
    height, width = b.part(grid, 0, 0, 1), b.part(grid, 0, 1, 2)
    side = b.emit("elementwise_max", height, width)
    below, right = (b.emit("elementwise_sub", side, n) for n in (height, width))
    square = b.emit("pad2d", x, b.emit("concat", [zero, below, zero, right]), paddings=[0] * 4)
    found = {slot: [b.fresh("tmp", (-1,) * 3, dtype)] for slot in ("Boxes", "Scores")}
    b.add(Op(op.type, {**op.inputs, "X": [square]}, found, {**attrs, "clip_bbox": False}))

    def unpadded(slot: str, depth: int, out: str = "") -> str:
        shape = b.emit("concat", [b.number(-1), b.number(anchors), side, side, b.number(depth)])
        inputs = {"Input": [b.emit("reshape2", found[slot], shape)], "EndsTensor": [grid]}
        bounds = {"axes": [2, 3], "starts": [0, 0], "ends": [-1, -1]}
        b.add(Op("slice", inputs, {"Out": [cells := b.fresh("tmp", (-1,) * 5, dtype)]}, bounds))
        return b.emit("reshape2", cells, out=out, shape=[0, -1, depth])

    for out in op.output("Scores"):
        unpadded("Scores", attrs["class_num"], out)
    for out in op.output("Boxes"):
        spans = b.cast(b.emit("concat", [width, height] * 2), dtype)
        stretch = b.emit("elementwise_div", b.cast(b.emit("concat", [side] * 4), dtype), spans)
        target = "" if attrs["clip_bbox"] else out
        boxes = b.emit("elementwise_mul", unpadded("Boxes", 4), stretch, out=target)
        if attrs["clip_bbox"]:
            image = b.emit("concat", [b.part(sizes, 1, 1, 2), b.part(sizes, 1, 0, 1)], axis=1)
            last = b.emit("unsqueeze2", b.scale(b.cast(image, dtype), bias=-1), axes=[1])
            high = b.emit("elementwise_min", b.part(boxes, 2, 2, 4), last)
            b.emit("concat", [b.emit("relu", b.part(boxes, 2, 0, 2)), high], out=out, axis=2)
    return True


@rewrite("yolov3_loss")
def _yolo_loss(b: Builder, op: Op) -> bool:
    """Paddle takes the grid to be square. On any other, joining it to its transpose fails."""
    (x,) = op.input("X")
    if min(grid := b.shape(x)[2:]) >= 0 and grid[0] != grid[1]:
        raise Inexpressible("Paddle takes its grid to be square")
    both = b.emit("concat", [x, b.emit("transpose2", x, axis=[0, 1, 3, 2])], axis=1)
    b.add(
        Op("split", {"X": [both]}, {"Out": [same := b.like(x), b.like(x)]}, {"num": 2, "axis": 1})
    )
    b.add(replace(op, inputs={**op.inputs, "X": [same]}))
    return True
