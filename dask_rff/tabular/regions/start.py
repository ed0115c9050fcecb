"""Setting up the layers' fit from the global model, and making its result part of that model.

`tabular/method.py` calls `plan_layers` for a table that is longer than its sample.
"""

from dataclasses import dataclass, replace

import numpy as np

from dask_rff.encoding.words import TextColumn
from dask_rff.tabular.ensemble import Ensemble
from dask_rff.tabular.importance import importance_shares
from dask_rff.tabular.model import TabularModel
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.preparation import PreparedSample
from dask_rff.tabular.regions.fitting import STEP_NAME, RegionalFit
from dask_rff.tabular.regions.grids import GridSettings
from dask_rff.tabular.regions.holdout import HoldOut
from dask_rff.tabular.regions.limits import Limits
from dask_rff.tabular.regions.metrics import learn_metrics
from dask_rff.tabular.regions.predictor import Layers
from dask_rff.tabular.regions.rows import RowScorer, ScoredRows, SpanReader
from dask_rff.tabular.regions.search import LayerSearch
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array

# The rows on which the columns are ranked by importance.
_PROBE_ROWS = 300
# A rough model of the time to read and score a row on two cores, which only `time_limit` uses.
_SECONDS_PER_ROW = 2e-6
_SECONDS_PER_LOOKUP = 5e-9
_SECONDS_PER_VALUE = 2e-7


@dataclass(frozen=True, eq=False)
class PlannedLayers:
    """All that is kept of the sample while the layers are fitted."""

    fit: RegionalFit
    # The table's rows over the sample's.
    growth: float

    def added_to(self, model: TabularModel) -> tuple[TabularModel, ScoredRows | None]:
        """Return the model with the layers that help, and any rows that chose them."""
        fitted = self.fit.run()
        if fitted is None:
            return model, None
        model = replace(model, n_passes=fitted.n_passes)
        if fitted.layers:
            projection = self.fit.reader.scorer.projection
            steps = fitted.steps * model.state.scaling.unit
            layers = Layers(projection, tuple(fitted.layers), steps)
            state = model.state.with_more_rows(self.growth)
            model = replace(model, predictor=replace(model.predictor, layers=layers), state=state)
        return model, fitted.held_out


def plan_layers(
    model: TabularModel,
    ensemble: Ensemble,
    sample: PreparedSample,
    validation: EncodedRows | None,
    seed: int,
    budget: TimeBudget,
) -> PlannedLayers | None:
    """Return the fit of the layers, ready to run, or None if there is no time to read the table.

    `model` is the `ensemble` in the units of y, and `validation` holds any rows that the user gave.
    """
    predictor = model.predictor
    cells = predictor.cells
    n_rows = sample.job.dataset.X.shape[0]
    n_lookups = (cells.n_trees + len(cells.grids)) * cells.n_outputs
    row_seconds = _SECONDS_PER_ROW + _SECONDS_PER_LOOKUP * n_lookups
    row_seconds += _SECONDS_PER_VALUE * (sample.encoding.width + cells.n_outputs)
    if not budget.allows(n_rows * row_seconds, STEP_NAME):
        return None

    X = sample.rows.X
    projection, scalings = learn_metrics(X, sample.encoding.plain, ensemble.kernel.length_scales)
    scorer = RowScorer(predictor, model.state, projection)
    inputs = scorer.inputs(X)
    ranks = sample.encoding.ranks
    column_order = np.array(sorted(range(len(ranks)), key=ranks.__getitem__))
    hold_out = HoldOut.learn(sample.request.kind, sample.rows, column_order, n_rows, seed)
    has_text_model = any(isinstance(column, TextColumn) for column in sample.encoding.columns)
    known_grids = [cells.grids[grid] for grid in np.argsort(cells.gains, kind="stable")]
    growth = n_rows / len(sample.rows)
    category_grids = GridSettings.of(predictor, model.state.precision, growth)
    length_scales = ensemble.kernel.length_scales
    importances = importance_shares(predictor, length_scales, X[:_PROBE_ROWS], budget)
    axes_by_column = _axes_by_importance(predictor, importances)

    transform = sample.transform

    def describe(held_out: ScoredRows) -> str:
        score = np.ravel(transform.metric(*held_out))[0]
        return f"held-out {transform.user_loss.metric} {score:.5g}"

    fit = RegionalFit(
        job=sample.job,
        reader=SpanReader(
            scorer, replace(sample.request, validation=None), hold_out, has_text_model
        ),
        sample=inputs,
        search=LayerSearch(n_rows, scalings, axes_by_column, known_grids, category_grids),
        limits=Limits(n_rows, len(cells.axes.axes), cells.n_outputs),
        seed=seed,
        budget=budget,
        given=None if validation is None else ScoredRows(validation, scorer.scores(validation.X)),
        describe=describe,
    )
    return PlannedLayers(fit, growth)


def _axes_by_importance(predictor: TabularPredictor, importances: Array) -> list[list[int]]:
    """Return the axes of each input column that has any, from the most important column down."""
    encoding = predictor.encoding
    axes_of_input: dict[int, list[int]] = {}
    for number, axis in enumerate(predictor.cells.axes.axes):
        position, _ = encoding.sources[axis.column]
        axes_of_input.setdefault(position, []).append(number)
    inputs = sorted(axes_of_input, key=lambda position: -importances[position])
    return [axes_of_input[position] for position in inputs]
