"""Fits every candidate of a search without each fold, and scores it there, from summaries alone.

A *summary* holds the means and cross-products of some rows' features and targets. A ridge or NMF
fit needs only the summary of its training rows, and its squared error is a quadratic form in the
summary of the validation rows. So nothing here reads a row. A *family* is the candidates that share
the summaries of one feature map.

`search/method.py` calls this, for `GramSearchCV`. D is the number of features.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import groupby

from dask_rff.engine.threads import N_CORES, driver_threads, one_blas_thread
from dask_rff.features.base import FeatureMap
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.system import Solved, Solver, System, sum_squared_errors
from dask_rff.linear.search.folds import FoldMoments, FoldName, Folds
from dask_rff.linear.search.grid import Candidate, narrow_moments
from dask_rff.numerics.moments import Moments
from dask_rff.numerics.precision import residuals_are_inexact
from dask_rff.utils.arrays import Array, Precision

# These three are heuristics.

# From about this many penalties, tridiagonalising Z'Z once beats a Cholesky factor for each.
_MIN_PENALTIES_TO_SHARE = 8
# Up to this D a factorisation gains little from BLAS's threads, so each fold takes a thread.
_MAX_COMPONENTS_FOR_PARALLEL_FOLDS = 2048
# Each fold in progress holds the matrices of a solve.
_MAX_PARALLEL_FOLDS = 8


@dataclass
class Scores:
    """The results of a cross-validation. Keys and members are the indices of candidates."""

    # The score on each fold, where higher is better: by default, minus the mean squared error.
    fold_scores: dict[int, list[float]] = field(default_factory=dict)
    # The fit without each fold. It is kept only if a pass over the rows is still to score it.
    fold_fits: dict[int, list[Solved]] = field(default_factory=dict)
    # The candidates whose fit or error on some fold may be spoilt by rounding error.
    inexact: set[int] = field(default_factory=set)
    # The candidates whose fit on some fold did not converge.
    unconverged: set[int] = field(default_factory=set)

    def extend(self, other: "Scores") -> None:
        """Add the results of later folds, or of other candidates."""
        for index, scores in other.fold_scores.items():
            self.fold_scores.setdefault(index, []).extend(scores)
        for index, fits in other.fold_fits.items():
            self.fold_fits.setdefault(index, []).extend(fits)
        self.inexact |= other.inexact
        self.unconverged |= other.unconverged


def n_parallel_folds(n_components: int, n_folds: int) -> int:
    """Return how many folds are solved at once."""
    if n_components > _MAX_COMPONENTS_FOR_PARALLEL_FOLDS:
        return 1
    return min(N_CORES, n_folds, _MAX_PARALLEL_FOLDS)


def shares_factorisation(candidates: Sequence[Candidate]) -> bool:
    """Whether one tridiagonal form of Z'Z should serve all these candidates.

    A search over the rank of an NMF needs a spectral decomposition however few candidates it has.
    """
    varies_rank = any("rank" in candidate.params for candidate in candidates)
    return len(candidates) >= _MIN_PENALTIES_TO_SHARE or varies_rank


def score_family(
    family: list[Candidate],
    widest_map: FeatureMap,
    fold_moments: FoldMoments,
    precision: Precision,
    *,
    keep_fits: bool,
) -> Scores:
    """Cross-validate a family, given the moments of its widest map in this precision."""
    n_components = widest_map.n_components
    n_threads = n_parallel_folds(n_components, len(fold_moments.validation))

    def score_in_thread(training: Moments, validation: Moments) -> Scores:
        # BLAS may have more threads only if the folds are solved one at a time.
        with driver_threads(n_components) if n_threads == 1 else one_blas_thread:
            split_scores = _score_split(family, widest_map, training, validation, precision)
        return split_scores if keep_fits else replace(split_scores, fold_fits={})

    scores = Scores()
    with one_blas_thread.lifted(), ThreadPoolExecutor(n_threads) as pool:
        pending: deque[Future[Scores]] = deque()
        for training, validation in fold_moments.splits():
            pending.append(pool.submit(score_in_thread, training, validation))
            # Waiting here means that only a few D×D training sums exist at a time.
            if len(pending) > n_threads:
                scores.extend(pending.popleft().result())
        for future in pending:
            scores.extend(future.result())
    return scores


def score_summaries(summaries: list[Gram], solvers: list[Solver], precision: Precision) -> Scores:
    """Cross-validate solvers with each of the user's summaries of one map as a fold."""
    moments_by_fold: dict[FoldName, Moments] = {
        number: summaries[0]._aligned_moments(summary) for number, summary in enumerate(summaries)
    }
    fold_moments = FoldMoments.collect(moments_by_fold, Folds(tuple(moments_by_fold)))
    shared = len(solvers) > _MIN_PENALTIES_TO_SHARE
    scores = Scores()
    for training, validation in fold_moments.splits():
        fits = _solve_all(solvers, training, precision, shared=shared)
        for index, errors in enumerate(sum_squared_errors(validation, fits)):
            scores.fold_scores.setdefault(index, []).append(_negative_mse(errors, validation))
    return scores


def _score_split(
    family: list[Candidate],
    widest_map: FeatureMap,
    training: Moments,
    validation: Moments,
    precision: Precision,
) -> Scores:
    """Fit and score every candidate of a family, which is sorted by width, on one split."""
    scores = Scores()
    for n_components, group in groupby(family, key=lambda candidate: candidate.n_components):
        candidates = list(group)
        fits = _solve_all(
            [candidate.solver for candidate in candidates],
            narrow_moments(training, widest_map, n_components),
            precision,
            shared=shares_factorisation(candidates),
        )
        fold = narrow_moments(validation, widest_map, n_components)
        errors_by_fit = sum_squared_errors(fold, fits)
        for candidate, fit, errors in zip(candidates, fits, errors_by_fit, strict=True):
            scores.fold_scores[candidate.index] = [_negative_mse(errors, fold)]
            # Without the fitted attributes, which may be large.
            scores.fold_fits[candidate.index] = [Solved(fit.coef, fit.intercept)]
            is_error_inexact = residuals_are_inexact(errors.sum(), fit.coef, fold, precision).any()
            if fit.inexact_coef or is_error_inexact:
                scores.inexact.add(candidate.index)
            if fit.unconverged:
                scores.unconverged.add(candidate.index)
    return scores


def _solve_all(
    solvers: list[Solver], training: Moments, precision: Precision, *, shared: bool
) -> list[Solved]:
    """Run each solver on one set of normal equations. They all agree about the intercept."""
    system = System.of(training, precision, centred=solvers[0].centred, shared=shared)
    return [solver.solve(system) for solver in solvers]


def _negative_mse(sums_of_squares: Array, fold: Moments) -> float:
    """Return minus a fold's mean squared error, from each output's sum of squared errors."""
    return -float(sums_of_squares.mean() / fold.weight)
