"""Paddle's predictors, over `compile`. This is `paddle.inference`; `fluid.core` has 1.x's names."""

from gpugraph.inference.config import AnalysisConfig, NativeConfig, PrecisionType
from gpugraph.inference.config import AnalysisConfig as Config
from gpugraph.inference.predictors import (
    Predictor,
    PredictorPool,
    create_predictor,
    get_trt_compile_version,
    get_trt_runtime_version,
    get_version,
)
from gpugraph.inference.predictors import Predictor as AnalysisPredictor
from gpugraph.inference.predictors import create_predictor as create_paddle_predictor
from gpugraph.inference.tensors import (
    DataType,
    PaddleBuf,
    PaddleTensor,
    PlaceType,
    get_num_bytes_of_data_type,
)
from gpugraph.inference.tensors import DataType as PaddleDType
from gpugraph.inference.tensors import Handle as Tensor
from gpugraph.inference.tensors import Handle as ZeroCopyTensor

__all__ = [
    "AnalysisConfig",
    "AnalysisPredictor",
    "Config",
    "DataType",
    "NativeConfig",
    "PaddleBuf",
    "PaddleDType",
    "PaddleTensor",
    "PlaceType",
    "PrecisionType",
    "Predictor",
    "PredictorPool",
    "Tensor",
    "ZeroCopyTensor",
    "create_paddle_predictor",
    "create_predictor",
    "get_num_bytes_of_data_type",
    "get_trt_compile_version",
    "get_trt_runtime_version",
    "get_version",
]
