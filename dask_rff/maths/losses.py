"""Losses of scores f (n×P) against responses Y (n×P), with their first two derivatives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logsumexp

from dask_rff.utils.arrays import Array

# A trial step may overshoot. Beyond this, its exponential is held finite, even when summed.
_LARGEST_EXPONENT = 300.0


class Loss(ABC):
    """A convex loss. Each method returns an entry for each row and output."""

    # Whether the gradient is linear in the scores, so that the best step can be worked out.
    is_quadratic = False

    @abstractmethod
    def value(self, Y: Array, f: Array) -> Array:
        """Return terms whose sum over the outputs is each row's loss."""

    @abstractmethod
    def slope(self, Y: Array, f: Array) -> Array: ...

    @abstractmethod
    def curvature(self, Y: Array, f: Array) -> Array:
        """Return the second derivative, or a stand-in. It steers the steps, but not their goal."""

    def link(self, mean: Array) -> Array:
        """Return the constant scores that predict this mean."""
        return mean

    def normalised(self, coef: Array) -> Array:
        """Return the least coefficients (P×D) that give the same predictions."""
        return coef


class Squared(Loss):
    """(y - f)² / 2."""

    is_quadratic = True

    def value(self, Y: Array, f: Array) -> Array:
        return np.square(f - Y) / 2

    def slope(self, Y: Array, f: Array) -> Array:
        return f - Y

    def curvature(self, Y: Array, f: Array) -> Array:
        return np.ones_like(f)


@dataclass(frozen=True, eq=False)
class Huber(Loss):
    """Squared up to a residual of `delta`, and linear beyond."""

    delta: Array

    def value(self, Y: Array, f: Array) -> Array:
        slope = self.slope(Y, f)
        return slope * (f - Y - slope / 2)

    def slope(self, Y: Array, f: Array) -> Array:
        return np.clip(f - Y, -self.delta, self.delta)

    def curvature(self, Y: Array, f: Array) -> Array:
        # The true one is zero beyond delta, where all rows may be. This fades instead.
        return np.square(self.delta / np.maximum(np.abs(f - Y), self.delta))


class Poisson(Loss):
    """exp(f) - y f, less its least value, so that huge counts leave the sum its digits."""

    def value(self, Y: Array, f: Array) -> Array:
        return self.mean(f) - Y + Y * (np.log(np.where(Y > 0, Y, 1)) - f)

    def slope(self, Y: Array, f: Array) -> Array:
        return self.mean(f) - Y

    def curvature(self, Y: Array, f: Array) -> Array:
        return self.mean(f)

    def link(self, mean: Array) -> Array:
        return np.log(mean)

    def mean(self, f: Array) -> Array:
        """Return the expected counts."""
        return np.exp(np.minimum(f, _LARGEST_EXPONENT))


class Logistic(Loss):
    """Minus the log probability, for two classes: Y marks the second, and f is its log odds."""

    def value(self, Y: Array, f: Array) -> Array:
        return np.logaddexp(0, f * (1 - 2 * Y))

    def slope(self, Y: Array, f: Array) -> Array:
        sign = 1 - 2 * Y
        return sign * expit(sign * f)

    def curvature(self, Y: Array, f: Array) -> Array:
        return expit(f) * expit(-f)

    def link(self, mean: Array) -> Array:
        return np.log(mean / (1 - mean))


class Softmax(Loss):
    """Minus the log probability, for one-hot Y."""

    def value(self, Y: Array, f: Array) -> Array:
        return Y * (logsumexp(f, axis=1, keepdims=True) - f)

    def slope(self, Y: Array, f: Array) -> Array:
        return self.mean(f) - Y

    def curvature(self, Y: Array, f: Array) -> Array:
        probabilities = self.mean(f)
        return probabilities * (1 - probabilities)

    def link(self, mean: Array) -> Array:
        # A class without weight starts so low that it stays there.
        return self.normalised(np.log(np.maximum(mean, 1e-30)))

    def mean(self, f: Array) -> Array:
        """Return the probabilities."""
        odds = np.exp(f - f.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def normalised(self, coef: Array) -> Array:
        return coef - coef.mean(axis=0)
