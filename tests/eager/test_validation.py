"""Under `eval()` memory stays bounded, and gradients are right or an error."""

import copy
import weakref

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.core import tape
from gpugraph.fluid import _validation
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from tests.support import Net, assert_close, normal, variable

#: A batch of `rows` has 2 KB.
BUDGET = 40_000


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(_validation, "BUDGET", BUDGET)
    monkeypatch.setattr(_validation, "TRAINING_BUDGET", 4 * BUDGET)
    monkeypatch.setattr(_validation, "_calls", _validation._Calls())
    _validation.note_train()


def rows(seed=0):
    return gg.to_variable(normal(64, 8, seed=seed), zero_copy=False)


def dense(evaluating=True):
    layer = D.Linear(8, 8, act="tanh")
    if evaluating:
        layer.eval()
    return layer


def cross_entropy(logits):
    labels = gg.to_variable(np.zeros((64, 1), "int64"))
    return L.softmax_with_cross_entropy(L.expand(logits, [1, 4]), labels)


def in_the_tracers_eval_mode():
    net = dense(False)
    fluid.framework._dygraph_tracer().eval_mode()
    return net


def with_a_loss_layer():
    net, criterion = dense(), D.L1Loss()
    return lambda x: criterion(net(x), x)


def with_input_gradients():
    net = dense()

    def run(x):
        x.stop_gradient = False
        D.grad(net(x), x)
        return net(x)

    return run


VALIDATED = {
    "plain": dense,
    "a copy": lambda: copy.deepcopy(dense()),
    "a loss outside": lambda: lambda x, net=dense(): cross_entropy(net(x)),  # noqa: B008
    "a new layer each time": lambda: lambda x: dense()(x),
    "a loss layer": with_a_loss_layer,
    "two networks": lambda: lambda x, a=dense(), b=dense(): b(a(x)),  # noqa: B008
    "a wrapper in training": lambda: D.Sequential(dense(), dense()),
    "the tracer's mode": in_the_tracers_eval_mode,
    "input gradients": with_input_gradients,
}


@pytest.mark.parametrize("make", VALIDATED.values(), ids=VALIDATED)
def test_a_running_loss_and_a_list_of_outputs_keep_few_graphs(on_cpu, make):
    run, total, outputs, inputs = make(), 0, [], []
    for _ in range(100):
        x = rows()
        outputs.append(run(x))
        total += L.mean(outputs[-1])
        inputs.append(weakref.ref(x._data))
    assert sum(x() is not None for x in inputs) < 20
    assert sum(bool(y._node.edges) for y in outputs) < 20
    assert_close(total, [sum(y.numpy().mean(dtype="float64") for y in outputs)], 1e-4)


def with_a_lone_parameter():
    net, scale = dense(), L.create_parameter([1], "float32")
    return lambda x: net(x) * scale


def by_a_method():
    net = dense()
    return lambda x: L.tanh(L.matmul(L.tanh(L.matmul(x, net.weight)), net.weight))


def with_a_computed_weight():
    weight = dense().weight * 2
    return lambda x: L.tanh(L.matmul(x, weight))


def with_a_state():
    net, head, hidden = dense(), dense(False), [rows()]

    def run(x):
        hidden[0] = net(x + hidden[0])
        return head(hidden[0])

    return run


def after_fine_tuning():
    net = dense()
    net(rows()).backward()
    return net


PARTLY_IN_EVAL = {
    "a head in training": lambda: lambda x, a=dense(), b=dense(False): b(a(x)),  # noqa: B008
    "a stem in training": lambda: lambda x, a=dense(False), b=dense(): b(a(x)),  # noqa: B008
    "a wrapper and a head": lambda: D.Sequential(dense(), dense(False)),
    "a lone parameter": with_a_lone_parameter,
    "forward": lambda: dense().forward,
    "a method": by_a_method,
    "a computed weight": with_a_computed_weight,
    "a state": with_a_state,
    "after fine-tuning": after_fine_tuning,
}


@pytest.mark.parametrize("make", PARTLY_IN_EVAL.values(), ids=PARTLY_IN_EVAL)
def test_a_loop_that_might_be_training_is_bounded_too(on_cpu, make, monkeypatch):
    monkeypatch.setattr(_validation, "LONGEST_SPAN", 8)
    run, total, outputs = make(), 0, []
    for _ in range(300):
        outputs.append(run(rows()))
        total += L.mean(outputs[-1])
    assert sum(bool(y._node.edges) for y in outputs) < 80
    assert_close(total, [sum(y.numpy().mean(dtype="float64") for y in outputs)], 1e-4)


def test_beyond_the_larger_budget_a_head_outlasts_its_backbone_and_then_raises(on_cpu):
    net, head = D.Sequential(*(dense() for _ in range(8))), dense(False)

    def differentiate(switch, calls):
        switch()
        L.sums([head(net(rows(i))) for i in range(calls)]).backward()
        return head.weight.gradient()

    np.testing.assert_array_equal(differentiate(net.train, 24), differentiate(net.eval, 24))
    with pytest.raises(errors.GradientError, match="dropped"):
        net[0].weight.gradient()
    with pytest.raises(errors.GradientError, match="dropped"):
        differentiate(net.eval, 100)


def test_a_loop_that_differentiates_in_eval_may_grow(on_cpu):
    net, found = dense(False), []
    for switch in (net.train, net.eval):
        switch()
        for length in (5, 60, 200):
            hidden = rows()
            for _ in range(length):
                hidden = net(hidden) + hidden
            hidden.backward()
            found.append(net.weight.gradient())
    np.testing.assert_equal(found[3:], found[:3])


def test_a_dropped_graph_raises_and_leaves_no_partial_gradient(place):
    net = dense()
    losses = [L.mean(net(rows())) for _ in range(30)]
    for loss in (losses[0], L.sums(losses)):
        with pytest.raises(errors.GradientError, match=r"eval\(\).*no_grad"):
            loss.backward()
        with pytest.raises(errors.GradientError, match=r"eval\(\).*no_grad"):
            D.grad(loss, net.weight, allow_unused=True)
    assert net.weight.gradient() is None


def test_a_head_trains_on_features_whose_graphs_were_dropped(on_cpu):
    net, head = dense(), dense(False)

    def loss(switch=net.eval):
        switch()
        return head(L.sums([net(rows(i)) for i in range(30)]))

    (found,) = D.grad(loss(), head.weight)
    (total := loss()).backward()
    (expected,) = D.grad(loss(net.train), head.weight)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(head.weight.gradient(), expected)
    net(rows()).backward(accumulate=True)
    before = head.weight.numpy()
    for optimizer in (fluid.optimizer.SGD(1.0), fluid.optimizer.SGD(1.0, net.parameters())):
        with pytest.raises(errors.GradientError, match="dropped"):
            optimizer.minimize(total)
    fluid.optimizer.SGD(1.0, head.parameters()).minimize(total)
    assert_close(head.weight, before - expected.numpy())
    net.clear_gradients()
    assert not net.weight.gradient().any()


def recurrent(net, head):
    hidden = rows()
    for _ in range(5):
        hidden = net(hidden)
    return hidden, None


def triplet(net, head):
    return L.sums([net(L.expand(rows(i), [40, 1])) for i in range(3)]), None


def saliency(net, head):
    x = variable(normal(64, 8))
    return L.sums([net(x * (i / 30)) for i in range(30)]), x


def frozen_backbone(net, head):
    return L.sums([head(net(rows(i))) for i in range(30)]), head.weight


def perceptual_loss(net, head):
    return L.sums([net(head(rows(i))) - net(rows(-i % 7)) for i in range(30)]), head.weight


def features_gathered_after_train(net, head):
    head.train()
    return head(L.sums([net(rows(i)) for i in range(30)])), head.weight


def inside_one_call(net, head):
    outer = Net(lambda _: L.sums([net(rows(i)) for i in range(30)]))
    outer.training = net.training
    return outer(), None


def large_batches_summed(net, head):
    return L.sums([head(net(L.expand(rows(i), [40, 1]))) for i in range(16)]), head.weight


def a_recurrence_in_training(net, head):
    hidden, losses = rows(), []
    for i in range(80):
        hidden = head(hidden + net(rows(i)))
        losses.append(L.tanh(hidden))
    return L.sums(losses), head.weight


def inside_one_call_in_training(net, head):
    return Net(lambda _: L.sums([head(net(rows(i))) for i in range(100)]))(), head.weight


@pytest.mark.parametrize(
    "program",
    [
        large_batches_summed,
        a_recurrence_in_training,
        inside_one_call_in_training,
        recurrent,
        triplet,
        saliency,
        frozen_backbone,
        perceptual_loss,
        features_gathered_after_train,
        inside_one_call,
    ],
)
def test_gradients_in_eval_are_those_of_training(on_cpu, program, monkeypatch):
    if program in (saliency, frozen_backbone, perceptual_loss):  # they pass the smaller budget
        monkeypatch.setattr(_validation, "TRAINING_BUDGET", 20 * BUDGET)
    net, head, found = dense(False), dense(False), []
    for switch in (net.train, net.eval, lambda: None):
        switch()
        out, other = program(net, head)
        out.backward()
        found.append([x.gradient() for x in (net.weight, other) if x is not None])
    np.testing.assert_equal(found[1:], found[:1] * 2)


def test_training_with_batch_norms_in_eval_is_not_watched(on_cpu):
    net = D.Sequential(dense(False), D.BatchNorm(8))
    net[1].eval()
    L.mean(dense()(rows())).backward()
    for _ in range(3):
        loss = L.mean(net(rows()))
        assert not tape.open_spans
        loss.backward()
