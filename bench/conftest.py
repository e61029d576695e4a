"""Times gpugraph and its peers in alternating blocks, and prints the ratios."""

import statistics
import time

import pytest

from bench.timing import calls_per_block, seconds

BLOCKS = 6
#: Long enough for the thread pool of whoever ran last to stop spinning.
SETTLE_SECONDS = 0.2
BLOCK_SECONDS = 0.25

_rows = []


def _settle(run):
    time.sleep(SETTLE_SECONDS)
    run()


@pytest.fixture
def race(benchmark, request):
    """`race(ours, {name: peer})` benchmarks `ours`, in blocks between those of its peers."""

    def measure(ours, peers):
        per_block = calls_per_block(ours, BLOCK_SECONDS)
        peer_calls = {name: calls_per_block(peer, BLOCK_SECONDS) for name, peer in peers.items()}
        times = {name: [] for name in peers}
        rounds = iter(range(BLOCKS * per_block))

        def between_blocks():
            if next(rounds) % per_block == 0:
                for name, peer in peers.items():
                    _settle(peer)
                    times[name] += [seconds(peer) for _ in range(peer_calls[name])]
                _settle(ours)

        benchmark.pedantic(ours, setup=between_blocks, rounds=BLOCKS * per_block)
        own = benchmark.stats.stats.median
        for name, each in times.items():
            median = statistics.median(each)
            benchmark.extra_info[name] = {"median": median, "ratio": own / median}
            _rows.append((request.node.name.removeprefix("test_"), own, name, median))

    return measure


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("median times, and ours over the peer's")
    for case, own, peer, theirs in _rows:
        terminalreporter.write_line(
            f"{case:44}{own * 1e3:9.3f} ms  {peer:22}{theirs * 1e3:9.3f} ms {own / theirs:6.2f}"
        )
