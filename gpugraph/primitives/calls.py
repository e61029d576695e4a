"""Writes the function that calls a primitive's kernel and puts the result on the tape.

Every operator passes through one, and on small tensors it is most of the cost. So, as `dataclasses`
does, it is written out for its own arguments, with no loop and no further call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from gpugraph.backends.base import Array, Backend
from gpugraph.core.modes import state
from gpugraph.core.tape import Junction, Node, join_span, open_spans, tick
from gpugraph.core.tensor import Tensor, wrap

_new = object.__new__

Rule = Callable[..., Tensor]
#: What an argument of a primitive is.
Kind = Literal["tensor", "viewed", "tensor or number", "setting"]


class SavedOutput(Tensor):
    """A result, saved without its node, which holds it: a cycle would outlive the graph."""

    __slots__ = ()


def with_node(x: Tensor, node: Node | None) -> Tensor:
    """Another tensor over the same array, which does not count as shared."""
    twin = wrap(x._data, x._place)
    twin._node = node
    return twin


def restored(kept: Sequence[Any], node: Node) -> list[Any]:
    """What an edge of `node` saved. For a second derivative, an output needs its node back."""
    return [with_node(x, node) if isinstance(x, SavedOutput) else x for x in kept]


class Shared(NamedTuple):
    """A step that the result's gradient takes once, before the rules of the arguments."""

    rule: Callable[..., Any]
    #: What the tape saves for it, named as a rule's parameters are.
    needs: Sequence[str]
    #: Whether it gives a list, with a gradient for each argument, and not a tensor.
    joint: bool = False


def saved(x: Tensor) -> Tensor:
    """`x` as it is during the forward pass, whatever is assigned to it later."""
    copy = _new(Tensor)
    copy._data = x._value_on(x._place) if x._shared else x._data
    copy._place, copy._shared, copy._node = x._place, False, x._node
    return copy


_FUNCTION = """
def make(key, bind, shared, {rules}):
    def primitive({arguments}):
        {unwrap}
        try:
            kernel = place._kernels[key]
        except KeyError:
            kernel = place._kernels[key] = bind(place._backend)
        out = new(Tensor)
        result{others} = kernel({arrays})
        out._data = result
        out._place, out._shared, out._node = place, False, None
        {wrap_others}
        if ({tracked}) and state.recording:
            edges = []
            {record}
            if edges:
                {share}
                out._node = node = new(Node)
                node.shape, node.edges, node.time = result.shape, edges, tick()
                node.stopped, node.grad = False, None
                if open_spans:
                    join_span(node)
        return out{others}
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
    names: dict[str, Any] = {**globals(), "new": _new, "tick": tick, "Junction": Junction}
    names.update(Node=Node, state=state, join_span=join_span, open_spans=open_spans, wrap=wrap)
    exec(compile(source, f"{__file__} (generated)", "exec"), names)
    maker: Callable[..., Rule] = names["make"]
    return maker


def parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(function, "__wrapped__", function).__code__
    return code.co_varnames[: code.co_argcount]


def _saving(need: str, names: Sequence[str], others: Sequence[str]) -> str:
    """The expression for one parameter of a gradient rule."""
    if need == "out":
        return "wrap(result, place, SavedOutput)"
    if need in others:
        return f"y{others.index(need)}"
    if need in names:
        return "x{0} if x{0} is array{0} else saved(x{0})".format(names.index(need))
    name, _, attribute = need.rpartition("_")
    return f"array{names.index(name)}.{attribute}"


def build(
    key: str,
    kinds: dict[str, Kind],
    rules: dict[str, Rule],
    bind: Callable[[Backend], Callable[..., Array]],
    shared: Shared | None = None,
    others: Sequence[str] = (),
) -> Callable[..., Any]:
    """A primitive of these arguments. Each place binds its kernel once, under `key`.

    `others` names the results after the first, which take no gradient.
    """
    names, every, more = list(kinds), range(len(kinds)), range(len(others))

    def saving(needs: Sequence[str]) -> str:
        return "".join(f"{_saving(need, names, others)}, " for need in needs)

    edges = {
        names.index(name): "" if shared and shared.joint else saving(parameters(rule)[1:])
        for name, rule in rules.items()
    }
    share = ""
    if shared is not None:
        kind = "Junction" if shared.joint else "Node"
        share = f"edges = [({kind}(result.shape, edges), shared, ({saving(shared.needs)}))]"
    source = _FUNCTION.format(
        rules=", ".join(f"rule{i}" for i in edges),
        arguments=", ".join(f"x{i}" for i in every),
        unwrap="".join(_UNWRAP[kind].format(i) for i, kind in enumerate(kinds.values())),
        arrays=", ".join(f"array{i}" for i in every),
        others="".join(f", y{i}" for i in more),
        wrap_others="; ".join(f"y{i} = wrap(y{i}, place)" for i in more),
        tracked=" or ".join(f"node{i} is not None" for i in edges) or "False",
        record="".join(_RECORD.format(*item) for item in edges.items()),
        share=share,
    )
    return _maker(source)(key, bind, shared and shared.rule, *rules.values())
