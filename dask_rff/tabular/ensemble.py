"""Fitting a self-tuning model to rows in memory: a kernel, boosting on top of it, and their blend.

1. A Matérn kernel GLM is fitted (`kernel/`).
2. Three *members* boost trees and grids (`cells/`) in each fold. They start from none, half and all
   of the kernel's held-out scores.
3. The kernel alone and the members are blended by their held-out loss (`blending.py`).
4. The members that have a share are refitted on all training rows.

A blend of such models is again one kernel plus trees and grids.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dask_rff.engine.threads import map_in_threads, raise_if_interrupted
from dask_rff.fit.losses import Loss
from dask_rff.tabular.blending import blend_shares
from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.boosting import BinnedRows, BoostingParams, BoostingRun, boost
from dask_rff.tabular.cells.predictor import MAX_CELLS, Cells
from dask_rff.tabular.cells.refit import RefittedCells
from dask_rff.tabular.columns.codes import CodedEncoding
from dask_rff.tabular.kernel.glm import KernelFit, fit_kernel_glm
from dask_rff.tabular.kernel.selection import Kernel, max_kernel_rows
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.schedule import Member, Schedule, plan_schedule, rough_schedule
from dask_rff.tabular.split import Split
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property

# A member whose loss on the first fold is this many times the best one's gets no other folds.
_HOPELESS_LOSS_RATIO = 1.25
# Refitting takes about half as long as boosting, which may so use this share of the time left.
_BOOSTING_TIME_SHARE = 0.55
# With fewer rows than this for each length scale, the length scales overfit noticeably.
_MIN_ROWS_PER_LENGTH_SCALE = 10
# From this many rows on, relearning them in each fold costs more than their slight overfit is
# worth.
_MAX_ROWS_TO_RELEARN = 5000


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A fitted kernel plus trees and grids. Its scores are those of the transformed targets."""

    kernel: Kernel
    # P×(D + 1), with the intercepts last. They include the kernel's share.
    coef: Array
    penalty: float
    # The total share of the kernel's scores in the blend, from 0 to 1.
    kernel_share: float
    refitted: RefittedCells
    # The rows that were held out, and their scores (n×P) from fits without them.
    held_out: EncodedRows
    held_out_scores: Array

    @cached_property
    def cells(self) -> Cells:
        return self.refitted.predictor()

    def __call__(self, X: Array) -> Array:
        """Return the scores (n×P) of encoded rows."""
        return self.kernel.scores(X, self.coef) + self.cells(X)


class _KernelScores(NamedTuple):
    """The kernel's part in the members' starting scores."""

    fit: KernelFit
    # The best constant (P), which a member without the kernel starts from.
    constant: Array
    # n×P: every row's score from a fit without that row.
    out_of_sample: Array
    # For each fold, the same or else the scores from a fit without that fold.
    by_fold: list[Array]

    def shrunk(self, scores: Array, kernel_share: float) -> Array:
        return self.constant + kernel_share * (scores - self.constant)


@dataclass(frozen=True, eq=False)
class EnsembleFitter:
    """What stays the same between the fit of a model and the rough fits of its backtests."""

    encoding: CodedEncoding
    # The loss of the transformed targets.
    loss: Loss
    seed: int
    budget: TimeBudget
    # Whether layers will go on from this fit with many more rows, so that it need not be fine.
    is_lean: bool = False
    # Is told the name of each step, for the progress display.
    report: Callable[[str], None] = lambda step: None

    def fit(self, split: Split, n_components: int | None) -> Ensemble:
        """Return the model for these rows, with `n_components` landmarks unless that is None."""
        n_columns = len(self.encoding.columns)
        schedule = plan_schedule(split, n_columns, self.loss, self.budget, self.is_lean)
        self.report("length scales")
        kernel = Kernel.learn(
            split.rows[split.training],
            self.encoding.plain.ranks,
            self.loss,
            n_components or schedule.n_components,
            is_hurried=schedule.is_hurried,
        )
        return self._fit_on_kernel(split, kernel, schedule)

    def fit_roughly(self, rows: EncodedRows, like: Ensemble) -> Ensemble:
        """Return a quick model of these rows, with the length scales and the blend of another."""
        rows = replace(rows, split_keys=None)
        schedule = rough_schedule(len(rows), self.loss, like.kernel_share)
        kernel = like.kernel.with_landmarks_among(rows, schedule.n_components)
        return self._fit_on_kernel(Split.of("random", rows), kernel, schedule)

    def _fit_on_kernel(self, split: Split, kernel: Kernel, schedule: Schedule) -> Ensemble:
        split = replace(split, folds=split.folds[: schedule.n_folds])
        weights = split.rows.weights / split.rows.weights[split.training].mean()
        self.report("kernel")
        kernel_scores = self._fit_kernel(split, kernel, weights)
        data, data_by_fold = self._bin(split, weights)
        runs = self._boost(split, data_by_fold, kernel_scores, schedule)

        rows_by_fold = [run.validation_rows for run in next(iter(runs.values()))]
        held_out = np.concatenate(rows_by_fold)
        pairs = zip(kernel_scores.by_fold, rows_by_fold, strict=True)
        scores = [np.vstack([fold_scores[rows] for fold_scores, rows in pairs])]
        for member_runs in runs.values():
            scores.append(np.vstack([run.validation_scores for run in member_runs]))
        shares = blend_shares(np.array(scores), data.Y[held_out], weights[held_out], self.loss)

        self.report("values of the cells")
        training_data = replace(data, blocks=split.blocks[: split.n_training_blocks])
        refitted = _refit(training_data, runs, shares[1:], kernel_scores)
        kernel_share = float(shares @ [1.0, *(member.kernel_share for member in runs)])
        coef = kernel_share * kernel_scores.fit.coef
        coef[:, -1] += (1 - kernel_share) * kernel_scores.constant
        return Ensemble(
            kernel=kernel,
            coef=coef,
            penalty=kernel_scores.fit.penalty,
            kernel_share=kernel_share,
            refitted=refitted,
            held_out=split.rows[held_out],
            held_out_scores=np.tensordot(shares, scores, axes=1),
        )

    def _fit_kernel(self, split: Split, kernel: Kernel, weights: Array) -> _KernelScores:
        """Fit the kernel GLM to the training rows, and score every row out of sample."""
        rows = replace(split.rows, weights=weights)

        def scores_without(fold: list[int]) -> Array:
            return self._fit_and_score(kernel, rows, split.rows_outside(fold))[1]

        def scores_with_new_length_scales(fold: list[int]) -> Array:
            training = split.rows_outside(fold)
            ranks = self.encoding.plain.ranks
            relearnt = Kernel.learn(split.rows[training], ranks, self.loss, len(kernel.landmarks))
            return self._fit_and_score(relearnt, rows, training)[1]

        fit, scores = self._fit_and_score(kernel, rows, np.arange(split.training.stop))
        if len(split.folds) > 1 and _length_scales_overfit(len(rows), len(kernel.lengths)):
            by_fold = map_in_threads(scores_with_new_length_scales, split.folds)
        elif split.kind in ("random", "given"):
            by_fold = [scores] * len(split.folds)
        else:
            # Leaving one row out would keep the rest of its group, or later rows, in the fit.
            by_fold = [scores_without(fold) for fold in split.folds]
        constant = self.loss.best_constant(rows.Y[split.training], weights[split.training])
        return _KernelScores(fit, constant, scores, by_fold)

    def _fit_and_score(
        self, kernel: Kernel, rows: EncodedRows, training: Array
    ) -> tuple[KernelFit, Array]:
        """Fit as many of the `training` rows as fit in memory, and score all rows out of sample."""
        weights = rows.weights[training]
        max_rows = max_kernel_rows(len(kernel.landmarks))
        if len(training) > max_rows:
            drawn, weights = rows[training].weighted_subsample(max_rows)
            training = training[drawn]
            weights /= weights.mean()
        Z = kernel.design_matrix(rows.X[training])
        fit = fit_kernel_glm(
            Z, rows.Y[training], weights, self.loss, kernel.initial_penalty, map_in_threads
        )
        del Z
        scores = np.empty(rows.Y.shape)
        scores[training] = fit.leave_one_out_scores
        others = np.setdiff1d(np.arange(len(rows)), training)
        if len(others):
            scores[others] = kernel.scores(rows.X[others], fit.coef)
        return fit, scores

    def _bin(self, split: Split, weights: Array) -> tuple[BinnedRows, list[BinnedRows]]:
        """Return the binned rows of the final model, and those of each fold.

        They differ if there are categories, whose order a fold must not learn from its own rows.
        """
        roles = self.encoding.column_roles()
        training = split.rows[split.training]

        def binned(rows_for_order: Array | slice) -> BinnedRows:
            axes = Axes.learn(training.X, training.Y, roles, rows_for_order)
            bins = axes(split.rows.X)
            Y = split.rows.Y
            return BinnedRows(axes, bins, Y, weights, self.loss, split.blocks, raise_if_interrupted)

        data = binned(split.training)
        if not roles.ordered:
            return data, [data] * len(split.folds)
        return data, [binned(split.rows_outside(fold)) for fold in split.folds]

    def _boost(
        self,
        split: Split,
        data_by_fold: list[BinnedRows],
        kernel_scores: _KernelScores,
        schedule: Schedule,
    ) -> dict[Member, list[BoostingRun]]:
        """Return a run in each fold, for each member that was not hopeless in the first."""
        n_folds = len(split.folds)
        n_runs_with_grids = n_folds * sum(member.has_grids for member in schedule.members)
        is_out_of_time = self.budget.deadline(_BOOSTING_TIME_SHARE, "the trees and grids")

        def run(task: tuple[Member, int]) -> BoostingRun:
            member, fold = task
            self.report(f"trees and grids, fold {fold + 1} of {n_folds}")
            params = BoostingParams(
                learning_rate=schedule.pace.learning_rate,
                max_rounds=schedule.pace.max_rounds,
                max_proposals=schedule.pace.max_proposals,
                depth=member.depth,
                max_cells=MAX_CELLS // n_runs_with_grids if member.has_grids else 0,
                is_out_of_time=is_out_of_time,
            )
            initial_scores = kernel_scores.shrunk(kernel_scores.by_fold[fold], member.kernel_share)
            # Members of other depths, and other folds, draw other rows and axes.
            seed = (self.seed + 97 * member.depth + fold) % 2**32
            return boost(data_by_fold[fold], initial_scores, split.folds[fold], params, seed)

        first_runs = map_in_threads(run, [(member, 0) for member in schedule.members])
        losses = [
            data_by_fold[0].mean_loss(first.validation_scores, first.validation_rows)
            for first in first_runs
        ]
        max_loss = _HOPELESS_LOSS_RATIO * min(losses) + 1e-12
        runs = {
            member: [first]
            for member, first, loss in zip(schedule.members, first_runs, losses, strict=True)
            if loss <= max_loss
        }
        tasks = [(member, fold) for member in runs for fold in range(1, n_folds)]
        for (member, _), later_run in zip(tasks, map_in_threads(run, tasks), strict=True):
            runs[member].append(later_run)
        return runs


def _length_scales_overfit(n_rows: int, n_length_scales: int) -> bool:
    """Whether length scales that were learnt on all rows would flatter the held-out ones."""
    enough_rows = min(_MIN_ROWS_PER_LENGTH_SCALE * n_length_scales, _MAX_ROWS_TO_RELEARN)
    return _MIN_ROWS_PER_LENGTH_SCALE <= n_rows < enough_rows


def _refit(
    data: BinnedRows,
    runs: dict[Member, list[BoostingRun]],
    shares: Array,
    kernel_scores: _KernelScores,
) -> RefittedCells:
    """Refit every run on all training rows, and add them up. A member's folds split its share."""

    def refit(task: tuple[Member, BoostingRun, float]) -> RefittedCells:
        member, run, weight = task
        initial_scores = kernel_scores.shrunk(kernel_scores.out_of_sample, member.kernel_share)
        return RefittedCells.of_run(data, run, initial_scores, weight)

    tasks = [
        (member, run, share / len(member_runs))
        for (member, member_runs), share in zip(runs.items(), shares, strict=True)
        for run in member_runs
        if share > 0
    ]
    return RefittedCells.sum_of(data, map_in_threads(refit, tasks))
