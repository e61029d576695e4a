"""A save over other files gives the new model and harms nothing else, even if it is killed."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
from functools import partial

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import ArgumentError, DTypeError, FormatError
from gpugraph.fluid.dygraph import Linear, jit
from gpugraph.formats import files
from gpugraph.formats.paddle import programs
from gpugraph.formats.weights.loading import write_weights
from tests.files.commands import contents, fails, succeeds
from tests.files.stored import GOLDEN, assert_same
from tests.support import Net, normal

pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

X = np.ones((1, 1), "float32")
LAYOUTS = ("combined", "traced", "jit")


def saver(layout, number):
    """Saves a model that gives `number` times twice itself; any mix of two gives something else."""
    with fluid.unique_name.guard():
        net = Net(lambda net, x: net.fc(x) * number, fc=Linear(1, 1))
    net.fc.weight.set_value(X * number)
    net.fc.bias.set_value(X[0] * number)
    traced = jit.TracedLayer.trace(net, [gg.to_variable(X)])[1]
    return {
        "combined": traced.program.save,
        "modern": lambda folder: traced.program.save(folder / "m.pdmodel"),
        "traced": traced.save_inference_model,
        "jit": partial(jit.save, net, input_spec=[X]),
    }[layout]


def result(folder):
    executor = fluid.Executor(gg.CPUPlace())
    with fluid.scope_guard(fluid.Scope()):
        program, feeds, fetches = fluid.io.load_inference_model(folder, executor)
        found = executor.run(program, {feeds[0]: X}, fetches)[0].item()
    assert float(gg.load_program(folder)(X)) == found
    assert {2 * w.item() ** 2 for w in gg.read_weights(folder).values()} == {found}
    return found


def killed(work, calls):
    """Whether `work` was killed, just before it changed a name for the `calls`-th time."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    count = itertools.count()

    def counted(call, *args, **kwargs):
        if next(count) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*args, **kwargs)

    try:
        for name in ("replace", "unlink", "link", "symlink", "mkdir", "rmdir"):
            setattr(os, name, partial(counted, getattr(os, name)))
        work()
        os._exit(0)
    finally:
        os._exit(1)


def killed_saves(root, old, new):
    """A folder for each point at which the save of 18 over 8 can be killed."""
    saver(old, 2.0)(root / "old")
    save = saver(new, 3.0)
    for calls in itertools.count():
        folder = shutil.copytree(root / "old", root / str(calls))
        if not killed(partial(save, folder), calls):
            return
        yield folder


@pytest.mark.parametrize(("old", "new"), list(itertools.product(LAYOUTS, repeat=2)))
def test_every_layout_over_every_other(tmp_path, old, new):
    saver(old, 2.0)(tmp_path / "used")
    for folder in (tmp_path / "used", tmp_path / "fresh"):
        gg.save_dygraph({"w": X}, folder / "logs" / "best")
        (folder / "notes.txt").write_text("mine")
        shutil.copy(GOLDEN / "paddlex" / "weights" / "fc_weights", folder)
        saver(new, 3.0)(folder)
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh")
    assert result(tmp_path / "used") == 18


@pytest.mark.parametrize(("name", "stays"), [("best_params_backup", True), ("params", False)])
def test_renamed_parameters_stay_unless_loaders_look_for_the_name(tmp_path, name, stays):
    saver("combined", 2.0)(tmp_path)
    (tmp_path / "__params__").rename(tmp_path / name)
    saver("combined", 3.0)(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["__model__", "__params__", *[name] * stays]
    assert result(tmp_path) == 18


@pytest.mark.parametrize(("old", "new"), list(itertools.product(LAYOUTS, repeat=2)))
def test_a_copy_of_the_program_blocks_no_save(tmp_path, old, new):
    saver(old, 2.0)(tmp_path)
    copy = shutil.copy(tmp_path / "__model__", tmp_path / "__model__.bak")
    for layout in (old, new, old, new):
        saver(layout, 3.0)(tmp_path)
    copy.unlink()
    assert result(tmp_path) == 18


def test_the_names_of_a_former_paddle_2_model_are_removed(tmp_path):
    shutil.copytree(GOLDEN / "inference" / "v26_resnet", tmp_path, dirs_exist_ok=True)
    gg.load_program(tmp_path).save(tmp_path / "model.pdmodel")
    assert sorted(os.listdir(tmp_path)) == ["model.pdiparams", "model.pdmodel"]


@pytest.mark.parametrize(
    ("old", "renamed", "new"),
    [("combined", "model", "combined"), ("traced", "model", "traced"), ("traced", ".gone", "jit")],
)
def test_weights_that_are_not_the_former_models_are_never_harmed(tmp_path, old, renamed, new):
    saver(old, 2.0)(tmp_path)
    (tmp_path / "__model__").rename(tmp_path / renamed)
    before = contents(tmp_path)
    with pytest.raises(ArgumentError, match="belongs to"):
        saver(new, 3.0)(tmp_path)
    assert contents(tmp_path) == before


def test_the_program_of_a_static_checkpoint_is_not_replaced(tmp_path):
    for suffix in (".pdmodel", ".pdparams"):
        shutil.copy(GOLDEN / "checkpoints" / f"v18_static{suffix}", tmp_path / f"m{suffix}")
    with pytest.raises(ArgumentError, match="program of the checkpoint"):
        saver("modern", 2.0)(tmp_path)


def test_models_under_other_names_stay(tmp_path):
    saver("modern", 2.0)(tmp_path)
    for layout in (*LAYOUTS, "combined"):
        saver(layout, 3.0)(tmp_path)
    assert float(gg.load_program(tmp_path / "m")(X)) == 8
    assert float(gg.load_program(tmp_path, "__model__", "__params__")(X)) == 18


def test_a_link_to_the_weights_of_another_model_is_not_written_through(tmp_path):
    saver("combined", 2.0)(tmp_path / "base")
    (tmp_path / "copy").mkdir()
    for name in ("__model__", "__params__"):
        (tmp_path / "copy" / name).symlink_to(f"../base/{name}")
    saver("combined", 3.0)(tmp_path / "copy")
    assert (result(tmp_path / "base"), result(tmp_path / "copy")) == (8, 18)


@pytest.mark.parametrize(
    ("old", "new"), [("modern",) * 2, ("traced", "jit"), ("combined", "traced")]
)
def test_a_kill_leaves_one_whole_model_and_the_next_save_clears_up(tmp_path, old, new):
    results = []
    for folder in killed_saves(tmp_path, old, new):
        results.append(result(folder))
        write_weights(folder / "next.npz", {"x": X})
        assert not [path for path in folder.iterdir() if path.name[0] == "." or path.is_symlink()]
        assert result(folder) == results[-1]
    assert results == sorted(results)
    assert set(results) == {8, 18}


def test_a_kill_where_there_are_no_links_leaves_no_mix(tmp_path, monkeypatch):
    def refused(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refused)
    results = set()
    for folder in killed_saves(tmp_path, "traced", "jit"):
        if (folder / "__model__").exists():
            results.add(result(folder))
        write_weights(folder / "next.npz", {"x": X})
        results.add(result(folder))
    assert results == {8, 18}


IN_PADDLE = """
import os, sys, numpy as np, paddle.fluid as fluid
executor = fluid.Executor(fluid.CPUPlace())
for folder in sys.argv[1:]:
    combined = "__params__" if os.path.exists(folder + "/__params__") else None
    program, feeds, fetches = fluid.io.load_inference_model(folder, executor, None, combined)
    print(executor.run(program, {feeds[0]: np.ones((1, 1), "float32")}, fetches)[0].item())
"""


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [("traced", "combined"), ("traced", "traced")])
def test_paddle_finds_one_whole_model_after_a_kill(tmp_path, old, new):
    python = os.environ.get("PADDLE_PYTHON") or pytest.skip("PADDLE_PYTHON is not set")
    printed = subprocess.check_output([python, "-c", IN_PADDLE, *killed_saves(tmp_path, old, new)])
    assert set(map(float, printed.split())) == {8, 18}


def test_the_draft_of_a_live_process_stays(tmp_path):
    with files.writing(tmp_path / "slow") as (file,):
        file.write(b"slow")
        assert not killed(partial(saver("combined", 2.0), tmp_path), -1)
    assert (tmp_path / "slow").read_bytes() == b"slow"


def test_two_processes_that_save_at_once_leave_one_model(tmp_path):
    saves = [saver("traced", 2.0), saver("combined", 3.0)]
    if not (pid := os.fork()):
        try:
            for _ in range(20):
                saves[0](tmp_path)
            os._exit(0)
        finally:
            os._exit(1)
    for _ in range(20):
        saves[1](tmp_path)
    assert os.waitpid(pid, 0)[1] == 0
    assert result(tmp_path) in (8, 18)
    assert len(os.listdir(tmp_path)) in (2, 3)


def test_a_save_between_reading_the_program_and_its_weights_is_noticed(tmp_path):
    saver("combined", 2.0)(tmp_path)
    model = programs.find(tmp_path)
    saver("combined", 3.0)(tmp_path)
    with pytest.raises(FormatError, match="saved anew"):
        model.program()


def test_fuse_bn_spares_other_models_and_its_source(tmp_path):
    for layout in ("combined", "modern", "traced"):
        saver(layout, 2.0)(folder := tmp_path / layout)
        for source in ("weights", "saved"):
            assert "name a new folder" in fails("fuse-bn", GOLDEN / "paddlex" / source, folder)
    (folder := tmp_path / "combined").joinpath("__params__").rename(folder / "weights.bin")
    assert "its own result" in fails("fuse-bn", folder / "weights.bin", folder)
    succeeds("fuse-bn", folder, tmp_path / "traced", "--place", "cpu")
    assert sorted(os.listdir(tmp_path / "traced")) == ["__model__", "__params__"]


# Suffixes


@pytest.fixture
def run(tmp_path):
    for suffix in (".pdparams", ".pdopt"):
        shutil.copy(GOLDEN / "checkpoints" / f"v18_py3_adam{suffix}", tmp_path / f"run{suffix}")
    return tmp_path / "run"


def test_plain_dicts_replace_the_file_that_they_came_from(run):
    weights, state = gg.load_dygraph(run)
    optimizer = run.with_suffix(".pdopt").read_bytes()
    pruned = {key: 0 * array for key, array in weights.items() if "bn" not in key}
    gg.save_dygraph(pruned, run)
    assert run.with_suffix(".pdopt").read_bytes() == optimizer
    for edited in (dict(state), {**state, "epoch": 3, "losses": normal(3)}):
        gg.save_dygraph(edited, run)
        assert_same(gg.load_dygraph(run)[0], pruned)
        assert gg.load_dygraph(run)[1].keys() == edited.keys()


def test_a_dict_that_may_be_anything_replaces_nothing(run):
    weights, _ = gg.load_dygraph(run)
    before = contents(run.parent)
    for unclear in ({"epoch": 3}, {"renamed": X}, {"model": weights}, {"new.weight": X}):
        with pytest.raises(ArgumentError, match=r"end the path in \.pdparams or \.pdopt"):
            gg.save_dygraph(unclear, run)
    assert contents(run.parent) == before


EXTRAS = {
    "accumulators and an array": lambda state, _: {**state, "epoch": np.array([3])},
    "accumulators and a parameter": lambda state, net: {**state, "centres": Linear(1, 1).weight},
    "nested": lambda state, _: {"state": dict(state), "losses": normal(3)},
    "an own accumulator": lambda _, net: {f"{net.weight.name}_trace_0": X},
    "arrays": lambda *_: {"epoch": np.array([3]), "losses": normal(3)},
    "a key of the model's": lambda *_: {"epoch": np.array([3])},
    "numbers": lambda *_: {"best": 0.5},
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("extras", EXTRAS.values(), ids=EXTRAS)
def test_what_paddle_keeps_beside_the_model_is_kept(tmp_path, extras, order):
    net = Linear(1, 1)
    adam = fluid.optimizer.Adam(0.1, parameter_list=net.parameters())
    (loss := net(gg.to_variable(X))).backward()
    adam.minimize(loss)
    states = {**net.state_dict(), "epoch": np.array([3])}, extras(adam.state_dict(), net)
    for state in states[::order] * 2:
        gg.save_dygraph(state, tmp_path / "run")
    assert [set(found) for found in gg.load_dygraph(tmp_path / "run")] == list(map(set, states))


def test_both_states_in_one_dict_go_back_to_their_file(run):
    weights, state = gg.load_dygraph(run)
    gg.save_dygraph({**weights, **state}, f"{run}_all.pdparams")
    gg.save_dygraph({**weights, **state, "epoch": 3}, f"{run}_all")
    assert gg.load_dygraph(f"{run}_all")[0]["epoch"] == 3


def test_an_optimizers_state_does_not_replace_the_only_weights(run):
    weights, state = gg.load_dygraph(run)
    gg.save_dygraph({"model": dict(weights)}, f"{run}_nested")
    with pytest.raises(ArgumentError, match="not clear"):
        gg.save_dygraph(state, f"{run}_nested")


def test_an_optimizers_state_from_a_nested_file_spares_the_weights(run):
    before = run.with_suffix(".pdparams").read_bytes()
    gg.save_dygraph({"state": {"w_velocity_0": gg.to_variable(X)}}, f"{run}_all.pdparams")
    gg.save_dygraph(gg.load_dygraph(f"{run}_all")[0]["state"], run)
    assert run.with_suffix(".pdparams").read_bytes() == before


def in_upper_case(folder):
    for path in list(folder.iterdir()):
        stem, dot, suffixes = path.name.partition(".")
        path.rename(folder / f"{stem}{dot}{suffixes.upper()}")
    return folder


def test_a_checkpoint_in_upper_case(run):
    weights, state = gg.load_dygraph(run)
    everything = fluid.io.load_program_state(run)
    folder = in_upper_case(run.parent)
    for path in (run, f"{run}.PDPARAMS", f"{run}.PDOPT", folder):
        assert_same(gg.load_dygraph(path)[0], weights)
        assert gg.load_dygraph(path)[1].keys() == state.keys()
    assert_same(fluid.io.load_program_state(f"{run}.PDPARAMS"), everything)
    gg.save_dygraph({"w": X}, f"{run}.PDPARAMS")
    gg.save_dygraph(state, run)
    assert sorted(os.listdir(folder)) == ["run.PDOPT", "run.PDPARAMS"]
    assert_same(gg.read_weights(run), {"w": X})


@pytest.mark.parametrize("name", ["v26_resnet", "v33_resnet"])
def test_a_model_in_upper_case(tmp_path, name):
    source = GOLDEN / "inference" / name
    folder = in_upper_case(shutil.copytree(source, tmp_path / "m"))
    for path in (folder, folder / "model", folder / "model.PDIPARAMS"):
        assert_same(gg.read_weights(path), gg.read_weights(source))
        if name == "v26_resnet":  # the other has no structured names
            assert_same(gg.load_dygraph(path)[0], gg.load_dygraph(source)[0])
        assert gg.load_program(path).fetch_names == gg.load_program(source).fetch_names


def test_commands_write_in_upper_case(tmp_path):
    source = GOLDEN / "inference" / "v18_combined"
    for name, start in {"w.NPZ": b"PK", "w.PDPARAMS": b"\x80", "m.ONNX": b"\x08"}.items():
        succeeds("convert", source, tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    succeeds("fuse-bn", source, tmp_path / "m.PDMODEL", "--place", "cpu")
    assert (tmp_path / "m.PDMODEL").is_file()
    assert (tmp_path / "m.pdiparams").is_file()
    assert "cannot write a model" in fails("fuse-bn", source, tmp_path / "m.SAFETENSORS")
    (tmp_path / "A.PY").write_text("import paddle.fluid")
    assert "0 problems in 1 file" in succeeds("check", tmp_path)


def test_integers_are_not_stored_where_they_would_be_read_as_bfloat16(tmp_path):
    with pytest.raises(DTypeError, match="uint16 means bfloat16"):
        write_weights(tmp_path / "ids.pdparams", {"ids": np.arange(3, dtype="uint16")})
