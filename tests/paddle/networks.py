"""Small programs that run unchanged on Paddle 1.8 and on gpugraph. Python 3.7 syntax."""

import numpy as np

STEPS = 12


def optimizers(fluid):
    decay = fluid.regularizer
    return {
        "sgd": lambda p: fluid.optimizer.SGD(0.05, p, regularization=decay.L1Decay(1e-3)),
        "momentum": lambda p: fluid.optimizer.Momentum(
            0.02, 0.9, p, regularization=decay.L2Decay(1e-2)
        ),
        "nesterov": lambda p: fluid.optimizer.Momentum(0.02, 0.8, p, use_nesterov=True),
        "adam": lambda p: fluid.optimizer.Adam(0.01, beta1=0.8, epsilon=1e-4, parameter_list=p),
    }


def classifier(fluid):
    D = fluid.dygraph

    class SmallConvNet(D.Layer):
        def __init__(self):
            super().__init__()
            slow = fluid.ParamAttr(learning_rate=0.5, regularizer=fluid.regularizer.L2Decay(0.05))
            self.stem = D.Sequential(
                D.Conv2D(3, 8, 3, padding=1, bias_attr=False),
                D.BatchNorm(8, act="relu"),
                D.Pool2D(2, pool_stride=2),
            )
            self.depthwise = D.Conv2D(
                8, 8, 3, padding=1, groups=8, param_attr=slow, bias_attr=False
            )
            self.norm = D.BatchNorm(8, momentum=0.7, epsilon=1e-3)
            self.up = D.Conv2DTranspose(
                8, 4, 2, stride=2, bias_attr=fluid.ParamAttr(trainable=False)
            )
            self.pool = D.Pool2D(4, "avg", 4)
            self.head = D.Linear(16, 5, act="softmax")

        def forward(self, x):
            x = self.stem(x)
            x = fluid.layers.relu(x + self.norm(self.depthwise(x)))
            return self.head(fluid.layers.reshape(self.pool(self.up(x)), [0, -1]))

    return SmallConvNet()


def train(fluid, optimizer):
    """The losses, the final weights, and the predictions in eval."""
    random = np.random.RandomState(0)
    model = classifier(fluid)
    for name, parameter in model.state_dict().items():
        if len(parameter.shape) > 1 or name.endswith("bias"):
            parameter.set_value(random.normal(0, 0.3, parameter.shape).astype("float32"))
    images = random.normal(size=(2, 6, 3, 8, 8)).astype("float32")
    labels = random.randint(0, 5, (2, 6, 1)).astype("int64")
    stepper = optimizers(fluid)[optimizer](model.parameters())
    losses = []
    for step in range(STEPS):
        x, y = (fluid.dygraph.to_variable(data[step % 2]) for data in (images, labels))
        loss = fluid.layers.mean(fluid.layers.cross_entropy(model(x), y))
        loss.backward()
        stepper.minimize(loss)
        model.clear_gradients()
        losses.append(loss.numpy()[0])
    model.eval()
    found = {"losses": np.array(losses), "predictions": model(x).numpy()}
    found.update((name, p.numpy()) for name, p in model.state_dict().items())
    return found


def zoo(fluid):
    """One of each layer, shared and nested, large enough to show how it is initialised."""
    D, init = fluid.dygraph, fluid.initializer

    class MyRNNCell2D(D.Layer):
        def __init__(self):
            super().__init__()
            self.free = self.create_parameter([60, 40])
            self.offset = self.create_parameter([9], is_bias=True)
            self.dense = D.Linear(50, 70)
            self.again = self.dense
            self.named = D.Linear(3, 2, param_attr="my_weight", bias_attr=False)
            self.stack = D.LayerList([D.Conv2D(16, 24, 3, groups=2), D.Conv2DTranspose(16, 24, 3)])
            self.steps = D.Sequential(("bn", D.BatchNorm(3)), ("ln", D.LayerNorm([2, 3])))
            self.table = D.Embedding([90, 30])
            self.scoped = D.Layer("scope")
            self.drawn = D.ParameterList(
                [
                    self.create_parameter([20, 10, 4, 4], default_initializer=initializer)
                    for initializer in (
                        init.Constant(0.25),
                        init.Uniform(-0.5, 2.0),
                        init.Normal(1.0, 0.1),
                        init.TruncatedNormal(1.0, 0.1),
                        init.Xavier(uniform=False),
                        init.Xavier(fan_in=10, fan_out=20),
                        init.MSRA(),
                        init.MSRA(uniform=False, fan_in=8),
                        init.NumpyArrayInitializer(
                            np.arange(3200, dtype="float32").reshape(20, 10, 4, 4)
                        ),
                    )
                ]
            )

    return MyRNNCell2D()


def describe(model):
    """Names and shapes, and percentiles of each parameter's first values."""
    return {
        "layers": [layer.full_name() for layer in [model, *model.sublayers()]],
        "parameters": [p.name for p in model.parameters()],
        "state": [
            [key, p.name, list(p.shape), p.trainable, p.stop_gradient]
            for key, p in model.state_dict().items()
        ],
        "percentiles": {
            p.name: [
                round(float(q), 5) for q in np.percentile(p.numpy(), [1, 10, 30, 50, 70, 90, 99])
            ]
            for p in model.parameters()
            if p.name != "my_weight"
        },
    }
