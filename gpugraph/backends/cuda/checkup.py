"""The whole self-check, afresh and in subprocesses: an illegal access ruins a process's GPU."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from gpugraph.backends import cuda
from gpugraph.backends.cuda.selfcheck import VARIANTS
from gpugraph.errors import DeviceError

OUT_OF_TIME = "it had not finished in time"

_SECONDS = 600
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
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            death = f"its process ended with status {done.returncode}: {last}"
    except subprocess.TimeoutExpired as error:
        output, death = error.stdout or b"", OUT_OF_TIME
    return [json.loads(line[2:]) for line in output.splitlines() if line[:2] == b"= "], death


def try_examples(device_id: int, name: str, start: int, stop: int) -> Iterator[str]:
    """The fault of each example, up to the first that has one."""
    gpu, variant = cuda.open_backend(device_id), VARIANTS[name]
    for key in variant.examples[start:stop]:
        try:
            fault = variant.fault(gpu, key, afresh=True)
        except DeviceError as error:
            fault = str(error)
        yield fault
        if fault:
            return


def _examine(device_id: int, name: str, cases: range, deadline: float) -> list[Finding]:
    variant = VARIANTS[name]
    keys, faults = variant.examples[cases.start : cases.stop], list[str]()
    while len(faults) < len(keys):
        job = device_id, name, cases[len(faults)], cases.stop
        left = max(deadline - time.monotonic(), 0)
        found, death = in_subprocess(__name__, try_examples.__name__, *job, seconds=left)
        faults += found
        if death == OUT_OF_TIME:
            faults += [death] * (len(keys) - len(faults))
        elif (death or not found) and len(faults) < len(keys):
            # Remembered, or it would take the user's process with it too.
            death = death or "its process ended without an answer"
            variant.condemn(cuda.open_backend(device_id), keys[len(faults)], death)
            faults.append(death)
    return [Finding(name, variant.label(k), fault) for k, fault in zip(keys, faults, strict=True)]


def examine(
    device_id: int,
    names: Sequence[str] = (),
    most: int | None = None,
    seconds: float = _SECONDS,
    processes: int = _PROCESSES,
) -> list[Finding]:
    """Try at most `most` examples of the named variants, by default all that the GPU can run."""
    device, deadline = cuda.open_backend(device_id).device, time.monotonic() + seconds
    jobs = []
    for name in names or [name for name, variant in VARIANTS.items() if variant.suits(device)]:
        cases = range(len(VARIANTS[name].examples))[:most]
        jobs += [(name, cases[i : i + _CASES_PER_PROCESS]) for i in cases[::_CASES_PER_PROCESS]]
    with ThreadPoolExecutor(processes) as pool:
        groups = pool.map(lambda job: _examine(device_id, job[0], job[1], deadline), jobs)
        return [finding for group in groups for finding in group]
