"""The method by which a self-tuned model takes new rows, and keeps its settings.

The kernel and the grids each move as far as the new rows outweigh the earlier ones. For the kernel,
its landmarks stand in for those. The trees stay as they are. Rows after the fit's last date first
correct the level of its forecast, and then count at the dates from which that is taken. Rows of a
new level, which the kernel would mistake for others, get a grid of their own.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.linalg

from dask_rff.encoding.columns import Levels
from dask_rff.engine.sampling import RowDraw, Sample, placing_errors
from dask_rff.features.landmarks import local_means
from dask_rff.fit.job import Job
from dask_rff.fit.losses import Bounded
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.predictor import Predictor
from dask_rff.numerics.moments import require_weight
from dask_rff.tabular import remaining_rows as all_rows
from dask_rff.tabular.cells.update import with_free_grid
from dask_rff.tabular.clock import Clock
from dask_rff.tabular.examples import Examples
from dask_rff.tabular.forecasts.update import with_later_level
from dask_rff.tabular.intervals.predictor import Noise
from dask_rff.tabular.kernel.glm import features_of, moved_smooth
from dask_rff.tabular.remaining_rows import Evidence
from dask_rff.tabular.target_transform import widened
from dask_rff.utils.arrays import Array

_MOST_FEATURES, _MOST_NEW_LANDMARKS = 10**8, 256


@dataclass(frozen=True, eq=False)
class Refresh:
    predictor: Predictor
    features: Any
    evidence: Evidence
    noises: tuple[Noise, ...]

    def plan(self, job: Job) -> None:
        if (shortfall := all_rows.memory_of(job, 8 * _MOST_FEATURES).shortfall) is not None:
            raise MemoryError(f"Taking new rows {shortfall}.")

    def draws(self, job: Job) -> list[RowDraw]:
        size = min(_MOST_FEATURES // self.predictor.coef.shape[1], 2**25 // job.dataset.width)
        return [RowDraw(size, 0, ("X", "y", "sample_weight"))]

    def fit_sample(self, job: Job, sample: Sample) -> tuple[Job, "Refresh"]:
        """Move the kernel, on a sample that stands for all the new rows."""
        [draw], old, evidence = self.draws(job), self.predictor, self.evidence
        job = replace(job, dataset=replace(job.dataset, encoding=old.encoding))
        rows = replace(sample, dataset=job.dataset).rows(draw)
        with placing_errors(sample.numbers_of(draw)):
            new = evidence.examples(old.targets, rows)
        require_weight(new.weights.sum())
        weights = new.weights * (
            job.dataset.X.shape[0] / draw.size if len(rows.X) == draw.size else 1
        )
        old, evidence, is_known = _with_new_levels(old, evidence, new.X)
        old, noises = self._with_range_of(old, new)
        old = with_later_level(old, new[is_known], evidence, noises)
        X = new.X if old.forecast is None else old.forecast.taken_back(new.X)
        features, plain = self._with_new_landmarks(X), slice(job.encoder.width)
        feature_map, n_old = features._map, old.coef.shape[1]
        moves = moved_smooth(
            features_of(feature_map, X, plain),
            features_of(feature_map, old.feature_map.landmarks),  # type: ignore[attr-defined]
            (new.Y, weights * is_known, evidence.standardised(old.scores(new.X))),
            evidence.loss,
            evidence.weight / n_old,
            evidence.penalty,
        ) * np.reshape(evidence.responses.unit, (-1, 1))
        coef, intercept = (
            np.pad(old.coef, ((0, 0), (0, moves.shape[1] - 1 - n_old))),
            old.intercept.copy(),
        )
        coef[-len(moves) :] += feature_map.raw_coefficients(moves[:, :-1])
        intercept[-len(moves) :] += moves[:, -1]
        predictor = replace(old, feature_map=feature_map.raw, coef=coef, intercept=intercept)
        evidence = replace(evidence, weight=evidence.weight + float(weights.sum()))
        return job, Refresh(predictor, features, evidence, noises)

    def fit_all_rows(self, choice: tuple[Job, "Refresh"]) -> tuple["Refresh", Fitted]:
        job, own = choice
        predictor, evidence, n_passes = all_rows.updated(
            job, own.predictor, own.evidence, np.empty(0, int), Clock()
        )
        fitted = slice(-len(evidence.responses.mean), None)
        coef = scipy.linalg.solve_triangular(own.features._map.mixing, predictor.coef[fitted].T).T
        shown = {"coef_": coef, "intercept_": predictor.intercept[fitted], "precision_": "float64"}
        shown |= {"n_iter_": n_passes, "n_passes_": n_passes}
        return replace(own, evidence=evidence), Fitted(predictor, own.features, shown)

    def _with_range_of(self, old: Predictor, new: Examples) -> tuple[Predictor, tuple[Noise, ...]]:
        """Return the predictor and the noises, with a natural range that holds the new rows."""
        if not isinstance(old.link, Bounded):
            return old, self.noises
        responses = self.evidence.responses
        Y = new.Y * responses.unit + responses.centre
        noises = tuple(
            own.having_seen(new.X, new.weights, widened(own.bounds, Y[:, own.output]))
            for own in self.noises
        )
        link = Bounded(old.link.inner, *np.transpose([own.bounds for own in noises]))
        return replace(old, link=link), noises

    def _with_new_landmarks(self, X: Array) -> Any:
        """Return the map with landmarks added where the new rows lie far from all the old."""
        old, X = self.features._map, X[: 4 * _MOST_NEW_LANDMARKS, : self.features._n_inputs]
        if len(X) < 8:
            return self.features
        means = np.unique(local_means(X, len(X) // 4, old.raw.gamma, old.raw.scale), axis=0)
        # Both are the variance that the other landmarks leave unexplained.
        usual = np.quantile(1 / np.square(old.mixing).sum(axis=1), 0.99)
        is_new = 1 - np.square(old.transform(means)).sum(axis=1) > usual
        if not is_new.any():
            return self.features
        landmarks = np.vstack([old.raw.landmarks, means[is_new]])
        features = copy.copy(self.features).set_params(
            landmarks=landmarks, n_components=len(landmarks)
        )
        return features._hold(
            replace(old, kernel=replace(old.raw, landmarks=landmarks), root=None), features._encoder
        )


def _with_new_levels(
    predictor: Predictor, evidence: Evidence, X: Array
) -> tuple[Predictor, Evidence, Array]:
    """Give a grid to each column that has new levels. Return which rows have none, too."""
    encoding: Any = predictor.encoding
    cells: Any = predictor.cells
    firmness, is_known = evidence.firmness, np.ones(len(X), bool)
    for number, axis in enumerate(cells.axes.axes):
        source = encoding.sources[axis.column][0]
        column = encoding.columns[source]
        # Where only the frequent levels have marks, the kernel has long had rows without one.
        if axis.kind == "exact" and isinstance(column, Levels) and column.marks_all_shared_levels:
            marks = [j for j, (own, _) in enumerate(encoding.plain.sources) if own == source]
            if not (is_marked := X[:, marks].any(axis=1)).all():
                cells, firmness = with_free_grid(cells, firmness, ((number, 0, 0),))
                is_known &= is_marked
    return replace(predictor, cells=cells), replace(evidence, firmness=firmness), is_known
