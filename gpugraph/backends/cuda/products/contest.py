"""The contest for one product, among our tiles and the methods of vendors' libraries."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial

from gpugraph.backends.base import Array, Epilogue
from gpugraph.backends.cuda.checks import library_cases, product_cases
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.launch.autotune import Entrant, RefusedError
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import gemm, vendors
from gpugraph.backends.cuda.products.gemm import Plan
from gpugraph.backends.cuda.products.vendors import Job, Way
from gpugraph.backends.cuda.runtime.device import OutOfMemoryError
from gpugraph.backends.cuda.runtime.library import LibraryError, Vendor
from gpugraph.errors import DeviceError


def name_of(plan: Plan) -> str:
    return f"{plan.recipe.tile} x {plan.splits}"


def _libraries(gpu: Launcher, job: Job) -> dict[Vendor, str]:
    """Those that may enter, with their versions."""
    versions = {}
    for variant in library_cases.LIBRARIES.values() if vendors.suits(job) else ():
        if variant.serves(gpu, job, may_try=autotune.has_time()):
            try:
                versions[variant.vendor] = gpu.device.library(variant.vendor).version
            except LibraryError as error:
                gpu.drop(variant.name, error)
    return versions


def _ways(gpu: Launcher, vendor: Vendor, job: Job, only: str | None = None) -> Iterator[Way]:
    """A library that throws at one job may still serve the next."""
    try:
        yield from vendors.ways(gpu, vendor, job, only)
    except LibraryError as error:
        autotune.note(vendor.name, str(error))


def _require_device(gpu: Launcher, way: Way, job: Job, error: DeviceError) -> None:
    """After an illegal access this process is lost, but the next must not repeat it."""
    try:
        gpu.device.synchronize()
    except DeviceError:
        library_cases.LIBRARIES[way.vendor].bar(gpu, job, f"{way.name} ruined a process: {error}")
        gpu.drop(way.vendor, error)
        raise


def winner(
    gpu: Launcher, job: Job, plans: Sequence[Plan], a: Array, b: Array, epilogue: Epilogue
) -> Plan | Way | None:
    """None if time or memory ran out. The first of `plans` has passed its check, and wins a tie."""
    ours, libraries = {name_of(plan): plan for plan in plans}, _libraries(gpu, job)
    theirs: dict[str, Way] = {}
    examiner = cache(lambda: library_cases.Examiner(type(gpu)(gpu.device), job, plans[0]))

    def ready(scratch: Launcher, run: Callable[..., Array]) -> autotune.Work:
        out = scratch.empty(job.out.shape, job.out.dtype, job.order)
        with scratch.complaints.of_overflow("tuning") if job.watched else nullcontext():
            return autotune.as_graph(scratch, partial(run, a, b, epilogue, out, job.order))

    def enter_ours(plan: Plan, scratch: Launcher) -> autotune.Work:
        if not product_cases.passes(gpu, plan):
            raise RefusedError("it fails its self-check")
        return ready(scratch, partial(gemm.run, scratch, plan))

    def enter_theirs(way: Way, scratch: Launcher) -> autotune.Work:
        samples = examiner()
        try:
            if not (fault := samples.fault(way)):
                return ready(scratch, partial(vendors.run, scratch, way))
        except OutOfMemoryError:
            raise
        except DeviceError as error:
            fault = str(error)
            _require_device(gpu, way, job, error)
        raise RefusedError(fault)

    def entrants() -> Iterator[tuple[str, Entrant]]:
        for name, plan in ours.items():
            yield name, partial(enter_ours, plan)
        for vendor in libraries:
            for way in _ways(gpu, vendor, job):
                theirs[way.name] = way
                yield way.name, partial(enter_theirs, way)

    if len(plans) == 1 and not libraries:
        return plans[0] if autotune.has_time() else None  # a library may be waiting for its trial
    name = autotune.fastest(gpu, f"{job} {list(ours)} {list(libraries.values())}", entrants(), job)
    if name is None:
        return None
    if name in ours:  # a verdict may be newer than the timing
        return ours[name] if product_cases.passes(gpu, ours[name]) else plans[0]
    remembered = (way for vendor in libraries for way in _ways(gpu, vendor, job, name))
    return theirs.get(name) or next(remembered, plans[0])
