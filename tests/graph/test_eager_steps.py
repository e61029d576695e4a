"""What a compiled step cannot plan runs eagerly, with one warning that names the line."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import PerformanceWarning
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from tests.graph.small_steps import adam, batch, both_ways, network, recurrent, snapshot, trainer
from tests.support import normal

pytestmark = pytest.mark.filterwarnings("error")


def reads(x, kept):
    return x * float(L.mean(x))


def branches(x, kept):
    return x * 2 if L.mean(x) > 0 else x


def has_a_size_from_values(x, kept):
    return x + L.cast(L.reduce_sum(L.where(x > 0)), "float32") * 0.01


def appends(x, kept):
    kept.items.append(L.mean(x))


def counts(x, kept):
    kept.count += 1


def prints(x, kept):
    print("step")


def logs(x, kept):
    logging.getLogger("steps").warning("step")


def draws_from_numpy(x, kept):
    return x * np.random.rand()


def reads_the_rate(x, kept):
    return x * kept.optimizer.current_step_lr()


def moves_the_schedule(x, kept):
    kept.schedule()


def reads_the_schedule(x, kept):
    return x * kept.schedule.step_num


def takes_from_a_list(x, kept):
    return x * kept.factors.pop()


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "extra",
    [
        *(reads, branches, has_a_size_from_values, appends, counts, prints, logs),
        *(
            draws_from_numpy,
            reads_the_rate,
            moves_the_schedule,
            reads_the_schedule,
            takes_from_a_list,
        ),
    ],
)
def test_what_cannot_be_planned_runs_eagerly_and_is_named_once(on_cpu, extra, when, capsys, caplog):
    def program(prepare):
        np.random.seed(0)
        model, schedule = network(), D.ExponentialDecay(0.1, 1, 0.8)
        kept = SimpleNamespace(
            items=[],
            count=0,
            factors=[1.0, 0.5] * 12,
            optimizer=adam(model, schedule),
            schedule=schedule,
        )
        inner = trainer(model, kept.optimizer)

        @prepare
        def step(x, label):
            if when == "after":
                inner(x, label)
            changed = extra(x, kept)
            return inner(x if changed is None else changed, label)

        losses = [step(*batch(n)) for n in range(24)]
        effects = [kept.count, capsys.readouterr().out.count("step"), len(caplog.records)]
        caplog.clear()
        return [*losses, *kept.items, effects, *snapshot(model)]

    with pytest.warns(PerformanceWarning, match="runs eagerly") as caught:
        both_ways(program)
    (warning,) = caught
    assert warning.filename == __file__
    assert f"{__file__}:{extra.__code__.co_firstlineno + 1}" in str(warning.message)


def a_number_that_changes(prepare):
    model = network()
    inner = trainer(model, adam(model))
    step = prepare(lambda x, label, k: inner(x * k, label))
    return [step(*batch(n), 1 + n / 10) for n in range(66)]


def a_graph_that_is_passed_on(prepare):
    front, back = D.Linear(3, 3), network()
    optimizer = M.SGD(0.1, front.parameters() + back.parameters())
    first, second = prepare(lambda x: front(x)), prepare(trainer(back, optimizer))
    return [second(first(batch(n)[0]), batch(n)[1]) for n in range(5)] + snapshot(front)


def numpy_methods_of_an_argument(prepare):
    model = network()
    inner = trainer(model, adam(model))
    step = prepare(lambda x, label: inner(gg.to_variable(x.reshape(5, 3)), label))
    return [step(normal(15, seed=n), batch(n)[1]) for n in range(5)]


def an_argument_that_is_written(prepare):
    step, total = prepare(lambda x, total: L.assign(total + x, total) * 2), L.zeros([3], "float32")
    return [step(gg.to_variable(normal(3, seed=n)), total) for n in range(5)] + [total]


def an_optimizer_with_hooks(prepare):
    class Halving(M.SGD):
        def _create_param_lr(self, pair):
            return super()._create_param_lr(pair) / 2

    model = network()
    step = prepare(trainer(model, Halving(D.NoamDecay(8, 3), model.parameters())))
    return [step(*batch(n)) for n in range(5)]


def a_rate_that_is_fed(prepare):
    model, rate = network(), L.ones([1], "float32")
    inner = trainer(model, M.SGD(rate, model.parameters()))
    step = prepare(lambda x, label, new: (rate.set_value(new), inner(x, label))[1])
    return [step(*batch(n), gg.to_variable(np.float32([0.1 * n]))) for n in range(6)]


def an_argument_that_is_also_state(prepare, first=0):
    total = L.zeros([3], "float32")
    step = prepare(lambda x: (total.set_value(total + 1), x * 2)[1])
    return [step(total if n >= first else total * 1) for n in range(5)]


def an_argument_that_becomes_state(prepare):
    return an_argument_that_is_also_state(prepare, first=3)


def a_retained_graph_that_grows(prepare):
    step, losses = prepare(recurrent(lambda hidden: hidden)), []
    for n in range(9):
        if n % 3 == 0:
            hidden = L.zeros([5, 3], "float32")
        loss, hidden = step(batch(n)[0], hidden)
        losses.append(loss)
    return losses


def a_list_of_arrays_that_grows(prepare):
    step, history = prepare(lambda x, history: history.append((x * 2).numpy())), []
    for n in range(20):
        step(batch(n)[0], history)
    return history


def a_setting_that_changes(prepare):
    kept, found = SimpleNamespace(), []
    step = prepare(lambda x: x * kept.weight)
    for kept.weight in range(40):
        found.append(step(batch(0)[0]))
    return found


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (a_number_that_changes, "an argument, which keeps changing"),
        (a_graph_that_is_passed_on, "graph is (still )?alive"),
        (numpy_methods_of_an_argument, "as a NumPy array"),
        (an_argument_that_is_written, "writes to its arguments"),
        (an_optimizer_with_hooks, "Halving, which has hooks"),
        (a_rate_that_is_fed, "a rate or beta"),
        (an_argument_that_is_also_state, "also reaches in another way"),
        (an_argument_that_becomes_state, "also reaches in another way"),
        (a_retained_graph_that_grows, "passes a gradient to a tensor whose graph is alive"),
        (a_list_of_arrays_that_grows, "reads a tensor's value"),
        (a_setting_that_changes, r"kept.weight at \S+steps.py:\d+, which keeps changing"),
    ],
)
def test_other_steps_that_run_eagerly(on_cpu, program, cause):
    with pytest.warns(PerformanceWarning, match=cause):
        both_ways(program)
