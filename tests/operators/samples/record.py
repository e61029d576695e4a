"""What a sample consists of, and how either framework runs one."""

import importlib
import zlib

import numpy as np

#: In a shape, the batch size.
N = "batch"
BATCH = 3


class Input:
    """`draw(random, shape)` makes the values; gradients flow to floats unless `constant`."""

    def __init__(self, shape, draw, dtype="float32", constant=False):
        self.shape, self.draw, self.dtype = shape, draw, np.dtype(dtype)
        self.differentiable = self.dtype.kind == "f" and not constant

    def make(self, random, batch):
        shape = tuple(batch if n == N else n for n in self.shape)
        return np.asarray(self.draw(random, shape)).astype(self.dtype)


def real(*shape, scale=1.0, **options):
    return Input(shape, lambda random, shape: scale * random.standard_normal(shape), **options)


def between(low, high, *shape, **options):
    return Input(shape, lambda random, shape: random.uniform(low, high, shape), **options)


def whole(low, high, *shape, dtype="int64", **options):
    """From `low` up to, but without, `high`."""
    return Input(shape, lambda random, shape: random.randint(low, high, shape), dtype, **options)


def distribution(*shape, **options):
    return Input(
        shape, lambda random, shape: random.dirichlet([2] * shape[-1], shape[:-1]), **options
    )


def exactly(values, dtype="float32", **options):
    return Input((), lambda random, shape: values, dtype, **options)


class Sample:
    """`call(fluid, *tensors)` returns a tensor or several.

    `smooth=False` says that finite differences cannot check the gradient: the inputs sit on a
    kink, or the operator stops gradients on purpose. `paddle_gradient=False` says that Paddle 1.8
    has no gradient to compare with, or a wrong one.
    """

    def __init__(self, name, call, *inputs, smooth=True, paddle_gradient=True):
        self.name, self.call, self.inputs = name, call, inputs
        self.smooth, self.paddle_gradient = smooth, paddle_gradient

    def random(self, purpose):
        # RandomState gives the same numbers in every NumPy release.
        return np.random.RandomState(zlib.crc32((self.name + purpose).encode()))

    def arrays(self, batch=BATCH):
        random = self.random("inputs")
        return [spec.make(random, batch) for spec in self.inputs]

    def tensors(self, fluid, arrays):
        tensors = [fluid.dygraph.to_variable(array) for array in arrays]
        for i, spec in enumerate(self.inputs):
            tensors[i].stop_gradient = not spec.differentiable
        return tensors

    def outputs(self, fluid, tensors):
        result = self.call(fluid, *tensors)
        return list(result) if isinstance(result, (list, tuple)) else [result]

    def objective(self, fluid, outputs):
        """A weighted sum of the float outputs, or None if no gradient flows from them."""
        random, total = self.random("weights"), None
        for out in outputs:
            values = out.numpy()
            if values.dtype.kind == "f" and not out.stop_gradient:
                weights = np.asarray(random.uniform(0.5, 1.5, values.shape), values.dtype)
                term = fluid.layers.reduce_sum(out * fluid.dygraph.to_variable(weights))
                total = term if total is None else total + term
        return total

    def results(self, fluid, arrays=None):
        """The outputs and, where Paddle has them, the gradients, by name."""
        tensors = self.tensors(fluid, self.arrays() if arrays is None else arrays)
        outputs = self.outputs(fluid, tensors)
        found = {"out" + str(i): out.numpy() for i, out in enumerate(outputs)}
        if self.paddle_gradient and any(spec.differentiable for spec in self.inputs):
            total = self.objective(fluid, outputs)
            if total is not None:
                total.backward()
            for i, tensor in enumerate(tensors):
                if tensor.gradient() is not None:
                    found["grad" + str(i)] = tensor.gradient()
        return found


def function(name, *inputs, case="", smooth=True, paddle_gradient=True, **arguments):
    """A sample of `fluid.layers.<name>(*tensors, **arguments)`."""
    return Sample(
        name + (" " + case if case else ""),
        lambda fluid, *tensors: getattr(fluid.layers, name)(*tensors, **arguments),
        *inputs,
        smooth=smooth,
        paddle_gradient=paddle_gradient,
    )


def operator(fluid, type, inputs, outputs=("Out",), unused=(), **attrs):
    """Run an operator that has no function in dygraph mode. Paddle also fills `unused` slots."""
    inputs = {slot: x if isinstance(x, list) else [x] for slot, x in inputs.items()}
    if not fluid.in_dygraph_mode():
        block = fluid.default_main_program().current_block()
        made = {slot: block.create_var(name=fluid.unique_name.generate(slot)) for slot in outputs}
        spare = {slot: block.create_var() for slot in unused}
        block.append_op(type=type, inputs=inputs, outputs=dict(made, **spare), attrs=attrs)
        return [made[slot] for slot in outputs]
    if fluid.__name__.startswith("paddle"):
        made = {slot: [fluid.framework._varbase_creator()] for slot in (*outputs, *unused)}
        fluid.framework._dygraph_tracer().trace_op(type, inputs, made, attrs)
        return [made[slot][0] for slot in outputs]
    graph = importlib.import_module("gpugraph.graph.program")
    names = {slot: [slot + str(i) for i in range(len(xs))] for slot, xs in inputs.items()}
    values = {slot + str(i): x for slot, xs in inputs.items() for i, x in enumerate(xs)}
    graph.run_op(graph.Op(type, names, {slot: [slot] for slot in outputs}, attrs), values)
    return [values[slot] for slot in outputs]
