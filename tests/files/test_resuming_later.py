"""States of Paddle 2.6.2 and 3.3.1 go on by their writer's rule, or are refused."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import WeightsError
from gpugraph.fluid.dygraph import learning_rate_scheduler as S
from tests.files.later_optimizers import CASES, SAVED_AT, SCHEDULES, STEPS, rows, settings

GOLDEN = Path(__file__).parents[1] / "golden" / "optimizers"


def recording(version, case, folder):
    """The state, the weights that go with it, and the final weights."""
    found = np.load(GOLDEN / f"{version}.npz")
    (folder / "theirs.pdopt").write_bytes(found[f"{case}.pdopt"].tobytes())
    return gg.load_dygraph(folder / "theirs")[1], *found[case]


def build(case, weights, rate=0.05):
    with fluid.unique_name.guard():
        named = fluid.ParamAttr(name=f"table{CASES.index(case)}")
        table = fluid.dygraph.Embedding([5, 2], is_sparse="sparse" in case, param_attr=named)
    table.weight.set_value(weights)
    if case in SCHEDULES and rate == 0.05:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LinearLrWarmup")
            rate = SCHEDULES[case][1](S)
    kind, options = settings(case)
    return table, getattr(fluid.optimizer, kind)(rate, parameter_list=[table.weight], **options)


def train(table, optimizer, steps):
    for step in steps:
        loss = fluid.layers.reduce_sum(table(gg.to_variable(rows(step))) ** 2)
        loss.backward()
        optimizer.minimize(loss)
        optimizer.clear_gradients()
        if isinstance(rate := optimizer._learning_rate, S.ReduceLROnPlateau):
            rate.step(1.0)
        elif hasattr(rate, "epoch"):
            rate.epoch()
    return table.weight.numpy()


@pytest.mark.parametrize("version", ["v26", "v33"])
@pytest.mark.parametrize("case", CASES)
def test_training_goes_on_by_the_writers_rule_across_our_own_save(on_cpu, tmp_path, case, version):
    state, weights, expected = recording(version, case, tmp_path)
    if version == "v26" and case in ("Adadelta", "Lamb without decay", "Lamb excluding"):
        with pytest.raises(WeightsError, match="does not say which release"):
            build(case, weights)[1].set_dict(state)
        state["paddle_version"] = "2.6.2"
    for steps in (range(SAVED_AT, 5), range(5, STEPS)):
        table, optimizer = build(case, weights)
        optimizer.set_dict(dict(state))
        weights = train(table, optimizer, steps)
        gg.save_dygraph(optimizer.state_dict(), tmp_path / "ours")
        state = gg.load_dygraph(tmp_path / "ours")[1]
    np.testing.assert_allclose(weights, expected, rtol=1e-4, atol=1e-6)


def test_adadelta_of_an_unknown_release_is_refused_unless_the_rate_is_one(on_cpu, tmp_path):
    state, weights, _ = recording("v26", "Adadelta", tmp_path)
    optimizer = build("Adadelta", weights)[1]
    with pytest.raises(WeightsError, match="does not say which release"):
        optimizer.set_dict(state)
    assert optimizer.state_dict() == {}
    with pytest.raises(WeightsError, match="must be a string"):
        optimizer.set_dict(state | {"paddle_version": 2.6})
    for rate, stated, kept in ((1.0, "2", "2.6"), (0.1, "2.4", None)):
        optimizer = build("Adadelta", weights, rate)[1]
        optimizer.set_dict(state | {"paddle_version": stated})
        assert optimizer.state_dict().get("paddle_version") == kept


@pytest.mark.parametrize(
    ("case", "make"),
    [
        ("exponential", lambda: S.ExponentialDecay(0.1, 10, 0.8)),
        ("cosine", lambda: S.CosineDecay(0.1, 2, 6)),
        ("step", lambda: S.StepDecay(0.1, 5, 0.5)),
    ],
)
def test_another_schedule_is_refused_until_the_user_insists(on_cpu, tmp_path, case, make):
    state, weights, _ = recording("v26", case, tmp_path)
    optimizer = build(case, weights, schedule := make())[1]
    before = schedule.state_dict()
    with pytest.raises(WeightsError, match="its rate at 3 is"):
        optimizer.set_dict(state)
    assert schedule.state_dict() == before
    del state["LR_Scheduler"]["last_lr"]
    optimizer.set_dict(state)
    assert 3 in schedule.state_dict().values()


def test_a_schedule_that_went_by_epochs_is_not_resumed_by_steps(on_cpu, tmp_path):
    state, weights, _ = recording("v26", "piecewise", tmp_path)
    state["LR_Scheduler"] = {"last_epoch": 1, "last_lr": 0.1}
    with pytest.raises(WeightsError, match="advanced 1 times in 3 steps"):
        build("piecewise", weights)[1].set_dict(state)
