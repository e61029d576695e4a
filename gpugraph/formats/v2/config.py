"""The messages that describe a v2 network, and the shapes that they imply."""

from __future__ import annotations

import math
from typing import Any

from gpugraph.errors import FormatError
from gpugraph.formats.files import printable
from gpugraph.formats.messages import Schema

# The settings of layers that we do not know are declared as bytes, and so kept as they came.
_TABLE = {
    "ModelConfig": (
        "1 type string!=nn; 2 layers LayerConfig*; 3 parameters ParameterConfig*; "
        "4 input_layer_names string*; 5 output_layer_names string*; 6 evaluators bytes*; "
        "8 sub_models SubModelConfig*; 9 external_config bytes"
    ),
    "LayerConfig": (
        "1 name string!; 2 type string!; 3 size u64; 4 active_type string; "
        "5 inputs LayerInputConfig*; 6 bias_parameter_name string; 7 num_filters u32; "
        "8 shared_biases bool; 9 partial_sum u32; 10 drop_rate double; 11 num_classes u32; "
        "12 device i32=-1; 13 reversed bool; 14 active_gate_type string; "
        "15 active_state_type string; 16 num_neg_samples i32=10; "
        "17 neg_sampling_dist double* packed; 19 output_max_index bool; "
        "21 softmax_selfnorm_alpha double=0.1; 24 directions bool*; 25 norm_by_times bool; "
        "26 coeff double=1.0; 27 average_strategy string; 28 error_clipping_threshold double; "
        "29 operator_confs bytes*; 30 NDCG_num i32; 31 max_sort_size i32; 32 slope double; "
        "33 intercept double; 34 cos_scale double; 36 data_norm_strategy string; "
        "37 bos_id u32; 38 eos_id u32; 39 beam_size u32; 40 select_first bool; "
        "41 trans_type string=non-seq; 42 selective_fc_pass_generation bool; "
        "43 has_selected_colums bool=true; 44 selective_fc_full_mul_ratio double=0.02; "
        "45 selective_fc_parallel_plain_mul_thread_num u32; 46 use_global_stats bool; "
        "47 moving_average_fraction double=0.9; 48 bias_size u32; 49 user_arg string; "
        "50 height u64; 51 width u64; 52 blank u32; 53 seq_pool_stride i32=-1; 54 axis i32=2; "
        "55 offset u32*; 56 shape u32*; 57 delta double=1.0; 58 depth u64=1; "
        "59 reshape_conf bytes; 60 epsilon double=1e-05; 61 factor_size u32"
    ),
    "LayerInputConfig": (
        "1 input_layer_name string!; 2 input_parameter_name string; 3 conv_conf ConvConfig; "
        "4 pool_conf PoolConfig; 5 norm_conf NormConfig; 6 proj_conf ProjectionConfig; "
        "7 block_expand_conf bytes; 8 image_conf ImageConfig; 9 input_layer_argument string; "
        "10 bilinear_interp_conf bytes; 11 maxout_conf bytes; 12 spp_conf bytes; "
        "13 priorbox_conf bytes; 14 pad_conf bytes; 15 row_conv_conf bytes; "
        "16 multibox_loss_conf bytes; 17 detection_output_conf bytes; 18 clip_conf bytes; "
        "19 scale_sub_region_conf bytes; 20 roi_pool_conf bytes; 21 upsample_conf bytes"
    ),
    "ConvConfig": (
        "1 filter_size u32!; 2 channels u32!; 3 stride u32!; 4 padding u32!; 5 groups u32!; "
        "6 filter_channels u32!; 7 output_x u32!; 8 img_size u32!; 9 caffe_mode bool!=true; "
        "10 filter_size_y u32!; 11 padding_y u32!; 12 stride_y u32!; 13 output_y u32; "
        "14 img_size_y u32; 15 dilation u32=1; 16 dilation_y u32=1; 17 filter_size_z u32=1; "
        "18 padding_z u32=1; 19 stride_z u32=1; 20 output_z u32=1; 21 img_size_z u32=1"
    ),
    "PoolConfig": (
        "1 pool_type string!; 2 channels u32!; 3 size_x u32!; 4 start u32; 5 stride u32!=1; "
        "6 output_x u32!; 7 img_size u32!; 8 padding u32; 9 size_y u32; 10 stride_y u32; "
        "11 output_y u32; 12 img_size_y u32; 13 padding_y u32; 14 size_z u32=1; "
        "15 stride_z u32=1; 16 output_z u32=1; 17 img_size_z u32=1; 18 padding_z u32=1; "
        "19 exclude_mode bool"
    ),
    "ImageConfig": ("2 channels u32!; 8 img_size u32!; 9 img_size_y u32; 10 img_size_z u32=1"),
    "NormConfig": (
        "1 norm_type string!; 2 channels u32!; 3 size u32!; 4 scale double!; 5 pow double!; "
        "6 output_x u32!; 7 img_size u32!; 8 blocked bool; 9 output_y u32; 10 img_size_y u32"
    ),
    "ProjectionConfig": (
        "1 type string!; 2 name string!; 3 input_size u64!; 4 output_size u64!; "
        "5 context_start i32; 6 context_length i32; 7 trainable_padding bool; "
        "8 conv_conf ConvConfig; 9 num_filters i32; 11 offset u64; 12 pool_conf PoolConfig; "
        "13 slices bytes*"
    ),
    "ParameterConfig": (
        "1 name string!; 2 size u64!; 3 learning_rate double=1.0; 4 momentum double; "
        "5 initial_mean double; 6 initial_std double=0.01; 7 decay_rate double; "
        "8 decay_rate_l1 double; 9 dims u64*; 10 device i32=-1; 11 initial_strategy i32; "
        "12 initial_smart bool; 13 num_batches_regularization i32=1; 14 is_sparse bool; "
        "15 format string; 16 sparse_remote_update bool; "
        "17 gradient_clipping_threshold double; 18 is_static bool; 19 para_id u64; "
        "20 update_hooks ParameterUpdaterHookConfig*; 21 need_compact bool; "
        "22 sparse_update bool; 23 is_shared bool; 24 parameter_block_size u64"
    ),
    "ParameterUpdaterHookConfig": ("1 type string!; 2 sparsity_ratio double=0.6"),
    "SubModelConfig": (
        "1 name string!; 2 layer_names string*; 3 input_layer_names string*; "
        "4 output_layer_names string*; 5 evaluator_names string*; "
        "6 is_recurrent_layer_group bool; 7 reversed bool; 8 memories bytes*; "
        "9 in_links bytes*; 10 out_links bytes*; 11 generator bytes; 12 target_inlinkid i32"
    ),
    "TrainerConfig": ("1 model_config ModelConfig!"),
}
V2 = Schema("gpugraph_v2", _TABLE)

MOST_AXES = 9


def shape_of(parameter: Any, source: object) -> tuple[int, ...]:
    """A ParameterConfig's shape. Filters and batch norm scales state none, and count as a row."""
    name, shape = printable(parameter.name), tuple(parameter.dims) or (1, parameter.size)
    if parameter.is_sparse:
        raise FormatError(f"{source}: {name} is a sparse parameter, which is not supported")
    if len(shape) > MOST_AXES:
        raise FormatError(f"{source}: {name} has {len(shape)} axes; the limit is {MOST_AXES}")
    if math.prod(shape) != parameter.size or not parameter.size:
        raise FormatError(f"{source}: {name} has shape {list(shape)} but size {parameter.size}")
    return shape


def positions(length: int, window: int, padding: int, stride: int, round_up: bool) -> int:
    """How many windows fit along one axis of an image."""
    room = length + 2 * padding - window
    return 1 + (-(-room // stride) if round_up else room // stride)
