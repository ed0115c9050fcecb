"""The steps of a self-tuning fit, as `fit/pipeline.py` runs them. Start reading here.

On a sample, which for a short table is all of it, on the driver:

1. `preparation.py` finishes the encoding and transforms the targets.
2. `split.py` says which rows are held out.
3. `ensemble.py` fits the kernel, the trees and the grids.
4. `forecasts/` extends the model to later dates, and `backtests.py` tries unseen categories.

If the table has more rows, `regions/` then adds layers that are fitted on all of them, in tasks.
Last, `intervals/` calibrates the prediction intervals.
"""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dask_rff.engine.memory import Budget
from dask_rff.engine.runner import pass_counter
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, locating_row_errors
from dask_rff.engine.sampling_scan import is_among_first_of_class
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.fit.job import Job
from dask_rff.fit.losses import Huber, Loss
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.inputs.frames import has_date_columns
from dask_rff.tabular.backtests import Backtester
from dask_rff.tabular.ensemble import Ensemble, EnsembleFitter
from dask_rff.tabular.forecasts.fitting import ForecastFitter
from dask_rff.tabular.forecasts.sources import N_SERIES_READS, RowSource
from dask_rff.tabular.forecasts.validation import FittedForecast, fit_forecast
from dask_rff.tabular.held_out import HeldOutRows
from dask_rff.tabular.importance import importance_shares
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
from dask_rff.tabular.regions.start import PlannedLayers, plan_layers
from dask_rff.tabular.rows import every_nth
from dask_rff.tabular.sample_size import (
    MAX_ROWS_PER_CLASS,
    SampleSize,
    costliest_class_counts,
    is_lean,
    label_counts,
    minority_share,
    text_length,
)
from dask_rff.tabular.split import Split
from dask_rff.tabular.target_transform import ValidationReport, check_number_of_classes
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils.arrays import Array

# The sample of given validation rows is at most a quarter as large.
_TRAINING_ROWS_PER_VALIDATION_ROW = 4
# The rows on which importances are estimated.
_PROBE_ROWS = 2000
# The documented limit on the rows times outputs of `held_out_`.
_MAX_HELD_OUT_SCORES = 2**16


@dataclass(frozen=True, eq=False)
class TuningResult:
    """A fitted model, with what its estimator reports of the fit."""

    model: TabularModel
    validation: ValidationReport
    held_out: HeldOutRows
    importances: Array


class _Costs(NamedTuple):
    n_sampled: int
    has_layers: bool
    memory: Budget


class _SampleFit(NamedTuple):
    # The global model, its forecast, and what its intervals will be calibrated on.
    model: TabularModel
    forecast: FittedForecast
    calibrator: IntervalCalibrator
    # The scores (P) of the best constant for the training rows.
    constant: Array
    probe_rows: Array
    layers: PlannedLayers | None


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
        # Unread classes may be as many as are allowed, but only a certain shortfall is refused.
        self._require_memory(job, job.n_outputs or 2)
        candidates = (
            [job.n_outputs] if job.n_outputs else costliest_class_counts(job.dataset.n_rows)
        )
        costs = [self._costs(job, candidate) for candidate in candidates]
        memory = max((cost.memory for cost in costs), key=lambda memory: memory.peak_bytes)
        has_layers = any(cost.has_layers for cost in costs)
        may_have_series = not job.targets.labels and has_date_columns(job.dataset.X)
        n_reads = has_layers * (1 + N_SERIES_READS * may_have_series)
        plan = job.plan(memory, "float64", self.draws(job), reads=n_reads)
        n_sampled = max(cost.n_sampled for cost in costs)
        n_components = self.n_components or default_n_components(n_sampled, 1, self.loss)
        layers_size = MAX_LAYER_BYTES if has_layers else None
        return replace(plan, n_components=n_components, max_layers_size=layers_size)

    def draws(self, job: Job) -> list[RowDraw]:
        per_class = MAX_ROWS_PER_CLASS if job.targets.labels else 0
        inputs = (*EVERY_INPUT, "folds")
        # The table's length and its classes may be unknown yet, so only a part of this may be used.
        size = self._sample_size(job, job.n_outputs or 2).max_rows
        return [RowDraw(size, self.seed, inputs, purpose="tuning", per_class=per_class)]

    def fit_sample(self, job: Job, sample: Sample) -> _SampleFit:
        self._require_time_left()
        [draw] = self.draws(job)
        row_numbers, has_other_rows = self._rows_to_fit(job, sample)
        has_lean_fit = has_other_rows and is_lean(job.dataset.X.shape[0], len(row_numbers))
        with locating_row_errors(row_numbers):
            raw = sample.raw(row_numbers, draw.names)
            prepared = prepare_sample(job, raw, row_numbers, self.loss, self.split, self.budget)
            del raw
        loss = prepared.transform.loss
        probe_rows = prepared.rows.X[:_PROBE_ROWS].copy()
        split = self._split(prepared, draw)
        training = split.rows[split.training]
        if not has_other_rows:
            # The split holds a sorted copy of the rows. Only layers need them in random order.
            prepared = prepared._replace(rows=training)

        fitter = EnsembleFitter(prepared.encoding, loss, self.seed, self.budget, has_lean_fit)
        with pass_counter(job.options.progress, "Tuning") as report:
            ensemble = replace(fitter, report=report).fit(split, self.n_components)
            model = _in_units_of_y(ensemble, prepared)
            report("backtests")
            backtester = Backtester(fitter, ensemble, training)
            targets = model.predictor.targets
            source = RowSource(prepared.job, targets, model.state, prepared.rows, has_other_rows)
            forecaster = ForecastFitter(prepared.encoding, source, self.seed, self.budget)
            forecast = fit_forecast(forecaster, backtester, prepared)
            categories = [] if training.is_classification else backtester.unseen_categories()
        layers = None
        if has_other_rows:
            given = ensemble.held_out if self.split.kind == "given" else None
            layers = plan_layers(model, ensemble, prepared, given, self.seed, self.budget)
        calibrator = IntervalCalibrator(ensemble, prepared.transform, forecast.forecast, categories)
        constant = loss.best_constant(training.Y, training.weights)
        return _SampleFit(model, forecast, calibrator, constant, probe_rows, layers)

    def fit_all_rows(self, fit: _SampleFit) -> TuningResult:
        """Add any layers and the forecast, and then calibrate and score the finished model."""
        ensemble = fit.calibrator.ensemble
        transform = fit.calibrator.transform
        model = fit.model
        rows = ensemble.held_out
        scores = ensemble.held_out_scores
        if fit.layers is not None:
            model, scored = fit.layers.added_to(model)
            # The global model has seen other rows of the groups and periods that layers hold out,
            # so for those splits only its own score is an honest one.
            if scored is not None and self.split.kind in ("random", "given"):
                rows, scores = scored
        length_scales = ensemble.kernel.length_scales
        importances = importance_shares(model.predictor, length_scales, fit.probe_rows, self.budget)

        forecast, backtest = fit.forecast
        model = replace(model, predictor=replace(model.predictor, forecast=forecast))
        if forecast is not None and self.split.kind == "given":
            forecast_scores = model.state.standardise(model.predictor.scores(rows.X))
            scores = np.where(forecast.is_future(rows.X)[:, None], forecast_scores, scores)
        ensemble = replace(ensemble, held_out=rows, held_out_scores=scores)
        intervals = replace(fit.calibrator, ensemble=ensemble).calibrate_all(self.budget)
        model = replace(model, interval_models=intervals)

        if backtest is not None:
            rows = backtest.rows
            scores = model.state.standardise(backtest.scores)
        validation = transform.validation_report(fit.constant, rows, scores, self.split.kind)
        if backtest is not None and backtest.naive is not None:
            naive_scores = transform.scores_of_predictions(backtest.naive)
            validation["naive"] = transform.metric(rows, naive_scores)
        reported = every_nth(scores.size, _MAX_HELD_OUT_SCORES)
        held_out = transform.held_out_rows(rows[reported], scores[reported])
        return TuningResult(model, validation, held_out, importances)

    def _sample_size(self, job: Job, n_outputs: int) -> SampleSize:
        return SampleSize(job.dataset.X.shape[1], n_outputs, self.budget.limit)

    def _costs(self, job: Job, n_outputs: int) -> _Costs:
        size = self._sample_size(job, n_outputs)
        n_rows = job.dataset.n_rows
        # Until y has been read, it may be so uneven that it needs the largest sample.
        n_sampled = size.n_sampled(n_rows or size.max_rows, minority_share=0)
        has_layers = n_sampled != n_rows
        # Until the sample has been read, each column is taken for an axis.
        limits = Limits(n_rows or MAX_TASK_ROWS, size.n_columns, n_outputs)
        driver_bytes = size.driver_bytes(n_sampled, job.encoder.width)
        return _Costs(
            n_sampled, has_layers, limits.memory_budget(job.dataset, driver_bytes, has_layers)
        )

    def _require_memory(self, job: Job, n_outputs: int) -> None:
        if job.targets.labels:
            check_number_of_classes(n_outputs, n_rows=None)
        n_sampled, _, memory = self._costs(job, n_outputs)
        if memory.shortfall:
            raise MemoryError(
                f"Tuning on {n_sampled:,} rows {memory.shortfall}. Use fewer columns or outputs."
            )

    def _rows_to_fit(self, job: Job, sample: Sample) -> tuple[Array, bool]:
        """Return the numbers of the global model's rows, and whether the table has others."""
        y = sample.values["y"]
        n_outputs = job.n_outputs
        if n_outputs is None:
            n_outputs = max(len(label_counts(y)), 2)
            self._require_memory(job, n_outputs)
        size = replace(
            self._sample_size(job, n_outputs), text_length=text_length(sample.values["X"])
        )
        n_rows = job.dataset.X.shape[0]
        # Rows without weight or without a target are never drawn, and need no layers.
        drawn = sample.rows_by_seed[self.seed]
        if n_rows <= size.max_rows or len(drawn) < size.max_rows:
            return drawn, False
        drawn_y = sample.raw(drawn[: size.max_rows], ["y"])["y"]
        drawn = drawn[: size.n_sampled(n_rows, minority_share(drawn_y))]
        if job.targets.labels:
            class_rows = sample.row_numbers[is_among_first_of_class(y, size.rows_per_class)]
            drawn = np.append(drawn, np.setdiff1d(class_rows, drawn))
        return drawn, True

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
        encoding = prepared.encoding
        columns_by_input = map(encoding.columns_of_input, range(len(encoding.columns)))
        rows = prepared.rows.without_duplicates(columns_by_input)
        return Split.of(self.split.kind, rows, validation)


def _in_units_of_y(ensemble: Ensemble, sample: PreparedSample) -> TabularModel:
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
    linear = None if ensemble.linear is None else ensemble.linear.times(units)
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
        predictor=TabularPredictor(**vars(kernel), cells=cells, forecast=None, linear=linear),
        features=features,
        coef=coef,
        state=state,
        huber_delta=None if delta is None else np.squeeze(delta)[()],
    )
