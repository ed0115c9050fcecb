"""What an estimator remembers of the columns of X, and checks in later inputs."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from dask_rff.inputs.columns import Wanted, open_rows, records_as_frame
from dask_rff.inputs.delimited.options import Reading
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.opening import Input, is_lazy, open_targets
from dask_rff.utils.arrays import Data, Encode, Names, dense
from dask_rff.utils.saved import saved_as


@saved_as(
    None,
    "n_features_in_ feature_names_in_",
    reading="_reading",
    sklearn_output_config="_sklearn_output_config",
)
class Estimator(BaseEstimator):
    """The base of maps and models. Their schema is `n_features_in_` and `feature_names_in_`."""

    # How the file of the fit was read, if the fit was on a file.
    _reading: Reading | None = None

    @property
    def _names(self) -> Names:
        return tuple(getattr(self, "feature_names_in_", ())) or None

    @property
    def _encoding(self) -> Encode | None:
        """What makes numbers of raw rows, if the fitted estimator has an encoder."""
        return None

    @property
    def _wanted(self) -> Wanted:
        """What the fitted estimator asks of a table."""
        reading, encoding, names = self._reading or Reading(), self._encoding, self._names
        spellings = dict.fromkeys(names or (), Spelling("number")) | reading.spellings
        for name, learnt in zip(names or (), encoding.spellings if encoding else (), strict=False):
            spellings[name] = learnt if spellings[name].kind != "verbatim" else spellings[name]
        reading = replace(reading, spellings=spellings)
        return Wanted(encoding is not None, reading, names, self.n_features_in_)

    def _set_schema(self, width: int, names: Names, reading: Reading | None) -> None:
        self.n_features_in_, self._reading = width, reading
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, dtype=object)

    def _check_schema(self, X: Input, *, record: bool = False) -> None:
        """Refuse other columns than those of the fit, in scikit-learn's words; or record these."""
        if not record and X.names is not None and X.names == self._names:
            return
        header: Any = np.empty((0, X.values.shape[1]))
        if X.columns is not None:
            header = pd.DataFrame(np.empty((0, len(X.columns))), columns=X.columns)
        validate_data(self, header, reset=record, skip_check_array=True)
        if record:
            self._reading = X.reading

    def _open(self, X: Data) -> Input:
        """Open new rows for a fitted estimator. One with an encoder picks its columns by name."""
        return self._open_rows(X, None, None)[0]

    def _open_with_targets(self, X: Data, y: Data, weights: Data) -> tuple[Input, Input, Data]:
        """Open new rows and their y. It and the weights may be the names of columns of X."""
        opened, y, weights = self._open_rows(X, y, weights)
        return opened, self._parsed_targets(open_targets(y)), weights

    def _parsed_targets(self, y: Input) -> Input:
        """Return y with any text read as this estimator means it. Labels stay as they are."""
        return y

    def _open_rows(self, X: Data, y: Data, weights: Data) -> tuple[Input, Data, Data]:
        if self._takes_as_it_is(X):
            return Input(X), y, weights
        if "n_features_in_" not in vars(self):
            check_is_fitted(self)
        opened, y, weights = open_rows(records_as_frame(X, self._names), y, self._wanted, weights)
        self._check_schema(opened)
        encoding = self._encoding and self._encoding.for_new_rows()
        return replace(opened, encoding=encoding), y, weights

    def _takes_as_it_is(self, X: Data) -> bool:
        """Whether X passes every check at a glance. The full ones take longer than one row does."""
        if type(X) is not np.ndarray or X.ndim != 2 or X.dtype.char not in "fd" or len(X) == 0:
            return False
        known = vars(self)
        is_plain = known.get("n_features_in_") == X.shape[1] and "feature_names_in_" not in known
        return is_plain and self._encoding is None

    def _output_kind(self, X: Input) -> str:
        """Return the choice made with `set_output`, once it is known to suit these rows."""
        own = getattr(self, "_sklearn_output_config", {})
        kind = own.get("transform", get_config()["transform_output"])
        if kind != "default" and is_lazy(X.values):
            raise ValueError(
                f"{kind} output would gather every row of a lazy X, and lose its index. Compute X "
                "first, or call set_output(transform='default') for a lazy result."
            )
        return kind

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@saved_as(None, current="_is_current")
class Reusable(Estimator):
    """A map or an encoder. Once it is fitted, a job that is given it uses it as it is."""

    # The settings with which it was fitted, or None if a saved one's had been changed.
    _fitted_params: dict[str, Any] | None

    @property
    def _is_current(self) -> bool:
        """Whether it is fitted, and no setting has been changed since."""
        then, now = getattr(self, "_fitted_params", None), self.get_params()
        return then is not None and all(_same(then.get(name), now[name]) for name in now)

    @_is_current.setter
    def _is_current(self, current: bool) -> None:
        self._fitted_params = self.get_params() if current else None


def reused(given: Any) -> tuple[Any, bool]:
    """Return a map or an encoder without any `FrozenEstimator`, and whether its fit stands."""
    if isinstance(given, FrozenEstimator):
        check_is_fitted(given.estimator)
        return given.estimator, True
    return given, isinstance(given, Reusable) and given._is_current


def _same(old: Any, new: Any) -> bool:
    return old is new or np.array_equal(dense(old), dense(new))
