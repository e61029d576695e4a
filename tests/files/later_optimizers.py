"""Optimizers and schedules of Paddle 2 and 3, each with the one of ours that resumes it.

Run in either Paddle, this records `optimizers/v26.npz` or `v33.npz` of the golden files: for each
case, the `.pdopt` after three steps, the weights then, and those after six more.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

SAVED_AT, STEPS = 3, 9
START = np.random.RandomState(0).randn(5, 2).astype("float32")
#: Large epsilons, so that it shows where they are added.
OPTIMIZERS = {
    "Adadelta": ("Adadelta", {"epsilon": 0.01, "rho": 0.8}),
    "Adagrad": ("Adagrad", {"epsilon": 0.1}),
    "Adam": ("Adam", {"epsilon": 0.1}),
    "sparse Adam": ("Adam", {}),  # Paddle's CPU kernel has two epsilons, by whether a row is used
    "sparse lazy Adam": ("Adam", {"epsilon": 0.1, "lazy_mode": True}),
    "Adamax": ("Adamax", {"epsilon": 0.1}),
    "Lamb": ("Lamb", {"epsilon": 0.1}),
    "Lamb without decay": ("Lamb", {"lamb_weight_decay": 0.0}),
    "Lamb excluding": ("Lamb", {"exclude_from_weight_decay_fn": lambda p: True}),
    "Momentum": ("Momentum", {"momentum": 0.8}),
    "Nesterov": ("Momentum", {"momentum": 0.8, "use_nesterov": True}),
    "RMSProp": ("RMSProp", {"epsilon": 0.1, "momentum": 0.5}),
    "centered RMSProp": ("RMSProp", {"epsilon": 0.1, "centered": True}),
}
#: Theirs and ours, each made from its module.
SCHEDULES = {
    "piecewise": (
        lambda S: S.PiecewiseDecay([2, 5], [0.1, 0.05, 0.02]),
        lambda S: S.PiecewiseDecay([2, 5], [0.1, 0.05, 0.02], 0),
    ),
    "exponential": (
        lambda S: S.ExponentialDecay(0.1, 0.8),
        lambda S: S.ExponentialDecay(0.1, 1, 0.8),
    ),
    "natural": (lambda S: S.NaturalExpDecay(0.1, 0.2), lambda S: S.NaturalExpDecay(0.1, 1, 0.2)),
    "inverse": (lambda S: S.InverseTimeDecay(0.1, 0.5), lambda S: S.InverseTimeDecay(0.1, 1, 0.5)),
    "polynomial": (lambda S: S.PolynomialDecay(0.1, 4, 0.01, 2.0, True),) * 2,
    "cosine": (lambda S: S.CosineAnnealingDecay(0.1, 12), lambda S: S.CosineDecay(0.1, 1, 12)),
    "noam": (lambda S: S.NoamDecay(64, 5),) * 2,
    "warming": (
        lambda S: S.LinearWarmup(S.ExponentialDecay(0.1, 0.8), 7, 0.03, 0.1),
        lambda S: S.LinearLrWarmup(S.ExponentialDecay(0.1, 1, 0.8), 7, 0.03, 0.1),
    ),
    "warmed": (
        lambda S: S.LinearWarmup(S.ExponentialDecay(0.1, 0.8), 2, 0.0, 0.1),
        lambda S: S.LinearLrWarmup(S.ExponentialDecay(0.1, 1, 0.8), 2, 0.0, 0.1),
    ),
    "warming to a number": (
        lambda S: S.LinearWarmup(0.1, 7, 0.03, 0.1),
        lambda S: S.LinearLrWarmup(0.1, 7, 0.03, 0.1),
    ),
    "step": (lambda S: S.StepDecay(0.1, 2, 0.5),) * 2,
    "milestones": (lambda S: S.MultiStepDecay(0.1, [2, 5], 0.5),) * 2,
    "lambda": (lambda S: S.LambdaDecay(0.1, lambda epoch: 1 / (1 + epoch)),) * 2,
    "plateau": (
        lambda S: S.ReduceOnPlateau(0.1, "min", 0.5, 1, cooldown=1),
        lambda S: S.ReduceLROnPlateau(0.1, "min", 0.5, 1, cooldown=1),
    ),
}
CASES = [*OPTIMIZERS, *SCHEDULES]


def settings(case):
    return OPTIMIZERS.get(case, OPTIMIZERS["Adam"])


def rows(step):
    return np.array([step % 5, (step + 2) % 5], "int64")


def recorded(paddle, case, folder):
    named = paddle.ParamAttr(name=f"table{CASES.index(case)}")
    table = paddle.nn.Embedding(5, 2, sparse="sparse" in case, weight_attr=named)
    table.weight.set_value(START)
    rate = SCHEDULES[case][0](paddle.optimizer.lr) if case in SCHEDULES else 0.05
    kind, options = settings(case)
    optimizer = getattr(paddle.optimizer, kind)(rate, parameters=[table.weight], **options)
    for step in range(STEPS):
        if step == SAVED_AT:
            paddle.save(optimizer.state_dict(), f"{folder}/state.pdopt")
            saved = table.weight.numpy().copy()
        (table(paddle.to_tensor(rows(step))) ** 2).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        if case in SCHEDULES:
            rate.step(1.0) if case == "plateau" else rate.step()
    state = np.frombuffer(Path(folder, "state.pdopt").read_bytes(), "uint8")
    return {f"{case}.pdopt": state, case: np.stack([saved, table.weight.numpy()])}


if __name__ == "__main__":
    import paddle

    with tempfile.TemporaryDirectory() as folder:
        found = {k: v for case in CASES for k, v in recorded(paddle, case, folder).items()}
    np.savez_compressed(sys.argv[1], **found)
