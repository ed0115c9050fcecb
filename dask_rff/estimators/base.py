"""What every model solved from a summary shares: validate, summarise, solve, assign."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from scipy.linalg import LinAlgWarning
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from dask_rff.accumulate.moments import Moments
from dask_rff.accumulate.responses import Encoding
from dask_rff.arrays import Array, Data, Labels, Matrix
from dask_rff.engine.inputs import Source, open_inputs
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.spans import Grain
from dask_rff.engine.table import Table
from dask_rff.estimators.linear import Linear
from dask_rff.estimators.solving import Solved, Solver, System
from dask_rff.features.base import Features, map_of
from dask_rff.features.fourier import RandomFourierFeatures
from dask_rff.storage.checkpoint import check_place
from dask_rff.summary.job import Job
from dask_rff.summary.planning import Plan
from dask_rff.summary.precision import safe_penalty, tolerance, warn_if_cancelled
from dask_rff.summary.preparation import Preparation, expected_precision
from dask_rff.summary.result import Gram
from dask_rff.summary.routes import Options
from dask_rff.summary.supervision import open_table, require_weight
from dask_rff.warning import warn


class SummaryModel(BaseEstimator, ABC):
    """A subclass gives its solver, its reading of y and its linear function of the features."""

    features: Any
    block_size: Any
    precision: Any
    method: Any
    device: Any
    progress: Any

    @abstractmethod
    def _solver(self) -> Solver: ...

    @abstractmethod
    def _keep(self, solved: Solved) -> None:
        """Set the attributes that are particular to the model."""

    @abstractmethod
    def _outputs(self) -> tuple[Array, Array]:
        """The fitted coefficients (P×D) and intercepts (P)."""

    @abstractmethod
    def _encoding(self, table: Table, classes: Any) -> Encoding: ...

    def _check_summary(self, moments: Moments) -> None:
        require_weight(moments.weight)

    def fit(self, X: Data, y: Data, sample_weight: Data = None, *, checkpoint: Any = None) -> Self:
        """Fit on X (N×p) and y in one pass, plus one sampling read if the map needs it.

        `checkpoint` is a folder from which the same call resumes, as for `gram`.
        """
        return self._fit(X, y, sample_weight, None, checkpoint)

    def plan(self, X: Data, y: Data, sample_weight: Data = None) -> Plan:
        """What `fit` with these arguments will cost, and in which precision. Reads no rows."""
        job, matrices = self._job(self._solver(), X, y, sample_weight, None)
        return job.plan(precision := expected_precision(job), precision, matrices)

    def fit_gram(self, g: Gram) -> Self:
        """Fit on a summary from `gram`, reading no rows. The summary's map becomes `features_`."""
        if not isinstance(g, Gram):
            raise TypeError(f"fit_gram takes the result of gram(), got {type(g).__name__}.")
        return self._assign(g, self._solve(self._solver(), g))

    def set_params(self, **params: Any) -> Self:
        """Set parameters. With `features=None`, `features__<name>` sets up the default map."""
        features = params.get("features", self.features)
        if any(key.startswith("features__") for key in params):
            if features is None:
                params["features"] = RandomFourierFeatures()
            elif isinstance(features, Features) and features.__sklearn_is_fitted__():
                # The fitted map may serve other models, so it is left as it is.
                params["features"] = type(features)(**features.get_params())
        return super().set_params(**params)

    @property
    def features_(self) -> Features:
        return self.gram_.features

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "gram_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _with(self, params: dict[str, Any]) -> Self:
        """An unfitted copy with these parameters. Unlike a clone, it keeps a fitted map."""
        own = self.get_params(deep=False) | {"features": copy.copy(self.features)}
        return type(self)(**own).set_params(**params)

    def _options(self) -> Options:
        return Options.checked(
            self.block_size, self.precision, self.method, self.device, self.progress
        )

    def _job(
        self, solver: Solver, X: Data, y: Data, sample_weight: Data, classes: Any
    ) -> tuple[Job, float]:
        options, inputs = self._options(), open_inputs(X)
        table = open_table(X, inputs.values, y, sample_weight, inputs.labels)
        encoding = self._encoding(table, classes)
        job = Job(inputs, table, self.features, encoding, options, solver.penalty)
        return job, solver.matrices(job.outputs_found, job.pending.n_fitted)

    def _fit(
        self, X: Data, y: Data, sample_weight: Data, classes: Any, checkpoint: Any = None
    ) -> Self:
        solver, options = self._solver(), self._options()
        job, matrices = self._job(solver, X, y, sample_weight, classes)
        job.budget(job.options.precision or "float32", matrices)
        check_place(checkpoint)
        preparation = Preparation([job], with_y=solver.reports_residuals)
        features = preparation.fit_features(job.pending)
        precision = preparation.precision(job, features, solver.penalty)
        del preparation
        g = job.run(features, precision, checkpoint)
        solved = self._solve(solver, g)
        if (solved.coarse or solved.blurred) and g.precision == "float32" and not options.precision:
            warn_of_repeat()
            g = job.run(features, "float64", checkpoint)
            solved = self._solve(solver, g)
        return self._assign(g, solved)

    def _add_rows(self, X: Data, y: Data, sample_weight: Data, classes: Any) -> Self:
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, sample_weight, classes)
        solver, inputs = self._solver(), open_inputs(X)
        options = replace(self._options(), precision=self.precision_)
        validate_data(self, inputs.header, reset=False, skip_check_array=True)
        table = open_table(X, inputs.values, y, sample_weight, inputs.labels)
        encoding = self._encoding(table, classes)
        job = Job(inputs, table, FrozenEstimator(self.features_), encoding, options, solver.penalty)
        g = self.gram_ + job.run(self.features_, self.precision_, may_be_empty=True)
        return self._assign(g, self._solve(solver, g))

    def _solve(self, solver: Solver, g: Gram) -> Solved:
        warn_if_cancelled(g._moments, g.precision, solver.penalty)
        self._check_summary(g._moments)
        return solver.solve(System.of(g._moments, g.precision, centred=solver.centred))

    def _assign(self, g: Gram, solved: Solved) -> Self:
        self.__dict__.pop("feature_names_in_", None)
        self.gram_: Gram = replace(g, features=copy.copy(g.features), _source=None)
        self.precision_ = g.precision
        self.n_features_in_ = g.features.n_features_in_
        if hasattr(g.features, "feature_names_in_"):
            self.feature_names_in_ = g.features.feature_names_in_
        self._keep(solved)
        if solved.coarse:
            exact = "Rescale X" if g.method == "blas" else "Pass method='blas'"
            remedy = exact if g.precision == "float64" else "Pass precision='float64'"
            safe = safe_penalty(g._moments, g.precision)
            enough = f" to {safe:.1g} or more" if safe > self._solver().penalty else ""
            warn(
                f"The {g.precision} summary is too coarse for so small an alpha: rounding error "
                f"may change predictions by more than {tolerance(g.precision)}. {remedy}, or raise "
                f"alpha{enough}.",
                LinAlgWarning,
            )
        if solved.warning is not None:
            warn(str(solved.warning), type(solved.warning))
        return self

    def _scores(self) -> Linear:
        return self._linear(*self._outputs())

    def _linear(self, coef: Array, intercept: Array | float = 0.0) -> Linear:
        project = self._options().projector(self.features_, self.precision_)
        return Linear(project, map_of(self.features_).raw_coefficients(coef), intercept)

    def _grain(self) -> Grain:
        return self._options().grain(map_of(self.features_).raw.n_components)

    @property
    def _labels(self) -> Labels:
        return tuple(getattr(self, "feature_names_in_", ())) or None

    def _open(self, X: Data) -> Source:
        check_is_fitted(self)
        inputs = open_inputs(X)
        validate_data(self, inputs.header, reset=False, skip_check_array=True)
        return inputs.values

    def _map_rows(
        self,
        X: Source,
        function: Callable[[Matrix], Array],
        row: tuple[int, ...],
        dtype: Any = float,
    ) -> Any:
        return map_rows(X, function, row, dtype, self._grain(), "predict", self._labels)


def warn_of_repeat() -> None:
    warn(
        "The float32 summary turned out too coarse for this fit, so the pass is repeated in "
        "float64. Pass precision='float64' to read the data once.",
        LinAlgWarning,
    )
