"""Elementwise functions in the kernel language: cosine, sine, exponential and Matérn.

A *kernel* here is a compiled routine, not a statistical kernel.

A feature map names one of these, and `kernels` applies it to vectors of angles or distances to
make features. Each reduces its argument to a short interval and sums a Taylor series there. The
absolute error is a few machine epsilons, in float32 and in float64.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from dask_rff.numerics.simd.values import Value

# Takes a vector to one vector of features, or to several that go to consecutive bands of columns.
Function: TypeAlias = Callable[[Value], list[Value]]

# By the bits of the float, the least x for which exp(x) is computed. Products of smaller results
# would be subnormal numbers, which are many times slower.
MIN_EXPONENT = {32: -40.0, 64: -300.0}
# For these values of nu, the Matérn kernel is p(s) exp(-s), where s is the scaled distance. These
# are the coefficients of the polynomial p, from the constant upwards.
MATERN_POLYNOMIALS = {0.5: [1.0], 1.5: [1.0, 1.0], 2.5: [1.0, 1.0, 1 / 3]}

# 1 / 2π, to more digits than two float64 hold.
_TURNS_PER_RADIAN = Fraction("0.159154943091895335768883763372514362034459645740456")
# The natural logarithm of 2, likewise.
_LOG_2 = Fraction("0.693147180559945309417232121458176568075500134360255")
# By the bits of the float, the Taylor terms that reach full precision for sin(x), |x| ≤ π / 2.
_N_SINE_TERMS = {32: 7, 64: 11}
# The same for exp(x), |x| ≤ log(2) / 2.
_N_EXPONENTIAL_TERMS = {32: 8, 64: 14}


def cosine(angle: Value) -> list[Value]:
    return [_cosine_of_turns(_reduce_to_turns(angle))]


def cosine_and_sine(angle: Value) -> list[Value]:
    """Return cos(angle) and sin(angle), which share one range reduction."""
    turns = _reduce_to_turns(angle)
    # Taking off -1, 0 or 1 half turns leaves at most a quarter turn. Each flips the sine's sign.
    half_turns = (turns + turns).rint()
    reduced_sine = _sine_of_small_turns(half_turns.fma(-0.5, turns))
    sign = abs(half_turns).fma(-2.0, 1.0)
    sine = reduced_sine * sign
    return [_cosine_of_turns(turns), sine]


def decay(distance: Value) -> list[Value]:
    """Return exp(-distance). A distance that rounding has made negative counts as 0."""
    return [_exp_of_negative(_cap_distance(distance.at_least(0.0)))]


def _matern(nu: float) -> Function:
    """Return the Matérn kernel with this smoothness, as a function of gamma · distance²."""

    def matern(squared_distance: Value) -> list[Value]:
        scaled_distance = _cap_distance((squared_distance * (4 * nu)).at_least(0.0).sqrt())
        polynomial = _polynomial(MATERN_POLYNOMIALS[nu], scaled_distance)
        return [polynomial * _exp_of_negative(scaled_distance)]

    return matern


# Compiled code is cached by the function's identity, so each of these is made only once.
MATERN = {nu: _matern(nu) for nu in MATERN_POLYNOMIALS}


def _reduce_to_turns(angle: Value) -> Value:
    """Return angle / 2π minus the nearest integer, in [-1/2, 1/2], without losing digits."""
    high, low = _split_constant(_TURNS_PER_RADIAN, like=angle)
    minus_whole_turns = (angle * -high).rint()
    turns = angle.fma(low, angle.fma(high, minus_whole_turns))
    # For a huge angle, the digits that the first product rounded off still hold whole turns.
    return turns - turns.rint()


def _cosine_of_turns(turns: Value) -> Value:
    """Return cos(2π turns) for |turns| ≤ 1/2, by cos(x) = sin(π/2 - |x|)."""
    return _sine_of_small_turns(0.25 - abs(turns))


def _sine_of_small_turns(turns: Value) -> Value:
    """Return sin(2π turns) for |turns| ≤ 1/4."""
    odd_powers = range(1, 2 * _N_SINE_TERMS[turns.finfo.bits], 2)
    coefficients = [(-1) ** (k // 2) * math.tau**k / math.factorial(k) for k in odd_powers]
    return turns * _polynomial(coefficients, turns * turns)


def _cap_distance(distance: Value) -> Value:
    # NaN, which only the overflow of a huge distance gives, is capped too.
    return distance.at_most(-MIN_EXPONENT[distance.finfo.bits])


def _exp_of_negative(x: Value) -> Value:
    """Return exp(-x) as 2ᵏ exp(-r), for the integer k that makes r = x + k log 2 smallest."""
    high, low = _split_constant(_LOG_2, like=x)
    k = (x * -float(1 / _LOG_2)).rint()
    r = k.fma(low, k.fma(high, x))
    n_terms = _N_EXPONENTIAL_TERMS[x.finfo.bits]
    coefficients = [(-1) ** n / math.factorial(n) for n in range(n_terms)]
    return _polynomial(coefficients, r) * k.exp2()


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """Return Σ coefficients[n] xⁿ, by Horner's rule."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _split_constant(constant: Fraction, like: Value) -> tuple[float, float]:
    """Return a constant rounded to the type of `like`, and the error of that rounding.

    Multiplying by the two parts in turn doubles the precision, as in Cody and Waite's reduction.
    """
    high = float(np.array(float(constant), dtype=like.finfo.dtype))
    low = float(constant - Fraction(high))
    return high, low
