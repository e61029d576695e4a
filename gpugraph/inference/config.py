"""Which inference model a predictor runs, where, and in what precision."""

from __future__ import annotations

import enum
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpugraph.errors import ArgumentError, UnsupportedError
from gpugraph.formats.files import PathLike
from gpugraph.formats.paddle.programs import load_program
from gpugraph.graph.program import Program


class PrecisionType(enum.IntEnum):
    Float32 = 0
    Int8 = 1
    Half = 2
    Bfloat16 = 3


_DTYPES = {PrecisionType.Half: "float16", PrecisionType.Bfloat16: "bfloat16"}

#: The switches that only tune Paddle's engine, and so do nothing here.
_TUNING = """
    collect_shape_range_info delete_pass disable_mkldnn_fc_passes disable_onednn_fc_passes
    enable_cinn enable_custom_passes enable_dlnne enable_low_precision_io enable_memory_optim
    enable_mkldnn_int8 enable_new_executor enable_onednn_int8 enable_openvino_engine
    enable_ort_optimization enable_profile enable_quantizer enable_save_optim_model
    enable_tensorrt_dla enable_tensorrt_explicit_quantization enable_tensorrt_inspector
    enable_tensorrt_memory_optim enable_tensorrt_oss enable_tensorrt_varseqlen
    enable_tuned_tensorrt_dynamic_shape exp_disable_mixed_precision_ops
    exp_disable_tensorrt_dynamic_shape_ops exp_disable_tensorrt_ops exp_disable_tensorrt_subgraph
    exp_enable_mixed_precision_ops exp_enable_use_cutlass exp_specify_tensorrt_subgraph_precision
    mark_trt_engine_outputs set_bfloat16_op set_mkldnn_cache_capacity set_mkldnn_op
    set_onednn_cache_capacity set_onednn_op set_optim_cache_dir set_optimization_level
    set_tensorrt_optimization_level set_trt_dynamic_shape_info switch_ir_debug use_optimized_model
""".split()  # noqa: SIM905
#: Those whose setting can be asked for: the method that asks, its first answer, and for each method
#: that sets it, the value that it sets unless it is given one.
_REMEMBERED: dict[str, tuple[Any, dict[str, Any]]] = {
    "cpu_math_library_num_threads": (1, {"set_cpu_math_library_num_threads": 1}),
    "glog_info_disabled": (False, {"disable_glog_info": True}),
    "ir_optim": (True, {"switch_ir_optim": True}),
    "mkldnn_enabled": (False, {"enable_mkldnn": True, "disable_mkldnn": False}),
    "new_ir_enabled": (False, {"enable_new_ir": True}),
    "onednn_enabled": (False, {"enable_onednn": True, "disable_onednn": False}),
    "onnxruntime_enabled": (False, {"enable_onnxruntime": True, "disable_onnxruntime": False}),
    "specify_input_name": (False, {"switch_specify_input_names": True}),
    "use_feed_fetch_ops_enabled": (True, {"switch_use_feed_fetch_ops": True}),
}
_OTHER_DEVICES = "enable_custom_device enable_ipu enable_npu enable_opencl enable_xpu"


def _ignore(self: Any, *args: Any, **kwargs: Any) -> None:
    """It tunes Paddle's engine, and has no effect here."""


class _Passes:
    """Paddle's list of rewrites, which is empty here."""

    append_pass = delete_pass = insert_pass = set_passes = turn_on_debug = _ignore

    def all_passes(self) -> list[str]:
        return []


class AnalysisConfig:
    """Takes a model's folder; its two files; or a folder and the name that those start with."""

    Precision = PrecisionType
    Float32, Int8, Half, Bfloat16 = PrecisionType

    def __init__(self, model: Any = "", params_file: PathLike | None = None) -> None:
        self._device: int | None = None
        self._pool_size, self._gpu_precision, self._cpu_dtype = 0, PrecisionType.Float32, "float32"
        self._tensorrt: PrecisionType | None = None
        self._contents: tuple[bytes, bytes] | None = None
        self._folder, self._model, self._params = "", "", ""
        self._settings = {name: first for name, (first, _) in _REMEMBERED.items()}
        if isinstance(model, AnalysisConfig):
            vars(self).update(vars(model), _settings=dict(model._settings))
        else:
            self.set_model(model, params_file)

    # The model

    def set_model(self, model: PathLike, params_file: PathLike | None = None) -> None:
        if params_file is None:
            self._folder, self._model, self._params = os.fspath(model), "", ""
            return
        if os.path.isdir(model):
            stem = os.path.join(model, params_file)
            model = f"{stem}.json" if os.path.exists(f"{stem}.json") else f"{stem}.pdmodel"
            params_file = f"{stem}.pdiparams"
        self._folder, self._model, self._params = "", os.fspath(model), os.fspath(params_file)

    def set_prog_file(self, path: PathLike) -> None:
        self._model = os.fspath(path)

    def set_params_file(self, path: PathLike) -> None:
        self._params = os.fspath(path)

    def set_model_buffer(self, model: bytes, model_size: int, params: bytes, size: int) -> None:
        """The contents of the two files."""
        self._contents = model[:model_size], params[:size]

    def model_dir(self) -> str:
        return self._folder

    def prog_file(self) -> str:
        return self._model

    def params_file(self) -> str:
        return self._params

    def model_from_memory(self) -> bool:
        return self._contents is not None

    def _program(self) -> Program:
        if self._contents is not None:
            with tempfile.TemporaryDirectory() as folder:
                for name, contents in zip(("model", "params"), self._contents, strict=True):
                    Path(folder, name).write_bytes(contents)
                return load_program(folder, "model", "params")
        if self._model:
            model, params = (x and os.path.abspath(x) for x in (self._model, self._params))
            return load_program(self._folder or os.path.dirname(model), model, params or None)
        if not self._folder:
            raise ArgumentError("the config names no model; give it a folder or two files")
        return load_program(self._folder)

    # The place and the precision

    def enable_use_gpu(
        self,
        memory_pool_init_size_mb: int = 100,
        device_id: int = 0,
        precision_mode: PrecisionType = PrecisionType.Float32,
    ) -> None:
        self._device, self._pool_size = device_id, memory_pool_init_size_mb
        self._gpu_precision = PrecisionType(precision_mode)

    def disable_gpu(self) -> None:
        self._device = None

    def use_gpu(self) -> bool:
        return self._device is not None

    def use_xpu(self) -> bool:
        return False

    def gpu_device_id(self) -> int:
        return self._device or 0

    def memory_pool_init_size_mb(self) -> int:
        return self._pool_size

    def enable_tensorrt_engine(
        self,
        workspace_size: int = 1 << 30,
        max_batch_size: int = 1,
        min_subgraph_size: int = 3,
        precision_mode: PrecisionType = PrecisionType.Float32,
        *tuning: Any,
        **more_tuning: Any,
    ) -> None:
        """On a GPU, half precision allows float16. No TensorRT is used, and Int8 is float32."""
        self._tensorrt = PrecisionType(precision_mode)

    def tensorrt_engine_enabled(self) -> bool:
        return self.use_gpu() and self._tensorrt is not None

    def tensorrt_precision_mode(self) -> PrecisionType:
        return self._tensorrt or PrecisionType.Float32

    def enable_mkldnn_bfloat16(self) -> None:
        """On the CPU, allow bfloat16."""
        self._cpu_dtype = "bfloat16"

    enable_onednn_bfloat16 = enable_mkldnn_bfloat16

    def _dtype(self) -> str:
        if not self.use_gpu():
            return self._cpu_dtype
        return _DTYPES.get(self._tensorrt or self._gpu_precision, "float32")

    def pass_builder(self) -> _Passes:
        return _Passes()

    def summary(self) -> str:
        place = f"CUDAPlace({self._device})" if self.use_gpu() else "CPUPlace"
        return f"{self._model or self._folder or 'a model'} on {place}, in {self._dtype()}"


def _asker(name: str) -> Callable[..., Any]:
    return lambda self: self._settings[name]


def _setter(name: str, default: Any) -> Callable[..., None]:
    def set_it(self: AnalysisConfig, *given: Any, **named: Any) -> None:
        self._settings[name] = (*given, *named.values(), default)[0]

    return set_it


def _refusal(name: str) -> Callable[..., None]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(f"{name}: gpugraph runs on the CPU and on CUDA GPUs only")

    return refuse


for _name in _TUNING:
    setattr(AnalysisConfig, _name, _ignore)
for _name, (_, _setters) in _REMEMBERED.items():
    setattr(AnalysisConfig, _name, _asker(_name))
    for _method, _default in _setters.items():
        setattr(AnalysisConfig, _method, _setter(_name, _default))
for _name in _OTHER_DEVICES.split():
    setattr(AnalysisConfig, _name, _refusal(_name))


class NativeConfig:
    """The settings of Paddle's older engine, as attributes."""

    model_dir = prog_file = param_file = ""
    use_gpu = specify_input_name = False
    device, fraction_of_gpu_memory = 0, -1.0
    set_cpu_math_library_num_threads = _ignore

    def _as_analysis_config(self) -> AnalysisConfig:
        config = AnalysisConfig(self.model_dir)
        config.set_prog_file(self.prog_file)
        config.set_params_file(self.param_file)
        config._settings["specify_input_name"] = self.specify_input_name
        if self.use_gpu:
            config.enable_use_gpu(device_id=self.device)
        return config
