"""The classifier and the regressor that are fitted by passes."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Progress
from dask_rff.inputs.opening import Input
from dask_rff.maps.features import Features, PendingFeatures, open_for
from dask_rff.maps.nystrom import quick_to_fit
from dask_rff.maths import losses
from dask_rff.maths.moments import require_weight
from dask_rff.maths.targets import Classes, Targets
from dask_rff.models.base import Classifier, Model, Regressor
from dask_rff.models.iterative.costs import Costs
from dask_rff.models.iterative.fitting import Fitted, Problem, fit_by_passes, planned_costs
from dask_rff.models.iterative.passes import Responses, Survey
from dask_rff.models.ridge import KernelRidge
from dask_rff.models.scoring import Linear, check_class_labels
from dask_rff.storage.checkpoint import check_place
from dask_rff.summary.job import Job
from dask_rff.summary.result import Plan
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.saved import saved_as

LOSSES = ("squared", "poisson", "huber")


@saved_as(None, "coef_ intercept_ n_iter_ n_passes_", map="_features", targets="_targets")
class IterativeModel(Model):
    """A subclass poses its loss. Only the driver holds a D×D matrix, which preconditions."""

    alpha: float
    fit_intercept: bool
    tol: float
    max_iter: int

    @abstractmethod
    def _pose(self, survey: Survey) -> tuple[losses.Loss, Responses]: ...

    def fit(self, X: Data, y: Data, sample_weight: Data = None, *, checkpoint: Any = None) -> Self:
        """Fit the model in several passes over the rows.

        Parameters
        ----------
        X : N×p, or a raw table if the map has an encoder
        y : N or N×P, or the name of a column of X
        sample_weight : N, optional
        checkpoint : path or URL, optional
            A folder for the result of each pass. The same call resumes from it, to the same bits.

        Returns
        -------
        self
        """
        return self._fit(*open_for(self.features, X, y), sample_weight, checkpoint)

    def plan(self, X: Data, y: Data, sample_weight: Data = None) -> Plan:
        """Return what `fit` with these arguments will cost, reading no rows.

        Unless the rows are kept in memory, `n_passes` is an upper bound, from `max_iter`.
        """
        return self._plan(*open_for(self.features, X, y), sample_weight)

    @property
    def features_(self) -> Features:
        return self._features

    @property
    def _fitted_targets(self) -> Targets:
        return self._targets

    def _problem(self) -> Problem:
        return Problem(
            arguments.number("alpha", self.alpha),
            arguments.flag("fit_intercept", self.fit_intercept),
            arguments.number("tol", self.tol),
            arguments.integer("max_iter", self.max_iter),
            self._pose,
        )

    def _job(self, X: Input, y: Input, weights: Data) -> Job:
        dataset, features = Dataset.of(X, weights, y=y), self._or_default(self.features)
        targets = self._read_targets(dataset.sources["y"], None)
        penalty = self._problem().penalty
        return Job.of(
            dataset, targets, PendingFeatures(quick_to_fit(features), X), self._options(), penalty
        )

    def _plan(self, X: Input, y: Input, weights: Data) -> Plan:
        problem = self._problem()
        return planned_costs(self._job(X, y, weights), problem).plan(problem.max_iter)

    def _fit(self, X: Input, y: Input, weights: Data, checkpoint: Any, start: Any = None) -> Self:
        job, problem = self._job(X, y, weights), self._problem()
        planned_costs(job, problem).plan(problem.max_iter)
        check_place(checkpoint)
        fitted = fit_by_passes(job, problem, checkpoint, start)
        if fitted.classes is None:
            return self._assign(fitted, Targets(False, None, y.values.ndim == 1, y.names))
        return self._assign(fitted, Targets(True, fitted.classes))

    def _assign(self, fitted: Fitted, targets: Targets) -> Self:
        self._features, self._targets = fitted.features, targets
        self.coef_, self.intercept_ = fitted.coef, fitted.intercept
        if targets.flat:
            self.coef_, self.intercept_ = fitted.coef[0], fitted.intercept[0].item()
        self.precision_, self.n_iter_ = fitted.precision, fitted.n_iter
        self.n_passes_ = fitted.n_passes
        features = fitted.features
        self._set_schema(features.n_features_in_, features._names, features._reading)
        return self


@saved_as("KernelRegressor", solved_loss="_solved_loss")
class KernelRegressor(Regressor, IterativeModel):
    """Minimises Σ w ℓ(y, z(x) A + c) + (alpha/2) ‖A‖², for the squared, Poisson or Huber loss.

    Each pass costs O(N·D·(p + P)), where a `Gram` costs O(N·D²), and the driver holds one D×D
    factor. For the squared loss this is `KernelRidge`, and takes its one pass if that costs less.

    Parameters
    ----------
    features : feature map, optional
        By default `RandomFourierFeatures()`. Passes fit an unfitted Nyström map of more than 2,048
        landmarks with `whiten="damped"`.
    loss : "squared", "poisson" or "huber"
        (y - f)²/2; exp(f) - y·f for counts and rates, whose prediction is exp(f); or the squared
        loss up to a residual of `delta` and a straight line beyond, which resists outliers.
    alpha : float
        The penalty. scikit-learn's `PoissonRegressor` takes alpha / Σw for the same model.
    delta : float
        The residual, in the units of y, at which the Huber loss turns linear.
    fit_intercept : bool
        Whether to fit c, which is not penalised.
    tol : float
        Stop once the scores f are estimated to be within this root mean square of the best. It is
        a share of the deviation of y, or of `delta` if that is less; for counts, of the prediction.
    max_iter : int
        The most gradient passes.
    block_size, precision, method, device, progress
        As for `KernelRidge`. "int8" and "nufft" serve the squared loss alone.

    Attributes
    ----------
    coef_ : array of P×D, or of D for a vector y
    intercept_ : array of P, or a float for a vector y
    features_ : the fitted map
    precision_ : "float32", "float64" or "int8"
    n_iter_ : int
        Evaluations of the gradient.
    n_passes_ : int
        Passes over the rows in this call, be they read or kept in memory, apart from sampling.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import KernelRegressor, RandomFourierFeatures
    >>> X = np.linspace(0, 3, 2000)[:, None]
    >>> counts = np.random.default_rng(0).poisson(np.exp(X[:, 0]))
    >>> model = KernelRegressor(RandomFourierFeatures(100), loss="poisson").fit(X, counts)
    >>> model.predict([[0.7], [2.3]]).round()
    array([ 2., 10.])
    """

    def __init__(
        self,
        features: Any = None,
        *,
        loss: str = "squared",
        alpha: float = 0.1,
        delta: float = 1.0,
        fit_intercept: bool = True,
        tol: float = 1e-4,
        max_iter: int = 500,
        block_size: int | None = None,
        precision: str = "auto",
        method: str = "auto",
        device: str = "cpu",
        progress: Progress = "auto",
    ) -> None:
        self.features = features
        self.loss = loss
        self.alpha = alpha
        self.delta = delta
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.block_size = block_size
        self.precision = precision
        self.method = method
        self.device = device
        self.progress = progress

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def _scores(self) -> Linear:
        link = losses.Poisson().mean if self._solved_loss == "poisson" else None
        return replace(super()._scores(), inverse_link=link)

    def _problem(self) -> Problem:
        arguments.number("delta", self.delta, positive=True)
        are_counts = arguments.choice("loss", self.loss, LOSSES) == "poisson"
        return replace(super()._problem(), are_counts=are_counts)

    def _pose(self, survey: Survey) -> tuple[losses.Loss, Responses]:
        assert survey.numbers is not None
        weight, mean = survey.numbers.weight, survey.numbers.means[0]
        require_weight(weight)
        if self.loss == "poisson":
            if not mean.all():
                raise ValueError("y is zero in every row, so the Poisson loss has no minimum.")
            return losses.Poisson(), Responses(mean, weight)
        # Both losses give the same model in any unit of y, so each output is put at unit size.
        # One wild value could put the mean too far from all other rows for the Huber loss to start.
        start = np.median(survey.medians, axis=0) if self.loss == "huber" else mean
        centre = start * self.fit_intercept
        unit = np.sqrt(survey.numbers.squares[0] / weight + np.square(mean - centre))
        if not np.isfinite(unit).all():
            raise ValueError("The squares of y overflow float64. Rescale y.")
        unit = np.minimum(
            np.where(unit > 0, unit, 1), self.delta if self.loss == "huber" else np.inf
        )
        loss = losses.Huber(self.delta / unit) if self.loss == "huber" else losses.Squared()
        return loss, Responses((start - centre) / unit, weight, centre, unit)

    def _ridge(self, X: Input, y: Input, weights: Data) -> KernelRidge | None:
        """Return the same model as a `KernelRidge`, if its Gram fits and costs less than passes."""
        job, problem = self._job(X, y, weights), self._problem()
        if self.loss == "squared" and Costs(job, "float32").favour_gram():
            shared = KernelRidge().get_params(deep=False)
            ridge = KernelRidge(**{name: getattr(self, name) for name in shared})
            if problem.tol < 1e-5 and self.precision == "auto":
                ridge.precision = "float64"
            with suppress(MemoryError):
                ridge.plan(X, y, weights)
                return ridge
        return None

    def _plan(self, X: Input, y: Input, weights: Data) -> Plan:
        ridge = self._ridge(X, y, weights)
        return super()._plan(X, y, weights) if ridge is None else ridge.plan(X, y, weights)

    def _fit(self, X: Input, y: Input, weights: Data, checkpoint: Any, start: Any = None) -> Self:
        if (ridge := self._ridge(X, y, weights)) is None:
            return super()._fit(X, y, weights, checkpoint, start)
        ridge.fit(X, y, weights, checkpoint=checkpoint)
        fitted = Fitted(ridge.features_, *ridge._outputs(), None, ridge.precision_, 1, 1)
        return self._assign(fitted, ridge._fitted_targets)

    def _assign(self, fitted: Fitted, targets: Targets) -> Self:
        self._solved_loss = self.loss
        return super()._assign(fitted, targets)


@saved_as("KernelClassifier")
class KernelClassifier(Classifier, IterativeModel):
    """Logistic regression on kernel features, which gives probabilities for any number of classes.

    It minimises Σ w · log loss + (alpha/2) ‖A‖², as scikit-learn's `LogisticRegression` with
    C = 1/alpha does on features z. Its costs are those of `KernelRegressor`.

    Parameters
    ----------
    features : feature map, optional
        By default `RandomFourierFeatures()`.
    alpha : float
        The penalty. Classes that can be separated need one above 0.
    class_weight : None, "balanced" or a dict from labels to weights
        Multiplies each row's weight. "balanced" gives every class the same total, and so moves
        the probabilities away from the classes' real shares.
    fit_intercept, tol, max_iter, block_size, precision, method, device, progress
        As for `KernelRegressor`, with `tol` in log odds.

    Attributes
    ----------
    classes_ : array of P labels
    coef_ : array of P×D, or 1×D for two classes
    intercept_ : array of P, or of 1 for two classes
    features_, precision_, n_iter_, n_passes_
        As for `KernelRegressor`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from dask_rff import KernelClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> KernelClassifier().fit(X, y).predict_proba(X[:1]).round(1)
    array([[1., 0., 0.]])
    """

    def __init__(
        self,
        features: Any = None,
        *,
        alpha: float = 0.1,
        class_weight: Any = None,
        fit_intercept: bool = True,
        tol: float = 1e-4,
        max_iter: int = 500,
        block_size: int | None = None,
        precision: str = "auto",
        method: str = "auto",
        device: str = "cpu",
        progress: Progress = "auto",
    ) -> None:
        self.features = features
        self.alpha = alpha
        self.class_weight = class_weight
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.block_size = block_size
        self.precision = precision
        self.method = method
        self.device = device
        self.progress = progress

    def predict_proba(self, X: Data) -> Any:
        """Return the probability of each class (N×P); lazy for Dask or Zarr input."""
        rows, scores = self._open(X), replace(self._scores(), inverse_link=losses.Softmax().mean)
        return self._map_rows(rows, scores.outputs, (len(self.classes_),))

    def _outputs(self) -> tuple[Array, Array]:
        """Return a score for every class, which for the first of two is zero."""
        if len(self.coef_) > 1:
            return self.coef_, self.intercept_
        return np.pad(self.coef_, ((1, 0), (0, 0))), np.pad(self.intercept_, (1, 0))

    def _problem(self) -> Problem:
        if isinstance(self.class_weight, Mapping):
            for label, weight in self.class_weight.items():
                arguments.number(f"class_weight[{label!r}]", weight)
        else:
            arguments.choice("class_weight, unless a dict,", self.class_weight, (None, "balanced"))
        return super()._problem()

    def _pose(self, survey: Survey) -> tuple[losses.Loss, Responses]:
        assert survey.classes is not None
        classes, totals = tuple(survey.classes), np.array(list(survey.classes.values()))
        require_weight(totals.sum())
        factors = class_factors(self.class_weight, classes, totals)
        totals = totals * factors
        require_weight(weight := float(totals.sum()))
        check_class_labels(tuple(c for c, total in zip(classes, totals, strict=True) if total))
        two, shares = len(classes) == 2, totals / weight
        responses = Responses(shares[two:], weight, classes=classes, class_weights=factors)
        return losses.Logistic() if two else losses.Softmax(), responses


def class_factors(class_weight: Any, classes: Classes, totals: Array) -> Array:
    """Return what multiplies the weights of each class, whose rows have these total weights."""
    if class_weight == "balanced":
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)
    given = class_weight or {}
    # A label that a subset of the rows lacks is no fault, as long as every class has a weight.
    if set(given) - set(classes) and set(classes) - set(given):
        raise ValueError(
            f"class_weight has the labels {list(given)}, but y has {list(classes[:20])}. Give it "
            "labels of the same type and spelling."
        )
    return np.array([float(given.get(label, 1)) for label in classes])
