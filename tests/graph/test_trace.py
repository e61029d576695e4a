import inspect
import math
import pickle

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear, Sequential
from gpugraph.fluid.dygraph.base import program_desc_tracing_guard
from tests.support import Net, as_trained, assert_close, normal, op_types, variable

pytestmark = pytest.mark.filterwarnings("error::gpugraph.errors.TraceWarning")


def tensor(*shape, seed=0):
    return gg.to_variable(normal(*shape, seed=seed))


def test_a_program_describes_itself_as_paddles_does(on_cpu):
    out, program = gg.trace(Linear(3, 2, act="relu"), tensor(4, 3), ["x"], ["y"])
    assert isinstance(program, fluid.Program)
    assert (out.shape, program.feed_names, program.fetch_names) == ([4, 2], ["x"], ["y"])
    assert op_types(program) == ["matmul", "elementwise_add", "relu"]
    product = program.blocks[0].ops[0]
    assert (product.input("X"), product.input("Y")) == (["x"], ["linear_0.w_0"])
    assert product.attr("transpose_X") is False
    described = {var.name: (var.shape, var.persistable) for var in program.list_vars()}
    assert described["y"] == ((-1, 2), False)
    assert described["linear_0.w_0"] == ((3, 2), True)


def test_it_runs_on_any_place_and_batch_and_owns_its_weights(cuda):
    x = normal(5, 2, 6, 6)
    for home, away in ((cuda, gg.CPUPlace()), (gg.CPUPlace(), cuda)):
        with gg.guard(home):
            model = as_trained(Sequential(Conv2D(2, 3, 3), BatchNorm(3, "relu")))
            _, program = gg.trace(model, [tensor(2, 2, 6, 6)])
            expected = model(gg.to_variable(x)).numpy()
            as_trained(model, seed=1)
        with gg.guard(away):
            assert program(x).place is away
            assert_close(program(x), expected)
        assert program(x).place is gg.CPUPlace()
        assert_close(pickle.loads(pickle.dumps(program))(x), expected)


def test_nested_inputs_and_several_outputs(place):
    def forward(net, pair, named, factor):
        return [pair[0] - pair[1][0], (named["k"] * factor,)]

    inputs = [(tensor(2, 3), [tensor(2, 3, seed=1)]), {"k": tensor(2, 1)}, 3.0]
    outputs, program = gg.trace(Net(forward), inputs, ["a", "b", "c"], ["first", "second"])
    assert isinstance(outputs[1], tuple)
    a, b, c = normal(4, 3), normal(4, 3, seed=2), normal(4, 1)
    for given in ((a, b, c), ((a, [b]), {"k": c})):
        first, second = program(*given)
        assert_close(first, a - b)
        assert_close(second, 3 * c)


def test_repeated_inputs_and_outputs_stay_apart(on_cpu):
    def forward(net, a, b):
        total = a + 2 * b
        return a, total, total, net.dense.bias

    x, net = tensor(2), Net(forward, dense=Linear(1, 2))
    _, program = gg.trace(net, [x, x])
    assert len({*program.feed_names, *program.fetch_names}) == 6
    a, b = normal(2, seed=1), normal(2, seed=2)
    for run in (program, gg.compile(program)):
        for found, expected in zip(run(a, b), (a, a + 2 * b, a + 2 * b, 0 * a), strict=True):
            assert_close(found, expected)


def test_running_never_changes_a_program(on_cpu):
    first, second = BatchNorm(2), BatchNorm(2, use_global_stats=True)
    second._mean, second._variance = first._mean, first._variance
    x = tensor(5, 2)
    out, program = gg.trace(Sequential(first, second), [x])
    for run in (program, program, gg.compile(program)):
        assert_close(run(x), out)


SIZE_PROOF = {
    "own batch": lambda net, x: layers.reshape(x, [x.shape[0], -1]),
    "unpacked": lambda net, x: layers.reshape(x * 2, [*x.shape[:2], math.prod(x.shape[2:])]),
    "another tensor's batch": lambda net, x: layers.reshape(x[:, 0], [x.shape[0], 2, -1]),
    "merged": lambda net, x: layers.reshape(x, [x.shape[0] * x.shape[1], 4, x.shape[3]]),
    "batch in the middle": lambda net, x: layers.reshape(x, [3, x.shape[0], 16]),
    "unmerged": lambda net, x: layers.reshape(layers.reshape(x, [-1, 16]), [x.shape[0], 3, -1]),
    "float32 table": lambda net, x: x + gg.to_variable(np.arange(4, dtype="float32") / x.shape[3]),
    "long sum": lambda net, x: x / sum(+x.shape[1] for _ in range(1500)),
    "checked": lambda net, x: x * (2 if x.shape[0] == (x + 1).shape[0] else 3),
    "channel count": lambda net, x: x / x.shape[1] + x.shape[2] ** -0.5,
    "detached": lambda net, x: x.detach() * x,
    "assigned": lambda net, x: layers.assign(x * 2, layers.zeros([1], "float32")) + 1,
}


@pytest.mark.parametrize("forward", SIZE_PROOF.values(), ids=SIZE_PROOF)
@pytest.mark.parametrize("batch", [1, 3])
def test_sizes_read_from_shapes_follow_the_batch(on_cpu, forward, batch):
    _, program = gg.trace(Net(forward), [tensor(batch, 3, 4, 4)])
    x = tensor(5, 3, 4, 4, seed=1)
    assert_close(program(x), forward(None, x))


BAKED = {
    "divided": lambda net, x: x / x.shape[0],
    "float": lambda net, x: x * (1.0 / x.shape[0]),
    "numpy": lambda net, x: x * float(np.sqrt(x.shape[0])),
    "squeezed": lambda net, x: layers.reduce_sum(layers.squeeze(x[: x.shape[0] - 1], []), 0),
    "array": lambda net, x: x + gg.to_variable(np.ones(x.shape, "float32")),
    "loop": lambda net, x: layers.stack([x[i] for i in range(x.shape[0])]),
    "iterated": lambda net, x: layers.stack(list(x)),
    "branch": lambda net, x: x * (2 if x.shape[0] > 2 else 3),
}


def assert_points_at(caught, function):
    assert (caught[0].filename, caught[0].lineno) == (__file__, inspect.getsourcelines(function)[1])


@pytest.mark.parametrize("forward", BAKED.values(), ids=BAKED)
def test_a_baked_batch_size_warns_and_then_refuses_others(on_cpu, forward):
    x = tensor(2, 3)
    with pytest.warns(errors.TraceWarning, match="batch size is baked") as caught:
        out, program = gg.trace(Net(forward), [x])
    assert_points_at(caught, forward)
    assert_close(program(x), out)
    for run in (program, gg.compile(program)):
        with pytest.raises(errors.ShapeError, match=r"test_trace\.py.*trace again"):
            run(normal(4, 3))


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: layers.reshape(x, [2, -1]),
        lambda net, x: x + layers.ones([2, 3], "float32"),
    ],
)
def test_a_literal_batch_size_warns(on_cpu, forward):
    with pytest.warns(errors.TraceWarning, match="batch size is baked") as caught:
        gg.trace(Net(forward), [tensor(2, 3)])
    assert_points_at(caught, forward)


def test_a_baked_image_size_is_checked_too(on_cpu):
    net = Net(lambda net, x: x * float(x.shape[2]))
    _, program = gg.trace(net, [tensor(1, 2, 4, 4)])
    assert_close(program(normal(3, 2, 4, 5)), normal(3, 2, 4, 5) * 4)
    with pytest.raises(errors.ShapeError, match=r"4, computed .* give 6"):
        program(normal(1, 2, 6, 6))


def test_other_inputs_may_have_the_batch_elsewhere_or_not_at_all(on_cpu):
    recurrent = Net(lambda net, x, state: layers.reshape(x + state[0], [x.shape[0], 1, 3]))
    _, program = gg.trace(recurrent, [tensor(4, 3), tensor(2, 4, 3)])
    assert program(normal(5, 3), normal(2, 5, 3)).shape == [5, 1, 3]
    dense = Net(lambda net, x, w: layers.reshape(layers.matmul(x, w), [x.shape[0], 1, 3]))
    _, program = gg.trace(dense, [tensor(3, 3), tensor(3, 3)])
    assert program(normal(5, 3), normal(3, 3)).shape == [5, 1, 3]


def untraced(x):
    with program_desc_tracing_guard(False):
        return x * 2


def test_the_tracing_guard_turns_results_into_constants(on_cpu):
    net = Net(lambda net, x: x + untraced(net.dense.bias), dense=as_trained(Linear(1, 3)))
    out, program = gg.trace(net, [tensor(2, 3)])
    assert op_types(program) == ["elementwise_add"]
    assert_close(program(normal(2, 3)), out)
    with pytest.warns(errors.TraceWarning, match="reads a traced value"):
        gg.trace(Net(lambda net, x: untraced(x)), [tensor(1, 3)])


def test_overwriting_a_weight_warns(on_cpu):
    def forward(net, x):
        net.dense.bias.set_value(net.dense.bias + 1)
        return net.dense(x)

    with pytest.warns(errors.TraceWarning, match="a weight is overwritten"):
        gg.trace(Net(forward, dense=Linear(3, 3)), [tensor(2, 3)])


def test_state_in_an_attribute_warns_and_sizes_there_become_integers(on_cpu):
    def forward(net, x):
        net.total, net.size = net.total + x, x.shape[1:]
        return net.total

    net = Net(forward, total=tensor(1, 3))
    with pytest.warns(errors.TraceWarning, match="reads and replaces Net.total"):
        gg.trace(net, [tensor(2, 3)])
    assert type(net.size[0]) is int


def test_sizes_that_were_equal_by_chance_stay_apart(on_cpu):
    def forward(net, x):
        return layers.softmax(layers.reshape(layers.reshape(x, [-1, 1]), [x.shape[0], -1]))

    _, program = gg.trace(Net(forward), [tensor(2, 1)])
    for x in (tensor(5, 1), tensor(2, 2)):
        assert_close(program(x), forward(None, x))


def test_reshapes_by_lengths_are_written_with_0_and_minus_1(on_cpu):
    def forward(net, x):
        n, _, h, w = x.shape
        return layers.reshape(net.conv(x), [n, 5, h * w])

    _, program = gg.trace(Net(forward, conv=Conv2D(3, 5, 3, padding=1)), [tensor(2, 3, 4, 6)])
    assert (program.ops[-1].attr("shape"), program._assumptions) == ([0, 5, -1], [])


@pytest.mark.parametrize("prepare", [lambda program: program, gg.compile])
def test_a_program_inside_a_trace_passes_on_what_it_assumes(on_cpu, prepare):
    inner = prepare(gg.trace(Net(lambda net, x: x / x.shape[1]), [tensor(1, 2)])[1])
    _, outer = gg.trace(Net(lambda net, x: inner(x) + 1), [tensor(1, 2)])
    assert_close(outer(normal(3, 2)), normal(3, 2) / 2 + 1)
    with pytest.raises(errors.ShapeError, match="trace again"):
        outer(normal(1, 6))


def test_inputs_in_dicts_go_by_key(on_cpu):
    net = Net(lambda net, named: named["a"] - named["b"])
    _, program = gg.trace(net, [{"a": tensor(2), "b": tensor(2)}], ["first", "second"])
    a, b = normal(2), normal(2, seed=1)
    for run in (program, gg.compile(program)):
        assert_close(run({"b": b, "a": a}), a - b)
        assert_close(run({"second": b, "first": a}), a - b)
        with pytest.raises(errors.ArgumentError, match="key of input 'second'"):
            run({"a": a, "c": b})


def test_a_buffer_that_is_refilled_during_the_trace(on_cpu):
    def forward(net, x):
        buffer = np.zeros(1, np.float32)
        shared = gg.to_variable(buffer)
        for step in range(3):
            buffer[:] = step
            x = x + shared
        return x

    assert_close(gg.trace(Net(forward), [tensor(2)])[1](normal(2)), normal(2) + 3)


def test_bad_arguments(on_cpu):
    layer, x = Linear(3, 2), tensor(4, 3)
    _, program = gg.trace(layer, [x], ["x"])
    for call, message in (
        (lambda: gg.trace(layer, [x], ["a", "b"]), "feed_names has 2 names, expected 1"),
        (lambda: gg.trace(layer, [x], ["a"], ["a"]), "names must differ"),
        (lambda: gg.trace(lambda x: x, [x]), "must be a Layer"),
        (lambda: gg.trace(Net(lambda net, x: 1.5), [x]), "returned float"),
        (lambda: gg.trace(Net(lambda net, x: (x * 2).backward()), [variable([1])]), "be traced"),
        (lambda: program(x, x), "takes 1 inputs"),
        (lambda: program(np.zeros((4, 3))), "input 'x' is float64, expected float32; NumPy makes"),
        (lambda: program(normal(3)), "input 'x' has shape"),
    ):
        with pytest.raises(errors.Error, match=message):
            call()
    assert type(x.shape[0]) is int
    assert op_types(gg.trace(layer, [x])[1]) == op_types(program)
