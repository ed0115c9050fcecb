"""`FeatureMap`: the frozen function z that takes a row x of p inputs to D features.

A transformer (`Features`, in `transformer.py`) builds one when it is fitted. Tasks then evaluate it
during each pass over the rows, and predictors keep it. The feature matrix Z = z(X) is usually too
large to hold, so it is computed a *strip* at a time: a few consecutive rows of Z, in a buffer that
is reused.

Throughout, n is a number of rows and Q a number of outputs. The *driver* is the process that calls
`fit`, as opposed to the workers that run its tasks.

A *mixing* is the last linear step of a feature map, such as the whitening of Nyström features.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import Field, dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from dask_rff.utils.arrays import Array, Matrix, Precision, dense, row_slices
from dask_rff.utils.pickling import state_without_caches
from dask_rff.utils.saved import saved_as

# write(rows, out, shift) does `FeatureMap.fill` for a slice of the rows that it was made for.
Writer: TypeAlias = Callable[[slice, Array, Array | None], None]
# gradient(rows, scores) is the derivative of a loss with respect to the scores Z coef' of a slice
# of the rows. The scores and the result are both n×Q.
ScoreGradient: TypeAlias = Callable[[slice, Array], Array]

# A strip of this size stays in a core's private cache while it is used.
_STRIP_BYTES = 2**19
# The compiled kernels compute this many rows at a time, so a strip is a whole number of such tiles.
_ROWS_PER_TILE = 6
# The fewest tiles in a strip, however large D is. A heuristic.
_MIN_TILES = 4
# The most tiles that a strip is given on account of a large p. A heuristic.
_MAX_TILES_FOR_WIDE_INPUT = 32
# About this many entries of X are centred and converted at once, for many strips. A heuristic.
_INPUTS_PER_BATCH = 2**16


class FeatureMap(ABC):
    """An immutable function from rows X (n×p) to features Z (n×D).

    To add a map, write a frozen dataclass that subclasses this one and defines `n_components`,
    `fill` and `definition`. Every other member has a default that is correct for any map. Override
    one to describe the map more exactly (`signed`, `is_rounded`), to move work off the rows
    (`amplitude`, `raw` and `mixing`, `writer`), or to allow a shortcut (`tries_float32`,
    `leading` and `narrowed`).

    A map is shared by threads and pickled to workers. Only its dataclass fields are pickled, so a
    derived array can be a cached property, which each worker computes once.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    # Whether `fill` rounds the features to the type of `out` before it subtracts the shift. Their
    # rounding error is then relative to their uncentred size, which the error estimates allow for.
    is_rounded: ClassVar[bool] = True

    __getstate__ = state_without_caches

    @property
    @abstractmethod
    def n_components(self) -> int:
        """D, the number of features that the map gives for each row."""

    @abstractmethod
    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        """Compute the features of some rows in place: out = z(X) / amplitude - shift.

        Parameters
        ----------
        X : array or SciPy CSR array of n×p
            Finite numbers of any numeric type, after any encoding. It must not be modified.
        out : C-ordered float32 or float64 array of n×D
            Receives the result. It is uninitialised, so every entry must be written.
        shift : float64 array of D, optional
            To be subtracted from every row. It is roughly the mean of the features, and keeps
            their cross-products from losing digits to cancellation.
        """

    @abstractmethod
    def definition(self) -> tuple[Any, ...]:
        """Return the numbers, strings and arrays that determine the function.

        Two maps of one class with equal definitions must give equal features. That decides whether
        two `Gram` summaries may be added, and whether a checkpoint may be resumed.
        """

    @property
    def amplitude(self) -> float:
        """A constant factor of z that `fill` leaves out, such as sqrt(2/D) for Fourier features.

        Callers apply it once to a finished sum, which saves a multiplication for each feature.
        """
        return 1.0

    @property
    def signed(self) -> bool:
        """Whether the map can give a negative feature. Non-negative models need it to be False."""
        return True

    @property
    def n_weights(self) -> int:
        """The size of the matrix that each row is multiplied by or compared with, or 0 if none.

        It is p·D for frequencies or landmarks, and serves in estimates of time and memory.
        """
        return 0

    @property
    def tries_float32(self) -> bool:
        """Whether precision="auto" may consider float32 for gradient passes over these features.

        For a map with a `mixing`, this governs the pass that sums Z'Z as well.
        """
        return False

    @property
    def n_dominant_directions(self) -> int:
        """The number of leading principal directions that may hold nearly all the variance of Z.

        With precision="int16" these directions are summed separately in floating point, so that
        all the bits of the quantisation go to the small remainder.
        """
        return 0

    @property
    def raw(self) -> "FeatureMap":
        """The map before its final linear step: z(x) = raw(x) @ mixing.

        Tasks evaluate and sum only `raw`. The driver applies `mixing` once to the sums, in place of
        a matrix product for every row. A map with no such step is its own `raw`.
        """
        return self

    @property
    def mixing(self) -> Array | None:
        """The matrix (raw.n_components × D) that takes `raw` to this map, or None for no step."""
        return None

    def raw_coefficients(self, coef: Array) -> Array:
        """Return the coefficients on `raw` that give the same outputs as `coef` (Q×D) does on z."""
        return coef if self.mixing is None else coef @ self.mixing.T

    def writer(self, X: Matrix, dtype: DTypeLike) -> Writer:
        """Return a function `write(rows, out, shift)` that does `fill(X[rows], out, shift)`.

        `rows` is a slice, and `out` has the given dtype. Override this to prepare X once, for
        example by centring it, for all the strips that are then written.
        """

        def write(rows: slice, out: Array, shift: Array | None) -> None:
            self.fill(X[rows], out, shift)

        return write

    def same_as(self, other: "FeatureMap") -> bool:
        """Return whether the other map is of the same class and has an equal `definition`."""
        parts = self.definition()
        other_parts = other.definition()
        if type(other) is not type(self) or len(parts) != len(other_parts):
            return False
        return all(map(np.array_equal, parts, other_parts))

    def leading(self, n_components: int) -> tuple[Array, float]:
        """Locate, within this map, the map that the same settings give for fewer components.

        Returns `(columns, factor)` such that the smaller map is `factor * z(x)[columns]`. A search
        can then score several values of `n_components` from the sums of the largest. Only maps that
        are nested in this way define it, together with `narrowed` and `Features._family`.
        """
        raise NotImplementedError

    def narrowed(self, n_components: int) -> "FeatureMap":
        """Return the smaller map that `leading(n_components)` describes, as a map of its own."""
        raise NotImplementedError

    def ranked(self, ranks: tuple[int, ...] | None) -> "FeatureMap":
        """Return the map in which input i gets the random numbers drawn for position `ranks[i]`.

        An encoder ranks its columns in a way that does not depend on their order in the table, so
        that reordering a table does not change the model. None keeps the order of the inputs. A map
        that draws nothing for each input returns itself.
        """
        return self

    def suits_float32(self, X: Matrix) -> bool:
        """Return whether the features of rows like these can be computed in float32 throughout."""
        return True

    def float32_error(self, X: Matrix) -> float:
        """Return the root mean square error of these rows' features in float32, over their own."""
        exact = self.transform(X)
        error = np.linalg.norm(self.transform(X, "float32") - exact)
        return float(error / (np.linalg.norm(exact) or 1))

    def strips(
        self, X: Matrix, precision: Precision, block_size: int | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """Yield `(rows, z(X[rows]) / amplitude)` for consecutive slices that cover X.

        A strip has the floating-point type `precision` and at most `block_size` rows. The next
        strip overwrites it, so a caller that keeps one must copy it.
        """
        n_rows, n_inputs = X.shape
        n_components = self.n_components
        strip_rows = _rows_per_strip(n_inputs, n_components, precision)
        if block_size:
            strip_rows = min(strip_rows, block_size)
        strips_per_batch = max(1, _INPUTS_PER_BATCH // (strip_rows * max(n_inputs, 1)))

        buffer = np.empty((min(strip_rows, n_rows), n_components), dtype=precision)
        for batch in row_slices(n_rows, strip_rows * strips_per_batch):
            write = self.writer(X[batch], buffer.dtype)
            for rows in row_slices(batch.stop - batch.start, strip_rows):
                Z = buffer[: rows.stop - rows.start]
                write(rows, Z, None)
                yield slice(batch.start + rows.start, batch.start + rows.stop), Z

    def transform(self, X: Matrix, precision: Precision = "float64") -> Array:
        """Return the whole feature matrix Z = z(X), n×D, in the floating-point type `precision`."""
        Z = np.empty((X.shape[0], self.n_components), dtype=precision)
        for rows, strip in self.strips(X, precision):
            np.multiply(strip, self.amplitude, out=Z[rows])
        return Z

    def project(self, X: Matrix, coef: Array, precision: Precision, block_size: int) -> Array:
        """Return the scores Z coef' (n×Q, float64) for `coef` of Q×D, a strip of Z at a time."""
        output_scales = 1.0
        scaled_coef = coef.T
        if precision != "float64":
            # Scaling each output's coefficients to at most 1 keeps any y inside float32's range.
            output_scales = np.abs(coef).max(axis=1, initial=1e-300)
            scaled_coef = (scaled_coef / output_scales).astype(precision)
        scores = np.empty((X.shape[0], len(coef)))
        for rows, Z in self.strips(X, precision, block_size):
            scores[rows] = Z @ scaled_coef
        scores *= output_scales * self.amplitude
        return scores

    def back_project(
        self, X: Matrix, coef: Array, score_gradient: ScoreGradient, precision: Precision
    ) -> Array:
        """Return the gradient (Q×D, float64) of a loss with respect to the coefficients `coef`.

        `score_gradient(rows, scores)` must give R, the derivative of the loss with respect to
        the scores Z coef' of those rows. The gradient is then R'Z. Each strip of Z is computed once
        and used for both products.
        """
        return back_project(self.strips(X, precision), self.amplitude, coef, score_gradient)


def _rows_per_strip(n_inputs: int, n_components: int, precision: Precision) -> int:
    """Return the height of a strip that fits in cache, unless a large p calls for a taller one."""
    bytes_per_tile = _ROWS_PER_TILE * n_components * np.dtype(precision).itemsize
    tiles_in_cache = _STRIP_BYTES // bytes_per_tile
    # The map's p×D matrix is read from memory once for each strip, which more rows amortise.
    tiles_for_wide_input = min(n_inputs // _ROWS_PER_TILE, _MAX_TILES_FOR_WIDE_INPUT)
    return _ROWS_PER_TILE * max(tiles_in_cache, _MIN_TILES, tiles_for_wide_input)


def back_project(
    strips: Iterable[tuple[slice, Array]],
    amplitude: float,
    coef: Array,
    score_gradient: ScoreGradient,
) -> Array:
    """Return the gradient R'Z of `FeatureMap.back_project`, from strips of Z / amplitude.

    The sum is kept in the type of the strips, which may be float32, so they should cover no more
    than a few thousand rows.
    """
    gradient = None
    scaled_coef = coef
    for rows, Z in strips:
        if gradient is None:
            # The type is known only once the first strip has arrived.
            gradient = np.zeros(coef.shape, Z.dtype)
            scaled_coef = (amplitude * coef).astype(Z.dtype).T
        gradient += score_gradient(rows, Z @ scaled_coef).astype(Z.dtype).T @ Z
    if gradient is None:
        return np.zeros(coef.shape)
    return np.multiply(gradient, amplitude, dtype=float)


class CompiledMap(FeatureMap):
    """A map that is evaluated by the compiled kernels of `numerics.simd`.

    Those need their inputs prepared first, so here `writer` does the work and `fill` calls it: the
    reverse of the default.
    """

    @property
    def tries_float32(self) -> bool:
        return True

    @abstractmethod
    def writer(self, X: Matrix, dtype: DTypeLike) -> Writer: ...

    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        write = self.writer(X, out.dtype)
        write(slice(None), out, shift)


@saved_as("identity_map", "n_inputs")
@dataclass(frozen=True)
class IdentityMap(FeatureMap):
    """z(x) = x: the map of `IdentityFeatures`, also used for features that are already computed."""

    n_inputs: int
    is_rounded = False

    @property
    def n_components(self) -> int:
        return self.n_inputs

    @property
    def signed(self) -> bool:
        # The signs are those of the data, so the pass checks the rows as it reads them.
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
