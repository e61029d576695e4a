"""Jobs of several ranks, through `gpugraph launch` and real MPI."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.distributed import ranks
from tests.support import assert_close

ROOT = Path(__file__).parents[2]
SCRIPT = str(Path(__file__).with_name("parallel_job.py"))


def start(folder, *arguments, **variables):
    """Runs `gpugraph ARGUMENTS`, and checks that no process of it is left."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "JOB_MARK": str(folder), **variables}
    done = subprocess.run(
        [sys.executable, "-m", "gpugraph", *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    for _ in range(50):
        if not (left := marked(folder)):
            break
        time.sleep(0.1)
    assert left == []
    return done


def marked(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [path] * (f"JOB_MARK={folder}\0".encode() in path.read_bytes())
        except OSError:
            continue
    return found


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The weights that one process reaches on whole batches."""
    folder = tmp_path_factory.mktemp("alone")
    done = start(folder, "launch", "-n", "1", "--place", "cpu", SCRIPT, "train")
    assert done.returncode == 0, done.stderr
    return gg.read_weights(folder / "model_0.pdparams")


def assert_trained(folder, done, count, alone):
    assert done.returncode == 0, done.stderr
    for rank in range(count):
        saved = gg.read_weights(folder / f"model_{rank}.pdparams")
        with np.load(folder / f"weights_{rank}.npz") as weights:
            for name, expected in alone.items():
                assert_close(weights[name], expected, 1e-5)
                np.testing.assert_array_equal(saved[name], weights[name])


@pytest.mark.parametrize(
    ("count", "place"),
    [
        (2, "cpu"),
        pytest.param(3, "cpu", marks=pytest.mark.slow),
        pytest.param(2, "cuda", marks=pytest.mark.slow),
        pytest.param(3, "cuda", marks=pytest.mark.slow),
    ],
)
def test_ranks_reach_the_weights_of_one_process(tmp_path, alone, count, place):
    arguments = "launch", "-n", str(count), "--place", place, SCRIPT, "train"
    assert_trained(tmp_path, start(tmp_path, *arguments, GPUGRAPH_CUDA="emulate"), count, alone)


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_each_path_that_a_rank_saves_is_written_once(tmp_path, count):
    script = str(Path(__file__).with_name("parallel_saves.py"))
    done = start(tmp_path, "launch", "-n", str(count), "--place", "cpu", script)
    assert (done.returncode, done.stderr) == (0, "")
    assert gg.read_weights(tmp_path / "after_the_others_ended")["weight"].item() == count - 1


def overlapping(folder, count, *arguments):
    script = str(Path(__file__).with_name("overlap_job.py"))
    launch = "launch", "-n", str(count), "--place", "cuda"
    return start(folder, *launch, script, *arguments, GPUGRAPH_CUDA="emulate")


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_gradients_are_summed_during_backward(tmp_path, count):
    done = overlapping(tmp_path, count)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_rank_that_has_ended_is_not_waited_for_during_backward(tmp_path):
    done = overlapping(tmp_path, 2, "fewer")
    assert done.returncode != 0
    assert "Rank 0 is in apply_collective_grads, but rank 1 has ended" in done.stderr


@pytest.mark.slow
def test_paddles_launcher(tmp_path, alone):
    launcher = "-m", "paddle.distributed.launch", "--selected_gpus=1,0", "--log_dir=logs"
    done = start(tmp_path, "run", *launcher, SCRIPT, "train", GPUGRAPH_CUDA="emulate")
    assert_trained(tmp_path, done, 2, alone)
    assert "CUDAPlace(1)" in (tmp_path / "logs" / "workerlog.0").read_text()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"rank 1 of 2 failed:.*Traceback.*ZeroDivisionError"),
        ("fewer", r"Rank 0 is in apply_collective_grads, but rank 1 has ended"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("die", r"rank 1 of 2 ended with signal SIGKILL"),
                ("vanish", r"rank 1 of 2 ended without waiting for the others"),
                ("orphan", r""),  # nobody is left to say who died
                ("leave", r"Rank 0 is in the model's parameters, but rank 1 has ended"),
                ("model", r"rank 0 has float32\[4, 1, 3, 3\].*rank 1 has float32\[5, 1, 3, 3\]"),
            ]
        ),
    ],
)
def test_a_fault_ends_the_job(tmp_path, fault, message):
    done = start(tmp_path, "launch", "-n", "2", "--place", "cpu", SCRIPT, fault)
    assert done.returncode != 0
    assert re.search(message, done.stderr, re.DOTALL), done.stderr


@pytest.mark.slow
def test_a_script_may_save_after_ctrl_c(tmp_path):
    start(tmp_path, "launch", "-n", "2", "--place", "cpu", SCRIPT, "interrupt")
    assert "conv.weight" in gg.read_weights(tmp_path / "interrupted.pdparams")


@pytest.mark.slow
def test_ranks_that_share_no_memory(tmp_path, alone):
    arguments = "launch", "-n", "2", "--place", "cpu", SCRIPT, "train"
    assert_trained(tmp_path, start(tmp_path, *arguments, MPIR_CVAR_NOLOCAL="1"), 2, alone)


def test_without_mpi(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('not here')")
    hidden = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    launcher = "run", "--place", "cpu", "-m", "paddle.distributed.launch", "--log_dir=logs"
    one = start(tmp_path, *launcher, SCRIPT, "train", PATH="", **hidden)
    assert one.returncode == 0, one.stderr
    assert "CPUPlace" in (tmp_path / "logs" / "workerlog.0").read_text()
    two = start(tmp_path, "launch", "-n", "2", "--place", "cpu", SCRIPT, "train", **hidden)
    assert two.returncode != 0
    assert "pip install mpi4py mpich" in two.stderr


def test_sruns_variables(monkeypatch):
    for name, value in {"STEP_NUM_TASKS": 11, "PROCID": 6, "LOCALID": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2),3")
    assert ranks.launched() == ranks.Rank(size=11, number=6, local_size=4, local_number=2)


def test_a_process_that_has_joined_no_job_keeps_its_checkpoints(on_cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "2")
    gg.save_dygraph(gg.fluid.Linear(2, 3).state_dict(), tmp_path / "sweep")
    assert gg.read_weights(tmp_path / "sweep.pdparams")["weight"].shape == (2, 3)
