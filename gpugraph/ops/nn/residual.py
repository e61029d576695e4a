"""The end of a residual block, `elementwise_add` and then `relu`, in one pass over memory."""

from __future__ import annotations

from gpugraph import primitives as P
from gpugraph.backends.formula import Formula, Step
from gpugraph.core.modes import state
from gpugraph.core.tape import Node
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.ops import fast_kernels
from gpugraph.primitives.calls import SavedOutput
from gpugraph.primitives.declare import chain

_add_relu = chain("add_relu", "x y", Formula(2, (Step("add", (0, 1)), Step("relu", (2,)))))


def _unchanged(g: Tensor) -> Tensor:
    return g


def _through_relu(g: Tensor, out: Tensor) -> Tensor:
    return P.keep_above(g, out, 0, 0)


def add_relu(x: Tensor, y: Tensor) -> Tensor | None:
    """`relu(x + y)`; None if the two operators must run apart."""
    if not fast_kernels.unobserved(x, y):
        return None
    a, b = x._data, y._data
    if a.shape != b.shape or a.dtype != b.dtype or a.dtype.kind != "f":
        return None
    out = _add_relu(x, y)
    edges = [(n, _unchanged, ()) for n in (x._node, y._node) if n is not None and not n.stopped]
    if edges and state.recording:
        # The sum has a node too, so that its gradient is found once for both inputs.
        saved = wrap(out._data, out._place, SavedOutput)
        out._node = Node(a.shape, [(Node(a.shape, edges), _through_relu, (saved,))])
    return out
