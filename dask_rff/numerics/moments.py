"""The additive summary of some rows: means and centred moments.

Raw sums would lose everything to an offset in y or in the features, so two summaries combine
by the pairwise formulas of Chan, Golub and LeVeque.
"""

import json
from dataclasses import dataclass, replace

import numpy as np

from dask_rff.numerics import packed
from dask_rff.numerics.targets import Classes, positions_in, unite
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as, saved_fields

_EPSILON = float(np.finfo(np.float64).eps)
_ARRAYS = ("z_mean", "y_mean", "zz", "yz", "yy", "noise")


@saved_as(
    "moments",
    "n_rows n_weighted n_gridded n_blocks weight z_mean y_mean zz yz yy noise classes "
    "weight_squares z_cancelled y_cancelled",
    n_gridded="n_fourier_sums",
)
@dataclass(frozen=True, eq=False)
class Moments:
    """Weighted moments of features z (D) and responses y (P). Only `absorb` changes them."""

    n_rows: int
    n_weighted: int  # rows with a weight above 0
    n_fourier_sums: int  # those of them that took the Fourier-sum route
    n_blocks: int
    weight: float
    z_mean: Array
    y_mean: Array
    zz: Array  # Σ w (z - z̄)'(z - z̄), packed
    yz: Array  # Σ w (y - ȳ)'(z - z̄), P×D
    yy: Array  # Σ w (y - ȳ)², P
    noise: Array  # D; the size of the rounding error of zz, as a diagonal matrix
    classes: Classes | None  # what the P one-hot responses stand for
    weight_squares: float = 0.0  # Σ w², or 0 in a summary of format 1
    # The diagonals of zz and yy before each subtraction, whose rounding error outlives them.
    z_cancelled: Array | float = 0.0
    y_cancelled: Array | float = 0.0

    @classmethod
    def zero(cls, n_components: int, n_outputs: int, classes: Classes | None) -> "Moments":
        D, P = n_components, n_outputs
        z, y, zz = np.zeros(D), np.zeros(P), np.zeros(packed.packed_size(D))
        return cls(0, 0, 0, 0, 0.0, z, y, zz, np.zeros((P, D)), y, z, classes)

    def to_arrays(self, prefix: str = "") -> dict[str, Array]:
        """Return the arrays that stand for these moments in a checkpoint."""
        stored = {name: getattr(self, held) for name, held in saved_fields(Moments).items()}
        arrays = {name: value for name, value in stored.items() if isinstance(value, np.ndarray)}
        rest = {name: value for name, value in stored.items() if name not in arrays}
        arrays["rest"] = np.array(json.dumps(rest, default=lambda label: {"bytes": label.hex()}))
        return {prefix + name: array for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array], prefix: str = "") -> "Moments":
        stored = json.loads(arrays[f"{prefix}rest"].item())
        stored["classes"] = stored["classes"] and tuple(
            bytes.fromhex(c["bytes"]) if isinstance(c, dict) else c for c in stored["classes"]
        )
        stored |= {name: arrays[prefix + name] for name in _ARRAYS}
        return cls(**{saved_fields(cls)[name]: value for name, value in stored.items()})

    def __sizeof__(self) -> int:
        # Dask schedules and spills by this size.
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))

    @property
    def method(self) -> str:
        if self.n_fourier_sums == 0:
            return "blas"
        return "nufft" if self.n_fourier_sums == self.n_weighted else "mixed"

    def feature_products(self) -> Array:
        """S = Z'Z, newly allocated."""
        uncentred = self.zz.copy()
        packed.add_products(uncentred, self.z_mean[None], self.weight)
        return packed.unpack(uncentred, len(self.z_mean))

    def cross_products(self) -> Array:
        """G0 = Y'Z."""
        return self.yz + self.weight * np.outer(self.y_mean, self.z_mean)

    def response_squares(self) -> Array:
        """Each output's ‖y‖²."""
        return self.yy + self.weight * self.y_mean**2

    def feature_squares(self) -> Array:
        """The diagonal of S."""
        return packed.diagonal(self.zz, len(self.z_mean)) + self.weight * self.z_mean**2

    def centred_products(self) -> Array:
        """`zz` as a full matrix, newly allocated."""
        return packed.unpack(self.zz, len(self.z_mean))

    def mixed(self, mixing: Array | None) -> "Moments":
        """The moments of the features z·mixing."""
        if mixing is None:
            return self
        zz = packed.pack(mixing.T @ (self.centred_products() @ mixing))
        # The two products round about as much again as the sums did.
        noise = 2 * np.einsum("i,ij,ij->j", self.noise, mixing, mixing)
        return replace(self, z_mean=self.z_mean @ mixing, zz=zz, yz=self.yz @ mixing, noise=noise)

    def selected(self, columns: Array, factor: float) -> "Moments":
        """The moments of the features factor·z[columns]."""
        return replace(
            self,
            z_mean=factor * self.z_mean[columns],
            zz=factor**2 * packed.pack(self.centred_products()[np.ix_(columns, columns)]),
            yz=factor * self.yz[:, columns],
            noise=factor**2 * self.noise[columns],
        )

    def reordered(self, order: Array) -> "Moments":
        """Return the moments with their numeric responses in this order."""
        cancelled = np.broadcast_to(self.y_cancelled, self.yy.shape)[order]
        y_mean, yz, yy = self.y_mean[order], self.yz[order], self.yy[order]
        return replace(self, y_mean=y_mean, yz=yz, yy=yy, y_cancelled=cancelled)

    def over(self, classes: Classes) -> "Moments":
        """The same moments with one response for each of `classes`, a superset of its own."""
        if self.classes is None or classes == self.classes:
            return self
        positions = positions_in(classes, self.classes)

        def spread(values: Array) -> Array:
            result = np.zeros((len(classes), *values.shape[1:]))
            result[positions] = values
            return result

        y_mean, yz, yy = map(spread, (self.y_mean, self.yz, self.yy))
        return replace(self, y_mean=y_mean, yz=yz, yy=yy, classes=classes)


def merge(first: Moments, second: Moments) -> Moments:
    """The moments of both sets of rows."""
    return _combine(first, second, 1)


def absorb(first: Moments, second: Moments) -> Moments:
    """As `merge`, but into the first one's D×D triangle, which spares allocating another."""
    return _combine(first, second, 1, first.zz)


def remove(whole: Moments, part: Moments) -> Moments:
    """The moments of the rows of `whole` that are not in `part`."""
    rest = _combine(whole, part, -1)
    slack = 1e-9 * whole.weight
    counts = rest.weight * rest.y_mean if rest.classes is not None else np.zeros(1)
    squares = packed.diagonal(rest.zz, len(rest.z_mean))
    if (
        rest.n_rows < 0
        or whole.weight - part.weight < -slack
        or (rest.n_rows == 0 and rest.weight > 0)
        or counts.min() < -slack
        or (squares < -100 * rest.noise - 1e-9 * whole.weight * whole.z_mean**2).any()
    ):
        raise ValueError(
            f"The summary of {part.n_rows:,} rows is not a part of the one of {whole.n_rows:,} "
            "rows. Subtract only rows that were added."
        )
    if whole.n_weighted == part.n_weighted:
        return rest
    # Huge weights cost the rest its digits just as huge values do.
    swamped = squares * (whole.weight / (rest.weight or whole.weight))
    return replace(
        rest,
        n_weighted=whole.n_weighted - part.n_weighted,
        z_cancelled=rest.z_cancelled + np.maximum(packed.diagonal(whole.zz, len(squares)), swamped),
        # One-hot responses are all of one size, so none can swamp the others.
        y_cancelled=rest.y_cancelled + whole.yy if whole.classes is None else 0.0,
    )


def _combine(a: Moments, b: Moments, sign: int, out: Array | None = None) -> Moments:
    if a.classes is not None and b.classes is not None:
        classes = unite(a.classes, b.classes)
        a, b = a.over(classes), b.over(classes)
    n_rows, n_blocks = a.n_rows + sign * b.n_rows, max(0, a.n_blocks + sign * b.n_blocks)
    weight = a.weight + sign * b.weight
    if weight <= 16 * _EPSILON * a.weight:
        empty = Moments.zero(len(a.z_mean), len(a.y_mean), a.classes)
        return replace(empty, n_rows=n_rows, n_blocks=n_blocks)
    share = sign * b.weight / weight
    between = a.weight * share
    dz, dy = b.z_mean - a.z_mean, b.y_mean - a.y_mean
    zz = (np.add if sign > 0 else np.subtract)(a.zz, b.zz, out=out)
    packed.add_products(zz, dz[None], between)
    return Moments(
        n_rows=n_rows,
        n_weighted=a.n_weighted + sign * b.n_weighted,
        n_fourier_sums=a.n_fourier_sums + sign * b.n_fourier_sums,
        n_blocks=n_blocks,
        weight=weight,
        z_mean=a.z_mean + share * dz,
        y_mean=a.y_mean + share * dy,
        zz=zz,
        yz=a.yz + sign * b.yz + between * np.outer(dy, dz),
        yy=np.maximum(a.yy + sign * b.yy + between * dy**2, 0),
        noise=a.noise + b.noise + _EPSILON * abs(between) * dz**2,
        classes=a.classes,
        weight_squares=a.weight_squares + sign * b.weight_squares,
        z_cancelled=a.z_cancelled + b.z_cancelled,
        y_cancelled=a.y_cancelled + b.y_cancelled,
    )


def require_weight(total: float) -> None:
    if total <= 0:
        raise ValueError(
            "There is nothing to use: X has no rows, or every sample weight is zero. At least "
            "one row needs a positive weight."
        )
