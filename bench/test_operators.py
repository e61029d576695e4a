"""Every operator at a realistic size, against Paddle 1.8.5 if PADDLE_PYTHON has it.

`--operators REGEX` times only the cases whose names match, and reports all of those.
"""

import os
import re
import statistics
import tracemalloc
from collections import defaultdict
from contextlib import closing

import numpy as np
import pytest

import gpugraph as gg
from bench import engines
from bench.operator_cases import CASES
from bench.operator_cases.dense import RANDOM, steps
from bench.operator_cases.sizing import Sequences, fixed, like
from bench.operator_cases.structured import BINS, FEATURES, RACES, WRONG_GRADIENTS
from bench.operator_runs import Runner
from gpugraph.backends import layout
from gpugraph.core.modes import switch_to_static_graph
from tests.operators.samples.detection import boxes
from tests.operators.samples.record import function, real, whole

PEER = "Paddle 1.8.5"
#: For each direction of a case, in seconds.
BUDGET = 0.02
#: Of the whole sweep. A row shows its median pass, since a shared machine changes its pace.
PASSES = 3
#: Rows that meet their target are shown until there are this many.
SHOWN = 20


def settle(x):
    """Paddle copies where we make a view, so the view is charged for a copy. Images may stay
    channels last, as the next layer wants them."""
    data = x._data
    image = data.ndim == 4 and layout.is_dense(data, layout.CHANNELS_LAST)
    if not (data.flags.c_contiguous or image):
        x._place._backend.copy(data)
    return x


def compare(name, ours, theirs):
    assert [size for size, _ in ours] == [size for size, _ in theirs], name
    if CASES[name] in RANDOM:
        return
    for (_, found), (_, expected) in zip(ours, theirs, strict=True):
        scale = np.abs(np.nan_to_num(np.array(expected, float), posinf=0, neginf=0)).max(initial=0)
        np.testing.assert_allclose(found, expected, 0, 1e-3 * scale, err_msg=name)


@pytest.fixture
def peer(threads):
    if not (python := os.environ.get("PADDLE_PYTHON")):
        yield None
        return
    with closing(engines.Worker(python, "bench.operator_runs", threads)) as worker:
        yield worker


def test_operators(record, peer, threads, pytestconfig):
    chosen, budget = pytestconfig.option.operators, 0 if pytestconfig.option.quick else BUDGET
    measure, rows = switch_to_static_graph(Runner(gg.fluid, settle, warming=5).measure), []
    times = defaultdict(list)
    for _ in range(PASSES if budget else 1):
        for name in (name for name in CASES if re.search(chosen, name)):
            theirs = peer and peer.ask("measure", name, budget)
            for way, (seconds, results) in measure(name, budget).items():
                is_wrong = name in (WRONG_GRADIENTS if way == "backward" else ())
                if theirs and not (is_wrong or (threads > 1 and name in RACES)):
                    compare(name, results, theirs[way][1])
                times[f"{name}, {way}"].append((seconds, theirs[way][0] if theirs else 1))
    for detail, pairs in times.items():
        ours, theirs = sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
        rows.append((ours, {PEER: theirs} if peer else {}, detail))
    # Without a peer, the slowest come first.
    ratios = [seconds / peers.get(PEER, 1) for seconds, peers, _ in rows]
    for rank, i in enumerate(np.argsort(ratios)[::-1]):
        seconds, peers, detail = rows[i]
        if chosen or rank < SHOWN or (peers and ratios[i] > 1):
            record(seconds, peers, 1, detail=detail)
    if peer:
        # Each of Paddle's times counts as a second, so that all the rows weigh the same.
        detail = f"mean ratio of {len(rows)} rows"
        record(statistics.mean(ratios), {PEER: 1}, 0.4, detail=detail)


def _distances(n):
    return like("edit_distance True", *[whole(0, 30, 64, n)] * 2, *[whole(n // 2, n, 64)] * 2)


#: Cases in which a careless formula costs more than its work, given a factor for that work.
GROWING = {
    "topk": lambda n: function("topk", fixed(16, 30_000 * n), k=5),
    "argsort": lambda n: function("argsort", real(16, 1000 * n)),
    "unique": lambda n: function("unique", whole(0, 10_000 * n, 20_000 * n)),
    "cumsum": lambda n: function("cumsum", real(64, 1000 * n)),
    "slices": lambda n: steps("slices", 40 * n),
    "gather": lambda n: function("gather", real(1000 * n, 64), whole(0, 1000 * n, 1000 * n)),
    "adaptive_pool2d": lambda n: function("adaptive_pool2d", real(1, 64, 65, 65 * n), pool_size=6),
    "row_conv": lambda n: like("row_conv", real(4, 200 * n, 128), real(8, 128)),
    "edit_distance": lambda n: _distances(round(50 * n**0.5)),
    "roi_align": lambda n: function(
        "roi_align", FEATURES, Sequences(boxes(128 * n, scale=600), [64 * n] * 2), **BINS
    ),
}


@switch_to_static_graph
def peak_memory(case):
    """The most that the arrays and objects of a call hold at once."""
    with Runner(gg.fluid, settle).ways(case) as ways:
        tracemalloc.start()
        [*ways.values()][-1]()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


@pytest.mark.parametrize("threads", [1], ids=["threads1"], indirect=True)
@pytest.mark.parametrize("name", GROWING)
def test_operator_growth(record, pytestconfig, threads, name):
    """Ten times the work, so a ratio of 10 is linear. It has the gradient if there is one."""
    budget = 0 if pytestconfig.option.quick else 5 * BUDGET
    measure = switch_to_static_graph(Runner(gg.fluid, settle, warming=5).measure)
    large, small = ([*measure(GROWING[name](n), budget).values()][-1][0] for n in (10, 1))
    record(large, {"a tenth": small})
    large, small = (peak_memory(GROWING[name](n)) for n in (10, 1))
    record(large, {"a tenth": small}, unit="B", detail="memory")
