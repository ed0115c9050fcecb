"""From the raw rows of the sample to the encoded rows that a self-tuning model is fitted on.

The pipeline has already fitted a `TableEncoder`. This step adds what needs the targets or the
larger sample: numeric ids as categories, models of free text, and the codes of trees and grids.
"""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.encoding import column_values as cells
from dask_rff.encoding.estimator import EncoderSpec
from dask_rff.encoding.fitting import require_columns
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.rows import Rows, checked_weights
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, draw_sample, locating_row_errors
from dask_rff.fit.job import Job
from dask_rff.fit.losses import Huber, Loss, Squared
from dask_rff.fit.training_rows import TrainingRows
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.raw import RawRows, as_text
from dask_rff.linear.glm.hyperparameters import choose_hyperparameters
from dask_rff.linear.glm.method import prepare_rows
from dask_rff.linear.glm.objective import GLMProblem
from dask_rff.numerics.cleaning import clip_outliers
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.trials import trial_responses
from dask_rff.tabular.columns.codes import CodedEncoding
from dask_rff.tabular.columns.identifiers import with_identifiers_as_categories
from dask_rff.tabular.columns.row_numbers import without_row_numbers
from dask_rff.tabular.columns.text import with_text_models
from dask_rff.tabular.columns.z_scores import with_z_scores_if_useful
from dask_rff.tabular.forecasts.identification import SeriesColumns, find_series
from dask_rff.tabular.kernel.selection import Kernel
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.split import SplitKind
from dask_rff.tabular.target_transform import TargetTransform
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array, Matrix, RowError

# Ids and free text are judged against the indicators of at most this many classes.
_MAX_SCREENING_CLASSES = 32
# Huber's delta comes from the held-out residuals of a small kernel on this many rows.
_DELTA_ROWS = 3000
_DELTA_COMPONENTS = 256


@dataclass(frozen=True, eq=False)
class SplitRequest:
    """How the user asked for rows to be held out."""

    kind: SplitKind = "random"
    # The input column that holds the groups or times. If None, they are the job's input "folds".
    key_column: int | None = None
    # The rows of `validation=`, for the kind "given".
    validation: Dataset | None = None
    # How the times are written, once the sample has shown it. Every span must read them alike.
    time_format: ColumnFormat | None = None
    # For the kind "time", the input columns that `groups=` named as those of the series.
    series_columns: tuple[int, ...] | None = None

    @property
    def time_column(self) -> int | None:
        return self.key_column if self.kind == "time" else None

    def with_time_format(self, X: Matrix, folds: Matrix) -> Self:
        """Return the request with the format of any times, from these raw rows."""
        if self.kind != "time":
            return self
        time_format = cells.infer_format(self._key_values(X, folds), "time", None)
        # Text that is no date must be a number, or else it is refused by name.
        if time_format.family == "text":
            time_format = ColumnFormat("number")
        return replace(self, time_format=time_format)

    def keys(self, X: Matrix, folds: Matrix) -> Array | None:
        """Return the time, or a hash of the group, of each raw row if the split has them."""
        if self.kind == "groups":
            names = as_text(self._key_values(X, folds)).fill_null("")
            return pd.util.hash_array(names.to_numpy(zero_copy_only=False))
        if self.time_format is not None:
            return _read_times(self._key_values(X, folds), self.time_format)
        return None

    def _key_values(self, X: Matrix, folds: Matrix) -> pa.Array:
        if self.key_column is not None:
            return RawRows.of(X).columns[self.key_column]
        [values] = RawRows.of(pd.DataFrame({self.kind: folds})).columns
        return values


class PreparedSample(NamedTuple):
    # The job with its final encoding, which is also `encoding`.
    job: Job
    encoding: CodedEncoding
    transform: TargetTransform
    # The rows whose weight is above zero, class weights included.
    rows: EncodedRows
    # The mean weight of a row, over those that the user gave a weight above zero.
    mean_weight: float
    request: SplitRequest
    # The columns that seem to make series of the rows, if any do.
    series: SeriesColumns | None


def prepare_sample(
    job: Job,
    raw: dict[str, Matrix],
    row_numbers: Array,
    loss: Loss,
    request: SplitRequest,
    budget: TimeBudget,
) -> PreparedSample:
    """Finish the encoding and transform the targets. `raw` holds each input's sampled rows."""
    weights = checked_weights(raw.get("sample_weight", np.ones(raw["X"].shape[0])))
    require_weight(weights.sum())
    request = request.with_time_format(raw["X"], raw.get("folds"))
    keys = request.keys(raw["X"], raw.get("folds"))
    groups = keys if request.kind == "groups" else None
    job, encoding, X, series = _encode(job, raw, weights, request, groups, budget)

    block = prepare_rows(job.targets, loss, Rows(X, raw["y"], weights))
    if isinstance(loss, Huber):
        loss = _with_huber_delta(loss, block, encoding)
    time_codes = encoding.columns_of_part("time")
    transform = TargetTransform.of(loss, block, block.X[:, time_codes])
    Y, fitted_weights = transform.scaling.encode(block)

    # `prepare_rows` has dropped the rows of weight zero, and a class weight may zero others.
    is_weighted = weights > 0
    keys = None if keys is None else keys[is_weighted]
    rows = EncodedRows(
        block.X, Y, fitted_weights, job.targets.labels, keys, row_numbers[is_weighted]
    )
    if not fitted_weights.all():
        rows = rows[np.flatnonzero(fitted_weights)]
    return PreparedSample(
        job, encoding, transform, rows, float(fitted_weights.mean()), request, series
    )


def read_validation_rows(sample: PreparedSample, validation: Dataset, draw: RowDraw) -> EncodedRows:
    """Read a sample of the given validation rows, and encode it as the training rows were."""
    job, encoding, transform = sample.job, sample.encoding, sample.transform
    draw = RowDraw(draw.size, draw.seed, EVERY_INPUT)
    drawn = draw_sample(replace(validation, encoding=encoding), [draw], job.runner)
    row_numbers = drawn.row_numbers_of(draw)
    targets = replace(job.targets, classes=transform.scaling.classes)
    try:
        with locating_row_errors(row_numbers):
            block = prepare_rows(targets, transform.user_loss, drawn.rows(draw))
    except ValueError as error:
        raise ValueError(f"In the validation rows: {error}") from None
    Y, weights = transform.scaling.encode(block)
    return EncodedRows(block.X, Y, weights, job.targets.labels, row_numbers=row_numbers)


def _encode(
    job: Job,
    raw: dict[str, Matrix],
    weights: Array,
    request: SplitRequest,
    groups: Array | None,
    budget: TimeBudget,
) -> tuple[Job, CodedEncoding, Array, SeriesColumns | None]:
    """Return the job with the final encoding, that encoding, the encoded sample and its series."""
    time_column = request.time_column
    Y = trial_responses(raw["y"], job.targets, _MAX_SCREENING_CLASSES)
    encoder = copy.copy(job.encoder.encoder)
    plain = without_row_numbers(encoder._encoding, raw["X"], Y, time_column)
    plain = with_identifiers_as_categories(plain, raw["X"], Y[:, 0], time_column)
    plain, text_scores = with_text_models(plain, raw["X"], Y, weights, groups, budget)
    require_columns(plain, len(weights))
    encoder._fitted_encoding = plain

    encoding = CodedEncoding.of(plain, raw["X"], time_column)
    encoding = with_z_scores_if_useful(encoding, raw["X"], Y, weights, budget)
    series = None if job.targets.labels else _series_columns(job, encoding, raw["X"], request)
    if series is not None:
        encoding = encoding.with_keys(series.keys)
    X = encoding(raw["X"])
    # The rows that a text model was fitted on take its out-of-fold scores.
    for position, scores in text_scores.items():
        columns = [column for column in encoding.columns_of_input(position) if column < plain.width]
        X[: len(scores), columns] = scores
    dataset = replace(job.dataset, encoding=encoding)
    job = replace(job, dataset=dataset, encoder=EncoderSpec(plain.width, encoder))
    return job, encoding, X, series


def _series_columns(
    job: Job, encoding: CodedEncoding, X: Matrix, request: SplitRequest
) -> SeriesColumns | None:
    if request.series_columns is None:
        return find_series(encoding, X, job.dataset.X.shape[0], request.time_column)
    if (request.time_column, "time") not in encoding.codes:
        return None
    assert request.time_column is not None
    return SeriesColumns(request.time_column, request.series_columns, is_named=True)


def _with_huber_delta(loss: Huber, block: TrainingRows, encoding: CodedEncoding) -> Loss:
    """Return the Huber loss with its delta chosen as `KernelRegressor` would choose it."""
    subset = block.subset(np.arange(min(len(block.y), _DELTA_ROWS)))
    subset = subset._replace(X=subset.X[:, : encoding.plain.width])
    rows = EncodedRows(subset.X, clip_outliers(subset.y), subset.weights, is_classification=False)
    kernel = Kernel.learn(rows, encoding.plain.ranks, Squared(), _DELTA_COMPONENTS)
    return choose_hyperparameters(
        GLMProblem(loss, 1.0), kernel.feature_map, subset, len(block.y)
    ).loss


def _read_times(values: pa.Array, column_format: ColumnFormat) -> Array:
    if column_format.family == "date":
        times = cells.read_dates(values, "time", column_format)[0]
    else:
        times = cells.read_numbers(values, "time", column_format)
    if np.isnan(times).any():
        row = int(np.isnan(times).argmax())
        raise RowError("time has a missing value", row, "Every row needs one.")
    return times
