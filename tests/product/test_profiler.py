"""What the profiler counts, against arithmetic done by hand, and what it leaves behind."""

import csv
import json
import os
import threading
from itertools import pairwise

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.cli import main
from gpugraph.debug import listeners
from gpugraph.errors import ArgumentError
from gpugraph.fluid import layers, profiler
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear, Sequential
from tests.support import as_trained, assert_close, normal, variable

#: Of `unit` on `IMAGES`: 2 x 6 x 3 x 3 results, each of 2 x 3 x 3 products and sums.
CONVOLUTION = 2 * (2 * 6 * 3 * 3) * (2 * 3 * 3)
IMAGES = normal(2, 4, 5, 5)


def unit():
    return Sequential(Conv2D(4, 6, 3, groups=2, bias_attr=False), BatchNorm(6, "relu"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def events_in(path):
    return json.loads(path.read_text())["traceEvents"]


def flops_in(path, name):
    return [event["args"]["flops"] for event in events_in(path) if event["name"] == name]


def test_a_training_step(place, path, capsys):
    model, x = Conv2D(4, 6, 3, groups=2, bias_attr=False), variable(IMAGES)
    optimizer = fluid.optimizer.SGD(0.1, parameter_list=model.parameters())
    with profiler.profiler("All", "total", path):
        for _ in range(2):
            loss = layers.reduce_sum(model(x))
            loss.backward()
            optimizer.minimize(loss)
    step = ["conv2d", "reduce_sum", "reduce_sum_grad", "conv2d_grad", "SGDOptimizer"]
    events = events_in(path)
    assert [event["name"] for event in events] == step * 2
    assert flops_in(path, "conv2d") == [CONVOLUTION] * 2
    assert flops_in(path, "conv2d_grad") == [2 * CONVOLUTION] * 2
    assert min(flops_in(path, "SGDOptimizer")) >= 2 * 6 * 2 * 3 * 3
    assert {event["args"]["place"] for event in events} == {repr(place)}
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(events))
    _, *rows, whole = (line.split() for line in capsys.readouterr().out.splitlines())
    assert {row[0]: row[1] for row in rows} == dict.fromkeys(step, "2")
    totals = [float(row[2]) for row in rows]
    assert totals == sorted(totals, reverse=True)
    assert float(whole[2]) == pytest.approx(sum(event["dur"] for event in events) / 1e3, abs=0.01)


def test_a_compiled_model(place, path):
    model, x = as_trained(unit()), gg.to_variable(IMAGES)
    expected, fast = model(x).numpy(), gg.compile(gg.trace(model, [x])[1])
    with profiler.profiler("All", profile_path=path):
        results = [fast(x), fast(x)]
    for result in (*results, fast(x)):
        assert_close(result.numpy(), expected)
    name = "conv2d 3x3/1 groups=2 relu [2,4,5,5] -> [2,6,3,3]"
    assert flops_in(path, name) == [CONVOLUTION] * 2
    assert {event["cat"] for event in events_in(path)} == {"kernel"}


def test_products_and_elementwise_functions(on_cpu, path):
    a, b = variable(normal(7, 3, 4)), variable(normal(7, 4, 5))
    with profiler.profiler("CPU", profile_path=path):
        layers.tanh(a + a)
        profiler.reset_profiler()
        layers.tanh(layers.matmul(a, b))
    assert [event["args"]["flops"] for event in events_in(path)] == [2 * 7 * 3 * 4 * 5, 7 * 3 * 5]


def test_fast_kernels_are_counted(on_cpu, path):
    x, norms = variable(IMAGES), Sequential(BatchNorm(4), fluid.LayerNorm(5))
    with profiler.profiler("CPU", profile_path=path):
        layers.softmax(layers.gelu(norms(x))).backward()
    events = events_in(path)
    assert {"batch_norm_grad", "layer_norm_grad", "gelu_grad"} < {e["name"] for e in events}
    assert [e["name"] for e in events if e["args"]["flops"] < IMAGES.size] == []


def test_it_times_the_kernels_that_run_without_it(idle_device, path):
    model = Sequential(Conv2D(4, 6, 3, act="relu"), BatchNorm(6, "relu"), Linear(3, 2, act="tanh"))
    label = gg.to_variable(np.zeros((2, 6, 3, 1), "int64"))

    def kernels():
        with idle_device.counting() as counts:
            y = model(variable(IMAGES))
            y = layers.log_softmax(layers.elementwise_add(y, y, act="relu"))
            layers.softmax_with_cross_entropy(y, label).backward()
        return counts.kernels

    kernels()
    with profiler.profiler("All", profile_path=path):
        watched = kernels()
    assert watched == kernels()
    forward = [
        "conv2d+elementwise_add+relu",
        "batch_norm+relu",
        "matmul+elementwise_add+tanh",
        "elementwise_add+relu",
        "softmax+log",
        "softmax_with_cross_entropy",
    ]
    backward = [f"{name}_grad" for name in reversed(forward)]
    assert [event["name"] for event in events_in(path)] == forward + backward


def test_gradients_are_the_same_and_all_are_timed(on_cpu, path):
    x = variable([1, 2, 3])
    square = x * x
    with profiler.profiler("CPU", profile_path=path):
        (first,) = fluid.dygraph.grad(square * x, x, create_graph=True)
        first.backward()
    assert_close(x.gradient(), [6, 12, 18])
    assert {"elementwise_mul_grad", "other_grad"} < {event["name"] for event in events_in(path)}


def test_threads_are_told_apart(on_cpu, path):
    def work():
        with gg.guard(gg.CPUPlace()):
            layers.exp(variable([1, 2])).backward()

    with profiler.profiler("CPU", profile_path=path):
        thread = threading.Thread(target=work)
        thread.start()
        work()
        thread.join()
    threads = {thread.native_id, threading.get_native_id()}
    assert {event["tid"] for event in events_in(path)} == threads
    assert sorted(event["name"] for event in events_in(path)) == ["exp"] * 2 + ["exp_grad"] * 2


def test_nothing_stays_on_after_an_error(on_cpu, path):
    place, x = gg.CPUPlace(), variable(normal(2, 3))
    before = set(vars(place._backend)), id(place._kernels), list(listeners)
    with pytest.raises(gg.errors.ShapeError), profiler.profiler("CPU", profile_path=path):
        layers.matmul(x, x)
    assert (set(vars(place._backend)), id(place._kernels), listeners) == before
    assert flops_in(path, "matmul") == [0]


def test_a_wrong_key_is_refused_before_the_work(path):
    with pytest.raises(ArgumentError, match="sorted_key is 'time'"):
        profiler.profiler("CPU", "time", path).__enter__()
    assert not listeners


def test_a_trace_never_replaces_a_pipe_or_device(path):
    os.mkfifo(path)
    profiler.start_profiler("CPU")
    with pytest.raises(OSError, match="device, pipe or socket"):
        profiler.stop_profiler(None, path)
    assert path.is_fifo()
    assert not listeners


def test_the_table_alone(on_cpu, capsys):
    with profiler.profiler("CPU", profile_path=os.devnull):
        layers.exp(variable([1, 2]))
    assert "exp" in capsys.readouterr().out


def test_cuda_profiler_keeps_what_follows_a_reset(on_cpu, path):
    x = variable([1, 2])
    with profiler.profiler("CPU", profile_path=os.devnull):
        layers.exp(x)
        with profiler.cuda_profiler(path):
            profiler.reset_profiler()
            layers.log(x)
    assert [row["method"] for row in csv.DictReader(path.read_text().splitlines())] == ["log"]


def test_cuda_profiler(on_cpu, tmp_path):
    model, x = Linear(3, 2, bias_attr=False), variable(normal(4, 3))
    pairs, rows = tmp_path / "kvp", tmp_path / "csv"
    with profiler.cuda_profiler(rows):
        layers.exp(x)
        with profiler.cuda_profiler(pairs, "kvp"):
            model(x)
    found = [(row["method"], row["flops"]) for row in csv.DictReader(rows.read_text().splitlines())]
    assert found == [("exp", "12"), ("matmul", "48")]
    assert pairs.read_text().startswith("method=[ matmul ] place=[ CPUPlace ]")
    assert not listeners


def test_the_command(on_cpu, tmp_path, path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gg.trace(as_trained(unit()), [gg.to_variable(IMAGES)], feed_names=["x"])[1].save("model")
    np.savez("in.npz", x=IMAGES)
    command = ["infer", "model", "--inputs", "in.npz", "--outputs", "out.npz", "--place", "cpu"]
    assert main([*command, "--profile", "--trace", str(path)]) == 0
    operators, kernels = capsys.readouterr().out.split("Compiled kernels")
    assert "batch_norm" in operators
    assert "conv2d 3x3/1" in kernels
    assert flops_in(path, "conv2d") == [CONVOLUTION]
    assert main([*command, "--trace", str(path)]) == 0
    os.remove("out.npz")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for taken in ("out.npz", "in.npz", "model", "model/__model__"):
        assert main([*command, "--trace", taken]) == 1
        assert "is no trace" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before
