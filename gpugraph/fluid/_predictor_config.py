"""Which inference model a predictor runs, and where."""

from __future__ import annotations

import enum
from typing import Any

from gpugraph.formats.files import PathLike


class AnalysisConfig:
    """Takes a model's folder, or its program's file and the file of its weights."""

    class Precision(enum.IntEnum):
        Float32 = 0
        Int8 = 1
        Half = 2

    Float32, Int8, Half = Precision.Float32, Precision.Int8, Precision.Half

    def __init__(self, model: Any = "", params_file: PathLike | None = None) -> None:
        self._device: int | None = None
        self._by_name = False
        self._contents: tuple[bytes, bytes] | None = None
        self._folder: PathLike = ""
        self._files: list[PathLike] = ["", ""]
        if isinstance(model, AnalysisConfig):
            vars(self).update(vars(model), _files=list(model._files))
        else:
            self.set_model(model, params_file)

    def set_model(self, model: PathLike, params_file: PathLike | None = None) -> None:
        if params_file is None:
            self._folder = model
        else:
            self._files = [model, params_file]

    def set_prog_file(self, path: PathLike) -> None:
        self._files[0] = path

    def set_params_file(self, path: PathLike) -> None:
        self._files[1] = path

    def set_model_buffer(self, model: bytes, model_size: int, params: bytes, size: int) -> None:
        """The contents of the two files."""
        self._contents = model[:model_size], params[:size]

    def model_dir(self) -> PathLike:
        return self._folder

    def prog_file(self) -> PathLike:
        return self._files[0]

    def params_file(self) -> PathLike:
        return self._files[1]

    def enable_use_gpu(self, memory_pool_init_size_mb: int, device_id: int = 0) -> None:
        self._device = device_id

    def disable_gpu(self) -> None:
        self._device = None

    def use_gpu(self) -> bool:
        return self._device is not None

    def gpu_device_id(self) -> int:
        return self._device or 0

    def switch_specify_input_names(self, x: bool = True) -> None:
        """Have `run` match its inputs by name, and not by position."""
        self._by_name = bool(x)

    def specify_input_name(self) -> bool:
        return self._by_name

    def _tune(self, *args: Any, **kwargs: Any) -> None:
        """It tunes Paddle's engine, and has no effect here."""

    delete_pass = disable_glog_info = enable_memory_optim = enable_mkldnn = enable_profile = _tune
    enable_tensorrt_engine = set_trt_dynamic_shape_info = set_optim_cache_dir = _tune
    set_cpu_math_library_num_threads = set_mkldnn_cache_capacity = set_mkldnn_op = _tune
    switch_ir_debug = switch_ir_optim = switch_use_feed_fetch_ops = _tune
