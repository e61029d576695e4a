"""`paddle.v2`, as far as it takes to turn a trained model into one file and to run that."""

from gpugraph.v2 import activation, attr, data_type, layer, networks, parameters, pooling, topology
from gpugraph.v2._merging import load_merged_model, merge_v2_model
from gpugraph.v2._output import LayerOutput, reset_parser
from gpugraph.v2.layer import (
    addto_layer,
    batch_norm_layer,
    concat_layer,
    data_layer,
    dropout_layer,
    fc_layer,
    img_cmrnorm_layer,
    img_conv_layer,
    img_pool_layer,
)
from gpugraph.v2.parameters import Parameters
from gpugraph.v2.topology import Topology

__all__ = [
    "LayerOutput",
    "Parameters",
    "Topology",
    "activation",
    "addto_layer",
    "attr",
    "batch_norm_layer",
    "concat_layer",
    "data_layer",
    "data_type",
    "dropout_layer",
    "fc_layer",
    "img_cmrnorm_layer",
    "img_conv_layer",
    "img_pool_layer",
    "init",
    "layer",
    "load_merged_model",
    "merge_v2_model",
    "networks",
    "parameters",
    "pooling",
    "reset_parser",
    "topology",
]


def init(**settings: object) -> None:
    """Set up v2's trainer. Its settings, such as `use_gpu`, change no network and no file."""
