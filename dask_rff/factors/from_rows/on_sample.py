"""A factorisation of the rows in memory, which also chooses its rank and its bandwidth."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from dask_rff.factors.from_rows import starts
from dask_rff.factors.from_rows import updates as steps
from dask_rff.factors.from_rows.entries import Entries
from dask_rff.factors.from_rows.starts import Contrasts
from dask_rff.factors.from_rows.updates import Point
from dask_rff.utils.arrays import Array

# A trial on half of the counts takes so many steps, and moves the bandwidth at most so often.
_TRIAL_STEPS, _MOST_MOVES = 25, 6
# How many counts of its own a row's neighbours may be worth.
_PRIORS = (3.0, 30.0, 100.0, 300.0, 1000.0)
# Most of the loss is noise that no step can lower, and steps in memory are cheap.
_FINER = 0.1
# Trials of a rank hide this share of about so many entries, from rows within these bounds.
_HIDDEN, _TRIAL_ENTRIES, _TRIAL_ROWS, _RANK_STEPS = 0.1, 10**6, (1000, 3000), 100
# A higher rank must gain so many standard errors. Fewer columns than this show no edge of noise.
_SURE, _NARROW = 2.0, 40
# A rank from the spectrum of counts is taken as it is up to here.
_PLAUSIBLE = 10


@dataclass(frozen=True, eq=False)
class Factored:
    point: Point
    losses: list[float]
    converged: bool
    # For each part, if there were several starts.
    stability: Array | None = None


@dataclass(frozen=True, eq=False)
class Factoring:
    """The settings of a factorisation by passes. A rank of None is chosen."""

    is_poisson: bool
    rank: int | None
    n_init: int
    tol: float
    max_iter: int
    seed: int
    report: Callable[[str], None] = lambda remark: None

    def weighted(self, Y: Entries, weights: Array) -> Entries:
        return Y.scaled(weights if self.is_poisson else np.sqrt(weights))

    def chosen_rank(self, Y: Entries) -> int:
        """Return the rank for rows without features."""
        if self.rank or self._needs_trials(Y):
            return self.rank or self._rank_by_trials(Y, None)
        if not self.is_poisson:
            return starts.rank_of_squares(Y, np.random.RandomState(self.seed))
        rng = np.random.RandomState(self.seed)
        rank = starts.rank_of_counts(*Y.halves(rng), None, rng)
        return rank if _is_plausible(rank, Y) else self._rank_by_trials(Y, None, rank)

    def _needs_trials(self, Y: Entries) -> bool:
        """Whether the spectrum would mislead: through gaps, scaled counts, or too few columns."""
        is_odd = (Y.values.data % 1).any() if self.is_poisson else Y.n_columns < _NARROW
        return bool(Y.gaps.nnz or is_odd)

    def _rank_by_trials(self, Y: Entries, Z: Array | None, guess: int = 0) -> int:
        """Hide some entries, and raise the rank for as long as that fills them in better.

        A `guess` stands if it does better than a rank just below it.
        """
        few = slice(int(np.clip(_TRIAL_ENTRIES // Y.n_columns, *_TRIAL_ROWS)))
        shown, hidden, values = Y[few].hiding(_HIDDEN, np.random.RandomState(self.seed))
        quick = replace(self, n_init=1, max_iter=_RANK_STEPS, report=lambda _: None)

        @cache
        def errors(rank: int) -> Array:
            self.report(f"trying rank {rank}")
            B, W = quick.fitted(shown, None if Z is None else Z[few], rank).point
            if Z is not None:
                B = np.maximum(Z[few] @ B, steps.FLOOR)
                B *= (shown.totals / (B * (1 - shown.gaps @ W)).sum(axis=1).clip(1e-30))[:, None]
            # Roots even out the noise of counts, and keep a few wild fills from deciding.
            return np.square(np.sqrt(hidden.at_gaps(B, W).data) - np.sqrt(values))

        def beats(rank: int, other: int) -> bool:
            return (gains := errors(other) - errors(rank)).sum() > _SURE * np.linalg.norm(gains)

        if len(values) == 0 or (guess > 1 and beats(guess, guess - 1)):
            return max(guess, 1)
        best = 1
        for rank in range(2, min(starts.MOST_CHOSEN_RANK, Y.n_columns) + 1):
            best = rank if rank <= best + 2 and beats(rank, best) else best
        return best

    def trials(
        self, Y: Entries, features: Callable[[int], Array], *, may_move: bool
    ) -> tuple[int, int, float]:
        """Fit half of each count and score the other half.

        `features` gives Z for a bandwidth so many moves narrower than the first. Return the best
        move, the rank, and how many of a row's own counts its features are worth.
        """
        first, second = Y.halves(rng := np.random.RandomState(self.seed))
        settled = self.rank or (self._needs_trials(Y) and self._rank_by_trials(Y, features(0)))

        @cache
        def tried(move: int) -> tuple[float, Array, Array]:
            self.report("choosing")
            Z = features(move)
            rank = settled or starts.rank_of_counts(first, second, Z, rng)
            quick = replace(self, n_init=1, max_iter=_TRIAL_STEPS, report=lambda _: None)
            A, W = quick.fitted(first, Z, rank).point
            return _held_out_loss(second, B := Z @ A, W), B, W

        move = 0
        for direction in (-1, 1) * may_move:
            while abs(move) < _MOST_MOVES and tried(move + direction)[0] < tried(move)[0]:
                move += direction
            if move:
                break
        _, B, W = tried(move)
        few = slice(600)
        own = (steps.shrunk_counts(first[few], W, B[few], prior) for prior in _PRIORS)
        best = np.argmin([_held_out_loss(second[few], amounts, W) for amounts in own])
        if not (_is_plausible(rank := W.shape[1], Y) or settled):
            rank = self._rank_by_trials(Y, features(move), rank)
        return move, rank, _PRIORS[best]

    def fitted(self, Y: Entries, Z: Array | None, rank: int) -> Factored:
        """Return the best of `n_init` starts."""
        if rank > Y.n_columns:
            raise ValueError(
                f"rank={rank} is above the number of outputs, n_features={Y.n_columns}."
            )
        rng, contrasts = np.random.RandomState(self.seed), Contrasts.of(Y, Z)
        bases = (contrasts.start(rank, rng, at_random=turn > 0) for turn in range(self.n_init))
        best, *others = sorted((self._from(Y, Z, W) for W in bases), key=lambda f: f.losses[-1])
        if not others:
            return best
        return replace(
            best, stability=starts.stability(best.point[1], [f.point[1] for f in others])
        )

    def _from(self, Y: Entries, Z: Array | None, W: Array) -> Factored:
        if not self.is_poisson:
            return self.descended(partial(steps.squares_step, Y), (steps.own_squares(Y, W), W))
        sizes = np.maximum(Y.totals, steps.FLOOR) if Z is None else np.ones(Z.shape[1])
        A = np.outer(sizes, np.full(W.shape[1], 1 / W.shape[1]))
        return self.descended(lambda at: steps.after_counts(at, steps.count_sums(Y, Z, at)), (A, W))

    def descended(self, step: steps.Step, point: Point, most_passes: int | None = None) -> Factored:
        """Descend in memory, or by at most so many passes."""

        def reported(at: Point) -> tuple[Point, float]:
            following, loss = step(at)
            self.report(f"loss {loss:.7g}")
            return following, loss

        beyond, tol = steps.in_logs if self.is_poisson else steps.in_line, self.tol
        limits = (
            (tol, min(most_passes, self.max_iter)) if most_passes else (_FINER * tol, self.max_iter)
        )
        return Factored(*steps.descend(reported, point, beyond, *limits))


def _is_plausible(rank: int, Y: Entries) -> bool:
    """Counts that vary more than Poisson's pass for many parts, since their halves agree."""
    return rank <= min(_PLAUSIBLE, Y.n_columns // 2)


def _held_out_loss(Y: Entries, B: Array, W: Array) -> float:
    """Return the loss of the shares alone. A column that the fit never saw gets a small one."""
    B = np.maximum(B, steps.FLOOR)
    W, B = 0.999 * W + 0.001 / len(W), B / (B * (1 - Y.gaps @ W)).sum(axis=1, keepdims=True)
    return Y.ratio_sums(B, W)[2]
