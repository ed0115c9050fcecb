"""Reduction of large angles modulo 2π, for the Fourier features of `fourier.py`.

The angle x·w of a timestamp or a map coordinate can be 1e12 radians, which float64 holds only to
about 1e-4. A Fourier map therefore writes it as (x - c)·w + c·w, for a centre c near the rows. The
first term is small. The second is the same for all those rows, and `reduced_angles` computes it
with extra precision until its whole turns have been removed.

The extra precision comes from splitting each float64 into a high and a low part, as in Dekker
(1971). It cannot come from `np.longdouble`, which is only float64 on Windows and on Arm Macs.

This serves `RandomFourierFeatures`.
"""

import math
from fractions import Fraction

import numpy as np

from dask_rff.utils.arrays import Array, row_slices

# Clears the last 27 of a float64's 53 significant bits. The product of two numbers of 26 bits is
# exact in float64.
_HIGH_PART_MASK = np.uint64(2**64 - 2**27)
# 1 / 2π, from the first 36 digits of π.
_TURNS_PER_RADIAN = 1 / (2 * Fraction("3.14159265358979323846264338327950288"))
# The same as the sum of a high part, of 26 bits since it is below 1/4, and the remainder.
_TURNS_PER_RADIAN_HIGH = math.floor(_TURNS_PER_RADIAN * 2**28) / 2**28
_TURNS_PER_RADIAN_LOW = float(_TURNS_PER_RADIAN - Fraction(_TURNS_PER_RADIAN_HIGH))
# Entries of the frequency matrix that are split at once, so that the temporaries stay in cache.
_ENTRIES_PER_BLOCK = 2**15


def wrap_angles(angles: Array) -> Array:
    """In place, subtract whole turns to bring float64 angles into [-π, π], and return them.

    This is plain float64 arithmetic, so the error is about 1e-16 of the original angle.
    """
    whole_turns = np.rint(angles * (0.5 / np.pi))
    whole_turns *= 2 * np.pi
    angles -= whole_turns
    return angles


def reduced_angles(point: Array, origin: Array | None, frequencies: Array) -> Array:
    """Return (point - origin) @ frequencies modulo 2π, as M angles in [0, 2π].

    `point` and `origin` have p entries, and `frequencies` is p×M in float64. An origin of None is
    zero. The error is a few times 1e-16, plus about 1e-23 of the unreduced angle.

    The work is done in turns, where reduction is exact: it only drops the integer part. With
    u = (point - origin) / 2π and each factor split as high + low,

        u·w = u_high·w_high + (u_high·w_low + u_low·w).

    Each product in the first term is exact, and is reduced before it is summed. The bracket is
    smaller by a factor of 2²⁵, and so is its rounding error.
    """
    u_high, u_low = _difference_in_turns(point, origin)
    n_inputs, n_frequencies = frequencies.shape
    turns = np.zeros(n_frequencies)
    for inputs in row_slices(n_inputs, max(1, _ENTRIES_PER_BLOCK // n_frequencies)):
        w = frequencies[inputs]
        w_high = _high_part(w)
        turns += u_high[inputs] @ (w - w_high) + u_low[inputs] @ w

        exact_products = np.multiply(w_high, u_high[inputs, None], out=w_high)
        exact_products -= np.rint(exact_products)
        turns += exact_products.sum(axis=0)
        turns -= np.floor(turns)
    return turns * (2 * np.pi)


def _difference_in_turns(point: Array, origin: Array | None) -> tuple[Array, Array]:
    """Return (point - origin) / 2π as a high part of 26 bits and a float64 remainder."""
    point = np.asarray(point, dtype=np.float64)
    if origin is None:
        origin = np.zeros(len(point))

    # Knuth's two-sum gives the exact rounding error of the subtraction.
    difference = point - origin
    rounded_origin = point - difference
    rounded_point = difference + rounded_origin
    rounding_error = (point - rounded_point) + (rounded_origin - origin)
    radians_high = _high_part(difference)
    radians_low = (difference - radians_high) + rounding_error

    exact_product = radians_high * _TURNS_PER_RADIAN_HIGH
    small_terms = radians_high * _TURNS_PER_RADIAN_LOW + radians_low / (2 * np.pi)
    turns_high = _high_part(exact_product)
    turns_low = (exact_product - turns_high) + small_terms
    return turns_high, turns_low


def _high_part(values: Array) -> Array:
    """Return a copy of a float64 array, with each entry truncated to 26 significant bits."""
    return (values.view(np.uint64) & _HIGH_PART_MASK).view(np.float64)
