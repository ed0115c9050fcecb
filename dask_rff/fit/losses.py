"""Convex loss functions with their gradients, Hessians and link functions.

A *score* is a model's output before the inverse link: the linear predictor of a generalised linear
model. Throughout, f is the n×P array of the scores of n rows and P outputs, and Y is the n×P array
of *responses*: the user's y after `ResponseEncoder` has standardised it or coded its labels as 0
and 1.

The solvers in `linear/glm/`, the boosting in `tabular/` and the heads in `diffusion/` minimise
these losses. A fitted `Predictor` holds one too, to turn its scores into predictions.

D is the number of features.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
from scipy.special import expit

from dask_rff.fit.training_rows import ResponseEncoder, TargetSummary
from dask_rff.numerics.microaggregation import central_mean
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.targets import Classes
from dask_rff.utils.arrays import Array, RowError
from dask_rff.utils.saved import saved_as

# As in scikit-learn: a factor for each label, "balanced", or None for equal factors.
ClassWeight: TypeAlias = Mapping[Any, float] | Literal["balanced"] | None

# A trial step may overshoot. exp(300) is about 2e130, which stays finite when summed or squared.
_MAX_EXPONENT = 300.0
# At these log-odds p(1 - p) is about 6e-16. From 37 on it rounds to 0 in float64.
_MAX_LOG_ODDS = 35.0
# How near a constant prediction may come to a mean whose link is infinite. A heuristic.
_MEAN_MARGIN = 1e-9
# The starting probability of a class without weight: so low that it stays there. A heuristic.
_MIN_CLASS_PROBABILITY = 1e-30
# Guards a division by a sum of Hessians. It is near the smallest normal float64.
_MIN_TOTAL_HESSIAN = 1e-300
# Up to this many columns, row maxima are quicker to find column by column. A heuristic.
_MAX_COLUMNS_IN_LOOP = 32


class Loss(ABC):
    """A convex loss ℓ(y, f) of a response y and a score f. Subclass it to fit a loss of your own.

    `KernelRegressor(loss=MyLoss())` minimises Σ w ℓ(y, f) + (alpha/2) ‖coef‖² over the rows. The
    score f is the model's linear predictor, and the prediction is `mean(f)`.

    A subclass must define `value`, `gradient` and `hessian`. Each takes the responses Y and the
    scores f of some rows, as two arrays of n×P for P outputs, and returns a new array of n×P. It
    must leave its arguments untouched, and must not apply sample weights, which the solver does.

    If the predictions are not the scores themselves, define `mean` and its inverse, `link`, too.
    Instances are sent to the workers of a cluster, so they must pickle. To save a model whose loss
    defines `mean`, declare the class with `@saved_as`.

    Attributes
    ----------
    is_quadratic : bool
        Whether the gradient is linear in the scores. The solver then takes exact steps.
    metric : str
        The name of the held-out score that a self-tuning model reports for this loss.
    mean_range : pair of float
        An interval of means on which `link` is finite.

    Examples
    --------
    The log-cosh loss is quadratic for small residuals, and linear for large ones.

    >>> import numpy as np
    >>> from dask_rff import IdentityFeatures, KernelRegressor
    >>> from dask_rff.extend import Loss
    >>> class LogCosh(Loss):
    ...     def value(self, Y, f):
    ...         return np.logaddexp(f - Y, Y - f) - np.log(2)
    ...
    ...     def gradient(self, Y, f):
    ...         return np.tanh(f - Y)
    ...
    ...     def hessian(self, Y, f):
    ...         return 1 - np.tanh(f - Y) ** 2
    >>> X = np.linspace(-1, 1, 50)[:, None]
    >>> model = KernelRegressor(IdentityFeatures(), loss=LogCosh(), alpha=1e-6)
    >>> model.fit(X, 2 * X[:, 0]).predict([[0.5]]).round(2)
    array([1.])
    """

    is_quadratic = False
    metric: ClassVar[str] = "mean absolute error"
    mean_range: ClassVar[tuple[float, float]] = (-np.inf, np.inf)

    @abstractmethod
    def value(self, Y: Array, f: Array) -> Array:
        """Return n×P terms whose sum along a row is that row's loss, ℓ(y, f).

        A term that depends on Y alone may be added or left out. A line search can try scores far
        from the minimum, so guard any exponential against overflow.
        """

    @abstractmethod
    def gradient(self, Y: Array, f: Array) -> Array:
        """Return ∂ℓ/∂f, the derivative of each row's loss by each of its scores (n×P).

        It must be exact, since the fit ends where the weighted gradients balance the penalty.
        """

    @abstractmethod
    def hessian(self, Y: Array, f: Array) -> Array:
        """Return ∂²ℓ/∂f², the diagonal of each row's Hessian (n×P). No entry may be negative.

        It preconditions the steps and scales the stopping rule, but does not move the minimum. So
        an approximation will do, such as the expected Hessian. Where the true one is zero or does
        not exist, return a positive substitute, as `Huber` does.
        """

    def mean(self, f: Array) -> Array:
        """Return the predictions (n×P) for these scores: the inverse link function."""
        return f

    def link(self, mean: Array) -> Array:
        """Return the P scores that predict these P means: the link function.

        A fit starts from the link of the mean response.
        """
        return mean

    def check(self, y: Array, weights: Array) -> None:  # noqa: B027
        """Raise a `RowError` if a row of y (n×P) with a weight above 0 is outside the domain."""

    def best_constant(self, Y: Array, weights: Array) -> Array:
        """Return the P scores of the best model without features, or an approximation to them."""
        mean_response = np.average(Y, axis=0, weights=weights)
        return self.link(np.clip(mean_response, *self.mean_range))

    def newton_derivatives(self, Y: Array, f: Array) -> tuple[Array, Array]:
        """Return the gradient and a Hessian with which a full Newton step is safe (each n×P).

        Solvers without a line search, such as boosting, call this. Override it where `hessian`
        is so small that they would overshoot, or where the two can share their work.
        """
        return self.gradient(Y, f), self.hessian(Y, f)

    def dispersion(self, gradients: Array, hessians: Array) -> float:
        """Estimate the dispersion: the variance of y over the variance that the loss implies.

        The arguments are the weighted gradients g and Hessians h of some rows, and the estimate
        is Σ g² / Σ h. For the squared loss without weights, that is the mean squared residual.
        """
        return float(np.square(gradients).sum() / max(hessians.sum(), _MIN_TOTAL_HESSIAN))

    def prepare(self, summary: TargetSummary, centred: bool) -> tuple["Loss", ResponseEncoder]:
        """Return the loss that the solver is to minimise, and the encoder from y to its Y.

        `summary` describes the training targets, and `centred` says whether the model has an
        intercept. By default the loss is this one and Y is y. A subclass may standardise y, and
        return a loss whose parameters are in the new units.
        """
        return self, _unscaled_responses(summary)

    @property
    def predictor_link(self) -> "Loss | None":
        """The loss whose `mean` a fitted predictor applies, or None for the identity link."""
        has_identity_link = type(self).mean is Loss.mean
        return None if has_identity_link else self

    def minimum_norm(self, coef: Array) -> Array:
        """Return the coefficients (P×D) of least norm that give the same predictions as these."""
        return coef


def _unscaled_responses(summary: TargetSummary) -> ResponseEncoder:
    """Return the encoder that leaves numeric targets as they are. Refuse a total weight of 0."""
    moments = summary.moments
    assert moments is not None
    require_weight(moments.weight)
    return ResponseEncoder(mean=moments.means[0], weight=moments.weight)


def _standardised_responses(
    summary: TargetSummary, location: Array, centred: bool, max_unit: Array | float
) -> ResponseEncoder:
    """Return the encoder Y = (y - centre) / unit, for a loss that is equivariant to y's scale.

    `location` is a typical y for each output, from which the fit will start. It is the centre if
    the model has an intercept; otherwise the centre is 0. The unit is the root mean square of y
    about the centre, up to `max_unit`.
    """
    moments = summary.moments
    assert moments is not None
    centre = location if centred else 0.0 * location
    variance = moments.squares[0] / moments.weight
    root_mean_square = np.sqrt(variance + np.square(moments.means[0] - centre))
    if not np.isfinite(root_mean_square).all():
        raise ValueError("The squares of y overflow float64. Rescale y.")
    unit = np.minimum(np.where(root_mean_square > 0, root_mean_square, 1), max_unit)
    return ResponseEncoder(
        mean=(location - centre) / unit, weight=moments.weight, centre=centre, unit=unit
    )


@saved_as("squared_loss")
class Squared(Loss):
    """The loss of least squares, (y - f)² / 2."""

    is_quadratic = True
    metric = "RMSE"

    def value(self, Y: Array, f: Array) -> Array:
        return np.square(f - Y) / 2

    def gradient(self, Y: Array, f: Array) -> Array:
        return f - Y

    def hessian(self, Y: Array, f: Array) -> Array:
        return np.ones_like(f)

    def prepare(self, summary: TargetSummary, centred: bool) -> tuple[Loss, ResponseEncoder]:
        mean_target = _unscaled_responses(summary).mean
        return self, _standardised_responses(summary, mean_target, centred, max_unit=np.inf)


@saved_as("huber_loss", "delta")
@dataclass(frozen=True, eq=False)
class Huber(Loss):
    """Huber's (1964) robust loss of r = f - y: r²/2 up to |r| = δ, and δ(|r| - δ/2) beyond."""

    # δ: a float, or an array with one for each output. None until it has been chosen on a sample.
    delta: Any

    def value(self, Y: Array, f: Array) -> Array:
        clipped_residual = self.gradient(Y, f)
        return clipped_residual * (f - Y - clipped_residual / 2)

    def gradient(self, Y: Array, f: Array) -> Array:
        return np.clip(f - Y, -self.delta, self.delta)

    def hessian(self, Y: Array, f: Array) -> Array:
        # The true Hessian is zero beyond δ, where all rows may be. This one decays as (δ/r)².
        return np.square(self._irls_weights(Y, f))

    def newton_derivatives(self, Y: Array, f: Array) -> tuple[Array, Array]:
        return self.gradient(Y, f), self._irls_weights(Y, f)

    def _irls_weights(self, Y: Array, f: Array) -> Array:
        """Return min(1, δ/|r|), the weights of iteratively reweighted least squares."""
        return self.delta / np.maximum(np.abs(f - Y), self.delta)

    def best_constant(self, Y: Array, weights: Array) -> Array:
        return central_mean(Y)

    def prepare(self, summary: TargetSummary, centred: bool) -> tuple[Loss, ResponseEncoder]:
        assert summary.moments is not None
        require_weight(summary.moments.weight)
        # One outlier could put the mean too far from all other rows for the descent to start.
        median = np.median(summary.medians, axis=0)
        responses = _standardised_responses(summary, median, centred, max_unit=self.delta)
        return Huber(self.delta / responses.unit), responses


@saved_as("poisson_loss")
class Poisson(Loss):
    """Half the Poisson deviance, with a log link: μ - y + y log(y/μ), for the mean μ = exp(f).

    This is the negative log-likelihood less its minimum over f. Without that subtraction, large
    counts would leave a sum of losses too few significant digits.
    """

    metric = "Poisson deviance"
    mean_range = (_MEAN_MARGIN, np.inf)

    def value(self, Y: Array, f: Array) -> Array:
        log_counts = np.log(np.where(Y > 0, Y, 1))
        return self.mean(f) - Y + Y * (log_counts - f)

    def gradient(self, Y: Array, f: Array) -> Array:
        return self.mean(f) - Y

    def hessian(self, Y: Array, f: Array) -> Array:
        return self.mean(f)

    def mean(self, f: Array) -> Array:
        """Return the expected counts."""
        return _bounded_exp(f)

    def link(self, mean: Array) -> Array:
        return np.log(mean)

    def check(self, y: Array, weights: Array) -> None:
        is_negative = (y.min(axis=1) < 0) & (weights > 0)
        if is_negative.any():
            row = int(is_negative.argmax())
            remedy = "The Poisson loss needs counts or rates, which are at least 0."
            raise RowError(f"y contains the negative value {y[row].min()}", row, remedy)

    def prepare(self, summary: TargetSummary, centred: bool) -> tuple[Loss, ResponseEncoder]:
        responses = _unscaled_responses(summary)
        if not responses.mean.all():
            raise ValueError(
                f"y is zero in every row, so the {type(self).__name__} loss has no minimum."
            )
        return self, responses


def _bounded_exp(exponents: Array) -> Array:
    return np.exp(np.minimum(exponents, _MAX_EXPONENT))


@saved_as("tweedie_loss", "power")
@dataclass(frozen=True, eq=False)
class Tweedie(Poisson):
    """Half the Tweedie deviance, with a log link, for a y whose variance is proportional to μ^p.

    The `power` p is in (1, 2]. For the mean μ = exp(f), the loss is

        μ^(2-p) / (2-p) - y μ^(1-p) / (1-p) + y^(2-p) / ((1-p)(2-p)).

    Its limit at p = 2 is that of the gamma distribution, log(μ/y) + y/μ - 1, which needs y > 0.
    """

    power: float
    metric = "Tweedie deviance"

    def value(self, Y: Array, f: Array) -> Array:
        p = self.power
        if p == 2:
            return f + Y * _bounded_exp(-f) - 1 - np.log(Y)
        mean_term = _bounded_exp((2 - p) * f) / (2 - p)
        cross_term = Y * _bounded_exp((1 - p) * f) / (1 - p)
        response_term = Y ** (2 - p) / ((1 - p) * (2 - p))
        return mean_term - cross_term + response_term

    def gradient(self, Y: Array, f: Array) -> Array:
        p = self.power
        return _bounded_exp((2 - p) * f) - Y * _bounded_exp((1 - p) * f)

    def hessian(self, Y: Array, f: Array) -> Array:
        p = self.power
        return (2 - p) * _bounded_exp((2 - p) * f) + (p - 1) * Y * _bounded_exp((1 - p) * f)

    def newton_derivatives(self, Y: Array, f: Array) -> tuple[Array, Array]:
        # The Hessian of a small y is far below what it will be a step later, so it gets a floor
        # of half the Fisher information.
        fisher_information = _bounded_exp((2 - self.power) * f)
        return self.gradient(Y, f), np.maximum(self.hessian(Y, f), fisher_information / 2)

    def check(self, y: Array, weights: Array) -> None:
        is_gamma = self.power == 2
        row_minima = y.min(axis=1)
        is_outside_domain = row_minima <= 0 if is_gamma else row_minima < 0
        is_invalid = is_outside_domain & (weights > 0)
        if not is_invalid.any():
            return
        row = int(is_invalid.argmax())
        noun = "negative value" if row_minima[row] < 0 else "value"
        domain = "above 0; a lower power allows 0" if is_gamma else "of at least 0"
        remedy = f"The Tweedie loss with power={self.power:g} needs y {domain}."
        raise RowError(f"y contains the {noun} {row_minima[row]}", row, remedy)


@saved_as("logistic_loss")
class Logistic(Loss):
    """The log loss of two classes, log(1 + exp(f)) - y f.

    Y is 1 for the second class and 0 for the first, and f is the log-odds of the second. `mean` is
    not defined here: a fitted predictor gives the first class a score of 0, and uses `Softmax`.
    """

    mean_range = (_MEAN_MARGIN, 1 - _MEAN_MARGIN)

    def value(self, Y: Array, f: Array) -> Array:
        return np.logaddexp(0, f * (1 - 2 * Y))

    def gradient(self, Y: Array, f: Array) -> Array:
        # This is expit(f) - Y, without the cancellation where a probability is near 1.
        sign = 1 - 2 * Y
        return sign * expit(sign * f)

    def hessian(self, Y: Array, f: Array) -> Array:
        return expit(f) * expit(-f)

    def link(self, mean: Array) -> Array:
        return np.log(mean / (1 - mean))

    def newton_derivatives(self, Y: Array, f: Array) -> tuple[Array, Array]:
        probabilities = 1 / (1 + np.exp(-f.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)))
        return probabilities - Y, probabilities * (1 - probabilities)

    def dispersion(self, gradients: Array, hessians: Array) -> float:
        return 1.0


@saved_as("softmax_loss")
class Softmax(Loss):
    """The log loss of multinomial logistic regression, log Σ_k exp(f_k) - f_c, for true class c.

    Y is one-hot. Adding a constant to all the scores of a row changes nothing, so `link` and
    `minimum_norm` choose the solution that sums to zero over the classes.
    """

    metric = "log loss"

    def value(self, Y: Array, f: Array) -> Array:
        shifted = _subtract_row_maxima(f)
        log_normalisers = np.log(_row_sums(np.exp(shifted)))
        return Y * (log_normalisers - shifted)

    def gradient(self, Y: Array, f: Array) -> Array:
        return self.mean(f) - Y

    def hessian(self, Y: Array, f: Array) -> Array:
        probabilities = self.mean(f)
        return probabilities * (1 - probabilities)

    def mean(self, f: Array) -> Array:
        """Return the probabilities of the classes."""
        probabilities = np.exp(_subtract_row_maxima(f))
        probabilities /= _row_sums(probabilities)
        return probabilities

    def link(self, mean: Array) -> Array:
        return self.minimum_norm(np.log(np.maximum(mean, _MIN_CLASS_PROBABILITY)))

    def newton_derivatives(self, Y: Array, f: Array) -> tuple[Array, Array]:
        probabilities = self.mean(f)
        return probabilities - Y, probabilities * (1 - probabilities)

    def dispersion(self, gradients: Array, hessians: Array) -> float:
        return 1.0

    def minimum_norm(self, coef: Array) -> Array:
        return coef - coef.mean(axis=0)


def _subtract_row_maxima(f: Array) -> Array:
    """Shift each row so that its largest score is 0, and no exponential can overflow."""
    n_rows, n_columns = f.shape
    # NumPy's own reduction is several times slower along short rows.
    if n_columns <= _MAX_COLUMNS_IN_LOOP < n_rows:
        row_maxima = reduce(np.maximum, f.T)
    else:
        row_maxima = f.max(axis=1)
    return f - row_maxima[:, None]


def _row_sums(values: Array) -> Array:
    """Return the sums as a column (n×1). Along short rows `einsum` is quicker than `sum`."""
    return np.einsum("ij->i", values)[:, None]


@dataclass(frozen=True, eq=False)
class LogLoss(Softmax):
    """A classifier's loss before its classes are known.

    `prepare` resolves it into `Logistic` for two classes or `Softmax` for more, and multiplies
    each row's weight by the `class_weight` of its label.
    """

    class_weight: ClassWeight = None

    def prepare(self, summary: TargetSummary, centred: bool) -> tuple[Loss, ResponseEncoder]:
        assert summary.class_totals is not None
        classes = tuple(summary.class_totals)
        class_totals = np.array(list(summary.class_totals.values()))
        require_weight(class_totals.sum())
        factors = _class_weight_factors(self.class_weight, classes, class_totals)
        total_weight = float(class_totals @ factors)
        require_weight(total_weight)
        priors = class_totals * factors / total_weight

        is_binary = len(classes) == 2
        responses = ResponseEncoder(
            # Of two classes, only the second has a score.
            mean=priors[1:] if is_binary else priors,
            weight=total_weight,
            classes=classes,
            class_weights=factors,
        )
        loss = Logistic() if is_binary else Softmax()
        return loss, responses

    @property
    def predictor_link(self) -> Loss:
        return Softmax()


def _class_weight_factors(class_weight: ClassWeight, classes: Classes, totals: Array) -> Array:
    """Return the factor on the sample weights of each class, given each class's total weight.

    "balanced" gives every class that has any weight the same total, and keeps the overall total.
    """
    if class_weight == "balanced":
        mean_total = totals.sum() / np.count_nonzero(totals)
        return mean_total / np.where(totals > 0, totals, np.inf)
    factor_of_label = class_weight or {}
    unknown_labels = set(factor_of_label) - set(classes)
    unweighted_classes = set(classes) - set(factor_of_label)
    # A subset of the rows may lack a label, which is no error as long as every class has a weight.
    if unknown_labels and unweighted_classes:
        raise ValueError(
            f"class_weight has the labels {list(factor_of_label)}, but y has {list(classes[:20])}. "
            "Give it labels of the same type and spelling."
        )
    return np.array([float(factor_of_label.get(label, 1)) for label in classes])


@saved_as("bounded", "link lowest highest", link="inner")
@dataclass(frozen=True, eq=False)
class ClippedLink(Squared):
    """An inverse link that clips predictions to the natural range of y, such as [0, ∞).

    It is never minimised. A self-tuned regressor's predictor uses only its `mean`.
    """

    # The loss whose `mean` is applied before clipping, or None for the identity link.
    inner: Loss | None
    # The bounds, one for each output.
    lowest: Array | float
    highest: Array | float

    def mean(self, f: Array) -> Array:
        unclipped = f if self.inner is None else self.inner.mean(f)
        return np.clip(unclipped, self.lowest, self.highest)


def loss_from_name(name: str, delta: float | None = None, class_weight: ClassWeight = None) -> Loss:
    """Return the loss "squared", "poisson", "huber" (with `delta`) or "log" (`class_weight`)."""
    losses = {
        "squared": Squared(),
        "poisson": Poisson(),
        "huber": Huber(delta),
        "log": LogLoss(class_weight),
    }
    return losses[name]
