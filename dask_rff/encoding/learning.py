"""Fitting an encoding to a sample of a table's rows."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from dask_rff.encoding.cells import spelling_of
from dask_rff.encoding.census import Census
from dask_rff.encoding.deciding import learn_column
from dask_rff.encoding.means import TargetMeans, responses
from dask_rff.encoding.table import Encoding
from dask_rff.engine.rows import Rows, checked_weights
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, placing_errors
from dask_rff.inputs.frames import count_text_columns
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.opening import Input, holds_text
from dask_rff.inputs.raw import RawRows
from dask_rff.numerics.targets import Targets
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Matrix, Names, column_name


@dataclass(frozen=True)
class Settings:
    """The arguments of a `TableEncoder`, checked against the columns of X."""

    names: Names
    # The positions of the columns that were declared categorical.
    categorical: frozenset[int]
    max_categories: int
    target_means: bool
    sample_size: int
    seed: int
    # A generous guess at the number of encoded columns, for planning before any row is read.
    likely_width: int
    # How the file wrote each column, by its position, if X comes from a file.
    in_file: dict[int, Spelling]
    # Whether free text may yet be learnt, so that a table of nothing else is no error.
    awaits_words: bool = False

    @classmethod
    def checked(cls, encoder: Any, X: Input) -> Self:
        n_columns, most = (
            X.values.shape[1],
            arguments.integer("max_categories", encoder.max_categories),
        )
        categorical = _positions(encoder.categorical, X.names, n_columns)
        target_means = arguments.flag("target_means", encoder.target_means)
        n_text = min(count_text_columns(X.values) + len(categorical), n_columns)
        read = X.reading.spellings if X.reading else {}
        return cls(
            X.names,
            categorical,
            most,
            target_means,
            arguments.integer("sample_size", encoder.sample_size),
            arguments.seed(encoder.random_state),
            n_columns * (1 + target_means) + n_text * (most - 1),
            {i: read[name] for i, name in enumerate(X.names or ()) if name in read},
        )

    @property
    def draw(self) -> RowDraw:
        names = EVERY_INPUT if self.target_means else ("X",)
        return RowDraw(self.sample_size, self.seed, names, census=Census.of)

    def learn(self, sample: Sample, targets: Targets | None) -> tuple[Encoding, Encoding]:
        """Return the encoding to keep, and that for fitting the rows that the sample came from."""
        # In order, so that an error names the first cell at fault.
        numbers = np.sort(sample.numbers_of(self.draw))
        taken = sample.raw(numbers, self.draw.names)
        with placing_errors(numbers):
            encoding = self._without_means(taken["X"], sample.census)
            if not self.target_means:
                return encoding, encoding
            targets = targets or Targets(labels=holds_text(taken["y"]))
            weights = checked_weights(taken.get("sample_weight", np.ones(len(numbers))))
            rows, named = Rows(taken["X"], taken["y"], weights), sample.dataset.outputs
            return self._with_means(encoding, rows, numbers, replace(targets, names=named))

    def _without_means(self, X: Matrix, census: Census | None) -> Encoding:
        rows = RawRows.of(X)
        whole = (census.completed(i, c) if census else c for i, c in enumerate(rows.columns))
        columns = tuple(
            learn_column(
                values,
                label := column_name(i, self.names),
                None if i in self.categorical else spelling_of(values, label, self.in_file.get(i)),
                most_levels=self.max_categories,
                grouped=self.target_means,
            )
            for i, values in enumerate(whole)
        )
        encoding = Encoding(columns, self.names)
        if not self.awaits_words:
            require_columns(encoding, rows.n_rows)
        return encoding

    def _with_means(
        self, encoding: Encoding, sample: Rows, row_numbers: Array, targets: Targets
    ) -> tuple[Encoding, Encoding]:
        encoded, codes = encoding.without_means(sample.X)
        groups = {i: (own, encoding.columns[i].n_groups) for i, own in codes.items()}
        if not groups:
            return encoding, encoding
        outputs, weights = responses(sample.y, targets), sample.weights_or_ones()
        rank_of = dict(zip((i for i, _ in encoding.sources), encoding.ranks, strict=True))
        salts = (*encoding.ranks, *(encoding.width + rank_of[i] for i in groups))
        kept, own = TargetMeans.learn(
            groups, encoded, salts, row_numbers, outputs, weights, self.seed, self.names
        )
        return replace(encoding, means=kept), replace(encoding, means=own)


def _positions(categorical: Any, names: Names, n_columns: int) -> frozenset[int]:
    """Return where the columns stand that are listed by name or by position."""
    if categorical is None:
        return frozenset()
    if np.ndim(categorical) != 1:
        raise TypeError(f"categorical must be a list of column names, got {categorical!r}.")
    positions = set()
    for column in categorical:
        is_position = isinstance(column, Integral) and not isinstance(column, bool)
        if names is not None and str(column) in names:
            positions.add(names.index(str(column)))
        elif is_position and 0 <= column < n_columns:
            positions.add(int(column))
        else:
            own = f"numbered 0 to {n_columns - 1}" if names is None else list(names[:30])
            raise ValueError(f"categorical names {column!r}, but the columns of X are {own}.")
    return frozenset(positions)


def require_columns(encoding: Encoding, n_rows: int) -> None:
    if encoding.width == 0:
        first = enumerate(encoding.columns[:10])
        reasons = "; ".join(f"{column_name(i, encoding.names)}: {c.describe()}" for i, c in first)
        raise ValueError(
            f"No column of X can be used, judging by n_samples={n_rows:,} rows ({reasons}). Give "
            "more rows, or other columns."
        )
