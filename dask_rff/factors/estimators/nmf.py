"""`NMF`: non-negative matrix factorisation without covariates.

The Q columns of the basis W are the *parts*, and B holds each row's *amount* of each part. Only W
is kept: `transform` finds the amounts of any rows for it. The fit is in `from_rows/`.

There are N rows and P columns of Y.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_dataset
from dask_rff.engine.passes import count_rows
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Progress, Runner, checked_progress
from dask_rff.factors.basis import row_shares
from dask_rff.factors.estimators.counts import CountsMixin, CountTask, batch_inputs
from dask_rff.factors.estimators.inputs import Batches, ColumnMatch, select_layer, split_batch
from dask_rff.factors.estimators.parts import LOSSES
from dask_rff.factors.from_rows import squared
from dask_rff.factors.from_rows.method import TASK_SIZE, PlainMethod
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.factors.from_rows.scores import explained_deviance, explained_variance
from dask_rff.features.routes.options import Options
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.fit.plan import Plan
from dask_rff.inputs.annotated import is_annotated
from dask_rff.inputs.columns import open_named, records_as_frame, split_table
from dask_rff.inputs.opening import Input, open_input
from dask_rff.inputs.schema import Estimator
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Names
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as


def _shares(amounts: Callable[[Rows], Array], rows: Rows) -> Array:
    return row_shares(amounts(rows))


@saved_as("NMF", "loss_")
class NMF(CountsMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Y ≈ B W', with amounts B (N×Q) and a basis W (P×Q) that are at least 0.

    Y may be sparse, which it then stays, and NaN in it is a missing entry. The model is fitted on a
    sample of 5,000 to 50,000 rows, and then by up to eight passes over any others.

    The columns of new rows are matched by name, in any order. Unknown ones are ignored, and with
    only some of the fitted ones there is a warning.

    Parameters
    ----------
    rank : "auto" or int
        Q. "auto" takes the rank, up to 30, that best predicts held-out entries.
    loss : "squared" or "poisson"
        Σ w (y - m)², or for counts Σ w (m - y log m), over the observed entries y. Here m is the
        entry of B W', and w the weight of its row.
    dispersion : "auto" or None
        For counts, "auto" divides each column's loss by its estimated dispersion, and limits the
        weight of very deep rows. None gives the plain Poisson loss.
    n_init : int
        Starts to try. The lowest objective wins, and the others give `stability_`.
    tol, max_iter : float and int
        Stop once five steps lower the objective by less than the fraction `tol` / 10, or after
        `max_iter` steps.
    random_state : int
    progress : "auto" or bool

    Attributes
    ----------
    basis_ : array of P×Q, whose columns sum to 1
    rank_ : int
    rank_curve_ : pandas.Series
        With rank="auto", the held-out error at each rank.
    dispersion_ : array of P
        For counts, each column's variance over its mean, and at least 1.
    whole_counts_ : bool
        Whether the counts were whole numbers. New rows must then be so too.
    batches_, batch_effects_ : arrays of K and K×P
        The labels of any batches, and each one's factor for the mean of each column.
    stability_ : array of Q
        With several starts, each part's mean correlation with its match in the others.
    objective_, objective_history_, n_iter_, converged_
        For the Poisson loss, the objective is half the weighted deviance.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import NMF
    >>> amounts = np.random.default_rng(0).exponential(100, (300, 2))
    >>> Y = np.random.default_rng(1).poisson(amounts @ [[3, 1, 0, 0], [0, 0, 1, 2]])
    >>> model = NMF(loss="poisson").fit(Y)
    >>> model.rank_, model.top_features(1).to_numpy().tolist()
    (2, [[0, 3]])
    """

    loss_: str

    def __init__(
        self,
        rank: int | str = "auto",
        *,
        loss: str = "squared",
        dispersion: str | None = "auto",
        n_init: int = 1,
        tol: float = 1e-4,
        max_iter: int = 5000,
        random_state: Any = 0,
        progress: Progress = "auto",
    ) -> None:
        self.rank = rank
        self.loss = loss
        self.dispersion = dispersion
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.progress = progress

    @atomic
    def fit(
        self,
        Y: Data,
        y: object = None,
        sample_weight: Data = None,
        *,
        batch: Data = None,
        layer: str | None = None,
        checkpoint: Any = None,
    ) -> Self:
        """Find the basis.

        Parameters
        ----------
        Y : table, path, AnnData or array of N×P
        y : ignored
        sample_weight : N, or the name of a column of Y or of its obs, optional
        batch : N labels, or the name of a column of Y or of its obs, optional
            For counts. Each batch gets a factor for each column, which is learnt with the parts.
        layer : str, optional
            The layer of an AnnData to take in place of its X, or "raw".
        checkpoint : path or URL, optional
            A folder from which the passes resume.

        Returns
        -------
        self
        """
        job, method, rows, batches = self._open_job(Y, sample_weight, batch, layer, checkpoint)
        self._replace_fitted_attributes(run(job, method))
        self.loss_ = self.loss
        self._keep_batches(batches)
        self._set_schema(rows.values.shape[1], rows.names, rows.table_format)
        return self

    def plan(
        self, Y: Data, sample_weight: Data = None, *, batch: Data = None, layer: str | None = None
    ) -> Plan:
        """Return what the fit will cost. Reads no rows of Y, unless their number is unknown."""
        job, method, _, _ = self._open_job(Y, sample_weight, batch, layer)
        return method.plan(job)

    def transform(self, Y: Data, *, batch: Data = None, layer: str | None = None) -> Any:
        """Return each row's amount of each part (N×Q), in the units of Y; lazy for a lazy Y.

        `batch` and `layer` are as for `fit`. The effects of a batch that the fit did not have are
        estimated from up to 2,000 of its rows.
        """
        rows, dataset, task = self._open_new_rows(Y, None, batch, layer)
        # This refuses a choice of `set_output` that would gather a lazy Y.
        self._output_kind(rows)
        return map_dataset(dataset, task.amounts, self.rank_, TASK_SIZE)

    def memberships(self, Y: Data, *, batch: Data = None, layer: str | None = None) -> Any:
        """Return each row's share in each part (N×Q), which is uniform for a row of zeros."""
        _, dataset, task = self._open_new_rows(Y, None, batch, layer)
        return map_dataset(dataset, partial(_shares, task.amounts), self.rank_, TASK_SIZE)

    def clusters(self, Y: Data, *, batch: Data = None, layer: str | None = None) -> Any:
        """Return the part in which each row has its largest membership; lazy for a lazy Y."""
        return self.memberships(Y, batch=batch, layer=layer).argmax(axis=1)

    def fit_transform(
        self,
        Y: Data,
        y: object = None,
        sample_weight: Data = None,
        *,
        batch: Data = None,
        layer: str | None = None,
        checkpoint: Any = None,
    ) -> Any:
        """`fit`, and then `transform` of the same rows."""
        self.fit(Y, y, sample_weight, batch=batch, layer=layer, checkpoint=checkpoint)
        return self.transform(Y, batch=batch, layer=layer)

    def inverse_transform(self, amounts: Data) -> Any:
        """Return B W' (N×P) for amounts B (N×Q), without batch effects; lazy for a lazy B."""
        check_is_fitted(self)
        B = open_input(amounts).values
        if B.shape[1] != self.rank_:
            raise ValueError(f"amounts has {B.shape[1]} columns, but the rank is {self.rank_}.")
        return B @ self.basis_.T

    def predict(self, Y: Data, *, batch: Data = None, layer: str | None = None) -> Any:
        """Return the means of all P fitted columns, missing ones too; lazy for a lazy Y."""
        _, dataset, task = self._open_new_rows(Y, None, batch, layer)
        return map_dataset(dataset, task.reconstruct, len(self.basis_), TASK_SIZE)

    def score(
        self,
        Y: Data,
        y: object = None,
        sample_weight: Data = None,
        *,
        batch: Data = None,
        layer: str | None = None,
    ) -> float:
        """Return the fraction of the variance, or for counts of the deviance, that is explained.

        Each row gets amounts of its own, so the score rises with the rank even on new rows.
        """
        _, dataset, task = self._open_new_rows(Y, sample_weight, batch, layer)
        runner = Runner(checked_progress(self.progress)).quieter()
        rows: DaskReduction[Rows] = DaskReduction(count_rows(dataset, runner), TASK_SIZE, runner)
        if isinstance(task, CountTask):
            return explained_deviance(rows, task.fitted_counts)
        return explained_variance(rows, task.observations, self.basis_[task.columns.fitted])

    def annotate(
        self, adata: Data, *, key: str = "nmf", batch: Data = None, layer: str | None = None
    ) -> None:
        """Store the amounts in `adata.obsm["X_" + key]`, and the basis in `adata.varm[key]`."""
        self._check_anndata(adata)
        _, dataset, task = self._open_new_rows(adata, None, batch, layer)
        amounts = map_dataset(dataset, task.amounts, self.rank_, TASK_SIZE)
        self._store_in_anndata(adata, amounts, key)

    def _open_job(
        self, Y: Data, weights: Data, batch: Data, layer: str | None, checkpoint: Any = None
    ) -> tuple[Job, PlainMethod, Input, Batches | None]:
        """Check the arguments, and open the inputs of a fit."""
        is_poisson = arguments.choice("loss", self.loss, LOSSES) == "poisson"
        settings = self._row_settings(is_poisson=is_poisson)
        Y, weights, batch = _split_columns(Y, weights, batch, layer, is_poisson=is_poisson)
        rows = open_input(Y)
        batches = self._open_batches(batch, is_poisson=is_poisson)
        options = Options(progress=checked_progress(self.progress))
        job = Job.open_matrix(rows, weights, options, checkpoint, **batch_inputs(batches))
        return (
            job,
            PlainMethod(settings, 1 if batches is None else len(batches.labels)),
            rows,
            batches,
        )

    def _open_new_rows(
        self, Y: Data, weights: Data, batch: Data, layer: str | None
    ) -> tuple[Input, Dataset, "CountTask | _SquaredTask"]:
        """Open rows for the fitted model. Return them, and the functions that tasks apply."""
        check_is_fitted(self)
        is_poisson = self.loss_ == "poisson"
        Y, weights, batch = _split_columns(Y, weights, batch, layer, is_poisson=is_poisson)
        rows = self._open_known_columns(Y)
        columns = self._match_columns(rows.names, rows.values.shape[1])
        batches = self._open_batches(batch, is_poisson=is_poisson)
        sources = dict(Dataset.of(rows, weights, **batch_inputs(batches)).sources)
        # As "y", the rows may hold NaN, which the engine would refuse in an "X".
        dataset = Dataset({"y": sources.pop("X"), **sources})
        if is_poisson:
            return rows, dataset, self._count_task(dataset, columns, batches)
        return rows, dataset, _SquaredTask(self.basis_, columns)

    def _open_known_columns(self, Y: Data) -> Input:
        """Open Y without any named columns that the fit lacked, which may hold anything."""
        if self._names is None:
            return self._open(Y)
        table = records_as_frame(Y, self._names)
        rows = open_named(table, None, set(self._names), self._input_request.table_format)
        if rows.columns is None:
            self._check_schema(rows)
        elif not rows.columns:
            raise ValueError(f"Y has none of the model's columns, such as {self._names[0]!r}.")
        return rows

    @property
    def _output_names(self) -> Names:
        return self._names

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        tags.input_tags.allow_nan = True
        return tags


def _accept_y_by_name(method: Callable[..., Any]) -> Callable[..., Any]:
    """Let a method take `Y=` again, although scikit-learn's `set_output` wrapper calls it X."""

    @wraps(method)
    def call(self: NMF, Y: Data, *args: Any, **options: Any) -> Any:
        return method(self, Y, *args, **options)

    return call


NMF.transform = _accept_y_by_name(NMF.transform)  # type: ignore[method-assign]
NMF.fit_transform = _accept_y_by_name(NMF.fit_transform)  # type: ignore[method-assign]


def _split_columns(
    Y: Data, weights: Data, batch: Data, layer: str | None, *, is_poisson: bool
) -> tuple[Data, Data, Data]:
    """Return the matrix, the weights and the batches, of which the last two may be its columns."""
    Y, batch = split_batch(Y, batch)
    other_columns, _, weights = split_table(Y, None, weights)
    matrix = Y if is_annotated(Y) else other_columns
    return select_layer(matrix, layer, needs_counts=is_poisson), weights, batch


@dataclass(frozen=True, eq=False)
class _SquaredTask:
    """What tasks apply to new rows for the squared loss, as `CountTask` does for counts."""

    basis: Array
    columns: ColumnMatch

    def observations(self, rows: Rows) -> Observations:
        return Observations.of(self.columns.take(rows.y), as_counts=False)

    def amounts(self, rows: Rows) -> Array:
        return squared.fit_amounts(self.observations(rows), self.basis[self.columns.fitted])

    def reconstruct(self, rows: Rows) -> Array:
        return self.amounts(rows) @ self.basis.T
