"""The rewrites that make a training plan faster or smaller, each against eager steps."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.fluid import layers as L
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear, Sequential
from gpugraph.graph.passes import recompute
from tests.graph.test_training_steps import plans
from tests.support import Net, assert_close, normal

pytestmark = pytest.mark.filterwarnings("error")


def trained(build, shape, compiled):
    gg.seed(2**64 - 3)  # which a key must hold in an int64
    model = build()
    optimizer = fluid.optimizer.Momentum(0.05, 0.9, model.parameters())

    def step(x):
        loss = L.mean(L.square(model(x) - 1))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        return loss

    step = gg.compile_step(step) if compiled else step
    losses = [step(gg.to_variable(normal(*shape, seed=n))) for n in range(4)]
    return step, [x.numpy() for x in (*losses, *model.parameters(), L.uniform_random([3]))]


def arena_of(build, *shape):
    """That of a plan, which has been found to train as eager steps do."""
    step, found = trained(build, shape, True)
    for actual, expected in zip(found, trained(build, shape, False)[1], strict=True):
        assert_close(actual, expected)
    (plan,) = plans(step)
    return plan.arena


def calls_of(arena, kernel):
    return [call for call in arena.calls if call.kernel == kernel]


def residual_blocks(count, **norm):
    def block():
        return Net(
            lambda net, x: L.elementwise_add(x, net.branch(x), act="relu"),
            branch=Sequential(
                Conv2D(8, 8, 1, bias_attr=False),
                BatchNorm(8, "relu", **norm),
                Conv2D(8, 8, 3, padding=1, bias_attr=False),
                BatchNorm(8, **norm),
            ),
        )

    return lambda: Sequential(
        Conv2D(3, 8, 1, bias_attr=False), BatchNorm(8, **norm), *(block() for _ in range(count))
    )


@pytest.mark.parametrize("norm", [{}, {"use_global_stats": True}])
def test_activations_are_computed_again(place, monkeypatch, norm):
    build, shape = residual_blocks(6 if isinstance(place, gg.CPUPlace) else 1, **norm), (2, 3, 8, 8)
    kept = arena_of(build, *shape)
    monkeypatch.setattr(recompute, "_LEAST_BYTES", 1024)
    monkeypatch.setattr(recompute, "_LEAST_WORK", 8)
    lean = arena_of(build, *shape)
    if place._backend.has_cheap_calls:
        assert lean.size < 0.85 * kept.size
    else:
        assert len(lean.calls) == len(kept.calls)


def test_a_shortcut_and_its_gradient_take_no_call_of_their_own(place):
    arena = arena_of(residual_blocks(2), 2, 3, 5, 5)
    adding = [call for call in calls_of(arena, "conv2d") if call.args[4].residual is not None]
    assert len(adding) == (2 if place._backend.has_cheap_calls else 0)
    norms = calls_of(arena, "batch_norm_training")
    adding = [call for call in norms if any(x is not None for x in call.args[3:4])]
    assert len(adding) == (2 if place._backend.norms_take_residuals else 0)


@pytest.mark.parametrize("norm", [{}, {"use_global_stats": True}])
def test_a_batch_norm_adds_its_shortcut(place, norm):
    """The first shortcut lies in another order, and the second is made after the norm."""

    def forward(net, x):
        x = L.relu(L.transpose(x, [0, 1, 3, 2]) + net.first(x))
        return L.relu(net.second(x) + L.tanh(x))

    def branch():
        return Sequential(Conv2D(3, 3, 1, bias_attr=False), BatchNorm(3, **norm))

    arena = arena_of(lambda: Net(forward, first=branch(), second=branch()), 2, 3, 5, 5)
    norms = calls_of(arena, "batch_norm" if norm else "batch_norm_training")
    if place._backend.norms_take_residuals:
        assert "relu" in [call.args[1].activation for call in norms]


def test_a_recurrent_weight_has_one_gradient_product(place):
    """It is also large enough to be packed once, which must happen again at every replay."""

    def forward(net, x):
        hidden = L.tanh(x[0])
        for fed in L.unstack(x):
            hidden = L.tanh(fed + net.cell(hidden))
        return hidden

    arena = arena_of(lambda: Net(forward, cell=Linear(136, 136)), 4, 6, 136)
    depths = [c.args[0].shape[1] for c in calls_of(arena, "matmul") if c.out.shape == (136, 136)]
    assert depths == ([24] if place._backend.has_cheap_calls else [6] * 4)


def test_a_computed_matrix_is_packed_for_each_of_its_values(on_cpu):
    def forward(net, x):
        matrix = net.dense.weight
        for _ in range(4):
            x = L.tanh(L.matmul(L.matmul(x, matrix), matrix))
            matrix = L.tanh(matrix.detach() * -1.5)
        return x

    arena_of(lambda: Net(forward, dense=Linear(136, 136, bias_attr=False)), 6, 136)


def test_draws_are_made_when_they_are_needed(place):
    def forward(net, x):
        x = net.dense(x)
        for _ in range(12):
            L.uniform_random([5])  # unused, but it moves the stream on
            x = L.dropout(x, 0.05, dropout_implementation="upscale_in_train")
        return x

    arena = arena_of(lambda: Net(forward, dense=Linear(4, 64)), 32, 4)
    assert len(calls_of(arena, "draw")) == 12
    assert arena.size < 12 * 32 * 64 * 4


def test_a_result_overwrites_only_an_operand_that_lies_alike(on_cpu):
    def forward(net, x):
        y = net.dense(x)
        z = L.matmul(L.sigmoid(y.detach()), y)
        return L.matmul(z + L.transpose(z, [1, 0]), x) * 0.01

    arena = arena_of(lambda: Net(forward, dense=Linear(48, 48)), 48, 48)
    in_place = [
        call
        for call in calls_of(arena, "fused")
        if any(np.shares_memory(call.out, x) for x in call.args[0])
    ]
    assert bool(in_place) == bool(gg.CPUPlace()._backend.overwriting)
