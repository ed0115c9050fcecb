"""NMF without covariates, in which each row has amounts of its own."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_dataset
from dask_rff.engine.passes import counted
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Progress, Runner, checked_progress
from dask_rff.factors.estimators.parts import LOSSES, Parts
from dask_rff.factors.from_rows import updates as steps
from dask_rff.factors.from_rows.entries import Entries
from dask_rff.factors.from_rows.method import TASK_SIZE, FactorPasses
from dask_rff.features.identity import IdentityFeatures
from dask_rff.features.routes.options import Options
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.fit.plan import Plan
from dask_rff.inputs.columns import split_table
from dask_rff.inputs.opening import Input, open_input
from dask_rff.inputs.schema import Estimator
from dask_rff.numerics.targets import Targets
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Names
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as


@saved_as("NMF", "loss_")
class NMF(Parts, ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Y ≈ B W', with amounts B (N×Q) and a basis W (P×Q) that are at least 0.

    Y may be sparse, which it then stays, and NaN in it is a missing entry. The model is fitted on a
    sample of 5,000 to 50,000 rows, and then by up to eight passes over any others.

    Parameters
    ----------
    rank : "auto" or int
        Q. "auto" counts the directions of Y that stand out from its noise, up to 30.
    loss : "squared" or "poisson"
        Σ w (y - m)², or for counts Σ w (m - y log m), over the entries that are present.
    n_init : int
        Starts to try. The lowest objective wins, and the others give `stability_`.
    tol, max_iter : float and int
        Stop once five steps lower the objective by a tenth of this share, or after so many steps.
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
        self, Y: Data, y: Any = None, sample_weight: Data = None, *, checkpoint: Any = None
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
        Y, _, sample_weight = split_table(Y, None, sample_weight)
        job, method = self._job(opened := open_input(Y), sample_weight, checkpoint)
        shown = self._shown(run(job, method).factored)[1]
        self.__dict__.pop("stability_", None)
        self.__dict__.update(shown, loss_=self.loss)
        self._check_schema(opened, record=True)
        return self

    def plan(self, Y: Data, sample_weight: Data = None) -> Plan:
        """Return what the fit will cost. Reads no rows, unless their number is unknown."""
        Y, _, sample_weight = split_table(Y, None, sample_weight)
        job, method = self._job(open_input(Y), sample_weight, None)
        return method.plan(job)

    def transform(self, Y: Data) -> Any:
        """Return each row's amount of each part (N×Q), in the units of Y; lazy for a lazy Y."""
        self._output_kind(rows := self._open(Y))
        return self._mapped(rows, None)

    def predict(self, Y: Data) -> Any:
        """Return B W' (N×P), which fills in the gaps of Y; lazy for a lazy Y."""
        return self._mapped(self._open(Y), self.basis_)

    def annotate(self, adata: Any, *, key: str = "nmf") -> None:
        """Store the amounts in `adata.obsm["X_" + key]`, and the basis in `adata.varm[key]`."""
        self._require_own_columns(adata)
        self._store(adata, self._mapped(self._open(adata), None), key)

    def _mapped(self, rows: Input, basis: Array | None) -> Any:
        function = partial(_amounts, self.basis_, self.loss_ == "poisson", basis)
        width = self.rank_ if basis is None else len(basis)
        return map_dataset(Dataset({"y": rows.values}), function, width, TASK_SIZE)

    def _open(self, X: Data) -> Input:
        check_is_fitted(self)
        return super()._open(X)

    def _job(self, Y: Input, weights: Data, checkpoint: Any) -> tuple[Job, FactorPasses]:
        factoring = self._factoring(
            is_poisson=arguments.choice("loss", self.loss, LOSSES) == "poisson"
        )
        options = Options(progress=checked_progress(self.progress))
        Y = replace(Y, values=counted(Dataset.of(Y), Runner(options.progress)).X)
        # The pipeline lines every input up with an X, which here has nothing to say.
        blank = Input(np.broadcast_to(np.float32(0), (Y.values.shape[0], 1)))
        job = Job.open(
            blank, Y, weights, lambda _: Targets(False), IdentityFeatures(), options, checkpoint
        )
        return job, FactorPasses(factoring, has_features=False)

    @property
    def _output_names(self) -> Names:
        return self._names

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.input_tags.allow_nan = True
        return tags


def _amounts(W: Array, is_poisson: bool, basis: Array | None, rows: Rows) -> Array:
    Y = Entries.of(rows.y, as_counts=is_poisson)
    B = (steps.own_counts if is_poisson else steps.own_squares)(Y, W)
    return B if basis is None else B @ basis.T
