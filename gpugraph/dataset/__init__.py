"""`paddle.dataset`: readers of public data sets. Each module is imported at its first use."""

import importlib
from types import ModuleType

from gpugraph.errors import UnsupportedError
from gpugraph.fluid._unsupported import REASONS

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


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    if reason := REASONS.get(f"dataset.{name}"):
        raise UnsupportedError(f"dataset.{name} {reason}")
    raise AttributeError(f"dataset has no {name!r} in gpugraph, which follows Paddle 1.8")
