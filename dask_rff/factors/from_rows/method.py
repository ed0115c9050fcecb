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
from dask_rff.factors.basis import part_order
from dask_rff.factors.descent import Iterate
from dask_rff.factors.from_rows import poisson, squared
from dask_rff.factors.from_rows.block import Block
from dask_rff.factors.from_rows.dispersion import CountWeights
from dask_rff.factors.from_rows.explained import Explained, explain
from dask_rff.factors.from_rows.maps import MapGrid, SharePredictor, checked_features
from dask_rff.factors.from_rows.new_rows import CountModel
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.factors.from_rows.on_sample import Factorisation, Settings, factorise, run_descent
from dask_rff.factors.from_rows.pilot import fit_pilot
from dask_rff.factors.from_rows.rank import MAX_AUTO_RANK, best_rank, rank_curve
from dask_rff.factors.from_rows.selection import SearchSpace, choose_candidate
from dask_rff.features.base import FeatureMap
from dask_rff.features.landmarks import LandmarkKernel
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.plan import Plan
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.reduction import Reduction
from dask_rff.utils.arrays import Array, Matrix
from dask_rff.utils.warning import warn

_INPUTS = (*EVERY_INPUT, "folds")

# The remaining constants are heuristics.

# The bounds on the rows of one task.
TASK_SIZE = TaskSize(block_size=256, min_rows=1024, max_rows=8192)
# The sample has about this many entries of Y, zeros included.
_SAMPLE_ENTRIES = 5 * 10**7
# The least and the most rows that it may have.
_SAMPLE_ROWS = (5000, 50_000)

# For the memory budget: how many arrays the size of both factors the driver and a task hold,
_DRIVER_FACTOR_COPIES = 20
_TASK_FACTOR_COPIES = 4
# and how many copies of each of their rows of input.
_DRIVER_ROW_COPIES = 7
_TASK_ROW_COPIES = 3


@dataclass(frozen=True, eq=False)
class SampleFit:
    """The result of `fit_sample`."""

    # With its feature map fitted, if it has one.
    job: Job
    # Of the weighted counts, for the Poisson loss.
    factorisation: Factorisation
    has_every_row: bool
    rank_curve: Array | None
    # For the Poisson loss: the weights, and whether every sampled count was a whole number.
    weights: CountWeights | None = None
    has_whole_counts: bool = False
    # With features.
    landmark_prior: float = 0.0
    explained: Explained | None = None


@dataclass(frozen=True, eq=False)
class _RowMethod:
    """What the two methods share: the sample, the memory budget and the passes."""

    settings: Settings
    # The job holds each row's batch as its input "folds".
    n_batches: int = 1
    max_passes: ClassVar[int]

    def _row_draw(self, job: Job) -> RowDraw:
        """Return the request for the sample on which the model is fitted."""
        n_rows = int(np.clip(_SAMPLE_ENTRIES // _n_outputs(job), *_SAMPLE_ROWS))
        return RowDraw(n_rows, self.settings.seed, _INPUTS, purpose="factors")

    def _plan(self, job: Job, memory: Budget, n_components: int) -> Plan:
        """Return the costs: the sampling read, and the most passes that may follow it."""
        n_rows = job.dataset.n_rows
        fits_in_sample = n_rows is not None and n_rows <= self._row_draw(job).size
        # With a checkpoint, one more read digests the rows, which `plan` cannot know of.
        n_reads = 1 if fits_in_sample else 1 + self.max_passes
        return Plan.of(job.dataset, TASK_SIZE, memory, n_components, "float32", "blas", n_reads)

    def _budget(self, job: Job, n_features: int = 0, map_bytes: int = 0) -> Budget:
        """Return the memory budget, or raise MemoryError if the job cannot fit."""
        dataset = job.dataset
        # The factors are float64. Z is float32, and the driver holds three while it compares them.
        rank = self.settings.rank or MAX_AUTO_RANK
        n_coefficients = self.n_batches * n_features * rank
        factor_bytes = 8 * (n_coefficients + _n_outputs(job) * (rank + self.n_batches))
        feature_bytes = 4 * n_features
        n_sampled = min(self._row_draw(job).size, dataset.n_rows or _SAMPLE_ROWS[1])
        sample_bytes = n_sampled * (_DRIVER_ROW_COPIES * dataset.row_bytes + 3 * feature_bytes)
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

    def _sampled_rows(self, job: Job, sample: Sample) -> Array:
        """Return the numbers of the sampled rows, in an order that does not depend on the seed."""
        return np.sort(sample.row_numbers_of(self._row_draw(job)))

    def _checked_sample(self, inputs: dict[str, Matrix]) -> tuple[Block, Array | None]:
        """Return the unweighted rows of Y, and their weights. Refuse them if all are empty."""
        Y = Observations.of(inputs["y"], as_counts=self.settings.is_poisson)
        # The sampling read has checked the weights.
        weights = inputs["sample_weight"].astype(float) if "sample_weight" in inputs else None
        require_weight(len(Y) if weights is None else weights.sum())
        if not Y.row_totals.any():
            raise ValueError("y has nothing to factorise: its entries are all zero or missing.")
        return Block(Y, None, inputs.get("folds"), self.n_batches), weights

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
        to_block = partial(_to_block, sample_fit.weights, feature_map, self.n_batches)
        blocks = DaskReduction(job.dataset, TASK_SIZE, runner, to_block)
        if job.checkpoint is not None:
            spans: DaskReduction[Rows] = DaskReduction(job.dataset, TASK_SIZE, runner)
            description = {
                "data": spans.reduce("digest", _digest_span, add),
                "model": digest(*sample_fit.factorisation.factors[:2]),
            }
            blocks.open_checkpoint(job.checkpoint, description)

        max_iter = min(self.max_passes, self.settings.max_iter)
        with pass_counter(job.options.progress, "Passes") as report:
            settings = replace(self.settings, max_iter=max_iter, report=report)
            refined = run_descent(partial(step, blocks), start, settings)
        # Using up the few passes is no failure, so `converged` stays that of the sample.
        return replace(sample_fit.factorisation, factors=refined.factors, losses=refined.losses)

    def _fitted_attributes(self, sample_fit: SampleFit, fit: Factorisation) -> dict[str, object]:
        """Return the attributes that both estimators show, and warn if there was no convergence."""
        if not fit.converged:
            warn(
                f"The objective was still changing after max_iter={self.settings.max_iter} steps. "
                "Raise max_iter or tol.",
                ConvergenceWarning,
            )
        basis = _in_units_of_y(fit.factors, sample_fit.weights).basis
        order = part_order(basis)
        losses = np.array(fit.losses, float)
        attributes: dict[str, object] = {
            "basis_": basis[:, order],
            "objective_": float(losses[-1]),
            "objective_history_": losses,
            "n_iter_": len(losses),
            "converged_": fit.converged,
        }
        if fit.stability is not None:
            attributes["stability_"] = fit.stability[order]
        if sample_fit.rank_curve is not None:
            attributes["rank_errors_"] = sample_fit.rank_curve
        if sample_fit.weights is not None:
            attributes["dispersion_"] = sample_fit.weights.dispersions
            attributes["whole_counts_"] = sample_fit.has_whole_counts
        if fit.factors.batch_effects is not None:
            attributes["batch_effects_"] = fit.factors.batch_effects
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
        row_numbers = self._sampled_rows(job, sample)
        with (
            locating_row_errors(row_numbers),
            pass_counter(job.options.progress, "Steps") as report,
        ):
            settings = replace(self.settings, report=report)
            block, row_weights = self._checked_sample(sample.raw(row_numbers, _INPUTS))
            has_every_row = self._holds_every_row(job, block.Y)
            if not settings.is_poisson:
                curve = rank_curve(block.Y) if settings.rank is None else None
                rank = settings.rank if curve is None else best_rank(curve)
                assert rank is not None
                fit = factorise(_weighted(block, None, row_weights), rank, settings)
                return SampleFit(job, fit, has_every_row, curve)

            pilot = fit_pilot(block, settings)
            weighted = _weighted(block, pilot.weights, row_weights)
            fit = factorise(weighted, pilot.rank, settings, pilot.batch_effects)
        has_whole_counts = not block.Y.has_fractional_counts()
        return SampleFit(job, fit, has_every_row, pilot.rank_curve, pilot.weights, has_whole_counts)

    def fit_all_rows(self, sample_fit: SampleFit) -> dict[str, object]:
        """Refine the basis on all rows, if the sample left any out."""
        fit = sample_fit.factorisation
        if not sample_fit.has_every_row:
            start = Iterate.of_basis(fit.factors.basis)
            fit = self._continue_by_passes(
                sample_fit,
                step=poisson.basis_step if self.settings.is_poisson else squared.basis_step,
                start=start._replace(batch_effects=fit.factors.batch_effects),
                feature_map=None,
                memory=self._budget(sample_fit.job),
            )
        return self._fitted_attributes(sample_fit, fit)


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
        row_numbers = self._sampled_rows(job, sample)
        X = sample.rows(replace(self._row_draw(job), given=row_numbers)).X
        is_gamma_auto = getattr(job.features, "gamma", None) == "auto"
        is_searched = is_gamma_auto and not job.features.__sklearn_is_fitted__()
        with (
            locating_row_errors(row_numbers),
            pass_counter(job.options.progress, "Steps") as report,
        ):
            settings = replace(self.settings, report=report)
            counts, row_weights = self._checked_sample(sample.raw(row_numbers, _INPUTS))
            pilot = fit_pilot(counts, settings)
            # The map's own search for gamma is left out, since it scores by least squares.
            job = job.fit_feature_map(sample, None)
            maps = MapGrid.of(job.features, is_searched=is_searched)
            has_landmarks = isinstance(job.feature_map, LandmarkKernel)
            counts = replace(counts, batches_are_slides=has_landmarks)
            block = _weighted(counts, pilot.weights, row_weights)
            space = SearchSpace(
                lambda bandwidth, scaling: checked_features(maps.at(bandwidth, scaling), X),
                has_bandwidths=is_searched,
                n_scalings=len(maps.first_guesses),
                has_landmarks=has_landmarks,
            )
            chosen = choose_candidate(block, space, pilot, settings)

            job.features._store_fit(maps.at(chosen.bandwidth, chosen.scaling), job.encoder.encoder)
            Z = checked_features(job.feature_map, X)
            settings = replace(settings, landmark_prior=space.landmark_prior(chosen, block))
            fit = factorise(replace(block, Z=Z), chosen.rank, settings, pilot.batch_effects)
            model = _count_model(fit.factors, pilot.weights)
            explained = explain(replace(counts, Z=Z), block.Y.row_totals, model, settings)
        return SampleFit(
            job,
            fit,
            self._holds_every_row(job, counts.Y),
            pilot.rank_curve,
            pilot.weights,
            has_whole_counts=not counts.Y.has_fractional_counts(),
            landmark_prior=settings.landmark_prior,
            explained=explained,
        )

    def fit_all_rows(self, sample_fit: SampleFit) -> Fitted:
        """Refine both factors on all rows, if the sample left any out. Return the predictor."""
        job = sample_fit.job
        fit = sample_fit.factorisation
        n_slides = len(fit.factors.coef) // job.feature_map.n_components
        if not sample_fit.has_every_row:
            prior = sample_fit.landmark_prior
            fit = self._continue_by_passes(
                sample_fit,
                step=partial(poisson.em_step, landmark_prior=prior, n_slides=n_slides),
                start=fit.factors,
                feature_map=job.feature_map,
                memory=self._budget(job, job.map_spec.n_components, job.map_bytes),
            )

        A, W, _ = _in_units_of_y(fit.factors, sample_fit.weights)
        order = part_order(W)
        slide_coefs = np.array([slide_A.T[order] for slide_A in np.split(A, n_slides)])
        coef = slide_coefs.mean(axis=0)
        predictor = SharePredictor(
            encoding=job.features._encoding,
            feature_map=job.feature_map.raw,
            coef=job.feature_map.raw_coefficients(coef),
            intercept=np.zeros(len(coef)),
            link=None,
            targets=job.fitted_targets,
            precision="float64",
            # The basis stays a separate factor, since for many outputs W C would be far larger.
            basis=W[:, order],
        )
        assert sample_fit.explained is not None
        attributes = self._fitted_attributes(sample_fit, fit) | {
            "basis_": predictor.basis,
            "coef_": coef,
            "precision_": "float32",
            "prior_counts_": sample_fit.explained.prior_counts,
            "explained_by_x_": sample_fit.explained.fractions[order],
        }
        if n_slides > 1:
            attributes["slide_coef_"] = slide_coefs
        return Fitted(predictor, job.features, attributes)


def _n_outputs(job: Job) -> int:
    return max(1, math.prod(job.dataset.sources["y"].shape[1:]))


def _in_units_of_y(fit: Iterate, weights: CountWeights | None) -> Iterate:
    """Convert the factors of weighted counts to those of the counts themselves."""
    if weights is None:
        return fit
    basis = fit.basis * weights.dispersions[:, None]
    part_totals = basis.sum(axis=0)
    return fit._replace(coef=fit.coef * part_totals, basis=basis / part_totals)


def _count_model(fit: Iterate, weights: CountWeights) -> CountModel:
    effects = np.ones((1, len(fit.basis))) if fit.batch_effects is None else fit.batch_effects
    return CountModel(_in_units_of_y(fit, weights).basis, weights.dispersions, effects)


def _weighted(block: Block, count_weights: CountWeights | None, row_weights: Array | None) -> Block:
    """Return rows whose plain loss is the weighted loss of these. Only counts have the first."""
    Y = block.Y if count_weights is None else count_weights.apply(block.Y)
    return replace(block, Y=Y.weighted(row_weights, is_poisson=count_weights is not None))


def _to_block(
    count_weights: CountWeights | None, feature_map: FeatureMap | None, n_batches: int, rows: Rows
) -> Block:
    """Check and weight the rows of one task, and compute any features."""
    Y = Observations.of(rows.y, as_counts=count_weights is not None)
    Z = None if feature_map is None else checked_features(feature_map, rows.X)
    block = Block(Y, Z, rows.folds, n_batches, isinstance(feature_map, LandmarkKernel))
    return _weighted(block, count_weights, rows.weights)


def _digest_span(rows: Rows) -> int:
    """Hash the rows of one task. By the sum of these, a checkpoint recognises its data."""
    y = Observations.of(rows.y, as_counts=True).values
    inputs = (rows.X, y.data, y.indices, y.indptr, rows.weights, rows.folds)
    return additive_digest(rows.start, *inputs)
