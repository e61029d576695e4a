"""`paddle.fluid.contrib`."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.contrib import (
    extend_optimizer,
    layers,
    memory_usage_calc,
    mixed_precision,
    model_stat,
    op_frequence,
    reader,
)
from gpugraph.fluid.contrib.extend_optimizer import extend_with_decoupled_weight_decay
from gpugraph.fluid.contrib.layers import (
    BasicGRUUnit,
    BasicLSTMUnit,
    basic_gru,
    basic_lstm,
    ctr_metric_bundle,
    fused_embedding_seq_pool,
    partial_concat,
    partial_sum,
    shuffle_batch,
    tdm_child,
)
from gpugraph.fluid.contrib.memory_usage_calc import memory_usage
from gpugraph.fluid.contrib.mixed_precision import AutoMixedPrecisionLists, decorate
from gpugraph.fluid.contrib.model_stat import summary
from gpugraph.fluid.contrib.op_frequence import op_freq_statistic
from gpugraph.fluid.contrib.reader import distributed_batch_reader

__all__ = [
    "AutoMixedPrecisionLists",
    "BasicGRUUnit",
    "BasicLSTMUnit",
    "basic_gru",
    "basic_lstm",
    "ctr_metric_bundle",
    "decorate",
    "distributed_batch_reader",
    "extend_optimizer",
    "extend_with_decoupled_weight_decay",
    "fused_embedding_seq_pool",
    "layers",
    "memory_usage",
    "memory_usage_calc",
    "mixed_precision",
    "model_stat",
    "op_freq_statistic",
    "op_frequence",
    "partial_concat",
    "partial_sum",
    "reader",
    "shuffle_batch",
    "summary",
    "tdm_child",
]
__getattr__ = _namespace.explain_missing(__name__)
