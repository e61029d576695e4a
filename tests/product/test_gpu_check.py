"""`make gpu-check`, on the emulator at tiny sizes."""

import json
import os
import subprocess
import sys
import time

import pytest

import gpugraph as gg
from bench import gpu_cases, gpu_check, gpu_paths, gpu_work
from gpugraph.backends.cuda.checks import check_all, selfcheck
from gpugraph.backends.cuda.launch import autotune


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
    rows = stages["headline"]["parts"] | stages["timings"]["parts"]
    for name, case in gpu_cases.CASES.items():
        assert case.absence() or "gpugraph" in rows[name]["stand-ins that ran"]
    assert '"ms"' not in path.read_text()
    assert " ms" not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", gpu_cases.HEADLINES)
def test_pytorch_agrees_with_each_stand_in(monkeypatch, name):
    pytest.importorskip("torch")
    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    monkeypatch.setattr(autotune, "BUDGET", 0)
    (row,) = gpu_work.timings([name], 0, False)
    assert row["status"] == "passed"
    assert "errors of peers" not in row
    assert len(row["stand-ins that ran"]) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", gpu_cases.HEADLINES)
def test_the_cases_can_be_planned_at_full_size(idle_device, name):
    ours, _ = gpu_cases.CASES[name].build(gpu_cases.FULL)
    with idle_device.counting() as counts:
        ours()
    assert counts.kernels.total() >= gpu_cases.ROUNDS
    assert not gg.set_tf32(False)


#: Words of a path's name, and settings of kernels that it is there to run.
WANTED = {
    "attention in float32": [("ENGINE", '"mad_attention.cuh"'), ("KEY_WARPS", 1), ("KEY_WARPS", 4)],
    "attention in float16": [("ENGINE", '"tensor_attention.cuh"'), ("MASKED", True)],
    "narrow groups": [("ENGINE", '"thin_gemm.cuh"'), ("TALLIED", True), ("SHORTCUT", True)],
    "CTC": [("BANDED", True), *(("family", x) for x in ("concat", "edit_distance", "running"))],
}


@pytest.mark.parametrize("words", WANTED)
def test_a_path_reaches_its_kernels_on_a_large_card(idle_device, monkeypatch, words):
    found = []
    monkeypatch.setattr(gpu_paths.cuda, "emulating", lambda: False)
    monkeypatch.setattr(idle_device, "processors", 132)
    monkeypatch.setattr(idle_device, "launch", lambda kernel, *_: found.append(kernel))
    (name,) = gpu_check.Wishes(words).among(gpu_paths.PATHS)
    gpu_paths.PATHS[name][0]()
    for key, value in WANTED[words]:
        assert value in [{"family": kernel.family, **kernel.settings}.get(key) for kernel in found]


def test_the_stages_fit_in_eight_minutes():
    assert sum(seconds for _, seconds in gpu_check.STAGES.values()) <= 8 * 60 - 15
    (first, (_, some)), (second, (_, more)), *_ = gpu_check.STAGES.items()
    assert (first, second) == ("verdict", "headline")
    assert some + more < 120


def test_a_target_is_judged_against_the_best_run_of_its_peer():
    meets = gpu_cases.CASES["resnet50 compiled step, batch 256, bfloat16"].meets
    assert meets({"gpugraph": 7, "PyTorch eager": 10}) is True
    assert meets({"gpugraph": 7, "PyTorch eager": 10, "PyTorch CUDA graph": 8}) is False
    assert meets({"gpugraph": 7}) is None


def test_a_part_is_in_the_report_before_its_stage_ends_and_outlives_it(monkeypatch, tmp_path):
    path, row = tmp_path / "report.json", {"status": "passed", "ms": {"gpugraph": 1}}

    def stage(seconds, wishes):
        gpu_work._keep("case", row)
        for _ in range(200):
            if json.loads(path.read_text())["stages"]["only"].get("parts") == {"case": row}:
                return {"status": "out of time", "parts": {"case": {"status": "out of time"}}}
            time.sleep(0.05)

    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    monkeypatch.setattr(gpu_check, "STAGES", {"only": (stage, 1)})
    assert gpu_check.main(["--report", str(path)]) == 1
    parts = json.loads(path.read_text())["stages"]["only"]["parts"]
    assert parts == {"case": {"status": "out of time", "ms": {"gpugraph": 1}}}


def test_it_goes_on_past_a_failure_and_reports_after_each_stage(monkeypatch, tmp_path):
    path = tmp_path / "report.json"

    def second(seconds, wishes):
        return {"status": "passed", "seen": json.loads(path.read_text())["stages"], "had": seconds}

    monkeypatch.setenv("GPUGRAPH_CUDA", "emulate")
    monkeypatch.setattr(
        gpu_check, "STAGES", {"first": (lambda *_: 1 / 0, 50), "second": (second, 1)}
    )
    assert gpu_check.main(["--report", str(path)]) == 1
    stage = json.loads(path.read_text())["stages"]["second"]
    assert "ZeroDivisionError" in stage["seen"]["first"]["error"]
    assert stage["seen"]["second"] == {"status": "started"}
    assert stage["had"] > 40


def test_a_command_that_hangs_is_stopped():
    hang = "import time; print('started', flush=True); time.sleep(60)"
    assert gpu_check._run([sys.executable, "-c", hang], 1) == (None, "started\n")


def test_a_timing_that_hangs_or_dies_costs_only_its_own_row(monkeypatch, tmp_path):
    _, hangs, dies, *_ = gpu_cases.CASES
    clock = [0.0]

    def worker(module, function, names, tuning_seconds, compiling, seconds):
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
    rows = gpu_check.timings(gpu_cases.HEADLINES, 160, gpu_check.Wishes())["parts"]
    statuses = {name: row["status"] for name, row in rows.items()}
    assert statuses == dict.fromkeys(statuses, "passed") | {hangs: "out of time", dies: "failed"}
