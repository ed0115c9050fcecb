"""Permutation importance: how much a fitted model's scores depend on each input column.

Breiman's (2001) measure is the loss of accuracy when a column is permuted. This one is the change
of the *scores*, the outputs before any inverse link, so it needs no y. This module samples the rows
and runs the pass over them; `fit/permutation.py` has what each task computes. The command line and
`plot.importances` call `named_importance`.

N is the number of rows.
"""

from dataclasses import dataclass
from operator import add
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from dask_rff.diffusion.extension import EditedRows, Extension
from dask_rff.diffusion.rarefaction import rarefy
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.sampling import locating_row_errors
from dask_rff.engine.spans import TaskSize
from dask_rff.fit.permutation import PermutationSums, Rescorer
from dask_rff.inspection.model_view import ModelView, fitted_model, open_table
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix, Names

# The default number of rows, whose mean has a standard error of 0.02 standard deviations.
_SAMPLE_SIZE = 2000
# A row is scored once for each column, so even a few rows are worth a task. A heuristic.
_TASK_SIZE = TaskSize(block_size=64, min_rows=256, max_rows=8192)


def importance(
    model: BaseEstimator,
    X: Data,
    *,
    max_rows: int | None = _SAMPLE_SIZE,
    random_state: Any = 0,
    feature_names: ArrayLike | None = None,
) -> Array:
    """Permutation importance: the change of the scores when a column takes another row's value.

    The scores are a model's outputs before any inverse link, or a diffusion map's coordinates. For
    two classes they are the difference of the two outputs. The importance of a column is the
    Euclidean norm of the change of a row's scores, averaged over the rows.

    No y is needed: this measures what the model uses, whether or not it is right to. Correlated
    columns share their importance. It costs one sampling read, and a prediction of the sample for
    each column; a diffusion model updates its distances instead, which is far quicker.

    Parameters
    ----------
    model : fitted model or search of this library
    X : table or array of N×p
        Anything that the model can score. With an encoder, a column counts as one however many
        it is encoded as.
    max_rows : int or None
        The size of the sample. None averages over every row, in one more read.
    random_state : int
        Seeds the sample and the swaps, which are the same for any chunking.
    feature_names : list of p names, optional
        For a diffusion model, the names of the columns of a bare array.

    Returns
    -------
    array of p
        In the order of X's columns and the units of the scores; 0 for a column that is not used.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import KernelRidge, importance
    >>> X = np.random.default_rng(0).normal(size=(500, 3))
    >>> model = KernelRidge().fit(X, np.sin(X[:, 2]) + 0.3 * X[:, 0])
    >>> importance(model, X).argsort()[::-1].tolist()
    [2, 0, 1]
    """
    values, _ = named_importance(model, X, max_rows, random_state, feature_names)
    return values


def named_importance(
    model: BaseEstimator,
    X: Data,
    max_rows: int | None = _SAMPLE_SIZE,
    seed: Any = 0,
    feature_names: ArrayLike | None = None,
) -> tuple[Array, Names]:
    """Return the `importance` of each column of X, and the columns' names if they have any."""
    sample_size = _SAMPLE_SIZE
    if max_rows is not None:
        sample_size = arguments.integer("max_rows", max_rows, minimum=2)
    X = open_table(fitted_model(model), X)
    view = ModelView.of(model, X, feature_names)
    seed = arguments.seed(seed)

    # The sampled rows are the donors, whose values replace those of other rows.
    sample, draw = view.sample(sample_size, seed)
    row_numbers = sample.row_numbers_of(draw)
    if len(row_numbers) < 2:
        raise ValueError("X has 1 row, but a column needs at least 2 to take another's value.")
    donors = sample.rows(draw).X
    with locating_row_errors(row_numbers):
        donor_scores = view.scores(donors)
    dataset = sample.dataset
    if max_rows is not None:
        # The sample's scores stand in for y, so that they are not computed, or warned of, twice.
        dataset = Dataset({"X": donors, "y": donor_scores})

    sums_type: type[PermutationSums] = PermutationSums
    if isinstance(view.scores, Extension):
        sums_type = _DiffusionPermutationSums
    sum_changes = sums_type(view.scores, donors, view.input_of_column, view.n_inputs, seed)
    reduction: DaskReduction[Rows] = DaskReduction(dataset, _TASK_SIZE, view.runner)
    mean_changes = reduction.reduce("importance", sum_changes, add) / dataset.X.shape[0]

    positions, names = view.match_columns(X, feature_names)
    # An unused column has the position -1, which picks the appended zero.
    return np.append(mean_changes, 0)[positions], names


@dataclass(frozen=True, eq=False)
class _DiffusionPermutationSums(PermutationSums):
    """Swaps values between rarefied rows, and updates the distances to the landmarks."""

    scores: Extension

    def preprocessed(self, X: Matrix) -> Matrix:
        return rarefy(X, self.scores.target_reads)

    def rescorer(self, X: Matrix) -> Rescorer:
        return EditedRows(self.scores, X)
