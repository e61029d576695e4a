"""Checking each fast variant of a kernel on the user's own GPU, once, before it is trusted.

A trial runs a small ragged case through the backend, and returns its result beside NumPy's:

    @variant("tiled transpose", examples=[(FLOAT32,)])
    def tiled(gpu, dtype):
        x = sample((37, 45), dtype)
        return [Outcome(gpu.copy(gpu.transpose(gpu.from_host(x), (1, 0))), x.T)]

A planner then asks `tiled.passes(gpu, dtype)`, and takes the reference kernel if it does not. The
trial runs on backends of its own: one that allows no variant, then one that allows only this one.
"""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.launch.kernel import CompilerError, source_folder
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.runtime import builds
from gpugraph.backends.cuda.runtime import cache as disk
from gpugraph.backends.cuda.runtime.device import Device, OutOfMemoryError
from gpugraph.backends.layout import DType, Layout, Shape, dense
from gpugraph.backends.precision import decoded, encoded, is_float, name_of
from gpugraph.errors import DeviceError, PerformanceWarning

#: Its items must have a `str` that is the same in every process.
Key = tuple[Hashable, ...]

_REPORT = "Please report this, with the output of `gpugraph doctor`."
_TOLERANCES = {"bfloat16": 1.6e-2, "float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


class Outcome(NamedTuple):
    """`tolerance` is a share of the largest expected value; by default it follows the dtype."""

    result: Array
    expected: NDArray[Any]
    tolerance: float | None = None


Trial = Callable[..., Sequence[Outcome]]


class Need(NamedTuple):
    """What a variant cannot run without."""

    what: str
    is_met: Callable[[Device], bool]


def sample(shape: Shape, dtype: DType, seed: int = 0) -> NDArray[Any]:
    """Values for a trial, the same in every process."""
    values = np.random.default_rng(seed).standard_normal(shape)
    if is_float(dtype):
        return encoded(values, dtype)
    return values > 0 if dtype.kind == "b" else np.abs(values * 8).astype(dtype)


@cache
def source_hash() -> str:
    """Covers the kernels, and the code that chooses their settings and launches them."""
    here = Path(__file__).parents[1]
    files = {*source_folder().glob("*.cu*"), *here.rglob("*.py"), *here.glob("emulator/*.*")}
    digest = hashlib.sha256()
    for path in sorted(files, key=lambda path: (path.name, path.parent.name)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _mismatch(gpu: Launcher, outcome: Outcome) -> str:
    result, expected = gpu.to_host(outcome.result), np.asarray(outcome.expected, np.float64)
    if result.shape != expected.shape:
        return f"its shape is {result.shape}, not {expected.shape}"
    tolerance = outcome.tolerance
    if tolerance is None:
        tolerance = _TOLERANCES.get(name_of(result.dtype), 0)
    error = np.abs(decoded(result).astype(np.float64) - expected)
    right = error <= tolerance * np.abs(expected).max(initial=0)
    if right.all():
        return ""
    return f"{right.size - right.sum()} of {right.size} values are off, by up to {error.max():.3g}"


class _Poisoning:
    """A device whose new arrays hold NaN. The pool would hand a variant the very memory that the
    reference has just filled with the right answer."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def allocate(self, where: Layout, size: int) -> Array:
        x, poison = self._device.allocate(where, size), np.full(size, 0xFF, np.uint8)
        if size:
            self._device.upload(poison, self._device.view(x, dense((size,), poison.dtype)))
        return x


class Variant:
    """A fast path of some kernel, whose keys tell apart the cases that are checked separately."""

    def __init__(self, name: str, trial: Trial, examples: Sequence[Key], need: Need | None) -> None:
        self.name, self.examples, self.need = name, examples, need
        self._trial = trial

    def suits(self, device: Device) -> bool:
        return self.need is None or self.need.is_met(device)

    def label(self, key: Key) -> str:
        items = (name_of(item) if isinstance(item, np.dtype) else str(item) for item in key)
        return f"{self.name} ({', '.join(items)})" if key else self.name

    def passes(self, gpu: Launcher, *key: Hashable) -> bool:
        """Whether to use the variant. Ask while planning, so that calls do not pay for it."""
        if (verdict := gpu.verdicts.get((self, key))) is not None:
            return verdict
        if gpu.on_trial:
            return False
        if fault := self.fault(gpu, key):
            warnings.warn(
                f"The {self.label(key)} kernel fails its self-check on GPU {gpu.device.id} "
                f"({fault}), so a slower one is used. {_REPORT}",
                PerformanceWarning,
                stacklevel=2,
            )
        gpu.verdicts[self, key] = not fault
        return not fault

    def fault(self, gpu: Launcher, key: Key) -> str:
        """What is wrong with the variant, or nothing. The answer is kept on disk."""
        if gpu.device.identity is None:
            return ""
        with suppress(KeyError):
            return self.recall(gpu.device.identity, key)
        if gpu.rehearses:
            self._rehearse(gpu, key)
            return ""
        with gpu.expecting(lambda stand_in: self._rehearse(stand_in, key)):
            return self.first_fault(gpu, key)

    def _rehearse(self, stand_in: Launcher, key: Key) -> None:
        if not builds.is_first_rehearsal((self, key, stand_in.device.capability)):
            return
        for allowed in (False, True):
            scratch = type(stand_in)(stand_in.device)
            scratch.on_trial, scratch.verdicts[self, key] = True, allowed
            self._trial(scratch, *key)

    def first_fault(self, gpu: Launcher, key: Key) -> str:
        self.check_reference(gpu, key)
        return self.judge(gpu, key)

    def check_reference(self, gpu: Launcher, key: Key) -> None:
        """This goes first, so that no earlier failure of the device is blamed on the variant."""
        if fault := self._run(gpu, key, allowed=False):
            raise DeviceError(
                f"GPU {gpu.device.id} computes wrong results: the reference kernel for the "
                f"{self.label(key)} differs from NumPy ({fault}). {_REPORT}"
            )

    def judge(self, gpu: Launcher, key: Key) -> str:
        """Try the variant afresh."""
        try:
            fault = self._run(gpu, key, allowed=True)
        except OutOfMemoryError:
            raise
        except CompilerError as error:
            return str(error)  # not remembered: a full disk or a signal may have caused it
        except DeviceError as error:
            fault = str(error)
        self.remember(gpu.device.identity, key, fault)
        return fault

    def recall(self, identity: str | None, key: Key) -> str:
        """The fault that was remembered, or a KeyError."""
        return disk.read("verdict", self._inputs(identity, key)).decode()

    def remember(self, identity: str | None, key: Key, fault: str) -> None:
        disk.write("verdict", self._inputs(identity, key), fault.encode())

    def _inputs(self, identity: str | None, key: Key) -> list[str]:
        return [str(identity), source_hash(), self.label(key)]

    def _run(self, gpu: Launcher, key: Key, allowed: bool) -> str:
        scratch = type(gpu)(cast(Device, _Poisoning(gpu.device)))
        scratch.on_trial, scratch.verdicts[self, key] = True, allowed
        with gpu.device.uncounted():
            faults = [_mismatch(scratch, outcome) for outcome in self._trial(scratch, *key)]
        return next(filter(None, faults), "")


#: Every variant by name, for `gpugraph doctor`, which checks the examples of each.
VARIANTS: dict[str, Variant] = {}


def variant(
    name: str, examples: Sequence[Key], need: Need | None = None
) -> Callable[[Trial], Variant]:
    """Declare a variant by its trial, `trial(gpu, *key)`."""

    def declare(trial: Trial) -> Variant:
        VARIANTS[name] = Variant(name, trial, examples, need)
        return VARIANTS[name]

    return declare
