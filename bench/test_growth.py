"""How time and peak memory grow. Each row compares gpugraph with itself on less."""

import os

import pytest

import gpugraph as gg
from bench import peak, workloads
from bench.workloads import agree, classifier, labelled, training_step, untrained

NETWORK = "mobilenet_v2"
two_threads = pytest.mark.parametrize("threads", [2], ids=["threads2"], indirect=True)
works = pytest.mark.parametrize("work", ["inference", "training"])


def run_of(work, images):
    """Compiled inference, or an eager training step."""
    if work == "training":
        run = training_step(untrained(NETWORK), labelled(images), "momentum")
    else:
        fast = gg.compile(classifier(NETWORK)[1])
        run = lambda: fast(images).numpy()  # noqa: E731
    run()
    return run


@two_threads
@works
def test_growth_with_batch(race, record, sizes, work, threads):
    """Batch 16, against smaller ones."""
    smaller = {"batch 4": 4}, {"batch 1": 1}
    peers, also = ({k: run_of(work, sizes.images(n)) for k, n in x.items()} for x in smaller)
    race(run_of(work, sizes.images(16)), peers, also=also)

    def memory(batch):
        return peak.measure(threads, work, sizes, NETWORK, batch)[0]

    peers, also = ({k: memory(n) for k, n in x.items()} for x in smaller)
    record(memory(16), peers, also=also, unit="B", detail="memory")


@two_threads
@works
def test_growth_with_threads(race, record, sizes, work, threads):
    """Every processor, against one and the powers of two between."""
    most = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    images = sizes.images(4)

    def on(count):
        gg.set_num_threads(count)
        run = run_of(work, images)
        return lambda: (gg.set_num_threads(count), run())[1]

    ours, peers = on(most), {"1 thread": on(1)}
    also = {f"{2**i} threads": on(2**i) for i in range(1, (most - 1).bit_length())}
    agree(ours, peers | also, 1e-2 if work == "training" else 1e-4)
    race(ours, peers, also=also)
    many, one = (peak.measure(count, work, sizes, NETWORK, 4)[0] for count in (most, 1))
    record(many, {"1 thread": one}, unit="B", detail="memory")


@two_threads
@pytest.mark.parametrize("work", ["compile", "replay", "backward"])
def test_growth_with_length(race, record, sizes, work, threads):
    """A graph ten times as long, so a ratio of 10 is linear. `compile` traces and folds too."""

    def run_on(units):
        model, x = workloads.chain(units)
        fast = gg.compile(model)
        run = {
            "compile": lambda: gg.compile(model)(x),
            "replay": lambda: fast(x),
            "backward": lambda: model(x).backward(),
        }[work]
        run()
        return run

    lengths = 10 * sizes.chain, sizes.chain
    long, short = map(run_on, lengths)
    race(long, {"a tenth": short})
    if work != "replay":
        long, short = (peak.measure(threads, "chain", sizes, n, work)[0] for n in lengths)
        record(long, {"a tenth": max(short, 1)}, unit="B", detail="memory")
