"""Training steps on the CPU: forward, backward and the update, down to the loss as a number."""

import numpy as np
import pytest

import gpugraph as gg
from bench import peak, portable, workloads
from bench.workloads import agree, arrays_of, labelled, learn_alike, training_step, untrained
from tests.support import normal, variable

ADDITIONS = 1000


def check(ours, peers):
    losses = [ours(), ours()]
    assert losses[1] < losses[0]
    for peer in peers.values():
        learn_alike(losses, [peer(), peer()])


@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_train(race, sizes, torch_cpu, name):
    model, batches, peers, also = untrained(name), labelled(sizes.images(8)), {}, {}

    def in_torch(**options):
        twin = torch_cpu.classifier(name, arrays_of(model), channels_last=True)
        return torch_cpu.training_step(twin, batches, "momentum", **options)

    if torch_cpu:
        peers["PyTorch"], also["PyTorch with fused SGD"] = in_torch(), in_torch(fused=True)
    ours = training_step(model, batches, "momentum")
    check(ours, peers | also)
    race(ours, peers, 0.85, also=also)


@pytest.mark.parametrize(
    ("name", "target"),
    [pytest.param(*row, id=row[0]) for row in (("transformer", 1), ("lstm", 1), ("mlp", 0.6))],
)
def test_train_adam(race, sizes, torch_cpu, name, target):
    gg.seed(0)
    build, peers, also = getattr(portable, name), {}, {}
    model, batches = build(workloads.KIT, sizes)

    def in_torch(**options):
        twin = torch_cpu.portable(build, sizes, arrays_of(model))
        return torch_cpu.training_step(twin, batches, "adam", **options)

    if torch_cpu:
        peers["PyTorch"], also["PyTorch with fused Adam"] = in_torch(), in_torch(fused=True)
    ours = training_step(model, batches, "adam")
    check(ours, peers | also)
    race(ours, peers, target, also=also)


def test_small_add(race, torch_cpu):
    """Of two tensors of four elements, recording gradients."""

    def adding(x, y):
        def run():
            for _ in range(ADDITIONS):
                z = x + y
            return z.detach().numpy()

        return run

    values, peers = normal(2, 4), {}
    ours = adding(*map(variable, values))
    if torch_cpu:
        peers["PyTorch"] = adding(*(torch_cpu.torch.tensor(x, requires_grad=True) for x in values))
    agree(ours, peers)
    race(ours, peers, 1, repeats=ADDITIONS)


def test_peak_memory(record, sizes, torch_cpu, threads, tmp_path):
    """Of two steps of ResNet-50 at batch 8."""
    weights, peers = tmp_path / "weights.npz", {}
    np.savez(weights, *arrays_of(untrained("resnet50")))
    ours, losses = peak.measure(threads, "training", sizes)
    if torch_cpu:
        peers["PyTorch"], expected = peak.measure(threads, "torch_training", sizes, str(weights))
        learn_alike(losses, expected)
    weights.unlink()
    record(ours, peers, 1, unit="B")
