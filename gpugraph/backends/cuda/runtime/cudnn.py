"""Convolution and attention in cuDNN, through the graphs of `nvidia-cudnn-frontend`."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.cuda.runtime.library import (
    MOST_WORKSPACE,
    AttentionTask,
    LibraryError,
    Method,
    Offers,
    Task,
)
from gpugraph.backends.layout import CHANNELS_LAST, DType, Layout, Shape
from gpugraph.backends.precision import name_of

_TYPES = {"bfloat16": "BFLOAT16", "float16": "HALF", "float32": "FLOAT"}
#: Those whose bits do not depend on how a library approximates a function.
_ACTIVATIONS: dict[str | None, Callable[..., Any]] = {
    None: lambda graph, x: x,
    "relu": lambda graph, x: graph.relu(x),
    "clip": lambda graph, x, low, high: graph.relu(x, lower_clip=low, upper_clip=high),
    "leaky_relu": lambda graph, x, slope: graph.leaky_relu(x, negative_slope=slope),
}
#: Plans that would not repeat, or would lose bits that our own kernels keep.
_BARRED = (
    "NONDETERMINISTIC",
    "DOWN_CONVERT_INPUTS",
    "REDUCED_PRECISION_REDUCTION",
    "FFT",
    "WINOGRAD",
)
_FIRST_VERSION = 90500


def _strides(shape: Shape) -> list[int]:
    """cuDNN tells the layout by the strides of all axes, those of length 1 too."""
    _, channels, rows, columns = shape
    return [rows * columns * channels, 1, columns * channels, channels]


def _steps(x: Layout) -> list[int]:
    """An axis of length 1 gets the step that it would have around the later ones."""
    found = [1]
    for axis in reversed(range(len(x.shape) - 1)):
        around = max(n * step for n, step in zip(x.shape[axis + 1 :], found, strict=True))
        found.insert(0, x.strides[axis] // x.dtype.itemsize if x.shape[axis] > 1 else around)
    return found


class Cudnn:
    def __init__(self, frontend: Any) -> None:
        self._frontend = frontend
        if (version := frontend.backend_version()) < _FIRST_VERSION:
            raise LibraryError(f"cuDNN {frontend.backend_version_string()} is older than 9.5")
        self.version = f"{version}, frontend {frontend.__version__}"
        self._handle = frontend.create_handle()
        self._turn = threading.Lock()  # a handle has one stream at a time

    def _new_graph(self) -> Any:
        wide = self._frontend.data_type.FLOAT
        return self._frontend.pygraph(
            intermediate_data_type=wide, compute_data_type=wide, handle=self._handle
        )

    def _type(self, dtype: DType) -> Any:
        return getattr(self._frontend.data_type, _TYPES[name_of(dtype)])

    def _convolution(self, task: Task) -> tuple[Any, dict[str, Any]]:
        """A graph, and its tensors under the names of their addresses."""
        graph, window, tensors = self._new_graph(), task.window, {}
        assert window is not None

        def tensor(name: str, shape: Shape, dtype: DType) -> Any:
            tensors[name] = graph.tensor(list(shape), _strides(shape), self._type(dtype), name=name)
            return tensors[name]

        a, b = tensor("a", task.a.shape, task.a.dtype), tensor("b", task.b.shape, task.b.dtype)
        geometry = {
            "pre_padding": list(window.before),
            "post_padding": list(window.after),
            "stride": list(window.stride),
            "dilation": list(window.dilation),
        }
        if task.kind == "Forward":
            y = graph.conv_fprop(image=a, weight=b, **geometry)
        elif task.kind == "DataGrad":
            y = graph.conv_dgrad(loss=a, filter=b, **geometry)
        else:
            y = graph.conv_wgrad(loss=a, image=b, **geometry)
        # Its precompiled engines take the residual before the bias.
        if task.residual is not None:
            y = graph.add(y, tensor("residual", task.out.shape, task.residual))
        if task.bias is not None:
            y = graph.add(y, tensor("bias", (1, task.out.shape[1], 1, 1), task.bias))
        y = tensors["out"] = _ACTIVATIONS[task.activation](graph, y, *task.parameters)
        y.set_output(True).set_data_type(self._type(task.out.dtype))
        y.set_dim(list(task.out.shape)).set_stride(_strides(task.out.shape))
        return graph, tensors

    def _attention(self, task: AttentionTask) -> tuple[Any, dict[str, Any]]:
        graph = self._new_graph()
        tensors = {
            name: graph.tensor(list(x.shape), _steps(x), self._type(x.dtype), name=name)
            for name in ("q", "k", "v", "mask")
            if (x := getattr(task, name)) is not None
        }
        y, _ = graph.sdpa(
            **{name: tensors[name] for name in "qkv"},
            bias=tensors.get("mask"),
            attn_scale=task.scale,
            generate_stats=False,
        )
        y.set_output(True).set_data_type(self._type(task.out.dtype))
        y.set_dim(list(task.out.shape)).set_stride(_steps(task.out))
        return graph, {**tensors, "out": y}

    def offers(self, task: Task, stream: Any) -> Offers:
        known = name_of(task.a.dtype) in _TYPES and task.activation in _ACTIVATIONS
        dense = all(layout.is_dense(x, CHANNELS_LAST) for x in task[1:4] if len(x.shape) == 4)
        if task.window is None or not (known and dense):
            return {}
        exact = task.a.dtype == np.float32 and not task.tf32
        barred = (*_BARRED, "TENSOR_CORE") if exact else _BARRED
        return self._plans(partial(self._convolution, task), barred, stream)

    def offers_attention(self, task: AttentionTask, stream: Any) -> Offers:
        return self._plans(partial(self._attention, task), _BARRED, stream)

    def _plans(
        self, state: Callable[[], tuple[Any, dict[str, Any]]], barred: tuple[str, ...], stream: Any
    ) -> Offers:
        frontend = self._frontend
        with self._turn:
            frontend.set_stream(self._handle, stream.ptr)
            graph, tensors = state()
            try:
                graph.validate()
                graph.build_operation_graph()
                graph.create_execution_plans([frontend.heur_mode.A, frontend.heur_mode.FALLBACK])
            except frontend.cudnnGraphNotSupportedError:
                return {}
            graph.deselect_numeric_notes([getattr(frontend.numerical_note, x) for x in barred])
            return {
                graph.get_plan_name_at_index(i): partial(self._build, graph, tensors, i, stream)
                for i in range(graph.get_execution_plan_count())
            }

    def _build(self, graph: Any, tensors: dict[str, Any], index: int, stream: Any) -> Method:
        with self._turn:
            self._frontend.set_stream(self._handle, stream.ptr)
            graph.build_plan_at_index(index)  # which refuses a plan that is barred
            workspace = graph.get_workspace_size_plan_at_index(index)
        if workspace > MOST_WORKSPACE:
            raise LibraryError(f"it needs {workspace} bytes of workspace")
        return Method(workspace, partial(self._enqueue, graph, tensors, index))

    def _enqueue(
        self, graph: Any, tensors: dict[str, Any], index: int, stream: Any, addresses: Any
    ) -> None:
        operands = {tensor: getattr(addresses, name) for name, tensor in tensors.items()}
        with self._turn:
            self._frontend.set_stream(self._handle, stream.ptr)
            graph.execute_plan_at_index(operands, addresses.workspace, index, handle=self._handle)


def open_library() -> Cudnn:
    # The frontend asks for these by name alone, which does not find them in their wheels.
    for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):
        with suppress(ImportError, RuntimeError):
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)
    return Cudnn(importlib.import_module("cudnn"))
