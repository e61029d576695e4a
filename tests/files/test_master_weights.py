"""Checkpoints of a model that Paddle 2 trained in 16 bits, at the level O2."""

import os
import pickle
import subprocess

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.fluid import dygraph, layers, optimizer
from tests.backends.cuda.formats import FORMATS, encode
from tests.support import assert_close, normal

MASTER, FIRST, SECOND = normal(3, 2), normal(3, 2, seed=1), 1 + normal(3, 2, seed=2) ** 2
#: Paddle's CPU build has neither O2 nor 16-bit steps, so this gives the accumulators their values.
IN_PADDLE = """
import pickle, sys, paddle
dtype, folder = sys.argv[1:]
master, first, second = map(paddle.to_tensor, pickle.loads(sys.stdin.buffer.read()))
paddle.nn.Linear(1, 1)
layer = paddle.nn.Linear(3, 2, bias_attr=False)
layer.weight.set_value(master)
layer.to(dtype=dtype)
adam = paddle.optimizer.Adam(0.1, parameters=layer.parameters(), multi_precision=True)
adam.helper = paddle.base.layer_helper.LayerHelper("adam")
adam._create_accumulators(paddle.static.default_main_program().global_block(), layer.parameters())
adam._master_weights[layer.weight.name].set_value(master)
adam._get_accumulator_master("moment1", layer.weight).set_value(first)
adam._get_accumulator_master("moment2", layer.weight).set_value(second)
assert layer.weight.dtype == getattr(paddle, dtype)
paddle.save(layer.state_dict(), folder + "/model.pdparams")
paddle.save(adam.state_dict(), folder + "/adam.pdopt")
"""


def by_paddle(dtype, folder):
    command = [os.environ["PADDLE2_PYTHON"], "-c", IN_PADDLE, dtype, folder]
    lists = pickle.dumps([x.tolist() for x in (MASTER, FIRST, SECOND)], 2)
    subprocess.run(command, input=lists, check=True)


def in_its_format(dtype, folder):
    table, name = "StructuredToParameterName@@", "linear_1.w_0"
    slots = {"moment1": FIRST, "moment2": SECOND}
    slots |= {"beta1_pow_acc": np.float32([0.9]), "beta2_pow_acc": np.float32([0.999])}
    state = {f"{name}_fp32_master_0_{slot}_0": x for slot, x in slots.items()}
    state |= {"master_weights": {name: (f"{name}_fp32_master_0", MASTER)}, table: {}}
    weights = {"weight": encode(MASTER, FORMATS[dtype]), table: {"weight": name}}
    (folder / "model.pdparams").write_bytes(pickle.dumps(weights, 4))
    (folder / "adam.pdopt").write_bytes(pickle.dumps(state, 4))


needs_paddle = pytest.mark.skipif("PADDLE2_PYTHON" not in os.environ, reason="needs Paddle 2.6.2")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "write", [in_its_format, pytest.param(by_paddle, marks=[pytest.mark.slow, needs_paddle])]
)
def test_the_masters_become_the_weights(on_cpu, tmp_path, write, dtype):
    write(dtype, tmp_path)
    weights, _ = dygraph.load_dygraph(tmp_path / "model")
    _, state = dygraph.load_dygraph(tmp_path / "adam")
    for model_first in True, False:
        layer = dygraph.Linear(3, 2, bias_attr=False)
        adam = optimizer.Adam(0.1, parameter_list=layer.parameters())
        if model_first:
            layer.set_dict(weights)
            assert (layer.weight.numpy() != MASTER).all()
            adam.set_dict(state)
            np.testing.assert_array_equal(layer.weight.numpy(), MASTER)
        else:
            adam.set_dict(state)
            layer.set_dict(weights)
        (loss := layers.reduce_sum(layer.weight)).backward()
        adam.minimize(loss)
        first, second = (0.9 * np.float64(FIRST) + 0.1) / 0.1, (0.999 * SECOND + 0.001) / 0.001
        assert_close(layer.weight.numpy(), MASTER - 0.1 * first / np.sqrt(second), 2e-6)
        assert "master_weights" not in adam.state_dict()


def test_masters_do_not_replace_other_weights(on_cpu, tmp_path):
    in_its_format("float16", tmp_path)
    layer = dygraph.Linear(3, 2, bias_attr=False)
    layer.set_dict(dygraph.load_dygraph(tmp_path / "model")[0])
    layer.weight.set_value(gg.to_variable(FIRST))
    adam = optimizer.Adam(parameter_list=layer.parameters())
    adam.set_dict(dygraph.load_dygraph(tmp_path / "adam")[1])
    np.testing.assert_array_equal(layer.weight.numpy(), FIRST)
