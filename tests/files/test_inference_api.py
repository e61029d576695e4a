"""`paddle.inference` of Paddle 2 and 3. The predictors of 1.x have a scenario."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid, inference
from gpugraph.core.modes import switched
from gpugraph.fluid.dygraph import Dropout, Linear, Sequential
from gpugraph.porting import paddle
from tests.support import assert_close, normal

X = normal(3, 4)


@pytest.fixture
def expected(place, tmp_path):
    """What the model that is saved as `tmp_path/net` gives for `X`. It was traced in training."""
    model = Sequential(Linear(4, 2), Dropout(0.5, dropout_implementation="upscale_in_train"))
    _, program = gg.trace(model, [gg.to_variable(X)], feed_names=["x"], fetch_names=["y"])
    program.save(tmp_path / "net.pdmodel")
    return X.astype("float64") @ model[0].weight.numpy() + model[0].bias.numpy()


@pytest.fixture
def config(place, expected, tmp_path):
    made = inference.Config(str(tmp_path / "net.pdmodel"), str(tmp_path / "net.pdiparams"))
    if isinstance(place, gg.CUDAPlace):
        made.enable_use_gpu(100, 0)
    return made


def test_handles_last_from_run_to_run(config, expected):
    config.enable_memory_optim(), config.delete_pass("any"), config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)
    assert (predictor.get_input_names(), predictor.get_output_names()) == (["x"], ["y"])
    x, y = predictor.get_input_handle("x"), predictor.get_output_handle("y")
    assert (x.shape(), x.type()) == ([-1, 4], inference.DataType.FLOAT32)
    for rows in (3, 2, 1, 3):
        given = X[:rows].astype("float64")[:, ::-1].copy()[:, ::-1]
        x.copy_from_cpu(given)
        given[:] = 0
        predictor.run()
        y.copy_to_cpu()[:] = 0
        assert_close(y.copy_to_cpu(), expected[:rows])


def test_clones_have_their_own_handles(config, expected):
    pool = inference.PredictorPool(config, 2)
    both = pool.retrive(0), pool.retrieve(1).clone()
    for i, predictor in enumerate(both):
        predictor.get_input_handle("x").copy_from_cpu(X[i:])
    [predictor.run() for predictor in both]
    for i, predictor in enumerate(both):
        assert_close(predictor.get_output_handle("y").copy_to_cpu(), expected[i:])


def test_each_way_to_name_a_model(expected, tmp_path):
    native, later = fluid.core.NativeConfig(), inference.Config()
    native.model_dir = str(tmp_path)
    later.set_prog_file(tmp_path / "net.pdmodel"), later.set_params_file(tmp_path / "net.pdiparams")
    for config in (inference.Config(tmp_path), inference.Config(tmp_path, "net"), later, native):
        (y,) = inference.create_predictor(config).run([X])
        assert_close(y.numpy(), expected)


def test_half_precision_is_for_the_gpu(config, expected):
    config.enable_tensorrt_engine(precision_mode=inference.PrecisionType.Half, use_static=False)
    predictor = inference.create_predictor(config)
    assert predictor._model._allowed == ("float16" if config.use_gpu() else "float32")
    np.testing.assert_allclose(predictor.run([X])[0].numpy(), expected, atol=1e-2)


def test_a_config_tells_its_settings():
    config = inference.Config()
    (
        config.switch_ir_optim(False),
        config.enable_mkldnn(),
        config.set_cpu_math_library_num_threads(3),
    )
    told = config.ir_optim(), config.mkldnn_enabled(), config.cpu_math_library_num_threads()
    assert told == (False, True, 3)
    with pytest.raises(errors.UnsupportedError, match="enable_xpu: gpugraph runs on"):
        config.enable_xpu()


@pytest.mark.parametrize(
    ("values", "lod", "message"),
    [
        (X.astype("uint8"), [], "'x' is uint8, expected float32"),
        (X[0], [], r"'x' has shape \[4\], expected 2 axes"),
        (X, [[1, 2]], "LoD of input 'x'.*offsets from 0"),
    ],
)
def test_a_bad_input_is_named(config, values, lod, message):
    predictor = inference.create_predictor(config)
    predictor.get_input_handle("x").copy_from_cpu(values)
    predictor.get_input_handle("x").set_lod(lod)
    with pytest.raises(errors.Error, match=message):
        predictor.run()


def test_a_compiled_program_takes_lod_tensors(place):
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with switched(place=None), programs:
        sums = fluid.layers.sequence_pool(fluid.data("x", [None, 4], lod_level=1), "sum")
        program = fluid.default_main_program()._prune(sums)
    fast = gg.compile(program)
    for first in (1, 2, *[1] * 5, 2):
        found = fast(fluid.create_lod_tensor(X, [[first, 3 - first]], gg.CPUPlace())).numpy()
        assert_close(found, [X[:first].sum(0), X[first:].sum(0)])
    assert len(fast._executables) == 1


def test_the_names_around_a_predictor(cuda, monkeypatch):
    monkeypatch.setattr(paddle.device, "_chosen", [])
    assert paddle.inference is inference
    assert paddle.is_compiled_with_cuda()
    assert not paddle.is_compiled_with_custom_device("npu")
    assert paddle.Tensor is gg.Tensor
    assert not paddle.device.is_compiled_with_rocm()
    assert (paddle.set_device("gpu:0"), paddle.get_device()) == (cuda, "gpu:0")
    assert (paddle.set_device("cpu"), paddle.get_device()) == (gg.CPUPlace(), "cpu")
    with pytest.raises(ValueError, match="expected 'cpu' or 'gpu:N'"):
        paddle.set_device("xpu")


def test_a_model_without_weights_takes_a_scalar_without_an_axis(tmp_path):
    with switched(place=None), fluid.program_guard(fluid.Program(), fluid.Program()):
        y = fluid.data("x", [None, 4]) * fluid.data("k", [1])
        fluid.io.save_inference_model(tmp_path, ["x", "k"], [y], fluid.Executor(gg.CPUPlace()))
    config = inference.Config(tmp_path / "__model__", tmp_path / "never_written")
    (found,) = inference.create_predictor(config).run([X, np.array(2, "float32")])
    assert_close(found.numpy(), 2 * X)
