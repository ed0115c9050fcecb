"""Permutation importance on encoded rows: how far the scores move when a column is permuted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import scipy.sparse

from dask_rff.engine.rows import Rows
from dask_rff.numerics.draws import scramble
from dask_rff.utils.arrays import Array, Matrix, dense

# Takes (rows, columns, old values, new values) to the scores of those rows with the new values.
Rescorer: TypeAlias = Callable[[Array, Array, Array, Array], Array]


@dataclass(frozen=True, eq=False)
class PermutationSums:
    """For each input column, the sum over rows of ‖scores(permuted row) - scores(row)‖.

    A permuted row takes that column's value from a donor row. The donor follows from a hash of
    the row number, so the result does not depend on the chunking.
    """

    scores: Callable[[Matrix], Array]
    donors: Matrix
    # For each encoded column, the position of the input column that it comes from.
    input_of_column: Array
    n_inputs: int
    seed: int

    def __call__(self, rows: Rows) -> Array:
        """Return the `n_inputs` sums. If `rows.y` is given, it holds the unpermuted scores."""
        row_numbers = (rows.start or 0) + np.arange(rows.X.shape[0])
        donor_numbers = scramble(row_numbers, self.seed) % np.uint64(self.donors.shape[0])
        original_scores = self.scores(rows.X) if rows.y is None else rows.y
        X = self.preprocessed(rows.X.astype(np.float64))
        donors = _by_columns(self.preprocessed(self.donors[donor_numbers]))
        rescore = self.rescorer(X)
        X = _by_columns(X)

        totals = np.zeros(self.n_inputs)
        for position in np.unique(self.input_of_column):
            columns = np.flatnonzero(self.input_of_column == position)
            old = dense(X[:, columns])
            new = dense(donors[:, columns]).astype(np.float64)
            # In a table of counts, most swaps put a zero for a zero.
            changed = np.flatnonzero((old != new).any(axis=1))
            if len(changed) == 0:
                continue
            moves = rescore(changed, columns, old[changed], new[changed]) - original_scores[changed]
            totals[position] = np.linalg.norm(moves.reshape(len(changed), -1), axis=1).sum()
        return totals

    def preprocessed(self, X: Matrix) -> Matrix:
        """Return the rows in which values are swapped. A subclass may transform them first."""
        return X

    def rescorer(self, X: Matrix) -> Rescorer:
        """Return the function that scores edited rows of X. A subclass may have a quicker one."""
        return partial(_rescore, self.scores, X)


def _by_columns(X: Matrix) -> Matrix:
    return X.tocsc() if scipy.sparse.issparse(X) else X


def _rescore(
    scores: Callable[[Matrix], Array],
    X: Matrix,
    rows: Array,
    columns: Array,
    old: Array,
    new: Array,
) -> Array:
    """Return the scores of these rows, if these columns held `new` in place of `old`."""
    X = X[rows]
    if scipy.sparse.issparse(X):
        change = new - old
        row, column = np.nonzero(change)
        entries = change[row, column], (row, columns[column])
        return scores(X + scipy.sparse.csr_array(entries, X.shape))
    X[:, columns] = new
    return scores(X)
