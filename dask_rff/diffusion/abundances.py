"""Preprocessing and checks for tables of abundances, such as sequencing read counts.

A row is a specimen and a column is a feature, such as a miRNA or a taxon. A feature is *detected*
in a row if its abundance is above zero, and a row's *richness* is its number of detected features.
Its *depth* is its total, and less depth tends to mean less richness. `DiffusionMap` and
`DiffusionClassifier` apply `rclr` to their landmarks (the training rows that they store) and to
every row that they transform.

The rCLR is not only here. `geometry.py` and `extension.py` build its formula into their own, for
subsets of the features and for changes to one feature. A change to it must be made in all three.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import scipy.sparse

from dask_rff.utils.arrays import Array, Matrix, Names, RowError, column_name, first_marked_entry

# A feature is well counted if most landmarks have this many reads of it. A Poisson count with
# this mean is zero about once in 20,000 rows.
_MIN_READS = 10
# Counts are deep if there are this many well-counted features. A heuristic.
_MIN_WELL_COUNTED_FEATURES = 20
# The well-counted features must also hold this fraction of all reads. A heuristic.
_MIN_WELL_COUNTED_FRACTION = 0.9

# A row's richness is low if it is under this fraction of the landmarks' median. A heuristic.
_LOW_RICHNESS_FRACTION = 0.75
# It must also be under this quantile of the landmarks' richness. A heuristic.
_LOW_RICHNESS_QUANTILE = 0.05
# Of fewer rows than this, most could be under that quantile by chance. A heuristic.
_MIN_ROWS_FOR_QUANTILE = 20
# And it must fall short of the median by this many Poisson standard deviations. A heuristic.
_N_STANDARD_DEVIATIONS = 3

# The table of logarithms covers every uint16, and takes 512 KiB.
_N_TABULATED_LOGS = 2**16


def rclr(X: Matrix, presence: float = 0.0) -> Matrix:
    """Return the robust centred log-ratio transform (Martino et al. 2019) of the rows of X.

    A positive entry becomes its log, less the mean log of the row's positive entries. Zeros stay
    zero, so sparse input stays sparse. Multiplying a row by a constant changes nothing.

    That puts a zero at the row's mean, and so hides whether a feature was detected. `presence` is
    added to every positive entry, which sets a zero that far below the mean.
    """
    if not scipy.sparse.issparse(X):
        is_detected = X > 0
        return centre_detected(log_or_zero(X, is_detected), is_detected, presence)
    logs = scipy.sparse.csr_array(X, dtype=np.float64, copy=True)
    logs.sum_duplicates()
    logs.eliminate_zeros()
    np.log(logs.data, out=logs.data)
    n_detected = np.diff(logs.indptr)
    mean_logs = logs.sum(axis=1) / np.maximum(n_detected, 1)
    logs.data -= np.repeat(mean_logs - presence, n_detected)
    return logs


def centre_detected(logs: Array, is_detected: Array, presence: float) -> Array:
    """In place, give each row's detected entries the mean `presence`. The others must be zero."""
    n_detected = is_detected.sum(axis=1, dtype=np.int32)
    mean_logs = logs.sum(axis=1) / np.maximum(n_detected, 1)
    logs -= mean_logs[:, None] - presence
    logs *= is_detected
    return logs


def log_or_zero(X: Array, is_detected: Array) -> Array:
    """Return log(X) in float64 where `is_detected`, and 0 elsewhere."""
    # Counts are often stored as floats, and looking a log up is several times faster. The first
    # row is a cheap way to rule out most tables of fractions.
    may_be_small_counts = X.size and not (X[0] % 1).any() and X.max() < _N_TABULATED_LOGS
    if may_be_small_counts:
        counts = X.astype(np.uint16)
        if X.dtype.kind != "f" or np.array_equal(counts, X):
            return _log_table().take(counts, mode="clip")
    values = X.astype(np.float64, order="C")
    # Zeros become ones, whose log is zero.
    values += ~is_detected
    return np.log(values, out=values)


@cache
def _log_table() -> Array:
    """Return the log of each small count, with 0 for the count 0."""
    return np.log(np.maximum(np.arange(_N_TABULATED_LOGS, dtype=np.float64), 1))


def well_counted_features(landmarks: Array) -> Array | None:
    """Return a boolean for each feature: whether any likely depth would detect it. None means all.

    The rCLR leaves out zeros, so a deeper specimen would show more rare features and have another
    centre. That alone can tell two groups apart. The filter applies only to deep counts, in which
    the rare features hold few of the reads. Sparse counts and fractions keep every feature.
    """
    is_well_counted = np.mean(landmarks >= _MIN_READS, axis=0) > 0.5
    if is_well_counted.all() or is_well_counted.sum() < _MIN_WELL_COUNTED_FEATURES:
        return None
    well_counted_reads = landmarks[:, is_well_counted].sum()
    if well_counted_reads < _MIN_WELL_COUNTED_FRACTION * landmarks.sum():
        return None
    has_fractions = (landmarks % 1).any()
    return None if has_fractions else is_well_counted


def mask_features(X: Matrix, feature_mask: Array | None) -> Matrix:
    """Return X with zeros in the columns outside the mask, or X itself if there is no mask."""
    if feature_mask is None:
        return X
    if scipy.sparse.issparse(X):
        return scipy.sparse.csr_array(X.multiply(feature_mask))
    return X * feature_mask


def require_abundances(X: Matrix, column_names: Names, warn: Callable[[str], None]) -> None:
    """Raise a `RowError` for a negative value, and call `warn` if a row is all zeros."""
    stored_values = X.data if scipy.sparse.issparse(X) else X
    if stored_values.size and stored_values.min() < 0:
        value, row, column = first_marked_entry(X, stored_values < 0)
        name = column_name(column, column_names)
        raise RowError(
            f"Negative values in data: X contains {value} at column {name}",
            row,
            "rCLR needs abundances; for data that is already transformed, pass preprocess=None.",
        )
    if X.shape[1] and not X.sum(axis=1, dtype=np.float64).all():
        warn(
            "X has a specimen whose abundances are all zero. It has no composition, so its "
            "result says nothing about it. Drop such rows."
        )


def warn_if_low_richness(X: Matrix, landmark_richness: Array, warn: Callable[[str], None]) -> None:
    """Call `warn` if most rows of X detect far fewer features than the landmarks did.

    `landmark_richness` is the number of X's features that each landmark detected.
    """
    if scipy.sparse.issparse(X):
        # A comparison would merge the repeated entries of the user's sparse matrix in place.
        X = X.copy()
    richness = (X > 0).sum(axis=1)
    # Empty rows have their own warning.
    richness = richness[richness > 0]

    median = np.median(landmark_richness)
    # A few rows may be unusual by chance, so they are compared with the poorest landmark.
    quantile = _LOW_RICHNESS_QUANTILE if len(richness) >= _MIN_ROWS_FOR_QUANTILE else 0
    threshold = min(
        np.quantile(landmark_richness, quantile),
        _LOW_RICHNESS_FRACTION * median,
        # Among few features, counting noise alone can reach the other two limits.
        median - _N_STANDARD_DEVIATIONS * np.sqrt(median),
    )
    n_low_richness = np.count_nonzero(richness < threshold)
    if n_low_richness > len(richness) / 2:
        warn(
            "Rows of X detect far fewer features than the training rows did: under "
            f"{threshold:.0f}, against a median of {median:.0f}. Results shift with sequencing "
            "depth, so fit on rows that are thinned to the depth of these."
        )
