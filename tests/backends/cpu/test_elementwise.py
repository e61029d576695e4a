"""The native formula interpreter at every SIMD level."""

import inspect
import itertools
import warnings

import numpy as np
import pytest

from gpugraph.backends import layout
from gpugraph.backends.base import Call
from gpugraph.backends.cpu.functions import FUNCTIONS
from gpugraph.backends.formula import Formula, Step
from gpugraph.errors import ArgumentError
from tests.backends.cpu.support import (
    REFERENCE,
    check,
    normal,
    numpy_forbidden,
    operand,
    pick,
    scrambled,
    widened,
)

SPECIAL = np.array(
    [np.nan, np.inf, -np.inf, 0, -0.0, 1e-42, 0.5, -0.5, 0.49999997, 1, -1.5, 2.5, 8388609, 3e38],
    np.float32,
)


def arity_of(name):
    function = FUNCTIONS[name]
    if name == "where":
        return 3
    return getattr(function, "nin", None) or len(inspect.signature(function).parameters)


def test_every_function_on_special_values(native):
    from gpugraph.backends.cpu._native import FUNCTIONS as NATIVE

    for name in NATIVE:
        arity = arity_of(name)
        operands = list(np.array(list(itertools.product(SPECIAL, repeat=arity))).T)
        formula = Formula.single(name, arity)
        expected = REFERENCE.fused(operands, formula)
        with numpy_forbidden("fused"):
            actual = native.elementwise(name, arity)(*operands)
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=4e-7, atol=1e-44, err_msg=name)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sigmoid", "rsqrt"])
def test_transcendental_functions_are_accurate(native, name):
    sizes = np.concatenate([np.geomspace(1e-37, 80, 20_000), np.linspace(0.01, 6, 20_000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    expected = REFERENCE.fused([widened(x)], Formula.single(name, 1))
    np.testing.assert_allclose(native.elementwise(name, 1)(x), expected, rtol=3.6e-7)


def test_exp_reaches_both_ends_of_the_range(native):
    x = np.array([88.7, 88.8, -87.5, -100, -103.9, -104.1], np.float32)
    with np.errstate(all="ignore"):
        expected = np.exp(widened(x)).astype(np.float32)
    np.testing.assert_allclose(native.elementwise("exp", 1)(x), expected, rtol=3e-7, atol=1.5e-45)


def random_formula(rng, arity):
    """A chain that reads every operand; the first must be an array."""
    steps, last = [], 0
    for other in [*range(1, arity), *rng.integers(arity, size=2).tolist()]:
        steps.append(Step(pick(rng, ("add", "multiply", "maximum", "subtract")), (last, other)))
        last = arity + len(steps) - 1
        if rng.integers(3) == 0:
            steps.append(Step(pick(rng, ("tanh", "relu", "sigmoid", "erf")), (last,)))
            last += 1
    return Formula(arity, tuple(steps))


def test_random_formulas_broadcast(native, rng):
    for _ in range(200):
        shape = tuple(pick(rng, (1, 2, 3, 7, 19)) for _ in range(rng.integers(4)))
        if shape or rng.integers(2):
            shape = tuple(
                rng.permutation([*shape, pick(rng, (1, 16, 45, 2500 // len(shape or [1])))])
            )
        operands = []
        for position in range(rng.integers(1, 5)):
            own = [n if rng.integers(3) else 1 for n in shape][pick(rng, (0, 0, 0, 1, 2)) :]
            scalar = position and rng.integers(4) == 0
            operands.append(pick(rng, (0.75, -2, True)) if scalar else operand(rng, own))
        arrays = [x for x in operands if isinstance(x, np.ndarray)]
        order = layout.order_like(np.broadcast_shapes(*(x.shape for x in arrays)), arrays)
        check(native, "fused", operands, random_formula(rng, len(operands)), order=order)


def test_per_channel_operands_on_a_channels_last_image(native, rng):
    x = normal(rng, (2, 37, 41, 24)).transpose(0, 3, 1, 2)
    operands = [x, normal(rng, (24, 1, 1)), normal(rng, (2, 24, 1, 1)), 0.0, 6.0]
    formula = Formula(5, (Step("multiply_add", (0, 1, 2)), Step("clip", (5, 3, 4))))
    check(native, "fused", operands, formula, order=layout.CHANNELS_LAST)


def test_booleans_come_in_and_go_out(native, rng):
    x = operand(rng, (50, 61))
    mask = scrambled(rng, rng.random((50, 61)) < 0.5)
    steps = (Step("greater", (0, 2)), Step("logical_and", (3, 1)), Step("where", (4, 0, 2)))
    with numpy_forbidden("fused"):
        both = native.fused([x, mask, 0.25], Formula(3, steps[:2]))
        chosen = native.fused([x, mask, 0.25], Formula(3, steps))
    assert both.dtype == bool
    np.testing.assert_array_equal(both, (x > 0.25) & mask)
    np.testing.assert_array_equal(chosen, np.where(both, x, np.float32(0.25)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "uint8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (4,), (1,) * 9])
def test_eager_results_keep_their_dtype_and_never_warn(native, dtype, shape):
    x = np.full(shape, 3, dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        divisor = 0 if x.dtype.kind == "f" else 2
        for name, other in [("add", x), ("multiply", 2.0), ("divide", divisor), ("power", 2)]:
            actual = native.elementwise(name, 2)(x, other)
            assert (type(actual), actual.dtype, actual.shape) == (np.ndarray, dtype, shape)
            expected = REFERENCE.fused([x, other], Formula.single(name, 2))
            np.testing.assert_array_equal(actual, expected)


def test_scalars_are_rounded_to_float32_first(native):
    x = np.array([0.1], np.float32)
    assert native.elementwise("equal", 2)(x, 0.1).all()
    assert native.elementwise("add", 2)(1e300, x).tolist() == [np.inf]
    assert native.elementwise("add", 2)(x, 2**63).tolist() == [2.0**63]


def test_shapes_that_do_not_broadcast_are_refused(native, rng):
    with pytest.raises(ValueError, match="broadcast"):
        native.elementwise("add", 2)(normal(rng, (3,)), normal(rng, (4,)))


def edges_of(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, low + 1, -(high // 3), -7, -2, -1, 0, 1, 2, 7, high // 3, high], dtype)


def exactly(native, operands, formula):
    expected = REFERENCE.fused(operands, formula)
    with numpy_forbidden("fused"):
        found = native.fused(operands, formula), native.chained(formula)(*operands)
    for actual in found:
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual, expected, err_msg=str(formula))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_every_integer_function_on_the_ends_of_its_range(native, dtype):
    from gpugraph.backends.cpu._native import INTEGER_FUNCTIONS

    for name in INTEGER_FUNCTIONS:
        arity = arity_of(name)
        operands = list(np.array(list(itertools.product(edges_of(dtype), repeat=arity)), dtype).T)
        if name == "where":
            operands[0] = operands[0] > 0
        if name in ("divide", "remainder"):
            operands = [x[operands[1] != 0] for x in operands]
        exactly(native, operands, Formula.single(name, arity))


@pytest.mark.parametrize("bits", [8, 31, 52, 53, 63])
def test_quotients_are_exact_beside_whole_multiples(native, rng, bits):
    y = rng.integers(1, 2 ** rng.integers(1, bits, 3000)) * rng.choice([-1, 1], 3000)
    x = rng.integers(2 - 2**bits, 2**bits - 1, 3000)
    x = x - np.fmod(x, y) + rng.integers(-1, 2, 3000)
    pairs = list(zip(x.tolist(), y.tolist(), strict=True))
    quotients = [abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) for a, b in pairs]
    assert native.elementwise("divide", 2)(x, y).tolist() == quotients
    assert native.elementwise("remainder", 2)(x, y).tolist() == [a % b for a, b in pairs]


@pytest.mark.parametrize("name", ["divide", "remainder"])
def test_a_zero_divisor_is_refused_at_once_and_in_a_plan(native, name):
    x, y = np.ones((2, 100_000), np.int64)
    replay = native.plan([Call("fused", ([x, y], Formula.single(name, 2)), np.empty_like(x))])
    replay()
    y[-1] = 0
    for run in (replay, lambda: native.elementwise(name, 2)(x, y)):
        with pytest.raises(ArgumentError, match="divide integers by zero"):
            run()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_floats_are_cut_toward_zero(native, dtype):
    x = np.array([-2147483520, -2.9, -0.5, 0, 0.99, 1, 16777218, 2147483520], np.float32)
    exactly(native, [x], Formula.single(f"to_{dtype}", 1))
    exactly(native, [x > 0], Formula.single(f"to_{dtype}", 1))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_formula_mixes_types_and_shares_its_scalars(native, rng, dtype):
    steps = (
        Step("greater", (0, 3)),
        Step("multiply_add", (0, 1, 3)),
        Step("to_float32", (5,)),
        Step("add", (6, 2)),
        Step("where", (4, 7, 3)),
        Step("to_int64", (8,)),
    )
    for _ in range(40):
        shape = [pick(rng, (1, 2, 3, 19)), pick(rng, (1, 5, 70)), pick(rng, (1, 2, 4, 33, 1100))]
        shapes = [[n if rng.integers(3) else 1 for n in shape] for _ in range(3)]
        ids = [scrambled(rng, rng.integers(-9, 9, own).astype(dtype)) for own in shapes[:2]]
        operands = [*ids, operand(rng, shapes[2]), 2]
        exactly(native, operands, Formula(4, steps[: pick(rng, (5, 6))]))


def test_scalars_that_integers_cannot_hold_go_to_numpy(native):
    x = np.array([1, 2], np.int32)
    for number in (2.5, 2**32 + 1):
        expected = REFERENCE.fused([x, number], Formula.single("add", 2))
        np.testing.assert_array_equal(native.elementwise("add", 2)(x, number), expected)


def test_a_number_too_small_for_float32_is_true(native):
    found = native.elementwise("logical_and", 2)(np.array([False, True]), 1e-50)
    assert found.tolist() == [False, True]


def test_every_float64_function_on_special_values(native):
    from gpugraph.backends.cpu._native import FLOAT64_FUNCTIONS

    special = np.append(SPECIAL.astype(np.float64), [0.1, 1e300, -1e-310])
    for name in {*FLOAT64_FUNCTIONS} - {"exp", "to_int32", "to_int64"}:
        arity = arity_of(name)
        operands = list(np.array(list(itertools.product(special, repeat=arity))).T)
        if name == "where":
            operands[0] = operands[0] > 0
        exactly(native, operands, Formula.single(name, arity))
    exactly(native, [special, 0.1], Formula.single("add", 2))
    exactly(native, [np.array([-2.9, 2.0**40])], Formula.single("to_int64", 1))
    steps = Step("erf", (0,)), Step("exp", (1,))
    found = native.fused([special], Formula(1, steps))
    np.testing.assert_allclose(found, REFERENCE.fused([special], Formula(1, steps)), rtol=4e-16)
