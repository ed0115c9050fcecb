"""Factorisations of simulated counts on a slide, beside scikit-learn, and from a large store."""

import tempfile
import time

import anndata
import numpy as np
import scipy.optimize
import scipy.sparse
import sklearn.decomposition
from scipy.special import xlogy

from benchmarks.tools import header, row, timed, with_peak_memory
from dask_rff import NMF, KernelNMF, open_array


def slide(n_spots, n_genes, depth, seed):
    """Places, CSR counts, and the shares of a background, two bands, a ring, a slope and a spot."""
    rng, genes = np.random.default_rng(seed), np.random.default_rng(0)
    x, y = places = rng.random((2, n_spots))
    ring, spot = np.hypot(x - 0.3, y - 0.7), np.hypot(x - 0.8, y - 0.6)
    shapes = [
        x < 2,
        y < 0.2,
        abs(y - 0.3 - 0.1 * x) < 0.03,
        abs(ring - 0.17) < 0.04,
        x**3,
        spot < 0.08,
    ]
    shares = np.transpose(shapes) * [1, 4, 4, 4, 2, 6]
    shares /= shares.sum(axis=1, keepdims=True)
    parts = genes.lognormal(0, 1.5, n_genes) * (1 + 7 * (np.arange(n_genes) % 20 == np.c_[:6]))
    means = depth * rng.lognormal(0, 0.6, (n_spots, 1)) * shares @ (parts / parts.sum(1)[:, None])
    return places.T, scipy.sparse.csr_matrix(rng.poisson(means), dtype=np.float32), shares


def recovery(amounts, shares):
    r = np.corrcoef(shares.T, (amounts / (amounts.sum(axis=1, keepdims=True) + 1e-30)).T)[:6, 6:]
    return f"{r[scipy.optimize.linear_sum_assignment(-r)].sum() / 6:.3f}"


def cpu(function, *arguments):
    start = time.process_time()
    return function(*arguments), f"{time.process_time() - start:.1f}"


def compare(depth):
    X, Y, shares = slide(5000, 2000, depth, 0)
    model, seconds = cpu(KernelNMF(loss="poisson", rank=6).fit, X, Y)
    row(depth, "KernelNMF, from place", seconds, recovery(model.transform(X), shares), "")
    row(depth, "The same, with own counts", "", recovery(model.transform(X, Y), shares), "")
    peer, y = sklearn.decomposition.NMF(6, solver="mu", beta_loss=1, random_state=0), Y.toarray()
    (B, taken), (own, seconds) = cpu(peer.fit_transform, Y), cpu(NMF(6, loss="poisson").fit, Y)
    for name, amounts, W, cost in (
        ("NMF", own.transform(Y), own.basis_.T, seconds),
        (
            "scikit-learn",
            B * peer.components_.sum(1),
            peer.components_ / peer.components_.sum(1)[:, None],
            taken,
        ),
    ):
        m = np.maximum(amounts @ W, 1e-300, dtype=float)
        row(depth, name, cost, recovery(amounts, shares), f"{np.sum(xlogy(y, y / m) - y + m):,.0f}")


def write(path, n_spots=500_000, step=10_000):
    places, counts, _ = zip(
        *(slide(step, 5000, 750, seed) for seed in range(n_spots // step)), strict=True
    )
    anndata.AnnData(scipy.sparse.vstack(counts), obsm={"at": np.vstack(places)}).write_zarr(path)


def fit(path):
    model = KernelNMF(loss="poisson", progress=False)
    seconds = timed(model.fit, open_array(f"{path}/obsm/at"), f"{path}/X")[1]
    return seconds, model.rank_, model.n_iter_


def large():
    with tempfile.TemporaryDirectory() as folder:
        with_peak_memory(write, path := f"{folder}/slide.zarr")
        (seconds, rank, passes), peak = with_peak_memory(fit, path)
    print(f"\n500,000 × 5,000: rank {rank}, {passes} passes, {seconds:.0f} s, {peak / 1e9:.2f} GB.")


def main():
    header("Counts a spot", "Model", "CPU s", "Correlation", "Half the deviance")
    for depth in (750, 50):
        compare(depth)
    large()
