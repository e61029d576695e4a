"""Everything that only a GPU can show, in under 8 minutes, as one JSON report.

    python -m bench.gpu_check [STAGE ...] [--report PATH]

It runs from the checkout, and installs nothing. With GPUGRAPH_CUDA=emulate it runs at tiny sizes.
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
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

from bench.gpu_cases import CASES
from gpugraph.backends import cuda
from gpugraph.backends.cuda.checks import check_all, selfcheck
from gpugraph.backends.cuda.runtime import cache
from gpugraph.errors import DeviceError

ROOT = Path(__file__).resolve().parents[1]
CORES = os.cpu_count() or 1
WORKERS = min(CORES, 14)
LATE = "out of time"
_MOST_FAILURES = 40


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


def self_check(seconds):
    most = 1 if cuda.emulating() else None
    findings = check_all.examine(0, most=most, seconds=seconds, processes=WORKERS)
    return _of_parts(
        {f.case: _death(f.fault) if f.fault else {"status": "passed"} for f in findings}
    )


def operators(seconds):
    if cuda.emulating():
        return _pytest(["tests/backends/test_folding.py"], seconds, 1)
    names = "backends", "eager", "graph", "training", "data", "paddle", "operators"
    folders = [f"tests/{name}" for name in names]
    return _pytest([*folders, "--dist", "worksteal"], seconds, WORKERS)


def models(seconds):
    deadline = time.monotonic() + seconds

    def compare(name):
        left = max(deadline - time.monotonic(), 0)
        found, death = check_all.in_subprocess(
            "bench.gpu_work", "against_the_cpu", name, seconds=left
        )
        if death and not (found and death == check_all.OUT_OF_TIME):
            return _death(death)
        return found[0]

    with ThreadPoolExecutor(CORES) as pool:
        return _of_parts(dict(zip(CASES, pool.map(compare, CASES), strict=True)))


def wrappers(seconds):
    return _pytest(["tests/backends/cuda/test_ptx.py"], seconds, 1)


def sanitizer(seconds):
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


def timings(seconds):
    # Earlier stages shared the GPU, so what they learnt by timing is worthless.
    for entry in cache.folder().glob("tuning-*"):
        entry.unlink()
    deadline, rows, waiting = time.monotonic() + seconds, {}, list(CASES)
    while waiting and (left := deadline - time.monotonic()) > 0:
        # A case that hangs must leave time for the others, and then goes last.
        limit = left if left < seconds / 2 else 0.75 * left
        found, death = check_all.in_subprocess("bench.gpu_work", "timings", waiting, seconds=limit)
        if death != check_all.OUT_OF_TIME and (death or not found):
            found.append(_death(death))
        rows.update(zip(waiting, found, strict=False))
        waiting = waiting[len(found) :]
        if death == check_all.OUT_OF_TIME:
            waiting = waiting[1:] + waiting[:1]
    return _of_parts({name: rows.get(name, {"status": LATE}) for name in CASES})


#: Each stage with its seconds. What one leaves over goes to those after it.
STAGES = {
    "self-check": (self_check, 35),
    "operators": (operators, 110),
    "models": (models, 100),
    "wrappers": (wrappers, 20),
    "sanitizer": (sanitizer, 35),
    "timings": (timings, 160),
}


def _machine():
    versions = {"Python": platform.python_version()}
    for package in ("numpy", "torch"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {**cuda.describe(), **versions, "cores": CORES}


def _show(name, stage):
    counts = [f"{stage[key]} {key}" for key in ("collected", "passed", "failed") if key in stage]
    print(f"{name}: {', '.join([stage['status'], *counts])}, in {stage['seconds']} s")
    for label, part in stage.get("parts", {}).items():
        times = [f"{who} {ms} ms" for who, ms in part.get("ms", {}).items()]
        if times or part["status"] != "passed":
            print(f"  {label}: {', '.join([part['status'], *times])}")
    sys.stdout.flush()


def check(names, path):
    """Run the named stages, and rewrite the report after each."""
    report = {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "source hash": selfcheck.source_hash(),
        "machine": _machine(),
        "stages": {name: {"status": "not reached"} for name in names},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic()
    for name in names:
        stage, seconds = STAGES[name]
        start, deadline = time.monotonic(), deadline + seconds * (10 if cuda.emulating() else 1)
        try:
            result = stage(max(deadline - start, 1))
        except Exception:
            result = {"status": "failed", "error": traceback.format_exc()}
        report["stages"][name] = {**result, "seconds": round(time.monotonic() - start)}
        path.write_text(json.dumps(report, indent=1) + "\n")
        _show(name, report["stages"][name])
    return _overall(stage["status"] for stage in report["stages"].values())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--report", type=Path, default=ROOT / "bench/results/gpu-check.json")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)!r}; choose from {', '.join(STAGES)}")
    try:
        if not cuda.device_count():  # else it stays closed, and free for the stages' processes
            cuda.open_backend(0)
    except DeviceError as error:
        parser.exit(1, f"{error}\nTo try this command without a GPU, set GPUGRAPH_CUDA=emulate.\n")
    status = check([name for name in STAGES if name in (options.stages or STAGES)], options.report)
    print(f"{status}; see {options.report}")
    return int(status not in ("passed", "skipped"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        # Every kernel is compiled and judged afresh, unless a cache is named.
        os.environ.setdefault("GPUGRAPH_CACHE_DIR", folder)
        sys.exit(main())
