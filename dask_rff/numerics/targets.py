"""The matrix Y of some rows: their numbers, or their class labels one-hot."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse

from dask_rff.utils.arrays import Array, Matrix, Names, RowError, dense, finite_numbers, locate
from dask_rff.utils.saved import saved_as

Classes: TypeAlias = tuple[Any, ...]

# Each class costs a row of G0, so an identifier column given as y must not run on.
MOST_FOUND_CLASSES = 10_000
_LABEL_REMEDY = "Labels are text or finite numbers: drop such rows, or make the gap a label."
SIGNED_Y = "Negative values in data suit neither KernelNMF nor NMF; SignedNMF takes either sign."


def check_classes(classes: Any) -> Classes:
    """A user's list of classes as plain Python values, in the order given."""
    if np.ndim(classes) != 1 or len(classes) == 0:
        raise ValueError(f"classes must be None, 'auto' or a list of labels, got {classes!r}.")
    listed = tuple(map(_plain, classes))
    if len(set(listed)) < len(listed) or not all(map(_is_label, listed)):
        raise ValueError(f"classes must be distinct strings or finite numbers, got {listed!r}.")
    _sorted(listed)
    return listed


def class_array(classes: Classes) -> Array:
    array = np.array(classes)
    # NumPy makes floats of integers on both sides of 2**63.
    rounded = array.dtype.kind == "f" and all(isinstance(label, int) for label in classes)
    return np.array(classes, dtype=np.uint64 if min(classes) >= 0 else object) if rounded else array


def number_labels(y: Array, name: str = "y") -> tuple[Classes, Array]:
    """The distinct labels of `y`, and each row's position among them."""
    if y.dtype.kind in "biuf":
        distinct, codes = np.unique(y, return_inverse=True)
        found = tuple(distinct.tolist())
    else:
        positions: dict[Any, int] = {}
        codes = np.array([positions.setdefault(v, len(positions)) for v in y.tolist()], dtype=int)
        found = tuple(map(_plain, positions))
    missing = np.array([not _is_label(label) for label in found], dtype=bool)[codes]
    if missing.any():
        row = int(missing.argmax())
        problem = f"{name} contains a missing label, NaN or infinity ({y[row]})"
        raise RowError(problem, row, _LABEL_REMEDY)
    return found, codes


def positions_in(classes: Classes, labels: Classes) -> Array:
    """Where each label stands in `classes`, or -1."""
    index = {label: position for position, label in enumerate(classes)}
    return np.array([index.get(label, -1) for label in labels], dtype=int)


def encode(y: Array, classes: Classes | None) -> tuple[Classes, Array]:
    """The classes (those of `y`, sorted, if None) and each row's position among them."""
    found, codes = number_labels(y)
    if classes is None:
        for code, label in enumerate(found):
            if isinstance(label, float) and not label.is_integer():
                problem = f"Unknown label type: y contains the continuous value {label}"
                remedy = "Use a regression model, or list the classes."
            elif isinstance(label, str) and not label.strip():
                problem, remedy = "y contains an empty label", _LABEL_REMEDY
            else:
                continue
            raise RowError(problem, int(np.argmax(codes == code)), remedy)
        classes = _discovered(found)
    codes = positions_in(classes, found)[codes]
    if (codes < 0).any():
        row = int(codes.argmin())
        problem = f"y contains the unknown label {_plain(y[row])!r}"
        raise RowError(problem, row, f"The classes are {list(classes[:20])}; list every label.")
    return classes, codes


def unite(first: Classes, second: Classes) -> Classes:
    """Both sets of classes: in the order of one that holds the other, or else sorted."""
    union = {*first, *second}
    for classes in (first, second):
        if len(classes) == len(union):
            return classes
    return _discovered(tuple(union))


def _discovered(labels: Classes) -> Classes:
    if len(labels) > MOST_FOUND_CLASSES:
        raise ValueError(
            f"y has more than {MOST_FOUND_CLASSES:,} distinct labels, such as {labels[0]!r}. "
            "If these really are classes, list them in gram(classes=...)."
        )
    return _sorted(labels)


def _sorted(labels: Classes) -> Classes:
    try:
        return tuple(sorted(labels))
    except TypeError:
        examples = list({type(label): label for label in labels}.values())
        raise ValueError(f"Labels mix types, as in {examples}. Convert them to one type.") from None


def _plain(label: Any) -> Any:
    return label.item() if isinstance(label, np.generic) else label


def _is_label(label: Any) -> bool:
    return isinstance(label, str | bytes) or (isinstance(label, Real) and math.isfinite(label))


@saved_as("targets", "labels classes flat names")
@dataclass(frozen=True)
class Targets:
    """How y is read: as numbers, or as labels from `classes`, which None leaves to be found."""

    labels: bool
    classes: Classes | None = None
    # For a fitted model of numbers: whether y was a vector, and the names of its columns.
    flat: bool = False
    names: Names = None
    # Whether a negative number is an error.
    nonnegative: bool = False
    # Whether sparse numbers stay sparse, and a gap is read as the mean of its column's other rows.
    is_lenient: bool = False

    def responses(self, y: Matrix) -> tuple[Matrix, Classes | None]:
        """Y (n×P, float64; sparse for labels, which may be many) and the classes of its columns."""
        if not self.labels:
            y = y if self.is_lenient else finite_numbers(dense(y), "y")
            Y, gaps = checked_entries(y, nonnegative=self.nonnegative)
            if gaps.nnz:
                counts = np.maximum(Y.shape[0] - gaps.sum(axis=0), 1)
                Y = Y + gaps.multiply(Y.sum(axis=0) / counts).tocsr()
            return Y.astype(np.float64, copy=False), None
        classes, codes = encode(dense(y).ravel(), self.classes)
        entries = np.ones(len(codes)), codes, np.arange(len(codes) + 1)
        return scipy.sparse.csr_array(entries, shape=(len(codes), len(classes))), classes


def checked_entries(y: Matrix, *, nonnegative: bool) -> tuple[Matrix, Matrix]:
    """Return y as a matrix with zeros for NaN, and a CSR matrix with a one for each of those."""
    is_flat, is_sparse = y.ndim == 1, scipy.sparse.issparse(y)
    y = np.where(pd.isna(y), np.nan, y).astype(float) if y.dtype == object else y
    gaps = scipy.sparse.csr_array((y.shape[0], math.prod(y.shape[1:])))
    if y.dtype.kind == "f" and np.isnan((y.data if is_sparse else y).min(initial=0)):
        y = y.copy()
        marks = np.isnan(stored := y.data if is_sparse else y)
        pattern = (marks, y.indices, y.indptr) if is_sparse else marks.reshape(gaps.shape)
        (gaps := scipy.sparse.csr_array(pattern, gaps.shape, float, True)).eliminate_zeros()
        stored[marks] = 0
    stored = finite_numbers(y, "y").data if is_sparse else finite_numbers(y, "y")
    if nonnegative and stored.min(initial=0) < 0:
        value, row, column = locate(y, stored < 0)
        where = "" if is_flat else f" at column {column}"
        raise RowError(f"y contains the negative value {value}{where}", row, SIGNED_Y)
    return y.reshape(gaps.shape), gaps


def mean_and_squares(Y: Matrix, weights: Array) -> tuple[Array, Array]:
    """The weighted mean of each response, and its weighted squares about that mean."""
    total = weights.sum()
    if scipy.sparse.issparse(Y):
        mean = Y.T @ weights / total
        return mean, np.maximum(Y.power(2).T @ weights - total * mean**2, 0)
    # Measured from the first row, an offset costs no digits and a constant has no squares.
    moved = Y - Y[0]
    mean = weights @ moved / total
    moved -= mean
    return Y[0] + mean, weights @ np.square(moved, out=moved)
