"""`summary` counts what a hand calculation gives, and `repr`s stay useful and small."""

from html.parser import HTMLParser

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.debug import profiler
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.fluid import dygraph as nn
from gpugraph.fluid import layers
from gpugraph.graph.passes.fold import FoldReport, Left
from gpugraph.pretrained import PretrainedReport
from gpugraph.weights import LoadReport
from tests.files.commands import GOLDEN
from tests.support import normal


class Tied(gg.Layer):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4, bias_attr=False)
        self.cell = nn.Linear(4, 4, act="relu")
        self.head.weight = self.cell.weight
        self.cell.bias.trainable = False
        self.idle = nn.Linear(4, 1)

    def forward(self, x, steps):
        for _ in range(steps):
            x = x + self.cell(x)
        return self.head.forward(x)


class Restless(gg.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.lazy = nn.BatchNorm(3), nn.FC("fc", 2)
        self.steps = self.create_parameter([1])
        self.seen, self.fails = [], False

    def forward(self, x):
        self.seen.append(x)
        self.steps.set_value(self.steps + 1)
        x.set_value(x * 2)
        self.last = self.lazy(self.norm(x) + layers.uniform_random(x.shape))
        if self.fails:
            raise KeyError
        return self.last


def test_resnet50_has_its_published_size(on_cpu):
    found = gg.summary(gg.models.resnet50(), (1, 3, 224, 224), depth=1, show=False)
    assert (found.trainable, round(found.flops / 1e9, 1)) == (25_557_032, 8.2)
    assert found.rows[1] == ("conv1", "Conv2D", [(1, 64, 112, 112)], 9408, 2 * 9408 * 112**2, 1)
    assert len(found.rows) == 10


def test_shared_parameters_count_once_and_calls_each_time(place, capsys):
    net = Tied()
    found = gg.summary(net, [(2, 4), 3])
    product = 2 * 2 * 4 * 4
    assert [(r.name, r.parameters, r.flops, r.calls) for r in found.rows] == [
        ("", 0, 3 * 8, 1),
        ("cell", 20, 3 * (product + 8 + 8), 3),
        ("head", 0, product, 1),
        ("idle", 5, 0, 0),
    ]
    assert "25 parameters (21 trainable, 4 not); 328 FLOP for [2, 4]" in capsys.readouterr().out
    for x in (normal(2, 4), gg.to_variable(normal(2, 4))):
        assert gg.summary(net, [x, 3]) == found
    assert gg.summary(net, [(None, 4), 3], depth=0).rows == [("", "Tied", [(1, 4)], 25, 164, 1)]


def test_a_program_needs_no_guard_and_agrees_with_its_layer():
    with gg.guard(gg.CPUPlace()):
        net = nn.Sequential(nn.Embedding([9, 4]), nn.Linear(4, 3))
        ids = np.zeros((5, 2), "int64")
        _, program = gg.trace(net, [gg.to_variable(ids)])
    for found in (gg.summary(net, ids), gg.summary(program, (5, 2)), gg.summary(program, ids)):
        assert (found.parameters, found.flops) == (36 + 15, 10 * 3 * (2 * 4 + 1))
        assert found.rows[-1].shapes == [(5, 2, 3)]
    loaded = gg.load_program(GOLDEN / "inference" / "v18_combined")
    found = gg.summary(loaded)
    assert [row.type for row in found.rows] == [op.type for op in loaded.ops]
    assert found.input_shapes == [(1, 3, 16, 16)]


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_goes_on_as_if_nothing_had_happened(fails):
    def run(look):
        with gg.guard(gg.CPUPlace()):
            gg.seed(1)
            net, x = Restless(), gg.to_variable(normal(4, 3))
            net.fails = fails
            before = dict(vars(net))
            if look and fails:
                with pytest.raises(KeyError):
                    gg.summary(net, x)
            elif look:
                assert gg.summary(net, x).parameters == 12 + 8 + 1
            assert (vars(net), net.seen, profiler.current) == (before, [], None)
            net.fails = False
            return {"out": net(x).numpy().tolist()} | {
                p.name: p.numpy().tolist() for p in net.parameters()
            }

    assert run(look=True) == run(look=False)


def test_a_running_profile_goes_on(on_cpu):
    net, profile = nn.Linear(2, 3, bias_attr=False), profiler.start()
    try:
        net(gg.to_variable(normal(7, 2)))
        assert gg.summary(net, (1, 2)).flops == 12
        assert profiler.current is profile
    finally:
        profiler.stop()


def test_bad_arguments(on_cpu):
    net = nn.Linear(2, 3)
    with pytest.raises(ArgumentTypeError, match="Layer or a Program"):
        gg.summary(len, (1, 2))
    with pytest.raises(ArgumentError, match="needs inputs"):
        gg.summary(net)
    with pytest.raises(ArgumentError, match="depth"):
        gg.summary(net, (1, 2), depth=-1)
    with pytest.raises(ShapeError, match="free beyond the batch"):
        gg.summary(net, (1, -1))


def test_a_layer_shows_its_settings(on_cpu):
    convs = [nn.Conv2D(2, 2, 3, 2, "SAME", act="relu", bias_attr=False) for _ in range(5)]
    net = nn.Sequential(*convs, nn.Pool2D(2, "avg"), nn.Dropout(0.25))
    net.loop = net
    assert repr(net).split("\n  ") == [
        "Sequential()",
        "0 to 4: 5 x Conv2D(num_channels=2, num_filters=2, filter_size=3, stride=2, "
        "padding='SAME', act='relu', weight=[2, 2, 3, 3])",
        "5: Pool2D(pool_size=2, pool_type='avg')",
        "6: Dropout(p=0.25)",
        "loop: Sequential(...)",
    ]
    assert repr(object.__new__(Tied)) == "Tied()"


def test_reprs_are_bounded(on_cpu):
    names = [f"{i}{'x' * 999}" for i in range(2000)]
    deep = nn.Sequential(*(nn.Dropout(i / 1000) for i in range(1000)))
    for value in (
        deep,
        gg.to_variable(np.zeros((7,) * 6, "float32")),
        FoldReport([], [Left(name, "so") for name in names]),
        LoadReport(names, {}, names),
        PretrainedReport([], {}, [], [], dict.fromkeys(names, "so")),
    ):
        assert len(repr(value)) < 10_000
        assert len(getattr(value, "_repr_html_", str)()) < 250_000
    assert len(str(LoadReport([], {}, names)).split("\n")) == 2001


def test_names_stay_text_in_notebooks(on_cpu):
    name = "<script>&amp;\x1b"
    net = nn.Sequential((name, nn.Linear(2, 3)))
    _, program = gg.trace(net, [gg.to_variable(normal(1, 2))], feed_names=[name])
    assert "float32[-1, 3]), 2 operators, 2 weights with 9 values" in repr(program)
    assert repr(program) in repr(gg.compile(program))
    for value in (
        program,
        gg.summary(net, (1, 2)),
        FoldReport([], [Left(name, name)]),
        LoadReport([], {name: name}, [name]),
        PretrainedReport([], {}, [], [name], {name: name}),
    ):
        parser, texts = HTMLParser(), []
        parser.handle_data = texts.append
        parser.feed(value._repr_html_())
        assert "<script>&amp;\\x1b" in "".join(texts)
        assert "\x1b" not in repr(value) + str(value)
