"""Choosing the Matérn kernel of a self-tuning model: its size, length scales and landmarks.

`cross_validation.py` calls `Kernel.learn`. There are N rows, and D landmarks of a Nyström map.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dask_rff.features.landmarks import local_means
from dask_rff.features.nystrom import NystromFeatures, NystromMap
from dask_rff.fit.losses import Loss, Poisson
from dask_rff.numerics.cleaning import clip_outliers
from dask_rff.tabular.kernel.glm import design_matrix
from dask_rff.tabular.kernel.length_scales import learn_length_scales
from dask_rff.tabular.rows import EncodedRows
from dask_rff.utils.arrays import Array, default_block_size

# D = 12 √N. The root keeps a Nyström model as accurate as the exact one (Rudi, Camoriano and
# Rosasco 2015), and the factor is a heuristic.
_LANDMARKS_PER_ROOT_ROW = 12
# The design matrix takes at most 400 MB in float32, and all the D×D matrices 80 MB in float64.
MAX_DESIGN_ENTRIES = 10**8
_MAX_SQUARE_ENTRIES = 10**7
# A user who asks for more landmarks gets a larger design matrix, of this many rows for each.
_MIN_ROWS_PER_COEFFICIENT = 10

# The length scales take this many steps of L-BFGS, on an eighth of the rows within these bounds.
_N_STEPS = 20
_ROW_SHARE = 1 / 8
_MIN_ROWS = 3000
_MAX_ROWS = 8000
# Up to this many rows the Gaussian process is exact. Beyond, it has this many landmarks, and twice
# as many for a long table, which gains about 0.1% on those of benchmarks/real_tables.py.
_MAX_EXACT_ROWS = 300
_N_LENGTH_SCALE_LANDMARKS = 128
_LONG_TABLE_ROWS = 15_000
# It is fitted to the indicators of this many classes, the most frequent.
_MAX_CLASSES = 16

# Few landmarks prefer a smoother kernel than many do, so the final map halves the length scales.
_GAMMA = 2.0
# This many rows are drawn for each of its landmarks, which `local_means` makes a mean of several.
ROWS_PER_LANDMARK = 4
# The first penalty for other losses than the squared one, whose noise ratio the process lacks.
_INITIAL_PENALTY = 0.05


def default_n_components(n_rows: int, n_outputs: int, loss: Loss) -> int:
    """Return D, the number of landmarks. It depends on the table alone, not on the machine.

    `local_means` later caps it at half the rows.
    """
    n_square_matrices = 2 if loss.is_quadratic else 1 + 4 * n_outputs
    return int(
        min(
            _LANDMARKS_PER_ROOT_ROW * math.sqrt(n_rows),
            math.sqrt(_MAX_SQUARE_ENTRIES / n_square_matrices),
        )
    )


def max_kernel_rows(n_components: int) -> int:
    """Return the most rows that a kernel is fitted on. It scores any others out of sample."""
    return max(MAX_DESIGN_ENTRIES // n_components, _MIN_ROWS_PER_COEFFICIENT * n_components)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A Nyström map of a Matérn 3/2 kernel, on the encoded columns in a canonical order.

    That order does not depend on the table's. Otherwise reordering a table's columns would change
    the rounding, and trees amplify the smallest difference.
    """

    column_order: Array
    # These three have their columns in that order.
    lengths: Array
    landmarks: Array
    canonical_map: NystromMap
    # Where the search for the ridge penalty starts.
    initial_penalty: float

    @classmethod
    def learn(
        cls,
        rows: EncodedRows,
        column_ranks: Sequence[int],
        loss: Loss,
        n_components: int,
        seen: Array | None = None,
        is_out_of_time: Callable[[], bool] = lambda: False,
        *,
        is_hurried: bool = False,
    ) -> Self:
        """Learn the length scales on a subsample, and place `n_components` landmarks.

        `column_ranks` gives each of the encoder's columns its place in the canonical order. Only
        the targets of the rows at the positions `seen` are used, or of all for None.
        """
        column_order = np.argsort(column_ranks)
        fitted_rows, landmark_rows = _rows_for_length_scales(rows, seen, is_hurried=is_hurried)
        lengths, noise_ratio = learn_length_scales(
            fitted_rows.X.take(column_order, axis=1),
            _gaussian_targets(fitted_rows, loss),
            fitted_rows.weights,
            landmark_rows.X.take(column_order, axis=1),
            _N_STEPS,
            is_out_of_time,
        )
        penalty = noise_ratio if loss.is_quadratic else _INITIAL_PENALTY
        return cls._with_landmarks(column_order, lengths, penalty, rows, n_components, seen)

    @classmethod
    def average(cls, kernels: Sequence[Self], rows: EncodedRows, n_components: int) -> Self:
        """Return the kernel whose squared distances are the mean of these, with new landmarks."""
        lengths = np.mean([kernel.lengths**-2 for kernel in kernels], axis=0) ** -0.5
        penalty = np.exp(np.mean([np.log(kernel.initial_penalty) for kernel in kernels]))
        return cls._with_landmarks(kernels[0].column_order, lengths, penalty, rows, n_components)

    def with_landmarks_among(self, rows: EncodedRows, n_components: int) -> Self:
        """Return a kernel with the same length scales, and new landmarks."""
        return self._with_landmarks(
            self.column_order, self.lengths, self.initial_penalty, rows, n_components
        )

    def scores(self, X: Array, coef: Array) -> Array:
        """Return `design_matrix(X) @ coef.T`, at a cost of D and not D² for each row."""
        feature_map = self.canonical_map
        raw_coef = feature_map.raw_coefficients(coef[:, :-1])
        block_size = default_block_size(feature_map.n_components)
        columns = X.take(self.column_order, axis=1)
        return feature_map.raw.project(columns, raw_coef, "float64", block_size) + coef[:, -1]

    def design_matrix(self, X: Array) -> Array:
        """Return the features of encoded rows, and a column of ones: n×(D + 1), in float32."""
        return design_matrix(self.canonical_map, X, self.column_order)

    @property
    def n_features(self) -> int:
        return len(self.landmarks)

    @property
    def length_scales(self) -> Array:
        """The length scales, in the table's order of columns."""
        return self.lengths[self.column_order.argsort()]

    @property
    def params(self) -> dict[str, object]:
        """The arguments of `NystromFeatures` that give this map, in the table's order."""
        return _nystrom_params(self.length_scales, self._landmarks_in_table_order)

    @property
    def feature_map(self) -> NystromMap:
        """The map for columns in the table's order."""
        affinities = replace(
            self.canonical_map.kernel,
            landmarks=self._landmarks_in_table_order,
            scale=self.length_scales,
        )
        return replace(self.canonical_map, kernel=affinities)

    @property
    def _landmarks_in_table_order(self) -> Array:
        return self.landmarks.take(self.column_order.argsort(), axis=1)

    @classmethod
    def _with_landmarks(
        cls,
        order: Array,
        lengths: Array,
        penalty: float,
        rows: EncodedRows,
        n_components: int,
        seen: Array | None = None,
    ) -> Self:
        drawn = rows.sample_favouring_rare_classes(ROWS_PER_LANDMARK * n_components, seen)
        drawn = np.random.RandomState(0).permutation(drawn)
        means = local_means(rows.X[drawn].take(order, axis=1), n_components, _GAMMA, lengths)
        _, first_occurrences = np.unique(means, axis=0, return_index=True)
        landmarks = means[np.sort(first_occurrences)]
        transformer = NystromFeatures().set_params(**_nystrom_params(lengths, landmarks))
        feature_map = transformer._spec(len(lengths)).build(None)
        return cls(order, lengths, landmarks, feature_map, penalty)


def n_informative_rows(rows: EncodedRows, seen: Array | None = None) -> int:
    """Return how many rows the length scales would rest on, without any of the commonest class."""
    if seen is not None and len(seen) == 0:
        return 0
    fitted_rows, _ = _rows_for_length_scales(rows.without_columns(), seen, is_hurried=False)
    n_commonest = np.bincount(fitted_rows.strata).max() if rows.is_classification else 0
    return int(len(fitted_rows) - n_commonest)


def _rows_for_length_scales(
    rows: EncodedRows, seen: Array | None, *, is_hurried: bool
) -> tuple[EncodedRows, EncodedRows]:
    """Return the rows that the Gaussian process fits, and its landmarks: the same rows, or others.

    If only some of the fitted rows were landmarks, tiny length scales would explain just those.
    For a rare class or an outlier, that would outweigh any true signal.
    """
    seen = np.arange(len(rows)) if seen is None else seen
    n_landmarks = 0 if len(seen) <= _MAX_EXACT_ROWS else _N_LENGTH_SCALE_LANDMARKS
    if len(rows) >= _LONG_TABLE_ROWS and not is_hurried:
        n_landmarks *= 2
    n_wanted = _MIN_ROWS if is_hurried else max(int(_ROW_SHARE * len(rows)), _MIN_ROWS)
    n_drawn = min(n_wanted, _MAX_ROWS) + n_landmarks
    drawn = seen[rows.without_columns()[seen].sample_favouring_rare_classes(n_drawn)]
    drawn = np.random.RandomState(0).permutation(drawn)
    fitted_rows = rows[drawn[n_landmarks:]]
    return fitted_rows, rows[drawn[:n_landmarks]] if n_landmarks else fitted_rows


def _gaussian_targets(rows: EncodedRows, loss: Loss) -> Array:
    """Return targets for which a Gaussian likelihood is a fair stand-in for the loss."""
    if rows.is_classification:
        most_frequent = np.argsort(-rows.Y.sum(axis=0), kind="stable")[:_MAX_CLASSES]
        return rows.Y[:, most_frequent]
    if loss.is_quadratic:
        return rows.Y
    # The square root stabilises the variance of a count.
    return clip_outliers(np.sqrt(rows.Y) if isinstance(loss, Poisson) else rows.Y)


def _nystrom_params(lengths: Array, landmarks: Array) -> dict[str, object]:
    return {
        "n_components": len(landmarks),
        "landmarks": landmarks,
        "length_scales": lengths,
        "gamma": _GAMMA,
        "kernel": "matern",
        "whiten": "damped",
    }
