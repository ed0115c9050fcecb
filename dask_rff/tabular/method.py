"""The steps of a self-tuning fit, as `fit/pipeline.py` runs them. Start reading here.

On a sample, which for a short table is all of it, on the driver:

1. `preparation.py` finishes the encoding and transforms the targets.
2. `split.py` says which rows are held out.
3. `ensemble.py` fits the kernel, the trees and the grids.
4. `forecasts/` and `backtests.py` try the model on later dates and unseen categories.

If the table has more rows, `regions/` then adds layers that are fitted on all of them, in tasks.
Last, `intervals/` calibrates the prediction intervals.
"""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_rff.engine.runner import pass_counter
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, locating_row_errors
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.fit.job import Job
from dask_rff.fit.losses import Huber, Loss
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.tabular.backtests import Backtester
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
from dask_rff.tabular.regions.limits import MAX_TASK_ROWS, Limits
from dask_rff.tabular.regions.predictor import MAX_BYTES as MAX_LAYER_BYTES
from dask_rff.tabular.regions.start import add_layers
from dask_rff.tabular.rows import EncodedRows, every_nth
from dask_rff.tabular.split import Split
from dask_rff.tabular.target_transform import ValidationReport
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils.arrays import Array, Matrix

# The documented bounds on the sample. Between them it has 2²⁵ encoded numbers, or 270 MB.
MAX_SAMPLE_ROWS = 500_000
_MIN_SAMPLE_ROWS = 10_000
_SAMPLE_ENTRIES = 2**25
# A longer table has a smaller sample, since its layers do the rest for less, and on every worker.
_LONG_TABLE_SAMPLE_ROWS = 100_000
# It is larger if it would have fewer rows than this without the most common target. Rare classes
# leave too few held-out rows to prove a layer, so the sample has to do more for them.
_MIN_MINORITY_ROWS = 5000
# Layers are chosen on rows that the sample lacks, so a table that has layers must have such rows.
_MAX_SAMPLED_SHARE = 0.9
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

    model: TabularModel
    validation: ValidationReport
    held_out: HeldOutRows
    # A few of the sample's rows, encoded.
    probe_rows: Array


class _SampleFit(NamedTuple):
    sample: PreparedSample
    # It holds the global model, and its backtests.
    calibrator: IntervalCalibrator
    probe_rows: Array
    has_other_rows: bool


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
        max_sampled = self._max_sampled(job)
        # Until y has been read, it may be so uneven that it needs the largest sample.
        n_sampled = self._n_sampled(job, n_rows or max_sampled, minority_share=0)
        kernel_bytes = min(_MAX_KERNEL_BYTES, _KERNEL_BYTES_PER_ROW * n_sampled)
        driver_bytes = _BYTES_PER_ENTRY * n_sampled * job.encoder.width + kernel_bytes
        has_layers = n_sampled != n_rows
        # Until the sample has been read, each column is taken for an axis, and y for one output.
        limits = Limits(n_rows or MAX_TASK_ROWS, job.dataset.X.shape[1], n_outputs=1)
        memory = limits.memory_budget(job.dataset, driver_bytes, has_layers)
        if memory.shortfall:
            raise MemoryError(
                f"Tuning on {n_sampled:,} rows {memory.shortfall}. Use fewer columns."
            )
        plan = job.plan(memory, "float64", self.draws(job), reads=int(has_layers))
        n_components = self.n_components or default_n_components(n_sampled, 1, self.loss)
        layers_size = MAX_LAYER_BYTES if has_layers else None
        return replace(plan, n_components=n_components, max_layers_size=layers_size)

    def draws(self, job: Job) -> list[RowDraw]:
        per_class = _ROWS_PER_CLASS if job.targets.labels else 0
        inputs = (*EVERY_INPUT, "folds")
        # The table's length may be unknown yet. If it proves long, only a part of this is used.
        size = self._max_sampled(job)
        return [RowDraw(size, self.seed, inputs, purpose="tuning", per_class=per_class)]

    def fit_sample(self, job: Job, sample: Sample) -> _SampleFit:
        self._require_time_left()
        [draw] = self.draws(job)
        n_rows = job.dataset.X.shape[0]
        # Rows without weight or without a target are never drawn, and need no layers.
        has_other_rows = n_rows > draw.size and len(sample.rows_by_seed[self.seed]) >= draw.size
        is_lean = False
        if has_other_rows:
            y = sample.raw(sample.rows_by_seed[self.seed][: draw.size], ["y"])["y"]
            draw = replace(draw, size=self._n_sampled(job, n_rows, _minority_share(y)))
            is_lean = n_rows > MAX_SAMPLE_ROWS and draw.size <= _LONG_TABLE_SAMPLE_ROWS
        row_numbers = sample.row_numbers_of(draw)
        with locating_row_errors(row_numbers):
            raw = sample.raw(row_numbers, draw.names)
            prepared = prepare_sample(job, raw, row_numbers, self.loss, self.split)
            del raw
        loss = prepared.transform.loss
        probe_rows = prepared.rows.X[:_PROBE_ROWS].copy()
        split = self._split(prepared, draw)
        training = split.rows[split.training]
        if not has_other_rows:
            # The split holds a sorted copy of the rows. Only layers need them in random order.
            prepared = prepared._replace(rows=training)

        fitter = EnsembleFitter(prepared.encoding, loss, self.seed, self.budget, is_lean)
        with pass_counter(job.options.progress, "Tuning") as report:
            ensemble = self._fit_ensemble(replace(fitter, report=report), split)
            report("backtests")
            backtester = Backtester(fitter, ensemble, training)
            backtest = choose_forecast(backtester, self.split.key_column)
            categories = [] if training.is_classification else backtester.unseen_categories()
        if backtest is not None:
            ensemble = self._with_forecast_scores(ensemble, backtest, loss)
        calibrator = IntervalCalibrator(
            ensemble, prepared.transform, training, backtest, categories
        )
        return _SampleFit(prepared, calibrator, probe_rows, has_other_rows)

    def fit_all_rows(self, fit: _SampleFit) -> TuningResult:
        """Add any layers, and then calibrate and score the finished model."""
        calibrator = fit.calibrator
        ensemble = calibrator.ensemble
        transform = calibrator.transform
        backtest = calibrator.forecast_backtest
        training = calibrator.training_rows
        forecast = None if backtest is None else backtest.forecast
        model = _in_units_of_y(ensemble, forecast, fit.sample)
        if fit.has_other_rows:
            given = ensemble.held_out if self.split.kind == "given" else None
            model, scored = add_layers(model, ensemble, fit.sample, given, self.seed, self.budget)
            # The global model has seen other rows of the groups and periods that layers hold out,
            # so for those splits only its own score is an honest one.
            if scored is not None and self.split.kind in ("random", "given"):
                ensemble = replace(ensemble, held_out=scored.rows, held_out_scores=scored.scores)
                calibrator = replace(calibrator, ensemble=ensemble)

        intervals = tuple(calibrator.calibrate(i) for i in range(len(transform.bounds)))
        model = replace(model, interval_models=intervals)
        rows = ensemble.held_out
        scores = ensemble.held_out_scores
        validation = transform.validation_report(training, rows, scores, self.split.kind)
        reported = every_nth(scores.size, _MAX_HELD_OUT_SCORES)
        held_out = transform.held_out_rows(rows[reported], scores[reported])
        return TuningResult(model, validation, held_out, fit.probe_rows)

    def _max_sampled(self, job: Job) -> int:
        """Return the most rows that a table can have and be fitted wholly in memory."""
        by_memory = _SAMPLE_ENTRIES // (_ASSUMED_WIDTH_PER_COLUMN * job.dataset.X.shape[1])
        by_time = _ROWS_PER_SECOND * self.budget.limit
        return int(min(max(min(by_memory, by_time), _MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS))

    def _n_sampled(self, job: Job, n_rows: int, minority_share: float) -> int:
        """Return the number of rows that the global model is fitted on."""
        max_sampled = self._max_sampled(job)
        if n_rows <= max_sampled:
            return n_rows
        if n_rows > MAX_SAMPLE_ROWS:
            enough = max(
                _LONG_TABLE_SAMPLE_ROWS, _MIN_MINORITY_ROWS / max(minority_share, 1 / n_rows)
            )
            max_sampled = min(max_sampled, int(enough))
        return min(max_sampled, int(_MAX_SAMPLED_SHARE * n_rows))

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


def _minority_share(y: Matrix) -> float:
    """Return the share of the rows whose one target is not its most common value."""
    if y.ndim > 1:
        return 1.0
    codes, _ = pd.factorize(y, use_na_sentinel=False)
    return float(1 - np.bincount(codes).max() / len(y))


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
