"""A compiled step gives what its function gives, whatever happens in it and between its calls."""

import copy
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from tests.graph.small_steps import adam, batch, both_ways, loss_of, network, snapshot, trainer
from tests.support import Net, normal

pytestmark = pytest.mark.filterwarnings("error")


# What happens in a step


def gan(prepare):
    maker, judge = network(), D.Sequential(D.Linear(4, 5, act="tanh"), D.Linear(5, 1))
    make, learn = adam(maker), M.RMSProp(0.01, parameter_list=judge.parameters())

    @prepare
    def step(real):
        fake = maker(L.gaussian_random([5, 3]))
        mixed = (real * 0.3 + fake * 0.7).detach()
        mixed.stop_gradient = False
        (slope,) = D.grad(judge(mixed), mixed, create_graph=True)
        penalty = L.mean(L.square(L.reduce_sum(slope * slope, 1) - 1))
        first = L.mean(judge(fake.detach())) - L.mean(judge(real)) + penalty
        first.backward()
        learn.minimize(first)
        second = 0 - L.mean(judge(fake))
        second.backward()
        make.minimize(second)
        return {"losses": (first, second), "name": "gan"}

    found = [step(gg.to_variable(normal(5, 4, seed=n))) for n in range(8)]
    assert {x["name"] for x in found} == {"gan"}
    gradients = [p.gradient() for p in maker.parameters() if p.trainable]
    return [*(x for each in found for x in each["losses"]), *snapshot(maker, judge), *gradients]


def two_steps_that_freeze_each_other(prepare):
    front, back = D.Linear(3, 3, act="tanh"), D.Linear(3, 4)

    def training(own, other):
        optimizer = adam(own)

        def step(x, label):
            for layer in (own, other):
                for p in layer.parameters():
                    p.stop_gradient = layer is other
            loss = loss_of(back, front(x), label)
            loss.backward()
            optimizer.minimize(loss)
            return loss

        return prepare(step)

    steps = training(front, back), training(back, front)
    return [steps[n % 2](*batch(n)) for n in range(12)] + snapshot(front, back)


def accumulation(prepare):
    model = network()
    optimizer = adam(model)

    @prepare
    def step(x, label, update):
        loss = loss_of(model, x, label)
        loss.backward(accumulate=True)
        if update:
            optimizer.minimize(loss)
            model.clear_gradients()
        return loss

    found = []
    for n in range(18):
        found += step(*batch(n), update=n % 3 == 2), model[0].weight._grad_ivar()
    return found + snapshot(model, optimizer)


def recurrence(prepare, in_attribute=False):
    model = Net(
        lambda net, x, h: net.cell(L.concat([x, h], 1)), cell=D.Linear(7, 4, act="tanh"), h=None
    )
    optimizer = M.Momentum(0.1, 0.9, model.parameters())

    @prepare
    def step(x, label, hidden=None):
        hidden = model(x, model.h if in_attribute else hidden)
        model.loss = loss_of(lambda x: x, hidden, label)
        model.loss.backward()
        optimizer.minimize(model.loss)
        model.h = hidden.detach()
        return model.h

    found = [model.__setattr__("h", L.zeros([5, 4], "float32")) or model.h]
    for n in range(8):
        found += step(*batch(n), *[] if in_attribute else [model.h]), model.loss
    return found + snapshot(model)


def recurrence_in_an_attribute(prepare):
    return recurrence(prepare, in_attribute=True)


def moving_average(prepare):
    model = network()
    inner, average = trainer(model, adam(model)), copy.deepcopy(model)
    seen = np.zeros(1, "float32")
    count, last = gg.to_variable(seen), L.zeros([3, 6], "float32")

    @prepare
    def step(x, label):
        before = model[0].weight.detach()
        last.set_value(model[0].weight)
        loss = inner(x, label)
        with gg.no_grad():
            for old, new in zip(average.parameters(), model.parameters(), strict=True):
                old.set_value(old * 0.9 + new * 0.1)
        count.set_value(count + 1)
        return loss, before, model[0].weight.detach()

    found = [x for n in range(7) for x in step(*batch(n))]
    return [*found, seen, last, *snapshot(model, average)]


def gradient_of_an_argument(prepare):
    model = network()
    inner = trainer(model, adam(model))

    @prepare
    def step(x, label):
        x.stop_gradient, label.stop_gradient = False, True
        return inner(x, label)

    batches = [batch(n) for n in range(6)]
    return [step(*each) for each in batches] + [x.gradient() for x, _ in batches]


class Trainer:
    def __init__(self):
        self.model = network()
        self.optimizer = adam(self.model, D.NoamDecay(8, 3))

    def step(self, data, model):
        model.train()
        scale = gg.to_variable(np.arange(3, dtype="float32"))
        x, label = gg.to_variable(data["x"]) * scale, gg.to_variable(data["label"])
        return trainer(model, self.optimizer)(x, label)


def a_method_with_arrays_and_objects(prepare):
    own = type("Own", (Trainer,), {"step": prepare(Trainer.step)})()
    batches = [dict(zip(["x", "label"], map(np.array, batch(n)), strict=True)) for n in range(7)]
    return [own.step(data, own.model) for data in batches] + snapshot(own.model)


def a_compiled_teacher(prepare):
    model, teacher = network(), gg.compile(network())
    inner = trainer(model, adam(model))
    step = prepare(lambda x: inner(x, L.reshape(L.argmax(teacher(x), 1), [-1, 1])))
    return [step(batch(n)[0]) for n in range(7)] + snapshot(model)


def a_step_in_a_step(prepare):
    model = network()
    inner = prepare(trainer(model, adam(model)))
    step = prepare(lambda x, label: inner(x, label) + inner(x * 2, label))
    return [step(*batch(n)) for n in range(7)] + snapshot(model)


def lazy_layers_and_no_parameter_list(prepare):
    model = D.FC("fc", 4)
    step = prepare(trainer(model, M.Adagrad(0.1)))
    return [step(*batch(n)) for n in range(7)] + snapshot(model)


def a_shorter_last_batch(prepare):
    model = network()
    step = prepare(trainer(model, adam(model)))
    return [step(*batch(n, 2 if n % 4 == 3 else 5)) for n in range(12)] + snapshot(model)


@pytest.mark.parametrize(
    "program",
    [
        gan,
        two_steps_that_freeze_each_other,
        accumulation,
        recurrence,
        recurrence_in_an_attribute,
        moving_average,
        gradient_of_an_argument,
        a_method_with_arrays_and_objects,
        a_compiled_teacher,
        a_step_in_a_step,
        lazy_layers_and_no_parameter_list,
        a_shorter_last_batch,
    ],
)
def test_it_is_planned_and_equals_the_function(place, program, replays):
    both_ways(program)
    assert len(replays) >= 5


# What happens between steps


def validate(run):
    run.model.eval()
    found = run.model(batch(9)[0])
    run.model.train()
    return [found]


def resume(run):
    run.model.set_dict(run.saved[0])
    run.optimizer.set_dict(run.saved[1])


def step_eagerly(run):
    return [trainer(run.model, run.optimizer)(*batch(9))]


def freeze(run):
    run.model[0].weight.trainable = not run.model[0].weight.trainable


BETWEEN = {
    "numpy": lambda run: [run.model[0].weight.numpy()],
    "views": lambda run: [L.transpose(run.model[0].weight, [1, 0]), run.model[3].bias.detach()],
    "optimizer's state": lambda run: [*run.optimizer.state_dict().values()],
    "copy": lambda run: copy.deepcopy(run.model).parameters(),
    "dlpack": lambda run: [np.array(gg.to_variable(run.model[0].weight)._exported().shape)],
    "set_value": lambda run: run.model[0].weight.set_value(normal(3, 6)),
    "set_dict": resume,
    "a new rate": lambda run: run.optimizer._global_learning_rate().set_value(np.float32([0.01])),
    "a rate's share": lambda run: run.model[0].weight.optimize_attr.update(learning_rate=0.1),
    "a new schedule": lambda run: setattr(run.optimizer, "_learning_rate", D.NoamDecay(8, 3)),
    "a new epsilon": lambda run: setattr(run.optimizer, "_epsilon", 0.1),
    "a new decay": lambda run: setattr(
        run.optimizer, "regularization", fluid.regularizer.L2Decay(0.5)
    ),
    "a layer's setting": lambda run: setattr(run.model[1], "_momentum", 0.5),
    "validation": validate,
    "eval": lambda run: run.model[1].eval(),
    "freezing": freeze,
    "inference": lambda run: [run.fast(batch(9)[0])],
    "a trace": lambda run: [*gg.trace(run.model, [batch(9)[0]])[1]._weights.values()],
    "an eager step": step_eagerly,
    "a seed": lambda run: gg.seed(3),
}


@pytest.mark.parametrize("act", BETWEEN.values(), ids=BETWEEN)
def test_it_sees_what_happens_between_steps_and_is_seen(place, act, replays):
    def program(prepare):
        model = network()
        run = SimpleNamespace(model=model, optimizer=adam(model), fast=gg.compile(model))
        step, found = prepare(trainer(model, run.optimizer)), []
        for n in range(12):
            found.append(step(*batch(n)))
            if n == 2:
                weights = {name: x.numpy() for name, x in model.state_dict().items()}
                run.saved = weights, run.optimizer.state_dict()
            if n in (4, 8):
                found += act(run) or ()
        return found + snapshot(model, run.optimizer)

    both_ways(program)
    assert len(replays) >= 8


def test_another_thread_computes_as_usual_while_a_step_is_recorded(on_cpu):
    model, stop, wrong = network(), threading.Event(), []

    def work():
        with gg.guard(gg.CPUPlace()):
            while not stop.is_set():
                wrong.append((gg.to_variable(np.ones(3, "float32")) * 2).numpy().sum() != 6)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1e-4)
    thread.start()
    try:
        step = gg.compile_step(trainer(model, adam(model)))
        for n in range(4):
            step(*batch(n))
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert wrong
    assert not any(wrong)


def test_bad_arguments():
    with pytest.raises(errors.ArgumentTypeError, match="takes a function, got int"):
        gg.compile_step(3)
    with pytest.raises(errors.ArgumentError, match="compile_step: dtype is 'int8'"):
        gg.compile_step(dtype="int8")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_step_of_resnet_50_is_one_graph_that_allocates_its_result(idle_device, dtype):
    model = gg.models.resnet50()
    optimizer = M.Momentum(D.ExponentialDecay(0.1, 1, 0.9), 0.9, model.parameters())
    step = gg.compile_step(trainer(model, optimizer), dtype)
    feeds = L.zeros([8, 3, 224, 224], "float32"), L.zeros([8, 1], "int64")
    for _ in range(3):
        step(*feeds)
    with idle_device.counting() as counts:
        step(*feeds)
    assert (counts.graph_launches, counts.synchronizations, counts.allocations) == (1, 0, 1)
    # The two feeds and the loss are copied, and the rates are uploaded.
    assert (counts.launches, counts.uploads) == (3, 1)
