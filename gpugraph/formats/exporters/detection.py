"""Detection operators have the slots of both Paddle 1.8 and 2. A file gets those of its target."""

from __future__ import annotations

from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.exporters.builder import Builder, Inexpressible
from gpugraph.graph.program import Op
from gpugraph.ops.operator import OPERATORS

#: The operators, and the slots and attributes of others, that came with Paddle 2.
MODERN_OPERATORS = frozenset({"generate_proposals_v2", "nms"})
MODERN_PARTS = {
    "roi_align": {"RoisNum", "aligned"},
    "roi_pool": {"RoisNum"},
    "psroi_pool": {"RoisNum"},
    "distribute_fpn_proposals": {"RoisNum", "MultiLevelRoIsNum", "pixel_offset"},
    "collect_fpn_proposals": {"RoisNum", "MultiLevelRoIsNum"},
}
_CLASSIC_PARTS = {
    "roi_align": {"RoisLod"},
    "roi_pool": {"RoisLod"},
    "generate_proposals": {"RpnRoisLod"},
}


def for_target(b: Builder, op: Op) -> Op:
    """A finished operator without what the target lacks, provided that it goes unused."""
    target = "Paddle 2" if b.modern else "Paddle 1.8"
    advice = "save it to a folder" if b.modern else "save it to a .pdmodel path"
    if op.type in MODERN_OPERATORS and not b.modern:
        raise Inexpressible(f"{target} lacks it; {advice}")
    if op.type == "yolov3_loss" and len(set(b.shape(op.input("X")[0])[2:])) > 1:
        raise Inexpressible(f"{target} takes its grid to be square")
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
