"""Drives cudnn.py and cublaslt.py against the real libraries, with no GPU. See test_real_libraries.

Graphs and descriptors are the library's own. Only what needs a device is replaced: there, NumPy
does on the emulator what the graph or the descriptors say, so the self-check tests their meaning.
"""

import ctypes
import importlib
import itertools
import sys
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gpugraph.backends import layout
from gpugraph.backends.base import NO_EPILOGUE, Call, Epilogue, Window
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.checks.library_cases import LIBRARIES
from gpugraph.backends.cuda.emulator.streams import Stream
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.products import selection
from gpugraph.backends.cuda.runtime.library import CUBLASLT, CUDNN, AttentionTask, Task
from gpugraph.backends.layout import CHANNELS_LAST, HEADS_INSIDE, Layout
from gpugraph.backends.precision import BFLOAT16, encoded, name_of
from tests.backends.cuda import stand_ins
from tests.backends.cuda.signatures import replace
from tests.backends.cuda.stand_ins import Bench, at, read
from tests.backends.cuda.variants import DOUBLE, FLOAT, HALF, HALVING, SAME

Stream.ptr = 7
device = Bench(f"a card for {np.random.SeedSequence().entropy}", lambda k: k.family != "split_sum")
gpu = CudaBackend(device)


def enter(vendor):
    """It passes the self-check, in every format."""
    device.has_library = lambda asked: asked == vendor
    assert not vendor.absence()
    variant = LIBRARIES[vendor.name]
    assert [variant.fault(gpu, key) for key in variant.examples] == [""] * len(variant.examples)
    return device.library(vendor)


def wins(kernel, *args, out):
    """Which it can do only with the very result of our own kernel."""
    with autotune.surveying() as contests:
        replay = gpu.plan([Call(kernel, args, out)])
    families = {command.family for command in replay.recording.commands}
    assert families & set(LIBRARIES), [result.entrants for result in contests.values()]


def zeros(*shape, dtype=FLOAT):
    return gpu.fill(0, out=gpu.empty(shape, dtype, CHANNELS_LAST if len(shape) == 4 else None))


# cuDNN


def plant_cudnn(cudnn):
    card = cudnn.create_device_properties(Path(__file__).with_name("h100.json").read_text())
    types = {"HALF": HALF, "FLOAT": FLOAT, "BFLOAT16": BFLOAT16}

    def where(tensor):
        dtype = types[tensor.data_type.name]
        return Layout(tuple(tensor.dim), tuple(n * dtype.itemsize for n in tensor.stride), dtype)

    def evaluate(node, inputs, shape):
        kind, given = node.node_type.name, node.params
        if kind == "SDPA":
            assert set(given) == {"attn_scale", "generate_stats"}
            factors = (inputs[name] for name in "qkv")
            return stand_ins.attention(*factors, inputs.get("bias", 0), given["attn_scale"])
        if kind == "POINTWISE":
            if len(inputs) == 2:
                return np.add(*inputs.values())
            (x,) = inputs.values()
            return np.maximum(x, 0)
        kind, a, b, weight, channels = {
            "CONV_FPROP": lambda image, weight: (
                "Forward",
                image,
                weight,
                weight.shape,
                image.shape[1],
            ),
            "CONV_DGRAD": lambda loss, filter: ("DataGrad", loss, filter, filter.shape, shape[1]),
            "CONV_WGRAD": lambda image, loss: ("WeightGrad", loss, image, shape, image.shape[1]),
        }[kind](**inputs)
        settings = (tuple(given[x]) for x in ("stride", "pre_padding", "post_padding", "dilation"))
        window = Window(tuple(weight[2:]), *settings)
        return stand_ins.convolution(kind, a, b, shape, window, channels // weight[1])

    def compute(graph, addresses):
        values = {}
        for node in graph.nodes:
            inputs = {
                port: values[x.uid] if x.uid in values else read(addresses[x.uid], where(x))
                for port, x in node.inputs.items()
            }
            (out,) = node.outputs.values()
            values[out.uid] = evaluate(node, inputs, tuple(out.dim))
        at(addresses[out.uid], where(out))[...] = encoded(values[out.uid], where(out).dtype)

    class Graph(cudnn.pygraph):
        refusals = ""

        def __init__(self, *, handle, **options):
            assert isinstance(handle, cudnn.Handle)
            super().__init__(device_property=card, sm_version=90, **options)

        def create_execution_plans(self, modes):
            try:
                super().create_execution_plans(modes)
            except cudnn.cudnnGraphNotSupportedError as error:
                Graph.refusals = str(error)
                raise

        def execute_plan_at_index(self, *args, handle):
            def execute(addresses, workspace, index, raw_handle):
                assert handle.stream == Stream.ptr
                stand_ins.require_memory(workspace, lowered.get_workspace_size_plan_at_index(index))
                device.queue(device.current_stream(), partial(compute, self, addresses), 0.1)

            lowered = self._lowered_graph
            vars(self)["_lowered_graph"] = SimpleNamespace(_execute_plan_at_index=execute)
            try:
                super().execute_plan_at_index(*args, handle=handle)
            finally:
                vars(self)["_lowered_graph"] = lowered

    class Attending(Graph):
        """Every engine of attention compiles at run time, which needs the driver. So once cuDNN
        has accepted such a graph, this has one plan."""

        def create_execution_plans(self, modes):
            with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="No valid engine configs"):
                super().create_execution_plans(modes)
            assert "BAD_PARAM" not in Graph.refusals

        def get_execution_plan_count(self):
            return 1

        def get_plan_name_at_index(self, index):
            return "emulated"

        def build_plan_at_index(self, index):
            pass

        def get_workspace_size_plan_at_index(self, index):
            return 0

        def execute_plan_at_index(self, operands, workspace, index, *, handle):
            addresses = {tensor.uid: address for tensor, address in operands.items()}
            device.queue(device.current_stream(), partial(compute, self, addresses), 0.1)

    replace(cudnn, create_handle=lambda: cudnn.Handle(None, 0, 0))
    cudnn.pygraph = Graph
    return Graph, Attending


#: The shapes of images and weights, and the windows, of some layers of ResNet-50 and ResNeXt.
LAYERS = [
    ((32, 4, 224, 224), (64, 4, 7, 7), Window((7, 7), (2, 2), (3, 3), (3, 3))),
    ((1, 64, 56, 56), (64, 64, 3, 3), SAME),
    ((256, 128, 56, 56), (128, 128, 3, 3), HALVING),
    ((64, 1024, 14, 14), (2048, 1024, 1, 1), Window((1, 1), (2, 2))),
    ((64, 512, 7, 7), (2048, 512, 1, 1), Window((1, 1))),
    ((32, 256, 28, 28), (256, 8, 3, 3), SAME),
]


def tasks(x, weight, window, dtype, tf32):
    y = (x[0], weight[0], *window.positions(x[2:]))
    groups, (x, weight, y) = (
        x[1] // weight[1],
        (layout.dense(s, dtype, CHANNELS_LAST) for s in (x, weight, y)),
    )
    forward = Task("Forward", x, weight, y, tf32, window, groups)
    yield forward
    yield forward._replace(kind="DataGrad", a=y, out=x)
    yield forward._replace(kind="WeightGrad", a=y, b=x, out=weight)
    yield forward._replace(bias=dtype, residual=dtype, activation="relu")


def built(offers):
    for name, build in offers.items():
        try:
            build()
        except Exception:
            continue
        yield name


def check_cudnn():
    cudnn = importlib.import_module("cudnn")
    graph, attending = plant_cudnn(cudnn)
    library, stream = enter(CUDNN), device.current_stream()
    formats = (FLOAT, False), (FLOAT, True), (HALF, False), (BFLOAT16, False)
    for layer, format_ in itertools.product(LAYERS, formats):
        for task in tasks(*layer, *format_):
            assert next(built(library.offers(task, stream)), None), task

    # Without consent, the favourites on tensor cores are refused.
    exact, rounded = (next(tasks(*LAYERS[2], FLOAT, tf32)) for tf32 in (False, True))
    favourite = next(built(library.offers(rounded, stream)))
    assert favourite not in built(library.offers(exact, stream))

    # Engines that compile at run time serve these. They find the graph sound, and lack the driver.
    half = next(tasks(*LAYERS[1], HALF, False))
    for task in (
        half._replace(out=layout.dense(half.out.shape, FLOAT, CHANNELS_LAST)),
        half._replace(bias=FLOAT, residual=HALF, activation="relu"),
        half._replace(bias=FLOAT, activation="clip", parameters=(0.0, 6.0)),
        half._replace(bias=FLOAT, activation="leaky_relu", parameters=(0.1,)),
    ):
        graph.refusals = ""
        if not library.offers(task, stream):
            assert "RUNTIME_PREREQUISITE_MISSING" in graph.refusals, task
            assert "BAD_PARAM" not in graph.refusals, task

    window = Window((3, 2), (2, 1), (1, 2), (1, 2), (1, 2))
    x, weight, y = zeros(2, 16, 6, 5), zeros(32, 8, 3, 2), zeros(2, 32, *window.positions((6, 5)))
    wins("conv2d", x, weight, window, 2, Epilogue(zeros(32), None, "tanh"), out=y)
    wins("conv2d_data_grad", y, weight, window, 2, (6, 5), out=x)
    wins("conv2d_weight_grad", x, y, window, 2, out=weight)

    cudnn.pygraph = attending
    check_cudnn_attention(library, stream)


def check_cudnn_attention(library, stream):
    variant = LIBRARIES["cuDNN attention"]
    assert [variant.fault(gpu, key) for key in variant.examples] == ["", ""]

    # BERT-base on slices of one projection, long heads, and a step of decoding.
    for dtype, (batch, heads, rows, keys, head) in itertools.product(
        (HALF, BFLOAT16), [(1, 12, 128, 128, 64), (32, 8, 500, 512, 128), (4, 1, 1, 72, 40)]
    ):
        joined = layout.dense((batch, heads, keys, 3 * head), dtype, HEADS_INSIDE)
        k = joined._replace(shape=(batch, heads, keys, head))
        out = layout.dense((batch, heads, rows, head), dtype, HEADS_INSIDE)
        padding, causal = (batch, 1, 1, keys), (1, 1, rows, keys)
        for mask in (None, layout.dense(padding, FLOAT), layout.dense(causal, dtype)):
            task = AttentionTask(out, k, k, mask, out, 0.125)
            assert library.offers_attention(task, stream), task
    # It does look at them.
    odd = layout.dense((1, 2, 8, 15), HALF)
    assert not library.offers_attention(AttentionTask(odd, odd, odd, None, odd, 1.0), stream)

    q, k, v, out = (
        gpu.fill(0, out=gpu.empty((2, 3, n, d), HALF, HEADS_INSIDE))
        for n, d in ((5, 16), (24, 16), (24, 8), (5, 8))
    )
    padding = gpu.broadcast_to(gpu.full((2, 1, 1, 24), 0, FLOAT), (2, 3, 5, 24))
    for mask in (None, padding):
        wins("attention", q, k, v, mask, 0.25, -64.0, out=out)


# cuBLASLt


def plant_cublaslt(api):
    types = {0: FLOAT, 1: DOUBLE, 2: HALF, 14: BFLOAT16}

    def attribute(kind, names, descriptor, name):
        value = np.zeros(1, getattr(api, f"get_{kind}_attribute_dtype")(names[name]))
        written = np.zeros(1, np.uintp)
        getter = getattr(api, f"{kind}_get_attribute")
        getter(descriptor, names[name], value.ctypes.data, value.nbytes, written.ctypes.data)
        return int(value[0])

    described = partial(attribute, "matmul_desc", api.MatmulDescAttribute)
    preferred = partial(attribute, "matmul_preference", api.MatmulPreferenceAttribute)

    def where(descriptor):
        fact = partial(attribute, "matrix_layout", api.MatrixLayoutAttribute, descriptor)
        assert fact("ORDER") == api.Order.COL
        assert fact("LD") >= fact("ROWS")
        dtype, steps = types[fact("TYPE")], (fact("STRIDED_BATCH_OFFSET"), 1, fact("LD"))
        shape = fact("BATCH_COUNT"), fact("ROWS"), fact("COLS")
        return Layout(shape, tuple(n * dtype.itemsize for n in steps), dtype)

    def heuristic(preference, heuristic_results_array, return_algo_count, **others):
        assert preferred(preference, "REDUCTION_SCHEME_MASK") == api.ReductionScheme.COMPUTE_TYPE
        assert {preferred(preference, f"MIN_ALIGNMENT_{x}_BYTES") for x in "ABCD"} == {16}
        api.MatmulHeuristicResult.from_ptr(heuristic_results_array).workspace_size = 4096
        ctypes.c_int.from_address(return_algo_count).value = 1

    def capability(attr, buf, **others):
        ctypes.c_int.from_address(buf).value = (
            attr == api.MatmulAlgoCapAttribute.OUT_OF_PLACE_RESULT_SUPPORT
        )

    def matmul(compute_desc, alpha, beta, a, b, c, d, adesc, bdesc, cdesc, ddesc, **others):
        assert others["stream"] == Stream.ptr
        stand_ins.require_memory(others["workspace"], others["workspace_size_in_bytes"])
        fact = partial(described, compute_desc)
        scale = layout.dense((1,), types[fact("SCALE_TYPE")])
        alpha, beta, turns = read(alpha, scale), read(beta, scale), (fact("TRANSA"), fact("TRANSB"))
        factors, addend, out = ((a, where(adesc)), (b, where(bdesc))), where(cdesc), where(ddesc)
        epilogue, bias = api.Epilogue(fact("EPILOGUE")).name, fact("BIAS_POINTER")
        used.add((name_of(factors[0][1].dtype), ComputeType(fact("COMPUTE_TYPE")).name))

        def compute():
            left, right = (
                read(*x).swapaxes(1, 2) if t else read(*x)
                for x, t in zip(factors, turns, strict=True)
            )
            sums = alpha * (left @ right) + (beta * read(c, addend) if beta[0] else 0)
            if "BIAS" in epilogue:
                sums += read(bias, layout.dense((out.shape[1], 1), out.dtype))
            at(d, out)[...] = encoded(
                np.maximum(sums, 0) if "RELU" in epilogue else sums, out.dtype
            )

        device.queue(device.current_stream(), compute, 0.1)

    ComputeType, used = importlib.import_module("nvmath.bindings.cublas").ComputeType, set()
    replace(
        api,
        create=5,
        matmul=matmul,
        matmul_algo_get_heuristic=heuristic,
        matmul_algo_cap_get_attribute=capability,
    )
    return used


def check_cublaslt():
    # The bindings ask the driver for its version, and for nothing else.
    stand_ins.load_library(
        "libcuda.so.1", 'extern "C" int cuDriverGetVersion(int* v) { *v = 13000; return 0; }'
    )
    used = plant_cublaslt(importlib.import_module("nvmath.bindings.cublasLt"))
    enter(CUBLASLT)
    assert used == {
        *((name, "COMPUTE_32F") for name in ("float32", "float16", "bfloat16")),
        ("float32", "COMPUTE_32F_FAST_TF32"),
        ("float64", "COMPUTE_64F"),
    }

    def turned(*shape):
        return gpu.transpose(zeros(*shape[::-1]), (1, 0))

    for (m, k, n), a, b in itertools.product(
        [(5, 12, 8), (1, 12, 8), (5, 1, 8), (5, 12, 1)], *[[zeros, turned]] * 2
    ):
        wins("matmul", a(m, k), b(k, n), NO_EPILOGUE, out=zeros(m, n))
    rows = gpu.slice(zeros(3, 5, 16), (range(3), range(5), range(12)))
    shared = gpu.broadcast_to(zeros(1, 12, 8), (3, 12, 8))
    wins("matmul", rows, shared, Epilogue(zeros(8), zeros(3, 5, 8), "relu"), out=zeros(3, 5, 8))
    a, b, out = (zeros(*shape, dtype=HALF) for shape in ((5, 16), (16, 8), (5, 8)))
    wins("matmul", a, b, Epilogue(zeros(8), None, "sigmoid"), out=out)


if __name__ == "__main__":
    warnings.simplefilter("error")
    autotune.BUDGET, autotune._SAMPLES, autotune._REPEATS = 1e6, 1, 1
    selection._rivals = lambda gpu, usual, *_: [usual]
    stand_ins.try_in_this_process(pytest.MonkeyPatch())
    {CUDNN.name: check_cudnn, CUBLASLT.name: check_cublaslt}[sys.argv[1]]()
    print("checked")
