"""Turn the y of some rows into a response matrix Y: its numbers, or its labels one-hot.

Tasks call this on their own rows, so two of them may find different classes, which
`union_of_classes` reconciles. A *label* is a string, bytes or a finite number. Its *code* is its
position among the classes. A bad value raises a `RowError`, to which the engine adds the row's
place in the whole input.

P is the number of outputs.
"""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse

from dask_rff.utils.arrays import (
    Array,
    Matrix,
    Names,
    RowError,
    dense,
    finite_numbers,
    first_marked_entry,
)
from dask_rff.utils.saved import saved_as

# Distinct labels as plain Python values, which come from users and are of any one sortable type.
Classes: TypeAlias = tuple[Any, ...]

# The limit on classes that are found and not listed. Each costs a row of Y'Z, so an identifier
# column that is given as y must be stopped before it exhausts the memory. A heuristic.
MAX_FOUND_CLASSES = 10_000
# How many of the classes an error message lists.
_MAX_CLASSES_IN_MESSAGE = 20
_LABEL_REMEDY = "Labels are text or finite numbers: drop such rows, or give them a label."
# The first four words are those that scikit-learn's estimator checks look for.
NEGATIVE_Y_REMEDY = (
    "Negative values in data suit neither KernelNMF nor NMF; SignedNMF takes either sign."
)


@saved_as("targets", "labels classes flat names")
@dataclass(frozen=True)
class Targets:
    """How y is to be read."""

    # Whether y holds class labels, and not numbers.
    labels: bool
    # The classes. None leaves them to be found in the data.
    classes: Classes | None = None
    # For a fitted model of numbers, whether y was a vector.
    flat: bool = False
    # For a fitted model of numbers, the names of y's columns.
    names: Names = None
    # Whether a negative number is an error.
    nonnegative: bool = False
    # Whether sparse numbers stay sparse, and missing values are imputed and not refused.
    allows_missing: bool = False

    def responses(self, y: Matrix) -> tuple[Matrix, Classes | None]:
        """Return Y (n×P, float64), and for labels the classes of its columns.

        One-hot responses are sparse, since there may be many classes.
        """
        if self.labels:
            classes, codes = encode(dense(y).ravel(), self.classes)
            return _one_hot(codes, len(classes)), classes
        if not self.allows_missing:
            y = finite_numbers(dense(y), "y")
        Y, missing = split_missing_values(y, nonnegative=self.nonnegative)
        if missing.nnz:
            # Each missing value becomes the mean of its column's observed values in these rows.
            n_observed = np.maximum(Y.shape[0] - missing.sum(axis=0), 1)
            Y = Y + missing.multiply(Y.sum(axis=0) / n_observed).tocsr()
        return Y.astype(np.float64, copy=False), None


# Class labels.


def check_classes(classes: Any) -> Classes:
    """Check a user's list of classes, and return it as plain Python values in the order given."""
    if np.ndim(classes) != 1 or len(classes) == 0:
        raise ValueError(f"classes must be None, 'auto' or a list of labels, got {classes!r}.")
    labels = tuple(map(_to_python, classes))
    if len(set(labels)) < len(labels) or not all(map(_is_label, labels)):
        raise ValueError(f"classes must be distinct strings or finite numbers, got {labels!r}.")
    # This refuses labels of mixed types.
    _sort_labels(labels)
    return labels


def class_array(classes: Classes) -> Array:
    """Return the classes as an array for `classes_`, in which large integers stay exact."""
    array = np.array(classes)
    # NumPy makes floats of integers that lie on both sides of 2**63.
    if array.dtype.kind == "f" and all(isinstance(label, int) for label in classes):
        return np.array(classes, dtype=np.uint64 if min(classes) >= 0 else object)
    return array


def factorise_labels(y: Array, name: str = "y") -> tuple[Classes, Array]:
    """Return the distinct labels of a vector, and each row's position among them.

    Numbers are sorted, and other labels come in order of appearance. `name` is for error messages.
    """
    if y.dtype.kind in "biuf":
        distinct, codes = np.unique(y, return_inverse=True)
        labels = tuple(distinct.tolist())
    else:
        # Objects may be of types that cannot be sorted together, as text and None are.
        code_of: dict[object, int] = {}
        codes = np.array([code_of.setdefault(label, len(code_of)) for label in y.tolist()], int)
        labels = tuple(map(_to_python, code_of))

    is_invalid_label = np.array([not _is_label(label) for label in labels], dtype=bool)
    is_invalid_row = is_invalid_label[codes]
    if is_invalid_row.any():
        row = int(is_invalid_row.argmax())
        problem = f"{name} contains a missing label, NaN or infinity ({y[row]})"
        raise RowError(problem, row, _LABEL_REMEDY)
    return labels, codes


def positions_in(classes: Classes, labels: Classes) -> Array:
    """Return each label's position in `classes`, or -1 if it is not there."""
    position_of = {label: position for position, label in enumerate(classes)}
    return np.array([position_of.get(label, -1) for label in labels], dtype=int)


def encode(y: Array, classes: Classes | None) -> tuple[Classes, Array]:
    """Return the classes and each row's code. None stands for the sorted labels of `y`."""
    labels, label_codes = factorise_labels(y)
    if classes is None:
        _refuse_unlikely_classes(labels, label_codes)
        classes = _as_found_classes(labels)
    codes = positions_in(classes, labels)[label_codes]
    if (codes < 0).any():
        row = int(codes.argmin())
        problem = f"y contains the unknown label {_to_python(y[row])!r}"
        remedy = f"The classes are {list(classes[:_MAX_CLASSES_IN_MESSAGE])}; list every label."
        raise RowError(problem, row, remedy)
    return classes, codes


def union_of_classes(first: Classes, second: Classes) -> Classes:
    """Return the union: in the order of either one if it holds the other, and otherwise sorted."""
    union = {*first, *second}
    for classes in (first, second):
        if len(classes) == len(union):
            return classes
    return _as_found_classes(tuple(union))


def _refuse_unlikely_classes(labels: Classes, codes: Array) -> None:
    """Raise for a fraction or a blank string, which is a class only if the user lists it."""
    for code, label in enumerate(labels):
        if isinstance(label, float) and not label.is_integer():
            problem = f"Unknown label type: y contains the continuous value {label}"
            remedy = "Use a regression model, or list the classes."
        elif isinstance(label, str) and not label.strip():
            problem = "y contains an empty label"
            remedy = _LABEL_REMEDY
        else:
            continue
        first_row = int(np.argmax(codes == code))
        raise RowError(problem, first_row, remedy)


def _as_found_classes(labels: Classes) -> Classes:
    """Sort labels that were found in the data, unless there are too many to be classes."""
    if len(labels) > MAX_FOUND_CLASSES:
        raise ValueError(
            f"y has more than {MAX_FOUND_CLASSES:,} distinct labels, such as {labels[0]!r}. "
            "If these really are classes, list them in gram(classes=...)."
        )
    return _sort_labels(labels)


def _sort_labels(labels: Classes) -> Classes:
    try:
        return tuple(sorted(labels))
    except TypeError:
        examples = list({type(label): label for label in labels}.values())
        raise ValueError(f"Labels mix types, as in {examples}. Convert them to one type.") from None


def _to_python(label: object) -> object:
    return label.item() if isinstance(label, np.generic) else label


def _is_label(value: object) -> bool:
    return isinstance(value, str | bytes) or (isinstance(value, Real) and math.isfinite(value))


def _one_hot(codes: Array, n_classes: int) -> scipy.sparse.csr_array:
    n_rows = len(codes)
    indptr = np.arange(n_rows + 1)
    return scipy.sparse.csr_array((np.ones(n_rows), codes, indptr), shape=(n_rows, n_classes))


# Numeric responses.


def split_missing_values(y: Matrix, *, nonnegative: bool) -> tuple[Matrix, Matrix]:
    """Return y as an n×P matrix with zeros for NaN, and a CSR matrix with a one for each NaN.

    y is dense or CSR, and stays so. Infinity is refused, and with `nonnegative` so is a negative
    value. The argument is not modified.
    """
    shape = (y.shape[0], math.prod(y.shape[1:]))
    if y.dtype == object:
        y = np.where(pd.isna(y), np.nan, y).astype(float)

    # NaN survives into the minimum, which needs no temporary array.
    if y.dtype.kind == "f" and np.isnan(_stored_values(y).min(initial=0)):
        y = y.copy()
        missing = _zero_missing_values(y, shape)
    else:
        missing = scipy.sparse.csr_array(shape)

    values = _stored_values(finite_numbers(y, "y"))
    if nonnegative and values.min(initial=0) < 0:
        value, row, column = first_marked_entry(y, values < 0)
        place = "" if y.ndim == 1 else f" at column {column}"
        raise RowError(f"y contains the negative value {value}{place}", row, NEGATIVE_Y_REMEDY)
    return y.reshape(shape), missing


def _stored_values(y: Matrix) -> Array:
    return y.data if scipy.sparse.issparse(y) else y


def _zero_missing_values(y: Matrix, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    """Replace NaN with 0 in place. Return a matrix of this shape with a one where each was."""
    values = _stored_values(y)
    is_missing = np.isnan(values)
    values[is_missing] = 0
    if scipy.sparse.issparse(y):
        # The indices are copied, since `eliminate_zeros` would otherwise change those of y.
        contents = (is_missing, y.indices, y.indptr)
        missing = scipy.sparse.csr_array(contents, shape=shape, dtype=float, copy=True)
        missing.eliminate_zeros()
        return missing
    return scipy.sparse.csr_array(is_missing.reshape(shape), dtype=float)


def mean_and_squares(Y: Matrix, weights: Array) -> tuple[Array, Array]:
    """Return each column's weighted mean, and its weighted sum of squares about that mean."""
    total_weight = weights.sum()
    if scipy.sparse.issparse(Y):
        mean = Y.T @ weights / total_weight
        return mean, np.maximum(Y.power(2).T @ weights - total_weight * mean**2, 0)
    # Measured from the first row, an offset costs no digits, and a constant gives exactly 0.
    deviations = Y - Y[0]
    mean_deviation = weights @ deviations / total_weight
    deviations -= mean_deviation
    return Y[0] + mean_deviation, weights @ np.square(deviations, out=deviations)
