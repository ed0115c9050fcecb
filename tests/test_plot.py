import io
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.inspection import partial_dependence

from dask_rff import (
    DiffusionMap,
    GramSearchCV,
    IdentityFeatures,
    KernelNMF,
    KernelRidge,
    KernelRidgeClassifier,
    SignedNMF,
    SignedNMFClassifier,
    TableEncoder,
    importance,
    plot,
)
from tests.support import FixedFourier, labelled, regression

X, Y = regression()
LABELS = np.char.replace(labelled()[1], "bee", r"$\frac{$")
FEATURES = FixedFourier(20)
NMF = SignedNMFClassifier(FEATURES, rank=2, solver="mu").fit(X, LABELS)


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO())


def test_validation_curves_hold_the_scores(ax):
    grid = {"alpha": [10, 0.1, 1e-3], "features__gamma": [0.1, 1.0]}
    search = GramSearchCV(KernelRidge(FEATURES), grid).fit(X, Y)
    assert plot.validation_curve(search, ax=ax) is ax
    lines = {line.get_label(): line.get_xydata() for line in ax.lines}
    errors = -search.cv_results_["mean_test_score"]
    np.testing.assert_array_equal(lines["gamma=1"].T, [[1e-3, 0.1, 10], errors[[5, 3, 1]]])
    np.testing.assert_array_equal(lines["best"], [[search.best_params_["alpha"], errors.min()]])
    assert ax.get_xscale() == "log"
    with pytest.raises(ValueError, match="param must be one of"):
        plot.validation_curve(search, "rank", ax=ax)


@pytest.mark.parametrize(
    ("model", "y", "scoring", "measure", "loss"),
    [
        (KernelRidge, Y, None, "mean squared error", lambda y, p: (y - p) ** 2),
        (KernelRidge, Y, "neg_mean_absolute_error", "mean absolute error", lambda y, p: abs(y - p)),
        (KernelRidge, Y, "function", "loss", lambda y, p: abs(y - p) - 9),
        (KernelRidgeClassifier, LABELS, "accuracy", "error rate", np.not_equal),
    ],
)
def test_validation_curves_name_and_draw_what_was_scored(ax, model, y, scoring, measure, loss):
    model, folds = model(FixedFourier(20, gamma=0.2)), np.arange(len(X)) % 3
    scoring = loss if scoring == "function" else scoring
    search = GramSearchCV(model, {"alpha": [0.1, 10]}, scoring=scoring).fit(X, y, folds=folds)
    errors = [
        [
            loss(y[held], model.set_params(alpha=alpha).fit(X[~held], y[~held]).predict(X[held]))
            for held in (folds == fold for fold in range(3))
        ]
        for alpha in (0.1, 10)
    ]
    expected = np.array([[fold.mean() for fold in own] for own in errors])
    plot.validation_curve(search, ax=ax)
    assert ax.get_ylabel() == f"cross-validated {measure}"
    np.testing.assert_allclose(ax.lines[0].get_ydata(), expected.mean(axis=1), rtol=1e-6)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert band.min() == pytest.approx((expected.mean(axis=1) - expected.std(axis=1)).min())


@pytest.mark.parametrize(
    "grid", [{"features__gamma": ["median", 0.5]}, {"alpha": [0, 1e-3, 1]}, [{"alpha": [1]}, {}]]
)
def test_every_candidate_with_the_parameter_is_drawn(ax, grid):
    search = GramSearchCV(KernelRidge(FEATURES), grid).fit(X, Y)
    plot.validation_curve(search, ax=ax)
    assert len(ax.lines[0].get_xdata()) == sum(map(bool, search.cv_results_["params"]))


def test_convergence(ax):
    np.testing.assert_array_equal(
        plot.convergence(NMF, ax=ax).lines[0].get_ydata(), NMF.objective_history_
    )


def test_the_basis_shows_labels_as_text(ax):
    np.testing.assert_array_equal(plot.basis(NMF, ax=ax).images[0].get_array(), NMF.basis_)
    assert [label.get_text() for label in ax.get_yticklabels()] == NMF.classes_.tolist()
    with pytest.raises(TypeError, match="needs a SignedNMF"):
        plot.basis(KernelRidge(FEATURES).fit(X, Y), ax=ax)


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"dask-rff\[plot\]"):
        plot.basis(NMF)


@pytest.mark.parametrize("convert", [np.asarray, lambda a: da.from_array(a, chunks=70)])
def test_the_embedding_has_a_cloud_for_each_class(ax, convert):
    model = DiffusionMap(3, preprocess=None).fit(X)
    plot.embedding(model, convert(X), convert(LABELS), components=(2, 0), ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == NMF.classes_.tolist()
    for cloud, label in zip(ax.collections, NMF.classes_, strict=True):
        expected = model.transform(X[label == LABELS])[:, [2, 0]]
        np.testing.assert_allclose(np.sort(cloud.get_offsets(), 0), np.sort(expected, 0))
    assert (
        len(plot.embedding(model, convert(X), max_points=9, ax=ax).collections[-1].get_offsets())
        == 9
    )
    with pytest.raises(ValueError, match="two of the model's 3 modes"):
        plot.embedding(model, X, components=(0, 3), ax=ax)


def test_the_spectrum(ax):
    model = DiffusionMap(preprocess=None).fit(X)
    np.testing.assert_array_equal(
        plot.spectrum(model, ax=ax).lines[0].get_ydata(), model.eigenvalues_
    )


FRAME = pd.DataFrame(X, columns=["a", "b", r"$\frac{$", "d"])
OUTPUTS = pd.DataFrame(Y, columns=["u", r"$\v{$", "w"])


def texts(labels):
    return [label.get_text() for label in labels]


@pytest.mark.parametrize(
    ("draw", "attribute", "names"),
    [(plot.basis, "basis_", OUTPUTS.columns), (plot.coefficients, "coef_", FRAME.columns)],
)
def test_heat_maps_carry_names(ax, draw, attribute, names):
    model = SignedNMF(IdentityFeatures(), rank=2).fit(FRAME, OUTPUTS)
    values = getattr(model, attribute)
    image = draw(model, ax=ax).images[0].get_array()
    np.testing.assert_array_equal(image, values if attribute == "basis_" else values.T)
    assert texts(ax.get_yticklabels()) == list(names)


@pytest.mark.parametrize("rank", ["auto", 1])
def test_the_spectrum_of_an_nmf_stands_against_the_noise_edge(ax, rank):
    y = Y[:, :2] @ [[1, 0, 1, 2], [0, 1, 1, 1]] + np.random.default_rng(1).normal(0, 0.5, (300, 4))
    auto = SignedNMF(FEATURES, rank="auto").fit(X, y)
    every, signal, edge = plot.spectrum(SignedNMF(FEATURES, rank=rank).fit(X, y), ax=ax).lines
    np.testing.assert_allclose(every.get_ydata(), auto.spectrum_)
    assert edge.get_ydata()[0] == pytest.approx(auto.noise_edge_)
    assert len(signal.get_ydata()) == auto.rank_ == 2


def test_the_embedding_of_an_nmf_takes_a_continuous_colour(ax):
    model = KernelNMF().set_params(features__n_components=20).fit(FRAME, abs(Y))
    table = FRAME.assign(age=np.where(X[:, 0] > 2, np.nan, X[:, 1]))
    [cloud] = plot.embedding(model, FRAME, table["age"], ax=ax).collections
    B, points = model.transform(FRAME), np.asarray(cloud.get_offsets())
    np.testing.assert_allclose(np.sort(points, axis=0), np.sort(B[:, :2], axis=0))
    colours = cloud.get_array().filled(np.nan)[np.lexsort(points.T)]
    np.testing.assert_array_equal(colours, table["age"].to_numpy()[np.lexsort(B[:, :2].T)])
    assert (cloud.colorbar.ax.get_ylabel(), ax.get_legend()) == ("age", None)


def test_a_legend_lies_beside_the_data_and_inside_the_figure():
    ax = Figure(layout="constrained").subplots()
    model = SignedNMFClassifier(FEATURES, rank=2).fit(FRAME, LABELS)
    plot.embedding(model, FRAME.assign(kind=LABELS), "kind", ax=ax).figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    assert ax.get_window_extent().x1 <= box.x0 < box.x1 <= ax.figure.bbox.x1
    assert ax.get_legend().get_title().get_text() == "kind"


@pytest.mark.parametrize("form", ["model", "values", "series"])
def test_importances_are_named_and_sorted(ax, form):
    model = KernelRidge(FEATURES).fit(FRAME, Y)
    values = pd.Series(importance(model, FRAME), FRAME.columns)
    given = {"model": (model, FRAME), "values": (values.to_numpy(), FRAME), "series": (values,)}
    plot.importances(*given[form], top=3, ax=ax)
    assert [bar.get_width() for bar in ax.patches] == values.nlargest(3).tolist()
    assert texts(ax.get_yticklabels()) == values.nlargest(3).index.tolist()
    with pytest.raises(TypeError, match="Pass the rows as X"):
        plot.importances(model, ax=ax)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (KernelRidge(FEATURES), OUTPUTS),
        (SignedNMFClassifier(FEATURES), LABELS),
        (KernelRidgeClassifier(FEATURES), LABELS == "cat"),
    ],
)
def test_the_effect_is_scikit_learns_partial_dependence(ax, model, y):
    name = FRAME.columns[2]
    lines = plot.effect(model.fit(FRAME, y), dd.from_pandas(FRAME, 2), name, ax=ax).lines
    grid = lines[0].get_xdata()
    expected = partial_dependence(model, FRAME, [name], custom_values={name: grid})["average"]
    np.testing.assert_allclose([line.get_ydata() for line in lines], expected, atol=1e-12)
    np.testing.assert_allclose(grid[[0, -1]], FRAME[name].quantile([0.01, 0.99], "nearest"))
    assert ax.get_xlabel() == name


@pytest.mark.parametrize("column", ["town", "day", "written", "price"])
def test_the_effect_of_text_dates_and_numbers_with_gaps(ax, column):
    days = pd.Timestamp("2024") + pd.to_timedelta(np.arange(300) % 9, "D")
    table = pd.DataFrame(
        {
            "town": np.where(X[:, 0] > 1, None, LABELS),
            "day": days,
            "written": days[::-1].strftime("%Y-%m-%d"),
            "price": pd.array(np.where(X[:, 1] > 1, None, np.arange(300) % 7), "Int64"),
            "constant": 1,
        }
    )
    model = KernelRidge(FixedFourier(20, encoder=TableEncoder())).fit(table, Y[:, 0])
    [line] = plot.effect(model, table, column, ax=ax).lines
    values = sorted(table[column].dropna().unique())
    if column == "town":
        values = [None if text == "(missing)" else text for text in texts(ax.get_xticklabels())]
        assert set(values) == {None, *LABELS}
    else:
        np.testing.assert_array_equal(line.get_xdata(), np.array(values, line.get_xdata().dtype))
    expected = [model.predict(table.assign(**{column: value})).mean() for value in values]
    np.testing.assert_allclose(line.get_ydata(), expected)
    with pytest.raises(ValueError, match="'constant' has no effect"):
        plot.effect(model, table, "constant", ax=ax)
    with pytest.raises(ValueError, match=r"a name such as \['town'"):
        plot.effect(model, table, "age", ax=ax)


def test_the_effect_of_many_dates_averages_out_their_hours(ax):
    hours = np.arange(960)
    table = pd.DataFrame({"time": pd.Timestamp("2024") + pd.to_timedelta(hours, "h")})
    y = hours / 960 + 5 * np.cos(hours * np.pi / 12)
    model = KernelRidge(IdentityFeatures(encoder=TableEncoder())).fit(table, y)
    [line] = plot.effect(model, table, "time", ax=ax).lines
    np.testing.assert_allclose(line.get_ydata(), y.reshape(20, 48).mean(axis=1), atol=0.03)


def test_of_many_coefficients_the_largest_are_shown(ax):
    rows = pd.DataFrame(np.eye(50)).add_prefix("g")
    model = SignedNMF(IdentityFeatures()).fit(rows, -np.arange(50))
    assert texts(plot.coefficients(model, ax=ax).get_yticklabels()) == list(rows.columns[20:])
