"""Optimizers in static graphs: every persistable variable, by name, after several steps."""

import warnings

import numpy as np

from tests.paddle.scenarios._static import static

_STEPS = 5


def _loss(fluid, sparse=False, plain=False):
    """Its parameters have a rate and a regularizer of their own, and one is frozen."""
    layers, attr = fluid.layers, fluid.ParamAttr
    ids, x = fluid.data("ids", [None, 1], "int64"), fluid.data("x", [None, 3])
    rows = layers.embedding(ids, [6, 3], is_sparse=sparse)
    own = attr(learning_rate=0.5, regularizer=fluid.regularizer.L1Decay(0.01))
    hidden = layers.fc(x + rows, 4, act="tanh", param_attr=None if plain else own)
    frozen = attr(initializer=fluid.initializer.Constant(0.1), trainable=False)
    return layers.mean(layers.square(layers.fc(hidden, 2, bias_attr=frozen) - 1))


def _feed(session):
    """An id repeats, or Paddle's sparse Momentum and RMSProp would lose some rows."""
    ids = session.random.randint(0, 5, (3, 1)).astype("int64")
    return {"x": session.floats(4, 3), "ids": ids[[0, 1, 2, 0]]}


def _steps(session, loss, count=_STEPS):
    return np.array([session.run(_feed(session), [loss])[0] for _ in range(count)])


def _state(fluid, session, prefix=""):
    names = [var.name for var in fluid.default_main_program().list_vars() if var.persistable]
    return {prefix + name: session.value(name) for name in names if name not in ("feed", "fetch")}


def _trained(fluid, session, loss):
    session.start()
    return dict({"losses": _steps(session, loss)}, **_state(fluid, session))


def _each(fluid, session, optimizers, **model):
    found = {}
    for key, make in optimizers.items():
        programs = fluid.program_guard(fluid.Program(), fluid.Program())
        with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
            loss = _loss(fluid, **model)
            make().minimize(loss)
            for name, value in _trained(fluid, session, loss).items():
                found[key + " " + name] = value
    return found


@static
def rules(fluid, session):
    rules, decay = fluid.optimizer, {"regularization": fluid.regularizer.L2Decay(0.1)}
    clip = fluid.clip.GradientClipByGlobalNorm(0.1)
    optimizers = {
        "sgd": lambda: rules.SGD(0.1, grad_clip=clip, **decay),
        "momentum": lambda: rules.Momentum(0.1, 0.9, **decay),
        "nesterov": lambda: rules.Momentum(0.1, 0.9, use_nesterov=True, name="my"),
        "adam": lambda: rules.Adam(0.1, **decay),
        "adamax": lambda: rules.Adamax(0.1, **decay),
        "adagrad": lambda: rules.Adagrad(0.1, initial_accumulator_value=0.5, **decay),
        "decayed": lambda: rules.DecayedAdagrad(0.01, **decay),
        "adadelta": lambda: rules.Adadelta(0.1, **decay),
        "rmsprop": lambda: rules.RMSProp(0.01, momentum=0.5, **decay),
        "centered": lambda: rules.RMSProp(0.01, centered=True, **decay),
        "ftrl": lambda: rules.Ftrl(0.1, l1=0.01, l2=0.01, **decay),
        "lars": lambda: rules.LarsMomentum(0.1, 0.9, lars_coeff=0.1, **decay),
        "lamb": lambda: rules.Lamb(
            0.1, 0.1, exclude_from_weight_decay_fn=lambda p: p.name.endswith(".b_0"), **decay
        ),
    }
    return _each(fluid, session, optimizers)


@static
def sparse_tables(fluid, session):
    rules = fluid.optimizer
    optimizers = {
        "sgd": lambda: rules.SGD(0.1),
        "decayed": lambda: rules.SGD(0.1, regularization=fluid.regularizer.L2Decay(0.1)),
        "clipped": lambda: rules.SGD(0.1, grad_clip=fluid.clip.GradientClipByGlobalNorm(0.1)),
        "momentum": lambda: rules.Momentum(0.1, 0.9),
        "adagrad": lambda: rules.Adagrad(0.1),
        "rmsprop": lambda: rules.RMSProp(0.01),
        "adam": lambda: rules.Adam(0.1),
        "lazy": lambda: rules.Adam(0.1, lazy_mode=True),
        "lamb": lambda: rules.Lamb(0.1),
    }
    return _each(fluid, session, optimizers, sparse=True)


@static
def variable_settings(fluid, session):
    loss, layers = _loss(fluid), fluid.layers
    step = layers.cast(layers.autoincreased_step_counter(), "float32")
    beta1, beta2 = 0.9 - step * 0.05, layers.create_global_var([1], 0.99, "float32", True, name="b")
    optimizer = fluid.optimizer.Adam(0.1 / step, beta1, beta2)
    optimizer.minimize(loss)
    names = sorted(optimizer.get_opti_var_name_list())
    return dict(_trained(fluid, session, loss), names=names)


@static
def hooks_with_raw_operators(fluid, session):
    def raw(optimizer, block, pair, attrs, **slots):
        held = {slot: optimizer._get_accumulator(name, pair[0]) for slot, name in slots.items()}
        held["Param"] = pair[0]
        inputs = dict(held, Grad=pair[1], LearningRate=optimizer._create_param_lr(pair))
        outputs = {slot + "Out": var for slot, var in held.items()}
        return block.append_op(type=optimizer.type, inputs=inputs, outputs=outputs, attrs=attrs)

    class Descent(fluid.optimizer.Optimizer):
        type = "sgd"

        def _append_optimize_op(self, block, pair):
            return raw(self, block, pair, {})

    class Inertia(fluid.optimizer.Optimizer):
        type = "momentum"

        def _create_accumulators(self, block, parameters):
            for p in parameters:
                self._add_accumulator("speed", p, fill_value=0.1)

        def _append_optimize_op(self, block, pair):
            return raw(self, block, pair, {"mu": 0.8}, Velocity="speed")

        def _finish_update(self, block, pairs):
            for p, _ in pairs:
                fluid.layers.assign(fluid.layers.clip(p, -0.4, 0.4), p)

    class Adaptive(fluid.optimizer.Adam):
        def _append_optimize_op(self, block, pair):
            slots = {"Moment1": self._moment1_acc_str, "Moment2": self._moment2_acc_str}
            slots.update(Beta1Pow=self._beta1_pow_acc_str, Beta2Pow=self._beta2_pow_acc_str)
            return raw(self, block, pair, {"beta1": self._beta1, "beta2": self._beta2}, **slots)

    class LayerWise(fluid.optimizer.Momentum):
        def _create_param_lr(self, pair):
            return self._global_learning_rate() * (2.0 if "fc_1" in pair[0].name else 0.5)

    optimizers = {
        "sgd": lambda: Descent(0.1, regularization=fluid.regularizer.L2Decay(0.1)),
        "momentum": lambda: Inertia(0.1),
        "adam": lambda: Adaptive(0.1, 0.8),
        "rates": lambda: LayerWise(0.1, 0.9),
    }
    return _each(fluid, session, optimizers)


@static
def decay_after_minimize(fluid, session):
    loss, program = _loss(fluid, plain=True), fluid.default_main_program()
    rate = fluid.layers.polynomial_decay(0.1, 10)
    fluid.clip.set_gradient_clip(fluid.clip.GradientClipByGlobalNorm(0.1))
    before = {p.name: p * 1.0 for p in program.global_block().all_parameters()}
    for copy in before.values():
        copy.stop_gradient = True
    for p, g in fluid.optimizer.Adam(rate).minimize(loss)[1]:
        with p.block.program._optimized_guard([p, g]), fluid.framework.name_scope("weight_decay"):
            fluid.layers.assign(output=p, input=p - before[p.name] * 0.5 * rate)
    return _trained(fluid, session, loss)


@static
def wrappers(fluid, session):
    rules = fluid.optimizer
    decoupled = fluid.contrib.extend_with_decoupled_weight_decay(rules.Adam)

    def recomputing():
        optimizer = rules.RecomputeOptimizer(rules.Momentum(0.1, 0.9))
        optimizer._set_checkpoints([fluid.default_main_program().global_block().var("fc_0.tmp_2")])
        return optimizer

    optimizers = {
        "decoupled": lambda: decoupled(0.1, lambda name: ".w" in name, learning_rate=0.1),
        "recompute": recomputing,
    }
    return _each(fluid, session, optimizers)


@static
def lookahead(fluid, session):
    loss = _loss(fluid)
    fluid.optimizer.LookaheadOptimizer(fluid.optimizer.SGD(0.1), 0.4, 3).minimize(loss)
    session.start()
    parameters = fluid.default_main_program().all_parameters()
    copied = session.value("fc_1.b_0@SLOW")
    for p in parameters:
        session.tensor(p.name + "@SLOW").set(session.value(p.name), session.place)
    return dict({"copied": copied, "losses": _steps(session, loss, 8)}, **_state(fluid, session))


def _applied(fluid, session, average, loss, count):
    session.start()
    found = dict({"losses": _steps(session, loss, count)}, **_state(fluid, session))
    names = [p.name for p in fluid.default_main_program().all_parameters()]
    with average.apply(session.executor):
        found.update({"applied " + name: session.value(name) for name in names})
    found.update({"restored " + name: session.value(name) for name in names})
    return dict(found, later=_steps(session, loss, 2))


def _moving_average(fluid, session, steps):
    loss = _loss(fluid)
    left_out = fluid.ParamAttr(do_model_average=False)
    loss = loss + fluid.layers.create_parameter([1], "float32", attr=left_out)
    fluid.optimizer.SGD(0.1).minimize(loss)
    average = fluid.optimizer.ExponentialMovingAverage(0.35, steps(), name="my")
    average.update()
    return _applied(fluid, session, average, loss, _STEPS)


@static
def moving_average(fluid, session):
    return _moving_average(fluid, session, lambda: None)


@static
def moving_average_with_warm_up(fluid, session):
    return _moving_average(fluid, session, fluid.layers.learning_rate_scheduler._decay_step_counter)


@static
def moving_average_with_integer_steps(fluid, session):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _moving_average(fluid, session, fluid.layers.autoincreased_step_counter)


@static
def model_average(fluid, session):
    loss = _loss(fluid)
    fluid.optimizer.SGD(0.1).minimize(loss)
    average = fluid.optimizer.ModelAverage(0.5, min_average_window=2, max_average_window=5)
    return _applied(fluid, session, average, loss, 19)


@static
def model_average_of_many_steps(fluid, session):
    loss = _loss(fluid)
    fluid.optimizer.SGD(0.1).minimize(loss)
    fluid.optimizer.ModelAverage(1.0, 100, 100)
    session.start()
    session.tensor("fc_0.w_0_num_updates_0").set(np.array([16381], "int64"), session.place)
    return dict({"losses": _steps(session, loss)}, **_state(fluid, session))


@static
def weight_norm(fluid, session):
    x, found = fluid.data("x", [None, 2, 3, 3]), {}
    for dim in None, 0, 1, 3:
        values = fluid.initializer.NumpyArrayInitializer(session.floats(2, 2, 3, 3))
        attr = fluid.WeightNormParamAttr(dim, initializer=values)
        x = fluid.layers.conv2d(x, 2, 3, padding=1, param_attr=attr, bias_attr=False)
    loss = fluid.layers.mean(fluid.layers.square(x))
    fluid.optimizer.SGD(0.001).minimize(loss)
    session.run(program=fluid.default_startup_program())
    found["losses"] = [session.run({"x": session.floats(2, 2, 3, 3)}, [loss])[0] for _ in range(4)]
    return dict(found, **_state(fluid, session))


def _scaled(fluid, session, overflows, **settings):
    """Its products are black, since Paddle has none in float16 on a CPU."""
    mixed = fluid.contrib.mixed_precision
    loss, inner = _loss(fluid), fluid.optimizer.Momentum(0.1, 0.9)
    lists = mixed.AutoMixedPrecisionLists(custom_black_list={"mul"})
    optimizer = mixed.decorate(inner, lists, **settings)
    rate = inner._global_learning_rate()
    _, pairs = optimizer.minimize(loss)
    session.start()
    fetch, found = [optimizer.get_loss_scaling(), rate, optimizer.get_scaled_loss()], []
    for overflow in overflows:
        feed = _feed(session)
        feed["x"][0, 0] = np.nan if overflow else 0
        found.append(session.run(feed, [*fetch, pairs[-1][1]]))
    columns = dict(zip(["scales", "rates", "scaled", "gradients"], zip(*found)))
    columns["scaled"] = np.compress(np.logical_not(overflows), columns["scaled"], 0)
    return dict(columns, **_state(fluid, session))


@static
def loss_scaling(fluid, session):
    settings = {"incr_every_n_steps": 2, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.3}
    overflows = [0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0]
    return _scaled(fluid, session, overflows, init_loss_scaling=4, **settings)


@static
def fixed_loss_scaling(fluid, session):
    return _scaled(fluid, session, [0] * 4, init_loss_scaling=128.0, use_dynamic_loss_scaling=False)
