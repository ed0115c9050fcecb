"""The sufficient statistics of a linear model for some rows: means and centred sums of products.

Each task of a fit summarises its rows as `Moments`, and these are merged up a tree. Users see the
result as a `Gram`. Uncentred sums would lose all their digits to an offset in y or in the features,
so summaries are centred, and combine by the pairwise formulas of Chan, Golub and LeVeque.

z is a row's D features, y its P responses and w its weight. Z and Y are the matrices of all rows.

A *summary* is one `Moments`, from which ridge and NMF models are solved. A *mixing* is the last
linear step of a feature map, such as the whitening of Nyström features.
"""

import json
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dask_rff.numerics import packed
from dask_rff.numerics.targets import Classes, positions_in, union_of_classes
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as, saved_fields

_EPSILON = float(np.finfo(np.float64).eps)
# The fields that a checkpoint always holds as arrays.
_ARRAY_FIELDS = ("z_mean", "y_mean", "zz", "yz", "yy", "noise")
# The key under which a checkpoint holds the other fields, as JSON.
_JSON_KEY = "rest"
# A subtraction that leaves less than this share of the weight has left only rounding error.
_MIN_REMAINING_WEIGHT = 16 * _EPSILON
# How far below 0 a subtraction may leave a sum, relative to its terms. A generous heuristic.
_SUBTRACTION_TOLERANCE = 1e-9
# And how far below 0 it may leave a sum of squares, as a multiple of its `noise`. Likewise.
_NOISE_TOLERANCE = 100


@saved_as(
    "moments",
    "n_rows n_weighted n_gridded n_blocks weight z_mean y_mean zz yz yy noise classes "
    "weight_squares z_cancelled y_cancelled",
    n_gridded="n_fourier_sums",
)
@dataclass(frozen=True, eq=False)
class Moments:
    """Weighted moments of features and responses. Only `merge_in_place` modifies their arrays."""

    n_rows: int
    # The number of rows with a weight above 0.
    n_weighted: int
    # How many of those were summed by a non-uniform FFT, and not by matrix products.
    n_fourier_sums: int
    # The number of blocks in which the rows were summed.
    n_blocks: int
    # Σ w.
    weight: float
    # z̄, of length D.
    z_mean: Array
    # ȳ, of length P.
    y_mean: Array
    # Σ w (z - z̄)'(z - z̄), of which one triangle is held as in `packed`.
    zz: Array
    # Σ w (y - ȳ)'(z - z̄), P×D.
    yz: Array
    # Σ w (y - ȳ)², of length P.
    yy: Array
    # The size of the rounding error of zz, as the D entries of a diagonal matrix.
    noise: Array
    # For one-hot responses, the class of each. None for numeric responses.
    classes: Classes | None
    # Σ w², or 0 in a summary that was saved in format 1.
    weight_squares: float = 0.0
    # The diagonal of zz before each subtraction, added up. Its rounding error is still in zz.
    z_cancelled: Array | float = 0.0
    # The same for yy.
    y_cancelled: Array | float = 0.0

    @classmethod
    def zero(cls, n_components: int, n_outputs: int, classes: Classes | None) -> "Moments":
        """Return the moments of no rows."""
        return cls(
            n_rows=0,
            n_weighted=0,
            n_fourier_sums=0,
            n_blocks=0,
            weight=0.0,
            z_mean=np.zeros(n_components),
            y_mean=np.zeros(n_outputs),
            zz=np.zeros(packed.packed_size(n_components)),
            yz=np.zeros((n_outputs, n_components)),
            yy=np.zeros(n_outputs),
            noise=np.zeros(n_components),
            classes=classes,
        )

    def to_arrays(self, prefix: str = "") -> dict[str, Array]:
        """Return these moments as named arrays, for a checkpoint."""
        arrays = {}
        other_fields = {}
        for stored_name, attribute in saved_fields(Moments).items():
            value = getattr(self, attribute)
            if isinstance(value, np.ndarray):
                arrays[prefix + stored_name] = value
            else:
                other_fields[stored_name] = value
        arrays[prefix + _JSON_KEY] = np.array(json.dumps(other_fields, default=_bytes_to_json))
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array], prefix: str = "") -> "Moments":
        """Rebuild moments from the result of `to_arrays`."""
        fields = json.loads(arrays[prefix + _JSON_KEY].item())
        if fields["classes"]:
            fields["classes"] = tuple(map(_label_from_json, fields["classes"]))
        for stored_name in _ARRAY_FIELDS:
            fields[stored_name] = arrays[prefix + stored_name]
        attributes = saved_fields(cls)
        return cls(**{attributes[stored_name]: value for stored_name, value in fields.items()})

    def __sizeof__(self) -> int:
        # Dask schedules and spills by this size.
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))

    @property
    def method(self) -> str:
        """How the rows were summed: "blas", "nufft", or "mixed" for some of each."""
        if self.n_fourier_sums == 0:
            return "blas"
        return "nufft" if self.n_fourier_sums == self.n_weighted else "mixed"

    def feature_products(self) -> Array:
        """Return the uncentred S = Z'Z (D×D), newly allocated."""
        uncentred = self.zz.copy()
        packed.add_products(uncentred, self.z_mean[None], factor=self.weight)
        return packed.unpack(uncentred, len(self.z_mean))

    def cross_products(self) -> Array:
        """Return the uncentred G0 = Y'Z (P×D)."""
        return self.yz + self.weight * np.outer(self.y_mean, self.z_mean)

    def response_squares(self) -> Array:
        """Return each response's uncentred sum of squares."""
        return self.yy + self.weight * self.y_mean**2

    def feature_squares(self) -> Array:
        """Return each feature's uncentred sum of squares, which is the diagonal of S."""
        return _centred_feature_squares(self) + self.weight * self.z_mean**2

    def centred_products(self) -> Array:
        """Return `zz` as a full matrix (D×D), newly allocated."""
        return packed.unpack(self.zz, len(self.z_mean))

    def mixed(self, mixing: Array | None) -> "Moments":
        """Return the moments of the features z @ mixing. None stands for the identity."""
        if mixing is None:
            return self
        zz = packed.pack(mixing.T @ (self.centred_products() @ mixing))
        # The two products round about as much again as the sums did.
        noise = 2 * np.einsum("i,ij,ij->j", self.noise, mixing, mixing)
        return replace(self, z_mean=self.z_mean @ mixing, zz=zz, yz=self.yz @ mixing, noise=noise)

    def select_features(self, columns: Array, factor: float) -> "Moments":
        """Return the moments of the features factor · z[columns]."""
        return replace(
            self,
            z_mean=factor * self.z_mean[columns],
            zz=factor**2 * packed.pack(self.centred_products()[np.ix_(columns, columns)]),
            yz=factor * self.yz[:, columns],
            noise=factor**2 * self.noise[columns],
        )

    def reorder_responses(self, order: Array) -> "Moments":
        """Return the moments of the numeric responses y[order]."""
        return replace(
            self,
            y_mean=self.y_mean[order],
            yz=self.yz[order],
            yy=self.yy[order],
            y_cancelled=np.broadcast_to(self.y_cancelled, self.yy.shape)[order],
        )

    def with_classes(self, classes: Classes) -> "Moments":
        """Return the moments with a one-hot response for each of a superset of their classes."""
        if self.classes is None or classes == self.classes:
            return self
        positions = positions_in(classes, self.classes)

        def pad_with_zeros(by_class: Array) -> Array:
            padded = np.zeros((len(classes), *by_class.shape[1:]))
            padded[positions] = by_class
            return padded

        return replace(
            self,
            y_mean=pad_with_zeros(self.y_mean),
            yz=pad_with_zeros(self.yz),
            yy=pad_with_zeros(self.yy),
            classes=classes,
        )


def merge(first: Moments, second: Moments) -> Moments:
    """Return the moments of two sets of rows together."""
    return _add_or_subtract(first, second, sign=1)


def merge_in_place(first: Moments, second: Moments) -> Moments:
    """As `merge`, but reuse the memory of `first.zz`. `first` must not be used afterwards."""
    return _add_or_subtract(first, second, sign=1, zz_out=first.zz)


def remove(whole: Moments, part: Moments) -> Moments:
    """Return the moments of the rows of `whole` that are not in `part`.

    The result records how much was cancelled, for `precision.warn_if_cancelled`.
    """
    remainder = _add_or_subtract(whole, part, sign=-1)
    if _is_impossible(remainder, whole, part):
        raise ValueError(
            f"The summary of {part.n_rows:,} rows is not a part of the one of {whole.n_rows:,} "
            "rows. Subtract only rows that were added."
        )
    if whole.n_weighted == part.n_weighted:
        return remainder

    # Removing huge weights costs the remainder its digits, just as removing huge values does.
    weight_ratio = whole.weight / (remainder.weight or whole.weight)
    z_cancelled = np.maximum(
        _centred_feature_squares(whole), _centred_feature_squares(remainder) * weight_ratio
    )
    # One-hot responses are all of one size, so none can swamp the others.
    y_cancelled = remainder.y_cancelled + whole.yy if whole.classes is None else 0.0
    return replace(
        remainder,
        n_weighted=whole.n_weighted - part.n_weighted,
        z_cancelled=remainder.z_cancelled + z_cancelled,
        y_cancelled=y_cancelled,
    )


def require_weight(total: float) -> None:
    """Raise unless the total weight of the rows is positive."""
    if total <= 0:
        raise ValueError(
            "There is nothing to use: X has no rows, or every sample weight is zero. At least "
            "one row needs a positive weight."
        )


def _add_or_subtract(
    a: Moments, b: Moments, sign: Literal[1, -1], zz_out: Array | None = None
) -> Moments:
    """Return the moments of a's rows with b's added or, as if their weights were negative, removed.

    Each centred sum gains a term between the groups. For their weights Wa and Wb, and the
    difference d of their means, that of zz is d'd · Wa Wb / (Wa + Wb).
    """
    if a.classes is not None and b.classes is not None:
        classes = union_of_classes(a.classes, b.classes)
        a = a.with_classes(classes)
        b = b.with_classes(classes)
    n_rows = a.n_rows + sign * b.n_rows
    n_blocks = max(0, a.n_blocks + sign * b.n_blocks)
    weight = a.weight + sign * b.weight
    if weight <= _MIN_REMAINING_WEIGHT * a.weight:
        empty = Moments.zero(len(a.z_mean), len(a.y_mean), a.classes)
        return replace(empty, n_rows=n_rows, n_blocks=n_blocks)

    b_share = sign * b.weight / weight
    between_weight = a.weight * b_share
    z_difference = b.z_mean - a.z_mean
    y_difference = b.y_mean - a.y_mean
    add_or_subtract = np.add if sign > 0 else np.subtract
    zz = add_or_subtract(a.zz, b.zz, out=zz_out)
    packed.add_products(zz, z_difference[None], factor=between_weight)
    return Moments(
        n_rows=n_rows,
        n_weighted=a.n_weighted + sign * b.n_weighted,
        n_fourier_sums=a.n_fourier_sums + sign * b.n_fourier_sums,
        n_blocks=n_blocks,
        weight=weight,
        z_mean=a.z_mean + b_share * z_difference,
        y_mean=a.y_mean + b_share * y_difference,
        zz=zz,
        yz=a.yz + sign * b.yz + between_weight * np.outer(y_difference, z_difference),
        yy=np.maximum(a.yy + sign * b.yy + between_weight * y_difference**2, 0),
        # Rounding errors add up, whatever the sign.
        noise=a.noise + b.noise + _EPSILON * abs(between_weight) * z_difference**2,
        classes=a.classes,
        weight_squares=a.weight_squares + sign * b.weight_squares,
        z_cancelled=a.z_cancelled + b.z_cancelled,
        y_cancelled=a.y_cancelled + b.y_cancelled,
    )


def _is_impossible(remainder: Moments, whole: Moments, part: Moments) -> bool:
    """Whether a subtraction left moments that no rows could have, beyond its rounding error."""
    weight_tolerance = _SUBTRACTION_TOLERANCE * whole.weight
    if remainder.n_rows < 0 or whole.weight - part.weight < -weight_tolerance:
        return True
    if remainder.n_rows == 0 and remainder.weight > 0:
        return True
    if remainder.classes is not None:
        class_weights = remainder.weight * remainder.y_mean
        if class_weights.min() < -weight_tolerance:
            return True
    squares_tolerance = _NOISE_TOLERANCE * remainder.noise + weight_tolerance * whole.z_mean**2
    return bool((_centred_feature_squares(remainder) < -squares_tolerance).any())


def _centred_feature_squares(moments: Moments) -> Array:
    return packed.diagonal(moments.zz, len(moments.z_mean))


def _bytes_to_json(label: bytes) -> dict[str, str]:
    """Encode the one kind of label that JSON lacks."""
    return {"bytes": label.hex()}


def _label_from_json(label: object) -> object:
    return bytes.fromhex(label["bytes"]) if isinstance(label, dict) else label
