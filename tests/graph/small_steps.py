"""A small model to train, and the comparison of a compiled program with its eager self."""

import numpy as np

import gpugraph as gg
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from tests.support import assert_close, normal


def network():
    return D.Sequential(
        D.Linear(3, 6, bias_attr=False), D.BatchNorm(6, "tanh"), D.Dropout(0.2), D.Linear(6, 4)
    )


def adam(model, rate=0.05):
    return M.Adam(rate, epsilon=1e-3, parameter_list=model.parameters())


def batch(n, rows=5):
    labels = np.random.default_rng(n).integers(4, size=(rows, 1))
    return gg.to_variable(normal(rows, 3, seed=n)), gg.to_variable(labels)


def loss_of(model, x, label):
    return L.mean(L.softmax_with_cross_entropy(model(x), label))


def trainer(model, optimizer):
    def step(x, label):
        loss = loss_of(model, x, label)
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        return loss

    return step


def snapshot(*holders):
    found = [x for holder in holders for x in holder.state_dict().values()]
    return [x.numpy() for x in found if isinstance(x, gg.Tensor)]


def both_ways(program):
    """`program(compile)` gives a list of tensors and arrays, which are read only at its end."""
    runs = []
    for prepare in (gg.compile_step, lambda step: step):
        gg.seed(0)
        runs.append([np.asarray(x) for x in program(prepare)])
    for actual, expected in zip(*runs, strict=True):
        assert_close(actual, expected, 1e-4)


def recurrent(on_entry):
    """A step that retains its graph, and returns a state that is not detached."""
    cell = D.Linear(3, 3, act="tanh")
    optimizer = M.SGD(0.1, cell.parameters())

    def step(x, hidden):
        hidden = cell(x + on_entry(hidden))
        loss = L.mean(hidden * hidden)
        loss.backward(retain_graph=True)
        optimizer.minimize(loss)
        return loss, hidden

    return step
