"""`Gram`, the public summary of some rows, which users add, subtract, save and fit models on.

The numbers themselves are a `Moments`: the means and centred cross-products of the features z and
the targets y. `Gram` adds the fitted feature map that gave z, and checks that two summaries are
compatible before it combines them. `gram/summing.py` makes one from a pass over the rows.

There are N rows, D features and P outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from dask_rff.engine.checkpoints.provenance import digest
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import format_bytes
from dask_rff.engine.passes import count_rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import take_rows
from dask_rff.features.transformer import Features, map_of
from dask_rff.fit.plan import describe_route, html_table
from dask_rff.inputs.columns import output_order
from dask_rff.numerics.moments import Moments, merge, remove
from dask_rff.numerics.precision import ROUNDINGS, warn_if_cancelled
from dask_rff.numerics.targets import Targets, class_array
from dask_rff.utils.arrays import Array, Names, Precision
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as

# A fingerprint hashes this many of the means of z, and of y. A heuristic: enough to tell different
# rows apart, and few enough that rounding seldom changes a digit of one.
_N_FINGERPRINT_MEANS = 8
# The hexadecimal digits of a fingerprint, which make 128 bits.
_FINGERPRINT_LENGTH = 32
# The classes or column names that a repr shows.
_MAX_LISTED_LABELS = 10


@saved_as(
    "Gram",
    "moments features precision block_size flat output_names signed signed_targets parts",
    moments="_moments",
    flat="_flat",
    signed_targets="_signed_targets",
    parts="_parts",
)
@dataclass(frozen=True, eq=False, repr=False)
class Gram:
    """S = Z'Z and G0 = Y'Z over some rows: a model's sufficient statistics. Made by `gram`.

    `g1 + g2` summarises the rows of both, and `g - g2` those of `g` that are not in `g2`. Both
    need identical maps, and a sum refuses to count a part twice. A summary holds 4·D² bytes, and
    8·D² more once `S` has been read.

    Attributes
    ----------
    S, G0 : float64 arrays of D×D and P×D
        Uncentred, and weighted if weights were given. `S` is read-only.
    n_samples, n_components : int
        N and D.
    total_weight : float
        The sum of the weights; N without any.
    classes : array of P labels, or None for numeric y
    output_names : tuple of P names, or None
        The columns of a numeric y, by which summaries are matched when they are combined.
    features : the fitted map
    signed : bool
        False if no feature is negative: by the nature of the map, or for `IdentityFeatures`,
        because no row held a negative value. A difference is signed if either term is.
    precision : "float64", "float32", "int16" or "int8"
        The type of the per-block products; the coarsest, in a sum of summaries.
    method : "blas", "nufft" or "mixed"
        How the sums were computed: by matrix products, by Fourier sums, or some of each.
    block_size, n_blocks : int
        The most rows of Z that a task held at once, and the number of such blocks.

    Examples
    --------
    >>> from dask_rff import IdentityFeatures, gram
    >>> first = gram([[1.0], [2.0]], [1.0, 1.0], IdentityFeatures())
    >>> total = first + gram([[3.0]], [2.0], first.features)
    >>> total.n_samples, total.S.round(9), total.G0.round(9)
    (3, array([[14.]]), array([[9.]]))
    """

    _moments: Moments
    features: Features
    precision: Precision
    block_size: int
    # Whether y was a vector of numbers, so that predictions should be one too.
    _flat: bool
    output_names: Names = None
    signed: bool = True
    # Whether a numeric y may have held a negative value.
    _signed_targets: bool = True
    # The fingerprints of the summaries that were added to make this one, if it is a sum.
    _parts: tuple[str, ...] | None = None
    # The X that was summarised, for `feature_block`. Combining or pickling drops it.
    _source: Dataset | None = None

    @cached_property
    def S(self) -> Array:
        S = self._moments.feature_products()
        # Every later read returns this same array.
        S.flags.writeable = False
        return S

    @property
    def G0(self) -> Array:
        return self._moments.cross_products()

    @property
    def n_samples(self) -> int:
        return self._moments.n_rows

    @property
    def n_components(self) -> int:
        return len(self._moments.z_mean)

    @property
    def n_blocks(self) -> int:
        return self._moments.n_blocks

    @property
    def method(self) -> str:
        return self._moments.method

    @property
    def total_weight(self) -> float:
        return self._moments.weight

    @property
    def classes(self) -> Array | None:
        return None if self._moments.classes is None else class_array(self._moments.classes)

    @property
    def _targets(self) -> Targets:
        """The form of y, in which a model that is fitted on this summary predicts."""
        classes = self._moments.classes
        has_labels = classes is not None
        return Targets(has_labels, classes, self._flat, self.output_names)

    def feature_block(self, rows: slice | ArrayLike) -> Array:
        """Z (float64, in memory) for a slice, row numbers or mask of the X that was summarised.

        Reads only the chunks that hold those rows, and returns 8·D bytes for each.
        """
        if self._source is None:
            raise ValueError(
                "This summary does not refer to one X: it was combined, pickled or kept by a "
                "model. Use g.features.transform(X[rows])."
            )
        dataset = count_rows(self._source, Runner())
        row_numbers = _to_row_numbers(rows, n_rows=dataset.X.shape[0])
        selected = take_rows(dataset, row_numbers, Runner())
        return map_of(self.features).transform(selected.X)

    def __add__(self, other: "Gram") -> "Gram":
        if not isinstance(other, Gram):
            return NotImplemented
        # Adding comes first, so that incompatible summaries get the more specific error.
        total = self._add_allowing_overlap(other)
        if set(self._fingerprints) & set(other._fingerprints):
            raise ValueError(
                "One of these summaries holds the other, or they have a part in common, so their "
                "sum would count rows twice. Add each part once."
            )
        return total

    def __radd__(self, other: object) -> "Gram":
        # The built-in sum() starts from 0.
        if isinstance(other, int) and other == 0:
            return self
        return NotImplemented

    def __sub__(self, other: "Gram") -> "Gram":
        if not isinstance(other, Gram):
            return NotImplemented
        difference = self._combine(other, remove)
        warn_if_cancelled(difference._moments, difference.precision)
        remaining = tuple(part for part in self._fingerprints if part not in other._fingerprints)
        if remaining == self._fingerprints:
            # The subtracted rows were not a known part, so the old fingerprints no longer apply.
            return difference
        return replace(difference, _parts=remaining)

    def __getstate__(self) -> dict[str, object]:
        """Pickle neither the cached S, which can be rebuilt, nor the reference to the rows."""
        return {key: value for key, value in vars(self).items() if key not in ("S", "_source")}

    def __repr__(self) -> str:
        classes = self._moments.classes
        if classes is None:
            targets = f"n_outputs={len(self._moments.y_mean)}"
        else:
            targets = f"classes=[{_format_labels(classes)}]"
        return (
            f"Gram(n_samples={self.n_samples}, n_components={self.n_components}, {targets}, "
            f"features={type(self.features).__name__}, precision={self.precision!r}, "
            f"method={self.method!r}, n_blocks={self.n_blocks}, block_size={self.block_size})"
        )

    def _repr_html_(self) -> str:
        """Return the table that a notebook shows."""
        classes = self._moments.classes
        targets = _describe_targets(self._moments) if classes is None else _format_labels(classes)
        names = _column_names(self.features)
        columns = _format_labels(names) if names else str(self.features.n_features_in_)
        table = {
            "rows": f"{self.n_samples:,}, of total weight {self.total_weight:,.10g}",
            "columns": columns,
            "responses": targets,
            "features": f"{self.n_components:,} from {type(self.features).__name__}",
            "route": f"{describe_route(self.method, self.precision)}, in {self.n_blocks:,} blocks",
            "size": format_bytes(self._moments.__sizeof__()),
        }
        return html_table("Gram", table)

    @property
    def _fingerprints(self) -> tuple[str, ...]:
        """A hash for each summary that was added to make this one, to detect double counting."""
        if self._parts is not None:
            return self._parts
        moments = self._moments
        statistics = np.r_[
            moments.weight,
            moments.z_mean[:_N_FINGERPRINT_MEANS],
            # Sorted, so that the order of the outputs does not matter.
            np.sort(moments.y_mean)[:_N_FINGERPRINT_MEANS],
            moments.yy.sum(),
        ]
        # Rounded, so that the same rows give the same hash however they were chunked.
        rounded = " ".join(f"{value:.5g}" for value in statistics)
        return (digest(moments.n_rows, rounded)[:_FINGERPRINT_LENGTH],)

    def _add_allowing_overlap(self, other: "Gram") -> "Gram":
        """Return the sum even if it counts some rows twice, as `partial_fit` may."""
        total = self._combine(other, merge)
        return replace(total, _parts=self._fingerprints + other._fingerprints)

    def _combine(self, other: "Gram", operation: Callable[[Moments, Moments], Moments]) -> "Gram":
        """Return the sum or the difference of two summaries, with no record of its parts."""
        coarsest_first = list(ROUNDINGS)
        return Gram(
            _moments=operation(self._moments, self._aligned_moments(other)),
            features=self.features,
            precision=min(self.precision, other.precision, key=coarsest_first.index),
            block_size=max(self.block_size, other.block_size),
            _flat=self._flat and other._flat,
            output_names=self.output_names or other.output_names,
            signed=self.signed or other.signed,
            _signed_targets=self._signed_targets or other._signed_targets,
        )

    def _aligned_moments(self, other: "Gram") -> Moments:
        """Return the moments of `other`, with its outputs in the order of this summary's.

        Raises ValueError unless both have the same features and the same kind of y.
        """
        _require_same_features(self.features, other.features)
        targets = _describe_targets(self._moments)
        other_targets = _describe_targets(other._moments)
        if targets != other_targets:
            raise ValueError(f"One summary's y has {targets} and the other's {other_targets}.")
        order = output_order(self.output_names, other.output_names)
        return other._moments if order is None else other._moments.reorder_responses(order)


def _require_same_features(first: Features, second: Features) -> None:
    """Raise ValueError unless two fitted transformers take the same columns to the same z."""
    if first._encoding and second._encoding:
        is_same_encoding = first._encoding.same_as(second._encoding)
    else:
        is_same_encoding = first._encoding is second._encoding
    if not is_same_encoding:
        raise ValueError(
            "The summaries have different encodings, as encoders fitted on different rows do. "
            "Fit one map, or take g.features, and pass it to every call of gram()."
        )
    if not map_of(first).same_as(map_of(second)):
        raise ValueError(
            "The summaries have different feature maps. Fit one map, or take g.features, and "
            "pass it to every call of gram()."
        )
    first_names = _column_names(first)
    second_names = _column_names(second)
    if first_names and second_names and first_names != second_names:
        raise ValueError(f"The summaries have different columns: {first_names} and {second_names}.")


def _column_names(features: Features) -> list[str]:
    """Return the names of the columns of X, which is an empty list if they had none."""
    return list(getattr(features, "feature_names_in_", ()))


def _format_labels(labels: Sequence[object]) -> str:
    text = ", ".join(map(repr, labels[:_MAX_LISTED_LABELS]))
    return f"{text}, ..." if len(labels) > _MAX_LISTED_LABELS else text


def _describe_targets(moments: Moments) -> str:
    return f"{len(moments.y_mean)} numeric outputs" if moments.classes is None else "labels"


def _to_row_numbers(rows: slice | ArrayLike, n_rows: int) -> Array:
    """Convert a slice, a boolean mask or integers (perhaps negative) to numbers in [0, n_rows)."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(n_rows))
    index = np.atleast_1d(rows)
    if index.dtype == bool and index.shape == (n_rows,):
        return np.flatnonzero(index)
    if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
        raise TypeError(
            f"rows must be a slice, integers or a mask of {n_rows:,} entries; got an array of "
            f"{index.dtype} with shape {index.shape}."
        )
    index = index.astype(np.int64)
    is_outside = (index < -n_rows) | (index >= n_rows)
    if is_outside.any():
        raise IndexError(f"Row {index[is_outside][0]} is outside X, which has {n_rows:,} rows.")
    return index % n_rows
