"""The Fourier-sum route: when it is chosen, what it needs of memory, and its predictions.

A *route* is how a task computes (see `routes/base.py`). This one spreads the rows on a regular
grid, the *lattice*, and gets the sums of their Fourier features from FFTs of it (see `lattice.py`).
`Options.route` calls `choose_fourier_sums` before any row is read.

Under method="auto" that choice is provisional: a task falls back on BLAS if its rows turn out to
need too large a grid. Under method="nufft" the route is *forced*, and such rows are an error.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dask_rff.engine.memory import MemoryNeeds
from dask_rff.engine.spans import TaskSize
from dask_rff.features.base import FeatureMap
from dask_rff.features.fourier import FourierMap, RandomFourierFeatures
from dask_rff.features.routes.base import Projector, Workload
from dask_rff.features.routes.blas import BlasRoute
from dask_rff.features.routes.fourier_sums.accumulator import LatticeAccumulator
from dask_rff.features.routes.fourier_sums.costs import (
    MAX_INPUTS,
    PassCostModel,
    lattice_predicts_faster,
    max_lattice_values,
)
from dask_rff.features.routes.fourier_sums.gridded import fourier_sum_error
from dask_rff.features.routes.fourier_sums.lattice import Box, grid_too_large_error
from dask_rff.features.transformer import Features
from dask_rff.numerics.precision import ROUNDINGS, TOLERATED_NOISE
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Array, Matrix, Precision, dense, row_slices
from dask_rff.utils.imports import import_extra, is_installed

# The bounds on the rows that one task takes. Rows are so cheap here that it takes more of them to
# outweigh a task's fixed costs. Both are heuristics.
_MIN_SPAN_ROWS = 2**15
_MAX_SPAN_ROWS = 2**20
# A task's memory for each row: its position on the grid, and its coefficients. An estimate.
_BYTES_PER_ROW = 64
# The most lattices' worth of memory that is allowed for the last FFTs, on the driver. An estimate.
_MAX_DRIVER_LATTICES = 16
# The number of classes that cost estimates assume until the labels have been read.
_ASSUMED_N_CLASSES = 2


@dataclass(frozen=True)
class FourierSumRoute(BlasRoute):
    """The `Route` of non-uniform FFTs. Gradients, and rows that it cannot take, go through BLAS."""

    forced: bool
    # What is known of the fit, or None if the route is for predictions.
    work: Workload | None = None
    # By which tasks choose between a lattice and BLAS. None for predictions, and if `forced`.
    cost_model: PassCostModel | None = None
    name = "nufft"

    def precision_for(self, features: Features, asked: Precision | None) -> Precision | None:
        return "float64" if self.forced else asked

    def task_size(self, n_components: int, n_folds: int = 1) -> TaskSize:
        blas_size = super().task_size(n_components, n_folds)
        if self.work is None:
            return blas_size
        return replace(
            blas_size,
            min_rows=max(blas_size.min_rows, _MIN_SPAN_ROWS),
            max_rows=_MAX_SPAN_ROWS * n_folds,
        )

    def memory(self, work: Workload, n_outputs: int, precision: Precision) -> MemoryNeeds:
        D = work.n_components
        lattice_bytes = 8 * max_lattice_values(D, forced=self.forced)
        # An FFT's grid is twice as fine along each input.
        oversampling = 2 ** min(work.n_inputs, MAX_INPUTS)
        # A merge holds two lattices. If they are too far apart to be added, it reduces one to
        # moments, which takes an FFT and a square Z'Z.
        merge_bytes = 8 * D**2 + (2 + oversampling) * lattice_bytes
        blas_bytes = super().memory(work, n_outputs, precision).buffers
        return MemoryNeeds(
            partial=lattice_bytes,
            buffers=max(blas_bytes, merge_bytes),
            driver=lattice_bytes * min(2 * oversampling, _MAX_DRIVER_LATTICES),
            per_row=_BYTES_PER_ROW,
        )

    def has_free_float64_accuracy(self, feature_map: FeatureMap, sample: Matrix) -> bool:
        assert self.work is not None
        accumulator = self.accumulator(feature_map, self.work.targets, "float64")
        return accumulator.will_use_lattice(sample, self.work.n_outputs or _ASSUMED_N_CLASSES)

    def accumulator(
        self, feature_map: FeatureMap, targets: Targets, precision: Precision
    ) -> LatticeAccumulator:
        assert isinstance(feature_map, FourierMap)
        blas = self._blas_accumulator(feature_map, targets, precision)
        return LatticeAccumulator(feature_map, blas, self.cost_model)

    def projector(self, feature_map: FeatureMap, precision: Precision) -> Projector:
        assert isinstance(feature_map, FourierMap)
        blas_projector = super().projector(feature_map, precision)
        return partial(_project, feature_map, precision, blas_projector, self.forced)


def choose_fourier_sums(
    features: Features,
    work: Workload | None,
    *,
    block_size: int | None,
    precision: Precision | None,
    on_gpu: bool,
    forced: bool,
) -> FourierSumRoute | None:
    """Return the route if it is possible and is either forced or may be faster, and else None.

    `work` is None for predictions, and `precision` is None for "auto". If the route is forced and
    is not possible, raise ValueError, or ImportError if finufft is missing.
    """
    n_inputs = features._n_inputs
    # A guess at an encoder's width may rule out the route, but is no ground for an error.
    if work is not None and (work.dataset.encoding or not forced):
        n_inputs = work.n_inputs
    obstacle = _find_obstacle(features, n_inputs, precision, on_gpu)
    if obstacle is not None:
        if forced:
            raise ValueError(f"method='nufft' {obstacle}. Use method='auto'.")
        return None

    route = FourierSumRoute(block_size, forced=forced, work=work)
    if forced:
        import_extra("finufft", "nufft", "method='nufft'")
        return route
    if work is None:
        # Each call of the projector decides for its own rows.
        return route

    D = work.n_components
    n_rows = work.dataset.n_rows
    cost_model = PassCostModel(
        n_rows=None if n_rows is None else n_rows / work.n_folds,
        n_spans=len(work.dataset.spans(route.task_size(D, work.n_folds))),
        n_components=D,
        n_frequencies=D // 2 if features.variant == "cos_sin" else D,
        precision=precision or "float32",
    )
    is_accurate_enough = work.penalty > fourier_sum_error(work.total_weight) / TOLERATED_NOISE
    if _may_be_faster(cost_model, work) and is_accurate_enough and is_installed("finufft"):
        return replace(route, cost_model=cost_model)
    return None


def _find_obstacle(
    features: Features, n_inputs: int | None, precision: Precision | None, on_gpu: bool
) -> str | None:
    """Return why the route is not possible, as the predicate of a sentence, or None if it is."""
    if not isinstance(features, RandomFourierFeatures):
        return f"needs RandomFourierFeatures; got {type(features).__name__}"
    if n_inputs is not None and n_inputs > MAX_INPUTS:
        return f"takes 1 to {MAX_INPUTS} input dimensions; X has {n_inputs}"
    if on_gpu or ROUNDINGS[precision or "float64"].bits > 0:
        return "runs on the CPU in float64, so not with device='cuda' or in integers"
    return None


def _may_be_faster(cost_model: PassCostModel, work: Workload) -> bool:
    """Return whether the smallest possible lattice would beat BLAS, or the rows are uncounted."""
    if cost_model.n_rows is None:
        return True
    p = work.n_inputs
    smallest_box = Box.for_rows(np.zeros((1, p)), frequencies=np.ones((p, 1)))
    n_outputs = work.n_outputs or _ASSUMED_N_CLASSES
    return cost_model.lattice_is_faster(smallest_box, n_outputs, has_labels=work.targets.labels)


def _project(
    feature_map: FourierMap,
    precision: Precision,
    blas_projector: Projector,
    forced: bool,
    X: Matrix,
    coef: Array,
) -> Array:
    """Return the scores Z coef' (n×Q): from a lattice if that is forced or faster, else by BLAS."""
    n_outputs, n_components = coef.shape
    if X.shape[0] == 0:
        return np.empty((0, n_outputs))
    X = dense(X)
    box = Box.for_rows(X, feature_map.weights)
    # A complex grid has two values at each point.
    max_points = max_lattice_values(n_components, forced=forced) // 2
    fits_in_memory = box.n_points <= max_points
    if forced:
        if not fits_in_memory:
            raise grid_too_large_error(box, max_points)
        return _project_on_lattice(feature_map, box, X, coef)

    is_faster = fits_in_memory and lattice_predicts_faster(
        box, n_rows=len(X), n_outputs=n_outputs, n_components=n_components, precision=precision
    )
    if is_faster and is_installed("finufft"):
        return _project_on_lattice(feature_map, box, X, coef)
    return blas_projector(X, coef)


def _project_on_lattice(feature_map: FourierMap, box: Box, X: Array, coef: Array) -> Array:
    """Return the scores Z coef' (n×Q) of rows that lie in the box.

    Each output is the real part of a Fourier series Σ c exp(i ω·x) over the map's frequencies. It
    is evaluated by the adjoint of the transform that sums rows: from the frequencies to a grid, and
    from the grid to the rows by interpolation.
    """
    series = coef
    if feature_map.is_paired:
        # a cos θ + b sin θ is the real part of (a - ib) exp(iθ).
        M = feature_map.n_frequencies
        series = coef[:, :M] - 1j * coef[:, M:]
    # The lattice measures rows from its centre, whose angles these factors put back.
    factors = feature_map.amplitude * np.exp(1j * feature_map.exact_angles(box.centre))
    frequency_plan, attenuation = box.frequency_plan(feature_map.weights)
    spreading_plan = box.spreading_plan(X)
    series = series * (factors / attenuation)

    scores = np.empty((len(X), len(coef)))
    # Interpolation is real, so two outputs share it as the two parts of one complex grid.
    for outputs in row_slices(len(coef), 2):
        # The adjoint has exp(-i ω·x). With conjugated coefficients, the real part is the same.
        grids = [frequency_plan.execute_adjoint(terms.conj()).real for terms in series[outputs]]
        values = spreading_plan.execute_adjoint(grids[0] + 1j * grids[-1])
        real_and_imaginary = values.view(float).reshape(-1, 2)
        scores[:, outputs] = real_and_imaginary[:, : len(grids)]
    return scores
