"""What an eager operator on CUDAPlace costs the host, on a device that launches nothing."""

import pytest

import gpugraph as gg
from bench.timing import seconds
from gpugraph.backends import cuda
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.device import IdleDevice
from gpugraph.fluid import layers
from tests.support import normal, variable

CALLS = 1000
BUDGET_SECONDS = 5e-6
OPERATORS = {
    "add": lambda x, y: x + y,
    "scale": lambda x, y: x * 2.0,
    "relu": lambda x, y: layers.relu(x),
    "elementwise_mul": layers.elementwise_mul,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_host_cost(benchmark, record, monkeypatch, name):
    """Recording gradients, and counting the stand-in's own allocation and bookkeeping."""
    device, operator = IdleDevice(), OPERATORS[name]
    backend = CudaBackend(device)
    monkeypatch.setattr(cuda, "open_backend", lambda device_id: backend)
    with gg.guard(gg.CUDAPlace(0)):
        x, y = variable(normal(32, 64)), variable(normal(32, 64))

        def run():
            for _ in range(CALLS):
                operator(x, y)

        seconds(run)
        before = device.counts.launches
        benchmark.pedantic(run, rounds=50)
    assert device.counts.launches - before == 50 * CALLS
    record(benchmark.stats.stats.median / CALLS, {"the budget": BUDGET_SECONDS}, 1)
