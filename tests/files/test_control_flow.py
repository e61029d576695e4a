"""Programs with branches, loops, tensor arrays and LoD sequences."""

import json
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.core.dtypes import VarType
from gpugraph.errors import (
    ArgumentError,
    Error,
    FormatError,
    OutOfRangeError,
    UnsupportedOperatorError,
)
from gpugraph.fluid.dygraph import jit
from gpugraph.formats.paddle import importers, program_desc
from gpugraph.formats.paddle.description import ArrayVar, Body
from gpugraph.formats.paddle.importers import pir
from gpugraph.graph.control import every_op
from gpugraph.graph.program import Op
from gpugraph.ops.sequence import lod_recurrent
from tests.files.commands import succeeds
from tests.files.test_imported_models import PADDLES, check, exported  # noqa: F401
from tests.files.test_importers import described, op
from tests.files.test_saved_in_paddle import TARGETS, Batch
from tests.support import assert_close, normal

CLASSIC = "export_classic_control_flow.py", "PADDLE_PYTHON"
MODELS = [(*CLASSIC, name) for name in ("branches", "decoder", "crnn", "recurrences")]
MODELS += [
    ("export_control_flow.py", paddle, name)
    for paddle in PADDLES
    for name in ("Branches", "MaskHead", "TableHead", "Decoder", "Lists")
]
#: These take parts of a list, and so cannot be saved.
POPPING = [("export_control_flow.py", paddle, "Stack") for paddle in PADDLES]
X = np.abs(normal(2, 3))


@pytest.fixture(scope="module")
def models(exported):  # noqa: F811
    return exported


def number(name, value, dtype=VarType.INT64):
    return op("fill_constant", {}, name, shape=[1], dtype=int(dtype), value=value)


def block(type, condition, *ops, **attrs):
    if type != "while":
        attrs.setdefault("is_scalar_condition", True)
    return Op(type, {"Cond": [condition]}, {}, {"sub_block": Body(list(ops), {}), **attrs})


def with_array(*ops, **options):
    description = described(*ops, feeds={"x": X}, **options)
    return replace(description, vars=description.vars | {"a": ArrayVar("a", (), VarType.FP32)})


def doubling(test):
    """Doubles `x` while `test` writes true to `go`, and stacks all that it has been."""
    append = [op("lod_array_length", "a", "n"), op("write_to_array", {"X": "x", "I": "n"}, "a")]
    loop = block("while", "go", op("scale", "x", "x", scale=2.0), *append, *test)
    stack = op("tensor_array_to_tensor", "a", use_stack=True)
    return with_array(*append, *test, loop, stack)


def below(name, limit, dtype=VarType.INT64):
    return [number("limit", limit, dtype), op("less_than", {"X": name, "Y": "limit"}, "go")]


BY_VALUE = doubling([op("mean", "x", "mean"), *below("mean", 20, VarType.FP32)])


def doubled(x):
    steps = max(int(np.ceil(np.log2(20 / x.mean()))), 0)
    return np.stack([x * 2**i for i in range(steps + 1)])


def test_a_loop_follows_the_values_however_it_is_run(place, tmp_path):
    program = importers.build(BY_VALUE, {})
    program.save(tmp_path)
    layer = jit.load(tmp_path)
    traced = gg.trace(layer, [gg.to_variable(X)])[1]
    traced.save(tmp_path / "again" / "m.pdmodel")
    runs = [program, layer, traced, gg.compile(layer), gg.load_program(tmp_path / "again")]
    for run in (*runs, gg.compile(program), pickle.loads(pickle.dumps(program))):
        for x in (X, 8 * X, 100 * X[:1]):
            assert_close(run(gg.to_variable(x)).numpy(), doubled(x))


@pytest.mark.parametrize(("turns", "planned"), [(5, True), (130, False)])
def test_a_short_counted_loop_is_planned(on_cpu, turns, planned):
    fast = gg.compile(importers.build(doubling(below("n", turns)), {}))
    x = X * np.float32(2.0**-100)
    assert_close(fast(x).numpy(), np.stack([x.astype(float) * 2.0**i for i in range(turns + 1)]))
    (executable,) = fast._executables.values()
    assert (executable._rest is None) == planned


def test_inspect_counts_what_is_in_blocks(tmp_path):
    (tmp_path / "__model__").write_bytes(program_desc.serialize(BY_VALUE))
    counts = json.loads(succeeds("inspect", tmp_path, "--json"))["operators"]
    assert (counts["while"], counts["write_to_array"], counts["scale"]) == (1, 2, 1)


def test_unsupported_operators_in_blocks_are_listed():
    description = with_array(
        *below("x", 1, VarType.FP32),
        block("while", "go", block("conditional_block", "go", op("strange", "x", "go"))),
        block("while", "go", op("relu", "x")),
        block("conditional_block", "go", is_scalar_condition=False),
        block("conditional_block", "go", op("relu", "x", "w")),
        op("relu", "a"),
        op("loop", "x"),
        fetches=("y", "w", "a"),
        weights={"w": X},
    )
    assert importers.unsupported(description) == [
        "conditional_block (its condition is a whole tensor, and only one truth value is "
        "supported)",
        "fetch (of a tensor array)",
        "loop",
        "relu (it changes a stored variable from run to run)",
        "relu (it is supported, but not for a list of tensors)",
        "strange",
        "while (it never changes its condition)",
    ]


@pytest.mark.parametrize(
    ("at", "cause"), [(0, "nothing was written"), (2, "I is 2"), (-1, "is -1")]
)
def test_reading_what_was_not_written(at, cause):
    write = op("write_to_array", {"X": "x", "I": "i"}, "a")
    read = op("read_from_array", {"X": "a", "I": "j"})
    program = importers.build(with_array(number("i", 1), number("j", at), write, read), {})
    with pytest.raises(OutOfRangeError, match=cause):
        program(X)


def test_a_block_that_owns_itself_is_refused():
    message = program_desc.SCHEMA.parse("ProgramDesc", program_desc.serialize(BY_VALUE), "m")
    message.blocks[1].ops.extend(op for op in message.blocks[0].ops if op.type == "while")
    with pytest.raises(FormatError, match="lacks a block of its own"):
        program_desc.parse(message.SerializeToString(), "m")


def test_altered_blocks_give_our_errors():
    data, numbers = program_desc.serialize(BY_VALUE), random.Random(0)
    refused = 0
    for _ in range(400):
        altered = bytearray(data)
        altered[numbers.randrange(len(data))] = numbers.choice(b"\x00\x01\x02\x07\x0danxy")
        try:
            importers.build(program_desc.parse(bytes(altered), "m"), {})
        except Error:
            refused += 1
    assert 100 < refused < 400


def test_sequences_of_unequal_length_do_not_disturb_each_other(place):
    x, weight, bias = normal(6, 8), gg.to_variable(normal(2, 8)), gg.to_variable(normal(1, 14))

    def run(rows, lengths):
        rows = gg.to_variable(rows)
        if lengths:
            rows.value().get_tensor().set_recursive_sequence_lengths([lengths])
        return lod_recurrent.lstm(rows, None, None, weight, bias, is_reverse=True)[0].numpy()

    alone = [run(part, [len(part)]) for part in np.split(x, [1, 4])]
    assert_close(run(x, [1, 3, 0, 2]), np.concatenate(alone))
    with pytest.raises(ArgumentError, match="no LoD"):
        run(x, None)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "paddle", "name"), MODELS + POPPING)
def test_loaded_folded_and_compiled(models, place, script, paddle, name):
    folder = models(script, paddle) / name
    program = gg.load_program(folder)
    assert "batch_norm" not in {op.type for op in every_op(gg.fuse_bn(program)[0])}
    check(program, folder / "results.npz", assert_close)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["crnn", "recurrences"])
def test_sequences_have_paddles_lod(models, name):
    folder = models(*CLASSIC) / name
    program = gg.load_program(folder)
    with np.load(folder / "results.npz") as arrays:
        for run in (program, gg.compile(program)):
            for j, out in enumerate(run(arrays["x1"])):
                assert out.value().get_tensor().lod() == arrays[f"lod1_{j}"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("version", TARGETS)
def test_paddle_runs_them_folded(models, on_cpu, tmp_path, version):
    batch = Batch(tmp_path, version)
    for script, paddle, name in MODELS:
        folder = models(script, paddle) / name
        folded = gg.fuse_bn(gg.load_program(folder))[0]
        if batch.file and name in ("decoder", "crnn", "recurrences"):
            with pytest.raises(UnsupportedOperatorError, match=r"only for Paddle 1\.8"):
                folded.save(tmp_path / batch.file)
            continue
        with np.load(folder / "results.npz") as arrays:
            for i in "01":
                results = [arrays[f"y{i}_{j}"] for j in range(len(folded.fetch_names))]
                folded.save(batch.expect(name, folded, [arrays[f"x{i}"]], results) / batch.file)
    assert batch.failures() == {}


@pytest.mark.slow
@pytest.mark.parametrize(("script", "paddle", "name"), MODELS)
def test_run_by_an_executor_and_saved_again(models, tmp_path, script, paddle, name):
    folder, executor = models(script, paddle) / name, gg.fluid.Executor(gg.CPUPlace())
    io = gg.fluid.io
    with np.load(folder / "results.npz") as arrays, gg.fluid.scope_guard(gg.fluid.Scope()):
        for source in (folder, tmp_path):
            program, feeds, fetches = io.load_inference_model(source, executor)
            for i in "00011":
                feed = {feeds[0]: arrays[f"x{i}"]}
                for j, out in enumerate(executor.run(program, feed, fetches, return_numpy=False)):
                    assert_close(np.array(out).ravel(), arrays[f"y{i}_{j}"].ravel())
            io.save_inference_model(tmp_path, feeds, fetches, executor, program)


@pytest.mark.slow
def test_altered_regions_give_our_errors(models):
    text = (models("export_control_flow.py", PADDLES[1]) / "Lists" / "model.json").read_text()
    numbers, refused = random.Random(0), 0
    for _ in range(300):
        top = holder = json.loads(text)
        for step in ("program", "regions", 0, "blocks", 0, "ops"):
            holder = holder[step]
        (holder,) = (op for op in holder if "regions" in op)
        while True:
            key = numbers.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if numbers.random() < 0.15 or not (
                holder[key] and isinstance(holder[key], list | dict)
            ):
                break
            holder = holder[key]
        holder[key] = numbers.choice([[], {}, None, 0, -1, 39, "1.if", "2.yield"])
        try:
            importers.build(pir.parse(json.dumps(top).encode(), "m"), None)
        except Error:
            refused += 1
    assert refused > 100
