"""A `Job`: the inputs and the checked settings of one fit.

Every model family uses this. An estimator opens a job, and `pipeline.run` hands it to a method.
Terms used here:

- A *method* is the object that holds one family's steps of a fit, such as `OnePassMethod` for
  ridge. It plans the memory, works on the sample, and then on all rows.
- The *encoder* turns a raw table into p numeric columns. The *feature map* turns those into D
  features. Either may be unfitted when the job is opened. y has P outputs.
- A *draw* is a request for random rows. The *sample* is the rows of all draws, read at once.
- A *pass* reads every row once, in tasks that each take a *span* of consecutive rows.
- The *route* is how a task computes: with BLAS, with Fourier sums, or on a GPU.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dask_rff.encoding.estimator import EncoderSpec
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import Budget, MemoryNeeds, plan_budget
from dask_rff.engine.passes import count_rows
from dask_rff.engine.rows import missing_targets
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, Sample
from dask_rff.engine.spans import TaskSize
from dask_rff.features.base import FeatureMap
from dask_rff.features.routes.base import Route, Workload
from dask_rff.features.routes.options import Options
from dask_rff.features.transformer import Features, MapSpec, copy_features_for_job, map_of
from dask_rff.fit.plan import Plan
from dask_rff.inputs.frames import is_frame_array
from dask_rff.inputs.opening import Input, Source, is_lazy
from dask_rff.inputs.raw import RawRows
from dask_rff.inputs.totals import warn_of_sampled_totals
from dask_rff.numerics.targets import MAX_FOUND_CLASSES, Targets
from dask_rff.numerics.trials import Trial, ridge_trial
from dask_rff.utils.arrays import Data, Precision, dense
from dask_rff.utils.caching import cached_property

# The number of classes that memory is planned for while the labels are unread. A heuristic.
ASSUMED_CLASSES = 10
# Any draw makes the sampling read count the rows that have no y. This is the smallest.
COUNTING_DRAW = RowDraw(1, names=())
# A process holds the matrix of a feature map in float64, a copy of it, and one in float32.
_BYTES_PER_MAP_WEIGHT = 8 + 8 + 4


class _MatrixDataset(Dataset):
    """The rows of a model without covariates: a matrix, held as "y", and any weights.

    Tasks get the matrix as y, so it may have missing entries, which they would refuse in an X.
    """

    @property
    def X(self) -> Source:
        """The input that gives the numbers of rows and columns, which here is the matrix."""
        return self.sources["y"]


@dataclass(frozen=True, eq=False)
class Job:
    """A job never changes. A step that fits the encoder or the map returns a new one."""

    dataset: Dataset
    # How y is to be read: as numbers or as labels, and with which classes.
    targets: Targets
    options: Options
    encoder: EncoderSpec
    # The user's path or URL of a folder from which the fit can resume, or None.
    checkpoint: Any = None
    # The job's own copy of the user's `Features`. It is None for a model without a feature map,
    # which must not use the members below that describe one.
    features: Any = None
    # The least ridge penalty that will be solved for. A small one needs a finer precision.
    penalty: float = math.inf
    # The number of folds, each of which gets cross-products of its own.
    n_folds: int = 1
    # The precision of the pass, once it has been chosen.
    precision: Precision | None = None
    # Whether X has still to be searched for a row that is the total of the others.
    may_hold_totals: bool = False

    @classmethod
    def open(
        cls,
        X: Input,
        y: Input,
        weights: Data,
        read_targets: Callable[[Source], Targets],
        features: object,
        options: Options,
        checkpoint: Any = None,
        **others: Input,
    ) -> Self:
        """Line up the inputs, and check the map and its encoder against X. No row is read.

        `features` is the user's argument. `others` are further inputs with a value for each row,
        such as folds or groups.
        """
        dataset = Dataset.of(X, weights, y=y, **others).with_stored_lengths()
        targets = read_targets(dataset.sources["y"])
        features = copy_features_for_job(features, X)
        encoder = features._encoder_spec(X)

        # Rows without a target are left out only if y is a column of a table. Where the user holds
        # y in memory and can see them, a missing target is more likely a mistake.
        is_y_a_column = X.contained_y or is_frame_array(y.values)
        may_lack_y = is_y_a_column and _may_have_missing_targets(dataset.sources["y"])
        dataset = replace(dataset, encoding=encoder.encoding, allows_missing_y=may_lack_y)

        # Text files and frames in memory were searched for totals when they were opened.
        is_text_file = bool(X.table_format and X.table_format.separator)
        may_hold_totals = is_frame_array(X.values) and not is_text_file
        job = cls(dataset, targets, options, encoder, checkpoint, may_hold_totals=may_hold_totals)
        return job.with_map(features)

    @classmethod
    def open_matrix(
        cls, Y: Input, weights: Data, options: Options, checkpoint: Any = None, **others: Input
    ) -> Self:
        """Open the job of a model that has one numeric matrix, and no covariates or feature map.

        Y is read only if the number of its rows is unknown, to count them.
        """
        counted_Y = count_rows(Dataset.of(Y), Runner(options.progress)).X
        sources = dict(Dataset.of(replace(Y, values=counted_Y), weights, **others).sources)
        matrix = sources.pop("X")
        dataset = _MatrixDataset({"y": matrix, **sources}).with_stored_lengths()
        no_encoder = EncoderSpec(dataset.width)
        return cls(dataset, Targets(labels=False), options, no_encoder, checkpoint)

    def with_map(self, features: Features) -> Self:
        """Return the job with this feature map, and with any precision that its route implies.

        A route that the options demand and the map cannot take is refused.
        """
        route = self.options.route(features)
        precision = route.precision_for(features, self.options.precision)
        return replace(self, features=features, options=replace(self.options, precision=precision))

    def fit_encoder(self, sample: Sample) -> tuple[Self, Sample]:
        """Fit any unfitted encoder. Return the job and the sample, which now encode their rows."""
        self._warn_of_totals(sample)
        fitted_encoder, sample = self.encoder.fit(sample, self.targets)
        encoder = EncoderSpec(sample.dataset.width, fitted_encoder)
        return replace(self, dataset=sample.dataset, encoder=encoder), sample

    def _warn_of_totals(self, sample: Sample) -> None:
        """Look for a row of totals, which can be recognised only if the sample has every row."""
        if not self.may_hold_totals or "X" not in sample.values:
            return
        if len(sample.row_numbers) == sample.dataset.X.shape[0]:
            warn_of_sampled_totals(RawRows.of(sample.values["X"]), sample.values.get("y"))

    def fit_feature_map(self, sample: Sample, trial: Trial | None = ridge_trial) -> Self:
        """Return the job with its feature map fitted on the sample.

        `trial` is the quick fit that scores each candidate for gamma="auto". With None, the
        bandwidth follows from X alone.
        """
        # Threads change the last bits. A resumed fit must get the very same map, on any cores.
        threaded = self.checkpoint is None
        fitted_features = self.features._fitted_on_sample(
            self.encoder.encoder, sample, self.targets, trial, threaded=threaded
        )
        return replace(self, features=fitted_features)

    @property
    def draws(self) -> list[RowDraw]:
        """The job's own requests for rows: the encoder's, or one that finds rows without a y."""
        if self.encoder.draws:
            return self.encoder.draws
        # In memory, some targets are known to be missing. For a lazy y, `run` waits to see.
        if self.dataset.allows_missing_y and not is_lazy(self.dataset.sources.get("y")):
            return [COUNTING_DRAW]
        return []

    @property
    def runner(self) -> Runner:
        """What runs the job's Dask graphs, and shows their progress."""
        return Runner(self.options.progress)

    @cached_property
    def map_spec(self) -> MapSpec:
        """What is known of the feature map whether or not it is fitted: its size and its draws."""
        return self.features._spec_after_encoder(self.encoder)

    @property
    def feature_map(self) -> FeatureMap:
        """The fitted function from encoded rows to features."""
        return map_of(self.features)

    @property
    def n_components_if_known(self) -> int | None:
        """D, or None if only fitting will tell, as when whitening may drop features."""
        may_drop_features = bool(self.map_spec.mixing_order)
        # An encoder has settings only until it is fitted. Its width is unknown until then.
        is_encoder_unfitted = bool(self.encoder.settings)
        if may_drop_features or is_encoder_unfitted:
            return None
        return self.map_spec.n_components

    @property
    def map_bytes(self) -> int:
        """The memory that the feature map takes in each process."""
        return _BYTES_PER_MAP_WEIGHT * self.map_spec.n_weights

    @cached_property
    def workload(self) -> Workload:
        """The sizes from which the route and the precision are chosen."""
        n_inputs = self.encoder.width
        n_components = self.map_spec.n_components
        n_outputs = self._n_declared_outputs() or None
        total_weight = self._total_weight()
        return Workload(
            self.dataset,
            n_inputs,
            n_components,
            self.targets,
            n_outputs,
            total_weight,
            self.penalty,
            self.n_folds,
        )

    def _n_declared_outputs(self) -> int:
        """Return P as far as it is known without reading y, and 0 for classes that are unlisted."""
        if self.targets.labels:
            return len(self.targets.classes or ())
        return math.prod(self.dataset.sources["y"].shape[1:])

    def _total_weight(self) -> float:
        """Return the sum of the weights, or 0 if it is unknown. Lazy weights count as 1."""
        weights = self.dataset.sources.get("sample_weight")
        if weights is None or is_lazy(weights) or weights.dtype.kind == "O":
            return self.dataset.n_rows or 0
        # Weights that are not finite are refused later, with the number of their row.
        return float(np.nan_to_num(weights.sum(dtype=float), nan=1.0, posinf=1.0, neginf=1.0))

    @cached_property
    def route(self) -> Route:
        return self.options.route(self.features, self.workload)

    @cached_property
    def task_size(self) -> TaskSize:
        """The bounds on the rows of one task, on the job's route."""
        return self.route.task_size(self.workload.n_components)

    @cached_property
    def n_outputs(self) -> int | None:
        """P. It is None for unlisted classes, if the labels are lazy or too many to be classes."""
        y = self.dataset.sources["y"]
        if self.workload.n_outputs is not None or is_lazy(y):
            return self.workload.n_outputs
        labels = dense(y).ravel()
        # Objects of mixed types cannot be sorted.
        classes = set(labels.tolist()) if labels.dtype == object else np.unique_values(labels)
        return len(classes) if len(classes) <= MAX_FOUND_CLASSES else None

    @property
    def fitted_targets(self) -> Targets:
        """What a predictor keeps of y: its classes, or its names and whether it is a vector."""
        if self.targets.labels:
            return self.targets
        is_vector = self.dataset.sources["y"].ndim == 1
        return Targets(labels=False, classes=None, flat=is_vector, names=self.dataset.target_names)

    def budget(self, needs: MemoryNeeds) -> Budget:
        """Return the memory budget of a pass, or raise MemoryError if the job cannot fit."""
        memory = plan_budget(self.dataset, self.task_size, needs)
        if memory.shortfall:
            raise MemoryError(
                f"This job, with n_components={self.map_spec.n_components:,}, {memory.shortfall}. "
                "Lower n_components: memory grows with its square. Very large chunks, blocks or "
                "widths, and very many outputs, also count."
            )
        return memory

    def plan(
        self,
        memory: Budget,
        precision: Precision,
        draws: list[RowDraw],
        reads: int,
        cached_bytes: int = 0,
    ) -> Plan:
        """Return the costs as users see them.

        `draws` are the method's requests for a sample, and `reads` is the number of its passes
        after that. `cached_bytes` is what it caches between passes.
        """
        # One read comes first if there is a sample to draw or rows to count. It does both.
        needs_first_read = bool(draws or self.encoder.draws) or not self.dataset.can_skip_counting
        n_reads = reads + 1 if needs_first_read else reads
        return Plan.of(
            self.dataset,
            self.task_size,
            memory,
            self.map_spec.n_components,
            precision,
            self.route.name,
            n_reads,
            cached_bytes,
        )


def _may_have_missing_targets(y: Source) -> bool:
    """Whether y is lazy, or else has a row with no value at all."""
    if is_lazy(y):
        return True
    # Only floats and objects can hold a missing value.
    return y.dtype.kind in "fO" and bool(missing_targets(y).any())
