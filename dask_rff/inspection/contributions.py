"""Additive explanations: approximate Shapley values of the input columns for each row's score.

A *score* is a model's output before any inverse link. Starting from one *reference* row, the input
columns take the explained row's values one after another, and each is credited with the change of
the score. The credits are averaged over a few orders of the columns, each with its reverse, which
is antithetic permutation sampling. An input column that an encoder turns into several *encoded*
columns changes them all at once.

`plot.contributions` calls `explain_row`.

There are N rows and P outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from dask_rff.diffusion.extension import Extension
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.passes import count_rows
from dask_rff.engine.sampling import RowDraw, draw_sample
from dask_rff.engine.spans import TaskSize
from dask_rff.fit.estimator import Model
from dask_rff.inputs.raw import RawRows
from dask_rff.inspection.model_view import UNUSED, ModelView, fitted_model, open_table
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.utils.arrays import Array, Data, Matrix, Names, Shape, dense, row_slices

# A row is scored several times for each column, so even a few rows are worth a task. A heuristic.
_TASK_SIZE = TaskSize(block_size=64, min_rows=256, max_rows=4096)
# The random orders of the columns, not counting their reverses. Each costs two scores a column.
_N_ORDERS = 2
# The intermediate rows of a batch have about this many entries, or 16 MiB. A heuristic.
_N_ENTRIES_PER_BATCH = 2**21


def contributions(model: BaseEstimator, X: Data) -> Data:
    """Decompose each row's score into a contribution from each column of X.

    The scores are a model's outputs before any inverse link: log-odds for two classes, and
    logarithms for the Poisson and Tweedie losses. A row's contributions sum to its score less that
    of one reference row, which lies at the centre of the training rows and has no known category.

    They are Shapley values, estimated from two orders of the columns and their reverses. That is
    exact for main effects and pairwise interactions, and costs four predictions for each column.

    Parameters
    ----------
    model : fitted model or search of this library
    X : table, path or array of N×p

    Returns
    -------
    pandas.DataFrame, or array of N×p, or N×p×P for several outputs or more than two classes
        A pandas frame gives a frame with its index and the model's columns. `attrs["base"]` is the
        reference row's score, or a list of P, and the columns are then pairs (output, column).
        Any other X gives an array in the order of its columns, with 0 for one that is not used.
        That is lazy for a lazy X.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import IdentityFeatures, KernelRidge, contributions
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> model = KernelRidge(IdentityFeatures(), alpha=0).fit(X, X @ [2, -1])
    >>> contributions(model, [[1.0, 3.0]]).round(6).tolist()
    [[2.0, -3.0]]
    """
    view, explain, _ = _open(model, X)
    row_shape = (len(explain.result_positions), *explain.score_shape)
    values = map_rows(view.rows, explain, row_shape, float, _TASK_SIZE, "contributions")
    if not isinstance(X, pd.DataFrame):
        return values

    is_used = explain.result_positions != UNUSED
    columns = X.columns[is_used]
    values = values[:, is_used]
    if explain.score_shape:
        [n_outputs] = explain.score_shape
        outputs = getattr(view.model, "classes_", None)
        if outputs is None or len(outputs) != n_outputs:
            names = view.model._predictor.targets.names if isinstance(view.model, Model) else None
            outputs = names or range(n_outputs)
        columns = pd.MultiIndex.from_product([list(outputs), columns])
        values = values.transpose(0, 2, 1).reshape(len(X), len(columns))
    frame = pd.DataFrame(values, X.index, columns)
    frame.attrs["base"] = explain.base.tolist()
    return frame


class RowExplanation(NamedTuple):
    """One row's contributions for one output, with an entry for each column that the model uses."""

    contributions: Array
    names: list[str]
    # The row's own values, as it gave them.
    values: list[object]
    base: float
    # The predicted value or probability, where the model has a link from its score to one.
    prediction: float | None


def explain_row(model: BaseEstimator, X: Data, row: int, output: int) -> RowExplanation:
    """Explain the row at this position, which is the only one that is gathered."""
    view, explain, names = _open(model, X)
    dataset = count_rows(Dataset.of(view.rows), view.runner)
    n_rows = dataset.X.shape[0]
    if row >= n_rows:
        raise ValueError(f"row={row} is beyond the {n_rows:,} rows of X.")
    draw = RowDraw(1, given=np.array([row]))
    sample = draw_sample(dataset, [draw], view.runner)
    encoded = sample.rows(draw).X
    cells = RawRows.of(sample.values["X"]).columns

    prediction = None
    if isinstance(view.model, Model) and view.model._predictor.link is not None:
        [outputs] = view.model._routed().outputs(encoded)
        # The one score of two classes is that of the second.
        prediction = float(outputs[output] if explain.score_shape else outputs[-1])
    positions = explain.result_positions
    used = np.flatnonzero(positions != UNUSED)
    return RowExplanation(
        contributions=explain(encoded).reshape(len(positions), -1)[used, output],
        names=[str(column) if names is None else names[column] for column in used],
        values=[cells[position][0].as_py() for position in positions[used]],
        base=float(explain.base.ravel()[output]),
        prediction=prediction,
    )


def _open(model: BaseEstimator, X: Data) -> tuple[ModelView, "_ShapleyValues", Names]:
    """Return the model's view of X, the function that explains its rows, and X's names."""
    X = open_table(fitted_model(model), X)
    view = ModelView.of(model, X)
    reference = _reference_row(view)
    positions, names = view.match_columns(X)
    score_shape = view.scores(reference[None]).shape[1:]
    if score_shape == (1,):
        score_shape = ()
    explain = _ShapleyValues(view.scores, reference, view.input_of_column, positions, score_shape)
    return view, explain, names


def _reference_row(view: ModelView) -> Array:
    """Return the encoded row with which all others are compared: the best centre the model has."""
    if isinstance(view.scores, Extension):
        return view.scores.typical_row()

    predictor = view.model._predictor
    n_columns = len(view.input_of_column)
    if isinstance(predictor, TabularPredictor):
        # The rows of a self-tuned model end in category codes, where 0 is no centre.
        row = predictor.cells.axes.typical_row(n_columns)
        row[predictor.encoding.columns_of_part("z-score")] = 0
        return row
    feature_map = predictor.feature_map
    if hasattr(feature_map, "landmarks") and predictor.encoding is None:
        return feature_map.landmarks.mean(axis=0)
    # A map that standardises its input knows the mean. An encoder's columns are centred already.
    mean = getattr(feature_map, "mean", None)
    return np.zeros(n_columns) if mean is None else mean


@dataclass(frozen=True, eq=False)
class _ShapleyValues:
    """The function from n encoded rows to their contributions, which each task applies."""

    scores: Callable[[Matrix], Array]
    reference: Array
    # For each encoded column, the position of the input column that it comes from.
    input_of_column: Array
    # For each column of the result, the position of its input column, or -1 if it is unused.
    result_positions: Array
    # The shape of one row's scores: () or (P,).
    score_shape: Shape

    @property
    def base(self) -> Array:
        """The scores of the reference row."""
        return self.scores(self.reference[None]).reshape(self.score_shape)

    def __call__(self, X: Matrix) -> Array:
        # The players, in Shapley's sense, are the inputs that have an encoded column.
        players, player_of_column = np.unique(self.input_of_column, return_inverse=True)
        n_rows = X.shape[0]
        n_players = len(players)
        n_inputs = max(players.max(), self.result_positions.max()) + 1
        # The extra column stays zero, and is what the position -1 picks.
        totals = np.zeros((n_rows, n_inputs + 1, *self.score_shape))

        orders = [np.random.RandomState(seed).permutation(n_players) for seed in range(_N_ORDERS)]
        orders += [order[::-1] for order in orders]
        batch_size = max(1, _N_ENTRIES_PER_BATCH // (n_players * len(player_of_column)))
        stages = np.arange(n_players + 1)
        for order in orders:
            # At stage s, the first s players of the order have the row's own values.
            turn_of_column = order.argsort()[player_of_column]
            is_from_row = turn_of_column < stages[:, None]
            for batch in row_slices(n_rows, batch_size):
                totals[batch, players[order]] += self._score_changes(dense(X[batch]), is_from_row)
        return totals[:, self.result_positions] / len(orders)

    def _score_changes(self, X: Array, is_from_row: Array) -> Array:
        """Return the change of each row's scores from each stage to the next.

        `is_from_row` (stages × encoded columns) marks the entries that are not the reference's.
        """
        n_stages, n_columns = is_from_row.shape
        mixed_rows = np.where(is_from_row, X[:, None], self.reference)
        scores = self.scores(mixed_rows.reshape(-1, n_columns))
        return np.diff(scores.reshape(len(X), n_stages, *self.score_shape), axis=1)
