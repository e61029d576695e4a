"""What Paddle 1.8.5 accepts although it never promises to, and the little of hapi that it has."""

import os
import random
from unittest import mock

import numpy as np


def array_initializer_gives_the_shape(paddle):
    fluid, D = paddle.fluid, paddle.fluid.dygraph

    def array(*shape):
        values = np.sin(np.arange(np.prod(shape), dtype="float32")).reshape(shape)
        return fluid.initializer.NumpyArrayInitializer(values)

    images = np.cos(np.arange(50, dtype="float32")).reshape(1, 2, 5, 5)
    cases = {
        "more inputs": (D.Linear(3, 2, array(5, 2), False), images[0, 0]),
        "oblong filter": (
            D.Conv2D(2, 1, 3, param_attr=array(2, 2, 1, 3), bias_attr=array(2, 1, 1)),
            images,
        ),
        "larger table": (D.Embedding([3, 2], param_attr=array(5, 4)), np.array([4, 0])),
    }
    found = {"bias": D.Linear(5, 2, bias_attr=array(1, 2)).bias}
    for name, (layer, x) in cases.items():
        found[name] = layer(D.to_variable(x))
        fluid.layers.reduce_sum(found[name]).backward()
        found.update({f"{name} {i}": p.gradient() for i, p in enumerate(layer.parameters())})
    return found


def metrics_ignore_further_rows(paddle):
    metrics, chances = paddle.fluid.metrics, np.array([[0.8], [0.3], [0.6], [0.2], [0.9]])
    found = {}
    for metric, preds in (
        (metrics.Auc("auc"), np.hstack([1 - chances, chances])),
        (metrics.Precision(), chances),
        (metrics.Recall(), chances),
    ):
        metric.update(preds, np.array([[1], [1], [0], [0]]))
        found[type(metric).__name__] = metric.eval()
    return found


def placeholders_inside_a_guard(paddle):
    fluid, place = paddle.fluid, paddle.fluid.CPUPlace()
    fields = [fluid.data("a", [None, 3]), fluid.layers.data("b", [1], dtype="int64")]
    loader = fluid.io.PyReader(feed_list=fields, capacity=2, return_list=True)
    loader.decorate_sample_list_generator(lambda: iter([[([1.5, 2, 3], 1)] * 2]), place)
    ((a, b),) = loader()
    described = [(x.name, x.shape, str(x.dtype), x.stop_gradient) for x in fields]
    kept = "a" in fluid.default_main_program().global_block().vars
    return {"fields": repr(described), "kept": kept, "a": a, "b": b}


def distributed_batch_sampler(paddle):
    found = {}
    for size, ranks, shuffle, drop_last in (
        (7, 1, False, False),
        (11, 3, True, False),
        (11, 3, False, True),
        (12, 2, True, True),
        (2, 3, False, False),
    ):
        for rank in range(ranks):
            job = {"PADDLE_TRAINER_ID": str(rank), "PADDLE_TRAINERS_NUM": str(ranks)}
            with mock.patch.dict(os.environ, job):
                make = paddle.incubate.hapi.distributed.DistributedBatchSampler
                sampler = make(range(size), 3, shuffle, drop_last)
            epochs = [list(sampler), list(sampler)]
            sampler.set_epoch(7)
            found[repr((size, ranks, shuffle, rank))] = repr([len(sampler), *epochs, list(sampler)])
    return found


def colour_transforms(paddle):
    vision, found = paddle.incubate.hapi.vision, {}
    image = np.random.RandomState(0).randint(0, 256, (3, 4, 3))
    for name in ("Brightness", "Contrast", "Saturation", "Hue"):
        np.random.seed(3)
        transform = getattr(vision.transforms, name + "Transform")(0.4)
        for turn in range(3):
            found[f"{name} {turn}"] = transform(image.astype("uint8"))
    random.seed(1)
    found["jitter"] = vision.ColorJitter(0.3, 0.3, 0.3)(image.astype("float32"))
    return found
