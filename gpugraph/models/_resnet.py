"""ResNet v1.5 (He et al., 2015), with the layer names of the usual checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpugraph.core.tensor import Tensor
from gpugraph.fluid import layers
from gpugraph.fluid._arguments import named
from gpugraph.fluid.dygraph import BatchNorm, Layer, Linear, Pool2D, Sequential
from gpugraph.fluid.initializer import Initializer
from gpugraph.models._parts import conv, first_values
from gpugraph.models._weights import Pretrained, build


class Block(Layer):
    """Two 3x3 convolutions, or a 1x1, 3x3, 1x1 bottleneck, around a shortcut."""

    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, first: Initializer
    ) -> None:
        super().__init__()
        if bottleneck:
            plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        else:
            plan = [(width, 3, stride), (width, 3, 1)]
        self.depth = len(plan)
        channels = inputs
        for number, (outputs, size, step) in enumerate(plan, 1):
            act = "relu" if number < self.depth else None
            self.add_sublayer(f"conv{number}", conv(channels, outputs, size, first, step))
            self.add_sublayer(f"bn{number}", BatchNorm(outputs, act))
            channels = outputs
        self.outputs = channels
        self.downsample = None
        if stride != 1 or channels != inputs:
            projection = conv(inputs, channels, 1, first, stride)
            self.downsample = Sequential(projection, BatchNorm(channels))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
        shortcut = x if self.downsample is None else self.downsample(x)
        return layers.elementwise_add(y, shortcut, act="relu")


class ResNet(Layer):
    def __init__(
        self, depths: Sequence[int], bottleneck: bool, num_classes: int, first: Initializer
    ) -> None:
        super().__init__()
        channels = 64
        self.conv1 = conv(3, channels, 7, first, stride=2)
        self.bn1 = BatchNorm(channels, "relu")
        self.maxpool = Pool2D(3, "max", pool_stride=2, pool_padding=1)
        for stage, depth in enumerate(depths):
            blocks = []
            for position in range(depth):
                stride = 2 if stage > 0 and position == 0 else 1
                blocks.append(Block(channels, 64 << stage, stride, bottleneck, first))
                channels = blocks[-1].outputs
            self.add_sublayer(f"layer{stage + 1}", Sequential(*blocks))
        self.avgpool = Pool2D(pool_type="avg", global_pooling=True)
        self.fc = Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = self.fc(layers.flatten(self.avgpool(x)))
        return logits


def _resnet(name: str, depths: Sequence[int], bottleneck: bool) -> Callable[..., Layer]:
    def function(pretrained: Pretrained = False, num_classes: int = 1000) -> Layer:
        first = first_values(pretrained)
        return build(name, lambda: ResNet(depths, bottleneck, num_classes, first), "fc", pretrained)

    doc = "A residual network. `pretrained` is True, a weight file or folder, or a hub name."
    return named(function, name, doc)


resnet18 = _resnet("resnet18", (2, 2, 2, 2), bottleneck=False)
resnet34 = _resnet("resnet34", (3, 4, 6, 3), bottleneck=False)
resnet50 = _resnet("resnet50", (3, 4, 6, 3), bottleneck=True)
resnet101 = _resnet("resnet101", (3, 4, 23, 3), bottleneck=True)
resnet152 = _resnet("resnet152", (3, 8, 36, 3), bottleneck=True)
