"""The methods of the diffusion models: landmarks from the sample, and a head from passes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import add, itemgetter
from typing import Any

import numpy as np

from dask_rff.diffusion import head as heads
from dask_rff.diffusion.geometry import DiffusionSettings, Extension, Geometry, require_abundances
from dask_rff.diffusion.head import ClassSums, Head, NewtonSums
from dask_rff.diffusion.rarefaction import common_reads
from dask_rff.engine.cache import cached
from dask_rff.engine.cluster import warn_from_task
from dask_rff.engine.memory import MemoryNeeds, budget, require_driver_memory
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.sampling import RowDraw, Sample, placing_errors
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import driver_threads
from dask_rff.features.base import IdentityMap
from dask_rff.features.routes.blas import BlasAccumulator
from dask_rff.fit.job import Job
from dask_rff.fit.plan import Plan
from dask_rff.numerics import packed
from dask_rff.numerics.moments import Moments, merge, require_weight
from dask_rff.numerics.targets import Classes, Targets, encode, positions_in
from dask_rff.utils.arrays import Array, Names, dense
from dask_rff.utils.warning import CallSite, warn

# m×m float64 matrices on the driver while the geometry is solved.
_GEOMETRY_MATRICES = 5
# A task has no large partial to pay for, so its span can be short.
_BLOCK_ROWS = 256
# Each eigenvalue this close to 1 is one more part of the graph that a walk never leaves.
_LEAST_SPECTRAL_GAP = 1e-9


@dataclass(frozen=True, eq=False)
class Frozen:
    """The landmarks' row numbers and geometry, with the job that they came from."""

    job: Job
    indices: Array
    geometry: Geometry


@dataclass(frozen=True, eq=False)
class Landmarks:
    """The method of `DiffusionMap`, which needs no pass."""

    settings: DiffusionSettings
    gamma: float | None
    filters: bool
    draw: RowDraw

    def plan(self, job: Job) -> Plan:
        dataset, order = job.dataset, min(self.draw.size, job.dataset.n_rows or self.draw.size)
        require_driver_memory("n_landmarks", order, _GEOMETRY_MATRICES)
        size, held = TaskSize.of(order, _BLOCK_ROWS), 9 * order * dataset.width
        driver = 8 * _GEOMETRY_MATRICES * order**2 + held
        buffers = 8 * _BLOCK_ROWS * (order + dataset.width)
        memory = budget(dataset, size, MemoryNeeds(buffers=buffers, driver=driver, shared=held))
        n_modes, n_passes = self.settings.n_components, 1 + ("y" in dataset.sources)
        return Plan.of(dataset, size, memory, n_modes, "float64", "blas", n_passes)

    def draws(self, job: Job) -> list[RowDraw]:
        return [self.draw]

    def fit_sample(self, job: Job, sample: Sample) -> Frozen:
        indices = sample.numbers_of(self.draw) if self.draw.given is not None else sample.numbers
        if (n_rows := job.dataset.X.shape[0]) < 2:
            raise ValueError(f"A diffusion map needs at least 2 rows, got n_samples={n_rows}.")
        if len(indices) < 2:
            raise ValueError("Only 1 sample has a weight above zero, but each class needs one.")
        landmarks = dense((rows := sample.rows(replace(self.draw, given=indices))).X)
        with placing_errors(indices):
            if self.settings.rclr:
                require_abundances(landmarks, job.dataset.names, warn)
        is_judged = self.filters and rows.y is not None
        reads = common_reads(landmarks, dense(rows.y).ravel()) if is_judged else None
        with driver_threads(len(indices)):
            geometry = Geometry.of(landmarks, self.gamma, self.settings, self.filters, reads)
        if repeats := np.count_nonzero(geometry.eigenvalues > 1 - _LEAST_SPECTRAL_GAP):
            warn(
                f"The landmarks' graph is disconnected, in {repeats + 1} or more parts, so the "
                "first coordinates only tell the parts apart. Lower gamma, or drop outliers."
            )
        return Frozen(job, indices, geometry)

    def fit_all_rows(self, frozen: Frozen) -> Any:
        return frozen


@dataclass(frozen=True, eq=False)
class LandmarksAndHead(Landmarks):
    """The method of `DiffusionClassifier`. It reads X once, and keeps the coordinates."""

    head: str
    alpha: float
    # Checks the classes, and puts the case last.
    ordered: Callable[[Classes], Classes]

    def fit_all_rows(self, frozen: Frozen) -> tuple[Frozen, Head, Classes]:
        dataset, geometry, alpha = frozen.job.dataset, frozen.geometry, self.alpha
        embed = partial(_embed, for_tasks(geometry.extension(), dataset.names))
        k, size, eps = len(geometry.eigenvalues), task_size_for(geometry), geometry.settings.eps
        row_bytes = 8 * (k + 1 + ("sample_weight" in dataset.sources))
        with cached(dataset, embed, row_bytes, size, frozen.job.runner, "embed") as cache:
            moments = run_pass(Pass("moments", cache, itemgetter(2), merge, size))
            require_weight(moments.weight)
            weighted = zip(moments.classes or (), moments.y_mean > 0, strict=True)
            classes = self.ordered(tuple(label for label, present in weighted if present))
            sums = _class_sums(moments, classes)

            def summed(function: Callable[..., Any], head: Head) -> Any:
                part = partial(_of_span, partial(function, head), classes)
                return run_pass(Pass("head", cache, part, add, size))

            if k == 0:
                head, notable = heads.constant_head(sums, eps), True
            elif self.head in ("auto", "penalized") or len(classes) > 2:
                losses = partial(summed, heads.log_loss)
                head, notable = heads.fit_penalized(sums, eps, alpha, losses)
            else:
                newton = partial(summed, NewtonSums.of)
                head, notable = heads.fit_unpenalized(self.head, sums, eps, newton)
        if notable:
            warn(head.reason)
        return frozen, head, classes


def for_tasks(extension: Extension, names: Names) -> Extension:
    """Return the extension with its errors naming these columns, and its warnings this call."""
    return replace(extension, names=names, warn=partial(warn_from_task, CallSite.current()))


def task_size_for(geometry: Geometry) -> TaskSize:
    return TaskSize.of(len(geometry.landmarks), _BLOCK_ROWS)


def _embed(extension: Extension, rows: Rows) -> tuple[Array, Array | None, Moments]:
    """Return the span's rows whose weight is above zero, those weights, and their moments.

    A row is its coordinates, and then its position among the span's own classes.
    """
    classes, codes = encode(dense(rows.y).ravel(), None)
    kept, weights = np.column_stack([extension(rows.X), codes]), rows.weights
    numbers = Targets(labels=True, classes=tuple(range(len(classes))))
    summarise = BlasAccumulator(IdentityMap(kept.shape[1]), numbers, "float64", 8192)
    moments = replace(summarise(kept, codes, weights), classes=classes)
    if weights is not None:
        kept, weights = kept[weights > 0], weights[weights > 0]
    return kept, weights, moments


def _of_span(
    function: Callable[[Array, Array, Array], Any],
    classes: Classes,
    embedded: tuple[Array, Array | None, Moments],
) -> Any:
    """Call the function on the span's coordinates, positions in `classes` and weights."""
    kept, weights, moments = embedded
    codes = positions_in(classes, moments.classes or ())[kept[:, -1].astype(np.intp)]
    return function(kept[:, :-1], codes, np.ones(len(kept)) if weights is None else weights)


def _class_sums(moments: Moments, classes: Classes) -> ClassSums:
    order, k = positions_in(moments.classes or (), classes), len(moments.z_mean) - 1
    counts = moments.weight * moments.y_mean[order]
    squares = np.maximum(packed.diagonal(moments.zz, k + 1)[:k], 0)
    shifts, n = moments.yz[order, :k] / counts[:, None], max(moments.weight, moments.n_weighted)
    return ClassSums(moments.z_mean[:k], squares, counts, shifts, n)
