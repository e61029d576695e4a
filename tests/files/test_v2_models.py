"""v2 networks: their configurations against v2's own, and their results against float64."""

import io
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

import gpugraph as gg
from gpugraph import v2
from gpugraph.errors import ArgumentError, ShapeError, UnsupportedOperatorError
from gpugraph.formats.paddle.programs import load_program
from gpugraph.formats.v2 import containers, merged
from gpugraph.formats.v2.config import V2
from gpugraph.v2 import activation as A
from gpugraph.v2 import attr, layer, pooling
from tests.files import v2_reference


@pytest.fixture(autouse=True)
def fresh_names():
    v2.reset_parser()


@pytest.fixture
def public():
    folder = os.environ.get("GPUGRAPH_PUBLIC_GOLDEN")
    return Path(folder or pytest.skip("GPUGRAPH_PUBLIC_GOLDEN is not set"))


def image(channels=4, height=7, width=10, name="image"):
    kind = v2.data_type.dense_vector(channels * height * width)
    return layer.data(name, kind, height=height, width=width)


def img_layers(side=256, trans=False):
    x = v2.data_layer("image", side * side)
    conv = layer.img_conv(
        x, (32, 32), 64, num_channels=1, padding=(1, 1), act=A.Linear(), trans=trans
    )
    norm = layer.img_cmrnorm(layer.batch_norm(conv, A.Relu()), 32)
    return [layer.img_pool(conv, 32, pool_type=pooling.Max()), norm]


def layer_activations():
    x = v2.data_layer("input", 100)
    kinds = "Tanh Sigmoid Softmax Identity Linear Exp Relu BRelu SoftRelu STanh Abs Square"
    return [layer.fc(x, 100, getattr(A, k)(), f"layer_{i}") for i, k in enumerate(kinds.split())]


def shared_fc():
    weight, last = (
        attr.Param(n, initial_min=-1, initial_max=1) for n in ("fc_param", "softmax_param")
    )
    bias = attr.Param("bias_param", initial_mean=0, initial_std=0)
    inputs = [v2.data_layer(f"feature_{c}", 200) for c in "ab"]
    hidden = [layer.fc(x, 200, param_attr=weight, bias_attr=bias) for x in inputs]
    return layer.fc(hidden, 10, A.Softmax(), param_attr=[last, last], bias_attr=False)


def util_layers():
    inputs = [v2.data_layer(name, 10) for name in "ab"]
    return [layer.addto(inputs), layer.concat(inputs)]


PUBLISHED = {
    "img_layers": (img_layers, 5),
    "img_trans_layers": (lambda: img_layers(227, trans=True), 5),
    "layer_activations": (layer_activations, 13),
    "shared_fc": (shared_fc, 5),
    "test_maxout": (
        lambda: layer.img_conv(image(1, 48, 48, "data"), 3, 16, padding=1, act=A.Linear()),
        2,
    ),
    "util_layers": (util_layers, 4),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_configurations_equal_those_of_v2s_parser(public, name):
    build, count = PUBLISHED[name]
    text = (public / "paddle" / "protostr" / f"{name}.protostr").read_text()
    # The samples go on to layers that we lack; their settings are cut from the text.
    for field in ("evaluators", "maxout_conf", "block_expand_conf"):
        text = text.replace(f"{field} {{", "unknown {")
    theirs = text_format.Parse(text, V2.ModelConfig(), allow_unknown_field=True)
    ours = v2.Topology(build()).proto()
    for parameter in ours.parameters:
        parameter.initial_std = float(f"{parameter.initial_std:.12g}")
    for config in ours.layers:
        if config.type == "norm":
            config.inputs[0].norm_conf.scale = round(config.inputs[0].norm_conf.scale, 12)
    assert list(ours.layers) == theirs.layers[:count]
    assert list(ours.parameters) == theirs.parameters[: len(ours.parameters)]
    if count == len(theirs.layers):
        assert ours.parameters == theirs.parameters
        assert ours.input_layer_names == theirs.input_layer_names
        assert ours.output_layer_names == theirs.output_layer_names


def test_the_published_tar_is_merged_run_and_written_again(public, tmp_path):
    tar = public / "book" / "fit_a_line.tar"
    net = layer.fc(layer.data("x", v2.data_type.dense_vector(13)), 1, A.Linear())
    parameters, again = v2.Parameters.from_tar(tar), io.BytesIO()
    parameters.to_tar(again)
    raw = tar.read_bytes()
    assert again.getvalue() == raw
    configs = v2.Topology(net).proto().parameters
    assert [c.SerializeToString() for c in configs] == [raw[1536:][:48], raw[3584:][:51]]

    v2.merge_v2_model(net, tar, tmp_path / "line")
    assert (tmp_path / "line").read_bytes().endswith(raw[512:][:68] + raw[2560:][:20])
    x = np.random.default_rng(0).normal(size=(3, 13)).astype("float32")
    weight, bias = np.frombuffer(raw, "<f4", 13, 528), np.frombuffer(raw, "<f4", 1, 2576)
    result = v2.load_merged_model(tmp_path / "line")(x).numpy()
    np.testing.assert_allclose(result[:, 0], x.astype("float64") @ weight + bias, rtol=1e-5)


def test_the_published_records_are_read(public):
    folder = public / "paddle" / "records"
    expected = {p.name: np.fromfile(p, "<f4", offset=16).reshape(1, 25) for p in folder.iterdir()}
    np.testing.assert_equal(containers.read(folder), ("v2 parameter folder", expected))
    np.testing.assert_equal(containers.read(folder / "wordvec")[1]["wordvec"], expected["wordvec"])


def residual():
    x = layer.img_conv(image(), 3, 6, padding=1, act=A.Linear())
    x = layer.img_pool(layer.batch_norm(x), 3, stride=2)
    branch = layer.img_conv(x, 3, 6, padding=1, groups=6, act=A.Linear(), bias_attr=False)
    x = layer.addto([x, layer.batch_norm(branch, A.Linear(), epsilon=0.1)], A.Relu())
    x = layer.img_pool(layer.concat([x, branch]), 2, num_channels=12, pool_type=pooling.Avg())
    hidden = layer.batch_norm(layer.fc(layer.dropout(x, 0.25), 8, A.Linear()), bias_attr=False)
    return [layer.fc(hidden, 5, A.Softmax()), x]


def pools():
    x = image()
    return [
        layer.img_pool(
            x,
            3,
            pool_size_y=2,
            stride=2,
            stride_y=3,
            padding=1,
            padding_y=0,
            pool_type=kind(),
            ceil_mode=up,
            exclude_mode=exclude,
        )
        for kind, exclude in [
            *(
                (getattr(pooling, k), None)
                for k in pooling.__all__
                if k.startswith(("Max", "Cudnn"))
            ),
            *((pooling.Avg, exclude) for exclude in (None, True, False)),
        ]
        for up in (False, True)
    ] + [layer.img_pool(x, 11, pool_size_y=8, stride=2, pool_type=pooling.Avg())]


def convolutions():
    x, shared = image(), attr.Param("shared")
    return [
        layer.img_conv(x, (3, 2), 6, stride=(2, 1), padding=(0, 2), dilation=(1, 2), groups=2),
        layer.img_conv(x, 2, 3, shared_biases=False, layer_type="cudnn_conv", act=A.Softmax()),
        layer.img_conv(x, (1, 3), 2, param_attr=shared, layer_attr=attr.Extra(drop_rate=0.3)),
        layer.img_conv(x, (3, 1), 2, param_attr=shared),
        layer.img_conv(layer.fc(x, 32), 3, 2, num_channels=2),
    ]


def transposed_and_normalized():
    x, options = image(), {"trans": True, "act": A.Linear()}
    return [
        layer.img_conv(x, (3, 2), 6, stride=(2, 3), padding=(0, 1), groups=2, **options),
        layer.batch_norm(layer.img_conv(x, 3, 3, padding=1, layer_type="cudnn_convt", **options)),
        *(layer.img_cmrnorm(x, size, scale=2.0, power=0.6) for size in (1, 3, 4, 9)),
        layer.img_pool(layer.img_cmrnorm(layer.img_conv(x, 2, 5), 2, scale=0.5), 2),
    ]


def mixtures():
    x, y = image(), v2.data_layer("vector", 280)
    conv = layer.img_conv(x, 1, 4)
    return [
        layer.fc([conv, y], 3),
        layer.addto([y, conv, y], bias_attr=True),
        layer.concat([conv, y, layer.img_pool(conv, 2)], A.Sigmoid()),
        layer.batch_norm(layer.concat([conv, conv]), num_channels=8),
        layer.batch_norm(conv, use_global_stats=False, batch_norm_type="cudnn_batch_norm"),
        layer.batch_norm(x),
        y,
    ]


def activations():
    wide = layer.fc(v2.data_layer("x", 9), 20, A.Linear())
    for _ in range(6):
        wide = layer.addto([wide, wide])
    kinds = {kind.name: kind for kind in A.Base.__subclasses__()}
    positive = layer.addto(layer.fc(wide, 5), A.Exp())
    return [
        layer.addto(wide if name in ("brelu", "softrelu", "abs") else positive, kinds[name]())
        for name in v2_reference.ACTIVATIONS
    ]


def groups():
    x = v2.networks.simple_img_conv_pool(
        v2.data_layer("x", 144), 3, 4, 2, num_channel=1, pool_stride=2
    )
    return v2.networks.img_conv_group(
        x, [3, 2], 2, conv_with_batchnorm=[True, False], conv_batchnorm_drop_rate=[0.3, 0]
    )


def prepared(model, folder):
    """The program of a ModelConfig with random parameters, inputs, and the outputs to expect."""
    rng, arrays = np.random.default_rng(1), {}
    for config in model.parameters:
        arrays[config.name] = rng.normal(0, 0.3, config.size).astype("float32")
    for config in model.layers:
        if config.type.endswith("batch_norm"):
            arrays[config.inputs[2].input_parameter_name] += 1
            # v2 takes a negative variance for zero.
            arrays[config.inputs[2].input_parameter_name][0] = -1 if config.epsilon > 0.01 else 1
    with (folder / "merged").open("wb") as file:
        merged.write(file, model, arrays)
    sizes = [config.size for config in model.layers if config.type == "data"]
    feeds = [rng.normal(size=(3, size)).astype("float32") for size in sizes]
    return load_program(folder / "merged"), feeds, v2_reference.run(model, arrays, feeds)


def check(results, expected):
    for result, wanted in zip(
        results if isinstance(results, list) else [results], expected, strict=True
    ):
        np.testing.assert_allclose(np.asarray(result), wanted, rtol=1e-4, atol=2e-5)


NETWORKS = [residual, pools, convolutions, mixtures, activations, groups, transposed_and_normalized]


@pytest.mark.parametrize("build", NETWORKS)
def test_merged_models_compute_what_v2_specifies(on_cpu, tmp_path, build):
    model = v2.Topology(build()).proto()
    program, feeds, expected = prepared(model, tmp_path)
    assert program.feed_names == model.input_layer_names
    assert program.fetch_names == model.output_layer_names
    check(program(*feeds), expected)


def test_a_merged_model_is_folded_compiled_and_saved(place, tmp_path):
    program, feeds, expected = prepared(v2.Topology(residual()).proto(), tmp_path)
    folded, report = gg.fuse_bn(program)
    # The branch before the second batch norm has another reader.
    assert (len(report.folded), len(report.left)) == (2, 1)
    folded.save(tmp_path / "saved")
    for runnable in (folded, gg.compile(program), load_program(tmp_path / "saved")):
        check(runnable(*feeds), expected)


def test_a_convolution_may_round_up_and_sum_several_inputs(on_cpu, tmp_path):
    model = v2.Topology(layer.img_conv(image(), 2, 3, stride=3)).proto()
    config = model.layers[1]
    conf = config.inputs[0].conv_conf
    conf.caffe_mode, conf.output_y, conf.output_x, config.size = False, 3, 4, 36
    config.inputs.append(config.inputs[0])
    config.inputs[1].input_parameter_name = model.parameters.add(name="second", size=48).name
    program, feeds, expected = prepared(model, tmp_path)
    check(program(*feeds), expected)


def test_generated_names_are_v2s():
    assert [config.name for config in v2.Topology(groups()).proto().layers] == [
        "x",
        "__conv_pool_0___conv",
        "__conv_pool_0___pool",
        "__conv_0__",
        "__batch_norm_0__",
        "__conv_1__",
        "__pool_0__",
    ]
    assert layer.dropout(image(), 0.5).name == "__dropout_0__"


def test_sequence_softmax_goes_by_the_lod(place, tmp_path):
    net = layer.fc(v2.data_layer("x", 4), 1, A.SequenceSoftmax(), bias_attr=False)
    x = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
    parameters = v2.parameters.create(net)
    parameters.to_tar(tmp_path / "p.tar")
    v2.merge_v2_model(net, tmp_path / "p.tar", tmp_path / "merged")
    program, fed = v2.load_merged_model(tmp_path / "merged"), gg.to_variable(x)
    with pytest.raises(ArgumentError, match="no LoD"):
        program(fed)
    fed.value().get_tensor().set_recursive_sequence_lengths([[2, 0, 3]])
    powers = np.split(np.exp(x.astype(float) @ parameters["___fc_layer_0__.w0"]), [2])
    for run in (program, gg.compile(program)):
        check(run(fed), [np.concatenate([part / part.sum() for part in powers])])


def test_all_that_cannot_be_run_is_reported_at_load(tmp_path):
    model = v2.Topology(layer.img_cmrnorm(layer.img_conv(image(), 2, 2), 3)).proto()
    model.layers[1].type, model.layers[1].active_type = "conv3d", "unheard_of"
    model.layers[2].inputs[0].norm_conf.norm_type = "rnorm"
    with pytest.raises(
        UnsupportedOperatorError, match="unheard_of, layer conv3d, normalization rn"
    ):
        prepared(model, tmp_path)
    assert len(containers.read(tmp_path / "merged")[1]) == 2


def clash():
    shared = attr.Param("w")
    return layer.fc(layer.fc(image(), 2, param_attr=shared), 2, param_attr=shared)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: layer.fc(image(), 2, act="relu"), TypeError, "activation.Base"),
        (lambda: layer.fc(image(), 2, act=A.Relu), TypeError, "an instance of"),
        (lambda: layer.fc("x", 2), TypeError, "LayerOutput"),
        (lambda: layer.fc(image(), 2.5), ArgumentError, "whole number"),
        (lambda: layer.img_conv(v2.data_layer("x", 9), 1, 1), ArgumentError, "num_channels"),
        (lambda: layer.img_conv(image(), 1, 1, num_channels=3), ShapeError, "not 3 channels"),
        (lambda: layer.img_conv(image(), 9, 1), ShapeError, "does not fit"),
        (lambda: layer.addto([image(), image(3)]), ShapeError, "one size"),
        (lambda: layer.addto([image(), image()]), ArgumentError, "two layers"),
        (clash, ShapeError, "shared parameter w"),
    ],
)
def test_a_bad_description_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        v2.Topology(build())


_RUN_IN_PADDLE = """
import sys, numpy as np, paddle.fluid as fluid
for folder in sys.argv[1:]:
    exe = fluid.Executor(fluid.CPUPlace())
    program, _, fetches = fluid.io.load_inference_model(folder, exe, params_filename="__params__")
    outputs = exe.run(program, feed=dict(np.load(folder + "/in.npz")), fetch_list=fetches)
    np.savez(folder + "/out.npz", *outputs)
"""


@pytest.mark.slow
def test_paddle_runs_converted_models(tmp_path):
    python = os.environ.get("PADDLE_PYTHON") or pytest.skip("PADDLE_PYTHON is not set")
    wanted = {}
    for build in NETWORKS:
        folder = tmp_path / build.__name__
        program, feeds, wanted[folder] = prepared(v2.Topology(build()).proto(), tmp_path)
        program.save(folder)
        np.savez(folder / "in.npz", **dict(zip(program.feed_names, feeds, strict=True)))
    subprocess.run([python, "-c", _RUN_IN_PADDLE, *wanted], check=True)
    for folder, expected in wanted.items():
        check(list(np.load(folder / "out.npz").values()), expected)
