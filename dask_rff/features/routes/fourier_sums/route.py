"""The route itself: rows go on a lattice where that fits and pays, and through BLAS otherwise."""

from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dask_rff.engine.memory import MemoryNeeds
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import FEW_THREADS
from dask_rff.features.fourier import FourierMap, RandomFourierFeatures
from dask_rff.features.routes.base import Projector, Workload
from dask_rff.features.routes.blas import BlasAccumulator, BlasRoute, require_finite, weighted_rows
from dask_rff.features.routes.fourier_sums.costs import (
    MOST_INPUTS,
    Estimate,
    most_numbers,
    projection_wins,
)
from dask_rff.features.routes.fourier_sums.gridded import Gridded, sums_noise
from dask_rff.features.routes.fourier_sums.lattice import Box, Lattice, box_for, too_large
from dask_rff.features.transformer import Features
from dask_rff.numerics.moments import Moments, merge
from dask_rff.numerics.precision import TOLERATED_NOISE
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Array, Matrix, Precision, dense, row_slices
from dask_rff.utils.extras import import_extra, is_installed

# Rows whose quantiles say where the bulk of a span lies.
_PROBED_ROWS = 1000


@dataclass(frozen=True)
class FourierSumRoute(BlasRoute):
    """Only tasks see how far their rows range, so they decide in the end, unless it is `forced`."""

    forced: bool
    # What is known of a pass and of its cost. Predictions have neither.
    work: Workload | None = None
    estimate: Estimate | None = None
    name = "nufft"

    def offer(
        self, features: Features, is_ruled_out: bool, work: Workload | None, asked: Precision | None
    ) -> Self | None:
        """Return this route if it is open and may pay. If it is forced and is not open, raise."""
        obstacle, n_inputs = None, features._n_inputs
        # A guess at an encoder's width may rule out the route, but is no ground for an error.
        if work is not None and (work.dataset.encoding or not self.forced):
            n_inputs = work.n_inputs
        if not isinstance(features, RandomFourierFeatures):
            obstacle = f"needs RandomFourierFeatures; got {type(features).__name__}"
        elif n_inputs is not None and n_inputs > MOST_INPUTS:
            obstacle = f"takes 1 to {MOST_INPUTS} input dimensions; X has {n_inputs}"
        elif is_ruled_out:
            obstacle = "runs on the CPU in float64, so not with device='cuda' or in integers"
        if self.forced:
            if obstacle:
                raise ValueError(f"method='nufft' {obstacle}. Use method='auto'.")
            import_extra("finufft", "nufft", "method='nufft'")
        if obstacle or self.forced or work is None:
            return None if obstacle else replace(self, work=work)
        N, D, p = work.dataset.n_rows, work.n_components, work.n_inputs
        spans = work.dataset.spans(replace(self, work=work).task_size(D, work.n_folds))
        M = D // 2 if features.variant == "cos_sin" else D
        estimate = Estimate(N and N / work.n_folds, len(spans), D, M, asked or "float32")
        smallest = box_for(np.zeros((1, p)), np.ones((p, 1)))
        pays = N is None or estimate.wins(smallest, work.n_outputs or 2, work.targets.labels)
        fine = work.penalty > sums_noise(work.total_weight) / TOLERATED_NOISE
        usable = pays and fine and is_installed("finufft")
        return replace(self, work=work, estimate=estimate) if usable else None

    def precision_for(self, features: Features, asked: Precision | None) -> Precision | None:
        return "float64" if self.forced else asked

    def task_size(self, n_components: int, n_folds: int = 1) -> TaskSize:
        """A pass takes longer spans on this route, as a task's fixed costs stay the same."""
        usual = super().task_size(n_components, n_folds)
        longer = replace(usual, shortest=max(usual.shortest, 2**15), longest=2**20 * n_folds)
        return longer if self.work else usual

    def memory(self, work: Workload, n_outputs: int, precision: Precision) -> MemoryNeeds:
        D, p = work.n_components, min(work.n_inputs, MOST_INPUTS)
        direct = super().memory(work, n_outputs, precision)
        lattice = 8 * most_numbers(D, forced=self.forced)
        # The last term is an FFT, for lattices too far apart to be added.
        buffers = max(direct.buffers, 8 * D**2 + (2 + 2**p) * lattice)
        return MemoryNeeds(lattice, buffers, driver=lattice * 2 ** min(p + 1, 4), per_row=64)

    def is_exact(self, feature_map: Any, sample: Matrix) -> bool:
        assert self.work is not None
        accumulator = self.accumulator(feature_map, self.work.targets, "float64")
        return accumulator.takes(sample, self.work.n_outputs or 2)

    def accumulator(self, feature_map: Any, targets: Targets, precision: Precision) -> Any:
        direct = super().accumulator(feature_map, targets, precision)
        return LatticeAccumulator(feature_map, direct, self.estimate)

    def projector(self, feature_map: Any, precision: Precision) -> Projector:
        direct = super().projector(feature_map, precision)
        return partial(_project, feature_map, precision, direct, self.forced)


@dataclass(frozen=True, eq=False)
class Partial:
    """Some rows: those that are on a lattice, and those that are already summed."""

    gridded: Gridded | None
    summed: Moments | None

    def to_arrays(self) -> dict[str, Array]:
        arrays = self.summed.to_arrays("summed_") if self.summed else {}
        if self.gridded:
            lattice, totals = self.gridded.lattice, self.gridded.totals.to_arrays("totals_")
            arrays |= totals | {"box": np.array(astuple(lattice.box)), "grids": lattice.grids}
        return arrays

    def __sizeof__(self) -> int:
        grids = self.gridded.lattice.grids.nbytes if self.gridded else 0
        return grids + (self.summed.__sizeof__() if self.summed else 0)


@dataclass(frozen=True)
class LatticeAccumulator:
    """Without an `estimate` the lattice is forced, and rows that it cannot take are an error."""

    feature_map: FourierMap
    direct: BlasAccumulator
    estimate: Estimate | None

    def __call__(self, X: Matrix, y: Matrix, weights: Array | None) -> Partial:
        (Y, classes), n_rows = self.direct.targets.responses(y), X.shape[0]
        rows, Y, weights = weighted_rows(dense(X), Y if classes else dense(Y), weights)
        box, inside = self._place(rows, Y.shape[1])
        if box is None:
            return Partial(None, self.direct.summed(rows, Y, weights, classes, n_rows))
        summed, weights = None, np.ones(len(rows)) if weights is None else weights
        if inside is not None:
            out = np.flatnonzero(~inside)
            summed = self.direct.summed(rows[out], Y[out], weights[out], classes, len(out))
            rows, Y, weights, n_rows = rows[inside], Y[inside], weights[inside], n_rows - len(out)
        with np.errstate(over="ignore", invalid="ignore"):
            gridded = Gridded.of(box, rows, Y, weights, classes)
        require_finite(gridded.totals, "float64")
        return Partial(replace(gridded, totals=replace(gridded.totals, n_rows=n_rows)), summed)

    def merge(self, first: Partial, second: Partial) -> Partial:
        a, b, summed = first.gridded, second.gridded, _merged(first.summed, second.summed)
        if a is None or b is None:
            return Partial(a or b, summed)
        n_outputs = len({*(a.totals.classes or ()), *(b.totals.classes or ())}) or len(a.totals.yy)
        if self._fits(a.lattice.box | b.lattice.box, n_outputs):
            return Partial(a + b, summed)
        return Partial(b, _merged(summed, a.moments(self.feature_map, threads=1)))

    def restore(self, arrays: dict[str, Array]) -> Partial:
        if "grids" not in arrays:
            return Partial(None, Moments.from_arrays(arrays, "summed_"))
        lattice = Lattice(Box(*arrays["box"]), arrays["grids"])
        summed = Moments.from_arrays(arrays, "summed_") if "summed_rest" in arrays else None
        return Partial(Gridded(lattice, Moments.from_arrays(arrays, "totals_")), summed)

    def finish(self, partial: Partial) -> Moments:
        gridded = (
            partial.gridded.moments(self.feature_map, FEW_THREADS) if partial.gridded else None
        )
        moments = _merged(partial.summed, gridded)
        assert moments is not None
        return moments

    def takes(self, sample: Matrix, n_outputs: int) -> bool:
        """Whether the bulk of the rows from which these were drawn will go on a lattice."""
        low, high = _bulk(dense(sample))
        return self._pays(self._box(np.array([low, high])), n_outputs, sample.shape[0])

    def _place(self, X: Array, n_outputs: int) -> tuple[Box | None, Array | None]:
        """The box for these rows, if any, and which of them are inside unless all are."""
        if len(X) == 0:
            return None, None
        if self._pays(box := self._box(X), n_outputs, len(X)):
            return box, None
        if self.estimate is None:
            raise too_large(box, self._most_numbers // (1 + n_outputs))
        low, high = _bulk(X)
        inside = np.asarray(((low <= X) & (high >= X)).all(axis=1))
        box = self._box(X[inside])
        return (box, inside) if self._pays(box, n_outputs, len(X)) else (None, None)

    def _box(self, X: Array) -> Box:
        return box_for(X, 2 * self.feature_map.weights)

    def _pays(self, box: Box, n_outputs: int, n_rows: int) -> bool:
        labels, estimate = self.direct.targets.labels, self.estimate
        fits = self._fits(box, n_outputs)
        return fits and (estimate is None or estimate.wins(box, n_outputs, labels, n_rows))

    def _fits(self, box: Box, n_outputs: int) -> bool:
        return box.cells * (1 + n_outputs) <= self._most_numbers

    @property
    def _most_numbers(self) -> int:
        return most_numbers(self.feature_map.n_components, forced=self.estimate is None)


def _bulk(X: Array) -> tuple[Array, Array]:
    """Twice the range that holds 98% of each column."""
    probed = X[:: 1 + len(X) // _PROBED_ROWS].astype(np.float64)
    low, high = np.quantile(probed, [0.01, 0.99], axis=0, method="nearest")
    return low - (high - low) / 2, high + (high - low) / 2


def _merged(first: Moments | None, second: Moments | None) -> Moments | None:
    return merge(first, second) if first and second else first or second


def _project(
    feature_map: FourierMap,
    precision: Precision,
    direct: Projector,
    forced: bool,
    X: Matrix,
    coef: Array,
) -> Array:
    """As `FeatureMap.project`, which serves unless the lattice is `forced` or faster."""
    if X.shape[0] == 0:
        return np.empty((0, len(coef)))
    X, W = dense(X), feature_map.weights
    # A complex grid is two numbers a cell.
    box, most = box_for(X, W), most_numbers(coef.shape[1], forced=forced) // 2
    if forced and box.cells > most:
        raise too_large(box, most)
    pays = box.cells <= most and projection_wins(box, len(X), coef.shape, precision)
    if not (forced or (pays and is_installed("finufft"))):
        return direct(X, coef)
    # a cos θ + b sin θ is the real part of (a - ib) exp(iθ).
    M = W.shape[1]
    strengths = coef[:, :M] - 1j * coef[:, M:] if feature_map.is_paired else coef
    turns = feature_map.amplitude * np.exp(1j * feature_map.exact_angles(box.centre))
    (waves, damping), rows = box.waves(W), box.spreader(X)
    strengths, result = strengths * (turns / damping), np.empty((len(X), len(coef)))
    for pair in row_slices(len(coef), 2):
        grids = [waves.execute_adjoint(one.conj()).real for one in strengths[pair]]
        values = rows.execute_adjoint(grids[0] + 1j * grids[-1])
        result[:, pair] = values.view(float).reshape(-1, 2)[:, : len(grids)]
    return result
