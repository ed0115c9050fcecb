"""Adding layers to a self-tuned model, from all the rows of a table that is longer than its sample.

X is read once, and cached with each row's present score (`rows.py`). Then, for each layer:

1. `search.py` says which kind to try.
2. `kernels.py` or `trees.py` cuts the rows into tasks, and the engine shuffles them there.
   `grids.py` makes passes instead.
3. The held-out rows (`holdout.py`) give the layer its step, and it is kept if they gain.
4. A pass adds it to the cached scores.

The driver holds only the sample, the held-out rows and the layers.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from operator import add
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from tqdm import tqdm

from dask_rff.engine.cache import Cache, cached, extended
from dask_rff.engine.checkpoints.journal import Journal
from dask_rff.engine.checkpoints.provenance import additive_digest, digest
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.runner import Runner, pass_counter
from dask_rff.engine.shuffle import Shuffle, map_groups
from dask_rff.fit.job import Job
from dask_rff.fit.losses import Loss
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.tabular.regions.grids import GridLayerFitter, GridSettings
from dask_rff.tabular.regions.kernels import KernelLayerFitter, KernelSettings
from dask_rff.tabular.regions.limits import Limits
from dask_rff.tabular.regions.predictor import Layer, LayerInputs, arrays_of, size_in_bytes
from dask_rff.tabular.regions.rows import CachedRows, ScoredRows, SpanReader
from dask_rff.tabular.regions.search import MAX_LAYERS, LayerKind, LayerSearch, Outcome, Settings
from dask_rff.tabular.regions.steps import best_steps, row_losses
from dask_rff.tabular.regions.trees import TreeLayerFitter
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array, row_slices

T = TypeVar("T")
LayerFitter: TypeAlias = GridLayerFitter | KernelLayerFitter | TreeLayerFitter

# Later layers start from this share of a layer's best step. As in boosting, shrinkage lets layers
# with different cuts average out each other's noise.
_SHRINKAGE = 0.75
# With fewer held-out rows, no layer could be told from noise.
_MIN_HELD_OUT_ROWS = 30
# A span's scores are updated for this many rows at a time.
_ROWS_PER_BATCH = 2**16
# What `cut_short_` calls the layers.
STEP_NAME = "the layers"


class FittedLayers(NamedTuple):
    """The layers that were kept, with steps (layers × P) for the transformed targets."""

    layers: list[Layer]
    steps: Array
    # The held-out rows, scored by the global model and the layers.
    held_out: ScoredRows
    n_passes: int


@dataclass(frozen=True, eq=False)
class RegionalFit:
    """All that the layers of one fit start from."""

    job: Job
    reader: SpanReader
    # The sample, in random order, by which the driver cuts the rows into tasks.
    sample: LayerInputs
    search: LayerSearch
    limits: Limits
    seed: int
    budget: TimeBudget
    # The user's validation rows, which then replace the held-out ones.
    given: ScoredRows | None
    # The held-out score as `validation_` reports it, for the progress display.
    describe: Callable[[ScoredRows], str]

    def run(self) -> FittedLayers | None:
        """Return the layers, or None if there were too few held-out rows to choose any."""
        job = self.job
        limits = self.limits
        runner = Runner(job.options.progress, limits.memory_budget(job.dataset)).quieter()
        row_bytes = 4 * (limits.n_axes + self.sample.coordinates.shape[1])
        row_bytes += 16 * (limits.n_outputs + 1)
        start = time.monotonic()
        with cached(job.dataset, self.reader, row_bytes, limits.span_size, runner, "bin") as cache:
            passes = DaskReduction(cache, limits.span_size, runner, to_block=CachedRows.of)
            held_out = self.given or _joined(passes.reduce("holdout", _held_out_of, add))
            if len(held_out.rows) < _MIN_HELD_OUT_ROWS:
                return None
            journal = Journal()
            if job.checkpoint is not None:
                description = {
                    "data": passes.reduce("digest", _digest, add),
                    "model": digest(held_out.rows.Y, held_out.scores, self.seed),
                }
                journal = Journal.open(job.checkpoint, description)
            stack = _LayerStack(self, cache, runner, journal, held_out)
            with stack.cached_scores:
                stack.grow(seconds_to_read=time.monotonic() - start)
            return stack.result()


class _Trial(NamedTuple):
    """A fitted layer, with its scores (n×P) and its best steps (P) on the held-out rows."""

    settings: Settings
    layer: Layer
    scores: Array
    steps: Array
    # The steps that later layers start from, and each held-out row's loss after them.
    shrunk_steps: Array
    losses: Array


@dataclass(eq=False)
class _LayerStack:
    """The layers so far, and the scores that they give the cached and the held-out rows."""

    fit: RegionalFit
    cache: Cache
    runner: Runner
    journal: Journal
    # With the scores of the global model alone.
    held_out: ScoredRows
    kept: list[_Trial] = field(default_factory=list)
    # The kept layers that the cached scores do not include yet. A resumed fit may have several.
    pending: list[_Trial] = field(default_factory=list)
    cached_scores: ExitStack = field(default_factory=ExitStack)
    n_passes: int = 0

    def __post_init__(self) -> None:
        self._inputs = self.fit.reader.scorer.inputs(self.held_out.rows.X)
        self._units = self.fit.reader.hold_out.independent_units(self.held_out.rows)
        self._scores = self.held_out.scores
        self._limits = self.fit.limits

    @property
    def loss(self) -> Loss:
        return self.fit.reader.scorer.state.loss

    def grow(self, seconds_to_read: float) -> None:
        """Try layers until no kind gains, or the limit on their number or on the time is met."""
        fit = self.fit
        # Until a layer has been timed, one of kernels is taken to last a quarter of the read.
        seconds_per_cost = seconds_to_read / 4
        start = time.monotonic()
        total_cost = 0.0
        with pass_counter(fit.job.options.progress, "Layers", " layers") as report:
            for number in range(MAX_LAYERS):
                kind = fit.search.next_kind()
                if kind is None:
                    break
                cost = kind.cost * len(kind.candidates())
                if not fit.budget.allows(cost * seconds_per_cost, STEP_NAME):
                    break
                self._try(kind, seed=(fit.seed + 1 + number) % 2**32)
                total_cost += cost
                seconds_per_cost = (time.monotonic() - start) / total_cost
                seconds_left = (time.monotonic() - start) * (MAX_LAYERS / (number + 1) - 1)
                time_left = tqdm.format_interval(min(seconds_left, max(fit.budget.seconds_left, 0)))
                score = fit.describe(ScoredRows(self.held_out.rows, self._scores))
                report(f"{kind.name}, {len(self.kept)} kept, {score}, up to {time_left} left")

    def result(self) -> FittedLayers:
        """Return the kept layers, with their steps chosen again all together."""
        rows, scores = self.held_out
        if not self.kept:
            return FittedLayers([], np.empty((0, scores.shape[1])), self.held_out, self.n_passes)
        layer_scores = np.array([trial.scores for trial in self.kept])
        steps = best_steps(self.loss, rows, scores, layer_scores)
        scores = scores + np.einsum("lp,lnp->np", steps, layer_scores)
        used = np.flatnonzero(steps.any(axis=1))
        layers = [self.kept[number].layer for number in used]
        return FittedLayers(layers, steps[used], ScoredRows(rows, scores), self.n_passes)

    def _try(self, kind: LayerKind, seed: int) -> None:
        """Fit this kind's candidates, and keep the best if it is significantly better than none."""
        rows = self.held_out.rows
        fitters = [(settings, self._plan(settings, seed)) for settings in kind.candidates()]
        trials = [self._trial(settings, fitter) for settings, fitter in fitters if fitter]
        if not trials:
            kind.give_up()
            return
        best = min(trials, key=lambda trial: rows.weights @ trial.losses)
        losses = row_losses(self.loss, rows, self._scores)
        gain = 0.0
        if is_improvement(self._by_unit(losses), self._by_unit(best.losses)):
            gain = float(rows.weights @ (losses - best.losses) / (rows.weights @ np.abs(losses)))
            self.kept.append(best)
            self.pending.append(best)
            self._scores = self._scores + best.shrunk_steps * best.scores
            free_bytes = self._limits.free_bytes - size_in_bytes(best.layer)
            self._limits = replace(self._limits, free_bytes=free_bytes)
        outcome = Outcome(best.settings, best.layer, float(best.steps.max()), gain)
        self.fit.search.record(kind, outcome)

    def _by_unit(self, losses: Array) -> Array:
        """Sum the weighted losses of each group, period or set of duplicates."""
        return np.bincount(self._units, self.held_out.rows.weights * losses)

    def _plan(self, settings: Settings, seed: int) -> LayerFitter | None:
        sample = self.fit.sample
        if isinstance(settings, GridSettings):
            return GridLayerFitter.plan(settings, self.loss, self._limits)
        if isinstance(settings, KernelSettings):
            return KernelLayerFitter.plan(settings, sample, self.loss, self._limits, seed)
        axes = self.fit.reader.scorer.predictor.cells.axes
        return TreeLayerFitter.plan(settings, sample, axes, self.loss, self._limits, seed)

    def _trial(self, settings: Settings, fitter: LayerFitter) -> _Trial:
        arrays = self.journal.replay_or_run(lambda: arrays_of(self._fit_layer(fitter)))
        layer = fitter.layer_type(**arrays)
        rows = self.held_out.rows
        # Scoring builds tables as large as the layer, so a copy does it that is then dropped.
        scores = replace(layer).scores(self._inputs).astype(np.float32)
        [steps] = best_steps(self.loss, rows, self._scores, scores[None])
        # The grids are solved for on all rows at once, so no other layer could do better.
        shrunk_steps = steps if isinstance(settings, GridSettings) else _SHRINKAGE * steps
        losses = row_losses(self.loss, rows, self._scores + shrunk_steps * scores)
        return _Trial(settings, layer, scores, steps, shrunk_steps, losses)

    def _fit_layer(self, fitter: LayerFitter) -> Layer:
        self._update_cached_scores()
        if isinstance(fitter, GridLayerFitter):
            to_block = partial(_on_cached_rows, fitter.block)
            runner = Runner(self.runner.progress, fitter.memory_budget(self.fit.job.dataset))
            passes = DaskReduction(self.cache, self._limits.span_size, runner, to_block)
            layer = fitter.fit(passes)
            self.n_passes += passes.n_passes
            return layer
        self.n_passes += 1
        shuffle: Shuffle[Any] = Shuffle(
            name="region",
            n_groups=fitter.n_tasks,
            max_rows=self._limits.max_task_rows,
            seed=fitter.seed,
            assign=partial(_on_cached_rows, fitter.assign),
            columns=partial(_on_cached_rows, fitter.columns),
            process=fitter.process,
        )
        return fitter.assemble(map_groups(self.cache, shuffle, self.runner))

    def _update_cached_scores(self) -> None:
        """Add the pending layers to the cached scores. The last layer of a fit never needs this."""
        for trial in self.pending:
            add_layer = partial(_updated_scores, replace(trial.layer), trial.shrunk_steps)
            update = partial(_on_cached_rows, add_layer)
            with self.cached_scores.pop_all():
                # The former scores are freed only once the new ones exist.
                new_cache = extended(self.cache, update, self.runner, "scores")
                self.cache = self.cached_scores.enter_context(new_cache)
        self.pending.clear()


def _on_cached_rows(function: Callable[[CachedRows], T], items: list[Any]) -> T:
    return function(CachedRows.of(items))


def _updated_scores(layer: Layer, steps: Array, rows: CachedRows) -> tuple[Array]:
    scores = np.array(rows.scores)
    for batch in row_slices(len(scores), _ROWS_PER_BATCH):
        inputs = LayerInputs(rows.binned[:, batch], rows.coordinates[batch])
        scores[batch] += steps * layer.scores(inputs)
    return (scores,)


def _held_out_of(rows: CachedRows) -> list[ScoredRows]:
    return [rows.held_out]


def _joined(parts: list[ScoredRows]) -> ScoredRows:
    rows = EncodedRows.concatenate([part.rows for part in parts])
    return ScoredRows(rows, np.vstack([part.scores for part in parts]))


def _digest(rows: CachedRows) -> int:
    return additive_digest(*rows[1:])
