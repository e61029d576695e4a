"""Optimizers, regularizers and clips, over their arguments and as programs extend them."""

import warnings

import numpy as np


def _model(fluid, dtype="float32"):
    decay = fluid.regularizer
    slow = fluid.ParamAttr(learning_rate=0.5, regularizer=decay.L1DecayRegularizer(0.02))
    model = fluid.dygraph.Sequential(
        fluid.dygraph.Linear(3, 5, act="tanh", dtype=dtype),
        fluid.dygraph.Linear(5, 2, param_attr=slow, dtype=dtype),
    )
    random = np.random.RandomState(0)
    for parameter in model.parameters()[:3]:  # the last bias starts at zero
        parameter.set_value(random.normal(size=parameter.shape).astype(dtype))
    return model


def _loss(fluid, model, step, dtype="float32"):
    x = np.random.RandomState(step).normal(size=(4, 3)).astype(dtype)
    loss = fluid.layers.reduce_mean(fluid.layers.square(model(fluid.dygraph.to_variable(x)) - 1))
    loss.backward()
    return loss


def _flat(tensors):
    return np.concatenate([tensor.numpy().ravel() for tensor in tensors])


def _trained(fluid, make, step=None, dtype="float32"):
    """The weights after four steps, each taken by `minimize` or by `step`."""
    model = _model(fluid, dtype)
    optimizer = make(model.parameters())
    for number in range(4):
        loss = _loss(fluid, model, number, dtype)
        if step is None:
            optimizer.minimize(loss)
        else:
            step(optimizer, loss)
        optimizer.clear_gradients()
    return _flat(model.parameters())


def _is_matrix(parameter):
    return len(parameter.shape) == 2


def every_rule(paddle):
    fluid, M = paddle.fluid, paddle.fluid.optimizer
    decay = {"regularization": fluid.regularizer.L2DecayRegularizer(regularization_coeff=0.05)}
    clip = {"grad_clip": fluid.clip.GradientClipByGlobalNorm(0.7)}
    both = dict(decay, **clip)
    cases = [
        (M.SGD, [0.1], {}),
        (M.SGDOptimizer, [0.1], both),
        (M.Momentum, [0.1, 0.9], both),
        (M.MomentumOptimizer, [0.1, 0.5], dict(decay, use_nesterov=True)),
        (M.Adam, [], {}),
        (M.AdamOptimizer, [0.1, 0.7, 0.9, 1e-2], dict(both, lazy_mode=True, name="mine")),
        (M.Adamax, [], {}),
        (M.AdamaxOptimizer, [0.1, 0.7, 0.9, 1e-2], both),
        (M.Adagrad, [0.1], {}),
        (M.AdagradOptimizer, [0.1, 1e-2], dict(both, initial_accumulator_value=0.3)),
        (M.DecayedAdagrad, [0.1], {}),
        (M.DecayedAdagradOptimizer, [0.1, 0.5, 1e-2], both),
        (M.Adadelta, [0.1], {}),
        (M.AdadeltaOptimizer, [0.1, 1e-2, 0.5], both),
        (M.RMSProp, [0.1], {}),
        (M.RMSPropOptimizer, [0.1, 0.8, 1e-2, 0.5, True], both),
        (M.Ftrl, [0.1], {}),
        (M.FtrlOptimizer, [0.1, 0.2, 0.2, -0.3], both),
        (M.Lamb, [0.1], {}),
        (
            M.LambOptimizer,
            [0.1, 0.3, 0.7, 0.9, 1e-2],
            dict(both, exclude_from_weight_decay_fn=_is_matrix),
        ),
        (M.LarsMomentum, [0.1, 0.9], {}),
        (M.LarsMomentumOptimizer, [0.1, 0.5, 0.4, 0.2], both),
        (M.LarsMomentumOptimizer, [0.1, 0.5, 0.4, 0.0], {}),
        (M.Dpsgd, [0.1], {}),
        (M.DpsgdOptimizer, [0.1, 0.3, 16.0, 0.0], {}),
    ]
    return {
        f"{i} {kind.__name__}": _trained(
            fluid, lambda p, k=kind, a=args, more=more: k(*a, parameter_list=p, **more)
        )
        for i, (kind, args, more) in enumerate(cases)
    }


def clips(paddle):
    fluid, C = paddle.fluid, paddle.fluid.clip
    cases = [
        C.GradientClipByValue(0.2),
        C.ClipByValue(0.3, min=-0.05, need_clip=_is_matrix),
        C.GradientClipByNorm(0.9),
        C.ClipByNorm(clip_norm=0.1, need_clip=_is_matrix),
        C.GradientClipByGlobalNorm(100),
        C.GradientClipByGlobalNorm(0.5, need_clip=lambda p: False),
        C.ClipByGlobalNorm(0.5, "group", _is_matrix),
    ]
    model = _model(fluid)
    optimizer = fluid.optimizer.SGD(0.1, model.parameters())
    pairs = optimizer.backward(_loss(fluid, model, 0))
    found = {str(i): _flat(g for _, g in clip(pairs)) for i, clip in enumerate(cases)}
    found["texts"] = [str(clip) for clip in cases]
    found["untouched"] = np.concatenate([p.gradient().ravel() for p in model.parameters()])
    found["without a gradient"] = len(cases[0]([(pairs[0][0], None), pairs[1]]))
    return found


def in_the_style_of_paddle_1_6(paddle):
    """Paddle 1.8.5 lacks these forms, so it runs their equivalents."""
    fluid, M, C = paddle.fluid, paddle.fluid.optimizer, paddle.fluid.clip
    decay = fluid.regularizer.L2Decay(0.05)
    if not hasattr(fluid, "dygraph_grad_clip"):
        new = [C.ClipByValue(0.3, -0.1), C.ClipByValue(0.2), C.ClipByNorm(0.4)]
        return {
            str(i): _trained(fluid, lambda p, c=clip: M.Momentum(0.1, 0.9, p, True, decay, c))
            for i, clip in enumerate([*new, C.ClipByGlobalNorm(0.5)])
        }
    G = fluid.dygraph_grad_clip
    old = [G.GradClipByValue(-0.1, 0.3), G.GradClipByValue(None, 0.2), G.GradClipByNorm(0.4)]
    assert isinstance(old[0], G.GradClipBase)
    return {
        str(i): _trained(
            fluid,
            lambda p: M.Momentum(0.1, 0.9, True, decay),
            lambda optimizer, loss, c=clip: optimizer.minimize(loss, grad_clip=c),
        )
        for i, clip in enumerate([*old, G.GradClipByGlobalNorm(0.5)])
    }


def steps_in_parts(paddle):
    fluid = paddle.fluid

    def make(parameters):
        clip, decay = fluid.clip.GradientClipByNorm(0.3), fluid.regularizer.L1Decay(0.1)
        return fluid.optimizer.Momentum(0.1, 0.9, parameters, False, decay, clip)

    def halved(optimizer, loss):
        with fluid.dygraph.no_grad():
            pairs = [(p, g * 0.5) for p, g in optimizer.backward(loss)[1:]]
            optimizer.apply_optimize(loss, None, pairs)

    def applied(optimizer, loss):
        with fluid.dygraph.no_grad():
            optimizer.apply_gradients(optimizer.backward(loss))

    def slowed(optimizer, loss):
        optimizer.minimize(loss)
        rate = optimizer._global_learning_rate()
        rate.set_value(rate.numpy() * 0.5)

    return {step.__name__: _trained(fluid, make, step) for step in (halved, applied, slowed)}


def what_an_optimizer_holds(paddle):
    fluid = paddle.fluid
    model = _model(fluid)
    optimizer = fluid.optimizer.Adam(0.25, parameter_list=model.parameters(), name="mine")
    found = {"no rate yet": optimizer._global_learning_rate() is None}
    _, pairs = optimizer.minimize(_loss(fluid, model, 0))
    found.update(
        stepped=[p.name for p, _ in pairs],
        listed=[p.name for p in optimizer._parameter_list],
        rates=[optimizer._learning_rate, float(optimizer.current_step_lr())],
        rate=optimizer._global_learning_rate(),
        names=sorted(optimizer.get_opti_var_name_list()),
        type=optimizer.type,
    )
    optimizer.set_dict(optimizer.state_dict())
    for slot, table in optimizer._accumulators.items():
        found[slot + " names"] = [table[p.name].name for p in model.parameters()]
        found[slot] = _flat(table[p.name] for p in model.parameters())
    return found


def tensors_as_betas(paddle):
    fluid = paddle.fluid
    beta1, beta2 = (fluid.layers.fill_constant([1], "float32", beta) for beta in (0.5, 0.8))

    def step(optimizer, loss):
        optimizer.minimize(loss)
        beta1.set_value(beta1.numpy() + 0.1)

    def make(parameters):
        return fluid.optimizer.Adam(0.1, beta1, beta2, parameter_list=parameters)

    return {"weights": _trained(fluid, make, step)}


def in_float64(paddle):
    fluid, M = paddle.fluid, paddle.fluid.optimizer
    return {"weights": _trained(fluid, lambda p: M.Adam(0.1, parameter_list=p), dtype="float64")}


def subclasses(paddle):
    fluid, M, L = paddle.fluid, paddle.fluid.optimizer, paddle.fluid.layers

    class AdamW(M.AdamOptimizer):
        def apply_optimize(self, loss, startup_program, params_grads):
            self._step = self._update = self._rate = self._begin = 0  # a subclass's own names
            super().apply_optimize(loss, startup_program, params_grads)
            for p, _ in params_grads:
                L.assign(p * (1.0 - 0.3 * self.current_step_lr()), p)

    class ByDepth(M.Adam):
        def _create_param_lr(self, param_and_grad):
            return super()._create_param_lr(param_and_grad) * len(param_and_grad[0].shape)

    class Signed(M.Optimizer):
        def _create_accumulators(self, block, parameters):
            for p in parameters:
                self._add_accumulator("total", p, fill_value=0.1)

        def _append_optimize_op(self, block, param_and_grad):
            p, g = param_and_grad
            total = self._get_accumulator("total", p)
            L.assign(total + g, total)
            L.assign(p - L.sign(total) * self._create_param_lr(param_and_grad), p)

    class Halved(fluid.clip.GradientClipBase):
        def _dygraph_clip(self, params_grads):
            return [(p, g * 0.5 if self._need_clip_func(p) else g) for p, g in params_grads]

    class Cubic(fluid.regularizer.WeightDecayRegularizer):
        def __call__(self, param, grad, block):
            return param * param * param * 0.1

        def __str__(self):
            return "Cubic"

    clip, decay = fluid.clip.GradientClipByGlobalNorm(1.0), fluid.regularizer.L2Decay(0.1)
    makers = {
        "AdamW": lambda p: AdamW(L.noam_decay(16, 3), parameter_list=p, grad_clip=clip),
        "ByDepth": lambda p: ByDepth(0.1, parameter_list=p, regularization=decay),
        "Signed": lambda p: Signed(0.1, p, decay),
        "clip and decay": lambda p: M.SGD(0.1, p, Cubic(), Halved(_is_matrix)),
    }
    return {name: _trained(fluid, make) for name, make in makers.items()}


def sparse_embeddings(paddle):
    fluid, M = paddle.fluid, paddle.fluid.optimizer
    clip = fluid.clip.GradientClipByGlobalNorm(0.5)

    def trained(make, tied=False):
        first = np.random.RandomState(0).normal(size=(5, 2)).astype("float32")
        start = fluid.initializer.NumpyArrayInitializer(first)
        table = fluid.dygraph.Embedding([5, 2], is_sparse=True, param_attr=start)
        optimizer = make(table.parameters())
        for ids in ([0, 1, 1], [1, 2], [3, 3]):
            rows = [table(fluid.dygraph.to_variable(np.array(part))) for part in (ids, ids[:1])]
            loss = fluid.layers.reduce_sum(fluid.layers.square(fluid.layers.concat(rows)))
            if tied:
                loss = loss + fluid.layers.reduce_mean(table.weight * table.weight)
            loss.backward()
            optimizer.minimize(loss)
            table.clear_gradients()
        return table.weight

    return {
        "sgd": trained(lambda p: M.SGD(0.1, p)),
        "momentum": trained(lambda p: M.Momentum(0.1, 0.9, p)),
        "adagrad": trained(lambda p: M.Adagrad(0.1, parameter_list=p)),
        "adam": trained(lambda p: M.Adam(0.1, parameter_list=p)),
        "lazy": trained(lambda p: M.Adam(0.1, parameter_list=p, lazy_mode=True)),
        "clipped": trained(lambda p: M.Adam(0.1, parameter_list=p, lazy_mode=True, grad_clip=clip)),
        "tied": trained(lambda p: M.Adam(0.1, parameter_list=p, lazy_mode=True), tied=True),
    }


def parameters_listed_twice(paddle):
    fluid, M = paddle.fluid, paddle.fluid.optimizer
    both = {
        "regularization": fluid.regularizer.L2Decay(0.05),
        "grad_clip": fluid.clip.GradientClipByGlobalNorm(0.7),
    }
    return {
        "sgd": _trained(fluid, lambda p: M.SGD(0.1, p + p[:2], **both)),
        "momentum": _trained(fluid, lambda p: M.Momentum(0.1, 0.9, p[2:] + p)),
        "adam": _trained(fluid, lambda p: M.Adam(0.1, parameter_list=p + p[:2] + p[:1], **both)),
    }


def a_new_number_for_the_rate(paddle):
    def step(optimizer, loss):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            optimizer.minimize(loss)
        optimizer._learning_rate = 0.5

    fluid = paddle.fluid
    return {"weights": _trained(fluid, lambda p: fluid.optimizer.SGD(0.1, p), step)}
