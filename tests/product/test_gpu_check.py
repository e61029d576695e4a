"""`make gpu-check`, on the emulator at tiny sizes."""

import json
import os
import subprocess
import sys

import pytest

import gpugraph as gg
from bench import gpu_cases, gpu_check
from gpugraph.backends.cuda.checks import check_all, selfcheck


@pytest.mark.slow
def test_every_stage_passes_on_the_emulator(tmp_path):
    path = tmp_path / "report.json"
    # What a machine with a GPU may lack must not be needed.
    for absent in ("tqdm", "scikit_build_core", "torch"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    variables = {"GPUGRAPH_CUDA": "emulate", "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "bench.gpu_check", "--report", path],
        cwd=gpu_check.ROOT,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr + path.read_text()
    report = json.loads(path.read_text())
    stages = report["stages"]
    assert {name: stage["status"] for name, stage in stages.items()} == dict.fromkeys(
        gpu_check.STAGES, "passed"
    )
    assert report["source hash"] == selfcheck.source_hash()
    assert {"GPUs", "Driver"} <= set(report["machine"])
    assert stages["operators"]["passed"] == stages["operators"]["collected"] > 0
    assert stages["sanitizer"]["parts"]["emulate-checked"]["cases"] > 0
    assert all(stages["timings"]["parts"][name]["ms"]["gpugraph"] > 0 for name in gpu_cases.CASES)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n, case in gpu_cases.CASES.items() if case.target])
def test_the_cases_can_be_planned_at_full_size(idle_device, name):
    ours, _ = gpu_cases.CASES[name].build(gpu_cases.FULL)
    with idle_device.counting() as counts:
        ours()
    assert counts.kernels.total() >= gpu_cases.ROUNDS
    assert not gg.set_tf32(False)


def test_the_stages_fit_in_eight_minutes():
    assert sum(seconds for _, seconds in gpu_check.STAGES.values()) <= 8 * 60 - 15


def test_it_goes_on_past_a_failure_and_reports_after_each_stage(monkeypatch, tmp_path):
    path = tmp_path / "report.json"

    def second(seconds):
        return {"status": "passed", "seen": json.loads(path.read_text())["stages"], "had": seconds}

    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    monkeypatch.setattr(
        gpu_check, "STAGES", {"first": (lambda _: 1 / 0, 50), "second": (second, 1)}
    )
    assert gpu_check.main(["--report", str(path)]) == 1
    stage = json.loads(path.read_text())["stages"]["second"]
    assert "ZeroDivisionError" in stage["seen"]["first"]["error"]
    assert stage["seen"]["second"] == {"status": "not reached"}
    assert stage["had"] > 40


def test_a_command_that_hangs_is_stopped():
    hang = "import time; print('started', flush=True); time.sleep(60)"
    assert gpu_check._run([sys.executable, "-c", hang], 1) == (None, "started\n")


def test_a_timing_that_hangs_or_dies_costs_only_its_own_row(monkeypatch, tmp_path):
    _, hangs, dies, *_ = gpu_cases.CASES
    clock = [0.0]

    def worker(module, function, names, seconds):
        rows = []
        for name in names:
            if name in (hangs, dies):
                clock[0] += seconds * (name == hangs)
                return rows, check_all.OUT_OF_TIME if name == hangs else "it died"
            rows.append({"status": "passed"})
        return rows, ""

    monkeypatch.setenv("GPUGRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(check_all, "in_subprocess", worker)
    monkeypatch.setattr(gpu_check, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    statuses = {name: row["status"] for name, row in gpu_check.timings(160)["parts"].items()}
    assert statuses == dict.fromkeys(statuses, "passed") | {hangs: "out of time", dies: "failed"}
