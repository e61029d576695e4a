"""What the importers make of unusual, unsupported and damaged programs."""

import copy
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.core.dtypes import VarType, var_type
from gpugraph.errors import Error, FormatError, UnsupportedOperatorError, WeightsError
from gpugraph.formats.paddle import importers, programs
from gpugraph.formats.paddle.description import Description
from gpugraph.formats.paddle.importers import pir, pir_operators
from gpugraph.formats.paddle.importers.node import ADAPTERS
from gpugraph.graph.program import Op, Var
from gpugraph.ops.declare import OPERATORS
from tests.support import Net, assert_close, normal, op_types

INFERENCE = Path(__file__).parents[1] / "golden" / "inference"
PIR = (INFERENCE / "v33_resnet" / "model.json").read_bytes()
X = normal(2, 3, 4, 5)


def op(type, inputs, out="y", **attrs):
    """`inputs` is the name in slot X, or has the names by slot."""
    inputs = {"X": inputs} if isinstance(inputs, str) else inputs
    slot = {"conv2d": "Output", "batch_norm": "Y"}.get(type, "Out")
    return Op(type, {k: v.split() for k, v in inputs.items()}, {slot: out.split()}, attrs)


def described(*ops, feeds=None, fetches=("y",), weights=None, version=1008005):
    """A program that says nothing about its temporaries."""
    feeds, weights = feeds or {"x": X}, weights or {}
    variables = {n: Var(n, (-1,) * a.ndim, var_type(a.dtype)) for n, a in feeds.items()}
    variables |= {n: Var(n, a.shape, var_type(a.dtype), True) for n, a in weights.items()}
    return Description("ProgramDesc", version, list(ops), variables, list(feeds), list(fetches))


def built(*ops, **options):
    return importers.build(described(*ops, **options), options.get("weights", {}))


@pytest.mark.parametrize("name", ["v18_per_var", "v26_resnet", "v33_resnet"])
@pytest.mark.parametrize("shapes", ["stated", "missing"])
def test_golden_models_fold_and_compile(place, name, shapes):
    files = programs.find(INFERENCE / name)
    description = files.description
    if shapes == "missing":
        kept = {*description.feeds, *description.stored}
        bare = {n: v if n in kept else replace(v, shape=()) for n, v in description.vars.items()}
        description = replace(description, vars=bare)
    program = importers.build(description, files.read())
    assert (program.feed_names, program.fetch_names) == (description.feeds, description.fetches)
    fused, _ = gg.fuse_bn(program)
    assert "batch_norm" in set(op_types(program)) - set(op_types(fused))
    feeds, expected = (np.load(INFERENCE / f"{name}.{end}.npz") for end in ("feeds", "expected"))
    with feeds, expected:
        for run in (fused, gg.compile(program)):
            for out, want in zip(run(dict(feeds)), expected.values(), strict=True):
                np.testing.assert_allclose(out.numpy(), want, rtol=1e-4, atol=1e-5)


def test_everything_unsupported_is_listed_at_once():
    description = described(
        op("unheard_of", "x", "a"),
        op("conv2d", {"Input": "a", "Filter": "x", "ResidualData": "x"}, "b", fuse_relu=True),
        op("relu", "b", "c", use_mkldnn=True, out_threshold=3.0, fuse_activation=""),
        op("softmax", "c", "d", axis="last"),
        op("pool2d", "d", "e", pooling_type="max"),
        op("concat", {"X": "e e", "AxisTensor": "x"}, "f"),
        Op("layer_norm", {"X": ["f"]}, {"Y": ["g"], "Mean": ["y"]}),
        op("unheard_of", "g", "h"),
    )
    assert importers.unsupported(description) == [
        "concat (its axis is computed while the program runs, and only a constant is supported)",
        "conv2d (it is supported, but not with a tensor as ResidualData or fuse_relu=True)",
        "layer_norm (the program uses its output Mean, which gpugraph does not compute)",
        "pool2d (the file does not state its ksize)",
        "softmax (axis is 'last', expected int)",
        "unheard_of",
    ]
    with pytest.raises(UnsupportedOperatorError, match=r"concat.*conv2d.*unheard_of"):
        importers.build(description, {})


@pytest.mark.parametrize("type", ["pool2d", "max_pool2d_with_index"])
def test_an_adaptive_size_that_is_left_open_is_refused(type):
    attrs = {"pooling_type": "avg"} if type == "pool2d" else {}
    with pytest.raises(UnsupportedOperatorError, match=r"ksize is \[-1, 1\]"):
        built(op(type, "x", adaptive=True, ksize=[-1, 1], **attrs))


def test_variables_without_a_value_are_named():
    with pytest.raises(FormatError, match="'ghost', 'z'"):
        built(op("elementwise_add", {"X": "x", "Y": "ghost"}), fetches=["y", "z"])


def test_a_name_may_be_written_again():
    program = built(
        op("scale", "x", "t", scale=2.0),
        op("assign", "t", "before"),
        op("relu", "t", "t"),
        op("scale", "x", "x", bias=1.0),
        op("elementwise_add", {"X": "t", "Y": "x"}, "t"),
        fetches=["t", "before", "x", "t"],
    )
    assert (program.feed_names, program.fetch_names) == (["x"], ["t", "before", "x.0", "t"])
    total = np.maximum(2 * X, 0) + X + 1
    for run in (program, gg.compile(program)):
        for out, want in zip(run(X), [total, 2 * X, X + 1, total], strict=True):
            assert_close(out.numpy(), want)


def test_state_that_changes_from_run_to_run_is_refused():
    with pytest.raises(UnsupportedOperatorError, match="changes a stored variable"):
        built(op("scale", "w", "w", bias=1.0), op("assign", "w"), weights={"w": X})


def test_weights_can_be_bound_later(on_cpu):
    description = described(op("elementwise_mul", {"X": "x", "Y": "w"}), weights={"w": X})
    unbound = importers.build(description, None)
    for attempt in (lambda: unbound(X), lambda: unbound._with_weights({})):
        with pytest.raises(WeightsError, match="no value for 'w'"):
            attempt()
    bound = unbound._with_weights({"w": gg.to_variable(2 * X), "other": gg.to_variable(X)})
    assert_close(bound(X).numpy(), 2 * X * X)
    with pytest.raises(WeightsError, match=r"'w' has shape \[3, 4, 5\], not \[2, 3, 4, 5\]"):
        importers.build(description, {"w": X[0]})


def test_a_shape_that_follows_from_shapes_is_planned(place):
    program = built(
        op("shape", {"Input": "x"}, "size"),
        op("slice", {"Input": "size"}, "width", axes=[0], starts=[3], ends=[4]),
        op("fill_constant", {}, "rest", shape=[1], dtype=2, value=0.0, str_value="-1"),
        op("reshape2", {"X": "x", "ShapeTensor": "rest width"}, shape=[7, 7]),
    )
    compiled = gg.compile(program)
    for x in (X, normal(1, 2, 3, 4)):
        for run in (program, compiled):
            assert_close(run(x).numpy(), x.reshape(-1, x.shape[3]))
    assert all(executable._rest is None for executable in compiled._executables.values())


def test_a_shape_that_is_fed_is_read_at_every_call(place):
    program = built(
        op("relu", "x", "early"),
        op("reshape2", {"X": "early", "Shape": "size"}, "late"),
        op("elementwise_add", {"X": "late", "Y": "w"}),
        feeds={"x": X, "size": np.zeros(2, "int32")},
        weights={"w": np.ones(1, "float32")},
        fetches=["y", "early"],
    )
    layer = Net(lambda net, x, size: program(x, size))
    for run in (gg.compile(program), gg.compile(layer)):
        for shape in ([6, 20], [12, 10]):
            y, early = run(X, np.array(shape, "int32"))
            assert_close(y.numpy(), np.maximum(X, 0).reshape(shape) + 1)
            assert_close(early.numpy(), np.maximum(X, 0))


def test_an_attribute_may_name_a_constant_variable():
    program = built(
        op("fill_constant", {}, "axis", shape=[1], dtype=3, value=2.0),
        op("reduce_sum", {"X": "x", "dim": "axis"}),
        version=2006002,
    )
    assert op_types(program) == ["reduce_sum"]
    assert_close(program(X).numpy(), X.sum(2))


@pytest.mark.parametrize(("version", "expected"), [(1008005, [-1, 1]), (2004001, [2, 1])])
def test_a_remainder_has_the_sign_that_its_release_gives_it(version, expected):
    x = np.array([-7, 7])
    mod = op("elementwise_mod", {"X": "x", "Y": "w"})
    program = built(mod, feeds={"x": x}, weights={"w": np.array([3])}, version=version)
    assert program(x).numpy().tolist() == expected


@pytest.mark.parametrize(("version", "expected"), [(2006002, True), (3000000, False)])
def test_floats_are_equal_as_their_release_has_it(version, expected):
    tiny, zero = np.float32([1e-10]), np.float32([0])
    equal = op("equal", {"X": "x", "Y": "w"})
    program = built(equal, feeds={"x": tiny}, weights={"w": zero}, version=version)
    assert program(tiny).numpy().tolist() == [expected]


def test_a_row_is_broadcast_to_any_number_of_rows(place):
    row = normal(1, 4)
    expand = op("expand_as_v2", {"X": "w", "Y": "x"})
    program = built(expand, feeds={"x": row}, weights={"w": row}, version=3000000)
    for run in (program, gg.compile(program)):
        for count in (0, 1, 3):
            expected = np.broadcast_to(row, (count, 4))
            np.testing.assert_array_equal(run(normal(count, 4)).numpy(), expected, strict=True)


def test_a_reshaped_bias_that_is_not_per_channel_stays():
    weights = {name: np.abs(normal(4, seed=i)) for i, name in enumerate("bsomv")}
    statistics = {"Scale": "s", "Bias": "o", "Mean": "m", "Variance": "v"}
    for shape, left in (([1, -1, 1, 1], 0), ([1, 1, -1, 1], 1)):
        program = built(
            op("conv2d", {"Input": "x", "Filter": "w"}, "product"),
            op("reshape2", "b", "bias", shape=shape),
            op("elementwise_add", {"X": "product", "Y": "bias"}, "sum"),
            op("batch_norm", {"X": "sum", **statistics}, is_test=True),
            weights={**weights, "w": normal(4, 3, 1, 1)},
        )
        fused, report = gg.fuse_bn(program)
        assert len(report.left) == left
        assert_close(fused(X).numpy(), program(X).numpy())


def test_every_pir_operator_leads_to_one_of_ours():
    assert {row.type for row in pir_operators._ROWS.values()} <= {*ADAPTERS, *OPERATORS}


def test_pir_keeps_names_and_types():
    description = pir.parse(PIR, "model.json")
    (feed,) = description.feeds
    assert (description.vars[feed].dtype, description.vars[feed].shape[0]) == (VarType.FP32, -1)
    with np.load(INFERENCE / "v33_resnet.values.npz") as values:
        assert {n: description.vars[n].shape for n in description.stored} == {
            name: array.shape for name, array in values.items()
        }


def test_pir_shows_later_readers_what_was_written_in_place():
    tensor = {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, list(X.shape), "NCHW", [], 0]}

    def step(kind, inputs, result, **attrs):
        tagged = [{"N": name, "AT": {"#": "0.a", "D": value}} for name, value in attrs.items()]
        operands = [{"%": number} for number in inputs]
        return {"#": kind, "I": operands, "O": [{"%": result, "TT": tensor}], "A": tagged}

    tree = json.loads(PIR)
    tree["program"]["regions"][0]["blocks"][0]["ops"] = [
        step("1.data", [], 1, name="x"),
        step("1.sin", [1], 2),
        step("1.relu_", [2], 3),
        step("1.fetch", [2], 4, name="x", col=0),
    ]
    program = importers.build(pir.parse(json.dumps(tree).encode(), "model.json"), {})
    assert_close(program(X).numpy(), np.maximum(np.sin(X), 0))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (PIR[:-9], "line 1"),
        (b"\xff" + PIR, "decode"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"model": 1}', "base_code"),
        (PIR.replace(b'"version":4', b'"version":5'), "version is 5"),
        (PIR.replace(b'"I":[{"%":', b'"I":[{"%":99', 1), "before it is defined"),
    ],
    ids=range(6),
)
def test_damaged_pir_is_refused(data, cause):
    with pytest.raises(FormatError, match=rf"model\.json .*{cause}"):
        pir.parse(data, "model.json")


ODD = [None, True, 0, -1, 3, 2**70, 0.5, float("nan"), "", "x", [], [0], [-9, 2, 1], ["x"], {}]


def places_in(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places_in(tree[key])


def test_altered_pir_gives_our_errors():
    numbers, tree, refused = random.Random(0), json.loads(PIR), 0
    for holder, key in numbers.sample(list(places_in(tree)), 300):
        before, holder[key] = holder[key], numbers.choice(ODD)
        try:
            importers.build(pir.parse(json.dumps(tree).encode(), "model.json"), None)
        except Error:
            refused += 1
        holder[key] = before
    assert 50 < refused < 300


def altered(original, numbers):
    changed = copy.deepcopy(original)
    part = numbers.choice(
        [p for p in (changed.attrs, changed.attrs, changed.inputs, changed.outputs) if p]
    )
    key = numbers.choice(sorted(part))
    if numbers.random() < 0.2:
        del part[key]
    elif part is changed.attrs:
        part[key] = numbers.choice(ODD)
    else:
        part[key] = numbers.choice([[], ["ghost"], part[key] * 2, original.input_arg_names[:1]])
    return changed


@pytest.mark.parametrize("name", ["v18_per_var", "v26_resnet", "v33_resnet"])
def test_altered_operators_give_our_errors(name):
    numbers, files, refused = random.Random(0), programs.find(INFERENCE / name), 0
    arrays = files.read()
    with np.load(INFERENCE / f"{name}.feeds.npz") as stored:
        feeds = dict(stored)
    for _ in range(200):
        ops = list(files.description.ops)
        at = numbers.randrange(len(ops))
        ops[at] = altered(ops[at], numbers)
        try:
            gg.fuse_bn(importers.build(replace(files.description, ops=ops), arrays))[0](feeds)
        except Error:
            refused += 1
    assert 50 < refused < 200


@pytest.mark.parametrize("flag", [0, 1])
def test_a_dropout_state_is_stored_only_if_its_flag_says_so(flag):
    top, name = json.loads(PIR), "dropout_state__non_persistable"
    kind = {"#": "0.t_dtensor", "D": [{"#": "0.t_ui8"}, [0]]}
    state = {"#": "p", "A": [0, 1, 1, name], "O": {"%": 9999, "TT": kind}, "OA": [flag, 1, 0]}
    top["program"]["regions"][0]["blocks"][0]["ops"].insert(0, state)
    assert (name in pir.parse(json.dumps(top).encode(), "m").stored) == bool(flag)
