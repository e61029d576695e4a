"""What runs attention: the likelier of our tiles, the winner of a contest, or the formula."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.checks import attention_cases, library_attention
from gpugraph.backends.cuda.checks.library_cases import LibraryVariant
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.launch.geometry import steps
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import attention_tiles, attention_vendors, contest
from gpugraph.backends.cuda.products.attention_tiles import Operands, Plan, Problem
from gpugraph.backends.cuda.products.attention_vendors import Job
from gpugraph.backends.cuda.products.tensor_tiling import Card
from gpugraph.backends.cuda.products.vendors import Way
from gpugraph.backends.cuda.runtime.library import Vendor
from gpugraph.backends.layout import HEADS_INSIDE, DType, Shape


def _card(gpu: Launcher) -> Card:
    return Card(gpu.device.capability, gpu.device.processors)


def offers(
    gpu: Launcher, scores: Shape, depth: int, width: int, dtype: DType, factors: DType
) -> bool:
    card = _card(gpu)
    fits = attention_tiles.fits(card, scores, max(depth, width), dtype)
    return fits and attention_tiles.pays(card, scores)


def _choose(gpu: Launcher, problem: Problem) -> list[Plan]:
    """Our plans, from the first that passes its check."""
    plans = attention_tiles.plans(_card(gpu), problem)
    while plans and not attention_cases.passes(gpu, plans[0].recipe):
        del plans[0]
    return plans


class _Contest(contest.Contest[Plan]):
    def __init__(self, gpu: Launcher, job: Job, plans: Sequence[Plan], operands: Operands) -> None:
        super().__init__(gpu, job, {plan.recipe.tile: plan for plan in plans})
        self._operands = operands

    def invited(self) -> Iterable[LibraryVariant]:
        return [library_attention.CUDNN]

    def passes(self, plan: Plan) -> bool:
        return attention_cases.passes(self.gpu, plan.recipe)

    def ways(self, vendor: Vendor, only: str | None) -> Iterator[Way]:
        return attention_vendors.ways(self.gpu, vendor, self.job, only)

    def examiner(self, scratch: Launcher) -> Callable[[Way], str]:
        return partial(library_attention.fault, scratch, self.job, self.usual)

    def work(self, scratch: Launcher, entrant: Plan | Way) -> autotune.Work:
        job, given = self.job, self._operands
        operands = given._replace(out=scratch.empty(given.out.shape, given.out.dtype, HEADS_INSIDE))
        if isinstance(entrant, Way):
            return partial(attention_vendors.run, scratch, entrant, operands)
        return partial(attention_tiles.run, scratch, entrant, operands, job.scale, job.floor)


def _winner(gpu: Launcher, job: Job, plans: list[Plan], operands: Operands) -> Plan | Way | None:
    if not gpu.rehearses:
        return _Contest(gpu, job, plans, operands).winner()
    for plan in plans if autotune.has_time() else ():  # so that the rivals compile ahead
        attention_cases.passes(gpu, plan.recipe)
        gpu.submit(plan.launch, b"", ())
    return None


def attention(
    gpu: Launcher,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    scale: float,
    floor: float,
    *,
    out: Array | None = None,
) -> Array:
    if out is None:
        out = gpu.empty((*q.shape[:3], v.shape[3]), q.dtype, HEADS_INSIDE)
    q, k, v = (x if x.shape[3] == 1 or steps(x)[3] == 1 else gpu.packed(x) for x in (q, k, v))
    operands = Operands(q, k, v, mask, out)
    problem = Problem.of(operands)
    plans = gpu.planned(_choose, gpu, problem) if floor <= attention_tiles.HIGHEST_FLOOR else []
    winner = None
    if plans and autotune.is_wanted() and not gpu.on_trial:
        watched = out.dtype.name == "float16" and bool(gpu.complaints.thread.overflow[1])
        winner = _winner(gpu, Job(problem, scale, floor, watched), plans, operands)
    if isinstance(winner, Way):
        if contest.served(gpu, winner, partial(attention_vendors.run, gpu, winner, operands)):
            return out
        winner = None
    return attention_tiles.run(gpu, winner or next(iter(plans), None), operands, scale, floor)
