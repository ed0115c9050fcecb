import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dask_rff import RandomFourierFeatures, SignedNMF, SignedNMFClassifier, gram, plan
from tests.support import CountingSource, labelled, regression, unknown_lengths

X, Y = regression(100)
_, LABELS = labelled(100)
FIXED = RandomFourierFeatures(8, gamma=1.0)
FORMS = pytest.mark.parametrize(
    "form",
    [np.asarray, lambda a: da.from_array(a, chunks=13), lambda a: unknown_lengths(a, 13)],
    ids=["memory", "lazy", "unknown"],
)


def spoiled(array, value):
    result = array.copy()
    result[(57, 2)[: array.ndim]] = value
    return result


@FORMS
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("name", ["X", "y", "sample_weight"])
@pytest.mark.parametrize("features", [FIXED, RandomFourierFeatures(8)], ids=["fixed", "sampled"])
def test_nan_and_infinity_give_their_row(form, value, word, name, features):
    given = {"X": X, "y": Y, "sample_weight": np.ones(100)}
    given[name] = spoiled(given[name], value)
    with pytest.raises(ValueError, match=rf"^{name} contains {word}.* in row 57\. Drop or impute"):
        gram(features=features, block_size=4, **{k: form(v) for k, v in given.items()})


@pytest.mark.parametrize(
    "bad",
    [
        scipy.sparse.csc_matrix(spoiled(X, np.nan)),
        np.ma.masked_equal(spoiled(X, -999), -999),
        da.ma.masked_equal(da.from_array(spoiled(X, -999), chunks=30), -999),
        pd.DataFrame(spoiled(X, np.nan)).astype("Float64"),
        spoiled(X.astype(object), None),
        pd.DataFrame(spoiled(X.astype(object), pd.NA)),
    ],
    ids=["sparse", "masked", "lazy masked", "nullable", "None", "NA"],
)
def test_every_kind_of_missing_value(bad):
    with pytest.raises(ValueError, match="X contains NaN at column 2 in row 57"):
        gram(bad, Y, FIXED)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
@pytest.mark.parametrize("container", [list, np.asarray, lambda y: pd.Series(y, dtype="category")])
def test_missing_labels(missing, container):
    with pytest.raises(ValueError, match=r"missing label.* in row 57"):
        gram(X, container(spoiled(LABELS.astype(object), missing)), FIXED)


def test_nan_in_a_lazy_prediction():
    prediction = SignedNMF(FIXED).fit(X, Y).predict(da.from_array(spoiled(X, np.nan), chunks=13))
    with pytest.raises(ValueError, match="in row 57"):
        prediction.compute()


@FORMS
def test_unequal_lengths(form):
    with pytest.raises(ValueError, match="X has 100, y has 99"):
        gram(form(X), form(Y[:99]), FIXED)


@FORMS
@pytest.mark.parametrize("features", [FIXED, RandomFourierFeatures(8)], ids=["fixed", "sampled"])
def test_no_rows(form, features):
    with pytest.raises(ValueError, match=r"no rows|0 sample"):
        gram(form(X[:0]), form(Y[:0]), features)


def test_chunks_that_are_not_as_declared():
    lying = da.from_array(X, chunks=(50, 4)).map_blocks(lambda chunk: chunk[1:], dtype=float)
    with pytest.raises(ValueError, match=r"shape \(49, 4\), but its Dask array declares \(50, 4\)"):
        gram(lying, Y, FIXED)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"sample_weight": spoiled(np.ones(100), -2)}, ValueError, "negative value -2.0 in row 57"),
        ({"sample_weight": np.zeros(100)}, ValueError, "every sample weight is zero"),
        ({"sample_weight": np.ones((100, 2))}, ValueError, "one entry for each row"),
        ({"X": da.from_array(X[:, 0])}, ValueError, r"pass X\[:, None\]"),
        ({"X": da.from_array(X + 1j)}, ValueError, "Complex"),
        ({"X": X.astype("datetime64[s]")}, TypeError, "datetime64"),
        ({"X": pd.DataFrame({"a": X[:, 0], "b": LABELS})}, TypeError, "not numbers: {'b'"),
        ({"features": RandomFourierFeatures(8).fit(X[:, :3])}, ValueError, "expecting 3 features"),
        ({"features": "rbf"}, TypeError, "must be a feature map"),
        ({"y": LABELS, "classes": ["ant", "bee"]}, ValueError, "unknown label 'cat' in row"),
        ({"y": LABELS, "classes": ["ant", "ant"]}, ValueError, "distinct"),
        ({"y": [1, "a"] * 50}, ValueError, "mix types"),
        ({"y": Y[:, 0], "classes": "auto"}, ValueError, "continuous value"),
        ({"y": Y * 1e200}, ValueError, "overflow"),
        ({"block_size": 0}, ValueError, "block_size must be at least 1"),
        ({"precision": "half"}, ValueError, "precision must be one of"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        gram(**{"X": X, "y": Y, "features": FIXED, **changes})


def test_one_class():
    with pytest.raises(ValueError, match="one class, 'a'"):
        SignedNMFClassifier(FIXED).fit(X, ["a"] * 100)


def test_rank_above_the_outputs_is_refused_before_reading():
    source = CountingSource(X)
    with pytest.raises(ValueError, match="rank=4 is above the number of outputs or classes, 3"):
        SignedNMF(rank=4).fit(source.lazy(20), Y)
    assert source.passes == 0
    with pytest.raises(ValueError, match="rank=4 is above"):
        SignedNMFClassifier(FIXED, rank=4).fit(X, LABELS)


@pytest.mark.parametrize("call", [gram, plan, lambda X, y, features: SignedNMF(features).fit(X, y)])
def test_a_job_that_cannot_fit_is_refused_before_reading(call):
    source = CountingSource(X)
    with pytest.raises(MemoryError, match=r"n_components=10,000,000, needs .* GB on the driver"):
        call(source.lazy(20), Y, RandomFourierFeatures(10**7))
    assert source.passes == 0


def test_frequencies_that_cannot_fit_are_refused():
    with pytest.raises(MemoryError, match="widths"):
        plan(scipy.sparse.csr_array((100, 2**31)), Y, RandomFourierFeatures(gamma=1.0))
