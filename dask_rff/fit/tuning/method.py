"""The method of the self-tuning models: choose a whole model on the sample, and then fit it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_rff.engine.memory import free_memory
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import counter
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, placing_errors
from dask_rff.fit.job import Job
from dask_rff.fit.many_passes import ManyPasses, piece_of
from dask_rff.fit.one_pass import OnePass
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.scoring import check_class_labels
from dask_rff.fit.summary import Plan
from dask_rff.fit.tuning.intervals import Noise
from dask_rff.fit.tuning.recipe import Tuned, kernel_map, tune
from dask_rff.fit.tuning.sample import Examples
from dask_rff.maths.moments import require_weight
from dask_rff.maths.targets import Classes
from dask_rff.solvers.by_passes import Problem
from dask_rff.solvers.losses import class_factors, loss_named
from dask_rff.solvers.ridge import RidgeSolver
from dask_rff.utils.arrays import Array

# D grows with the root of N, which keeps a Nyström model as accurate as the exact one (Rudi,
# Camoriano and Rosasco 2015), until the D² of time and memory gets in the way.
_COMPONENTS_PER_ROOT, _MOST_COMPONENTS = 14, 3072
# The D×D float64 matrices that tuning and fitting hold at their largest.
_MATRICES = 12
_KEPT_ROWS, TOLERANCE = 2000, 1e-3


@dataclass(frozen=True, eq=False)
class Tuning:
    """What was chosen on the sample, and a few of its encoded rows."""

    tuned: Tuned
    noise: Noise | None
    rows: Array


@dataclass(frozen=True)
class SelfTuning:
    """Its job opens with an encoder, and with a Nyström map that stands in for the chosen one."""

    loss: str
    n_components: int | None
    class_weight: Any
    sample_size: int
    seed: int

    def plan(self, job: Job) -> Plan:
        features = job.features.set_params(n_components=self._width(job))
        return self._final(1.0, 1.0).plan(job.with_map(features))

    def draws(self, job: Job) -> list[RowDraw]:
        return [RowDraw(self.sample_size, self.seed, EVERY_INPUT)]

    def choose(self, job: Job, sample: Sample) -> tuple[Tuning, Any]:
        examples, D = self._examples(job, sample), self._width(job)
        growth = max(1.0, job.dataset.X.shape[0] / self.sample_size)
        with counter(job.options.progress, "Tuning") as report:
            # Beyond this width, the best penalty hardly moves.
            tuned = tune(examples, self.loss, min(D, _MOST_COMPONENTS), growth, self.seed, report)
        chosen = kernel_map(examples, tuned.lengths, D, self.seed).get_params(deep=False)
        job = job.with_map(job.features.set_params(**chosen | {"encoder": job.features.encoder}))
        noise = None if self.loss == "log" else Noise.of(tuned)
        final = self._final(tuned.penalty, tuned.delta)
        return Tuning(tuned, noise, examples.X[:_KEPT_ROWS].copy()), final.choose(job, sample)

    def solve(self, choice: tuple[Tuning, Any]) -> tuple[Tuning, Fitted]:
        tuning, chosen = choice
        return tuning, self._final(tuning.tuned.penalty, tuning.tuned.delta).solve(chosen)

    def _final(self, penalty: float, delta: float) -> Any:
        if self.loss == "squared":
            return OnePass(RidgeSolver(penalty, centred=True, reports_residuals=True))
        loss = loss_named(self.loss, delta, self.class_weight)
        return ManyPasses(Problem(loss, penalty, tol=TOLERANCE))

    def _width(self, job: Job) -> int:
        # In steps, so that a little more or less free memory gives the same model.
        room = 256 * max(1, int(math.sqrt(max(free_memory(), 0) / (8 * _MATRICES)) / 256))
        wanted = _COMPONENTS_PER_ROOT * math.sqrt(job.dataset.n_rows or math.inf)
        return self.n_components or int(min(wanted, _MOST_COMPONENTS, room))

    def _examples(self, job: Job, sample: Sample) -> Examples:
        """Return the sample, encoded out of fold."""
        [draw] = self.draws(job)
        rows: Rows = sample.rows(draw)
        with placing_errors(sample.numbers_of(draw)):
            piece = piece_of(job.targets, loss_named(self.loss, 1.0), rows)
        require_weight(piece.weights.sum())
        examples = Examples(piece.X, piece.y.ravel(), piece.weights, job.targets.labels)
        if piece.classes is not None:
            examples = self._weighted(examples, piece.classes)
        if self.loss == "poisson" and np.count_nonzero(examples.y) < 2:
            raise ValueError(
                "y is zero in all but one row of the sample, which is too little to tune on."
            )
        return examples.without_copies()

    def _weighted(self, examples: Examples, classes: Classes) -> Examples:
        """Apply the weights of the classes, and number those classes that are then left."""
        totals, given = np.bincount(examples.y, examples.weights, len(classes)), self.class_weight
        if isinstance(given, Mapping):
            # The sample may lack a rare class. The final fit checks the labels against all rows.
            given = dict.fromkeys(classes, 1.0) | dict(given)
        weights = examples.weights * class_factors(given, classes, totals)[examples.y]
        require_weight(weights.sum())
        examples = replace(examples, weights=weights)[weights > 0]
        present, codes = np.unique(examples.y, return_inverse=True)
        if len(present) < 2:
            check_class_labels((classes[present[0]],), " The sample for tuning has no other.")
        return replace(examples, y=codes)
