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


def wait_until_idle(patience=1.0):
    """Returns once no thread of this process is spinning, as pools do for a while after work."""
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.012)
        if time.process_time() - before < 0.002:
            return
