"""What an estimator remembers of the columns of X, and checks in later inputs."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from dask_rff.inputs.columns import open_columns, open_with_targets
from dask_rff.inputs.opening import Input, is_lazy, open_input
from dask_rff.utils.arrays import Data, Encode, Names
from dask_rff.utils.saved import saved_as


@saved_as(None, "n_features_in_ feature_names_in_", sklearn_output_config="_sklearn_output_config")
class Estimator(BaseEstimator):
    """The base of maps and models. Their schema is `n_features_in_` and `feature_names_in_`."""

    @property
    def _names(self) -> Names:
        return tuple(getattr(self, "feature_names_in_", ())) or None

    @property
    def _encoding(self) -> Encode | None:
        """What makes numbers of raw rows, if the fitted estimator has an encoder."""
        return None

    def _set_schema(self, width: int, names: Names) -> None:
        self.n_features_in_ = width
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, dtype=object)

    def _check_schema(self, X: Input, *, record: bool = False) -> None:
        """Refuse other columns than those of the fit, in scikit-learn's words; or record these."""
        header: Any = np.empty((0, X.values.shape[1]))
        if X.columns is not None:
            header = pd.DataFrame(np.empty((0, len(X.columns))), columns=X.columns)
        validate_data(self, header, reset=record, skip_check_array=True)

    def _open(self, X: Data) -> Input:
        """Open new rows for a fitted estimator. One with an encoder picks its columns by name."""
        check_is_fitted(self)
        opened = open_input(X) if self._encoding is None else open_columns(X, self._names)
        self._check_schema(opened)
        return replace(opened, encoding=self._encoding)

    def _open_with_targets(self, X: Data, y: Data) -> tuple[Input, Input]:
        """Open new rows and their y, which may be the name of a column of X."""
        check_is_fitted(self)
        opened, targets = open_with_targets(X, y, raw=bool(self._encoding), names=self._names)
        self._check_schema(opened)
        return replace(opened, encoding=self._encoding), targets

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
