"""Losses of scores f (n×P) against responses Y (n×P), with their first two derivatives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit

from dask_rff.fit.pieces import Responses, Survey
from dask_rff.numerics.microaggregation import central_mean
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.targets import Classes
from dask_rff.utils.arrays import Array, RowError
from dask_rff.utils.saved import saved_as

# A trial step may overshoot. Beyond this, its exponential is held finite, even when summed.
_LARGEST_EXPONENT = 300.0


class Loss(ABC):
    """A convex loss. Each method returns an entry for each row and output."""

    # Whether the gradient is linear in the scores, so that the best step can be worked out.
    is_quadratic = False
    # The figure by which a self-tuned model reports this loss.
    metric: ClassVar[str] = "mean absolute error"
    # The means whose `link` is finite.
    mean_range: ClassVar[tuple[float, float]] = (-np.inf, np.inf)

    @abstractmethod
    def value(self, Y: Array, f: Array) -> Array:
        """Return terms whose sum over the outputs is each row's loss."""

    @abstractmethod
    def gradient(self, Y: Array, f: Array) -> Array: ...

    @abstractmethod
    def hessian(self, Y: Array, f: Array) -> Array:
        """Return the second derivative, or a stand-in. It steers the steps, but not their goal."""

    def constant(self, Y: Array, weights: Array) -> Array:
        """Return the scores that suit all these rows best, or nearly."""
        return self.link(np.clip(np.average(Y, axis=0, weights=weights), *self.mean_range))

    def newton_terms(self, Y: Array, f: Array) -> tuple[Array, Array]:
        """Return the slope, and a curvature with which a whole Newton step is safe."""
        return self.gradient(Y, f), self.hessian(Y, f)

    def dispersion(self, slopes: Array, curvatures: Array) -> float:
        """Return the variance of y over that which the loss implies, from weighted derivatives."""
        return float(np.square(slopes).sum() / max(curvatures.sum(), 1e-300))

    def check(self, y: Array, weights: Array) -> None:  # noqa: B027
        """Raise a `RowError` for a y that this loss cannot take."""

    def posed(self, survey: Survey, centred: bool) -> tuple["Loss", Responses]:
        """Return the loss to descend on, and how the y that was surveyed becomes its Y."""
        assert survey.numbers is not None
        require_weight(survey.numbers.weight)
        return self, Responses(survey.numbers.means[0], survey.numbers.weight)

    @property
    def kept(self) -> "Loss | None":
        """What a predictor keeps of the loss for its `mean`, unless that changes nothing."""
        return None if type(self).mean is Loss.mean else self

    def mean(self, f: Array) -> Array:
        """Return the predictions for these scores."""
        return f

    def link(self, mean: Array) -> Array:
        """Return the constant scores that predict this mean."""
        return mean

    def normalised(self, coef: Array) -> Array:
        """Return the least coefficients (P×D) that give the same predictions."""
        return coef


def _at_unit_size(survey: Survey, start: Array, centred: bool, most: float) -> Responses:
    """Return responses of unit size, for a loss that gives the same model in any unit of y."""
    assert survey.numbers is not None
    weight, centre = survey.numbers.weight, start * centred
    unit = np.sqrt(survey.numbers.squares[0] / weight + np.square(survey.numbers.means[0] - centre))
    if not np.isfinite(unit).all():
        raise ValueError("The squares of y overflow float64. Rescale y.")
    unit = np.minimum(np.where(unit > 0, unit, 1), most)
    return Responses((start - centre) / unit, weight, centre, unit)


@saved_as("squared_loss")
class Squared(Loss):
    """(y - f)² / 2."""

    is_quadratic, metric = True, "RMSE"

    def value(self, Y: Array, f: Array) -> Array:
        return np.square(f - Y) / 2

    def gradient(self, Y: Array, f: Array) -> Array:
        return f - Y

    def hessian(self, Y: Array, f: Array) -> Array:
        return np.ones_like(f)

    def posed(self, survey: Survey, centred: bool) -> tuple[Loss, Responses]:
        return self, _at_unit_size(survey, super().posed(survey, centred)[1].mean, centred, np.inf)


@saved_as("huber_loss", "delta")
@dataclass(frozen=True, eq=False)
class Huber(Loss):
    """Squared up to a residual of `delta`, and linear beyond."""

    # One for all outputs or for each, or None until it is chosen on a sample.
    delta: Any

    def value(self, Y: Array, f: Array) -> Array:
        slope = self.gradient(Y, f)
        return slope * (f - Y - slope / 2)

    def gradient(self, Y: Array, f: Array) -> Array:
        return np.clip(f - Y, -self.delta, self.delta)

    def hessian(self, Y: Array, f: Array) -> Array:
        # The true one is zero beyond delta, where all rows may be. This fades instead.
        return np.square(self.delta / np.maximum(np.abs(f - Y), self.delta))

    def constant(self, Y: Array, weights: Array) -> Array:
        return central_mean(Y)

    def newton_terms(self, Y: Array, f: Array) -> tuple[Array, Array]:
        return self.gradient(Y, f), self.delta / np.maximum(np.abs(f - Y), self.delta)

    def posed(self, survey: Survey, centred: bool) -> tuple[Loss, Responses]:
        super().posed(survey, centred)
        # One wild value could put the mean too far from all other rows for the descent to start.
        responses = _at_unit_size(survey, np.median(survey.medians, axis=0), centred, self.delta)
        return Huber(self.delta / responses.unit), responses


@saved_as("poisson_loss")
class Poisson(Loss):
    """exp(f) - y f, less its least value, so that huge counts leave the sum its digits."""

    metric, mean_range = "Poisson deviance", (1e-9, np.inf)

    def value(self, Y: Array, f: Array) -> Array:
        return self.mean(f) - Y + Y * (np.log(np.where(Y > 0, Y, 1)) - f)

    def gradient(self, Y: Array, f: Array) -> Array:
        return self.mean(f) - Y

    def hessian(self, Y: Array, f: Array) -> Array:
        return self.mean(f)

    def check(self, y: Array, weights: Array) -> None:
        if (negative := (y.min(axis=1) < 0) & (weights > 0)).any():
            row = int(negative.argmax())
            remedy = "The Poisson loss needs counts or rates, which are at least 0."
            raise RowError(f"y contains the negative value {y[row].min()}", row, remedy)

    def posed(self, survey: Survey, centred: bool) -> tuple[Loss, Responses]:
        if not (posed := super().posed(survey, centred))[1].mean.all():
            raise ValueError(
                f"y is zero in every row, so the {type(self).__name__} loss has no minimum."
            )
        return posed

    def link(self, mean: Array) -> Array:
        return np.log(mean)

    def mean(self, f: Array) -> Array:
        """Return the expected counts."""
        return np.exp(np.minimum(f, _LARGEST_EXPONENT))


@saved_as("tweedie_loss", "power")
@dataclass(frozen=True, eq=False)
class Tweedie(Poisson):
    """Half the deviance of a y whose variance is its mean to a `power` in (1, 2]."""

    power: float
    metric = "Tweedie deviance"

    def value(self, Y: Array, f: Array) -> Array:
        if (p := self.power) == 2:
            return f + Y * self.mean(-f) - 1 - np.log(Y)
        least = Y ** (2 - p) / ((1 - p) * (2 - p))
        return self.mean((2 - p) * f) / (2 - p) - Y * self.mean((1 - p) * f) / (1 - p) + least

    def gradient(self, Y: Array, f: Array) -> Array:
        return self.mean((2 - self.power) * f) - Y * self.mean((1 - self.power) * f)

    def hessian(self, Y: Array, f: Array) -> Array:
        p = self.power
        return (2 - p) * self.mean((2 - p) * f) + (p - 1) * Y * self.mean((1 - p) * f)

    def newton_terms(self, Y: Array, f: Array) -> tuple[Array, Array]:
        # The curvature of a small y is far below what it will be a step later.
        expected = self.mean((2 - self.power) * f)
        return self.gradient(Y, f), np.maximum(self.hessian(Y, f), expected / 2)

    def check(self, y: Array, weights: Array) -> None:
        is_gamma, least = self.power == 2, y.min(axis=1)
        if (wrong := ((least < 0) | (is_gamma & (least == 0))) & (weights > 0)).any():
            value = least[row := int(wrong.argmax())]
            remedy = "above 0; a lower power allows 0" if is_gamma else "of at least 0"
            problem = f"y contains the {'negative ' * int(value < 0)}value {value}"
            raise RowError(
                problem, row, f"The Tweedie loss with power={self.power:g} needs y {remedy}."
            )


@saved_as("logistic_loss")
class Logistic(Loss):
    """Minus the log probability, for two classes: Y marks the second, and f is its log odds."""

    mean_range = (1e-9, 1 - 1e-9)

    def newton_terms(self, Y: Array, f: Array) -> tuple[Array, Array]:
        probabilities = 1 / (1 + np.exp(-f.clip(-35, 35)))
        return probabilities - Y, probabilities * (1 - probabilities)

    def dispersion(self, slopes: Array, curvatures: Array) -> float:
        return 1.0

    def value(self, Y: Array, f: Array) -> Array:
        return np.logaddexp(0, f * (1 - 2 * Y))

    def gradient(self, Y: Array, f: Array) -> Array:
        sign = 1 - 2 * Y
        return sign * expit(sign * f)

    def hessian(self, Y: Array, f: Array) -> Array:
        return expit(f) * expit(-f)

    def link(self, mean: Array) -> Array:
        return np.log(mean / (1 - mean))


@saved_as("softmax_loss")
class Softmax(Loss):
    """Minus the log probability, for one-hot Y."""

    metric = "log loss"

    def newton_terms(self, Y: Array, f: Array) -> tuple[Array, Array]:
        probabilities = self.mean(f)
        return probabilities - Y, probabilities * (1 - probabilities)

    def dispersion(self, slopes: Array, curvatures: Array) -> float:
        return 1.0

    def value(self, Y: Array, f: Array) -> Array:
        f = _below_largest(f)
        return Y * (np.log(np.einsum("ij->i", np.exp(f)))[:, None] - f)

    def gradient(self, Y: Array, f: Array) -> Array:
        return self.mean(f) - Y

    def hessian(self, Y: Array, f: Array) -> Array:
        probabilities = self.mean(f)
        return probabilities * (1 - probabilities)

    def link(self, mean: Array) -> Array:
        # A class without weight starts so low that it stays there.
        return self.normalised(np.log(np.maximum(mean, 1e-30)))

    def mean(self, f: Array) -> Array:
        """Return the probabilities."""
        odds = np.exp(_below_largest(f))
        odds /= np.einsum("ij->i", odds)[:, None]
        return odds

    def normalised(self, coef: Array) -> Array:
        return coef - coef.mean(axis=0)


def _below_largest(f: Array) -> Array:
    # NumPy's own reduction is several times slower along short rows.
    largest = reduce(np.maximum, f.T) if f.shape[1] <= 32 < len(f) else f.max(axis=1)
    return f - largest[:, None]


@dataclass(frozen=True, eq=False)
class LogLoss(Softmax):
    """The loss of labels, whose rows count by their `class_weight`. Two classes share one score."""

    class_weight: Any = None

    def posed(self, survey: Survey, centred: bool) -> tuple[Loss, Responses]:
        assert survey.classes is not None
        classes, totals = tuple(survey.classes), np.array(list(survey.classes.values()))
        require_weight(totals.sum())
        factors = class_factors(self.class_weight, classes, totals)
        require_weight(weight := float(totals @ factors))
        two, shares = len(classes) == 2, totals * factors / weight
        responses = Responses(shares[two:], weight, classes=classes, class_weights=factors)
        return Logistic() if two else Softmax(), responses

    @property
    def kept(self) -> Loss:
        return Softmax()


@saved_as("bounded", "link lowest highest", link="inner")
@dataclass(frozen=True, eq=False)
class Bounded(Squared):
    """A predictor's link that keeps the predictions of another within the natural range of y."""

    inner: Loss | None
    # One for each output.
    lowest: Array | float
    highest: Array | float

    def mean(self, f: Array) -> Array:
        return np.clip(f if self.inner is None else self.inner.mean(f), self.lowest, self.highest)


def loss_named(name: str, delta: float | None = None, class_weight: Any = None) -> Loss:
    losses = {"squared": Squared(), "poisson": Poisson(), "huber": Huber(delta)}
    return LogLoss(class_weight) if name == "log" else losses[name]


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
