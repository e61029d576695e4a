import itertools

import numpy as np
import pytest

from gpugraph.backends.cpu.functions import FUNCTIONS
from gpugraph.backends.formula import DTYPES, Formula, Step
from tests.backends.checks import (
    REFERENCE,
    channels_last,
    check,
    in_float64,
    sample,
    scattered,
    shifted,
    upload,
)

COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
NUMERIC = {
    **dict.fromkeys(["negative", "abs", "sign", "relu"], 1),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "remainder"], 2),
    **dict.fromkeys(["maximum", "minimum", *COMPARISONS], 2),
    **dict.fromkeys(["multiply_add", "clip"], 3),
}
EXACT_ON_FLOATS = {**NUMERIC, "floor": 1, "ceil": 1, "round": 1, "sqrt": 1, "leaky_relu": 2}
ROUNDED = {
    **dict.fromkeys(["exp", "log", "log1p", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid"], 1),
    **dict.fromkeys(["asin", "acos", "atan"], 1),
    "power": 2,
    "swish": 2,
    "hard_swish": 4,
}
LOGICAL = {"logical_not": 1, **dict.fromkeys(["logical_and", "logical_or", "logical_xor"], 2)}
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -1.5, 2.5, 2, 0.3, -7.1, 6, np.inf, -np.inf, np.nan]


def combinations(values, dtype, arity):
    columns = zip(*itertools.product(values, repeat=arity), strict=True)
    return [np.array(column, dtype) for column in columns]


def test_the_tables_here_cover_every_function():
    casts = {f"to_{dtype.name}" for dtype in DTYPES}
    assert {*EXACT_ON_FLOATS, *ROUNDED, *LOGICAL, *casts, "where"} == set(FUNCTIONS)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("function", "arity"), EXACT_ON_FLOATS.items())
def test_correctly_rounded_functions_are_exact(backend, function, arity, dtype):
    operands = combinations([*SPECIAL, 1e-40], dtype, arity)
    check(backend, "fused", operands, Formula.single(function, arity), exact=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("function", "arity"), ROUNDED.items())
def test_other_functions_are_within_a_few_units(backend, function, arity, dtype):
    values = [0.0, 1, -1, 0.5, 2, -2.75, 4, np.inf, -np.inf, np.nan]
    operands = combinations(values, dtype, arity)
    result = backend.elementwise(function, arity)(*map(backend.from_host, operands))
    expected = REFERENCE.fused(in_float64(operands), Formula.single(function, arity))
    np.testing.assert_allclose(backend.to_host(result), expected, rtol=6 * np.finfo(dtype).eps)


INTEGER_CASES = [
    *((function, "int32") for function in NUMERIC),
    *itertools.product(["multiply", "divide", "remainder"], ["int8", "uint8", "int16", "int64"]),
]


@pytest.mark.parametrize(("function", "dtype"), INTEGER_CASES)
def test_integers_wrap_and_never_trap(backend, function, dtype):
    limits = np.iinfo(dtype)
    values = [n for n in (limits.min, -7, -1, 0, 1, 2, 7, limits.max) if n >= limits.min]
    operands = combinations(values, dtype, NUMERIC[function])
    if function in ("divide", "remainder"):
        operands = [operands[0], np.where(operands[1] == 0, 3, operands[1])]
    check(backend, "fused", operands, Formula.single(function, len(operands)), exact=True)


def test_integer_power(backend):
    operands = combinations([-7, -3, -2, -1, 0, 1, 2, 3, 11], "int64", 2)
    check(backend, "fused", operands, Formula.single("power", 2), exact=True)


@pytest.mark.parametrize(("function", "arity"), LOGICAL.items())
def test_logic(backend, function, arity):
    operands = combinations([False, True], bool, arity)
    check(backend, "fused", operands, Formula.single(function, arity), exact=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts_to_and_from_each_dtype(backend, rng, dtype):
    x = np.abs(sample(rng, 37)) * 20 if dtype.kind == "u" else sample(rng, 37) * 20
    check(backend, "fused", [x], Formula.single(f"to_{dtype.name}", 1), exact=True)
    check(backend, "fused", [x.astype(dtype)], Formula.single("to_float64", 1), exact=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float16_rounds_to_nearest_even_at_every_boundary(backend, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    check(backend, "fused", [every], Formula.single(f"to_{dtype}", 1), exact=True)
    finite = np.append(np.sort(every[np.isfinite(every)]).astype(dtype), 65536).astype(dtype)
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), SPECIAL])
    check(backend, "fused", [x.astype(dtype)], Formula.single("to_float16", 1), exact=True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_chain_rounds_as_its_steps_do(backend, rng, dtype):
    steps = [("multiply", (0, 1)), ("add", (4, 2)), ("greater", (5, 3)), ("where", (6, 5, 3))]
    formula = Formula(4, tuple(Step(*step) for step in steps))
    operands = [
        sample(rng, (9, 40), dtype),
        sample(rng, 40, dtype),
        sample(rng, (9, 1), dtype),
        0.1,
    ]
    check(backend, "fused", operands, formula, exact=True)


def test_one_scalar_is_converted_for_each_step_that_reads_it(backend, rng):
    steps = (Step("multiply", (0, 1)), Step("to_float32", (2,)), Step("add", (3, 1)))
    check(backend, "fused", [sample(rng, 11, "int32"), 2.75], Formula(2, steps), exact=True)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", -3), ("uint8", 2.9), ("int64", 2**62 + 1), ("float32", 1e300), ("float32", True)],
)
def test_scalars_follow_the_rules_of_c(backend, rng, dtype, value):
    x = sample(rng, 5, dtype)
    check(backend, "fused", [value, x], Formula.single("subtract", 2), exact=True)


LAYOUTS = {
    "ragged": lambda new: (new(1027), new(1027)),
    "no axes": lambda new: (new(()), new(())),
    "empty": lambda new: (new((3, 0, 4)), new(4)),
    "misaligned": lambda new: (shifted(new(64)), new(64)),
    "row": lambda new: (new((5, 8)), new(8)),
    "ragged row": lambda new: (new((5, 7)), new(7)),
    "rows of a wider array": lambda new: (new((5, 9))[:, :8], new((5, 8))),
    "outer": lambda new: (new((6, 1)), new((1, 12))),
    "one element": lambda new: (new((1, 1)), new((3, 7))),
    "channels-last": lambda new: (channels_last(new((2, 8, 3, 5))), new((8, 1, 1))),
    "mixed orders": lambda new: (channels_last(new((2, 8, 3, 4))), new((2, 8, 3, 4))),
    "backwards": lambda new: (scattered(new((4, 3, 8))), new((4, 3, 8))[..., ::-1]),
    "stretched": lambda new: (np.broadcast_to(new(4), (6, 4)), new((4, 6)).T),
    "seven axes": lambda new: (new((2, 1, 3, 1, 2, 1, 4)), new((2, 1, 3, 1, 2, 4))),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(backend, rng, name):
    operands = LAYOUTS[name](lambda shape: sample(rng, shape))
    check(backend, "fused", operands, Formula.single("subtract", 2), exact=True)


def test_one_callable_serves_changing_operands(backend, rng):
    subtract = backend.elementwise("subtract", 2)
    cases = [case(lambda shape: sample(rng, shape)) for case in LAYOUTS.values()]
    cases += [(sample(rng, 64), sample(rng, 64)), (2, sample(rng, 64)), (0.5, sample(rng, 64))]
    for operands in cases * 2:
        given = [upload(backend, x) if isinstance(x, np.ndarray) else x for x in operands]
        np.testing.assert_array_equal(backend.to_host(subtract(*given)), operands[0] - operands[1])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_power_is_exact_and_wraps(backend, dtype):
    pairs = [(3, 19), (3, 39), (-7, 41), (2, 64), (-1, -3), (-1, -2), (1, -5), (0, -1), (5, -2)]
    half = 1 << np.iinfo(dtype).bits - 1
    expected = [(int(x**y if y >= 0 or x else 0) + half) % (2 * half) - half for x, y in pairs]
    operands = [backend.from_host(np.array(each, dtype)) for each in zip(*pairs, strict=True)]
    found = backend.to_host(backend.fused(operands, Formula.single("power", 2)))
    assert (found.dtype, found.tolist()) == (dtype, expected)
