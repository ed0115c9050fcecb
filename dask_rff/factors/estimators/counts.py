"""What `NMF` and `KernelNMF` share for the Poisson loss: dispersions, batches and new rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import count_rows
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import gather, locating_row_errors
from dask_rff.factors.basis import row_shares
from dask_rff.factors.estimators.inputs import Batches, ColumnMatch, open_batches
from dask_rff.factors.estimators.parts import PartsMixin
from dask_rff.factors.from_rows.block import rows_by_batch
from dask_rff.factors.from_rows.new_rows import CountModel
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.factors.from_rows.on_sample import Settings
from dask_rff.fit.predictor import Predictor
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix, RowError, first_marked_entry
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

# The most rows from which the effects of a new batch are estimated. A heuristic.
_N_ROWS_FOR_EFFECTS = 2000


@dataclass(frozen=True, eq=False)
class CountTask:
    """The functions that tasks apply to new rows. Their batches are the rows' `folds`."""

    # On all fitted columns, with a row of effects for each batch of the new rows.
    model: CountModel
    columns: ColumnMatch
    needs_whole_counts: bool
    # For `KernelNMF`: what gives the shares of the parts from X, for each batch.
    predictors: tuple[Predictor | None, ...] = ()

    def counts(self, y: Matrix) -> Observations:
        Y = Observations.of(self.columns.take(y), as_counts=True)
        if self.needs_whole_counts and Y.has_fractional_counts():
            value, row, _ = first_marked_entry(Y.values, Y.values.data % 1 > 0)
            raise RowError(
                f"The model was fitted to whole counts, but Y holds {value:g}",
                row,
                "If Y was normalised or logged, pass the raw counts, as with layer='counts'. If it "
                "holds estimated counts, round them.",
            )
        return Y

    def amounts(self, rows: Rows) -> Array:
        return self._on_columns.amounts(self.counts(rows.y), rows.folds)

    def reconstruct(self, rows: Rows) -> Array:
        return self._means(self.amounts(rows), rows)

    def predicted_shares(self, rows: Rows) -> Array:
        """Return the shares of the parts from X. They are equal on a slide that is new."""
        shares = np.ones((rows.X.shape[0], self.model.basis.shape[1]))
        for positions, predictor in self._predictors_by_batch(rows):
            if predictor is not None:
                shares[positions] = predictor.scores(rows.X[positions])
        return row_shares(shares)

    def predicted_outputs(self, rows: Rows) -> Array:
        return row_shares(self._means(self.predicted_shares(rows), rows))

    def posterior_shares(self, prior_counts: float, rows: Rows) -> Array:
        """Return shares from both X and Y, or from Y alone on a slide that is new."""
        Y = self.counts(rows.y)
        model = self._on_columns
        shares = model.posterior_shares(Y, rows.folds, self.predicted_shares(rows), prior_counts)
        for positions, predictor in self._predictors_by_batch(rows):
            if predictor is None:
                amounts = model.amounts(Y.take(positions), rows.folds[positions])
                shares[positions] = row_shares(amounts)
        return shares

    def fitted_counts(self, rows: Rows) -> Iterator[tuple[Observations, Array, Array]]:
        """Yield each batch's counts with their B and W, for `explained_deviance`."""
        B = self.predicted_shares(rows) if self.predictors else self.amounts(rows)
        Y = self.counts(rows.y).weighted(rows.weights, is_poisson=True)
        for positions, counts, W in self._on_columns.unweighted().by_batch(Y, rows.folds):
            yield counts, B[positions], W

    @property
    def _on_columns(self) -> CountModel:
        return self.model.on_columns(self.columns.fitted)

    def _means(self, B: Array, rows: Rows) -> Array:
        batches = 0 if rows.folds is None else rows.folds
        return B @ self.model.basis.T * self.model.batch_effects[batches]

    def _predictors_by_batch(self, rows: Rows) -> Iterator[tuple[Array, Predictor | None]]:
        for batch, positions in rows_by_batch(rows.folds, rows.X.shape[0]):
            yield positions, self.predictors[batch]


@saved_as(None, "dispersion_ whole_counts_ batches_ batch_effects_ rank_errors_")
class CountsMixin(PartsMixin):
    """For an estimator that may be fitted by iterating over the rows."""

    dispersion: Any

    dispersion_: Array
    whole_counts_: bool
    batches_: Array
    batch_effects_: Array
    # The values of `rank_curve_`.
    rank_errors_: Array

    @property
    def rank_curve_(self) -> pd.Series:
        """The error of predicting held-out entries at each rank, over that of predicting zero."""
        if "rank_errors_" not in vars(self):
            raise AttributeError("rank_curve_ needs rank='auto', in NMF or with loss='poisson'.")
        ranks = pd.RangeIndex(1, len(self.rank_errors_) + 1, name="rank")
        return pd.Series(self.rank_errors_, ranks, name="error")

    def _row_settings(self, *, is_poisson: bool) -> Settings:
        """Check the arguments of a fit that iterates over the rows."""
        dispersion = arguments.choice("dispersion", self.dispersion, ("auto", None))
        return Settings(
            is_poisson=is_poisson,
            rank=self._checked_rank(),
            n_init=arguments.integer("n_init", self.n_init),
            tol=arguments.number("tol", self.tol),
            max_iter=arguments.integer("max_iter", self.max_iter),
            seed=arguments.seed(self.random_state),
            is_overdispersed=dispersion == "auto",
        )

    def _open_batches(self, batch: Data, *, is_poisson: bool) -> Batches | None:
        if batch is None:
            return None
        if not is_poisson:
            raise ValueError("batch needs a model of counts. Fit it with loss='poisson'.")
        return open_batches(batch)

    def _keep_batches(self, batches: Batches | None) -> None:
        """Record the labels of a fit's batches. A single batch has no effects."""
        if batches is not None:
            self.batches_ = batches.labels
            self.__dict__.setdefault("batch_effects_", np.ones((1, len(self.basis_))))

    def _fitted_positions(self, batches: Batches) -> Array:
        """Return each label's position in `batches_`, or -1 for one that is new."""
        return pd.Index(getattr(self, "batches_", []), dtype=object).get_indexer(batches.labels)

    def _count_task(
        self, dataset: Dataset, columns: ColumnMatch, batches: Batches | None
    ) -> CountTask:
        """Return the model of new rows. The effects of new batches are estimated from them now."""
        n_columns = len(self.basis_)
        # A model of an earlier format has neither dispersions nor a record of its counts.
        dispersions = getattr(self, "dispersion_", np.ones(n_columns))
        model = CountModel(self.basis_, dispersions, np.ones((1, n_columns)))
        task = CountTask(model, columns, getattr(self, "whole_counts_", False))
        if batches is None:
            if len(getattr(self, "batches_", ())) > 1:
                warn("The model has batch effects, which stay in these rows. Pass batch.")
            return task

        effects = np.ones((len(batches.labels), n_columns))
        for batch, position in enumerate(self._fitted_positions(batches)):
            if position >= 0:
                effects[batch] = self.batch_effects_[position]
                continue
            if "y" not in dataset.sources:
                raise ValueError(f"The fit had no batch {batches.labels[batch]!r}.")
            dataset = count_rows(dataset, Runner())
            numbers = np.flatnonzero(batches.codes.values == batch)
            numbers = numbers[:: 1 + len(numbers) // _N_ROWS_FOR_EFFECTS]
            y = gather(Dataset({"y": dataset.sources["y"]}), numbers, Runner())["y"]
            with locating_row_errors(numbers):
                Y = task.counts(y)
            effects[batch, columns.fitted] = model.on_columns(columns.fitted).estimate_effects(Y)
        return replace(task, model=replace(model, batch_effects=effects))


def batch_inputs(batches: Batches | None) -> dict[str, Any]:
    """Return the further input of a `Dataset` that holds each row's batch, if there is one."""
    return {} if batches is None else {"folds": batches.codes}
