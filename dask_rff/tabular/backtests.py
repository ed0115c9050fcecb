"""Backtests: rough refits that are scored on rows unlike those that they were fitted on.

A random split says nothing of new categories or later dates. This module holds out whole
categories, which calibrates their prediction intervals. `forecasts/validation.py` holds out dates.

`method.py` runs them after the main fit of `AutoKernelRegressor` or `AutoKernelClassifier`.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_rff.encoding.numeric_column import NumericColumn
from dask_rff.engine.threads import map_in_threads
from dask_rff.numerics.splitter import Splitter
from dask_rff.tabular.columns.identifiers import MIN_SUBJECTS, subject_variance
from dask_rff.tabular.ensemble import Ensemble, EnsembleFitter
from dask_rff.tabular.intervals.predictor import repeated_codes
from dask_rff.tabular.rows import EncodedRows, every_nth
from dask_rff.utils.arrays import Array

# A backtest needs a few rows on each side of each of its splits.
MIN_ROWS = 12
# Bounds on the time: the rows of a refit, the rows that score it, and the columns and folds tried.
_MAX_TRAINING_ROWS = 20_000
_MAX_TEST_ROWS = 5000
_MAX_CATEGORY_COLUMNS = 2
_N_FOLDS = 3
# A number counts as naming subjects if their variance is this share of the held-out squared error.
_MIN_SHARE_OF_ERROR = 0.5
# A rough model of a backtest's time on two cores, which only `time_limit` uses.
_FIXED_SECONDS = 0.3
_SECONDS_PER_ROW = 1e-4


class UnseenCategoryBacktest(NamedTuple):
    """Rows, each scored (n×P) by a refit that never saw its value in one encoded column."""

    column: int
    # That column's `repeated_codes` in all training rows.
    known_codes: Array
    rows: EncodedRows
    scores: Array


@dataclass(frozen=True, eq=False)
class Backtester:
    """Refits a fitted ensemble roughly, on parts of its training rows."""

    fitter: EnsembleFitter
    ensemble: Ensemble
    rows: EncodedRows

    def has_time_for(self, step: str) -> bool:
        seconds = _FIXED_SECONDS + _SECONDS_PER_ROW * min(len(self.rows), _MAX_TRAINING_ROWS)
        return self.fitter.budget.allows(seconds, step)

    def refit(self, is_training: Array) -> Ensemble:
        return self.fitter.fit_roughly(self._select(is_training, _MAX_TRAINING_ROWS), self.ensemble)

    def test_rows(self, is_test: Array) -> EncodedRows:
        return self._select(is_test, _MAX_TEST_ROWS)

    def unseen_categories(self) -> list[UnseenCategoryBacktest]:
        """Backtest the columns that are most likely to have new values, as time allows."""
        return [
            self._hold_out_categories(column)
            for column in self._category_columns() + self._subject_columns()
            if self.has_time_for("intervals for unseen levels")
        ]

    def _select(self, is_wanted: Array, max_rows: int) -> EncodedRows:
        positions = np.flatnonzero(is_wanted)
        return self.rows[positions[every_nth(len(positions), max_rows)]]

    def _category_columns(self) -> list[int]:
        """Return the encoded columns of the categories with the most distinct values."""
        columns = self.fitter.encoding.columns_of_part("level")
        n_distinct = {column: len(pd.unique(self.rows.X[:, column])) for column in columns}
        columns = [column for column in columns if n_distinct[column] >= MIN_SUBJECTS]
        return sorted(columns, key=lambda column: -n_distinct[column])[:_MAX_CATEGORY_COLUMNS]

    def _subject_columns(self) -> list[int]:
        """Return the numeric column, if any, that best tells subjects apart, as a height would."""
        encoding = self.fitter.encoding
        variances = {
            column: subject_variance(self.rows.X[:, column], self.rows.Y[:, 0])
            for column, (position, suffix) in enumerate(encoding.plain.sources)
            if isinstance(encoding.columns[position], NumericColumn) and not suffix
        }
        predictions = self.fitter.loss.mean(self.ensemble.held_out_scores)
        squared_error = np.square(self.ensemble.held_out.Y - predictions)[:, 0].mean()
        columns = [j for j in variances if variances[j] > _MIN_SHARE_OF_ERROR * squared_error]
        return sorted(columns, key=lambda j: (-variances[j], encoding.ranks[j]))[:1]

    def _hold_out_categories(self, column: int) -> UnseenCategoryBacktest:
        encoding = self.fitter.encoding
        position, _ = encoding.sources[column]
        folds = Splitter(_N_FOLDS).by_group(self.rows.X[:, column])

        def score_fold(fold: int) -> tuple[EncodedRows, Array]:
            rows = self.test_rows(folds == fold)
            if not isinstance(encoding.columns[position], NumericColumn):
                # This is how the encoder gives a category that it never saw.
                rows.X[:, encoding.columns_of_input(position)] = 0
            return rows, self.refit(folds != fold)(rows.X)

        rows, scores = zip(*map_in_threads(score_fold, range(_N_FOLDS)), strict=True)
        known_codes = repeated_codes(self.rows.X[:, column])
        return UnseenCategoryBacktest(column, known_codes, reduce(add, rows), np.vstack(scores))
