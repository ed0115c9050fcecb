"""A trial on a few rows, which predicts whether a precision will pass the check of all rows."""

from dataclasses import dataclass

import numpy as np

from dask_rff.engine.rows import Rows
from dask_rff.features.base import FeatureMap
from dask_rff.numerics import lapack
from dask_rff.numerics.equations import Equations, exceeds
from dask_rff.numerics.precision import (
    INTEGER_MARGIN,
    TOLERATED_NOISE,
    chance_pushes,
    moves_little,
    rounding_noise,
)
from dask_rff.numerics.products import COMMON_ROWS, common_directions
from dask_rff.numerics.simd import integers
from dask_rff.utils.arrays import Array, Precision
from dask_rff.utils.caching import cached_property

# The pilot is a little stricter than the final check, so that a pass is rarely repeated.
_MARGIN = 1.1
# A sum of squared errors is a difference of sums. Below this share of y's, rounding may lose it.
_SMALLEST_ERROR = 1e-4
_FEW_ROWS = 1024
# Rows enough to see that a mixed map is hopeless, before much is spent on it.
_GLANCED_ROWS = 256


@dataclass(frozen=True, eq=False)
class Pilot:
    """Rows with a `start` are consecutive ones, whose spread may be far below that of all."""

    feature_map: FeatureMap
    rows: Rows
    # The total weight of all rows, and the least penalty that will be solved for.
    weight: float
    penalty: float

    def may_round(self, *, watches_residuals: bool) -> bool:
        """Whether the features can be computed in float32, and any residuals would survive that."""
        if not self.feature_map.raw.suits_float32(self.rows.X):
            return False
        return not (watches_residuals and self._fits_closely())

    def suits_float32(self) -> bool:
        return self._is_above(self._noise("float32"))

    def suits_int16(self, n_rows: int, chooses_penalty: bool) -> bool:
        """Rounded features also correlate with the residuals, which matters for a noisy y."""
        if not self._is_above(noise := self._noise("int16")):
            return False
        # A penalty that is chosen grows with the noise of y, and so makes up for it.
        ratio = 1.0 if chooses_penalty else self._noise_over_signal(n_rows)
        pushes, room = chance_pushes(noise, ratio / n_rows), (1e-3 / INTEGER_MARGIN) ** 2 / 2
        if np.square(pushes).sum() <= 4 * self.penalty * room:
            return True
        equations = Equations(self._S, pushes, pushes, noise)
        if self.rows.start is None:
            return moves_little(equations, self.penalty, pushes, room)
        # A direction passes on s / (s + penalty)², which may rise with the spread s of all rows.
        # Its bound 1 / (s + penalty) only falls.
        return bool(np.square(equations.whiten(self.penalty).target).sum() <= room)

    def _noise(self, precision: Precision) -> Array:
        own, few = self.feature_map, self._few
        raw = self.weight * np.einsum("ij,ij->j", few, few, dtype=float) / len(few)
        is_bounded = self.rows.start is not None and own.is_rounded
        squares = raw if is_bounded else self.weight * few.var(axis=0).astype(float)
        noise = rounding_noise(squares, raw, precision, own.is_rounded)
        if precision == "int16" and (count := own.raw.n_common):
            directions = common_directions(few[:COMMON_ROWS], count)
            squares = self.weight * (few - few @ directions.T @ directions).var(axis=0).astype(
                float
            )
        noise = _MARGIN * (noise + integers.expected_noise(squares) * (precision == "int16"))
        return noise if own.mixing is None else 2 * noise @ np.square(own.mixing)

    def _is_above(self, noise: Array) -> bool:
        """Whether S plus the penalty outweighs this noise in every direction."""
        if self.penalty > (floor := noise / TOLERATED_NOISE).max():
            return True
        if (mixing := self.feature_map.mixing) is not None:
            diagonal = self.weight * (self._few[:_GLANCED_ROWS] @ mixing).var(axis=0)
            if (diagonal + self.penalty <= floor).any():
                return False
        return exceeds(self._S, self.penalty, floor)

    @cached_property
    def _few(self) -> Array:
        return self.feature_map.raw.transform(self.rows.X[:_FEW_ROWS], "float32")

    @cached_property
    def _S(self) -> Array:
        Z = self.feature_map.transform(self.rows.X, "float32")
        Z -= Z.mean(axis=0)
        return np.multiply(lapack.column_products(Z), self.weight / len(Z), dtype=np.float64)

    @cached_property
    def _kernel(self) -> Array:
        """The products of a few rows with the first three quarters of them."""
        Z, mixing = self._few.astype(np.float64), self.feature_map.mixing
        Z, split = Z if mixing is None else Z @ mixing, 3 * len(Z) // 4
        Z -= Z[:split].mean(axis=0)
        return lapack.column_products(Z.T)[:, :split]

    def _held_out(self, penalty: float) -> tuple[Array, Array]:
        """Return the squares of y, and of its errors by a fit with this relative penalty."""
        (n_rows, split), K = self._kernel.shape, self._kernel
        Y = self.rows.y[:n_rows] - self.rows.y[:split].mean(axis=0)
        if not 0 < (size := np.trace(K[:split]) / max(split, 1)) < np.inf:
            return np.square(Y), np.square(Y)
        dual = np.linalg.solve(K[:split] + penalty * size * np.eye(split), Y[:split])
        return np.square(Y[split:]), np.square(Y[split:] - K[split:] @ dual)

    def _fits_closely(self) -> bool:
        # So few rows leave gaps at the edges, which the median overlooks.
        squares, errors = (np.median(own, axis=0) for own in self._held_out(1e-6))
        return bool((errors < _SMALLEST_ERROR * squares).any())

    def _noise_over_signal(self, n_rows: int) -> float:
        """So few rows show less of the signal than all will, so this errs on the high side."""
        squares, errors = (float(own.sum()) for own in self._held_out(0.3))
        # Where they show none, a fit may hold only the noise that a few of its terms take up.
        return errors / (squares - errors) if errors < 0.98 * squares else n_rows / 10
