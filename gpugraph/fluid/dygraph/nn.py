"""The standard layers, with the arguments, parameter names and first values of Paddle 1.8."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.dygraph._convolution import (
    Conv2D,
    Conv2DTranspose,
    Conv3D,
    Conv3DTranspose,
    Pool2D,
)
from gpugraph.fluid.dygraph._dense import FC, BilinearTensorProduct, Embedding, Linear, TreeConv
from gpugraph.fluid.dygraph._losses import NCE, BCELoss, L1Loss, MSELoss, NLLLoss
from gpugraph.fluid.dygraph._norms import (
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    SpectralNorm,
)
from gpugraph.fluid.dygraph._pointwise import Dropout, PRelu
from gpugraph.fluid.dygraph._recurrent import GRUUnit
from gpugraph.fluid.dygraph._sequence import RowConv, SequenceConv  # noqa: F401

__all__ = [
    "FC",
    "NCE",
    "BCELoss",
    "BatchNorm",
    "BilinearTensorProduct",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "Dropout",
    "Embedding",
    "GRUUnit",
    "GroupNorm",
    "InstanceNorm",
    "L1Loss",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "NLLLoss",
    "PRelu",
    "Pool2D",
    "SpectralNorm",
    "TreeConv",
]
__getattr__ = _namespace.explain_missing(__name__)
