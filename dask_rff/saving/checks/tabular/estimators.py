"""Load-time checks of what a self-tuning model (`tabular/`) keeps beside its predictor.

That is its prediction intervals, its held-out rows and its state for `partial_fit`. `load` runs
each check on every object of the class for which it is registered (see `base.py`). A *layout* check
sees only types, shapes and scalars, and an *entry* check sees the values in the arrays.

A *grid* crosses the bins of a few columns, and a *cell* is one combination that holds rows.
"""

from dataclasses import fields

from dask_rff.fit.estimator import Classifier, Regressor
from dask_rff.fit.losses import Huber
from dask_rff.fit.predictor import Predictor
from dask_rff.saving.checks.base import (
    entry_check,
    layout_check,
    require,
    require_array,
    require_optional_array,
    require_per_output,
    require_positions,
    require_positive,
    require_type,
)
from dask_rff.saving.checks.estimators import has_fitted_fields, require_fitted
from dask_rff.saving.checks.maps import require_input_width
from dask_rff.tabular.base import AutoModel
from dask_rff.tabular.held_out import HeldOutRows, HeldOutSummary
from dask_rff.tabular.intervals.predictor import (
    ConformalMultiples,
    FutureDateCalibration,
    IntervalModel,
    PointMasses,
    ResidualQuantiles,
    UnseenCategoryCalibration,
)
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils.arrays import Array


@layout_check(ConformalMultiples)
def _multiples(multiples: ConformalMultiples) -> None:
    shape = require_array("the coverages of intervals", multiples.coverages, (None,))
    require_array("the lower multiples of intervals", multiples.below, shape)
    require_array("the upper multiples of intervals", multiples.above, shape)


@layout_check(ResidualQuantiles)
def _quantiles(quantiles: ResidualQuantiles) -> None:
    [n_probabilities] = require_array("the probabilities of quantiles", quantiles.levels, (None,))
    [n_scales] = require_array("the scales of quantiles", quantiles.log_scales, (None,))
    require_array("the quantiles", quantiles.table, (n_scales, n_probabilities))
    require(quantiles.table.size, "there are no quantiles")


@layout_check(PointMasses)
def _point_masses(masses: PointMasses) -> None:
    [n_bins] = require_array("the predictions of point masses", masses.predictions, (None,))
    require(n_bins, "there are no point masses")
    require_array("the point masses", masses.shares, (n_bins, 2))


@layout_check(UnseenCategoryCalibration)
def _unseen_categories(unseen: UnseenCategoryCalibration) -> None:
    require_array("the known categories", unseen.known_codes, (None,))


@entry_check(UnseenCategoryCalibration)
def _known_categories(unseen: UnseenCategoryCalibration) -> None:
    require(
        unseen.known_codes[-1:].tolist() == [float("inf")],
        "the known categories lack their end mark",
    )


@layout_check(FutureDateCalibration)
def _future_dates(calibration: FutureDateCalibration) -> None:
    require(calibration.growth, "intervals lack their growth with time")


@layout_check(IntervalModel)
def _interval_model(model: IntervalModel) -> None:
    [n_columns] = require_array("the factors of an interval model", model.column_factors, (None,))
    [n_knots] = require_array("the knots of an interval model", model.prediction_knots, (None,))
    require(n_knots, "an interval model has no knots")
    require_input_width(model.scale_model.feature_map, n_columns + 1)
    require(model.scale_model.encoding is None, "an interval model has an encoding")


@layout_check(HeldOutRows)
def _held_out_rows(rows: HeldOutRows) -> None:
    n_rows, n_outputs = require_array("the held-out predictions", rows.predictions, (None, None))
    require_array("the held-out weights", rows.weights, (n_rows,))
    if rows.y.ndim == 1:
        require_array("the held-out labels", rows.y, (n_rows,), "iu")
    else:
        require_array("the held-out targets", rows.y, (n_rows, n_outputs))


@entry_check(HeldOutRows)
def _held_out_labels(rows: HeldOutRows) -> None:
    if rows.y.ndim == 1:
        require_positions("a held-out label", rows.y.tolist(), rows.predictions.shape[1])


@layout_check(HeldOutSummary)
def _held_out_summary(summary: HeldOutSummary) -> None:
    shape = require_array("the held-out counts", summary.n_rows, (None, None), "iu")
    for field in fields(summary):
        require_array(f"the held-out {field.name}", getattr(summary, field.name), shape, "fiu")


@layout_check(AutoModel)
def _auto_model(model: AutoModel) -> None:
    if not has_fitted_fields(model):
        return
    is_classifier = hasattr(model, "predict_proba")
    best = model.best_estimator_
    require_fitted("best_estimator_", best, Classifier if is_classifier else Regressor)
    predictor = best._predictor
    require(predictor.encoding is not None, "a self-tuned model has no encoding")
    require_array("feature_importances_", model.feature_importances_, (best.n_features_in_,))
    for key in ("score", "constant"):
        require_type(f"the validation's {key}", model.validation_[key], float | list[float])
    require_type("the validation's size", model.validation_["n_rows"], int)
    require_type("the validation's metric", model.validation_["metric"], str)
    require_type("cut_short_", getattr(model, "cut_short_", []), list[str])
    if not is_classifier:
        _check_interval_models(model._interval_models, predictor)
    # A model of saved-model format 2 has no cells, and none of the following.
    if isinstance(predictor, TabularPredictor):
        _check_warm_start(model._warm_start, predictor)
        _check_held_out(model, predictor)


def _check_interval_models(models: tuple[IntervalModel, ...], predictor: Predictor) -> None:
    require_type("the interval models", models, tuple[IntervalModel, ...])
    outputs = [model.output for model in models]
    require(outputs == list(range(predictor.n_outputs)), "an output lacks its interval model")
    assert predictor.encoding is not None
    for model in models:
        require_input_width(predictor.feature_map, len(model.column_factors))
        columns = [entry.column for entry in model.extrapolations]
        require_positions("a column of wider intervals", columns, predictor.encoding.width)


def _check_warm_start(state: WarmStartState, predictor: TabularPredictor) -> None:
    require_type("the state for partial_fit", state, WarmStartState)
    cells = predictor.cells
    scaling = state.scaling
    precision = state.precision
    n_outputs = cells.n_outputs
    n_grids = len(cells.grids)
    require_positive("the mean weight", state.mean_weight)
    require_positive("the total weight", state.total_weight)
    require_array("the mean response", scaling.mean, (n_outputs,))
    require_per_output("the centre of the responses", scaling.centre, n_outputs)
    require_per_output("the unit of the responses", scaling.unit, n_outputs)
    require(scaling.classes == predictor.targets.classes, "the classes do not match")
    require((scaling.classes is None) == (scaling.class_weights is None), "weights are lost")
    require_optional_array("the class weights", scaling.class_weights, (predictor.n_outputs,))
    if isinstance(state.loss, Huber):
        require_per_output("Huber's delta", state.loss.delta, n_outputs)
    require_array("the precision of the cells", precision.cells, (len(cells.keys), n_outputs))
    require_array("the prior precision of the grids", precision.priors, (n_grids, n_outputs))
    require_array(
        "the counts of cells with one or two rows",
        precision.singletons_and_doubletons,
        (n_grids, 2),
        "fiu",
    )


def _check_held_out(model: AutoModel, predictor: Predictor) -> None:
    by_output: Array
    if hasattr(model, "_held_out"):
        require_type("held_out_", model._held_out, HeldOutRows)
        require((model._held_out.y.ndim == 1) == predictor.targets.labels, "held_out_ is unlike y")
        by_output = model._held_out.predictions.T
    else:
        require_type("held_out_summary_", model._held_out_summary, HeldOutSummary)
        by_output = model._held_out_summary.n_rows
    require(len(by_output) == predictor.n_outputs, "the held-out rows have other outputs")
