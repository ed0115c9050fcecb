"""What the engine needs of a feature map."""

from abc import ABC, abstractmethod
from dataclasses import fields
from typing import Any, ClassVar

import numpy as np

from dask_rff.utils.arrays import Array, Matrix, Precision, default_block_size, row_slices


class FeatureMap(ABC):
    """An immutable function from rows (n×p) to features (n×D). Subclasses are dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    # Whether `fill` rounds the features before it subtracts the shift.
    is_rounded: ClassVar[bool] = True

    def __getstate__(self) -> dict[str, Any]:
        # Without its cached matrices a map is small, and each worker derives them once.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    @abstractmethod
    def n_components(self) -> int:
        """D."""

    @property
    def amplitude(self) -> float:
        """The factor that `fill` leaves out, to be applied once to whatever is summed."""
        return 1.0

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

    @abstractmethod
    def definition(self) -> tuple[Any, ...]:
        """The numbers and arrays that fix the function."""

    def same_as(self, other: "FeatureMap") -> bool:
        return type(other) is type(self) and all(
            map(np.array_equal, self.definition(), other.definition())
        )

    def suits_float32(self, X: Matrix) -> bool:
        """Whether the features of these rows can be computed in float32 throughout."""
        return True

    def transform(self, X: Matrix, precision: Precision = "float64") -> Array:
        """Z, n×D."""
        Z = np.empty((X.shape[0], self.n_components), dtype=precision)
        for rows in row_slices(len(Z), default_block_size(self.n_components)):
            self.fill(X[rows], Z[rows])
            Z[rows] *= self.amplitude
        return Z

    def project(self, X: Matrix, coef: Array, precision: Precision, block_size: int) -> Array:
        """Z coef' (n×Q, float64) for `coef` of Q×D, holding one block of Z at a time."""
        n_rows = X.shape[0]
        # Rows of unit size keep any scale of y inside float32's range.
        size = np.abs(coef).max(axis=1)
        size[size == 0] = 1
        unit = np.ascontiguousarray(coef.T / size, dtype=precision)
        buffer = np.empty((min(block_size, n_rows), self.n_components), dtype=precision)
        result = np.empty((n_rows, len(coef)))
        for rows in row_slices(n_rows, block_size):
            Z = buffer[: rows.stop - rows.start]
            self.fill(X[rows], Z)
            result[rows] = Z @ unit
        result *= size * self.amplitude
        return result
