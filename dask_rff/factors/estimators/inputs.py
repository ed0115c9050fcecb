"""Opening the Y of a factorisation: its layer, its batches, and its columns by name."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_rff.inputs.annotated import is_annotated, open_annotated, require_counts
from dask_rff.inputs.frames import is_frame
from dask_rff.inputs.opening import Input, as_frame, open_vector
from dask_rff.utils.arrays import Array, Data, Matrix, Names

# A model holds an effect for each batch and column, and coefficients for each slide.
MAX_BATCHES = 1000
# NumPy's kinds of booleans, numbers, objects, strings and dates.
_LABEL_KINDS = "biufOUSTM"


class Batches(NamedTuple):
    """The distinct labels, and each row's position among them."""

    labels: Array
    codes: Input


class ColumnMatch(NamedTuple):
    """The columns that new rows share with a fit, in the order of the new rows."""

    # Their positions in the new rows, or None if they are all of its columns.
    given: Array | None
    # Their positions in the fit.
    fitted: Array

    def take(self, y: Matrix) -> Matrix:
        return y if self.given is None else y[:, self.given]


def split_batch(table: Data, batch: Data) -> tuple[Data, Data]:
    """If `batch` names a column of a table or of an AnnData's `obs`, take that column out."""
    if not isinstance(batch, str):
        return table, batch
    if is_annotated(table):
        return table, open_annotated(table).column(batch).to_numpy()
    frame = as_frame(table)
    if is_frame(frame) and batch in frame.columns:
        return frame.drop(columns=batch), frame[batch]
    return table, batch


def select_layer(Y: Data, layer: str | None, *, needs_counts: bool) -> Data:
    """Return an AnnData's matrix with its names, and any other Y as it is."""
    if not is_annotated(Y):
        if layer is not None:
            raise ValueError(f"layer={layer!r} needs an AnnData or an .h5ad file.")
        return Y
    annotated = open_annotated(Y, layer)
    if needs_counts:
        require_counts(annotated)
    return Input(annotated.values, annotated.names)


def open_batches(batch: Data) -> Batches:
    """Read every row's label, and number the distinct ones in sorted order."""
    opened = open_vector(batch, "batch", _LABEL_KINDS)
    codes, labels = pd.factorize(np.asarray(opened.values), sort=True)
    if (codes < 0).any():
        raise ValueError(f"batch is missing in row {np.argmax(codes < 0)}. Give it a label.")
    if len(labels) > MAX_BATCHES:
        raise ValueError(f"batch has {len(labels):,} different labels, of at most {MAX_BATCHES:,}.")
    # A saved model holds only numbers and text.
    plain_labels = [
        label if isinstance(label, int | float) else str(label) for label in pd.Index(labels)
    ]
    return Batches(np.array(plain_labels, object), replace(opened, values=codes.astype(np.int16)))


def positions_by_name(names: tuple[str, ...], among: tuple[str, ...]) -> Array:
    """Return each name's position, or -1. Repeats of a name pair in their order."""

    def with_occurrences(labels: tuple[str, ...]) -> pd.MultiIndex:
        series = pd.Series(labels, dtype=object)
        return pd.MultiIndex.from_arrays([series, series.groupby(series).cumcount()])

    return with_occurrences(among).get_indexer(with_occurrences(names))


def match_columns(given: Names, width: int, fitted: Names, n_fitted: int) -> ColumnMatch:
    """Pair the columns by name if both sides have names, and otherwise by position."""
    if given is None or fitted is None or given == fitted:
        if width != n_fitted:
            raise ValueError(f"Y has {width:,} columns, but the model has {n_fitted:,} outputs.")
        return ColumnMatch(None, np.arange(n_fitted))
    positions = positions_by_name(given, among=fitted)
    is_known = positions >= 0
    if not is_known.any():
        raise ValueError(f"Y has none of the model's columns, such as {fitted[0]!r}.")
    return ColumnMatch(None if is_known.all() else np.flatnonzero(is_known), positions[is_known])
