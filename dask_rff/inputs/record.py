"""`Record`: one row that was given as a dict, as a server gets it.

Making a table of it would take far longer than the prediction. So it keeps its Python values, which
the encoders read directly if they are plain numbers, dates or known categories. Any other value
becomes an Arrow column of one row, and is read as it would be in a table.
"""

import datetime
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.raw import RawRows, column_of
from dask_rff.utils.arrays import Data
from dask_rff.utils.caching import cached_property

_SCALAR_TYPES = (str, int, float, type(None), datetime.date, np.generic, type(pd.NA))


class Record(RawRows):
    """Raw rows of which there is one. Its Arrow columns are made only if they are asked for."""

    values: Sequence[object]

    def __init__(self, values: Sequence[object]) -> None:
        # The base class is frozen, so plain assignment would raise.
        vars(self).update(values=values, n_rows=1)

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.values)

    @cached_property
    def columns(self) -> tuple[pa.Array, ...]:
        return tuple(map(column_of, self.values))


def as_record(X: Data, names: Sequence[str]) -> Record | None:
    """Return X as a record if it is a dict, alone or in a list, with a scalar for each name."""
    row = X[0] if type(X) is list and len(X) == 1 else X
    # A sparse DOK matrix is a Mapping too, but has a shape.
    if not isinstance(row, Mapping) or hasattr(row, "shape"):
        return None
    if not all(name in row for name in names):
        return None
    values = [row[name] for name in names]
    return Record(values) if all(isinstance(value, _SCALAR_TYPES) for value in values) else None
