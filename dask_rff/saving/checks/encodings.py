"""Load-time checks of a table's encoding, and of the text formats in which its columns are parsed.

Each function is registered for a class (see `base.py`), and raises ValueError unless an object that
was read from a file satisfies the invariants on which that class relies.
"""

import re
import zoneinfo

import numpy as np

from dask_rff.encoding.categorical_column import CategoricalColumn
from dask_rff.encoding.date_column import DateColumn
from dask_rff.encoding.means import N_FOLDS, TargetMeans
from dask_rff.encoding.numeric_column import NumericColumn
from dask_rff.encoding.scaling import NumericScaler
from dask_rff.encoding.table import Encoding
from dask_rff.encoding.words import N_HASHES, TextColumn
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.grammar.dates import ORDERS
from dask_rff.saving.checks.base import (
    entry_check,
    layout_check,
    require,
    require_array,
    require_optional_array,
    require_positions,
    require_positive,
)


@layout_check(ColumnFormat)
def _check_column_format(column_format: ColumnFormat) -> None:
    """A date's style is an order such as "dmy" or a strptime format. Others have one character."""
    style = column_format.style
    if column_format.kind == "date":
        is_known_style = style in ("", *ORDERS) or "%" in style
        is_known_zone = column_format.unit in ("", "UTC")
        require(is_known_style and is_known_zone, f"{column_format} is not a known date format")
    else:
        require(len(style) <= 1, f"{column_format} has an unknown style")


@layout_check(NumericScaler)
def _check_scaler(scaler: NumericScaler) -> None:
    """Require finite parameters, and one rank for each knot."""
    require_positive("the standard deviation of a column", scaler.std)
    knots, ranks = scaler.knots
    require(len(knots) == len(ranks) > 0, "the knots of a column and their ranks do not match")
    require(np.isfinite([scaler.mean, *knots, *ranks]).all(), "a column's scale is not finite")


@layout_check(NumericColumn)
def _check_numeric_column(column: NumericColumn) -> None:
    """Require a numeric format and, if values have target means, at least one such value."""
    require(column.column_format.family == "number", "a numeric column has another type's format")
    if column.group_values is not None:
        [n_values] = require_array("the repeated values", column.group_values, (None,))
        require(n_values > 0, "a column has no repeated values")


@layout_check(DateColumn)
def _check_date_column(column: DateColumn) -> None:
    """Require a date format, some feature and, if days have target means, at least one such day."""
    require(column.column_format.family == "date", "a date column has another type's format")
    require(column.suffixes, "a date column gives no features")
    if column.zone is not None:
        is_offset = re.fullmatch(r"[-+]([01]\d|2[0-3]):[0-5]\d", column.zone)
        is_known = is_offset or column.zone in zoneinfo.available_timezones()
        require(is_known, f"the time zone {column.zone!r} is unknown")
    if column.group_days is not None:
        [n_days] = require_array("the repeated days", column.group_days, (None,))
        require(n_days > 0, "a column has no repeated days")


@layout_check(CategoricalColumn)
def _check_categorical_column(column: CategoricalColumn) -> None:
    """Categories with indicators are among the stored ones, and those among the non-singletons."""
    n_storable = column.n_seen - column.n_singletons
    are_nested = 1 <= column.n_indicators <= len(column.categories) <= n_storable
    require(are_nested and column.n_singletons >= 0, "a column's counts of categories disagree")
    require(0 <= column.coverage <= 1, "the coverage of a column's categories is not in [0, 1]")
    require_optional_array("the hashes of categories", column.other_hashes, (None,), "iu")


@layout_check(TextColumn)
def _check_text_column(column: TextColumn) -> None:
    """Require a hash, an inverse document frequency and a row of coefficients for each term."""
    [n_terms] = require_array("the hashes of words", column.hashes, (None,), kinds="iu")
    require_array("the inverse document frequencies", column.idf, (n_terms,))
    require_array("the coefficients of words", column.coef, (n_terms, None))
    require(column.coef.size > 0, "a text column has no words")
    require(column.terms in ("words", "characters"), f"the terms {column.terms!r} are unknown")


@entry_check(TextColumn)
def _check_word_hashes(column: TextColumn) -> None:
    """Terms are found by binary search, so the hashes must be increasing and in range."""
    hashes = column.hashes
    is_increasing = (hashes[1:] > hashes[:-1]).all()
    is_in_range = 0 <= hashes[0] <= hashes[-1] < N_HASHES
    require(is_increasing and is_in_range, "word hashes are out of order or out of range")


@layout_check(TargetMeans)
def _check_target_means(means: TargetMeans) -> None:
    """Check what needs no knowledge of the columns. `_check_encoding` checks the tables' shapes."""
    require(len(means.input_positions) == len(means.tables) > 0, "target means lack a table")
    require(means.output_names, "target means have no outputs")
    require(means.seed >= 0, "a seed is negative")
    require(all(salt >= 0 for salt in means.salts or ()), "a hash salt is negative")


@layout_check(Encoding)
def _check_encoding(encoding: Encoding) -> None:
    """Require some feature, and names and target means that match the columns."""
    columns = encoding.columns
    if encoding.names is not None:
        require(len(encoding.names) == len(columns), "the columns and their names do not match")
    n_features = sum(len(column.suffixes) for column in columns)

    means = encoding.means
    if means is not None:
        require_positions("a column with target means", means.input_positions, len(columns))
        for position, table in zip(means.input_positions, means.tables, strict=True):
            n_groups = columns[position].n_groups
            require(n_groups > 0, "a column without groups has target means")
            shape = (N_FOLDS + 1, n_groups + 1, len(means.output_names))
            require_array("a table of target means", table, shape)
        if means.salts is not None:
            n_salts = n_features + len(means.input_positions)
            require(len(means.salts) == n_salts, "the hash salts do not match the columns")
    require(n_features > 0, "an encoding gives no features")
