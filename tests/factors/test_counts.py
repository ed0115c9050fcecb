"""Factorisations of counts, of sparse and incomplete Y, and without covariates."""

import anndata
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import sklearn.decomposition
from distributed import Client
from scipy.special import xlogy
from sklearn.metrics import r2_score

import dask_rff as rff
from dask_rff import NMF, IdentityFeatures, KernelNMF, NystromFeatures, SignedNMF
from tests.support import CountingSource, assert_close, relative_error, resuming


def tissue(n_rows=1500, depth=300, seed=0):
    """Return coordinates, counts of 120 genes, and each row's shares of three planted parts."""
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, 2))
    shares = np.column_stack([X[:, 0] < 0.5, (X[:, 0] > 0.4) * X[:, 1], X[:, 1] < 0.4]) + 0.01
    shares /= shares.sum(axis=1, keepdims=True)
    return X, rng.poisson(depth * rng.lognormal(0, 0.7, (n_rows, 1)) * shares @ BASIS.T), shares


BASIS = np.random.default_rng(0).lognormal(size=(120, 1)) * (
    1 + 9 * np.eye(120, 3 * 10).reshape(120, 3, 10).sum(2)
)
BASIS /= BASIS.sum(axis=0)
X, Y, SHARES = tissue()
HIDDEN = np.random.default_rng(1).random(Y.shape) < 0.3
GAPPY = np.where(HIDDEN, np.nan, Y)


def recovered(amounts, shares=SHARES):
    r = np.corrcoef(shares.T, (amounts / amounts.sum(axis=1, keepdims=True)).T)[:3, 3:]
    return r[scipy.optimize.linear_sum_assignment(-r)].mean()


def deviance(y, m):
    return 2 * np.sum(xlogy(y, y / np.maximum(m, 1e-300)) - y + m)


def poisson(**given):
    return KernelNMF(NystromFeatures(150, whiten="shares"), loss="poisson", **given)


def sparse_chunks(values, rows):
    return da.from_array(scipy.sparse.csr_array(values), chunks=(rows, -1), asarray=False)


@pytest.fixture(scope="module")
def model():
    return poisson().fit(X, Y)


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("dask_rff.factors.from_rows.method._SAMPLE_ROWS", (400, 400))


def test_it_finds_the_rank_and_the_parts_whatever_the_depth(model):
    assert model.rank_ == 3
    assert 0.95 < recovered(model.transform(X)) < recovered(model.transform(X, Y))
    assert sorted(map(sorted, model.top_features(3).T.to_numpy() // 10)) == [
        [0] * 3,
        [1] * 3,
        [2] * 3,
    ]


def test_outputs_are_shares_and_the_score_is_the_deviance_explained(model):
    shares = model.features_.transform(X) @ model.coef_.T @ model.basis_.T
    shares /= shares.sum(axis=1, keepdims=True)
    assert_close(model.predict(X), shares)
    totals = Y.sum(axis=1, keepdims=True)
    expected = 1 - deviance(Y, totals * shares) / deviance(Y, totals * Y.sum(axis=0) / Y.sum())
    assert model.score(X, Y) == pytest.approx(expected, rel=1e-4)


def test_it_reaches_the_minimum_that_a_general_optimiser_does():
    Z, y = np.column_stack([X[:200], 1 - X[:200]]), Y[:200, :30:5]
    found = KernelNMF(IdentityFeatures(), loss="poisson", rank=2, tol=1e-8, dispersion=None).fit(
        Z, y
    )

    def objective(logs):
        C, W = np.exp(logs[:8]).reshape(2, 4), np.exp(logs[8:]).reshape(6, 2)
        outputs = Z @ C.T @ W.T
        return deviance(y, outputs * (y.sum(axis=1) / outputs.sum(axis=1))[:, None]) / 2

    starts = np.random.default_rng(0).normal(-1.5, 0.5, (5, 20))
    best = min(scipy.optimize.minimize(objective, start).fun for start in starts)
    assert 0.999 * best < found.objective_ <= best


def test_every_form_of_y_gives_the_same_model(model, tmp_path):
    rff.write_array(Y, tmp_path / "y")
    for form in (scipy.sparse.csc_matrix(Y), sparse_chunks(Y, 400), tmp_path / "y"):
        assert_close(poisson().fit(X, form).basis_, model.basis_)
    assert_close(model.transform(X, sparse_chunks(Y, 400)).compute(), model.transform(X, Y), 1e-6)


def test_weights_count_as_repeats_of_the_counts():
    weights = 1 + np.arange(len(Y)) % 3
    plain = NMF(3, loss="poisson", dispersion=None)
    weighted = plain.fit(Y, sample_weight=weights).basis_
    assert_close(weighted, plain.fit(Y * weights[:, None]).basis_, 1e-5)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_plain_nmf_is_no_worse_than_scikit_learn(loss):
    own = {"solver": "mu", "beta_loss": 1} if loss == "poisson" else {}
    peer = sklearn.decomposition.NMF(3, max_iter=5000, random_state=0, **own)
    expected, ours = peer.fit_transform(Y) @ peer.components_, NMF(loss=loss).fit(Y)
    measure = deviance if loss == "poisson" else lambda y, m: np.square(y - m).sum()
    assert ours.rank_ == 3
    assert measure(Y, ours.transform(Y) @ ours.basis_.T) < 1.0001 * measure(Y, expected)
    assert_close(NMF(loss=loss).fit(scipy.sparse.csr_array(Y)).basis_, ours.basis_, 1e-6)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_plain_nmf_fills_gaps(loss):
    whole, gappy = (NMF(3, loss=loss).fit(y).predict(y) for y in (Y, GAPPY))
    assert np.abs(gappy - Y)[HIDDEN].mean() < 1.1 * np.abs(whole - Y)[HIDDEN].mean()


@pytest.mark.parametrize("kind", [SignedNMF, KernelNMF])
@pytest.mark.parametrize("form", [np.asarray, lambda y: sparse_chunks(y, 700)])
def test_gaps_drop_out_of_the_squared_loss(kind, form):
    Z, y = np.column_stack([X, 1 - X[:, 0]]), GAPPY[:, :4]
    found = kind(IdentityFeatures(), alpha=0).fit(Z, form(y)).predict(Z)
    solve = scipy.optimize.nnls if kind is KernelNMF else np.linalg.lstsq
    coef = [solve(Z[~np.isnan(own)], own[~np.isnan(own)])[0] for own in y.T]
    assert_close(found, Z @ np.transpose(coef), 2e-3)


def test_gaps_drop_out_of_the_poisson_loss(model):
    assert relative_error(poisson().fit(X, GAPPY).predict(X), model.predict(X)) < 0.05


@pytest.mark.parametrize("flaw", ["gaps", "proportions", "per ten thousand", "overdispersed"])
def test_the_rank_of_counts_that_are_not_whole_poisson_rows(flaw):
    rng, shares = np.random.default_rng(0), Y / Y.sum(axis=1, keepdims=True)
    flawed = {
        "gaps": np.where(rng.random(Y.shape) < 0.5, np.nan, Y),
        "proportions": shares,
        "per ten thousand": 1e4 * shares,
        "overdispersed": rng.poisson(3000 * SHARES @ BASIS.T * rng.gamma(2, 0.5, Y.shape)),
    }[flaw]
    assert NMF(loss="poisson").fit(flawed).rank_ == poisson().fit(X, flawed).rank_ == 3


@pytest.mark.parametrize(("n_columns", "rank"), [(8, 3), (12, 4), (20, 5)])
def test_the_rank_of_a_narrow_table(n_columns, rank):
    rng = np.random.default_rng(0)
    product = rng.exponential(size=(500, rank)) @ rng.exponential(size=(rank, n_columns))
    assert NMF().fit(np.maximum(rng.normal(product, 0.05), 0)).rank_ == rank


def test_gaps_are_no_signal_to_the_score_of_counts(model):
    assert model.score(X, GAPPY) == pytest.approx(model.score(X, Y), abs=0.01)
    noise = np.random.default_rng(0).poisson(5, Y.shape)
    assert abs(poisson(rank=1).fit(X, noise).score(X, np.where(HIDDEN, np.nan, noise))) < 1e-3


def test_gaps_drop_out_of_the_scores_of_the_squared_loss():
    model = SignedNMF(rff.RandomFourierFeatures(32, gamma=5.0), rank=3).fit(X, Y)
    gappy = np.vstack([GAPPY[:700], Y[700:]])
    lazy, predicted, present = da.from_array(gappy, (500, -1)), model.predict(X), ~np.isnan(gappy)
    each = [r2_score(*own) for own in zip(Y.T, predicted.T, strict=True)]
    assert model.score(X, Y) == pytest.approx(np.mean(each))
    columns = zip(Y.T, predicted.T, present.T, strict=True)
    each = [r2_score(y, own, sample_weight=weights) for y, own, weights in columns]
    assert model.score(X, lazy) == pytest.approx(np.mean(each))
    found, errors = model.diagnostics(X, lazy), (Y - predicted)[present]
    assert (found.rmse, found.mae) == pytest.approx(
        (np.sqrt(np.mean(errors**2)), abs(errors).mean())
    )
    assert found.r2_correlation == pytest.approx(
        np.corrcoef(Y[present], predicted[present])[0, 1] ** 2
    )


def test_rows_of_an_anndata_in_another_order_are_refused():
    adata = anndata.AnnData(Y[:200], obsm={"spatial": X[:200]})
    with pytest.raises(ValueError, match="obs_names of y in another order"):
        poisson().fit(pd.DataFrame(X[:200], adata.obs_names)[::-1], adata)
    model = SignedNMF(rff.RandomFourierFeatures(16), rank=2)
    assert_close(model.fit_transform("spatial", adata), model.transform(X[:200]), 1e-12)
    assert len(rff.plot.parts(model, "spatial", adata)) == 2
    plt.close("all")


def test_a_wide_sparse_y_gets_a_chosen_rank_and_stays_sparse(monkeypatch):
    expected = KernelNMF(NystromFeatures(60, gamma=20, whiten=False)).fit(X, Y)
    for name in ("toarray", "todense"):
        monkeypatch.setattr(scipy.sparse.csr_array, name, None)
    found = KernelNMF(expected.features_).fit(X, scipy.sparse.csr_array(Y))
    assert found.rank_ == expected.rank_ == 3
    assert_close(found.predict(X), expected.predict(X), 1e-3)
    assert recovered(found.transform(X, scipy.sparse.csr_array(Y)) + 1e-9) > 0.93
    assert (
        KernelNMF(NystromFeatures(60, gamma=20, whiten=False), loss="poisson")
        .fit(X, sparse_chunks(Y, 500))
        .rank_
        == 3
    )


@pytest.mark.parametrize(("kind", "l1"), [(KernelNMF, 0), (SignedNMF, 20)])
def test_a_large_sparse_solve_meets_the_optimality_conditions(kind, l1):
    features = NystromFeatures(400, gamma=400, whiten=False)
    found = kind(features, rank=3, alpha=0.1, l1=l1).fit(X, Y[:, :30])
    Z, C, W = found.features_.transform(X), found.coef_, found.basis_
    pull = W.T @ (Y[:, :30] - Z @ C.T @ W.T).T @ Z - 0.1 * C
    assert np.count_nonzero(C) > 400
    assert np.abs(pull - l1 / 2 * np.sign(C))[C != 0].max() < 1e-5
    assert (np.abs(pull) if l1 else pull)[C == 0].max() < l1 / 2 + 1e-5


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_passes_take_plain_nmf_to_the_fit_of_all_rows(loss, request):
    # Dispersions come from the sample, and would make the two objectives different functions.
    whole = NMF(3, loss=loss, dispersion=None).fit(Y)
    request.getfixturevalue("small_sample")
    found = NMF(3, loss=loss, dispersion=None).fit(sparse_chunks(Y, 500))
    assert found.objective_ == pytest.approx(whole.objective_, rel=3e-3)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_passes_of_plain_nmf_resume(loss, small_sample, tmp_path):
    model = NMF(3, loss=loss, tol=0.01)
    expected = model.fit(GAPPY, checkpoint=tmp_path).basis_
    with resuming():
        np.testing.assert_array_equal(model.fit(GAPPY, checkpoint=tmp_path).basis_, expected)


def test_the_plan_counts_the_tasks_that_a_pass_runs(small_sample):
    # The 1,500 rows make two spans, and so two tasks and one merge.
    for plan, n_passes in [(NMF().plan(Y), 1 + 8), (poisson().plan(X, Y), 1 + 30)]:
        assert (plan.n_tasks, plan.block_size, plan.n_passes) == (3, 256, n_passes)


@pytest.mark.slow
def test_passes_resume_and_workers_give_the_same_bits(small_sample, cluster, tmp_path):
    source, found = CountingSource(Y), poisson()
    expected = found.fit(X, source.lazy(500), checkpoint=tmp_path).coef_
    assert recovered(found.transform(X)) > 0.95
    # A checkpoint takes one read more than the plan, to digest the rows.
    assert 2 < source.passes - 1 <= found.plan(X, source.lazy(500)).n_passes
    with resuming():
        np.testing.assert_array_equal(
            found.fit(X, source.lazy(500), checkpoint=tmp_path).coef_, expected
        )
    with Client(cluster):
        np.testing.assert_array_equal(found.fit(X, da.from_array(Y, (500, -1))).coef_, expected)


def test_restarts_tell_planted_parts_from_a_spare_one():
    stability = np.sort(NMF(5, loss="poisson", n_init=4).fit(Y).stability_)
    assert stability[0] < 0.9
    assert NMF(3, loss="poisson", n_init=3).fit(Y).stability_.min() > 0.98
    assert SignedNMF(IdentityFeatures(), rank=2, n_init=3).fit(X, Y[:, :30]).stability_.shape == (
        2,
    )


def test_anndata_in_and_out(model, tmp_path):
    names = [f"gene {number}" for number in range(120)]
    slide = anndata.AnnData(
        scipy.sparse.csr_matrix(Y), var=pd.DataFrame(index=names), obsm={"at": X}
    )
    (found := poisson().fit("at", slide)).annotate(slide, "at")
    assert_close(slide.obsm["X_nmf"], model.transform(X, Y))
    assert_close(slide.varm["nmf"], model.basis_)
    assert found.top_features(1)[0][0] == names[model.top_features(1)[0][0]]
    slide.write_h5ad(tmp_path / "slide.h5ad")
    assert_close(poisson().fit("at", tmp_path / "slide.h5ad").basis_, model.basis_)
    (plain := NMF(3).fit(slide)).annotate(slide, key="plain")
    assert slide.obsm["X_plain"].shape == (1500, 3)
    for own in (found, plain):
        titles = [ax.get_title() for ax in rff.plot.parts(own, "at", slide, max_points=300)]
        assert [title[:7] for title in titles] == ["0: gene", "1: gene", "2: gene"]
    plt.close("all")
    with pytest.raises(ValueError, match="key of obsm"):
        poisson().fit("spatial", slide)


def test_a_saved_model_does_the_same(model, tmp_path):
    rff.save(model, tmp_path)
    np.testing.assert_array_equal(rff.load(tmp_path).transform(X, Y), model.transform(X, Y))
    np.testing.assert_array_equal(rff.load(tmp_path).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: poisson().fit(X, np.where(np.arange(1500)[:, None] == 7, -1, Y)),
            "negative value -1 at column 0 in row 7",
        ),
        (lambda: poisson().fit(X, 0 * Y), "nothing to factorise"),
        (lambda: poisson(l1=1).fit(X, Y), "l1 has no meaning"),
        (lambda: poisson().partial_fit(X, Y), "no partial_fit"),
        (lambda: KernelNMF(IdentityFeatures(), loss="poisson").fit(X - 0.5, Y), "non-negative"),
        (lambda: NMF(200).fit(Y), "above the number of outputs"),
        (lambda: NMF(loss="kl").fit(Y), "loss must be"),
        (lambda: NMF(2).fit(np.where(HIDDEN, np.inf, Y)), "infinity"),
        (lambda: rff.GramSearchCV(SignedNMF(), {"alpha": [1]}).fit(X, GAPPY), "NaN"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("rank", "n_columns"), [(1, 8), (2, 12), (4, 40), (7, 300)])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_the_rank_of_a_product_plus_noise(rank, n_columns, noise):
    rng = np.random.default_rng(rank)
    product = rng.exponential(size=(500, rank)) @ rng.exponential(size=(rank, n_columns))
    assert NMF(tol=0.01).fit(np.abs(product + noise * rng.normal(size=product.shape))).rank_ == rank
