"""Forward pass, backward pass and update, recorded without data and replayed, against eager."""

from types import SimpleNamespace

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.backends.cpu import estimates
from gpugraph.backends.cuda.products import gemm
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Embedding, Linear, Pool2D, Sequential
from tests.support import Net, assert_close, normal

pytestmark = pytest.mark.filterwarnings("error")


def classes(count, *shape, seed):
    return gg.to_variable(np.random.default_rng(seed).integers(count, size=shape))


def cross_entropy(model, x, label):
    return L.mean(L.softmax_with_cross_entropy(model(x), label))


def images(*shape):
    return lambda n: [gg.to_variable(normal(*shape, seed=n)), classes(4, shape[0], 1, seed=n)]


# Each gives a model, its loss, its nth batch, and kernels that the plan must hold.


def resnet(example):
    kernels = {"batch_norm_training", "batch_norm_grad", "max_pool_grad", "conv2d_weight_grad"}
    return gg.models.resnet18(num_classes=4), cross_entropy, images(4, 3, 40, 40), kernels


def convolutions(example):
    model = Sequential(
        Conv2D(3, 8, 3, padding=1, bias_attr=False),
        BatchNorm(8, "relu"),
        Pool2D(2, "max", 2),
        Net(lambda net, x: L.elementwise_add(x, net.conv(x), act="relu"), conv=Conv2D(8, 8, 1)),
        Conv2D(8, 8, 3, padding=1, groups=8, act="tanh"),
        BatchNorm(8, use_global_stats=True),
        Pool2D(2, "avg", 2),
        Net(lambda net, x: net.head(L.reshape(x, [0, -1])) + 1.0, head=Linear(32, 4)),
    )
    kernels = {"batch_norm_training", "batch_norm", "batch_norm_grad", "avg_pool_grad"}
    return model, cross_entropy, images(3, 3, 8, 8), kernels


def transformer(example):
    code = example("transformer")
    args = SimpleNamespace(width=8, heads=2, layers=1, dropout=0.1, length=4, batch_size=3)
    kernels = {"layer_norm", "layer_norm_grad", "softmax", "softmax_grad", "cross_entropy"}

    def batch(n):
        return code.draw_batch(np.random.RandomState(n), args)

    return code.Transformer(args), code.loss_of, batch, kernels


def lstm(example):
    def loss(model, words, following):
        logits, _ = model(words, model.first_states(3))
        return L.mean(L.softmax_with_cross_entropy(logits, following))

    def batch(n):
        return [classes(9, 3, 4, seed=n), classes(9, 3, 4, 1, seed=n + 1)]

    return example("language_model").LanguageModel(8, 2, 0.2), loss, batch, {"cross_entropy_grad"}


def falling(rate):
    return fluid.dygraph.ExponentialDecay(rate, 1, 0.5)


def momentum(parameters):
    return M.Momentum(falling(1e-3), 0.9, parameters, regularization=fluid.regularizer.L2Decay(0.1))


def adam(parameters):
    # With the usual epsilon, a gradient that is only rounding noise would take a whole step.
    clip = fluid.clip.GradientClipByGlobalNorm(1.0)
    return M.Adam(falling(1e-2), epsilon=1e-3, parameter_list=parameters, grad_clip=clip)


def plans(step):
    return [x.plan for case in step._cases.values() for x in case.plans if x.plan]


def train(network, make_optimizer, replayed):
    """The losses, and the state after four steps."""
    gg.seed(0)
    model, loss_of, batch, kernels = network()
    optimizer = make_optimizer(model.parameters())

    def step(*feeds):
        loss = loss_of(model, *feeds)
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        return loss

    step = gg.compile_step(step) if replayed else step
    losses = [step(*batch(n)) for n in range(4)]
    if replayed:
        if not gg.CPUPlace()._backend.offers("softmax", normal(1), 0):  # with no compiled kernels
            kernels = set()
        (plan,) = plans(step)
        assert {"update_all", *kernels} <= {call.kernel for call in plan.arena.calls}
    saved = [x for x in optimizer.state_dict().values() if isinstance(x, gg.Tensor)]
    return [x.numpy() for x in (*losses, *model.parameters(), *saved)]


def check(network, make_optimizer):
    runs = [train(network, make_optimizer, replayed) for replayed in (True, False)]
    for actual, expected in zip(*runs, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("make_optimizer", [momentum, adam])
@pytest.mark.parametrize("network", [convolutions, transformer, lstm])
def test_small_networks(place, example, network, make_optimizer):
    check(lambda: network(example), make_optimizer)


@pytest.mark.parametrize("make_optimizer", [momentum, adam])
@pytest.mark.parametrize(
    "place", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True
)
def test_resnet_18(place, example, make_optimizer, monkeypatch):
    # The CPU picks Winograd's tile by whether packed weights are kept, which a plan's inputs are
    # not. Tiles round differently, and 18 layers of batch norm at this size magnify that.
    pick = estimates.winograd_tile
    monkeypatch.setattr(estimates, "winograd_tile", lambda *args: pick(*args[:4], False, args[5]))
    # So do the statistics that only a plan takes from a convolution's tallies. One relu that then
    # falls on the other side of 0 changes a gradient by a tenth. The next test covers those.
    monkeypatch.setattr(gemm, "tallying", lambda *_: None)
    check(lambda: resnet(example), make_optimizer)


@pytest.mark.slow
def test_the_statistics_of_resnet_18_against_float64(cuda):
    """The weights stay as they are, since only gradients jump where a relu's input passes 0."""

    def statistics(place, dtype):
        with gg.guard(place):
            gg.seed(0)
            model, loss_of, batch, _ = resnet(None)
            for x in model.state_dict().values():
                x._data = x.astype(dtype)._data

            def step(x, label):
                loss = loss_of(model, x, label)
                loss.backward()
                model.clear_gradients()
                return loss

            step = gg.compile_step(step) if place is cuda else step
            losses = [step(x.astype(dtype), label) for x, label in map(batch, range(4))]
            return step, [x.numpy() for x in (*losses, *model.state_dict().values())]

    step, found = statistics(cuda, "float32")
    ((replay,),) = (plan._replays.values() for plan in plans(step))
    assert "TALLIES" in {x.kernel.settings.get("PASS") for x in replay.recording.commands}
    for pair in zip(found, statistics(gg.CPUPlace(), "float64")[1], strict=True):
        assert_close(*pair)


class OnTheDevice(fluid.dygraph.LearningRateDecay):
    def step(self):
        return L.exp(self.create_lr_var(-self.step_num))


OPTIMIZERS = {
    "a rate in a tensor": lambda p: M.SGD(OnTheDevice(begin=2), p),
    "lazy adam": lambda p: M.Adam(falling(0.1), parameter_list=p, lazy_mode=True),
    "adamax": lambda p: M.Adamax(falling(0.1), parameter_list=p),
    "lamb": lambda p: M.Lamb(falling(0.1), parameter_list=p),
    "lars": lambda p: M.LarsMomentum(falling(0.1), 0.9, parameter_list=p),
    "rmsprop": lambda p: M.RMSProp(falling(0.1), centered=True, parameter_list=p),
    "dpsgd": lambda p: M.Dpsgd(falling(0.1), sigma=0.1, parameter_list=p),
}


def two_dtypes():
    def forward(net, words):
        return net.head(L.cast(net.table(words), "float64"))

    model = Net(
        forward, table=Embedding([9, 3], is_sparse=True), head=Linear(3, 4, dtype="float64")
    )
    return model, cross_entropy, lambda n: [classes(9, 5, seed=n), classes(4, 5, 1, seed=n)], ()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_number_of_an_optimizer_is_frozen(on_cpu, name):
    check(two_dtypes, OPTIMIZERS[name])
