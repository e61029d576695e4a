import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Dropout, Linear, Sequential
from tests.support import Net, as_trained, assert_close, normal


def small():
    return as_trained(Sequential(Conv2D(2, 4, 3), BatchNorm(4, "relu"), Linear(3, 2)))


def arena(fast):
    (executable,) = fast._executables.values()
    return executable.arena


def kernels(forward, x, **parts):
    """The kernels that a compiled layer calls, once its result is seen to be right."""
    net = as_trained(Net(forward, **parts))
    fast = gg.compile(net)
    assert_close(fast(x), net(gg.to_variable(x)))
    return [call.kernel for call in arena(fast).calls]


def test_bias_residual_and_activation_join_the_product(place):
    def block(net, x):
        return layers.relu6(net.norm(net.conv(x)) + net.side(x))

    parts = {"conv": Conv2D(2, 4, 3, 1, 1), "norm": BatchNorm(4), "side": Conv2D(2, 4, 1)}
    assert kernels(block, normal(2, 2, 5, 5), **parts) == ["conv2d", "conv2d"]
    sequence = kernels(lambda net, x: layers.tanh(x + net.f(x)), normal(2, 3, 4), f=Linear(4, 4))
    assert sequence == ["matmul"]


def test_a_value_with_two_readers_keeps_its_own_kernel(place):
    def forward(net, x):
        y = net.conv(x)
        return layers.relu(y) * y

    assert kernels(forward, normal(2, 2, 3, 3), conv=Conv2D(2, 4, 1)) == ["conv2d", "fused"]


def test_an_elementwise_chain_is_one_kernel(place):
    def forward(net, x):
        return layers.gelu(net.norm(x)) * layers.sigmoid(x) - 1

    assert kernels(forward, normal(2, 3, 4, 4), norm=BatchNorm(3)) == ["fused"]


def test_the_arena_does_not_grow_with_depth(on_cpu):
    sizes = []
    for depth in (3, 30):
        fast = gg.compile(Sequential(*(Conv2D(8, 8, 1) for _ in range(depth))))
        fast(normal(1, 8, 16, 16))
        sizes.append(arena(fast).size)
    assert sizes[0] == sizes[1]


STEPS = [
    lambda net, a, b: a + b,
    lambda net, a, b: a * layers.sigmoid(b) - 0.5,
    lambda net, a, b: layers.relu(a),
    lambda net, a, b: layers.leaky_relu(net.conv(a) + b, 0.1),
    lambda net, a, b: net.conv(a),
    lambda net, a, b: net.norm(a),
    lambda net, a, b: net.dense(a),
    lambda net, a, b: a + net.dense.bias,
    lambda net, a, b: layers.elementwise_add(a, net.dense.bias, axis=1),
    lambda net, a, b: layers.transpose(a, [0, 3, 1, 2]),
    lambda net, a, b: layers.reshape(layers.reshape(a, [0, 2, -1])[:, ::-1], [0, 4, 4, 4]),
    lambda net, a, b: layers.concat([a[:, :1], b[:, 1:]], 1),
    lambda net, a, b: layers.pool2d(a, 3, pool_padding=1),
    lambda net, a, b: a - layers.reduce_mean(b, [2, 3], keep_dim=True),
    lambda net, a, b: layers.matmul(a, layers.softmax(b)),
    lambda net, a, b: layers.expand(a[:, :, :1], [1, 1, 4, 1]),
]


def check_random_graph(seed):
    random = np.random.default_rng(seed)
    # Mostly the latest value, so that there are chains to fuse; sometimes an old one.
    plan = [
        (random.integers(len(STEPS)), -random.geometric(0.7), -random.geometric(0.3))
        for _ in range(20)
    ]

    def forward(net, x):
        values = [x]
        for step, a, b in plan:
            values.append(STEPS[step](net, values[a % len(values)], values[b % len(values)]))
        return values[-1], values[-2], values[seed % 20]

    net = as_trained(
        Net(forward, conv=Conv2D(4, 4, 3, 1, 1), norm=BatchNorm(4), dense=Linear(4, 4))
    )
    fast = gg.compile(net)
    for x in (normal(2, 4, 4, 4), normal(2, 4, 4, 4, seed=1)):
        for found, expected in zip(fast(x), net(gg.to_variable(x)), strict=True):
            assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_match_eager_on_the_cpu(on_cpu, seed):
    check_random_graph(seed)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_match_eager_on_cuda(cuda, seed):
    with gg.guard(cuda):
        gg.seed(seed)
        check_random_graph(seed)


def test_results_survive_later_calls_and_need_no_guard(cuda):
    for place in (gg.CPUPlace(), cuda):
        inputs = [normal(batch, 2, 5, 5, seed=i) for i, batch in enumerate([2, 2, 3, *range(12)])]
        with gg.guard(place):
            model = small()
            expected = [model(gg.to_variable(x)).numpy() for x in inputs]
            fast = gg.compile(model)
        for found, wanted in zip([fast(x) for x in inputs], expected, strict=True):
            assert (found.place, found.stop_gradient) == (place, True)
            assert_close(found, wanted)


def take_a_step(model, x):
    loss = layers.mean(model(x))
    loss.backward()
    fluid.optimizer.SGD(0.5, model.parameters()).minimize(loss)


def update_statistics(model, x):
    model.train()
    model(x)
    model.eval()


CHANGES = {
    "set_dict": lambda model, x: model.set_dict(small().state_dict()),
    "set_value": lambda model, x: model[1]._mean.set_value(normal(4)),
    "optimizer": take_a_step,
    "statistics": update_statistics,
    "new sublayer": lambda model, x: model.add_sublayer("2", Linear(3, 2)),
    "new parameter": lambda model, x: setattr(model[2], "weight", Linear(3, 2).weight),
    "attribute": lambda model, x: setattr(model[1], "_epsilon", 1.0),
    "hook": lambda model, x: model[0].register_forward_post_hook(lambda layer, x, out: out * 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_compiled_layer_is_never_stale(place, change):
    model, x = small(), gg.to_variable(normal(2, 2, 5, 5))
    fast = gg.compile(model)
    before = fast(x).numpy()
    change(model, x)
    assert_close(fast(x), model(x))
    assert not np.allclose(fast(x).numpy(), before)


def test_it_notices_writes_to_shared_memory(on_cpu):
    table, x = normal(3), normal(2, 3)
    fast = gg.compile(Net(lambda net, x: x * net.table, table=gg.to_variable(table)))
    for _ in range(2):
        assert_close(fast(x), x * table)
        table += 1


def test_it_traces_again_only_when_it_must(on_cpu, traces):
    net = Net(lambda net, x: net.dense(x), dense=Linear(3, 2), unread=[])
    fast = gg.compile(net)
    for batch in (1, 2, 1):
        fast(normal(batch, 3))
        Linear(1, 1).bias.set_value(normal(1))
        net.unread.append(batch)
        net.step = batch
        net.eval()
    assert len(traces) == 1
    averaged = gg.compile(Net(lambda net, x: x / x.shape[0]))
    for batch in (2, 3, 2):
        assert_close(averaged(normal(batch, 3)), normal(batch, 3) / batch)


def test_fixed_inputs_and_sizes_as_text_specialise_it(on_cpu):
    def forward(net, x, mask, factor):
        return x * factor * {"2": 1, "3": 10}[str(x.shape[0])] if mask is None else x * mask

    fast = gg.compile(Net(forward))
    assert_close(fast(normal(2), None, 2), normal(2) * 2)
    assert_close(fast(normal(2), None, 3), normal(2) * 3)
    assert_close(fast(normal(3), None, 3), normal(3) * 30)
    assert_close(fast(normal(2), normal(2), 3), normal(2) ** 2)


def test_a_layer_compiles_for_another_place_and_can_be_copied(cuda):
    x = normal(2, 2, 5, 5)
    with gg.guard(gg.CPUPlace()):
        model = small()
        expected = model(gg.to_variable(x))
    with gg.guard(cuda):
        fast = gg.compile(model)
    assert fast(x).place is cuda
    assert_close(fast(x), expected)
    assert_close(copy.deepcopy(fast)(x), expected)


def test_a_layer_in_training_compiles_as_in_eval_and_stays_as_it_is(on_cpu):
    model = Sequential(small(), Dropout(), Net(lambda net, x: layers.dropout(x, 0.5)))
    x = gg.to_variable(normal(2, 2, 5, 5))
    model.eval()
    expected = model(x)
    model.train()
    assert_close(gg.compile(model)(x), expected)
    assert model[0][1].training
    model.eval()
    assert_close(model(x), expected)


def test_nested_inputs_reach_a_compiled_layer_as_they_were_given(on_cpu):
    fast = gg.compile(Net(lambda net, named: named["a"] - named["b"][0]))
    a, b = normal(3), normal(3, seed=1)
    assert_close(fast({"a": a, "b": [b]}), a - b)
    assert_close(fast({"b": [b], "a": a}), a - b)


def test_threads_can_share_a_compiled_model(place):
    model, inputs = small(), [normal(1 + i % 2, 2, 5, 5, seed=i) for i in range(24)]
    fast = gg.compile(model)
    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, pool.map(lambda x: fast(x).numpy(), inputs), strict=True):
            assert_close(found, model(gg.to_variable(x)))


def test_bad_input_leaves_it_usable(place):
    table = fluid.dygraph.Embedding([3, 2])
    fast = gg.compile(table)
    for _ in range(2):
        with pytest.raises(errors.OutOfRangeError):
            fast(np.array([3])).numpy()
        assert_close(fast(np.array([2])), table.weight.numpy()[2:])
    with pytest.raises(errors.DTypeError, match="expected int64"):
        fast(np.array([0.5]))
    with pytest.raises(errors.ArgumentError, match="must be 'float32', 'float16' or 'bfloat16'"):
        gg.compile(table, dtype="float64")
    with pytest.raises(errors.ArgumentTypeError, match="Layer or a Program"):
        gg.compile(print)
