"""Every kernel in NumPy: the reference for the other backends, and the CPU's fallback."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends import layout
from gpugraph.backends.base import (
    NO_EPILOGUE,
    Array,
    Backend,
    Epilogue,
    Fold,
    Pair,
    Reduction,
    Window,
    zero_dimensional,
)
from gpugraph.backends.cpu import windows
from gpugraph.backends.cpu.functions import EPILOGUE_FUNCTIONS, FUNCTIONS
from gpugraph.backends.cpu.sorting import stable_order
from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.layout import CHANNELS_LAST, DType, Layout, Order, Shape
from gpugraph.backends.precision import BFLOAT16, decoded, encoded
from gpugraph.errors import OutOfRangeError

_DLPACK_HOST = (1, 3)  # plain and CUDA-pinned host memory
# These releases mark every import read-only, though their DLPack only carries writable memory.
_IMPORTS_READ_ONLY = np.lib.NumpyVersion(np.__version__) < "2.1.0"
_REDUCERS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}

#: The most elements that `region_argmax` copies at once.
_MOST_GATHERED = 1 << 22


def _quiet() -> np.errstate:
    """Kernels return infinity and NaN without comment, as they do on a GPU."""
    return np.errstate(all="ignore")


#: Stands in for that where only integers take part, which wrap without a warning.
_SILENT = nullcontext()


def _wide(x: Array) -> Array:
    """Sums of 16-bit floats are accumulated in float32."""
    return x.astype(np.float32) if x.dtype == np.float16 else decoded(x)


def _bfloat16_step(function: str, given: Sequence[Any], result: DType) -> Array:
    wide = [decoded(v) if isinstance(v, np.ndarray) else np.asarray(v, np.float32) for v in given]
    found = wide[0] if function.startswith("to_") else FUNCTIONS[function](*wide)
    return encoded(np.asarray(found), result)


def _nhwc(x: Array) -> Array:
    return _wide(x).transpose(CHANNELS_LAST)


def check_range(index: Array, length: int, what: str) -> None:
    if index.size and (index.min() < 0 or index.max() >= length):
        bad = index[(index < 0) | (index >= length)][0]
        raise OutOfRangeError(f"{what} must lie in [0, {length}), but holds {bad}") from None


class _Memory:
    """Describes part of an array's memory to NumPy, and keeps that array alive."""

    def __init__(self, base: Array, where: Layout, writable: bool = False) -> None:
        address, read_only = base.__array_interface__["data"]
        self.base = base
        self.__array_interface__ = {
            "version": 3,
            "data": (address + where.offset, read_only and not writable),
            "shape": where.shape,
            "strides": where.strides,
            "typestr": where.dtype.str,
        }


class NumpyBackend(Backend):
    def empty(self, shape: Shape, dtype: DType, order: Order | None = None) -> Array:
        if order is None:
            return np.empty(shape, dtype)
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return np.empty([shape[axis] for axis in order], dtype).transpose(inverse)

    def from_host(self, x: NDArray[Any]) -> Array:
        return np.array(x, order="C")

    def to_host(self, x: Array) -> NDArray[Any]:
        return np.array(x, order="C")

    def share(self, foreign: Any) -> Array | None:
        device = foreign.__dlpack_device__()[0] if hasattr(foreign, "__dlpack_device__") else None
        if device not in _DLPACK_HOST:
            return None
        array = np.from_dlpack(foreign)
        if _IMPORTS_READ_ONLY and array.size:
            whole = Layout(array.shape, array.strides, array.dtype)
            return np.asarray(_Memory(array, whole, writable=True))
        return array

    def upload(self, x: NDArray[Any], out: Array) -> None:
        out[...] = x

    def view(self, base: Array, where: Layout) -> Array:
        if 0 in where.shape:
            return np.empty(where.shape, where.dtype)
        return np.asarray(_Memory(base, where))

    def synchronize(self) -> None:
        pass

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def transpose(self, x: Array, axes: Order) -> Array:
        return x.transpose(axes)

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        if x.size == 1 and x.flags.aligned:  # as for the gradient of a loss, and sooner than NumPy
            return np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))
        return np.broadcast_to(x, shape)

    def slice(self, x: Array, index: layout.Index) -> Array:
        slices: list[Any] = [
            slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0, 0)
            for r in index
        ]
        # An ellipsis keeps an array of no axes from becoming a scalar.
        return x[tuple(slices) or ...]

    def copy(self, x: Array, *, out: Array | None = None) -> Array:
        if out is None:
            return np.array(x, order="C")
        np.copyto(out, x)
        return out

    def fill(self, value: Scalar, *, out: Array) -> Array:
        # NumPy's own dtypes hold 0 and 1, so the usual values skip the slow conversion.
        plain = value in (0, 1) and out.dtype != BFLOAT16
        out[...] = value if plain else zero_dimensional(value, out.dtype)
        return out

    def _store(
        self, result: Array, dtype: DType, out: Array | None, order: Order | None = None
    ) -> Array:
        """`result` in the promised dtype and layout, copied only if it is not there yet."""
        if out is None:
            lies_so = layout.is_dense(result, order) if order else result.flags.c_contiguous
            if lies_so and result.dtype == dtype:
                return result
            out = self.empty(result.shape, dtype, order)
        if out.dtype == BFLOAT16 != result.dtype:
            result = encoded(result, BFLOAT16)
        with _quiet():
            np.copyto(out, result, casting="unsafe")
        return out

    def gather(self, x: Array, index: Array, what: str, *, out: Array | None = None) -> Array:
        check_range(index, x.shape[1], what)
        return self._store(x[np.arange(len(x))[:, None], index], x.dtype, out)

    def scatter_add(
        self, updates: Array, index: Array, length: int, what: str, *, out: Array | None = None
    ) -> Array:
        check_range(index, length, what)
        wide = _wide(updates)
        total = np.zeros((len(updates), length, updates.shape[2]), wide.dtype)
        with _quiet():
            np.add.at(total, (np.arange(len(updates))[:, None], index), wide)
        return self._store(total, updates.dtype, out)

    def merge_rows(self, ids: Array, rows: Array, length: int, *, out: Any = None) -> list[Array]:
        inside = np.flatnonzero((ids >= 0) & (ids < length))
        distinct, firsts, which = np.unique(ids[inside], return_index=True, return_inverse=True)
        wide, kept = _wide(rows[inside]), np.full(len(ids), -1, np.int64)
        sums, kept[inside[firsts]] = np.zeros(rows.shape, wide.dtype), distinct
        with _quiet():
            np.add.at(sums, inside[firsts][which], wide)
        for_ids, for_sums = out or (None, None)
        return [self._store(kept, kept.dtype, for_ids), self._store(sums, rows.dtype, for_sums)]

    def _write_rows(self, ids: Array, rows: Array, table: Array) -> None:
        inside = (ids >= 0) & (ids < len(table))
        table[ids[inside]] = rows[inside]

    def fused(
        self, operands: Sequence[Array | Scalar], formula: Formula, *, out: Array | None = None
    ) -> Array:
        arrays = [x for x in operands if isinstance(x, np.ndarray)]
        dtypes = formula.dtypes([x.dtype if isinstance(x, np.ndarray) else None for x in operands])
        values: list[Any] = list(operands)
        with _quiet():
            for (function, args), (working, result) in zip(formula.steps, dtypes, strict=True):
                given = [values[arg] for arg in args]
                if BFLOAT16 in (working, result):
                    values.append(_bfloat16_step(function, given, result))
                    continue
                given = [
                    v if isinstance(v, np.ndarray) else zero_dimensional(v, working) for v in given
                ]
                values.append(np.asarray(FUNCTIONS[function](*given), result))
        last = values[-1]
        in_c_order = all(x.flags.c_contiguous for x in arrays)
        order = None if in_c_order else layout.order_like(last.shape, arrays)
        return self._store(last, last.dtype, out, order)

    def elementwise(self, function: str, arity: int) -> Callable[..., Array]:
        formula, ufunc = Formula.single(function, arity), FUNCTIONS.get(function)
        if not isinstance(ufunc, np.ufunc):
            return super().elementwise(function, arity)

        def apply(*operands: Array | Scalar) -> Array:
            # On C-ordered arrays, a ufunc needs no help to get the dtype and the layout right.
            given = operands
            for x in operands:
                if type(x) is int:
                    given = ()
                elif (
                    type(x) is not np.ndarray
                    or not x.ndim
                    or not x.flags.c_contiguous
                    or (dtype := x.dtype) == BFLOAT16
                ):
                    return self.fused(operands, formula)
            with _quiet() if dtype.kind == "f" else _SILENT:
                given = given or tuple([np.asarray(x).astype(dtype, copy=False) for x in operands])
                return ufunc(*given, order="C")

        return apply

    def reduce(self, x: Array, how: Reduction, axes: Shape, *, out: Array | None = None) -> Array:
        # NumPy sums pairwise only along the fastest axis, so float32 needs a wider total.
        dtype, x = x.dtype, decoded(x)
        sums_floats = how in ("sum", "mean") and x.dtype.kind == "f"
        with _quiet():
            total = _REDUCERS[how].reduce(
                x, axes, np.float64 if sums_floats else None, keepdims=True
            )
            if how == "mean":
                count = zero_dimensional(x.size // max(total.size, 1), total.dtype)
                total = FUNCTIONS["divide"](total, count)
        return self._store(np.asarray(total), dtype, out)

    def argmax(self, x: Array, smallest: bool, *, out: Array | None = None) -> Array:
        found = (np.argmin if smallest else np.argmax)(decoded(x), -1, keepdims=True)
        return self._store(found, np.dtype(np.int64), out)

    def region_argmax(
        self, pixels: Array, windows: Array, width: int, *, out: Array | None = None
    ) -> Array:
        found = np.full((len(windows), pixels.shape[1]), -1, np.int64)
        sizes, kinds = np.unique(windows[:, 1:], axis=0, return_inverse=True)
        for kind, (rows, columns) in enumerate(sizes.tolist()):
            if rows <= 0 or columns <= 0:
                continue
            offsets = (np.arange(rows)[:, None] * width + np.arange(columns)).ravel()
            members = np.flatnonzero(kinds == kind)
            step = max(_MOST_GATHERED // max(offsets.size * pixels.shape[1], 1), 1)
            for start in range(0, len(members), step):
                firsts = windows[some := members[start : start + step], :1]
                found[some] = firsts + offsets[pixels[firsts + offsets].argmax(1)]
        return self._store(found, found.dtype, out)

    def region_product(
        self,
        a: Array,
        b: Array,
        c: Array,
        spans: Array,
        wanted: int,
        shape: Shape,
        *,
        out: Array | None = None,
    ) -> Array:
        factors, found = [a, b, c], np.zeros(shape, np.promote_types(a.dtype, np.float32))
        factors.insert(wanted, found)
        bins, pixels, downward, sideways = factors
        _, down, across, depth = bins.shape
        axes = ["k", "yxk", "y", "x"]
        result = axes.pop(wanted)
        for region, i, j in np.ndindex(*bins.shape[:3]):
            ys, xs = slice(*spans[region, 3 + i]), slice(*spans[region, 3 + down + j])
            own = slice(i * across + j, None, down * across)
            window = pixels[spans[region, 0, 0], ys, xs]
            window = window if depth == pixels.shape[3] else window[..., own]
            parts = [bins[region, i, j], window, downward[region, i, ys], sideways[region, j, xs]]
            target = parts.pop(wanted)
            with _quiet():
                target += np.einsum(f"{','.join(axes)}->{result}", *parts, dtype=found.dtype)
        return self._store(found, a.dtype, out)

    def argsort(self, x: Array, descending: bool, *, out: Array | None = None) -> Array:
        x = decoded(x)
        if descending:
            order = x.shape[-1] - 1 - stable_order(x[..., ::-1])[..., ::-1]
        else:
            order = stable_order(x)
        return self._store(order, np.dtype(np.int64), out)

    def uniform(self, shape: Shape, seed: int, stream: int, *, out: Array | None = None) -> Array:
        bits = np.random.Philox(key=np.array([seed, stream], np.uint64))
        return np.random.Generator(bits).random(shape, np.float32, out)

    def _finish(self, product: Array, epilogue: Epilogue, bias_shape: Shape) -> Array:
        if epilogue.bias is not None:
            product += decoded(epilogue.bias).reshape(bias_shape)
        if epilogue.residual is not None:
            product += decoded(epilogue.residual)
        if epilogue.activation is not None:
            parameters = (zero_dimensional(p, product.dtype) for p in epilogue.parameters)
            product = EPILOGUE_FUNCTIONS[epilogue.activation](product, *parameters)
        if epilogue.affine is None:
            return product
        scale, shift = (zero_dimensional(p, product.dtype) for p in epilogue.affine)
        return product * scale + shift

    def matmul(
        self, a: Array, b: Array, epilogue: Epilogue = NO_EPILOGUE, *, out: Array | None = None
    ) -> Array:
        with _quiet():
            product = self._finish(_wide(a) @ _wide(b), epilogue, (b.shape[-1],))
        return self._store(product, a.dtype, out)

    def _window(
        self,
        kernel: Callable[..., Array],
        images: Sequence[Array],
        settings: Sequence[Any],
        out: Array | None = None,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> Array:
        with _quiet():
            result = kernel(*map(_nhwc, images), *settings).transpose(0, 3, 1, 2)
            result = self._finish(result, epilogue, (result.shape[1], 1, 1))
        return self._store(result, images[0].dtype, out, CHANNELS_LAST)

    def conv2d(
        self,
        x: Array,
        weight: Array,
        window: Window,
        groups: int,
        epilogue: Epilogue = NO_EPILOGUE,
        *,
        out: Array | None = None,
    ) -> Array:
        return self._window(windows.conv2d, (x, weight), (window, groups), out, epilogue)

    def conv2d_data_grad(
        self,
        dy: Array,
        weight: Array,
        window: Window,
        groups: int,
        image: Pair,
        *,
        out: Array | None = None,
    ) -> Array:
        return self._window(windows.conv2d_data_grad, (dy, weight), (window, groups, image), out)

    def conv2d_weight_grad(
        self, x: Array, dy: Array, window: Window, groups: int, *, out: Array | None = None
    ) -> Array:
        return self._window(windows.conv2d_weight_grad, (x, dy), (window, groups), out)

    def max_pool(self, x: Array, window: Window, *, out: Array | None = None) -> Array:
        return self._window(windows.max_pool, (x,), (window,), out)

    def max_pool_pick(
        self, x: Array, values: Array, window: Window, *, out: Array | None = None
    ) -> Array:
        return self._window(windows.max_pool_pick, (x, values), (window,), out)

    def max_pool_grad(
        self, x: Array, dy: Array, window: Window, *, out: Array | None = None
    ) -> Array:
        return self._window(windows.max_pool_grad, (x, dy), (window,), out)

    def avg_pool(
        self, x: Array, window: Window, exclusive: bool, *, out: Array | None = None
    ) -> Array:
        return self._window(windows.avg_pool, (x,), (window, exclusive), out)

    def avg_pool_grad(
        self, dy: Array, window: Window, exclusive: bool, image: Pair, *, out: Array | None = None
    ) -> Array:
        return self._window(windows.avg_pool_grad, (dy,), (window, exclusive, image), out)

    def fold_batch_norms(self, folds: Sequence[Fold]) -> list[tuple[Array, Array]]:
        with _quiet():
            return [self._fold(fold) for fold in folds]

    def _fold(self, fold: Fold) -> tuple[Array, Array]:
        dtype = fold.weight.dtype
        factor = fold.scale / np.sqrt(fold.variance.astype(np.float64) + fold.epsilon)
        shift = -fold.mean.astype(np.float64)
        if fold.bias is not None:
            shift += fold.bias
        groups, _, channels, _ = fold.split
        wide = _wide(fold.weight).reshape(fold.split)
        factors = factor.astype(wide.dtype).reshape(groups, 1, channels, 1)
        weight = self.fused((wide, factors), Formula.single("multiply", 2))
        bias = shift * factor + fold.offset
        return self._store(weight.reshape(fold.weight.shape), dtype, None), bias.astype(dtype)
