"""Racing the boosted members of an ensemble on its first fold, to drop those that cannot win.

The members boost in step. Each time that their rounds have doubled, the held-out rows blend them
with the smooth models. A member that keeps getting no share, and is significantly worse than the
best, stops and gets no other folds.
"""

import numpy as np

from dask_rff.engine.threads import map_in_threads
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.tabular.blending import best_shares
from dask_rff.tabular.cells.boosting import BinnedRows, Booster, BoostingRun
from dask_rff.tabular.schedule import Member
from dask_rff.tabular.split import ValidationRows
from dask_rff.utils.arrays import Array

# The members are first compared once their learning rates add up to this. A heuristic.
_FIRST_TOTAL_RATE = 3.0


def race(
    boosters: dict[Member, Booster],
    smooth_scores: list[Array],
    data: BinnedRows,
    fold: ValidationRows,
    learning_rate: float,
) -> dict[Member, BoostingRun]:
    """Return the finished runs of the members that stay in, of which there is at least one.

    `smooth_scores` are the scores (n×P) that the kernel and the linear model give the fold's rows.
    """
    boosters = dict(boosters)
    checkpoint = _FIRST_TOTAL_RATE / learning_rate
    were_behind: set[Member] = set()
    while True:
        runs = _advance(boosters, checkpoint)
        are_behind = _members_behind(runs, smooth_scores, data, fold)
        is_over = all(booster.is_finished for booster in boosters.values())
        for member in are_behind:
            # A slow learner gets until the next checkpoint to catch up.
            if is_over or member in were_behind:
                del boosters[member]
        if is_over:
            return {member: runs[member] for member in boosters}
        were_behind = are_behind
        checkpoint *= 2


def _advance(boosters: dict[Member, Booster], until_round: float) -> dict[Member, BoostingRun]:
    runs = map_in_threads(lambda booster: booster.advance(until_round), boosters.values())
    return dict(zip(boosters, runs, strict=True))


def _members_behind(
    runs: dict[Member, BoostingRun],
    smooth_scores: list[Array],
    data: BinnedRows,
    fold: ValidationRows,
) -> set[Member]:
    """Return the members that the best blend does not use, and that lose to the best member."""
    Y = data.Y[fold.positions]
    weights = data.weights[fold.positions]
    scores = {member: run.validation_scores[0] for member, run in runs.items()}
    shares = best_shares(np.array([*scores.values(), *smooth_scores]), Y, weights, data.loss)
    losses = {member: data.loss.value(Y, scores[member]).sum(axis=1) for member in runs}
    leader = min(runs, key=lambda member: runs[member].validation_loss)
    return {
        member
        for member, share in zip(runs, shares, strict=False)
        if share == 0 and is_improvement(losses[member], losses[leader], weights)
    }
