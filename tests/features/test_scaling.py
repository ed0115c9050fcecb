import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import pdist, squareform

from dask_rff import bandwidth
from tests.support import FixedFourier, regression, unknown_lengths

RULES = pytest.mark.parametrize("rule", ["median", "nearest", "scale"])
X, _ = regression(200)


def test_rules_match_their_definitions():
    nearest = np.sort(squareform(pdist(X)), axis=1)[:, 1]
    assert bandwidth(X).gamma == pytest.approx(1 / (2 * np.median(pdist(X, "sqeuclidean"))))
    assert bandwidth(X, "nearest").gamma == pytest.approx(1 / (2 * np.median(nearest) ** 2))
    assert bandwidth(X, "scale").gamma == pytest.approx(1 / (4 * X.var()))


def test_laplacian_rules_use_l1_distances():
    pairs = pdist(X, "cityblock")
    nearest = np.sort(squareform(pairs), axis=1)[:, 1]
    assert bandwidth(X, kernel="laplacian").gamma == pytest.approx(1 / np.median(pairs))
    features = FixedFourier(gamma="nearest", kernel="laplacian").fit(X)
    assert features.gamma_ == pytest.approx(1 / np.median(nearest))


def test_candidates():
    found = bandwidth(X)
    expected = [found.gamma * 10 ** (-2 * t / 3) for t in range(-3, 4)]
    np.testing.assert_allclose(found.candidates, expected)


@pytest.mark.parametrize("rule", ["median", "nearest"])
def test_duplicates_and_offsets_hardly_matter(rule):
    expected = bandwidth(X, rule).gamma
    # Copies make up 0.4% of these pairs, which stay in the median.
    assert bandwidth(np.tile(X, (5, 1)), rule).gamma == pytest.approx(expected, rel=0.01)
    assert bandwidth(X + 1.7e9, rule).gamma == pytest.approx(expected, rel=1e-5)
    mostly_one_row = np.vstack([X, np.zeros((1500, 4))])
    assert 0.2 < bandwidth(mostly_one_row, rule).gamma / expected < 5


@RULES
def test_the_sample_is_the_same_for_any_chunking(rule):
    inputs = X, da.from_array(X, chunks=(33, 3)), unknown_lengths(X, 70)
    assert len({bandwidth(data, rule, sample_size=50).gamma for data in inputs}) == 1
    assert FixedFourier(gamma=rule).fit(X).gamma_ == bandwidth(X, rule).gamma


def test_sorted_rows_do_not_bias_the_sample():
    ordered = da.linspace(0, 1, 100_000, chunks=1000)[:, None]
    # The median distance between two uniform numbers is 1 - sqrt(1/2).
    assert bandwidth(ordered).gamma == pytest.approx(1 / (2 * (1 - 0.5**0.5) ** 2), rel=0.1)


@RULES
def test_identical_rows_are_refused(rule):
    with pytest.raises(ValueError, match="Pass gamma as a number"):
        bandwidth(np.full((10, 3), 0.1), rule)


def test_a_huge_sample_is_refused():
    with pytest.raises(ValueError, match="at most 10,000"):
        bandwidth(da.zeros((10**6, 2)), sample_size=10**5)


@pytest.mark.parametrize("standardize", [False, True])
def test_wide_sparse_rows_with_one_offset_column(standardize):
    rows = scipy.sparse.random_array((200, 600), density=0.02, rng=0).toarray()
    rows[:, 5] = 1.7e9 + X[:, 0]
    found, expected = (
        bandwidth(r, standardize=standardize) for r in (scipy.sparse.csr_array(rows), rows)
    )
    assert found.gamma == pytest.approx(expected.gamma, rel=1e-10)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_a_rule_warns_of_a_column_that_drowns_the_others(convert):
    unlike = convert(X * [1, 1, 1, 1000])
    for call in (bandwidth, FixedFourier().fit):
        with pytest.warns(UserWarning, match="times as much.*standardize=True"):
            call(unlike)
    assert bandwidth(unlike, standardize=True).gamma == pytest.approx(
        bandwidth(X, standardize=True).gamma
    )
    assert FixedFourier(gamma=1e-6).fit(unlike).gamma_ == 1e-6


def test_rare_and_constant_columns_do_not_count_as_drowned():
    rare = np.c_[X, np.eye(200, 9) * 1e-3, np.ones((200, 9))]
    assert bandwidth(rare).gamma == pytest.approx(bandwidth(X).gamma)
