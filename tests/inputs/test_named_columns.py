"""A frame's target and weights are read as a file's are, and the weights may be named."""

import anndata
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone, is_classifier

import dask_rff as rff
from tests.inputs.files import written

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.poisson(9, (60, 3)) + 1.0, columns=["a", "b", "c"])
PRICES = (900 + 30 * X["a"] + RNG.normal(size=60)).round(2).rename("price")
WEIGHTS = pd.Series(RNG.integers(1, 99, 60), name="share")
TEXT = X.assign(price=PRICES.map("${:,.2f}".format), share=WEIGHTS.map("{}%".format))
FORMS = {
    "pandas": lambda table: table,
    "categorical": lambda table: table.astype({"price": "category"}),
    "polars": pl.from_pandas,
    "dask": lambda table: dd.from_pandas(table, npartitions=3),
    "csv": lambda table: written(table.to_csv(index=False)),
    "parquet": lambda table: written(table.to_parquet(), "t.parquet"),
}
RIDGE = rff.KernelRidge(rff.IdentityFeatures(), alpha=1.0)


@pytest.mark.parametrize("form", FORMS)
def test_amounts_in_text_are_numbers(form):
    table, expected = FORMS[form](TEXT), clone(RIDGE).fit(X, PRICES, WEIGHTS)
    model = clone(RIDGE).fit(table, "price", "share")
    np.testing.assert_allclose(model.coef_, expected.coef_)
    assert model.score(table, "price", "share") == pytest.approx(expected.score(X, PRICES, WEIGHTS))
    model.partial_fit(table, "price", "share")
    np.testing.assert_allclose(model.coef_, expected.partial_fit(X, PRICES, WEIGHTS).coef_)


@pytest.mark.parametrize("form", ["pandas", "dask"])
def test_several_targets_in_text(form):
    model = clone(RIDGE).fit(FORMS[form](TEXT), ["price", "share"])
    np.testing.assert_allclose(model.coef_, clone(RIDGE).fit(X, np.c_[PRICES, WEIGHTS]).coef_)


def test_validation_rows_in_text():
    numbers = X.assign(price=PRICES)
    scores = [
        rff.AutoKernelRegressor(4).fit(t[:40], "price", validation=(t[40:], "price")).validation_
        for t in (TEXT.drop(columns="share"), numbers)
    ]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("form", ["pandas", "dask", "csv"])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*TEXT["price"][:59], "€5"], "'€5'"),
        (["low", "high"] * 30, "holds text, but KernelRidge needs numbers. Use KernelRidgeClass"),
    ],
    ids=["another unit", "labels"],
)
def test_text_that_is_not_one_kind_of_number(cells, message, form):
    with pytest.raises(ValueError, match=message):
        clone(RIDGE).fit(FORMS[form](X.assign(price=cells)), "price")


@pytest.mark.parametrize("form", ["pandas", "dask"])
def test_a_target_with_two_readings(form):
    with pytest.raises(ValueError, match=r"may be 1200 or 1\.2"):
        clone(RIDGE).fit(FORMS[form](X.assign(price="1,200")), "price")


def test_labels_stay_text():
    model = rff.KernelRidgeClassifier(rff.IdentityFeatures()).fit(X, ["1", "2"] * 30)
    assert model.classes_.tolist() == ["1", "2"]


@pytest.mark.parametrize("form", ["pandas", "dask", "csv"])
def test_a_row_without_a_target_needs_no_other_value(form):
    table = TEXT.mask(np.tile(np.isin(TEXT.index, [0, 25])[:, None], 5))
    with pytest.warns(UserWarning, match="2 of 60 rows have no target"):
        model = clone(RIDGE).fit(FORMS[form](table), "price", "share")
    expected = clone(RIDGE).fit(table.dropna(), "price", "share")
    np.testing.assert_allclose(model.coef_, expected.coef_)


@pytest.mark.parametrize(
    "model",
    [
        rff.KernelRidgeClassifier(rff.IdentityFeatures()),
        rff.KernelRegressor(rff.IdentityFeatures(), alpha=1.0),
        rff.KernelNMF(rff.IdentityFeatures()),
        rff.GramSearchCV(RIDGE, {"alpha": [1, 2]}, cv=2),
        rff.DiffusionClassifier(2),
        rff.AutoKernelRegressor(4),
        rff.NMF(1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_every_model_takes_the_name_of_its_weights(model):
    y = PRICES > 1200 if is_classifier(model) else PRICES
    named = clone(model).fit(X.assign(share=WEIGHTS), y, sample_weight="share")
    given = clone(model).fit(X, y, sample_weight=WEIGHTS)
    assert named.feature_names_in_.tolist() == list(X)
    method = "decision_function" if is_classifier(model) else "predict"
    np.testing.assert_allclose(getattr(named, method)(X), getattr(given, method)(X))


def test_functions_and_anndata_take_the_name_of_their_weights():
    table = X.assign(share=WEIGHTS)
    summary = rff.gram(table, PRICES, rff.IdentityFeatures(), sample_weight="share")
    np.testing.assert_allclose(summary.S, X.T @ X.mul(WEIGHTS, axis=0))
    assert rff.bandwidth(table, sample_weight="share").gamma == rff.bandwidth(X).gamma
    cells = anndata.AnnData(X.to_numpy(), obs=TEXT.set_axis([f"c{i}" for i in range(60)]))
    model = clone(RIDGE).fit(cells, "price", "share")
    np.testing.assert_allclose(model.coef_, clone(RIDGE).fit(X, PRICES, WEIGHTS).coef_)
    with pytest.raises(ValueError, match="sample_weight='years' is neither a store nor a column"):
        clone(RIDGE).fit(table, PRICES, "years")
