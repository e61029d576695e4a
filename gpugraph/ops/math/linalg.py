"""Products of vectors and matrices beyond `matmul`, and norms."""

from __future__ import annotations

import math
from functools import partial

from gpugraph import primitives as P
from gpugraph.backends.layout import Shape
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.math.binary import align
from gpugraph.ops.math.unary import dead_end, squared
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.slicing import part
from gpugraph.primitives.upcasting import upcast

#: What `cross` takes to mean "the first axis of length 3".
ANY_AXIS = 9


def _check_pair(x: Tensor, y: Tensor, floats: bool = True) -> None:
    checks.same_dtype("Y", y, "X", x)
    (checks.floats if floats else checks.numbers)("X", x)


def _product(x: Tensor, y: Tensor, rank: int, meaning: str) -> Tensor:
    _check_pair(x, y)
    checks.rank("X", x, rank, rank, meaning)
    checks.rank("Y", y, rank, rank, meaning)
    fitting = (*x._shape[:-2], x._shape[-1], y._shape[-1])
    checks.shape("Y", y, fitting, f"to multiply X, of shape {list(x._shape)}")
    return P.matmul(x, y)


@operator("bmm", "X Y", precision="low")
def bmm(x: Tensor, y: Tensor) -> Tensor:
    return _product(x, y, 3, "[batch, rows, columns]")


@operator("addmm", "Input X Y", precision="low")
def addmm(base: Tensor, x: Tensor, y: Tensor, *, Alpha: float = 1.0, Beta: float = 1.0) -> Tensor:
    product = _product(x, y, 2, "a matrix")
    checks.same_dtype("Input", base, "X", x)
    checks.rank("Input", base, 1, 2, "a matrix or a row")
    if any(n not in (1, m) for n, m in zip(base._shape[::-1], product._shape[::-1], strict=False)):
        raise ShapeError(
            f"Input has shape {list(base._shape)}, which does not broadcast to the product's "
            f"{list(product._shape)}"
        )
    return P.multiply_add(product, Alpha, base if Beta == 1 else P.multiply(base, Beta))


@operator("dot", "X Y", shares_lod="")
def dot(x: Tensor, y: Tensor) -> Tensor:
    _check_pair(x, y, floats=False)
    checks.rank("X", x, 1, 2, "a vector, or a batch of them")
    checks.shape("Y", y, x._shape, "like X")
    return P.reduce(P.multiply(x, y), "sum", (len(x._shape) - 1,))


@operator("cross", "X Y")
def cross(x: Tensor, y: Tensor, *, dim: int = ANY_AXIS) -> Tensor:
    _check_pair(x, y, floats=False)
    checks.shape("Y", y, x._shape, "like X")
    shape = x._shape
    if x._place._infers_shapes and dim == ANY_AXIS and P.is_free(*shape):
        return P.blank(x, shape)  # any free axis may be the one
    axes = range(len(shape)) if dim == ANY_AXIS else [checks.axis(dim, len(shape))]
    axis = next((axis for axis in axes if shape[axis] == 3), None)
    if axis is None:
        where = "some axis" if dim == ANY_AXIS else f"axis {dim}"
        raise ShapeError(f"X has shape {list(shape)}, expected length 3 on {where}")
    a, b = ([part(v, axis, i, i + 1) for i in range(3)] for v in (x, y))
    pairs = (1, 2), (2, 0), (0, 1)
    return P.concat(
        [P.subtract(P.multiply(a[i], b[j]), P.multiply(a[j], b[i])) for i, j in pairs], axis
    )


@operator("kron", "X Y", shares_lod="")
def kron(x: Tensor, y: Tensor) -> Tensor:
    _check_pair(x, y, floats=False)
    rank = max(len(x._shape), len(y._shape))
    outer, inner = ((1,) * (rank - len(v._shape)) + v._shape for v in (x, y))
    blocks = P.multiply(
        P.reshape(x, tuple(size for n in outer for size in (n, 1))),
        P.reshape(y, tuple(size for n in inner for size in (1, n))),
    )
    return P.reshape(blocks, tuple(n * m for n, m in zip(outer, inner, strict=True)))


def _length(x: Tensor, axes: Shape, epsilon: float) -> Tensor:
    return P.sqrt(P.add(P.reduce(P.multiply(x, x), "sum", axes), epsilon))


@operator("norm", outputs="Out Norm", shares_lod="")
def norm(x: Tensor, *, axis: int, epsilon: float = 1e-10) -> tuple[Tensor, Tensor]:
    checks.floats("X", x)
    wide = upcast(x)
    length = _length(wide, (checks.axis(axis, len(x._shape)),), epsilon)
    return P.cast(P.divide(wide, length), x._dtype), P.cast(P.detach(length), x._dtype)


_difference = one_pass(lambda a, b, c, d: P.subtract(P.multiply(a, b), P.multiply(c, d)))


@operator("cos_sim", "X Y", "Out XNorm YNorm", paddle_dtypes="float32")
def cos_sim(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _check_pair(x, y)
    checks.rank("X", x, 2, None, "[batch, features]")
    if y._shape != (1, *x._shape[1:]):
        checks.shape("Y", y, x._shape, "like X, or one row")
    a, b = (P.reshape(upcast(v), (v._shape[0], math.prod(v._shape[1:]))) for v in (x, y))
    squares = (P.reduce(squared(v), "sum", (1,)) for v in (a, b))
    # With Paddle's length for it, a row of zeros has similarity 0.
    first, second = (P.sqrt(P.where(P.equal(total, 0), 1e-8, total)) for total in squares)
    both = P.multiply(first, second)
    cosine = P.divide(P.reduce(P.multiply(a, b), "sum", (1,)), both)

    def gradient(own: Tensor, other: Tensor, length: Tensor, g: Tensor) -> Tensor:
        """In one pass, where the tape would take three."""
        along = P.divide(P.multiply(g, cosine), P.multiply(length, length))
        return _difference(other, P.divide(g, both), own, along)

    rules = (a, partial(gradient, a, b, first)), (b, partial(gradient, b, a, second))
    out = P.with_gradients(cosine, rules)
    first, second = (P.cast(P.detach(length), x._dtype) for length in (first, second))
    return P.cast(out, x._dtype), first, second


@operator("clip_by_norm")
def clip_by_norm(x: Tensor, *, max_norm: float) -> Tensor:
    checks.floats("X", x)
    if not max_norm > 0:
        raise ArgumentError(f"max_norm is {max_norm}, expected more than 0")
    fixed = upcast(P.detach(x))
    length = _length(fixed, tuple(range(len(x._shape))), 0)
    clipped = P.multiply(fixed, P.minimum(P.divide(max_norm, length), 1))
    return dead_end(P.cast(clipped, x._dtype), x)


@operator("dist", "X Y", paddle_axes=(6, 9), paddle_scalar=True, shares_lod="")
def dist(x: Tensor, y: Tensor, *, p: float = 2.0) -> Tensor:
    _check_pair(x, y)
    gaps = P.abs(P.subtract(*align(upcast(x), upcast(y), -1)))
    return P.cast(_vector_norm(P.reshape(gaps, (math.prod(gaps._shape),)), p), x._dtype)


def _vector_norm(gaps: Tensor, p: float) -> Tensor:
    if p == 0:
        return P.reduce(P.sign(gaps), "sum", (0,))
    if math.isinf(p):
        if gaps._shape == (0,):
            raise ShapeError("the inputs are empty, so they have no extreme difference")
        return P.reduce(gaps, "max" if p > 0 else "min", (0,))
    total = P.reduce(_power(gaps, p), "sum", (0,))
    return _power(total, 1 / p)


def _power(x: Tensor, exponent: float) -> Tensor:
    """With a gradient of 0 at 0, where a root's is infinite."""
    if not 0 < exponent < 1:
        return x if exponent == 1 else P.power(x, exponent)
    zero = P.equal(x, 0)
    return P.where(zero, 0, P.power(P.where(zero, 1, x), exponent))
