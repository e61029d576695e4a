"""The two checks of a library's attention, as in library_cases.py.

No two softmaxes round alike, so a method need only come close to our kernel at its real size. It
must do so where libraries take liberties too: on large scores, on NaN and on rows masked wholly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.checks import attention_cases, library_cases
from gpugraph.backends.cuda.checks.attention_cases import FLOOR, SCALE
from gpugraph.backends.cuda.checks.library_cases import LibraryVariant, numbers
from gpugraph.backends.cuda.checks.selfcheck import VARIANTS, Need, Outcome
from gpugraph.backends.cuda.launch.geometry import FLOAT32
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import attention_tiles, attention_vendors
from gpugraph.backends.cuda.products.attention_tiles import Operands, Plan, Problem, Recipe
from gpugraph.backends.cuda.products.attention_vendors import Job
from gpugraph.backends.cuda.products.tensor_tiling import FIRST_CAPABILITY
from gpugraph.backends.cuda.products.vendors import Way
from gpugraph.backends.cuda.runtime import library
from gpugraph.backends.cuda.runtime.library import LibraryError, Vendor
from gpugraph.backends.formula import Formula, Step
from gpugraph.backends.layout import HEADS_INSIDE
from gpugraph.backends.precision import name_of

#: Whether two numbers lie further apart than a third, or just one of them is NaN.
_APART = Formula(
    3,
    (
        *(Step("to_float32", (0,)), Step("to_float32", (1,)), Step("subtract", (3, 4))),
        *(Step("abs", (5,)), Step("greater", (6, 2))),
        *(Step("equal", (3, 3)), Step("equal", (4, 4)), Step("logical_xor", (8, 9))),
        Step("logical_or", (7, 10)),
    ),
)
#: Of the random numbers, which lie between -1 and 1.
_STEPS = 32


def _samples(gpu: Launcher, job: Job) -> Iterator[Operands]:
    """The same arrays, changed each time."""
    problem = job.problem
    q, k, v = (numbers(gpu, x, seed, _STEPS) for seed, x in enumerate(problem[:3]))

    def put(value: float, x: Array, *where: range | None) -> None:
        index = tuple(part or range(n) for part, n in zip(where, x.shape, strict=True))
        gpu.fill(value, out=gpu.slice(x, index))

    # Scores that vary by about 3, so that a few keys decide each row. They lie near 1000, where 16
    # bits would lose them.
    first, wanted = range(1), 9 / math.sqrt(q.shape[3]) / max(abs(job.scale), 2.0**-16)
    gain = 2.0 ** int(np.clip(round(math.log2(wanted)), -9, 9))
    gpu.copy(gpu.fused([q, gain], Formula.single("multiply", 2)), out=q)
    put(32 * gain, q, None, None, None, first)
    put(32, k, None, None, None, first)
    mask = own = None
    if problem.mask is not None:
        own = numbers(gpu, attention_vendors.unrepeated(problem.mask), 3, _STEPS)
        mask = gpu.view(own, problem.mask)
    out = gpu.empty(problem.out.shape, problem.out.dtype, HEADS_INSIDE)
    operands = Operands(q, k, v, mask, out)
    yield operands
    if own is not None:
        keys = own.shape[3]
        put(-math.inf, own, None, None, None, range(keys * 3 // 4))
        yield operands
        for value in (-1e4, -6e4 if own.dtype == np.float16 else -1e9, -math.inf, math.nan):
            put(value, own, first, first, first, None)
            yield operands
        gpu.fill(0, out=own)
    for x in (q, v, k):  # each spreads further than the last
        put(math.nan, x, first, first, first, first)
        yield operands


def fault(gpu: Launcher, job: Job, plan: Plan, way: Way) -> str:
    """What is wrong with a method beside our `plan`, or nothing."""
    where = job.problem.out
    found, tolerance = gpu.empty(where.shape, where.dtype, HEADS_INSIDE), _tolerance(job)
    for operands in _samples(gpu, job):
        expected = attention_tiles.run(gpu, plan, operands, job.scale, job.floor)
        work = partial(attention_vendors.run, gpu, way, operands._replace(out=found))
        is_wrong = partial(library_cases.anywhere, gpu, _APART, found, expected, tolerance)
        if fault := library_cases.fault_in(gpu, work, found, is_wrong):
            return fault
    return ""


def _tolerance(job: Job) -> float:
    return attention_cases.TOLERANCES[job.problem.q.dtype]


class _Attention(LibraryVariant):
    """Apart from the library's products, so that neither fails for the other."""

    def __init__(self, vendor: Vendor) -> None:
        super().__init__(vendor, (), ("float16", "bfloat16"))
        self.name = f"{vendor.name} attention"
        self.need = Need(
            f"sm_80, and {vendor.name} installed and allowed, on a real GPU",
            lambda device: device.capability >= FIRST_CAPABILITY and device.has_library(vendor),
        )

    def _key(self, job: Any) -> tuple[str]:
        return (name_of(job.problem.q.dtype),)

    def _fits(self, job: Any) -> bool:
        return isinstance(job, Job) and attention_vendors.suits(job)

    def _try(self, gpu: Launcher, name: str) -> list[Outcome]:
        """A library need not take a mask, but must survive one."""
        dtype, outcomes = library_cases.dtype_of(name), []
        for mask in (None, FLOAT32):
            recipe = Recipe(dtype, mask, dtype, 64, 1, True, True)
            operands, outcome = attention_cases.case(gpu, recipe, 88)
            job = Job(Problem.of(operands), SCALE, FLOOR)
            if not self.passes(gpu, name):
                attention_tiles.run(gpu, None, operands, SCALE, FLOOR)
            elif way := next(attention_vendors.ways(gpu, self.vendor, job), None):
                attention_vendors.run(gpu, way, operands)
            elif mask is None:
                raise LibraryError("it offers no method")
            outcomes.append(outcome)
        return outcomes[:1]


CUDNN = _Attention(library.CUDNN)
VARIANTS[CUDNN.name] = library_cases.LIBRARIES[CUDNN.name] = CUDNN
