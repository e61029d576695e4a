"""The product of a recurrent layer, which takes one weight at every step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpugraph.backends.base import Backend, Epilogue
from gpugraph.core.tensor import Tensor
from gpugraph.errors import GradientError
from gpugraph.primitives.calls import build
from gpugraph.primitives.movement import concat, detach, split, with_gradients
from gpugraph.primitives.products import flip, matmul, matmul_tn

#: `fed + x @ weight`. The weight takes no gradient, and `flipped` is its transpose.
_step = build(
    "recurrent_step",
    dict.fromkeys(("fed", "x", "weight", "flipped"), "tensor"),
    {"fed": lambda g: g, "x": lambda g, flipped: matmul(g, flipped)},
    lambda on: lambda fed, x, weight, _: on.matmul(x, weight, Epilogue(None, fed)),
)


def _frozen_flip(weight: Tensor) -> Tensor:
    """The transpose, in a view of its own that a kernel packs only once. So do plans, unasked."""
    view = flip(weight)
    if isinstance(backend := weight._place._backend, Backend):
        backend.freeze(view._data)
    return view


def _refuse(g: Tensor) -> Tensor:
    raise GradientError("the gradient of a recurrent weight cannot be differentiated again")


def recurrence(fed: Tensor, weight: Tensor, sizes: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """A function to call once for each of `sizes`. It adds `x @ weight` to the next rows of `fed`.

    The gradient of `fed` is that of all the products, so the weight's is one large product.
    """
    # Without their nodes, which would form a cycle with that of `joined`.
    factors: list[Tensor] = []
    flipped = _frozen_flip(weight)
    frozen = _frozen_flip(detach(flipped))

    def weight_gradient(g: Tensor) -> Tensor:
        return with_gradients(matmul_tn(concat(factors, 0), g), [(g, _refuse), (flipped, _refuse)])

    joined = with_gradients(fed, [(fed, lambda g: g), (weight, weight_gradient)])
    steps = iter(split(joined, 0, sizes))

    def step(x: Tensor) -> Tensor:
        factors.append(detach(x))
        out: Tensor = _step(next(steps), x, frozen, flipped)
        return out

    return step
