"""NMF and diffusion on six public tables of counts, beside simple peers.

Put them in the folder that DASK_RFF_COUNTS names, each as `<name>.npz` with the counts `Y`:

| Name | Also holds | Source |
|---|---|---|
| mob | `xy`, and any `batch` | Ståhl et al. 2016, as in R's STdeconvolve |
| merfish_poa | `xy`, and any `batch` | Moffitt et al. 2018, from SEraster, rescaled to counts |
| mite | `xy` | Borcard and Legendre 1994, as in R's vegan |
| cell_lines | `label`, `batch` | Tian et al. 2019, sc_mixology |
| baxter_crc | `label`, `group` | Baxter et al. 2016 |
| gevers_ileum | `label`, `group` | Gevers et al. 2014, as in MLRepo |
"""

import os
import time
from itertools import product
from pathlib import Path

import numpy as np
import scipy.sparse
import sklearn.decomposition
from scipy.spatial.distance import cdist
from scipy.special import rel_entr
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, StratifiedGroupKFold, cross_val_predict
from sklearn.preprocessing import normalize

from benchmarks.tools import header, row
from dask_rff import NMF, DiffusionClassifier, KernelNMF

FOLDER = Path(os.environ.get("DASK_RFF_COUNTS", Path.home() / "dask-rff-counts"))
SLIDES = ("mob", "merfish_poa", "mite")
_MAX_GENES = 2000


def read(name):
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return dict(arrays)


def read_slide(name):
    """Return the places and the most counted genes of the first slide."""
    arrays = read(name)
    slides = arrays.get("batch", np.zeros(len(arrays["Y"])))
    on_first = slides == slides[0]
    Y = arrays["Y"][on_first].astype(float)
    genes = np.sort(np.argsort(-Y.sum(axis=0))[:_MAX_GENES])
    return arrays["xy"][on_first], Y[:, genes]


def deviance_explained(predicted, Y, mean_shares):
    totals = Y.sum(axis=1, keepdims=True)
    # No prediction is allowed an infinite loss for a count where it expects none.
    shares = 0.999 * normalize(predicted, "l1") + 0.001 * mean_shares
    return 1 - rel_entr(Y, totals * shares).sum() / rel_entr(Y, totals * mean_shares).sum()


def gaussian_smoother(X, Y, new_X, mean_shares):
    """Average the counts near each new place. Leaving out rows chooses the width and the prior."""
    distances = cdist(X, X) + np.diag(np.full(len(X), np.inf))
    spacing = np.median(distances.min(axis=1))
    mean_row = mean_shares * Y.sum(axis=1).mean()

    def smooth(distances, width, prior_rows):
        return np.exp(-0.5 * (distances / (width * spacing)) ** 2) @ Y + prior_rows * mean_row

    grid = product((0.7, 1, 1.5, 2.5, 5), (0.3, 1, 4))
    best = max(grid, key=lambda each: deviance_explained(smooth(distances, *each), Y, mean_shares))
    return smooth(cdist(new_X, X), *best)


def new_places():
    header("Deviance explained at new places", "KernelNMF", "Gaussian smoother")
    for name in SLIDES:
        X, Y = read_slide(name)
        splits = list(KFold(5, shuffle=True, random_state=0).split(X))
        scores = []
        for train, test in splits if len(X) < 200 else splits[:2]:
            [mean_shares] = normalize([Y[train].sum(axis=0) + 0.5], "l1")
            ours = KernelNMF(loss="poisson").fit(X[train], Y[train]).predict(X[test])
            peer = gaussian_smoother(X[train], Y[train], X[test], mean_shares)
            scores.append([deviance_explained(each, Y[test], mean_shares) for each in (ours, peer)])
        row(name, *(f"{score:.1%}" for score in np.mean(scores, axis=0)))


def kl_peer(rank):
    return sklearn.decomposition.NMF(rank, solver="mu", beta_loss=1, max_iter=2000, random_state=0)


def cell_lines():
    header("The worst cell line's correlation", "NMF", "scikit-learn")
    arrays = read("cell_lines")
    protocols = arrays["batch"]
    subsets = {name: protocols == name for name in np.unique(protocols)}
    for name, rows in (subsets | {"both": slice(None)}).items():
        Y = arrays["Y"][rows].astype(float)
        truth = np.unique(arrays["label"])[:, None] == arrays["label"][rows]
        ours = NMF(3, loss="poisson").fit_transform(Y, batch=protocols[rows])
        peer = kl_peer(3)
        peer_amounts = peer.fit_transform(Y) * peer.components_.sum(axis=1)
        matrices = [np.corrcoef(truth, normalize(B, "l1").T)[:3, 3:] for B in (ours, peer_amounts)]
        row(name, *(f"{matrix.max(axis=1).min():.2f}" for matrix in matrices))


def speed():
    header("Rank 8", "Our CPU s", "With dispersion=None", "scikit-learn", "Our deviance over its")
    for name in SLIDES[:2]:
        _, Y = read_slide(name)
        plain = NMF(8, loss="poisson", dispersion=None)
        dense_peer = kl_peer(8)
        fits = [(NMF(8, loss="poisson"), Y), (plain, Y), (dense_peer, Y)]
        seconds = []
        for model, counts in [*fits, (kl_peer(8), scipy.sparse.csr_array(Y))]:
            start = time.process_time()
            model.fit(counts)
            seconds.append(time.process_time() - start)
        # scikit-learn gets whichever form of Y it is quicker on, and reports √deviance.
        cells = (f"{each:.2f}" for each in (*seconds[:2], min(seconds[2:])))
        row(name, *cells, f"{2 * plain.objective_ / dense_peer.reconstruction_err_**2:.3f}")


def diseases():
    header("AUC", "DiffusionClassifier", "Logistic regression on the CLR", "Random forest")
    for name in ("baxter_crc", "gevers_ileum"):
        arrays = read(name)
        Y = arrays["Y"].astype(float)
        is_common = (Y > 0).mean(axis=0) >= 0.05
        logs = np.log(Y + 0.5)
        clr = logs - logs.mean(axis=1, keepdims=True)
        logistic = LogisticRegressionCV(
            Cs=np.logspace(-4, 0, 5),
            l1_ratios=(0,),
            cv=3,
            scoring="neg_log_loss",
            use_legacy_attributes=False,
        )
        contenders = [
            (DiffusionClassifier(), Y),
            (logistic, clr[:, is_common]),
            (RandomForestClassifier(200, random_state=0), normalize(Y, "l1")[:, is_common]),
        ]
        row(name, *(f"{repeated_auc(model, X, arrays):.3f}" for model, X in contenders))


def repeated_auc(model, X, arrays):
    labels = arrays["label"]
    aucs = []
    for seed in range(3):
        folds = StratifiedGroupKFold(5, shuffle=True, random_state=seed)
        splits = folds.split(X, labels, arrays["group"])
        probabilities = cross_val_predict(model, X, labels, cv=splits, method="predict_proba")
        aucs.append(roc_auc_score(labels, probabilities[:, 1]))
    return np.mean(aucs)


def main():
    if not FOLDER.exists():
        print(f"Skipped: the counts are not in {FOLDER}. {__doc__}")
        return
    for part in (new_places, cell_lines, speed, diseases):
        part()
        print()
