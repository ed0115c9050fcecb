"""Marginal screening: which columns show an effect on y by themselves (Fan and Lv 2008).

`length_scales.py` starts from it, so that hundreds of useless columns do not drown the few that
matter. It drops no column, since one may matter only in an interaction.
"""

import numpy as np
import scipy.special
import scipy.stats

from dask_rff.utils.arrays import Array

# A column is cut at its octiles, which show a curve of a few bends as well as a trend.
_N_BINS = 8
# A useless column that passes costs little, so the false discovery rate is generous.
_FALSE_DISCOVERY_RATE = 0.2


def has_marginal_effect(X: Array, Y: Array, root_weights: Array) -> Array:
    """Return whether each column of X (n×p) passes a chi-squared test of equal means in its bins.

    Y (n×P) has been centred, and multiplied by the square roots of the rows' weights (n×1).
    """
    variances = np.square(Y).mean(axis=0)
    is_varying = variances > 0
    weighted_Y = root_weights * Y[:, is_varying] / np.sqrt(variances[is_varying])
    weights = np.square(root_weights[:, 0])
    edges = np.quantile(X, np.arange(1, _N_BINS) / _N_BINS, axis=0, method="lower")

    p_values = np.ones(X.shape[1])
    for column, (values, column_edges) in enumerate(zip(X.T, edges.T, strict=True)):
        bins = column_edges.searchsorted(values)
        bin_weights = np.bincount(bins, weights)
        is_filled = bin_weights > 0
        sums = np.array([np.bincount(bins, y)[is_filled] for y in weighted_Y.T])
        degrees_of_freedom = sums.size - len(sums)
        if degrees_of_freedom > 0:
            statistic = np.sum(sums**2 / bin_weights[is_filled])
            p_values[column] = scipy.special.chdtrc(degrees_of_freedom, statistic)
    return scipy.stats.false_discovery_control(p_values) < _FALSE_DISCOVERY_RATE
