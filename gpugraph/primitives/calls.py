"""Writes the function that calls a primitive's kernel and puts the result on the tape.

Every operator passes through one, and on small tensors it is most of the cost. So, as `dataclasses`
does, it is written out for its own arguments, with no loop and no further call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

from gpugraph.backends.base import Array, Backend
from gpugraph.core.modes import state
from gpugraph.core.tape import Node, join_span, open_spans, tick
from gpugraph.core.tensor import Tensor, wrap

Rule = Callable[..., Tensor]
#: What an argument of a primitive is.
Kind = Literal["tensor", "viewed", "tensor or number", "setting"]


class SavedOutput(Tensor):
    """A result, saved without its node, which holds it: a cycle would outlive the graph."""

    __slots__ = ()


def saved(x: Tensor) -> Tensor:
    """`x` as it is during the forward pass, whatever is assigned to it later."""
    copy = wrap(x._place._backend.copy(x._data) if x._shared else x._data, x._place)
    copy._node = x._node
    return copy


_FUNCTION = """
def make(key, bind, {rules}):
    def primitive({arguments}):
        {unwrap}
        try:
            kernel = place._kernels[key]
        except KeyError:
            kernel = place._kernels[key] = bind(place._backend)
        out = new(Tensor)
        out._data = result = kernel({arrays})
        out._place, out._shared, out._node = place, False, None
        if ({tracked}) and state.recording:
            edges = []
            {record}
            if edges:
                out._node = node = new(Node)
                node.shape, node.edges, node.time = result.shape, edges, tick()
                node.stopped, node.grad = False, None
                if open_spans:
                    join_span(node)
        return out
    return primitive
"""
_TENSOR = """
        place, array{0}, node{0} = x{0}._place, x{0}._data, x{0}._node
"""
_UNWRAP: dict[Kind, str] = {
    "tensor": _TENSOR,
    # A view of shared memory would change with it.
    "viewed": """
        if x{0}._shared:
            x{0} = saved(x{0})
"""
    + _TENSOR,
    "tensor or number": """
        if isinstance(x{0}, Tensor):
            place, array{0}, node{0} = x{0}._place, x{0}._data, x{0}._node
        else:
            array{0}, node{0} = x{0}, None
""",
    "setting": """
        array{0} = x{0}
""",
}
_RECORD = """
            if node{0} is not None and not node{0}.stopped:
                edges.append((node{0}, rule{0}, ({1})))
"""


@cache
def _maker(source: str) -> Callable[..., Rule]:
    names: dict[str, Any] = {**globals(), "new": object.__new__, "tick": tick}
    names.update(Node=Node, state=state, join_span=join_span, open_spans=open_spans)
    exec(compile(source, f"{__file__} (generated)", "exec"), names)
    maker: Callable[..., Rule] = names["make"]
    return maker


def parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[: code.co_argcount]


def _saving(need: str, names: Sequence[str]) -> str:
    """The expression for one parameter of a gradient rule."""
    if need == "out":
        return "wrap(result, place, SavedOutput)"
    if need in names:
        return "x{0} if x{0} is array{0} else saved(x{0})".format(names.index(need))
    name, _, attribute = need.rpartition("_")
    return f"array{names.index(name)}.{attribute}"


def build(
    key: str,
    kinds: dict[str, Kind],
    rules: dict[str, Rule],
    bind: Callable[[Backend], Callable[..., Array]],
) -> Rule:
    """A primitive of these arguments. Each place binds its kernel once, under `key`."""
    names, every = list(kinds), range(len(kinds))
    saving = {
        names.index(name): "".join(f"{_saving(need, names)}, " for need in parameters(rule)[1:])
        for name, rule in rules.items()
    }
    source = _FUNCTION.format(
        rules=", ".join(f"rule{i}" for i in saving),
        arguments=", ".join(f"x{i}" for i in every),
        unwrap="".join(_UNWRAP[kind].format(i) for i, kind in enumerate(kinds.values())),
        arrays=", ".join(f"array{i}" for i in every),
        tracked=" or ".join(f"node{i} is not None" for i in saving) or "False",
        record="".join(_RECORD.format(*item) for item in saving.items()),
    )
    return _maker(source)(key, bind, *rules.values())
