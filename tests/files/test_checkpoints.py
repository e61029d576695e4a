import copy
import os
import pickle
import shutil
import subprocess

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors
from gpugraph.fluid.dygraph import Linear, Sequential
from gpugraph.fluid.dygraph.checkpoint import load_dygraph, save_dygraph
from gpugraph.formats.weights import pickles
from gpugraph.formats.weights.checkpoints import NAME_TABLE, StateDict
from gpugraph.formats.weights.loading import write_weights
from tests.files.stored import (
    CASES,
    GOLDEN,
    GoldenNet,
    as_values,
    assert_same,
    recorded,
    values,
)
from tests.support import as_trained, normal

LAYOUTS = ("checkpoint", "checkpoint_binary")
CHECKPOINTS = [path for path, case in CASES.items() if case["layout"] in LAYOUTS]
NETS = [path for path, case in CASES.items() if case["content"].startswith(("Net;", "Net,"))]


def arrays_of(state):
    return {key: value for key, value in (state or {}).items() if isinstance(value, np.ndarray)}


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_golden_checkpoints_load_and_survive_saving(case, tmp_path):
    loaded = load_dygraph(GOLDEN / case)
    for state in loaded:
        if state is not None:
            save_dygraph(state, tmp_path / "again")
    for parameters, optimizer in (loaded, load_dygraph(tmp_path / "again.pdopt")):
        assert_same(parameters, recorded(case, prefix="pdparams/"))
        assert_same(arrays_of(optimizer), recorded(case, prefix="pdopt/"))
        assert NAME_TABLE not in (optimizer or {})
        if CASES[case]["layout"] == "checkpoint" and "name_table" in CASES[case]:
            assert parameters.names == optimizer.names == CASES[case]["name_table"]


def test_a_static_programs_checkpoint():
    case = "checkpoints/v18_static"
    parameters, optimizer = load_dygraph(GOLDEN / case)
    assert_same(parameters | optimizer, recorded(case))
    assert_same(gg.read_weights(GOLDEN / case), parameters)
    assert_same(gg.read_weights(GOLDEN / f"{case}.pdopt"), optimizer)


@pytest.mark.parametrize("built_before", [0, 2])
@pytest.mark.parametrize("case", NETS)
def test_a_loaded_network_computes_what_paddle_did(on_cpu, case, built_before):
    *_, net = (GoldenNet() for _ in range(built_before + 1))
    net.set_dict(load_dygraph(GOLDEN / case)[0])
    net.eval()
    feeds = recorded(case, "feeds")
    found = net(gg.to_variable(feeds.get("x", feeds.get("feed_0"))))
    np.testing.assert_allclose(found, recorded(case, "expected")["out0"], rtol=1e-4, atol=1e-5)
    assert net.conv2.weight._stored_name == "conv2d_1.w_0"


@pytest.mark.parametrize(("case", "epoch"), [("v26_nested", 28), ("v33_nested", 35)])
def test_nested_checkpoints(on_cpu, case, epoch):
    state, optimizer = load_dygraph(GOLDEN / "checkpoints" / case)
    layer, expected = Linear(2, 3), recorded(f"checkpoints/{case}")
    layer.set_dict(state["model"])
    assert_same(values(layer), expected)
    np.testing.assert_array_equal(state["raw"], expected["bias"])
    assert (state["epoch"], optimizer) == (epoch, None)


def test_a_round_trip(place, tmp_path):
    source, target = as_trained(GoldenNet()), GoldenNet()
    path = tmp_path / "new földer" / "模型 v1.2"
    save_dygraph(source.state_dict(), path)
    assert os.listdir(path.parent) == ["模型 v1.2.pdparams"]
    state, optimizer = load_dygraph(f"{path}.pdparams", keep_name_table=True)
    assert state[NAME_TABLE] == {key: p.name for key, p in source.state_dict().items()}
    assert optimizer is None
    target.set_dict(state)
    assert_same(values(target), values(source))
    save_dygraph({"model": source.state_dict(), "epoch": 3}, tmp_path / "nested.pdparams")
    assert_same(load_dygraph(tmp_path / "nested")[0]["model"], values(source))


def test_the_suffix(on_cpu, tmp_path):
    state, arrays = Linear(2, 3).state_dict(), {"a": normal(2)}
    loaded = StateDict(arrays)
    cases = [
        (state, "m.pdopt", "m.pdparams"),
        ({"step": 1, **state}, "m", "m.pdparams"),
        (arrays, "m", "m.pdopt"),
        ({"fc.gamma": normal(2), **arrays}, "m", "m.pdparams"),
        (arrays, "m.pdparams", "m.pdparams"),
        (loaded, "m", "m.pdparams"),
        (StateDict(kind="optimizer").copy(), "m.pdparams", "m.pdopt"),
        (copy.deepcopy(StateDict(kind="optimizer")) | state, "m", "m.pdopt"),
        ({"w_moment1_0": normal(2), "epoch": 3}, "m", "m.pdopt"),
        ({"epoch": 3}, "m", "m.pdopt"),
    ]
    for number, (given, name, written) in enumerate(cases):
        save_dygraph(given, tmp_path / str(number) / name)
        assert os.listdir(tmp_path / str(number)) == [written]
    parameters, optimizer = load_dygraph(tmp_path / "6" / "m")
    assert (parameters, optimizer, optimizer.kind) == ({}, {}, "optimizer")


def test_a_failed_save_keeps_the_old_file(on_cpu, tmp_path):
    layer, path = Linear(2, 3), tmp_path / "m"
    save_dygraph(layer.state_dict(), path)
    for state, name, error, message in (
        (layer.state_dict() | {"hook": print}, path, TypeError, "cannot store 'hook'"),
        ({}, path, AssertionError, "empty"),
        (layer.state_dict(), f"{tmp_path}/", AssertionError, "no file name"),
        (path, layer.state_dict(), TypeError, "a state dict and then a path"),
    ):
        with pytest.raises(error, match=message):
            save_dygraph(state, name)
    assert os.listdir(tmp_path) == ["m.pdparams"]
    assert_same(load_dygraph(path)[0], values(layer))


def test_what_is_no_checkpoint(tmp_path):
    for error in (ValueError, RuntimeError, FileNotFoundError):
        with pytest.raises(error, match=r"missing\.pdparams"):
            load_dygraph(tmp_path / "missing")
    with pytest.raises(RuntimeError, match="read_weights"):
        load_dygraph(GOLDEN / "inference/v18_combined")
    (tmp_path / "m.pdparams").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(errors.FormatError, match="Git LFS pointer"):
        load_dygraph(tmp_path / "m")


def test_jit_folders_take_their_names_from_the_program(tmp_path):
    folder = shutil.copytree(GOLDEN / "inference/v20beta", tmp_path / "m")
    info_path, stored = folder / "__variables.info__", recorded("inference/v20beta")
    info = pickles.load(info_path)
    expected = {info[name]["structured_name"]: array for name, array in stored.items()}
    (folder / "__model__").rename(tmp_path / "aside")
    assert_same(load_dygraph(folder)[0], expected)
    (tmp_path / "aside").rename(folder / "__model__")
    info["a_pruned.w_0"] = {"structured_name": "pruned"}
    del info["linear_0.b_0"]["structured_name"]
    info_path.write_bytes(pickle.dumps(info, 2))
    expected["linear_0.b_0"] = expected.pop("fc.bias")
    assert_same(load_dygraph(folder)[0], expected)
    state, _ = load_dygraph(GOLDEN / "inference/v26_resnet/model")
    np.testing.assert_equal(state["fc.bias"], recorded("inference/v26_resnet")["linear_0.b_0"])


def test_bfloat16_is_set_exactly_and_never_taken_for_float16(on_cpu):
    bits = load_dygraph(GOLDEN / "checkpoints/v33_dtypes")[0]["bfloat16"]
    layer = Linear(2, 3, bias_attr=False)
    layer.set_dict({"weight": bits})
    assert_same(values(layer), as_values({"weight": bits}))
    with pytest.raises(errors.WeightsError, match="expected float16"):
        Linear(2, 3, bias_attr=False, dtype="float16").set_dict(StateDict({"weight": bits}))


def test_parameters_know_their_outermost_path(on_cpu):
    inner = Sequential(Linear(1, 1))
    Sequential(("body", inner)).state_dict()
    assert next(inner.named_parameters("a.b.c"))[0] == "a.b.c.0.weight"
    assert [p._structured_name for p in inner.parameters()] == ["body.0.weight", "body.0.bias"]


def test_an_array_too_large_for_the_protocol_is_split(tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "LARGEST_ARRAY", 100)
    arrays = {"large": normal(7, 9), "small": normal(25)}
    save_dygraph(arrays, tmp_path / "m.pdparams")
    stored = pickles.load(tmp_path / "m.pdparams")
    assert "large@@.5" in stored
    assert_same(load_dygraph(tmp_path / "m")[0], arrays)
    del stored["large@@.5"]
    (tmp_path / "m.pdparams").write_bytes(pickle.dumps(stored, 4))
    with pytest.raises(errors.FormatError, match="slice of the split parameter 'large'"):
        load_dygraph(tmp_path / "m")


IN_PADDLE = """
import numpy as np, paddle
x = np.load("x.npy")
if paddle.__version__ < "2":
    from paddle.fluid import dygraph as D
    D.enable_dygraph()
    net = D.Sequential(D.Conv2D(3, 4, 3), D.BatchNorm(4))
    load, tensor = lambda name: D.load_dygraph(name)[0], D.to_variable
    optimizer = D.load_dygraph("net")[1]
else:
    net = paddle.nn.Sequential(paddle.nn.Conv2D(3, 4, 3), paddle.nn.BatchNorm2D(4))
    load, tensor = lambda name: paddle.load(name + ".pdparams"), paddle.to_tensor
    optimizer = paddle.load("net.pdopt")
net.set_dict(load("net"))
net.eval()
assert optimizer["LR_Scheduler"] == {"step_num": 3, "rate": 0.5}
found = dict(load("odd"), out=net(tensor(x)), moment=optimizer["moment"])
np.savez("found", **{k: v.numpy() if hasattr(v, "numpy") else v for k, v in found.items()})
"""


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["PADDLE_PYTHON", "PADDLE2_PYTHON", "PADDLE3_PYTHON"])
def test_paddle_loads_our_checkpoints(on_cpu, variable, tmp_path):
    python = os.environ.get(variable) or pytest.skip(f"{variable} is not set")
    dygraph, x = gg.fluid.dygraph, normal(2, 3, 5, 5)
    net = as_trained(Sequential(dygraph.Conv2D(3, 4, 3), dygraph.BatchNorm(4)))
    state = {"moment": gg.to_variable(x), "LR_Scheduler": {"step_num": 3, "rate": np.float32(0.5)}}
    odd = {"größe": normal(3, 4).T, "empty": normal(0, 3), "flags": x > 0, "ids": np.arange(9)}
    save_dygraph(net.state_dict(), tmp_path / "net")
    save_dygraph(state, tmp_path / "net")
    write_weights(tmp_path / "odd.pdparams", odd)
    np.save(tmp_path / "x.npy", x)
    subprocess.run([python, "-c", IN_PADDLE], cwd=tmp_path, check=True)
    with np.load(tmp_path / "found.npz") as arrays:
        found = dict(arrays)
    np.testing.assert_allclose(found.pop("out"), net(gg.to_variable(x)), rtol=1e-4, atol=1e-5)
    assert_same(found, odd | {"moment": x})
