"""One class serves as the predictor of every generation of Paddle."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpugraph import primitives as P
from gpugraph.compiled import compile
from gpugraph.core.dtypes import numpy_dtype
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import switched
from gpugraph.core.places import CPUPlace, CUDAPlace, forced
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.graph.program import Program, on_place
from gpugraph.inference.config import AnalysisConfig, NativeConfig
from gpugraph.inference.tensors import Handle, Offsets, PaddleTensor, checked_lod
from gpugraph.ops.methods import astype


def _for_test(program: Program) -> Program:
    """Paddle's predictors turn dropout off and use stored statistics, whatever the file says."""
    ops = program.ops
    for i, op in enumerate(ops):
        if op.has_attr("is_test") and not op.attr("is_test"):
            ops[i] = replace(op, attrs={**op.attrs, "is_test": True})
    return program


class Predictor:
    """Runs the model that a config names. Give each thread a `clone` of its own."""

    def __init__(self, config: AnalysisConfig | NativeConfig) -> None:
        if isinstance(config, NativeConfig):
            config = config._as_analysis_config()
        if not isinstance(config, AnalysisConfig):
            raise ArgumentTypeError(f"a predictor takes a config, got {type(config).__name__}")
        self._place = forced() or (
            CUDAPlace(config.gpu_device_id()) if config.use_gpu() else CPUPlace()
        )
        self._by_name = config._settings["specify_input_name"]
        with self._modes():
            program = _for_test(config._program())
            self._model = compile(program, config._dtype())
        variables = program.global_block().vars
        self._feeds = {name: variables[name] for name in program.feed_names}
        self._fetches = [variables[name] for name in program.fetch_names]
        self._add_handles()

    def _modes(self) -> switched:
        return switched(place=self._place, recording=False, tracer=None, capture=None, amp=None)

    def _add_handles(self) -> None:
        self._inputs, self._outputs = (
            {x.name: Handle(x.name, self._place, x.shape, numpy_dtype(x.dtype)) for x in variables}
            for variables in (self._feeds.values(), self._fetches)
        )

    def clone(self, stream: Any = None) -> Predictor:
        """One that shares the weights and the plans, with inputs and outputs of its own."""
        made = copy.copy(self)
        made._add_handles()
        return made

    def get_input_names(self) -> list[str]:
        return list(self._feeds)

    def get_output_names(self) -> list[str]:
        return [x.name for x in self._fetches]

    def get_input_tensor_shape(self) -> dict[str, list[int]]:
        """As the model declares them, with -1 for a free length."""
        return {name: list(x.shape) for name, x in self._feeds.items()}

    def get_input_handle(self, name: str) -> Handle:
        return _named("input", self._inputs, name)

    def get_output_handle(self, name: str) -> Handle:
        return _named("output", self._outputs, name)

    get_input_tensor, get_output_tensor = get_input_handle, get_output_handle

    def _feed(self, name: str, values: Any, lod: Offsets) -> Tensor:
        x, wanted = on_place(values, self._place), numpy_dtype(self._feeds[name].dtype)
        # Python's own floats and integers are wider than most models' inputs.
        if (
            x._dtype != wanted
            and x._dtype.kind == wanted.kind
            and (wanted.kind == "f" or x._dtype < wanted)
        ):
            x = astype(x, wanted)
        # Paddle's generations disagree on whether a scalar has an axis.
        if {x._shape, declared := tuple(self._feeds[name].shape)} == {(), (1,)}:
            x = P.reshape(x, declared)
        own = wrap(x._data, x._place)
        own._shared = x._shared
        return with_lod(own, checked_lod(name, lod, x))

    def _results(self, given: dict[str, tuple[Any, Offsets]]) -> list[Tensor]:
        with self._modes():
            return self._model._run([self._feed(name, *given[name]) for name in self._feeds])

    def zero_copy_run(self) -> bool:
        """Compute the output handles from the input handles."""
        results = self._results({name: (x._held(), x._lod) for name, x in self._inputs.items()})
        for var, result in zip(self._fetches, results, strict=True):
            self._outputs[var.name]._take(result)
        return True

    def run(self, inputs: Sequence[Any] | None = None) -> Any:
        """The outputs for a list of PaddleTensors, or of tensors or arrays, in the same form.

        Without inputs it is `zero_copy_run`.
        """
        if inputs is None:
            return self.zero_copy_run()
        if not isinstance(inputs, list | tuple):
            raise ArgumentTypeError(f"run takes a list of inputs, got {type(inputs).__name__}")
        if len(inputs) != len(self._feeds):
            raise ArgumentError(f"got {len(inputs)} inputs, expected {self.get_input_names()}")
        if not all(isinstance(x, PaddleTensor) for x in inputs):
            pairs = zip(self._feeds, inputs, strict=True)
            return self._results({name: (x, lod_of(x)) for name, x in pairs})
        names = [x.name for x in inputs] if self._by_name else list(self._feeds)
        if set(names) != self._feeds.keys():
            raise ArgumentError(f"the inputs are named {names}, expected {self.get_input_names()}")
        results = self._results(
            {n: (x.as_ndarray(), x.lod) for n, x in zip(names, inputs, strict=True)}
        )
        pairs = zip(self.get_output_names(), results, strict=True)
        return [PaddleTensor(x.numpy(), name, lod_of(x)) for name, x in pairs]

    def try_shrink_memory(self) -> int:
        """Programs call this after each run. Plans are bounded anyway, and so they stay."""
        return 0

    def clear_intermediate_tensor(self) -> None:
        """A run leaves no such tensors."""


def _named(kind: str, handles: dict[str, Handle], name: str) -> Handle:
    if name not in handles:
        raise ArgumentError(f"the model has no {kind} {name!r}; it has {list(handles)}")
    return handles[name]


def create_predictor(config: AnalysisConfig | NativeConfig) -> Predictor:
    """Load the model that `config` names."""
    return Predictor(config)


class PredictorPool:
    """`size` clones of one predictor."""

    def __init__(self, config: AnalysisConfig, size: int = 1) -> None:
        first = Predictor(config)
        self._predictors = [first.clone() for _ in range(size)]

    def retrieve(self, index: int) -> Predictor:
        return self._predictors[index]

    retrive = retrieve  # as Paddle 2 spells it


def get_version() -> str:
    """In the form of Paddle's."""
    return "version: 1.8.5\ncommit: gpugraph\n"


def get_trt_compile_version() -> tuple[int, int, int]:
    """Zeros, as from a Paddle without TensorRT."""
    return 0, 0, 0


get_trt_runtime_version = get_trt_compile_version
