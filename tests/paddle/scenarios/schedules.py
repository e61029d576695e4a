"""Learning-rate schedules: their rates, the steps taken with them, and their saved state."""

import warnings

import numpy as np


def _followed(fluid, schedule, between=None, steps=9):
    """Each step's rate, how far they moved a weight, and the numbers in the optimizer's state."""
    zero = fluid.initializer.Constant(0.0)
    weight = fluid.layers.create_parameter([1], "float32", default_initializer=zero)
    optimizer, rates = fluid.optimizer.SGD(schedule, [weight]), []
    for step in range(steps):
        loss = fluid.layers.reduce_sum(weight)
        loss.backward()
        optimizer.minimize(loss)
        rates.append(optimizer.current_step_lr())
        if between is not None:
            between(step)
    found = {"rates": np.float32([*rates, *optimizer._global_learning_rate().numpy()])}
    state = optimizer.state_dict()
    position = state.pop("LR_Scheduler")
    found.update((key, np.float32(value)) for key, value in position.items())
    return dict(found, weight=weight, **state)


def _all(fluid, schedules, between=lambda schedule, step: None):
    return {
        f"{i} {type(schedule).__name__} {key}": value
        for i, schedule in enumerate(schedules)
        for key, value in _followed(fluid, schedule, lambda n, s=schedule: between(s, n)).items()
    }


def schedule_functions(paddle):
    L = paddle.fluid.layers
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        shifted = L.linear_lr_warmup(0.3, 5, 0.1, 0.3)
        counters = [L.learning_rate_scheduler._decay_step_counter(3) for _ in range(2)]
    schedules = [
        L.exponential_decay(0.1, 4, 0.5),
        L.exponential_decay(0.1, 4, 0.5, staircase=True),
        L.natural_exp_decay(0.1, 4, 0.5),
        L.natural_exp_decay(0.1, 4, 0.5, True),
        L.inverse_time_decay(0.1, 4, 0.5),
        L.inverse_time_decay(0.1, 4, 0.5, True),
        L.polynomial_decay(0.1, 6),
        L.polynomial_decay(0.1, 3, end_learning_rate=0.01, power=2.0, cycle=True),
        L.cosine_decay(0.1, step_each_epoch=2, epochs=3),
        L.cosine_decay(L.fill_constant([1], "float32", 0.2), 2, 5),
        L.noam_decay(64, 3, learning_rate=2.0),
        L.piecewise_decay([2, 5], [0.3, 0.2, 0.1]),
        L.linear_lr_warmup(L.piecewise_decay([2, 6], [0.3, 0.2, 0.1]), 4, 0.0, 0.3),
        shifted,
    ]
    return dict(_all(paddle.fluid, schedules), counters=L.concat(counters))


def _classes(D):
    return [
        D.ExponentialDecay(0.1, 4, 0.5, True, begin=3, step=2),
        D.NaturalExpDecay(0.1, 4, 0.5, False, 3, 2),
        D.InverseTimeDecay(0.1, 4, 0.5, False, 3, 2),
        D.PolynomialDecay(0.1, 4, 0.0, 0.5, True, 3, 2),
        D.CosineDecay(0.1, 4, 7, 3, 2),
        D.NoamDecay(16, 7, 3, 2, "float32", 0.5),
        D.PiecewiseDecay([4, 6], [0.3, 0.2, 0.1], 3, 2),
        D.LinearLrWarmup(D.ExponentialDecay(0.1, 4, 0.5), 6, 0.0, 0.1, 3, 2),
    ]


def schedule_classes(paddle):
    return _all(paddle.fluid, _classes(paddle.fluid.dygraph))


def schedules_called_directly(paddle):
    D, found = paddle.fluid.dygraph, {}
    for schedule in _classes(D):
        seen = [value for _ in range(3) for value in (schedule.step(), schedule())]
        name = type(schedule).__name__
        found[name + " gives tensors"] = [hasattr(value, "numpy") for value in seen]
        found[name] = np.float32([v.numpy()[0] if hasattr(v, "numpy") else v for v in seen])
    found["float64"] = D.InverseTimeDecay(0.1, 4, 0.5, begin=3, dtype="float64")()
    return found


def by_epochs(paddle):
    D = paddle.fluid.dygraph
    schedules = [
        D.StepDecay(0.5, step_size=3),
        D.StepDecay(1, 2, 0.5),
        D.MultiStepDecay(0.5, milestones=[2, 5]),
        D.MultiStepDecay(0.5, (1, 3, 30), decay_rate=0.5),
        D.LambdaDecay(0.5, lr_lambda=lambda epoch: 0.9**epoch),
    ]
    return _all(paddle.fluid, schedules, lambda s, step: s.epoch(1 if step == 6 else None))


def on_plateaus(paddle):
    D = paddle.fluid.dygraph
    losses = np.float32([5, 4, 4, 3.9, 4.2, 4.6, 2, 2, 2])
    schedules = [
        D.ReduceLROnPlateau(0.5, patience=1),
        D.ReduceLROnPlateau(0.5, "max", 0.5, 0, cooldown=2),
        D.ReduceLROnPlateau(0.5, "MIN", 0.5, 0, threshold=0.1, min_lr=0.05),
        D.ReduceLROnPlateau(0.5, "min", 0.5, 0, threshold=1.5, threshold_mode="abs", eps=0.1),
    ]
    return _all(paddle.fluid, schedules, lambda s, n: s.step(D.to_variable(losses[n : n + 1])))


def schedules_of_ones_own(paddle):
    D, L = paddle.fluid.dygraph, paddle.fluid.layers

    class WithTensors(D.learning_rate_scheduler.LearningRateDecay):
        def step(self):
            self._rate = 0.1  # a subclass's own name
            return self._rate * (L.cos(self.create_lr_var(self.step_num / 3)) + 1)

    class Floored(D.ExponentialDecay):
        def step(self):
            return L.elementwise_max(super().step(), self.create_lr_var(0.04))

    class Counting(D.learning_rate_scheduler.LearningRateDecay):
        def __call__(self):
            self.step_num += 3
            return self.create_lr_var(1 / self.step_num)

    return _all(paddle.fluid, [WithTensors(2), Floored(0.1, 4, 0.5), Counting()])
