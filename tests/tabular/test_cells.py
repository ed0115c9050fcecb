"""The compiled loops of trees and grids, against NumPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from dask_rff.saving.checks.base import check_layout
from dask_rff.tabular.cells import lookup
from dask_rff.tabular.cells.axes import Axes, Axis, ColumnRoles
from dask_rff.tabular.cells.compiled import BINS
from dask_rff.tabular.cells.grid_search import GridSearch
from dask_rff.tabular.cells.trees import grow_tree
from tests.support import assert_close


@given(st.integers(1, 300), st.integers(0, 99), st.integers(0, 9))
def test_rows_share_a_cell_if_and_only_if_they_share_their_bins(n_rows, seed, bits):
    rng = np.random.default_rng(seed)
    axes = rng.integers(0, [[BINS], [BINS], [4]], (3, n_rows)).astype(np.int32)
    grid = (0, int(rng.integers(2**bits)), bits), (2, 0, 0)
    found, keys = lookup.number_cells(lookup.cell_keys(axes, grid), n_rows)
    expected = pd.factorize(((axes[0] + grid[0][1]) >> bits) * 4 + axes[2])[0]
    np.testing.assert_array_equal(found, expected + 1)
    assert len(keys) == expected.max() + 2


@given(st.integers(1, 50), st.integers(1, 4), st.integers(1, 3))
def test_gathering_and_scattering(n_rows, n_partitions, width):
    rng = np.random.default_rng(n_rows)
    places = rng.integers(0, 7, (n_partitions, n_rows)).astype(np.int32)
    values, entries = rng.normal(size=(7, width)), rng.normal(size=(n_rows, width))
    scores = entries.copy()
    lookup.add_cell_values(scores, values, places)
    assert_close(scores, entries + values[places].sum(axis=0))
    expected = np.zeros((7, width))
    np.add.at(expected, places, entries)
    sums = np.zeros_like(values)
    lookup.add_to_cells(sums, entries, places, np.array([[0, n_rows]]))
    assert_close(sums, expected)


@given(st.integers(0, 40), st.integers(1, 600))
def test_bins_are_those_of_searchsorted(n_knots, n_rows):
    rng = np.random.default_rng(n_knots)
    knots = np.sort(rng.choice(60, n_knots + 1, replace=False)).astype(float)
    bins = rng.integers(0, BINS, n_knots + 2)
    X = rng.integers(-1, 62, (n_rows, 3)).astype(float)
    ranked = Axis(2, "ranked", tuple(knots[1:]), tuple(bins[1:]))
    ordered = Axis(0, "ordered", tuple(knots), tuple(bins))
    expected = [
        bins[1:][np.searchsorted(knots[1:], X[:, 2])],
        bins[pd.Index(knots).get_indexer(X[:, 0])],
        X[:, 1],
    ]
    np.testing.assert_array_equal(Axes((ranked, ordered, Axis(1, "exact")), 3)(X), expected)


def test_a_stored_exact_axis_may_not_have_knots():
    """The compiled search would read as many bins as there are knots."""
    with pytest.raises(ValueError, match="an exact axis has knots"):
        check_layout(Axis(0, "exact", (1.0, 2.0)))


@pytest.mark.parametrize("n_rows", [1, 7, 8, 21])
@pytest.mark.parametrize("n_trees", [1, 31, 32, 45])
def test_interleaved_descents_reach_the_leaves_of_single_ones(n_rows, n_trees):
    rng = np.random.default_rng(0)
    binned = rng.integers(0, BINS, (5, n_rows), np.int32)
    trees = rng.integers(0, [5, BINS], (n_trees, 8, 2), np.int32)
    expected = np.empty((n_trees, n_rows))
    for tree, row in np.ndindex(expected.shape):
        node = 1
        while node < 8:
            axis, last_left = trees[tree, node]
            node = 2 * node + (binned[axis, row] > last_left)
        expected[tree, row] = 100 + 8 * tree + node - 8
    np.testing.assert_array_equal(lookup.find_leaves(binned, trees, 100), expected)


def table(n_rows=4000):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 6, (n_rows, 3)).astype(float)
    y = 4.0 * (X[:, 0] > 2) + 2.0 * (X[:, 0] > 2) * (X[:, 1] > 1) - (X[:, 0] < 3) * (X[:, 2] > 3)
    y = y + rng.normal(0, 0.1, n_rows)
    axes = Axes.learn(X, y[:, None], ColumnRoles(range(3), [], [], 3))
    return X, y - y.mean(), axes, np.array([[0, n_rows]])


@pytest.mark.parametrize("tried", [[0, 1, 2], [2, 2, 1, 0], [2, 2, 2, 1, 0]])
def test_a_tree_splits_where_scikit_learn_s_does(tried):
    X, y, axes, blocks = table()
    tried_axes = np.tile(tried, (2, 1))
    tree = grow_tree(
        axes(X), tried_axes, np.c_[-y, np.ones_like(y)], blocks, np.random.RandomState(0)
    )
    expected = DecisionTreeRegressor(max_depth=2).fit(X, y).apply(X)
    np.testing.assert_array_equal(pd.factorize(tree.leaf_of_row)[0], pd.factorize(expected)[0])
    [leaves] = lookup.find_leaves(axes(X), tree.splits[None])
    np.testing.assert_array_equal(leaves, tree.leaf_of_row)


def test_a_grid_s_gain_is_that_of_leaving_each_row_out():
    X, y, axes, blocks = table(60)
    search = GridSearch(axes, axes(X), 1000, 8, np.random.RandomState(0))
    scored = search.score(((0, 0, 0), (1, 0, 0)), -y, np.ones_like(y), blocks)
    others = (scored.cell_of_row[:, None] == scored.cell_of_row) & ~np.eye(60, dtype=bool)
    errors = y - others @ y / (others.sum(axis=1) + scored.penalty)
    assert scored.gain == pytest.approx((y @ y - errors @ errors) / np.mean(y**2))


def test_the_smallest_keys_spread_over_their_hash_table():
    keys = np.sort(np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 100_000))[:2000]
    index = lookup.GridIndex.build([((0, 0, 0),)], [2000], np.r_[0, keys])
    # A search probes to the end of a run of full slots.
    runs = np.diff(np.flatnonzero(np.r_[0, index.slots, 0] == 0))
    assert runs.max() < 60
