"""Optimizers and their state, against the steps that real Paddle took."""

import copy
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import WeightsError
from gpugraph.fluid.dygraph.checkpoint import load_dygraph, save_dygraph
from gpugraph.fluid.dygraph.learning_rate_scheduler import LearningRateDecay, PiecewiseDecay
from tests.files import optimizer_steps

GOLDEN = Path(__file__).parents[1] / "golden"
D, L, O = fluid.dygraph, fluid.layers, fluid.optimizer  # noqa: E741


class Net(D.Layer):
    """The golden files' network. Built backwards, its generated names are on other parameters."""

    def __init__(self, backwards=False):
        super().__init__()
        for n in (2, 1) if backwards else (1, 2):
            setattr(self, f"conv{n}", D.Conv2D(2 + n, 4, 3, padding=1, bias_attr=False))
            setattr(self, f"bn{n}", D.BatchNorm(4, act="relu" if n == 1 else None))
        self.pool, self.fc = D.Pool2D(2, "max", 2), D.Linear(64, 5)

    def forward(self, x):
        x = self.bn1(self.conv1(x))
        x = self.pool(L.relu(x + self.bn2(self.conv2(x))))
        return self.fc(L.reshape(x, [-1, 64]))


def adam(model):
    schedule = PiecewiseDecay([1, 2], [0.01, 0.005, 0.002], 0)
    return O.Adam(schedule, parameter_list=model.parameters())


def momentum(model):
    return O.Momentum(0.05, 0.9, model.parameters())


def step(model, optimizer, case):
    feeds = np.load(GOLDEN / f"{case}.feeds.npz")
    logits = model(gg.to_variable(feeds["x"]))
    loss = L.mean(L.softmax_with_cross_entropy(logits, gg.to_variable(feeds["label"])))
    loss.backward()
    optimizer.minimize(loss)
    model.clear_gradients()
    return loss.numpy()


def takes_paddles_step(model, optimizer, case):
    expected = np.load(GOLDEN / f"{case}.resume.npz")
    np.testing.assert_allclose(step(model, optimizer, case), expected["loss"], rtol=1e-4)
    for name, parameter in model.state_dict().items():
        np.testing.assert_allclose(parameter.numpy(), expected[name], 1e-4, 1e-5, err_msg=name)


def values(owner):
    return {k: v.numpy() if isinstance(v, gg.Tensor) else v for k, v in owner.state_dict().items()}


ADAM = "checkpoints/v18_py3_adam"
CASES = {
    **{f"checkpoints/{v}_adam": adam for v in ("v18_py2", "v18_py3", "v26", "v33")},
    **{f"checkpoints/{v}_protocol2": momentum for v in ("v26", "v33")},
}


@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.parametrize("build", ["same", "renumbered", "backwards"])
@pytest.mark.parametrize("case", CASES)
def test_checkpoints_resume(on_cpu, case, build, optimizer_first):
    if build == "renumbered":
        Net()
    model = Net(backwards=build == "backwards")
    optimizer = CASES[case](model)
    loads = list(zip((model, optimizer), load_dygraph(GOLDEN / case), strict=True))
    for target, state in reversed(loads) if optimizer_first else loads:
        target.set_dict(state)
    takes_paddles_step(model, optimizer, case)


def test_a_checkpoint_without_a_name_table_resumes(place):
    model, case = Net(), "checkpoints/v16_binary"
    optimizer = momentum(model)
    params, state = load_dygraph(GOLDEN / case)
    optimizer.set_dict(state)
    model.set_dict(params, use_structured_name=False)
    takes_paddles_step(model, optimizer, case)


@pytest.mark.parametrize(
    "kind",
    ["Adadelta", "Adagrad", "Adamax", "DecayedAdagrad", "Ftrl", "Lamb", "Momentum", "RMSProp"],
)
def test_each_optimizer_resumes_and_keeps_paddles_keys(place, kind):
    model, case = D.Linear(6, 3), f"optimizers/{kind.lower()}"
    extra = (0.9,) if kind == "Momentum" else ()
    optimizer = getattr(O, kind)(0.05, *extra, parameter_list=model.parameters())
    params, state = load_dygraph(GOLDEN / case)
    model.set_dict(params)
    optimizer.set_dict(state)
    np.testing.assert_equal(values(optimizer), dict(state))
    takes_paddles_step(model, optimizer, case)


@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.parametrize("how", ["together", "apart", "in memory"])
def test_resuming_equals_never_stopping(on_cpu, tmp_path, how, optimizer_first):
    model = Net()
    optimizer = adam(model)
    step(model, optimizer, ADAM)
    states = [copy.deepcopy(model).state_dict(), optimizer.state_dict()]
    if how != "in memory":
        paths = tmp_path / "a", tmp_path / ("a" if how == "together" else "b")
        for state, path in zip(states, paths, strict=True):
            save_dygraph(state, path)
        states = [load_dygraph(paths[0])[0], load_dygraph(paths[1])[1]]
    with fluid.unique_name.guard():
        rebuilt = Net(backwards=True)
    resumed = adam(rebuilt)
    loads = list(zip((rebuilt, resumed), states, strict=True))
    for target, state in reversed(loads) if optimizer_first else loads:
        target.set_dict(state)
    # Its own state has the same keys for other parameters.
    resumed.set_dict(resumed.state_dict())
    for _ in range(2):
        assert step(rebuilt, resumed, ADAM) == step(model, optimizer, ADAM)
    np.testing.assert_equal(values(rebuilt), values(model))


def test_copies_of_a_layer_keep_their_own_state(on_cpu, tmp_path):
    def build():
        layer = D.Linear(6, 6)
        model = D.Sequential(layer, copy.deepcopy(layer))
        return model, momentum(model)

    (model, optimizer), (rebuilt, resumed) = build(), build()
    step(model, optimizer, "optimizers/momentum")
    for owner in (model, optimizer):
        save_dygraph(owner.state_dict(), tmp_path / "a")
    for target, state in zip((rebuilt, resumed), load_dygraph(tmp_path / "a"), strict=True):
        target.set_dict(state)
    step(model, optimizer, "optimizers/momentum")
    step(rebuilt, resumed, "optimizers/momentum")
    np.testing.assert_equal(values(rebuilt), values(model))


def test_fewer_parameters_may_be_trained_after_resuming(on_cpu):
    model = Net(backwards=True)
    optimizer = adam(model.bn2)
    for target, state in zip((model, optimizer), load_dygraph(GOLDEN / ADAM), strict=True):
        target.set_dict(state)
    step(model, optimizer, ADAM)
    expected = np.load(GOLDEN / f"{ADAM}.resume.npz")["bn2.weight"]
    np.testing.assert_allclose(model.bn2.weight.numpy(), expected, rtol=1e-4)


def test_every_mismatch_is_listed_and_nothing_changes(on_cpu):
    model = Net()
    optimizer = adam(model)
    step(model, optimizer, ADAM)
    before, state = values(optimizer), load_dygraph(GOLDEN / ADAM)[1]
    state["linear_0.w_0_moment1_0"] = np.zeros((5, 64), "float32")
    state["linear_0.b_0_moment1_0"] = np.zeros(5, "float64")
    state["conv2d_0.w_0_beta1_pow_acc_0"] = np.ones(1, "float32")
    state["conv2d_0.w_0_velocity_0"] = state.pop("conv2d_1.w_0_moment2_0")
    with pytest.raises(WeightsError) as caught:
        optimizer.set_dict(state)
    for part in ("[5, 64]", "float64", "[0, 1)", "velocity_0: this", "moment2_0: missing"):
        assert part in str(caught.value)
    np.testing.assert_equal(values(optimizer), before)


def test_a_parameter_that_was_stepped_must_have_state(on_cpu):
    model = D.Linear(6, 3)
    optimizer = momentum(model)
    step(model, optimizer, "optimizers/momentum")
    state = optimizer.state_dict()
    del state["linear_0.b_0_velocity_0"]
    with pytest.raises(WeightsError, match=r"b_0\)? has no saved state"):
        optimizer.set_dict(state)


def test_a_schedule_needs_its_position(on_cpu):
    optimizer, state = adam(Net()), load_dygraph(GOLDEN / ADAM)[1]
    del state["LR_Scheduler"]
    optimizer.set_dict(state)
    assert optimizer.current_step_lr() == 0.002
    del state["global_step"]
    with pytest.raises(WeightsError, match="step_num is missing"):
        optimizer.set_dict(state)


@pytest.mark.parametrize("fault", ["no parameter is known to be", "has no saved state"])
def test_no_step_is_taken_with_state_that_cannot_be_placed(on_cpu, fault):
    state = dict(load_dygraph(GOLDEN / "optimizers/momentum")[1])
    if "known" in fault:
        D.Linear(1, 1)
    else:
        del state["linear_0.b_0_velocity_0"]
    model = D.Linear(6, 3)
    optimizer, before = momentum(model), values(model)
    optimizer.set_dict(state)
    with pytest.raises(WeightsError, match=fault):
        step(model, optimizer, "optimizers/momentum")
    np.testing.assert_equal(values(model), before)


def test_a_schedule_advances_once_per_step(on_cpu):
    class Halving(LearningRateDecay):
        def step(self):
            return self.create_lr_var(0.5**self.step_num)

    model = D.Linear(1, 1, bias_attr=fluid.initializer.Constant(0))
    optimizer, rates = O.SGD(Halving(1), model.parameters()), []
    for _ in range(3):
        loss = model(gg.to_variable(np.ones((1, 1), "float32")))
        loss.backward()
        optimizer.minimize(loss)
        rates.append(optimizer.current_step_lr())
    assert rates == [0.5, 0.25, 0.125]
    assert model.bias.numpy() == -0.875
    assert values(optimizer) == {"LR_Scheduler": {"step_num": 4}, "global_step": [4]}


def test_ftrl_says_that_l2_is_ignored(on_cpu):
    with pytest.warns(UserWarning, match="l2=0.5 is ignored"):
        O.Ftrl(0.1, l2=0.5, parameter_list=[])


@pytest.mark.slow
def test_paddle_takes_our_steps_and_resumes_from_our_files(tmp_path):
    python = os.environ.get("PADDLE_PYTHON") or pytest.skip("PADDLE_PYTHON is not set")
    ours = optimizer_steps.run(fluid, str(tmp_path), save=True)
    subprocess.run([python, optimizer_steps.__file__, tmp_path], check=True)
    for file in ("whole.npz", "resumed.npz"):
        theirs = np.load(tmp_path / file)
        assert set(theirs) == set(ours)
        for key, array in ours.items():
            np.testing.assert_allclose(array, theirs[key], 1e-4, 1e-6, err_msg=f"{file} {key}")


def test_noam_decay_is_paddles():
    recorded = [0.04811252, 0.09622505, 0.14433756, 0.125, 0.1118034]
    with gg.guard(gg.CPUPlace()):
        schedule = L.noam_decay(64, 3, 2.0)
        rates = [float(schedule()) for _ in range(5)]
    np.testing.assert_allclose(rates, recorded, rtol=1e-6)


LAMB_IN_PADDLE = """
import sys, paddle
model = paddle.nn.Linear(4, 3)
optimizer = paddle.optimizer.Lamb(0.05, parameters=model.parameters())
for step in range(5):
    if step == 2:
        paddle.save(model.state_dict(), sys.argv[1] + "/run.pdparams")
        paddle.save(optimizer.state_dict(), sys.argv[1] + "/run.pdopt")
    ((model(paddle.eye(4)) - 1) ** 2).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
paddle.save(model.state_dict(), sys.argv[1] + "/end.pdparams")
"""


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["PADDLE2_PYTHON", "PADDLE3_PYTHON"])
def test_lamb_goes_on_as_the_newer_paddles_do(on_cpu, variable, tmp_path):
    python = os.environ.get(variable) or pytest.skip(f"{variable} is not set")
    subprocess.run([python, "-c", LAMB_IN_PADDLE, tmp_path], check=True)
    model = D.Linear(4, 3)
    optimizer = O.Lamb(0.05, parameter_list=model.parameters())
    for target, state in zip((model, optimizer), load_dygraph(tmp_path / "run"), strict=True):
        target.set_dict(state)
    for _ in range(3):
        loss = L.mean((model(gg.to_variable(np.eye(4, dtype="float32"))) - 1) ** 2)
        loss.backward()
        optimizer.minimize(loss)
    for name, expected in gg.read_weights(tmp_path / "end.pdparams").items():
        np.testing.assert_allclose(model.state_dict()[name].numpy(), expected, atol=1e-5)
