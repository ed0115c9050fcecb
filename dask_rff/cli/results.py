"""What predict and transform compute, what its columns are called, and writing it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

import dask_rff as rff
from dask_rff.engine.output import write_arrays
from dask_rff.inputs.selection import Selection
from dask_rff.storage.location import Location
from dask_rff.storage.staging import replacing
from dask_rff.storage.tables import is_table_name, is_text_name, table_output, write_draft
from dask_rff.storage.writing import array_output
from dask_rff.utils.arrays import row_slices

_VALUES_AT_ONCE = 2**22
_USUAL_QUANTILES = (0.05, 0.5, 0.95)


def _outputs(model: Any) -> Sequence[Any] | None:
    return model._predictor.targets.names if hasattr(model, "_predictor") else model._names


def _classes(model: Any) -> Sequence[Any] | None:
    return getattr(model, "classes_", None)


@dataclass(frozen=True)
class Result:
    """One thing that a model can compute for each row."""

    method: str
    # The name of its column. Several are told apart by the model's `labels`, or else by number.
    stem: str
    labels: Callable[[Any], Sequence[Any] | None] = lambda model: None

    def is_offered_by(self, model: Any) -> bool:
        return hasattr(model, self.method)

    def compute(self, model: Any, X: Any, **options: Any) -> Any:
        return getattr(model, self.method)(X, **options)

    def names(self, model: Any, shape: tuple[int, ...], **options: Any) -> list[str]:
        if len(shape) == 1:
            return [self.stem]
        labels = self.labels(model)
        fitting = labels if labels is not None and len(labels) == shape[1] else range(shape[1])
        return [f"{self.stem}_{label}" for label in fitting]


class _Deviation(Result):
    def is_offered_by(self, model: Any) -> bool:
        return isinstance(model, rff.KernelRidge)

    def compute(self, model: Any, X: Any, **options: Any) -> Any:
        return model.predict(X, return_std=True)[1]


class _Interval(Result):
    def compute(self, model: Any, X: Any, **options: Any) -> Any:
        bounds = model.predict_interval(X, **options)
        return _flat(np.concatenate([model.predict(X)[..., None], bounds], axis=-1))

    def names(self, model: Any, shape: tuple[int, ...], **options: Any) -> list[str]:
        return _for_each_output(model, ["prediction", "lower", "upper"], shape[1])


class _Quantiles(Result):
    def compute(self, model: Any, X: Any, **options: Any) -> Any:
        return _flat(model.predict_quantiles(X, options.get("quantiles", _USUAL_QUANTILES)))

    def names(self, model: Any, shape: tuple[int, ...], **options: Any) -> list[str]:
        stems = [f"quantile_{level:g}" for level in options.get("quantiles", _USUAL_QUANTILES)]
        return _for_each_output(model, stems, shape[1])


class _Contributions(Result):
    def compute(self, model: Any, X: Any, **options: Any) -> Any:
        shares = rff.contributions(model, X)
        return _flat(shares if shares.ndim == 2 else shares.transpose(0, 2, 1))

    def names(self, model: Any, shape: tuple[int, ...], **options: Any) -> list[str]:
        columns = options["columns"] or range(model.n_features_in_)
        return _for_each_output(model, [f"contribution_{name}" for name in columns], shape[1])


def _flat(values: Any) -> Any:
    return values.reshape(values.shape[0], -1)


def _for_each_output(model: Any, stems: list[str], width: int) -> list[str]:
    if width == len(stems):
        return stems
    labels = _outputs(model) if _classes(model) is None else _classes(model)
    labels = range(width // len(stems)) if labels is None else labels
    return [f"{stem}_{label}" for label in labels for stem in stems]


# The choices of --write, of which the first is the default.
PREDICTIONS = {
    "predict": Result("predict", "prediction", _outputs),
    "predict_proba": Result("predict_proba", "probability", _classes),
    "decision_function": Result("decision_function", "score", _classes),
    "std": _Deviation("predict", "std", _outputs),
    "interval": _Interval("predict_interval", "interval"),
    "quantiles": _Quantiles("predict_quantiles", "quantile"),
    "contributions": _Contributions("predict", "contribution"),
}
TRANSFORMS = {
    "transform": Result("transform", "component"),
    "memberships": Result("memberships", "membership"),
    "clusters": Result("clusters", "cluster"),
}


def write(
    values: Any,
    names: list[str],
    data: Selection,
    output: Location,
    ids: Location | None,
    overwrite: bool,
) -> None:
    """Write the results and any ids, so that either both are replaced or neither is."""
    if not is_table_name(output):
        write_arrays([*([(data.ids, ids)] if ids else []), (values, output)], overwrite)
        return
    table, arrays = table_output(output, overwrite), [array_output(ids, overwrite)] if ids else []
    with replacing([table, *arrays]):
        # The workers store the results side by side, and the driver then copies them in order.
        scratch = table.draft.parent / "results"
        write_arrays([*((data.ids, array.draft) for array in arrays), (values, scratch)], False)
        kept = data.kept(is_text_name(output)) if data.kept else None
        with scratch.open() as stored:
            write_draft(table, _batches(stored, names, kept))


def require_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{repeated} would name both a result and a kept column. Rename that one.")


def _batches(stored: Any, names: list[str], kept: Iterable[pa.Table] | None) -> Iterator[pa.Table]:
    """Yield the stored results a few rows at a time, after the columns that are kept."""
    step, start = max(1, _VALUES_AT_ONCE // max(len(names), 16)), 0
    for carried in kept or [pa.table({"": pa.nulls(stored.shape[0])}).select([])]:
        for rows in row_slices(len(carried), step) or [slice(0, 0)]:
            values = stored[start + rows.start : start + rows.stop].reshape(-1, len(names))
            columns = [_column(column) for column in np.ascontiguousarray(values.T)]
            part = carried.slice(rows.start, len(values))
            yield pa.table([*part.columns, *columns], names=[*part.column_names, *names])
        start += len(carried)
    if start != stored.shape[0]:
        raise ValueError(f"There are {stored.shape[0]:,} results for {start:,} rows that are kept.")


def _column(values: Any) -> pa.Array:
    return pa.array(values.tolist(), pa.string()) if values.dtype.kind == "T" else pa.array(values)
