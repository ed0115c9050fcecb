"""Fitting a layer of regional kernels: in each region, one Newton step of a small Nyström model.

The driver cuts the rows into tasks, and each task cuts its rows further into regions. With the
kernel values Z of a region's rows, their gradients g and Hessians h, and the landmarks' kernel
matrix K, the coefficients are

    a = -(Z' diag(h) Z + penalty · K)⁻¹ Z'g,

with an intercept that is not penalised. All P outputs share the largest of their Hessians, so one
factorisation serves them all. A *point* is a row's k scaled coordinates (`metrics.py`).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from dask_rff.engine.shuffle import Columns
from dask_rff.fit.losses import Loss
from dask_rff.numerics import lapack
from dask_rff.numerics.microaggregation import GROUP_SIZE
from dask_rff.numerics.simd.kernels import Panels, fill_features
from dask_rff.tabular.cells.boosting import MAX_NEWTON_STEP
from dask_rff.tabular.kernel.hessian import positive_definite_factor
from dask_rff.tabular.regions.compiled import EXPONENTIAL, N_LANDMARKS
from dask_rff.tabular.regions.limits import MAX_TASKS, Limits
from dask_rff.tabular.regions.partitions import random_hyperplanes
from dask_rff.tabular.regions.predictor import (
    KernelLayer,
    LayerInputs,
    find_regions,
    scaled,
)
from dask_rff.tabular.regions.rows import CachedRows
from dask_rff.utils.arrays import Array, row_slices

# The length scale of a region's kernel, over the root mean square distance from its centre.
_RELATIVE_BANDWIDTH = 2.0
# A landmark is a mean of neighbours among this many rows, which are drawn for their gradients.
_N_CANDIDATES = GROUP_SIZE * N_LANDMARKS
# Cuts at medians are even, so a task may aim at this share of its limit. Fewer tasks make a cheaper
# shuffle. There are still 2³ of them, or one for each region, so that several workers have work.
_TASK_FILL = 0.75
_MIN_DRIVER_DEPTH = 3
# A region with fewer rows gets no kernel. Others have at most one landmark for `GROUP_SIZE` rows.
_MIN_REGION_ROWS = 64
# The kernel values of this many rows, 2 MB, are held at once.
_ROWS_PER_BATCH = 2048
# Added to the diagonal of K, since two landmarks may coincide.
_NUGGET = 1e-3
# A generous bound on the relative error of the products, which are summed in float32.
_ROUNDING_ERROR = 1e-5
_TINY = 1e-30


class KernelSettings(NamedTuple):
    """What the search decides for one layer."""

    rows_per_region: int
    # In units of a row's mean Hessian.
    penalty: float
    # The factor of each leading coordinate, from `metrics.py`.
    scaling: Array


class _Kernels(NamedTuple):
    """The kernels of several regions, as the fields of `KernelLayer`."""

    landmarks: Array
    gammas: Array
    coef: Array
    intercepts: Array
    bounds: Array

    @classmethod
    def zeros(cls, n_regions: int, n_coordinates: int, n_outputs: int) -> Self:
        return cls(
            landmarks=np.zeros((n_regions, n_coordinates, N_LANDMARKS), np.float32),
            gammas=np.zeros(n_regions, np.float32),
            coef=np.zeros((n_regions, n_outputs, N_LANDMARKS), np.float32),
            intercepts=np.zeros((n_regions, n_outputs), np.float32),
            bounds=np.zeros((n_regions, 2, n_outputs), np.float32),
        )


@dataclass(frozen=True, eq=False)
class KernelLayerFitter:
    """The steps of one layer's shuffle. Tasks run `assign`, `columns` and `process`."""

    loss: Loss
    penalty: float
    seed: int
    scaling: Array
    # The tree that cuts the rows into tasks, and the further levels that each task adds.
    hyperplanes: Array
    task_depth: int

    layer_type = KernelLayer

    @classmethod
    def plan(
        cls, settings: KernelSettings, sample: LayerInputs, loss: Loss, limits: Limits, seed: int
    ) -> Self | None:
        """Cut the rows into tasks by a sample. Return None if there is no room for a layer."""
        scaling = settings.scaling
        one_region = _Kernels.zeros(1, len(scaling), limits.n_outputs)
        region_bytes = sum(array.nbytes for array in one_region) + 4 * (len(scaling) + 1)
        max_regions = limits.layer_bytes // region_bytes
        if max_regions == 0:
            return None
        depth = max(round(math.log2(limits.n_rows / settings.rows_per_region)), 0)
        depth = min(depth, max_regions.bit_length() - 1)
        n_tasks = min(limits.n_rows / (_TASK_FILL * limits.max_task_rows), MAX_TASKS)
        driver_depth = min(max(math.ceil(math.log2(n_tasks)), _MIN_DRIVER_DEPTH), depth)
        points = scaled(sample.coordinates, scaling)
        hyperplanes = random_hyperplanes(points, driver_depth, np.random.RandomState(seed))
        return cls(loss, settings.penalty, seed, scaling, hyperplanes, depth - driver_depth)

    @property
    def n_tasks(self) -> int:
        return len(self.hyperplanes)

    def assign(self, rows: CachedRows) -> Array:
        return find_regions(scaled(rows.coordinates, self.scaling), self.hyperplanes)

    def columns(self, rows: CachedRows) -> Columns:
        """Return the points, with their weighted gradients (n×P) and shared Hessians (n)."""
        gradients, hessians = self.loss.newton_derivatives(rows.Y, rows.scores)
        if not self.loss.is_quadratic:
            # This keeps the Newton step that any one row asks for within its bound.
            hessians = np.maximum(hessians, np.abs(gradients) / MAX_NEWTON_STEP)
        points = scaled(rows.coordinates, self.scaling)
        return points, rows.weights[:, None] * gradients, rows.weights * hessians.max(axis=1)

    def process(self, task: int, rows: Columns) -> tuple[Array, _Kernels]:
        """Cut one task's rows into regions and fit each. Return the cuts and the kernels."""
        points, gradients, hessians = rows
        rng = np.random.RandomState([self.seed, task])
        shuffled = rng.permutation(len(points))
        hyperplanes = random_hyperplanes(points.take(shuffled, axis=0), self.task_depth, rng)
        kernels = _Kernels.zeros(len(hyperplanes), points.shape[1], gradients.shape[1])
        if not hessians.any():
            return hyperplanes, kernels

        # In units of the mean Hessian, nothing is too large or too small for float32.
        mean_hessian = hessians.mean()
        gradients = (gradients / mean_hessian).astype(np.float32)
        hessians = (hessians / mean_hessian).astype(np.float32)
        regions = find_regions(points, hyperplanes)[shuffled]
        counts = np.bincount(regions, minlength=len(hyperplanes))
        by_region = np.split(shuffled[np.argsort(regions, kind="stable")], counts.cumsum()[:-1])
        for region, members in enumerate(by_region):
            if len(members) >= _MIN_REGION_ROWS and hessians[members].any():
                region_rows = points.take(members, axis=0), gradients[members], hessians[members]
                self._fit_region(*region_rows, rng, kernels, region)
        return hyperplanes, kernels

    def assemble(self, results: list[tuple[Array, _Kernels]]) -> KernelLayer:
        """Hang each task's tree below its leaf of the driver's, and join their kernels."""
        trees = np.array([hyperplanes for hyperplanes, _ in results])
        width = trees.shape[2]
        levels = [trees[:, 2**i : 2 ** (i + 1)].reshape(-1, width) for i in range(self.task_depth)]
        kernels = map(np.concatenate, zip(*(kernels for _, kernels in results), strict=True))
        return KernelLayer(self.scaling, np.vstack([self.hyperplanes, *levels]), *kernels)

    def _fit_region(
        self,
        points: Array,
        gradients: Array,
        hessians: Array,
        rng: np.random.RandomState,
        kernels: _Kernels,
        region: int,
    ) -> None:
        """Write the kernel of these rows, which are in random order, to its place in `kernels`."""
        centre = points[:_N_CANDIDATES].mean(axis=0)
        centred = points - centre
        variance = float(np.vdot(centred, centred)) / len(points)
        gamma = 1 / (_RELATIVE_BANDWIDTH**2 * max(variance, _TINY))
        # The landmarks are rounded as they will be stored before anything is fitted to them.
        landmarks = _place_landmarks(centred, gradients, rng) + centre
        factor = np.float32(math.sqrt(gamma))
        coef, intercepts, at_landmarks = _newton_step(
            factor * centred, factor * (landmarks - centre), gradients, hessians, self.penalty
        )
        # Away from its rows a kernel may go anywhere, so it keeps to its range at the landmarks.
        bounds = np.array([at_landmarks.min(axis=0), at_landmarks.max(axis=0)])
        if not self.loss.is_quadratic:
            bounds = bounds.clip(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)
        kernels.landmarks[region, :, : len(landmarks)] = landmarks.T
        kernels.gammas[region] = gamma
        kernels.coef[region, :, : len(landmarks)] = coef
        kernels.intercepts[region] = intercepts
        kernels.bounds[region] = bounds


def _place_landmarks(points: Array, gradients: Array, rng: np.random.RandomState) -> Array:
    """Return landmarks where the gradients are large, each the mean of a few distinct points.

    Rows are drawn without replacement in proportion to their squared gradients, by exponential
    keys (Efraimidis and Spirakis 2006). The first of them are averaged with their nearest others.
    """
    sizes = np.einsum("ij,ij->i", gradients, gradients, dtype=float) + _TINY
    keys = rng.standard_exponential(len(points)) / sizes
    n_candidates = min(_N_CANDIDATES, len(points))
    drawn = np.argpartition(keys, n_candidates - 1)[:n_candidates]
    candidates = points[drawn[np.argsort(keys[drawn])]]
    # The mean of a row's duplicates would be that row.
    as_bytes = candidates.view(np.dtype((np.void, candidates.strides[0])))
    _, first_occurrences = np.unique(as_bytes, return_index=True)
    distinct = candidates[np.sort(first_occurrences)]

    n_landmarks = min(n_candidates // GROUP_SIZE, max(len(distinct) // 2, 1))
    # Squared distances, less a term that is the same along each row.
    distances = (-2 * distinct[:n_landmarks]) @ distinct.T
    distances += np.vecdot(distinct, distinct)
    totals = np.zeros((n_landmarks, points.shape[1]), np.float32)
    n_neighbours = min(GROUP_SIZE, len(distinct))
    for _ in range(n_neighbours):
        nearest = distances.argmin(axis=1)
        totals += distinct[nearest]
        distances[np.arange(n_landmarks), nearest] = np.inf
    return totals / np.float32(n_neighbours)


def _newton_step(
    points: Array, landmarks: Array, gradients: Array, hessians: Array, penalty: float
) -> tuple[Array, Array, Array]:
    """Return this module's coefficients (P×m), the intercepts, and the scores at the landmarks.

    The points and the landmarks are scaled so that gamma is 1.
    """
    n_landmarks = len(landmarks)
    panels = Panels.of(landmarks.T, np.float32)
    no_offset = np.zeros(n_landmarks, np.float32)
    K = np.empty((n_landmarks, n_landmarks), np.float32)
    fill_features(EXPONENTIAL, "square", landmarks, panels, no_offset, None, K)
    # Kernel values share a large common part, which would use up the digits of float32.
    shift = K.mean(axis=0)

    # The last column of the responses gives Z'h, from which the intercept is eliminated.
    root_hessians = np.sqrt(np.maximum(hessians, np.float32(_TINY)))[:, None]
    responses = np.hstack([-gradients / root_hessians, root_hessians])
    is_weighted = hessians.min() < hessians.max()
    S = np.zeros((n_landmarks, n_landmarks))
    products = np.zeros((responses.shape[1], n_landmarks))
    buffer = np.empty((min(len(points), _ROWS_PER_BATCH), n_landmarks), np.float32)
    for rows in row_slices(len(points), _ROWS_PER_BATCH):
        Z = buffer[: rows.stop - rows.start]
        fill_features(EXPONENTIAL, "square", points[rows], panels, no_offset, shift, Z)
        if is_weighted:
            Z *= root_hessians[rows]
        S += Z.T @ Z
        products += responses[rows].T @ Z

    total_hessian = hessians.sum(dtype=float)
    mean_features = products[-1] / total_hessian
    mean_steps = -gradients.sum(axis=0, dtype=float) / total_hessian
    # Centring cancels digits, so the rounding error is that of the sums before it.
    ridge = penalty * _NUGGET + _ROUNDING_ERROR * S.diagonal()
    S -= np.outer(products[-1], mean_features)
    S += np.float32(penalty) * K
    factor = positive_definite_factor(S, ridge)
    right_sides = products[:-1] - np.outer(mean_steps, products[-1])
    coef = lapack.solve_lower(factor, lapack.solve_lower(factor, right_sides, b"N"), b"T")
    intercepts = mean_steps - coef @ (mean_features + shift)
    return coef, intercepts, K @ coef.T + intercepts
