"""The *head* of `DiffusionClassifier`: a linear classifier on standardised diffusion coordinates.

This module holds the fitted head, and what both ways to fit one share. `penalized_head.py` has the
default, and `reference_head.py` has the unpenalised heads of R's OmicSelector.

There are k coordinates and K classes. Of two classes, the first is the *control* and the second the
*case*, and there is one score, which is higher for cases. More classes have a score each.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as


@saved_as("head", "kind reason coef intercept center scale")
@dataclass(frozen=True, eq=False)
class Head:
    """score = intercept + coef · (coordinates - center) / scale.

    Attributes
    ----------
    kind : "glm", "diag_lda", "penalized" or "constant"
    reason : str
        Why the model has this kind.
    coef, intercept : array of k and a float; for K > 2 classes, arrays of K×k and K
    center, scale : arrays of k
        The mean and the standard deviation of each coordinate in the training rows.
    """

    kind: str
    reason: str
    coef: Array
    intercept: Array | float
    center: Array
    scale: Array

    def scores(self, coordinates: Array) -> Array:
        """Return the n scores of these coordinates (n×k), or n×K for more than two classes."""
        return (coordinates - self.center) @ (self.coef / self.scale).T + self.intercept


class HeadFit(NamedTuple):
    """A fitted head, and whether the user should be warned with its `reason`."""

    head: Head
    needs_warning: bool


class LabelledCoordinates(NamedTuple):
    """One block of the training rows, as a head is fitted on them."""

    # The diffusion coordinates (n×k), before standardisation.
    coordinates: Array
    # Each row's position among the classes.
    class_codes: Array
    # The sample weights, which are all above zero.
    weights: Array


@dataclass(frozen=True, eq=False)
class ClassMoments:
    """Weighted moments of the training rows' coordinates, overall and by class."""

    # The overall mean (k), and the sums of squares about it (k).
    mean: Array
    sum_of_squares: Array
    # The total weight of each class (K).
    class_weights: Array
    # Each class's mean less the overall mean (K×k).
    class_offsets: Array
    # The total weight, or the number of rows if that is larger. So whole weights count as repeated
    # rows, while weights that sum to 1 still leave degrees of freedom.
    n_observations: float

    def variances(self, sum_of_squares: Array, ddof: int) -> Array:
        """Return the variances for weighted sums of squares about `ddof` estimated means."""
        observations_per_weight = self.n_observations / self.class_weights.sum()
        return sum_of_squares * observations_per_weight / max(self.n_observations - ddof, 1)

    def standard_deviations(self, ddof: int, eps: float) -> Array:
        """Return each coordinate's standard deviation, or `eps` if that is larger."""
        return np.maximum(np.sqrt(self.variances(self.sum_of_squares, ddof)), eps)


def constant_head(moments: ClassMoments, eps: float) -> HeadFit:
    """Return the head whose every score is 0, for a diffusion map without coordinates."""
    n_classes = len(moments.class_weights)
    n_coordinates = len(moments.mean)
    is_binary = n_classes == 2
    head = Head(
        kind="constant",
        reason="No diffusion mode is above eig_floor, so every score is 0.",
        coef=np.zeros(n_coordinates if is_binary else (n_classes, n_coordinates)),
        intercept=0.0 if is_binary else np.zeros(n_classes),
        center=moments.mean,
        scale=moments.standard_deviations(ddof=1, eps=eps),
    )
    return HeadFit(head, needs_warning=True)


def class_probabilities(scores: Array) -> Array:
    """Return each class's probability (n×K), from n log-odds for two classes or n×K for more."""
    if scores.ndim == 2:
        return softmax(scores, axis=1)
    return np.column_stack([expit(-scores), expit(scores)])
