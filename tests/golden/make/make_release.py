"""Write each kind of file with an earlier gpugraph: `python make_release.py OUT`.

Run it where `import gpugraph` gives that release. Every weight is `wave` of its shape, so that
tests/files/test_release_files.py knows the values without any gpugraph.
"""

import contextlib
import io
import os
import sys

import numpy as np

import gpugraph as gg
import gpugraph.v2 as v2
from gpugraph import fluid
from gpugraph.cli import main
from gpugraph.fluid import dygraph as D, layers as L


def wave(shape, phase):
    return (1.25 + np.sin(phase + np.arange(np.prod(shape)))).reshape(shape).astype("float32")


class Net(D.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.fc = D.Conv2D(1, 2, 3), D.BatchNorm(2, act="relu"), D.Linear(2, 3)
        self.baked = False

    def forward(self, x):
        y = self.bn(self.conv(x))
        if self.baked:
            return self.fc(L.reduce_sum(y, [2, 3]) / (float(y.shape[2]) * float(y.shape[3])))
        return self.fc(L.reduce_mean(y, [2, 3]))


def filled(layer):
    for phase, (_, parameter) in enumerate(sorted(layer.state_dict().items())):
        parameter.set_value(wave(parameter.shape, phase))
    return layer


os.makedirs(sys.argv[1])
os.chdir(sys.argv[1])
with gg.guard(gg.CPUPlace()):
    net, image = filled(Net()), gg.to_variable(wave((2, 1, 5, 6), 9) - 2)
    net.eval()
    gg.save_dygraph(net.state_dict(), "net")
    gg.save_dygraph({"model": net.state_dict(), "epoch": 7}, "nested.pdparams")
    program = gg.trace(net, [image], ["image"], ["scores"])[1]
    program.save("classic")
    program.save("modern/net.pdmodel")
    gg.export_onnx(program, "net.onnx")
    D.TracedLayer.trace(net, [image])[1].save_inference_model("traced")
    D.jit.save(net, "jit", [image])
    net.baked = True
    program = gg.trace(net, [image], ["image"], ["scores"])[1]
    program.save("baked")
    program.save("baked_modern/net.pdmodel")
    net.train()

    # Two steps on half the sum of the squared outputs.
    rate = lambda: D.PiecewiseDecay([1, 2], [0.1, 0.05, 0.02], 0)
    for name, make in {
        "adam": lambda p: fluid.optimizer.Adam(rate(), parameter_list=p),
        "momentum": lambda p: fluid.optimizer.Momentum(rate(), 0.9, parameter_list=p),
        "adadelta": lambda p: fluid.optimizer.Adadelta(rate(), parameter_list=p),
    }.items():
        layer = filled(D.Linear(2, 3))
        optimizer = make(layer.parameters())
        for _ in range(2):
            loss = L.reduce_sum(L.square(layer(gg.to_variable(wave((4, 2), 9) - 1)))) * 0.5
            loss.backward()
            optimizer.minimize(loss)
            layer.clear_gradients()
        gg.save_dygraph(layer.state_dict(), name)
        gg.save_dygraph(optimizer.state_dict(), name)

with contextlib.redirect_stdout(io.StringIO()):
    for suffix in ("safetensors", "npz"):
        assert main(["convert", "net.pdparams", "net." + suffix]) == 0
    assert main(["fuse-bn", "classic", "folded", "--place", "cpu"]) == 0
    data = v2.layer.data("x", v2.data_type.dense_vector(2))
    out = v2.layer.fc(data, 3, name="out")
    parameters = v2.parameters.create(out)
    for phase, name in enumerate(sorted(parameters)):
        parameters.set(name, wave(parameters.get_shape(name), phase))
    parameters.to_tar("v2.tar")
    parameters.to_tar("v2.tar.gz")
    v2.merge_v2_model(out, "v2.tar", "v2.paddle")
