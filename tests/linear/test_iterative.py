"""Models fitted by passes, against scikit-learn and SciPy on the explicit features."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

from dask_rff import (
    GramSearchCV,
    IdentityFeatures,
    KernelClassifier,
    KernelRegressor,
    KernelRidge,
    TableEncoder,
)
from dask_rff.features.transformer import map_of
from dask_rff.linear.glm.cost_model import CostModel
from dask_rff.linear.glm.preconditioner import Preconditioner, PrioritySample
from dask_rff.linear.glm.resources import CachePlan, Resources
from dask_rff.numerics import lapack
from tests.support import FixedFourier, FixedNystrom

MAPS = [
    FixedFourier(60),
    FixedFourier(50, variant="cos_sin", standardize=True),
    FixedNystrom(40),
    FixedNystrom(45, kernel="matern"),
    FixedNystrom(30, kernel="laplacian", whiten=False),
    IdentityFeatures(),
]
TIGHT = {"tol": 1e-9, "precision": "float64"}
NEWTON = {"solver": "newton-cholesky", "tol": 1e-13, "max_iter": 500}


@pytest.fixture(autouse=True)
def _small_samples(monkeypatch):
    """Make small jobs go the way of large ones: by passes, preconditioned by a sample."""
    monkeypatch.setattr(CostModel, "is_summary_cheaper", lambda *_, **__: False)
    monkeypatch.setattr(CostModel, "sample_size", 200)


def case(seed, n_rows=900):
    """Rows, a smooth signal, weights with zeros, and the rows in uneven chunks."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    signal = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2
    weights = rng.choice([0, 0.5, 1, 3], n_rows) if seed % 2 else None
    chunks = np.diff([0, *sorted(rng.choice(n_rows - 1, 3, replace=False) + 1), n_rows])
    return rng, X, signal, weights, da.from_array(X, chunks=(tuple(chunks.tolist()), 4))


def assert_matches(model, lazy, X, y, weights, peer, method="predict"):
    for settings, bound in (({}, 1e-3), (TIGHT, 1e-6)):
        fitted = clone(model).set_params(**settings).fit(lazy, y, weights)
        Z = fitted.features_.transform(X)
        expected = getattr(peer.fit(Z, y, weights), method)(Z)
        np.testing.assert_allclose(getattr(fitted, method)(X), expected, atol=bound, rtol=bound)
    np.testing.assert_allclose(fitted.coef_, peer.coef_, atol=1e-4)
    assert np.shape(fitted.intercept_) == np.shape(peer.intercept_) or not model.fit_intercept


@pytest.mark.parametrize("seed", range(len(MAPS)))
def test_the_squared_loss_is_ridge(seed):
    rng, X, signal, weights, lazy = case(seed)
    y = signal + rng.normal(size=len(X)) / 3 + 5
    y = np.c_[y, 1e-3 * X[:, 3] ** 2] if seed % 3 else y
    settings = {"alpha": 10.0 ** -(seed % 3), "fit_intercept": seed != 1}
    assert_matches(KernelRegressor(MAPS[seed], **settings), lazy, X, y, weights, Ridge(**settings))


@pytest.mark.parametrize("seed", range(len(MAPS)))
def test_the_poisson_loss_is_scikit_learns(seed):
    rng, X, signal, weights, lazy = case(seed)
    y, total = (
        rng.poisson(np.exp(np.tanh(signal) + 1)),
        len(X) if weights is None else weights.sum(),
    )
    model = KernelRegressor(MAPS[seed], loss="poisson", alpha=0.1, fit_intercept=seed != 1)
    peer = PoissonRegressor(alpha=0.1 / total, fit_intercept=seed != 1, **NEWTON)
    assert_matches(model, lazy, X, y, weights, peer)


@pytest.mark.parametrize("n_classes", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", range(len(MAPS)))
def test_the_log_loss_is_scikit_learns(seed, n_classes):
    rng, X, signal, weights, lazy = case(seed)
    codes = np.digitize(signal + rng.normal(size=len(X)) / 2, [0.5, -0.5, -1.5][: n_classes - 1])
    y, class_weight = (
        np.array(["pear", "fig", "plum", "date"])[codes],
        [None, {"fig": 3}, "balanced"],
    )
    settings = {"class_weight": class_weight[seed % 3], "fit_intercept": seed != 1}
    peer = LogisticRegression(C=10, **settings, **NEWTON)
    model = KernelClassifier(MAPS[seed], alpha=0.1, **settings)
    assert_matches(model, lazy, X, y, weights, peer, "predict_proba")
    model.set_params(**TIGHT).fit(X, y, weights)
    Z = model.features_.transform(X)
    np.testing.assert_allclose(model.decision_function(X), peer.decision_function(Z), atol=1e-5)
    assert model.predict(X).tolist() == peer.predict(Z).tolist()


@pytest.mark.parametrize(("seed", "delta"), [(0, 1.0), (1, 0.1), (3, 30.0)])
def test_the_huber_loss_is_scipys(seed, delta):
    rng, X, signal, weights, lazy = case(seed)
    y, w = signal + rng.standard_cauchy(len(X)) / 3, np.ones(len(X)) if weights is None else weights
    model = KernelRegressor(MAPS[seed], loss="huber", alpha=0.1, delta=delta).fit(lazy, y, weights)
    Z = np.c_[model.features_.transform(X), np.ones(len(X))]
    penalties = np.r_[np.full(Z.shape[1] - 1, 0.1), 0]

    def objective(a):
        value = w @ scipy.special.huber(delta, Z @ a - y) + penalties @ a**2 / 2
        return value, (w * np.clip(Z @ a - y, -delta, delta)) @ Z + penalties * a

    best = scipy.optimize.minimize(objective, np.zeros(Z.shape[1]), jac=True, tol=1e-10).x
    np.testing.assert_allclose(model.predict(X), Z @ best, atol=2e-3 * max(delta, 1))


@pytest.mark.parametrize("features", MAPS[:4:3])
def test_float32_stays_within_a_thousandth(features):
    _, X, signal, weights, _ = case(1)
    single, double = (
        KernelClassifier(features, precision=precision).fit(X, signal > 0, weights)
        for precision in ("float32", "float64")
    )
    assert single.precision_ == "float32"
    np.testing.assert_allclose(single.predict_proba(X), double.predict_proba(X), atol=1e-3)


def test_auto_goes_on_in_float64_where_float32_is_too_coarse(monkeypatch):
    monkeypatch.setattr("dask_rff.linear.glm.resources.MIN_FLOPS_FOR_FLOAT32", 0)
    _, X, signal, _, _ = case(0)
    assert KernelRegressor(MAPS[0]).fit(X, signal).precision_ == "float32"
    model = KernelRegressor(FixedFourier(60, gamma=1e-3), alpha=1e-10)
    assert model.plan(X, signal).precision == "float64"
    monkeypatch.setattr("dask_rff.linear.glm.resources.float32_gradient_suffices", lambda *_: True)
    with pytest.warns(Warning, match="go on in float64"):
        model.set_params(max_iter=2000).fit(X, signal)
    Z = model.features_.transform(X)
    expected = Ridge(1e-10, solver="svd").fit(Z, signal).predict(Z)
    np.testing.assert_allclose(model.predict(X), expected, atol=2e-3)


def test_a_gram_is_taken_where_it_costs_less(monkeypatch):
    monkeypatch.undo()
    _, X, signal, weights, _ = case(1)
    model = KernelRegressor(MAPS[0]).fit(X, signal, weights)
    assert model.n_passes_ == 1
    np.testing.assert_array_equal(model.coef_, KernelRidge(MAPS[0]).fit(X, signal, weights).coef_)
    rows = da.zeros((10**7, 32), chunks=(10**5, 32))
    narrow, wide = (KernelRegressor(FixedFourier(D)).plan(rows, rows[:, 0]) for D in (512, 16_384))
    assert (narrow.n_passes, wide.n_passes) == (2, 502)
    assert wide.driver_memory < 8 * 16_384**2


def counting(X, reads):
    def read(chunk):
        reads.append(len(chunk))
        return chunk

    return da.from_array(X, chunks=(300, -1)).map_blocks(read, meta=X[:0])


def test_neither_workers_nor_what_is_kept_change_a_bit(monkeypatch):
    _, X, signal, weights, _ = case(1, 3000)
    model = KernelClassifier(FixedFourier(40, gamma=0.2), alpha=0.1, block_size=64)
    y, found = np.digitize(signal, [-1, 1]), []
    for workers, kept in enumerate(["features", "rows", None], 1):
        monkeypatch.setattr(Resources, "cache_plan", CachePlan(kept, 0))
        with dask.config.set(num_workers=workers):
            found.append(model.fit(counting(X, reads := []), y, weights).coef_)
        assert sum(reads) == len(X) * (1 if kept else model.n_passes_)
        assert sum(reads) <= len(X) * model.plan(counting(X, []), y).n_passes
    np.testing.assert_array_equal(found[0], found[1])
    np.testing.assert_array_equal(found[0], found[2])


@pytest.mark.parametrize("sparse", [False, True])
def test_a_checkpoint_resumes_after_the_last_pass_to_the_same_bits(tmp_path, monkeypatch, sparse):
    _, X, signal, _, _ = case(0)
    X, y = scipy.sparse.csr_array(X) if sparse else X, signal > 0
    whole, model = KernelClassifier(MAPS[0]).fit(X, y), KernelClassifier(MAPS[0])
    with pytest.warns(ConvergenceWarning, match="max_iter=5 passes.*Raise max_iter"):
        clone(model).set_params(max_iter=5).fit(X, y, checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="Resuming .* after 5 passes"):
        model.fit(X, y, checkpoint=tmp_path)
    np.testing.assert_array_equal(model.coef_, whole.coef_)
    assert model.n_passes_ == whole.n_passes_ - 5

    (tmp_path / "float64-2-3.npz").write_bytes(b"cut short")
    with pytest.warns(UserWarning, match="Resuming"), pytest.warns(UserWarning, match="damaged"):
        np.testing.assert_array_equal(model.fit(X, y, checkpoint=tmp_path).coef_, whole.coef_)
    with pytest.raises(ValueError, match="differs in its data"):
        model.fit(X, np.r_[y[:400], ~y[400], y[401:]], checkpoint=tmp_path)
    with pytest.raises(ValueError, match="alpha"):
        model.set_params(alpha=1).fit(X, y, checkpoint=tmp_path)


def test_a_raw_table_goes_in():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"town": rng.choice(["Ely", "Rye"], 600), "age": rng.normal(size=600)})
    table["buys"] = np.where((table.town == "Ely") == (table.age > 0), "yes", "no")
    table.loc[3, "age"] = np.nan
    model = KernelClassifier(FixedNystrom(50, encoder=TableEncoder())).fit(table[:400], "buys")
    assert model.score(table[400:], "buys") > 0.95


def test_separable_classes_and_a_class_of_one_row_get_sound_answers():
    X = np.linspace(-1, 1, 400)[:, None]
    y = np.where(X[:, 0] > 0, "high", "low").astype(object)
    y[17] = "odd"
    model = KernelClassifier(FixedFourier(40), alpha=1e-3).fit(X, y)
    Z = model.features_.transform(X)
    expected = LogisticRegression(C=1e3, **NEWTON).fit(Z, y).predict_proba(Z)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-3)
    with pytest.warns(ConvergenceWarning, match="alpha"):
        model.set_params(alpha=0, max_iter=40).fit(X, X[:, 0] > 0)
    assert model.score(X, X[:, 0] > 0) == 1
    assert np.isfinite(model.predict_proba(X)).all()


@pytest.mark.parametrize("level", [-20, 25])
def test_tiny_rates_and_huge_counts_are_fitted(level):
    X = np.linspace(-1, 1, 500)[:, None]
    y, alpha = np.exp(level + 4 * X[:, 0]), np.exp(level) * 1e-9
    model = KernelRegressor(IdentityFeatures(), loss="poisson", alpha=alpha).fit(X, y)
    assert (model.intercept_, model.coef_[0]) == pytest.approx((level, 4), abs=1e-4)


def test_an_offset_or_a_scale_of_y_or_the_weights_changes_nothing():
    _, X, signal, _, _ = case(0)
    model = KernelRegressor(MAPS[0], alpha=0.1, precision="float32")
    plain = model.fit(X, signal).predict(X)
    model.set_params(alpha=1e59).fit(X, 1e-50 * (signal + 1e6), np.full(len(X), 1e60))
    np.testing.assert_allclose(1e50 * model.predict(X) - 1e6, plain, atol=1e-3)


X3 = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (KernelRegressor(loss="poisson"), [1, -2, 0], "negative value -2.0 in row 1"),
        (KernelRegressor(loss="poisson"), [0, 0, 0], "zero in every row"),
        (KernelRegressor(loss="l1"), [1, 2, 3], "loss must be one of"),
        (KernelRegressor(loss="huber", delta=0), [1, 2, 3], "delta must be"),
        (KernelRegressor(), ["a", "b", "a"], "Use KernelClassifier"),
        (KernelClassifier(), ["a", "a", "a"], "one class"),
        (KernelClassifier(class_weight={"a": 0}), ["a", "b", "a"], "one class"),
        (KernelClassifier(class_weight={"1": 2}), [0, 1, 0], "same type and spelling"),
        (KernelClassifier(class_weight="even"), [0, 1, 0], "class_weight"),
        (KernelClassifier(method="nufft"), [0, 1, 0], "only make a Gram"),
    ],
)
def test_bad_input_names_its_cause(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X3, y)


def test_the_search_says_what_to_use_instead():
    with pytest.raises(TypeError, match=r"AutoKernelClassifier.*GridSearchCV"):
        GramSearchCV(KernelClassifier(), {"alpha": [1]}).fit(X3, [0, 1, 0])


def test_progress_shows_the_pass_and_the_loss(capsys):
    _, X, signal, _, _ = case(0)
    model = KernelClassifier(MAPS[0], progress=True).fit(X, signal > 0)
    last = capsys.readouterr().err.split("\r")[-1]
    assert f"{model.n_iter_} passes" in last
    assert "loss 0." in last


def test_a_sample_estimates_the_curvature_without_bias_however_it_is_merged():
    curvatures, X = np.random.default_rng(0).lognormal(0, 2, (20_000, 2)), np.zeros((20_000, 1))
    whole = PrioritySample.draw(X, curvatures, 0, 2000)
    parts = (
        PrioritySample.draw(X[a:b], curvatures[a:b], a, 2000) for a, b in ((0, 9), (9, 20_000))
    )
    weights = whole.weights[:, 1]
    np.testing.assert_array_equal(next(parts).merge(next(parts), 2000).weights[:, 1], weights)
    assert weights.sum() == pytest.approx(curvatures[:, 1].sum(), rel=0.03)


@pytest.mark.parametrize("wild", [999_999_999, -1e20])
def test_huber_resists_a_fill_value(wild):
    X = np.random.default_rng(0).normal(size=(120, 2))
    model = KernelRegressor(FixedFourier(30), loss="huber")
    # Beyond delta, the size of a residual no longer matters.
    expected = model.fit(X, np.r_[np.sign(wild) * 100, X[1:, 0]]).predict(X)
    assert np.abs(model.fit(X, np.r_[wild, X[1:, 0]]).predict(X) - expected).max() < 2e-3


def test_a_preconditioner_is_built_when_centring_leaves_negative_variances(monkeypatch):
    # One row holds all the curvature, so the centred Hessian is rounding error of either sign.
    X = np.random.default_rng(0).normal(size=(8, 40))
    curvatures = np.zeros((8, 1))
    curvatures[0] = 3
    sample = PrioritySample(X, curvatures, uniforms=np.ones(8))
    cholesky = lapack.cholesky
    diagonals = []

    def limited_cholesky(hessian):
        diagonals.append(hessian.diagonal().copy())
        assert len(diagonals) < 20, "The factorisation is retried without end."
        return cholesky(hessian)

    monkeypatch.setattr(lapack, "cholesky", limited_cholesky)
    preconditioner = Preconditioner.build(
        map_of(IdentityFeatures().fit(X)),
        sample,
        np.array([7.0]),
        penalty=1e-30,
        centred=True,
        precision="float32",
    )
    assert (diagonals[0] < 0).any()
    assert np.isfinite(preconditioner(np.ones((1, 41)))).all()
