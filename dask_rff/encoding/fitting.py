"""Fitting an `Encoding` to a random sample of a table's rows.

`EncoderSettings` holds the validated arguments of a `TableEncoder`. It says which rows it needs
(`draw`), and fits the encoding once the engine has read them (`fit`). `estimator.py` calls both.
"""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from dask_rff.encoding.census import Census
from dask_rff.encoding.column_choice import fit_column
from dask_rff.encoding.column_values import infer_format
from dask_rff.encoding.means import Grouping, TargetMeans, columns_to_average
from dask_rff.encoding.table import Encoding
from dask_rff.engine.rows import Rows, checked_weights
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, locating_row_errors
from dask_rff.inputs.frames import count_text_columns
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.opening import Input, holds_text
from dask_rff.inputs.raw import RawRows
from dask_rff.numerics.targets import Targets
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Matrix, Names, column_name

# The number of column names that an error message lists, to keep it readable.
_MAX_NAMES_LISTED = 30
# The same for columns that are listed with the reason why they were dropped.
_MAX_REASONS_LISTED = 10


class EncoderArguments(Protocol):
    """The constructor arguments of a `TableEncoder`, as the user gave them."""

    categorical: Any
    max_categories: int
    target_means: bool
    sample_size: int
    random_state: Any


class FittedEncodings(NamedTuple):
    """The two results of one fit. They are the same unless there are target means."""

    # What the encoder keeps, for predictions and for later fits.
    reusable: Encoding
    # For the table that was sampled, in its present order. Its target means are out of fold.
    for_training: Encoding


@dataclass(frozen=True)
class EncoderSettings:
    """The arguments of a `TableEncoder`, validated against the columns of X."""

    names: Names
    # The positions of the columns that were declared categorical.
    categorical: frozenset[int]
    max_categories: int
    target_means: bool
    sample_size: int
    seed: int
    # A generous estimate of the number of encoded columns, to plan memory before any row is read.
    estimated_width: int
    # If X comes from a text file, the format in which it wrote each column, by position.
    file_formats: dict[int, ColumnFormat]
    # Whether all columns may be dropped, since the caller may yet encode some of them as free text.
    allows_no_features: bool = False

    @classmethod
    def validate(cls, encoder: EncoderArguments, X: Input) -> Self:
        """Check the arguments against the names and types of X's columns. No row is read."""
        n_columns = X.values.shape[1]
        max_categories = arguments.integer("max_categories", encoder.max_categories)
        categorical = _categorical_positions(encoder.categorical, X.names, n_columns)
        target_means = arguments.flag("target_means", encoder.target_means)

        n_categorical = min(count_text_columns(X.values) + len(categorical), n_columns)
        estimated_width = n_columns + n_categorical * (max_categories - 1)
        if target_means:
            estimated_width += n_columns

        formats_by_name = X.table_format.column_formats if X.table_format else {}
        file_formats = {
            position: formats_by_name[name]
            for position, name in enumerate(X.names or ())
            if name in formats_by_name
        }
        return cls(
            names=X.names,
            categorical=categorical,
            max_categories=max_categories,
            target_means=target_means,
            sample_size=arguments.integer("sample_size", encoder.sample_size),
            seed=arguments.seed(encoder.random_state),
            estimated_width=estimated_width,
            file_formats=file_formats,
        )

    @property
    def draw(self) -> RowDraw:
        """The random rows that `fit` needs. Only target means need their y and weights."""
        input_names = EVERY_INPUT if self.target_means else ("X",)
        return RowDraw(self.sample_size, self.seed, input_names, census=Census.of)

    def fit(self, sample: Sample, targets: Targets | None) -> FittedEncodings:
        """Fit to a sample that includes the rows of `draw`.

        `targets` says whether y holds labels or numbers. If it is None, text counts as labels.
        """
        # Sorted, so that an error names the first bad cell of the sample.
        row_numbers = np.sort(sample.row_numbers_of(self.draw))
        inputs = sample.raw(row_numbers, self.draw.names)
        with locating_row_errors(row_numbers):
            encoding = self._fit_columns(inputs["X"], sample.census)
            if not self.target_means:
                return FittedEncodings(encoding, encoding)

            if targets is None:
                targets = Targets(labels=holds_text(inputs["y"]))
            targets = replace(targets, names=sample.dataset.target_names)
            weights = checked_weights(inputs.get("sample_weight", np.ones(len(row_numbers))))
            rows = Rows(inputs["X"], inputs["y"], weights)
            return self._add_target_means(encoding, rows, row_numbers, targets)

    def _fit_columns(self, X: Matrix, census: Census | None) -> Encoding:
        """Fit an encoder to each sampled column, plus any rare values that the census adds."""
        rows = RawRows.of(X)
        encoders = []
        for position, values in enumerate(rows.columns):
            if census is not None:
                values = census.extend_sample(position, values)
            label = column_name(position, self.names)
            column_format = None
            if position not in self.categorical:
                column_format = infer_format(values, label, self.file_formats.get(position))
            encoder = fit_column(
                values,
                label,
                column_format,
                max_categories=self.max_categories,
                with_groups=self.target_means,
            )
            encoders.append(encoder)

        encoding = Encoding(tuple(encoders), self.names)
        if not self.allows_no_features:
            require_columns(encoding, rows.n_rows)
        return encoding

    def _add_target_means(
        self, encoding: Encoding, rows: Rows, row_numbers: Array, targets: Targets
    ) -> FittedEncodings:
        """Fit target means for each column that has groups: categories, or values that repeat."""
        encoded, groups_by_input = encoding.encode_without_means(rows.X)
        if not groups_by_input:
            return FittedEncodings(encoding, encoding)
        groupings = {
            position: Grouping(group_of_row, encoding.columns[position].n_groups)
            for position, group_of_row in groups_by_input.items()
        }
        Y, output_names = columns_to_average(rows.y, targets)
        reusable_means, training_means = TargetMeans.fit(
            groupings,
            encoded,
            Y,
            weights=rows.weights_or_ones(),
            row_numbers=row_numbers,
            salts=_hash_salts(encoding, list(groupings)),
            seed=self.seed,
            input_names=self.names,
            output_names=output_names,
        )
        return FittedEncodings(
            reusable=replace(encoding, means=reusable_means),
            for_training=replace(encoding, means=training_means),
        )


def _hash_salts(encoding: Encoding, inputs_with_groups: list[int]) -> tuple[int, ...]:
    """Return a distinct integer for each encoded column, and then for each input with groups.

    Rows are hashed into folds with them. They follow the canonical order of the columns, so that
    reordering a table's columns does not change the folds.
    """
    rank_of_input = {
        position: rank for (position, _), rank in zip(encoding.sources, encoding.ranks, strict=True)
    }
    group_salts = [encoding.width + rank_of_input[position] for position in inputs_with_groups]
    return (*encoding.ranks, *group_salts)


def _categorical_positions(categorical: Any, names: Names, n_columns: int) -> frozenset[int]:
    """Return the positions of the columns that the user listed. A name wins over a position."""
    if categorical is None:
        return frozenset()
    if np.ndim(categorical) != 1:
        raise TypeError(f"categorical must be a list of column names, got {categorical!r}.")
    positions = set()
    for column in categorical:
        is_integer = isinstance(column, Integral) and not isinstance(column, bool)
        if names is not None and str(column) in names:
            positions.add(names.index(str(column)))
        elif is_integer and 0 <= column < n_columns:
            positions.add(int(column))
        else:
            if names is None:
                available = f"numbered 0 to {n_columns - 1}"
            else:
                available = str(list(names[:_MAX_NAMES_LISTED]))
            raise ValueError(f"categorical names {column!r}, but the columns of X are {available}.")
    return frozenset(positions)


def require_columns(encoding: Encoding, n_rows: int) -> None:
    """Raise if every column was dropped, with the reasons. `n_rows` is the size of the sample."""
    if encoding.width > 0:
        return
    reasons = "; ".join(
        f"{column_name(position, encoding.names)}: {encoder.describe()}"
        for position, encoder in enumerate(encoding.columns[:_MAX_REASONS_LISTED])
    )
    raise ValueError(
        f"No column of X can be used, judging by n_samples={n_rows:,} rows ({reasons}). Give "
        "more rows, or other columns."
    )
