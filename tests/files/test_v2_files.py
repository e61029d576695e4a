"""v2's containers: round trips, the forms that people have them in, and damage."""

import bz2
import gzip
import io
import shutil
import struct
import tarfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpugraph as gg
from gpugraph import v2
from gpugraph.errors import Error, FormatError, WeightsError
from gpugraph.formats.v2 import containers, merged, tars
from gpugraph.formats.v2.config import V2
from gpugraph.formats.weights.loading import read_weights
from gpugraph.v2 import layer

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def network(classes=3):
    v2.reset_parser()
    conv = layer.img_conv(v2.data_layer("x", 16), 3, 2, num_channels=1, padding=1)
    return layer.fc(layer.img_pool(layer.batch_norm(conv), 2, stride=2), classes)


def packed(parameters):
    file = io.BytesIO()
    parameters.to_tar(file)
    return file.getvalue()


def record(values, layout=0):
    return struct.pack("<iIQ", layout, values.itemsize, values.size) + values.tobytes()


@pytest.fixture
def parameters():
    gg.seed(0)
    return v2.parameters.create(network())


@pytest.fixture
def model(parameters, tmp_path):
    parameters.to_tar(tmp_path / "p.tar.gz")
    v2.merge_v2_model(network(), tmp_path / "p.tar.gz", tmp_path / "model")
    return tmp_path / "model"


def test_a_merged_file_is_the_configuration_and_then_the_records(parameters, model):
    config = v2.Topology(network()).proto()
    text, values = config.SerializeToString(), [parameters[p.name] for p in config.parameters]
    assert model.read_bytes() == struct.pack("<q", len(text)) + text + b"".join(map(record, values))
    np.testing.assert_equal(read_weights(model), dict(parameters))


@pytest.mark.parametrize(
    "form", ["plain", "gzip", "bzip2", "unpacked", "zip", "repacked", "trainer"]
)
def test_parameters_are_taken_in_every_form(parameters, model, tmp_path, form):
    source, folder = tmp_path / "my 参数", tmp_path / "outer" / "inner"
    folder.mkdir(parents=True)
    with tarfile.open(fileobj=io.BytesIO(packed(parameters))) as archive:
        for member in archive:
            if form != "trainer" or not member.name.endswith(".protobuf"):
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (folder / "done").touch()
    if form in ("unpacked", "trainer"):
        source = folder.parent
    elif form in ("zip", "repacked"):
        source = shutil.make_archive(
            str(source), "zip" if form == "zip" else "gztar", folder.parent
        )
    else:
        squeeze = {"plain": bytes, "gzip": gzip.compress, "bzip2": bz2.compress}[form]
        source.write_bytes(squeeze(packed(parameters)))
    v2.merge_v2_model(network(), source, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == model.read_bytes()
    expected = {
        n: parameters[n].reshape(1, -1) if form == "trainer" else parameters[n] for n in parameters
    }
    np.testing.assert_equal(read_weights(source), expected)


def test_parameters_go_through_open_files(parameters, tmp_path):
    with gzip.open(tmp_path / "p.gz", "wb") as file:
        parameters.to_tar(file)
    for opener in (gzip.open, open):
        with opener(tmp_path / "p.gz", "rb") as file:
            np.testing.assert_equal(dict(v2.Parameters.from_tar(file)), dict(parameters))
    with open(tmp_path / "p.gz") as file, pytest.raises(TypeError, match="binary mode"):
        v2.Parameters.from_tar(file)
    name, file = "___fc_layer_0__.wbias", io.BytesIO()
    parameters.deserialize(name, io.BytesIO(record(np.arange(3.0))))
    parameters.serialize(name, file)
    assert file.getvalue() == record(np.arange(3, dtype="<f4"))
    with pytest.raises(ValueError, match=r"expected shape \[1, 3\]"):
        parameters[name] = np.zeros(3)
    with pytest.raises(KeyError, match="no parameter 'w'"):
        parameters.get("w")


def test_init_from_tar_is_all_or_nothing(parameters):
    other = v2.parameters.create(network(5))
    before = dict(other)
    with pytest.raises(WeightsError, match=r"(?s)w0: is \[8, 3\].*wbias: is \[1, 3\]"):
        other.init_from_tar(io.BytesIO(packed(parameters)))
    np.testing.assert_equal(dict(other), before)
    head = {name: before[name] for name in other if "fc" in name}
    other.init_from_tar(io.BytesIO(packed(parameters)), exclude_params=head)
    np.testing.assert_equal(dict(other), dict(parameters) | head)


def test_init_from_a_tar_with_none_of_the_names(parameters):
    renamed = v2.layer.fc(v2.layer.data("x", v2.data_type.dense_vector(2)), 3, name="renamed")
    with pytest.raises(WeightsError, match="has none of these parameters"):
        v2.parameters.create(renamed).init_from_tar(io.BytesIO(packed(parameters)))


def test_a_tar_is_compressed_whatever_the_case_of_its_suffix(parameters, tmp_path):
    parameters.to_tar(tmp_path / "P.TAR.GZ")
    assert (tmp_path / "P.TAR.GZ").read_bytes().startswith(b"\x1f\x8b")


def test_a_failed_merge_lists_every_misfit_and_keeps_the_old_file(model, tmp_path):
    before = model.read_bytes()
    with pytest.raises(WeightsError, match=r"(?s)0__.w0: is \[8, 3\].*1__.w0: missing"):
        v2.merge_v2_model(layer.fc(network(4), 2), tmp_path / "p.tar.gz", model)
    v2.reset_parser()
    with pytest.raises(WeightsError, match=r"\[8, 3\], but the network needs \[3, 8\]"):
        v2.merge_v2_model(layer.fc(v2.data_layer("x", 3), 8), tmp_path / "p.tar.gz", model)
    with pytest.raises(ValueError, match="would replace its parameters"):
        v2.merge_v2_model(network(), tmp_path / "p.tar.gz", tmp_path / "p.tar.gz")
    assert model.read_bytes() == before


def test_the_cpp_mergers_file_with_doubles_and_a_transposed_weight(tmp_path):
    v2.reset_parser()
    net = layer.fc(v2.data_layer("x", 2), 3, v2.activation.Linear(), bias_attr=False)
    text = V2.TrainerConfig(model_config=v2.Topology(net).proto()).SerializeToString() + b"\x1a\0"
    weight = np.arange(6.0).reshape(2, 3)
    (tmp_path / "m").write_bytes(struct.pack("<q", len(text)) + text + record(weight.T, layout=1))
    result = v2.load_merged_model(tmp_path / "m")(np.eye(2, dtype="float32"))
    np.testing.assert_array_equal(result.numpy(), weight)
    (tmp_path / "w").write_bytes(record(weight.T, layout=1))
    with pytest.raises(FormatError, match="MKL-DNN"):
        containers.read(tmp_path / "w")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data + b"\0", "1 trailing bytes"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: struct.pack("<q", 2**60) + data[8:], "needs 1152921504606846976 bytes"),
        (lambda data: data[:-28] + b"\7" + data[-27:], "unknown record format 7"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_damage_is_named(model, change, message):
    model.write_bytes(change(model.read_bytes()))
    with pytest.raises(FormatError, match=message) as caught:
        v2.load_merged_model(model)
    assert str(model) in str(caught.value)


names = st.text("ab_. 卷é", min_size=1, max_size=120).map("w{}".format)
shapes = st.lists(st.integers(1, 9), min_size=1, max_size=3)


@seeded
@given(st.dictionaries(names, shapes, max_size=4))
def test_tars_come_back_as_they_were(wanted):
    rng, file = np.random.default_rng(0), io.BytesIO()
    arrays = {name: rng.normal(size=shape).astype("float32") for name, shape in wanted.items()}
    configs = [V2.ParameterConfig(name=n, size=a.size, dims=a.shape) for n, a in arrays.items()]
    tars.write(file, map(tars.Stored, configs, arrays.values()))
    back = v2.Parameters.from_tar(io.BytesIO(file.getvalue() + bytes(1024)))
    assert back.names() == list(arrays)
    np.testing.assert_equal(dict(back), arrays)
    assert packed(back) == file.getvalue()


def test_a_tar_is_refused_wherever_it_is_cut_within_a_parameter(parameters):
    data = packed(parameters)
    # Each of these parameters takes four blocks; a cut between two leaves a whole tar.
    for length in (*range(1, len(data), 97), *range(512, len(data), 512)):
        if length % 2048:
            with pytest.raises(FormatError):
                v2.Parameters.from_tar(io.BytesIO(data[:length]))


def test_a_merged_model_is_refused_wherever_it_is_cut(model):
    data = model.read_bytes()
    for length in range(0, len(data), 7):
        model.write_bytes(data[:length])
        with pytest.raises(FormatError):
            v2.load_merged_model(model)


def altered(data, draw):
    changed = bytearray(data)
    spots = [i for i, byte in enumerate(data) if byte]
    for spot in draw(st.lists(st.sampled_from(spots), min_size=1, max_size=3)):
        changed[spot] = draw(st.integers(0, 255))
    return bytes(changed)


@seeded
@given(st.data(), st.sampled_from([bytes, lambda data: gzip.compress(data, mtime=0)]))
def test_an_altered_tar_is_refused_or_keeps_its_shapes(parameters, data, squeeze):
    try:
        back = v2.Parameters.from_tar(io.BytesIO(altered(squeeze(packed(parameters)), data.draw)))
    except FormatError:
        return
    assert {n: back[n].size for n in back} == {n: parameters[n].size for n in parameters}


@seeded
@given(st.data())
def test_an_altered_merged_model_is_refused_or_runs(model, tmp_path, data):
    (tmp_path / "altered").write_bytes(altered(model.read_bytes(), data.draw))
    try:
        program = merged.load(tmp_path / "altered")
    except Error:
        return
    if program is not None:
        assert program(np.ones((2, 16), "float32")).shape == [2, 3]
