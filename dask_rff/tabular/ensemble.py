"""The recipe of the self-tuning models, on rows in memory.

A smooth kernel is fitted first. Three members then add trees and grids: one to nothing, one to
half of the kernel and one to all of it. The model is the blend of these four that does best on
held-out rows, which is again a kernel plus cells.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from dask_rff.encoding.columns import Levels
from dask_rff.engine.threads import in_threads, stop_if_unwanted
from dask_rff.fit.losses import Loss
from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.boosting import Chosen, Style, Table, choose
from dask_rff.tabular.cells.predictor import Cells
from dask_rff.tabular.cells.refit import Replay
from dask_rff.tabular.clock import Clock
from dask_rff.tabular.columns.codes import EXACT_PARTS, Coded
from dask_rff.tabular.examples import Examples, Split
from dask_rff.tabular.kernel.glm import Smooth, fit_smooth
from dask_rff.tabular.kernel.selection import Kernel, width_for
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property

# A member with less than this share of the blend is not worth its cells.
_LEAST_SHARE = 0.1
# On pure noise, stopping at the best round gains about so many times the loss of one row.
_CHANCE_GAIN = 4.0
# A member whose loss on the first fold is so many times the best gets no other folds.
_HOPELESS = 1.25
_QUICK_COMPONENTS = 128
# A table is wide with fewer rows than this for each length scale. Long ones dilute the effect.
_ROWS_PER_LENGTH, _FEW_ROWS = 10, 5000


class Member(NamedTuple):
    # The share of the smooth part from which it starts.
    smoothness: float
    depth: int
    has_grids: bool


@dataclass(frozen=True, eq=False)
class Tuned:
    """A kernel plus cells, whose scores are those of standardised responses."""

    kernel: Kernel
    # On the kernel's features: outputs × (D + 1), with the intercepts last.
    coef: Array
    penalty: float
    # The share of the smooth part in the blend.
    smoothness: float
    replay: Replay
    # The rows that were held out, and their scores from fits without them.
    held_out: Examples
    scores: Array

    @cached_property
    def cells(self) -> Cells:
        return self.replay.frozen()

    def __call__(self, X: Array) -> Array:
        return self.kernel.features(X) @ self.coef.T + self.cells(X)


@dataclass(frozen=True, eq=False)
class Recipe:
    encoding: Coded
    # It has been posed for the standardised responses.
    loss: Loss
    most_cells: int
    seed: int
    clock: Clock
    report: Callable[[str], None] = lambda remark: None

    def tuned(self, split: Split, n_components: int | None) -> Tuned:
        """Short of time, it takes a smaller kernel, fewer members and folds, and longer steps."""
        rows, n_rows = split.examples[: split.blocks[split.n_fitted - 1, 1]], len(split.examples)
        P, left = rows.Y.shape[1], max(self.clock.left, 0.1)
        seconds = 4 + 1e-5 * n_rows * (min(len(self.encoding.columns), 40) + 15) * P**0.5
        is_hurried = not self.clock.allows(seconds, "the kernel's size and the folds")
        # Features and their products may take a tenth of the time.
        affordable = max(2e9 * left / n_rows / (1 if self.loss.is_quadratic else 3 * P), 400) ** 0.5
        D = n_components or int(
            min(width_for(len(rows), P, self.loss), affordable if is_hurried else np.inf)
        )
        self.report("length scales")
        kernel = Kernel.learn(rows, self.encoding.plain.ranks, self.loss, D, is_hurried=is_hurried)
        # Small tables are soon learnt, and each round costs them mostly its overhead.
        rate, most_rounds = (0.1, 300) if n_rows < 6000 else (0.06, 1200)
        deep = int(np.clip(math.log2(n_rows) - 5, 3, 10))
        members = [
            Member(0.0, deep, True),
            Member(0.5, min(deep, 6), False),
            Member(1.0, min(deep, 5), True),
        ]
        if is_hurried:
            split, members = replace(split, folds=split.folds[:1]), members[::2]
            rate = min(rate * (seconds / left) ** 0.5, 0.3)
        return self._blended(split, kernel, members, Style(rate, 0, most_rounds, 0))

    def quick(self, examples: Examples, like: Tuned) -> Tuned:
        """Return a rough model of these rows, with the length scales and the blend of another."""
        examples = replace(examples, keys=None)
        split = Split.of("random", examples)
        kernel = like.kernel.on(
            examples, min(_QUICK_COMPONENTS, width_for(len(examples), 1, self.loss))
        )
        members = [Member(like.smoothness, 5, True)]
        return self._blended(
            replace(split, folds=split.folds[:1]), kernel, members, Style(0.25, 0, 100, 0)
        )

    def _blended(self, split: Split, kernel: Kernel, members: list[Member], style: Style) -> Tuned:
        examples, fitted = split.examples, slice(split.blocks[split.n_fitted - 1, 1])
        weights = examples.weights / examples.weights[fitted].mean()
        self.report("kernel")
        smooth, starts = self._smooth(split, kernel, weights, fitted)
        constant = self.loss.constant(examples.Y[fitted], weights[fitted])
        table, *tables = (
            Table(
                axes,
                axes(examples.X),
                examples.Y,
                weights,
                self.loss,
                split.blocks,
                stop_if_unwanted,
            )
            for axes in self._axes(split, fitted)
        )
        # Finding the values again takes about half as long as choosing the cells.
        style = style._replace(is_late=self.clock.alarm(0.55, "the trees and grids"))
        most_cells = self.most_cells // (len(split.folds) * sum(m.has_grids for m in members))

        def chosen(job: tuple[Member, int]) -> Chosen:
            (smoothness, depth, has_grids), fold = job
            self.report(f"trees and grids, fold {fold + 1} of {len(split.folds)}")
            own = style._replace(depth=depth, most_cells=most_cells * has_grids)
            start = constant + smoothness * (starts[fold] - constant)
            seed = (self.seed + 97 * depth + fold) % 2**32
            return choose(tables[fold] if tables else table, start, split.folds[fold], own, seed)

        first = dict(zip(members, in_threads(chosen, [(m, 0) for m in members]), strict=True))
        losses = {m: table.mean_loss(own.scores, own.rows) for m, own in first.items()}
        members = [m for m in members if losses[m] <= _HOPELESS * min(losses.values()) + 1e-12]
        others = iter(in_threads(chosen, [(m, k) for m in members for k in range(1, len(starts))]))
        runs = [[first[m], *(next(others) for _ in starts[1:])] for m in members]
        rows = np.concatenate([run.rows for run in runs[0]])
        alone = np.vstack([start[run.rows] for start, run in zip(starts, runs[0], strict=True)])
        scores = np.array([alone, *(np.vstack([run.scores for run in own]) for own in runs)])
        shares = _best_shares(table, rows, scores)

        self.report("values of the cells")
        table = replace(table, blocks=split.blocks[: split.n_fitted])
        replay = Replay.of(
            table,
            in_threads(
                partial(_replayed, table, smooth, constant),
                [
                    (run, member.smoothness, share / len(own))
                    for member, own, share in zip(members, runs, shares[1:], strict=True)
                    for run in own
                    if share
                ],
            ),
        )
        smoothness = float(shares @ [1.0, *(member.smoothness for member in members)])
        coef = smoothness * smooth.coef
        coef[:, -1] += (1 - smoothness) * constant
        blend = np.tensordot(shares, scores, 1)
        return Tuned(kernel, coef, smooth.penalty, smoothness, replay, examples[rows], blend)

    def _smooth(
        self, split: Split, kernel: Kernel, weights: Array, fitted: slice
    ) -> tuple[Smooth, list[Array]]:
        """Return the fit to all rows, and for each fold every row's score from a fit without it."""
        Y = split.examples.Y
        Z = kernel.features(split.examples.X)

        def fit(rows: Array | slice, Z: Array = Z, penalty: float = kernel.penalty) -> Smooth:
            own = fit_smooth(Z[rows], Y[rows], weights[rows], self.loss, penalty, in_threads)
            scores = (Z @ own.coef.T.astype(Z.dtype)).astype(float)
            scores[rows] = own.left_out
            return replace(own, left_out=scores)

        def learnt_again(rows: Array) -> Array:
            ranks, D = self.encoding.plain.ranks, len(kernel.landmarks)
            own = Kernel.learn(split.examples[rows], ranks, self.loss, D)
            return fit(rows, own.features(split.examples.X), own.penalty).left_out

        whole, known = fit(fitted), map(split.rows_without, split.folds)
        # Among few rows, so many length scales would have learnt the noise of the held-out ones.
        is_wide = _ROWS_PER_LENGTH <= len(Y) < min(_ROWS_PER_LENGTH * len(kernel.order), _FEW_ROWS)
        if is_wide and len(split.folds) > 1:
            return whole, in_threads(learnt_again, known)
        if split.name in ("random", "given"):
            return whole, [whole.left_out] * len(split.folds)
        return whole, [fit(rows).left_out for rows in known]

    def _axes(self, split: Split, fitted: slice) -> list[Axes]:
        """Return the model's axes, and if there are levels to put in order, those of each fold.

        A fold's order must not be learnt from the rows that it holds out.
        """
        encoding, n_plain = self.encoding, self.encoding.plain.width
        ranked = [
            position
            for position, (source, suffix) in enumerate(encoding.plain.sources)
            if not isinstance(column := encoding.columns[source], Levels)
            and (column.kind != "date" or suffix in (":weekday", ":missing"))
        ]
        parts = {n_plain + i: part for i, (_, part) in enumerate(encoding.codes)}
        ranked += [position for position, part in parts.items() if part not in EXACT_PARTS]
        exact = [position for position, part in parts.items() if part in EXACT_PARTS]
        # In this order, nothing that is drawn at random depends on that of the table's columns.
        ranked, exact = (sorted(own, key=encoding.ranks.__getitem__) for own in (ranked, exact))
        levels = [position for position in exact if parts[position] == "level"]
        rows, folds = split.examples[fitted], split.folds * bool(levels)
        known: list[Any] = [fitted, *map(split.rows_without, folds)]
        return [Axes.of(rows.X, rows.Y, ranked, exact, levels, n_plain, own) for own in known]


def _replayed(
    table: Table, smooth: Smooth, constant: Array, job: tuple[Chosen, float, float]
) -> Replay:
    chosen, smoothness, share = job
    (replay := Replay(table)).add(
        chosen, constant + smoothness * (smooth.left_out - constant), share
    )
    return replay


def _best_shares(table: Table, rows: Array, scores: Array) -> Array:
    """Return the shares, which sum to 1, in which these scores of some rows lose the least.

    The first scores are those of the kernel alone, which the others must beat by more than chance.
    """
    n, Y, weights = len(scores), table.Y[rows], table.weights[rows] / table.weights[rows].sum()
    unit = min(table.mean_loss(own, rows) for own in scores) or 1.0

    def loss(shares: Array) -> tuple[float, Array]:
        blend = np.tensordot(shares, scores, 1)
        slopes = weights[:, None] * table.loss.gradient(Y, blend)
        return table.mean_loss(blend, rows) / unit, np.tensordot(scores, slopes, 2) / unit

    whole = scipy.optimize.LinearConstraint(np.ones(n), 1, 1)
    options = {"method": "SLSQP", "jac": True, "bounds": [(0, 1)] * n, "constraints": whole}
    shares = scipy.optimize.minimize(loss, np.full(n, 1 / n), **options).x
    shares[shares < _LEAST_SHARE] = 0
    shares, alone = shares / shares.sum(), np.eye(n)[0]
    return shares if len(rows) * (loss(alone)[0] - loss(shares)[0]) > _CHANCE_GAIN else alone
