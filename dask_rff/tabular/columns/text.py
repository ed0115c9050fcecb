"""Finding columns of free text that predict y, and a linear model of each one's words.

Words and pairs of words are hashed and weighted by TF-IDF. A ridge-penalised GLM of them gives one
score for each output, which the rest of the model sees as an ordinary column. Training rows get
out-of-fold scores, so that this column is no more accurate for them than for new rows.

`preparation.py` calls it for `AutoKernelRegressor` and `AutoKernelClassifier`.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from dask_rff.encoding.categorical_column import CategoricalColumn
from dask_rff.encoding.columns import ColumnEncoder, DroppedColumn
from dask_rff.encoding.table import Encoding
from dask_rff.encoding.words import TextColumn, count_terms, read_texts
from dask_rff.fit.losses import Logistic, Loss, Squared
from dask_rff.inputs.raw import TEXT, RawRows, decode_dictionary
from dask_rff.linear.glm.design_matrix import DesignMatrixObjective
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.numerics.splitter import Splitter
from dask_rff.utils.arrays import Array, Matrix

# Bounds on the time and on the model's size: words times outputs, rows, and their characters.
_MAX_COEFFICIENTS = 2**20
_MAX_ROWS = 100_000
_MAX_CHARACTERS = 3 * 10**7
# Fewer distinct texts are categories, which trees and grids handle. A heuristic.
_MIN_DISTINCT_TEXTS = 300
# This many rows show whether most texts have several words.
_PROBED_ROWS = 1000
_N_FOLDS = 5
# The ridge penalties that are tried, in units of a row's Hessian under the constant model.
_PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
# The solver's bounds. Its memory is short, since each step is as large as the vocabulary.
_RELATIVE_TOLERANCE = 3e-3
_MAX_GRADIENTS = 60
_LBFGS_MEMORY = 5


def with_text_models(
    encoding: Encoding, X: Matrix, Y: Array, weights: Array
) -> tuple[Encoding, dict[int, Array]]:
    """Return the encoding with a `TextColumn` for each raw column whose words predict Y (n×P).

    Also return, by the position of each such column, the out-of-fold scores of the first rows.
    """
    if Y.shape[1] == 2 and (Y.sum(axis=1) == 1).all():
        # The second of two classes says no more than the first.
        Y = Y[:, :1]
    columns = list(encoding.columns)
    out_of_fold_scores = {}
    for position, values in enumerate(RawRows.of(X).columns):
        if not _may_be_free_text(columns[position], values):
            continue
        learnt = _learn_words(read_texts(values), Y, weights)
        if learnt is not None:
            columns[position], out_of_fold_scores[position] = learnt
    return replace(encoding, columns=tuple(columns)), out_of_fold_scores


def _may_be_free_text(column: ColumnEncoder, values: pa.Array) -> bool:
    """Whether the column has many distinct texts, most of which have more than one word."""
    has_many_categories = (
        isinstance(column, CategoricalColumn) and column.n_seen > _MIN_DISTINCT_TEXTS
    )
    if not (has_many_categories or isinstance(column, DroppedColumn)):
        return False
    if decode_dictionary(values[:1]).type != TEXT:
        return False
    texts = [text for text in read_texts(values[:_PROBED_ROWS]) if text]
    n_phrases = sum(len(text.split(maxsplit=1)) > 1 for text in texts)
    return n_phrases > len(texts) / 2


def _learn_words(texts: Array, Y: Array, weights: Array) -> tuple[TextColumn, Array] | None:
    """Return the model and its out-of-fold scores, or None if it is no better than a constant."""
    cumulative_lengths = np.cumsum([len(text) for text in texts[:_MAX_ROWS]])
    n_rows = int(cumulative_lengths.searchsorted(_MAX_CHARACTERS, "right"))
    # Equal texts count once in a word's document frequency, and are held out together.
    text_of_row, distinct_texts = pd.factorize(texts[:n_rows])
    word_counts = count_terms(distinct_texts)
    vocabulary = _vocabulary(word_counts, Y.shape[1])
    if vocabulary is None or len(distinct_texts) < _N_FOLDS:
        return None
    tf_idf = vocabulary.tfidf(word_counts)[text_of_row]
    model = _WordGLM.of(tf_idf, Y[:n_rows], weights[:n_rows])
    folds = Splitter(_N_FOLDS).by_group(text_of_row)

    def fold_scores(fold: int, penalty: float) -> Array:
        return tf_idf[folds == fold] @ model.fit(folds != fold, penalty)

    def first_fold_loss(penalty: float) -> float:
        rows = folds == 0
        return float(model.weights[rows] @ model.row_losses(rows, fold_scores(0, penalty)))

    penalty = min(_PENALTIES, key=first_fold_loss)
    scores = np.empty(model.Y.shape)
    for fold in range(_N_FOLDS):
        scores[folds == fold] = fold_scores(fold, penalty)
    every_row = slice(None)
    constant_losses = model.row_losses(every_row, np.zeros_like(scores))
    if not is_improvement(constant_losses, model.row_losses(every_row, scores), model.weights):
        return None
    # Like every encoded column, the scores get a standard deviation of 1.
    deviations = scores.std(axis=0) + 1e-30
    coef = model.fit(every_row, penalty) / deviations
    return replace(vocabulary, coef=coef.astype(np.float32)), scores / deviations


def _vocabulary(word_counts: scipy.sparse.csr_array, n_outputs: int) -> TextColumn | None:
    """Return the most frequent words that several texts share, with no coefficients yet."""
    hashes, document_frequencies = np.unique(word_counts.indices, return_counts=True)
    n_words = min(np.sum(document_frequencies > 1), _MAX_COEFFICIENTS // n_outputs)
    if n_words == 0:
        return None
    chosen = np.sort(np.argsort(-document_frequencies, kind="stable")[:n_words])
    idf = np.log(word_counts.shape[0] / document_frequencies[chosen]).astype(np.float32) + 1
    return TextColumn(hashes[chosen], idf, np.empty((0, n_outputs)))


@dataclass(frozen=True, eq=False)
class _WordGLM:
    """The regression of Y on TF-IDF features, with the best constant as a fixed intercept."""

    tf_idf: scipy.sparse.csr_array
    Y: Array
    weights: Array
    loss: Loss
    constant: Array

    @classmethod
    def of(cls, tf_idf: scipy.sparse.csr_array, Y: Array, weights: Array) -> "_WordGLM":
        weights = weights / weights.mean()
        loss = Logistic() if np.isin(Y, (0, 1)).all() else Squared()
        return cls(tf_idf, Y, weights, loss, loss.best_constant(Y, weights))

    def row_losses(self, rows: Array | slice, word_scores: Array) -> Array:
        return self.loss.value(self.Y[rows], self.constant + word_scores).sum(axis=1)

    def fit(self, rows: Array | slice, penalty: float) -> Array:
        """Return the coefficients (words × P) for these rows."""
        Z = self.tf_idf[rows]
        weights = self.weights[rows]
        row_hessian = self.loss.hessian(self.Y[:1], self.constant[None]).mean()
        hessian_diagonal = row_hessian * (weights @ Z.power(2) + penalty)
        objective = DesignMatrixObjective(
            Z,
            self.Y[rows],
            weights,
            self.loss,
            penalty_gradient=partial(np.multiply, row_hessian * penalty),
            preconditioner=lambda gradient: gradient / hessian_diagonal,
            offsets=self.constant,
        )
        score_scale = self.Y.std() if self.loss.is_quadratic else 1.0
        start = np.zeros((self.Y.shape[1], Z.shape[1]))
        tolerance = _RELATIVE_TOLERANCE * score_scale
        return objective.minimise(start, tolerance, _MAX_GRADIENTS, _LBFGS_MEMORY).coef.T
