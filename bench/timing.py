"""Wall-clock timing that needs no plugin."""

import statistics
import time


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def calls_per_block(run, block_seconds):
    run()
    return max(3, min(200, int(block_seconds / seconds(run))))


def medians(runs, blocks, block_seconds):
    """The median seconds of each named callable, timed in alternating blocks."""
    calls = {name: calls_per_block(run, block_seconds) for name, run in runs.items()}
    times = {name: [] for name in runs}
    for _ in range(blocks):
        for name, run in runs.items():
            times[name] += [seconds(run) for _ in range(calls[name])]
    return {name: statistics.median(each) for name, each in times.items()}
