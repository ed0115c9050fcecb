"""The pipeline's methods for `NMF` and for `KernelNMF(loss="poisson")`.

Both fit the whole model Y ≈ B W' on a random sample of rows in memory, and choose their
hyperparameters there. If the sample left rows out, the descent goes on from that fit, with one
*pass* over all rows for each step. W (P×Q) is the basis and B (N×Q) the amounts. With features Z
(N×D), B = Z A.

A *method* supplies one family's steps to `fit/pipeline.py`. The *driver* is the process that calls
`fit`. There are N rows, D features and P columns of Y.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import ClassVar

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dask_rff.engine.checkpoints.provenance import additive_digest, digest
from dask_rff.engine.memory import Budget, MemoryNeeds, plan_budget
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner, pass_counter
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, locating_row_errors
from dask_rff.engine.spans import TaskSize
from dask_rff.factors.basis import MIN_ENTRY, part_order
from dask_rff.factors.descent import Iterate
from dask_rff.factors.from_rows import poisson, squared
from dask_rff.factors.from_rows.observations import Block, Observations
from dask_rff.factors.from_rows.on_sample import Factorisation, Settings, factorise, run_descent
from dask_rff.factors.from_rows.selection import choose_hyperparameters, choose_rank
from dask_rff.factors.from_rows.spectral import MAX_AUTO_RANK
from dask_rff.features.base import FeatureMap
from dask_rff.features.distances import inverse_gammas_by_rule
from dask_rff.features.landmarks import LandmarkKernel
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.reduction import Reduction
from dask_rff.utils.arrays import Array, Matrix, RowError, first_marked_entry
from dask_rff.utils.warning import warn

# All of the constants here are heuristics.

# The bounds on the rows of one task.
TASK_SIZE = TaskSize(block_size=256, min_rows=1024, max_rows=8192)
# The sample has about this many entries of Y, zeros included.
_SAMPLE_ENTRIES = 5 * 10**7
# The least and the most rows that it may have.
_SAMPLE_ROWS = (5000, 50_000)
# The ratio between neighbouring values of gamma on the grid. The first guess is this many times
# the gamma that the spacing of the landmarks suggests.
_GAMMA_RATIO = 2.5
# The landmarks from which that spacing is measured, at a cost of their number squared.
_MAX_LANDMARKS_FOR_SPACING = 2000

# For the memory budget: how many arrays the size of both factors the driver and a task hold,
_DRIVER_FACTOR_COPIES = 20
_TASK_FACTOR_COPIES = 4
# and how many copies of each of their rows of input.
_DRIVER_ROW_COPIES = 5
_TASK_ROW_COPIES = 3


@dataclass(frozen=True, eq=False)
class SampleFit:
    """The result of `fit_sample`."""

    # With its feature map fitted, if it has one.
    job: Job
    factorisation: Factorisation
    has_every_row: bool
    # With features: the prior strength of the prediction from X, in pseudo-counts.
    prior_counts: float | None = None


@dataclass(frozen=True, eq=False)
class _RowMethod:
    """What the two methods share: the sample, the memory budget and the passes."""

    settings: Settings
    max_passes: ClassVar[int]

    def _row_draw(self, job: Job) -> RowDraw:
        """Return the request for the sample on which the model is fitted."""
        n_rows = int(np.clip(_SAMPLE_ENTRIES // _n_outputs(job), *_SAMPLE_ROWS))
        return RowDraw(n_rows, self.settings.seed, EVERY_INPUT, purpose="factors")

    def _plan(self, job: Job, memory: Budget, n_components: int) -> Plan:
        """Return the costs: the sampling read, and the most passes that may follow it."""
        n_rows = job.dataset.n_rows
        fits_in_sample = n_rows is not None and n_rows <= self._row_draw(job).size
        n_reads = 1 if fits_in_sample else 1 + self.max_passes
        return Plan.of(job.dataset, TASK_SIZE, memory, n_components, "float32", "blas", n_reads)

    def _budget(self, job: Job, n_features: int = 0, map_bytes: int = 0) -> Budget:
        """Return the memory budget, or raise MemoryError if the job cannot fit."""
        dataset = job.dataset
        # The factors are float64. Z is float32, and the driver holds two while it compares them.
        factor_bytes = 8 * (n_features + _n_outputs(job)) * (self.settings.rank or MAX_AUTO_RANK)
        feature_bytes = 4 * n_features
        n_sampled = min(self._row_draw(job).size, dataset.n_rows or _SAMPLE_ROWS[1])
        sample_bytes = n_sampled * (_DRIVER_ROW_COPIES * dataset.row_bytes + 2 * feature_bytes)
        needs = MemoryNeeds(
            partial=factor_bytes,
            buffers=_TASK_FACTOR_COPIES * factor_bytes,
            driver=_DRIVER_FACTOR_COPIES * factor_bytes + sample_bytes,
            per_row=_TASK_ROW_COPIES * dataset.row_bytes + feature_bytes,
            shared=map_bytes,
        )
        memory = plan_budget(dataset, TASK_SIZE, needs)
        if memory.shortfall:
            raise MemoryError(f"This factorisation {memory.shortfall}. Store y as a sparse matrix.")
        return memory

    def _checked_sample(self, y: Matrix, weights: Array | None) -> Observations:
        """Return the sampled rows of Y, unweighted. Refuse them if there is nothing to fit."""
        Y = Observations.of(y, as_counts=self.settings.is_poisson)
        require_weight(len(Y) if weights is None else weights.sum())
        if not Y.row_totals.any():
            raise ValueError("y has nothing to factorise: its entries are all zero or missing.")
        return Y

    def _holds_every_row(self, job: Job, Y: Observations) -> bool:
        # A sample comes out short only if no more rows have a target and a positive weight.
        return len(Y) < self._row_draw(job).size or len(Y) == job.dataset.n_rows

    def _continue_by_passes(
        self,
        sample_fit: SampleFit,
        step: Callable[[Reduction[Block], Iterate], tuple[Iterate, float]],
        start: Iterate,
        feature_map: FeatureMap | None,
        memory: Budget,
    ) -> Factorisation:
        """Go on with the descent over all rows, resuming from any checkpoint."""
        job = sample_fit.job
        runner = Runner(job.options.progress, memory).quieter()
        to_block = partial(_to_block, self.settings.is_poisson, feature_map)
        blocks = DaskReduction(job.dataset, TASK_SIZE, runner, to_block)
        if job.checkpoint is not None:
            spans: DaskReduction[Rows] = DaskReduction(job.dataset, TASK_SIZE, runner)
            description = {
                "data": spans.reduce("digest", _digest_span, add),
                "model": digest(*sample_fit.factorisation.factors),
            }
            blocks.open_checkpoint(job.checkpoint, description)

        max_iter = min(self.max_passes, self.settings.max_iter)
        with pass_counter(job.options.progress, "Passes") as report:
            settings = replace(self.settings, max_iter=max_iter, report=report)
            refined = run_descent(partial(step, blocks), start, settings)
        # Using up the few passes is no failure, so `converged` stays that of the sample.
        return replace(sample_fit.factorisation, factors=refined.factors, losses=refined.losses)

    def _fitted_attributes(self, factorisation: Factorisation) -> dict[str, object]:
        """Return the attributes that both estimators show, and warn if there was no convergence."""
        if not factorisation.converged:
            warn(
                f"The objective was still changing after max_iter={self.settings.max_iter} steps. "
                "Raise max_iter or tol.",
                ConvergenceWarning,
            )
        basis = factorisation.factors.basis
        order = part_order(basis)
        losses = np.array(factorisation.losses, float)
        attributes: dict[str, object] = {
            "basis_": basis[:, order],
            "objective_": float(losses[-1]),
            "objective_history_": losses,
            "n_iter_": len(losses),
            "converged_": factorisation.converged,
        }
        if factorisation.stability is not None:
            attributes["stability_"] = factorisation.stability[order]
        return attributes


class PlainMethod(_RowMethod):
    """The method of `NMF`, for a job from `Job.open_matrix`. It returns the fitted attributes."""

    # Each pass finds every row's amounts anew, which makes passes expensive. A heuristic.
    max_passes = 8

    def plan(self, job: Job) -> Plan:
        return self._plan(job, self._budget(job), n_components=_n_outputs(job))

    def draws(self, job: Job) -> list[RowDraw]:
        return [self._row_draw(job)]

    def fit_sample(self, job: Job, sample: Sample) -> SampleFit:
        """Choose the rank if need be, and fit both factors on the sample."""
        row_numbers = sample.row_numbers_of(self._row_draw(job))
        inputs = sample.raw(row_numbers, EVERY_INPUT)
        # The sampling read has checked the weights.
        weights = inputs["sample_weight"].astype(float) if "sample_weight" in inputs else None
        with (
            locating_row_errors(row_numbers),
            pass_counter(job.options.progress, "Steps") as report,
        ):
            settings = replace(self.settings, report=report)
            Y = self._checked_sample(inputs["y"], weights)
            rank = choose_rank(Y, settings)
            weighted_Y = Y.weighted(weights, is_poisson=settings.is_poisson)
            factorisation = factorise(weighted_Y, None, rank, settings)
        return SampleFit(job, factorisation, self._holds_every_row(job, Y))

    def fit_all_rows(self, sample_fit: SampleFit) -> dict[str, object]:
        """Refine the basis on all rows, if the sample left any out."""
        factorisation = sample_fit.factorisation
        if not sample_fit.has_every_row:
            factorisation = self._continue_by_passes(
                sample_fit,
                step=poisson.basis_step if self.settings.is_poisson else squared.basis_step,
                start=Iterate.of_basis(factorisation.factors.basis),
                feature_map=None,
                memory=self._budget(sample_fit.job),
            )
        return self._fitted_attributes(factorisation)


class KernelPoissonMethod(_RowMethod):
    """The method of `KernelNMF(loss="poisson")`."""

    # A heuristic.
    max_passes = 30

    def plan(self, job: Job) -> Plan:
        n_features = job.map_spec.n_components
        return self._plan(job, self._budget(job, n_features, job.map_bytes), n_features)

    def draws(self, job: Job) -> list[RowDraw]:
        return [self._row_draw(job), *job.map_spec.draws]

    def fit_sample(self, job: Job, sample: Sample) -> SampleFit:
        """Fit the feature map, choose the hyperparameters, and fit both factors on the sample."""
        draw = self._row_draw(job)
        rows = sample.rows(draw)
        is_gamma_auto = getattr(job.features, "gamma", None) == "auto"
        search_bandwidth = is_gamma_auto and not job.features.__sklearn_is_fitted__()
        with (
            locating_row_errors(sample.row_numbers_of(draw)),
            pass_counter(job.options.progress, "Steps") as report,
        ):
            settings = replace(self.settings, report=report)
            Y = self._checked_sample(rows.y, rows.weights)
            # The map's own search for gamma is left out, since it scores by least squares.
            job = job.fit_feature_map(sample, None)
            map_at = _bandwidth_grid(job.feature_map, search_bandwidth)
            chosen = choose_hyperparameters(
                Y,
                features_at=lambda index: _checked_features(map_at(index), rows.X),
                settings=settings,
                search_bandwidth=search_bandwidth,
            )
            job.features._store_fit(map_at(chosen.bandwidth_index), job.encoder.encoder)
            Z = _checked_features(job.feature_map, rows.X)
            weighted_Y = Y.weighted(rows.weights, is_poisson=True)
            factorisation = factorise(weighted_Y, Z, chosen.rank, settings)
        return SampleFit(job, factorisation, self._holds_every_row(job, Y), chosen.prior_counts)

    def fit_all_rows(self, sample_fit: SampleFit) -> Fitted:
        """Refine both factors on all rows, if the sample left any out. Return the predictor."""
        job = sample_fit.job
        factorisation = sample_fit.factorisation
        if not sample_fit.has_every_row:
            factorisation = self._continue_by_passes(
                sample_fit,
                step=poisson.em_step,
                start=factorisation.factors,
                feature_map=job.feature_map,
                memory=self._budget(job, job.map_spec.n_components, job.map_bytes),
            )

        A, W = factorisation.factors
        order = part_order(W)
        coef = A.T[order]
        intercept = np.zeros(len(coef))
        encoding = job.features._encoding
        amounts_predictor = Predictor.of(
            encoding, job.feature_map, coef, intercept, None, job.fitted_targets, "float64"
        )
        # The basis stays a separate factor, since for many outputs W C would be far larger.
        predictor = replace(amounts_predictor, basis=W[:, order])
        attributes = self._fitted_attributes(factorisation) | {
            "basis_": predictor.basis,
            "coef_": coef,
            "precision_": "float32",
            "prior_counts_": sample_fit.prior_counts,
        }
        return Fitted(predictor, job.features, attributes)


def _n_outputs(job: Job) -> int:
    return max(1, math.prod(job.dataset.sources["y"].shape[1:]))


def _bandwidth_grid(feature_map: FeatureMap, is_searched: bool) -> Callable[[int], FeatureMap]:
    """Return a function that gives the map at each place on a geometric grid of gamma.

    Place 0 is the first guess, or the map as it is if there is no search.
    """
    if not is_searched:
        return lambda index: feature_map
    # No other built-in map both has a bandwidth and is never negative.
    assert isinstance(feature_map, LandmarkKernel)
    landmarks = feature_map.landmarks[:_MAX_LANDMARKS_FOR_SPACING]
    [spacing] = inverse_gammas_by_rule(
        landmarks, ["nearest"], feature_map.family, feature_map.scale
    )
    first_gamma = _GAMMA_RATIO / spacing if 0 < spacing < np.inf else 1.0
    return lambda index: replace(feature_map, gamma=first_gamma * _GAMMA_RATIO**index)


def _checked_features(feature_map: FeatureMap, X: Matrix) -> Array:
    """Return Z in float32, and refuse a negative feature."""
    Z = feature_map.transform(X, "float32")
    if Z.min(initial=0) < 0:
        value, row, column = first_marked_entry(Z, Z < 0)
        remedy = "KernelNMF needs non-negative features."
        raise RowError(f"The feature {column} is negative ({value})", row, remedy)
    # Smaller numbers change nothing, and their products would be subnormal and slow.
    Z[Z < MIN_ENTRY] = 0
    return Z


def _to_block(is_poisson: bool, feature_map: FeatureMap | None, rows: Rows) -> Block:
    """Check and weight the rows of one task, and compute any features."""
    Y = Observations.of(rows.y, as_counts=is_poisson).weighted(rows.weights, is_poisson=is_poisson)
    Z = None if feature_map is None else _checked_features(feature_map, rows.X)
    return Block(Y, Z)


def _digest_span(rows: Rows) -> int:
    """Hash the rows of one task. By the sum of these, a checkpoint recognises its data."""
    y = Observations.of(rows.y, as_counts=True).values
    return additive_digest(rows.start, rows.X, y.data, y.indices, y.indptr, rows.weights)
