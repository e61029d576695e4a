"""Learning-rate schedules and `Switch` in static graphs."""

import numpy as np

from tests.paddle.scenarios._static import static


def _rates(session, variables, runs=45, program=None):
    session.start()
    return np.array([session.run(fetch=variables, program=program) for _ in range(runs)])[..., 0]


@static
def decays(fluid, session):
    L = fluid.layers
    made = [
        decay(0.5, steps, 0.7, staircase)
        for decay in (L.exponential_decay, L.natural_exp_decay, L.inverse_time_decay)
        for staircase in (False, True)
        for steps in (3, 41)
    ]
    made += [L.polynomial_decay(0.5, 7, 0.1, p, cycle) for p in (1.0, 2) for cycle in (0, 1)]
    made += [L.cosine_decay(0.5, 3, 20), L.cosine_decay(0.5, 41, 2)]
    made += [L.linear_lr_warmup(L.piecewise_decay([6, 9, 30], [1.0, 0.5, 0.25, 0.1]), 4, 0.2, 1)]
    return {"rates": _rates(session, made), "counter": session.value("@LR_DECAY_COUNTER@")}


@static
def noam(fluid, session):
    made = [fluid.layers.noam_decay(64, 5), fluid.layers.noam_decay(16, 8, learning_rate=2.0)]
    return {"rates": _rates(session, made, 12)}


@static
def a_test_clone_has_no_schedule(fluid, session):
    L = fluid.layers
    w = L.create_parameter([1], "float32", name="w")
    loss = L.mean(w * w)
    fluid.optimizer.SGD(L.linear_lr_warmup(0.1, 3, 0.3, 0.2)).minimize(loss)
    test = fluid.default_main_program().clone(for_test=True)
    session.start()
    losses = [session.run(fetch=[loss], program=p) for _ in range(6) for p in (None, test)]
    names = "@LR_DECAY_COUNTER@", "learning_rate_warmup"
    return {"losses": np.array(losses), **{name: session.value(name) for name in names}}


@static
def switch(fluid, session):
    L = fluid.layers
    step = L.learning_rate_scheduler._decay_step_counter()
    kept, first, count = (L.create_global_var([1], -1.0, "float32", True) for _ in range(3))
    fresh = L.create_tensor("float32")
    with L.Switch() as cases:
        with cases.case(step < 2.0):
            L.assign(step * 10, kept)
        with cases.case(step < 4.0):
            L.increment(count)
    with L.Switch() as cases:
        with cases.case(step > 5.0):
            L.assign(step + 100, first)
            L.assign(step, fresh)
        between = first * 2
        with cases.case(step > 2.0):
            L.assign(between, fresh)
        with cases.default():
            L.fill_constant([1], "float32", 7, out=fresh)
    return {"values": _rates(session, [kept, count, first, between, fresh], 9)}
