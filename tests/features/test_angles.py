"""Large angles keep their digits, checked against exact rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

from dask_rff import RandomFourierFeatures
from dask_rff.features import angles

TURN = 2 * Fraction("3.14159265358979323846264338327950288419716939937510")


def rational_angles(point, origin, frequencies):
    offsets = [Fraction(x) - Fraction(o) for x, o in zip(point, origin, strict=True)]
    totals = [
        sum(x * Fraction(w) for x, w in zip(offsets, ws, strict=True)) for ws in frequencies.T
    ]
    return np.array([float(total % TURN) for total in totals])


@pytest.mark.parametrize("size", [0, 1e-3, 1, 1e4, 1e9, 1e15])
@pytest.mark.parametrize("origin_size", [0, 0.3, 1e9])
@pytest.mark.parametrize("n_inputs", [1, 7])
def test_reduced_angles_meet_their_error_bound(monkeypatch, size, origin_size, n_inputs):
    # Seven inputs then take several blocks.
    monkeypatch.setattr(angles, "_ENTRIES_PER_BLOCK", 60)
    rng = np.random.default_rng(0)
    point = size * rng.standard_normal(n_inputs)
    origin = origin_size * rng.standard_normal(n_inputs)
    frequencies = rng.standard_cauchy((n_inputs, 20))

    reduced = angles.reduced_angles(point, origin if origin_size else None, frequencies)

    expected = rational_angles(point, origin, frequencies)
    errors = np.abs(np.exp(1j * reduced) - np.exp(1j * expected))
    unreduced = np.abs(point - origin) @ np.abs(frequencies)
    assert (errors < 3e-15 + 2e-23 * unreduced).all()
    assert ((reduced >= 0) & (reduced <= 2 * np.pi)).all()


def test_features_of_timestamps_need_no_extended_precision():
    # Angles of 1e12 would err by 1e-4 in float64, and by 1e-7 in an 80-bit long double.
    X = 1.7e12 + np.random.default_rng(0).uniform(0, 10, (5, 1))
    features = RandomFourierFeatures(8, gamma=0.5).fit(X)
    exact = np.array([rational_angles(row, [0.0], features.frequencies_) for row in X])
    expected = np.sqrt(2 / 8) * np.cos(exact + features.phases_)
    np.testing.assert_allclose(features.transform(X), expected, rtol=0, atol=1e-10)
