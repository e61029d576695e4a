"""The generic tests, which every sample goes through."""

import warnings

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid, primitives
from gpugraph.ops.declare import OPERATORS
from gpugraph.primitives.declare import elementwise
from tests.operators.samples import FAMILIES, UNSAMPLED
from tests.operators.samples.record import Sample, real
from tests.paddle import recordings
from tests.support import Net, assert_close, op_types

SAMPLES = [sample for samples in FAMILIES.values() for sample in samples]
FAMILY = {sample: family for family, samples in FAMILIES.items() for sample in samples}
SMOOTH = [s for s in SAMPLES if s.smooth and any(spec.differentiable for spec in s.inputs)]


def each(samples):
    return pytest.mark.parametrize("sample", samples, ids=lambda s: f"{FAMILY[s]}: {s.name}")


def assert_recorded(sample, actual):
    recordings.assert_same(actual, recordings.arrays(FAMILY[sample], sample.name))


@each(SAMPLES)
def test_matches_paddle(place, sample):
    assert_recorded(sample, sample.results(fluid))


class Strided:
    """A DLPack view with gaps and reversed axes, which `to_variable` shares as it is."""

    def __init__(self, array):
        wide = np.zeros((*array.shape[::-1], 2), array.dtype)
        self.view = wide[..., 0].T
        self.view[...] = array

    def __dlpack__(self, **options):
        return self.view.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.view.__dlpack_device__()


@each(SAMPLES)
def test_takes_any_strides(on_cpu, sample):
    assert_recorded(sample, sample.results(fluid, [Strided(array) for array in sample.arrays()]))


@each(SAMPLES)
def test_outputs_outlive_the_inputs_memory(on_cpu, sample):
    arrays = sample.arrays()
    tensors = sample.tensors(fluid, arrays)
    outputs = sample.outputs(fluid, tensors)
    before = [out.numpy() for out in outputs]
    for array in arrays:
        array.fill(1)
    for out, values in zip(outputs, before, strict=True):
        assert all(out is not tensor for tensor in tensors)
        np.testing.assert_array_equal(out.numpy(), values)


def check_derivatives(sample):
    """Both derivatives along a random direction, against central differences in float64."""
    arrays = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in sample.arrays()]
    free = [i for i, spec in enumerate(sample.inputs) if spec.differentiable]
    direction = {i: sample.random(f"direction {i}").normal(size=arrays[i].shape) for i in free}

    def slope(value, tensors):
        if value is None or value.stop_gradient:
            return None
        grads = fluid.dygraph.grad(
            value, [tensors[i] for i in free], create_graph=True, allow_unused=True
        )
        terms = [
            fluid.layers.reduce_sum(g * gg.to_variable(direction[i]))
            for i, g in zip(free, grads, strict=True)
            if g is not None
        ]
        return fluid.layers.sum(terms) if terms else None

    def derivatives(step):
        moved = [a + step * direction[i] if i in free else a.copy() for i, a in enumerate(arrays)]
        tensors = sample.tensors(fluid, moved)
        value = sample.objective(fluid, sample.outputs(fluid, tensors))
        # Squaring makes the second derivative of a linear operator use its gradient's gradient.
        value = value if value is None else value * value
        first = slope(value, tensors)
        return [0.0 if x is None else float(x) for x in (value, first, slope(first, tensors))]

    step = 1e-6
    below, here, above = map(derivatives, (-step, 0, step))
    for order in (1, 2):
        estimate = (above[order - 1] - below[order - 1]) / (2 * step)
        assert here[order] == pytest.approx(estimate, rel=1e-5, abs=1e-6), f"order {order}"


@each(SMOOTH)
def test_first_and_second_derivatives(on_cpu, sample):
    check_derivatives(sample)


@each([s for s in SMOOTH if FAMILY[s] == "layers"])
def test_second_derivatives_of_layers_on_cuda(cuda, sample):
    with gg.guard(cuda):
        check_derivatives(sample)


@pytest.mark.parametrize(
    ("rule", "order"),
    [
        (lambda g, x: primitives.multiply(g, x), 1),
        (lambda g, out: primitives.multiply(g, primitives.detach(out)), 2),
    ],
)
def test_the_check_finds_a_wrong_gradient(on_cpu, rule, order):
    wrong = elementwise("exp", "x", x=rule)
    with pytest.raises(AssertionError, match=f"order {order}"):
        check_derivatives(Sample("wrong", lambda fluid, x: wrong(x), real(4)))


def traced(sample):
    net = Net(lambda net, *tensors: sample.outputs(fluid, tensors))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return gg.trace(net, sample.tensors(fluid, sample.arrays()))[1]


@each(SAMPLES)
def test_traced_and_compiled_at_another_batch_size(place, sample):
    with gg.guard(gg.CPUPlace()):
        program = traced(sample)
        expected = sample.outputs(fluid, sample.tensors(fluid, sample.arrays(batch=5)))
    for run in (program, gg.compile(program)):
        outputs = run(*sample.arrays(batch=5))
        for out, want in zip(outputs if len(expected) > 1 else [outputs], expected, strict=True):
            assert (out.place, out.dtype) == (place, want.dtype)
            assert_close(out.numpy().astype(float), want.numpy().astype(float))


@pytest.mark.slow
@each(SAMPLES)
def test_in_a_compiled_step(on_cpu, sample):
    def step(*tensors):
        outputs = sample.outputs(fluid, tensors)
        terms = [fluid.layers.reduce_sum(x * x) for x in outputs if not x.stop_gradient]
        if terms:
            fluid.layers.sum(terms).backward()
        return outputs

    def results(run, shift):
        arrays = [np.roll(x, shift, 0) if x.ndim else x for x in sample.arrays()]
        tensors = sample.tensors(fluid, arrays)
        outputs = [x.numpy() for x in run(*tensors)]
        return outputs + [x.gradient() for x in tensors if x.gradient() is not None]

    fast = gg.compile_step(step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for shift in (0, 1):
            for found, expected in zip(results(fast, shift), results(step, shift), strict=True):
                assert_close(found.astype(float), expected.astype(float), 1e-4)
    if not any(OPERATORS[x].reads_values for x in op_types(traced(sample))):
        # Some samples import a module, update their inputs, or are given sizes as tensors.
        causes = "import_module", "writes to its arguments", "reads a tensor's value"
        assert all(any(cause in str(x.message) for cause in causes) for x in caught)


def test_every_operator_has_a_sample(on_cpu):
    used = {op for sample in SAMPLES for op in op_types(traced(sample))}
    assert set(OPERATORS) - used == {"check", *UNSAMPLED}


def test_sample_names_are_unique():
    assert len({sample.name for sample in SAMPLES}) == len(SAMPLES)
