"""Ordinary Python around a training step keeps its plan, and sees what it would see eagerly."""

import argparse
import gc
import logging
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from tests.graph.small_steps import (
    adam,
    batch,
    both_ways,
    loss_of,
    network,
    recurrent,
    snapshot,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("error")


class Translator:
    """Keeps its inputs, results and settings in attributes, as pix2pix does."""

    def __init__(self):
        self.maker, self.judge = network(), D.Linear(4, 1)
        self.optimizers = adam(self.maker), adam(self.judge)
        self.options = argparse.Namespace(weight=2.0, count=0)
        self.log, self.data = logging.getLogger("steps"), list(range(10**5))
        self.losses, self.mean = {}, 0.0

    def learn(self, which, error):
        loss = self.losses[str(which)] = L.mean(L.square(error)) * self.options.weight
        loss.backward()
        self.optimizers[which].minimize(loss)

    def optimize(self):
        self.log.debug("which nobody sees")
        self.fake = self.maker(self.real)
        self.judge.weight.trainable = True
        self.learn(1, self.judge(self.fake.detach()))
        self.judge.weight.trainable = False
        self.learn(0, self.judge(self.fake) - 1)
        self.pictures = OrderedDict(real=self.real, fake=self.fake)


def tensors_in_attributes(prepare):
    own, found = Translator(), []
    step = prepare(own.optimize)
    for n in range(40):
        own.real, own.options.count, own.mean = batch(n)[0], n, n / 2
        step()
        found += own.fake, *own.losses.values(), own.pictures["real"], type(own.pictures) is dict
    return found[:50]


def states_in_a_list(prepare):
    cell = D.Linear(3, 3)
    optimizer = M.SGD(0.1, cell.parameters())
    states = [L.zeros([5, 3], "float32")] * 2

    @prepare
    def step(x):
        nonlocal states
        hidden, memory = (each.detach() for each in states)
        memory = memory * 0.5 + cell(x + hidden)
        states = [L.tanh(memory), memory]
        L.mean(states[0]).backward()
        optimizer.minimize(states[0])

    for n in range(8):
        step(batch(n)[0])
    return states


def a_state_of_which_only_the_shape_is_read(prepare):
    kept = SimpleNamespace(last=batch(0)[0])

    @prepare
    def step(x):
        scaled = x * kept.last.shape[0]
        kept.last = x
        return scaled

    return [step(batch(n, 2 if n % 3 == 2 else 5)[0]) for n in range(9)]


def a_retained_graph(prepare):
    step, found = prepare(recurrent(lambda hidden: hidden.detach())), [batch(0)[0]]
    for n in range(8):
        found += step(batch(n)[0], found[-1])
    return found


def flags_on_an_argument(prepare):
    model = network()
    inner = trainer(model, adam(model))

    @prepare
    def step(x, label):
        label._stop_gradient, label.trainable = True, False
        return inner(x, label), L.accuracy(model(x).detach(), label)

    batches = [batch(n) for n in range(7)]
    return [x for each in batches for x in (*step(*each), each[1].trainable)]


def two_steps_that_switch_modes(prepare):
    def training(own, other):
        inner = trainer(own, adam(own))

        def step(x, label):
            own.train()
            other.eval()
            return inner(x, label), other(x).detach()

        return prepare(step)

    first, second = network(), network()
    steps = training(first, second), training(second, first)
    return [x for n in range(10) for x in (*steps[n % 2](*batch(n)), first(batch(n)[0]))]


def gradients_that_are_edited(prepare):
    model, found = network(), []

    def halve():
        gradient = model[0].weight._grad_ivar()
        gradient.set_value(gradient * 0.5)

    fresh, old = prepare(lambda *xs: (loss_of(model, *xs).backward(), halve())), prepare(halve)
    for n in range(5):
        old() if n else None
        found.append(model[0].weight.gradient() if n else 0)
        fresh(*batch(n))
    return found


def a_head_for_each_task(prepare):
    heads = [network() for _ in range(3)]
    optimizer = adam(D.LayerList(heads))
    step = prepare(lambda x, label, task: trainer(heads[task], optimizer)(x, label))
    return [step(*batch(n), n % 3) for n in range(12)]


def a_first_call_that_draws_from_numpy(prepare):
    np.random.seed(0)
    kept = SimpleNamespace(mask=None)

    @prepare
    def step(x):
        if kept.mask is None:
            kept.mask = gg.to_variable(np.random.rand(3).astype("float32"))
        return x * kept.mask

    return [step(batch(n)[0]) for n in range(7)]


def results_that_the_caller_edits(prepare):
    step, found = prepare(lambda x: (x * 2, {"count": 1})), []
    for n in range(6):
        _, notes = step(batch(n)[0])
        notes["count"] += 1
        found.append(notes["count"])
    return found


def after_gc_freeze(prepare):
    model = network()
    step = prepare(trainer(model, adam(model)))
    gc.freeze()
    try:
        return [step(*batch(n)) for n in range(7)] + snapshot(model)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize(
    "program",
    [
        tensors_in_attributes,
        states_in_a_list,
        a_state_of_which_only_the_shape_is_read,
        a_retained_graph,
        flags_on_an_argument,
        two_steps_that_switch_modes,
        gradients_that_are_edited,
        a_head_for_each_task,
        a_first_call_that_draws_from_numpy,
        results_that_the_caller_edits,
        after_gc_freeze,
    ],
)
def test_it_is_planned_and_equals_the_function(on_cpu, program, replays):
    both_ways(program)
    assert len(replays) >= 5


def test_each_of_thirty_lengths_gets_one_plan(on_cpu, replays):
    kept = SimpleNamespace()

    @gg.compile_step
    def step(x):
        kept.attention = x * 2
        return L.reduce_sum(kept.attention)

    rng = np.random.default_rng(0)
    for _ in range(4):
        replays.clear()
        for length in rng.permutation(30) + 1:
            assert float(step(L.ones([int(length)], "float32"))) == 2 * length
    assert len(replays) == 30
    assert "plans=30" in repr(step)
