"""The contest for one piece of work, among our tiles and the methods of vendors' libraries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, Generic, TypeVar

from gpugraph.backends.base import Array, Epilogue
from gpugraph.backends.cuda.checks import library_cases, product_cases
from gpugraph.backends.cuda.checks.library_cases import LibraryVariant
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.launch.autotune import Entrant, RefusedError
from gpugraph.backends.cuda.launch.geometry import index_type
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import gemm, tiling, vendors
from gpugraph.backends.cuda.products.epilogue import NO_PARAMETERS
from gpugraph.backends.cuda.products.gemm import Plan
from gpugraph.backends.cuda.products.vendors import Job, Way
from gpugraph.backends.cuda.runtime.device import OutOfMemoryError
from gpugraph.backends.cuda.runtime.library import LibraryError, Vendor
from gpugraph.errors import DeviceError

P = TypeVar("P")


class Contest(ABC, Generic[P]):
    """The `job` tells it from every other, and says whether overflows are `watched`."""

    def __init__(self, gpu: Launcher, job: Any, ours: dict[str, P]) -> None:
        """The first of `ours` has passed its check, and wins a tie."""
        self.gpu, self.job, self.ours = gpu, job, ours
        self.usual = next(iter(ours.values()))

    @abstractmethod
    def invited(self) -> Iterable[LibraryVariant]: ...

    @abstractmethod
    def passes(self, plan: P) -> bool: ...

    @abstractmethod
    def ways(self, vendor: Vendor, only: str | None) -> Iterator[Way]: ...

    @abstractmethod
    def examiner(self, scratch: Launcher) -> Callable[[Way], str]:
        """What finds the fault of a library's method, if it has one."""

    @abstractmethod
    def work(self, scratch: Launcher, entrant: P | Way) -> autotune.Work:
        """One round, into a result of its own."""

    def _libraries(self) -> dict[LibraryVariant, str]:
        """Those that may enter, with their versions."""
        gpu, versions = self.gpu, {}
        for variant in self.invited():
            if variant.serves(gpu, self.job, may_try=autotune.has_time()):
                try:
                    versions[variant] = gpu.device.library(variant.vendor).version
                except LibraryError as error:
                    gpu.drop(variant.vendor.name, error)
        return versions

    def _ways(self, variant: LibraryVariant, only: str | None = None) -> Iterator[Way]:
        """A library that throws at one job may still serve the next."""
        try:
            yield from self.ways(variant.vendor, only)
        except LibraryError as error:
            autotune.note(variant.vendor.name, str(error))

    def _require_device(self, variant: LibraryVariant, way: Way, error: DeviceError) -> None:
        """After an illegal access this process is lost, but the next must not repeat it."""
        try:
            self.gpu.device.synchronize()
        except DeviceError:
            variant.bar(self.gpu, self.job, f"{way.name} ruined a process: {error}")
            self.gpu.drop(way.vendor, error)
            raise

    def _ready(self, scratch: Launcher, entrant: P | Way) -> autotune.Work:
        work = self.work(scratch, entrant)
        with scratch.complaints.of_overflow("tuning") if self.job.watched else nullcontext():
            return autotune.as_graph(scratch, work)

    def _enter_ours(self, plan: P, scratch: Launcher) -> autotune.Work:
        if not self.passes(plan):
            raise RefusedError("it fails its self-check")
        return self._ready(scratch, plan)

    def winner(self) -> P | Way | None:
        """None if time or memory ran out."""
        gpu, job, ours, libraries = self.gpu, self.job, self.ours, self._libraries()
        theirs: dict[str, Way] = {}
        examiner = cache(lambda: self.examiner(type(gpu)(gpu.device)))

        def enter_theirs(variant: LibraryVariant, way: Way, scratch: Launcher) -> autotune.Work:
            fault_of = examiner()
            try:
                if not (fault := fault_of(way)):
                    return self._ready(scratch, way)
            except OutOfMemoryError:
                raise
            except DeviceError as error:
                fault = str(error)
                self._require_device(variant, way, error)
            raise RefusedError(fault)

        def entrants() -> Iterator[tuple[str, Entrant]]:
            for name, plan in ours.items():
                yield name, partial(self._enter_ours, plan)
            for variant in libraries:
                for way in self._ways(variant):
                    theirs[way.name] = way
                    yield way.name, partial(enter_theirs, variant, way)

        if len(ours) == 1 and not libraries:
            # A library may be waiting for its trial.
            return self.usual if autotune.has_time() else None
        subject = f"{job} {list(ours)} {list(libraries.values())}"
        if (name := autotune.fastest(gpu, subject, entrants(), job)) is None:
            return None
        if name in ours:  # a verdict may be newer than the timing
            return ours[name] if self.passes(ours[name]) else self.usual
        remembered = (way for variant in libraries for way in self._ways(variant, name))
        return theirs.get(name) or next(remembered, self.usual)


def served(gpu: Launcher, way: Way, run: Callable[[], object]) -> bool:
    """Whether a winning library has done the work. If not, it has changed only the result."""
    if way.vendor in gpu.dropped:
        return False
    try:
        run()
    except OutOfMemoryError:
        return False
    except LibraryError as error:
        gpu.drop(way.vendor, error)
        return False
    return True


def name_of(plan: Plan) -> str:
    return f"{plan.recipe.tile} x {plan.splits}"


class _OfProduct(Contest[Plan]):
    def __init__(
        self, gpu: Launcher, job: Job, plans: Sequence[Plan], *operands: Array | Epilogue
    ) -> None:
        super().__init__(gpu, job, {name_of(plan): plan for plan in plans})
        self._operands = operands

    def invited(self) -> Iterable[LibraryVariant]:
        return library_cases.LIBRARIES.values() if vendors.suits(self.job) else ()

    def passes(self, plan: Plan) -> bool:
        return product_cases.passes(self.gpu, plan)

    def ways(self, vendor: Vendor, only: str | None) -> Iterator[Way]:
        return vendors.ways(self.gpu, vendor, self.job, only)

    def examiner(self, scratch: Launcher) -> Callable[[Way], str]:
        return library_cases.Examiner(scratch, self.job, self.usual).fault

    def work(self, scratch: Launcher, entrant: Plan | Way) -> autotune.Work:
        job = self.job
        out = scratch.empty(job.out.shape, job.out.dtype, job.order)
        run: Callable[..., Array] = vendors.run if isinstance(entrant, Way) else gemm.run
        multiply = partial(run, scratch, entrant, *self._operands, out, job.order)
        is_split = isinstance(entrant, Plan) and tiling.reader_can_add(entrant.splits)
        if is_split or not job.product.summed_by_reader:
            return multiply
        # The launch that adds a split's parts stands for the reader, so the others get one too.
        reader = gemm.finishing(job.product, job.out, job.form, 1, index_type(job.out))
        result = scratch.empty(job.out.shape, job.out.dtype, job.order)

        def multiply_and_read() -> None:
            scratch.run(reader, [None, None, multiply(), result, None], (0, *NO_PARAMETERS))

        return multiply_and_read


def winner(
    gpu: Launcher, job: Job, plans: Sequence[Plan], a: Array, b: Array, epilogue: Epilogue
) -> Plan | Way | None:
    return _OfProduct(gpu, job, plans, a, b, epilogue).winner()
