"""Image classifiers for NCHW batches, normalised with ImageNet's mean and deviation."""

from gpugraph.models._mobilenet import mobilenet_v2
from gpugraph.models._resnet import resnet18, resnet34, resnet50, resnet101, resnet152

__all__ = ["mobilenet_v2", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]
