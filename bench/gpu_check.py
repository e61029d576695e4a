"""Everything that only a GPU can show, in under 8 minutes, as one JSON report.

    python -m bench.gpu_check [STAGE ...] [--only PATTERN] [--patience TIMES] [--report PATH]

The first two minutes give a verdict on correctness and the headline times. It runs from the
checkout, and installs nothing. With GPUGRAPH_CUDA=emulate it runs tiny stand-ins, untimed.
"""

import argparse
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import partial
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from bench.gpu_cases import CASES, HEADLINES, OTHERS
from bench.gpu_paths import PATHS
from gpugraph.backends import cuda
from gpugraph.backends.cuda.checks import check_all, selfcheck
from gpugraph.backends.cuda.runtime import cache
from gpugraph.errors import DeviceError

ROOT = Path(__file__).resolve().parents[1]
CORES = os.cpu_count() or 1
WORKERS = min(CORES, 14)
LATE = "out of time"
_MOST_FAILURES = 40


class Wishes(NamedTuple):
    #: A pattern for the names of cases and paths.
    only: str = ""
    #: By how much to multiply each limit on time, that on tuning included.
    patience: float = 1

    def among(self, names):
        return [name for name in names if re.search(self.only, name)]


def _overall(statuses):
    statuses = set(statuses)
    return next((s for s in ("failed", LATE, "passed") if s in statuses), "skipped")


def _of_parts(parts):
    return {"status": _overall(part["status"] for part in parts.values()), "parts": parts}


def _death(reason):
    return {"status": LATE if reason == check_all.OUT_OF_TIME else "failed", "error": reason}


def _run(command, seconds, **variables):
    """The exit status, or None if time ran out; and the output."""
    # Started from a test, a stage's own pytest must not take itself for one of that run's workers.
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=inherited | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
            process.wait()
        output.seek(0)
        return status, output.read()


def _pytest(paths, seconds, workers):
    if not (util.find_spec("pytest") and util.find_spec("xdist")):
        return {"status": "skipped", "reason": "pytest and pytest-xdist are needed"}
    options = ["-q", "-m", "not slow", "--tb=short", "--continue-on-collection-errors"]
    options += ["-p", "bench.gpu_outcomes", "-p", "no:cacheprovider", "-n", str(workers)]
    with tempfile.NamedTemporaryFile("r") as notes:
        command = [sys.executable, "-m", "pytest", *options, *paths]
        status, output = _run(command, seconds, GPU_CHECK_OUTCOMES=notes.name, OMP_NUM_THREADS="1")
        lines = [json.loads(line) for line in notes if line.endswith("\n")]
    counts = Counter(outcome for _, outcome, _ in lines)
    counts["collected"] = max((n for _, outcome, n in lines if outcome == "collected"), default=0)
    failures = [(test, text[-1500:]) for test, outcome, text in lines if outcome == "failed"]
    result = {"status": "failed" if failures or status else LATE if status is None else "passed"}
    if status and not failures:
        result["error"] = output[-2000:]
    return {**result, **counts, "failures": dict(failures[:_MOST_FAILURES])}


def self_check(seconds, _):
    most = 1 if cuda.emulating() else None
    findings = check_all.examine(0, most=most, seconds=seconds, processes=WORKERS)
    return _of_parts(
        {f.case: _death(f.fault) if f.fault else {"status": "passed"} for f in findings}
    )


def operators(seconds, _):
    if cuda.emulating():
        return _pytest(["tests/backends/test_folding.py"], seconds, 1)
    names = "backends", "eager", "graph", "training", "data", "paddle", "operators"
    folders = [f"tests/{name}" for name in names]
    return _pytest([*folders, "--dist", "worksteal"], seconds, WORKERS)


def _absent(names):
    reasons = {name: CASES[name].absence() for name in names if name in CASES}
    return {name: {"status": "skipped", "reason": why} for name, why in reasons.items() if why}


def compared(function, names, seconds, wishes):
    """Each in a process of its own, all at once."""
    deadline, names = time.monotonic() + seconds, wishes.among(names)
    absent = _absent(names)

    def compare(name):
        if name in absent:
            return absent[name]
        left = max(deadline - time.monotonic(), 0)
        found, death = check_all.in_subprocess("bench.gpu_work", function, name, seconds=left)
        if death and not (found and death == check_all.OUT_OF_TIME):
            return _death(death)
        return found[0]

    with ThreadPoolExecutor(CORES) as pool:
        return _of_parts(dict(zip(names, pool.map(compare, names), strict=True)))


def wrappers(seconds, _):
    return _pytest(["tests/backends/cuda/test_ptx.py"], seconds, 1)


def sanitizer(seconds, _):
    work = [sys.executable, "-c", "from bench.gpu_work import run_trials; run_trials()"]
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    )

    def watch(tool):
        if cuda.emulating():
            status, output = _run(work, seconds, GPUGRAPH_CUDA=tool)
        else:
            options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
            status, output = _run([program, *options, *work], seconds)
        if "Device not supported" in output:
            return {"status": "skipped", "reason": "compute-sanitizer does not support this device"}
        # A run that is cut short has no status, but may have printed findings.
        found = status or re.search("^=+ (Invalid|Error)", output, re.MULTILINE)
        verdict = "failed" if found else LATE if status is None else "passed"
        return {"status": verdict, "cases": output.count("ok: "), "output": output[-2000:]}

    if not (program or cuda.emulating()):
        return {"status": "skipped", "reason": "compute-sanitizer was not found"}
    tools = ["emulate-checked"] if cuda.emulating() else ["memcheck", "racecheck"]
    with ThreadPoolExecutor() as pool:
        return _of_parts(dict(zip(tools, pool.map(watch, tools), strict=True)))


def timings(names, seconds, wishes, compiling=False):
    # Earlier stages shared the GPU, so what they learnt by timing is worthless.
    for entry in cache.folder().glob("tuning-*"):
        entry.unlink()
    deadline, names = time.monotonic() + seconds, wishes.among(names)
    rows = _absent(names)
    waiting = [name for name in names if name not in rows]
    # Tuning may take half of a case's share of the time.
    settings = seconds / 2 / max(len(waiting), 1), compiling
    while waiting and (left := deadline - time.monotonic()) > 0:
        # A case that hangs must leave time for the others, and then goes last.
        limit = left if left < seconds / 2 or len(waiting) == 1 else 0.75 * left
        found, death = check_all.in_subprocess(
            "bench.gpu_work", "timings", waiting, *settings, seconds=limit
        )
        if death != check_all.OUT_OF_TIME and (death or not found):
            found.append(_death(death))
        rows.update(zip(waiting, found, strict=False))
        waiting = waiting[len(found) :]
        if death == check_all.OUT_OF_TIME:
            waiting = waiting[1:] + waiting[:1]
    return _of_parts({name: rows.get(name, {"status": LATE}) for name in names})


#: Each stage with its seconds. What one leaves over goes to those after it.
STAGES = {
    "verdict": (partial(compared, "against_the_cpu", HEADLINES), 45),
    "headline": (partial(timings, HEADLINES), 72),
    "paths": (partial(compared, "along_a_path", PATHS), 30),
    "self-check": (self_check, 35),
    "models": (partial(compared, "against_the_cpu", OTHERS), 55),
    "timings": (partial(timings, OTHERS), 80),
    "operators": (operators, 100),
    "wrappers": (wrappers, 15),
    "sanitizer": (sanitizer, 30),
}
#: Those that run only when they are named.
EXTRA_STAGES = {
    "torch-compile": (
        partial(timings, [x for x in HEADLINES if "large" not in x], compiling=True),
        450,
    )
}


def _machine():
    versions = {"Python": platform.python_version()}
    for package in ("numpy", "torch"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {**cuda.describe(), **versions, "cores": CORES}


def _show_part(label, part):
    times = [f"{who} {ms} ms" for who, ms in part.get("ms", {}).items()]
    verdict = {True: ["target met"], False: ["target missed"]}.get(part.get("met"), [])
    failed = [f"no time for {peer}" for peer in part.get("errors of peers", ())]
    if times or part["status"] != "passed":
        print(f"  {label}: {', '.join([part['status'], *times, *verdict, *failed])}", flush=True)


class _Report:
    """The file, which is whole at every moment."""

    def __init__(self, path, names):
        self._path, self._shown = path, []
        self.stages = {name: {"status": "not reached"} for name in names}
        self._content = {
            "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "source hash": selfcheck.source_hash(),
            "machine": _machine(),
            "stages": self.stages,
        }
        path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, name, stage):
        self.stages[name] = stage
        draft = self._path.with_name(f"{self._path.name}.draft")
        draft.write_text(json.dumps(self._content, indent=1) + "\n")
        draft.replace(self._path)
        for label, part in stage.get("parts", {}).items():
            if (name, label, part) not in self._shown:
                self._shown.append((name, label, part))
                _show_part(label, part)

    @contextmanager
    def following(self, name):
        """Takes in each part that a process of the stage keeps: see gpu_work.py."""
        parts, over = {}, threading.Event()

        def follow(journal):
            last = False
            while not last:
                last = over.wait(0.5)
                whole_lines = journal.read_text().split("\n")[:-1]
                if (found := dict(map(json.loads, whole_lines))) != parts:
                    parts.update(found)
                    self.write(name, {"status": "started", "parts": dict(parts)})

        self.write(name, {"status": "started"})
        with tempfile.NamedTemporaryFile() as journal:
            os.environ["GPU_CHECK_JOURNAL"] = journal.name
            follower = threading.Thread(target=follow, args=[Path(journal.name)])
            follower.start()
            try:
                yield parts
            finally:
                over.set()
                follower.join()
                del os.environ["GPU_CHECK_JOURNAL"]


def check(stages, path, wishes):
    """Run the stages, and rewrite the report as their results come."""
    report, deadline = _Report(path, stages), time.monotonic()
    patience = wishes.patience * (10 if cuda.emulating() else 1)
    for name, (stage, seconds) in stages.items():
        start, deadline = time.monotonic(), deadline + seconds * patience
        print(f"{name}:", flush=True)
        with report.following(name) as kept:
            try:
                result = stage(max(deadline - start, 1), wishes)
            except Exception:
                result = {"status": "failed", "error": traceback.format_exc()}
        for label, part in kept.items():  # a case that was cut short keeps what it had found
            parts = result.setdefault("parts", {})
            parts[label] = part | parts.get(label, {})
        report.write(name, result := {**result, "seconds": round(time.monotonic() - start)})
        counts = [
            f"{result[key]} {key}" for key in ("collected", "passed", "failed") if key in result
        ]
        print(f"  {', '.join([result['status'], *counts])}, in {result['seconds']} s", flush=True)
    return _overall(stage["status"] for stage in report.stages.values())


def main(arguments=None):
    known = STAGES | EXTRA_STAGES
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(known))
    parser.add_argument("--only", default="", metavar="PATTERN", help="for the names of cases")
    parser.add_argument(
        "--patience", type=float, default=1, metavar="TIMES", help="multiplies each time limit"
    )
    parser.add_argument("--report", type=Path, default=ROOT / "bench/results/gpu-check.json")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - set(known):
        parser.error(f"there is no stage {min(unknown)!r}; choose from {', '.join(known)}")
    wishes = Wishes(options.only, options.patience)
    if not wishes.among([*CASES, *PATHS]):
        parser.error(f"no case matches {options.only!r}; they are: {'; '.join([*CASES, *PATHS])}")
    try:
        if not cuda.device_count():  # else it stays closed, and free for the stages' processes
            cuda.open_backend(0)
    except DeviceError as error:
        parser.exit(1, f"{error}\nTo try this command without a GPU, set GPUGRAPH_CUDA=emulate.\n")
    if cuda.emulating():
        print("On the emulator, tiny stand-ins take the place of the cases, and none is timed.")
    stages = {name: stage for name, stage in known.items() if name in (options.stages or STAGES)}
    status = check(stages, options.report, wishes)
    print(f"{status}; see {options.report}")
    return int(status not in ("passed", "skipped"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        # Every kernel is compiled and judged afresh, unless a cache is named.
        os.environ.setdefault("GPUGRAPH_CACHE_DIR", folder)
        sys.exit(main())
