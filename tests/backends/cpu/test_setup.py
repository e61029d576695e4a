"""Choosing the backend, the SIMD level and the number of threads."""

import os
import shutil
import subprocess
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pytest

from gpugraph import errors
from gpugraph.backends import cpu
from gpugraph.backends.cpu import extension, threads
from gpugraph.backends.cpu.reference import NumpyBackend


@pytest.fixture
def reopen(monkeypatch):
    """`open_backend` without its cache, so that other tests keep the real backend."""
    monkeypatch.delenv("GPUGRAPH_SIMD", raising=False)
    monkeypatch.setattr(extension, "problem", extension.problem.__wrapped__)
    return cpu.open_backend.__wrapped__


def test_the_extension_is_built():
    """Without it the tests of the native kernels are skipped, which must not pass unnoticed."""
    assert extension.problem() is None
    assert cpu.describe()["extension"] == "loaded"


def test_the_variable_caps_the_level(reopen, monkeypatch):
    widest, *_ = levels = extension.available_levels()
    assert reopen().level == widest
    for cap, level in [("avx512", widest), *zip(levels, levels, strict=True)]:
        monkeypatch.setenv("GPUGRAPH_SIMD", cap)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert getattr(reopen(), "level", "none") == level
        assert cpu.describe()["SIMD level"].startswith(level)
    monkeypatch.setenv("GPUGRAPH_SIMD", "mmx")
    with pytest.raises(errors.ArgumentError, match=r"GPUGRAPH_SIMD must be one of .* 'mmx'"):
        reopen()


def broken():
    raise ImportError("undefined symbol")


@pytest.mark.parametrize(
    ("importer", "reason"),
    [
        (lambda: None, "not built"),
        (broken, "undefined symbol"),
        (lambda: types.SimpleNamespace(INTERFACE=0, __file__="old.so"), "other sources"),
    ],
)
def test_numpy_serves_with_a_warning(reopen, monkeypatch, importer, reason):
    monkeypatch.setattr(extension, "_import", importer)
    with pytest.warns(errors.PerformanceWarning, match=reason) as caught:
        assert type(reopen()) is NumpyBackend
    assert len(caught) == 1
    assert reason in cpu.describe()["extension"]


def test_the_backend_is_opened_once():
    assert cpu.open_backend() is cpu.open_backend()


def test_a_checkout_finds_the_installed_extension(tmp_path):
    package, checkout = Path(errors.__file__).parent, tmp_path / "gpugraph"
    shutil.copytree(package, checkout, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    (checkout / "__init__.py").write_text("")
    assert extension.problem() is None
    installed = sys.modules[extension.NAME].__file__
    script = (
        "from gpugraph.backends import cpu; import sys; cpu.open_backend();"
        "print(cpu.__file__, sys.modules[cpu.extension.NAME].__file__, sep='\\n')"
    )
    # -S leaves out the import hook of an editable install.
    path = os.pathsep.join(map(str, [Path(installed).parents[3], Path(np.__file__).parents[1]]))
    run = subprocess.run(
        [sys.executable, "-S", "-W", "error", "-c", script],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": path, "GPUGRAPH_SIMD": ""},
        capture_output=True,
        text=True,
    )
    source = str(checkout / "backends/cpu/__init__.py")
    assert run.stdout.splitlines() == [source, installed], run.stderr


@pytest.mark.parametrize("n", [0, -1, 10**6, 2.0, True, "2", None])
def test_bad_thread_counts_change_nothing(n):
    before = cpu.get_num_threads()
    with pytest.raises(errors.Error, match="set_num_threads: n must"):
        cpu.set_num_threads(n)
    assert cpu.get_num_threads() == before


@pytest.mark.parametrize(
    ("variable", "quotas", "expected"),
    [("5", [1], 5), ("3,2", [], 3), ("", [], 6), ("0", [8, 2.5], 2), ("many", [0.2], 1)],
)
def test_the_default_thread_count(monkeypatch, variable, quotas, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(threads, "cpu_quotas", lambda: quotas)
    assert threads.default_count() == expected


def test_quotas_of_both_kinds_of_control_group(tmp_path):
    assert list(threads.cpu_quotas(tmp_path)) == []
    files = {
        "proc/self/cgroup": "0::/pod/app\n3:cpu,cpuacct:/hidden\n4:memory:/\n",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(threads.cpu_quotas(tmp_path)) == [2.5, 4]
