"""rank="auto" on planted ranks."""

import numpy as np
import pytest

from dask_rff import (
    IdentityFeatures,
    KernelNMF,
    NystromFeatures,
    RandomFourierFeatures,
    SignedNMF,
    load,
    save,
)


def planted(rank, seed, noise=0.3, n=600, P=12):
    """Bumps in the plane, mixed by a sparse basis. The noise has mean zero and keeps Y positive."""
    rng = np.random.default_rng(seed)
    X, angles = rng.uniform(-2, 2, (n, 2)), 2 * np.pi * np.arange(rank) / rank
    centres = 1.4 * np.column_stack([np.cos(angles), np.sin(angles)])
    B = 1 + 3 * np.exp(-np.square(X[:, None] - centres).sum(axis=2))
    basis = (np.arange(P) % rank == np.arange(rank)[:, None]) + 0.3 * rng.random((rank, P))
    return X, B @ basis + noise * rng.uniform(-1, 1, (n, P))


MODELS = {
    "signed": SignedNMF(RandomFourierFeatures(64, gamma=0.7), rank="auto"),
    "non-negative": KernelNMF(NystromFeatures(48, gamma=1.0, whiten=False), rank="auto", tol=0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("noise", [0.8, np.geomspace(0.02, 1, 12)], ids=["equal", "unequal"])
@pytest.mark.parametrize("rank", [2, 3, 5])
def test_planted_ranks_are_found(name, noise, rank):
    found = [MODELS[name].fit(*planted(rank, seed, noise)).rank_ for seed in range(4)]
    assert found == [rank] * 4


@pytest.mark.parametrize(("noise", "n"), [(0, 300), (0.1, 50)])
def test_no_noise_or_fewer_rows_than_features(noise, n):
    assert MODELS["signed"].fit(*planted(3, 0, noise, n)).rank_ == 3


def test_the_spectrum_of_a_clear_linear_signal_is_that_of_least_squares():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(2000, 6))
    Y = Z @ rng.normal(size=(6, 2)) @ rng.random((2, 5)) + 0.01 * rng.normal(size=(2000, 5))
    model = SignedNMF(IdentityFeatures(), rank="auto").fit(Z, Y * [1, 10, 100, 1, 1])
    A, errors = np.linalg.lstsq(Z, Y)[:2]
    expected = np.linalg.svd(Z @ A / np.sqrt(errors / 1994), compute_uv=False) ** 2
    np.testing.assert_allclose(model.spectrum_, expected, rtol=1e-2)
    assert model.noise_edge_ == pytest.approx((6**0.5 + 5**0.5) ** 2, rel=1e-3)
    assert model.basis_.shape == (5, 2)


def test_uneven_weights_and_an_empty_output_add_no_rank():
    X, Y = planted(2, 1, n=2000)
    weights = np.random.default_rng(0).exponential(size=2000) ** 2
    assert MODELS["signed"].fit(X, Y * (np.arange(12) > 0), weights).rank_ == 2


def test_uneven_weights_give_the_same_spectrum_on_either_route():
    X, Y = planted(2, 1, n=2000)
    weights = np.random.default_rng(0).exponential(size=2000) ** 4
    by_blas, by_sums = (
        SignedNMF(RandomFourierFeatures(32, gamma=2.0), rank="auto", method=m).fit(X, Y, weights)
        for m in ("blas", "nufft")
    )
    assert by_sums.gram_._moments.weight_squares == pytest.approx(weights @ weights)
    assert by_sums.noise_edge_ == pytest.approx(by_blas.noise_edge_, rel=1e-4)
    np.testing.assert_allclose(by_sums.spectrum_, by_blas.spectrum_, rtol=1e-4)


@pytest.mark.parametrize("size", [0, 1])
def test_noise_alone_warns(size):
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="nothing in y above the noise"):
        model = MODELS["signed"].fit(rng.normal(size=(300, 2)), size * rng.normal(size=(300, 6)))
    assert model.rank_ == 1


def test_the_spectrum_is_saved_and_goes_with_the_next_fit(tmp_path):
    save(model := MODELS["signed"].fit(*planted(2, 0)), tmp_path)
    loaded = load(tmp_path)
    np.testing.assert_array_equal(loaded.spectrum_, model.spectrum_)
    assert (loaded.rank, loaded.rank_, loaded.noise_edge_) == ("auto", 2, model.noise_edge_)
    assert not hasattr(loaded.set_params(rank=1).fit_gram(loaded.gram_), "spectrum_")


def test_a_start_contradicts_an_automatic_rank():
    with pytest.raises(ValueError, match="start fixes the rank"):
        SignedNMF(rank="auto", basis_init=np.eye(12)).fit(*planted(2, 0))
