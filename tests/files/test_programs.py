"""Loading inference models, whatever their files are called and however they are damaged."""

import json
import os
import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import (
    Error,
    FormatError,
    MissingFileError,
    UnsupportedOperatorError,
    WeightsError,
)
from gpugraph.fluid.executor import Executor
from gpugraph.formats.paddle import importers, program_desc, programs
from gpugraph.formats.paddle.description import Description
from gpugraph.formats.paddle.programs import load_program
from gpugraph.formats.weights import streams
from gpugraph.graph.program import Op, Var
from tests.files.saved_cases import results
from tests.support import op_types

GOLDEN = Path(__file__).parents[1] / "golden"
MANIFEST = json.loads((GOLDEN / "manifest.json").read_text(encoding="utf-8"))
MODELS = [case for case in MANIFEST if "model_file" in case]
FP32 = fluid.core.VarDesc.VarType.FP32
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def check(program, name, run=None):
    feeds, expected = (np.load(GOLDEN / f"{name}.{kind}.npz") for kind in ("feeds", "expected"))
    outputs = results(run or program, [feeds[feed] for feed in program.feed_names])
    for out, want in zip(outputs, (expected[f"out{i}"] for i in range(len(expected))), strict=True):
        assert (out.shape, out.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(out, want, rtol=1e-4, atol=1e-5)


def copy_of(name, tmp_path):
    return Path(shutil.copytree(GOLDEN / "inference" / name, tmp_path / "模型 1"))


@pytest.mark.parametrize("case", MODELS, ids=lambda case: case["path"])
def test_golden_models_loaded_folded_and_compiled(place, case):
    program = load_program(GOLDEN / case["path"])
    assert program.feed_names == case["feed_names"]
    assert program.fetch_names == case.get("fetch_names", program.fetch_names)
    folded, _ = gg.fuse_bn(program)
    assert "batch_norm" not in op_types(folded)
    for run in (program, folded, gg.compile(program)):
        check(program, case["path"], run)


@pytest.mark.parametrize("case", MODELS, ids=lambda case: case["path"])
def test_golden_models_have_their_files_and_values(case):
    folder = GOLDEN / case["path"]
    files, values = programs.find(folder), np.load(GOLDEN / case["values"])
    assert files.model == folder / case["model_file"]
    assert files.parameters == folder / (case["params_file"] or "")
    arrays = files.read()
    assert sorted(arrays) == sorted(values) == sorted(files.tensors())
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, values[name], strict=True)


def test_a_training_program_gives_its_forward_pass(place):
    name = "checkpoints/v18_static"
    assert "adam" in {op.type for op in programs.find(GOLDEN / f"{name}.pdmodel").description.ops}
    program, feeds = load_program(GOLDEN / name), dict(np.load(GOLDEN / f"{name}.feeds.npz"))
    expected = np.load(GOLDEN / f"{name}.expected.npz")["out0"]
    (out,) = Executor(place).run(program, feeds, ["fc_1.tmp_1"])
    np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-5)
    for run in (program, gg.fuse_bn(program)[0], gg.compile(program)):
        loss = run(*feeds.values()).numpy()
        np.testing.assert_allclose(loss, [np.square(expected).mean()], rtol=1e-4)


def test_the_published_model_of_2018(place):
    public = os.environ.get("GPUGRAPH_PUBLIC_GOLDEN") or pytest.skip("no published samples")
    program = load_program(Path(public, "book", "fit_a_line.fluid.tar"))
    for run in (program, gg.fuse_bn(program)[0], gg.compile(program)):
        np.testing.assert_allclose(run(np.ones((1, 13), "float32")).numpy(), [[10.299625]], 1e-6)


@pytest.mark.parametrize("name", ["v18_combined", "v26_resnet", "v33_resnet"])
def test_files_are_known_by_content(tmp_path, name):
    folder = copy_of(name, tmp_path)
    files = programs.find(folder)
    files.parameters.rename(folder / "a.json")
    files.model.rename(folder / "b.bin")
    (folder / "model.yml").write_text("Model: ResNet\n")
    (folder / "config.json").write_text('{"program": 1}')
    (folder / ".DS_Store").write_bytes(b"\0" * 40)
    archive = shutil.make_archive(tmp_path / "packed", "gztar", tmp_path, folder.name)
    for path in (folder, str(folder / "b.bin"), folder / "a.json", archive):
        check(load_program(path), f"inference/{name}")


def test_a_prefix_or_file_names_choose_among_several(tmp_path):
    folder = copy_of("v26_resnet", tmp_path)
    for file in (GOLDEN / "inference/v18_combined").iterdir():
        shutil.copy(file, folder)
    with pytest.raises(FormatError, match=r"several programs: __model__, model\.pdmodel"):
        load_program(folder)
    check(load_program(folder / "model"), "inference/v26_resnet")
    check(load_program(folder, "__model__", "__params__"), "inference/v18_combined")
    check(load_program(folder, "__model__"), "inference/v18_combined")


@pytest.mark.parametrize("backup", ["__model__.bak", "__model__~"])
def test_a_backup_is_no_second_model(tmp_path, backup):
    folder = copy_of("v18_combined", tmp_path)
    shutil.copy(GOLDEN / "inference/v18_traced/__model__", folder / backup)
    check(load_program(folder), "inference/v18_combined")


def test_two_sets_of_parameters_are_not_guessed_between(tmp_path):
    folder = copy_of("v18_per_var", tmp_path)
    shutil.copy(GOLDEN / "inference/v18_combined/__params__", folder)
    with pytest.raises(FormatError, match=r"params_filename: '\.', '__params__'"):
        load_program(folder)
    check(load_program(folder, params_filename="."), "inference/v18_per_var")


def test_one_parameter_file_is_not_the_model():
    assert programs.find(GOLDEN / "inference/v18_per_var/conv1_weights") is None
    with pytest.raises(FormatError, match="holds no Paddle program"):
        load_program(GOLDEN / "paddlex/weights")


@pytest.mark.parametrize("file", ["model.pdmodel", "model.pdiparams"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-3], "truncated"),
        (lambda data: data + b"\0\0\0", "trailing|damaged"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><title>404</title>", "HTML"),
    ],
)
def test_damaged_files_are_named(tmp_path, file, change, cause):
    path = copy_of("v26_resnet", tmp_path) / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(FormatError, match=f"{file}.*({cause})"):
        load_program(path.parent)


def test_every_missing_or_misshapen_parameter_is_listed(tmp_path):
    folder = copy_of("v18_per_var", tmp_path)
    for name in ("conv1_weights", "fc_0.b_0"):
        with (folder / name).open("wb") as file:
            streams.write_tensor(file, np.zeros(99, "float32"))
    with pytest.raises(WeightsError, match=r"(?s)conv1_weights has shape \[99\].*fc_0.b_0 has"):
        load_program(folder)
    for name in ("conv1_weights", "fc_0.b_0"):
        (folder / name).unlink()
    with pytest.raises(MissingFileError, match=r"conv1_weights, fc_0\.b_0"):
        load_program(folder)


def write_model(folder, ops, stored=()):
    variables = {name: Var(name, (2,), FP32, name in stored) for name in ("x", "y", "z", *stored)}
    description = Description("ProgramDesc", 1008005, ops, variables, ["x"], ["z"])
    folder.mkdir(exist_ok=True)
    (folder / "__model__").write_bytes(program_desc.serialize(description))


def test_unsupported_operators_are_listed_at_once_as_text(tmp_path):
    first, second = (
        Op("warp", {"X": ["x"]}, {"Out": ["y"]}),
        Op("\x1b[2J", {"X": ["y"]}, {"Out": ["z"]}),
    )
    write_model(tmp_path, [first, second])
    with pytest.raises(UnsupportedOperatorError, match=r"__model__.*\\x1b\[2J.*warp"):
        load_program(tmp_path)


def test_a_variable_name_cannot_leave_the_folder(tmp_path):
    with (tmp_path / "outside").open("wb") as file:
        streams.write_tensor(file, np.ones(2, "float32"))
    add = Op("elementwise_add", {"X": ["x"], "Y": ["../outside"]}, {"Out": ["z"]})
    write_model(tmp_path / "model", [add], ["../outside"])
    with pytest.raises(FormatError, match="would leave the folder"):
        load_program(tmp_path / "model")


def test_a_loaded_program_can_be_pickled():
    program = load_program(GOLDEN / "inference/v18_traced")
    check(pickle.loads(pickle.dumps(program)), "inference/v18_traced")


INT32 = st.integers(-(2**31), 2**31 - 1)
FLOAT32 = st.floats(width=32, allow_nan=False)
ATTRIBUTES = st.one_of(
    st.booleans(),
    INT32,
    FLOAT32,
    st.text(max_size=5),
    st.lists(INT32, max_size=3),
    st.integers(-(2**63), 2**63 - 1).map(program_desc.Long),
    st.lists(FLOAT32, max_size=3).map(program_desc.Floats),
)


@seeded
@given(st.dictionaries(st.text(max_size=5), ATTRIBUTES, max_size=4), st.permutations("ab名"))
def test_descriptions_round_trip(attrs, names):
    variables = {name: Var(name, (-1, 3), FP32) for name in names}
    op = Op("any", {"X": names[:2]}, {"Out": names[2:]}, attrs)
    data = program_desc.serialize(
        Description("ProgramDesc", 7, [op], variables, names, names[::-1])
    )
    found = program_desc.parse(data, "file")
    assert (found.version, found.vars, found.feeds, found.fetches) == (
        7,
        variables,
        names,
        names[::-1],
    )
    assert [vars(each) for each in found.ops] == [vars(op)]


PROGRAM = (GOLDEN / "inference/v26_resnet/model.pdmodel").read_bytes()


@seeded
@given(st.integers(0, len(PROGRAM) - 1), st.binary(max_size=3), st.booleans())
def test_altered_programs_give_our_errors_or_a_program(position, junk, cut):
    data = PROGRAM[:position] + junk + (b"" if cut else PROGRAM[position + len(junk) :])
    with suppress(Error):
        description = program_desc.parse(data, "file")
        program = importers.build(description, None)
        assert program.feed_names == description.feeds
