"""`NMF`: non-negative matrix factorisation without covariates.

The Q columns of the basis W are the *parts*, and B holds each row's *amount* of each part. Only W
is kept: `transform` finds the amounts of any rows for it. The fit is in `from_rows/`.

There are N rows and P columns of Y.
"""

from functools import partial
from typing import Any, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_dataset
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Progress, checked_progress
from dask_rff.factors.estimators.parts import LOSSES, PartsMixin
from dask_rff.factors.from_rows import poisson, squared
from dask_rff.factors.from_rows.method import TASK_SIZE, PlainMethod
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.features.routes.options import Options
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.fit.plan import Plan
from dask_rff.inputs.columns import split_table
from dask_rff.inputs.opening import Input, open_input
from dask_rff.inputs.schema import Estimator
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Names
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as


@saved_as("NMF", "loss_")
class NMF(PartsMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Y ≈ B W', with amounts B (N×Q) and a basis W (P×Q) that are at least 0.

    Y may be sparse, which it then stays, and NaN in it is a missing entry. The model is fitted on a
    sample of 5,000 to 50,000 rows, and then by up to eight passes over any others.

    Parameters
    ----------
    rank : "auto" or int
        Q. "auto" counts the directions of Y that stand out from its noise, up to 30.
    loss : "squared" or "poisson"
        Σ w (y - m)², or for counts Σ w (m - y log m), over the observed entries y. Here m is the
        entry of B W', and w the weight of its row.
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
    stability_ : array of Q
        With several starts, each part's mean correlation with its match in the others.
    objective_, objective_history_, n_iter_, converged_
        For the Poisson loss, the objective is half the deviance.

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
        n_init: int = 1,
        tol: float = 1e-4,
        max_iter: int = 5000,
        random_state: Any = 0,
        progress: Progress = "auto",
    ) -> None:
        self.rank = rank
        self.loss = loss
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.progress = progress

    @atomic
    def fit(
        self, Y: Data, y: object = None, sample_weight: Data = None, *, checkpoint: Any = None
    ) -> Self:
        """Find the basis.

        Parameters
        ----------
        Y : table, path, AnnData or array of N×P
        y : ignored
        sample_weight : N, or the name of a column of Y or of its obs, optional
        checkpoint : path or URL, optional
            A folder from which the passes resume.

        Returns
        -------
        self
        """
        rows, weights = _open_for_fit(Y, sample_weight)
        method = self._method()
        attributes = run(self._job(rows, weights, checkpoint), method)
        # Only a fit from several starts has this, so an earlier fit's must not remain.
        self.__dict__.pop("stability_", None)
        self.__dict__.update(attributes)
        self.loss_ = self.loss
        self._check_schema(rows, record=True)
        return self

    def plan(self, Y: Data, sample_weight: Data = None) -> Plan:
        """Return what the fit will cost. Reads no rows, unless their number is unknown."""
        rows, weights = _open_for_fit(Y, sample_weight)
        return self._method().plan(self._job(rows, weights))

    def transform(self, Y: Data) -> Any:
        """Return each row's amount of each part (N×Q), in the units of Y; lazy for a lazy Y."""
        rows = self._open(Y)
        # This refuses a choice of `set_output` that would gather a lazy Y.
        self._output_kind(rows)
        return self._amounts(rows)

    def predict(self, Y: Data) -> Any:
        """Return B W' (N×P), which imputes the missing entries of Y; lazy for a lazy Y."""
        dataset = Dataset({"y": self._open(Y).values})
        function = partial(_reconstruct, self.basis_, self.loss_)
        return map_dataset(dataset, function, len(self.basis_), TASK_SIZE)

    def annotate(self, adata: Data, *, key: str = "nmf") -> None:
        """Store the amounts in `adata.obsm["X_" + key]`, and the basis in `adata.varm[key]`."""
        self._check_anndata(adata)
        self._store_in_anndata(adata, self._amounts(self._open(adata)), key)

    def _method(self) -> PlainMethod:
        """Check the constructor's arguments, and return the method that they describe."""
        loss = arguments.choice("loss", self.loss, LOSSES)
        return PlainMethod(self._row_settings(is_poisson=loss == "poisson"))

    def _job(self, rows: Input, weights: Data, checkpoint: Any = None) -> Job:
        options = Options(progress=checked_progress(self.progress))
        return Job.open_matrix(rows, weights, options, checkpoint)

    def _amounts(self, rows: Input) -> Any:
        """Return B for rows that are open. It is a Dask array if they are lazy."""
        function = partial(_fit_amounts, self.basis_, self.loss_)
        # As "y", the rows may hold NaN, which the engine would refuse in an "X".
        return map_dataset(Dataset({"y": rows.values}), function, self.rank_, TASK_SIZE)

    def _open(self, X: Data) -> Input:
        check_is_fitted(self)
        return super()._open(X)

    @property
    def _output_names(self) -> Names:
        return self._names

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        tags.input_tags.allow_nan = True
        return tags


def _open_for_fit(Y: Data, sample_weight: Data) -> tuple[Input, Data]:
    """Open Y, without any column that `sample_weight` names. Return it with the weights."""
    Y, _, weights = split_table(Y, None, sample_weight)
    return open_input(Y), weights


def _fit_amounts(basis: Array, loss: str, rows: Rows) -> Array:
    """Return the amounts B (n×Q) that minimise the loss of one task's rows."""
    if loss == "poisson":
        return poisson.fit_amounts(Observations.of(rows.y, as_counts=True), basis)
    return squared.fit_amounts(Observations.of(rows.y, as_counts=False), basis)


def _reconstruct(basis: Array, loss: str, rows: Rows) -> Array:
    return _fit_amounts(basis, loss, rows) @ basis.T
