"""Inference on the CPU, from a NumPy image to NumPy results."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from bench import engines, report
from bench.workloads import FULL, OCR, agree, arrays_of, classifier, page

batches = pytest.mark.parametrize("batch", [1, 8], ids="batch{}".format)
TARGETS = {"resnet34": 0.85, "resnet50": 0.7, "mobilenet_v2": 0.8}


def as_onnx(program, shape):
    if not engines.installed("onnx"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        gg.export_onnx(program, path, input_shapes={program.feed_names[0]: shape})
        return path.read_bytes()


def through_onnx(program, x, threads):
    model = as_onnx(program, x.shape)
    return engines.onnx_runtime(model, x, threads) | engines.openvino(model, x, threads)


def bare_product(program, x):
    """The program's FLOPs as one large product, which runs near the processor's peak."""
    rows = gg.summary(program, x, show=False).flops // (2 * 1024 * 1024)
    a, b, out = (np.ones((n, 1024), np.float32) for n in (rows, 1024, rows))
    return {"its FLOPs in NumPy's BLAS": lambda: np.matmul(a, b, out)} if rows >= 256 else {}


def compiled(program, x, dtype="float32"):
    fast = gg.compile(program, dtype)
    return lambda: fast(x).numpy()


@batches
@pytest.mark.parametrize("name", TARGETS)
def test_compiled(race, sizes, saved, paddle, name, batch, threads):
    x, (_, program) = sizes.images(batch), classifier(name)
    ours = compiled(program, x)
    peers = through_onnx(program, x, threads) | paddle(saved(name), x)
    agree(ours, peers)
    race(ours, peers, TARGETS[name], also=bare_product(program, x))


@pytest.mark.parametrize("task", OCR)
def test_ppocr(race, sizes, paddle, task, threads):
    models = os.environ.get("GPUGRAPH_PPOCR") or pytest.skip("GPUGRAPH_PPOCR is not set")
    folder = next(Path(models).resolve().rglob(f"ch_PP-OCRv4_{task}_infer"))
    x = page(OCR[task] if sizes is FULL else np.minimum(OCR[task], (1, 3, 96, 96)))
    program = gg.load_program(folder)
    ours, peers = compiled(program, x), paddle(folder / "inference", x)
    also = through_onnx(program, x, threads)
    agree(ours, peers | also, 1e-3)
    race(ours, peers, 0.8, also=also)


@batches
def test_bfloat16(race, sizes, batch, threads):
    if not {"avx512_bf16", "amx_bf16"} & set(report.processor("flags").split()):
        pytest.skip("needs AVX-512 BF16 or AMX")
    x, (_, program) = sizes.images(batch), classifier("resnet50")
    ours, peers = compiled(program, x, "bfloat16"), {"our float32": compiled(program, x)}
    also = engines.openvino(as_onnx(program, x.shape), x, threads, "bf16")
    agree(ours, peers | also, 3e-2)
    race(ours, peers, 0.65, also=also)


@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_eager(race, sizes, torch_cpu, name):
    images, (model, _) = sizes.images(1), classifier(name)
    x, peers, also = gg.to_variable(images), {}, {}
    ours = gg.no_grad(lambda: model(x).numpy())
    if torch_cpu:
        arrays = arrays_of(model)
        peers["PyTorch"] = torch_cpu.inference(name, arrays, images, False)
        also["PyTorch channels-last"] = torch_cpu.inference(name, arrays, images, True)
    agree(ours, peers | also)
    race(ours, peers, 0.7, also=also)
