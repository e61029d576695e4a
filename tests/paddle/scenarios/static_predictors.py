"""The predictors of `fluid.core`, on a model that has an input and an output with LoD."""

import os
import tempfile

import numpy as np

from tests.paddle.scenarios._static import static

_IDS = np.array([[1], [4], [2], [0], [3]], "int64")


def _predictor(fluid, session, combined=False, **switches):
    layers, core = fluid.layers, fluid.core
    words = layers.embedding(fluid.data("ids", [None, 1], "int64", 1), [5, 3])
    hidden = layers.sequence_pool(words, "sum") + fluid.data("x", [None, 3])
    outputs = [layers.fc(layers.dropout(hidden, 0.5), 2), words, layers.argmax(hidden, 1)]
    session.start()
    with tempfile.TemporaryDirectory() as folder:
        files = ["model", "params"] if combined else []
        fluid.io.save_inference_model(folder, ["ids", "x"], outputs, session.executor, None, *files)
        config = core.AnalysisConfig(*[os.path.join(folder, x) for x in files] or [folder])
        if isinstance(session.place, fluid.CUDAPlace):
            config.enable_use_gpu(memory_pool_init_size_mb=100, device_id=0)
        config.disable_glog_info()
        for name, value in switches.items():
            getattr(config, "switch_" + name)(value)
        return core.create_paddle_predictor(config)


def _described(outputs):
    found = {"facts": [str((y.name, y.shape, y.lod, int(y.dtype))) for y in outputs]}
    found.update({str(i): y.as_ndarray() for i, y in enumerate(outputs)})
    return dict(found, floats=outputs[0].data.float_data(), integers=outputs[2].data.int64_data())


@static
def by_position(fluid, session):
    core, predictor = fluid.core, _predictor(fluid, session)
    for _ in range(3):
        ids, x = core.PaddleTensor(_IDS, "x", [[0, 2, 5]]), core.PaddleTensor(session.floats(2, 3))
        outputs = predictor.run([ids, x])
    return _described(outputs)


@static
def by_name(fluid, session):
    core, predictor = fluid.core, _predictor(fluid, session, True, specify_input_names=True)
    ids, x = core.PaddleTensor(), core.PaddleTensor()
    ids.name, ids.shape, ids.lod, ids.dtype = "ids", [5, 1], [[0, 1, 5]], core.PaddleDType.INT64
    x.name, x.shape, x.dtype = "x", [2, 3], core.PaddleDType.FLOAT32
    ids.data, x.data = core.PaddleBuf(_IDS), core.PaddleBuf(session.floats(6).tolist())
    return _described(predictor.clone().run([x, ids]))


@static
def zero_copy(fluid, session):
    predictor = _predictor(fluid, session, use_feed_fetch_ops=False)
    found = {"names": predictor.get_input_names() + predictor.get_output_names()}
    outputs = [predictor.get_output_tensor(name) for name in predictor.get_output_names()]
    predictor.get_input_tensor("ids").copy_from_cpu(_IDS)
    predictor.get_input_tensor("ids").set_lod([[0, 3, 5]])
    for run in "abc":
        predictor.get_input_tensor("x").copy_from_cpu(session.floats(2, 3))
        predictor.zero_copy_run()
        found.update({run + str(i): y.copy_to_cpu() for i, y in enumerate(outputs)})
    return dict(found, facts=[str((y.shape(), y.lod(), int(y.type()))) for y in outputs])
