"""The two checks of a vendor's library.

Before a process loads it, another process has run it on small ragged cases, so that a crash is
not the user's. Then each method must give our kernel's very result at the size that it would serve.
The factors have so few bits that sums in float32 are exact in any order, and so many that sums in
16 bits, or factors rounded to TF32, are not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import Array, Epilogue, Window
from gpugraph.backends.cuda.checks import product_cases
from gpugraph.backends.cuda.checks.selfcheck import VARIANTS, Key, Need, Outcome, Variant
from gpugraph.backends.cuda.launch.geometry import FLOAT32, placed
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import gemm, problems, tensor_tiling, tiling, vendors
from gpugraph.backends.cuda.products.epilogue import Form
from gpugraph.backends.cuda.products.vendors import Job, Way
from gpugraph.backends.cuda.runtime import library
from gpugraph.backends.cuda.runtime.device import byte_range
from gpugraph.backends.cuda.runtime.library import LibraryError, Vendor
from gpugraph.backends.formula import Formula, Step
from gpugraph.backends.layout import CHANNELS_LAST, DType, Layout
from gpugraph.backends.precision import BFLOAT16, encoded, name_of

#: `round(u * span + low) * unit`, where the operands are in that order.
_STEPPED = Step("multiply_add", (0, 1, 2)), Step("round", (4,)), Step("multiply", (5, 3))
#: Whether two numbers differ, unless both are NaN.
_DIFFER = Formula(
    2,
    (
        *(Step("not_equal", (0, 1)), Step("equal", (0, 0)), Step("equal", (1, 1))),
        *(Step("logical_or", (3, 4)), Step("logical_and", (2, 5))),
    ),
)
#: The bits of a factor that every format holds, and of one that TF32 does not.
_FEW_BITS, _MANY_BITS = 5, 13
#: The bits of a typical sum that leave float32 room for the largest.
_SUM_BITS = 20


class _Sample(NamedTuple):
    a: Array
    b: Array
    epilogue: Epilogue
    expected: Array


def numbers(gpu: Launcher, where: Layout, seed: int, reach: float) -> Array:
    """Random whole numbers up to `reach`, divided by it if it is above 1."""
    count = len(byte_range(where)) // where.dtype.itemsize
    formula = Formula(4, (*_STEPPED, Step(f"to_{name_of(where.dtype)}", (6,))))
    operands = [gpu.uniform((count,), seed, 0), 2 * reach, -reach, 1 / max(reach, 1)]
    return gpu.view(gpu.fused(operands, formula), where)


def anywhere(gpu: Launcher, formula: Formula, found: Array, expected: Array, *more: float) -> bool:
    """Whether the formula holds for some element of two arrays that are dense in one order."""
    flat = [gpu.view(x, layout.dense((math.prod(x.shape),), x.dtype)) for x in (found, expected)]
    return bool(gpu.to_host(gpu.reduce(gpu.fused([*flat, *more], formula), "max", (0,)))[0])


def fault_in(
    gpu: Launcher, work: Callable[[], object], out: Array, is_wrong: Callable[[], bool]
) -> str:
    """What is wrong with the `out` of a library's work, called directly or in a CUDA Graph."""
    recording = gpu.record(work)
    starts = {"directly": gpu.device.one_by_one, "in a CUDA Graph": gpu.device.capture}
    for how, start in starts.items():
        # Or what an earlier run has left could pass for this one's work.
        gpu.fill(math.nan, out=out)
        for scratch in recording.scratch:
            gpu.fill(0xFF, out=scratch)
        replay = start(recording.commands)
        replay()
        if is_wrong():
            return f"its result differs from ours when it is called {how}"
    return ""


def _reaches(job: Job) -> Iterator[tuple[float, float]]:
    depth, double = job.product.k, job.a.dtype == np.float64
    bits = 14 if double else min(int(_SUM_BITS - math.log2(depth) / 2) // 2, _FEW_BITS)
    yield 2.0**bits, 2.0**bits
    if job.a.dtype == FLOAT32 and not job.tf32:
        # The other factor is -1, 0 or 1, and mostly 0 where the sums are deep.
        share = min(4.0 ** (_SUM_BITS - _MANY_BITS) / depth, 0.5)
        yield 2.0**_MANY_BITS, 0.5 / (1 - share)


class Examiner:
    """Holds the samples of one job, and the results that our `plan` gives for them."""

    def __init__(self, gpu: Launcher, job: Job, plan: gemm.Plan) -> None:
        self._gpu, self._job = gpu, job
        self._samples = [self._sample(plan, *reaches) for reaches in _reaches(job)]

    def _sample(self, plan: gemm.Plan, first: float, second: float) -> _Sample:
        gpu, job, form = self._gpu, self._job, self._job.form
        a, b = numbers(gpu, job.a, 1, first), numbers(gpu, job.b, 2, second)
        bias = residual = None
        if job.has_bias:
            bias = numbers(gpu, layout.dense((job.product.columns,), form.bias), 3, 8)
        if job.has_residual:
            residual = numbers(gpu, layout.dense(job.out.shape, form.residual, job.order), 4, 8)
        if form.activation:  # some turn NaN into 0, which would hide a run that has diverged
            gpu.fill(math.nan, out=gpu.view(a, layout.dense((1,), a.dtype)))
        epilogue = Epilogue(bias, residual, form.activation, job.parameters)
        return _Sample(
            a, b, epilogue, gemm.run(gpu, plan, a, b, epilogue, self._blank(), job.order)
        )

    def _blank(self) -> Array:
        return self._gpu.empty(self._job.out.shape, self._job.out.dtype, self._job.order)

    def fault(self, way: Way) -> str:
        """What is wrong with it, or nothing."""
        gpu, out, order = self._gpu, self._blank(), self._job.order
        for a, b, epilogue, expected in self._samples:
            work = partial(vendors.run, gpu, way, a, b, epilogue, out, order)
            if fault := fault_in(gpu, work, out, partial(anywhere, gpu, _DIFFER, out, expected)):
                return fault
        return ""


def dtype_of(name: str) -> DType:
    return FLOAT32 if name == "tf32" else BFLOAT16 if name == "bfloat16" else np.dtype(name)


def _case(gpu: Launcher, kind: str, name: str) -> tuple[Job, list[Array], Epilogue, Outcome]:
    dtype, random = dtype_of(name), np.random.default_rng(0)
    order = None if kind == "Matmul" else CHANNELS_LAST

    def values(*shape: int) -> product_cases.Values:
        return random.integers(-2, 3, shape).astype(np.float64)

    def upload(x: product_cases.Values) -> Array:
        own = order if x.ndim == 4 else None
        memory = gpu.from_host(encoded(x.transpose(own) if own else x, dtype))
        return gpu.view(memory, layout.dense(x.shape, dtype, own))

    window = Window((3, 3), (2, 1), (1, 1), (1, 1))
    convolution: tuple[Window, int] | tuple[()] = (window, 1) if order else ()
    if order:
        x, weight, dy = values(2, 16, 7, 5), values(24, 16, 3, 3), values(2, 24, 4, 5)
        y, dx, dw = product_cases.convolved(x, weight, dy, window)
        passes = {
            "Forward": (x, weight, y),
            "DataGrad": (dy, weight, dx),
            "WeightGrad": (dy, x, dw),
        }
        *factors, sums = passes[kind]
    else:
        factors = [values(2, 19, 40), values(2, 40, 24)]
        sums = factors[0] @ factors[1]
    epilogue = Epilogue()
    if kind in ("Matmul", "Forward"):
        bias, residual = values(24), values(*sums.shape)
        sums = np.maximum(sums + (bias[:, None, None] if order else bias) + residual, 0)
        epilogue = Epilogue(upload(bias), upload(residual), "relu")
    arrays = [upload(x) for x in (*factors, np.full(sums.shape, np.nan))]
    a, b, out = map(placed, arrays)
    product = problems.PASSES[kind](a, b, out, *convolution)
    form, added = Form(dtype, dtype, dtype, epilogue.activation), epilogue.bias is not None
    job = Job(kind, product, a, b, out, order, convolution, form, added, added, (), name == "tf32")
    # Read in the order of memory, which takes no kernel. Every format holds these sums exactly.
    flat = gpu.view(arrays[2], layout.dense((sums.size,), dtype))
    return (
        job,
        arrays,
        epilogue,
        Outcome(flat, (sums.transpose(order) if order else sums).ravel(), 0),
    )


class LibraryVariant(Variant):
    """Its key is the format of the factors."""

    def __init__(self, vendor: Vendor, kinds: tuple[str, ...], formats: tuple[str, ...]) -> None:
        need = Need(
            "to be installed and allowed, on a real GPU", lambda device: device.has_library(vendor)
        )
        super().__init__(vendor.name, self._try, [(name,) for name in formats], need)
        self.vendor, self.kinds = vendor, kinds

    def _try(self, gpu: Launcher, name: str) -> list[Outcome]:
        outcomes = []
        allowed = self.passes(gpu, name) and _has_format(gpu, name)
        for kind in self.kinds:
            job, (a, b, out), epilogue, outcome = _case(gpu, kind, name)
            plan = gemm.plan(job.product, job.out, job.form, tiling.Choice(tiling.PLAIN_TILE, 1))
            if allowed:
                vendors.run(gpu, self._sound_way(gpu, job, plan), a, b, epilogue, out, job.order)
            else:
                gemm.run(gpu, plan, a, b, epilogue, out, job.order)
            outcomes.append(outcome)
        return outcomes

    def _sound_way(self, gpu: Launcher, job: Job, plan: gemm.Plan) -> Way:
        examiner, found = Examiner(gpu, job, plan), list(vendors.ways(gpu, self.vendor, job))
        faults = [examiner.fault(way) for way in found]
        if all(faults):
            raise LibraryError(f"{job.kind}: {faults[0] if faults else 'it offers no method'}")
        return found[faults.index("")]

    def _inputs(self, identity: str | None, key: Key) -> list[str]:
        return [*super()._inputs(identity, key), self.vendor.release()]

    def first_fault(self, gpu: Launcher, key: Key) -> str:
        from gpugraph.backends.cuda.checks import check_all  # which needs the whole backend

        return check_all.try_apart(gpu.device, self.name, self.examples.index(key))

    def bar(self, gpu: Launcher, job: Any, fault: str) -> None:
        self.remember(gpu.device.identity, self._key(job), fault)

    def _key(self, job: Any) -> tuple[str]:
        return ("tf32" if job.tf32 else name_of(job.a.dtype),)

    def _fits(self, job: Any) -> bool:
        return job.kind in self.kinds or job.product.kind in self.kinds

    def serves(self, gpu: Launcher, job: Any, may_try: bool) -> bool:
        """Unless `may_try`, it does so only if it has passed before."""
        if not self._fits(job):
            return False
        if (key := self._key(job)) not in self.examples or not _has_format(gpu, *key):
            return False
        if self.vendor.name in gpu.dropped or not self.suits(gpu.device):
            return False
        if not may_try and (self, key) not in gpu.verdicts:
            with suppress(KeyError):
                return not self.recall(gpu.device.identity, key)
            return False
        return self.passes(gpu, *key)


def _has_format(gpu: Launcher, name: str) -> bool:
    recent = gpu.device.capability >= tensor_tiling.FIRST_CAPABILITY
    return recent or name not in ("bfloat16", "tf32")


_FORMATS = "float32", "tf32", "float16", "bfloat16"
LIBRARIES = {
    vendor.name: LibraryVariant(vendor, kinds, formats)
    for vendor, kinds, formats in (
        (library.CUDNN, ("Forward", "DataGrad", "WeightGrad"), _FORMATS),
        (library.CUBLASLT, ("Matmul",), (*_FORMATS, "float64")),
    )
}
VARIANTS.update(LIBRARIES)
