"""A fault in the data is raised late, but before anyone is given the result."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.backends.formula import Formula
from gpugraph.errors import ArgumentError
from gpugraph.fluid import layers
from tests.support import Net

SEVENS = np.full(9, 7, "int32")
ONE_ZERO = np.array([2] * 8 + [0], "int32")


def divide(gpu, divisors, function="divide"):
    return gpu.elementwise(function, 2)(gpu.from_host(SEVENS), gpu.from_host(divisors))


@pytest.mark.parametrize(("function", "by_two"), [("divide", 3), ("remainder", 1)])
def test_integers_are_not_divided_by_zero(gpu, function, by_two):
    with pytest.raises(ArgumentError, match="divide integers by zero"):
        gpu.to_host(divide(gpu, ONE_ZERO, function))
    with pytest.raises(ArgumentError, match="divide integers by zero"):
        gpu.to_host(gpu.fused([gpu.from_host(SEVENS), 0], Formula.single(function, 2)))
    assert (gpu.to_host(divide(gpu, np.full(9, 2, "int32"), function)) == by_two).all()


def test_nor_in_a_compiled_model(cuda):
    with gg.guard(cuda):
        fast = gg.compile(Net(lambda net, x, y: layers.elementwise_mod(x, y) + 1))
    for _ in range(2):
        with pytest.raises(ArgumentError, match="divide integers by zero"):
            fast(SEVENS, ONE_ZERO).numpy()
        assert (fast(SEVENS, SEVENS).numpy() == 1).all()


def test_a_fault_in_the_constants_stops_every_call(cuda):
    with gg.guard(cuda):
        many = np.resize(SEVENS, 100)  # too many for shape inference to read
        parts = {"top": gg.to_variable(many), "bottom": gg.to_variable(many)}
        net = Net(lambda net, x: layers.concat([x, net.top // (net.bottom - 7)]), **parts)
        _, program = gg.trace(net, [gg.to_variable(SEVENS)])
        with pytest.raises(ArgumentError, match="by zero"):
            cuda._backend.synchronize()
        fast = gg.compile(program)
    for _ in range(2):
        with pytest.raises(ArgumentError, match="by zero"):
            fast(SEVENS).numpy()


def test_another_thread_cannot_take_the_error_away(gpu):
    wrong = divide(gpu, ONE_ZERO)
    with ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(gpu.synchronize).exception(), ArgumentError)
        with pytest.raises(ArgumentError, match="by zero"):
            gpu.to_host(wrong)
        pool.submit(gpu.synchronize).result()
    assert (gpu.to_host(divide(gpu, SEVENS)) == 1).all()


def test_an_export_waits_only_for_what_may_complain(emulated):
    divide(emulated, ONE_ZERO)
    with pytest.raises(ArgumentError, match="by zero"), emulated.exporting():
        pass
    divide(emulated, SEVENS, "add")
    with emulated.device.counting() as counts, emulated.exporting():
        assert counts.synchronizations == 0
