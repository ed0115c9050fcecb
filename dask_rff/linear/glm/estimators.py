"""The public estimators `KernelRegressor` and `KernelClassifier`: penalised GLMs on features.

This file validates their parameters and states the `GLMProblem`. `glm/method.py` solves it by
L-BFGS, with one *pass* over all rows for each gradient. Prediction and scoring come from the base
classes.

A *summary* is the means and cross-products of some rows' features and targets (a `Gram`). There are
N rows, D features and P outputs.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags

from dask_rff.engine.runner import Progress
from dask_rff.features.transformer import Features
from dask_rff.fit.estimator import Classifier, Model, Regressor, squeeze_single_output
from dask_rff.fit.job import Job
from dask_rff.fit.losses import LogLoss, Loss, Tweedie, loss_from_name
from dask_rff.fit.pipeline import Fitted, Method
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Data
from dask_rff.utils.saved import saved_as

_REGRESSION_LOSSES = ("squared", "poisson", "huber", "tweedie")


@saved_as(None, "n_iter_ n_passes_ alpha_ delta_")
class GLMModel(Model):
    """What the regressor and the classifier share. A subclass supplies the loss."""

    alpha: float | str
    fit_intercept: bool
    tol: float
    max_iter: int

    @abstractmethod
    def _loss(self) -> Loss:
        """Validate the parameters that describe the loss, and return it."""

    def _method(self, job: Job) -> tuple[Job, Method[Any, Fitted]]:
        from dask_rff.linear.glm.method import choose_method
        from dask_rff.linear.glm.objective import GLMProblem
        from dask_rff.linear.ridge.solver import TYPICAL_PENALTY

        # None stands for "auto".
        alpha = arguments.number_or_auto("alpha", self.alpha)
        problem = GLMProblem(
            loss=self._loss(),
            penalty=TYPICAL_PENALTY if alpha is None else alpha,
            centred=arguments.flag("fit_intercept", self.fit_intercept),
            tol=arguments.number("tol", self.tol),
            max_iter=arguments.integer("max_iter", self.max_iter),
            chooses_penalty=alpha is None,
        )
        return choose_method(job, problem)

    def _assign(self, fitted: Fitted) -> Self:
        """Adopt a fit, with the same attributes whichever method made it."""
        # A squared loss may have been solved from a summary. That counts as one iteration, and
        # the summary is not kept.
        attributes = {"n_iter_": 1, "n_passes_": 1} | fitted.attributes
        attributes.pop("gram_", None)
        return super()._assign(squeeze_single_output(replace(fitted, attributes=attributes)))


@saved_as("KernelRegressor")
class KernelRegressor(Regressor, GLMModel):
    """Minimises Σ w ℓ(y, z(x) A + c) + (alpha/2) ‖A‖², for a squared or another loss ℓ.

    Each pass costs O(N·D·(p + P)), where a `Gram` costs O(N·D²), and the driver holds one D×D
    factor. For the squared loss this is `KernelRidge`, and takes its one pass if that costs less.

    Parameters
    ----------
    features : feature map, optional
        By default `RandomFourierFeatures()`.
    loss : "squared", "poisson", "huber" or "tweedie"
        Of y and the score f = z(x) A + c. "squared" is (y - f)²/2. "poisson" is exp(f) - y·f, for
        counts and rates. "huber" is squared up to a residual of `delta` and linear beyond, which
        resists outliers. "tweedie" is half the Tweedie deviance, for costs. The Poisson and
        Tweedie losses predict exp(f).
    power : float
        For the Tweedie loss, above 1 and at most 2, which is the gamma loss.
    alpha : "auto" or float
        The penalty. "auto" takes the one with the least validation loss on a sample, or for a fit
        in one pass that of `KernelRidge`. scikit-learn's `PoissonRegressor` takes alpha / Σw.
    delta : "auto" or float
        The residual, in the units of y, at which the Huber loss turns linear. "auto" is 1.345
        robust standard deviations of the validation residuals on a sample.
    fit_intercept : bool
        Whether to fit c, which is not penalised.
    tol : float
        Stop once the root mean square error of the scores f, against the optimal ones, is
        estimated to be below this. It is relative to the standard deviation of y, or to `delta` if
        that is less; for counts, to the prediction.
    max_iter : int
        The limit on gradient passes.
    block_size, precision, method, device, progress
        As for `KernelRidge`. Integers and "nufft" serve the squared loss alone.

    Attributes
    ----------
    coef_ : array of P×D, or of D for a vector y
    intercept_ : array of P, or a float for a vector y
    features_ : the fitted map
    precision_ : "float64", "float32", "int16" or "int8"
    alpha_, delta_ : float
        The penalty, and for the Huber loss the delta, that were used.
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
        features: Features | FrozenEstimator | None = None,
        *,
        loss: str | Loss = "squared",
        power: float = 1.5,
        alpha: float | str = "auto",
        delta: float | str = "auto",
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
        self.power = power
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in ("poisson", "tweedie")
        return tags

    def _loss(self) -> Loss:
        delta = arguments.number_or_auto("delta", self.delta, positive=True)
        if isinstance(self.loss, Loss):
            return self.loss
        name = arguments.choice("loss", self.loss, _REGRESSION_LOSSES)
        if name != "tweedie":
            return loss_from_name(name, delta)
        power = arguments.number("power", self.power)
        if not 1 < power <= 2:
            raise ValueError(
                f"power must be above 1 and at most 2; got {power}. 1 is loss='poisson'."
            )
        return Tweedie(power)


@saved_as("KernelClassifier")
class KernelClassifier(Classifier, GLMModel):
    """Logistic regression on kernel features, which gives probabilities for any number of classes.

    It minimises Σ w · log loss + (alpha/2) ‖A‖², as scikit-learn's `LogisticRegression` with
    C = 1/alpha does on features z. Its costs are those of `KernelRegressor`.

    Parameters
    ----------
    features : feature map, optional
        By default `RandomFourierFeatures()`.
    alpha : "auto" or float
        The penalty, as for `KernelRegressor`. Separable classes need one above 0.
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
    alpha_, features_, precision_, n_iter_, n_passes_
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
        features: Features | FrozenEstimator | None = None,
        *,
        alpha: float | str = "auto",
        class_weight: Literal["balanced"] | Mapping[Any, float] | None = None,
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
        rows = self._open(X)
        row_shape = (len(self.classes_),)
        return self._map_rows(rows, self._routed().outputs, row_shape)

    def _loss(self) -> Loss:
        if isinstance(self.class_weight, Mapping):
            for label, weight in self.class_weight.items():
                arguments.number(f"class_weight[{label!r}]", weight)
        else:
            arguments.choice("class_weight, unless a dict,", self.class_weight, (None, "balanced"))
        return LogLoss(self.class_weight)
