"""A sparse table's step costs by its rows, and nobody can tell that it is taken in place."""

import copy
import itertools
import pickle
from functools import partial

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.core.row_gradient import has_rows
from gpugraph.fluid import _parameters
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from gpugraph.graph.executable import Plan
from tests.support import assert_close, normal
from tests.training.test_interrupts import interrupted

LAZY_ADAM = partial(M.Adam, lazy_mode=True)
KINDS = {"sgd": M.SGD, "adagrad": M.Adagrad, "lazy adam": LAZY_ADAM}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
both_ways = pytest.mark.parametrize(
    "prepare", [lambda step: step, gg.compile_step], ids=["eager", "compiled"]
)


def embedding(dtype="float32", is_sparse=True, **options):
    table = D.Embedding([30, 4], is_sparse, dtype=dtype, **options)
    table.weight.set_value(normal(30, 4).astype(dtype))
    return table


def ids_of(n, count=6):
    ids = np.random.default_rng(n).integers(12, size=count)
    ids[count // 2 :][:1] = ids[:1]
    return ids


def batch(n, count=6):
    return gg.to_variable(ids_of(n, count))


def loss_of(table, ids):
    return L.reduce_sum(L.square(table(ids)))


def trainer(table, optimizer):
    def step(ids):
        loss = loss_of(table, ids)
        loss.backward()
        optimizer.minimize(loss)
        table.clear_gradients()
        return loss

    return step


def trained(kind=LAZY_ADAM, prepare=lambda step: step, steps=4, **options):
    table = embedding(**options)
    optimizer = kind(0.1, parameter_list=table.parameters())
    step = prepare(trainer(table, optimizer))
    for n in range(steps):
        step(batch(n))
    return table, optimizer, step


def everything(table, optimizer):
    """Read without keeping, which would move the tensors out of the memory that is written."""
    held = (x for slot in optimizer._accumulators.values() for x in slot.values())
    return [x.numpy().tolist() for x in (table.weight, *held)]


def in_float64(name, steps, padding=None):
    weight, (first, second) = normal(30, 4).astype(float), np.zeros((2, 30, 4))
    for n in range(steps):
        rows, counts = np.unique([i for i in ids_of(n) if i != padding], return_counts=True)
        grad = 2 * weight[rows] * counts[:, None]
        if name == "adagrad":
            second[rows] += grad**2
            grad = grad / (np.sqrt(second[rows]) + 1e-6)
        elif name == "lazy adam":
            first[rows] = 0.9 * first[rows] + 0.1 * grad
            second[rows] = 0.999 * second[rows] + 0.001 * grad**2
            correction = np.sqrt(1 - 0.999 ** (n + 2)) / (1 - 0.9 ** (n + 2))
            grad = correction * first[rows] / (np.sqrt(second[rows]) + 1e-8)
        weight[rows] -= 0.1 * grad
    return weight


# Values


@both_ways
@pytest.mark.parametrize("name", KINDS)
def test_steps_follow_float64(place, prepare, name):
    padding = int(ids_of(2)[0])
    table, _, _ = trained(KINDS[name], prepare, 6, padding_idx=padding)
    assert_close(table.weight, in_float64(name, 6, padding), 2e-5)


@both_ways
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float16", 3e-3)])
def test_in_other_dtypes(place, prepare, dtype, tolerance):
    table, _, _ = trained(M.Adagrad, prepare, dtype=dtype)
    assert table.weight.numpy().dtype == dtype
    assert_close(table.weight.numpy().astype(float), in_float64("adagrad", 4), tolerance)


def test_lookups_join_and_read_as_dense(place):
    table = embedding(padding_idx=3)
    parts = np.array([[1, 3], [1, 2]], "int32"), np.array([2, 29]), np.zeros(0, "int64")
    counts = np.bincount([1, 1, 2, 2, 29])[:, None]
    for times in range(1, 13):
        sum(loss_of(table, gg.to_variable(ids)) for ids in parts).backward(accumulate=True)
        assert_close(table.weight.gradient(), 2 * times * counts * normal(30, 4))
        grad = table.weight._grad_ivar()
        assert has_rows(grad)
        assert grad.count <= 30
    for twin in copy.deepcopy(grad), pickle.loads(pickle.dumps(grad)), grad * 1:
        np.testing.assert_array_equal(twin.numpy(), grad.numpy())
    table.clear_gradients()
    np.testing.assert_array_equal(table.weight.gradient(), np.zeros((30, 4)))


def test_the_ids_may_be_refilled_before_backward(on_cpu):
    table, ids = embedding(), np.array([1, 2])
    loss = L.reduce_sum(table(gg.to_variable(ids)))
    ids[:] = 0
    loss.backward()
    assert table.weight.gradient()[:3, 0].tolist() == [0, 1, 1]


def test_a_second_derivative(place):
    table = embedding()
    loss = L.reduce_sum(table(batch(0)) ** 3)
    (slope,) = D.grad(loss, table.weight, create_graph=True)
    L.reduce_sum(slope).backward()
    counts = np.bincount(ids_of(0), minlength=30)[:, None]
    assert_close(slope, 3 * counts * normal(30, 4) ** 2)
    assert_close(table.weight.gradient(), 6 * counts * normal(30, 4))


def test_a_gradient_that_is_given_values_is_dense(place):
    table = embedding()
    (loss := loss_of(table, batch(0))).backward()
    table.weight._grad_ivar().set_value(np.ones((30, 4), "float32"))
    M.SGD(0.5, table.parameters()).minimize(loss)
    assert_close(table.weight, normal(30, 4) - 0.5)


def test_lazy_adam_stays_lazy_under_a_clip_of_ones_own(place):
    def kind(rate, **options):
        return LAZY_ADAM(rate, grad_clip=lambda pairs: [(p, g * 1) for p, g in pairs], **options)

    assert_close(trained(kind)[0].weight, in_float64("lazy adam", 4), 2e-5)


@pytest.mark.parametrize("function", [L.embedding, fluid.embedding])
def test_the_functions_take_is_sparse(on_cpu, monkeypatch, function):
    weight = embedding().weight
    monkeypatch.setattr(_parameters, "_create_parameter", lambda *_: weight)
    L.mean(function(gg.to_variable(np.array([[1], [2]])), [30, 4], is_sparse=True)).backward()
    assert has_rows(weight._grad_ivar())


DECAY = fluid.regularizer.L2Decay(0.1)
OTHERS = {
    "decay": partial(M.SGD, regularization=DECAY),
    "decayed lazy adam": partial(LAZY_ADAM, regularization=DECAY),
    "momentum": partial(M.Momentum, momentum=0.9),
    "decayed adagrad": M.DecayedAdagrad,
    "lamb": M.Lamb,
}


@pytest.mark.parametrize("kind", OTHERS.values(), ids=OTHERS)
def test_other_rules_step_the_whole_table(on_cpu, kind):
    assert_close(trained(kind)[0].weight, trained(kind, is_sparse=False)[0].weight.numpy())


# Compiled steps


def uncleared(table, optimizer, prepare):
    @prepare
    def step(ids):
        (loss := loss_of(table, ids) + loss_of(table, ids[:2])).backward()
        optimizer.minimize(loss)

    for n in range(8):
        step(batch(n, 6 - n // 6))
        assert has_rows(table.weight._grad_ivar())
        yield table.weight._grad_ivar()


def accumulated(table, optimizer, prepare):
    add = prepare(lambda ids: loss_of(table, ids).backward(accumulate=True))
    finish = prepare(lambda: optimizer.apply_gradients([(table.weight, table.weight._grad_ivar())]))
    for n in range(7):
        for k in range(0 if n == 4 else 3 - n % 2):
            add(batch(3 * n + k))
        finish()
        yield table.weight._grad_ivar()
        table.clear_gradients()


def sparse_and_dense_in_turn(table, optimizer, prepare):
    finish = prepare(optimizer.minimize)
    for n in range(12):
        (loss := loss_of(table, batch(n)) + (L.mean(table.weight) if n % 3 == 2 else 0)).backward()
        finish(loss.detach())
        if n > 5:
            table.clear_gradients()
            finish(loss.detach())
        yield table.weight.numpy()


def twice_in_a_step(table, optimizer, prepare):
    once = trainer(table, optimizer)
    step = prepare(lambda ids: [once(ids), once(ids[:3]), table(ids).detach()])
    for n in range(5):
        yield from step(batch(n))


def returning_the_gradient(table, optimizer, prepare):
    @prepare
    def step(ids):
        (loss := loss_of(table, ids)).backward()
        return optimizer.minimize(loss)[1][0][1]

    return [step(batch(n)) for n in range(5)]


def among_eager_steps(table, optimizer, prepare):
    step = prepare(eager := trainer(table, optimizer))
    for n in range(9):
        yield (eager if n % 3 == 2 else step)(batch(n, 0 if n == 6 else 6))
        if n % 4 == 3:
            yield table.weight.detach()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "program",
    [
        uncleared,
        accumulated,
        sparse_and_dense_in_turn,
        twice_in_a_step,
        returning_the_gradient,
        among_eager_steps,
    ],
)
def test_compiled_steps_give_what_eager_ones_give(place, monkeypatch, program):
    replays, run, found = [], Plan.run, []
    monkeypatch.setattr(Plan, "run", lambda *args: (replays.append(None), run(*args))[1])
    for prepare in gg.compile_step, lambda step: step:
        table = embedding()
        optimizer = LAZY_ADAM(0.1, parameter_list=table.parameters())
        seen = [*program(table, optimizer, prepare), *everything(table, optimizer)]
        found.append(list(map(np.asarray, seen)))
    assert len(replays) >= 3
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected)


# What must not change


@both_ways
def test_snapshots_never_change(place, prepare):
    table, optimizer, step = trained(prepare=prepare)
    ids = batch(0)
    takers = [
        table.weight.detach,
        lambda: table.weight[:12],
        lambda: copy.deepcopy(table).weight,
        lambda: next(iter(optimizer.state_dict().values())),
    ]
    for take in takers:
        before = (kept := take()).numpy()
        step(ids)
        np.testing.assert_array_equal(kept.numpy(), before)

    before, loss = table.weight.numpy(), L.reduce_sum(table.weight * table.weight)
    step(ids)
    np.testing.assert_array_equal(D.grad(loss, table.weight)[0].numpy(), 2 * before)

    before, (_, program) = table(ids).numpy(), gg.trace(table, [ids])
    model, layer = gg.compile(program), gg.compile(table)
    for _ in range(2):
        np.testing.assert_array_equal(layer(ids).numpy(), table(ids).numpy())
        step(ids)
        np.testing.assert_array_equal(np.asarray(model(ids)).reshape(before.shape), before)


def test_memory_that_is_shared_goes_on_showing_the_table(on_cpu):
    table, _, step = trained(M.SGD)
    shown = np.from_dlpack(table.weight)
    step(batch(4))
    assert_close(shown, in_float64("sgd", 5))


def test_a_step_is_whole_or_none(on_cpu):
    table, optimizer, _ = trained()
    (loss := loss_of(table, batch(9))).backward()
    before = everything(table, optimizer)
    for line in itertools.count():
        interrupted(lambda: optimizer.minimize(loss), line)
        if everything(table, optimizer) != before:
            break
    whole, again, step = trained()
    step(batch(9))
    assert line > 100
    assert everything(table, optimizer) == everything(whole, again)


@pytest.mark.filterwarnings("ignore::gpugraph.errors.PerformanceWarning")
@pytest.mark.parametrize("reads", [False, True])
def test_an_exception_after_the_update_takes_it_back(place, reads):
    table, optimizer, once = trained()
    fails = False

    @gg.compile_step
    def step(ids):
        losses = [once(ids), table.weight.detach(), once(ids[:4]), once(ids)]
        if reads:
            float(losses[0])
        if fails:
            raise KeyError

    for n in range(4):
        step(batch(n))
        before, fails = everything(table, optimizer), True
        with pytest.raises(KeyError):
            step(batch(n))
        assert everything(table, optimizer) == before
        fails = False


@both_ways
@pytest.mark.parametrize("bad", [-1, 30])
def test_an_id_outside_the_table_is_refused(on_cpu, prepare, bad):
    table, optimizer, step = trained(prepare=prepare)
    before = everything(table, optimizer)
    with pytest.raises(errors.OutOfRangeError, match=rf"\[0, 30\), but holds {bad}"):
        step(gg.to_variable(np.array([0, 1, 2, 3, 4, bad])))
    assert everything(table, optimizer) == before


@both_ways
@each_kind
def test_a_step_that_overflows_changes_no_row(emulated_device, prepare, kind):
    table, scaler = embedding(), D.AmpScaler(init_loss_scaling=64)
    optimizer = kind(0.1, parameter_list=table.parameters())

    @prepare
    def step(ids, factor):
        scaler.scale(loss := loss_of(table, ids) * factor).backward()
        scaler.minimize(optimizer, loss)

    for n in range(4):
        step(batch(n), L.full([1], 1, dtype="float32"))
        assert has_rows(table.weight._grad_ivar())
        before = everything(table, optimizer)
        step(batch(n), L.full([1], 1e38, dtype="float32"))
        assert everything(table, optimizer) == before
    assert_close(table.weight, trained(kind)[0].weight.numpy())


# Cost


CLIPS = {
    "no clip": None,
    "value": fluid.clip.GradientClipByValue(1.0),
    "norm": fluid.clip.GradientClipByNorm(1.0),
    "global norm": fluid.clip.GradientClipByGlobalNorm(1.0),
}


@pytest.mark.parametrize(
    "prepare",
    [lambda step: step, gg.compile_step, partial(gg.compile_step, dtype="float16")],
    ids=["eager", "compiled", "float16"],
)
@pytest.mark.parametrize(
    ("kind", "clip"), [*zip([*KINDS.values(), M.SGD], CLIPS.values(), strict=True)], ids=CLIPS
)
def test_no_kernel_or_array_grows_with_the_table(idle_device, monkeypatch, prepare, kind, clip):
    seen, launch, allocate = [], idle_device.launch, idle_device.allocate
    capture = idle_device.capture

    def captured(commands):
        replay, blocks = capture(commands), [command.blocks for command in commands]
        return lambda: (seen.extend(blocks), replay())

    monkeypatch.setattr(idle_device, "launch", lambda *args: (seen.append(args[1]), launch(*args)))
    monkeypatch.setattr(idle_device, "allocate", lambda *x: (seen.append(x[1]), allocate(*x))[1])
    monkeypatch.setattr(idle_device, "capture", captured)

    def costs(length):
        start = fluid.initializer.Constant(0.0)
        used, idle = (D.Embedding([length, 8], True, False, 0, start) for _ in range(2))
        model = D.Sequential(used, D.Linear(8, 1))
        parameters = model.parameters() + idle.parameters()
        optimizer = kind(0.1, parameter_list=parameters, grad_clip=clip)
        loss_of(idle, batch(0)).backward()
        idle.clear_gradients()
        step = prepare(trainer(model, optimizer))
        for n in range(4):
            step(batch(n))
        seen.clear()
        with idle_device.counting() as counts:
            step(batch(4))
            with D.no_grad():
                model(batch(5))
            step(batch(6))
        assert counts.synchronizations == 0
        assert counts.graph_launches == 2 * hasattr(step, "_cases")
        return [*seen]

    assert costs(1000) == costs(100_000) != []


@both_ways
@each_kind
def test_the_cpu_writes_in_place(on_cpu, prepare, kind):
    table, optimizer, step = trained(kind, prepare)
    held = [
        table.weight,
        *(x for slot in optimizer._slots for x in optimizer._slot_table(slot).values()),
    ]
    arrays = [x._data for x in held]
    step(batch(4))
    assert all(x._data is array for x, array in zip(held, arrays, strict=True))
    for case in getattr(step, "_cases", {}).values():
        (known,) = case.plans
        whole = [c for c in known.plan.arena.calls if any(x.size >= 120 for x in c.results)]
        assert [(c.kernel, c.out is c.args[0]) for c in whole] == [("put_rows", True)] * len(held)
