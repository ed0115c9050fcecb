"""What users get of a pass: the summary that they add and subtract."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_rff.engine.checkpoints.provenance import digest
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import format_bytes
from dask_rff.engine.passes import counted
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import take_rows
from dask_rff.features.transformer import Features, map_of
from dask_rff.fit.plan import as_html, route_text
from dask_rff.inputs.columns import output_order
from dask_rff.numerics.moments import Moments, merge, remove
from dask_rff.numerics.precision import ROUNDINGS, warn_if_cancelled
from dask_rff.numerics.targets import Targets, class_array
from dask_rff.utils.arrays import Array, Names, Precision
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as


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
    """S = Z'Z and G0 = Y'Z over some rows: all that a model needs of them. Made by `gram`.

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
        because no row held a negative value. A difference keeps the answer of its terms.
    precision : "float64", "float32", "int16" or "int8"
        The type of the per-block products; the coarsest, in a sum of summaries.
    method : "blas", "nufft" or "mixed"
        The route that the rows took.
    block_size, n_blocks : int
        The most rows of Z that a task held at once, and the number of such blocks.

    Examples
    --------
    >>> from dask_rff import IdentityFeatures, gram
    >>> first = gram([[1.0], [2.0]], [1.0, 1.0], IdentityFeatures())
    >>> both = first + gram([[3.0]], [2.0], first.features)
    >>> both.n_samples, both.S.round(9), both.G0.round(9)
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
    # The fingerprints of the summaries that were added up to this one, if any were.
    _parts: tuple[str, ...] | None = None
    _source: Dataset | None = None

    @cached_property
    def S(self) -> Array:
        S = self._moments.feature_products()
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
        classes = self._moments.classes
        return Targets(classes is not None, classes, self._flat, self.output_names)

    def feature_block(self, rows: Any) -> Array:
        """Z (float64, in memory) for a slice, row numbers or mask of the X that was summarised.

        Reads only the chunks that hold those rows, and returns 8·D bytes for each.
        """
        if self._source is None:
            raise ValueError(
                "This summary does not refer to one X: it was combined, pickled or kept by a "
                "model. Use g.features.transform(X[rows])."
            )
        dataset = counted(self._source, Runner())
        taken = take_rows(dataset, _numbers(rows, dataset.X.shape[0]), Runner())
        return map_of(self.features).transform(taken.X)

    def __add__(self, other: "Gram") -> "Gram":
        if not isinstance(other, Gram):
            return NotImplemented
        total = self._plus(other)
        if set(self._fingerprints) & set(other._fingerprints):
            raise ValueError(
                "One of these summaries holds the other, or they have a part in common, so their "
                "sum would count rows twice. Add each part once."
            )
        return total

    def _plus(self, other: "Gram") -> "Gram":
        """Return the sum, even if it repeats some rows."""
        return replace(self._combine(other, merge), _parts=self._fingerprints + other._fingerprints)

    @property
    def _fingerprints(self) -> tuple[str, ...]:
        if self._parts is not None:
            return self._parts
        # Rounded, so that the same rows give the same one in other chunks.
        own = self._moments
        sums = np.r_[own.weight, own.z_mean[:8], np.sort(own.y_mean)[:8], own.yy.sum()]
        return (digest(own.n_rows, " ".join(f"{value:.5g}" for value in sums))[:32],)

    def __radd__(self, other: Any) -> "Gram":
        # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Gram") -> "Gram":
        if not isinstance(other, Gram):
            return NotImplemented
        rest = self._combine(other, remove)
        warn_if_cancelled(rest._moments, rest.precision)
        kept = tuple(part for part in self._fingerprints if part not in other._fingerprints)
        return replace(rest, _parts=kept if kept != self._fingerprints else None)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("S", "_source")}

    def __repr__(self) -> str:
        classes, P = self._moments.classes, len(self._moments.y_mean)
        responses = f"n_outputs={P}" if classes is None else f"classes=[{_listed(classes)}]"
        return (
            f"Gram(n_samples={self.n_samples}, n_components={self.n_components}, {responses}, "
            f"features={type(self.features).__name__}, precision={self.precision!r}, "
            f"method={self.method!r}, n_blocks={self.n_blocks}, block_size={self.block_size})"
        )

    def _repr_html_(self) -> str:
        classes, names = self._moments.classes, getattr(self.features, "feature_names_in_", None)
        facts = {
            "rows": f"{self.n_samples:,}, of total weight {self.total_weight:,.10g}",
            "columns": str(self.features.n_features_in_) if names is None else _listed(list(names)),
            "responses": _responses(self._moments) if classes is None else _listed(classes),
            "features": f"{self.n_components:,} from {type(self.features).__name__}",
            "route": f"{route_text(self.method, self.precision)}, in {self.n_blocks:,} blocks",
            "size": format_bytes(self._moments.__sizeof__()),
        }
        return as_html("Gram", facts)

    def _combine(self, other: "Gram", operation: Callable[[Moments, Moments], Moments]) -> "Gram":
        return Gram(
            operation(self._moments, self._aligned(other)),
            self.features,
            min(self.precision, other.precision, key=list(ROUNDINGS).index),
            max(self.block_size, other.block_size),
            self._flat and other._flat,
            self.output_names or other.output_names,
            self.signed or other.signed,
            self._signed_targets or other._signed_targets,
        )

    def _aligned(self, other: "Gram") -> Moments:
        """Return the other's moments with its outputs in this one's order, if the two are alike."""
        mine, theirs = self.features._encoding, other.features._encoding
        if not (mine.same_as(theirs) if mine and theirs else mine is theirs):
            raise ValueError(
                "The summaries have different encodings, as encoders fitted on different rows do. "
                "Fit one map, or take g.features, and pass it to every call of gram()."
            )
        if not map_of(self.features).same_as(map_of(other.features)):
            raise ValueError(
                "The summaries have different feature maps. Fit one map, or take g.features, and "
                "pass it to every call of gram()."
            )
        names = [list(getattr(g.features, "feature_names_in_", ())) for g in (self, other)]
        if all(names) and names[0] != names[1]:
            raise ValueError(f"The summaries have different columns: {names[0]} and {names[1]}.")
        kinds = [_responses(g._moments) for g in (self, other)]
        if kinds[0] != kinds[1]:
            raise ValueError(f"One summary's y has {kinds[0]} and the other's {kinds[1]}.")
        order = output_order(self.output_names, other.output_names)
        return other._moments if order is None else other._moments.reordered(order)


def _listed(labels: Sequence[Any]) -> str:
    return ", ".join(map(repr, labels[:10])) + ", ..." * (len(labels) > 10)


def _responses(moments: Moments) -> str:
    return f"{len(moments.y_mean)} numeric outputs" if moments.classes is None else "labels"


def _numbers(rows: Any, n_rows: int) -> Array:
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
    outside = (index < -n_rows) | (index >= n_rows)
    if outside.any():
        raise IndexError(f"Row {index[outside][0]} is outside X, which has {n_rows:,} rows.")
    return index % n_rows
