"""Objects in checkpoints are never built, and the files of other tools are named."""

import argparse
import collections
import datetime
import decimal
import enum
import io
import pathlib
import pickle
import struct
import sys
import zipfile

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import Error, FormatError
from gpugraph.formats.weights.unbuilt import Unbuilt
from tests.files.test_pickles import Call

WEIGHT = np.arange(6, dtype="float32").reshape(2, 3)


class Mode(enum.Enum):
    TRAIN = 1


class Settings(dict):
    pass


class Steps(list):
    pass


class Keywords:
    def __getnewargs_ex__(self):
        return (), {"size": 1}


def objects(protocol):
    options, settings = argparse.Namespace(rate=0.1, mean=np.ones(3)), Settings(depth=3)
    options.own = options
    settings["own"] = settings if protocol > 1 else None  # which Python could not write
    for _ in range(50):
        options = argparse.Namespace(inner=options, more=1)
    return {
        "options": options,
        "settings": settings,
        "call": Call(print, ("ran",)),
        "expression": Call(eval, ("print('ran')", {"data": np.zeros(1)})),
        "class": Mode,
        "member": Mode.TRAIN,
        "steps": Steps([1, 2]),
        "keywords": Keywords(),
        "set": {1, 2},
        "frozen": frozenset("ab"),
        "when": datetime.datetime(2020, 1, 1),
        "exact": decimal.Decimal(1),
        "path": pathlib.PurePosixPath("a"),
        "labels": np.array(["cat", "dog"]),
        "ragged": np.array([[1], None], object),
        "records": np.zeros(2, [("a", "i4")]),
        "day": np.datetime64("2020"),
        "generator": np.random.RandomState(0),
    }


@pytest.mark.parametrize("protocol", range(6))
def test_weights_are_read_beside_any_object(tmp_path, protocol, capsys):
    path, others = tmp_path / "m.pdparams", objects(protocol)
    model = Settings({np.str_("weight"): WEIGHT})
    state = {
        "model": model,
        "mean": collections.defaultdict(list, all=WEIGHT),
        "epoch": 3,
        "by mode": {Mode.TRAIN: 1},
        **others,
    }
    path.write_bytes(pickle.dumps(state, protocol))
    with pytest.warns(UserWarning, match=r"not built.* options \(argparse.Namespace\)") as caught:
        weights = gg.read_weights(path)
    assert len(caught) == 1
    assert list(weights) == ["model.weight", "mean.all"]
    np.testing.assert_array_equal(weights["model.weight"], WEIGHT)
    with pytest.warns(UserWarning, match="not built"):
        loaded, _ = gg.load_dygraph(path)
    assert (loaded["epoch"], type(loaded["model"])) == (3, dict)
    assert [name for name, value in loaded.items() if isinstance(value, Unbuilt)] == list(others)
    with pytest.raises(AttributeError, match=r"Namespace, not built> has no 'rate'"):
        loaded["options"].rate  # noqa: B018
    assert not capsys.readouterr().out


@pytest.mark.parametrize("value", [b"cthis\nd\n", b"(ithis\nd\n", b"(cthis\nd\no"])
def test_nothing_is_imported(tmp_path, value):
    (tmp_path / "m.pdparams").write_bytes(b"(dVa\n" + value + b"s.")
    with pytest.warns(UserWarning, match=r"a \(this\.d\)"):
        assert gg.read_weights(tmp_path / "m.pdparams") == {}
    assert "this" not in sys.modules


@pytest.mark.filterwarnings("ignore:.*not built")
def test_a_placeholder_is_no_weight(tmp_path, on_cpu):
    path, layer = tmp_path / "m.pdparams", gg.fluid.Linear(2, 3)
    path.write_bytes(pickle.dumps({"weight": WEIGHT, "bias": Keywords()}))
    with pytest.raises(Error, match="bias"):
        layer.set_dict(gg.load_dygraph(path)[0])
    with pytest.raises(Error, match="bias"):
        gg.load_weights(layer, path)
    path.write_bytes(pickle.dumps(argparse.Namespace(weight=WEIGHT)))
    with pytest.raises(FormatError, match=r"one Python object \(argparse.Namespace\)"):
        gg.read_weights(path)


def torch_archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return file.getvalue()


@pytest.mark.parametrize("load", [gg.read_weights, gg.load_program, gg.load_dygraph])
@pytest.mark.parametrize(
    ("name", "start", "kind"),
    [
        ("model", struct.pack("<H16sQ", 2, b"v2.10", 64), "a Paddle-Lite model"),
        ("model", struct.pack("<H16sQ", 0, b"8c3f1a2", 64), "a Paddle-Lite model"),
        ("param.nb", struct.pack("<Q", 7), "a Paddle-Lite model"),
        ("model", b"\x08\x07\x12\x07pytorch", "an ONNX model"),
        ("m.pdparams", torch_archive(), "a PyTorch file"),
        ("m.pdparams", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a PyTorch file"),
        ("model", b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
        ("model", b"\x1c\0\0\0TFL3", "a TensorFlow Lite model"),
        ("model", b"Rar!\x1a\x07\0", "a RAR archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_tool_is_named(tmp_path, load, name, start, kind):
    (tmp_path / name).write_bytes(start + bytes(128))
    with pytest.raises(FormatError, match=f"{name} is {kind}.*which gpugraph does not read"):
        load(tmp_path / name)


def test_a_folder_with_only_such_a_file(tmp_path):
    (tmp_path / "model.nb").write_bytes(struct.pack("<H16sQ", 2, b"v2.10", 64))
    for load in (gg.read_weights, gg.load_program):
        with pytest.raises(FormatError, match="Paddle-Lite"):
            load(tmp_path)
