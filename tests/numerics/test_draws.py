import numpy as np
import scipy.stats

from dask_rff.numerics.draws import draw_limits, draw_rows


def test_rows_are_distinct_and_nested():
    rows = draw_rows(10**12, 500, seed=3)
    assert len(set(rows)) == 500
    np.testing.assert_array_equal(draw_rows(10**12, 20, seed=3), rows[:20])
    assert sorted(draw_rows(7, 100, seed=0)) == list(range(7))


def test_every_row_is_as_likely():
    counts = np.bincount(np.concatenate([draw_rows(20, 5, seed) for seed in range(1000)]))
    assert scipy.stats.chisquare(counts).pvalue > 0.01


def test_a_drawn_row_is_drawn_from_any_start_of_the_table_that_holds_it():
    rows = draw_rows(100_000, 300, seed=1)
    for length in (500, 1024, 7000, 65_537):
        assert set(rows[rows < length]) <= set(draw_rows(length, 300, seed=1))
    assert scipy.stats.kstest(draw_rows(5000, 900, 2) / 5000, "uniform").pvalue > 0.01


def test_no_row_is_drawn_from_a_table_longer_than_its_limit():
    limits = draw_limits(0, 3000, 50, seed=2)
    for length in (3000, 10_000, 200_000):
        rows = draw_rows(length, 50, seed=2)
        assert (limits[rows[rows < 3000]] >= length).all()
    assert np.sum(limits >= 200_000) < 10
