"""Compiled networks of many families, as Paddle 2 exports them, at a small and a large size."""

import subprocess

import numpy as np
import pytest

import gpugraph as gg
from bench import engines
from bench.test_inference import bare_product, compiled, through_onnx
from bench.workloads import FULL, agree
from tests.support import assert_close, normal

_PHOTOS = (1, 3, 224, 224), (4, 3, 224, 224)
#: The shapes of each network's input. The names are those of export_networks.py.
NETWORKS = {
    "LeNet": ((1, 1, 28, 28), (64, 1, 28, 28)),
    "alexnet": _PHOTOS,
    "vgg11": _PHOTOS,
    "squeezenet1_1": _PHOTOS,
    "googlenet": _PHOTOS,
    "inception_v3": ((1, 3, 299, 299), (4, 3, 299, 299)),
    "resnext50_32x4d": _PHOTOS,
    "densenet121": _PHOTOS,
    "mobilenet_v1": _PHOTOS,
    "mobilenet_v3_small": _PHOTOS,
    "shufflenet_v2_x1_0": _PHOTOS,
    "unet": ((1, 3, 128, 128), (1, 3, 384, 384)),
    "deeplab": ((1, 3, 256, 256), (1, 3, 512, 512)),
    "encoder": ((1, 32, 384), (1, 128, 384), (1, 512, 384)),
    "bilstm": ((1, 32, 128), (16, 64, 128)),
    "yolov3": ((1, 3, 320, 320), (1, 3, 608, 608)),
}
#: One of each kind, for a quick run.
QUICK = {
    "shufflenet_v2_x1_0": (1, 3, 64, 64),
    "unet": (1, 3, 32, 32),
    "encoder": (1, 32, 384),
    "bilstm": (1, 4, 128),
    "yolov3": (1, 3, 96, 96),
}


def _text(shape):
    return "x".join(map(str, shape))


def _rows(names):
    rows = [(name, shape) for name in names for shape in NETWORKS[name]]
    ids = [f"{name}-{_text(shape)}" for name, shape in rows]
    return pytest.mark.parametrize(("name", "shape"), rows, ids=ids)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, sizes):
    """`exported(name, shape)` gives the prefix of the files, and an input."""
    python = engines.setting("PADDLE2_PYTHON")
    folder = tmp_path_factory.mktemp("networks")

    def export(name, shape):
        if sizes is not FULL:
            if name not in QUICK or shape != NETWORKS[name][0]:
                pytest.skip("left out of a quick run")
            shape = QUICK[name]
        prefix = folder / f"{name}_{_text(shape)}"
        if not prefix.with_suffix(".pdmodel").exists():
            wanted = [f"{name}:{_text(x)}" for x in (NETWORKS[name] if sizes is FULL else [shape])]
            command = [python, "-m", "bench.export_networks", folder, *wanted]
            subprocess.run(command, cwd=engines.ROOT, check=True)
        return prefix, normal(*shape)

    return export


@_rows([name for name in NETWORKS if name != "yolov3"])
def test_network(race, exported, threads, name, shape):
    prefix, x = exported(name, shape)
    program = gg.load_program(f"{prefix}.pdmodel")
    if len(program.fetch_names) == 1:
        ours = compiled(program, x)
    else:
        fast = gg.compile(program)
        ours = lambda: fast(x)[0].numpy()  # noqa: E731
    peers = through_onnx(program, x, threads)
    agree(ours, peers)
    race(ours, peers, 1.0, also=bare_product(program, x))


@_rows(["yolov3"])
def test_detector(race, exported, paddle, threads, name, shape):
    """Whole, from the image to the boxes that suppression leaves."""
    prefix, x = exported(name, shape)
    ours, peers = compiled(gg.load_program(f"{prefix}.pdmodel"), x), paddle(prefix, x)
    scores = np.sort(ours()[:, 1])
    assert len(scores) > 10
    for peer in peers.values():
        # Rounding may swap boxes whose scores nearly tie.
        assert_close(scores, np.sort(np.array(peer())[:, 1]), 1e-3)
    race(ours, peers, 0.6)
