"""Runs and times the cases of operator_cases/: in gpugraph, or as a worker in Paddle 1.8.5."""

import contextlib
import functools
import statistics
import time
import zlib

import numpy as np

from bench.operator_cases import CASES
from bench.operator_cases.sizing import Sequences
from bench.paddle_worker import serve

#: The batch size of the cases that leave it open.
BATCH = 4
#: About how many elements of each result are compared.
COMPARED = 1000
#: A call of over this many seconds is timed only once.
SLOW = 0.05


class _Building:
    """Stands in for `fluid` and `fluid.dygraph`, so that a case builds its layer only once."""

    def __init__(self, module):
        self._module, self.__name__ = module, module.__name__

    def __getattr__(self, name):
        found = getattr(self._module, name)
        if name == "dygraph":
            found = _Building(found)
        elif isinstance(found, type) and issubclass(found, getattr(self._module, "Layer", ())):
            kind, built = found, []

            def found(*arguments, **options):
                built[:] = built or [kind(*arguments, **options)]
                return built[0]

        setattr(self, name, found)
        return found


def _listed(results):
    if not isinstance(results, (list, tuple)):
        return [results]
    return [x for result in results for x in _listed(result)]


def _weights(shape, dtype):
    return np.resize(np.linspace(0.5, 1.5, 101, dtype=dtype), shape)


def _own(fluid, array):
    """A tensor with memory of its own, as the result of an earlier layer has."""
    return fluid.dygraph.to_variable(array, zero_copy=False)


def _eager(fluid, case, settle):
    building, tensors = _Building(fluid), [_own(fluid, x) for x in case.arrays(BATCH)]
    inputs = [x for i, x in enumerate(tensors) if case.inputs[i].differentiable]
    for x in inputs:
        x.stop_gradient = False

    def outputs():
        return _listed(case.call(building, *tensors))

    def forward():
        for x in inputs:
            x.stop_gradient = True
        return [settle(x) for x in outputs()]

    first = [(x.numpy(), x.stop_gradient) for x in outputs()]
    weights = {
        i: _own(fluid, _weights(x.shape, x.dtype))
        for i, (x, stopped) in enumerate(first)
        if x.dtype.kind == "f" and not stopped
    }

    def backward():
        for x in inputs:
            x.stop_gradient = False
        found = [settle(x) for x in outputs()]
        ends, starts = [found[i] for i in weights], list(weights.values())
        gradients = fluid.dygraph.grad(ends, inputs, starts, allow_unused=True)
        return [settle(x) for x in gradients if x is not None]

    return forward, backward if inputs and weights and case.paddle_gradient else None


def _static(fluid, case, place):
    scope, feed, variables = fluid.Scope(), {}, []
    executor, program, startup = fluid.Executor(place), fluid.Program(), fluid.Program()

    def fed(array, levels=()):
        name = "in" + str(len(feed))
        feed[name] = tensor = fluid.LoDTensor()
        tensor.set(array, place)
        tensor.set_recursive_sequence_lengths(list(levels))
        return name

    def runner(program, fetched):
        options = {"scope": scope, "return_numpy": False, "use_program_cache": True}
        return functools.partial(executor.run, program, dict(feed), fetched, **options)

    with fluid.program_guard(program, startup), fluid.unique_name.guard():
        for i, array in enumerate(case.arrays(BATCH)):
            levels = getattr(case.inputs[i], "levels", ())
            shape = [-1, *array.shape[1:]] if levels else array.shape
            variables.append(fluid.data(fed(array, levels), shape, str(array.dtype), len(levels)))
            variables[i].stop_gradient = not case.inputs[i].differentiable
        outputs = _listed(case.call(fluid, *variables))
        executor.run(startup, scope=scope)
        for p in program.all_parameters():
            values = np.random.RandomState(zlib.crc32(p.name.encode())).uniform(-0.1, 0.1, p.shape)
            scope.find_var(p.name).get_tensor().set(values.astype("float32"), place)
        forward = runner(program.clone(), [x.name for x in outputs])
        inputs = [x for x in variables if not x.stop_gradient]
        if not inputs:
            return forward, None
        out = np.array(forward()[0])
        name = fed(_weights(out.shape, out.dtype))
        weights = fluid.data(name, [-1, *out.shape[1:]], str(out.dtype))
        fluid.backward.append_backward(fluid.layers.reduce_sum(outputs[0] * weights))
    return forward, runner(program, [x.name + "@GRAD" for x in inputs + program.all_parameters()])


def _digest(result):
    values = result.numpy() if hasattr(result, "numpy") else np.array(result)
    # Lists, since the two sides may have releases of NumPy whose pickles differ.
    return values.size, values.ravel()[:: values.size // COMPARED | 1].tolist()


class Runner:
    """`settle(tensor)` does whatever work an eager result has put off. The `warming` calls, which
    pack weights and make plans, are not timed."""

    def __init__(self, fluid, settle=lambda x: x, warming=1):
        self.fluid, self.settle, self.warming = fluid, settle, warming

    @contextlib.contextmanager
    def ways(self, case, place=None):
        """The functions of a case or its name, by direction. Backward includes forward."""
        fluid, case = self.fluid, CASES.get(case, case)
        place = place or fluid.CPUPlace()
        static = any(isinstance(x, Sequences) for x in case.inputs)
        with contextlib.nullcontext() if static else fluid.dygraph.guard(place):
            forward, backward = (
                _static(fluid, case, place) if static else _eager(fluid, case, self.settle)
            )
            yield {"forward": forward, "backward": backward} if backward else {"forward": forward}

    def measure(self, case, budget, clock="perf_counter"):
        """By direction, the median seconds of calls for `budget` seconds, and some results."""
        found, now = {}, getattr(time, clock)
        with self.ways(case) as ways:
            for way, run in ways.items():
                for _ in range(self.warming if budget else 1):
                    start = now()
                    results = run()
                least = 0 if not budget else 1 if now() - start > SLOW else 3
                digests, times = [_digest(x) for x in results], []
                del results
                while sum(times) < budget or len(times) < least:
                    start = now()
                    run()
                    times.append(now() - start)
                found[way] = statistics.median(times or [now() - start]), digests
        return found


if __name__ == "__main__":
    from paddle import fluid

    serve(Runner(fluid))
