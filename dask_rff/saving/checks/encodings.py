"""Checks of a loaded encoding, and of how a table was read."""

import numpy as np

from dask_rff.encoding.columns import Dates, Levels, Numbers, Scale
from dask_rff.encoding.means import N_FOLDS, TargetMeans
from dask_rff.encoding.table import Encoding
from dask_rff.encoding.words import N_HASHES, Words
from dask_rff.inputs.grammar.dates import ORDERS
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.saving.checks.base import (
    entries_of,
    layout_of,
    require,
    require_array,
    require_positions,
    require_positive,
)
from dask_rff.tabular.columns.codes import Coded, possible_parts


@layout_of(Spelling)
def _spelling(spelling: Spelling) -> None:
    style = spelling.style
    if spelling.kind == "date":
        is_known = style in ("", *ORDERS) or "%" in style
        require(is_known and spelling.unit in ("", "UTC"), f"{spelling} is no form of dates")
    else:
        require(len(style) <= 1, f"{spelling} has an unknown style")


@layout_of(Scale)
def _scale(scale: Scale) -> None:
    require_positive("the deviation of a column", scale.deviation)
    values, ranks = scale.knots
    require(len(values) == len(ranks) > 0, "the knots of a column and their ranks do not match")
    require(np.isfinite([scale.mean, *values, *ranks]).all(), "a column's scale is not finite")


@layout_of(Numbers)
def _numbers(column: Numbers) -> None:
    require(column.spelling.family == "number", "a column of numbers is spelt as another type")
    if column.repeated is not None:
        [n_values] = require_array("the repeated values", column.repeated, (None,))
        require(n_values, "a column has no repeated values")


@layout_of(Dates)
def _dates(column: Dates) -> None:
    require(column.spelling.family == "date", "a column of dates is spelt as another type")
    require(column.suffixes, "a column of dates gives no features")
    if column.days is not None:
        [n_days] = require_array("the repeated days", column.days, (None,))
        require(n_days, "a column has no repeated days")


@layout_of(Levels)
def _levels(column: Levels) -> None:
    is_counted = 1 <= column.n_marked <= len(column.levels) <= column.n_seen - column.n_singletons
    require(is_counted and column.n_singletons >= 0, "the counts of a column's levels disagree")
    require(0 <= column.coverage <= 1, "the coverage of a column's levels is no share")


@layout_of(Words)
def _words(column: Words) -> None:
    [n_terms] = require_array("the hashes of words", column.hashes, (None,), "iu")
    require_array("the inverse document frequencies", column.rarities, (n_terms,))
    require_array("the coefficients of words", column.coef, (n_terms, None))
    require(column.coef.size, "a column of text has no words")


@entries_of(Words)
def _word_hashes(column: Words) -> None:
    hashes = column.hashes
    is_sorted = (hashes[1:] > hashes[:-1]).all()
    require(is_sorted and 0 <= hashes[0] <= hashes[-1] < N_HASHES, "word hashes are out of order")


@layout_of(TargetMeans)
def _target_means(means: TargetMeans) -> None:
    require(len(means.inputs) == len(means.tables) > 0, "target means lack a table")
    require(means.outputs, "target means have no outputs")
    require(min((means.seed, *(means.salts or ()))) >= 0, "a seed is negative")


@layout_of(Encoding)
def _encoding(encoding: Encoding) -> None:
    columns, means = encoding.columns, encoding.means
    if encoding.names is not None:
        require(len(encoding.names) == len(columns), "the columns and their names do not match")
    if means is not None:
        require_positions("a column with target means", means.inputs, len(columns))
        for position, table in zip(means.inputs, means.tables, strict=True):
            n_groups = columns[position].n_groups
            require(n_groups, "a column without groups has target means")
            shape = N_FOLDS + 1, n_groups + 1, len(means.outputs)
            require_array("a table of target means", table, shape)
        n_hashed = sum(len(column.suffixes) for column in columns) + len(means.inputs)
        require(means.salts is None or len(means.salts) == n_hashed, "a column lacks its salt")
    require(any(column.suffixes for column in columns), "an encoding gives no features")


@layout_of(Coded)
def _coded(encoding: Coded) -> None:
    positions = [position for position, _ in encoding.codes]
    require_positions("a coded column", positions, len(encoding.columns))
    for position, part in encoding.codes:
        require(part in possible_parts(encoding.columns[position]), f"a column has no {part!r}")
    require(positions == sorted(positions), "the codes are out of order")
    require(len(set(encoding.codes)) == len(encoding.codes), "a code is listed twice")
