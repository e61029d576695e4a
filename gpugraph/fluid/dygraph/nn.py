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
from gpugraph.fluid.dygraph._norms import (
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    SpectralNorm,
)
from gpugraph.fluid.dygraph._pointwise import Dropout, PRelu

__all__ = [
    "FC",
    "BatchNorm",
    "BilinearTensorProduct",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "Linear",
    "PRelu",
    "Pool2D",
    "SpectralNorm",
    "TreeConv",
]
__getattr__ = _namespace.explain_missing(__name__)
