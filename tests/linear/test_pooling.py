"""Adding and subtracting summaries gives the right one, or says that it cannot."""

import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import LinAlgWarning

from dask_rff import (
    IdentityFeatures,
    KernelRidge,
    RandomFourierFeatures,
    SignedNMF,
    gram,
    load,
    save,
    write_array,
)
from tests.support import assert_close, regression, relative_error

X, Y = regression(400)
NAMED = pd.DataFrame(Y, columns=["up", "down", "across"])
FEATURES = RandomFourierFeatures(24, gamma=0.2).fit(X)


@given(
    st.sampled_from(["X", "y", "sample_weight"]),
    st.integers(0, 36),
    st.sampled_from(["float32", "float64"]),
)
def test_a_subtracted_fill_value_leaves_the_rest_or_a_warning(name, exponent, precision):
    batch = {"X": X[300:].copy(), "y": Y[300:].copy(), "sample_weight": np.ones(100)}
    batch[name][3] = 10.0 ** min(exponent, 15 if precision == "float32" else 36)
    good = gram(X[:300], Y[:300], IdentityFeatures(), precision=precision)
    bad = gram(**batch, features=good.features, precision=precision)
    expected = KernelRidge().fit_gram(good).predict(X, return_std=True)
    with warnings.catch_warnings(record=True, action="always") as seen:
        try:
            found = KernelRidge().fit_gram(good + bad - bad).predict(X, return_std=True)
        except ValueError:
            assert exponent > 6
            return
    assert seen or max(map(relative_error, found, expected)) < 1e-3
    assert exponent > 0 or not seen


def test_the_doubt_outlives_further_sums_and_a_save(tmp_path):
    good, bad = gram(X, Y, FEATURES), gram(X[:2], [[1e20, 0, 0], [0, 0, 0]], FEATURES)
    with pytest.warns(LinAlgWarning, match="values of y"):
        save(good + bad - bad + gram(X[:9], Y[:9], FEATURES), tmp_path)
    with pytest.warns(LinAlgWarning, match="subtracted"):
        SignedNMF().fit_gram(load(tmp_path))


@given(st.permutations(list(NAMED)))
def test_named_outputs_are_matched_by_name(order):
    first, second = (
        gram(X[:150], NAMED[:150], FEATURES),
        gram(X[150:], NAMED[order][150:], FEATURES),
    )
    whole = gram(X, NAMED, FEATURES)
    assert (first + second).output_names == ("up", "down", "across")
    assert_close((first + second).G0, FEATURES.transform(X).T.dot(Y).T)
    assert_close((whole - second).G0, first.G0)
    model = KernelRidge().fit_gram(first).partial_fit(X[150:], NAMED[order][150:])
    assert_close(model.predict(X), KernelRidge(FEATURES).fit(X, Y).predict(X))
    assert model.score(X, NAMED[order]) == pytest.approx(model.score(X, Y))


def test_other_names_are_refused_even_after_a_save(tmp_path):
    write_array(NAMED, tmp_path / "Y")
    save(gram(da.from_array(X), tmp_path / "Y", FEATURES), tmp_path / "g")
    renamed = NAMED.rename(columns={"up": "left"})
    with pytest.raises(ValueError, match="columns of y differ"):
        load(tmp_path / "g") + gram(X, renamed, FEATURES)
    assert (gram(X[:9], pd.DataFrame(Y[:9]), FEATURES) + load(tmp_path / "g")).output_names[
        0
    ] == "up"
