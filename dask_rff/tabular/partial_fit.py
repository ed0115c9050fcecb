"""The steps of `partial_fit`: a self-tuned model takes new rows, and keeps its hyperparameters.

The kernel and the grids each move as far as the new rows outweigh the earlier ones, and the trees
and layers stay as they are. Later rows of a series move its state on, and nothing else. Those of a
table without series move its shared state, and then count at the reference dates. A new category,
which the kernel would mistake for others, gets its effect from a grid of its own.

The earlier rows are gone, so each term knows only roughly how firmly they hold it, and nothing of
the other terms. That is harmless while the new residuals point in all directions. But in a batch of
one class they all point one way, and every grid would take the same step. So each term is held
more firmly, the more *one-sided* a batch is. No batch then counts for more than its rows.
"""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from dask_rff.encoding.categorical_column import CategoricalColumn
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, locating_row_errors
from dask_rff.features.landmarks import local_means
from dask_rff.features.nystrom import NystromFeatures, NystromMap
from dask_rff.fit.job import Job
from dask_rff.fit.losses import ClippedLink, Loss
from dask_rff.numerics.moments import require_weight
from dask_rff.tabular.cells.update import add_empty_grid
from dask_rff.tabular.forecasts.fitting import advanced
from dask_rff.tabular.forecasts.predictor import SeriesForecast
from dask_rff.tabular.forecasts.sources import RowSource
from dask_rff.tabular.grid_passes import N_TERMS, memory_budget, update_grids
from dask_rff.tabular.kernel.glm import design_matrix, update_kernel_glm
from dask_rff.tabular.kernel.selection import MAX_DESIGN_ENTRIES, ROWS_PER_LANDMARK
from dask_rff.tabular.model import TabularModel
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.target_transform import widened_range
from dask_rff.utils.arrays import Array
from dask_rff.utils.warning import warn

# The sample of the new rows has at most this many encoded numbers, or 270 MB.
_MAX_SAMPLE_ENTRIES = 2**25
# One call adds at most this many landmarks, so that a model grows slowly.
_MAX_NEW_LANDMARKS = 256
# A new landmark is more novel, given the old ones, than this quantile of them is given the rest.
_NOVELTY_QUANTILE = 0.99


class _KernelUpdated(NamedTuple):
    job: Job
    model: TabularModel
    one_sidedness: float


@dataclass(frozen=True, eq=False)
class PartialFit:
    """The pipeline's method: a sample of the new rows moves the kernel, and all move the grids."""

    model: TabularModel

    def plan(self, job: Job) -> None:
        shortfall = memory_budget(job, 8 * MAX_DESIGN_ENTRIES).shortfall
        if shortfall is not None:
            raise MemoryError(f"Taking new rows {shortfall}.")

    def draws(self, job: Job) -> list[RowDraw]:
        n_components = self.model.predictor.coef.shape[1]
        size = min(MAX_DESIGN_ENTRIES // n_components, _MAX_SAMPLE_ENTRIES // job.dataset.width)
        return [RowDraw(size, 0, EVERY_INPUT)]

    def fit_sample(self, job: Job, sample: Sample) -> _KernelUpdated:
        model = self.model
        [draw] = self.draws(job)
        job = replace(job, dataset=replace(job.dataset, encoding=model.predictor.encoding))
        drawn = replace(sample, dataset=job.dataset).rows(draw)
        with locating_row_errors(sample.row_numbers_of(draw)):
            rows = model.state.transform_rows(model.predictor.targets, drawn)
        require_weight(rows.weights.sum())

        model, has_new_category = _with_grids_for_new_categories(model, rows.X)
        model = _with_widened_range(model, rows)
        is_sampled = len(drawn.X) == draw.size
        predictor = model.predictor
        if isinstance(predictor.forecast, SeriesForecast):
            n_ignored = predictor.forecast.is_overtaken(rows.X).sum()
            if n_ignored:
                warn(
                    f"{n_ignored:,} of the new rows are ignored, since their series have later "
                    "rows already. Give rows in the order of time, or fit again."
                )
            # A shared state must not take the effect of a new category for a shift of all rows.
            usable = rows[~has_new_category] if predictor.forecast.is_shared else rows
            source = RowSource(job, predictor.targets, model.state, usable, is_sampled)
            forecast = advanced(predictor.forecast, predictor.scores_without_forecast, source)
            predictor = replace(predictor, forecast=forecast)
            rows = replace(rows, weights=rows.weights * ~forecast.has_series_state(rows.X))
        # A full sample stands for all the new rows.
        sampling_weight = job.dataset.X.shape[0] / draw.size if is_sampled else 1
        rows = replace(rows, weights=sampling_weight * rows.weights)
        model = replace(model, predictor=predictor)
        scores = model.state.standardise(predictor.scores(rows.X))
        total_weight = model.state.total_weight + float(rows.weights.sum())
        rows = replace(rows, weights=rows.weights * ~has_new_category)
        one_sidedness = _one_sidedness(model.state.loss, rows, scores)
        model = _with_updated_kernel(model, rows, scores, one_sidedness)
        model = replace(model, state=replace(model.state, total_weight=total_weight))
        return _KernelUpdated(job, model, one_sidedness)

    def fit_all_rows(self, updated: _KernelUpdated) -> TabularModel:
        return update_grids(*updated)


def _one_sidedness(loss: Loss, rows: EncodedRows, scores: Array) -> float:
    """Return the share of the squared gradients that needs no knowledge of which row has which y.

    It is the R² of the gradients on those that the rows would have if they all had the mean y, and
    on a constant. It is 1 if they do all have one y, and near 0 for rows like those of the fit.
    """
    if not rows.weights.any():
        return 0.0
    root_weights = np.sqrt(rows.weights)[:, None]
    mean_Y = np.broadcast_to(np.average(rows.Y, axis=0, weights=rows.weights), scores.shape)
    gradients = root_weights * loss.gradient(rows.Y, scores)
    at_mean = root_weights * loss.gradient(mean_Y, scores)
    explained = 0.0
    for response, regressor in zip(gradients.T, at_mean.T, strict=True):
        design = np.column_stack([root_weights, regressor])
        explained += np.square(design @ np.linalg.lstsq(design, response)[0]).sum()
    return float(explained / (np.square(gradients).sum() or 1.0))


def _with_grids_for_new_categories(model: TabularModel, X: Array) -> tuple[TabularModel, Array]:
    """Give a grid to each column that has new categories. Also return which rows have one."""
    encoding = model.predictor.encoding
    cells = model.predictor.cells
    precision = model.state.precision
    has_new_category = np.zeros(len(X), bool)
    for number, axis in enumerate(cells.axes.axes):
        position, _ = encoding.sources[axis.column]
        source = encoding.columns[position]
        # Where only frequent categories are one-hot, the kernel is used to rows of no category.
        if (
            axis.kind == "exact"
            and isinstance(source, CategoricalColumn)
            and source.has_all_repeated_categories
        ):
            one_hot = [j for j in encoding.columns_of_input(position) if j < encoding.plain.width]
            is_new = ~X[:, one_hot].any(axis=1)
            if is_new.any():
                cells, precision = add_empty_grid(cells, precision, ((number, 0, 0),))
                has_new_category |= is_new
    predictor = replace(model.predictor, cells=cells)
    state = replace(model.state, precision=precision)
    return replace(model, predictor=predictor, state=state), has_new_category


def _with_widened_range(model: TabularModel, rows: EncodedRows) -> TabularModel:
    """Return a regression whose natural range holds the new targets, and whose intervals know X."""
    link = model.predictor.link
    if not isinstance(link, ClippedLink):
        return model
    y = rows.Y * model.state.scaling.unit + model.state.scaling.centre
    interval_models = tuple(
        old.updated(rows.X, rows.weights, widened_range(old.bounds, y[:, old.output]))
        for old in model.interval_models
    )
    lower, upper = np.transpose([new.bounds for new in interval_models])
    predictor = replace(model.predictor, link=ClippedLink(link.inner, lower, upper))
    return replace(model, predictor=predictor, interval_models=interval_models)


def _with_updated_kernel(
    model: TabularModel, rows: EncodedRows, scores: Array, one_sidedness: float
) -> TabularModel:
    """Add landmarks where the rows need them, and move the coefficients towards the rows."""
    old = model.predictor
    state = model.state
    X = rows.X if old.forecast is None else old.forecast.at_reference_dates(rows.X)
    X = X[:, : old.encoding.plain.width]
    old_landmarks = _map_of(model.features).kernel.landmarks
    features = _with_new_landmarks(model.features, X)
    feature_map = _map_of(features)

    change = update_kernel_glm(
        design_matrix(feature_map, X),
        rows.Y,
        rows.weights,
        scores,
        state.loss,
        anchors=design_matrix(feature_map, old_landmarks),
        anchor_weight=state.total_weight / len(old_landmarks),
        stand_in_weight=N_TERMS * one_sidedness * state.total_weight,
        penalty=state.penalty,
    )
    change *= np.reshape(state.scaling.unit, (-1, 1))
    # Of two classes, only the second has coefficients that are fitted.
    fitted = slice(-len(change), None)
    n_new_landmarks = feature_map.n_components - len(old_landmarks)
    raw_coef = np.pad(old.coef, ((0, 0), (0, n_new_landmarks)))
    raw_coef[fitted] += feature_map.raw_coefficients(change[:, :-1])
    intercept = old.intercept.copy()
    intercept[fitted] += change[:, -1]
    return replace(
        model,
        predictor=replace(old, feature_map=feature_map.raw, coef=raw_coef, intercept=intercept),
        features=features,
        coef=scipy.linalg.solve_triangular(feature_map.mixing, raw_coef[fitted].T).T,
    )


def _with_new_landmarks(features: NystromFeatures, X: Array) -> NystromFeatures:
    """Return the map with landmarks added where the new rows lie far from all the old ones."""
    old = _map_of(features)
    X = X[: ROWS_PER_LANDMARK * _MAX_NEW_LANDMARKS]
    n_candidates = len(X) // ROWS_PER_LANDMARK
    if n_candidates < 2:
        return features
    means = np.unique(local_means(X, n_candidates, old.kernel.gamma, old.kernel.scale), axis=0)
    # Novelty is the kernel's variance at a point, conditional on the other landmarks.
    old_novelty = 1 / np.square(old.mixing).sum(axis=1)
    novelty = 1 - np.square(old.transform(means)).sum(axis=1)
    is_novel = novelty > np.quantile(old_novelty, _NOVELTY_QUANTILE)
    if not is_novel.any():
        return features
    landmarks = np.vstack([old.kernel.landmarks, means[is_novel]])
    features = copy.copy(features).set_params(landmarks=landmarks, n_components=len(landmarks))
    feature_map = replace(old, kernel=replace(old.kernel, landmarks=landmarks), root=None)
    return features._store_fit(feature_map, features._encoder)


def _map_of(features: NystromFeatures) -> NystromMap:
    assert isinstance(features._map, NystromMap)
    return features._map
