"""The rank and element type of each operator's result, which a file need not state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpugraph.core.dtypes import VarType, var_type

#: More axes than any tensor has.
HIGHEST = 32

Rule = Callable[[Sequence[int], Mapping[str, Any]], int]
_COMPARISONS = ("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal")


def _reduced(ranks: Sequence[int], attrs: Mapping[str, Any]) -> int:
    if attrs["keep_dim"]:
        return ranks[0]
    return 1 if attrs["reduce_all"] else max(ranks[0] - len(attrs["dim"]), 1)


def _each(types: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(types.split(), rule)


#: Any other result has the highest rank among the inputs.
_RULES: dict[str, Rule] = {
    **_each("shape range mean accuracy", lambda r, a: 1),
    **_each("flatten2 multiclass_nms multiclass_nms2 matrix_nms", lambda r, a: 2),
    **_each("generate_proposals generate_proposals_v2 locality_aware_nms", lambda r, a: 2),
    **_each("retinanet_detection_output", lambda r, a: 2),
    "im2sequence": lambda r, a: 2,
    **_each("nms yolov3_loss", lambda r, a: 1),
    **_each("lod_reset sequence_expand", lambda r, a: r[0]),
    "density_prior_box": lambda r, a: 2 if a["flatten_to_2d"] else 4,
    **_each("yolo_box box_coder", lambda r, a: 3),
    **_each("unfold fsp", lambda r, a: 3),
    **_each("affine_grid tree_conv", lambda r, a: 4),
    "bilinear_tensor_product": lambda r, a: 2,
    **_each("stack one_hot_v2", lambda r, a: r[0] + 1),
    **_each("gather prelu", lambda r, a: r[0]),
    **_each("arg_max arg_min", lambda r, a: r[0] - (not a["keepdims"])),
    **_each("slice strided_slice", lambda r, a: max(r[0] - len(a["decrease_axis"]), 1)),
    **_each("isnan isinf isfinite allclose is_empty size dist linspace randperm", lambda r, a: 1),
    **_each("sampling_id", lambda r, a: 1),
    **_each("where_index eye diag cos_sim", lambda r, a: 2),
    **_each("crop crop_tensor random_crop index_select scatter scatter_nd_add", lambda r, a: r[0]),
    **_each("diag_embed hash", lambda r, a: r[0] + 1),
    **_each("chunk_eval mean_iou", lambda r, a: 1),
    **_each("linear_chain_crf crf_decoding warpctc edit_distance smooth_l1_loss", lambda r, a: 2),
    "sequence_mask": lambda r, a: r[0] + 1,
    "label_smooth": lambda r, a: r[0],
    "kldiv_loss": lambda r, a: r[0] if a["reduction"] == "none" else 1,
    "nll_loss": lambda r, a: r[0] - 1 if a["reduction"] == "none" else 1,
    "trace": lambda r, a: max(r[0] - 2, 1),
    "meshgrid": lambda r, a: len(r),
    "unstack": lambda r, a: r[0] - 1,
    "unsqueeze2": lambda r, a: r[0] + len(a["axes"]),
    "squeeze2": lambda r, a: r[0] - len(a["axes"]),
    "lookup_table_v2": lambda r, a: r[1] + 1,
    "mul": lambda r, a: a["x_num_col_dims"] + r[1] - a["y_num_col_dims"],
    "matmul": lambda r, a: max(max(r) - (min(r) == 1), 1),
}


def rank(type: str, ranks: Sequence[int], attrs: Mapping[str, Any]) -> int:
    if "shape" in attrs and type not in _RULES:
        found = len(attrs["shape"])
    elif type.startswith("reduce_"):
        found = _reduced(ranks, attrs)
    else:
        found = _RULES[type](ranks, attrs) if type in _RULES else max(ranks)
    return min(found, HIGHEST)


def dtype(type: str, slot: str, dtypes: Sequence[VarType], attrs: Mapping[str, Any]) -> VarType:
    if type in _COMPARISONS or type in ("isnan", "isinf", "isfinite", "allclose", "is_empty"):
        return VarType.BOOL
    if type in ("where_index", "size", "sampling_id"):
        return VarType.INT64
    if slot in ("ViterbiPath", "SequenceNum", "Samples") or slot.endswith(("Chunks", "Labels")):
        return VarType.INT64
    if type in ("chunk_eval", "edit_distance", "mean_iou"):
        return VarType.INT32 if slot in ("OutWrong", "OutCorrect") else VarType.FP32
    if type.startswith("unique"):
        return dtypes[0] if slot == "Out" else var_type(attrs["dtype"])
    if type in ("arg_max", "arg_min") or slot == "Indices":
        return VarType.INT64
    if slot == "Mask" and "pool" in type:
        return VarType.INT32
    if slot in ("Argmax", "KeepBoxesIdxs", "RpnRoisLod"):
        return VarType.INT64
    if slot.lower().endswith(("roisnum", "matchindices")) or slot == "RestoreIndex":
        return VarType.INT32
    if type == "shape" or slot in ("Index", "Correct", "Total"):
        return VarType.INT32
    if (stated := attrs.get("dtype", attrs.get("out_dtype", -1))) != -1:
        return var_type(stated)
    return dtypes[type == "where"]
