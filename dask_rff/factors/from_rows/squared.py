"""Updates for ‖Y - B W'‖² with free amounts B ≥ 0 (n×Q) and a basis W ≥ 0 (P×Q).

Each factor is updated by hierarchical alternating least squares (`sweep_columns`). Before each
update, the missing entries of Y are imputed by the current B W', as in EM.

`on_sample.py` updates both factors in turn. A pass over all rows (`method.py`) cannot keep N×Q
amounts, so there each block finds its own anew, and only W is carried from step to step.

This is part of `NMF`. The *basis* W has a column for each of the Q parts, and Q is the rank. There
are N rows and P columns of Y.
"""

from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from dask_rff.factors.basis import TINY, normalise_columns
from dask_rff.factors.descent import Iterate, sweep_columns
from dask_rff.factors.from_rows.block import Block
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.numerics.reduction import Reduction
from dask_rff.utils.arrays import Array

# The updates that find each row's amounts for a fixed basis. A heuristic.
_N_AMOUNT_STEPS = 40
# Sweeps over W after a pass. They cost far less than the pass, so there are many. A heuristic.
_N_SWEEPS_PER_PASS = 20


class _Statistics(NamedTuple):
    """The sums over some rows that an update of W needs, with missing entries imputed."""

    # Y'B, P×Q.
    YtB: Array
    # B'B, Q×Q.
    BtB: Array
    # The residual sum of squares, a scalar.
    loss: Array

    def plus(self, other: "_Statistics") -> "_Statistics":
        return _Statistics._make(map(add, self, other))


def alternating_step(Y: Observations, iterate: Iterate) -> tuple[Iterate, float]:
    """Update B and then W. Return them, and the loss between the two updates."""
    W = iterate.basis
    B = sweep_columns(iterate.coef, Y.values @ W + Y.imputed(iterate.coef, W) @ W, W.T @ W)
    statistics = _statistics(Y, B, W)
    W = sweep_columns(W, statistics.YtB, statistics.BtB)
    column_sums = np.maximum(W.sum(axis=0), TINY)
    return Iterate(B * column_sums, W / column_sums), float(statistics.loss)


def basis_step(rows: Reduction[Block], iterate: Iterate) -> tuple[Iterate, float]:
    """Update W alone, in one pass. Return the new iterate, and the loss before the update."""
    summarise = partial(block_statistics, iterate.basis)
    arrays = rows.reduce_to_arrays("factors", summarise, _Statistics.plus, _Statistics._asdict)
    totals = _Statistics(**arrays)
    W = sweep_columns(iterate.basis, totals.YtB, totals.BtB, _N_SWEEPS_PER_PASS)
    return Iterate.of_basis(normalise_columns(W)), float(totals.loss)


def block_statistics(W: Array, block: Block) -> _Statistics:
    """Return the sums at the block's own best amounts."""
    return _statistics(block.Y, fit_amounts(block.Y, W), W)


def _statistics(Y: Observations, B: Array, W: Array) -> _Statistics:
    imputed = Y.imputed(B, W)
    YtB = Y.values.T @ B + imputed.T @ B
    BtB = B.T @ B
    loss = Y.sum_of_squares + (imputed**2).sum() - np.vdot(W, 2 * YtB - W @ BtB)
    return _Statistics(YtB, BtB, loss)


def fit_amounts(Y: Observations, W: Array) -> Array:
    """Return each row's non-negative least-squares amounts (n×Q) for a fixed basis."""
    YW = Y.values @ W
    WtW = W.T @ W
    unconstrained = YW @ np.linalg.pinv(WtW, hermitian=True)
    B = np.maximum(unconstrained, 0)
    for _ in range(_N_AMOUNT_STEPS):
        B = sweep_columns(B, YW + Y.imputed(B, W) @ W, WtW)
    return B


def shrunken_amounts(Y: Observations, W: Array, predicted: Array) -> Array:
    """Return each row's amounts (n×Q), shrunk towards those `predicted` from its features.

    This is a positive-part estimator in the manner of James and Stein. For a row's least-squares
    amounts b and its prediction p, it is p + max(1 - Q σ² / ‖W (b - p)‖², 0) (b - p). The noise
    variance σ² comes from the row's own residuals. A row with no observed entry gets p.
    """
    n_columns, rank = W.shape
    WtW = W.T @ W
    B = fit_amounts(Y, W)
    imputed = Y.imputed(B, W)
    n_observed = n_columns - np.diff(Y.missing.indptr)

    row_squares = (Y.values**2 + imputed**2) @ np.ones(n_columns)
    residual_squares = row_squares - np.vecdot(B, 2 * (Y.values @ W + imputed @ W) - B @ WtW)
    noise_variances = residual_squares / np.maximum(n_observed - rank, 1)

    deviations = B - predicted
    deviation_squares = np.vecdot(deviations @ WtW, deviations)
    weights = np.clip(1 - rank * noise_variances / np.maximum(deviation_squares, TINY), 0, 1)
    weights[n_observed == 0] = 0
    return predicted + weights[:, None] * deviations
