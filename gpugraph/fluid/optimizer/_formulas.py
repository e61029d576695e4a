"""The steps that update rules share, each one kernel."""

from gpugraph.backends.formula import Formula, Step
from gpugraph.ops.primitives.declare import chain

#: old * keep + new * gain
blend = chain(
    "blend",
    "old keep new gain",
    Formula(4, (Step("multiply", (2, 3)), Step("multiply_add", (0, 1, 4)))),
)
#: old * keep + new**2 * gain
blend_square = chain(
    "blend_square",
    "old keep new gain",
    Formula(
        4, (Step("multiply", (2, 3)), Step("multiply", (4, 2)), Step("multiply_add", (0, 1, 5)))
    ),
)
#: parameter + rate * first / (sqrt(second) + epsilon)
scaled_step = chain(
    "adam_step",
    "parameter first second epsilon rate",
    Formula(
        5,
        (
            Step("sqrt", (2,)),
            Step("add", (5, 3)),
            Step("divide", (1, 6)),
            Step("multiply_add", (7, 4, 0)),
        ),
    ),
)
