"""Alternating descent for a factorisation Y ≈ B W', accelerated by momentum.

A solver supplies a `Step`, which updates both factors once, and `descend` repeats it. `from_rows/`
fits every model in this way, and `from_gram/active_set.py` uses it to compare its starts cheaply.

This serves the NMF models. B holds the rows' amounts of the parts. The *basis* W has a column for
each of the Q parts, and Q is the rank. There are D features and P columns of Y.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from dask_rff.factors.basis import MIN_ENTRY, normalise_columns
from dask_rff.utils.arrays import Array

# Convergence is judged on the fall of the loss over this many steps. A heuristic.
_CONVERGENCE_WINDOW = 5
# Sweeps over the columns of a factor in one update. A heuristic.
_N_SWEEPS = 3
# The range of the ratio, new to old, that momentum may extend for one entry. A heuristic.
_MIN_RATIO = 0.2
_MAX_RATIO = 5


class Iterate(NamedTuple):
    """The non-negative factors at one point of a descent."""

    # A (D×Q) with B = Z A, if there are features Z. Otherwise B itself (n×Q). It has no rows if
    # the step finds or keeps this factor for itself.
    coef: Array
    # W, P×Q.
    basis: Array
    # For counts in several batches: each batch's factor for the mean of each column.
    batch_effects: Array | None = None

    def basis_in_batch(self, batch: int) -> Array:
        if self.batch_effects is None:
            return self.basis
        return self.basis * self.batch_effects[batch, :, None]

    @classmethod
    def of_basis(cls, basis: Array) -> "Iterate":
        """Return the iterate of a descent that moves the basis alone."""
        return cls(np.empty((0, basis.shape[1])), basis)


# Returns the next iterate, and a loss that lies between that of its argument and that of the next.
Step: TypeAlias = Callable[[Iterate], tuple[Iterate, float]]
# Takes the new iterate, the old one and a momentum in [0, 1), and goes on beyond the new one.
Extrapolation: TypeAlias = Callable[[Iterate, Iterate, float], Iterate]


class Descent(NamedTuple):
    """The result of `descend`."""

    iterate: Iterate
    # The loss of each accepted step.
    losses: list[float]
    converged: bool


def descend(
    step: Step, start: Iterate, extrapolate: Extrapolation, *, tol: float, max_steps: int
) -> Descent:
    """Repeat a step with Nesterov's momentum, restarting the momentum whenever the loss rises.

    This is the adaptive restart of O'Donoghue and Candès (2015). A rejected step counts towards
    `max_steps`. The descent has converged once the last `_CONVERGENCE_WINDOW` steps together
    lower the loss by no more than `tol` times its size.
    """
    current = start
    extrapolated = start
    losses: list[float] = []
    n_since_restart = 0
    for _ in range(max_steps):
        updated, loss = step(extrapolated)
        # The first two steps after a restart have no momentum to blame. NaN counts as a rise.
        if n_since_restart > 1 and not loss <= losses[-1]:
            extrapolated = current
            n_since_restart = 0
            continue
        losses.append(loss)
        extrapolated = extrapolate(updated, current, nesterov_momentum(n_since_restart))
        current = updated
        n_since_restart += 1
        if len(losses) > _CONVERGENCE_WINDOW:
            recent_decrease = losses[-1 - _CONVERGENCE_WINDOW] - loss
            if recent_decrease <= tol * abs(loss):
                return Descent(current, losses, converged=True)
    return Descent(current, losses, converged=False)


def nesterov_momentum(n_steps: int) -> float:
    """Return Nesterov's usual momentum after k steps, k / (k + 3)."""
    return n_steps / (n_steps + 3)


def extrapolate_linearly(new: Iterate, old: Iterate, momentum: float) -> Iterate:
    """Return max(new + momentum·(new - old), 0), which suits additive updates."""
    coef = np.maximum(new.coef + momentum * (new.coef - old.coef), 0)
    basis = np.maximum(new.basis + momentum * (new.basis - old.basis), 0)
    return Iterate(coef, basis)


def extrapolate_in_logs(new: Iterate, old: Iterate, momentum: float) -> Iterate:
    """Extrapolate the logarithms of both factors, which suits multiplicative updates."""
    coef = extend_ratio(new.coef, old.coef, momentum)
    basis = extend_ratio(new.basis, old.basis, momentum)
    effects = new.batch_effects
    if effects is not None and old.batch_effects is not None:
        effects = extend_ratio(effects, old.batch_effects, momentum)
    return Iterate(np.maximum(coef, MIN_ENTRY), normalise_columns(basis), effects)


def extend_ratio(new: Array, old: Array, momentum: float) -> Array:
    """Return new·(new / old)^momentum for positive arrays, with the ratio clipped."""
    return new * np.clip(new / old, _MIN_RATIO, _MAX_RATIO) ** momentum


def sweep_columns(A: Array, target: Array, M: Array, n_sweeps: int = _N_SWEEPS) -> Array:
    """Lower tr(A M A') - 2⟨A, target⟩ over A ≥ 0, by minimising over each column in turn.

    This is the update of hierarchical alternating least squares (HALS; Cichocki and Phan 2009).
    For ‖Y - A W'‖², `target` is Y W (n×Q) and M is W'W (Q×Q). Returns a new n×Q array.
    """
    A = A.copy(order="F")
    # A column whose diagonal entry is zero has no effect on the objective.
    active_columns = np.flatnonzero(M.diagonal() > 0)
    for _ in range(n_sweeps):
        for q in active_columns:
            newton_step = (target[:, q] - A @ M[q]) / M[q, q]
            A[:, q] = np.maximum(A[:, q] + newton_step, 0)
    return A
