"""Fitting a self-tuning model to rows in memory: a kernel, boosting on top of it, and their blend.

1. A Matérn kernel GLM and a linear one are fitted, and again without each fold (`kernel/`).
2. Three *members* boost trees and grids (`cells/`) in each fold. They start from none, half and all
   of the kernel's scores. Those that cannot win drop out in the first fold (`racing.py`).
3. The kernel alone, the linear model and the members are blended (`blending.py`).
4. The members that have a share are refitted on all training rows.

A blend of such models is again one kernel and one linear term, plus trees and grids.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dask_rff.engine.threads import map_in_threads, raise_if_interrupted
from dask_rff.fit.losses import Loss
from dask_rff.tabular.blending import blend
from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.boosting import BinnedRows, Booster, BoostingParams, BoostingRun
from dask_rff.tabular.cells.predictor import MAX_CELLS, Cells
from dask_rff.tabular.cells.refit import RefittedCells
from dask_rff.tabular.columns.codes import CodedEncoding
from dask_rff.tabular.kernel.cross_validation import CrossValidated, CrossValidator
from dask_rff.tabular.kernel.linear import LinearTerm, PrincipalComponents
from dask_rff.tabular.kernel.selection import Kernel
from dask_rff.tabular.racing import race
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.schedule import Member, Schedule, plan_schedule, rough_schedule
from dask_rff.tabular.split import Split, ValidationRows
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property

# Refitting takes about half as long as boosting, which may so use this share of the time left.
_BOOSTING_TIME_SHARE = 0.55


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A fitted kernel plus trees and grids. Its scores are those of the transformed targets."""

    kernel: Kernel
    # P×(D + 1), which include the kernel's share. The intercepts of the whole blend come last.
    coef: Array
    penalty: float
    # The total share of the kernel's scores in the blend, from 0 to 1.
    kernel_share: float
    # None if the linear model has no share.
    linear: LinearTerm | None
    refitted: RefittedCells
    # The rows that were held out, and their scores (n×P), which none of their targets has affected.
    held_out: EncodedRows
    held_out_scores: Array

    @cached_property
    def cells(self) -> Cells:
        return self.refitted.predictor()

    def __call__(self, X: Array) -> Array:
        """Return the scores (n×P) of encoded rows."""
        scores = self.kernel.scores(X, self.coef) + self.cells(X)
        return scores if self.linear is None else scores + self.linear(X)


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
        validator = self._validator(split, schedule)
        self.report("kernel")
        kernel, kernel_fit = validator.learn_kernel(
            self.encoding.plain.ranks,
            n_components or schedule.n_components,
            is_hurried=schedule.is_hurried,
        )
        return self._fit_on_kernel(split, validator, kernel, kernel_fit, schedule)

    def fit_roughly(self, rows: EncodedRows, like: Ensemble) -> Ensemble:
        """Return a quick model of these rows, with the length scales and the blend of another."""
        rows = replace(rows, split_keys=None)
        schedule = rough_schedule(len(rows), self.loss, like.kernel_share, like.linear is not None)
        kernel = like.kernel.with_landmarks_among(rows, schedule.n_components)
        split = Split.of("random", rows)
        validator = self._validator(split, schedule)
        return self._fit_on_kernel(split, validator, kernel, validator.fit(kernel), schedule)

    def _validator(self, split: Split, schedule: Schedule) -> CrossValidator:
        weights = split.rows.weights / split.rows.weights[split.training].mean()
        rows = replace(split.rows, weights=weights)
        scheduled = replace(split, rows=rows, folds=split.folds[: schedule.n_folds])
        return CrossValidator(scheduled, self.loss, self.budget)

    def _fit_on_kernel(
        self,
        unscaled: Split,
        validator: CrossValidator,
        kernel: Kernel,
        kernel_fit: CrossValidated,
        schedule: Schedule,
    ) -> Ensemble:
        split = validator.split
        folds = [split.held_out_by(fold) for fold in split.folds]
        smooth_fits = [kernel_fit]
        if schedule.has_linear_member and self.budget.allows(0, "the linear model"):
            columns = self.encoding.linear_columns()
            training = split.rows[split.training]
            components = PrincipalComponents.learn(training, columns, schedule.n_components)
            smooth_fits.append(validator.fit(components))
        data, data_by_fold = self._bin(split)
        runs = self._boost(split, folds, data_by_fold, smooth_fits, schedule)

        held_out = np.concatenate([fold.positions for fold in folds])
        shares, held_out_scores = blend(
            _held_out_scores(smooth_fits, runs, folds),
            np.concatenate([fold.is_second_half for fold in folds]),
            data.Y[held_out],
            data.weights[held_out],
            self.loss,
        )
        member_shares = shares[len(smooth_fits) :]
        linear_share = shares[1 : len(smooth_fits)].sum()
        kernel_share = float(shares[0] + member_shares @ [member.kernel_share for member in runs])

        self.report("values of the cells")
        constant = self.loss.best_constant(data.Y[split.training], data.weights[split.training])
        training_data = replace(data, blocks=split.blocks[: split.n_training_blocks])
        refitted = _refit(training_data, runs, member_shares, constant, kernel_fit.scores)
        coef = kernel_share * kernel_fit.coef
        coef[:, -1] += (1 - kernel_share - linear_share) * constant
        linear = None
        if linear_share > 0:
            linear, intercepts = components.as_term(linear_share * smooth_fits[1].coef)
            coef[:, -1] += intercepts
        return Ensemble(
            kernel=kernel,
            coef=coef,
            penalty=kernel_fit.penalty,
            kernel_share=kernel_share,
            linear=linear,
            refitted=refitted,
            held_out=unscaled.rows[held_out],
            held_out_scores=held_out_scores,
        )

    def _bin(self, split: Split) -> tuple[BinnedRows, list[BinnedRows]]:
        """Return the binned rows of the final model, and those of each fold.

        They differ if there are categories, whose order a fold must not learn from its own rows.
        """
        roles = self.encoding.column_roles()
        training = split.rows[split.training]

        axes = Axes.learn(training.X, training.Y, roles)
        rows = split.rows
        data = BinnedRows(
            axes, axes(rows.X), rows.Y, rows.weights, self.loss, split.blocks, raise_if_interrupted
        )
        ordered = [number for number, axis in enumerate(axes.axes) if axis.kind == "ordered"]
        if not ordered:
            return data, [data] * len(split.folds)

        def without(fold: list[int]) -> BinnedRows:
            reordered = axes.reordered(training.X, training.Y, roles, split.rows_outside(fold))
            binned = reordered.rebinned(rows.X, data.binned, ordered)
            return replace(data, axes=reordered, binned=binned)

        return data, [without(fold) for fold in split.folds]

    def _boost(
        self,
        split: Split,
        folds: list[ValidationRows],
        data_by_fold: list[BinnedRows],
        smooth_fits: list[CrossValidated],
        schedule: Schedule,
    ) -> dict[Member, list[BoostingRun]]:
        """Return a run in each fold, for each member that outlasts the race in the first."""
        kernel_fit = smooth_fits[0]
        n_folds = len(split.folds)
        n_runs_with_grids = n_folds * sum(member.has_grids for member in schedule.members)
        is_out_of_time = self.budget.deadline(_BOOSTING_TIME_SHARE, "the trees and grids")

        def start(member: Member, fold: int) -> Booster:
            self.report(f"trees and grids, fold {fold + 1} of {n_folds}")
            params = BoostingParams(
                learning_rate=schedule.pace.learning_rate,
                max_rounds=schedule.pace.max_rounds,
                max_proposals=schedule.pace.max_proposals,
                depth=member.depth,
                max_cells=MAX_CELLS // n_runs_with_grids if member.has_grids else 0,
                is_out_of_time=is_out_of_time,
            )
            data = data_by_fold[fold]
            training = split.rows_outside(folds[fold].blocks)
            constant = self.loss.best_constant(data.Y[training], data.weights[training])
            initial_scores = member.initial_scores(constant, kernel_fit.scores_by_fold[fold])
            # Members of other depths, and other folds, draw other rows and axes.
            seed = (self.seed + 97 * member.depth + fold) % 2**32
            return Booster(data, initial_scores, folds[fold], params, seed)

        first_fold = folds[0]
        first_runs = race(
            {member: start(member, 0) for member in schedule.members},
            [fit.scores_by_fold[0][first_fold.positions] for fit in smooth_fits],
            data_by_fold[0],
            first_fold,
            schedule.pace.learning_rate,
        )
        runs = {member: [first_run] for member, first_run in first_runs.items()}
        tasks = [(member, fold) for member in runs for fold in range(1, n_folds)]
        later_runs = map_in_threads(lambda task: start(*task).advance(), tasks)
        for (member, _), later_run in zip(tasks, later_runs, strict=True):
            runs[member].append(later_run)
        return runs


def _held_out_scores(
    smooth_fits: list[CrossValidated],
    runs: dict[Member, list[BoostingRun]],
    folds: list[ValidationRows],
) -> list[list[Array]]:
    """Return every model's scores of the folds' rows, as `blend` takes them."""
    scores = []
    for fit in smooth_fits:
        pairs = zip(fit.scores_by_fold, folds, strict=True)
        held_out_scores = np.vstack([fold_scores[fold.positions] for fold_scores, fold in pairs])
        # It has no rounds to choose among, so its scores are the same whichever rows choose.
        scores.append([held_out_scores] * 3)
    for member_runs in runs.values():
        by_chooser = zip(*(run.validation_scores for run in member_runs), strict=True)
        scores.append([np.vstack(by_fold) for by_fold in by_chooser])
    return scores


def _refit(
    data: BinnedRows,
    runs: dict[Member, list[BoostingRun]],
    shares: Array,
    constant: Array,
    kernel_scores: Array,
) -> RefittedCells:
    """Refit every run on all training rows, and add them up. A member's folds split its share."""

    def refit(task: tuple[Member, BoostingRun, float]) -> RefittedCells:
        member, run, weight = task
        initial_scores = member.initial_scores(constant, kernel_scores)
        return RefittedCells.of_run(data, run, initial_scores, weight)

    tasks = [
        (member, run, share / len(member_runs))
        for (member, member_runs), share in zip(runs.items(), shares, strict=True)
        for run in member_runs
        if share > 0
    ]
    return RefittedCells.sum_of(data, map_in_threads(refit, tasks))
