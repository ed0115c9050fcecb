"""The inner loop of permutation importance: how far the scores move when a column is permuted.

It works on *encoded* rows, in which an input column may have become several numeric columns, such
as the one-hot columns of a category. These are permuted together. A *score* is a model's output
before any inverse link. `inspection/importance.py` runs this in each task of a pass over the rows,
and the self-tuning models run it on their sample for `feature_importances_`.

P is the number of outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import scipy.sparse

from dask_rff.engine.rows import Rows
from dask_rff.numerics.draws import hash_integers
from dask_rff.utils.arrays import Array, Matrix, dense

# Takes (rows, columns, old values, new values) to the scores of those rows with the new values.
Rescorer: TypeAlias = Callable[[Array, Array, Array, Array], Array]


@dataclass(frozen=True, eq=False)
class PermutationSums:
    """For each input column, the sum over rows of ‖scores(permuted row) - scores(row)‖.

    A permuted row takes that column's value from a donor row. The donor follows from a hash of
    the row number, so the result does not depend on the chunking.
    """

    # Takes n encoded rows to their n or n×P scores.
    scores: Callable[[Matrix], Array]
    # A random sample of encoded rows, from which the replacement values are drawn.
    donors: Matrix
    # For each encoded column, the position of the input column that it comes from.
    input_of_column: Array
    n_inputs: int
    seed: int

    def __call__(self, rows: Rows) -> Array:
        """Return the `n_inputs` sums. If `rows.y` is given, it holds the unpermuted scores."""
        original_scores = self.scores(rows.X) if rows.y is None else rows.y
        X = self.preprocessed(rows.X.astype(np.float64))
        donors = _for_column_access(self.preprocessed(self._donors_for(rows)))
        rescore = self.rescorer(X)
        X = _for_column_access(X)

        totals = np.zeros(self.n_inputs)
        for position in filter(self.is_wanted, np.unique(self.input_of_column)):
            columns = np.flatnonzero(self.input_of_column == position)
            old_values = dense(X[:, columns])
            new_values = dense(donors[:, columns]).astype(np.float64)
            # In a table of counts, most swaps replace a zero with a zero, and need no scoring.
            changed = np.flatnonzero((old_values != new_values).any(axis=1))
            if len(changed) == 0:
                continue
            changes = (
                rescore(changed, columns, old_values[changed], new_values[changed])
                - original_scores[changed]
            )
            totals[position] = np.linalg.norm(changes.reshape(len(changed), -1), axis=1).sum()
        return totals

    def is_wanted(self, position: int) -> bool:
        """Whether to permute this input column, now that its turn has come."""
        return True

    def preprocessed(self, X: Matrix) -> Matrix:
        """Return the rows in which values are swapped. A subclass may transform them first."""
        return X

    def rescorer(self, X: Matrix) -> Rescorer:
        """Return the function that scores edited rows of X. A subclass may have a quicker one."""
        return partial(_rescore, self.scores, X)

    def _donors_for(self, rows: Rows) -> Matrix:
        """Return a donor for each row, drawn with replacement. It serves all the row's columns."""
        row_numbers = (rows.start or 0) + np.arange(rows.X.shape[0])
        donor_numbers = hash_integers(row_numbers, self.seed) % np.uint64(self.donors.shape[0])
        return self.donors[donor_numbers]


def _for_column_access(X: Matrix) -> Matrix:
    return X.tocsc() if scipy.sparse.issparse(X) else X


def _rescore(
    scores: Callable[[Matrix], Array],
    X: Matrix,
    rows: Array,
    columns: Array,
    old_values: Array,
    new_values: Array,
) -> Array:
    """Return the scores of these rows of X, if these columns held the new values."""
    # Indexing with an array copies, so X stays as it is.
    edited = X[rows]
    if not scipy.sparse.issparse(edited):
        edited[:, columns] = new_values
        return scores(edited)
    # Assigning into a sparse matrix is slow, so the differences are added instead.
    differences = new_values - old_values
    entry_rows, entry_columns = np.nonzero(differences)
    update = scipy.sparse.csr_array(
        (differences[entry_rows, entry_columns], (entry_rows, columns[entry_columns])),
        shape=edited.shape,
    )
    return scores(edited + update)
