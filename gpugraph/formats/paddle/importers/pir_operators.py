"""Gives PIR's operators the types, slots and attributes that they have in a ProgramDesc."""

from __future__ import annotations

import reprlib
from typing import Any, NamedTuple

from gpugraph.core.dtypes import VAR_TYPES, VarType
from gpugraph.formats.paddle.importers.builder import Unsupported
from gpugraph.formats.paddle.importers.explanations import unknown
from gpugraph.graph.program import Op


class _Row(NamedTuple):
    type: str
    #: In order. One in lower case is an attribute that PIR passes as a value; `-` is not read.
    inputs: str = "X"
    outputs: str = "Out"
    #: Attributes to rename, as `theirs:ours`.
    attrs: str = ""
    #: Attributes that the PIR type implies.
    implied: tuple[tuple[str, Any], ...] = ()


_UNARY = """abs assign bitwise_not ceil cos elu erf exp floor gelu log log_softmax logical_not
    logsigmoid pixel_shuffle channel_shuffle reciprocal relu relu6 round rsqrt sigmoid sign silu
    sin softmax softplus softsign sqrt square swish tanh flip unbind p_norm selu tanh_shrink
    celu logsumexp maxout pixel_unshuffle thresholded_relu acos asin atan log1p stanh is_empty
    log2 log10 tan sinh cosh expm1 trunc logit shard_index clip_by_norm acosh asinh atanh angle
    lgamma digamma cumprod logcumsumexp cholesky matrix_power multi_dot renorm frame overlap_add
    erfinv bernoulli gumbel_softmax real imag conj as_real as_complex fft_r2c fft_c2c fft_c2r"""
_BINARY = """bitwise_and bitwise_or bitwise_xor bmm equal greater_equal greater_than less_equal
    less_than logical_and logical_or logical_xor not_equal dot kron dist copysign equal_all solve
    triangular_solve cholesky_solve bitwise_left_shift bitwise_right_shift trunc_divide swiglu
    reduce_as complex fill_diagonal_tensor"""
_ELEMENTWISE = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "maximum": "max",
    "minimum": "min",
    "remainder": "mod",
    "floor_divide": "floordiv",
    "elementwise_pow": "pow",
    **{name: name for name in ("fmax", "fmin", "heaviside")},
}
_RESIZING = "nearest linear bilinear bicubic trilinear"
_LAYOUT = "data_format:data_layout"
_STATISTICS = "X Mean Variance Scale Bias", "Y MeanOut VarianceOut SavedMean SavedVariance Reserve"

_ROWS = {
    **{name: _Row(name) for name in _UNARY.split()},
    **{name: _Row(name, "X Y") for name in _BINARY.split()},
    **{name: _Row(f"elementwise_{how}", "X Y") for name, how in _ELEMENTWISE.items()},
    **{
        how: _Row(f"reduce_{how}", "X dim", attrs="axis:dim keepdim:keep_dim dtype:out_dtype")
        for how in ("sum", "mean", "prod", "max", "min", "all", "any", "amax", "amin")
    },
    **{
        name: _Row(name, "Input Filter", "Output")
        for name in ("conv2d", "depthwise_conv2d", "conv3d", "conv3d_transpose")
    },
    **{
        name: _Row(name, "Input Filter output_size", "Output")
        for name in ("conv2d_transpose", "depthwise_conv2d_transpose")
    },
    **{
        name: _Row(f"{name}_v2", "X OutSize SizeTensor Scale", attrs=_LAYOUT)
        for name in (f"{how}_interp" for how in _RESIZING.split())
    },
    # Constants
    "full": _Row("fill_constant", ""),
    "full_with_tensor": _Row("fill_constant", "value shape"),
    "full_like": _Row("fill_any_like", "X value"),
    "full_int_array": _Row("assign_value", "", attrs="value:values"),
    "full_batch_size_like": _Row("fill_constant_batch_size_like", "Input"),
    "assign_value": _Row("assign_value", "-"),
    "arange": _Row("range", "Start End Step"),
    "linspace": _Row("linspace", "Start Stop Num"),
    "shape": _Row("shape", "Input"),
    "shape64": _Row("shape", "Input", implied=(("dtype", int(VarType.INT64)),)),
    "numel": _Row("size", "Input"),
    "empty": _Row("fill_constant", "shape"),
    "empty_like": _Row("fill_any_like"),
    "fill": _Row("fill_any_like", "X value"),
    "logspace": _Row("logspace", "Start Stop Num Base"),
    "range_v2": _Row("range", "Start End Step"),
    **{name: _Row(name, "", "out") for name in ("tril_indices", "triu_indices")},
    # Random numbers
    "uniform": _Row("uniform_random", "shape min max"),
    "gaussian": _Row("gaussian_random", "shape"),
    "randint": _Row("randint", "shape"),
    "randperm": _Row("randperm", ""),
    "multinomial": _Row("multinomial", "X num_samples"),
    # Matrices
    "inverse": _Row("inverse", "Input", "Output"),
    "det": _Row("determinant", "Input"),
    "slogdet": _Row("slogdeterminant", "Input"),
    "baddbmm": _Row("baddbmm", "Input X Y"),
    "diagonal": _Row("diagonal", "Input"),
    "linear_v2": _Row("linear_v2", "X W Bias"),
    "matmul_with_flatten": _Row("mul", "X Y"),
    # Order and counts
    **{name: _Row(name, "x", "out indices") for name in ("cummax", "cummin")},
    **{name: _Row(name, outputs="Out Indices") for name in ("kthvalue", "mode")},
    **{name: _Row(name, outputs="Out MedianIndex") for name in ("median", "nanmedian")},
    "searchsorted": _Row("searchsorted", "SortedSequence Values"),
    "unique_consecutive": _Row("unique_consecutive", outputs="Out Index Counts"),
    "bincount": _Row("bincount", "X Weights minlength"),
    "histogram": _Row("histogram", "X Weight"),
    # Graphs
    "segment_pool": _Row("segment_pool", "X SegmentIds", "Out SummedIds"),
    "send_u_recv": _Row("graph_send_recv", "X Src_index Dst_index out_size", "Out Dst_count"),
    "send_ue_recv": _Row("graph_send_ue_recv", "X Y Src_index Dst_index out_size", "Out Dst_count"),
    "send_uv": _Row("graph_send_uv", "x y src_index dst_index", "out"),
    # Arithmetic
    "atan2": _Row("atan2", "X1 X2"),
    "gammaln": _Row("lgamma"),
    "isclose": _Row("isclose", "Input Other rtol atol"),
    "rint": _Row("round"),
    "rrelu": _Row("rrelu", outputs="Out Noise"),
    "print": _Row("print", "In"),
    "assert": _Row("assert", "- -", ""),
    "add_n": _Row("sum"),
    "cast": _Row("cast", attrs="dtype:out_dtype"),
    "clip": _Row("clip", "X min max"),
    "dropout": _Row(
        "dropout", "X Seed dropout_prob", "Out Mask", "mode:dropout_implementation p:dropout_prob"
    ),
    "hardshrink": _Row("hard_shrink"),
    "hardsigmoid": _Row("hard_sigmoid"),
    "hardswish": _Row("hard_swish"),
    "hardtanh": _Row("brelu"),
    "leaky_relu": _Row("leaky_relu", attrs="negative_slope:alpha"),
    "matmul": _Row("matmul_v2", "X Y", attrs="transpose_x:trans_x transpose_y:trans_y"),
    "mish": _Row("mish", attrs="lambda:threshold"),
    "pow": _Row("pow", attrs="y:factor"),
    "prelu": _Row("prelu", "X Alpha"),
    "scale": _Row("scale", "X scale"),
    "share_data": _Row("assign"),
    "softshrink": _Row("softshrink", attrs="threshold:lambda"),
    "argmax": _Row("arg_max", "X axis"),
    "argmin": _Row("arg_min", "X axis"),
    "argsort": _Row("argsort", outputs="Out Indices"),
    "cumsum": _Row("cumsum", "X axis"),
    "topk": _Row("top_k_v2", "X k", "Out Indices"),
    "addmm": _Row("addmm", "Input X Y", attrs="alpha:Alpha beta:Beta"),
    "allclose": _Row("allclose", "Input Other rtol atol"),
    "cross": _Row("cross", "X Y", attrs="axis:dim"),
    "diag": _Row("diag_v2"),
    "diag_embed": _Row("diag_embed", "Input"),
    "einsum": _Row("einsum", "Operands", "Out InnerCache XShape"),
    "eye": _Row("eye", "num_rows num_columns"),
    "frobenius_norm": _Row("frobenius_norm", "X dim"),
    "increment": _Row("increment", attrs="value:step"),
    "norm": _Row("norm", outputs="Out Norm"),
    "trace": _Row("trace", "Input"),
    **{name: _Row(f"{name}_v2") for name in ("isnan", "isinf", "isfinite")},
    "lerp": _Row("lerp", "X Y Weight"),
    "mv": _Row("mv", "X Vec"),
    # Selection
    "index_add": _Row("index_add", "X Index AddValue"),
    "put_along_axis": _Row(
        "put_along_axis",
        "Input Index Value",
        "Result",
        "axis:Axis reduce:Reduce include_self:Include_self",
    ),
    "broadcast_tensors": _Row("broadcast_tensors"),
    "index_put": _Row("index_put", "x indices value", "out"),
    "sequence_mask": _Row("sequence_mask", "X maxlen", "Y", "max_len:maxlen"),
    "crop": _Row("crop_tensor", "X shape offsets"),
    "index_sample": _Row("index_sample", "X Index"),
    "masked_select": _Row("masked_select", "X Mask", "Y"),
    "multiplex": _Row("multiplex", "X Ids"),
    "nonzero": _Row("where_index", "Condition"),
    "repeat_interleave": _Row("repeat_interleave", attrs="repeats:Repeats axis:dim"),
    "repeat_interleave_with_tensor_index": _Row(
        "repeat_interleave", "X RepeatsTensor", attrs="axis:dim"
    ),
    "scatter": _Row("scatter", "X Ids Updates"),
    "scatter_nd_add": _Row("scatter_nd_add", "X Index Updates"),
    "unique": _Row("unique", outputs="Out Indices Index Counts"),
    # Movement
    "concat": _Row("concat", "X axis"),
    "embedding": _Row("lookup_table_v2", "Ids W", attrs="sparse:is_sparse"),
    "expand": _Row("expand_v2", "X shape"),
    "expand_as": _Row("expand_as_v2", "X Y"),
    "flatten": _Row("flatten_contiguous_range", outputs="Out XShape"),
    "gather": _Row("gather", "X Index axis"),
    "gather_nd": _Row("gather_nd", "X Index"),
    "index_select": _Row("index_select", "X Index", attrs="axis:dim"),
    "masked_fill": _Row("masked_fill", "X Mask Value"),
    "meshgrid": _Row("meshgrid"),
    "one_hot": _Row("one_hot_v2", "X depth"),
    "pad": _Row("pad", "X pad_value"),
    "pad3d": _Row("pad3d", "X paddings", attrs="pad_value:value"),
    "reshape": _Row("reshape2", "X shape", "Out XShape"),
    "roll": _Row("roll", "X shifts"),
    "set_value": _Row("set_value", "Input starts ends steps"),
    "set_value_with_tensor": _Row("set_value", "Input ValueTensor starts ends steps"),
    "slice": _Row("slice", "Input starts ends"),
    "split": _Row("split", "X sections axis"),
    "split_with_num": _Row("split", "X axis"),
    "squeeze": _Row("squeeze2", "X axes", "Out XShape"),
    "stack": _Row("stack", outputs="Y"),
    "strided_slice": _Row("strided_slice", "Input starts ends strides"),
    "take_along_axis": _Row("take_along_axis", "Input Index", "Result", "axis:Axis"),
    "tile": _Row("tile", "X repeat_times"),
    "transpose": _Row("transpose2", attrs="perm:axis"),
    "tril": _Row("tril_triu", implied=(("lower", True),)),
    "triu": _Row("tril_triu", implied=(("lower", False),)),
    "unsqueeze": _Row("unsqueeze2", "X axes", "Out XShape"),
    "unstack": _Row("unstack", outputs="Y"),
    "where": _Row("where", "Condition X Y"),
    # Tensor arrays
    "create_array": _Row("create_array", ""),
    "array_write": _Row("write_to_array", "Array X I"),
    "array_read": _Row("read_from_array", "X I"),
    "array_pop": _Row("array_pop", outputs="Rest Out"),
    "array_length": _Row("lod_array_length"),
    "array_to_tensor": _Row("tensor_array_to_tensor", outputs="Out OutIndex"),
    "assign_array": _Row("assign"),
    "slice_array": _Row("slice", "Input starts ends"),
    "slice_array_dense": _Row("slice", "Input starts", implied=(("decrease_axis", [0]),)),
    "select_input": _Row("select_input", "Mask X"),
    "assign_out": _Row("assign", "X -"),
    # Layers
    "affine_channel": _Row("affine_channel", "X Scale Bias"),
    "batch_norm": _Row("batch_norm", *_STATISTICS, _LAYOUT),
    "sync_batch_norm": _Row("batch_norm", *_STATISTICS, _LAYOUT),
    "deformable_conv": _Row("deformable_conv", "Input Offset Filter Mask", "Output"),
    "grid_sample": _Row("grid_sampler", "X Grid", "Output"),
    "group_norm": _Row("group_norm", "X Scale Bias", "Y Mean Variance", _LAYOUT),
    "instance_norm": _Row("instance_norm", "X Scale Bias", "Y SavedMean SavedVariance"),
    "layer_norm": _Row("layer_norm", "X Scale Bias", "Y Mean Variance"),
    "pool2d": _Row("pool2d", "X ksize"),
    "max_pool2d_with_index": _Row("max_pool2d_with_index", "X", "Out Mask", "kernel_size:ksize"),
    "pool3d": _Row("pool3d", "X ksize", attrs="kernel_size:ksize"),
    "max_pool3d_with_index": _Row("max_pool3d_with_index", "X", "Out Mask", "kernel_size:ksize"),
    "affine_grid": _Row("affine_grid", "Theta output_shape", "Output"),
    "temporal_shift": _Row("temporal_shift"),
    **{name: _Row(name, outputs="Y") for name in ("fold", "unfold")},
    "unpool": _Row("unpool", "X Indices output_size", attrs="padding:paddings"),
    "unpool3d": _Row("unpool3d", "X Indices"),
    # A ProgramDesc's `rms_norm` is a fused kernel with other inputs.
    "rms_norm": _Row("root_mean_square_norm", "X Scale", "Y InvVar"),
    "lp_pool2d": _Row("lp_pool2d", "X ksize", attrs="kernel_size:ksize"),
    **{
        f"fractional_max_pool{axes}d": _Row("fractional_max_pool", outputs="Out Mask")
        for axes in (2, 3)
    },
    "bilinear": _Row("bilinear_tensor_product", "X Y Weight Bias"),
    "spectral_norm": _Row("spectral_norm", "Weight U V"),
    "viterbi_decode": _Row("viterbi_decode", "Input Transition Length", "Scores Path"),
    "cudnn_lstm": _Row(
        "cudnn_lstm",
        "Input InitH InitC W WeightList SequenceLength",
        "Out LastH LastC Reserve StateOut",
    ),
    "rnn": _Row(
        "rnn", "Input PreState WeightList SequenceLength -", "Out DropoutState State Reserve"
    ),
    "gather_tree": _Row("gather_tree", "Ids Parents"),
    # Quantisation
    **{
        name: _Row(name, outputs="Out OutScale")
        for scope in ("fake", "fake_channel_wise")
        for name in (f"{scope}_quantize_abs_max", f"{scope}_quantize_dequantize_abs_max")
    },
    **{
        name: _Row(name, "X InScale - -", "Out OutScale OutState OutAccum")
        for name in (
            "fake_quantize_range_abs_max",
            "fake_quantize_moving_average_abs_max",
            "fake_quantize_dequantize_moving_average_abs_max",
        )
    },
    **{
        name: _Row(name, "X Scale - - -", "Y OutState OutAccum OutScale")
        for name in ("quantize_linear", "dequantize_linear")
    },
    **{name: _Row(name, "X Scale") for name in ("fake_dequantize_max_abs", "dequantize_abs_max")},
    "fake_channel_wise_dequantize_max_abs": _Row(
        "fake_channel_wise_dequantize_max_abs", "X Scales"
    ),
    "dequantize_log": _Row("dequantize_log", "X Dict"),
    "moving_average_abs_max_scale": _Row(
        "moving_average_abs_max_scale", "X - -", "Out OutScale OutState OutAccum"
    ),
    # Losses
    "kldiv_loss": _Row("kldiv_loss", "X Target", "Loss"),
    "nll_loss": _Row("nll_loss", "X Label Weight", "Out Total_weight"),
    "warpctc": _Row("warpctc", "Logits Label LogitsLength LabelLength", "Loss WarpCTCGrad"),
    "hsigmoid_loss": _Row(
        "hierarchical_sigmoid", "X Label W Bias PathTable PathCode", "Out PreOut W_Out"
    ),
    "accuracy": _Row("accuracy", "Out Indices Label", "Accuracy Correct Total"),
    "bce_loss": _Row("bce_loss", "X Label"),
    "cross_entropy_with_softmax": _Row(
        "softmax_with_cross_entropy", "Logits Label", "Softmax Loss"
    ),
    "huber_loss": _Row("huber_loss", "X Y", "Out Residual"),
    "label_smooth": _Row("label_smooth", "X PriorDist"),
    "log_loss": _Row("log_loss", "Predicted Labels", "Loss"),
    "mean_all": _Row("mean"),
    "sigmoid_cross_entropy_with_logits": _Row(
        "sigmoid_cross_entropy_with_logits", "X Label PosWeight"
    ),
    # Detection
    "box_coder": _Row("box_coder", "PriorBox PriorBoxVar TargetBox", "OutputBox"),
    "distribute_fpn_proposals": _Row(
        "distribute_fpn_proposals", "FpnRois RoisNum", "MultiFpnRois MultiLevelRoIsNum RestoreIndex"
    ),
    "collect_fpn_proposals": _Row(
        "collect_fpn_proposals",
        "MultiLevelRois MultiLevelScores MultiLevelRoIsNum",
        "FpnRois RoisNum",
        "post_nms_topn:post_nms_topN",
    ),
    "generate_proposals": _Row(
        "generate_proposals_v2",
        "Scores BboxDeltas ImShape Anchors Variances",
        "RpnRois RpnRoiProbs RpnRoisNum",
        "pre_nms_top_n:pre_nms_topN post_nms_top_n:post_nms_topN",
    ),
    "nms": _Row("nms", "Boxes", "KeepBoxesIdxs", "threshold:iou_threshold"),
    "psroi_pool": _Row("psroi_pool", "X ROIs RoisNum"),
    "roi_align": _Row("roi_align", "X ROIs RoisNum"),
    "roi_pool": _Row("roi_pool", "X ROIs RoisNum", "Out Argmax"),
    "matrix_nms": _Row("matrix_nms", "BBoxes Scores", "Out Index RoisNum"),
    "multiclass_nms3": _Row("multiclass_nms3", "BBoxes Scores RoisNum", "Out Index NmsRoisNum"),
    "prior_box": _Row("prior_box", "Input Image", "Boxes Variances"),
    "yolo_box": _Row("yolo_box", "X ImgSize", "Boxes Scores"),
}
_DTYPES = {dtype.name: int(number) for dtype, number in VAR_TYPES.items()}
_DTYPES |= {"complex64": 23, "complex128": 24}


def _dtype_number(name: Any) -> int:
    if isinstance(name, str) and name.startswith("Undefined"):
        return -1
    if not isinstance(name, str) or name not in _DTYPES:
        raise Unsupported(f"the element type {reprlib.repr(name)} is not supported")
    return _DTYPES[name]


def named(op: Op) -> Op:
    """`op` as in a ProgramDesc."""
    row = _ROWS.get(op.type.removesuffix("_"))
    if row is None:
        raise unknown(op.type)
    slots, results = row.inputs.split(), row.outputs.split()
    if len(op.inputs) > len(slots) or len(op.outputs) > len(results):
        raise Unsupported("this release of Paddle gives it more inputs or outputs than 3.3 does")
    renames = dict(pair.split(":") for pair in row.attrs.split())
    attrs = dict(row.implied)
    for name, value in op.attrs.items():
        attrs[renames.get(name, name)] = _dtype_number(value) if name.endswith("dtype") else value
    given = zip(slots, op.inputs.values(), strict=False)
    inputs = {slot: names for slot, names in given if names and slot != "-"}
    return Op(row.type, inputs, dict(zip(results, op.outputs.values(), strict=False)), attrs)
