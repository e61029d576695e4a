"""The whole self-check, afresh and in subprocesses: an illegal access ruins a process's GPU.

The parent never opens the GPU, since a card in exclusive mode takes one process at a time.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from gpugraph.backends import cuda
from gpugraph.backends.cuda import backend  # noqa: F401 (its modules declare the variants)
from gpugraph.backends.cuda.checks.selfcheck import VARIANTS
from gpugraph.backends.cuda.runtime.device import Device, OutOfMemoryError
from gpugraph.errors import DeviceError

OUT_OF_TIME = "it had not finished in time"

_STOPPED = "its process was stopped from outside"
_SECONDS, _SECONDS_APART = 600, 120
#: Each takes some hundred megabytes of the GPU.
_PROCESSES = min(os.cpu_count() or 1, 4)
_CASES_PER_PROCESS = 4


class Finding(NamedTuple):
    variant: str
    case: str
    fault: str  # empty if it passed


def in_subprocess(
    module: str, function: str, *args: Any, seconds: float = _SECONDS
) -> tuple[list[Any], str]:
    """What a generator yields in a new process, as JSON carries it; and why that ended early."""
    # With our own path, the child finds this very package, whatever lies in the working folder.
    code = (
        "import sys; sys.path[:] = sys.argv[2:]\n"
        f"import json; from {module} import {function} as work\n"
        "for item in work(*json.loads(sys.argv[1])): print('=', json.dumps(item), flush=True)"
    )
    command = [sys.executable, "-c", code, json.dumps(args), *map(str, sys.path)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds)
        output, death = done.stdout, ""
        if -done.returncode in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
            death = _STOPPED
        elif done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            death = f"its process ended with status {done.returncode}: {last}"
    except subprocess.TimeoutExpired as error:
        output, death = error.stdout or b"", OUT_OF_TIME
    return [json.loads(line[2:]) for line in output.splitlines() if line[:2] == b"= "], death


def survey(device_id: int) -> Iterator[tuple[str | None, list[str]]]:
    """The device's identity, and the variants that it can run."""
    device = cuda.open_backend(device_id).device
    yield device.identity, [name for name, variant in VARIANTS.items() if variant.suits(device)]


def try_examples(device_id: int, name: str, cases: Sequence[int]) -> Iterator[tuple[str, str]]:
    """The stages of each example, up to the first that has a fault. The last has that fault."""
    gpu, variant = cuda.open_backend(device_id), VARIANTS[name]
    for case in cases:
        variant.check_reference(gpu, key := variant.examples[case])
        yield "on trial", ""
        try:
            fault = variant.judge(gpu, key)
        except (MemoryError, OutOfMemoryError):
            yield "out of memory", ""
            raise
        yield "judged", fault
        if fault:
            return


def _blame(identity: str | None, name: str, case: int, stages: list[Any], death: str) -> str:
    """Remember a death that the variant caused, or it would take the user's process with it too."""
    death = death or "its process ended without an answer"
    if stages and stages[-1][0] == "on trial" and death not in (OUT_OF_TIME, _STOPPED):
        VARIANTS[name].remember(identity, VARIANTS[name].examples[case], death)
    return death


def try_apart(device: Device, name: str, case: int) -> str:
    """The fault of one example, for a process that has the device open and must survive it."""
    stages, death = in_subprocess(
        __name__, try_examples.__name__, device.id, name, [case], seconds=_SECONDS_APART
    )
    if stages and stages[-1][0] == "judged":
        return str(stages[-1][1])
    death = _blame(device.identity, name, case, stages, death)
    return death if stages else f"it could not be tried beside this process: {death}"


class _Checkup:
    def __init__(self, device_id: int, seconds: float) -> None:
        self._device_id, self._deadline = device_id, time.monotonic() + seconds
        found, death = self._ask(survey.__name__)
        if not found:
            raise DeviceError(f"GPU {device_id} cannot be examined: {death}")
        self._identity, self.suitable = found[0]
        self.faults: dict[tuple[str, int], str] = {}

    def _ask(self, function: str, *args: Any) -> tuple[list[Any], str]:
        left = max(self._deadline - time.monotonic(), 0)
        return in_subprocess(__name__, function, self._device_id, *args, seconds=left)

    def run(self, name: str, cases: range, alone: bool) -> None:
        """Unless `alone`, a death proves nothing: others may have held the card or its memory."""
        while waiting := [case for case in cases if (name, case) not in self.faults]:
            stages, death = self._ask(try_examples.__name__, name, waiting)
            faults = [fault for stage, fault in stages if stage == "judged"]
            self.faults.update({(name, case): x for case, x in zip(waiting, faults, strict=False)})
            if len(faults) == len(waiting) or any(faults):
                continue
            if not alone:
                return
            case = waiting[len(faults)]
            self.faults[name, case] = _blame(self._identity, name, case, stages, death)


def examine(
    device_id: int,
    names: Sequence[str] = (),
    most: int | None = None,
    seconds: float = _SECONDS,
    processes: int = _PROCESSES,
) -> list[Finding]:
    """Try at most `most` examples of the named variants, by default all that the GPU can run."""
    checkup, jobs = _Checkup(device_id, seconds), []
    for name in names or [name for name in VARIANTS if name in checkup.suitable]:
        cases = range(len(VARIANTS[name].examples))[:most]
        jobs += [(name, cases[i : i + _CASES_PER_PROCESS]) for i in cases[::_CASES_PER_PROCESS]]
    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(lambda job: checkup.run(job[0], job[1], alone=False), jobs))
    for name, cases in jobs:
        checkup.run(name, cases, alone=True)
    return [
        Finding(name, VARIANTS[name].label(VARIANTS[name].examples[i]), checkup.faults[name, i])
        for name, cases in jobs
        for i in cases
    ]
