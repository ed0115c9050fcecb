"""Each input column's share of a row's score."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_rff.diffusion.geometry import Extension
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.passes import counted
from dask_rff.engine.sampling import take_rows
from dask_rff.engine.spans import TaskSize
from dask_rff.inspection.importance import View, fitted_model, in_columns_of, table_for
from dask_rff.utils.arrays import Array, Data, Matrix, Names, dense, row_slices

# A row is scored several times for each column, so even a few rows are worth a task.
_TASK_SIZE = TaskSize(block_size=64, shortest=256, longest=4096)
_N_ORDERS, _NUMBERS_AT_ONCE = 2, 2**21


def contributions(model: Any, X: Data) -> Any:
    """Share out each row's score among the columns of X.

    The scores are a model's outputs before any link: log odds for two classes, and logarithms
    for the Poisson and Tweedie losses. A row's shares sum to its score less that of one reference
    row, which lies at the centre of the fit and has no known level. They are Shapley values along
    two orders of the columns and their reverses, which is exact for effects of one or two columns.
    That costs four predictions of a row for each column.

    Parameters
    ----------
    model : fitted model or search of this library
    X : table, path or array of N×p

    Returns
    -------
    array of N×p, or N×p×P for several outputs or more than two classes
        In the order of X's columns, with 0 for one that is not used. Lazy for a lazy X.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import IdentityFeatures, KernelRidge, contributions
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> model = KernelRidge(IdentityFeatures(), alpha=0).fit(X, X @ [2, -1])
    >>> contributions(model, [[1.0, 3.0]]).round(6).tolist()
    [[2.0, -3.0]]
    """
    return named_contributions(model, X)[0]


def named_contributions(model: Any, X: Data, row: int | None = None) -> tuple[Any, Names]:
    """Return the contributions of all rows or of one, and any names of the columns."""
    view = View.of(model, X := table_for(fitted_model(model), X))
    reference, rows = _reference(view), view.rows
    places, names = in_columns_of(X, None, rows.names, rows.values.shape[1])
    outputs = view.scores(reference[None]).shape[1:]
    shares = _Shares(view.scores, reference, view.inputs, places, outputs * (outputs != (1,)))
    if row is not None:
        dataset = counted(Dataset.of(rows), view.runner)
        if row >= dataset.X.shape[0]:
            raise ValueError(f"row={row} is beyond the {dataset.X.shape[0]:,} rows of X.")
        return shares(take_rows(dataset, np.array([row]), view.runner).X), names
    return map_rows(
        rows, shares, (len(places), *shares.outputs), float, _TASK_SIZE, "contributions"
    ), names


def _reference(view: View) -> Array:
    """Return the encoded row against which all others are measured."""
    if isinstance(view.scores, Extension):
        centre = view.scores.kernel.landmarks.mean(axis=0)
        return np.exp(centre) if view.scores.rclr else centre
    predictor, centre = view.model._predictor, np.zeros(len(view.inputs))
    if predictor.cells is not None:
        return predictor.cells.axes.centre(len(centre))
    if hasattr(own := predictor.feature_map, "landmarks") and predictor.encoding is None:
        return own.landmarks.mean(axis=0)
    return centre if getattr(own, "mean", None) is None else own.mean


@dataclass(frozen=True, eq=False)
class _Shares:
    scores: Callable[[Matrix], Array]
    reference: Array
    # The input of each encoded column, and that of each column of the result, or -1 for none.
    inputs: Array
    places: Array
    outputs: tuple[int, ...]

    def __call__(self, X: Matrix) -> Array:
        used, inputs = np.unique(self.inputs, return_inverse=True)
        shares = np.zeros((X.shape[0], max(used.max(), self.places.max()) + 2, *self.outputs))
        orders = [np.random.RandomState(seed).permutation(len(used)) for seed in range(_N_ORDERS)]
        step = max(1, _NUMBERS_AT_ONCE // (len(used) * len(inputs)))
        for order in (*orders, *(own[::-1] for own in orders)):
            # At each stage, one more column has the row's own value.
            is_own = order.argsort()[inputs] < np.arange(len(used) + 1)[:, None]
            for rows in row_slices(len(shares), step):
                stages = np.where(is_own, dense(X[rows])[:, None], self.reference)
                found = self.scores(stages.reshape(-1, len(inputs)))
                shares[rows, used[order]] += np.diff(
                    found.reshape(*stages.shape[:2], *self.outputs), axis=1
                )
        return shares[:, self.places] / (2 * _N_ORDERS)
