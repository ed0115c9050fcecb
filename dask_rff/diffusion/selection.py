"""What `DiffusionClassifier` chooses by leaving out landmarks: the transform, modes and penalty.

Each candidate is scored by ridge regression of the landmarks' one-hot labels on their modes ψ,
whose leave-one-out errors have a closed form. A mode enters as √λ ψ, so its penalty grows as its
eigenvalue λ falls. With all modes, that is kernel ridge regression on the normalised affinities.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_rff.diffusion.geometry import DiffusionSettings, Geometry
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.numerics.trials import leave_one_out_errors
from dask_rff.utils.arrays import Array

# All of the constants are heuristics.

# An absent feature lies this far below the mean log of its row, which is about where a pseudocount
# of a half puts it in a typical table. The alternatives are the rCLR, and nearly presence alone.
DEFAULT_PRESENCE = 3.0
_OTHER_PRESENCES = (0.0, 8.0)
# The numbers of modes that are compared.
MAX_CHOSEN_MODES = 200
_FEWER_MODES = (30, 10)
# The ridge penalties that are compared, for features whose variances sum to 1.
_PENALTY_GRID = np.logspace(-2, 2, 13)
# The least curvature of the log loss by which a ridge penalty is converted.
_MIN_CURVATURE = 0.01


class Choices(NamedTuple):
    """Which settings are to be chosen."""

    presence: bool
    modes: bool
    penalties: bool


class _Trial(NamedTuple):
    geometry: Geometry
    # Each landmark's squared leave-one-out error.
    errors: Array
    # The penalty of the log loss on each standardised mode.
    penalties: Array


def choose_geometry(
    fit_geometry: Callable[[DiffusionSettings], Geometry],
    settings: DiffusionSettings,
    choices: Choices,
    labels: Array,
) -> tuple[Geometry, Array | None]:
    """Return the chosen geometry of the landmarks, and any chosen penalties of its modes."""
    class_codes, classes = pd.factorize(labels, use_na_sentinel=False)
    Y = np.eye(len(classes))[class_codes]
    best = _try(fit_geometry(settings), Y)
    # Where no landmark has a zero, presence only shifts all rows alike.
    is_detected = best.geometry.is_detected
    has_zeros = not is_detected[:, is_detected.any(axis=0)].all()
    if choices.presence and has_zeros:
        for presence in _OTHER_PRESENCES:
            trial = _try(fit_geometry(replace(settings, presence=presence)), Y)
            if is_improvement(best.errors, trial.errors):
                best = trial
    if choices.modes:
        for n_modes in _FEWER_MODES:
            trial = _try(best.geometry.leading(n_modes), Y)
            if is_improvement(best.errors, trial.errors):
                best = trial
    return best.geometry, best.penalties if choices.penalties else None


def _try(geometry: Geometry, Y: Array) -> _Trial:
    """Score a geometry at its best penalty."""
    if len(geometry.eigenvalues) == 0:
        return _Trial(geometry, np.square(Y - Y.mean(axis=0)).sum(axis=1), np.empty(0))
    variances = geometry.eigenvalues / geometry.eigenvalues.sum()
    features = geometry.modes / geometry.modes.std(axis=0) * np.sqrt(variances)
    errors, penalty = leave_one_out_errors(features, Y, np.ones(len(Y)), grid=_PENALTY_GRID)
    # A ridge penalty is a ratio to the curvature of the loss. For the log loss that is p(1 - p),
    # whose mean the squared error of each class's indicator estimates.
    curvature = max(errors.mean() / Y.shape[1], _MIN_CURVATURE)
    return _Trial(geometry, errors, curvature * penalty / variances)
