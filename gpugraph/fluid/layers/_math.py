"""Products, norms, and tests of whole tensors."""

from __future__ import annotations

from collections.abc import Sequence

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import in_single, integer, number, renamed, stored
from gpugraph.fluid.layers._reduction import reduce_max, reduce_sum
from gpugraph.ops import checks, methods
from gpugraph.ops.math import binary, diagonals, linalg, predicates, unary
from gpugraph.ops.tensor import shapes

__all__ = [
    "addcmul",
    "addmm",
    "allclose",
    "bmm",
    "clip_by_norm",
    "cos_sim",
    "cross",
    "dist",
    "dot",
    "has_inf",
    "has_nan",
    "isfinite",
    "kron",
    "l2_normalize",
    "logsumexp",
    "t",
    "trace",
]


def logsumexp(
    x: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """`log(reduce_sum(exp(x)))` along `dim`, without overflow."""

    def formula(x: Tensor) -> Tensor:
        # An infinite maximum cannot be taken out of the sum.
        top = unary.clip(methods.detach(reduce_max(x, dim, keep_dim=True)), min=-3e38, max=3e38)
        total = reduce_sum(unary.exp(binary.elementwise_sub(x, top)), dim, keepdim)
        return binary.elementwise_add(unary.log(total), reduce_max(top, dim, keepdim))

    return stored(in_single(formula, x), out)


def addmm(
    input: Tensor,
    x: Tensor,
    y: Tensor,
    alpha: float = 1.0,
    beta: float = 1.0,
    name: str | None = None,
) -> Tensor:
    """`alpha * matmul(x, y) + beta * input`, of matrices."""
    return linalg.addmm(input, x, y, Alpha=number(alpha), Beta=number(beta))


def addcmul(
    input: Tensor,
    tensor1: Tensor,
    tensor2: Tensor,
    value: float = 1.0,
    out: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    product = binary.elementwise_mul(tensor1, tensor2)
    return stored(binary.elementwise_add(input, product * value), out)


def bmm(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """The products of two batches of matrices."""
    return linalg.bmm(x, y)


def dot(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """The inner products along the last axis, which keeps length 1."""
    return renamed(linalg.dot(x, y), name)


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross products along `dim`, by default the first axis of length 3."""
    return linalg.cross(input, other, dim=linalg.ANY_AXIS if dim is None else integer(dim))


def kron(x: Tensor, y: Tensor, out: Tensor | None = None, name: str | None = None) -> Tensor:
    """The Kronecker product: a copy of `y` for each element of `x`, scaled by it."""
    return stored(linalg.kron(x, y), out)


def t(input: Tensor, name: str | None = None) -> Tensor:
    """The transpose of a matrix. A vector keeps its shape."""
    checks.tensor("t: input", input)
    checks.rank("t: input", input, 1, 2, "a vector or a matrix")
    return unary.assign(input) if len(input._shape) == 1 else shapes.transpose2(input, axis=[1, 0])


def trace(
    input: Tensor,
    offset: int = 0,
    dim1: int = 0,
    dim2: int = 1,
    out: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """The sum of a diagonal of the matrices on axes `dim1` and `dim2`."""
    return stored(diagonals.trace(input, offset=integer(offset), dim1=dim1, dim2=dim2), out)


def dist(x: Tensor, y: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of `x - y`, with shape [1]. `p` may be 0 or infinite."""
    return linalg.dist(x, y, p=number(p))


def cos_sim(X: Tensor, Y: Tensor) -> Tensor:
    """The cosine between each row of `X` and that row, or the only row, of `Y`: [batch, 1]."""
    return linalg.cos_sim(X, Y)[0]


def l2_normalize(
    x: Tensor, axis: int | None, epsilon: float = 1e-12, name: str | None = None
) -> Tensor:
    """`x / sqrt(sum(x * x) + epsilon)` along `axis`, or along the only axis of a vector."""
    checks.tensor("l2_normalize: x", x)
    axis = 0 if len(x._shape) == 1 else 1 if axis is None else axis
    return linalg.norm(x, axis=axis, epsilon=number(epsilon))[0]


def clip_by_norm(x: Tensor, max_norm: float, name: str | None = None) -> Tensor:
    """`x`, scaled down if its Euclidean norm exceeds `max_norm`. No gradient flows."""
    return renamed(linalg.clip_by_norm(x, max_norm=number(max_norm)), name)


def allclose(
    input: Tensor,
    other: Tensor,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
    name: str | None = None,
) -> Tensor:
    """Whether `abs(input - other) <= atol + rtol * abs(other)` everywhere, with shape [1]."""
    return predicates.allclose(
        input, other, rtol=number(rtol), atol=number(atol), equal_nan=equal_nan
    )


def has_inf(x: Tensor) -> Tensor:
    """Whether any element is infinite, with shape [1]."""
    return predicates.isinf(x)


def has_nan(x: Tensor) -> Tensor:
    """Whether any element is NaN, with shape [1]."""
    return predicates.isnan(x)


def isfinite(x: Tensor) -> Tensor:
    """Whether all elements are finite, with shape [1]."""
    return predicates.isfinite(x)
