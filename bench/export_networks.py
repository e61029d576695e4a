"""Exports seeded networks of many families at their usual widths, for test_networks.py.

Run by Paddle 2: `python -m bench.export_networks FOLDER NAME:SHAPE ...`, with a shape such as
`1x3x224x224`. Each gets the files `FOLDER/NAME_SHAPE.pd*`.
"""

import functools
import os
import sys

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.vision import models, ops

from tests.files.export_vision import calibrate


def unit(inputs, outputs, size=3, stride=1, activation=nn.ReLU, dilation=1):
    padding = size // 2 * dilation
    convolution = nn.Conv2D(inputs, outputs, size, stride, padding, dilation, bias_attr=False)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs), activation())


def twice(inputs, outputs):
    return nn.Sequential(unit(inputs, outputs), unit(outputs, outputs))


class UNet(nn.Layer):
    def __init__(self, widths=(32, 64, 128, 256), classes=4):
        super().__init__()
        self.down = nn.LayerList(map(twice, (3, *widths), widths))
        self.up = nn.LayerList(
            twice(widths[i + 1] + widths[i], widths[i]) for i in reversed(range(len(widths) - 1))
        )
        self.head = nn.Conv2D(widths[0], classes, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = block(paddle.concat([skips.pop(), x], 1))
        return self.head(x)


class DeepLab(nn.Layer):
    """DeepLabv3 on a ResNet-18 whose last stage is dilated, with its pyramid of wider dilations."""

    def __init__(self, classes=21):
        super().__init__()
        body = models.resnet18()
        stem = body.conv1, body.bn1, body.relu, body.maxpool
        dilated = (unit(inputs, 512, dilation=2) for inputs in (256, 512, 512, 512))
        self.body = nn.Sequential(*stem, body.layer1, body.layer2, body.layer3, *dilated)
        self.pyramid = nn.LayerList(
            [unit(512, 256, 1), *(unit(512, 256, dilation=rate) for rate in (6, 12, 18))]
        )
        self.head = nn.Sequential(unit(1024, 256, 1), nn.Conv2D(256, classes, 1))

    def forward(self, x):
        features = self.body(x)
        logits = self.head(paddle.concat([branch(features) for branch in self.pyramid], 1))
        return functional.interpolate(logits, scale_factor=16, mode="bilinear")


def encoder():
    layer = nn.TransformerEncoderLayer(384, 6, 1536, activation="gelu")
    return nn.TransformerEncoder(layer, 4)


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(128, 256, 2, "bidirect"), nn.Linear(512, 32)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class Detector(nn.Layer):
    """YOLOv3's three heads of 80 classes on MobileNetV1, with suppression for each class."""

    ANCHORS = [116, 90, 156, 198, 373, 326], [30, 61, 62, 45, 59, 119], [10, 13, 16, 30, 33, 23]

    def __init__(self):
        super().__init__()
        self.body = models.mobilenet_v1(num_classes=0, with_pool=False)
        leaky = functools.partial(unit, activation=lambda: nn.LeakyReLU(0.1))
        self.necks, self.heads, self.routes = nn.LayerList(), nn.LayerList(), nn.LayerList()
        for inputs, n in [(1024, 512), (768, 256), (384, 128)]:
            self.necks.append(
                nn.Sequential(leaky(inputs, n, 1), leaky(n, 2 * n), leaky(2 * n, n, 1))
            )
            # As after training, few boxes are likely to hold an object.
            rare = paddle.ParamAttr(initializer=nn.initializer.Constant(-3.5))
            self.heads.append(
                nn.Sequential(leaky(n, 2 * n), nn.Conv2D(2 * n, 255, 1, bias_attr=rare))
            )
            self.routes.append(leaky(n, n // 2, 1))

    def forward(self, image):
        maps = [self.body.conv1(image)]
        for block in self.body.dwsl:
            maps.append(block(maps[-1]))
        sizes = paddle.full([image.shape[0], 2], image.shape[2], "int32")
        boxes, scores, x = [], [], None
        for i, features in enumerate([maps[13], maps[11], maps[5]]):
            if x is not None:
                x = functional.interpolate(self.routes[i - 1](x), scale_factor=2)
                features = paddle.concat([x, features], 1)
            x = self.necks[i](features)
            box, score = ops.yolo_box(self.heads[i](x), sizes, self.ANCHORS[i], 80, 0.005, 32 >> i)
            boxes.append(box)
            scores.append(score.transpose([0, 2, 1]))
        if paddle.in_dynamic_mode():
            return scores
        return suppress(paddle.concat(boxes, 1), paddle.concat(scores, 2))


def suppress(boxes, scores):
    """With PaddleDetection's settings for YOLOv3. The operator has no public function."""
    block = paddle.static.default_main_program().current_block()
    dtypes = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    outputs = {slot: block.create_var(dtype=dtype) for slot, dtype in dtypes.items()}
    attrs = {"score_threshold": 0.01, "nms_top_k": 1000, "keep_top_k": 100, "nms_eta": 1.0}
    attrs.update(nms_threshold=0.45, normalized=False, background_label=-1)
    inputs = {"BBoxes": boxes, "Scores": scores}
    block.append_op(type="multiclass_nms3", inputs=inputs, outputs=outputs, attrs=attrs)
    return outputs["Out"]


OWN = {"unet": UNet, "deeplab": DeepLab, "encoder": encoder, "bilstm": Tagger, "yolov3": Detector}


def export(name, shapes, folder):
    paddle.seed(0)
    random = np.random.RandomState(0)
    model = (OWN.get(name) or getattr(models, name))()
    model.eval()
    for text in shapes:
        shape = list(map(int, text.split("x")))
        if text == shapes[0] and any(hasattr(x, "_variance") for x in model.sublayers()):
            with paddle.no_grad():
                calibrate(model, random.randn(2, *shape[1:]).astype("float32"), random)
        spec = paddle.static.InputSpec(shape, "float32", "x")
        paddle.jit.save(model, os.path.join(folder, f"{name}_{text}"), [spec])


if __name__ == "__main__":
    wanted = {}
    for argument in sys.argv[2:]:
        name, shape = argument.split(":")
        wanted.setdefault(name, []).append(shape)
    for name, shapes in wanted.items():
        export(name, shapes, sys.argv[1])
