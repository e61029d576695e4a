"""The predictors of `fluid.core`. Each runs an inference model in a scope of its own."""

from __future__ import annotations

import copy
import enum
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.modes import switched
from gpugraph.core.places import CPUPlace, CUDAPlace
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.fluid import core
from gpugraph.fluid._inference_models import load_inference_model
from gpugraph.fluid._predictor_config import AnalysisConfig
from gpugraph.fluid.executor import Executor, LoDTensor, Scope, scope_guard

Offsets = Sequence[Sequence[int]]


class PaddleDType(enum.IntEnum):
    FLOAT32 = 0
    INT64 = 1
    INT32 = 2


def _type_of(values: NDArray[Any]) -> PaddleDType:
    if values.dtype.kind == "f":
        return PaddleDType.FLOAT32
    return PaddleDType.INT64 if values.dtype.itemsize == 8 else PaddleDType.INT32


class PaddleBuf:
    """A flat copy of some numbers."""

    def __init__(self, values: Any = ()) -> None:
        self.reset(values)

    def reset(self, values: Any) -> None:
        self._values: NDArray[Any] = np.array(values).ravel()

    def tolist(self, dtype: str) -> Any:
        return self._values.astype(dtype).tolist()

    def float_data(self) -> Any:
        return self.tolist("float32")

    def int32_data(self) -> Any:
        return self.tolist("int32")

    def int64_data(self) -> Any:
        return self.tolist("int64")

    def empty(self) -> bool:
        return not self._values.size


class PaddleTensor:
    """An input or an output of `run`. Its `lod` has offsets."""

    def __init__(
        self, data: Any = None, name: str = "", lod: Offsets = (), copy: bool = True
    ) -> None:
        self.name, self.lod = name, [list(level) for level in lod]
        self.data = PaddleBuf(() if data is None else data)
        self.shape = [] if data is None else list(np.shape(data))
        self.dtype = _type_of(self.data._values)

    def as_ndarray(self) -> NDArray[Any]:
        values = self.data._values
        if values.size != math.prod(self.shape):
            raise ShapeError(
                f"PaddleTensor {self.name!r} has {values.size} numbers for the shape {self.shape}"
            )
        return values.astype(PaddleDType(self.dtype).name.lower()).reshape(self.shape)


class ZeroCopyTensor:
    """An input or an output of `zero_copy_run`. It keeps its values and LoD from run to run."""

    def __init__(self, name: str) -> None:
        self._name, self._lod = name, list[list[int]]()
        self._values: NDArray[Any] | None = None

    def _held(self) -> NDArray[Any]:
        if self._values is None:
            raise ArgumentError(
                f"{self._name!r} has no values; copy_from_cpu gives them to an input, and "
                "zero_copy_run to an output"
            )
        return self._values

    def copy_from_cpu(self, data: Any) -> None:
        values = np.asarray(data)
        self._values = values.astype("float32" if values.dtype == np.float64 else values.dtype)

    def copy_to_cpu(self) -> NDArray[Any]:
        return self._held().copy()

    def reshape(self, shape: Sequence[int]) -> None:
        """As in Paddle, it is `copy_from_cpu` that decides the shape."""

    def shape(self) -> list[int]:
        return list(self._held().shape)

    def type(self) -> PaddleDType:
        return _type_of(self._held())

    def lod(self) -> list[list[int]]:
        return copy.deepcopy(self._lod)

    def set_lod(self, lod: Offsets) -> None:
        self._lod = [list(level) for level in lod]


def _source(config: AnalysisConfig) -> tuple[Any, Any, Any]:
    """The folder and the two files, as `load_inference_model` takes them."""
    if config._contents is not None:
        return None, *config._contents
    if config.model_dir():
        return config.model_dir(), None, None
    if not config.prog_file():
        raise ArgumentError("the AnalysisConfig names no model; give it a folder or two files")
    model, params = (x and os.path.abspath(x) for x in config._files)
    return os.path.dirname(model), model, params or None


class AnalysisPredictor:
    def __init__(self, config: AnalysisConfig) -> None:
        if not isinstance(config, AnalysisConfig):
            raise ArgumentTypeError(f"expected an AnalysisConfig, got {type(config).__name__}")
        place = CUDAPlace(config.gpu_device_id()) if config.use_gpu() else CPUPlace()
        self._executor, self._scope = Executor(place), Scope()
        self._by_name, (folder, *files) = config.specify_input_name(), _source(config)
        with switched(place=None), scope_guard(self._scope):
            self._program, feeds, fetches = load_inference_model(folder, self._executor, *files)
        for name in feeds:  # Paddle's predictors take any shape that the operators do
            self._program.global_block().var(name).need_check_feed = False
        self._add_tensors(feeds, [x.name for x in fetches])

    def _add_tensors(self, feeds: list[str], fetches: list[str]) -> None:
        self._fetches = fetches
        self._inputs, self._outputs = ({n: ZeroCopyTensor(n) for n in x} for x in (feeds, fetches))

    def clone(self) -> AnalysisPredictor:
        """One that shares the weights, with inputs and outputs of its own."""
        made = copy.copy(self)
        made._add_tensors(self.get_input_names(), self._fetches)
        return made

    def get_input_names(self) -> list[str]:
        return list(self._inputs)

    def get_output_names(self) -> list[str]:
        return list(self._fetches)

    def get_input_tensor(self, name: str) -> ZeroCopyTensor:
        return _named("input", self._inputs, name)

    def get_output_tensor(self, name: str) -> ZeroCopyTensor:
        return _named("output", self._outputs, name)

    def _run(self, inputs: Mapping[str, tuple[Any, Offsets]]) -> list[tuple[str, Any, Any]]:
        feed = {name: LoDTensor() for name in inputs}
        for name, (values, lod) in inputs.items():
            feed[name].set(values, self._executor.place)
            feed[name].set_lod(lod)
        found = self._executor.run(
            self._program, feed, self._fetches, scope=self._scope, return_numpy=False
        )
        return [(name, np.array(x), x.lod()) for name, x in zip(self._fetches, found, strict=True)]

    def run(self, inputs: Sequence[PaddleTensor]) -> list[PaddleTensor]:
        """The outputs for a list of inputs."""
        if not isinstance(inputs, list | tuple) or any(type(x) is not PaddleTensor for x in inputs):
            raise ArgumentTypeError("a predictor's run takes a list of PaddleTensors")
        if len(inputs) != len(self._inputs):
            raise ArgumentError(f"got {len(inputs)} inputs, expected {self.get_input_names()}")
        names = [x.name for x in inputs] if self._by_name else self._inputs
        given = {name: (x.as_ndarray(), x.lod) for name, x in zip(names, inputs, strict=True)}
        return [PaddleTensor(values, name, lod) for name, values, lod in self._run(given)]

    def zero_copy_run(self) -> bool:
        """Compute the output tensors from the input tensors."""
        given = {name: (x._held(), x._lod) for name, x in self._inputs.items()}
        for name, values, lod in self._run(given):
            self._outputs[name]._values, self._outputs[name]._lod = values, lod
        return True


def _named(kind: str, tensors: dict[str, ZeroCopyTensor], name: str) -> ZeroCopyTensor:
    if name not in tensors:
        raise ArgumentError(f"the model has no {kind} {name!r}; it has {list(tensors)}")
    return tensors[name]


def create_paddle_predictor(config: AnalysisConfig) -> AnalysisPredictor:
    """Load the model that `config` names."""
    return AnalysisPredictor(config)


# They are names of `core`, which lies below the Executor and so cannot import them.
_PUBLIC = AnalysisConfig, PaddleBuf, PaddleDType, PaddleTensor, create_paddle_predictor
vars(core).update({x.__name__: x for x in _PUBLIC})
core.__all__ += [x.__name__ for x in _PUBLIC]
