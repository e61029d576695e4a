"""Generated names. Each `dygraph.guard` starts them afresh."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpugraph.core.modes import state, switched
from gpugraph.core.names import UniqueNameGenerator
from gpugraph.fluid._namespace import explain_missing

__all__ = ["UniqueNameGenerator", "generate", "guard", "switch"]


def generate(key: str) -> str:
    """`key_0` at the first call, then `key_1`, and so on."""
    return state.names(key)


def switch(new_generator: UniqueNameGenerator | None = None) -> UniqueNameGenerator:
    """Use another generator from now on, and return the old one."""
    old, state.names = state.names, new_generator or UniqueNameGenerator()
    return old


@contextmanager
def guard(new_generator: UniqueNameGenerator | str | None = None) -> Iterator[None]:
    """Use another generator inside the block; a string makes one with that prefix."""
    if not isinstance(new_generator, UniqueNameGenerator):
        new_generator = UniqueNameGenerator(new_generator)
    with switched(names=new_generator):
        yield


def __getattr__(name: str) -> Any:
    """`generator` is the one in use."""
    return state.names if name == "generator" else explain_missing(__name__)(name)
