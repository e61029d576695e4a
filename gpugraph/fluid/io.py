"""Saves and loads programs and their variables, and offers the readers and loaders of data."""

from gpugraph.batch import batch
from gpugraph.fluid import _namespace
from gpugraph.fluid._checkpoints import _clone_var_in_block_ as _clone_var_in_block_
from gpugraph.fluid._checkpoints import (
    get_parameter_value,
    get_parameter_value_by_name,
    get_program_parameter,
    get_program_persistable_vars,
    is_belong_to_optimizer,
    is_parameter,
    is_persistable,
    load,
    load_params,
    load_persistables,
    load_program_state,
    load_vars,
    save,
    save_params,
    save_persistables,
    save_vars,
    set_program_state,
)
from gpugraph.fluid._inference_models import load_inference_model, save_inference_model
from gpugraph.fluid.dataloader import BatchSampler, Dataset, IterableDataset, get_worker_info
from gpugraph.fluid.reader import DataLoader, PyReader, default_collate_fn
from gpugraph.reader.decorator import (
    ComposeNotAligned,
    buffered,
    cache,
    chain,
    compose,
    firstn,
    map_readers,
    multiprocess_reader,
    shuffle,
    xmap_readers,
)
from gpugraph.static.ends import append_fetch_ops, prepend_feed_ops

__all__ = [
    "BatchSampler",
    "ComposeNotAligned",
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "PyReader",
    "append_fetch_ops",
    "batch",
    "buffered",
    "cache",
    "chain",
    "compose",
    "default_collate_fn",
    "firstn",
    "get_parameter_value",
    "get_parameter_value_by_name",
    "get_program_parameter",
    "get_program_persistable_vars",
    "get_worker_info",
    "is_belong_to_optimizer",
    "is_parameter",
    "is_persistable",
    "load",
    "load_inference_model",
    "load_params",
    "load_persistables",
    "load_program_state",
    "load_vars",
    "map_readers",
    "multiprocess_reader",
    "prepend_feed_ops",
    "save",
    "save_inference_model",
    "save_params",
    "save_persistables",
    "save_vars",
    "set_program_state",
    "shuffle",
    "xmap_readers",
]
__getattr__ = _namespace.explain_missing(__name__)
