"""`paddle.dataset`: readers of public data sets. Each module is imported at its first use."""

import importlib
from typing import Any

from gpugraph.fluid import _namespace

__all__ = [
    "cifar",
    "common",
    "flowers",
    "image",
    "imdb",
    "imikolov",
    "mnist",
    "movielens",
    "uci_housing",
    "voc2012",
    "wmt14",
    "wmt16",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return _namespace.explaining(importlib.import_module(f"{__name__}.{name}"))
    return _namespace.explain_missing(__name__)(name)
