"""A compiled Layer equals the Layer, whatever Python state `forward` reads or writes."""

import collections
import dataclasses
import enum
import functools
import itertools
import logging
import operator
import os
import random
import signal
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import PerformanceWarning
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import Conv2D, LayerList, Linear, Pool2D
from tests.support import Net, assert_close, normal

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("on_cpu")]

X = np.ones((1, 2), "float32")
FACTOR = 2.0
LOG = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float = 2.0


class Settings:
    k = 2.0

    @property
    def twice(self):
        return 2 * self.k


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Mode(enum.Enum):
    LOW, HIGH = 2.0, 5.0


def scaled(x):
    return x * FACTOR


def holding(value, read, change):
    net = Net(lambda net, x: x * read(net.held), held=value)
    return net, lambda: change(net.held)


def a_closure(patch):
    k = 2.0

    def change():
        nonlocal k
        k = 5.0

    return Net(lambda net, x: x * k), change


def a_default(patch):
    ks = [2.0]
    return Net(lambda net, x, k=ks: x * k[0]), lambda: ks.insert(0, 5.0)


def an_import(patch):
    module = types.ModuleType("some_settings")
    module.k = 2.0
    patch.setitem(sys.modules, "some_settings", module)

    def forward(net, x):
        from some_settings import k

        return x * k

    return Net(forward), lambda: setattr(module, "k", 5.0)


def a_hook(patch):
    net, k = Linear(2, 2), {"k": 2.0}
    net.register_forward_post_hook(lambda layer, inputs, out: out * k["k"])
    return net, lambda: k.update(k=5.0)


def a_builtin_layers_list(patch):
    pool = Pool2D([1, 1], "avg")
    net = Net(
        lambda net, x: layers.reduce_sum(net.pool(layers.reshape(x, [1, 1, 1, 2]))), pool=pool
    )
    (sizes,) = [value for name, value in vars(pool).items() if "size" in name]
    return net, lambda: sizes.__setitem__(1, 2)


def a_layer_list(patch):
    def forward(net, x):
        return functools.reduce(lambda x, layer: layer(x), net.parts, x)

    net = Net(forward, parts=LayerList([Linear(2, 2), Linear(2, 2)]))
    return net, lambda: net.parts.__delitem__(0)


def in_turn(net, x):
    for layer in net.parts:
        x = layer(x)
    return x


def editing(change):
    """Paddle's programs edit a layer's tables directly."""
    net = Net(in_turn, parts=LayerList([Linear(2, 2), Linear(2, 2)]))
    net.parts[0].register_forward_post_hook(lambda layer, inputs, out: out + 1)
    return net, lambda: change(net.parts)


def a_cached_function(patch):
    ks = [2.0]
    cached = functools.lru_cache(lambda: ks[0])
    return Net(lambda net, x: x * cached()), lambda: (ks.insert(0, 5.0), cached.cache_clear())


def a_logging_level(patch):
    log = logging.Logger("own", logging.INFO)
    net = Net(lambda net, x: x * (5 if log.getEffectiveLevel() == logging.DEBUG else 2))
    return net, lambda: log.setLevel(logging.DEBUG)


def a_parameters_attribute(name, before, after):
    net = Net(lambda net, x: x * (2 + 3 * getattr(net.dense.weight, name)), dense=Linear(2, 2))
    setattr(net.dense.weight, name, before)
    return net, lambda: setattr(net.dense.weight, name, after)


class Larger(Settings):
    k = 5.0


def matched(held):
    match held:
        case Settings(k=k):
            return k


def set_global(patch):
    return lambda: patch.setitem(globals(), "FACTOR", 5.0)


def set_k(held):
    held.k = 5.0


READS = {
    "list": lambda p: holding([2.0], lambda k: k[0], lambda k: k.insert(0, 5.0)),
    "length": lambda p: holding([0], len, lambda k: k.append(0)),
    "nested": lambda p: holding(
        {"a": ([2.0],)}, lambda k: k["a"][0][0], lambda k: k["a"][0].insert(0, 5.0)
    ),
    "new key": lambda p: holding({}, lambda k: k.get("a", 2.0), lambda k: k.update(a=5.0)),
    "order": lambda p: holding(
        collections.OrderedDict(a=2.0, b=5.0),
        lambda k: next(iter(k.values())),
        lambda k: k.move_to_end("a"),
    ),
    "set": lambda p: holding({2.0}, max, lambda k: k.add(5.0)),
    "deque": lambda p: holding(collections.deque([2.0], 1), sum, lambda k: k.append(5.0)),
    "array": lambda p: holding(X * 2, gg.to_variable, lambda k: k.fill(5)),
    "array item": lambda p: holding(X * 2, lambda k: float(k[0, 1]), lambda k: k.fill(5)),
    "tensor": lambda p: holding(
        [gg.to_variable(X * 2, zero_copy=False)], lambda k: k[0], lambda k: k[0].set_value(X)
    ),
    "namespace": lambda p: holding(types.SimpleNamespace(k=2.0), lambda s: s.k, set_k),
    "slots": lambda p: holding(Slotted(), lambda s: s.k, set_k),
    "shadowed": lambda p: holding(Settings(), lambda s: s.twice, set_k),
    "class": lambda p: holding(Settings(), lambda s: s.k, lambda s: p.setattr(Settings, "k", 5.0)),
    "computed name": lambda p: holding(Settings(), lambda s: getattr(s, "K".lower()), set_k),
    "dotted dict": lambda p: holding(Dotted(k=2.0), lambda s: s.k, lambda s: s.update(k=5.0)),
    "user dict": lambda p: holding(
        collections.UserDict(k=2.0), lambda s: s["k"], lambda s: s.update(k=5.0)
    ),
    "enum": lambda p: holding([Mode.LOW], lambda k: k[0].value, lambda k: k.insert(0, Mode.HIGH)),
    "partial": lambda p: holding(
        functools.partial(sum, [2.0]), lambda f: f(), lambda f: f.args[0].append(3.0)
    ),
    "bound method": lambda p: holding(
        {}.get, lambda f: f("a", 2.0), lambda f: f.__self__.update(a=5.0)
    ),
    "environment": lambda p: holding(
        None, lambda _: float(os.environ.get("SOME_K", 2)), lambda _: p.setenv("SOME_K", "5")
    ),
    "global": lambda p: (Net(lambda net, x: x * FACTOR), set_global(p)),
    "helper's global": lambda p: (Net(lambda net, x: scaled(x)), set_global(p)),
    "decorated": lambda p: (Net(gg.no_grad(lambda net, x: x * FACTOR)), set_global(p)),
    "comprehension": lambda p: (
        Net(lambda net, x: layers.sums([x * FACTOR for _ in "ab"])),
        set_global(p),
    ),
    "replaced method": lambda p: (
        Net(lambda net, x: x * 2),
        lambda: p.setattr(Net, "forward", lambda net, x: x * 5),
    ),
    "replaced function": lambda p: (
        Net(lambda net, x: layers.relu(x)),
        lambda: p.setattr(layers, "relu", layers.tanh),
    ),
    "replaced sublayer": lambda p: editing(lambda x: x._sub_layers.update({"0": Linear(2, 2)})),
    "removed sublayer": lambda p: editing(lambda x: x._sub_layers.pop("1")),
    "replaced parameter": lambda p: editing(
        lambda x: x[0]._parameters.__setitem__("weight", x[1].weight)
    ),
    "cleared hooks": lambda p: editing(lambda x: x[0]._forward_post_hooks.clear()),
    "through __dict__": lambda p: holding(Settings(), lambda s: s.k, lambda s: vars(s).update(k=5)),
    "swapped class": lambda p: holding(
        Settings(), lambda s: s.k, lambda s: setattr(s, "__class__", Larger)
    ),
    "dict key": lambda p: holding({Settings(): 0}, lambda d: min(d).k, lambda d: set_k(min(d))),
    "attrgetter": lambda p: holding(Settings(), operator.attrgetter("k"), set_k),
    "match": lambda p: holding(Settings(), matched, set_k),
    "format": lambda p: holding(Settings(), lambda s: float("{.k}".format(s)), set_k),  # noqa: UP032
    "compared namespace": lambda p: holding(
        types.SimpleNamespace(k=2.0), lambda s: 2 + (s == types.SimpleNamespace(k=2.0)), set_k
    ),
    "polynomial": lambda p: holding(np.poly1d([2.0]), lambda f: f(1), lambda f: f.c.fill(5)),
    "parameter's attribute": lambda p: a_parameters_attribute("gain", 0, 1),
    "trainable": lambda p: a_parameters_attribute("trainable", True, False),
    "cached function": a_cached_function,
    "logging level": a_logging_level,
    "closure": a_closure,
    "default": a_default,
    "import": an_import,
    "hook": a_hook,
    "layer list": a_layer_list,
    "a builtin layer's list": a_builtin_layers_list,
}


@pytest.mark.parametrize("case", READS.values(), ids=READS)
def test_it_follows_what_forward_reads_and_keeps_its_plan(case, monkeypatch, traces):
    net, change = case(monkeypatch)
    fast = gg.compile(net)
    before = [fast(X).numpy() for _ in range(3)][-1]
    assert_close(before, net(gg.to_variable(X)))
    assert len(traces) <= 2
    assert fast._executables
    change()
    assert_close(fast(X), net(gg.to_variable(X)))
    assert not np.allclose(fast(X).numpy(), before)


def into_dict(net, x, state):
    state["k"] = state["k"] + x
    return state["k"]


def into_list(net, x, state):
    state.append(x * 2)
    return layers.sums(state)


def into_tensor(net, x, state):
    return layers.assign(state + x, state) * 1


def history(net, x, state):
    net.past.append(x)
    return layers.sums(net.past)


def total(net, x, state):
    net.total = net.total + x
    return net.total


def in_place(net, x, state):
    net.total.set_value(net.total + x)
    return net.total * 1


def counter(net, x, state):
    net.count += 1
    return x * net.count


def zeros():
    return gg.to_variable(X * 0, zero_copy=False)


EAGER = {
    "dict argument": (into_dict, lambda: {"k": zeros()}, "writes to its arguments"),
    "list argument": (into_list, list, "writes to its arguments"),
    "tensor argument": (into_tensor, zeros, "writes to its arguments"),
    "history": (history, None, "keeps changing Net.past"),
    "total": (total, None, "keeps changing Net.total"),
    "in place": (in_place, None, "keeps changing a weight"),
    "counter": (counter, None, "keeps changing Net.count"),
    "iterator": (lambda net, x, _: x * next(net.numbers), None, "Net.numbers"),
    "generator": (lambda net, x, _: x * net.stream.normal(), None, "Net.stream"),
    "numpy's stream": (lambda net, x, _: x * np.random.rand(), None, "numpy.random"),
    "python's stream": (lambda net, x, _: x * random.random(), None, "random"),
    "value": (lambda net, x, _: x * float(x.numpy().max()), None, "reads a tensor's value"),
    "branch": (lambda net, x, _: x * 2 if layers.mean(x) > 0 else x * -3, None, "tensor's value"),
    "long list": (lambda net, x, _: x * net.long[-1], None, "Net.long"),
}


@pytest.mark.parametrize(("forward", "state", "cause"), EAGER.values(), ids=EAGER)
def test_what_cannot_be_guarded_runs_eagerly_and_says_so_once(forward, state, cause, traces):
    def run(prepare):
        parts = {"past": [], "total": zeros(), "count": 0, "long": [3.0] * 10**5}
        net = Net(forward, numbers=itertools.count(), stream=np.random.default_rng(0), **parts)
        model, carried = prepare(net), state and state()
        np.random.seed(0)
        random.seed(0)
        return [model(gg.to_variable(X * (-2) ** (i % 3)), carried).numpy() for i in range(20)]

    with pytest.warns(PerformanceWarning, match=f"runs eagerly.*{cause}") as caught:
        found = run(gg.compile)
    np.testing.assert_array_equal(found, run(lambda net: net))
    assert [warning.filename for warning in caught] == [__file__]
    assert len(traces) < 10


def test_the_clock_and_files_are_read_at_every_call(tmp_path):
    def from_file(net, x):
        with open(tmp_path / "k") as file:
            return x * float(file.read())

    clock = gg.compile(Net(lambda net, x: x * (time.perf_counter_ns() % 2**20)))
    reader = gg.compile(Net(from_file))
    with pytest.warns(PerformanceWarning):
        assert len({clock(X).numpy()[0, 0] for _ in range(4)}) > 1
    for k in (2, 5):
        (tmp_path / "k").write_text(str(k))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PerformanceWarning)
            assert_close(reader(X), X * k)


@pytest.mark.parametrize("kept", [{"out": None}, {}], ids=["replaced", "added"])
def test_what_forward_keeps_for_the_user_is_of_the_latest_call(kept):
    net = Linear(2, 2)
    net.register_forward_post_hook(lambda layer, inputs, out: kept.update(out=out * 2))
    fast = gg.compile(net)
    for returned, seen in [(fast(X * k), kept["out"]) for k in range(5)]:
        assert_close(seen, returned * 2)
    assert fast._executables


def test_it_follows_the_attributes_of_its_arguments():
    def forward(net, x):
        return x * x.k * (1 if x.stop_gradient else 3)

    fast, x = gg.compile(Net(forward)), gg.to_variable(X)
    for k, stops in [(2, True), (2, True), (5, True), (5, True), (5, False), (2, True)]:
        x.k, x.stop_gradient = k, stops
        assert_close(fast(x), X * k * (1 if stops else 3))


def test_lengths_are_plain_integers_that_forward_may_keep():
    net = Net(lambda net, x: x * (2 if type(net.seen(x.shape[0])) is int else 0), seen=lambda n: n)
    fast = gg.compile(net)
    for batch in (2, 3, 2):
        assert_close(fast(normal(batch, 2)), normal(batch, 2) * 2)


def test_a_length_that_depends_on_values_is_read_at_every_call():
    fast = gg.compile(Net(lambda net, x: x * layers.where(x > 0).shape[0]))
    inputs = [X, X * [1, -1], -X, X]
    with pytest.warns(PerformanceWarning, match="shape that depends on a tensor's values"):
        found = [fast(x.astype("float32")) for x in inputs]
    for x, y in zip(inputs, found, strict=True):
        assert_close(y, x * (x > 0).sum())


def test_settings_that_forward_does_not_read_cost_no_plan(traces):
    settings = {"k": 2.0, "epoch": 0, "stream": random.Random(0), "words": [""] * 10**5}
    fast = gg.compile(Net(lambda net, x: x * settings["k"]))
    for settings["epoch"] in range(8):
        assert_close(fast(X), X * 2)
    assert len(traces) == 1


def test_caches_logging_and_untaken_branches_cost_no_plan(traces, caplog):
    @functools.lru_cache
    def ramp(n):
        return gg.to_variable(np.arange(n, dtype="float32"), zero_copy=False)

    def forward(net, x):
        if net.training:
            x = x * np.random.rand()
        if "first" not in net.cache:
            net.cache["first"] = x * 1
        net.width = x.shape[1]
        with net.lock:
            LOG.warning("the shape is %s", x.shape)
            print(x.shape, file=sys.stderr)
        return x - net.cache["first"] + ramp(net.width)

    fast = gg.compile(Net(forward, cache={}, lock=threading.Lock()))
    for k in range(5):
        assert_close(fast(X * k), X * k + np.arange(2))
    assert len(traces) == 2


def test_a_setting_that_settles_gets_its_plan_back(traces):
    net = Net(lambda net, x: x * net.k[0], k=[0.0])
    fast = gg.compile(net)

    def anneal():
        for step in range(40):
            net.k[0] = float(step)
            assert_close(fast(X), X * step)

    with pytest.warns(PerformanceWarning, match="Net.k keeps changing"):
        anneal()
    assert len(traces) < 10
    for _ in range(64):
        assert_close(fast(X), X * 39)
    assert fast._executables


def test_one_tensor_given_twice_is_one_tensor():
    fast = gg.compile(Net(lambda net, a, b: a * 2 if a is b else a - b))
    a, b = gg.to_variable(normal(3)), gg.to_variable(normal(3, seed=1))
    assert_close(fast(a, a), a * 2)
    assert_close(fast(a, b), a - b)


def test_sizes_read_through_the_shape_operator_are_planned():
    fast = gg.compile(Net(lambda net, x: x * int(layers.shape(x).numpy()[0])))
    for batch in (2, 3, 2):
        assert_close(fast(normal(batch, 2)), normal(batch, 2) * batch)
    assert len(fast._executables) == 2


def test_it_draws_the_random_numbers_that_the_layer_would():
    net = Net(lambda net, x: x + layers.uniform_random([1, 2]))
    runs = []
    for model in (gg.compile(net), net):
        gg.seed(0)
        runs.append([model(gg.to_variable(X)).numpy() for _ in range(3)])
    assert_close(*runs)


def test_guards_do_not_pile_up_with_shapes():
    net = Net(lambda net, x: (x / x.shape[0], gg.to_variable(X)), dense=Linear(1, 1))
    fast, counts = gg.compile(net), set()
    for batch in range(1, 6):
        fast(normal(batch))
        counts.add((len(fast._guards._always), len(fast._guards._revised)))
    assert len(counts) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_another_threads_call_can_call_it():
    net, x, stop = Conv2D(16, 16, 3), normal(4, 16, 32, 32), threading.Event()
    fast, expected = gg.compile(net), net(gg.to_variable(x)).numpy()

    def serve():
        while not stop.is_set():
            fast(x * 2)

    (server := threading.Thread(target=serve)).start()
    statuses = []
    for _ in range(10):
        time.sleep(0.01)
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(not np.allclose(fast(x).numpy(), expected, atol=1e-4))
        statuses.append(os.waitpid(child, 0)[1])
    stop.set()
    server.join()
    assert statuses == [0] * 10
