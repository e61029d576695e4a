"""The backend over the compiled kernels. What they decline goes to NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gpugraph.backends.base import NO_EPILOGUE, Array, Call, Epilogue, Pair, Reduction, Window
from gpugraph.backends.cpu._native import Queue, empty
from gpugraph.backends.cpu.convolution import FullLowering
from gpugraph.backends.cpu.norms import NativeNorms
from gpugraph.backends.cpu.programs import program_for, programs_for
from gpugraph.backends.cpu.reference import NumpyBackend
from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.layout import DType, Order, Shape
from gpugraph.backends.updates import Update

#: NumPy copies fewer elements than this sooner than the native call can be set up.
_SMALL_COPY = 4096


class NativeBackend(NativeNorms, NumpyBackend):
    def __init__(self, level: str) -> None:
        super().__init__()
        self.level = level
        self._queue = self.queue = Queue(level, False)
        self._native = FullLowering(self, self._queue, self._queue)

    def empty(self, shape: Shape, dtype: DType, order: Order | None = None) -> Array:
        return empty(shape, np.dtype(dtype), order or ())

    def copy(self, x: Array, *, out: Array | None = None) -> Array:
        result = self._native.copy(x, out=out) if x.size >= _SMALL_COPY else None
        return super().copy(x, out=out) if result is None else result

    def fused(
        self, operands: Sequence[Array | Scalar], formula: Formula, *, out: Array | None = None
    ) -> Array:
        result = self._native.fused(operands, formula, out=out)
        return super().fused(operands, formula, out=out) if result is None else result

    def elementwise(self, function: str, arity: int) -> Callable[..., Array]:
        programs = programs_for(Formula.single(function, arity))
        return self._queue.eager(programs, super().elementwise(function, arity))

    def chained(self, formula: Formula) -> Callable[..., Array]:
        return self._queue.eager(programs_for(formula), super().chained(formula))

    def update_all(
        self, jobs: Sequence[Sequence[Array | Scalar]], update: Update
    ) -> list[Sequence[Array]]:
        literals, loop = update.literals, super().update_all
        program = program_for(update.formula, (*jobs[0], *literals)) if jobs else None
        if program is None:
            return loop(jobs, update)
        run, results = self._queue.update, update.results
        return [run(program, (*job, *literals), results) or loop([job], update)[0] for job in jobs]

    def reduce(self, x: Array, how: Reduction, axes: Shape, *, out: Array | None = None) -> Array:
        result = self._native.reduce(x, how, axes, out=out)
        return super().reduce(x, how, axes, out=out) if result is None else result

    def matmul(
        self, a: Array, b: Array, epilogue: Epilogue = NO_EPILOGUE, *, out: Array | None = None
    ) -> Array:
        result = self._native.matmul(a, b, epilogue, out=out)
        return super().matmul(a, b, epilogue, out=out) if result is None else result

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
        args = (x, weight, window, groups, epilogue)
        result = self._native.conv2d(*args, out=out)
        return super().conv2d(*args, out=out) if result is None else result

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
        args = (dy, weight, window, groups, image)
        result = self._native.conv2d_data_grad(*args, out=out)
        return super().conv2d_data_grad(*args, out=out) if result is None else result

    def conv2d_weight_grad(self, x: Array, dy: Array, window: Window, groups: int) -> Array:
        result = self._native.conv2d_weight_grad(x, dy, window, groups)
        return super().conv2d_weight_grad(x, dy, window, groups) if result is None else result

    def max_pool(self, x: Array, window: Window, *, out: Array | None = None) -> Array:
        result = self._native.max_pool(x, window, out=out)
        return super().max_pool(x, window, out=out) if result is None else result

    def avg_pool(
        self, x: Array, window: Window, exclusive: bool, *, out: Array | None = None
    ) -> Array:
        result = self._native.avg_pool(x, window, exclusive, out=out)
        return super().avg_pool(x, window, exclusive, out=out) if result is None else result

    def plan(self, calls: Sequence[Call]) -> Callable[[], None]:
        """Each run of calls that have a native form is replayed by one native call."""
        steps: list[Callable[[], object]] = []
        recorder = FullLowering(self, Queue(self.level, True), self._queue)
        for kernel, args, out in calls:
            lower = getattr(recorder, kernel, None)
            if lower is not None and lower(*args, out=out) is not None:
                continue
            if len(recorder.queue):
                steps.append(recorder.queue.replay)
                recorder.queue = Queue(self.level, True)
            steps.append(partial(getattr(self, kernel), *args, out=out))
        if not steps:
            return recorder.queue.replay
        steps.append(recorder.queue.replay)

        def replay() -> None:
            for step in steps:
                step()

        return replay
