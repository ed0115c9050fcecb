"""A column of free text, encoded as what a sparse linear model of its hashed words makes of y."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import ridge_regression

from dask_rff.encoding.columns import Column, Dropped, Levels
from dask_rff.encoding.table import Encoding
from dask_rff.inputs.raw import TEXT, RawRows, as_text, decoded
from dask_rff.utils.arrays import Array, Matrix
from dask_rff.utils.saved import saved_as

_N_HASHES, _MOST_WEIGHTS = 2**22, 2**20
# Words are learnt from up to so many rows and characters, and from texts of this many levels.
_MOST_ROWS, _MOST_CHARACTERS, _FEWEST_LEVELS = 100_000, 3 * 10**7, 300
_PENALTIES, _N_FOLDS = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1), 5
# Held-out rows must gain this many times the variance of one. The words of ids and names do not.
_LEAST_GAIN = 10.0


@saved_as("word_column", "hashes rarities coef")
@dataclass(frozen=True, eq=False)
class Words(Column):
    """Words and pairs of words that are in several rows, each with its weight for each output."""

    hashes: Array
    # The inverse document frequencies.
    rarities: Array
    # Terms × outputs, for scores that are standardised.
    coef: Array
    kind = "text"

    @property
    def suffixes(self) -> list[str]:
        return [f":words{number or ''}" for number in range(self.coef.shape[1])]

    def fill(self, column: pa.Array, label: str, out: Array) -> None:
        out[...] = self.weighted(_counts(_texts(column))) @ self.coef

    def weighted(self, counts: Matrix) -> Matrix:
        """Return the TF-IDF rows, of unit length."""
        places = self._padded.searchsorted(counts.indices)
        is_known = self._padded[places] == counts.indices
        values = (1 + np.log(counts.data)) * self.rarities.take(places, mode="clip") * is_known
        shape = counts.shape[0], len(self.hashes)
        terms = scipy.sparse.csr_array((values, places * is_known, counts.indptr), shape, copy=True)
        terms.eliminate_zeros()
        lengths = np.sqrt(terms.power(2).sum(axis=1)) + 1e-30
        return scipy.sparse.diags_array(1 / lengths) @ terms

    @cached_property
    def _padded(self) -> Array:
        return np.append(self.hashes, _N_HASHES)

    def describe(self) -> str:
        return f"{len(self.hashes):,} words and pairs of words"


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
            found := _learnt(_texts(values), Y, weights)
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
    some = [text for text in _texts(values[:1000]) if text]
    return 2 * sum(len(text.split(maxsplit=1)) > 1 for text in some) > len(some)


def _learnt(texts: Array, Y: Array, weights: Array) -> tuple[Words, Array] | None:
    lengths = np.cumsum([len(text) for text in texts[:_MOST_ROWS]])
    n_rows = int(lengths.searchsorted(_MOST_CHARACTERS, "right"))
    # Copies of a text count once among the rows of a word, and are held out together.
    codes, distinct = pd.factorize(texts[:n_rows])
    counts, folds = _counts(distinct), codes % _N_FOLDS
    hashes, n_texts = np.unique(counts.indices, return_counts=True)
    kept = np.argsort(-n_texts, kind="stable")[
        : min(np.sum(n_texts > 1), _MOST_WEIGHTS // Y.shape[1])
    ]
    if len(kept := np.sort(kept)) == 0 or len(distinct) < _N_FOLDS:
        return None
    words = Words(hashes[kept], np.log(len(distinct) / n_texts[kept]).astype(np.float32) + 1, Y[:0])
    terms, w = words.weighted(counts)[codes], weights[:n_rows] / weights[:n_rows].mean()
    Y = Y[:n_rows] - np.average(Y[:n_rows], axis=0, weights=w)

    def fitted(rows: Any, penalty: float) -> Array:
        options = {"sample_weight": w[rows], "solver": "sparse_cg", "tol": 1e-3}
        return ridge_regression(terms[rows], Y[rows], penalty, **options).reshape(Y.shape[1], -1).T

    def error(rows: Any, scores: Any) -> float:
        return float(w[rows] @ np.square(Y[rows] - scores).sum(axis=1))

    penalty = min(
        _PENALTIES, key=lambda own: error(folds == 0, terms[folds == 0] @ fitted(folds != 0, own))
    )
    scores = np.empty_like(Y)
    for fold in range(_N_FOLDS):
        scores[folds == fold] = terms[folds == fold] @ fitted(folds != fold, penalty)
    if n_rows * (error(..., 0) - error(..., scores)) <= _LEAST_GAIN * error(..., 0):
        return None
    spread = scores.std(axis=0) + 1e-30
    return replace(
        words, coef=(fitted(slice(None), penalty) / spread).astype(np.float32)
    ), scores / spread


def _texts(column: pa.Array) -> Array:
    return as_text(decoded(column)).fill_null("").to_numpy(zero_copy_only=False)


def _counts(texts: Array) -> Matrix:
    options = {"n_features": _N_HASHES, "alternate_sign": False, "norm": None}
    tokeniser = HashingVectorizer(ngram_range=(1, 2), token_pattern=r"(?u)\b\w+\b", **options)
    return tokeniser.transform(texts) if len(texts) else scipy.sparse.csr_array((0, _N_HASHES))
