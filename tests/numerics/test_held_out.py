"""The splitter and the paired test."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dask_rff.numerics.paired_test import is_improvement, paired_z_score
from dask_rff.numerics.splitter import Splitter, time_cutoffs

splitters = st.builds(Splitter, st.integers(2, 12), st.integers(0, 99))
small_integers = st.lists(st.integers(-5, 30), min_size=1, max_size=200).map(np.array)


@given(splitters, st.integers(1, 300), st.integers(0, 300))
def test_random_folds_are_even_and_need_no_other_row(splitter, n_rows, start):
    folds = splitter.by_row(np.arange(n_rows))
    assert np.ptp(np.bincount(folds, minlength=splitter.n_folds)) <= 1
    np.testing.assert_array_equal(splitter.by_row(np.arange(start, n_rows)), folds[start:])


def test_a_period_in_the_rows_does_not_line_up_with_the_folds():
    rows = np.arange(7000)
    table = stats.contingency.crosstab(Splitter(7).by_row(rows), rows % 7).count
    assert table.min() > 100


@given(splitters, small_integers)
def test_each_stratum_is_shared_out(splitter, strata):
    folds = splitter.stratified(strata)
    for stratum in np.unique(strata):
        assert np.ptp(np.bincount(folds[strata == stratum], minlength=splitter.n_folds)) <= 1


@given(splitters, small_integers)
def test_groups_stay_whole_whatever_their_names(splitter, groups):
    folds = splitter.by_group(groups)
    fold_of_group = dict(zip(groups, folds, strict=True))
    assert [fold_of_group[group] for group in groups] == folds.tolist()
    assert np.ptp(np.bincount(list(fold_of_group.values()), minlength=splitter.n_folds)) <= 1
    np.testing.assert_array_equal(splitter.by_group(-0.5 * groups), folds)


@given(small_integers)
def test_a_cutoff_leaves_rows_on_both_sides(times):
    cutoffs = time_cutoffs(times, [0.0, 0.5, 0.8, 1.0])
    assert (len(cutoffs) > 0) == (np.ptp(times) > 0)
    assert all(times.min() <= cutoff < times.max() for cutoff in cutoffs)


def test_the_z_score_is_a_function_of_the_paired_t_statistic():
    baseline, candidate = np.random.default_rng(0).exponential(size=(2, 50))
    t = stats.ttest_rel(baseline, candidate).statistic
    assert paired_z_score(baseline, candidate) == pytest.approx(t * np.sqrt(50 / (49 + t**2)))


def test_equal_models_pass_at_the_stated_rate():
    losses = np.random.default_rng(0).chisquare(1, size=(4000, 2, 300))
    rate = np.mean([is_improvement(*pair) for pair in losses])
    assert rate == pytest.approx(stats.norm.sf(2), abs=0.007)


def test_one_wild_row_or_no_difference_is_no_improvement():
    assert not is_improvement(np.r_[1e12, np.ones(99)], np.ones(100))
    assert not is_improvement(np.ones(100), np.ones(100))
    assert is_improvement(np.ones(100), np.full(100, 0.99))
