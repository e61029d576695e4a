"""Spells out, for Paddle 2 and 3, the layers' operators that they no longer have."""

from __future__ import annotations

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.exporters.builder import Builder
from gpugraph.formats.paddle.exporters.rewrites import rewrite
from gpugraph.graph.program import Op


@rewrite("fsp")
def _fsp(b: Builder, op: Op) -> bool:
    if not b.modern:
        return False
    x, y = (b.emit("reshape2", op.input(slot), shape=[0, 0, -1]) for slot in "XY")
    row = b.emit("slice", x, axes=[0, 1], starts=[0, 0], ends=[1, 1])
    pixels = b.emit("reduce_sum", b.emit("fill_any_like", row, value=1.0), dim=[2], keep_dim=True)
    products = b.emit("matmul", x, y, transpose_Y=True)
    b.emit("elementwise_div", products, pixels, out=op.output("Out")[0])
    return True


@rewrite("space_to_depth")
def _space_to_depth(b: Builder, op: Op) -> bool:
    if not b.modern:
        return False
    (x,), (out,), block = op.input("X"), op.output("Out"), op.attr("blocksize")
    image = b.part(b.emit("shape", x), 0, 2, 4)

    def shaped(y: str, first: list[int], rest: str, out: str = "") -> str:
        given = b.emit("assign_value", shape=[len(first)], dtype=VarType.INT32, int32_values=first)
        return b.emit("reshape2", y, b.emit("concat", [given, rest]), out=out)

    cells = shaped(x, [0, block, block, -1], image)
    spread = b.emit("transpose2", cells, axis=[0, 3, 4, 1, 5, 2])
    side = b.number(block)
    shaped(spread, [0, -1], b.emit("elementwise_div", image, side), out)
    return True


@rewrite("data_norm")
def _data_norm(b: Builder, op: Op) -> bool:
    if not b.modern:
        return False
    (x,), (out,), count = op.input("X"), op.output("Y"), op.input("BatchSize")
    centred = b.emit("elementwise_sub", x, b.emit("elementwise_div", op.input("BatchSum"), count))
    factor = b.emit("sqrt", b.emit("elementwise_div", count, op.input("BatchSquareSum")))
    y = b.emit("elementwise_mul", centred, factor)
    if op.attr("enable_scale_and_shift"):
        y = b.emit("elementwise_mul", y, op.input("scale_w"))
        y = b.emit("elementwise_add", y, op.input("bias"))
    if (width := op.attr("slot_dim")) > 0:
        slots, y = (b.emit("reshape2", each, shape=[0, -1, width]) for each in (x, y))
        first = b.emit("abs", b.part(slots, 2, 0, 1))
        y = b.emit("elementwise_mul", y, b.compare("greater_equal", first, 1e-7))
    b.emit("reshape2", y, out=out, shape=[0, -1])
    return True
