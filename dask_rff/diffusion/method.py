"""The steps that fit the diffusion models, in the form that `fit/pipeline.py` runs.

The pipeline calls a *method*'s `plan`, reads the rows that its `draws` name, and then calls
`fit_sample` and `fit_all_rows`. Here the sample is the *landmarks*: the m rows on which the
diffusion map is computed. `DiffusionMap` needs nothing more.

`DiffusionClassifier` then reads X once, and caches every row's k coordinates. Its *head*, a linear
classifier on those, is fitted by *passes* over that cache. In a pass, each task reduces one *span*
of consecutive rows to a few sums. The *driver* is the process that calls `fit`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from dask_rff.diffusion.abundances import require_abundances
from dask_rff.diffusion.extension import Extension
from dask_rff.diffusion.geometry import DiffusionSettings, Geometry
from dask_rff.diffusion.head import ClassMoments, Head, HeadFit, LabelledCoordinates, constant_head
from dask_rff.diffusion.penalized_head import fit_penalized_head
from dask_rff.diffusion.rarefaction import rarefaction_target
from dask_rff.diffusion.reference_head import fit_reference_head
from dask_rff.diffusion.selection import Choices, choose_geometry
from dask_rff.engine.cache import cached
from dask_rff.engine.cluster import warn_from_task
from dask_rff.engine.memory import MemoryNeeds, plan_budget, require_driver_memory
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.sampling import RowDraw, Sample, locating_row_errors
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import driver_threads
from dask_rff.features.base import IdentityMap
from dask_rff.features.routes.blas import BlasAccumulator
from dask_rff.fit.job import Job
from dask_rff.fit.plan import Plan
from dask_rff.numerics import packed
from dask_rff.numerics.moments import Moments, merge, require_weight
from dask_rff.numerics.reduction import Reduction
from dask_rff.numerics.targets import Classes, Targets, encode, positions_in
from dask_rff.utils.arrays import Array, Names, dense
from dask_rff.utils.warning import CallSite, warn

_FLOAT64_BYTES = 8
# The m×m float64 matrices on the driver while geometries are compared, with LAPACK's workspace.
_N_GEOMETRY_MATRICES = 8
# The rows whose affinities a task is planned to hold at once, from which its span follows. A task
# has no large result to amortise, so its span can be short. A heuristic.
_BLOCK_ROWS = 256
# The rows whose coordinates are summed into moments at once. A heuristic.
_MOMENTS_BLOCK_ROWS = 8192
# Each eigenvalue this close to 1 marks one more component of the graph, which a walk never leaves.
_MIN_SPECTRAL_GAP = 1e-9


class FittedLandmarks(NamedTuple):
    """The diffusion map of the landmarks, with their row numbers and the job they came from."""

    job: Job
    row_numbers: Array
    geometry: Geometry
    # For the automatic head: each mode's penalty, as a multiple of `alpha`.
    penalties: Array | None = None


class FittedClassifier(NamedTuple):
    """A diffusion map with its head. Of two `classes`, the second has the higher scores."""

    landmarks: FittedLandmarks
    head: Head
    classes: Classes


@dataclass(frozen=True, eq=False)
class DiffusionMapMethod:
    """Fits `DiffusionMap` from the landmarks alone, without a pass."""

    settings: DiffusionSettings
    # None chooses it by the median heuristic.
    gamma: float | None
    # Whether to guard against unequal sequencing depth, by filtering features and by rarefying.
    corrects_depth: bool
    landmark_draw: RowDraw
    # What the landmarks' labels are to choose, if they have any.
    choices: Choices

    def plan(self, job: Job) -> Plan:
        """Return the cost of the fit, or raise a `MemoryError` if the landmarks are too many."""
        dataset = job.dataset
        n_landmarks = self.landmark_draw.size
        if dataset.n_rows:
            n_landmarks = min(n_landmarks, dataset.n_rows)
        require_driver_memory("n_landmarks", n_landmarks, _N_GEOMETRY_MATRICES)

        # Each entry of a landmark is a float64, and a boolean that says if it was above zero.
        landmark_bytes = (_FLOAT64_BYTES + 1) * n_landmarks * dataset.width
        needs = MemoryNeeds(
            buffers=_FLOAT64_BYTES * _BLOCK_ROWS * (n_landmarks + dataset.width),
            driver=_FLOAT64_BYTES * _N_GEOMETRY_MATRICES * n_landmarks**2 + landmark_bytes,
            shared=landmark_bytes,
        )
        task_size = TaskSize.of(n_landmarks, _BLOCK_ROWS)
        return Plan.of(
            dataset,
            task_size,
            plan_budget(dataset, task_size, needs),
            n_components=self.settings.n_components,
            precision="float64",
            method="blas",
            # One read gathers the landmarks, and a classifier needs another for the coordinates.
            n_passes=2 if "y" in dataset.sources else 1,
        )

    def draws(self, job: Job) -> list[RowDraw]:
        return [self.landmark_draw]

    def fit_sample(self, job: Job, sample: Sample) -> FittedLandmarks:
        """Check the landmarks, decide on any rarefaction, and compute their diffusion map."""
        row_numbers = self._landmark_row_numbers(job, sample)
        rows = sample.rows(replace(self.landmark_draw, given=row_numbers))
        landmarks = dense(rows.X)
        if self.settings.rclr:
            with locating_row_errors(row_numbers):
                require_abundances(landmarks, job.dataset.names, warn)

        target_reads = None
        if self.corrects_depth and rows.y is not None:
            target_reads = rarefaction_target(landmarks, dense(rows.y).ravel())
        fit_geometry = partial(
            Geometry.fit,
            landmarks,
            gamma=self.gamma,
            filters_features=self.corrects_depth,
            target_reads=target_reads,
        )
        with driver_threads(len(row_numbers)):
            if rows.y is None or not any(self.choices):
                geometry = fit_geometry(self.settings)
                penalties = None
            else:
                labels = dense(rows.y).ravel()
                geometry, penalties = choose_geometry(
                    fit_geometry, self.settings, self.choices, labels
                )
        _warn_if_disconnected(geometry)
        return FittedLandmarks(job, row_numbers, geometry, penalties)

    def fit_all_rows(self, landmarks: FittedLandmarks) -> FittedLandmarks:
        return landmarks

    def _landmark_row_numbers(self, job: Job, sample: Sample) -> Array:
        """Return the user's landmarks in the user's order, or else the sampled rows."""
        n_rows = job.dataset.X.shape[0]
        if n_rows < 2:
            raise ValueError(f"A diffusion map needs at least 2 rows, got n_samples={n_rows}.")
        if self.landmark_draw.given is None:
            row_numbers = sample.row_numbers
        else:
            row_numbers = sample.row_numbers_of(self.landmark_draw)
        if len(row_numbers) < 2:
            raise ValueError("Only 1 sample has a weight above zero, but each class needs one.")
        return row_numbers


def _warn_if_disconnected(geometry: Geometry) -> None:
    # The trivial eigenvalue 1, which the geometry leaves out, stands for the first component.
    n_components = 1 + np.count_nonzero(geometry.eigenvalues > 1 - _MIN_SPECTRAL_GAP)
    if n_components > 1:
        warn(
            f"The landmarks' graph is disconnected, in {n_components} or more parts, so the "
            "first coordinates only tell the parts apart. Lower gamma, or drop outliers."
        )


@dataclass(frozen=True, eq=False)
class DiffusionClassifierMethod:
    """Fits `DiffusionClassifier`: the diffusion map, and then a head on the cached coordinates."""

    map_method: DiffusionMapMethod
    # The user's argument `head`.
    head_choice: str
    alpha: float
    # Checks that the classes suit the settings, and puts the positive class last.
    order_classes: Callable[[Classes], Classes]

    def plan(self, job: Job) -> Plan:
        return self.map_method.plan(job)

    def draws(self, job: Job) -> list[RowDraw]:
        return self.map_method.draws(job)

    def fit_sample(self, job: Job, sample: Sample) -> FittedLandmarks:
        return self.map_method.fit_sample(job, sample)

    def fit_all_rows(self, landmarks: FittedLandmarks) -> FittedClassifier:
        """Read X once to cache the coordinates, find the classes, and fit the head."""
        dataset = landmarks.job.dataset
        geometry = landmarks.geometry
        task_size = task_size_for(geometry)
        embed = partial(_embed_span, for_tasks(geometry.extension(), dataset.names))
        # A cached row has its coordinates, its class and any weight.
        n_other_columns = 2 if "sample_weight" in dataset.sources else 1
        row_bytes = _FLOAT64_BYTES * (len(geometry.eigenvalues) + n_other_columns)

        with cached(dataset, embed, row_bytes, task_size, landmarks.job.runner, "embed") as cache:
            spans = DaskReduction(cache, task_size, to_block=_EmbeddedSpan._make)
            moments = spans.reduce("moments", attrgetter("moments"), merge)
            require_weight(moments.weight)
            classes = self.order_classes(_classes_with_weight(moments))
            rows = DaskReduction(cache, task_size, to_block=partial(_labelled_coordinates, classes))
            class_moments = _class_moments(moments, classes)
            head, needs_warning = self._fit_head(rows, class_moments, landmarks)
        if needs_warning:
            warn(head.reason)
        return FittedClassifier(landmarks, head, classes)

    def _fit_head(
        self,
        rows: Reduction[LabelledCoordinates],
        moments: ClassMoments,
        landmarks: FittedLandmarks,
    ) -> HeadFit:
        """Fit the chosen head. The reference heads exist only for two classes."""
        eps = landmarks.geometry.settings.eps
        n_classes, n_coordinates = moments.class_offsets.shape
        if n_coordinates == 0:
            return constant_head(moments, eps)
        if self.head_choice in ("auto", "penalized") or n_classes > 2:
            return fit_penalized_head(
                rows, moments, alpha=self.alpha, eps=eps, penalties=landmarks.penalties
            )
        return fit_reference_head(rows, moments, choice=self.head_choice, eps=eps)


def for_tasks(extension: Extension, column_names: Names) -> Extension:
    """Return an extension whose errors name these columns, and whose warnings reach this caller."""
    warn_caller = partial(warn_from_task, CallSite.current())
    return replace(extension, column_names=column_names, warn=warn_caller)


def task_size_for(geometry: Geometry) -> TaskSize:
    """Return how many rows a task takes when it computes coordinates or scores."""
    return TaskSize.of(len(geometry.landmarks), _BLOCK_ROWS)


class _EmbeddedSpan(NamedTuple):
    """What is cached of one span: its n rows of weight above zero."""

    # n×(k + 1): each row's coordinates, and then its position in `moments.classes`.
    table: Array
    weights: Array | None
    # The moments of the table's columns against one-hot labels of the span's own classes.
    moments: Moments


def _embed_span(extension: Extension, rows: Rows) -> _EmbeddedSpan:
    """Compute the coordinates of one span's rows, and their moments."""
    span_classes, class_codes = encode(dense(rows.y).ravel(), None)
    table = np.column_stack([extension(rows.X), class_codes])

    coded_targets = Targets(labels=True, classes=tuple(range(len(span_classes))))
    identity = IdentityMap(table.shape[1])
    accumulate = BlasAccumulator(identity, coded_targets, "float64", _MOMENTS_BLOCK_ROWS)
    moments = replace(accumulate(table, class_codes, rows.weights), classes=span_classes)
    if rows.weights is None:
        return _EmbeddedSpan(table, None, moments)
    has_weight = rows.weights > 0
    return _EmbeddedSpan(table[has_weight], rows.weights[has_weight], moments)


def _labelled_coordinates(classes: Classes, cached_fields: Sequence[Any]) -> LabelledCoordinates:
    """Unpack a cached span, and renumber its labels by their positions among all `classes`."""
    span = _EmbeddedSpan._make(cached_fields)
    span_codes = span.table[:, -1].astype(np.intp)
    return LabelledCoordinates(
        coordinates=span.table[:, :-1],
        class_codes=positions_in(classes, span.moments.classes or ())[span_codes],
        weights=np.ones(len(span.table)) if span.weights is None else span.weights,
    )


def _classes_with_weight(moments: Moments) -> Classes:
    """Return the sorted labels, without any that occur only in rows of weight zero."""
    priors = zip(moments.classes or (), moments.y_mean, strict=True)
    return tuple(label for label, prior in priors if prior > 0)


def _class_moments(moments: Moments, classes: Classes) -> ClassMoments:
    """Extract the moments of the coordinates, with the classes in this order."""
    # The last column of the cached table is the class code, whose moments are not wanted.
    n_columns = len(moments.z_mean)
    class_order = positions_in(moments.classes or (), classes)
    class_weights = moments.weight * moments.y_mean[class_order]
    return ClassMoments(
        mean=moments.z_mean[:-1],
        sum_of_squares=np.maximum(packed.diagonal(moments.zz, n_columns)[:-1], 0),
        class_weights=class_weights,
        # A one-hot label's cross product with z is its class's weight times (class mean - mean).
        class_offsets=moments.yz[class_order, :-1] / class_weights[:, None],
        n_observations=max(moments.weight, moments.n_weighted),
    )
