"""What the engine needs of a feature map."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from dask_rff.utils.arrays import Array, Matrix, Precision, dense, row_slices
from dask_rff.utils.pickling import fields_alone
from dask_rff.utils.saved import saved_as

# Writes the features of a slice of its rows, less a shift or None, as `FeatureMap.fill` does.
Writer: TypeAlias = Callable[[slice, Array, Array | None], None]
# Takes a slice of the rows and their Z coef' to the slope of the loss at each of those scores.
Slope: TypeAlias = Callable[[slice, Array], Array]

# A strip of features of this size stays in a core's own cache while it is used.
_STRIP_BYTES = 2**19
# The inputs of about this many numbers are prepared at once, for many strips.
_PREPARED_INPUTS = 2**16


class FeatureMap(ABC):
    """An immutable function from rows (n×p) to features (n×D). Subclasses are dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    # Whether `fill` rounds the features before it subtracts the shift.
    is_rounded: ClassVar[bool] = True

    __getstate__ = fields_alone

    @property
    @abstractmethod
    def n_components(self) -> int:
        """D."""

    @property
    def amplitude(self) -> float:
        """The factor that `fill` leaves out, to be applied once to whatever is summed."""
        return 1.0

    @property
    def signed(self) -> bool:
        """Whether a feature can be negative."""
        return True

    @property
    def n_weights(self) -> int:
        """The entries of the matrix that every row meets, if there is one."""
        return 0

    @property
    def tries_float32(self) -> bool:
        """Whether "auto" may take float32 for passes over these features."""
        return False

    @property
    def n_common(self) -> int:
        """How many directions may hold nearly all the variance of the features."""
        return 0

    @property
    def raw(self) -> "FeatureMap":
        """The map that tasks evaluate. This one is that times `mixing`, applied on the driver."""
        return self

    @property
    def mixing(self) -> Array | None:
        return None

    def raw_coefficients(self, coef: Array) -> Array:
        """The coefficients of `raw` that give the same outputs as `coef` (Q×D)."""
        return coef if self.mixing is None else coef @ self.mixing.T

    @abstractmethod
    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        """Write z(X) / amplitude - shift to `out`, a C-ordered float32 or float64 array."""

    def writer(self, X: Matrix, dtype: Any) -> Writer:
        """Return what fills strips of these rows. A map overrides it to share work among them."""
        return lambda rows, out, shift: self.fill(X[rows], out, shift)

    @abstractmethod
    def definition(self) -> tuple[Any, ...]:
        """The numbers and arrays that fix the function."""

    def same_as(self, other: "FeatureMap") -> bool:
        own, theirs = self.definition(), other.definition()
        alike = type(other) is type(self) and len(own) == len(theirs)
        return alike and all(map(np.array_equal, own, theirs))

    def leading(self, n_components: int) -> tuple[Array, float]:
        """Return the columns, and their factor, that are the same map with fewer components."""
        raise NotImplementedError

    def narrowed(self, n_components: int) -> "FeatureMap":
        """Return the map whose features are `leading` in this one."""
        raise NotImplementedError

    def ranked(self, ranks: tuple[int, ...] | None) -> "FeatureMap":
        """Return the map in which what was drawn at random for the inputs goes by these ranks."""
        return self

    def suits_float32(self, X: Matrix) -> bool:
        """Whether the features of these rows can be computed in float32 throughout."""
        return True

    def strips(
        self, X: Matrix, precision: Precision, block_size: int | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """Yield a few rows at a time with their z(X) / amplitude, which the next overwrites."""
        (n_rows, p), D = X.shape, self.n_components
        # A wide map is read from memory once for each strip, which more rows must make up for.
        step = 6 * max(_STRIP_BYTES // (6 * D * np.dtype(precision).itemsize), 4, min(p // 6, 32))
        step = min(step, block_size or step)
        buffer = np.empty((min(step, n_rows), D), dtype=precision)
        for batch in row_slices(n_rows, step * max(1, _PREPARED_INPUTS // (step * max(p, 1)))):
            write = self.writer(X[batch], buffer.dtype)
            for rows in row_slices(batch.stop - batch.start, step):
                Z = buffer[: rows.stop - rows.start]
                write(rows, Z, None)
                yield slice(batch.start + rows.start, batch.start + rows.stop), Z

    def transform(self, X: Matrix, precision: Precision = "float64") -> Array:
        """Return Z, n×D."""
        Z = np.empty((X.shape[0], self.n_components), dtype=precision)
        for rows, strip in self.strips(X, precision):
            np.multiply(strip, self.amplitude, out=Z[rows])
        return Z

    def project(self, X: Matrix, coef: Array, precision: Precision, block_size: int) -> Array:
        """Return Z coef' (n×Q, float64) for `coef` of Q×D, holding one strip of Z at a time."""
        size, unit = 1.0, coef.T
        if precision != "float64":
            # Rows of unit size keep any scale of y inside float32's range.
            size = np.abs(coef).max(axis=1, initial=1e-300)
            unit = (unit / size).astype(precision)
        result = np.empty((X.shape[0], len(coef)))
        for rows, Z in self.strips(X, precision, block_size):
            result[rows] = Z @ unit
        result *= size * self.amplitude
        return result

    def back_project(self, X: Matrix, coef: Array, slope: Slope, precision: Precision) -> Array:
        """Return R'Z (Q×D) for R = slope(Z coef'), computing each feature once."""
        return back_project(self.strips(X, precision), self.amplitude, coef, slope)


def back_project(
    strips: Iterable[tuple[slice, Array]], amplitude: float, coef: Array, slope: Slope
) -> Array:
    """As `FeatureMap.back_project`, for the strips of a few thousand rows."""
    total, scaled = None, coef
    for rows, Z in strips:
        if total is None:
            total, scaled = np.zeros(coef.shape, Z.dtype), (amplitude * coef).astype(Z.dtype).T
        total += slope(rows, Z @ scaled).astype(Z.dtype).T @ Z
    return np.zeros(coef.shape) if total is None else np.multiply(total, amplitude, dtype=float)


class CompiledMap(FeatureMap):
    """A map whose `writer` does the work, with the kernels of `maths.simd`."""

    @property
    def tries_float32(self) -> bool:
        return True

    @abstractmethod
    def writer(self, X: Matrix, dtype: Any) -> Writer: ...

    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        self.writer(X, out.dtype)(slice(None), out, shift)


@saved_as("identity_map", "n_inputs")
@dataclass(frozen=True)
class IdentityMap(FeatureMap):
    """z(x) = x, which also serves solvers for features that have been computed."""

    n_inputs: int
    is_rounded = False

    @property
    def n_components(self) -> int:
        return self.n_inputs

    @property
    def signed(self) -> bool:
        # Only the rows can tell, so a pass watches them.
        return False

    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        if shift is None:
            out[...] = dense(X)
        else:
            # The shift is float64, so a large offset is gone before any rounding to float32.
            np.subtract(dense(X), shift, out=out)

    def project(self, X: Matrix, coef: Array, precision: Precision, block_size: int) -> Array:
        # Columns may have any offset, and float64 costs little beside reading them.
        return super().project(X, coef, "float64", block_size)

    def definition(self) -> tuple[Any, ...]:
        return (self.n_inputs,)
