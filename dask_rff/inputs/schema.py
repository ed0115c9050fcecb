"""The base classes of all estimators, which remember the columns of X and check later inputs.

An estimator's *schema* is scikit-learn's `n_features_in_` and `feature_names_in_`, together with
how its training file was read, if it was fitted on one.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from dask_rff.inputs.columns import InputRequest, open_rows, records_as_frame
from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.opening import Input, is_lazy, open_targets
from dask_rff.inputs.record import Record, as_record
from dask_rff.utils.arrays import Data, Names, RowEncoding, dense
from dask_rff.utils.saved import saved_as, saved_fields


@saved_as(
    None,
    "n_features_in_ feature_names_in_",
    reading="_table_format",
    sklearn_output_config="_sklearn_output_config",
)
class Estimator(BaseEstimator):
    """The base of models, feature transformers and encoders.

    A fit records the schema with `_set_schema`, or with `_check_schema(record=True)`. Methods that
    take new rows open them with `_open` or `_open_with_targets`, which check them against it.
    """

    # How the training file was read, or None if the fit was not on a file.
    _table_format: TableFormat | None = None

    @property
    def _names(self) -> Names:
        """The fitted column names as a tuple, or None if there are none."""
        return tuple(getattr(self, "feature_names_in_", ())) or None

    @property
    def _encoding(self) -> RowEncoding | None:
        """The fitted function from raw rows to numbers. Subclasses with an encoder override it."""
        return None

    @property
    def _input_request(self) -> InputRequest:
        """How the fitted estimator needs new rows to be opened.

        The expected format of a column is the one that the encoder learnt, or else the one that it
        had in the training file, or else that of a number. A verbatim column stays verbatim.
        """
        table_format = self._table_format or TableFormat()
        encoding = self._encoding
        names = self._names
        formats = dict.fromkeys(names or (), ColumnFormat("number")) | table_format.column_formats
        if names and encoding:
            for name, learnt_format in zip(names, encoding.column_formats, strict=False):
                if formats[name].kind != "verbatim":
                    formats[name] = learnt_format
        return InputRequest(
            raw=encoding is not None,
            table_format=replace(table_format, column_formats=formats),
            names=names,
            width=self.n_features_in_,
        )

    def _replace_fitted_attributes(self, attributes: Mapping[str, object]) -> None:
        """Set the public attributes of a fit, in place of all that an earlier fit left."""
        for name in saved_fields(type(self)).values():
            if name.endswith("_"):
                self.__dict__.pop(name, None)
        self.__dict__.update(attributes)

    def _set_schema(self, width: int, names: Names, table_format: TableFormat | None) -> None:
        """Record the columns of a fit, in place of those of any earlier one."""
        self.n_features_in_ = width
        self._table_format = table_format
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, dtype=object)

    def _check_schema(self, X: Input, *, record: bool = False) -> None:
        """Raise if X has other columns than the fit had. With `record`, make them the schema."""
        if not record and X.names is not None and X.names == self._names:
            return
        # scikit-learn does the work on a stand-in without rows, so the errors are in its own words.
        if X.columns is None:
            stand_in = np.empty((0, X.values.shape[1]))
        else:
            stand_in = pd.DataFrame(np.empty((0, len(X.columns))), columns=X.columns)
        validate_data(self, stand_in, reset=record, skip_check_array=True)
        if record:
            self._table_format = X.table_format

    def _open(self, X: Data) -> Input:
        """Open new rows for a fitted estimator. One with an encoder picks its columns by name."""
        opened, _, _ = self._open_rows(X, y=None, weights=None)
        return opened

    def _open_with_targets(self, X: Data, y: Data, weights: Data) -> tuple[Input, Input, Data]:
        """Open new rows and their y. Both y and the weights may be the names of columns of X."""
        opened, y, weights = self._open_rows(X, y, weights)
        return opened, self._parse_targets(open_targets(y)), weights

    def _parse_targets(self, y: Input) -> Input:
        """Return y as the estimator uses it. Regressors override this, to parse text as numbers."""
        return y

    def _open_rows(self, X: Data, y: Data, weights: Data) -> tuple[Input, Data, Data]:
        """Open and check new rows. Return them with y and the weights, which are not opened."""
        if self._is_plain_matching_array(X):
            return Input(X), y, weights
        # scikit-learn's check is slow, so it is called only if it may fail.
        if "n_features_in_" not in vars(self):
            check_is_fitted(self)
        encoding = self._encoding
        if encoding is not None:
            encoding = encoding.for_new_rows()
        record = self._as_record(X) if y is None and weights is None else None
        if record is not None:
            return Input(record, self._names, encoding=encoding), y, weights

        X = records_as_frame(X, self._names)
        opened, y, weights = open_rows(X, y, self._input_request, weights)
        self._check_schema(opened)
        return replace(opened, encoding=encoding), y, weights

    def _as_record(self, X: Data) -> Record | None:
        """Return X as a `Record` if it is one dict whose values can go straight to the encoder."""
        names = self._names
        has_markers = self._table_format is not None and self._table_format.options.missing
        if names is None or self._encoding is None or has_markers:
            return None
        return as_record(X, names)

    def _is_plain_matching_array(self, X: Data) -> bool:
        """Whether X is a float array of the fitted width, for a model with no names or encoder.

        Such an X skips the full checks, which take longer than predicting one row.
        """
        if type(X) is not np.ndarray or X.ndim != 2 or X.dtype.char not in "fd" or len(X) == 0:
            return False
        attributes = vars(self)
        return (
            attributes.get("n_features_in_") == X.shape[1]
            and "feature_names_in_" not in attributes
            and self._encoding is None
        )

    def _output_kind(self, X: Input) -> str:
        """Return the container chosen with `set_output`, such as "pandas". A lazy X allows none."""
        chosen = getattr(self, "_sklearn_output_config", {})
        container = chosen.get("transform", get_config()["transform_output"])
        if container != "default" and is_lazy(X.values):
            raise ValueError(
                f"{container} output would gather every row of a lazy X, and lose its index. "
                "Compute X first, or call set_output(transform='default') for a lazy result."
            )
        return container

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@saved_as(None, current="_is_current")
class Reusable(Estimator):
    """A feature transformer or an encoder. Once fitted, a model uses it without fitting it again.

    That holds only while its parameters are those with which it was fitted.
    """

    # The parameters at the time of the fit. It is None if they had changed before it was saved.
    _fitted_params: dict[str, object] | None

    @property
    def _is_current(self) -> bool:
        """Whether it is fitted, and no parameter has changed since. A fit sets this to True."""
        fitted_params = getattr(self, "_fitted_params", None)
        if fitted_params is None:
            return False
        params = self.get_params()
        return all(_are_equal(fitted_params.get(name), value) for name, value in params.items())

    @_is_current.setter
    def _is_current(self, is_current: bool) -> None:
        self._fitted_params = self.get_params() if is_current else None


def unwrap_fitted(argument: Any) -> tuple[Any, bool]:
    """Unwrap a user's `features` or `encoder`, and say whether its existing fit is to be used.

    That is so if it was in a `FrozenEstimator`, or if it is fitted with its current parameters.
    """
    if isinstance(argument, FrozenEstimator):
        check_is_fitted(argument.estimator)
        return argument.estimator, True
    return argument, isinstance(argument, Reusable) and argument._is_current


def _are_equal(first: object, second: object) -> bool:
    """Compare two values of a parameter, which may be dense or sparse arrays."""
    return first is second or np.array_equal(dense(first), dense(second))
