"""The parts of a regional layer, each against dense NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from dask_rff.fit.losses import Logistic, Squared
from dask_rff.tabular.cells.axes import Axes, ColumnRoles
from dask_rff.tabular.cells.boosting import BinnedRows, BoostingParams, boosting_steps
from dask_rff.tabular.cells.refit import RefittedCells
from dask_rff.tabular.kernel.hessian import positive_definite_factor
from dask_rff.tabular.regions.holdout import HoldOut
from dask_rff.tabular.regions.kernels import KernelLayerFitter, KernelSettings
from dask_rff.tabular.regions.limits import Limits
from dask_rff.tabular.regions.partitions import column_cuts, random_hyperplanes
from dask_rff.tabular.regions.predictor import (
    LayerInputs,
    TreeLayer,
    find_column_regions,
    find_regions,
    size_in_bytes,
)
from dask_rff.tabular.regions.rows import CachedRows
from dask_rff.tabular.regions.steps import best_steps
from dask_rff.tabular.regions.trees import TreeLayerFitter, TreeSettings
from dask_rff.tabular.rows import EncodedRows
from tests.support import assert_close


def fitted_layer(fitter, rows):
    tasks = fitter.assign(rows)
    columns = fitter.columns(rows)
    return fitter.assemble(
        [fitter.process(k, [array[tasks == k] for array in columns]) for k in range(fitter.n_tasks)]
    )


def kernel_layer(points, Y, weights, rows_per_region, penalty=0.05):
    rows = CachedRows(None, None, None, np.float32(points), Y, weights, np.zeros_like(Y))
    limits = Limits(len(Y), n_axes=1, n_outputs=Y.shape[1])
    chosen = KernelSettings(rows_per_region, penalty, np.ones(points.shape[1], np.float32))
    fitter = KernelLayerFitter.plan(chosen, rows.inputs, Squared(), limits, seed=0)
    return fitted_layer(fitter, rows), rows.inputs


@pytest.mark.parametrize("n_coordinates", [1, 3])
def test_each_region_is_a_weighted_kernel_ridge_regression(n_coordinates, monkeypatch):
    monkeypatch.setattr("dask_rff.tabular.regions.limits.MAX_TASK_ROWS", 6000)
    rng = np.random.default_rng(0)
    points = rng.normal(size=(6000, n_coordinates))
    Y = np.column_stack([np.sin(3 * points.sum(axis=1)), 5 + rng.normal(size=6000)])
    weights = rng.uniform(0.5, 1.5, 6000)
    layer, inputs = kernel_layer(points, Y, weights, rows_per_region=1500)
    regions = find_regions(inputs.coordinates, layer.hyperplanes)
    assert np.bincount(regions) == pytest.approx([1500] * 4, rel=0.25)

    scores = layer.scores(inputs)
    for region in range(4):
        members = regions == region
        landmarks = layer.landmarks[region].T
        factor = np.sqrt(2 * layer.gammas[region])
        Z = np.exp(-factor * cdist(points[members], landmarks))
        Z = np.column_stack([Z, np.ones(len(Z))])
        K = np.exp(-factor * cdist(landmarks, landmarks)) + 1e-3 * np.eye(len(landmarks))
        weighted = Z.T * weights[members]
        coef = np.linalg.solve(weighted @ Z + 0.05 * np.pad(K, (0, 1)), weighted @ Y[members])
        assert_close(scores[members], (Z @ coef).clip(*layer.bounds[region]), 0.01)


@pytest.mark.parametrize("n_copies", [1, 6])
def test_no_landmark_is_a_row_even_if_it_is_repeated_and_stands_out(n_copies):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(3000 // n_copies, 2))
    points[0] = 30
    Y = rng.standard_cauchy((len(points), 1))
    Y[0] = 1e4
    repeated = points.repeat(n_copies, axis=0), Y.repeat(n_copies, axis=0)
    layer, _ = kernel_layer(*repeated, np.ones(3000), rows_per_region=1500)
    landmarks = layer.landmarks.transpose(0, 2, 1).reshape(-1, 2)
    assert cdist(landmarks, points).min() > 1e-5


@pytest.mark.parametrize("value", [0.0, 1.0, 0.3, -17.123])
@pytest.mark.parametrize("n_rows", [4000, 60_000])
def test_identical_rows_get_their_mean(value, n_rows):
    Y = np.random.default_rng(0).normal(3, 1, (n_rows, 1))
    layer, inputs = kernel_layer(np.full((n_rows, 2), value), Y, np.ones(n_rows), 1000)
    np.testing.assert_allclose(layer.scores(inputs), Y.mean(), rtol=1e-3)


def test_a_negative_or_undefined_hessian_cannot_be_retried_for_ever():
    factor = positive_definite_factor(np.array([[-1e-3]]), 0.0)
    assert 0 < factor[0, 0] < 0.1
    with pytest.raises(np.linalg.LinAlgError, match="not finite"):
        positive_definite_factor(np.full((2, 2), np.nan), 1.0)


@settings(max_examples=15)
@given(depth=st.integers(0, 5), width=st.integers(1, 9), seed=st.integers(0, 99))
def test_a_point_descends_by_its_side_of_each_hyperplane(depth, width, seed):
    rng = np.random.RandomState(seed)
    points = rng.standard_normal((300, width)).astype(np.float32)
    hyperplanes = random_hyperplanes(points, depth, rng)
    nodes = np.ones(300, int)
    for _ in range(depth):
        planes = hyperplanes[nodes].astype(float)
        nodes = 2 * nodes + (np.vecdot(points, planes[:, :-1]) > planes[:, -1])
    np.testing.assert_array_equal(find_regions(points, hyperplanes), nodes - 2**depth)


def test_a_value_that_most_rows_share_is_cut_along_the_next_column():
    rng = np.random.default_rng(0)
    skewed = rng.integers(1, 1024, 8000) * (rng.random(8000) < 0.3)
    binned = np.array([skewed, rng.integers(0, 2**31, 8000)], np.int32)
    partition = column_cuts(binned, [0, 1], max_share=0.1)
    counts = np.bincount(find_column_regions(binned, *partition))
    assert partition.cuts[1, 0] == 0
    assert len(counts) == partition.n_regions
    assert 160 <= counts.min() <= counts.max() <= 800


def crossed(n_rows, n_outputs=1):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 25, (n_rows, 2)).astype(float)
    Y = rng.normal(size=(25, 25, n_outputs))[tuple(X.T.astype(int))]
    axes = Axes.learn(X, Y, ColumnRoles([], [0, 1], [0, 1], 0))
    return axes, axes(X), Y


def test_a_layer_of_trees_repeats_the_scores_that_boosting_reached():
    axes, binned, Y = crossed(6000, n_outputs=2)
    partition = column_cuts(binned, [0], max_share=0.4)
    regions = find_column_regions(binned, *partition)
    params = BoostingParams(0.3, max_rounds=12, depth=3, max_proposals=8, max_cells=10**4)
    expected = np.zeros_like(Y)
    fitted = []
    for region in range(partition.n_regions):
        members = np.flatnonzero(regions == region)
        blocks = np.array([[0, len(members) // 2], [len(members) // 2, len(members)]])
        weights = np.ones(len(members))
        data = BinnedRows(axes, binned.take(members, 1), Y[members], weights, Squared(), blocks)
        scores = np.zeros((len(members), 2))
        steps = boosting_steps(data, scores, blocks, params, np.random.RandomState(0))
        fitted.append(RefittedCells.of_steps(axes, 2, steps, params).predictor())
        expected[members] = scores

    inputs = LayerInputs(binned, None)
    layer = TreeLayer.of(*partition, fitted)
    assert len(layer.grids) >= partition.n_regions
    assert_close(layer.scores(inputs), expected, 1e-6)
    pooled = replace(layer, region_of_leaf=np.full_like(layer.region_of_leaf, -1))
    assert_close(pooled.scores(inputs), np.mean([c.scores_of_bins(binned) for c in fitted], 0))


@pytest.mark.parametrize("cut_axes", [None, [0, 1]])
@pytest.mark.parametrize("free_bytes", [10**3, 2 * 10**5, 10**6])
def test_a_layer_of_trees_keeps_to_its_room(free_bytes, cut_axes, monkeypatch):
    monkeypatch.setattr("dask_rff.tabular.regions.limits.MAX_TASK_ROWS", 2000)
    axes, binned, Y = crossed(6000, n_outputs=3)
    rows = CachedRows(None, np.arange(6000), binned, None, Y, np.ones(6000), np.zeros_like(Y))
    limits = Limits(6000, len(binned), 3, free_bytes)
    chosen = TreeSettings(0.2, cut_axes, ())
    fitter = TreeLayerFitter.plan(chosen, rows.inputs, axes, Squared(), limits, seed=0)
    assert (fitter is None) == (free_bytes == 10**3)
    if fitter is not None:
        assert size_in_bytes(fitted_layer(fitter, rows)) < free_bytes / 3


def test_steps_are_non_negative_least_squares_for_each_target():
    rng = np.random.default_rng(0)
    layer_scores = rng.normal(size=(3, 500, 2)) * [[[1]], [[1e-2]], [[1]]]
    true_steps = np.array([[0.8, 0.1], [1.2, 0.5], [-0.5, 1.0]])
    Y = np.einsum("lp,lnp->np", true_steps, layer_scores) + rng.normal(0, 1e-3, (500, 2))
    rows = EncodedRows(None, Y, np.ones(500), is_classification=False)
    found = best_steps(Squared(), rows, np.zeros_like(Y), layer_scores)
    bounded = [scipy.optimize.lsq_linear(layer_scores[..., k].T, Y[:, k], (0, 2)).x for k in (0, 1)]
    np.testing.assert_allclose(found, np.transpose(bounded), atol=0.02)


def test_the_step_of_log_odds_is_that_of_a_line_search():
    rng = np.random.default_rng(0)
    direction = rng.normal(0, 2, (4000, 1))
    Y = np.float64(rng.logistic(size=(4000, 1)) < 0.6 * direction)
    rows = EncodedRows(None, Y, np.ones(4000), is_classification=True)
    expected = scipy.optimize.minimize_scalar(lambda s: Logistic().value(Y, s * direction).mean()).x
    assert best_steps(Logistic(), rows, 0 * Y, direction[None]) == pytest.approx(expected, abs=1e-3)


def held_out_by(kind, X, keys=None):
    """Return which of 40,000 rows are fitted and held out, if every tenth is in the sample."""
    rows = EncodedRows(X, X[:, :1], np.ones(len(X)), False, keys, np.arange(len(X)))
    sampled = np.random.default_rng(0).permutation(len(X))[:4000]
    rule = HoldOut.learn(kind, rows[sampled], np.arange(X.shape[1]), len(X), seed=0)
    is_fitted, is_held_out = rule(rows)
    assert not (is_fitted & is_held_out).any()
    assert not is_held_out[sampled].any()
    np.testing.assert_array_equal(rule(rows[777:])[1], is_held_out[777:])
    return is_fitted, is_held_out


DISTINCT = np.random.default_rng(1).normal(size=(40_000, 2))


def test_a_twentieth_of_the_rows_is_held_out_and_all_others_are_fitted():
    is_fitted, is_held_out = held_out_by("random", DISTINCT)
    assert (is_fitted | is_held_out).all()
    assert is_held_out.sum() == pytest.approx(2000, rel=0.1)
    assert held_out_by("given", DISTINCT)[0].all()


@pytest.mark.parametrize("kind", ["random", "groups", "time"])
@pytest.mark.parametrize("n_keys", [8, 10_000])
def test_related_rows_are_never_on_both_sides(kind, n_keys):
    keys = np.arange(40_000) % n_keys
    if kind == "random":
        keys = np.arange(40_000) % (10_000 + n_keys)
        is_fitted, is_held_out = held_out_by(kind, DISTINCT[keys])
    else:
        is_fitted, is_held_out = held_out_by(kind, DISTINCT, keys)
    assert 1000 < is_held_out.sum() <= 5000
    assert not set(keys[is_fitted]) & set(keys[is_held_out])
    if kind == "time":
        assert is_fitted[keys == keys.max()].all()
