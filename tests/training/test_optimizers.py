"""What Paddle 1.8.5 cannot give a recording of: 1.6's forms, tensors as rates, bad input."""

import copy
import pickle

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from tests.support import assert_close, normal


def weight(*shape, dtype="float32"):
    ones = fluid.initializer.Constant(1)
    return L.create_parameter(shape or [1], dtype, default_initializer=ones)


def descend(optimizer, *weights, **options):
    """A step on the sum of the weights, so that each gradient is 1."""
    loss = sum(L.reduce_sum(w) for w in weights)
    loss.backward()
    return optimizer.minimize(loss, **options)


def fit(model, optimizer, steps):
    for step in steps:
        loss = L.mean(L.square(model(gg.to_variable(normal(4, 3, seed=step))) - 1))
        loss.backward()
        optimizer.minimize(loss)
        optimizer.clear_gradients()
    return np.concatenate([p.numpy().ravel() for p in model.parameters()])


def network():
    gg.seed(1)
    return D.Sequential(D.Linear(3, 3, act="tanh"), D.Linear(3, 3))


def test_without_a_list_it_trains_what_the_loss_reaches(on_cpu):
    optimizer = M.SGD(0.25)
    used, other, frozen, stopped = weight(), weight(), weight(), weight()
    frozen.trainable, stopped.stop_gradient = False, True
    L.reduce_sum(other).backward()
    _, pairs = descend(optimizer, frozen, used, stopped, used)
    assert [p.name for p, _ in pairs] == [used.name]
    assert [float(w) for w in (used, other, frozen, stopped)] == [0.5, 1, 1, 1]
    optimizer.clear_gradients()
    assert (used.gradient(), other.gradient()) == (0, 1)
    descend(optimizer, used, other, parameter_list=[other])
    assert (float(used), float(other)) == (0.5, 0.75)


@pytest.mark.parametrize("retain", [False, True])
def test_the_loss_need_not_be_the_tensor_that_was_differentiated(on_cpu, retain):
    a, b, optimizer = weight(), weight(), M.SGD(0.25)
    first, second = a * 1, b * 1
    (first * 2).backward(retain_graph=retain)
    second.backward(retain_graph=retain)
    optimizer.minimize(first + second)
    assert (float(a), float(b)) == (0.5, 0.75)
    with pytest.warns(UserWarning, match="the loss reaches no parameter"):
        optimizer.minimize(first.detach())


def test_without_a_list_it_trains_copies_and_lazy_layers(on_cpu):
    optimizer, lazy = M.Adam(0.1), D.FC("fc", 2)
    twin = copy.deepcopy(first := D.Linear(3, 3))
    loss = L.mean(lazy(twin(first(gg.to_variable(normal(4, 3))))))
    loss.backward()
    _, pairs = optimizer.minimize(loss)
    every = first.parameters() + twin.parameters() + lazy.parameters()
    assert [id(p) for p, _ in pairs] == list(map(id, every))
    assert len(optimizer.state_dict()) == 4 * len(every)


class Summing(M.Optimizer):
    def _create_accumulators(self, block, parameters):
        for p in parameters:
            self._add_accumulator("total", p)

    def _append_optimize_op(self, block, param_and_grad):
        p, g = param_and_grad
        total = L.assign(self._get_accumulator("total", p) + g, self._get_accumulator("total", p))
        L.assign(p - total * self._create_param_lr(param_and_grad), p)


RESUMED = {
    "no list": lambda p: M.Adam(0.1),
    "lars": lambda p: M.LarsMomentum(0.1, 0.9, parameter_list=p, name="mine"),
    "warm-up": lambda p: M.SGD(L.linear_lr_warmup(L.polynomial_decay(0.1, 6), 2, 0, 0.1), p),
    "epochs": lambda p: M.SGD(D.StepDecay(0.1, 2), p),
    "plateau": lambda p: M.SGD(D.ReduceLROnPlateau(0.1, patience=1), p),
    "own accumulators": lambda p: Summing(0.01, p),
}


@pytest.mark.parametrize("case", RESUMED)
def test_a_resumed_run_is_the_unbroken_one(case, tmp_path):
    def run(steps, load):
        with gg.guard(gg.CPUPlace()):
            model = network()
            optimizer = RESUMED[case](model.parameters())
            if load:
                weights, state = gg.load_dygraph(tmp_path / "run")
                optimizer.set_dict(state)
                model.set_dict(weights)
                assert optimizer.state_dict().keys() == state.keys()
            for step in steps:
                found = fit(model, optimizer, [step])
                if case == "epochs":
                    optimizer._learning_rate.epoch()
                elif case == "plateau":
                    optimizer._learning_rate.step(gg.to_variable(np.float32([step])))
            gg.save_dygraph(model.state_dict(), tmp_path / "run")
            gg.save_dygraph(optimizer.state_dict(), tmp_path / "run")
            return found

    whole = run(range(6), False)
    run(range(3), False)
    np.testing.assert_array_equal(run(range(3, 6), True), whole)


def test_without_a_list_a_parameter_may_join_after_resuming(on_cpu, tmp_path):
    model = D.ParameterList([weight(), weight()])
    optimizer = M.Momentum(1.0, 0.5)
    descend(optimizer, *model)
    gg.save_dygraph(model.state_dict(), tmp_path / "run")
    gg.save_dygraph(optimizer.state_dict(), tmp_path / "run")
    weights, state = gg.load_dygraph(tmp_path / "run")
    model, optimizer = D.ParameterList([weight(), weight()]), M.Momentum(1.0, 0.5)
    model.set_dict(weights)
    optimizer.set_dict(state)
    for parameter in model:
        descend(optimizer, parameter)
    assert [float(p) for p in model] == [-1.5, -1.5]


def test_a_tensor_as_the_rate_is_read_at_each_step(place):
    rate = L.create_global_var([1], 0.5, "float32", persistable=True)
    single, double = weight(5), weight(2, 2, dtype="float64")
    optimizer = M.SGD(rate, [single, double])
    for change in (
        lambda: rate.set_value(np.float32([0.25])),
        lambda: L.assign(rate * 0.5, rate),
        lambda: L.fill_constant([1], "float32", 4, out=rate),
    ):
        for each in (single, double):
            L.reduce_sum(each).backward()
        optimizer.minimize(rate)
        change()
    assert single.numpy().tolist() + double.numpy().ravel().tolist() == [0.125] * 9
    assert optimizer.current_step_lr() == 4


def test_a_number_set_after_the_first_step_is_ignored_aloud(on_cpu):
    optimizer = M.SGD(1.0, [w := weight()])
    optimizer._learning_rate = 0.5
    descend(optimizer, w)
    optimizer._learning_rate = 0.125
    with pytest.warns(UserWarning, match="_learning_rate after the first step is ignored") as seen:
        descend(optimizer, w)
    assert seen[0].filename == __file__
    assert float(w) == 0
    optimizer._learning_rate_map.clear()
    descend(optimizer, w)
    assert float(w) == -0.125


@pytest.mark.parametrize("kind", [M.Adam, M.Lamb])
def test_float16_is_stepped_and_clipped_in_float32(on_cpu, kind):
    half, single = weight(9, dtype="float16"), weight(9)
    clip, decay = fluid.clip.GradientClipByGlobalNorm(1e-3), fluid.regularizer.L2Decay(1e-4)
    optimizer = kind(0.1, parameter_list=[half, single], regularization=decay, grad_clip=clip)
    grad = 300 * np.arange(-4, 5)  # float16 holds neither its squares nor, once clipped, theirs
    for _ in range(3):
        pairs = [(half, grad.astype("float16")), (single, grad.astype("float32"))]
        optimizer.apply_gradients([(p, gg.to_variable(g)) for p, g in pairs])
    assert half.numpy().dtype == np.float16
    assert abs(single.numpy() - 1).max() > 0.25
    assert_close(half.numpy(), single.numpy(), 2e-3)


def test_dpsgd_draws_noise_for_each_element(on_cpu):
    w = weight(10000)
    descend(M.Dpsgd(0.5, clip=10, batch_size=4, sigma=2, parameter_list=[w]), w)
    assert w.numpy().mean() == pytest.approx(1 - 0.5 * 10 / 100, abs=0.01)
    assert w.numpy().std() == pytest.approx(0.5 * 2 / 4, abs=0.01)


def test_graphs_may_overlap_on_a_sparse_table(on_cpu):
    table = D.Embedding([3, 1], is_sparse=True)
    losses = [table(gg.to_variable(np.array([row]))) for row in (0, 2)]
    for loss, expected in zip(losses, ([1, 0, 0], [0, 0, 1]), strict=True):
        loss.backward()
        assert table.weight.gradient().ravel().tolist() == expected
    assert len(M.SGD(0.1).minimize(losses[1])[1]) == 1


def test_an_optimizer_is_copied_with_its_model(on_cpu):
    model = network()
    optimizer = M.Adam(L.cosine_decay(0.1, 1, 9), parameter_list=model.parameters())
    fit(model, optimizer, range(2))
    twins = copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))
    expected = fit(model, optimizer, range(2, 4))
    for twin in twins:
        np.testing.assert_array_equal(fit(*twin, range(2, 4)), expected)


def test_a_bad_gradient_changes_nothing(on_cpu):
    a, b, schedule = weight(2), weight(2), L.cosine_decay(0.1, 1, 9)
    with pytest.raises(errors.ShapeError, match=rf"gradient of {b.name}: expected shape \[2\]"):
        M.SGD(schedule, [a, b]).apply_gradients([(a, a), (b, weight(3))])
    assert (a.numpy().tolist(), schedule.step_num) == ([1, 1], 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: M.SGD("0.1"), "learning_rate must be a number, got str"),
        (lambda: M.SGD(weight(2)), r"learning_rate has shape \[2\]"),
        (lambda: M.SGD(0.1, grad_clip=5.0), "grad_clip must be a clip"),
        (lambda: M.Adam(beta1=1.0), "the betas are 1 and 0.999"),
        (lambda: M.ModelAverage(0.15), "refuses it in dygraph mode too"),
        (lambda: fluid.clip.set_gradient_clip(None), "pass grad_clip= to the optimizer"),
        (lambda: fluid.clip.GradientClipByValue(-1), "min 1.0 is above max -1.0"),
        (lambda: fluid.clip.GradientClipByNorm(-1), "the norm is -1"),
        (lambda: fluid.clip.GradientClipByNorm(1, need_clip=True), "need_clip must be a function"),
        (lambda: fluid.dygraph_grad_clip.GradClipByValue(1.0), "needs max_value"),
        (lambda: fluid.regularizer.L2Decay(None), "regularization_coeff must be a number"),
        (lambda: L.exponential_decay(0.1, 0, 0.5), "decay_steps is 0"),
        (lambda: L.linear_lr_warmup(0.1, 5, 0.2, 0.1), "end_lr - start_lr is -0.1"),
        (lambda: D.MultiStepDecay(0.1, [3, 2]), "milestones must increase"),
        (lambda: D.ReduceLROnPlateau(0.1, "least"), "mode is 'least'"),
        (lambda: D.StepDecay(0.1, 2, 1.5), "decay_rate is 1.5"),
    ],
)
def test_bad_arguments(on_cpu, call, message):
    with pytest.raises(errors.Error, match=message):
        call()


def test_paddles_traps_come_with_warnings(on_cpu):
    with pytest.warns(UserWarning, match="rises from 0 to 0.2, not from start_lr=0.1"):
        L.linear_lr_warmup(0.3, 5, 0.1, 0.3)
    with pytest.warns(UserWarning, match="never advances in dygraph mode"):
        L.learning_rate_scheduler._decay_step_counter()
