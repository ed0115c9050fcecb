"""Which rows, and which settings, a model's map is made from."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.frozen import FrozenEstimator

from dask_rff import (
    GramSearchCV,
    KernelRidge,
    NystromFeatures,
    bandwidth,
    gram,
    load,
    save,
)
from tests.support import CountingSource, FixedFourier, chunkings, regression

X, Y = regression(90)


@pytest.mark.slow
@given(st.integers(0, 99), chunkings(90), chunkings(90), st.booleans())
def test_rows_of_weight_zero_play_no_part_in_the_map(seed, chunks, weight_chunks, lazy):
    weights = np.random.default_rng(seed).choice([0, 0, 0.5, 2], 90)
    kept, masked = weights > 0, np.where(weights[:, None] > 0, X, -9999)
    if lazy:
        masked, weights = (
            da.from_array(masked, (chunks, 4)),
            da.from_array(weights, (weight_chunks,)),
        )
    features = NystromFeatures(9, standardize=True, random_state=seed)
    found = gram(masked, Y, features, sample_weight=weights).features
    own = np.asarray(weights)[kept]
    expected = gram(X[kept], Y[kept], features, sample_weight=own).features
    np.testing.assert_array_equal(found.landmarks_, expected.landmarks_)
    np.testing.assert_array_equal(found.scale_, expected.scale_)
    assert found.gamma_ == expected.gamma_
    assert bandwidth(masked, sample_weight=weights).gamma == bandwidth(X[kept]).gamma


def test_rows_of_weight_zero_cost_a_search_no_read_of_x():
    source, weights = CountingSource(X), np.arange(90) % 3
    search = GramSearchCV(KernelRidge(FixedFourier(8)), {"alpha": [1]})
    search.fit(source.lazy(20), Y, sample_weight=da.from_array(weights, 7))
    assert search.best_estimator_.features_.gamma_ == bandwidth(X[weights > 0]).gamma
    assert source.passes == 2


@pytest.mark.parametrize("saved", [False, True])
def test_a_model_obeys_settings_that_changed_after_the_map_was_fitted(tmp_path, saved):
    features = FixedFourier(8, gamma=0.5).fit(X).set_params(gamma=2.0)
    features.n_components = 12
    if saved:
        save(features, tmp_path)
        features = load(tmp_path)
    used = KernelRidge(features).fit(X, Y).features_
    assert (used.gamma_, used.n_components_) == (2.0, 12)
    assert KernelRidge(FrozenEstimator(features)).fit(X, Y).features_.gamma_ == 0.5
    assert features.transform(X).shape == (90, 8)


def test_a_fitted_map_is_kept_while_its_settings_are(tmp_path):
    save(NystromFeatures(5).fit(X), tmp_path)
    features = load(tmp_path).set_params(n_components=5)
    again = gram(X + 1, Y, gram(X - 1, Y, features).features).features
    np.testing.assert_array_equal(again.landmarks_, features.landmarks_)
