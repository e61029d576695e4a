"""MobileNetV2 (Sandler et al., 2018), with the layer names of torchvision's checkpoints."""

from __future__ import annotations

from gpugraph.core.tensor import Tensor
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import BatchNorm, Dropout, Layer, Linear, Pool2D, Sequential
from gpugraph.fluid.initializer import Initializer
from gpugraph.models._parts import conv, first_values
from gpugraph.models._weights import Pretrained, build

#: Expansion, output channels, blocks, and the first block's stride.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _unit(
    inputs: int, outputs: int, size: int, first: Initializer, stride: int = 1, groups: int = 1
) -> Sequential:
    return Sequential(
        conv(inputs, outputs, size, first, stride, groups), BatchNorm(outputs, "relu6")
    )


class InvertedResidual(Layer):
    def __init__(
        self, inputs: int, outputs: int, stride: int, expansion: int, first: Initializer
    ) -> None:
        super().__init__()
        wide = inputs * expansion
        self.conv = Sequential(
            *([_unit(inputs, wide, 1, first)] if expansion != 1 else []),
            _unit(wide, wide, 3, first, stride, groups=wide),
            conv(wide, outputs, 1, first),
            BatchNorm(outputs),
        )
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv(x)
        return y + x if self.has_shortcut else y


class MobileNetV2(Layer):
    def __init__(self, num_classes: int, first: Initializer) -> None:
        super().__init__()
        channels = 32
        features: list[Layer] = [_unit(3, channels, 3, first, stride=2)]
        for expansion, outputs, count, stride in _STAGES:
            for position in range(count):
                step = stride if position == 0 else 1
                features.append(InvertedResidual(channels, outputs, step, expansion, first))
                channels = outputs
        self.features = Sequential(*features, _unit(channels, 1280, 1, first))
        self.avgpool = Pool2D(pool_type="avg", global_pooling=True)
        self.classifier = Sequential(
            Dropout(0.2, dropout_implementation="upscale_in_train"), Linear(1280, num_classes)
        )

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(layers.flatten(self.avgpool(self.features(x))))
        return logits


def mobilenet_v2(pretrained: Pretrained = False, num_classes: int = 1000) -> Layer:
    """MobileNetV2. `pretrained` is a weight file, a weight folder or a hub name."""
    first = first_values(pretrained)
    return build(
        "mobilenet_v2", lambda: MobileNetV2(num_classes, first), "classifier.1", pretrained
    )
