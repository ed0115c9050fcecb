"""`importance` against planted columns and the closed form for a linear model."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

from dask_rff import (
    DiffusionClassifier,
    DiffusionMap,
    GramSearchCV,
    IdentityFeatures,
    KernelClassifier,
    KernelNMF,
    KernelNMFClassifier,
    KernelRegressor,
    KernelRidge,
    KernelRidgeClassifier,
    NystromFeatures,
    RandomFourierFeatures,
    SignedNMF,
    SignedNMFClassifier,
    TableEncoder,
    importance,
)
from dask_rff.diffusion.extension import EditedRows
from tests.support import CountingSource, assert_close, chunkings, unknown_lengths

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 6))
# Column 4 has no linear effect.
Y = np.sin(X[:, 1]) + np.exp(-(X[:, 4] ** 2)) * 2 + 1
LABELS = np.digitize(Y, np.quantile(Y, [1 / 3, 2 / 3]))
FOURIER = RandomFourierFeatures(200, gamma=0.1)
PLAIN = NystromFeatures(200, gamma=0.6, whiten=False)
RIDGE = KernelRidge(FOURIER).fit(X, Y)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (KernelRidge(FOURIER), Y),
        (KernelRidgeClassifier(NystromFeatures(100)), LABELS),
        (KernelClassifier(FOURIER), LABELS > 0),
        (KernelRegressor(FOURIER, loss="poisson"), Y),
        (SignedNMF(FOURIER), np.column_stack([Y, Y**2])),
        (SignedNMFClassifier(FOURIER), LABELS > 0),
        (KernelNMF(PLAIN), np.maximum(Y - 2.5, 0)),
        (KernelNMFClassifier(PLAIN), LABELS),
        (GramSearchCV(KernelRidge(FOURIER), {"alpha": [0.01, 1]}, cv=2), Y),
        (DiffusionClassifier(27, preprocess=None), LABELS),
    ],
    ids=lambda value: type(value).__name__,
)
def test_planted_columns_rank_first(model, y):
    assert set(importance(model.fit(X, y), X).argsort()[-2:]) == {1, 4}


def test_a_linear_model_gets_its_slopes_times_the_mean_gaps():
    rows = np.random.default_rng(1).normal(size=(20_000, 4)) * [1, 10, 0.1, 5]
    slopes = np.array([[3, 0.3, -6, 0], [4, 0, 8, 0]])
    model = KernelRidge(IdentityFeatures(), alpha=0).fit(rows, rows @ slopes.T)
    # Two draws from a normal distribution are 2σ/√π apart on average.
    expected = np.array([5, 3, 1, 0]) * 2 / np.sqrt(np.pi)
    np.testing.assert_allclose(importance(model, rows), expected, rtol=0.06, atol=1e-9)
    # The donors are still a sample of 2,000 rows, so four samples are averaged.
    whole = [importance(model, rows, max_rows=None, random_state=seed) for seed in range(4)]
    np.testing.assert_allclose(np.mean(whole, axis=0), expected, 0.02, 1e-9)


def test_two_classes_are_measured_by_their_margin():
    classifier = KernelRidgeClassifier(FOURIER).fit(X, LABELS > 0)
    margin = KernelRidge(FOURIER).fit(X, np.where(LABELS > 0, 1.0, -1.0))
    assert_close(importance(classifier, X), importance(margin, X), 1e-8)


@settings(max_examples=8)
@given(chunkings(600), st.booleans(), st.sampled_from([100, None]))
def test_the_chunks_do_not_matter(chunks, unknown, max_rows):
    lazy = unknown_lengths(X, chunks) if unknown else da.from_array(X, chunks=(chunks, 4))
    expected = importance(RIDGE, X, max_rows=max_rows)
    assert_close(importance(RIDGE, lazy, max_rows=max_rows), expected)


@pytest.mark.parametrize(("max_rows", "reads"), [(100, 1), (None, 2)])
def test_reads_are_counted_and_x_is_left_alone(max_rows, reads):
    source = CountingSource(X.copy())
    importance(RIDGE, source.lazy(100), max_rows=max_rows)
    assert source.passes == reads
    np.testing.assert_array_equal(source.values, X)


@pytest.mark.slow
@pytest.mark.parametrize("max_rows", [300, None])
def test_a_cluster_gives_the_same(client, max_rows):
    found = importance(RIDGE, da.from_array(X, chunks=200), max_rows=max_rows)
    with dask.config.set(scheduler="threads"):
        assert_close(found, importance(RIDGE, X, max_rows=max_rows))


CASE = RNG.random(300) < 0.5
MEANS = np.geomspace(0.5, 80, 30) * np.exp(np.outer(CASE, np.isin(np.arange(30), [12, 20, 27])))
COUNTS = pd.DataFrame(RNG.poisson(MEANS * RNG.gamma(20, 1 / 20, MEANS.shape))).add_prefix("g")
DIFFUSION = DiffusionClassifier(20, head="penalized").fit(COUNTS, CASE)


def test_planted_abundances_rank_first_dense_or_sparse():
    found = importance(DIFFUSION, COUNTS)
    assert set(found.argsort()[-3:]) == {12, 20, 27}
    sparse = scipy.sparse.csr_array(COUNTS.to_numpy(np.uint16))
    assert_close(importance(DIFFUSION, sparse, feature_names=COUNTS.columns), found, 1e-8)


@pytest.mark.filterwarnings("ignore:X has a specimen")
@pytest.mark.parametrize("preprocess", ["rclr", None])
@given(st.integers(0, 1000), st.sampled_from([np.asarray, scipy.sparse.csr_array]))
def test_updated_distances_give_the_scores_of_the_edited_rows(preprocess, seed, convert):
    rng = np.random.default_rng(seed)
    rows = rng.poisson(0.7, (30, 4)) * rng.uniform(0.1, 9, 4)
    extension = DiffusionMap(3, preprocess=preprocess).fit(rows)._geometry.extension()
    edited = np.column_stack([rows[:, :3], rng.permutation(rows[:, 3])])
    found = EditedRows(extension, convert(rows))(np.arange(30), [3], rows[:, 3:], edited[:, 3:])
    assert_close(found, extension(edited), 1e-8)


def test_sparse_rows_give_what_dense_ones_do():
    rows = np.where(X > 0.5, X, 0)
    assert_close(importance(RIDGE, scipy.sparse.csr_array(rows)), importance(RIDGE, rows), 1e-8)


def test_values_follow_the_columns_of_x():
    shuffled = COUNTS.iloc[:, ::-1].assign(site="Oslo")
    assert_close(importance(DIFFUSION, shuffled), np.append(importance(DIFFUSION, COUNTS)[::-1], 0))
    with pytest.warns(UserWarning, match="20 of the model's 30 features") as caught:
        assert importance(DIFFUSION, COUNTS.iloc[:, 20:]).argsort()[-2:].tolist() in (
            [0, 7],
            [7, 0],
        )
    assert len(caught) == 1


def test_a_diffusion_map_depends_on_the_columns_that_spread_its_rows():
    rows = X * [1, 1, 5, 1, 0, 1]
    found = importance(DiffusionMap(1, preprocess=None).fit(rows), rows)
    assert (found.argmax(), found[4]) == (2, 0)


@pytest.mark.parametrize("convert", [lambda f: f, lambda f: dd.from_pandas(f, npartitions=3)])
def test_a_raw_table_has_one_value_for_each_input_column(convert):
    table = pd.DataFrame(
        {
            "constant": 1,
            "town": np.array(["Ayr", "Ely", "Rye"])[LABELS],
            "noise": np.where(X[:, 0] > 1, np.nan, X[:, 2]),
            "day": pd.Timestamp("2024") + pd.to_timedelta(np.arange(600) % 97, "D"),
            "y": 3.0 * (LABELS == 1) + np.arange(600) % 97 / 50,
        }
    )
    model = KernelRidge(RandomFourierFeatures(128, encoder=TableEncoder())).fit(table, "y")
    found = pd.Series(importance(model, convert(table.iloc[:, ::-1])), table.columns[::-1])
    assert found["town"] > found["day"] > 5 * found["noise"] > found["constant"] == found["y"] == 0


def test_bad_input():
    spoiled = COUNTS.copy()
    spoiled.iloc[211, 4] = -1
    with pytest.raises(ValueError, match="-1 at column 'g4' in row 211"):
        importance(DIFFUSION, spoiled)
    with pytest.raises(ValueError, match="NaN at column 0 in row 3"):
        importance(RIDGE, np.where(np.arange(600)[:, None] == 3, np.nan, X))
    with pytest.raises(ValueError, match="at least 2"):
        importance(RIDGE, X[:1])
    with pytest.raises(NotFittedError):
        importance(KernelRidge(), X)
    with pytest.raises(TypeError, match="model or search of dask_rff"):
        importance(Ridge().fit(X, Y), X)
