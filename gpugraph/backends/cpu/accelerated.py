"""The backend over the compiled kernels. What they decline goes to NumPy."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends import layout
from gpugraph.backends.base import NO_EPILOGUE, Array, Call, Epilogue, FinalCall, Reduction, Window
from gpugraph.backends.cpu import attention, chains
from gpugraph.backends.cpu._native import (
    MAX_DEPTH,
    MAX_RANK,
    Queue,
    empty,
    has_bfloat16,
    takes,
    trim_memory,
)
from gpugraph.backends.cpu.lowering import TINY_WEIGHT, Build, floats
from gpugraph.backends.cpu.programs import FLOAT32, translate, update_program
from gpugraph.backends.cpu.reference import NumpyBackend
from gpugraph.backends.cpu.scratch import Scratch
from gpugraph.backends.cpu.selection import SelectionLowering
from gpugraph.backends.cpu.trellis import NativeTrellises
from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.layout import DType, Layout, Order, Shape
from gpugraph.backends.precision import BFLOAT16, Precision
from gpugraph.backends.updates import Update

#: NumPy copies fewer elements than this sooner than the native call can be set up.
_SMALL_COPY = 4096
#: With fewer elements, one call of NumPy joins parts sooner than a call for each.
_SMALL_CONCAT = 1 << 17
_SMALL_FILL = 1 << 16
#: A product with no more rows than this reads its weights unpacked.
_THIN_ROWS = 4
#: Running totals need no wider type for these.
_EXACT_TOTALS = frozenset(map(np.dtype, ("int32", "int64", "float64")))


@lru_cache(1024)
def _takes_a_copy(x: Layout, shape: Shape) -> bool:
    return layout.reshaped(x, shape) is None


def _where(x: Array) -> Hashable:
    return x.ctypes.data, x.shape, x.strides


def _repeated_weights(calls: Sequence[Call]) -> list[Hashable]:
    """Where the matrices lie that several products take, and only a final call may change."""
    products = [call.args[:2] for call in calls if call.kernel == "matmul"]
    weights = [b for a, b in products if b.size > TINY_WEIGHT and a.shape[-2] > _THIN_ROWS]
    uses = Counter(map(_where, weights))
    results = [x for call in calls if type(call) is not FinalCall for x in call.results]
    return [
        where
        for where, b in {_where(b): b for b in weights}.items()
        if uses[where] > 1 and not any(np.may_share_memory(b, x) for x in results)
    ]


class _Recording(SelectionLowering):
    """What only a plan can run."""

    def __init__(self, backend: NativeBackend, calls: Sequence[Call] = ()) -> None:
        super().__init__(backend, Queue(backend.level, True), backend._queue)
        self._another = partial(_Recording, backend)
        self._scratch = Scratch()
        self.room = self._scratch.floats
        self._forms: dict[Hashable, dict[Hashable, Array]] = {
            where: {} for where in _repeated_weights(calls)
        }

    def add(self, call: Call) -> bool:
        """Record it, if it has a native form."""
        self._scratch.release()
        lower = getattr(self, call.kernel, None)
        return lower is not None and lower(*call.args, out=call.out) is not None

    def _is_reused(self, weight: Array) -> bool:
        return super()._is_reused(weight) or _where(weight) in self._forms

    def _prepared(self, weight: Array, key: Hashable, build: Build) -> Array:
        """A weight that a plan uses many times is packed at the first, in each replay."""
        forms = self._forms.get(_where(weight)) if self._forms else None
        if forms is None or self.backend.is_frozen(weight):
            return super()._prepared(weight, key, build)
        if key not in forms:
            forms[key] = build(self.queue, floats)
        return forms[key]

    def draw(self, key: Array, shape: Shape, *, out: Array) -> Array:
        if out.size:
            self.queue.draw(key[None], out.reshape(-1))
        return out

    def conv2d_chain(self, x: Array, stages: Sequence[chains.Stage], *, out: Array) -> Array | None:
        queues = chains.record(x, stages, out, self.room, self._another)
        if queues is None:
            return None
        self.queue.side_by_side(queues)
        return out

    def attention(
        self, q: Array, k: Array, v: Array, mask: Array, scale: float, floor: float, *, out: Array
    ) -> Array | None:
        if not takes(q, k, v, mask):
            return None
        queues = attention.record((q, k, v, mask), scale, floor, out, self.room, self._another)
        self.queue.side_by_side(queues)
        return out

    def update_all(self, jobs: Sequence[Any], update: Update, *, out: Any) -> Any:
        if (program := update_program(update, tuple(map(type, jobs[0])))) is None:
            return None
        found = self.queue.update(program, list(jobs), update.literals, update.results, out)
        return out if all(found) else None


def _native_first(kernel: str) -> Any:
    native = getattr(SelectionLowering, kernel)

    def call(self: NativeBackend, *args: Any, out: Array | None = None) -> Array:
        result = native(self._native, *args, out=out)
        return getattr(NumpyBackend, kernel)(self, *args, out=out) if result is None else result

    return call


class NativeBackend(NativeTrellises, NumpyBackend):
    rescales = has_cheap_calls = norms_take_residuals = products_take_gelu = True
    overwriting = frozenset({"fused", "batch_norm", "batch_norm_grad"})
    storing_channels = frozenset({"conv2d", "max_pool", "avg_pool"})
    gather = _native_first("gather")
    scatter_add = _native_first("scatter_add")
    merge_rows = _native_first("merge_rows")
    put_rows = _native_first("put_rows")
    conv2d_data_grad = _native_first("conv2d_data_grad")
    conv2d_weight_grad = _native_first("conv2d_weight_grad")
    argmax = _native_first("argmax")
    region_argmax = _native_first("region_argmax")
    region_product = _native_first("region_product")
    max_pool = _native_first("max_pool")
    max_pool_pick = _native_first("max_pool_pick")
    max_pool_grad = _native_first("max_pool_grad")
    avg_pool = _native_first("avg_pool")
    avg_pool_grad = _native_first("avg_pool_grad")

    def __init__(self, level: str) -> None:
        super().__init__()
        self.level = level
        self._queue = self.queue = Queue(level, False)
        self._native = SelectionLowering(self, self._queue, self._queue)

    def empty(self, shape: Shape, dtype: DType, order: Order | None = None) -> Array:
        return empty(shape, np.dtype(dtype), order or ())

    def copy(self, x: Array, *, out: Array | None = None) -> Array:
        result = self._native.copy(x, out=out) if x.size >= _SMALL_COPY else None
        return NumpyBackend.copy(self, x, out=out) if result is None else result

    def concat(self, parts: Sequence[Array], axis: int, *, out: Array | None = None) -> Array:
        first = parts[0]
        is_small = out is None and first.size * len(parts) < _SMALL_CONCAT
        if is_small and all(x.flags.c_contiguous and x.dtype == first.dtype for x in parts):
            return np.concatenate(parts, axis)
        return super().concat(parts, axis, out=out)

    def from_host(self, x: NDArray[Any]) -> Array:
        return self.copy(np.asarray(x))

    def reshape(self, x: Array, shape: Shape) -> Array:
        is_strided = x.size >= _SMALL_COPY and not x.flags.c_contiguous
        if is_strided and _takes_a_copy(Layout(x.shape, x.strides, x.dtype), tuple(shape)):
            x = self.copy(x)
        return x.reshape(shape)

    def transpose(self, x: Array, axes: Order) -> Array:
        view = x.transpose(axes)
        if x.size > TINY_WEIGHT and self.is_frozen(x):
            # Every such view shares one set of packed forms, which lives as long as `x`.
            self.freeze(view, self.derived(x, ("transposed", tuple(axes)), dict))
        return view

    def fill(self, value: Scalar, *, out: Array) -> Array:
        result = self._native.fill(value, out=out) if out.size >= _SMALL_FILL else None
        return super().fill(value, out=out) if result is None else result

    def uniform(self, shape: Shape, seed: int, stream: int, *, out: Array | None = None) -> Array:
        out = self.empty(shape, FLOAT32) if out is None else out
        if math.prod(shape):
            self._queue.uniform(int(seed), int(stream), out.reshape(-1))
        return out

    def offers(self, kernel: str, x: Array, axis: int) -> bool:
        if kernel == "running" and x.dtype in _EXACT_TOTALS:
            return True
        if kernel in ("largest", "running"):
            return x.dtype == FLOAT32 and len(x.shape) <= MAX_RANK and x.shape[axis] < 2**31
        if kernel == "gather_joined":
            return True
        if kernel == "regions":  # every backend has them, but here they beat a gather
            return bool(x.dtype == FLOAT32)
        return super().offers(kernel, x, axis)

    def gather_joined(
        self, tables: Sequence[Array], index: Array, what: str, *, out: Array | None = None
    ) -> Array:
        """Rows of the matrices, numbered through them all, for a non-empty `index` of one row."""
        return self._native.gather_joined(tables, index, what, out=out)

    def largest(self, x: Array, count: int, *, out: Array | None = None) -> Array:
        """The first `count` of a descending `argsort`."""
        return self._native.largest(x, count, out=out)

    def running(self, x: Array, how: str, axis: int, *, out: Array | None = None) -> Array:
        """The "sum" or "min" of each element and those before it on `axis`."""
        if (result := self._native.running(x, how, axis, out=out)) is not None:
            return result
        out = self.empty(x.shape, x.dtype) if out is None else out
        with np.errstate(all="ignore"):
            return (np.add if how == "sum" else np.minimum).accumulate(x, axis, x.dtype, out)

    def precision(self, allowed: DType) -> Precision:
        if allowed == BFLOAT16 and self.level == "avx512" and has_bfloat16():
            return Precision(BFLOAT16, in_kernel=True)
        return Precision()

    def overwrites_residual(self, window: Window, inputs: int) -> bool:
        # Deeper sums pass through `out`, and Winograd's may be done again.
        return window.size == (1, 1) and inputs <= MAX_DEPTH

    def offers_attention(
        self, scores: Shape, depth: int, width: int, dtype: DType, factors: DType
    ) -> bool:
        return dtype == FLOAT32 and attention.pays(scores)

    def chains_through(self, shape: Shape, reach: int) -> bool:
        return chains.pays(shape, reach)

    def fused(
        self, operands: Sequence[Array | Scalar], formula: Formula, *, out: Array | None = None
    ) -> Array:
        result = self._native.fused(operands, formula, out=out)
        return super().fused(operands, formula, out=out) if result is None else result

    def elementwise(self, function: str, arity: int) -> Callable[..., Array]:
        programs = partial(translate, Formula.single(function, arity))
        return self._queue.eager(programs, super().elementwise(function, arity))

    def chained(self, formula: Formula) -> Callable[..., Array]:
        return self._queue.eager(partial(translate, formula), super().chained(formula))

    def update_all(
        self, jobs: Sequence[Sequence[Array | Scalar]], update: Update, *, out: Any = None
    ) -> list[Sequence[Array]]:
        loop = super().update_all
        program = update_program(update, tuple(map(type, jobs[0]))) if jobs else None
        if program is None or out is not None:
            return loop(jobs, update, out=out)
        found: list[Any] = self._queue.update(program, list(jobs), update.literals, update.results)
        if all(found):
            return found
        return [arrays or loop([job], update)[0] for job, arrays in zip(jobs, found, strict=True)]

    def reduce(self, x: Array, how: Reduction, axes: Shape, *, out: Array | None = None) -> Array:
        result = self._native.reduce(x, how, axes, out=out)
        return super().reduce(x, how, axes, out=out) if result is None else result

    def matmul(
        self,
        a: Array,
        b: Array,
        epilogue: Epilogue = NO_EPILOGUE,
        factors: DType = FLOAT32,
        *,
        out: Array | None = None,
    ) -> Array:
        result = self._native.matmul(a, b, epilogue, factors, out=out)
        return super().matmul(a, b, epilogue, out=out) if result is None else result

    def conv2d(
        self,
        x: Array,
        weight: Array,
        window: Window,
        groups: int,
        epilogue: Epilogue = NO_EPILOGUE,
        factors: DType = FLOAT32,
        *,
        out: Array | None = None,
    ) -> Array:
        args = (x, weight, window, groups, epilogue)
        result = self._native.conv2d(*args, factors, out=out)
        return super().conv2d(*args, out=out) if result is None else result

    def plan(self, calls: Sequence[Call]) -> Callable[[], None]:
        """Each run of calls that have a native form is replayed by one native call."""
        steps: list[Callable[[], object]] = []
        recorder = _Recording(self, calls)
        for call in calls:
            if recorder.add(call):
                continue
            if len(recorder.queue):
                steps.append(recorder.queue.replay)
                recorder.queue = Queue(self.level, True)
            steps.append(partial(getattr(self, call.kernel), *call.args, out=call.out))
        if len(calls) > 1 and type(calls[-1]) is FinalCall:
            trim_memory()  # the arena takes the place of what eager steps have left in the pool
        if not steps:
            return recorder.queue.replay
        steps.append(recorder.queue.replay)

        def replay() -> None:
            for step in steps:
                step()

        return replay
