"""Finding the columns of free text that tell of y, and a sparse linear model of their words."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.optimize

from dask_rff.encoding.columns import Column, Dropped, Levels
from dask_rff.encoding.table import Encoding
from dask_rff.encoding.words import Words, counts_of, texts_of
from dask_rff.fit.losses import Logistic, Squared
from dask_rff.inputs.raw import TEXT, RawRows, decoded
from dask_rff.utils.arrays import Array, Matrix

_MOST_WEIGHTS = 2**20
# Words are learnt from up to so many rows and characters, and from texts of this many levels.
_MOST_ROWS, _MOST_CHARACTERS, _FEWEST_LEVELS = 100_000, 3 * 10**7, 300
_PENALTIES, _N_FOLDS = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1), 5
# Held-out rows must gain this many times the variance of one. The words of ids and names do not.
_LEAST_GAIN = 10.0


def with_words(
    plain: Encoding, X: Matrix, Y: Array, weights: Array
) -> tuple[Encoding, dict[int, Array]]:
    """Return the encoding with `Words` for each text that tells of Y.

    For each of those columns, return these rows' scores too, from fits without them.
    """
    columns, scores = list(plain.columns), {}
    # The second of two classes says no more than the first.
    Y = Y[:, :1] if Y.shape[1] == 2 and (Y.sum(axis=1) == 1).all() else Y
    for position, values in enumerate(RawRows.of(X).columns):
        if _may_be_prose(columns[position], values) and (
            found := _learnt(texts_of(values), Y, weights)
        ):
            columns[position], scores[position] = found
    return replace(plain, columns=tuple(columns)) if scores else plain, scores


def _may_be_prose(column: Column, values: pa.Array) -> bool:
    is_varied = (
        column.n_seen > _FEWEST_LEVELS
        if isinstance(column, Levels)
        else isinstance(column, Dropped)
    )
    if not is_varied or decoded(values[:1]).type != TEXT:
        return False
    some = [text for text in texts_of(values[:1000]) if text]
    return 2 * sum(len(text.split(maxsplit=1)) > 1 for text in some) > len(some)


def _learnt(texts: Array, Y: Array, weights: Array) -> tuple[Words, Array] | None:
    lengths = np.cumsum([len(text) for text in texts[:_MOST_ROWS]])
    n_rows = int(lengths.searchsorted(_MOST_CHARACTERS, "right"))
    # Copies of a text count once among the rows of a word, and are held out together.
    codes, distinct = pd.factorize(texts[:n_rows])
    counts, folds = counts_of(distinct), codes % _N_FOLDS
    hashes, n_texts = np.unique(counts.indices, return_counts=True)
    kept = np.argsort(-n_texts, kind="stable")[
        : min(np.sum(n_texts > 1), _MOST_WEIGHTS // Y.shape[1])
    ]
    if len(kept := np.sort(kept)) == 0 or len(distinct) < _N_FOLDS:
        return None
    words = Words(hashes[kept], np.log(len(distinct) / n_texts[kept]).astype(np.float32) + 1, Y[:0])
    terms, w = words.weighted(counts)[codes], weights[:n_rows] / weights[:n_rows].mean()
    Y, loss = Y[:n_rows], Logistic() if np.isin(Y, (0, 1)).all() else Squared()
    constant = loss.constant(Y, w)
    usual = loss.hessian(Y[:1], constant[None]).mean()

    def error(rows: Any, scores: Any) -> float:
        return float(w[rows] @ loss.value(Y[rows], constant + scores).sum(axis=1))

    def fitted(rows: Any, penalty: float) -> Array:
        own, shape = terms[rows], (terms.shape[1], Y.shape[1])

        def objective(flat: Array) -> tuple[float, Array]:
            scores, pull = own @ flat.reshape(shape), usual * penalty * flat
            slopes = w[rows, None] * loss.gradient(Y[rows], constant + scores)
            return error(rows, scores) + pull @ flat / 2, (own.T @ slopes).ravel() + pull

        options = {
            "method": "L-BFGS-B",
            "jac": True,
            "options": {"maxiter": 60, "ftol": 1e-5, "maxcor": 5},
        }
        return scipy.optimize.minimize(objective, np.zeros(np.prod(shape)), **options).x.reshape(
            shape
        )

    penalty = min(
        _PENALTIES, key=lambda own: error(folds == 0, terms[folds == 0] @ fitted(folds != 0, own))
    )
    scores = np.empty(Y.shape)
    for fold in range(_N_FOLDS):
        scores[folds == fold] = terms[folds == fold] @ fitted(folds != fold, penalty)
    if n_rows * (error(..., 0) - error(..., scores)) <= _LEAST_GAIN * error(..., 0):
        return None
    spread = scores.std(axis=0) + 1e-30
    return replace(
        words, coef=(fitted(slice(None), penalty) / spread).astype(np.float32)
    ), scores / spread
