"""One step of a factorisation Y ≈ B W' by passes, for counts and for the squared loss.

Rows emit `Sums`, which add up, and those give the next point. A point is a pair (A, W). With
features, B = Z A holds each row's shares. Without, A is B itself and holds amounts.
"""

from collections.abc import Callable
from operator import add
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dask_rff.factors.from_rows.entries import Entries
from dask_rff.utils.arrays import Array

Point: TypeAlias = tuple[Array, Array]
# Takes a point to the next one, and to a loss that lies between theirs.
Step: TypeAlias = Callable[[Point], tuple[Point, float]]

# No entry falls below this, since a zero would never move and a smaller number is slow.
FLOOR = 1e-12
_OWN_STEPS, _SWEEPS, _PATIENCE = 40, 3, 5


class Sums(NamedTuple):
    # What multiplies A, as a numerator and a denominator. For the squared loss, the second is B'B.
    gains: Array
    sizes: Array
    # R'B for counts, and Y'B for the squared loss.
    columns: Array
    loss: Any

    def plus(self, other: "Sums") -> "Sums":
        return Sums._make(map(add, self, other))


def count_sums(Y: Entries, Z: Array | None, point: Point) -> Sums:
    """Return the sums of an EM step, in which a gap counts as what the model expects there.

    The loss is half the deviance.
    """
    A, W = point
    B = A if Z is None else np.maximum(Z @ A.astype(Z.dtype), FLOOR, dtype=float)
    (RW, RB, logs), hidden = Y.ratio_sums(B, W), Y.gaps @ W
    present = np.maximum((B * (1 - hidden)).sum(axis=1), FLOOR)
    # A row's depth is its total count, with what its gaps would have added.
    pace = np.ones(len(B)) if Z is None else Y.totals / present
    depths = pace if Z is None else pace * B.sum(axis=1)
    RW += pace[:, None] * hidden
    RB += Y.gaps.T @ (pace[:, None] * B)
    loss = logs + depths @ present - Y.totals @ (1 + np.log(np.maximum(depths, FLOOR)))
    if Z is None:
        return Sums(RW, np.ones((1, 1)), RB, loss)
    both = (np.column_stack([RW, depths]).astype(Z.dtype).T @ Z).T.astype(float)
    return Sums(both[:, :-1], both[:, -1:], RB, loss)


def after_counts(point: Point, sums: Sums) -> tuple[Point, float]:
    A = point[0] * sums.gains / np.maximum(sums.sizes, FLOOR)
    return (np.maximum(A, FLOOR), unit_columns(point[1] * sums.columns)), float(sums.loss)


def own_counts(Y: Entries, W: Array, prior: Array | float = 0.0) -> Array:
    """Return the amounts that best give each row's own counts, plus those of any `prior`."""
    B = np.maximum(np.outer(Y.totals, np.full(W.shape[1], 1 / W.shape[1])) + prior, FLOOR)
    exposure, last = np.maximum(1 - Y.gaps @ W, FLOOR), B
    for turn in range(_OWN_STEPS):
        momentum = min(turn / (turn + 3), 0.8) * (turn < _OWN_STEPS - 3)
        ahead = np.maximum(B * np.clip(B / last, 0.2, 5) ** momentum, FLOOR)
        counted = ahead * Y.ratio_sums(ahead, W, whole=False)[0]
        last, B = B, np.maximum((counted + prior) / exposure, FLOOR)
    return B


def shrunk_counts(Y: Entries, W: Array, expected: Array, prior: float) -> Array:
    """Return each row's shares, where those `expected` are worth up to `prior` of its counts.

    They are worth less to a row that strays from them, as one across a border does.
    """
    expected = np.maximum(expected, FLOOR)
    expected, worth = expected / expected.sum(axis=1, keepdims=True), np.full(len(Y), prior / 10)
    for _ in range(3):
        B = own_counts(Y, W, worth[:, None] * expected)
        B /= B.sum(axis=1, keepdims=True)
        # Under a Dirichlet prior, this distance is about the rank over the prior's worth.
        distance = (np.square(B - expected) / (expected + 0.1 / W.shape[1])).sum(axis=1)
        worth = 1 / (1 / prior + 3 * distance / W.shape[1])
    return B


def squares_sums(Y: Entries, point: Point) -> Sums:
    """Return the sums that move W, with the gaps filled in by the model."""
    (B, W), filled = point, Y.at_gaps(*point)
    YB, BB = Y.values.T @ B + filled.T @ B, B.T @ B
    return Sums(B[:0], BB, YB, float(Y.squares + (filled**2).sum() - np.vdot(W, 2 * YB - W @ BB)))


def squares_step(Y: Entries, point: Point) -> tuple[Point, float]:
    """Sweep over the columns of B and then of W (Cichocki and Phan 2009), with gaps filled in."""
    B, W = point
    B = swept(B, Y.values @ W + Y.at_gaps(B, W) @ W, W.T @ W)
    W = swept(W, (sums := squares_sums(Y, (B, W))).columns, sums.sizes)
    sizes = np.maximum(W.sum(axis=0), 1e-300)
    return (B * sizes, W / sizes), sums.loss


def own_squares(Y: Entries, W: Array) -> Array:
    """Return the amounts of at least 0 that best give each row."""
    YW, WW = Y.values @ W, W.T @ W
    B = np.maximum(YW @ np.linalg.pinv(WW, hermitian=True), 0)
    for _ in range(_OWN_STEPS):
        B = swept(B, YW + Y.at_gaps(B, W) @ W, WW)
    return B


def shrunk_squares(Y: Entries, W: Array, expected: Array) -> Array:
    """Return amounts between those `expected` and each row's own, as James and Stein would.

    What a row's own amounts leave unexplained measures its noise.
    """
    WW, filled = W.T @ W, Y.at_gaps(B := own_squares(Y, W), W)
    squares = ((Y.values**2) + (filled**2)) @ np.ones(len(W))
    errors = squares - np.vecdot(B, 2 * (Y.values @ W + filled @ W) - B @ WW)
    noise = errors / np.maximum(len(W) - np.diff(Y.gaps.indptr) - len(WW), 1)
    moves = np.vecdot((B - expected) @ WW, B - expected)
    trust = np.clip(1 - len(WW) * noise / np.maximum(moves, 1e-300), 0, 1)
    return expected + (trust * (np.diff(Y.gaps.indptr) < len(W)))[:, None] * (B - expected)


def swept(A: Array, target: Array, M: Array, n_sweeps: int = _SWEEPS) -> Array:
    """Return A after each column has in turn lowered tr(A M A') - 2⟨A, target⟩, staying ≥ 0."""
    A = A.copy(order="F")
    for q in np.tile(np.flatnonzero(M.diagonal() > 0), n_sweeps):
        A[:, q] = np.maximum(A[:, q] + (target[:, q] - A @ M[q]) / M[q, q], 0)
    return A


def unit_columns(W: Array) -> Array:
    W = np.maximum(W / np.maximum(W.sum(axis=0), 1e-300), FLOOR)
    return W / W.sum(axis=0)


def in_logs(new: Point, old: Point, momentum: float) -> Point:
    """Return the point beyond `new`, away from `old`, for steps that multiply."""
    A, W = (a * np.clip(a / b, 0.2, 5) ** momentum for a, b in zip(new, old, strict=True))
    return np.maximum(A, FLOOR), unit_columns(W)


def in_line(new: Point, old: Point, momentum: float) -> Point:
    A, W = (np.maximum(a + momentum * (a - b), 0) for a, b in zip(new, old, strict=True))
    return A, W


def descend(
    step: Step, point: Point, beyond: Callable[..., Point], tol: float, most_steps: int
) -> tuple[Point, list[float], bool]:
    """Take steps with Nesterov's momentum, which starts again whenever the loss rises.

    Return the last point, the losses, and whether the last few fell by under `tol` of the loss.
    """
    ahead, losses, run = point, [np.inf], 0
    for _ in range(most_steps):
        following, loss = step(ahead)
        if run > 1 and not loss <= losses[-1]:
            ahead, run = point, 0
            continue
        losses.append(loss)
        point, ahead, run = following, beyond(following, point, run / (run + 3)), run + 1
        if len(losses) > _PATIENCE and losses[-1 - _PATIENCE] - loss <= tol * abs(loss):
            return point, losses[1:], True
    return point, losses[1:], False
