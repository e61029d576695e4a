"""Runs programs the way that static Paddle does: feeds by name, and weights from a scope."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.places import CPUPlace, Place, default_place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError, ModeError
from gpugraph.fluid import dataset as datasets
from gpugraph.fluid._scope import Scope
from gpugraph.fluid._traced_runs import TracedRuns
from gpugraph.fluid.framework import Program, default_main_program
from gpugraph.fluid.lod_tensor import LoDTensor, LoDTensorArray, _checked_place
from gpugraph.graph import program as traced
from gpugraph.graph.control import TensorArray
from gpugraph.static.ends import check_names
from gpugraph.static.frame import twin
from gpugraph.static.operator import Operator
from gpugraph.static.runs import Run
from gpugraph.static.variable import Variable

__all__ = ["Executor", "LoDTensor", "Scope", "as_numpy", "global_scope", "scope_guard"]


_global = Scope()
_current: ContextVar[Scope] = ContextVar("scope", default=_global)


def global_scope() -> Scope:
    """The scope of the innermost `scope_guard`, or else the process's own."""
    return _current.get()


@contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Make `scope` the one that `global_scope` returns, in this thread, until the block ends."""
    if not isinstance(scope, Scope):
        raise ArgumentTypeError(f"scope_guard takes a Scope, got {type(scope).__name__}")
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)


def _fetched(fetch_list: Any) -> tuple[list[str], list[Operator]]:
    """The names in nested lists, and the updates of any result of `minimize` among them."""
    names: list[str] = []
    updates: list[Operator] = []
    for item in fetch_list if isinstance(fetch_list, list | tuple) else [fetch_list]:
        if isinstance(item, Variable | traced.Var | str):
            names.append(item if isinstance(item, str) else item.name)
        elif isinstance(item, Operator):
            updates.append(item)
        elif isinstance(item, list | tuple):
            inner_names, inner_updates = _fetched(item)
            names += [] if inner_updates and isinstance(item, tuple) else inner_names
            updates += inner_updates
        else:
            raise ArgumentTypeError(
                f"fetch_list takes a program's variables or their names, got {type(item).__name__}"
            )
    return names, updates


def _holder_of(result: Tensor) -> LoDTensor:
    host = CPUPlace()
    return LoDTensor._of(with_lod(wrap(twin(result)._value_on(host), host), lod_of(result)))


def delivered(
    names: Sequence[str], results: Sequence[Any], return_numpy: bool, drops_lod: bool = False
) -> list[Any]:
    """A run's fetches as the caller wants them: arrays, or LoDTensors on the host."""
    found: list[Any] = []
    for name, x in zip(names, results, strict=True):
        if isinstance(x, TensorArray):
            items = [item for item in x.items if item is not None]
            listed = delivered([name] * len(items), items, return_numpy, drops_lod)
            found.append(listed if return_numpy else LoDTensorArray(listed))
        elif not return_numpy:
            found.append(_holder_of(x))
        elif lod_of(x) and not drops_lod:
            raise ModeError(
                f"the fetch {name!r} has LoD, which an array cannot hold; pass return_numpy=False"
            )
        else:
            found.append(x._host())
    return found


def as_numpy(tensor: Any) -> Any:
    """A LoDTensor without LoD, or nested lists of them, as arrays."""
    if isinstance(tensor, list):
        return [as_numpy(x) for x in tensor]
    return delivered(["tensor"], [tensor._as_tensor()], True)[0]


def _fetch_var(name: str, scope: Scope | None = None, return_numpy: bool = True) -> Any:
    if (holder := (scope or global_scope())._holder(name)) is None:
        raise ArgumentError(f"the scope has no value for {name!r}; is the variable persistable?")
    return as_numpy(holder) if return_numpy else holder


class FetchHandler:
    """`train_from_dataset` passes these variables' values to `handler`, once in each period."""

    def __init__(self, var_dict: Mapping[str, Any], period_secs: float = 60) -> None:
        self.var_dict, self.period_secs = var_dict, period_secs

    def handler(self, res_dict: Mapping[str, Any]) -> None:
        print(*(f"{key}[0]: {value[0]}" for key, value in res_dict.items()))


class Executor:
    """Runs programs on `place`, by default the GPU if one works."""

    def __init__(self, place: Place | None = None) -> None:
        self.place = default_place() if place is None else _checked_place("Executor", place)
        self._traced = TracedRuns()

    def run(
        self,
        program: Any = None,
        feed: Any = None,
        fetch_list: Any = None,
        feed_var_name: str = "feed",
        fetch_var_name: str = "fetch",
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,
        return_merged: bool = True,
        use_prune: bool = False,
    ) -> list[Any]:
        """Run `program` once, and return the values that `fetch_list` has at the end.

        Its persistable variables are read from `scope`, and written there if nothing is raised.
        """
        program = default_main_program() if program is None else program
        scope, place = global_scope() if scope is None else scope, self.place
        fetches, updates = _fetched([] if fetch_list is None else fetch_list)
        if hasattr(program, "_run_by"):  # a CompiledProgram
            options = return_numpy, return_merged, use_prune, updates if use_prune else ()
            return list(program._run_by(self, feed, fetches, scope, *options))
        if not isinstance(program, Program):
            raise ArgumentTypeError(f"run: program must be a Program, got {type(program).__name__}")
        if isinstance(feed, list | tuple) and len(feed) == 1:  # from a loader with one place
            (feed,) = feed
        feed = {} if feed is None else feed
        if not isinstance(feed, Mapping):
            raise ArgumentTypeError(f"run: feed must be a dict by name, got {type(feed).__name__}")
        if isinstance(program, traced.Program):
            results = self._traced.run(program, place, scope, feed, fetches)
            return [x._host() if return_numpy else _holder_of(x) for x in results]
        check_names(program, feed)
        run = Run.of(program, feed, fetches, use_prune, updates if use_prune else ())
        results = run(place, scope, run.feeds(place, scope, feed))
        # A loaded detector gives its rows as an array, where Paddle would refuse.
        return delivered(fetches, results, return_numpy, drops_lod=program._scope is not None)

    def train_from_dataset(
        self,
        program: Any = None,
        dataset: Any = None,
        scope: Scope | None = None,
        thread: int = 0,
        debug: bool = False,
        fetch_list: Any = None,
        fetch_info: Sequence[str] | None = None,
        print_period: int = 100,
        fetch_handler: FetchHandler | None = None,
    ) -> None:
        """Run `program` on each batch in turn, and print the fetches every `print_period` batches.

        `thread` files are read at once.
        """
        names, _ = _fetched(fetch_list or [])
        if len(labels := fetch_info or []) != len(names):
            raise ArgumentError(f"got {len(labels)} texts in fetch_info for {len(names)} fetches")
        watched = fetch_handler.var_dict if fetch_handler else {}
        # The same fetches in every run, so that one plan serves them all.
        fetches, last = [*names, *watched.values()], time.monotonic()
        program = getattr(program, "_program", program)
        with closing(datasets.checked(dataset)._batches(thread)) as batches:
            for count, batch in enumerate(batches, 1):
                feed = batch.feed(dataset._variables, self.place)
                found = self.run(program, feed, fetches, scope=scope, return_numpy=False)
                for label, x in (
                    zip(labels, found, strict=False) if count % print_period == 0 else ()
                ):
                    print(f"{label}: {np.array(x).ravel()}", flush=True)
                if fetch_handler and time.monotonic() - last >= fetch_handler.period_secs:
                    last, values = time.monotonic(), map(np.array, found[len(names) :])
                    fetch_handler.handler(dict(zip(watched, values, strict=True)))

    #: As in Paddle without servers, it runs the whole program: give it one that does not train.
    infer_from_dataset = train_from_dataset

    def close(self) -> None:
        self._traced = TracedRuns()
