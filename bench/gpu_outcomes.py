"""A pytest plugin for gpu_check.py: keeps the tests that use the GPU, and notes each outcome at
once, so that a run which is cut short still leaves its results."""

import json
import os

from gpugraph.backends.cuda.launch import autotune


def _note(test, outcome, detail=""):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["GPU_CHECK_OUTCOMES"], "a") as file:
            print(json.dumps([test, outcome, detail]), file=file)


def _uses_the_gpu(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    by_parameter = any(isinstance(value, str) and value == "cuda" for value in values)
    return by_parameter or not {"cuda", "gpu", "real_gpu"}.isdisjoint(item.fixturenames)


def pytest_configure():
    autotune.BUDGET = 0  # it would take most of the stage's time, and the next stage tunes


def pytest_collection_modifyitems(items):
    items[:] = filter(_uses_the_gpu, items)


def pytest_xdist_node_collection_finished(ids):
    _note("", "collected", len(ids))


def pytest_collectreport(report):
    if report.failed:
        _note(report.nodeid, "failed", str(report.longrepr))


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _note(report.nodeid, report.outcome, str(report.longrepr) if report.failed else "")
