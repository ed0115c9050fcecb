"""Finding columns of free text that predict y, and a linear model of each one's words.

Terms (`encoding/words.py`) are hashed and weighted by TF-IDF. A ridge-penalised GLM of them gives
one score for each output, which the rest of the model sees as an ordinary column. Training rows get
out-of-fold scores, so that this column is no more accurate for them than for new rows.

`preparation.py` calls it for `AutoKernelRegressor` and `AutoKernelClassifier`.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from dask_rff.encoding.categorical_column import CategoricalColumn
from dask_rff.encoding.columns import ColumnEncoder, DroppedColumn
from dask_rff.encoding.table import Encoding
from dask_rff.encoding.words import (
    MAX_TERM_CHARACTERS,
    TermKind,
    TextColumn,
    count_terms,
    read_texts,
)
from dask_rff.fit.losses import Logistic, Loss, Squared
from dask_rff.inputs.raw import TEXT, RawRows, decode_dictionary
from dask_rff.linear.glm.design_matrix import DesignMatrixObjective
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.numerics.splitter import Splitter
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array, Matrix

# Bounds on the time and on the model's size: terms times outputs, rows, and all their terms.
_MAX_COEFFICIENTS = 2**20
_MAX_ROWS = 100_000
_MAX_TERMS = 10**7
# A word and a pair of words start at about every sixth character.
_TERMS_PER_CHARACTER = 1 / 3
# Under a time limit all text models get this share of it. The rest is a rough model of their time.
_TIME_SHARE = 0.25
_SECONDS_PER_TERM = 1e-6
_SECONDS_PER_PRODUCT = 4e-7
# Without spaces, a text is taken for a name or a code unless it is this long, and this many of
# its characters are letters. Heuristics.
_MIN_UNSPACED_BYTES = 8
_MIN_LETTER_SHARE = 2 / 3
# Fewer distinct texts are categories, which trees and grids handle. A heuristic.
_MIN_DISTINCT_TEXTS = 300
# This many rows show which kind of text a column has.
_PROBED_ROWS = 1000
_N_FOLDS = 5
# The ridge penalties that are tried, in units of a row's Hessian under the constant model.
_PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
# The solver's bounds. Its memory is short, since each step is as large as the vocabulary.
_RELATIVE_TOLERANCE = 3e-3
_MAX_GRADIENTS = 60
_LBFGS_MEMORY = 5


def with_text_models(
    encoding: Encoding,
    X: Matrix,
    Y: Array,
    weights: Array,
    groups: Array | None,
    budget: TimeBudget,
) -> tuple[Encoding, dict[int, Array]]:
    """Return the encoding with a `TextColumn` for each raw column whose words predict Y (n×P).

    Also return, by the position of each such column, the out-of-fold scores of the first rows.
    Those folds keep any `groups` whole.
    """
    if Y.shape[1] == 2 and (Y.sum(axis=1) == 1).all():
        # The second of two classes says no more than the first.
        Y = Y[:, :1]
    raw_columns = RawRows.of(X).columns
    candidates = {}
    for position, values in enumerate(raw_columns):
        terms = _kind_of_terms(encoding.columns[position], values)
        if terms is not None:
            candidates[position] = terms

    columns = list(encoding.columns)
    out_of_fold_scores = {}
    seconds_per_column = _TIME_SHARE * budget.seconds_left / max(len(candidates), 1)
    for position, terms in candidates.items():
        texts = read_texts(raw_columns[position][:_MAX_ROWS])
        n_rows = _affordable_rows(texts, terms, Y.shape[1], seconds_per_column, budget)
        learnt = _learn_terms(texts[:n_rows], terms, Y, weights, groups)
        if learnt is not None:
            columns[position], out_of_fold_scores[position] = learnt
    return replace(encoding, columns=tuple(columns)), out_of_fold_scores


def _kind_of_terms(column: ColumnEncoder, values: pa.Array) -> TermKind | None:
    """Return the terms that suit a column of many distinct texts, or None if it is no free text."""
    has_many_categories = (
        isinstance(column, CategoricalColumn) and column.n_seen > _MIN_DISTINCT_TEXTS
    )
    if not (has_many_categories or isinstance(column, DroppedColumn)):
        return None
    if decode_dictionary(values[:1]).type != TEXT:
        return None
    texts = read_texts(values[:_PROBED_ROWS])
    n_texts = _total(pc.not_equal(texts, ""))
    n_letters = _total(pc.count_substring_regex(texts, r"[\p{L}\p{M}]"))
    if _total(pc.match_substring_regex(texts, r"\S\s+\S")) > n_texts / 2:
        n_latin_letters = _total(pc.count_substring_regex(texts, r"\p{Latin}"))
        return "words" if n_latin_letters >= n_letters / 2 else "characters"
    is_long = _total(pc.binary_length(texts)) > _MIN_UNSPACED_BYTES * n_texts
    is_mostly_letters = n_letters > _MIN_LETTER_SHARE * _total(pc.utf8_length(texts))
    return "characters" if is_long and is_mostly_letters else None


def _total(counts: pa.Array) -> int:
    return int(pc.sum(counts, min_count=0).as_py())


def _affordable_rows(
    texts: pa.Array, terms: TermKind, n_outputs: int, seconds: float, budget: TimeBudget
) -> int:
    """Return how many of the first texts fit within the bound on terms, and in these seconds."""
    terms_per_character = MAX_TERM_CHARACTERS if terms == "characters" else _TERMS_PER_CHARACTER
    cumulative_terms = terms_per_character * np.cumsum(pc.utf8_length(texts).to_numpy())
    max_terms = min(_MAX_TERMS, cumulative_terms[-1])
    seconds_per_term = _SECONDS_PER_TERM + _SECONDS_PER_PRODUCT * n_outputs
    if max_terms * seconds_per_term > seconds:
        budget.record("the models of text")
        max_terms = seconds / seconds_per_term
    return int(cumulative_terms.searchsorted(max_terms, "right"))


def _learn_terms(
    texts: pa.Array, terms: TermKind, Y: Array, weights: Array, groups: Array | None
) -> tuple[TextColumn, Array] | None:
    """Return the model and its out-of-fold scores, or None if it is no better than a constant."""
    n_rows = len(texts)
    # Equal texts count once in a term's document frequency, and are held out together.
    encoded = texts.dictionary_encode()
    text_of_row = encoded.indices.to_numpy()
    term_counts = count_terms(encoded.dictionary, terms)
    vocabulary = _vocabulary(term_counts, terms, Y.shape[1])
    if vocabulary is None or len(encoded.dictionary) < _N_FOLDS:
        return None
    tf_idf = vocabulary.tfidf(term_counts)[text_of_row]
    model = _WordGLM.of(tf_idf, Y[:n_rows], weights[:n_rows])
    folds = Splitter(_N_FOLDS).by_group(text_of_row)
    if groups is not None and len(np.unique(groups[:n_rows])) >= _N_FOLDS:
        folds = Splitter(_N_FOLDS).by_group(groups[:n_rows])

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


def _vocabulary(
    word_counts: scipy.sparse.csr_array, terms: TermKind, n_outputs: int
) -> TextColumn | None:
    """Return the most frequent words that several texts share, with no coefficients yet."""
    hashes, document_frequencies = np.unique(word_counts.indices, return_counts=True)
    n_words = min(np.sum(document_frequencies > 1), _MAX_COEFFICIENTS // n_outputs)
    if n_words == 0:
        return None
    chosen = np.sort(np.argsort(-document_frequencies, kind="stable")[:n_words])
    idf = np.log(word_counts.shape[0] / document_frequencies[chosen]).astype(np.float32) + 1
    return TextColumn(hashes[chosen], idf, np.empty((0, n_outputs)), terms)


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
