"""The inference engines that gpugraph is compared with. One that is not installed is left out."""

import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def installed(*modules):
    return all(importlib.util.find_spec(name) for name in modules)


def setting(name):
    """An environment variable, without which a row is skipped."""
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


#: An interpreter in which `paddle` is gpugraph.
AS_PADDLE = sys.executable, "-m", "gpugraph", "run"


def environment(threads):
    """For a new process. It may cache bytecode, as every installed package has."""
    kept = {key: x for key, x in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    return kept | dict.fromkeys(pools, str(threads))


def onnx_runtime(model, x, threads):
    """`model` is the bytes of an ONNX model, or None. Every optimisation is on by default."""
    if model is None or not installed("onnxruntime"):
        return {}
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = {session.get_inputs()[0].name: x}
    return {"ONNX Runtime": lambda: session.run(None, feeds)[0]}


def openvino(model, x, threads, precision="f32"):
    """Without the hint, OpenVINO would choose bfloat16 where the processor has it."""
    if model is None or not installed("openvino"):
        return {}
    # Its import would otherwise report usage over the network.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
    }
    compiled = core.compile_model(core.read_model(model), "CPU", settings)
    if compiled.get_property("INFERENCE_NUM_THREADS") < threads:
        # It takes one thread a core, and here two of the processors share one.
        settings["ENABLE_HYPER_THREADING"] = True
        compiled = core.compile_model(core.read_model(model), "CPU", settings)
    request = compiled.create_infer_request()
    name = "OpenVINO" if precision == "f32" else f"OpenVINO {precision}"
    return {name: lambda: request.infer([x], share_inputs=True)[0]}


class Worker:
    """A module that serves requests in Paddle's own interpreter. It holds one model at a time."""

    def __init__(self, python, module, threads):
        self._process = subprocess.Popen(
            [*([python] if isinstance(python, str) else python), "-m", module, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=environment(threads),
        )

    def ask(self, *request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        answer = pickle.load(self._process.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def __call__(self):
        return self.ask("output")

    def times(self, calls):
        return self.ask("times", calls)

    def close(self):
        self._process.communicate()


class PaddleInference(Worker):
    def __init__(self, python, threads):
        super().__init__(python, "bench.paddle_worker", threads)

    def load(self, prefix, x):
        self.ask("load", str(prefix), x.shape, x.tobytes())
        return self
