"""Compiled inference on the CPU, from a NumPy image to NumPy logits."""

import pytest

import gpugraph as gg
from bench import onnx_peer
from tests.support import as_trained, assert_close, normal


@pytest.mark.parametrize("threads", [1, 2], ids=["1 thread", "2 threads"])
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_cpu_compiled(race, name, threads):
    gg.seed(0)
    gg.set_num_threads(threads)
    image = normal(1, 3, 224, 224)
    with gg.guard(gg.CPUPlace()):
        model = as_trained(getattr(gg.models, name)())
        _, program = gg.trace(model, [gg.to_variable(image)], feed_names=["image"])
        fast = gg.compile(program)
    session = onnx_peer.session(model, program, image.shape, threads)

    def ours():
        return fast(image).numpy()

    def peer():
        return session.run(None, {"image": image})[0]

    assert_close(ours(), peer(), 1e-4)
    race(ours, {"ONNX Runtime": peer})
