"""`AmpScaler`, and the loss scaling that `compile_step` adds by itself."""

import json
import os
import subprocess
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid import dygraph
from gpugraph.fluid import layers as L
from gpugraph.fluid import optimizer as M
from gpugraph.fluid.dygraph import AmpScaler, Embedding, Linear, amp_guard
from gpugraph.fluid.dygraph.amp import AutomaticPrecision
from gpugraph.formats.weights.provenance import VERSION
from tests.product.test_parallel import start
from tests.support import assert_close, normal, variable


def parameter(*values):
    made = Linear(1, len(values), bias_attr=False).weight
    made.set_value(np.float32([values]))
    return made


def descend(scaler, optimizer, loss):
    if scaler is None:
        loss.backward()
        optimizer.minimize(loss)
    else:
        (scaled := scaler.scale(loss)).backward()
        scaler.minimize(optimizer, scaled)
    optimizer.clear_gradients()


class AdamW(M.Adam):
    def apply_optimize(self, loss, startup_program, params_grads):
        super().apply_optimize(loss, startup_program, params_grads)
        for p, _ in params_grads:
            L.assign(p * 0.9, p)


class Hooked(M.Adam):
    def _append_optimize_op(self, block, pair):
        super()._append_optimize_op(block, pair)


def resumed(kind, rate, parameter_list):
    """As from a state that Paddle 2.6 wrote, after a step."""
    optimizer, saved = kind(rate, epsilon=0.1, parameter_list=parameter_list), {VERSION: "2.6"}
    for p in parameter_list:
        saved |= {f"{p.name}_moment{i}_0": np.ones(p.shape, "float32") for i in (1, 2)}
        saved |= {f"{p.name}_beta{i}_pow_acc_0": np.float32([0.7]) for i in (1, 2)}
    optimizer.set_dict(saved)
    return optimizer


CLIP, DECAY = fluid.clip.GradientClipByGlobalNorm(0.5), fluid.regularizer.L2Decay(0.1)
OPTIMIZERS = {
    **{name: getattr(M, name) for name in ("SGD", "Adam", "Adamax", "Adagrad", "DecayedAdagrad")},
    **{name: getattr(M, name) for name in ("Adadelta", "RMSProp", "Ftrl", "Lamb")},
    "AdamW": AdamW,
    "hooks": Hooked,
    "Momentum": partial(M.Momentum, momentum=0.9, grad_clip=CLIP, regularization=DECAY),
    "Lars": partial(M.LarsMomentum, momentum=0.9),
    "lazy Adam": partial(M.Adam, lazy_mode=True),
    "later Adam": partial(resumed, M.Adam),
    "later Lamb": partial(resumed, M.Lamb),
    "rate on the device": lambda rate, **rest: M.Adam(L.ones([1], "float32") * rate, **rest),
}


def trained(make, factors, scaler, replayed=False):
    """The weights and the optimizer's state after a step for each factor on the loss."""
    gg.seed(0)
    table, linear = Embedding([5, 3], is_sparse=True), Linear(3, 2)
    parameters = [*table.parameters(), *linear.parameters()]
    optimizer = make(0.1, parameter_list=parameters)

    def step(ids, factor):
        loss = L.reduce_sum(L.square(linear(table(ids)) + 1) * factor)
        descend(scaler, optimizer, loss)
        return loss

    run = gg.compile_step(step) if replayed else step
    for word, factor in factors:
        run(gg.to_variable(np.array([word])), gg.to_variable(np.float32([1, factor])))
    assert not replayed or "plans=0" not in repr(run)
    saved = [x for key, x in sorted(optimizer.state_dict().items()) if key != VERSION]
    return [x.numpy() for x in (*parameters, *saved)]


GOOD = [(0, 1), (1, 2), (0, -1), (3, 1)]
MIXED = [(2, np.inf), *GOOD[:2], (4, np.nan), (1, -np.inf), *GOOD[2:]]


def assert_as_if_the_bad_steps_never_were(name, replayed=False):
    make = OPTIMIZERS[name]
    found = trained(make, MIXED, AmpScaler(incr_every_n_steps=2), replayed)
    with gg.guard(gg.CPUPlace()):
        expected = trained(make, GOOD, None)
    for actual, exact in zip(found, expected, strict=True):
        assert_close(actual, exact, 2e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_that_overflows_changes_nothing(on_cpu, name):
    assert_as_if_the_bad_steps_never_were(name)


@pytest.mark.parametrize("name", ["Momentum", "Adam", "Adamax", "later Lamb", "AdamW"])
def test_nor_does_it_in_a_replay(on_cpu, name):
    assert_as_if_the_bad_steps_never_were(name, replayed=True)


@pytest.mark.parametrize("replayed", [False, True])
def test_nor_on_a_gpu(cuda, replayed):
    with gg.guard(cuda):
        assert_as_if_the_bad_steps_never_were("Adam", replayed)


def test_plain_steps_go_on_from_scaled_ones(on_cpu):
    class Sometimes(AmpScaler):
        def scale(self, var):
            self._enable = not np.isfinite(var.numpy()).all()
            return super().scale(var)

    pairs = zip(trained(M.Adam, MIXED, Sometimes()), trained(M.Adam, GOOD, None), strict=True)
    for actual, exact in pairs:
        assert_close(actual, exact, 2e-5)


def test_the_host_never_waits(idle_device):
    model, scaler = dygraph.Sequential(*(Linear(8, 8) for _ in range(9))), AmpScaler()
    optimizer, x = M.Adam(parameter_list=model.parameters()), gg.to_variable(normal(4, 8))
    with idle_device.counting() as counts:
        for _ in range(2):
            with amp_guard():
                loss = L.mean(model(x))
            (scaled := scaler.scale(loss)).backward()
            with idle_device.counting() as of_step:
                scaler.minimize(optimizer, scaled)
    assert counts.synchronizations == 0
    # Unscaling, three for the verdict, Adam's powers, the step and the scale.
    assert of_step.launches == 7


SETTINGS = {"init_loss_scaling": 64, "incr_ratio": 3.0, "decr_ratio": 0.25}
SETTINGS |= {"incr_every_n_steps": 2, "decr_every_n_nan_or_inf": 2}
OVERFLOWS = [0, 1, 0, 0, 0, 1, 1, 1, 0, 1, 1, 0, 0]
#: What Paddle 2.6.2 gives: the scale and the two counts after each step.
COURSE = [[64, 1, 0], [64, 0, 1], [64, 1, 0], [192, 0, 0], [192, 1, 0], [192, 0, 1], [48, 0, 0]]
COURSE += [[48, 0, 1], [48, 1, 0], [48, 0, 1], [12, 0, 0], [12, 1, 0], [36, 0, 0]]


def test_the_scale_takes_the_course_that_it_has_in_paddle(place):
    weight, scaler, course = parameter(1), AmpScaler(**SETTINGS), []
    optimizer = M.SGD(1.0, [weight])
    for n, overflows in enumerate(OVERFLOWS):
        descend(scaler, optimizer, weight * (np.inf if overflows else 1.0))
        saved = scaler.state_dict()
        course.append([saved["scale"].item(), saved["incr_count"], saved["decr_count"]])
        if n % 3:  # both a new scaler and a used one resume
            scaler = AmpScaler() if n % 3 == 1 else scaler
            scaler.set_init_loss_scaling(5)
            scaler.load_state_dict(saved)
    assert course == COURSE
    assert weight.numpy().item() == 1 - OVERFLOWS.count(0)


IN_PADDLE = """
import json, sys, types, paddle
from paddle.amp import grad_scaler
# The scaler turns itself off without a GPU, though its kernel exists for the CPU.
place = types.SimpleNamespace(is_gpu_place=lambda: True)
grad_scaler._dygraph_tracer = lambda: types.SimpleNamespace(_expected_place=place)
grad_scaler.amp_global_state().amp_dtype = "float16"
settings, overflows = json.loads(sys.argv[1])
weight, scaler = paddle.create_parameter([1], "float32"), paddle.amp.AmpScaler(**settings)
optimizer, course = paddle.optimizer.SGD(1.0, [weight]), []
for overflow in overflows:
    scaled = scaler.scale(weight * float("inf" if overflow else 1))
    scaled.backward()
    scaler.minimize(optimizer, scaled)
    optimizer.clear_grad()
    saved = scaler.state_dict()
    course.append([saved["scale"].item(), saved["incr_count"], saved["decr_count"]])
print(json.dumps([course, list(saved), [name for name in dir(scaler) if name[0] != "_"]]))
"""


@pytest.mark.slow
@pytest.mark.skipif("PADDLE2_PYTHON" not in os.environ, reason="needs a Python with Paddle 2.6.2")
def test_that_course_and_the_names_are_paddles():
    command = [os.environ["PADDLE2_PYTHON"], "-c", IN_PADDLE, json.dumps([SETTINGS, OVERFLOWS])]
    course, keys, methods = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert (course, keys) == (COURSE, list(AmpScaler().state_dict()))
    assert methods == [name for name in dir(AmpScaler()) if name[0] != "_"]


def test_a_huge_gradient_is_no_overflow(place):
    weight, scaler = parameter(0, 0), AmpScaler(init_loss_scaling=2)
    optimizer = M.SGD(1e-30, [weight])
    (scaled := scaler.scale(weight * 1e30)).backward()
    scaler.minimize(optimizer, scaled)
    assert_close(weight.numpy(), [[-1, -1]])
    assert_close(weight.gradient(), [[1e30, 1e30]])


def test_the_scale_reaches_neither_zero_nor_infinity(on_cpu):
    for first, factor in (2.0**-23, np.nan), (2.0**127, 0.0):
        weight, scaler = parameter(1), AmpScaler(True, first, incr_every_n_steps=1)
        descend(scaler, M.SGD(1.0, [weight]), weight * factor)
        assert scaler.state_dict()["scale"] == first


def test_several_optimizers_share_a_backward_pass(on_cpu):
    first, second, scaler = parameter(1), parameter(1), AmpScaler(incr_every_n_steps=1)
    (scaled := scaler.scale(first + second)).backward()
    scaler.minimize(M.SGD(1.0, [first]), scaled)
    scaler.minimize(M.SGD(1.0), scaled)
    assert (first.numpy().item(), second.numpy().item()) == (-1, 0)


JOB = """
import numpy as np
from paddle import fluid
D = fluid.dygraph
with D.guard():
    rank, layer = D.ParallelEnv().local_rank, D.Linear(1, 1, bias_attr=False)
    layer.weight.set_value(np.ones((1, 1), "float32"))
    model, scaler = D.DataParallel(layer, D.prepare_context()), D.AmpScaler(True, 8)
    optimizer = fluid.optimizer.SGD(1.0, model.parameters())
    for x in np.inf if rank else 1, 1 + rank:
        scaled = scaler.scale(model(D.to_variable(np.float32([[x]]))))
        scaled.backward()
        model.apply_collective_grads()
        scaler.minimize(optimizer, scaled)
    assert (float(layer.weight), scaler.state_dict()["scale"]) == (-2, 4)
"""


def test_ranks_skip_together(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    done = start(tmp_path, "launch", "-n", "2", "--place", "cpu", str(script))
    assert done.returncode == 0, done.stderr


def test_a_disabled_scaler_and_bad_arguments(on_cpu):
    weight, off = parameter(1), AmpScaler(enable=False)
    assert off.scale(weight) is weight
    descend(off, optimizer := M.SGD(1.0, [weight]), weight * 3)
    assert (weight.numpy().item(), off.state_dict(), off.is_enable()) == (-2, {}, False)
    for name, value in ("incr_ratio", 1), ("decr_ratio", 1), ("incr_every_n_steps", 0):
        with pytest.raises(ArgumentError, match=name):
            AmpScaler(**{name: value})
    with pytest.raises(ArgumentError, match="disabled"):
        AmpScaler().load_state_dict({})
    with pytest.raises(ArgumentTypeError, match="takes an optimizer"):
        AmpScaler().minimize(weight, optimizer)
    with pytest.raises(ArgumentError, match="no loss was scaled"):
        AmpScaler().minimize(optimizer, weight)


# Scaling that the step's function knows nothing of

#: As a gradient, float16 rounds it to zero.
TINY = 2.0**-28


def test_gradients_are_saved_from_underflow_and_read_unscaled(emulated_device):
    weight, x = parameter(2, 4), variable([[3]])
    with amp_guard():
        (L.reduce_sum(L.matmul(x, weight)) * TINY).backward()
    assert not weight.gradient().any()
    with AutomaticPrecision("float16").active():
        for accumulate in False, True:
            total = L.reduce_sum(L.matmul(x, weight))
            (total * TINY).backward(accumulate=accumulate)
    assert weight.gradient().tolist() == [[6 * TINY] * 2]
    assert (x.gradient().item(), total.gradient().item()) == (12 * TINY, TINY)


@pytest.mark.parametrize("replayed", [False, True])
def test_an_automatic_scale_backs_off_until_steps_are_taken(emulated_device, replayed):
    weight, x = parameter(1), gg.to_variable(np.float32([[16]]))
    optimizer = M.SGD(1 / 64, [weight])

    def step(x):
        descend(None, optimizer, loss := L.reduce_sum(L.matmul(x, weight)))
        return loss

    run = gg.compile_step(step, dtype="float16") if replayed else step
    mode = nullcontext() if replayed else AutomaticPrecision("float16").active()
    with mode, emulated_device.counting() as counts:
        losses = [run(x) for _ in range(7)]
    # 16 times the scale fits float16 from 2**11 on, which is at the fifth step.
    assert list(map(float, losses)) == [16] * 5 + [12, 8]
    assert counts.graph_launches >= 5 * replayed


def test_a_function_with_its_own_scaler_is_scaled_once(emulated_device):
    weight, scaler = parameter(1), AmpScaler()
    with AutomaticPrecision("float16").active(), amp_guard():
        descend(scaler, M.SGD(0.25, [weight]), L.matmul(L.ones([1, 1], "float32"), weight))
    assert (weight.numpy().item(), scaler.state_dict()["incr_count"]) == (0.75, 1)


def test_gradients_from_grad_are_examined_too(emulated_device):
    weight = parameter(1)
    with AutomaticPrecision("float16").active():
        for size, expected in (1e6, 1), (2, -1):
            loss = L.matmul(L.ones([1, 1], "float32"), weight).astype("float32") * size
            M.SGD(1.0, [weight]).apply_gradients([(weight, *dygraph.grad(loss, weight))])
            assert weight.numpy().item() == expected


def test_a_sparse_table_stays_sparse(emulated_device):
    table = Embedding([3, 2], is_sparse=True)
    optimizer = M.Adam(0.1, parameter_list=table.parameters(), lazy_mode=True)
    with AutomaticPrecision("float16").active():
        descend(None, optimizer, table(gg.to_variable(np.array([0]))))
        before = table.weight.numpy()
        descend(None, optimizer, table(gg.to_variable(np.array([1]))))
    assert (table.weight.numpy() != before).any(1).tolist() == [False, True, False]
