"""The one test of whether a step helps: a paired z-test of losses on the same held-out rows.

With dᵢ the weighted loss of row i under the baseline less that under the candidate,

    z = Σ dᵢ / √(Σ dᵢ²).

This is the statistic of Diebold and Mariano (1995), with the variance taken about zero, which is
the mean under the null hypothesis. So z ≤ √n, and one wild row cannot give more than z = 1.

The self-tuning models and the model selection of NMF call this.
"""

import numpy as np

from dask_rff.utils.arrays import Array

# A candidate that is no better than the baseline passes with a probability of about 2.3%. One that
# fits a few parameters to the tested rows, as a blend does, has a slightly different rate.
CRITICAL_Z = 2.0


def paired_z_score(
    baseline_losses: Array, candidate_losses: Array, weights: Array | float = 1.0
) -> float:
    """Return z from two arrays of n losses. It is positive if the candidate's are lower."""
    gains = weights * (baseline_losses - candidate_losses)
    standard_error = np.linalg.norm(gains)
    return float(gains.sum() / standard_error) if standard_error > 0 else 0.0


def is_improvement(
    baseline_losses: Array, candidate_losses: Array, weights: Array | float = 1.0
) -> bool:
    """Whether the candidate's held-out losses are significantly lower than the baseline's."""
    return paired_z_score(baseline_losses, candidate_losses, weights) > CRITICAL_Z
