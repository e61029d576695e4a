"""Times gpugraph and its peers in alternating blocks, and reports the ratios."""

import functools
import os
import statistics
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import gpugraph as gg
from bench import engines, report, workloads
from bench.timing import seconds, wait_until_idle
from gpugraph.backends.cpu import get_num_threads

#: A call that is shorter than this is made once before each block, to warm caches and pools.
COLD_SECONDS = 0.1

_rows = []


def pytest_addoption(parser):
    add = parser.getgroup("gpugraph benchmarks").addoption
    add("--quick", action="store_true", help="small inputs and one call: checks, not figures")
    add("--blocks", type=int, default=5, help="how often each contestant has its turn")
    add("--compile-images", action="store_true", help="also torch.compile the image networks")
    add("--operators", default="", help="a pattern for the cases that the sweep times")
    add("--results", type=Path, help="a folder for the JSON, the table and the chart")


@pytest.fixture(scope="session")
def sizes(pytestconfig):
    return workloads.QUICK if pytestconfig.option.quick else workloads.FULL


@pytest.fixture
def on_cpu():
    with gg.guard(gg.CPUPlace()):
        yield


@pytest.fixture(params=[1, 2], ids="threads{}".format)
def threads(request, on_cpu):
    """Runs the row with each number of threads, which holds for NumPy's BLAS too."""
    before = get_num_threads()
    gg.set_num_threads(request.param)
    with threadpool_limits(request.param, "blas"):
        yield request.param
    gg.set_num_threads(before)


@pytest.fixture
def torch_cpu(threads):
    """The module of that name, or None without PyTorch."""
    if not engines.installed("torch"):
        return None
    from bench import torch_cpu

    torch_cpu.torch.set_num_threads(threads)
    return torch_cpu


@pytest.fixture(scope="session")
def paddle_python():
    """An interpreter that has Paddle 3, or None."""
    return os.environ.get("PADDLE3_PYTHON") or None


@pytest.fixture(scope="session")
def _paddle_workers():
    workers = {}
    yield workers
    for worker in workers.values():
        worker.close()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(name)` is the prefix of a classifier's Paddle files, unfolded."""

    @functools.cache
    def save(name):
        prefix = tmp_path_factory.mktemp("saved") / name
        workloads.classifier(name)[1].save(f"{prefix}.pdmodel")
        return prefix

    return save


@pytest.fixture
def paddle(_paddle_workers, paddle_python, threads):
    """`paddle(prefix, x)` gives Paddle Inference as a peer, by name, if it is installed."""

    def peer(prefix, x):
        if paddle_python is None:
            return {}
        if threads not in _paddle_workers:
            _paddle_workers[threads] = engines.PaddleInference(paddle_python, threads)
        return {"Paddle Inference": _paddle_workers[threads].load(prefix, x)}

    return peer


@pytest.fixture
def record(request):
    """Adds a row: our figure, those of the peers by name, and the most that the ratio may be."""

    def add(ours, peers, target=None, *, also=None, unit="s", detail="", limit=None):
        name = f"{request.node.name.removeprefix('test_')} {detail}".strip()
        _rows.append(report.Row(name, unit, ours, peers, also or {}, target, limit))

    return add


def _times(run, calls):
    """A peer in another process takes its times there."""
    return run.times(calls) if hasattr(run, "times") else [seconds(run) for _ in range(calls)]


@pytest.fixture
def race(benchmark, record, pytestconfig):
    """`race(ours, {name: peer})` benchmarks `ours`, in blocks between those of its peers.

    `target` is for the fastest of `peers`; those in `also` are only shown. Each callable does the
    work `repeats` times, and has been called before.
    """
    quick = pytestconfig.option.quick
    blocks, block_seconds = (1, 0) if quick else (pytestconfig.option.blocks, 0.2)

    def plan(run):
        """The calls of a block: those that warm up, and those that count."""
        if quick:
            return 0, 1
        wait_until_idle()
        (once,) = _times(run, 1)
        if once < COLD_SECONDS:
            (once,) = _times(run, 1)
        return int(once < COLD_SECONDS), max(1, min(500, round(block_seconds / once)))

    def measure(ours, peers, target=None, *, also=None, repeats=1):
        others = peers | (also or {})
        plans = {name: plan(run) for name, run in others.items()}
        own_warming, own_calls = plan(ours)
        times = {name: [] for name in others}
        rounds = iter(range(blocks * own_calls))

        def between_blocks():
            if next(rounds) % own_calls == 0:
                for name, (warming, calls) in plans.items():
                    wait_until_idle()
                    times[name] += _times(others[name], warming + calls)[warming:]
                wait_until_idle()
                _times(ours, own_warming)

        benchmark.pedantic(ours, setup=between_blocks, rounds=blocks * own_calls)
        benchmark.extra_info.update(peer_times=times, repeats=repeats)
        counted, shown = (
            {name: statistics.median(times[name]) / repeats for name in group}
            for group in (peers, also or {})
        )
        record(benchmark.stats.stats.median / repeats, counted, target, also=shown)

    return measure


@pytest.fixture
def against(record, threads, pytestconfig):
    """Races a function of a module under gpugraph and under the Paddle of a variable.

    Each has a process of its own, since the source imports `paddle`.
    """
    blocks = 1 if pytestconfig.option.quick else pytestconfig.option.blocks

    def run(module, variable, peer, job, target, check):
        with ExitStack() as stack:
            ours, theirs = both = [
                stack.enter_context(closing(engines.Worker(python, module, threads)))
                for python in (engines.AS_PADDLE, engines.setting(variable))
            ]
            ours.ask("load", *job), theirs.ask("load", *job)
            for _ in range(4):
                check(ours(), theirs())
            times = [[worker.times(3) for worker in both] for _ in range(blocks)]
        own, other = np.median(times, (0, 2))
        record(own, {peer: other}, target)

    return run


def pytest_terminal_summary(terminalreporter, config):
    if not _rows:
        return
    terminalreporter.section("medians, and ours over the peer's")
    terminalreporter.write_line(report.table(_rows))
    if config.option.results:
        report.write(_rows, config.option.results, config.option.quick)
        terminalreporter.write_line(f"\nWritten to {config.option.results}")
