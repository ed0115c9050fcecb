"""The functions that make a feature of an angle or a distance, as arithmetic on vectors.

Each is accurate to a few units in the last place of 1, in float32 and in float64.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from dask_rff.numerics.simd.compiler import Value

# Gives one feature, or several that go to consecutive bands of columns.
Function: TypeAlias = Callable[["Value"], list["Value"]]

# Products of affinities below e to these powers would be subnormal, and many times slower.
SMALLEST_EXPONENT = {32: -40.0, 64: -300.0}
# A Matérn kernel of one of these smoothnesses is a polynomial times an exponential.
MATERN_POLYNOMIALS = {0.5: [1.0], 1.5: [1.0, 1.0], 2.5: [1.0, 1.0, 1 / 3]}

_TURNS_PER_RADIAN = Fraction("0.159154943091895335768883763372514362034459645740456")
_LOG_2 = Fraction("0.693147180559945309417232121458176568075500134360255")
# The terms of the Taylor series that float32 and float64 need.
_SINE_TERMS, _EXPONENTIAL_TERMS = {32: 7, 64: 11}, {32: 8, 64: 14}


def cosine(angle: "Value") -> list["Value"]:
    return [_cosine_of_turns(_turns(angle))]


def cosine_and_sine(angle: "Value") -> list["Value"]:
    turns = _turns(angle)
    half_turns = (turns + turns).call("rint")
    sine = _small_sine(half_turns.fma(-0.5, turns)) * abs(half_turns).fma(-2.0, 1.0)
    return [_cosine_of_turns(turns), sine]


def decay(distance: "Value") -> list["Value"]:
    """exp(-distance)."""
    return [_negative_exponential(_bounded(distance.at_least(0.0)))]


def _matern(nu: float) -> Function:
    def kernel(squared: "Value") -> list["Value"]:
        scaled = _bounded((squared * (4 * nu)).at_least(0.0).call("sqrt"))
        return [_polynomial(MATERN_POLYNOMIALS[nu], scaled) * _negative_exponential(scaled)]

    return kernel


# By nu, the Matérn kernel as a function of gamma times the squared distance.
MATERN = {nu: _matern(nu) for nu in MATERN_POLYNOMIALS}


def _turns(angle: "Value") -> "Value":
    """Return the angle less its whole turns, in [-1/2, 1/2] turns, with all its digits."""
    high, low = _split(_TURNS_PER_RADIAN, angle)
    rest = angle.fma(low, angle.fma(high, (angle * -high).call("rint")))
    # Of a huge angle, whole turns are still left in the digits that the product rounded off.
    return rest - rest.call("rint")


def _cosine_of_turns(turns: "Value") -> "Value":
    return _small_sine(turns.like(0.25) - abs(turns))


def _small_sine(turns: "Value") -> "Value":
    """Return the sine of at most a quarter of a turn."""
    powers = range(1, 2 * _SINE_TERMS[turns.code.real.bits], 2)
    series = [(-1) ** (k // 2) * math.tau**k / math.factorial(k) for k in powers]
    return turns * _polynomial(series, turns * turns)


def _bounded(distance: "Value") -> "Value":
    # NaN, which only the overflow of a huge distance gives, counts as far away too.
    return distance.at_most(-SMALLEST_EXPONENT[distance.code.real.bits])


def _negative_exponential(x: "Value") -> "Value":
    """Return exp(-x) as 2ᵏ exp(-rest), where the rest is at most half of log 2."""
    (high, low), k = _split(_LOG_2, x), (x * -float(1 / _LOG_2)).call("rint")
    rest = k.fma(low, k.fma(high, x))
    series = [(-1) ** n / math.factorial(n) for n in range(_EXPONENTIAL_TERMS[x.code.real.bits])]
    return _polynomial(series, rest) * k.exp2()


def _polynomial(coefficients: Sequence[float], x: "Value") -> "Value":
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def _split(constant: Fraction, partner: "Value") -> tuple[float, float]:
    """Return the constant rounded to the partner's type, and what that leaves."""
    high = float(np.array(float(constant), dtype=partner.code.real.dtype))
    return high, float(constant - Fraction(high))
