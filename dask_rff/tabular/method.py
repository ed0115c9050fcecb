"""The steps of a self-tuning fit, as `fit/pipeline.py` runs them. Start reading here.

On a sample of up to 500,000 rows, on the driver:

1. `preparation.py` finishes the encoding and transforms the targets.
2. `split.py` says which rows are held out.
3. `ensemble.py` fits the kernel, the trees and the grids.
4. `forecasts/` and `backtests.py` try the model on later dates and unseen categories.
5. `intervals/` calibrates the prediction intervals.

If the table has more rows, `remaining_rows.py` then updates the grids by passes over them.
"""

import copy
from dataclasses import dataclass, replace

import numpy as np

from dask_rff.engine.runner import pass_counter
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, locating_row_errors
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.fit.job import Job
from dask_rff.fit.losses import Huber, Loss
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.tabular.backtests import Backtester
from dask_rff.tabular.cells.predictor import MAX_CELLS
from dask_rff.tabular.ensemble import Ensemble, EnsembleFitter
from dask_rff.tabular.forecasts.missing_dates import MissingDateWeights
from dask_rff.tabular.forecasts.predictor import Forecast
from dask_rff.tabular.forecasts.selection import ForecastBacktest, choose_forecast
from dask_rff.tabular.held_out import HeldOutRows
from dask_rff.tabular.intervals.calibration import IntervalCalibrator
from dask_rff.tabular.kernel.selection import default_n_components
from dask_rff.tabular.model import TabularModel
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.preparation import (
    PreparedSample,
    SplitRequest,
    prepare_sample,
    read_validation_rows,
)
from dask_rff.tabular.remaining_rows import memory_budget, update_grids
from dask_rff.tabular.rows import EncodedRows, every_nth
from dask_rff.tabular.split import Split
from dask_rff.tabular.target_transform import ValidationReport
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils.arrays import Array

# The documented bounds on the sample. Between them it has 2²⁵ encoded numbers, or 270 MB.
MAX_SAMPLE_ROWS = 500_000
_MIN_SAMPLE_ROWS = 10_000
_SAMPLE_ENTRIES = 2**25
# A column is taken to become this many. The encoder's own guess would vary with the file's types.
_ASSUMED_WIDTH_PER_COLUMN = 4
# Up to this many rows of every class are in the sample, however rare it is.
_ROWS_PER_CLASS = 20
# Under a time limit, the sample has at most this many rows for each second.
_ROWS_PER_SECOND = 30_000
# The sample of given validation rows is at most a quarter as large.
_TRAINING_ROWS_PER_VALIDATION_ROW = 4
# Rough estimates of the driver's memory: for each encoded number of the sample, and for
# the kernel's features and matrices, by the row and at most.
_BYTES_PER_ENTRY = 28
_KERNEL_BYTES_PER_ROW = 3e4
_MAX_KERNEL_BYTES = 7e8
# The rows on which importances are estimated, and on which a level shift is tested.
_PROBE_ROWS = 2000
# The documented limit on the rows times outputs of `held_out_`.
_MAX_HELD_OUT_SCORES = 2**16


@dataclass(frozen=True, eq=False)
class TuningResult:
    """A fitted model, with what its estimator reports of the fit."""

    job: Job
    model: TabularModel
    validation: ValidationReport
    held_out: HeldOutRows
    # The ascending numbers of the sample's rows, and a few of those rows, encoded.
    sampled_rows: Array
    probe_rows: Array


@dataclass(frozen=True, eq=False)
class SelfTuning:
    """The pipeline's method. Its job comes with an encoder, and a placeholder Nyström map."""

    loss: Loss
    # The number of landmarks, or None to choose it.
    n_components: int | None
    seed: int
    budget: TimeBudget
    split: SplitRequest

    def plan(self, job: Job) -> Plan:
        n_rows = job.dataset.n_rows
        max_sampled = self._sample_size(job)
        n_sampled = min(max_sampled, n_rows or max_sampled)
        kernel_bytes = min(_MAX_KERNEL_BYTES, _KERNEL_BYTES_PER_ROW * n_sampled)
        memory = memory_budget(job, _BYTES_PER_ENTRY * n_sampled * job.encoder.width + kernel_bytes)
        if memory.shortfall:
            raise MemoryError(
                f"Tuning on {n_sampled:,} rows {memory.shortfall}. Use fewer columns."
            )
        plan = job.plan(memory, "float64", self.draws(job), reads=int(n_sampled != n_rows))
        n_components = self.n_components or default_n_components(n_sampled, 1, self.loss)
        return replace(plan, n_components=n_components)

    def draws(self, job: Job) -> list[RowDraw]:
        per_class = _ROWS_PER_CLASS if job.targets.labels else 0
        inputs = (*EVERY_INPUT, "folds")
        size = self._sample_size(job)
        return [RowDraw(size, self.seed, inputs, purpose="tuning", per_class=per_class)]

    def fit_sample(self, job: Job, sample: Sample) -> TuningResult:
        self._require_time_left()
        [draw] = self.draws(job)
        row_numbers = sample.row_numbers_of(draw)
        with locating_row_errors(row_numbers):
            raw = sample.raw(row_numbers, draw.names)
            prepared = prepare_sample(job, raw, row_numbers, self.loss, self.split)
            del raw
        job, transform = prepared.job, prepared.transform
        probe_rows = prepared.rows.X[:_PROBE_ROWS].copy()
        split = self._split(prepared, draw)
        training = split.rows[split.training]
        # The split holds a sorted copy of the rows.
        prepared = prepared._replace(rows=training)

        # Rows beyond the sample will add cells of their own, so they get half of the room.
        max_cells = MAX_CELLS if draw.size >= job.dataset.X.shape[0] else MAX_CELLS // 2
        fitter = EnsembleFitter(
            prepared.encoding, transform.loss, max_cells, self.seed, self.budget
        )
        with pass_counter(job.options.progress, "Tuning") as report:
            ensemble = self._fit_ensemble(replace(fitter, report=report), split)
            report("forecasts and intervals")
            backtester = Backtester(fitter, ensemble, training)
            backtest = choose_forecast(backtester, self.split.key_column)
            categories = [] if training.is_classification else backtester.unseen_categories()
            if backtest is not None:
                ensemble = self._with_forecast_scores(ensemble, backtest, transform.loss)
            calibrator = IntervalCalibrator(ensemble, transform, training, backtest, categories)
            intervals = tuple(calibrator.calibrate(i) for i in range(len(transform.bounds)))

        forecast = None if backtest is None else backtest.forecast
        model = replace(_in_units_of_y(ensemble, forecast, prepared), interval_models=intervals)
        scores = ensemble.held_out_scores
        validation = transform.validation_report(training, ensemble.held_out, scores, split.kind)
        reported = every_nth(scores.size, _MAX_HELD_OUT_SCORES)
        held_out = transform.held_out_rows(ensemble.held_out[reported], scores[reported])
        return TuningResult(job, model, validation, held_out, np.sort(row_numbers), probe_rows)

    def fit_all_rows(self, result: TuningResult) -> TuningResult:
        if len(result.sampled_rows) < self._sample_size(result.job):
            return result
        model = update_grids(result.job, result.model, result.sampled_rows, self.budget)
        return replace(result, model=model)

    def _sample_size(self, job: Job) -> int:
        by_memory = _SAMPLE_ENTRIES // (_ASSUMED_WIDTH_PER_COLUMN * job.dataset.X.shape[1])
        by_time = _ROWS_PER_SECOND * self.budget.limit
        return int(min(max(min(by_memory, by_time), _MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS))

    def _require_time_left(self) -> None:
        limit = self.budget.limit
        if self.budget.seconds_left <= 0:
            raise ValueError(
                f"time_limit={limit:g} is too short for one pass over the rows, which "
                f"took {limit - self.budget.seconds_left:.2g} seconds. Raise it."
            )

    def _split(self, prepared: PreparedSample, draw: RowDraw) -> Split:
        validation = None
        if self.split.validation is not None:
            smaller = replace(draw, size=draw.size // _TRAINING_ROWS_PER_VALIDATION_ROW)
            validation = read_validation_rows(prepared, self.split.validation, smaller)
        return Split.of(self.split.kind, prepared.rows.without_duplicates(), validation)

    def _fit_ensemble(self, fitter: EnsembleFitter, split: Split) -> Ensemble:
        date_weights = MissingDateWeights.learn(fitter.encoding, split.rows[split.training])
        split = replace(split, rows=date_weights.apply(split.rows))
        ensemble = fitter.fit(split, self.n_components)
        if self.split.time_column is not None and _misses_a_level_shift(ensemble, fitter.loss):
            # Splits that were chosen on the earlier rows cannot follow it, so they are chosen
            # again on random rows. The reported scores stay those of the split by time.
            refitted = fitter.fit(Split.of("random", split.rows), self.n_components)
            scores = ensemble.held_out_scores
            ensemble = replace(refitted, held_out=ensemble.held_out, held_out_scores=scores)
        return replace(ensemble, held_out=date_weights.undo(ensemble.held_out))

    def _with_forecast_scores(
        self, ensemble: Ensemble, backtest: ForecastBacktest, loss: Loss
    ) -> Ensemble:
        """Score later held-out rows by a forecast, since that is how new ones will be scored."""
        held_out = ensemble.held_out
        if self.split.kind == "given":
            scores = ensemble.held_out_scores.copy()
            is_future = backtest.forecast.is_future(held_out.X)
            if is_future.any():
                scores[is_future] = backtest.forecast(ensemble, held_out.X[is_future])
            return replace(ensemble, held_out_scores=scores)
        if self.split.kind == "time":
            # The last backtest holds out the same dates. Its model is rough, so it may do worse.
            is_last = backtest.cutoffs == backtest.cutoffs.max()
            rows = backtest.rows[is_last]
            scores = backtest.scores[is_last]
            if _mean_loss(loss, rows, scores) < _mean_loss(
                loss, held_out, ensemble.held_out_scores
            ):
                return replace(ensemble, held_out=rows, held_out_scores=scores)
        return ensemble


def _mean_loss(loss: Loss, rows: EncodedRows, scores: Array) -> float:
    return float(np.average(loss.value(rows.Y, scores).sum(axis=1), weights=rows.weights))


def _misses_a_level_shift(ensemble: Ensemble, loss: Loss) -> bool:
    """Whether, even after its refit, a constant shift improves the model on its held-out rows."""
    rows = ensemble.held_out.thinned(_PROBE_ROWS)
    scores = ensemble(rows.X)
    gradients, hessians = loss.newton_derivatives(rows.Y, scores)
    shifts = -(rows.weights @ gradients) / (rows.weights @ hessians + 1e-12)
    # Each output is tested alone, by the change in each row's loss to second order.
    loss_changes = gradients * shifts + hessians * shifts**2 / 2
    no_change = np.zeros(len(rows))
    return any(is_improvement(no_change, changes, rows.weights) for changes in loss_changes.T)


def _in_units_of_y(
    ensemble: Ensemble, forecast: Forecast | None, sample: PreparedSample
) -> TabularModel:
    """Return the ensemble as a frozen model of the user's y, without its intervals."""
    job, transform = sample.job, sample.transform
    scaling = transform.scaling
    units = np.reshape(scaling.unit, -1)
    feature_map = ensemble.kernel.feature_map
    features: NystromFeatures = copy.copy(job.features).set_params(**ensemble.kernel.params)
    # Predictions need no whitening matrix, which would be most of a saved model.
    features._store_fit(replace(feature_map, root=None), job.encoder.encoder)

    coef = units[:, None] * ensemble.coef[:, :-1]
    intercept = units * ensemble.coef[:, -1] + scaling.centre
    targets = replace(job.fitted_targets, classes=scaling.classes)
    kernel = Predictor.of(
        sample.encoding, feature_map, coef, intercept, transform.link, targets, "float64"
    )
    cells = ensemble.cells.with_values((ensemble.cells.values * units).astype(np.float32))
    if forecast is not None:
        forecast = replace(forecast, jump=forecast.jump * units)
    state = WarmStartState(
        loss=transform.loss,
        scaling=scaling,
        mean_weight=sample.mean_weight,
        total_weight=float(sample.rows.weights.sum() / sample.mean_weight),
        penalty=ensemble.penalty,
        precision=ensemble.refitted.posterior_precision(),
    )
    delta = transform.user_loss.delta if isinstance(transform.user_loss, Huber) else None
    return TabularModel(
        predictor=TabularPredictor(**vars(kernel), cells=cells, forecast=forecast),
        features=features,
        coef=coef,
        state=state,
        huber_delta=None if delta is None else np.squeeze(delta)[()],
    )
