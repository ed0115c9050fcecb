"""Fitting the kernel, or the linear member, to all training rows and again without each fold.

No target of a fold's rows helps to score them. Length scales have a parameter for each column, so
they are learnt without the fold too. If enough rows are in no fold, one kernel is learnt from those
and serves every fold. Its ridge penalty, one number, is then the only thing that saw every row.

`ensemble.py` calls this. There are n rows and P outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_rff.engine.threads import map_in_threads
from dask_rff.fit.losses import Loss
from dask_rff.tabular.kernel.glm import fit_kernel_glm
from dask_rff.tabular.kernel.linear import PrincipalComponents
from dask_rff.tabular.kernel.selection import Kernel, max_kernel_rows, n_informative_rows
from dask_rff.tabular.split import Split
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array

# One kernel serves all folds if its length scales keep this share of their informative rows, or
# the smaller share where those are many. A rare class has none to spare.
_MIN_KEPT_SHARE = 0.9
_MIN_KEPT_SHARE_OF_MANY = 0.75
_MANY_ROWS = 500
# With fewer rows for each feature, every fold is fitted from the start.
_MIN_ROWS_PER_FEATURE = 6
# Under a time limit, each search may take this share of the time that is left.
_TIME_SHARE = 0.15


class CrossValidated(NamedTuple):
    """A GLM of all training rows, with scores (n×P) of every row from fits without that row."""

    # P×(D + 1), with the intercepts last.
    coef: Array
    penalty: float
    scores: Array
    # For each fold, the same from fits that also lack the whole fold.
    scores_by_fold: list[Array]


@dataclass(frozen=True, eq=False)
class CrossValidator:
    """The rows of one ensemble, whose training weights average 1, and their loss."""

    split: Split
    loss: Loss
    budget: TimeBudget

    def learn_kernel(
        self, column_ranks: Sequence[int], n_components: int, *, is_hurried: bool
    ) -> tuple[Kernel, CrossValidated]:
        """Learn the length scales and the landmarks, and fit the kernel."""
        split = self.split
        rows = split.rows[split.training]

        def learnt_from(positions: Array) -> Kernel:
            is_late = self.budget.deadline(_TIME_SHARE, "the length scales")
            return Kernel.learn(
                rows,
                column_ranks,
                self.loss,
                n_components,
                positions,
                is_late,
                is_hurried=is_hurried,
            )

        def without_fold(fold: list[int]) -> tuple[Kernel, Array]:
            training = split.rows_outside(fold)
            kernel = learnt_from(training)
            return kernel, self._fit(kernel, training, []).scores

        in_no_fold = split.rows_outside([block for fold in split.folds for block in fold])
        n_informative = n_informative_rows(rows)
        kept_share = _MIN_KEPT_SHARE if n_informative < _MANY_ROWS else _MIN_KEPT_SHARE_OF_MANY
        n_needed = kept_share * n_informative
        if len(split.folds) == 1 or n_informative_rows(rows, in_no_fold) >= n_needed:
            kernel = learnt_from(in_no_fold)
            return kernel, self.fit(kernel)

        kernels, scores_by_fold = zip(*map_in_threads(without_fold, split.folds), strict=True)
        kernel = Kernel.average(kernels, rows, n_components)
        fit = self._fit(kernel, np.arange(len(rows)), [])
        return kernel, fit._replace(scores_by_fold=list(scores_by_fold))

    def fit(self, features: Kernel | PrincipalComponents) -> CrossValidated:
        """Fit features that no target of a fold has affected."""
        split = self.split
        training = np.arange(split.training.stop)
        # A fold's fit may start from the whole one only if other rows pin down every coefficient.
        # Otherwise it would keep what the held-out rows alone have taught that fit.
        has_rows_to_spare = len(training) >= _MIN_ROWS_PER_FEATURE * features.n_features
        if split.kind == "given" or (split.kind == "random" and has_rows_to_spare):
            return self._fit(features, training, split.folds)
        fold_fits = [self._fit(features, split.rows_outside(fold), []) for fold in split.folds]
        scores_by_fold = [fold_fit.scores for fold_fit in fold_fits]
        return self._fit(features, training, [])._replace(scores_by_fold=scores_by_fold)

    def _fit(
        self, features: Kernel | PrincipalComponents, training: Array, folds: list[list[int]]
    ) -> CrossValidated:
        """Fit as many of the `training` rows as fit in memory, and score all rows."""
        rows = self.split.rows
        weights = rows.weights[training]
        max_rows = max_kernel_rows(features.n_features)
        if len(training) > max_rows:
            drawn, weights = rows.without_columns()[training].weighted_subsample(max_rows)
            training = training[drawn]
            weights /= weights.mean()
        Z = features.design_matrix(rows.X[training])
        Y = rows.Y[training]
        if isinstance(features, Kernel):
            initial_penalty = features.initial_penalty
        else:
            initial_penalty = features.first_penalty(Z, Y, weights, self.loss)
        fit = fit_kernel_glm(
            Z,
            Y,
            weights,
            self.loss,
            initial_penalty,
            map_in_threads,
            [~np.isin(training, self.split.rows_outside(fold)) for fold in folds],
            self.budget.deadline(_TIME_SHARE, "the ridge penalty"),
        )
        del Z

        fits = [fit, *fit.without_folds]
        scores = np.empty((len(fits), *rows.Y.shape))
        scores[:, training] = [each.leave_one_out_scores for each in fits]
        others = np.setdiff1d(np.arange(len(rows)), training)
        if len(others):
            other_scores = features.scores(rows.X[others], np.vstack([each.coef for each in fits]))
            scores[:, others] = np.hsplit(other_scores, len(fits))
        return CrossValidated(fit.coef, fit.penalty, scores[0], list(scores[1:]))
