"""What goes with X into a pass: y, as numbers or labels, and the weights."""

from itertools import pairwise
from typing import Any

import numpy as np
from dask.base import is_dask_collection

from dask_rff.accumulate.labels import check_classes
from dask_rff.accumulate.responses import Encoding
from dask_rff.arrays import Array, Data, Labels
from dask_rff.engine.columns import feature_names
from dask_rff.engine.inputs import Source, holds_text, open_targets, open_vector
from dask_rff.engine.table import Table
from dask_rff.warning import warn


def open_table(given: Data, X: Source, y: Data, sample_weight: Data, labels: Labels) -> Table:
    """`X` is what the user has `given`, opened."""
    check_indexes(X=given, y=y, sample_weight=sample_weight)
    sources = {"X": X, "y": open_targets(y)}
    if sample_weight is not None:
        sources["sample_weight"] = open_vector(sample_weight, "sample_weight")
    return Table(sources, labels, outputs=tuple(feature_names(y, None) or ()) or None)


def check_indexes(**inputs: Data) -> None:
    """Warn if pandas inputs of one length label their rows differently."""
    indexes = [
        (name, data.index)
        for name, data in inputs.items()
        if hasattr(data, "iloc") and not is_dask_collection(data)
    ]
    for (first, index), (name, other) in pairwise(indexes):
        if len(index) == len(other) and not index.equals(other):
            warn(
                f"{first} and {name} have different pandas indexes, and their rows are paired by "
                f"position. Reorder with {name}.loc[{first}.index], or pass {name}.to_numpy()."
            )


def output_order(known: Labels, given: Labels) -> Array | None:
    """Return where each known output stands among those given, or None to pair by position."""
    if known is None or given is None or known == given:
        return None
    if len(set(known)) < len(known) or sorted(known) != sorted(given):
        raise ValueError(
            f"The columns of y differ: {list(known)} and {list(given)}. Give them the same names, "
            "or pass bare values to pair them by position."
        )
    return np.argsort(given)[np.argsort(np.argsort(known))]


def choose_encoding(y: Source, classes: Any) -> Encoding:
    """Labels for text or where `classes` is given, and numbers otherwise."""
    if classes is None and not holds_text(y):
        return Encoding(labels=False)
    if y.shape[1:] not in ((), (1,)):
        raise ValueError(f"Labels must be one column: y should be a 1d array, got shape {y.shape}.")
    found = classes is None or (isinstance(classes, str) and classes == "auto")
    return Encoding(labels=True, classes=None if found else check_classes(classes))


def require_weight(total: float) -> None:
    if total <= 0:
        raise ValueError(
            "There is nothing to use: X has no rows, or every sample weight is zero. At least "
            "one row needs a positive weight."
        )
