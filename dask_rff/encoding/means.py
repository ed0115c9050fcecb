"""Cross-fitted target encoding: a smoothed mean of y for each group of rows.

A group is one category, one repeated number or one calendar day of an input column. Its mean is
shrunk towards the overall mean (Micci-Barreca 2001). `fitting.py` fits the means on a sample, and
`Encoding` appends them to the other encoded columns.

A training row must not be given a mean that includes its own y. So the rows are split into folds,
and a training row gets the means of the other folds. Predictions use the means of all folds.

A row's fold comes from its key, a hash of its encoded X. It never depends on y, on the chunking or
on the order of the rows. But then rows with identical X share a fold, and in a table of a single
column no group would have any rows outside it. So in the fit that creates the encoder, rows whose
key repeats get their folds from their row numbers instead. Later fits cannot do that, since the
rows may have been reordered. Duplicates of whole rows, y included, always stay in one fold.

This is part of `TableEncoder`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse

from dask_rff.encoding.scaling import soft_clip
from dask_rff.numerics.cleaning import are_duplicates, clip_outliers
from dask_rff.numerics.draws import hash_integers
from dask_rff.numerics.splitter import Splitter
from dask_rff.numerics.targets import Classes, Targets
from dask_rff.utils.arrays import Array, Matrix, Names, column_name, dense
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

# The usual choice. Saved models hold a table for each fold, so it is part of the saved format.
N_FOLDS = 5
# The largest number of outputs or classes that get a mean, which bounds the width. A heuristic.
_MAX_OUTPUTS = 8
# The weight of the overall mean in each group's mean, in rows of average weight. A heuristic.
_PRIOR_STRENGTH = 10.0
# Outliers of y are judged against the range between this quantile and its complement. Quartiles
# would not do: one weekday with a mean of its own is a seventh of the rows, and no outlier.
_OUTLIER_QUANTILE = 0.1
# Group means that vary less than this, with y scaled to [-1, 1], are only rounding error.
_MIN_STD_OF_MEANS = 1e-12
# A row is isolated if its whole group lies in its own fold, so that it gets no mean in training.
# Reusing the encoder causes a warning if that isolates this much more of the rows. A heuristic.
_MAX_EXTRA_ISOLATED_SHARE = 0.25
# A column's means are all zero if even the first fit isolates this share of the rows. A heuristic.
_MAX_ISOLATED_SHARE = 0.95


class Grouping(NamedTuple):
    """The groups into which one input column divides the n rows of the sample."""

    # n integers. The value `n_groups` stands for a row that belongs to no group.
    group_of_row: Array
    n_groups: int


@saved_as(
    "target_means",
    inputs="input_positions",
    outputs="output_names",
    tables="tables",
    seed="seed",
    needs_row_numbers="needs_row_numbers",
    salts="salts",
)
@dataclass(frozen=True, eq=False)
class TargetMeans:
    """A fitted target encoding: lookup tables of standardised means, by fold and group."""

    # The positions of the input columns that have means.
    input_positions: tuple[int, ...]
    # A name for each column of y that is averaged, such as "mean" or "share_cat".
    output_names: tuple[str, ...]
    # For each input, an array of (N_FOLDS + 1) × (groups + 1) × outputs. Entry f leaves out fold f,
    # and the last entry uses all rows. The last group, for values without a group, is zero.
    tables: tuple[Array, ...]
    # Seeds the folds.
    seed: int
    # Whether many training rows get no mean unless their folds come from their row numbers.
    needs_row_numbers: bool
    # The salts of `_row_keys`. None, in models saved before format 3, stands for 0, 1, 2, ...
    salts: tuple[int, ...] | None
    # None for predictions, which use all folds. For training rows, the sorted keys of the rows
    # whose folds come from their row numbers, of which there may be none. It is not saved.
    repeated_keys: Array | None = None

    @classmethod
    def fit(
        cls,
        groupings: dict[int, Grouping],
        encoded: Array,
        Y: Array,
        *,
        weights: Array,
        row_numbers: Array,
        salts: tuple[int, ...],
        seed: int,
        input_names: Names,
        output_names: tuple[str, ...],
    ) -> tuple[Self, Self]:
        """Return the means to keep, and the means for the training rows of the current fit.

        The first have folds that depend on X alone. The second also use row numbers, and so hold
        only for the table from which the sample was drawn, in its present order.

        `groupings` is indexed by the position of the input column. `encoded` holds the n sampled
        rows after encoding, `Y` is n × outputs, and `row_numbers` are their numbers in the table.
        """
        keys = _row_keys(encoded, [grouping.group_of_row for grouping in groupings.values()], salts)
        repeated_keys = _keys_to_split(keys, Y)
        folds_by_key = Splitter(N_FOLDS, seed).by_hash(keys)
        folds_by_number = _assign_folds(keys, row_numbers, repeated_keys, seed)
        weights = weights / weights.mean()

        tables_by_key = []
        tables_by_number = []
        needs_row_numbers = False
        for position, grouping in groupings.items():
            isolated_by_key = _isolated_share(grouping, folds_by_key)
            isolated_by_number = _isolated_share(grouping, folds_by_number)
            if isolated_by_key - isolated_by_number > _MAX_EXTRA_ISOLATED_SHARE:
                needs_row_numbers = True
            if isolated_by_number < _MAX_ISOLATED_SHARE:
                tables_by_key.append(_table_of_means(grouping, folds_by_key, Y, weights))
                tables_by_number.append(_table_of_means(grouping, folds_by_number, Y, weights))
            else:
                # A model that sees only zeros in training must see zeros in prediction too.
                _warn_of_duplicates(column_name(position, input_names))
                zeros = np.zeros((N_FOLDS + 1, grouping.n_groups + 1, Y.shape[1]))
                tables_by_key.append(zeros)
                tables_by_number.append(zeros)

        means = cls(
            input_positions=tuple(groupings),
            output_names=output_names,
            tables=tuple(tables_by_key),
            seed=seed,
            needs_row_numbers=needs_row_numbers,
            salts=salts,
        )
        return means, replace(means, tables=tuple(tables_by_number), repeated_keys=repeated_keys)

    def out_of_fold(self) -> Self:
        """Return the means for the training rows of a later fit, whose folds depend on X alone."""
        return replace(self, repeated_keys=np.empty(0, np.uint64))

    def __call__(self, groups: list[Array], encoded: Array, row_numbers: Array | None) -> Array:
        """Return n × (inputs × outputs) means, given each row's group in each input column.

        Training rows find their folds from `encoded`, their other encoded columns, and from their
        `row_numbers`.
        """
        # The entry after the last fold leaves out no rows.
        folds: Array | int = N_FOLDS
        if self.repeated_keys is not None:
            keys = _row_keys(encoded, groups, self.salts)
            folds = _assign_folds(keys, row_numbers, self.repeated_keys, self.seed)
        pairs = zip(self.tables, groups, strict=True)
        return np.hstack([table[folds, group_of_row] for table, group_of_row in pairs])


def columns_to_average(y: Matrix, targets: Targets) -> tuple[Array, tuple[str, ...]]:
    """Return the n × k matrix whose group means are taken, and a name for each of its columns.

    It holds the first few outputs of a numeric y, or indicators of the most frequent classes.
    """
    Y, classes = targets.responses(y)
    if classes is not None:
        return _class_indicators(Y, classes)
    Y = Y[:, :_MAX_OUTPUTS]
    if Y.shape[1] == 1:
        return Y, ("mean",)
    names = targets.names or range(Y.shape[1])
    return Y, tuple(f"mean_{name}" for name in names[:_MAX_OUTPUTS])


def _class_indicators(Y: scipy.sparse.csr_array, classes: Classes) -> tuple[Array, tuple[str, ...]]:
    """Return the columns of a one-hot Y for the most frequent classes, and their names."""
    most_frequent = np.argsort(-Y.sum(axis=0), kind="stable")[:_MAX_OUTPUTS]
    chosen = np.sort(most_frequent)
    if len(classes) == 2:
        # The two shares add up to 1, so the second is enough.
        chosen = chosen[1:]
    return dense(Y[:, chosen]), tuple(f"share_{classes[position]}" for position in chosen)


def _row_keys(encoded: Array, groups: list[Array], salts: tuple[int, ...] | None) -> Array:
    """Return a 64-bit hash of each row's encoded values and groups.

    The hash is the sum of value × multiplier modulo 2⁶⁴. There is a salt for each encoded column,
    and then for each array of groups, and it determines that term's odd pseudo-random multiplier.
    """
    # Rounding to float32 hides last bits that depend on the file or the machine. Adding zero turns
    # -0.0 into 0.0.
    bits = (encoded.astype(np.float32) + np.float32(0)).view(np.uint32)
    n_columns = bits.shape[1]
    salt_array = np.array(salts or range(n_columns + len(groups)))
    multipliers = hash_integers(salt_array, 0) | np.uint64(1)
    keys = np.einsum("ij,j->i", bits, multipliers[:n_columns], dtype=np.uint64)
    for group_of_row, multiplier in zip(groups, multipliers[n_columns:], strict=True):
        keys += group_of_row.astype(np.uint64) * multiplier
    return keys


def _keys_to_split(keys: Array, Y: Array) -> Array:
    """Return the sorted keys whose rows are to be spread over the folds by their row numbers.

    These are the keys that repeat, unless their rows are duplicates in y too. A duplicate in
    another fold would leak a row's own y.
    """
    if are_duplicates(keys, Y):
        return np.empty(0, keys.dtype)
    distinct, counts = np.unique_counts(keys)
    return np.sort(distinct[counts > 1])


def _assign_folds(keys: Array, row_numbers: Array | None, repeated_keys: Array, seed: int) -> Array:
    """Return each row's fold: by its row number if its key is in `repeated_keys`, else by key."""
    if len(repeated_keys):
        assert row_numbers is not None
        # Leaving out the last key keeps every index in range.
        is_repeated = repeated_keys[np.searchsorted(repeated_keys[:-1], keys)] == keys
        keys = np.where(is_repeated, row_numbers.astype(np.uint64), keys)
    return Splitter(N_FOLDS, seed).by_hash(keys)


def _isolated_share(grouping: Grouping, folds: Array) -> float:
    """Return the share of the rows whose group lies wholly in their own fold."""
    groups = grouping.group_of_row
    group_and_fold = groups * N_FOLDS + folds
    n_in_group = np.bincount(groups)[groups]
    n_in_group_and_fold = np.bincount(group_and_fold)[group_and_fold]
    return float(np.mean(n_in_group_and_fold == n_in_group))


def _warn_of_duplicates(label: str) -> None:
    warn(
        f"The rows of each category of {label} look like copies of one row, so the column gets "
        "no target means, which would give each row its own y. If new rows will have these same "
        "categories, look their y up directly."
    )


def _table_of_means(grouping: Grouping, folds: Array, Y: Array, weights: Array) -> Array:
    """Return one input's entry of `TargetMeans.tables`.

    Clipping, centring and scaling are repeated for each fold, so nothing of its y leaks in.
    """
    table = []
    # No row is in the fold numbered N_FOLDS, so the last entry uses them all.
    for left_out_fold in range(N_FOLDS + 1):
        is_used = folds != left_out_fold
        groups = grouping.group_of_row[is_used]
        table.append(_standardised_means(groups, grouping.n_groups, Y[is_used], weights[is_used]))
    return np.array(table)


def _standardised_means(groups: Array, n_groups: int, Y: Array, weights: Array) -> Array:
    """Return soft_clip(m_g / s), as (n_groups + 1) × outputs.

    m_g = Σ w (y - ȳ) / (Σ w + _PRIOR_STRENGTH), summed over the rows of group g, and s is the
    weighted root mean square of m over all rows.
    """
    if not weights.any():
        return np.zeros((n_groups + 1, Y.shape[1]))
    deviations = _centre_targets(Y, weights)
    group_weights = np.bincount(groups, weights, minlength=n_groups + 1)
    group_sums = np.transpose(
        [np.bincount(groups, weights * output, minlength=n_groups + 1) for output in deviations.T]
    )
    means = group_sums / (group_weights[:, None] + _PRIOR_STRENGTH)
    # Values without a group get the overall mean, which is 0.
    means[-1] = 0
    # The mean of a single row would reveal its y in a saved model.
    group_sizes = np.bincount(groups, minlength=n_groups + 1)
    means[group_sizes == 1] = 0

    std = np.sqrt(group_weights @ np.square(means) / weights.sum())
    return soft_clip(means / np.where(std > _MIN_STD_OF_MEANS, std, np.inf))


def _centre_targets(Y: Array, weights: Array) -> Array:
    """Return Y with its outliers clipped, each column rescaled, and its weighted mean removed."""
    centred = clip_outliers(Y, tail=_OUTLIER_QUANTILE)
    # Subtracting one of the rows makes a constant target exactly zero. Subtracting its mean would
    # leave rounding error, which the next step would scale up.
    centred -= centred[0].copy()
    centred /= np.maximum(np.abs(centred).max(axis=0), np.finfo(float).tiny)
    centred -= np.average(centred, axis=0, weights=weights)
    return centred
