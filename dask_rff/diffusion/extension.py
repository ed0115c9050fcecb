"""The Nyström extension (Bengio et al. 2004): values at the landmarks, carried to any row.

*Landmarks* are the m training rows that a diffusion map stores. A row x has the affinity
exp(-gamma ‖x - l_j‖²) to landmark l_j. Scaled to sum to 1, its affinities are the probabilities
p(x) of one step of a random walk, and the extension is the weighted mean p(x) · values.

Since p(x) sums to 1, any affine function of the result is the extension of other values. So one
class gives the diffusion coordinates, a classifier's scores, and either from a subset of the
features. `Geometry` builds it, and the estimators send it to the tasks that transform rows.

`DiffusionMap` and `DiffusionClassifier` use it to transform and predict new rows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from dask_rff.diffusion.abundances import (
    log_or_zero,
    mask_features,
    rclr,
    require_abundances,
    warn_if_low_richness,
)
from dask_rff.diffusion.rarefaction import rarefy
from dask_rff.features.landmarks import LandmarkKernel
from dask_rff.utils import warning
from dask_rff.utils.arrays import Array, Matrix, Names, dense, row_slices

# The temporary arrays of a batch of rows have about this many entries, or 1 MiB. A heuristic.
_N_ENTRIES_PER_BATCH = 2**17
# Fewer rows than this would make the matrix products slow. A heuristic.
_MIN_BATCH_ROWS = 128
# Relative affinities of exp(-300) count for nothing, and far smaller ones are slow subnormals.
_MIN_LOG_AFFINITY = -300


@dataclass(frozen=True, eq=False)
class Extension:
    """The function from raw rows (n×p) to p(x) · values (n×k), with all their preprocessing."""

    # The Gaussian kernel on the preprocessed landmarks.
    kernel: LandmarkKernel
    # The k values at each landmark (m×k).
    values: Array
    # Whether rows are abundances, to be taken through the robust centred log-ratio transform.
    uses_rclr: bool
    # What that transform adds to each positive entry.
    presence: float = 0.0
    # Which features are used (p), or None for all. The others are set to zero.
    feature_mask: Array | None = None
    # Each feature's expected reads (p) at the depth to which rows are rarefied, if they are.
    target_reads: Array | None = None
    # How many of the p features each landmark detected. If given, far poorer rows get a warning.
    landmark_richness: Array | None = None
    # For errors and warnings. On a cluster, `warn` forwards its message to the caller.
    column_names: Names = None
    warn: Callable[[str], None] = warning.warn

    def __call__(self, X: Matrix) -> Array:
        if self.uses_rclr:
            require_abundances(X, self.column_names, self.warn)
        X = mask_features(rarefy(X, self.target_reads), self.feature_mask)
        if self.landmark_richness is not None:
            warn_if_low_richness(X, self.landmark_richness, self.warn)

        n_rows, n_features = X.shape
        n_landmarks, n_values = self.values.shape
        entries_per_row = n_landmarks if scipy.sparse.issparse(X) else max(n_landmarks, n_features)
        batch_size = max(_MIN_BATCH_ROWS, _N_ENTRIES_PER_BATCH // entries_per_row)
        result = np.empty((n_rows, n_values))
        buffer = np.empty((min(batch_size, n_rows), n_landmarks))
        for batch in row_slices(n_rows, batch_size):
            log_affinities = buffer[: batch.stop - batch.start]
            # Distances that overflow are dealt with as affinities that underflow.
            with np.errstate(over="ignore", invalid="ignore"):
                self.kernel.exponents(self.to_points(X[batch]), log_affinities)
            if self.presence:
                # An empty row says nothing, although it lies far from the typical one.
                log_affinities[X[batch].sum(axis=1) == 0] = 0
            result[batch] = self.average_values(log_affinities)
        return result

    def to_points(self, X: Matrix) -> Matrix:
        """Take rarefied and masked rows to the space in which distances are measured."""
        return rclr(X, self.presence) if self.uses_rclr else X

    def typical_row(self) -> Array:
        """Return a raw row (p) near the centre of the landmarks."""
        landmarks = self.kernel.landmarks
        if not self.uses_rclr:
            return landmarks.mean(axis=0)
        if not self.presence:
            return np.exp(landmarks.mean(axis=0))
        # It detects the commonest features, and as many as the median landmark does.
        is_detected = landmarks != 0
        n_detections = is_detected.sum(axis=0)
        richness = max(1, int(np.median(is_detected.sum(axis=1))))
        is_common = n_detections >= np.sort(n_detections)[-richness]
        return is_common * np.exp(landmarks.sum(axis=0) / np.maximum(n_detections, 1))

    def average_values(self, log_affinities: Array) -> Array:
        """Return p(x) · values for rows with these log affinities (n×m), which are overwritten."""
        affinities = _relative_affinities(log_affinities)
        return affinities @ self.values / affinities.sum(axis=1, keepdims=True)


def _relative_affinities(log_affinities: Array) -> Array:
    """Return each row's affinities divided by its largest, in the memory of the argument.

    A row so far from every landmark that even its largest affinity underflows gets equal weights.
    """
    row_maxima = log_affinities.max(axis=1, keepdims=True)
    with np.errstate(under="ignore"):
        largest_affinities = np.exp(np.minimum(row_maxima[:, 0], 0))
    # The negation also catches NaN.
    is_remote = ~(largest_affinities > 0)
    log_affinities[is_remote] = 0
    row_maxima[is_remote] = 0
    log_affinities -= row_maxima
    np.maximum(log_affinities, _MIN_LOG_AFFINITY, out=log_affinities)
    return np.exp(log_affinities, out=log_affinities)


class EditedRows:
    """An extension's results for rows of X in which the entry of one column has been replaced.

    Permutation importance asks for this once for each column. Updating a row's m squared distances
    takes O(m) time, where computing them anew takes O(mp). X must already be rarefied.
    """

    def __init__(self, extension: Extension, X: Matrix) -> None:
        self._extension = extension
        landmarks = extension.kernel.landmarks
        X = mask_features(X, extension.feature_mask)
        points = extension.to_points(X)
        self._log_affinities = np.empty((X.shape[0], len(landmarks)))
        extension.kernel.exponents(points, self._log_affinities)
        if extension.uses_rclr:
            is_detected = (X > 0).astype(np.float64)
            self._n_detected = is_detected.sum(axis=1)
            # For each row, the sum of each landmark's entries over the row's detected features.
            self._landmark_sums = is_detected @ landmarks.T
            # Any positive entry's log, less its rCLR value, is the row's mean log.
            largest_entries = dense(X.max(axis=1))
            largest_logs = np.log(np.where(largest_entries > 0, largest_entries, 1))
            self._mean_logs = largest_logs - (dense(points.max(axis=1)) - extension.presence)

    def __call__(self, rows: Array, columns: Array, old: Array, new: Array) -> Array:
        """Return the results (n×k) for these n rows, if they held `new` in place of `old`.

        `columns` holds the position of one column, and `old` and `new` are n×1.
        """
        extension = self._extension
        landmark_entries = extension.kernel.landmarks[:, columns].T
        if extension.feature_mask is not None:
            old = old * extension.feature_mask[columns]
            new = new * extension.feature_mask[columns]
        if extension.uses_rclr:
            distance_change = self._rclr_distance_change(rows, landmark_entries, old, new)
        else:
            distance_change = _entry_distance_change(landmark_entries, old, new)
        log_affinities = self._log_affinities[rows] - extension.kernel.gamma * distance_change
        if extension.presence:
            n_detected = self._n_detected[rows] + (new[:, 0] > 0) - (old[:, 0] > 0)
            log_affinities[n_detected == 0] = 0
        return extension.average_values(log_affinities)

    def _rclr_distance_change(
        self, rows: Array, landmark_entries: Array, old: Array, new: Array
    ) -> Array:
        """Return the change of the squared distances (n×m) when one abundance changes.

        The edit has two steps. First the entry changes by d, with the row's old mean log held
        fixed, so that the row's c detected entries sum to d. Then centring them again subtracts
        s = d/c from each. That adds s (2 Σ l - d) to the squared distance from a landmark l, with
        the sum taken over the detected features. With `presence`, the entries sum to c·presence
        more, which takes 2·presence·d off that.
        """
        mean_logs = self._mean_logs[rows, None]
        old_entries = _centred_logs(old, mean_logs)
        new_entries = _centred_logs(new, mean_logs)
        entry_change = new_entries - old_entries
        # This is 1 where the feature becomes detected, and -1 where it ceases to be.
        detection_change = (new > 0).astype(np.float64) - (old > 0)

        shift = entry_change / np.maximum(self._n_detected[rows, None] + detection_change, 1)
        landmark_sums = self._landmark_sums[rows] + detection_change * landmark_entries
        centring_change = shift * (2 * landmark_sums - entry_change)
        presence = self._extension.presence
        centring_change -= 2 * presence * entry_change
        old_entries += presence * (old > 0)
        new_entries += presence * (new > 0)
        return centring_change + _entry_distance_change(landmark_entries, old_entries, new_entries)


def _centred_logs(abundances: Array, mean_logs: Array) -> Array:
    is_detected = abundances > 0
    return (log_or_zero(abundances, is_detected) - mean_logs) * is_detected


def _entry_distance_change(landmark_entries: Array, old: Array, new: Array) -> Array:
    """Return (new - l)² - (old - l)² for each landmark's entry l, factorised to keep its digits."""
    return (new - old) * ((new - landmark_entries) + (old - landmark_entries))
