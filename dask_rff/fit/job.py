"""A job is the rows and the settings of one fit. Opening and planning it read no rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dask_rff.encoding.estimator import EncoderSpec
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import Budget, MemoryNeeds, budget
from dask_rff.engine.rows import missing_targets
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, Sample
from dask_rff.engine.spans import TaskSize
from dask_rff.features.base import FeatureMap
from dask_rff.features.routes.base import Route, Workload
from dask_rff.features.routes.options import Options
from dask_rff.features.transformer import MapSpec, map_of, own_copy
from dask_rff.fit.plan import Plan
from dask_rff.inputs.frames import FrameArray
from dask_rff.inputs.opening import Input, Source, is_lazy
from dask_rff.inputs.raw import RawRows
from dask_rff.inputs.totals import warn_of_sampled_totals
from dask_rff.numerics.targets import MOST_FOUND_CLASSES, Targets
from dask_rff.numerics.trials import Trial, ridge_trial
from dask_rff.utils.arrays import Data, Precision, dense
from dask_rff.utils.caching import cached_property

ASSUMED_CLASSES = 10

# Any draw counts the rows that have no y.
COUNTING_DRAW = RowDraw(1, names=())


@dataclass(frozen=True, eq=False)
class Job:
    """Each step returns a new job, in which the encoder, the map or the precision is settled."""

    dataset: Dataset
    targets: Targets
    options: Options
    encoder: EncoderSpec
    checkpoint: Any = None
    # The job's own copy of its map, if it has one.
    features: Any = None
    # The least penalty that will be solved for, and the summaries among which rows are dealt.
    penalty: float = math.inf
    n_folds: int = 1
    precision: Precision | None = None
    # Text files and frames in memory are searched for totals as they are opened.
    may_hold_totals: bool = False

    @classmethod
    def open(
        cls,
        X: Input,
        y: Input,
        weights: Data,
        read_targets: Callable[[Source], Targets],
        features: Any,
        options: Options,
        checkpoint: Any = None,
        **others: Input,
    ) -> Self:
        """Line the inputs up, and check the map and its encoder against the columns of X."""
        dataset = Dataset.of(X, weights, y=y, **others).with_stored_lengths()
        targets, features = read_targets(dataset.sources["y"]), own_copy(features, X)
        encoder = features._encoder_spec(X)
        # The user can see the gaps of a y in memory, but not those of a table's own column.
        is_column = X.held_y or isinstance(y.values, FrameArray)
        may_lack_y = is_column and _may_have_gaps(dataset.sources["y"])
        dataset = replace(dataset, encoding=encoder.encoding, may_lack_y=may_lack_y)
        is_unseen = isinstance(X.values, FrameArray) and not (X.reading and X.reading.separator)
        job = cls(dataset, targets, options, encoder, checkpoint, may_hold_totals=is_unseen)
        return job.with_map(features)

    def with_map(self, features: Any) -> Self:
        """Refuse a route that cannot be taken, and adopt any precision that the route implies."""
        precision = self.options.route(features).precision_for(features, self.options.precision)
        return replace(self, features=features, options=replace(self.options, precision=precision))

    def encoded(self, sample: Sample) -> tuple[Self, Sample]:
        """Fit the encoder if need be. Return the job and the sample with their rows encoded."""
        X, is_whole = sample.values.get("X"), len(sample.numbers) == sample.dataset.X.shape[0]
        if self.may_hold_totals and is_whole and X is not None:
            warn_of_sampled_totals(RawRows.of(X), sample.values.get("y"))
        fitted, sample = self.encoder.learn(sample, self.targets)
        encoder = EncoderSpec(sample.dataset.width, fitted)
        return replace(self, dataset=sample.dataset, encoder=encoder), sample

    def mapped(self, sample: Sample, trial: Trial | None = ridge_trial) -> Self:
        """Return the job with its map fitted. Any `trial` judges an automatic bandwidth."""
        # A checkpoint must meet the very same map again, whatever the cores of the next run.
        threaded = self.checkpoint is None
        fitted = self.features._built(
            self.encoder.encoder, sample, self.targets, trial, threaded=threaded
        )
        return replace(self, features=fitted)

    @property
    def draws(self) -> list[RowDraw]:
        """The rows that the encoder needs, or else any draw that finds the rows without a y."""
        in_memory = not is_lazy(self.dataset.sources.get("y"))
        return self.encoder.draws or [COUNTING_DRAW] * (self.dataset.may_lack_y and in_memory)

    @property
    def runner(self) -> Runner:
        return Runner(self.options.progress)

    @cached_property
    def spec(self) -> MapSpec:
        return self.features._spec_behind(self.encoder)

    @property
    def feature_map(self) -> FeatureMap:
        return map_of(self.features)

    @property
    def n_fitted(self) -> int | None:
        """D, unless only the fitted map will tell."""
        return None if self.spec.mixing_order or self.encoder.settings else self.spec.n_components

    @property
    def map_bytes(self) -> int:
        """What each process holds of the map: its matrix, a copy, and one in float32."""
        return 20 * self.spec.n_weights

    @cached_property
    def workload(self) -> Workload:
        dataset, classes = self.dataset, self.targets.classes
        y, weights = dataset.sources["y"], dataset.sources.get("sample_weight")
        P = (classes and len(classes)) if self.targets.labels else math.prod(y.shape[1:])
        # Lazy weights are taken to average 1.
        total: float = dataset.n_rows or 0
        if not (weights is None or is_lazy(weights) or weights.dtype.kind == "O"):
            total = float(np.nan_to_num(weights.sum(dtype=float), nan=1.0, posinf=1.0, neginf=1.0))
        p, D = self.encoder.width, self.spec.n_components
        return Workload(dataset, p, D, self.targets, P or None, total, self.penalty, self.n_folds)

    @cached_property
    def route(self) -> Route:
        return self.options.route(self.features, self.workload)

    @cached_property
    def task_size(self) -> TaskSize:
        return self.route.task_size(self.workload.n_components)

    @cached_property
    def n_outputs(self) -> int | None:
        """P, with labels in memory counted, unless there are too many to be classes."""
        y = self.dataset.sources["y"]
        if self.workload.n_outputs is not None or is_lazy(y):
            return self.workload.n_outputs
        labels = dense(y).ravel()
        count = len(set(labels.tolist()) if labels.dtype == object else np.unique_values(labels))
        return count if count <= MOST_FOUND_CLASSES else None

    @property
    def fitted_targets(self) -> Targets:
        """The targets with what a model keeps of a numeric y: its shape and its names."""
        if self.targets.labels:
            return self.targets
        return Targets(False, None, self.dataset.sources["y"].ndim == 1, self.dataset.outputs)

    def budget(self, needs: MemoryNeeds) -> Budget:
        """Return the memory budget of a pass, or raise MemoryError if the job cannot fit."""
        if (memory := budget(self.dataset, self.task_size, needs)).shortfall:
            raise MemoryError(
                f"This job, with n_components={self.spec.n_components:,}, {memory.shortfall}. "
                "Lower n_components: memory grows with its square. Very large chunks, blocks or "
                "widths, and very many outputs, also count."
            )
        return memory

    def plan(
        self, memory: Budget, precision: Precision, draws: list[RowDraw], reads: int, kept: int = 0
    ) -> Plan:
        """Return the costs as users see them, for so many `reads` after the sample."""
        # The sampling read counts the rows too.
        looks_first = bool(draws or self.encoder.draws) or not self.dataset.can_be_walked
        shape = self.spec.n_components, precision, self.route.name
        return Plan.of(self.dataset, self.task_size, memory, *shape, looks_first + reads, kept)


def _may_have_gaps(y: Source) -> bool:
    return is_lazy(y) or (y.dtype.kind in "fO" and bool(missing_targets(y).any()))
