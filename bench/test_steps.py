"""Training steps under `compile_step`, against PyTorch with its fused optimizers."""

import numpy as np
import pytest

import gpugraph as gg
from bench import peak, portable, workloads
from bench.timing import seconds
from bench.workloads import arrays_of, labelled, learn_alike, training_step, untrained

pytestmark = pytest.mark.filterwarnings("error::gpugraph.errors.PerformanceWarning")

#: The first call makes the accumulators, the second plans, and the rest replay.
CALLS = 4


def rows(*targets):
    return pytest.mark.parametrize(("name", "target"), [pytest.param(*x, id=x[0]) for x in targets])


def torch_steps(torch_cpu, twin, batches, optimizer, compiles):
    """`twin()` makes the model."""
    if torch_cpu is None:
        return {}
    ways = {"PyTorch": False} | ({"torch.compile": True} if compiles else {})
    return {
        name: torch_cpu.training_step(twin(), batches, optimizer, compiled, fused=True)
        for name, compiled in ways.items()
    }


def check(ours, peers, is_stable=True):
    losses = [ours() for _ in range(CALLS)]
    assert losses[1] < losses[0]
    for peer in peers.values():
        expected = [peer() for _ in range(CALLS)]
        learn_alike(losses[:2], expected[:2])
        if is_stable:
            learn_alike(losses[2:], expected[2:])


@rows(("resnet50", 0.62), ("mobilenet_v2", 0.55))
def test_compiled_step(race, sizes, torch_cpu, pytestconfig, name, target):
    """`torch.compile` takes minutes for each of these, so it needs `--compile-images`."""
    model, batches = untrained(name), labelled(sizes.images(8))

    def twin():
        return torch_cpu.classifier(name, arrays_of(model), channels_last=True)

    peers = torch_steps(torch_cpu, twin, batches, "momentum", pytestconfig.option.compile_images)
    ours = training_step(model, batches, "momentum", compiled=True)
    # On tiny images, batch norms magnify rounding until PyTorch's own optimizers part ways.
    check(ours, peers, is_stable=not pytestconfig.option.quick)
    race(ours, peers, target)


@rows(("transformer", 0.8), ("lstm", 0.8), ("mlp", 0.2))
def test_compiled_step_adam(race, sizes, torch_cpu, pytestconfig, name, target):
    gg.seed(0)
    build = getattr(portable, name)
    model, batches = build(workloads.KIT, sizes)

    def twin():
        return torch_cpu.portable(build, sizes, arrays_of(model))

    peers = torch_steps(torch_cpu, twin, batches, "adam", not pytestconfig.option.quick)
    ours = training_step(model, batches, "adam", compiled=True)
    check(ours, peers)
    race(ours, peers, target)


def test_compiled_step_memory(record, sizes, torch_cpu, threads, tmp_path):
    """Of ResNet-50 at batch 8, from the first call on."""
    weights, peers = tmp_path / "weights.npz", {}
    np.savez(weights, *arrays_of(untrained("resnet50")))
    ours, losses = peak.measure(threads, "training", sizes, "resnet50", 8, CALLS, True)
    if torch_cpu:
        job = ("torch_training", sizes, str(weights), CALLS, True)
        peers["PyTorch"], expected = peak.measure(threads, *job)
        learn_alike(losses[2:], expected[2:])
    weights.unlink()
    record(ours, peers, 0.65, unit="B")


def test_compiled_step_first_calls(record, sizes, threads):
    """How much longer ResNet-50's first two calls take, together, than two eager steps."""
    batches = labelled(sizes.images(8))
    eager = training_step(untrained("resnet50"), batches, "momentum")
    usual = min(seconds(eager) for _ in range(3))
    del eager
    compiled = training_step(untrained("resnet50"), batches, "momentum", compiled=True)
    record(max(seconds(compiled) + seconds(compiled) - 2 * usual, 0), {}, limit=2)
