"""What real counts need: weights, batches, a stable rank, held-out rows and genes by name."""

import anndata
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client
from sklearn.neighbors import KNeighborsRegressor

import dask_rff as rff
from dask_rff import NMF, IdentityFeatures, KernelNMF, NystromFeatures
from dask_rff.factors.from_rows.rank import _left_out_errors
from tests.factors.test_counts import deviance, poisson, recovered
from tests.support import assert_close

GENES = [f"gene {number}" for number in range(80)]
_rng = np.random.default_rng(0)
PARTS = _rng.lognormal(0, 1, 80) * np.where(_rng.random((3, 80)) < 0.2, 6, 1)


def cells(kinds, effects=1.0, seed=0, depth=500):
    means = PARTS[kinds] * effects
    return np.random.default_rng(seed).poisson(depth * means / means.sum(axis=1, keepdims=True))


def two_batches(mixes=((0.8, 0.1, 0.1), (0.1, 0.1, 0.8))):
    rng = np.random.default_rng(1)
    batch = np.arange(600) % 2
    kinds = np.array([rng.choice(3, p=mixes[number]) for number in batch])
    effects = rng.lognormal(0, 0.5, (2, 80))
    return cells(kinds, effects[batch]), np.array(["a", "b"])[batch], np.eye(3)[kinds], effects


KINDS = np.arange(300) % 3
COUNTS = pd.DataFrame(cells(KINDS), columns=GENES)


def test_plain_nmf_gives_shares_clusters_and_plots_by_batch():
    Y, batch, kinds, _ = two_batches()
    model = NMF(3, loss="poisson").fit(Y, batch=batch)
    amounts = model.transform(Y, batch=batch)
    assert_close(model.memberships(Y, batch=batch), amounts / amounts.sum(axis=1, keepdims=True))
    agreement = pd.crosstab(model.clusters(Y, batch=batch), kinds.argmax(axis=1))
    assert agreement.max().sum() == len(Y)

    places = np.random.default_rng(0).random((len(Y), 2))
    markers = rff.plot.parts(model, places, Y, batch=batch)[1].collections[0]
    np.testing.assert_allclose(np.sort(markers.get_array()), np.sort(amounts[:, 1]))
    labels = {label.get_text() for label in rff.plot.basis(model).get_yticklabels()}
    assert labels == set(model.top_features(10).to_numpy().ravel().astype(str))
    plt.close("all")


def test_left_out_errors_equal_a_regression_for_each_entry():
    rng = np.random.default_rng(0)
    rows, V = rng.random((7, 6)), np.linalg.qr(rng.normal(size=(6, 3))).Q
    expected = np.zeros(4)
    for rank in range(4):
        for column in range(6):
            others = np.arange(6) != column
            scores = np.linalg.lstsq(V[others, :rank], rows[:, others].T)[0]
            expected[rank] += np.square(rows[:, column] - V[column, :rank] @ scores).sum()
    assert_close(_left_out_errors(scipy.sparse.csr_array(rows), V), expected)


def test_deep_overdispersed_counts_keep_their_rank_for_any_seed():
    rng = np.random.default_rng(0)
    parts = rng.lognormal(0, 3, 150) * rng.lognormal(0, 1.5, (6, 150))
    means = 1e6 * rng.dirichlet([0.1] * 6, 200) @ (parts / parts.sum(axis=1, keepdims=True))
    Y = rng.poisson(means * rng.gamma(5, 1 / 5, means.shape))
    models = [NMF(loss="poisson", random_state=seed).fit(rng.permutation(Y)) for seed in range(3)]
    assert [model.rank_ for model in models] == [6, 6, 6]
    assert models[0].rank_curve_.idxmin() == 6
    assert rff.plot.rank_curve(models[0]).get_xlabel() == "rank"
    plt.close("all")


def test_dispersions_are_the_planted_ones_and_loud_genes_take_no_part():
    rng = np.random.default_rng(0)
    kinds = np.arange(900) % 3
    loud = 100 * rng.poisson(2, (900, 4))
    model = NMF(3, loss="poisson").fit(Y := np.hstack([cells(kinds), loud]))
    assert np.median(model.dispersion_[:80]) < 1.1
    np.testing.assert_allclose(model.dispersion_[80:], 100, rtol=0.2)
    assert recovered(model.transform(Y), np.eye(3)[kinds]) > 0.98
    assert_close(model.basis_.sum(axis=0), np.ones(3))
    assert_close(model.predict(Y).sum(axis=0), Y.sum(axis=0), 0.02)


def test_one_huge_count_changes_little():
    Y = COUNTS.to_numpy(float, copy=True)
    Y[0, 3] = 1e9
    clean, spoilt = (NMF(loss="poisson").fit(y).predict(y)[1:] for y in (COUNTS.to_numpy(), Y))
    assert deviance(Y[1:], spoilt) < 1.2 * deviance(Y[1:], clean)


@pytest.mark.parametrize(
    "mixes", [((0.8, 0.1, 0.1), (0.1, 0.1, 0.8)), ((0.4, 0.3, 0.3), (0.5, 0.5, 0))]
)
def test_batches_that_differ_in_their_parts(mixes):
    Y, batch, truth, effects = two_batches(mixes)
    model = NMF(loss="poisson")
    assert recovered(model.fit_transform(Y, batch=batch), truth) > 0.97
    assert (model.rank_, model.batches_.tolist()) == (3, ["a", "b"])
    found, planted = (np.log(each[0] / each[1]) for each in (model.batch_effects_, effects))
    assert np.corrcoef(found, planted)[0, 1] > 0.97
    assert (np.diff(model.objective_history_) <= 0).all()


def test_a_new_batch_gets_effects_of_its_own_and_none_gets_a_warning(tmp_path):
    Y, batch, _, _ = two_batches()
    rff.save(NMF(3, loss="poisson").fit(Y, batch=batch), tmp_path)
    model = rff.load(tmp_path)
    new = cells(KINDS, np.random.default_rng(5).lognormal(0, 0.5, 80))
    with pytest.warns(UserWarning, match="Pass batch"):
        uncorrected = deviance(new, model.predict(new))
    assert deviance(new, model.predict(new, batch=["c"] * 300)) < 0.5 * uncorrected
    assert recovered(model.transform(new, batch=["c"] * 300), np.eye(3)[KINDS]) > 0.95


def test_batches_by_passes_with_gaps_and_on_a_cluster(monkeypatch, cluster):
    Y, batch, truth, _ = two_batches()
    Y = np.where(np.random.default_rng(0).random(Y.shape) < 0.1, np.nan, Y)
    monkeypatch.setattr("dask_rff.factors.from_rows.method._SAMPLE_ROWS", (300, 300))
    lazy = da.from_array(Y, (200, -1))
    model = NMF(3, loss="poisson").fit(lazy, batch=da.from_array(batch, 250))
    assert recovered(model.transform(lazy, batch=batch).compute(), truth) > 0.97
    with Client(cluster):
        on_cluster = NMF(3, loss="poisson").fit(lazy, batch=batch)
    np.testing.assert_array_equal(on_cluster.batch_effects_, model.batch_effects_)


@pytest.mark.parametrize("n_sampled", [400, 5000])
def test_slides_share_their_parts_but_not_their_coordinates(n_sampled, monkeypatch, tmp_path):
    monkeypatch.setattr("dask_rff.factors.from_rows.method._SAMPLE_ROWS", (n_sampled, n_sampled))
    X = np.random.default_rng(0).random((800, 2))
    slide = np.arange(800) % 2
    # The second slide is the mirror image of the first.
    kinds = (3 * np.where(slide, 1 - X[:, 0], X[:, 0])).astype(int)
    Y = cells(kinds)
    rff.save(poisson(rank=3).fit(X, Y, batch=slide), tmp_path)
    model = rff.load(tmp_path)
    assert recovered(model.transform(X, batch=slide), np.eye(3)[kinds]) > 0.93
    assert model.explained_by_x_.min() > 0.7
    totals = Y.sum(axis=1, keepdims=True)
    null = deviance(Y, totals * Y.sum(axis=0) / Y.sum())
    expected = 1 - deviance(Y, totals * model.predict(X, batch=slide)) / null
    assert model.score(X, Y, batch=slide) == pytest.approx(expected, rel=1e-4)
    assert recovered(model.transform(X, Y, batch=slide + 7), np.eye(3)[kinds]) > 0.95
    with pytest.raises(ValueError, match="Pass batch"):
        model.predict(X)
    with pytest.raises(ValueError, match="no batch 7"):
        model.clusters(X, batch=slide + 7)


def test_mixed_cells_are_predicted_as_by_neighbours_and_shuffled_places_explain_nothing():
    rng = np.random.default_rng(0)
    X = rng.random((1500, 2))
    Y = cells(rng.binomial(2, X[:, 0]))
    model = poisson().fit(X[:1000], Y[:1000])
    neighbours = KNeighborsRegressor(50).fit(X[:1000], Y[:1000]).predict(X[1000:])
    totals = Y[1000:].sum(axis=1, keepdims=True)
    peer = deviance(Y[1000:], totals * neighbours / neighbours.sum(axis=1, keepdims=True))
    assert deviance(Y[1000:], totals * model.predict(X[1000:])) < 1.02 * peer
    assert model.explained_by_x_.max() > 0.25
    assert poisson().fit(rng.permutation(X), Y).explained_by_x_.max() < 0.03


def test_coordinates_in_one_unit_share_one_scale_and_others_do_not():
    rng = np.random.default_rng(0)
    X = rng.random((600, 2))
    Y = cells((X[:, 0] > 0.5).astype(int) + (X[:, 1] > 0.5))
    strip = poisson(rank=3).fit(X * [1.5, 1], Y).features_.scale_
    assert strip[0] == strip[1]
    unlike = poisson(rank=3).fit(X * [50, 1], Y).features_.scale_
    assert unlike[0] / unlike[1] == pytest.approx(50, rel=0.1)


def test_a_small_map_of_the_user_fits_nearly_as_well_as_the_default():
    X = np.random.default_rng(0).random((1000, 2))
    Y = cells((X[:, 0] > 0.4) * (1 + (X[:, 1] > 0.5)))[:, np.argsort(-PARTS.std(axis=0))[:4]]
    small = KernelNMF(NystromFeatures(100, whiten=False), rank=3).fit(X, Y)
    assert small.score(X, Y) > KernelNMF(rank=3).fit(X, Y).score(X, Y) - 0.05


def test_an_intercept_lets_a_share_fall():
    treated = np.arange(400) % 2
    shares = np.array([[0.5, 0.3, 0.1, 0.1], [0.1, 0.1, 0.3, 0.5]])
    X = np.column_stack([np.ones(400), treated])
    Y = np.random.default_rng(0).poisson(200 * shares[treated])
    model = KernelNMF(IdentityFeatures(), loss="poisson", rank=2).fit(X, Y)
    np.testing.assert_allclose(model.predict(X[:2]), shares, atol=0.01)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_genes_are_matched_by_name_and_some_may_be_absent(loss):
    model = NMF(3, loss=loss).fit(Y=COUNTS)
    expected = model.transform(Y=COUNTS)
    assert_close(model.transform(COUNTS.iloc[:, ::-1].assign(note="text")), expected, 1e-4)
    with pytest.warns(UserWarning, match="only 40 of the model's 80"):
        from_half = model.transform(COUNTS.iloc[:, ::-2])
    assert_close(from_half.mean(axis=0), expected.mean(axis=0), 0.05)
    assert recovered(from_half, np.eye(3)[KINDS]) > 0.95
    with pytest.raises(ValueError, match="none of the model's columns"):
        model.transform(COUNTS.add_prefix("other "))


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_the_score_and_the_inverse_transform(loss):
    Y = COUNTS.to_numpy()
    model = NMF(3, loss=loss).fit(Y)
    means = model.inverse_transform(model.transform(Y))
    assert_close(means, model.predict(Y))
    if loss == "squared":
        expected = 1 - np.square(Y - means).sum() / np.square(Y - Y.mean(axis=0)).sum()
    else:
        totals = Y.sum(axis=1, keepdims=True)
        fitted = deviance(Y, totals * means / means.sum(axis=1, keepdims=True))
        expected = 1 - fitted / deviance(Y, totals * Y.sum(axis=0) / Y.sum())
    assert model.score(da.from_array(Y, (100, -1))) == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def logged(tmp_path):
    """An AnnData as scanpy leaves it, with a repeated name, and its file."""
    counts = scipy.sparse.csr_matrix(COUNTS.to_numpy(np.float32))
    places = np.column_stack([KINDS, np.zeros(300)]) + np.random.default_rng(0).random((300, 2))
    adata = anndata.AnnData(counts.copy(), layers={"counts": counts}, obsm={"at": places})
    adata.var_names = [*GENES[:79], GENES[0]]
    adata.obs["donor"] = np.arange(300) % 2
    adata.raw = adata
    adata.X = counts.log1p()
    adata.uns["log1p"] = {"base": 2}
    adata.write_h5ad(tmp_path / "cells.h5ad")
    return adata, tmp_path / "cells.h5ad"


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_layers_raw_and_backed_matrices_give_the_same_fit(logged):
    adata, path = logged
    expected = NMF(3, loss="poisson").fit(COUNTS).basis_
    backed = anndata.read_h5ad(path, backed="r")
    forms = [(adata.raw, None), (backed.raw, None), (backed.raw.X, None), (path, "counts")]
    for Y, layer in [*forms, (adata, "counts"), (adata, "raw"), (path, "raw"), (backed, "raw")]:
        assert_close(NMF(3, loss="poisson").fit(Y, layer=layer).basis_, expected)
    backed.file.close()
    with pytest.raises(ValueError, match=r"not among the layers.*'counts', 'raw'"):
        NMF(3).fit(path, layer="spliced")


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_logged_values_are_not_taken_for_counts(logged):
    adata, path = logged
    for Y in (adata, path):
        with pytest.raises(ValueError, match="holds logarithms"):
            poisson().fit("at", Y)
    with pytest.raises(ValueError, match=r"fitted to whole counts.* in row 0"):
        NMF(3, loss="poisson").fit(COUNTS).transform(np.log1p(COUNTS))


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_annotate_matches_names_and_marks_unknown_genes(logged):
    adata, _ = logged
    options = {"batch": "donor", "layer": "counts"}
    model = poisson(rank=3).fit("at", adata[:, :70], **options)
    model.annotate(reverse := adata[:, 78::-1].copy(), "at", **options)
    assert_close(reverse.obsm["X_nmf"], model.transform("at", adata[:, :70], **options), 1e-4)
    assert np.isnan(reverse.varm["nmf"][:9]).all()
    assert_close(reverse.varm["nmf"][9:], model.basis_[::-1])


def test_a_sparse_y_is_planned_as_sparse():
    Y = scipy.sparse.random_array((10_000, 20_000), density=0.002, format="csr", rng=0)
    model = KernelNMF(NystromFeatures(64, whiten=False), rank=4)
    assert model.plan(np.ones((10_000, 2)), Y).worker_memory < 3e8


@pytest.mark.parametrize(
    ("options", "loss", "message"),
    [
        ({"batch": KINDS}, "squared", "loss='poisson'"),
        ({"batch": np.where(KINDS == 2, None, "a")}, "poisson", "missing in row 2"),
        ({"batch": KINDS[1:]}, "poisson", "inconsistent numbers"),
        ({"layer": "counts"}, "poisson", "needs an AnnData"),
    ],
)
def test_bad_options_name_their_cause(options, loss, message):
    with pytest.raises(ValueError, match=message):
        NMF(3, loss=loss).fit(COUNTS, **options)
