"""Every candidate of a family on every fold, from the folds' summaries alone."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from dask_rff.engine.threads import driver_threads, one_blas_thread
from dask_rff.linear.gram.system import Solved, System
from dask_rff.linear.search.folds import TRAIN_ONLY, Folds, training_sets
from dask_rff.linear.search.grid import Candidate
from dask_rff.numerics.moments import Moments, merge
from dask_rff.numerics.precision import residuals_are_inexact
from dask_rff.utils.arrays import Array, Precision

# From this many penalties on, one reduction of S is faster than a Cholesky factor for each.
_MANY_PENALTIES = 8
_SMALL_ORDER, _MOST_AT_ONCE = 2048, 8


@dataclass
class Scores:
    """By candidate number: minus the mean squared error on each fold, and any doubts."""

    values: dict[int, list[float]] = field(default_factory=dict)
    inexact_coef: set[int] = field(default_factory=set)
    unconverged: set[int] = field(default_factory=set)
    # The fit without each fold, if another score is still to be taken of it.
    fits: dict[int, list[Solved]] = field(default_factory=dict)

    def extend(self, other: "Scores") -> None:
        for index, values in other.values.items():
            self.values.setdefault(index, []).extend(values)
        for index, fits in other.fits.items():
            self.fits.setdefault(index, []).extend(fits)
        self.inexact_coef |= other.inexact_coef
        self.unconverged |= other.unconverged


def split(summaries: dict[Any, Moments], folds: Folds) -> tuple[list[Moments], Moments, Moments]:
    """The scored folds, the rows that only train, and all rows; over the same classes."""
    total = reduce(merge, (summaries[n] for n in (*folds.names, TRAIN_ONLY) if n in summaries))
    nothing = Moments.zero(len(total.z_mean), len(total.y_mean), total.classes)
    *parts, outside = (summaries.get(name, nothing) for name in (*folds.names, TRAIN_ONLY))
    for name, part in zip(folds.names, parts, strict=True):
        if part.weight == 0 or part.n_weighted == total.n_weighted:
            raise ValueError(
                f"Fold {name!r} has {part.n_weighted} of the n_samples={total.n_weighted} rows "
                "with a weight above zero. Each fold needs some, and must leave some to train on."
            )
    if total.classes is not None:
        parts, outside = [part.over(total.classes) for part in parts], outside.over(total.classes)
    return parts, outside, total


def narrowed(moments: Moments, feature_map: Any, candidate: Candidate) -> Moments:
    """The moments of a candidate's map, from those of its family's widest."""
    if (width := candidate.job.spec.n_components) >= feature_map.n_components:
        return moments
    return moments.selected(*feature_map.leading(width))


def widened(coef: Array, feature_map: Any) -> Array:
    """The coefficients on the family's widest map that give the same outputs as a candidate's."""
    if coef.shape[1] == feature_map.n_components:
        return coef
    columns, factor = feature_map.leading(coef.shape[1])
    wide = np.zeros((len(coef), feature_map.n_components))
    wide[:, columns] = factor * coef
    return wide


def folds_at_once(n_components: int, n_folds: int) -> int:
    """Small decompositions gain little from BLAS threads, so they take a thread each instead."""
    return min(CPU_COUNT, n_folds, _MOST_AT_ONCE) if n_components <= _SMALL_ORDER else 1


def score(
    family: list[Candidate],
    feature_map: Any,
    parts: list[Moments],
    outside: Moments,
    precision: Precision,
    keeps_fits: bool,
) -> Scores:
    D, splits = feature_map.n_components, zip(parts, training_sets(parts, outside), strict=True)
    scores, at_once = Scores(), folds_at_once(D, len(parts))

    def score_split(held_out: Moments, training: Moments) -> Scores:
        with driver_threads(D * (at_once == 1)):
            found = _score_split(family, feature_map, held_out, training, precision)
        return found if keeps_fits else replace(found, fits={})

    with one_blas_thread.lifted(), ThreadPoolExecutor(at_once) as pool:
        # Only a few training sums exist at a time.
        running: deque[Future[Scores]] = deque()
        for pair in splits:
            running.append(pool.submit(score_split, *pair))
            if len(running) > at_once:
                scores.extend(running.popleft().result())
        for future in running:
            scores.extend(future.result())
    return scores


def _score_split(
    family: list[Candidate],
    feature_map: Any,
    held_out: Moments,
    training: Moments,
    precision: Precision,
) -> Scores:
    scores = Scores()
    for _, group in groupby(family, lambda candidate: candidate.job.spec.n_components):
        members = list(group)
        fits = _fit_all(members, narrowed(training, feature_map, members[0]), precision)
        fold = narrowed(held_out, feature_map, members[0])
        for candidate, fit, errors in zip(members, fits, fold_errors(fold, fits), strict=True):
            scores.values[candidate.index] = [-float(errors.mean() / fold.weight)]
            scores.fits[candidate.index] = [Solved(fit.coef, fit.intercept)]
            if (
                fit.inexact_coef
                or residuals_are_inexact(errors.sum(), fit.coef, fold, precision).any()
            ):
                scores.inexact_coef.add(candidate.index)
            if fit.unconverged:
                scores.unconverged.add(candidate.index)
    return scores


def shares_reduction(members: list[Candidate]) -> bool:
    return len(members) >= _MANY_PENALTIES or any("rank" in member.params for member in members)


def _fit_all(members: list[Candidate], training: Moments, precision: Precision) -> list[Solved]:
    centred, shared = members[0].solver.centred, shares_reduction(members)
    system = System.of(training, precision, centred=centred, shared=shared)
    return [member.solver.solve(system) for member in members]


def fold_errors(fold: Moments, fits: list[Solved]) -> Array:
    """Each fit's sum of squared errors for each output: a quadratic form in the fold's moments."""
    coef, intercept = np.array([f.coef for f in fits]), np.array([f.intercept for f in fits])
    spread = (coef.reshape(-1, coef.shape[2]) @ fold.centred_products()).reshape(coef.shape)
    about_mean = fold.yy + np.einsum("cpd,cpd->cp", coef, spread - 2 * fold.yz)
    bias = (fold.y_mean - intercept) - coef @ fold.z_mean
    return np.maximum(about_mean, 0) + fold.weight * bias**2
