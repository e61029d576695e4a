import inspect
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid.dygraph import Linear, base
from tests.support import variable


def here():
    return gg.to_variable(np.zeros(1)).place


def recording():
    return not (variable([1]) * 2).stop_gradient


def test_guards_nest_and_survive_exceptions(cuda):
    assert not base.enabled()
    with gg.guard(gg.CPUPlace()):
        assert Linear(1, 1).weight.name == "linear_0.w_0"
        with gg.guard(cuda):
            assert here() is cuda
            assert Linear(1, 1).weight.name == "linear_0.w_0"
        with pytest.raises(KeyError), gg.guard(cuda), gg.no_grad():
            raise KeyError
        assert here() is gg.CPUPlace()
        assert recording()
        assert Linear(1, 1).weight.name == "linear_1.w_0"
    assert not fluid.in_dygraph_mode()


def test_guard_takes_the_gpu_if_one_works(has_gpu, monkeypatch):
    monkeypatch.delenv("GPUGRAPH_CUDA", raising=False)
    with gg.guard():
        assert isinstance(here(), gg.CUDAPlace if has_gpu else gg.CPUPlace)
    if not has_gpu:
        for place in (lambda: gg.CUDAPlace(0), gg.CUDAPinnedPlace):
            with pytest.raises(errors.DeviceError, match=r"CuPy|driver"):
                place()


def test_a_device_that_does_not_exist(cuda):
    with pytest.raises(errors.DeviceError, match="99"):
        gg.CUDAPlace(99)
    with pytest.raises(errors.ArgumentTypeError, match="guard takes a place"), gg.guard("cuda"):
        pass


def test_lists_of_places(cuda, monkeypatch):
    every = [gg.CUDAPlace(n) for n in range(gg.fluid.core.get_cuda_device_count())]
    assert gg.fluid.cuda_places() == every
    assert gg.fluid.cuda_places(0) == [cuda]
    monkeypatch.setenv("FLAGS_selected_gpus", "0,0")
    assert gg.fluid.cuda_places() == [cuda, cuda]
    assert gg.fluid.cuda_pinned_places() == [gg.CUDAPinnedPlace()] * 2


def test_pinned_tensors_compute_on_the_host(cuda):
    with gg.guard(gg.CUDAPinnedPlace()):
        y = gg.to_variable(np.arange(3.0)) * 2
    assert y.place is gg.CUDAPinnedPlace()
    assert y.numpy().tolist() == [0, 2, 4]


def test_modes_belong_to_their_thread(on_cpu):
    def other():
        before = fluid.in_dygraph_mode()
        with gg.guard(gg.CPUPlace()):
            return before, recording()

    with gg.no_grad(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(other).result() == (False, True)
        assert not recording()


def test_enable_and_disable():
    fluid.enable_dygraph(gg.CPUPlace())
    try:
        fluid.enable_dygraph()
        assert here() is gg.CPUPlace()
    finally:
        fluid.disable_dygraph()
    assert not fluid.in_dygraph_mode()
    fluid.disable_dygraph()


@pytest.mark.parametrize("decorator", [gg.no_grad, gg.no_grad()])
def test_no_grad_decorates_functions(on_cpu, decorator):
    @decorator
    def function(depth, fail=False):
        """Kept."""
        if fail:
            raise KeyError
        return recording() or (depth > 0 and function(depth - 1))

    assert not function(2)
    with pytest.raises(KeyError):
        function(0, fail=True)
    assert recording()
    assert (function.__doc__, str(inspect.signature(function))) == ("Kept.", "(depth, fail=False)")


def test_no_grad_holds_in_a_generator_but_not_between_its_items(on_cpu):
    seen = []

    @gg.no_grad
    def generate():
        try:
            seen.append((yield recording()))
            yield recording()
        except KeyError:
            yield "caught"
        finally:
            seen.append(recording())

    generator = generate()
    assert next(generator) is False
    assert recording()
    assert generator.send("sent") is False
    assert generator.throw(KeyError) == "caught"
    generator.close()
    assert seen == ["sent", False]
    assert recording()


def test_a_guard_keeps_no_grad_but_leaks_none(on_cpu):
    with gg.no_grad(), gg.guard(gg.CPUPlace()):
        assert not recording()
    with gg.guard(gg.CPUPlace()):
        gg.no_grad().__enter__()
    assert recording()


def test_switch_to_static_graph(on_cpu):
    assert base.switch_to_static_graph(fluid.in_dygraph_mode)() is False
    with pytest.raises(ZeroDivisionError):
        base.switch_to_static_graph(lambda: 1 / 0)()
    assert fluid.in_dygraph_mode()


def test_the_live_tensor_report(on_cpu, monkeypatch, caplog):
    caplog.set_level(logging.WARNING)
    monkeypatch.delenv("FLAGS_dygraph_debug", raising=False)
    layer = Linear(2, 2)
    assert base._print_debug_msg(layer.parameters(), is_test=True) is None
    assert "FLAGS_dygraph_debug=1" in caplog.text

    monkeypatch.setenv("FLAGS_dygraph_debug", "1")
    names, parameters, alive = base._print_debug_msg(layer.parameters(), is_test=True)
    assert (names, parameters) == (3, 2)
    base._print_debug_msg([])
    leak = [variable(np.zeros((7, 9))) for _ in range(4)]
    assert base._print_debug_msg([], is_test=True)[2] == alive + len(leak)
    base._print_debug_msg([])
    assert "float32[7, 9] on CPUPlace: 4 (+4)" in caplog.text
