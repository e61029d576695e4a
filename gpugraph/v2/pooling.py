"""`paddle.v2.pooling`. The longer names are those of v2's configuration files."""

__all__ = [
    "Avg",
    "AvgPooling",
    "BasePool",
    "BasePoolingType",
    "CudnnAvg",
    "CudnnAvgInclPad",
    "CudnnAvgInclPadPooling",
    "CudnnAvgPooling",
    "CudnnMax",
    "CudnnMaxPooling",
    "Max",
    "MaxPooling",
    "MaxWithMask",
    "MaxWithMaskPooling",
]


class BasePool:
    """A way to pool an image. `name` is how a ModelConfig spells it."""

    name: str


class Max(BasePool):
    """The largest value in the window."""

    name = "max-projection"


class Avg(BasePool):
    """The mean of the part of the window that lies in the image."""

    name = "avg-projection"


class MaxWithMask(BasePool):
    """As `Max`; v2 also kept where each maximum was."""

    name = "max-pool-with-mask"


class CudnnMax(BasePool):
    """As `Max`."""

    name = "cudnn-max-pool"


class CudnnAvg(BasePool):
    """As `Avg`."""

    name = "cudnn-avg-pool"


class CudnnAvgInclPad(BasePool):
    """The mean of the whole window, padding included."""

    name = "cudnn-avg-incl-pad-pool"


BasePoolingType = BasePool
AvgPooling = Avg
CudnnAvgPooling = CudnnAvg
CudnnAvgInclPadPooling = CudnnAvgInclPad
CudnnMaxPooling = CudnnMax
MaxPooling = Max
MaxWithMaskPooling = MaxWithMask
