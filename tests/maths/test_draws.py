import numpy as np
import scipy.stats

from dask_rff.maths.draws import draw_rows


def test_rows_are_distinct_and_nested():
    rows = draw_rows(10**12, 500, seed=3)
    assert len(set(rows)) == 500
    np.testing.assert_array_equal(draw_rows(10**12, 20, seed=3), rows[:20])
    assert sorted(draw_rows(7, 100, seed=0)) == list(range(7))


def test_every_row_is_as_likely():
    counts = np.bincount(np.concatenate([draw_rows(20, 5, seed) for seed in range(1000)]))
    assert scipy.stats.chisquare(counts).pvalue > 0.01
