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

from gpugraph.errors import ArgumentTypeError, DownloadError, WeightsError
from gpugraph.fluid.dygraph import Layer

Pretrained = bool | str | os.PathLike[str] | None
Weights = dict[str, NDArray[Any]]

#: What `pretrained=True` loads: only weights that the tests compare with float64.
_TESTED = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
_FILE = "model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pdparams", ".npz", ".pth", ".pt", ".bin")
_STATISTICS = {"running_mean": "_mean", "running_var": "_variance"}


def download(repository: str, filename: str) -> Path:
    """A file from the Hugging Face hub, or from its cache."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise DownloadError(
            f"downloading {repository} needs the hub extra: pip install huggingface_hub pillow"
        ) from None
    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = str(error).strip().partition("\n")[0]
        raise DownloadError(
            f"cannot download {filename} of {repository} ({type(error).__name__}: {cause})"
        ) from error


def _is_hub_name(text: str) -> bool:
    return bool(_HUB_NAME.fullmatch(text)) and not (
        text.endswith(_FILE_SUFFIXES) or Path(text).exists()
    )


def _locate(model: str, pretrained: Pretrained) -> Path:
    if pretrained is True:
        if model not in _TESTED:
            raise WeightsError(
                f"{model} has no tested weights, so pretrained=True is not offered; pass a "
                f"safetensors file or a hub name, or use {' or '.join(_TESTED)}"
            )
        return download(_TESTED[model], _FILE)
    if not isinstance(pretrained, str | os.PathLike):
        raise ArgumentTypeError(
            f"pretrained must be True, a path or a hub name, not {pretrained!r}"
        )
    path = Path(pretrained).expanduser()
    if path.is_dir():
        path /= _FILE
    elif isinstance(pretrained, str) and _is_hub_name(pretrained):
        return download(pretrained, _FILE)
    if not path.is_file():
        raise WeightsError(f"there is no weight file at {path}")
    return path


def _read(path: Path) -> Weights:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError, AttributeError) as error:
        raise WeightsError(f"cannot read {path} as safetensors: {error}") from None


def _in_our_names(weights: Weights, head: str) -> Weights:
    """PyTorch's checkpoints name the statistics differently, and transpose dense weights."""
    from_pytorch = any(key.endswith(".running_mean") for key in weights)
    renamed = {}
    for key, array in weights.items():
        path, _, name = key.rpartition(".")
        if name != "num_batches_tracked":
            array = array.T if from_pytorch and key == f"{head}.weight" else array
            renamed[f"{path}.{_STATISTICS.get(name, name)}"] = array.astype(np.float32, copy=False)
    return renamed


def build(model: str, make: Callable[[], Layer], head: str, pretrained: Pretrained) -> Layer:
    """`make()`, with the weights that `pretrained` names. `head` is the last dense layer's path."""
    if pretrained is None or pretrained is False:
        return make()
    path = _locate(model, pretrained)
    weights = _in_our_names(_read(path), head)
    layer = make()
    own = layer.state_dict()
    if extra := [key for key in weights if key not in own]:
        raise WeightsError(
            f"{path} does not hold {model} weights in timm's or torchvision's names: "
            f"{len(extra)} of its tensors, such as {extra[0]}, have no place in it"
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
