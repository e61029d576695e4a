"""What an optimizer's step over all of ResNet-50 asks of the device."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from tests.support import normal

DECAY = {"regularization": fluid.regularizer.L2Decay(1e-4)}


class OnTheDevice(fluid.dygraph.LearningRateDecay):
    def step(self):
        return L.exp(self.create_lr_var(-self.step_num))


@pytest.fixture
def loss(idle_device):
    model = gg.models.resnet50()
    x, labels = gg.to_variable(normal(2, 3, 32, 32)), gg.to_variable(np.array([[1], [2]]))
    found = L.mean(L.softmax_with_cross_entropy(model(x), labels))
    found.backward()
    assert len(M.SGD(0.1).backward(found)) == 161
    yield found  # noqa: PT022 (the model must outlive the test)


def launches(device, optimizer, loss):
    """In the first step, which makes the accumulators, and in the second."""
    found = []
    for _ in range(2):
        with device.counting() as counts:
            optimizer.minimize(loss)
        assert (counts.synchronizations, counts.downloads) == (0, 0)
        found.append(counts.launches)
    return found


def test_adam_with_weight_decay_is_one_launch(idle_device, loss):
    assert launches(idle_device, M.Adam(L.cosine_decay(0.1, 1, 9), **DECAY), loss) == [3, 1]


def test_every_step_is_a_few_launches_and_never_waits(idle_device, loss):
    clip, beta = fluid.clip, L.fill_constant([1], "float32", 0.5)
    cases = [
        (M.Momentum(0.1, 0.9, **DECAY), 1),
        (M.RMSProp(beta, centered=True, **DECAY), 1),
        (M.SGD(fluid.dygraph.StepDecay(0.1, 2)), 1),
        (M.SGD(OnTheDevice()), 3),
        (M.Adam(grad_clip=clip.GradientClipByValue(1), **DECAY), 2),
        (M.Adam(grad_clip=clip.GradientClipByNorm(1), **DECAY), 5),
        (M.Adam(grad_clip=clip.GradientClipByGlobalNorm(1), **DECAY), 6),
        (M.LarsMomentum(0.1, 0.9, **DECAY), 5),
        (M.Lamb(**DECAY), 6),
    ]
    assert [launches(idle_device, case, loss)[1] for case, _ in cases] == [n for _, n in cases]


def test_convolutions_read_stepped_weights_without_copying_them(idle_device):
    conv = fluid.dygraph.Conv2D(16, 16, 3, bias_attr=False)
    x = conv(gg.to_variable(normal(1, 16, 9, 9))).detach()
    conv(x).backward()
    M.SGD(0.1, conv.parameters()).minimize(x)
    with idle_device.counting() as counts:
        conv(x)
    assert not counts.kernels.keys() & {"elementwise", "transpose"}
