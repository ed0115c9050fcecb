"""Rows spread on a lattice, which keeps their sums φ(ω) = Σ c exp(i ω·x) within a band of ω.

These are the two halves of a type-3 non-uniform FFT (Barnett, Magland and af Klinteberg 2019).
The spacing follows from the band alone, so lattices of different rows add up, and the second half,
which costs O(D²), is paid once for all of them.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from dask_rff.utils.arrays import Array
from dask_rff.utils.extras import import_extra

TOLERANCE = 1e-14
# The kernel reaches 8 points to each side, and finufft wants room for two kernels.
_MARGIN, _NARROWEST = 9, 32
# Beyond this, the position of a lattice point is no longer exact in float64.
_LARGEST_INDEX = 2.0**48


def _plan(kind: int, shape: Any, **options: Any) -> Any:
    finufft = import_extra("finufft", "nufft", "method='nufft'")
    # The last option admits large grids, whose rounding error is above the tolerance.
    fixed = {"upsampfac": 2.0, "nthreads": 1, "showwarn": 0, "allow_tol_too_small": 1}
    return finufft.Plan(kind, shape, eps=TOLERANCE, isign=1, **fixed, **options)


def box_for(X: Array, W: Array) -> "Box":
    """The box around these rows, for frequencies up to the largest in each row of W."""
    # Four points to the shortest wave, rounded down to four bits so that multiples are exact.
    mantissa, exponent = np.frexp(np.pi / 2 / np.maximum(np.abs(W).max(axis=1), 1e-200))
    step = np.ldexp(np.floor(16 * mantissa) / 16, exponent)
    return Box.around(step, *np.array([(x.min(), x.max()) for x in X.T], dtype=float).T)


def too_large(box: "Box", most: int) -> ValueError:
    return ValueError(
        f"method='nufft' needs a grid of {box.cells:.3g} points for these rows, and the limit is "
        f"{most:,}. The grid grows with the range of X times the largest frequency, so with "
        "outliers, a large gamma and heavy-tailed kernels. Use method='auto'."
    )


@dataclass(frozen=True, eq=False)
class Box:
    """The points (first + k)·step for k below `shape`, along each input. The shape is even."""

    step: Array
    first: Array
    shape: Array

    @classmethod
    def around(cls, step: Array, low: Array, high: Array) -> "Box":
        with np.errstate(over="ignore", invalid="ignore"):
            first, last = np.floor(low / step) - _MARGIN, np.ceil(high / step) + _MARGIN
            shape = np.maximum(2 * np.ceil((last - first) / 2), _NARROWEST)
        return cls(step, first, np.where(np.maximum(-first, last) < _LARGEST_INDEX, shape, np.inf))

    def __or__(self, other: "Box") -> "Box":
        first = np.minimum(self.first, other.first)
        stop = np.maximum(self.first + self.shape, other.first + other.shape)
        return Box(self.step, first, 2 * np.ceil((stop - first) / 2))

    @property
    def cells(self) -> float:
        return math.prod(self.shape.tolist())

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(int, self.shape))

    @property
    def centre(self) -> Array:
        return (self.first + self.shape // 2) * self.step

    def spreader(self, X: Array) -> Any:
        """A plan whose `execute` takes a complex number for each row to a grid of this box."""
        plan = _plan(1, self.sizes, spreadinterponly=1)
        units = 2 * np.pi / (self.shape * self.step)
        columns = [np.subtract(x, c, dtype=float) for x, c in zip(X.T, self.centre, strict=True)]
        plan.setpts(*(np.multiply(x, u, out=x) for x, u in zip(columns, units, strict=True)))
        return plan

    def waves(self, W: Array) -> tuple[Any, Array]:
        """A plan from a grid to its sums at the columns of W, and how spreading damps each."""
        plan, angles = _plan(2, self.sizes), np.multiply(W, self.step[:, None], order="C")
        plan.setpts(*angles)
        distances, heights = _kernel(len(W))
        return plan, (np.cos(angles[..., None] * distances) @ heights).prod(axis=0)


@dataclass(frozen=True, eq=False)
class Lattice:
    """One real grid for each channel c."""

    box: Box
    grids: Array

    def over(self, box: Box) -> "Lattice":
        """The same in a box that includes its own, newly allocated."""
        before = (self.box.first - box.first).astype(int)
        after = (box.shape - self.box.shape).astype(int) - before
        padding = [(0, 0), *zip(before, after, strict=True)]
        return replace(self, box=box, grids=np.pad(self.grids, padding))

    def sums(self, W: Array) -> Array:
        """Each channel's φ at the columns of W (p×M), for rows measured from the box's centre."""
        plan, damping = self.box.waves(W)
        return np.array([plan.execute(grid.astype(complex)) for grid in self.grids]) / damping

    def pair_sums(self, U: Array, V: Array) -> tuple[Array, Array]:
        """The first channel's φ at all differences u - v and all sums u + v of columns."""
        (distances, heights), step = _kernel(len(U)), self.box.step[:, None]
        damping, targets = np.ones((2, U.shape[1], V.shape[1])), []
        for u, v in zip(U * step, V * step, strict=True):
            # By the angle-sum formulas, the kernel's transform at all pairs is two products.
            a, b = np.outer(u, distances), np.outer(distances, v)
            even, odd = heights * np.cos(a) @ np.cos(b), heights * np.sin(a) @ np.sin(b)
            damping[0] *= even + odd
            damping[1] *= even - odd
            targets.append((u[:, None] + np.array([-v, v])[:, None]).ravel())
        plan = _plan(2, self.box.sizes)
        plan.setpts(*targets)
        values = plan.execute(self.grids[0].astype(complex)).reshape(damping.shape)
        values /= damping
        return values[0], values[1]


@cache
def _kernel(n_inputs: int) -> tuple[Array, Array]:
    """finufft's kernel along one input, as distances in steps and heights, by spreading a row.

    Halfway between two points and on one, the leading aliases of the transform cancel.
    """
    box, others = Box.around(np.ones(n_inputs), *np.zeros((2, n_inputs))), range(1, n_inputs)
    distances, heights = [], []
    for offset in (0.0, 0.5):
        grid = box.spreader(np.full((1, n_inputs), offset)).execute(np.ones(1, complex)).real
        line = grid.sum(axis=tuple(others)) / grid.sum() ** (1 - 1 / n_inputs)
        distances.append((box.first[0] + np.arange(len(line)) - offset)[line != 0])
        heights.append(line[line != 0] / 2)
    return np.concatenate(distances), np.concatenate(heights)
