"""Finds pretrained weights and puts them into a network."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.display import printable
from gpugraph.errors import ArgumentTypeError, DownloadError, FormatError, WeightsError
from gpugraph.fluid.dygraph import Layer
from gpugraph.fluid.dygraph._matching import match, stored_name
from gpugraph.formats.weights.checkpoints import StateDict
from gpugraph.formats.weights.contents import Contents
from gpugraph.formats.weights.loading import completed, contents
from gpugraph.weights import group_for

Pretrained = bool | str | os.PathLike[str] | None
Weights = dict[str, NDArray[Any]]

#: What `pretrained=True` loads: only weights that the tests compare with float64.
_TESTED = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
_FILE = "model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pdparams", ".npz", ".pth", ".pt", ".bin", ".tar", ".gz", ".zip")
_STATISTICS = {"running_mean": "_mean", "running_var": "_variance"}


def download(repository: str, filename: str) -> Path:
    """A file from the Hugging Face hub, or from its cache."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise DownloadError(
            f"downloading {repository} needs the hub extra: pip install huggingface_hub"
        ) from None
    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = str(error).strip().partition("\n")[0]
        raise DownloadError(
            f"cannot download {filename} of {repository} ({type(error).__name__}: {cause})"
        ) from error


def _is_hub_name(text: str) -> bool:
    return bool(_HUB_NAME.fullmatch(text)) and not text.lower().endswith(_FILE_SUFFIXES)


def _locate(model: str, pretrained: Pretrained) -> Path:
    if pretrained is True:
        if model not in _TESTED:
            raise WeightsError(
                f"{model} has no tested weights, so pretrained=True is not offered; pass a "
                f"weight file or a hub name, or use {' or '.join(_TESTED)}"
            )
        return download(_TESTED[model], _FILE)
    if not isinstance(pretrained, str | os.PathLike):
        raise ArgumentTypeError(
            f"pretrained must be True, a path or a hub name, not {pretrained!r}"
        )
    path = completed(pretrained)
    if not path.exists():
        if isinstance(pretrained, str) and _is_hub_name(pretrained):
            return download(pretrained, _FILE)
        raise WeightsError(f"there is no weight file at {path}")
    return path


def _read(path: Path) -> Contents:
    try:
        return contents(path)
    except FormatError as error:
        raise WeightsError(f"cannot read the weights: {error}") from None


def _in_our_names(weights: Weights, head: str) -> Weights:
    """PyTorch's checkpoints name the statistics differently, and transpose dense weights."""
    from_pytorch = any(key.endswith(".running_mean") for key in weights)
    renamed = {}
    for key, array in weights.items():
        path, _, name = key.rpartition(".")
        if name != "num_batches_tracked":
            array = array.T if from_pytorch and key == f"{head}.weight" else array
            key = f"{path}.{_STATISTICS[name]}" if name in _STATISTICS else key
            renamed[key] = array.astype(np.float32, copy=False)
    return renamed


def build(model: str, make: Callable[[], Layer], head: str, pretrained: Pretrained) -> Layer:
    """`make()`, with the weights that `pretrained` names. `head` is the last dense layer's path."""
    if pretrained is None or pretrained is False:
        return make()
    path = _locate(model, pretrained)
    found = _read(path)
    layer = make()
    own = layer.state_dict()
    arrays, names = found.within(group_for(own, found, path))
    arrays = _in_our_names(arrays, head)
    keys = match(own, arrays, names, by_path=True, by_variable=True)
    table = {name: stored_name(name, key, names) for name, key in keys.items()}
    weights = StateDict(
        {name: arrays[key] for name, key in keys.items()},
        names={name: variable for name, variable in table.items() if variable},
    )
    if extra := sorted(arrays.keys() - keys.values()):
        raise WeightsError(
            f"{path} does not hold {model} weights in Paddle's, timm's or torchvision's names: "
            f"{len(extra)} of its tensors, such as {printable(extra[0])}, have no place in it"
        )
    bias = f"{head}.bias"
    if bias in weights and weights[bias].shape != own[bias]._shape:
        warnings.warn(
            f"the weights have {weights[bias].size} classes, not {own[bias]._shape[0]}, so {head} "
            "starts from random values",
            stacklevel=3,
        )
        weights |= {key: own[key].numpy() for key in (bias, f"{head}.weight")}
    try:
        layer.set_dict(weights)
    except WeightsError as error:
        raise WeightsError(f"{path} does not fit {model}; {error}") from None
    return layer
