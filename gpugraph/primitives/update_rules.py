"""The update rules of Paddle 1.8. Each is traced once, and runs as one kernel for all parameters.

A rule takes the value, the gradient, the rate, the accumulators and then its own settings. It
returns the new value and accumulators. A `gain` is one minus the `keep` or beta before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from gpugraph.primitives.multi_tensor import Rule, Term

Results = tuple[Term, ...]


def sgd(value: Term, grad: Term, rate: Term) -> Results:
    return (value - grad * rate,)


def momentum(value: Term, grad: Term, rate: Term, velocity: Term, keep: Term) -> Results:
    velocity = velocity * keep + grad
    return value - velocity * rate, velocity


def nesterov(value: Term, grad: Term, rate: Term, velocity: Term, keep: Term) -> Results:
    velocity = velocity * keep + grad
    return value - (velocity * keep + grad) * rate, velocity


def _mean_square(old: Term, grad: Term, keep: Term, gain: Term) -> Term:
    return old * keep + grad * gain * grad


def adagrad(value: Term, grad: Term, rate: Term, *rest: Term) -> Results:
    moment, keep, gain, epsilon = rest
    moment = _mean_square(moment, grad, keep, gain)
    return value - grad / (moment.sqrt() + epsilon) * rate, moment


def adadelta(value: Term, grad: Term, rate: Term, *rest: Term) -> Results:
    grads, updates, keep, gain, epsilon = rest
    grads = _mean_square(grads, grad, keep, gain)
    scaled = grad / (grads + epsilon).sqrt()
    updates = _mean_square(updates, scaled * (updates + epsilon).sqrt(), keep, gain)
    # Unlike the paper, Paddle 1.8 sizes the step by the average that already includes it.
    return value - scaled * (updates + epsilon).sqrt(), grads, updates


def later_adadelta(value: Term, grad: Term, rate: Term, *rest: Term) -> Results:
    """The rule of Paddle 2.6 and 3: the paper's step, times the rate."""
    grads, updates, keep, gain, epsilon = rest
    grads = _mean_square(grads, grad, keep, gain)
    step = grad / (grads + epsilon).sqrt() * (updates + epsilon).sqrt()
    return value - step * rate, grads, _mean_square(updates, step, keep, gain)


def rmsprop(value: Term, grad: Term, rate: Term, *rest: Term) -> Results:
    step, square, _, keep, gain, epsilon, inertia = rest
    square = _mean_square(square, grad, keep, gain)
    step = step * inertia + grad / (square + epsilon).sqrt() * rate
    return value - step, step, square


def centered_rmsprop(value: Term, grad: Term, rate: Term, *rest: Term) -> Results:
    step, square, mean, keep, gain, epsilon, inertia = rest
    square, mean = _mean_square(square, grad, keep, gain), mean * keep + grad * gain
    step = step * inertia + grad / (square - mean * mean + epsilon).sqrt() * rate
    return value - step, step, square, mean


def ftrl(value: Term, grad: Term, rate: Term, *rest: Term) -> Results:
    before, linear, l1, twice_l2, power = rest
    squared = grad * grad + before
    after = squared**power
    linear = linear + grad - (after - before**power) / rate * value
    solved = (linear.sign() * l1 - linear) / (after / rate + twice_l2)
    return abs(linear).above(l1, solved, 0), squared, linear


def _moments(grad: Term, first: Term, second: Term, *betas: Term) -> tuple[Term, Term]:
    beta1, gain1, beta2, gain2 = betas
    return first * beta1 + grad * gain1, _mean_square(second, grad, beta2, gain2)


def adam(value: Term, grad: Term, rate: Term, *rest: Term) -> Results:
    *state, epsilon = rest
    first, second = _moments(grad, *state)
    return value - first / (second.sqrt() + epsilon) * rate, first, second


def adam_corrections(power1: Term, power2: Term, verdict: Term, *rest: Term) -> Results:
    """For powers on the device: the factor on the rate, Paddle 2's epsilon, and the next powers."""
    beta1, beta2, epsilon, ahead = rest
    pairs = [(power1, power1 * beta1), (power2, power2 * beta2)]
    first, second = (Term("subtract", 1, (old * ahead).above(0, new, old)) for old, new in pairs)
    root = second.sqrt()
    return root / first, root * epsilon, *(verdict.above(-1, new, old) for old, new in pairs)


def adamax_corrections(power: Term, verdict: Term, beta1: Term, *_: Term) -> Results:
    factor = Term("divide", 1, Term("subtract", 1, power))
    return factor, verdict.above(-1, power * beta1, power)


@cache
def corrected(rule: Rule, at: int, count: int) -> Rule:
    """`rule`, whose operands after the rate have a factor on it `at` some position. With a `count`
    of 2, an epsilon follows that, and replaces the last operand."""

    def step(value: Term, grad: Term, rate: Term, *rest: Term) -> Sequence[Term]:
        factor, *epsilon = rest[at : at + count]
        own = *rest[:at], *rest[at + count : len(rest) - len(epsilon)], *epsilon
        return rule(value, grad, factor * rate, *own)

    return step


def adamax(value: Term, grad: Term, rate: Term, *rest: Term) -> Results:
    moment, largest, beta1, gain1, beta2, epsilon = rest
    moment = moment * beta1 + grad * gain1
    largest = Term("maximum", abs(grad), largest * beta2 + epsilon)
    return value - moment / largest * rate, moment, largest


def lamb_direction(value: Term, grad: Term, *rest: Term) -> Results:
    *state, epsilon, rescale, shrink = rest
    first, second = _moments(grad, *state)
    return first / (second.sqrt() + epsilon) * rescale + value * shrink, first, second


def skipping_lamb_direction(*operands: Term) -> Results:
    *own, verdict = operands
    direction, first, second = lamb_direction(*own)
    return direction, verdict.above(-1, first, own[2]), verdict.above(-1, second, own[3])


def lamb(value: Term, grad: Term, rate: Term, direction: Term, factor: Term) -> Results:
    return (value - direction * (factor * rate),)


def trust(value_squares: Term, step_squares: Term, scale: Term, shrink: Term) -> Results:
    """The factor that fits a step to the size of its parameter; 1 if either is zero."""
    size, length = value_squares.sqrt(), step_squares.sqrt()
    return (Term("minimum", size, length).above(0, size * scale / (size * shrink + length), 1),)


def lars(value: Term, grad: Term, rate: Term, *rest: Term) -> Results:
    velocity, factor, keep, shrink = rest
    velocity = velocity * keep + (value * shrink + grad) * (factor * rate)
    return value - velocity, velocity


def dpsgd(value: Term, grad: Term, rate: Term, noise: Term, squares: Term, limit: Term) -> Results:
    norm = squares.sqrt()
    return (value - (grad * norm.above(limit, limit / norm, 1) + noise) * rate,)
