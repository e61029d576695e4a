"""What whole models ask of the device, counted on one that runs nothing."""

from collections import Counter

import numpy as np
import pytest

import gpugraph as gg
from bench import gpu_networks
from gpugraph import fluid
from tests.support import normal


@pytest.fixture
def resnet50(idle_device):
    idle_device.processors = 132  # an H100's, so that products are split as they are there
    return gg.models.resnet50()


def test_each_request_is_counted(emulated_device):
    fluid.layers.relu(gg.to_variable(np.ones(4, "float32")))  # a device's first launch sets it up
    with emulated_device.counting() as counts:
        x = gg.to_variable(np.ones(4, "float32"))
        assert fluid.layers.relu(x + x).numpy().tolist() == [2] * 4
    assert (counts.uploads, counts.launches, counts.allocations) == (1, 2, 3)
    assert (counts.downloads, counts.synchronizations, counts.graph_launches) == (1, 1, 0)
    assert counts.kernels == {"elementwise": 2}


def test_compiled_resnet50_is_one_small_graph(idle_device, resnet50):
    fast, x = gg.compile(resnet50), gg.to_variable(normal(1, 3, 224, 224))
    fast(x)
    with idle_device.counting() as counts:
        fast(x)
    assert counts.graph_launches == 1
    assert counts.launches == 2  # the input is copied in, and the result out
    assert 54 <= counts.kernels.total() - counts.kernels["split_sum"] <= 60
    assert counts.allocations == 1  # the result, which the caller keeps
    assert (counts.synchronizations, counts.uploads, counts.downloads) == (0, 0, 0)


def kernels_in_float16(device, model, values):
    fast, x = gg.compile(model, "float16"), gg.to_variable(values)
    fast(x)
    with device.counting() as counts:
        fast(x)
    return counts.kernels


def test_resnet50_in_float16_splits_only_its_deepest_products(idle_device, resnet50):
    kernels = kernels_in_float16(idle_device, resnet50, normal(1, 3, 224, 224))
    assert (kernels["split_sum"], kernels.total()) == (23, 83)


def test_a_layer_of_bert_in_float16_is_seven_kernels(idle_device, monkeypatch):
    idle_device.processors, depth = 132, 2
    sizes = gpu_networks.BERTS["bert"]._replace(depth=depth, tables=(9, 128, 2))
    monkeypatch.setitem(gpu_networks.BERTS, "bert", sizes)
    kernels = kernels_in_float16(idle_device, gpu_networks.network("bert"), sizes.ids(1))
    # The embeddings, the pooler, and the copies in and out.
    ends = Counter(gather=3, elementwise=4, sum_norm=1, matmul=1, split_sum=1)
    assert kernels == ends + Counter(matmul=4 * depth, attention=depth, sum_norm=2 * depth)


def test_folding_resnet50_is_one_launch(idle_device, resnet50):
    resnet50.eval()
    _, program = gg.trace(resnet50, [gg.to_variable(normal(1, 3, 32, 32))])
    with idle_device.counting() as counts:
        folded, _ = gg.fuse_bn(program)
    assert "batch_norm" not in {op.type for op in folded.global_block().ops}
    assert counts.kernels == {"fold": 1}


def test_a_training_step_has_few_launches_beside_its_products(idle_device):
    model = gg.models.resnet18()
    x, labels = gg.to_variable(normal(2, 3, 64, 64)), gg.to_variable(np.array([[1], [2]]))
    for _ in range(2):  # the first also packs the weights
        with idle_device.counting() as counts:
            fluid.layers.mean(fluid.layers.softmax_with_cross_entropy(model(x), labels)).backward()
    assert (counts.kernels["batch_norm"], counts.kernels["cross_entropy"]) == (4 * 20, 2)
    # Each of 8 blocks adds its shortcut, masks that sum's gradient, and adds up its input's.
    assert counts.kernels["elementwise"] <= 3 * 8 + 6


def test_a_training_step_never_waits(idle_device, resnet50):
    optimizer = fluid.optimizer.Adam(parameter_list=resnet50.parameters())

    def step():
        x, labels = gg.to_variable(normal(2, 3, 64, 64)), gg.to_variable(np.array([[1], [2]]))
        loss = fluid.layers.mean(fluid.layers.softmax_with_cross_entropy(resnet50(x), labels))
        loss.backward()
        optimizer.minimize(loss)
        resnet50.clear_gradients()

    step()
    with idle_device.counting() as counts:
        step()
    assert counts.launches > 150
    assert (counts.synchronizations, counts.downloads) == (0, 0)
